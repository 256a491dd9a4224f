// The warm path of a dispatched call. Each thread remembers what its recent calls launched, under
// all that the choice depended on, and so takes no lock and repeats no reasoning.
module;
#include <array>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

export module cubist.dispatch.calls;

import cubist.runtime;

export namespace cubist::detail {

struct PreparedCall {
  const Executable* kernel = nullptr;  ///< its owner keeps it
  std::vector<KernelArgument> arguments;
};

/// Never the same number twice.
u64 new_call_owner();

using Words = std::span<const i64>;

struct SameWords {
  using is_transparent = void;
  bool operator()(Words a, Words b) const noexcept;
};

struct HashOfWords {
  using is_transparent = void;
  std::size_t operator()(Words words) const noexcept;
};

/// What one thread remembers of its calls, by their forms' words.
template <class T>
using ByForm = std::unordered_map<std::vector<i64>, T, HashOfWords, SameWords>;

/// The most that one thread remembers.
constexpr std::size_t most_forms = 4096;

/// All about a call but its addresses and factors.
class CallForm {
 public:
  /// `generation` is that of the tables, read before anything is picked.
  CallForm(u64 owner, const Device& device, u64 generation);

  void note(i64 setting) {
    if (word_count_ < words_.size()) {
      words_[word_count_] = setting;
    }
    ++word_count_;
  }

  /// Whether all that was noted fits, so that `words` tells this call from every other.
  [[nodiscard]] bool is_whole() const { return word_count_ <= words_.size(); }
  [[nodiscard]] Words words() const { return Words(words_).first(word_count_); }

  /// Its type, extents, strides and alignment up to 16 bytes.
  void note(const TensorView& view);
  void note(const std::optional<TensorView>& view);

  /// Notes what becomes the kernel's next argument, if it is present. A view may be reshaped on the
  /// way, but must keep its address.
  void pass(const TensorView& view);
  void pass(const std::optional<TensorView>& view, bool is_read = true);
  void pass(f32 factor, bool is_present);

  /// What was kept for this form, with the passed addresses and f32 factors put in; or null.
  [[nodiscard]] std::shared_ptr<const PreparedCall> find() const;

  /// Returns what it keeps.
  std::shared_ptr<const PreparedCall> keep(PreparedCall call) const;

 private:
  // In place, since allocating would cost a warm call more than all the rest.
  std::array<i64, 192> words_;
  std::array<u64, 16> passed_;
  std::size_t word_count_ = 0;
  std::size_t passed_count_ = 0;
};

/// The kernel that each device runs for each problem, behind the threads' own memories. Kernels are
/// never dropped, since a CUDA graph may have captured them. `Problem` is ordered.
template <class Problem>
class PickedKernels {
 public:
  [[nodiscard]] u64 owner() const { return owner_; }

  /// `pick` gives a `Candidate`, and runs only for a new problem or after the tables have changed.
  template <class Pick>
  const Executable& get(const Device& device, const Problem& problem, u64 generation,
                        const Pick& pick) {
    std::unique_lock lock{mutex_};
    Picks& picks = picks_[{device.id(), problem}];
    if (picks.current != nullptr && picks.generation >= generation) {
      return *picks.current;
    }
    lock.unlock();
    const auto [name, expand] = pick();
    lock.lock();
    if (!picks.loaded.contains(name)) {
      lock.unlock();
      const Executable loaded = device.load(expand());
      lock.lock();
      picks.loaded.try_emplace(name, loaded);
    }
    picks.generation = generation;
    picks.current = &picks.loaded.at(name);
    return *picks.current;
  }

 private:
  struct Picks {
    u64 generation = 0;
    const Executable* current = nullptr;
    std::map<std::string, Executable> loaded;
  };

  u64 owner_ = new_call_owner();
  std::mutex mutex_;
  std::map<std::pair<u64, Problem>, Picks> picks_;
};

}  // namespace cubist::detail
