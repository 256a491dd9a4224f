module;
#include <algorithm>
#include <atomic>
#include <bit>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.memory;

import cubist.kernels.internal;
import :views;

namespace cubist::memory {

i64 next_serial() {
  static std::atomic<i64> next = 0;
  return next++;
}

void check_float(const std::string& call, const char* name, const TensorView& view) {
  const DType dtype = view.dtype();
  if (dtype != DType::f16 && dtype != DType::bf16 && dtype != DType::f32) {
    reject(call, " takes f16, bf16 or f32, but ", name, " is ", view.describe());
  }
}

void check_numbers(const std::string& call, const char* name, const TensorView& view) {
  if (is_pair(view.dtype()) || view.dtype() == DType::tf32) {
    reject(call, " takes no ", name_of(view.dtype()), ", but ", name, " is ", view.describe());
  }
}

void check_output(const TensorView& out) {
  check_no_overlap("out", out);
}

void check_same_extents(const std::string& call, const TensorView& x, const TensorView& out) {
  if (x.extents() != out.extents()) {
    reject(call, " needs the same extents in x and out, but x is ", x.describe(), " and out is ",
           out.describe());
  }
}

int axis_of(const TensorView& view, int axis) {
  if (axis < -view.rank() || axis >= view.rank()) {
    reject(view.describe(), " has no axis ", axis);
  }
  return axis < 0 ? axis + view.rank() : axis;
}

TensorView without_axis(const TensorView& view, int axis) {
  Extents extents;
  Extents strides;
  for (int other = 0; other < view.rank(); ++other) {
    if (other != axis) {
      extents.push_back(view.extent(other));
      strides.push_back(view.stride(other));
    }
  }
  return view.as_strided(extents, strides);
}

Views merged(const Views& views) {
  Extents extents;
  std::vector<Extents> strides(views.size());
  for (int axis = 0; axis < views.front().rank(); ++axis) {
    const i64 extent = views.front().extent(axis);
    if (extent == 1) {
      continue;
    }
    bool joins = !extents.empty();
    for (std::size_t i = 0; joins && i < views.size(); ++i) {
      joins = strides[i][extents.size() - 1] == views[i].stride(axis) * extent;
    }
    if (!joins) {
      extents.push_back(1);
      std::ranges::for_each(strides, [](Extents& each) { each.push_back(0); });
    }
    const int last = extents.size() - 1;
    extents[last] *= extent;
    for (std::size_t i = 0; i < views.size(); ++i) {
      strides[i][last] = views[i].stride(axis);
    }
  }
  Views result;
  for (std::size_t i = 0; i < views.size(); ++i) {
    result.push_back(views[i].as_strided(extents.empty() ? Extents{1} : extents,
                                         extents.empty() ? Extents{0} : strides[i]));
  }
  return result;
}

Views sorted_and_merged(const Views& views) {
  const TensorView& lead = views.front();
  std::vector<i64> order(lead.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](i64 axis) { return lead.stride(static_cast<int>(axis)); });
  Views sorted;
  for (const TensorView& view : views) {
    sorted.push_back(view.permuted(order));
  }
  return merged(sorted);
}

TensorView with_axis_of(const TensorView& outer, const TensorView& source, int axis) {
  Extents extents = outer.extents();
  Extents strides = outer.strides();
  extents.push_back(source.extent(axis));
  strides.push_back(source.stride(axis));
  return outer.as_strided(extents, strides);
}

Views as_rows(const Views& views, int axis) {
  Views outer;
  for (const TensorView& view : views) {
    outer.push_back(without_axis(view, axis));
  }
  Views rows = sorted_and_merged(outer);
  for (std::size_t i = 0; i < views.size(); ++i) {
    rows[i] = with_axis_of(rows[i], views[i], axis);
  }
  return rows;
}

int full_width(const Views& views) {
  int width = 16;
  for (const TensorView& view : views) {
    width = std::min(width, 16 / size_of(view.dtype()));
  }
  return width;
}

int aligned_width(const Views& views, int width) {
  for (const TensorView& view : views) {
    const TensorForm form = TensorForm::of(view);
    while (width > 1 && (width >= 2 * view.extent(-1) ||
                         !form.has_aligned_rows(width * size_of(view.dtype())))) {
      width /= 2;
    }
  }
  return width;
}

bool is_in_place(const TensorView& input, const TensorView& out) {
  return out.data() != nullptr && input.data() == out.data();
}

TypedSpec spec_of(const TensorView& view, const std::string& name,
                  const std::string& in_place_with) {
  return {view.dtype(), TensorForm::of(view).spec(name).in_place_with(in_place_with)};
}

Program sample_of(const ExpandOptions& request, const std::vector<DType>& types, DType result,
                  FunctionRef<UntypedLine(std::span<const UntypedLine>)> function) {
  // Shared arrays, since they cost less to expand than arguments.
  return expand(request, [&](Scope& s) {
    s.grid(1, warp_size);
    std::vector<UntypedLine> elements;
    elements.reserve(types.size());
    for (const DType type : types) {
      elements.push_back(UntypedTensor::shared(s, "x", type, {1}).load_vector({0}, 1));
    }
    UntypedTensor::shared(s, "out", result, {1}).store_vector({0}, function(elements));
  });
}

int power_of_two(i64 wanted, int least, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<u64>(std::clamp<i64>(wanted, least, most))));
}

}  // namespace cubist::memory
