// The reduction of split-KV: joins results that were computed over different keys, by their
// running maxima and sums.
module;
#include <optional>
#include <vector>

module cubist.kernels.attention:merge;

import cubist.operation;
import :softmax;

namespace cubist::attend {

/// Four columns of one row, over some of the keys: the weighted values, not yet normalised.
struct Partial {
  Value<i32> row;
  Value<i32> column;
  Line<f32, 4> sum;
  Value<f32> running_max;
  Value<f32> total;
};

/// Several splits' results for the same rows.
struct Partials {
  InOut<f32, 3> sums;
  InOut<f32, 3> statistics;  ///< each row's running max and total

  static Partials in_shared(Scope& s, int splits, int rows, int columns);
  static Partials in_workspace(Scope& s, const Size& splits, int rows, int columns);

  void write(const Value<i32>& split, const Partial& partial) const;
  void write_tile(const Value<i32>& split, const Tile& sum, const Tile& running_max,
                  const Tile& total) const;

  /// Of `count` splits from `first`. The loads of `at_once` of them are in flight together.
  [[nodiscard]] Partial merge(const Value<i32>& first, const Size& count, int at_once,
                              const Value<i32>& row, const Value<i32>& column) const;
};

/// Merges the results of a role's warps, and then those of the cluster's blocks, through DSMEM.
class BlockMerge {
 public:
  BlockMerge(Scope& s, int warps, int rows, int columns);

  [[nodiscard]] const Partials& of_warps() const { return of_warps_; }

  /// Each merged piece goes to `take` in one thread of the cluster.
  void run(FunctionRef<void(const Partial&)> take) const;

 private:
  void for_each_piece(int columns,
                      FunctionRef<void(const Value<i32>&, const Value<i32>&)> visit) const;

  int warps_;
  int rows_;
  int columns_;
  Partials of_warps_;
  std::optional<Partials> of_blocks_;  ///< for this block's share of the columns
  std::optional<MBarrier> arrived_;
};

}  // namespace cubist::attend
