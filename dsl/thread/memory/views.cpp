module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.thread;

import cubist.ir;

namespace cubist::detail {

AnyTensor AnyTensor::dense(std::string name, DType type, TensorStorage storage,
                           std::span<const Size> extents) {
  AnyTensor tensor{.name = std::move(name), .type = type, .storage = std::move(storage)};
  tensor.axes.resize(extents.size());
  Size stride = 1;
  for (int number = tensor.rank() - 1; number >= 0; --number) {
    const Size& extent = extents[number];
    require(extent >= 0, concat("axis ", number, " of ", tensor.name, " has the extent {}"),
            {extent});
    tensor.axes[number] = {
        .extent = extent, .stride = stride, .root = number, .root_extent = extent};
    stride = stride * extent;
  }
  return tensor;
}

int AnyTensor::axis_number(int axis) const {
  if (axis < -rank() || axis >= rank()) {
    refuse(name, " has rank ", rank(), ", so it has no axis ", axis);
  }
  return axis < 0 ? axis + rank() : axis;
}

void AnyTensor::check_index_count(std::size_t count) const {
  if (count != axes.size()) {
    refuse(name, " has rank ", rank(), ", but ", count, " indices are given");
  }
}

AnyTensor AnyTensor::permuted(std::span<const int> order) const {
  std::vector<int> identity(axes.size());
  std::iota(identity.begin(), identity.end(), 0);
  if (!std::ranges::is_permutation(order, identity)) {
    refuse("(", join(order), ") is not an order of the ", rank(), " axes of ", name);
  }
  AnyTensor view = *this;
  std::ranges::transform(order, view.axes.begin(), [&](int number) { return axes[number]; });
  return view;
}

AnyTensor AnyTensor::transposed() const {
  AnyTensor view = *this;
  std::swap(view.axes[axis_number(-2)], view.axes.back());
  return view;
}

AnyTensor AnyTensor::sliced(int axis, const Index& first, const Size& count) const {
  AnyTensor view = *this;
  Axis& cut = view.axes[axis_number(axis)];
  if (!first.staged) {
    require((first.host >= 0) & (count >= 0) & (first.host + count <= cut.extent),
            concat("a slice of {} from {} does not fit axis ", axis, " of ", name,
                   ", whose extent is {}"),
            {count, first.host, cut.extent});
  } else if (cut.origin) {
    // What lies past the outer window must stay out of range.
    if (cut.origin->staged) {
      refuse("axis ", axis, " of ", name,
             " is already a window at a staged position; add the two positions and slice once");
    }
    cut.root_extent = cut.origin->host + cut.extent;
  }
  cut.extent = count;
  auto* global = std::get_if<GlobalStorage>(&view.storage);
  if (global != nullptr && !first.staged && !cut.origin) {
    // A tensor in its own right, so that TMA clips at its edges.
    const Size skipped = first.host * cut.stride * size_of(type);
    global->address = global->address + skipped;
    view.alignment = static_cast<int>(std::gcd(alignment, skipped.divisor()));
    cut.root_extent = count;
  } else {
    cut.origin = cut.origin ? add(*cut.origin, first) : first;
  }
  return view;
}

AnyTensor AnyTensor::tiled(int axis, const Index& position, const Size& count) const {
  const std::optional<i64> extent = this->axis(axis).extent.known();
  const bool is_wide = position.staged && size_of(position.staged->type) == 8;
  if (is_wide || extent > std::numeric_limits<i32>::max()) {
    return sliced(axis, Value<i64>{position.as(DType::i64)} * count, count);
  }
  return sliced(axis, Value<i32>{position.as(DType::i32)} * count, count);
}

AnyTensor AnyTensor::selected(int axis, const Index& index) const {
  const int number = axis_number(axis);
  AnyTensor view = *this;
  view.fixed.push_back({.axis = axes[number], .index = index});
  view.axes.erase(view.axes.begin() + number);
  return view;
}

AnyTensor AnyTensor::broadcast(int axis, const Size& extent) const {
  if (axis < 0 || axis > rank()) {
    refuse(name, " has rank ", rank(), ", so a new axis cannot go at position ", axis);
  }
  AnyTensor view = *this;
  view.axes.insert(view.axes.begin() + axis, {.extent = extent, .root_extent = extent});
  return view;
}

AnyTensor AnyTensor::unchecked() const {
  AnyTensor view = *this;
  view.checked = false;
  return view;
}

int AnyTensor::row_alignment() const {
  const bool is_memory = is_global() || std::holds_alternative<Address>(storage);
  if (!is_memory || axes.empty() || !(axes.back().stride.is(1) || axes.back().root_extent.is(1))) {
    return 0;
  }
  i64 bytes = std::gcd(alignment, 16);
  const auto step_along = [&](const Axis& outer) {
    if (!outer.root_extent.is(1)) {
      bytes = std::gcd(bytes, outer.stride.divisor() * size_of(type));
    }
  };
  std::for_each(axes.begin(), axes.end() - 1, step_along);
  for (const FixedAxis& entry : fixed) {
    step_along(entry.axis);
  }
  const std::optional<Index>& origin = axes.back().origin;
  while (origin && bytes > size_of(type) && !origin->is_multiple_of(bytes / size_of(type))) {
    bytes /= 2;
  }
  return static_cast<int>(bytes);
}

}  // namespace cubist::detail
