// The paths between a tensor's tile and shared memory, without their synchronisation.
module;
#include <optional>
#include <string>
#include <vector>

module cubist.tile:transfer;

import cubist.thread;
import :copy;
import :node;
import :shared_tile;

namespace cubist::detail {

enum class Path : u8 { tma, vectors, elements };

/// A tensor's tile as seen from a tile on chip, whose contiguous axis comes last.
class Window {
 public:
  Window(const AnyTensorTile& tile, bool column_major);

  /// Whether it has no limit, gather or window, of which TMA knows nothing.
  [[nodiscard]] bool is_plain_box() const;

  /// What rules a path out, in what is known of the tensor and the corner; nothing if it is open.
  [[nodiscard]] std::optional<std::string> obstacle_to_tma(bool for_store,
                                                           std::optional<AtomicOp> reduce) const;
  [[nodiscard]] std::optional<std::string> obstacle_to_vectors() const;

  /// Whether `count` elements that start at a multiple of `count` are aligned and contiguous.
  [[nodiscard]] bool has_aligned_runs(int count) const;

  /// Whether such a run is always in range as a whole, or out of it.
  [[nodiscard]] bool has_whole_runs(int count) const;

  /// The tensor's indices; out of range for a row or a column past a limit.
  [[nodiscard]] std::vector<Index> indices(const Index& outer, const Index& inner) const;

  /// The same in two steps, of which the first leaves the limits on columns out.
  [[nodiscard]] std::vector<Index> unlimited_indices(const Index& outer, const Index& inner) const;
  [[nodiscard]] Value<bool> is_below_limits(const std::vector<Index>& at) const;

  /// Elements from these indices to the end of the last axis.
  [[nodiscard]] Value<i32> remaining(const std::vector<Index>& at, int most) const;

  [[nodiscard]] const AnyTensor& tensor() const { return tensor_; }
  [[nodiscard]] bool rounds_to_tf32() const { return tile_.rounds_to_tf32; }
  void check_does_not_round() const;

 private:
  [[nodiscard]] bool limits_keep_runs(int count) const;

  AnyTensorTile tile_;
  AnyTensor tensor_;
  bool column_major_;
};

/// The fastest that both sides allow.
Path path_between(const AnySharedTile& tile, const Window& window, bool for_store,
                  std::optional<AtomicOp> reduce = {});

/// That path, for a remark: "16-byte cp.async; not by TMA, as sm_80 has no TMA".
std::string describe_path(const AnySharedTile& tile, const Window& window, bool for_store,
                          std::optional<AtomicOp> reduce = {});

/// One thread calls these.
void start_tma_load(const AnySharedTile& to, const Window& from, const MBarrier& barrier);
void start_tma_prefetch(const AnySharedTile& like, const Window& from);
void start_tma_store(const Window& to, const AnySharedTile& from, std::optional<AtomicOp> reduce);

/// Deals the tile's runs of `run` elements to the team's threads: `visit(place, outer, inner)`.
void for_each_run(const AnySharedTile& tile, int run, bool unrolls,
                  FunctionRef<void(const Address&, const Value<i32>&, const Value<i32>&)> visit);

/// The whole team calls these. A load of vectors is a cp.async, which is left in flight.
void load_by_threads(const AnySharedTile& to, const Window& from, Path path, bool unrolls = false);

/// Gives the instructions that it chose, for a remark.
std::string store_by_threads(const Window& to, const AnySharedTile& from,
                             std::optional<AtomicOp> reduce);

/// Stores an MMA's fragments by TMA, or else `by_threads`, which is told why if that is known yet.
void store_fragments(const AnyTensorTile& to, const Registers& tile, std::optional<AtomicOp> reduce,
                     const StoreOptions& options, FunctionRef<void(const std::string&)> by_threads);

/// The address that this lane gives to ldmatrix or stmatrix, for a fragment of `rows` x `width`
/// whose 8 x 8 matrices go down first, unless `across_first`.
Address matrix_row(const AnySharedTile& tile, const Value<i32>& staged_row, int row, int column,
                   int rows, int width, bool across_first = false);

}  // namespace cubist::detail
