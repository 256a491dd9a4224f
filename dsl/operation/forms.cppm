module;
#include <array>
#include <compare>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <vector>

export module cubist.operation:forms;

import cubist.operation.core;
import cubist.untyped;

export namespace cubist {

/// All of a tensor that a kernel is specialised for.
struct TensorForm {
  DType dtype = DType::bf16;
  Extents extents;  ///< a dynamic one is typical, and so is a dynamic stride
  Extents strides;
  int alignment = 16;  ///< in bytes, up to 16

  /// For each axis: 0 if it is static, else what the launch's value is a multiple of.
  std::array<int, Extents::capacity> dynamic_extents{};
  std::array<int, Extents::capacity> dynamic_strides{};

  /// A launch is refused unless an operation's dynamic extents of one name are equal.
  std::array<const char*, Extents::capacity> axis_names{};

  std::string in_place_with;  ///< of an output: the operand that may be the very same view

  static TensorForm of(const TensorView& view);

  /// With no memory behind it.
  [[nodiscard]] TensorView view() const { return {nullptr, dtype, extents, strides}; }
  [[nodiscard]] TensorSpec spec(std::string name) const;

  /// Whether the last axis is contiguous, and every row starts at a multiple of `bytes`.
  [[nodiscard]] bool has_aligned_rows(int bytes = 16) const;

  /// With the last two axes swapped.
  [[nodiscard]] TensorForm transposed() const;

  /// Leaves an extent to each launch, with the strides that step over it; those keep their
  /// alignment up to 16 bytes. Forms that differ only in these become equal. An extent of 1 stays
  /// as it is, since it may be broadcast. `typical` is at least 2.
  [[nodiscard]] TensorForm with_dynamic(int axis, i64 typical, int multiple = 1) const;

  [[nodiscard]] bool is_dynamic(int axis) const;
  [[nodiscard]] bool is_exact() const;

  bool operator==(const TensorForm& other) const { return std::is_eq(*this <=> other); }
  std::strong_ordering operator<=>(const TensorForm& other) const;
};

namespace op {

/// The top of an extent's size class, where each doubling has this many classes.
i64 class_top(i64 extent, int classes_per_doubling = 1);

namespace detail {

inline std::span<TensorForm> all_of(TensorForm& form) {
  return {&form, 1};
}

inline std::span<TensorForm> all_of(std::optional<TensorForm>& form) {
  return form ? all_of(*form) : std::span<TensorForm>{};
}

inline std::span<TensorForm> all_of(std::vector<TensorForm>& forms) {
  return forms;
}

void make_dynamic(const char* name, Range range, int axis, std::span<TensorForm> forms);

}  // namespace detail

/// Makes one axis of these forms, optional forms or lists dynamic, with a size class for each
/// doubling. `name` is a literal, such as "rows": a launch is refused unless all extents of that
/// name agree.
template <class... Forms>
void make_dynamic(const char* name, Range range, int axis, Forms&... forms) {
  (detail::make_dynamic(name, range, axis, detail::all_of(forms)), ...);
}

/// A `TableKey::layout` of those that are present.
std::string layout_of(std::initializer_list<std::optional<TensorForm>> forms);

}  // namespace op

}  // namespace cubist
