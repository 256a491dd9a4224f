module;
#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

module cubist.kernels.memory;

import :crew;
import :strip;
import :views;

namespace cubist::memory {
namespace {

using Lie = Vectors::Lie;

/// Below this, an index fits 32 bits even where it overhangs.
constexpr i64 narrow_limit = i64{1} << 30;

template <class T>
Indices unravel_as(Value<T> rest, const std::vector<i64>& counts, const std::vector<int>& steps) {
  Indices indices;
  for (auto axis = std::ssize(counts) - 1; axis >= 0; --axis) {
    const Value<T> index = axis == 0 ? rest : rest % counts[axis];
    indices.emplace_back((index * steps[axis]).assume_multiple_of(steps[axis]));
    rest = rest / counts[axis];
  }
  std::ranges::reverse(indices);
  return indices;
}

/// Whether the rows of all are contiguous, and start equally far past a whole vector.
bool are_in_step(const Views& views, int width) {
  const TensorView& lead = views.front();
  return std::ranges::all_of(views, [&](const TensorView& view) {
    bool in_step =
        view.stride(-1) == 1 && view.dtype() != DType::boolean &&
        width * size_of(view.dtype()) >= 4 &&
        (views.size() == 1 || TensorForm::of(view).alignment >= width * size_of(view.dtype()));
    for (int axis = 0; axis < view.rank(); ++axis) {
      in_step = in_step && (view.stride(axis) - lead.stride(axis)) % width == 0;
    }
    return in_step;
  });
}

}  // namespace

void begin_kernel(Scope& s, i64 blocks, int threads, int cluster) {
  s.grid(blocks * cluster, threads);
  s.set_cluster_size(cluster);
  s.release_next_kernel();
  s.wait_for_previous_kernel();
}

std::vector<i64> extents_of(const UntypedTensor& tensor) {
  std::vector<i64> extents(tensor.rank());
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    extents[axis] = *tensor.extent(axis).known();
  }
  return extents;
}

Indices unravel(const Value<i64>& flat, std::vector<i64> extents, const std::vector<int>& steps) {
  std::vector<int> all_steps(extents.size() - steps.size(), 1);
  all_steps.insert(all_steps.end(), steps.begin(), steps.end());
  i64 elements = 1;
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    extents[axis] = ceil_div(extents[axis], all_steps[axis]);
    elements *= extents[axis] * all_steps[axis];
  }
  return elements < narrow_limit ? unravel_as(cast<i32>(flat), extents, all_steps)
                                 : unravel_as(flat, extents, all_steps);
}

Vectors Vectors::along(const Views& views) {
  const int full = full_width(views);
  const int aligned = aligned_width(views, full);
  // A shifted row moves its two ends element by element, which a short one cannot afford.
  if (aligned < full && views.front().extent(-1) >= 16 * full && are_in_step(views, full)) {
    return {Lie::shifted, full};
  }
  return {Lie::along, aligned};
}

Vectors Vectors::along_or_across(const Views& views) {
  const TensorView& lead = views.front();
  const bool rows_are_closer = lead.stride(-2) != 0 && lead.stride(-2) < lead.stride(-1);
  if (lead.extent(-2) == 1 || !(rows_are_closer || lead.extent(-1) == 1)) {
    return along(views);
  }
  return {Lie::across, aligned_width({lead.transposed()}, std::min(full_width(views), 8))};
}

i64 Vectors::strips(const TensorView& view) const {
  i64 count = ceil_div(view.extent(-2), rows());
  for (int axis = 0; axis < view.rank() - 2; ++axis) {
    count *= view.extent(axis);
  }
  return count;
}

i64 Vectors::per_strip(const TensorView& view) const {
  return ceil_div(view.extent(-1) + (lie == Lie::shifted ? width - 1 : 0), positions());
}

CrewShape Vectors::crews(const TensorView& view, const MemoryTiling& tiling, int depth,
                         int threads) const {
  const i64 count = per_strip(view);
  CrewShape shape;
  if (lie == Lie::across) {
    shape.threads = given_or(tiling.threads, std::max(256, tiling.row_threads));
    shape.interleave = power_of_two(ceil_div(view.extent(-2), width), 1, warp_size);
    shape.members = given_or(tiling.row_threads, power_of_two(ceil_div(count, depth), 1,
                                                              shape.threads / shape.interleave));
    shape.interleave = std::min(shape.interleave, shape.threads / shape.members);
    return shape;
  }
  const int fills_sectors =
      power_of_two(count, 1, std::clamp(64 / (width * size_of(view.dtype())), 4, 16));
  shape.members = given_or(tiling.row_threads, power_of_two(ceil_div(count, depth), fills_sectors,
                                                            given_or(tiling.threads, threads)));
  // Blocks that move less than 4 KB cannot start as fast as memory serves them.
  shape.threads =
      given_or(tiling.threads, std::max(shape.members, count > 2 * shape.members ? 128 : 256));
  return shape;
}

