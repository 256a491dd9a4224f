module;
#include <concepts>
#include <functional>
#include <optional>
#include <vector>

export module cubist.kernels.components:tile_source;

import cubist;
import :batches;

export namespace cubist {

/// Where a pipelined matmul gets an operand, seen as rows (M, or N) by K. A corner's `column` is
/// its place along K. What lies out of range must arrive as zeros.
template <Scalar T>
struct TileSource {
  Size depth = 0;  ///< K
  Major major = Major::k;
  std::function<void(SlotLoads&, const SharedTile<T>& to, const TilePosition& corner)> load;

  /// Into L2. It may be left empty.
  std::function<void(const SharedTile<T>& like, const TilePosition& corner)> prefetch;

  /// A bound on a dynamic number of rows. Where it is under a tile's, the kernel loads only so
  /// many, and refuses a launch with more.
  std::optional<i64> most_rows;

  /// `rows_by_depth` is A, or the transpose of B. f32 is rounded if `T` is tf32.
  template <Scalar Input, int Rank>
  static TileSource of(const In<Input, Rank>& rows_by_depth, std::optional<i64> most_rows = {}) {
    const InMatrices<Input> matrices = rows_by_depth;
    const auto tile_at = [matrices](const TilePosition& corner) {
      const auto tile = matrix_of(matrices, corner.batch).at(corner.row, corner.column);
      if constexpr (std::same_as<Input, T>) {
        return tile;
      } else {
        return tile.rounded_to_tf32();
      }
    };
    const auto load = [=](SlotLoads& loads, const SharedTile<T>& to, const TilePosition& corner) {
      loads.load(to, tile_at(corner));
    };
    const auto prefetch = [=](const SharedTile<T>& like, const TilePosition& corner) {
      cubist::prefetch(like, tile_at(corner));
    };
    return {.depth = matrices.extent(-1),
            .major = is_column_major(matrices) ? Major::mn : Major::k,
            .load = load,
            .prefetch = prefetch,
            .most_rows = most_rows};
  }
};

}  // namespace cubist
