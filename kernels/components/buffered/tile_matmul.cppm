// The two lowest levels: one warp's product of one k-tile, and the block's.
module;
#include <concepts>
#include <vector>

export module cubist.kernels.components:tile_matmul;

import cubist;
import :precision;
import :stage;

export namespace cubist {

/// The tile level. `multiply` adds to a warp's sums the product of M x K and K x N.
template <class Tile, class T>
concept TileMatmul = requires(Accumulator<AccumulatorOf<T>>& sum, const SharedTile<T>& operand) {
  Tile::multiply(sum, operand, operand);
};

/// mma.sync. K is the contiguous axis, unless the elements have 16 bits.
struct TensorCoreTile {
  template <Scalar T>
    requires(!std::same_as<T, f32>)
  static void multiply(Accumulator<AccumulatorOf<T>>& sum, const SharedTile<T>& lhs,
                       const SharedTile<T>& rhs) {
    if constexpr (needs_promotion(dtype_of<T>)) {
      sum += dot(lhs, rhs);
    } else if constexpr (std::same_as<T, tf32>) {
      // An asynchronous copy stages f32 as it is, and the instruction would truncate it.
      mma(sum, bit_cast<f32>(lhs), bit_cast<f32>(rhs), {.tf32 = true});
    } else {
      mma(sum, lhs, rhs);
    }
  }
};

/// Fused multiply-adds, for f32 that must not be rounded to tf32.
struct FmaTile {
  static void multiply(Accumulator<f32>& sum, const SharedTile<f32>& lhs,
                       const SharedTile<f32>& rhs) {
    mma(sum, lhs, rhs);
  }
};

/// The stage level. `multiply` shares a buffer of each operand among the warps, and `corner` says
/// where this warp's sums lie within the block's.
template <class Level, class T, class S>
concept StageMatmul =
    requires(const S& config, Accumulator<AccumulatorOf<T>>& sum, const SharedTile<T>& operand) {
      { Level::corner(config) } -> std::same_as<GridPosition>;
      Level::multiply(config, sum, operand, operand);
    };

/// A warp for each tile, in row-major order.
template <class Tile>
struct WarpPerTile {
  template <StageConfig S>
  static GridPosition corner(const S& config) {
    const Value<i32> warp = Scope::current().warp();
    return {.row = warp / config.tile_count().n * config.tile_shape().m,
            .column = warp % config.tile_count().n * config.tile_shape().n};
  }

  template <StageConfig S, Scalar T>
    requires TileMatmul<Tile, T>
  static void multiply(const S& config, Accumulator<AccumulatorOf<T>>& sum,
                       const SharedTile<T>& lhs, const SharedTile<T>& rhs) {
    const GridPosition own = corner(config);
    const MatmulShape tile = config.tile_shape();
    Tile::multiply(sum, lhs.rows(own.row, tile.m), rhs.columns(own.column, tile.n));
  }
};

}  // namespace cubist