Strip::Strip(const UntypedTensor& x, const Vectors& vectors, const Value<i64>& number)
    : vectors_(vectors), length_(*x.extent(-1).known()) {
  std::vector<i64> outer = extents_of(x);
  outer.pop_back();
  row_ = unravel(number, outer, {vectors.rows()});
  if (vectors.lie == Lie::shifted) {
    Indices start = row_;
    start.emplace_back(0);
    shift_ = cast<i64>(x.address(start).bits() / size_of(x.dtype())) & (vectors.width - 1);
  }
}

Value<i64> Strip::position(const Value<i64>& vector, int element) const {
  return vector * vectors_.positions() - shift_ + (vectors_.lie == Lie::across ? 0 : element);
}

Index Strip::column(const Value<i64>& vector, int element) const {
  const int factor = vectors_.lie == Lie::along && element == 0 ? vectors_.width : 1;
  if (length_ < narrow_limit) {
    const Value<i32> first = cast<i32>(vector) * vectors_.positions() - cast<i32>(shift_);
    return (first + element).assume_multiple_of(factor);
  }
  return position(vector, element).assume_multiple_of(factor);
}

Value<bool> Strip::holds(const Value<i64>& vector, int element) const {
  const bool all_alike = vectors_.lie != Lie::shifted && length_ % vectors_.positions() == 0;
  const int further = all_alike ? 0 : element;
  const auto inside = [&](const auto& first) {
    return (first >= -further) & (first < length_ - further);
  };
  return length_ < narrow_limit ? inside(cast<i32>(position(vector))) : inside(position(vector));
}

Value<bool> Strip::is_whole(const Value<i64>& vector) const {
  return holds(vector, 0) & holds(vector, vectors_.width - 1);
}

Indices Strip::indices(const Value<i64>& vector, int element) const {
  Indices at = row_;
  at.insert(vectors_.lie == Lie::across ? at.end() - 1 : at.end(), column(vector, element));
  return at;
}

UntypedLine Strip::load_elements(const UntypedTensor& x, const Value<i64>& vector,
                                 f64 fallback) const {
  std::vector<UntypedLine> elements;
  elements.reserve(vectors_.width);
  for (int element = 0; element < vectors_.width; ++element) {
    elements.push_back(
        x.load_or(indices(vector, element), UntypedLine::repeated(x.dtype(), 1, fallback)));
  }
  return UntypedLine::joined(elements);
}

void Strip::stash(const UntypedTensor& shared, const Indices& slot, const UntypedTensor& x,
                  const Value<i64>& vector, f64 fallback) const {
  const int bytes = vectors_.width * size_of(x.dtype());
  Scope::current().if_(
      is_whole(vector) & x.contains(indices(vector)),
      [&] { copy_async(shared.address(slot), x.address(indices(vector)), bytes); },
      [&] { shared.store_vector(slot, load_elements(x, vector, fallback)); });
}

UntypedLine Strip::load(const UntypedTensor& x, const Value<i64>& vector, f64 fallback) const {
  const UntypedLine padding = UntypedLine::repeated(x.dtype(), vectors_.width, fallback);
  if (vectors_.lie != Lie::shifted) {
    return (vectors_.lie == Lie::across ? x.transposed() : x).load_or(indices(vector), padding);
  }
  Scope& s = Scope::current();
  const auto whole = [&] {
    return s.if_(
        x.contains(indices(vector)),
        [&] { return State::of(x.load_vector(indices(vector), vectors_.width)); },
        [&] { return State::of(padding); });
  };
  const auto by_element = [&] { return State::of(load_elements(x, vector, fallback)); };
  return s.if_(is_whole(vector), whole, by_element).as(x.dtype());
}

void Strip::store(const UntypedTensor& out, const Value<i64>& vector,
                  const UntypedLine& line) const {
  if (vectors_.lie != Lie::shifted) {
    (vectors_.lie == Lie::across ? out.transposed() : out).store_if(indices(vector), line);
    return;
  }
  Scope& s = Scope::current();
  const auto whole = [&] {
    s.if_(out.contains(indices(vector)), [&] { out.store_vector(indices(vector), line); });
  };
  s.if_(is_whole(vector), whole, [&] {
    for (int element = 0; element < vectors_.width; ++element) {
      out.store_if(indices(vector, element), line.at(element));
    }
  });
}

UntypedLine Strip::load_common(const UntypedTensor& common, const Value<i64>& vector) const {
  const int count = vectors_.lie == Lie::shifted ? 1 : vectors_.width;
  std::vector<UntypedLine> parts;
  for (int element = 0; element < vectors_.width; element += count) {
    parts.push_back(
        common.load_or({column(vector, element)}, UntypedLine::repeated(common.dtype(), count, 0)));
  }
  return UntypedLine::joined(parts);
}

}  // namespace cubist::memory
