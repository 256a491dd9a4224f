module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.memory;

import cubist.reference;
import :views;

namespace cubist::memory {

void check_float(const char* call, const char* name, const TensorView& view) {
  const DType dtype = view.dtype();
  if (dtype != DType::f16 && dtype != DType::bf16 && dtype != DType::f32) {
    reject(call, " takes f16, bf16 or f32, but ", name, " is ", view.describe());
  }
}

void check_numbers(const char* call, const char* name, const TensorView& view) {
  if (is_pair(view.dtype()) || view.dtype() == DType::tf32) {
    reject(call, " takes no ", name_of(view.dtype()), ", but ", name, " is ", view.describe());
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

ViewList merged(const ViewList& views) {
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
  ViewList result;
  for (std::size_t i = 0; i < views.size(); ++i) {
    result.push_back(views[i].as_strided(extents.empty() ? Extents{1} : extents,
                                         extents.empty() ? Extents{0} : strides[i]));
  }
  return result;
}

ViewList sorted_and_merged(const ViewList& views) {
  const TensorView& lead = views.front();
  std::vector<i64> order(lead.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](i64 axis) { return lead.stride(static_cast<int>(axis)); });
  ViewList sorted;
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

void reshape_to_rows(const std::vector<TensorView*>& views, int axis) {
  ViewList outer;
  outer.reserve(views.size());
  for (const TensorView* view : views) {
    outer.push_back(without_axis(*view, axis));
  }
  const ViewList rows = sorted_and_merged(outer);
  for (std::size_t i = 0; i < views.size(); ++i) {
    *views[i] = with_axis_of(rows[i], *views[i], axis);
  }
}

std::vector<f64> values_along(const TensorView& view, int axis, const Extents& at) {
  TensorView line = view;
  for (int other = view.rank() - 1; other >= 0; --other) {
    line = other == axis ? line : line.select(other, at[other]);
  }
  return reference::values_of(line);
}

std::vector<op::Exact> exact_row(const TensorView& out, const Extents& row,
                                 FunctionRef<op::Exact(const Extents& at)> element) {
  if (out.rank() == 0) {
    return {element(row)};
  }
  std::vector<op::Exact> all;
  all.reserve(out.extent(-1));
  Extents at = row;
  for (at.push_back(0); at[row.size()] < out.extent(-1); ++at[row.size()]) {
    all.push_back(element(at));
  }
  return all;
}

std::string code_of(const std::vector<DType>& types, DType result,
                    FunctionRef<UntypedLine(std::span<const UntypedLine>)> function) {
  // Shared arrays, since they cost less to expand than arguments.
  return describe(expand(ExpandOptions{.target = sm_90a, .name = "function"}, [&](Scope& s) {
    s.grid(1, warp_size);
    std::vector<UntypedLine> elements;
    elements.reserve(types.size());
    for (const DType type : types) {
      elements.push_back(UntypedTensor::shared(s, "x", type, {1}).load_vector({0}, 1));
    }
    const UntypedLine line = function(elements);
    UntypedTensor::shared(s, "out", result, {line.size()}).store_vector({0}, line);
  }));
}

}  // namespace cubist::memory
