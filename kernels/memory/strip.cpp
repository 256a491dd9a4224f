module;
#include <algorithm>
#include <array>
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

/// Half of a line's elements, from `start`, which is in its first half.
UntypedLine first_half_from(const UntypedLine& line, const Value<i32>& start) {
  std::vector<Value<u32>> words = State::of(line).words;
  const int half = static_cast<int>(words.size()) / 2;
  const Value<u32> bytes = cast<u32>(start) * size_of(line.dtype());
  for (int jump = half / 2; jump >= 1; jump /= 2) {
    for (int i = 0; i < half + jump; ++i) {
      words[i] = select((bytes & (4 * jump)) != 0, words[i + jump], words[i]);
    }
  }
  State moved;
  for (int i = 0; i < half; ++i) {
    moved.words.push_back(permute_bytes(words[i], words[i + 1], 0x3210 + 0x1111 * (bytes & 3)));
  }
  return moved.as(line.dtype());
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

Vectors Vectors::along(const Views& views, Lie unaligned) {
  const int full = full_width(views);
  const int aligned = aligned_width(views, full);
  // The row's two ends then move element by element, which a short one cannot afford.
  const int fewest = unaligned == Lie::trimmed && aligned == 1 ? 4 : 16;
  if (aligned < full && views.front().extent(-1) >= fewest * full && are_in_step(views, full)) {
    return {unaligned, full};
  }
  return {Lie::along, aligned};
}

Vectors Vectors::along_or_across(const Views& views, Lie unaligned) {
  const TensorView& lead = views.front();
  const bool rows_are_closer = lead.stride(-2) != 0 && lead.stride(-2) < lead.stride(-1);
  if (lead.extent(-2) == 1 || !(rows_are_closer || lead.extent(-1) == 1)) {
    return along(views, unaligned);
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

i64 Vectors::per_strip(i64 length) const {
  if (lie == Lie::trimmed) {
    return length / width;
  }
  return ceil_div(length + (lie == Lie::shifted ? width - 1 : 0), positions());
}

CrewShape Vectors::crews(const TensorView& view, const MemoryTiling& tiling, int depth,
                         int threads) const {
  const i64 count = per_strip(view.extent(-1));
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
    : vectors_(vectors), length_(*x.extent(-1).known()), count_(vectors.per_strip(length_)) {
  std::vector<i64> outer = extents_of(x);
  outer.pop_back();
  row_ = unravel(number, outer, {vectors.rows()});
  if (vectors.lie == Lie::shifted || vectors.lie == Lie::trimmed) {
    Indices first = row_;
    first.emplace_back(0);
    const Value<i32> offset = cast<i32>(x.address(first).bits() / size_of(x.dtype()));
    const int mask = vectors.width - 1;
    start_ = vectors.lie == Lie::shifted ? -(offset & mask) : (-(offset & mask)) & mask;
  }
}

std::optional<Strip> Strip::ends() const {
  if (vectors_.lie != Lie::trimmed) {
    return std::nullopt;
  }
  Strip ends = *this;
  ends.vectors_ = {};
  ends.count_ = length_ - (length_ - (width() - 1)) / width() * width();
  ends.start_ = 0;
  ends.gap_.emplace(Gap{start_, (length_ - cast<i64>(start_)) & -width()});
  return ends;
}

Value<i64> Strip::position(const Value<i64>& vector, int element) const {
  if (gap_) {
    return vector + select(vector < cast<i64>(gap_->start), 0, gap_->length);
  }
  const int further = vectors_.lie == Lie::across ? 0 : element;
  return vector * vectors_.positions() + cast<i64>(start_) + further;
}

Index Strip::column(const Value<i64>& vector, int element) const {
  const int factor = vectors_.lie == Lie::along && element == 0 ? vectors_.width : 1;
  if (length_ < narrow_limit && !gap_) {
    const Value<i32> first = cast<i32>(vector) * vectors_.positions() + start_;
    return (first + element).assume_multiple_of(factor);
  }
  return position(vector, element).assume_multiple_of(factor);
}

Value<bool> Strip::holds(const Value<i64>& vector, int element) const {
  int further = element;
  if (vectors_.lie == Lie::trimmed) {
    further = width() - 1;
  } else if (vectors_.lie != Lie::shifted && length_ % vectors_.positions() == 0) {
    further = 0;
  }
  const auto inside = [&](const auto& first) {
    return (first >= -further) & (first < length_ - further);
  };
  return length_ < narrow_limit ? inside(cast<i32>(position(vector))) : inside(position(vector));
}

Value<bool> Strip::is_whole(const UntypedTensor& x, const Value<i64>& vector) const {
  return x.contains(indices(vector)) & x.contains(indices(vector, width() - 1));
}

Indices Strip::indices(const Value<i64>& vector, int element) const {
  Indices at = row_;
  at.insert(vectors_.lie == Lie::across ? at.end() - 1 : at.end(), column(vector, element));
  return at;
}

/// What a vector that is not whole holds.
UntypedLine Strip::load_elements(const UntypedTensor& x, const Value<i64>& vector,
                                 f64 fallback) const {
  if (vectors_.lie == Lie::trimmed) {
    return UntypedLine::repeated(x.dtype(), width(), fallback);
  }
  std::vector<UntypedLine> elements;
  elements.reserve(width());
  for (int element = 0; element < width(); ++element) {
    elements.push_back(
        x.load_or(indices(vector, element), UntypedLine::repeated(x.dtype(), 1, fallback)));
  }
  return UntypedLine::joined(elements);
}

void Strip::stash(const UntypedTensor& shared, const Indices& slot, const UntypedTensor& x,
                  const Value<i64>& vector, f64 fallback) const {
  const int bytes = width() * size_of(x.dtype());
  Scope::current().if_(
      is_whole(x, vector),
      [&] { copy_async(shared.address(slot), x.address(indices(vector)), bytes); },
      [&] { shared.store_vector(slot, load_elements(x, vector, fallback)); });
}

UntypedLine Strip::load(const UntypedTensor& x, const Value<i64>& vector, f64 fallback) const {
  if (vectors_.lie == Lie::along || vectors_.lie == Lie::across) {
    const UntypedLine padding = UntypedLine::repeated(x.dtype(), width(), fallback);
    return (vectors_.lie == Lie::across ? x.transposed() : x).load_or(indices(vector), padding);
  }
  const auto whole = [&] { return State::of(x.load_vector(indices(vector), width())); };
  const auto by_element = [&] { return State::of(load_elements(x, vector, fallback)); };
  return Scope::current().if_(is_whole(x, vector), whole, by_element).as(x.dtype());
}

void Strip::store(const UntypedTensor& out, const Value<i64>& vector,
                  const UntypedLine& line) const {
  if (vectors_.lie == Lie::along || vectors_.lie == Lie::across) {
    (vectors_.lie == Lie::across ? out.transposed() : out).store_if(indices(vector), line);
    return;
  }
  const auto whole = [&] { out.store_vector(indices(vector), line); };
  Scope::current().if_(is_whole(out, vector), whole, [&] {
    for (int element = 0; element < width() && vectors_.lie == Lie::shifted; ++element) {
      out.store_if(indices(vector, element), line.at(element));
    }
  });
}

UntypedLine Strip::load_common(const UntypedTensor& common, const Value<i64>& vector) const {
  const UntypedLine zeros = UntypedLine::repeated(common.dtype(), width(), 0);
  if (vectors_.lie == Lie::along) {
    return common.load_or({column(vector, 0)}, zeros);
  }
  // The two vectors that this one straddles cost L1 a quarter of what its elements would.
  const auto aligned = [&](const Value<i64>& number) {
    return common.load_or({(cast<i32>(number) * width()).assume_multiple_of(width())}, zeros);
  };
  return first_half_from(UntypedLine::joined(std::array{aligned(vector), aligned(vector + 1)}),
                         start_);
}

}  // namespace cubist::memory
