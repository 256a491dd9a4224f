// Which block of the pipelined GEMM computes what, and how the parts of a tile's K are added up.
module;
#include <memory>
#include <optional>
#include <vector>

export module cubist.kernels.components:scheduler;

import cubist;
import :pipeline_config;

export namespace cubist {

/// One block's work on one tile. Rows and columns are the accumulator's, so with `swapped` they are
/// of the transposed product, and `lhs` is B.
struct WorkTile {
  TilePosition corner;  ///< in the output, and but for the batch, in the operands
  Value<i32> lhs_batch = 0;
  Value<i32> rhs_batch = 0;

  /// Its part of K, in steps of `step_bytes`.
  Value<i32> first_step = 0;
  Value<i32> steps = 0;
  bool may_be_empty = true;  ///< false promises at least one step

  /// The loop starts so many steps in and wraps around, to meet other blocks' loads in L2.
  Value<i32> rotation = 0;

  Value<i32> row_end = 0;  ///< with `cuts_rows`, nothing is stored from this row on
};

/// The items that a block takes in turn: from `first`, while below `end`.
struct WorkItems {
  Value<i32> first = 0;
  Value<i32> end = 0;
  Size stride = 1;
};

struct SchedulerTraits {
  /// If not, the first tile is prefetched while the previous kernel still runs.
  bool reads_memory = true;

  /// Whether tiles have a `row_end`. They are then stored by threads, and not by TMA.
  bool cuts_rows = false;

  /// Whether `reduce` calls `finish` for every item.
  bool finishes_every_tile = true;
};

/// Make one within a kernel, where it sets the grid and the cluster's size. The producer and the
/// consumers each ask it, and must get the same answers. A cluster's blocks have the same steps.
template <Scalar Sum = f32>
class TileScheduler {
 public:
  using Finish = FunctionRef<void(const RegisterTile<Sum>& totals)>;

  TileScheduler() = default;
  TileScheduler(const TileScheduler&) = delete;
  TileScheduler& operator=(const TileScheduler&) = delete;
  virtual ~TileScheduler() = default;

  [[nodiscard]] virtual SchedulerTraits traits() const { return {}; }
  [[nodiscard]] virtual WorkItems items() const = 0;
  [[nodiscard]] virtual WorkTile tile(const Value<i32>& item) const = 0;

  /// Each consumer calls it with its sums for an item. `finish` runs the epilogue and the stores.
  virtual void reduce(const Value<i32>& /*item*/, Accumulator<Sum>& sums, Finish finish) const {
    finish(sums.read());
  }
};

}  // namespace cubist

namespace cubist {

/// The output's tiles, as the accumulators see them, and the steps of K in each.
struct TileSpace {
  TileGrid grid;
  Size steps = 0;
};

// These are defined for f32 and i32.

/// Data-parallel, or split-K if the config says so.
template <Scalar Sum>
std::unique_ptr<TileScheduler<Sum>> make_scheduler(Scope& s, const PipelineConfig& config,
                                                   const TileSpace& space);

/// Adds to the program a kernel that clears stream-K's counters.
InOut<i32> stream_k_counters(Scope& s, const PipelineConfig& config);

template <Scalar Sum>
std::unique_ptr<TileScheduler<Sum>> make_stream_k(Scope& s, const PipelineConfig& config,
                                                  const TileSpace& space,
                                                  const InOut<i32>& counters);

}  // namespace cubist
