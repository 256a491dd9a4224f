module;
#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

module cubist.runtime;

import cubist.ir;

namespace cubist {
namespace {

using detail::concat;
using detail::join;

static_assert(Extents::capacity == ir::max_rank);

/// Far beyond any memory, and low enough that no product of a view's numbers overflows.
constexpr f64 max_bytes = 0x1p60;

std::string describe_shape(DType dtype, const Extents& extents) {
  return concat(name_of(dtype), "[", join(extents), "]");
}

void check_extents(DType dtype, const Extents& extents) {
  f64 bytes = size_of(dtype);
  for (const i64 extent : extents) {
    if (extent < 0) {
      throw InputError(concat(describe_shape(dtype, extents), " has a negative extent"));
    }
    bytes *= static_cast<f64>(std::max<i64>(extent, 1));
  }
  if (bytes >= max_bytes) {
    throw InputError(concat(describe_shape(dtype, extents), " is too large: 2^60 bytes or more"));
  }
}

Extents dense_strides(const Extents& extents) {
  Extents strides = extents;
  i64 stride = 1;
  for (int axis = extents.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<i64>(extents[axis], 1);
  }
  return strides;
}

Extents without(const Extents& values, int dropped) {
  Extents rest;
  for (int axis = 0; axis < values.size(); ++axis) {
    if (axis != dropped) {
      rest.push_back(values[axis]);
    }
  }
  return rest;
}

void copy_axes(std::byte* target, const TensorView& to, const std::byte* source,
               const TensorView& from, int axis) {
  const int size = size_of(to.dtype());
  if (axis == to.rank()) {
    std::memcpy(target, source, size);
    return;
  }
  const i64 extent = to.extents()[axis];
  const i64 target_step = to.strides()[axis] * size;
  const i64 source_step = from.strides()[axis] * size;
  if (axis + 1 == to.rank() && target_step == size && source_step == size) {
    std::memcpy(target, source, extent * size);
    return;
  }
  for (i64 i = 0; i < extent; ++i) {
    copy_axes(target + (i * target_step), to, source + (i * source_step), from, axis + 1);
  }
}

}  // namespace

void Extents::push_back(i64 value) {
  if (size_ == capacity) {
    throw InputError(concat("a tensor has at most ", capacity, " axes"));
  }
  values_[size_++] = value;
}

TensorView::TensorView(void* data, DType dtype, const Extents& extents)
    : data_(data), dtype_(dtype), extents_(extents) {
  check_extents(dtype, extents);
  strides_ = dense_strides(extents);
}

TensorView::TensorView(void* data, DType dtype, const Extents& extents, const Extents& strides)
    : data_(data), dtype_(dtype), extents_(extents), strides_(strides) {
  check_extents(dtype, extents);
  const auto refuse = [&](std::string_view reason) {
    throw InputError(concat(describe(), " cannot have strides [", join(strides), "]: ", reason));
  };
  if (strides.size() != rank()) {
    refuse("it needs one for each axis");
  }
  f64 reach = 0;
  for (int axis = 0; axis < rank(); ++axis) {
    if (strides[axis] < 0) {
      refuse("none may be negative");
    }
    reach +=
        static_cast<f64>(std::max<i64>(extents[axis] - 1, 1)) * static_cast<f64>(strides[axis]);
  }
  if (reach * size_of(dtype) >= max_bytes) {
    refuse("they span 2^60 bytes or more");
  }
}

int TensorView::axis_index(int axis) const {
  if (axis < -rank() || axis >= rank()) {
    throw InputError(concat(describe(), " has no axis ", axis));
  }
  return axis < 0 ? axis + rank() : axis;
}

i64 TensorView::extent(int axis) const {
  return extents_[axis_index(axis)];
}

i64 TensorView::stride(int axis) const {
  return strides_[axis_index(axis)];
}

i64 TensorView::size() const {
  i64 count = 1;
  for (const i64 extent : extents_) {
    count *= extent;
  }
  return count;
}

i64 TensorView::span_bytes() const {
  if (size() == 0) {
    return 0;
  }
  i64 last = 0;
  for (int axis = 0; axis < rank(); ++axis) {
    last += (extents_[axis] - 1) * strides_[axis];
  }
  return (last + 1) * size_of(dtype_);
}

bool TensorView::is_dense() const {
  const Extents dense = dense_strides(extents_);
  for (int axis = 0; axis < rank(); ++axis) {
    if (extents_[axis] != 1 && strides_[axis] != dense[axis]) {
      return size() == 0;
    }
  }
  return true;
}

TensorView TensorView::slice(int axis, i64 first, i64 count) const {
  const int index = axis_index(axis);
  if (first < 0 || count < 0 || count > extents_[index] - first) {
    throw InputError(concat("cannot take ", count, " from index ", first, " of axis ", index,
                            " of ", describe()));
  }
  TensorView view = *this;
  view.extents_[index] = count;
  if (view.size() != 0) {
    // As integers, since a view that is only a layout has a null address.
    const i64 offset = first * strides_[index] * size_of(dtype_);
    view.data_ = reinterpret_cast<void*>(reinterpret_cast<u64>(data_) + static_cast<u64>(offset));
  }
  return view;
}

TensorView TensorView::select(int axis, i64 index) const {
  TensorView view = slice(axis, index, 1);
  view.extents_ = without(extents_, axis_index(axis));
  view.strides_ = without(strides_, axis_index(axis));
  return view;
}

TensorView TensorView::transposed() const {
  if (rank() < 2) {
    throw InputError(concat("cannot transpose ", describe(), ": that takes two axes"));
  }
  TensorView view = *this;
  std::swap(view.extents_[rank() - 2], view.extents_[rank() - 1]);
  std::swap(view.strides_[rank() - 2], view.strides_[rank() - 1]);
  return view;
}

TensorView TensorView::permuted(const Extents& order) const {
  const auto refuse = [&] {
    throw InputError(concat("cannot permute ", describe(), " by [", join(order),
                            "]: name each of its axes once"));
  };
  if (order.size() != rank()) {
    refuse();
  }
  TensorView view = *this;
  u32 taken = 0;
  for (int axis = 0; axis < rank(); ++axis) {
    if (order[axis] < -rank() || order[axis] >= rank()) {
      refuse();
    }
    const int source = axis_index(static_cast<int>(order[axis]));
    taken |= 1U << source;
    view.extents_[axis] = extents_[source];
    view.strides_[axis] = strides_[source];
  }
  if (taken + 1 != 1U << rank()) {
    refuse();
  }
  return view;
}

TensorView TensorView::broadcast_to(const Extents& extents) const {
  const auto refuse = [&] {
    throw InputError(concat("cannot broadcast ", describe(), " to [", join(extents),
                            "]: counted from the end, each axis must match or have extent 1"));
  };
  const int added = extents.size() - rank();
  if (added < 0) {
    refuse();
  }
  Extents strides;
  for (int axis = 0; axis < extents.size(); ++axis) {
    const int own = axis - added;
    const bool kept = own >= 0 && extents_[own] == extents[axis];
    if (!kept && own >= 0 && extents_[own] != 1) {
      refuse();
    }
    strides.push_back(kept ? strides_[own] : 0);
  }
  return as_strided(extents, strides);
}

TensorView TensorView::reshaped(const Extents& extents) const {
  check_extents(dtype_, extents);
  TensorView view = as_strided(extents, dense_strides(extents));
  if (view.size() != size()) {
    throw InputError(concat("cannot reshape ", describe(), " to [", join(extents), "]: ", size(),
                            " elements against ", view.size()));
  }
  if (is_dense()) {
    return view;
  }
  // From the inside out, each new axis takes its elements from an evenly spaced run of old ones.
  int next = rank() - 1;
  i64 run = 1;
  i64 step = 1;
  for (int axis = view.rank() - 1; axis >= 0; --axis) {
    for (; run % extents[axis] != 0; --next) {
      if (run == 1) {
        step = strides_[next];
      } else if (extents_[next] != 1 && strides_[next] != run * step) {
        throw InputError(concat("cannot reshape ", describe(), " with strides [", join(strides_),
                                "] to [", join(extents), "] without a copy"));
      }
      run *= extents_[next];
    }
    view.strides_[axis] = step;
    step *= extents[axis];
    run /= extents[axis];
  }
  return view;
}

TensorView TensorView::as_strided(const Extents& extents, const Extents& strides) const {
  TensorView view(data_, dtype_, extents, strides);
  view.is_read_only_ = is_read_only_;
  view.memory_ = memory_;
  return view;
}

TensorView TensorView::at_address(void* data) const {
  TensorView view = *this;
  view.data_ = data;
  view.memory_ = nullptr;
  return view;
}

TensorView TensorView::read_only() const {
  TensorView view = *this;
  view.is_read_only_ = true;
  return view;
}

std::string TensorView::describe() const {
  return describe_shape(dtype_, extents_);
}

Tensor allocate_on_host(DType dtype, const Extents& extents) {
  constexpr std::size_t alignment = 256;
  const TensorView shape(nullptr, dtype, extents);
  std::size_t room = shape.size_bytes() + alignment;
  void* first = std::calloc(room, 1);
  if (first == nullptr) {
    throw OutOfMemory(concat("out of memory on the host: ", shape.describe(), " needs ",
                             shape.size_bytes(), " bytes"));
  }
  const std::shared_ptr<void> memory(first, [](void* held) { std::free(held); });
  return {shape.at_address(std::align(alignment, shape.size_bytes(), first, room)), memory};
}

void copy_on_host(const TensorView& to, const TensorView& from) {
  if (to.dtype() != from.dtype() || to.extents() != from.extents()) {
    throw InputError(concat("cannot copy ", from.describe(), " to ", to.describe()));
  }
  if (to.is_read_only()) {
    throw InputError(concat("cannot copy to ", to.describe(), ", which is read-only"));
  }
  if (to.size() != 0) {
    copy_axes(static_cast<std::byte*>(to.data()), to, static_cast<const std::byte*>(from.data()),
              from, 0);
  }
}

}  // namespace cubist
