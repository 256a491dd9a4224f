// The two lowest levels: one warp's product of one k-tile, and the block's.
module;
#include <concepts>
#include <cstddef>
#include <optional>
#include <vector>

export module cubist.kernels.components:tile_matmul;

import cubist;
import :precision;
import :stage;

export namespace cubist {

/// The tile level. `multiply` adds to a warp's sums the product of as many of the readers' first
/// rows and columns.
template <class Tile, class T>
concept TileMatmul = requires(Accumulator<AccumulatorOf<T>>& sum, const BufferReader<T>& reader) {
  Tile::multiply(sum, reader, reader);
};

/// ldmatrix and mma.sync. K is the contiguous axis, unless the elements have 16 bits.
struct TensorCoreTile {
  template <Scalar T>
  static void multiply(Accumulator<AccumulatorOf<T>>& sum, const BufferReader<T>& lhs,
                       const BufferReader<T>& rhs) {
    using Sum = AccumulatorOf<T>;
    const RegisterTile<Sum> before = sum.read();
    const bool promotes = needs_promotion(dtype_of<T>);
    std::vector<Value<Sum>> sums =
        (promotes ? RegisterTile<Sum>::filled(before.rows(), before.columns(), 0) : before)
            .elements();
    for (int k = 0; k < lhs.depth; k += 32 / sizeof(T)) {
      const std::vector<Fragment> left = fragments(lhs, InputIdent::lhs, before.rows(), k);
      const std::vector<Fragment> right = fragments(rhs, InputIdent::rhs, before.columns(), k);
      auto next = sums.begin();
      for (const Fragment& a : left) {
        for (const Fragment& b : right) {
          for (int part = 0; part < 2; ++part, next += 4) {
            const Line<Sum, 4> added = mma_sync<T>(a, {b[2 * part], b[2 * part + 1]},
                                                   {next[0], next[1], next[2], next[3]});
            for (int i = 0; i < 4; ++i) {
              next[i] = added[i];
            }
          }
        }
      }
    }
    const auto product = RegisterTile<Sum>::from_elements(before.rows(), before.columns(), sums);
    sum = promotes ? before + product : product;
  }

 private:
  /// 16 rows by 32 bytes, as four 8 x 8 matrices. An instruction's operand must be in neighbouring
  /// registers, so they go down first on the left, and along K first on the right.
  using Fragment = Line<u32, 4>;

  template <Scalar T>
  static std::vector<Fragment> fragments(const BufferReader<T>& reader, InputIdent ident,
                                         int extent, int k) {
    const bool transposed = reader.major == Major::mn;
    if (transposed && sizeof(T) != 2) {
      refuse("tensor cores read ", name_of(dtype_of<T>),
             " only along K; stage it that way with SyncCyclicLoading");
    }
    const Value<i32> lane = Scope::current().lane();
    const Value<i32> matrix = lane / 8;
    const Value<i32> down = (ident == InputIdent::lhs ? matrix % 2 : matrix / 2) * 8;
    const Value<i32> along =
        (ident == InputIdent::lhs ? matrix / 2 : matrix % 2) * StageBuffer<T>::run;
    const Value<i32> own_mn = transposed ? down : down + lane % 8;
    const Value<i32> own_k = transposed ? along + lane % 8 : along;
    std::vector<Fragment> all;
    for (int first = 0; first < extent; first += 16) {
      const Fragment words = load_matrix<4>(reader.at(own_mn, own_k, first, k), transposed);
      if constexpr (std::same_as<T, tf32>) {
        // An asynchronous copy stages f32 as it is, and the instruction would truncate it.
        all.push_back(bit_cast<Fragment>(cast<tf32>(bit_cast<Line<f32, 4>>(words))));
      } else {
        all.push_back(words);
      }
    }
    return all;
  }
};

/// Fused multiply-adds, for f32 that must not be rounded to tf32.
struct FmaTile {
  static void multiply(Accumulator<f32>& sum, const BufferReader<f32>& lhs,
                       const BufferReader<f32>& rhs);
};

/// The stage level. `multiply` shares a buffer of each operand among the warps, and `corner` says
/// where this warp's sums lie within the block's.
template <class Level, class T, class S>
concept StageMatmul =
    requires(const S& config, Accumulator<AccumulatorOf<T>>& sum, const BufferReader<T>& reader) {
      { Level::corner(config) } -> std::same_as<GridPosition>;
      Level::multiply(config, sum, reader, reader);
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
                       const BufferReader<T>& lhs, const BufferReader<T>& rhs) {
    const GridPosition own = corner(config);
    Tile::multiply(sum, lhs.from(own.row), rhs.from(own.column));
  }
};

}  // namespace cubist
