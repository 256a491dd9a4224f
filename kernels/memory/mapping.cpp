module;
#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.memory;

import :mapping;
import :strip;
import :views;

namespace cubist::memory {
namespace {

using Lines = std::vector<UntypedLine>;

/// The results for one line of each input.
UntypedLine apply(const Elementwise& function, const Lines& lines, int width) {
  Lines results;
  for (int element = 0; element < width; ++element) {
    Lines arguments;
    for (const UntypedLine& line : lines) {
      arguments.push_back(line.at(element));
    }
    results.push_back(function.apply(arguments));
  }
  return UntypedLine::joined(results);
}

UntypedLine load(const UntypedTensor& x, const Indices& at, int width) {
  return x.load_or(at, UntypedLine::repeated(x.dtype(), width, 0));
}

void map_lines(Scope& s, const MapLayout& layout, const MapOperands& operands,
               const MemoryTiling& tiling) {
  const TensorView& out = layout.views.front();
  const int width = aligned_width({out}, full_width(layout.views));
  const bool is_full = width == full_width(layout.views);
  const int threads = given_or(tiling.threads, is_full ? 128 : 256);
  const int depth = given_or(tiling.vectors, is_full ? 2 : 8);
  const i64 lines = out.size() / out.extent(-1) * ceil_div(out.extent(-1), width);
  begin_kernel(s, ceil_div(lines, threads * depth), threads);

  const Value<i64> first =
      cast<i64>(s.block_index()) * (threads * depth) + cast<i64>(s.thread_index());
  std::vector<Indices> places;
  std::vector<Lines> loaded(depth);
  for (int step = 0; step < depth; ++step) {
    places.push_back(unravel(first + step * threads, extents_of(operands.out), {width}));
    for (const UntypedTensor& input : operands.inputs) {
      loaded[step].push_back(load(input, places.back(), width));
    }
  }
  for (int step = 0; step < depth; ++step) {
    operands.out.store_if(places[step], apply(operands.function, loaded[step], width));
  }
}

/// A block's tile of the last two axes. Making one sets the launch.
class Plane {
 public:
  Plane(Scope& s, const UntypedTensor& out, int height, int width, int threads, int overhang = 0) {
    std::vector<i64> extents = extents_of(out);
    const i64 across = ceil_div(extents.back() + overhang, width);
    const i64 down = ceil_div(extents[extents.size() - 2], height);
    is_narrow_ = across * width * down * height < i64{1} << 30;
    extents.resize(extents.size() - 2);
    begin_kernel(s, std::reduce(extents.begin(), extents.end(), across * down, std::multiplies{}),
                 threads);
    const Value<i64> block = cast<i64>(s.block_index());
    outer_ = unravel(block / (across * down), extents, {});
    top_ = block / across % down * height;
    left_ = block % across * width;
  }

  /// The indices of a line that starts at a multiple of `length`, in the tensor or its transpose.
  [[nodiscard]] Indices at(const Value<i32>& row, const Value<i32>& column, int length = 1,
                           bool turned = false) const {
    const auto index = [&](const Value<i64>& corner, const Value<i32>& within, int factor) {
      return is_narrow_ ? Index{(cast<i32>(corner) + within).assume_multiple_of(factor)}
                        : Index{(corner + cast<i64>(within)).assume_multiple_of(factor)};
    };
    Indices indices = outer_;
    indices.push_back(turned ? index(left_, column, 1) : index(top_, row, 1));
    indices.push_back(turned ? index(top_, row, length) : index(left_, column, length));
    return indices;
  }

