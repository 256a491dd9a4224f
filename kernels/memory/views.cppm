// What the calls do to their tensors on the host: checks, and the simplest equivalent axes.
module;
#include <span>
#include <string>
#include <vector>

module cubist.kernels.memory:views;

import cubist.kernels.common;
import cubist.untyped;

namespace cubist::memory {

using Views = std::vector<TensorView>;

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw InputError(detail::concat(parts...));
}

/// Of f16, bf16 or f32.
void check_float(const std::string& call, const char* name, const TensorView& view);

/// Of any type but tf32 and the pairs.
void check_numbers(const std::string& call, const char* name, const TensorView& view);

/// Refuses strides that let its elements overlap.
void check_output(const TensorView& out);

void check_same_extents(const std::string& call, const TensorView& x, const TensorView& out);

/// From 0, for an axis that may count from the end.
int axis_of(const TensorView& view, int axis);

TensorView without_axis(const TensorView& view, int axis);

/// For views with the same extents: drops axes of extent 1, and joins neighbours that every view
/// lays out as one. At least one axis is left.
Views merged(const Views& views);

/// The same, after sorting the axes by the first view's strides.
Views sorted_and_merged(const Views& views);

/// `outer`, followed by that axis of `source`.
TensorView with_axis_of(const TensorView& outer, const TensorView& source, int axis);

/// With `axis` last, and the others sorted and merged.
Views as_rows(const Views& views, int axis);

/// The elements in 16 bytes of the widest type.
int full_width(const Views& views);

/// Halves `width` until all rows of all views start at multiples of that many elements.
int aligned_width(const Views& views, int width);

/// Whether the output was given as that input too.
bool is_in_place(const TensorView& input, const TensorView& out);

TypedSpec spec_of(const TensorView& view, const std::string& name,
                  const std::string& in_place_with = {});

/// A small program that stores what `function` makes of one element of each type, so that its code
/// can be compared from call to call.
Program sample_of(const ExpandOptions& request, const std::vector<DType>& types, DType result,
                  FunctionRef<UntypedLine(std::span<const UntypedLine>)> function);

/// The least power of two that is `wanted` or more, kept between two others.
int power_of_two(i64 wanted, int least, int most);

/// A field of a tiling, unless it is left to the library.
inline int given_or(int given, i64 chosen) {
  return given != 0 ? given : static_cast<int>(chosen);
}

}  // namespace cubist::memory
