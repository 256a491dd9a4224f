// What the library's calls share: the forms that they specialise for, and their loaded kernels.
module;
#include <compare>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

export module cubist.kernels.common;

export import cubist;
export import cubist.operation;

export namespace cubist {

/// The factor of an epilogue's `c`: an f32 that knows whether it was given.
class Beta {
 public:
  constexpr Beta() = default;
  constexpr Beta(f32 value) : value_(value), is_given_(true) {}

  /// 0, unless it was given.
  constexpr operator f32() const { return value_; }
  [[nodiscard]] constexpr bool is_given() const { return is_given_; }
  [[nodiscard]] constexpr std::optional<f64> if_given() const {
    return is_given_ ? std::optional<f64>{value_} : std::nullopt;
  }

 private:
  f32 value_ = 0;
  bool is_given_ = false;
};

/// The kernel that each device has loaded for each problem. Kernels are never dropped, since a CUDA
/// graph may have captured them. `Problem` is ordered.
template <class Problem>
class KernelCache {
 public:
  /// `expand` runs only for a new problem.
  Executable get(const Device& device, const Problem& problem, FunctionRef<Program()> expand) {
    const std::pair key{device.id(), problem};
    {
      const std::scoped_lock lock{mutex_};
      if (const auto found = kernels_.find(key); found != kernels_.end()) {
        return found->second;
      }
    }
    const Executable loaded = device.load(expand());
    const std::scoped_lock lock{mutex_};
    return kernels_.try_emplace(key, loaded).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<u64, Problem>, Executable> kernels_;
};

}  // namespace cubist
