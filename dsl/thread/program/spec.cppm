// What a caller promises about a kernel's arguments. Each promise folds into the code, and every
// launch is checked against it.
module;
#include <concepts>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

export module cubist.thread:spec;

import cubist.runtime;

export namespace cubist {

/// An extent or a stride: a number, or `dynamic`.
struct Dimension {
  std::optional<i64> value;
  i64 multiple = 1;

  constexpr Dimension() = default;
  template <std::integral Integer>
  constexpr Dimension(Integer number) : value(static_cast<i64>(number)) {}

  [[nodiscard]] constexpr Dimension multiple_of(i64 factor) const {
    Dimension dimension = *this;
    dimension.multiple = factor;
    return dimension;
  }
};

/// Known only at launch. `dynamic.multiple_of(8)` promises a little more.
constexpr Dimension dynamic;

/// What is known of a tensor argument at expansion. `shape`, `like` and `any_tensor` make one.
struct TensorSpec {
  enum class Order : u8 { any, row_major, column_major };

  std::string name;
  std::optional<std::vector<Dimension>> extents;  ///< all dynamic if absent
  std::optional<std::vector<Dimension>> given_strides;
  Order order = Order::any;  ///< of a dense tensor, unless strides are given
  int alignment = 1;         ///< of the first element, in bytes
  std::string in_place_partner;

  /// For messages, emitted code and C headers.
  [[nodiscard]] TensorSpec named(std::string text) const;

  /// In elements.
  [[nodiscard]] TensorSpec strides(std::vector<Dimension> values) const;

  /// Dense, with the last two axes stored the other way round.
  [[nodiscard]] TensorSpec column_major() const;
  [[nodiscard]] TensorSpec aligned(int bytes) const;

  /// Allows this output to be the very same view as the argument of that name.
  [[nodiscard]] TensorSpec in_place_with(std::string argument) const;
};

/// Dense and row-major, starting at a multiple of 16 bytes.
template <std::convertible_to<Dimension>... Extents>
TensorSpec shape(Extents... extents) {
  return {.extents = std::vector<Dimension>{Dimension{extents}...},
          .order = TensorSpec::Order::row_major,
          .alignment = 16};
}

/// Any extents, strides and alignment, as for a parameter that is given no spec.
inline TensorSpec any_tensor(std::string name = {}) {
  return {.name = std::move(name)};
}

/// Exactly this view's extents and strides, and its alignment up to 16 bytes.
TensorSpec like(const TensorView& view);

/// Names a scalar parameter.
struct ScalarSpec {
  std::string name;
};

inline ScalarSpec scalar(std::string name) {
  return {std::move(name)};
}

}  // namespace cubist
