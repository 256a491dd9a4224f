// What the checks do with their tensors: refusals, and the simplest equivalent axes.
module;
#include <span>
#include <string>
#include <vector>

module cubist.kernels.memory:views;

import cubist.operation;

namespace cubist::memory {

using ViewList = std::vector<TensorView>;

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw InputError(detail::concat(parts...));
}

/// Of f16, bf16 or f32.
void check_float(const char* call, const char* name, const TensorView& view);

/// Of any type but tf32 and the pairs.
void check_numbers(const char* call, const char* name, const TensorView& view);

/// From 0, for an axis that may count from the end.
int axis_of(const TensorView& view, int axis);

TensorView without_axis(const TensorView& view, int axis);

/// For views with the same extents: drops axes of extent 1, and joins neighbours that every view
/// lays out as one. At least one axis is left.
ViewList merged(const ViewList& views);

/// The same, after sorting the axes by the first view's strides.
ViewList sorted_and_merged(const ViewList& views);

/// Whether an extent that sorting and merging have made is that of the last axis as it was given.
/// Only that one is taken to stay the same from call to call.
inline bool is_row_length(i64 extent, const TensorView& given) {
  return given.rank() > 0 && extent == given.extent(-1);
}

/// `outer`, followed by that axis of `source`.
TensorView with_axis_of(const TensorView& outer, const TensorView& source, int axis);

/// Moves `axis` of each view to the end, and sorts and merges the others.
void reshape_to_rows(const std::vector<TensorView*>& views, int axis);

/// Whether the output was given as that input too.
inline bool is_in_place(const TensorView& input, const TensorView& out) {
  return out.data() != nullptr && input.data() == out.data();
}

/// The elements of a host tensor along `axis`. `at` has the indices of its other axes, each in its
/// place.
std::vector<f64> values_along(const TensorView& view, int axis, const Extents& at);

/// A reference's row of `out`, from the element at each of its indices.
std::vector<op::Exact> exact_row(const TensorView& out, const Extents& row,
                                 FunctionRef<op::Exact(const Extents& at)> element);

/// The IR of a user's function on one element of each type, for an `op::UserFunction`.
std::string code_of(const std::vector<DType>& types, DType result,
                    FunctionRef<UntypedLine(std::span<const UntypedLine>)> function);

}  // namespace cubist::memory
