// Prefill's tile scheduler: a persistent grid, rasterised so that the tiles in flight share their
// keys in L2. Causal tiles differ in length, and are ordered to balance the blocks.
module;
#include <functional>
#include <optional>
#include <vector>

module cubist.kernels.attention:schedule;

import cubist.operation;
import :description;
import :plan;

namespace cubist::attend {

/// The queries that a prefill block takes at once.
struct QueryTile {
  Value<i32> batch;
  Value<i32> head;
  Value<i32> row;
  Value<i32> column;  ///< of the output
  Value<i32> steps;   ///< over the keys; at least 1
};

/// The grid of a prefill's tiles: `streams` by `row_tiles`.
struct QueryOrder {
  int cluster_heads;  ///< a cluster takes several heads if they share keys, and else more rows
  int cluster_rows;
  Size row_tiles;
  Size streams;  ///< of row tiles: one for each batch, slice and cluster's heads
  Size band;     ///< the raster group: streams that go through their row tiles together

  QueryOrder(const Shape& shape, const Lengths& lengths, const AttentionTiling& tiling,
             bool causal);
};

/// The keys that the busiest block of a causal prefill goes through, with some for each tile's
/// prologue.
f64 busiest_causal_block(const Target& target, const Shape& shape, const AttentionTiling& tiling);

/// It sets the kernel's grid and cluster size.
class QuerySchedule {
 public:
  QuerySchedule(Scope& s, const Plan& plan);

  void for_each(FunctionRef<void(const QueryTile&)> body) const;

 private:
  [[nodiscard]] QueryTile tile(const Value<i32>& item) const;

  const Plan* plan_;
  QueryOrder order_;
};

}  // namespace cubist::attend
