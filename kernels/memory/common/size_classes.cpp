module;
#include <algorithm>
#include <numeric>
#include <vector>

module cubist.kernels.memory;

import :row_tiling;
import :size_classes;

namespace cubist::memory {
namespace {

/// An extent of 1 would stay static, and has lost its stride in merging. This makes it 2, as in a
/// dense tensor.
void widen_first_axis(const std::vector<TensorForm*>& forms) {
  for (TensorForm* form : forms) {
    if (form->extents[0] == 1) {
      form->strides[0] = std::max<i64>(form->view().span_bytes() / size_of(form->dtype), 1);
      form->extents[0] = 2;
    }
  }
}

i64 product(const Extents& extents, int first, int end) {
  i64 all = 1;
  for (int axis = first; axis < end; ++axis) {
    all *= extents[axis];
  }
  return std::max<i64>(all, 1);
}

int full_width_of(const std::vector<TensorForm*>& forms) {
  int width = 16;
  for (const TensorForm* form : forms) {
    width = std::min(width, full_width({*form}));
  }
  return width;
}

/// A shorter side of a transpose, such as an image's channels, shapes each thread's patch.
constexpr i64 shortest_dynamic_side = 8;

/// The classes are: too short for a tile in shared memory, shorter than a block of patches, long,
/// and too long for 32-bit indices.
i64 typical_side(i64 extent) {
  if (extent >= narrow_extent) {
    return narrow_extent;
  }
  return extent < 32 ? 16 : (extent < 128 ? 64 : 4096);
}

/// Each stride that steps over a dynamic axis is promised to be whole sectors, whole vectors, or
/// neither: the three that a transpose tells apart.
void make_strides_dynamic(TensorForm& form, op::Range range) {
  const int sector = sector_bytes / size_of(form.dtype);
  std::vector<int> order(form.extents.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int axis) { return form.strides[axis]; });
  i64 reach = 0;  // of the axes inside, from the first dynamic one on
  for (const int axis : order) {
    i64& stride = form.strides[axis];
    if (reach != 0) {
      const auto common = static_cast<int>(std::gcd(stride, sector));
      const int multiple = range == op::Range::size_class && 2 * common >= sector ? common : 1;
      form.dynamic_strides[axis] = multiple;
      stride = ceil_div(reach, sector) * sector + multiple;
    }
    reach = reach != 0 || form.is_dynamic(axis) ? stride * form.extents[axis] : 0;
  }
}

}  // namespace

void make_rows_dynamic(const std::vector<TensorForm*>& forms, int axes, op::Range range,
                       RowClasses classes) {
  if (axes == 0) {
    return;
  }
  if (range == op::Range::any) {
    widen_first_axis(forms);
  }
  Extents typical = forms.front()->extents;
  if (range == op::Range::size_class) {
    const i64 count = product(typical, 0, axes);
    const i64 inner = product(typical, axes, typical.size() - 1);
    const i64 top = std::clamp(op::class_top(count, 4), classes.fewest, classes.most);
    const i64 others = i64{1} << (axes - 1);
    typical[0] = count * inner >= narrow_extent
                     ? ceil_div(narrow_extent, inner * others)
                     : std::min(top, (narrow_extent - 1) / inner) / others;
    for (int axis = 1; axis < axes; ++axis) {
      typical[axis] = 2;
    }
  }
  for (TensorForm* form : forms) {
    for (int axis = axes - 1; axis >= 0; --axis) {
      *form = form->with_dynamic(axis, std::max<i64>(typical[axis], 2));
    }
  }
}

void make_tiled_rows_dynamic(const std::vector<TensorForm*>& forms, const RowTiling& tiling,
                             bool is_fixed, op::Range range, RowClasses classes) {
  const int last = forms.front()->extents.size() - 2;
  const i64 extent = forms.front()->extents[last];
  if (is_fixed && extent == 1) {
    return;
  }
  if (tiling.window.column_major && !is_fixed) {
    // Past this many rows, every SM has a block without splitting any.
    constexpr int most = many_blocks * 256;
    const i64 typical =
        tiling.typical_rows < narrow_extent ? power_of_two(extent, 2, most) : narrow_extent;
    for (TensorForm* form : forms) {
      *form = form->with_dynamic(last, typical, tiling.window.vector);
    }
  }
  make_rows_dynamic(forms, tiling.window.column_major ? last : last + 1, range, classes);
}

void make_length_dynamic(const std::vector<TensorForm*>& forms, op::Range range, i64 typical) {
  if (range == op::Range::any && forms.front()->extents.size() == 1) {
    widen_first_axis(forms);
  }
  const TensorView lead = forms.front()->view();
  const int vector = full_width_of(forms);
  const bool has_whole_vectors =
      range == op::Range::size_class && lead.stride(-1) == 1 && lead.extent(-1) % vector == 0;
  for (TensorForm* form : forms) {
    *form = form->with_dynamic(-1, lead.extent(-1) < narrow_extent ? typical : narrow_extent,
                               has_whole_vectors ? vector : 1);
  }
}

void make_transpose_dynamic(const std::vector<TensorForm*>& forms, op::Range range) {
  const TensorForm lead = *forms.front();
  const int rank = lead.extents.size();
  const int vector = full_width_of(forms);
  for (TensorForm* form : forms) {
    for (int axis = 0; axis < rank; ++axis) {
      const i64 extent = lead.extents[axis];
      if (axis < rank - 2) {
        form->extents[axis] = 2;
        form->dynamic_extents[axis] = 1;
      } else if (extent >= shortest_dynamic_side) {
        form->extents[axis] = typical_side(extent);
        form->dynamic_extents[axis] =
            range == op::Range::size_class && extent % vector == 0 ? vector : 1;
      }
    }
    make_strides_dynamic(*form, range);
  }
}

}  // namespace cubist::memory
