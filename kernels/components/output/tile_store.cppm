// From a warpgroup's registers, through two staging buffers in turn, to a `TMAStoreExecutor`.
module;
#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

export module cubist.kernels.components:tile_store;

import cubist;
import :batches;
import :finish;
import :store_executor;

export namespace cubist {

/// Stores the tiles of one team of four warps. Make it within the team's role, outside any loop.
/// For each tile, `put` each of `chunks_for(executor)` in order; call `drain` after the last tile.
template <Scalar T>
class TileStore {
 public:
  /// Each buffer holds as many stages as fit in this, and they go out together.
  static constexpr int buffer_bytes = 8192;

  TileStore(Scope& s, const TMAStoreExecutor& executor, const OutMatrices<T>& out, Here here = {})
      : executor_(executor), out_(out) {
    const CallSite site{here};
    if (const char* rule = executor.validate()) {
      refuse("this store executor breaks a rule: ", rule);
    }
    if (executor.element_bytes != sizeof(T) || current_team().warps != 4) {
      refuse("a tile store needs a team of four warps, and an executor for elements of ", sizeof(T),
             " bytes");
    }
    stages_per_buffer_ = stages_per_buffer(executor);
    for (int i = 0; i < std::min(2 * stages_per_buffer_, config().num_stages()); ++i) {
      staging_.emplace_back(s, "staging", executor.staging_spec<T>());
    }
  }

  static std::vector<Chunk> chunks_for(const TMAStoreExecutor& executor) {
    const EpilogueConfig& config = executor.config;
    const int width = config.mma_n / config.halves();
    std::vector<Chunk> all;
    for (const Chunk& chunk : chunks_of(width, stages_per_buffer(executor) * config.stage_n)) {
      for (int half = 0; half < config.halves(); ++half) {
        all.push_back({.first = chunk.first + half * width, .count = chunk.count});
      }
    }
    return all;
  }

  /// So many of a tile's chunks find a buffer at once. Later ones wait for earlier stores.
  [[nodiscard]] int buffered_chunks() const { return 2 * config().halves(); }

  /// `corner` is the whole tile's, as the accumulator sees it.
  void put(const TilePosition& corner, int chunk, const RegisterTile<T>& values,
           Here here = {}) const {
    const CallSite site{here};
    const int turn = chunk / config().halves();
    const int half = chunk % config().halves();
    const int first_stage = turn * stages_per_buffer_;
    const int stages = values.columns() / config().stage_n;
    if (half == 0 && turn != 1) {
      wait_for_buffer(turn == 0 ? 0 : 1);
    }
    for (int i = 0; i < stages; ++i) {
      write_fragments(staging(first_stage + i).rows(half * config().bm(), config().bm()),
                      values.columns(i * config().stage_n, config().stage_n));
    }
    if (half + 1 == config().halves()) {
      send(corner, first_stage, stages);
    }
  }

  /// Shared memory must outlast the stores that read it.
  void drain(Here here = {}) const {
    const CallSite site{here};
    const auto wait = [] { bulk_wait_for_reads(); };
    in_issuers(wait);
  }

 private:
  static int stages_per_buffer(const TMAStoreExecutor& executor) {
    return std::max(buffer_bytes / executor.staging_spec<T>().format.bytes(), 1);
  }

  [[nodiscard]] const EpilogueConfig& config() const { return executor_.config; }

  [[nodiscard]] const SharedTile<T>& staging(int stage) const {
    return staging_[stage % staging_.size()];
  }

  void in_issuers(FunctionRef<void()> body) const {
    Scope& s = Scope::current();
    const auto in_one_lane = [&] { s.if_(elect(), body); };
    s.if_(executor_.issues(current_team().warp), in_one_lane);
  }

  void wait_for_buffer(int pending_groups) const {
    const auto wait = [&] { bulk_wait_for_reads(pending_groups); };
    in_issuers(wait);
    sync_team();
  }

  void send(const TilePosition& corner, int first_stage, int stages) const {
    proxy_fence();
    sync_team();
    const auto issue = [&] {
      const Value<i32> tile_m = corner.row / config().bm();
      const Value<i32> tile_n = corner.column / config().mma_n;
      for (int stage = first_stage; stage < first_stage + stages; ++stage) {
        executor_.execute(out_, staging(stage),
                          {config(), tile_m, tile_n, corner.batch, stage, current_team().warp});
      }
      bulk_commit();
    };
    in_issuers(issue);
  }

  TMAStoreExecutor executor_;
  OutMatrices<T> out_;
  int stages_per_buffer_ = 1;
  std::vector<SharedTile<T>> staging_;
};

}  // namespace cubist
