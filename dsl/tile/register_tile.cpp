module;
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;

namespace cubist::detail {
namespace {

constexpr int most_elements = 1024;

/// Combines a value over the lanes whose numbers differ only in the bits from `first` to `last`.
AnyValue across_lanes(AnyValue value, int first, int last, Combine combine) {
  for (int mask = first; mask <= last; mask *= 2) {
    value =
        combine(value, shuffle(ir::ShuffleMode::butterfly, Bundle::of(value), mask).values.front());
  }
  return value;
}

/// Each warp writes its own results, and then every warp combines them all in one order.
Bundle across_warps(const Bundle& partial, Combine combine) {
  Scope& s = Scope::current();
  const Team team = current_team();
  AnyTensor results = Scope::allocate_shared("column results", partial.type(),
                                             {team.count, team.warps, tile_columns(partial)}, 16)
                          .unchecked();
  results.writable = true;
  const Bundle columns = column_indices(partial);
  const auto place = [&](const Value<i32>& warp, int column) {
    return std::vector<Index>{team.index, warp, Index{columns.at(0, column)}};
  };
  sync_team();
  s.if_(s.lane() < (partial.columns == 1 ? 1 : 4), [&] {
    for (int column = 0; column < partial.columns; ++column) {
      results.store(place(team.warp, column), Bundle::of(partial.at(0, column)));
    }
  });
  sync_team();
  return partial.generate([&](int /*row*/, int column) {
    AnyValue total = results.load(place(0, column), 1).values.front();
    for (int warp = 1; warp < team.warps; ++warp) {
      total = combine(total, results.load(place(warp, column), 1).values.front());
    }
    return total;
  });
}

void check_slice(const char* what, int first, int count, int extent, int unit) {
  if (first < 0 || count < 1 || first + count > extent || first % unit != 0 || count % unit != 0) {
    refuse("a register tile of ", extent, " ", what, " is cut at multiples of ", unit, ", so ",
           count, " from ", first, " will not do");
  }
}

}  // namespace

Bundle tile_shape(int rows, int columns) {
  const int warps = current_team().warps;
  if (rows < 1 || (rows != 1 && rows % (16 * warps) != 0)) {
    refuse("a register tile has 16 rows, or a multiple, for each of the team's ", warps,
           " warps, so ", rows, " rows will not do; use a multiple of ", 16 * warps);
  }
  if (columns < 1 || (columns != 1 && columns % 8 != 0)) {
    refuse("a register tile has a multiple of 8 columns, not ", columns);
  }
  Bundle shape{.rows = rows == 1 ? 1 : rows / (8 * warps),
               .columns = columns == 1 ? 1 : columns / 4,
               .warps = warps};
  if (i64{shape.rows} * shape.columns > most_elements) {
    refuse("a register tile of ", rows, " x ", columns, " would give each thread more than ",
           most_elements, " elements; use a smaller tile or more warps");
  }
  return shape;
}

int tile_rows(const Bundle& tile) {
  return tile.rows == 1 ? 1 : tile.rows * 8 * tile.warps;
}

int tile_columns(const Bundle& tile) {
  return tile.columns == 1 ? 1 : tile.columns * 4;
}

int row_distance(const Bundle& tile, int row) {
  return row / 2 * 16 * tile.warps + row % 2 * 8;
}

int column_distance(int column) {
  return column / 2 * 8 + column % 2;
}

void check_team(const Bundle& tile) {
  const int warps = current_team().warps;
  if (tile.warps != warps) {
    refuse("this tile is spread over ", tile.warps, " warps, but the team here has ", warps);
  }
}

Value<i32> first_row(const Bundle& tile) {
  check_team(tile);
  const Team team = current_team();
  if (tile.rows == 1) {
    return 0;
  }
  const Value<i32> warp_row = team.warp * 16;
  return warp_row + Scope::current().lane() / 4;
}

Value<i32> first_column(const Bundle& tile) {
  return tile.columns == 1 ? Value<i32>{0} : Scope::current().lane() % 4 * 2;
}

Bundle row_indices(const Bundle& tile) {
  const Value<i32> first = first_row(tile);
  return Bundle{.rows = tile.rows, .warps = tile.warps}.generate(
      [&](int row, int /*column*/) { return (first + row_distance(tile, row)).any(); });
}

Bundle column_indices(const Bundle& tile) {
  const Value<i32> first = first_column(tile);
  return Bundle{.columns = tile.columns, .warps = tile.warps}.generate(
      [&](int /*row*/, int column) { return (first + column_distance(column)).any(); });
}

Bundle slice_rows(const Bundle& tile, int first, int count) {
  check_slice("rows", first, count, tile_rows(tile), 16 * tile.warps);
  const Bundle shape{
      .rows = count / (8 * tile.warps), .columns = tile.columns, .warps = tile.warps};
  return shape.generate(
      [&](int row, int column) { return tile.at(first / (8 * tile.warps) + row, column); });
}

Bundle slice_columns(const Bundle& tile, int first, int count) {
  check_slice("columns", first, count, tile_columns(tile), 8);
  const Bundle shape{.rows = tile.rows, .columns = count / 4, .warps = tile.warps};
  return shape.generate([&](int row, int column) { return tile.at(row, first / 4 + column); });
}

Bundle replace_columns(const Bundle& tile, int first, const Bundle& part) {
  check_slice("columns", first, tile_columns(part), tile_columns(tile), 8);
  if (part.rows != tile.rows || part.warps != tile.warps) {
    refuse("a tile of ", tile_rows(tile), " rows cannot take columns of ", tile_rows(part));
  }
  return tile.generate([&](int row, int column) {
    const int within = column - first / 4;
    return within >= 0 && within < part.columns ? part.at(row, within) : tile.at(row, column);
  });
}

Bundle tile_from_values(int rows, int columns, std::vector<AnyValue> values) {
  Bundle tile = tile_shape(rows, columns);
  if (std::cmp_not_equal(values.size(), tile.rows * tile.columns)) {
    refuse("each thread holds ", tile.rows * tile.columns, " elements of a tile of ", rows, " x ",
           columns, ", but ", values.size(), " are given");
  }
  tile.values = std::move(values);
  return tile;
}

Bundle reduce_rows(const Bundle& tile, Combine combine) {
  if (tile.columns == 1) {
    return tile;
  }
  return Bundle{.rows = tile.rows, .warps = tile.warps}.generate([&](int row, int /*column*/) {
    AnyValue total = tile.at(row, 0);
    for (int column = 1; column < tile.columns; ++column) {
      total = combine(total, tile.at(row, column));
    }
    return across_lanes(total, 1, 2, combine);
  });
}

Bundle reduce_columns(const Bundle& tile, Combine combine) {
  if (tile.rows == 1) {
    return tile;
  }
  const Bundle partial =
      Bundle{.columns = tile.columns, .warps = tile.warps}.generate([&](int /*row*/, int column) {
        AnyValue total = tile.at(0, column);
        for (int row = 1; row < tile.rows; ++row) {
          total = combine(total, tile.at(row, column));
        }
        return across_lanes(total, 4, 16, combine);
      });
  return tile.warps == 1 ? partial : across_warps(partial, combine);
}

}  // namespace cubist::detail
