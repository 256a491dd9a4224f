// A team's `StoreBuffers`, bound to a batch of matrices.
module;
#include <functional>
#include <optional>
#include <string>
#include <vector>

export module cubist.kernels.components:tile_store;

import cubist;
import :batches;
import :finish;

export namespace cubist {

/// Make it within the team's role, outside any loop. For each tile, `put` each of
/// `chunks_for(executor)` in order; call `drain` after the last tile.
template <Scalar T>
class TileStore {
 public:
  /// `out` has contiguous rows, so it is the transpose of the tiles if the executor says so.
  TileStore(Scope& s, const TMAStoreExecutor& executor, const OutMatrices<T>& out, Here here = {})
      : config_(executor.config), out_(out), buffers_(s, executor, dtype_of<T>, here) {}

  static std::vector<Chunk> chunks_for(const TMAStoreExecutor& executor) {
    const EpilogueConfig& config = executor.config;
    const int width = config.mma_n / config.halves();
    const int most = StoreBuffers::stages_in_each(executor) * config.stage_n;
    std::vector<Chunk> all;
    for (const Chunk& chunk : detail::chunks_of(width, most)) {
      for (int half = 0; half < config.halves(); ++half) {
        all.push_back({.first = chunk.first + half * width, .count = chunk.count});
      }
    }
    return all;
  }

  /// So many of a tile's chunks find a buffer at once. Later ones wait for earlier stores.
  [[nodiscard]] int buffered_chunks() const { return 2 * config_.halves(); }

  /// `corner` is the whole tile's, as the accumulator sees it.
  void put(const TilePosition& corner, int chunk, const RegisterTile<T>& values,
           Here here = {}) const {
    const CallSite site{here};
    const Out<T, 2> matrix = matrix_of(out_, corner.batch);
    buffers_.put(config_.transpose_c ? matrix.at(corner.column, corner.row)
                                     : matrix.at(corner.row, corner.column),
                 chunk, values);
  }

  void drain(Here here = {}) const { buffers_.drain(here); }

 private:
  EpilogueConfig config_;
  OutMatrices<T> out_;
  StoreBuffers buffers_;
};

}  // namespace cubist