 private:
  Indices outer_;
  Value<i64> top_ = 0;
  Value<i64> left_ = 0;
  bool is_narrow_ = false;  ///< whether 32 bits hold its indices
};

Lines rows_of(const Lines& columns) {
  Lines rows;
  for (int i = 0; i < columns.front().size(); ++i) {
    Lines elements;
    for (const UntypedLine& column : columns) {
      elements.push_back(column.at(i));
    }
    rows.push_back(UntypedLine::joined(elements));
  }
  return rows;
}

/// Each thread turns a square patch in its registers, so that both ways it moves whole vectors.
void map_patches(Scope& s, const MapLayout& layout, const MapOperands& operands, int side,
                 const MemoryTiling& tiling) {
  const TensorView& out = layout.views.front();
  const int height = power_of_two(out.extent(-2), 1, side);
  const int width = power_of_two(out.extent(-1), 1, side);

  // A block is a grid of patches, and a warp a smaller one, which takes whole sectors both ways.
  const int threads = given_or(tiling.threads, 256);
  const int wanted_down = power_of_two(ceil_div(out.extent(-2), height), 1, threads / 16);
  const int wanted_across = power_of_two(ceil_div(out.extent(-1), width), 1, threads / wanted_down);
  const int across = std::min(threads, given_or(tiling.row_threads, wanted_across));
  const int down = threads / across;
  const int lanes_across = std::max(std::min(across, 4), warp_size / down);
  const Plane plane{s, operands.out, down * height, across * width, threads};
  const Value<i32> warp = s.thread_index() / warp_size;
  const int warps_across = across / lanes_across;
  const Value<i32> row =
      (warp / warps_across * (warp_size / lanes_across) + s.lane() / lanes_across) * height;
  const Value<i32> column = (warp % warps_across * lanes_across + s.lane() % lanes_across) * width;

  std::vector<Lines> by_row(height);
  for (std::size_t input = 0; input < operands.inputs.size(); ++input) {
    const UntypedTensor& x = operands.inputs[input];
    const bool turned = layout.turned[input];
    Lines lines;
    for (int i = 0; i < (turned ? width : height); ++i) {
      lines.push_back(turned ? load(x.transposed(), plane.at(row, column + i, height, true), height)
                             : load(x, plane.at(row + i, column, width), width));
    }
    const Lines rows = turned ? rows_of(lines) : lines;
    for (int i = 0; i < height; ++i) {
      by_row[i].push_back(rows[i]);
    }
  }
  for (int i = 0; i < height; ++i) {
    operands.out.store_if(plane.at(row + i, column, width),
                          apply(operands.function, by_row[i], width));
  }
}

constexpr int tile_side = 64;
constexpr int sector_bytes = 32;

/// Whether its rows are contiguous, and some may start within a sector.
bool splits_sectors(const TensorView& out) {
  return out.stride(-1) == 1 && (!TensorForm::of(out).has_aligned_rows() ||
                                 out.stride(-2) * size_of(out.dtype()) % sector_bytes != 0);
}

/// Without vectors, neighbouring lanes must take neighbouring elements, so turned inputs pass
/// through shared memory. Each row of a tile starts early, at a sector of `out`, since memory is
/// slow to take a sector in two parts.
void map_tiles(Scope& s, const MapLayout& layout, const MapOperands& operands) {
  constexpr int threads = 256;
  const TensorView& out = layout.views.front();
  const int skew = splits_sectors(out) ? sector_bytes / size_of(out.dtype()) : 1;
  const Plane plane{s, operands.out, tile_side, tile_side, threads, skew - 1};
  const Value<i32> thread = s.thread_index();
  std::vector<GridPosition> places;
  for (int first = 0; first < tile_side * tile_side; first += threads) {
    const Value<i32> row = thread / tile_side + first / tile_side;
    const Value<u64> address = operands.out.address(plane.at(row, 0)).bits();
    const Value<i32> early = cast<i32>(cast<u32>(address) / size_of(out.dtype())) & (skew - 1);
    places.push_back({.row = row, .column = thread % tile_side - early});
  }

  std::vector<Lines> by_step(places.size());
  for (std::size_t input = 0; input < operands.inputs.size(); ++input) {
    const UntypedTensor& x = operands.inputs[input];
    if (!layout.turned[input]) {
      for (std::size_t step = 0; step < places.size(); ++step) {
        by_step[step].push_back(load(x, plane.at(places[step].row, places[step].column), 1));
      }
      continue;
    }
    const int columns = tile_side + skew - 1;
    const int padding = std::max(4 / size_of(x.dtype()), 1);  // moves each row on by a bank
    const auto tile = UntypedTensor::shared(s, "tile", x.dtype(), {columns, tile_side + padding});
    const Value<i32> row = thread % tile_side;
    Lines elements;
    for (int first = 0; first < columns; first += threads / tile_side) {
      const Value<i32> column = thread / tile_side + (first - (skew - 1));
      elements.push_back(load(x.transposed(), plane.at(row, column, 1, true), 1));
    }
    for (int step = 0; step < std::ssize(elements); ++step) {
      tile.store_if({thread / tile_side + step * (threads / tile_side), row}, elements[step]);
    }
    s.sync_block();
    for (std::size_t step = 0; step < places.size(); ++step) {
      by_step[step].push_back(load(tile, {places[step].column + (skew - 1), places[step].row}, 1));
    }
  }
  for (std::size_t step = 0; step < places.size(); ++step) {
    operands.out.store_if(plane.at(places[step].row, places[step].column),
                          apply(operands.function, by_step[step], 1));
  }
}

}  // namespace

void map_elements(Scope& s, const MapLayout& layout, const MapOperands& operands,
                  const MemoryTiling& tiling) {
  const TensorView& out = layout.views.front();
  Views as_read{out};
  int tile_bytes = 0;
  for (std::size_t input = 0; input < layout.turned.size(); ++input) {
    if (layout.turned[input]) {
      as_read.push_back(layout.views[input + 1].transposed());
      tile_bytes += tile_side * tile_side * size_of(as_read.back().dtype());
    }
  }
  if (as_read.size() == 1) {
    map_lines(s, layout, operands, tiling);
    return;
  }
  const int side = std::min(full_width(layout.views), 8);
  // With many inputs, the stores count for little, and a tile's elements would not fit in
  // registers.
  const bool is_unaligned =
      aligned_width(as_read, side) < side || (splits_sectors(out) && operands.inputs.size() <= 4);
  if (is_unaligned && 2 * tile_bytes <= s.target().shared_bytes &&
      2 * std::min(out.extent(-1), out.extent(-2)) >= tile_side) {
    map_tiles(s, layout, operands);
  } else {
    map_patches(s, layout, operands, side, tiling);
  }
}

}  // namespace cubist::memory
