// Element-wise kernels, in the order of the output's memory. An input that lies the other way takes
// a tiled transpose: in registers, or through padded shared memory if rows are unaligned.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <limits>
#include <numbers>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.memory;

import :map_kernel;
import :row_tiling;

namespace cubist::memory {
namespace {

using Tiles = std::vector<UntypedTile>;

constexpr int transposing_threads = 256;

struct RowSchedule {
  RowTiling tiling;
  int columns;  ///< of a tile

  static RowSchedule of(const MapForms& forms, const MemoryTiling& given) {
    const RowTiling vectors = RowTiling::along({forms.front()}, full_width(forms));
    const bool is_full = vectors.window.vector == full_width(forms);
    const int depth = given_or(given.vectors, is_full ? 2 : 8);
    RowTiling tiling = vectors.spread(forms.front(), given, depth, is_full ? 128 : 256);
    tiling.rows *= static_cast<int>(std::max<i64>(depth / tiling.depth(), 1));
    return {tiling, tiling.columns(depth)};
  }
};

void map_rows(Scope& s, const RowSchedule& schedule, const MapOperands& operands) {
  const auto& [tiling, columns] = schedule;
  require_indexable(s, operands.out.extent(-1), tiling.length);
  const Size tiles_across = ceil_div(operands.out.extent(-1), columns);
  const Size tiles_down = ceil_div(tiling.row_count(s, {operands.out}), tiling.rows);
  begin_kernel(s, tiles_down * tiles_across, tiling.threads);

  const auto [down, across] = tiles_down.is(1) ? FastDivisor::Result{0, s.block_index()}
                                               : divided(s.block_index(), tiles_across);
  const RowWindow window = tiling.at(operands.out, down, across, columns);
  Tiles inputs;
  for (const UntypedTensor& input : operands.inputs) {
    inputs.push_back(window.load(input));
  }
  window.store(operands.out, UntypedTile::zip(inputs, operands.function));
}

/// A block's tile of the last two axes. Making one sets the launch.
class BlockTile {
 public:
  BlockTile(Scope& s, const TensorView& typical, const UntypedTensor& out, int rows, int columns,
            int threads, int overhang = 0)
      : rows_(rows), columns_(columns), longest_(std::max(typical.extent(-2), typical.extent(-1))) {
    require_indexable(s, max(out.extent(-2), out.extent(-1)), longest_);
    const Size across = ceil_div(out.extent(-1) + overhang, columns);
    const Size down = ceil_div(out.extent(-2), rows);
    Size matrices = 1;
    for (int axis = 0; axis < out.rank() - 2; ++axis) {
      matrices = matrices * out.extent(axis);
    }
    begin_kernel(s, matrices * down * across, threads);
    Value<i32> rest = s.block_index();
    const auto take = [&](const Size& count, bool is_last) {
      const auto [quotient, remainder] =
          is_last ? FastDivisor::Result{0, rest} : divided(rest, count);
      rest = quotient;
      return remainder;
    };
    across_ = take(across, false);
    down_ = take(down, out.rank() == 2);
    for (int axis = out.rank() - 3; axis >= 0; --axis) {
      outer_.insert(outer_.begin(), take(out.extent(axis), axis == 0));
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
void map_patches(Scope& s, const MapForms& forms, const MapOperands& operands, int side,
                 const MemoryTiling& tiling) {
  const TensorView out = forms.front().view();
  const int height = power_of_two(out.extent(-2), 1, side);
  const int width = power_of_two(out.extent(-1), 1, side);

  // A block is a grid of patches, and a warp a smaller one, which takes whole sectors both ways.
  const int threads = given_or(tiling.threads, transposing_threads);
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

  const Indices corner =
      BlockTile{s, out, operands.out, patches.rows, patches.columns, threads}.corner();
  Tiles inputs;
  for (const UntypedTensor& input : operands.inputs) {
    inputs.push_back(
        to_registers(input.at(corner), patches.rows, patches.columns).with_layout(patches));
  }
  copy(operands.out.at(corner), UntypedTile::zip(inputs, operands.function));
}

constexpr int tile_side = 64;

/// Whether its rows are contiguous, and some may start within a sector.
bool splits_sectors(const TensorForm& form) {
  const TensorView out = form.view();
  return out.stride(-1) == 1 &&
         (!form.has_aligned_rows() || out.stride(-2) * size_of(out.dtype()) % sector_bytes != 0);
}

/// Without vectors, neighbouring lanes must take neighbouring elements, so transposed inputs pass
/// through shared memory. Each row of a tile starts early, at a sector of `out`, since memory is
/// slow to take a sector in two parts.
void map_tiles(Scope& s, const MapForms& forms, const MapOperands& operands,
               const MemoryTiling& tiling) {
  const int threads = std::max(given_or(tiling.threads, transposing_threads), tile_side);
  const TensorView out = forms.front().view();
  const int skew = splits_sectors(forms.front()) ? sector_bytes / size_of(out.dtype()) : 1;
  const BlockTile tile{s, out, operands.out, tile_side, tile_side, threads, skew - 1};
  if (operands.inputs.size() == 1 && full_width(forms) >= 4 && threads == transposing_threads) {
    s.set_blocks_per_sm(6);
  }
  const TileLayout lanes_along =
      TileLayout::blocked(tile_side, tile_side, threads / warp_size, 1, tile_side);
  const RegisterTile<i32> row = arange(tile_side).transposed();
  const auto place_of = [&](const Indices& at) {
    return cast<i32>(cast<u32>(operands.out.address(at).bits()) / size_of(out.dtype()));
  };
  Value<i32> pitch = static_cast<int>(out.stride(-2) % skew);
  if (!forms.front().is_exact()) {
    const Indices origin(out.rank(), 0);
    Indices below = origin;
    below[out.rank() - 2] = 1;
    pitch = (place_of(below) - place_of(origin)) & (skew - 1);
  }
  const auto early = ((place_of(tile.corner()) & (skew - 1)) + row * pitch) & (skew - 1);
  const RegisterTile<i32> column = (arange(tile_side) - early).with_layout(lanes_along);
  const std::vector<IndexTile> at = tile.indices(row, column);

  Tiles inputs;
  for (std::size_t input = 0; input < operands.inputs.size(); ++input) {
    const UntypedTensor& x = operands.inputs[input];
    if (!is_transposed(forms[input + 1])) {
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
  scatter(operands.out, UntypedTile::zip(inputs, operands.function), at);
}

enum class Method : u8 { rows, patches, tiles };

int patch_side(const MapForms& forms) {
  return std::min(full_width(forms), 8);
}

Method method_for(const Target& target, const MapForms& forms) {
  FormList as_read{forms.front()};
  int tile_bytes = 0;
  for (const TensorForm& input : std::span{forms}.subspan(1)) {
    if (is_transposed(input)) {
      as_read.push_back(input.transposed());
      tile_bytes += tile_side * tile_side * size_of(input.dtype);
    }
  }
  if (as_read.size() == 1) {
    return Method::rows;
  }
  const TensorView out = forms.front().view();
  // With many inputs, the stores count for little, and a tile's elements would not fit in
  // registers.
  const bool is_unaligned = aligned_width(as_read, patch_side(forms)) < patch_side(forms) ||
                            (splits_sectors(forms.front()) && forms.size() <= 5);
  return is_unaligned && 2 * tile_bytes <= target.shared_bytes &&
                 2 * std::min(out.extent(-1), out.extent(-2)) >= tile_side
             ? Method::tiles
             : Method::patches;
}

Value<f32> exact_gelu(const Value<f32>& x) {
  return max(x, std::numeric_limits<f32>::lowest()) * 0.5F *
         (1 + erf(x * (std::numbers::sqrt2_v<f32> / 2)));
}

/// Half the instructions of erf, and closer than a 16-bit result can show. The polynomial is a fit
/// to log2 of the normal distribution's tail, which underflows past its end.
Value<f32> short_gelu(const Value<f32>& x) {
  constexpr std::array fit{-2.16616898e-06F, 5.67412845e-05F,  -8.43156200e-04F, 8.00376978e-03F,
                           -5.26340802e-02F, -4.60010888e-01F, -1.15064860e+00F, -1.0F};
  const Value<f32> distance = min(abs(x), 13.5F);
  Value<f32> log_tail = 3.54298484e-08F;
  for (const f32 coefficient : fit) {
    log_tail = fma(log_tail, distance, coefficient);
  }
  return fma(-distance, fast::exp2(log_tail), max(x, 0));
}

}  // namespace

bool is_transposed(const TensorForm& input) {
  const TensorView view = input.view();
  return view.rank() > 1 && view.stride(-2) != 0 && view.stride(-2) < view.stride(-1);
}

std::vector<MemoryTiling> map_tilings(const Target& target, const MapForms& forms) {
  const Method method = method_for(target, forms);
  return distinct_tilings([&](const MemoryTiling& tiling) {
    if (method != Method::rows) {
      return std::vector<i64>{given_or(tiling.threads, transposing_threads)};
    }
    const RowSchedule schedule = RowSchedule::of(forms, tiling);
    return std::vector<i64>{schedule.tiling.threads, schedule.tiling.rows, schedule.columns};
  });
}

void map_elements(Scope& s, const MapForms& forms, const MapOperands& operands,
                  const MemoryTiling& tiling) {
  check_tiling(s.target(), tiling);
  std::vector<UntypedTensor> all = operands.inputs;
  all.push_back(operands.out);
  require_same_extents(s, all, operands.out.rank());
  switch (method_for(s.target(), forms)) {
    case Method::rows:
      return map_rows(s, RowSchedule::of(forms, tiling), operands);
    case Method::patches:
      return map_patches(s, forms, operands, patch_side(forms), tiling);
    case Method::tiles:
      return map_tiles(s, forms, operands, tiling);
  }
}

Value<f32> gelu_for(DType result, const Value<f32>& x) {
  return result == DType::f32 ? exact_gelu(x) : short_gelu(x);
}

}  // namespace cubist::memory
