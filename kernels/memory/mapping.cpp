// Element-wise kernels, in the order of the output's memory. An input that lies the other way takes
// a tiled transpose: in registers, or through padded shared memory if rows are unaligned.
module;
#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.memory;

import :mapping;
import :tiling;
import :views;

namespace cubist::memory {
namespace {

using Tiles = std::vector<UntypedTile>;

void map_rows(Scope& s, const MapLayout& layout, const MapOperands& operands,
              const MemoryTiling& given) {
  const Views out{layout.views.front()};
  const RowTiling vectors = RowTiling::along(out, full_width(layout.views));
  const bool is_full = vectors.window.vector == full_width(layout.views);
  const int depth = given_or(given.vectors, is_full ? 2 : 8);
  RowTiling tiling = vectors.spread(out, given, depth, is_full ? 128 : 256);
  tiling.rows *= static_cast<int>(std::max<i64>(depth / tiling.depth(), 1));
  const int columns = tiling.columns(depth);
  const i64 across = ceil_div(tiling.length, columns);
  begin_kernel(s, tiling.tiles_down() * across, tiling.threads);

  const RowWindow window =
      tiling.at(operands.out, s.block_index() / across, s.block_index() % across, columns);
  Tiles inputs;
  for (const UntypedIn& input : operands.inputs) {
    inputs.push_back(window.load(input));
  }
  window.store(operands.out, operands.function(inputs));
}

/// A block's tile of the last two axes. Making one sets the launch.
class BlockTile {
 public:
  BlockTile(Scope& s, const TensorView& out, int rows, int columns, int threads, int overhang = 0)
      : rows_(rows), columns_(columns), longest_(std::max(out.extent(-2), out.extent(-1))) {
    const i64 across = ceil_div(out.extent(-1) + overhang, columns);
    const i64 down = ceil_div(out.extent(-2), rows);
    begin_kernel(s, out.size() / (out.extent(-2) * out.extent(-1)) * down * across, threads);
    across_ = s.block_index() % across;
    down_ = s.block_index() / across % down;
    Value<i32> rest = s.block_index() / (across * down);
    for (int axis = out.rank() - 3; axis >= 0; --axis) {
      outer_.insert(outer_.begin(), Value<i32>{rest % out.extent(axis)});
      rest = rest / out.extent(axis);
    }
  }

  /// Or that of a tile which starts `early` columns before it.
  [[nodiscard]] Indices corner(int early = 0) const {
    Indices at = outer_;
    at.push_back(position(down_, rows_, longest_));
    at.push_back(position(across_, columns_, longest_, -early));
    return at;
  }

  /// Of the elements at these distances from the corner.
  [[nodiscard]] std::vector<IndexTile> indices(const RegisterTile<i32>& row,
                                               const RegisterTile<i32>& column) const {
    std::vector<IndexTile> at(outer_.begin(), outer_.end());
    if (longest_ < narrow_extent) {
      at.insert(at.end(), {row + down_ * rows_, column + across_ * columns_});
    } else {
      at.insert(at.end(), {cast<i64>(row) + cast<i64>(down_) * rows_,
                           cast<i64>(column) + cast<i64>(across_) * columns_});
    }
    return at;
  }

 private:
  int rows_;
  int columns_;
  i64 longest_;
  Indices outer_;
  Value<i32> down_ = 0;
  Value<i32> across_ = 0;
};

/// Each thread holds a square patch, so that both ways it moves whole vectors.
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
  const int lanes_down = warp_size / lanes_across;
  const int warps_across = across / lanes_across;
  const int warps_down = down / lanes_down;
  const TileLayout patches{.rows = down * height,
                           .columns = across * width,
                           .row_of = {{{lanes_across, 0},
                                       {lanes_down, height},
                                       {warps_across, 0},
                                       {warps_down, lanes_down * height}},
                                      {{width, 0}, {height, 1}}},
                           .column_of = {{{lanes_across, width},
                                          {lanes_down, 0},
                                          {warps_across, lanes_across * width},
                                          {warps_down, 0}},
                                         {{width, 1}, {height, 0}}}};

  const Indices corner = BlockTile{s, out, patches.rows, patches.columns, threads}.corner();
  Tiles inputs;
  for (const UntypedIn& input : operands.inputs) {
    inputs.push_back(
        to_registers(input.at(corner), patches.rows, patches.columns).with_layout(patches));
  }
  copy(operands.out.at(corner), operands.function(inputs));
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
  const BlockTile tile{s, out, tile_side, tile_side, threads, skew - 1};
  if (operands.inputs.size() == 1 && full_width(layout.views) >= 4) {
    s.set_blocks_per_sm(6);
  }
  const TileLayout lanes_along =
      TileLayout::blocked(tile_side, tile_side, threads / warp_size, 1, tile_side);
  const RegisterTile<i32> row = arange(tile_side).transposed();
  const auto start = cast<u32>(operands.out.address(tile.corner()).bits()) / size_of(out.dtype());
  const auto early =
      (cast<i32>(start) + row * static_cast<int>(out.stride(-2) % skew)) & (skew - 1);
  const RegisterTile<i32> column = (arange(tile_side) - early).with_layout(lanes_along);
  const std::vector<IndexTile> at = tile.indices(row, column);

  Tiles inputs;
  for (std::size_t input = 0; input < operands.inputs.size(); ++input) {
    const UntypedTensor& x = operands.inputs[input];
    if (!layout.turned[input]) {
      inputs.push_back(gather(x, at).with_layout(lanes_along));
      continue;
    }
    Indices from = tile.corner(skew - 1);
    std::swap(from.back(), from[from.size() - 2]);
    const int columns = tile_side + skew - 1;
    const int padding = std::max(4 / size_of(x.dtype()), 1);  // moves each row on by a bank
    const auto buffer = UntypedTensor::shared(s, "tile", x.dtype(), {columns, tile_side + padding});
    copy(buffer.at({0, 0}), to_registers(x.transposed().at(from), columns, tile_side)
                                .with_layout(TileLayout::blocked(
                                    columns, tile_side, threads / warp_size, 1, tile_side)));
    sync_team();
    inputs.push_back(gather(buffer, {column + (skew - 1), row}));
  }
  scatter(operands.out, operands.function(inputs), at);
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
    map_rows(s, layout, operands, tiling);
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
