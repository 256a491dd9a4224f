module;
#include <limits>
#include <optional>
#include <string>
#include <vector>

module cubist.tile;

namespace cubist {
namespace {

Size cluster_count(const Scope& s) {
  return max(s.block_count() / s.cluster_size(), 1);
}

/// A division by a dynamic size takes some twenty instructions, unless the host prepares it.
FastDivisor::Result divided(const Value<i32>& dividend, const Size& divisor) {
  return FastDivisor{min(max(divisor, 1), std::numeric_limits<i32>::max())}.divide(dividend);
}

/// `banded_order`, for a grid of dynamic extents.
GridPosition dynamic_banded_order(const Value<i32>& index, const Size& rows, const Size& columns,
                                  int band) {
  const auto [number, within] = divided(index, columns * band);
  const FastDivisor::Result in_full = divided(within, band);
  const FastDivisor::Result in_last = divided(within, rows % band);
  const Value<bool> is_full = number < rows / band;
  const Value<u32> column = cast<u32>(select(is_full, in_full.quotient, in_last.quotient));
  // The bound changes no position, but lets checks of static columns fold.
  const bool is_bounded = columns.known().value_or(0) > 0;
  return {.row = number * band + select(is_full, in_full.remainder, in_last.remainder),
          .column = cast<i32>(is_bounded ? min(column, Value<u32>{columns - 1}) : column)};
}

}  // namespace

void persistent_grid(Scope& s, const std::optional<Size>& items, Here here) {
  const CallSite site{here};
  Size clusters = s.resident_clusters();
  if (items) {
    // The fewest clusters that need no more waves: idle SMs leave power to the others.
    clusters = ceil_div(*items, max(ceil_div(*items, clusters), 1));
  }
  s.grid(clusters * s.cluster_size());
}

Range<> persistent_range(Scope& s, const Value<i32>& count, Here here) {
  const CallSite site{here};
  return s.range(s.cluster_index(), count, cluster_count(s), here);
}

GridPosition banded_order(const Value<i32>& index, const Value<i32>& rows,
                          const Value<i32>& columns, int band, Here here) {
  const CallSite site{here};
  if (band < 1) {
    refuse("a band has at least one row, not ", band);
  }
  const Value<u32> position = cast<u32>(index);
  const Value<u32> band_size = cast<u32>(columns * band);
  const Value<u32> first = position / band_size * band;
  const Value<u32> within = position % band_size;
  const bool all_full = rows.known() && *rows.known() % band == 0;
  const Value<u32> height = all_full ? Value<u32>{band} : min(cast<u32>(rows) - first, band);
  // The bound changes no position. It lets checks of the columns fold where the rows are dynamic.
  const bool hides_bound = !rows.known() && columns.known().value_or(0) > 0;
  const Value<u32> column =
      hides_bound ? min(within / height, cast<u32>(columns) - 1) : within / height;
  return {.row = cast<i32>(first + within % height), .column = cast<i32>(column)};
}

TileSchedule::TileSchedule(Scope& s, const TileGrid& grid, Here here) : grid_(grid) {
  const CallSite site{here};
  if (grid.tile_rows < 1 || grid.tile_columns < 1) {
    refuse("a schedule's tiles cannot be ", grid.tile_rows, " x ", grid.tile_columns);
  }
  if (grid.cluster_rows < 1 || grid.cluster_columns < 1 || grid.cluster_layers < 1) {
    refuse("a schedule's clusters cannot be ", grid.cluster_rows, " x ", grid.cluster_columns,
           " x ", grid.cluster_layers);
  }
  s.set_cluster_size(grid.cluster_rows * grid.cluster_columns * grid.cluster_layers);
  rows_ = ceil_div(grid.rows, grid.tile_rows * grid.cluster_rows);
  columns_ = ceil_div(grid.columns, grid.tile_columns * grid.cluster_columns);
  if (!grid.sets_grid) {
    return;
  }
  if (grid.persistent) {
    persistent_grid(s, deals_pairs() ? ceil_div(item_count(), 2) : item_count());
  } else {
    s.grid(item_count() * s.cluster_size());
  }
}

Value<i32> TileSchedule::paired_trips() const {
  // Two iterations for each of this cluster's pairs, and one if the odd tile is its own.
  const Scope& s = Scope::current();
  const auto trips = [&](const Size& count) {
    return (count + (cluster_count(s) - 1) - s.cluster_index()) / cluster_count(s);
  };
  const Value<i32> firsts = trips(ceil_div(item_count(), 2));
  return firsts + trips(item_count() / 2);
}

Range<> TileSchedule::items_in_turn(Here here) const {
  const CallSite site{here};
  Scope& s = Scope::current();
  const Team team = current_team();
  if (deals_pairs()) {
    return s.range(team.index, paired_trips(), team.count, here);
  }
  const Size clusters = cluster_count(s);
  const Value<i32> earlier_turns = team.index * clusters;
  return s.range(s.cluster_index() + earlier_turns, item_count(), clusters * team.count, here);
}

Range<> TileSchedule::items(Here here) const {
  const CallSite site{here};
  Scope& s = Scope::current();
  return deals_pairs() ? s.range(paired_trips(), here) : persistent_range(s, item_count(), here);
}

TilePosition TileSchedule::position(const Value<i32>& item, Here here) const {
  const CallSite site{here};
  // Where tiles are scheduled in pairs, an item is one iteration of this cluster.
  const auto paired = [&] {
    const Scope& s = Scope::current();
    const Value<i32> wave = item / 2 * cluster_count(s);
    const Value<i32> pair = (wave + s.cluster_index()) * 2;
    return Value<i32>{pair + item % 2};
  };
  const Value<i32> tile = deals_pairs() ? paired() : item;
  const Size per_batch = max(rows_ * columns_, 1);
  const bool is_batched = !grid_.batches.is(1);
  const bool is_static = per_batch.known().has_value() || grid_.band < 1;
  GridPosition cluster =
      is_static ? banded_order(is_batched ? tile % per_batch : tile, rows_, columns_, grid_.band)
                : dynamic_banded_order(is_batched ? divided(tile, per_batch).remainder : tile,
                                       rows_, columns_, grid_.band);
  if (!rows_.known()) {
    // The bound changes no position. It shows that rows cannot wrap, so addresses share a base.
    const int last = std::numeric_limits<i32>::max() / (grid_.tile_rows * grid_.cluster_rows);
    cluster.row = cast<i32>(min(cast<u32>(cluster.row), static_cast<u32>(last)));
  }
  if (grid_.triangular) {
    const Value<i32> half = cluster.row / 2;
    cluster.row = select(cluster.row % 2 == 0, rows_ - 1 - half, half);
  }
  const int per_layer = grid_.cluster_rows * grid_.cluster_columns;
  const Value<i32> block = Scope::current().cluster_rank();
  const Value<i32> rank = block % per_layer;
  const Value<i32> row = cluster.row * grid_.cluster_rows + rank % grid_.cluster_rows;
  const Value<i32> column = cluster.column * grid_.cluster_columns + rank / grid_.cluster_rows;
  const auto batch = [&] {
    return is_static ? tile / per_batch : divided(tile, per_batch).quotient;
  };
  return {.batch = is_batched ? batch().named("batch") : Value<i32>{0},
          .row = (row * grid_.tile_rows).named("row"),
          .column = (column * grid_.tile_columns).named("column"),
          .layer = block / per_layer};
}

}  // namespace cubist
