// What the options of several of the library's calls share.
module;
#include <optional>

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

}  // namespace cubist
