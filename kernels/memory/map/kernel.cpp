// Element-wise kernels, in the order of the output's memory. An input that lies the other way takes
// a tiled transpose: in registers, or through padded shared memory if rows are unaligned.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.memory;

import cubist.kernels.gelu;
import :map_kernel;
import :row_tiling;

namespace cubist::memory {
namespace {

using Tiles = std::vector<UntypedTile>;

constexpr int transposing_threads = 256;

std::vector<UntypedTensor> tensors_of(const MapOperands& operands) {
  std::vector<UntypedTensor> all = operands.inputs;
  all.push_back(operands.out);
  return all;
}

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
  if (tiling.rows == 1) {
    tiling.end_past_last_row(down, tensors_of(operands));
  }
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

  [[nodiscard]] Indices corner() const {
    return with_outer(position(down_, rows_, longest_), position(across_, columns_, longest_));
  }

  [[nodiscard]] Indices with_outer(const Index& row, const Index& column) const {
    Indices at = outer_;
    at.push_back(row);
    at.push_back(column);
    return at;
  }

  /// Those of the corner.
  template <class T>
  [[nodiscard]] Value<T> row() const {
    return cast<T>(down_) * rows_;
  }

  template <class T>
  [[nodiscard]] Value<T> column() const {
    return cast<T>(across_) * columns_;
  }

  [[nodiscard]] bool is_narrow() const { return longest_ < narrow_extent; }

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
class SharedTranspose {
 public:
  SharedTranspose(Scope& s, const MapForms& forms, const MapOperands& operands, int threads)
      : operands_(operands),
        step_(threads / tile_side),
        skew_(splits_sectors(forms.front()) ? sector_bytes / size_of(operands.out.dtype()) : 1),
        columns_(static_cast<int>(ceil_div(tile_side + skew_ - 1, step_)) * step_),
        tile_(s, forms.front().view(), operands.out, tile_side, tile_side, threads, skew_ - 1) {
    for (const TensorForm& input : std::span{forms}.subspan(1)) {
      const int padding = std::max(4 / size_of(input.dtype), 1);  // moves each row on by a bank
      buffers_.emplace_back();
      if (is_transposed(input)) {
        buffers_.back().emplace(
            UntypedTensor::shared(s, "tile", input.dtype, {columns_, tile_side + padding}));
      }
    }
  }

  /// Most tiles lie inside the tensors and need no masks. Their indices have 64 bits, so that each
  /// address is the one before it plus a constant.
  void run(Scope& s) const {
    const Value<i64> first = tile_.column<i64>() - (skew_ - 1);
    const Value<bool> is_inside = (first >= 0) & (first + columns_ <= operands_.out.extent(-1)) &
                                  (tile_.row<i64>() + tile_side <= operands_.out.extent(-2));
    s.if_(
        is_inside, [&] { move<i64>(s, false); },
        [&] { tile_.is_narrow() ? move<i32>(s, true) : move<i64>(s, true); });
  }

 private:
  static UntypedLine load(const UntypedTensor& x, const Indices& at, bool masked) {
    return masked ? x.load_or(at, UntypedLine::repeated(x.dtype(), 1, 0)) : x.load_vector(at, 1);
  }

  /// The elements by which a row of the tile starts early.
  [[nodiscard]] Value<i32> early(const Value<i32>& row) const {
    const auto place = [&](int below) {
      const Address start =
          operands_.out.address(tile_.with_outer(tile_.row<i64>() + below, tile_.column<i64>()));
      return cast<i32>(cast<u32>(start.bits()) / size_of(operands_.out.dtype())) & (skew_ - 1);
    };
    return (place(0) + row * (place(1) - place(0))) & (skew_ - 1);
  }

  /// A thread takes one column of every `step_`th row: first of each buffer, and then of the tile.
  template <class T>
  void move(Scope& s, bool masked) const {
    const Value<i32> lane = s.thread_index() % tile_side;
    const Value<i32> first = s.thread_index() / tile_side;
    for (std::size_t input = 0; input < buffers_.size(); ++input) {
      std::vector<UntypedLine> elements;
      for (int i = 0; buffers_[input] && i < columns_; i += step_) {
        const Value<T> column = tile_.column<T>() + cast<T>(first) + (i - skew_ + 1);
        elements.push_back(load(operands_.inputs[input],
                                tile_.with_outer(tile_.row<T>() + cast<T>(lane), column), masked));
      }
      for (int i = 0; const UntypedLine& element : elements) {
        buffers_[input]->store_vector({first + step_ * i++, lane}, element);
      }
    }
    sync_team();

    std::vector<std::pair<Indices, UntypedLine>> results;
    for (int i = 0; i < tile_side; i += step_) {
      const Value<i32> column = lane - early(first + i);
      const Indices at = tile_.with_outer(tile_.row<T>() + cast<T>(first) + i,
                                          tile_.column<T>() + cast<T>(column));
      std::vector<UntypedLine> elements;
      elements.reserve(buffers_.size());
      for (std::size_t input = 0; input < buffers_.size(); ++input) {
        elements.push_back(buffers_[input]
                               ? buffers_[input]->load_vector({column + (skew_ - 1), first + i}, 1)
                               : load(operands_.inputs[input], at, masked));
      }
      results.emplace_back(at, operands_.function(elements));
    }
    for (const auto& [at, result] : results) {
      masked ? operands_.out.store_if(at, result) : operands_.out.store_vector(at, result);
    }
  }

  const MapOperands& operands_;
  int step_;
  int skew_;
  int columns_;  ///< of `out`, that a buffer holds
  BlockTile tile_;
  std::vector<std::optional<UntypedTensor>> buffers_;  ///< for each input that is transposed
};

void map_tiles(Scope& s, const MapForms& forms, const MapOperands& operands,
               const MemoryTiling& tiling) {
  const int threads = std::max(given_or(tiling.threads, transposing_threads), tile_side);
  const SharedTranspose transpose{s, forms, operands, threads};
  if (operands.inputs.size() == 1 && full_width(forms) >= 4 && threads == transposing_threads) {
    s.set_blocks_per_sm(6);
  }
  transpose.run(s);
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
  require_same_extents(s, tensors_of(operands), operands.out.rank());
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
  return result == DType::f32 ? detail::erf_gelu<f32>(x) : short_gelu(x);
}

}  // namespace cubist::memory
