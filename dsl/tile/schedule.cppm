// Persistent kernels: one block for each place on the device, each taking many items of work.
module;
#include <optional>
#include <vector>

export module cubist.tile:schedule;

import cubist.thread;

export namespace cubist {

/// Sets the grid to `s.resident_clusters()`, but to no more clusters than `items` keep busy.
/// Leave `items` out when only the device knows it.
void persistent_grid(Scope& s, const std::optional<Size>& items = {}, Here here = {});

/// This cluster's share of the items below `count`.
Range<> persistent_range(Scope& s, const Value<i32>& count, Here here = {});

struct GridPosition {
  Value<i32> row;
  Value<i32> column;
};

/// The `index`th place of a walk that takes `band` rows at a time, column by column, so that the
/// tiles in flight share their operands in L2.
GridPosition banded_order(const Value<i32>& index, const Value<i32>& rows,
                          const Value<i32>& columns, int band, Here here = {});

struct TileGrid {
  Size rows = 0;
  Size columns = 0;
  int tile_rows = 0;
  int tile_columns = 0;
  Size batches = 1;
  int cluster_rows = 1;  ///< tiles of a cluster; its ranks go down first
  int cluster_columns = 1;
  int cluster_layers = 1;  ///< blocks of a cluster that have the same tile, say to split K
  int band = 8;            ///< in clusters
  bool persistent = true;  ///< false gives each block one tile

  /// A tile's work grows with its row, as in causal attention. Each block then takes a long tile
  /// and a short one in turn.
  bool triangular = false;

  bool sets_grid = true;  ///< false leaves that to a kernel that deals the items itself
};

/// A tile's first element. At a cluster's edge, the whole tile may be out of range.
struct TilePosition {
  Value<i32> batch;
  Value<i32> row;
  Value<i32> column;
  Value<i32> layer = 0;
};

/// Deals the tiles of a matrix to a grid. It sets the kernel's grid and cluster size.
class TileSchedule {
  // Not a lambda, on which GCC 15 crashes here.
  template <class Schedule>
  struct Locate {
    Schedule schedule;

    TilePosition operator()(const Value<i32>& item) const { return schedule.position(item); }
  };

 public:
  TileSchedule(Scope& s, const TileGrid& grid, Here here = {});

  /// A loop over this block's tiles.
  [[nodiscard]] auto tiles(Here here = {}) const {
    return items(here).map(Locate<TileSchedule>{*this});
  }

  /// A loop over this team's share of them, when a role's teams take one each in turn.
  [[nodiscard]] auto tiles_in_turn(Here here = {}) const {
    return items_in_turn(here).map(Locate<TileSchedule>{*this});
  }

  /// The same in two parts, for kernels that deal the items further.
  [[nodiscard]] Range<> items(Here here = {}) const;
  [[nodiscard]] TilePosition position(const Value<i32>& item, Here here = {}) const;
  [[nodiscard]] Size item_count() const { return rows_ * columns_ * grid_.batches; }

 private:
  [[nodiscard]] Range<> items_in_turn(Here here) const;
  [[nodiscard]] bool deals_pairs() const { return grid_.triangular && grid_.persistent; }
  [[nodiscard]] Value<i32> paired_trips() const;

  TileGrid grid_;
  Size rows_ = 0;  ///< of clusters
  Size columns_ = 0;
};

}  // namespace cubist
