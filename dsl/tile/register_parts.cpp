// Parts, transposes and reshapes of register tiles.
module;
#include <array>
#include <deque>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.tile;

import :column_order;
import :convert;
import :digits;
import :node;
import :state;

namespace cubist::detail {
namespace {

using Strength = Preference::Strength;

void check_part(const char* axis, const Value<i32>& first, int count, int extent) {
  const std::optional<i32> known = first.known();
  const auto breach = [&](const std::string& position) {
    return concat("a part of ", count, " ", axis, " from ", position,
                  " does not fit a register tile of ", extent);
  };
  if (count < 1 || count > extent || (known && (*known < 0 || *known > extent - count))) {
    refuse(breach(known ? std::to_string(*known) : "a staged position"));
  }
  if (!known) {
    promise_same_in_team(first.any());
    promise(first.any(), {.lowest = 0,
                          .highest = extent - count,
                          .breach = breach("{}"),
                          .remedy = "correct the part's position, or take it inside an s.if_()"});
  }
}

/// For a tile that goes through shared memory, from where it can be read in any layout.
Preference like(const TileLayout& layout) {
  return {
      .strength = Strength::hint,
      .layout = is_fragment(layout) && fits_fragment(layout.rows, layout.columns, layout.warps())
                    ? std::optional{layout}
                    : std::nullopt};
}

Bundle moved_tile(const TileShape& shape, std::function<Bundle(const TileLayout&)> make,
                  const Preference& wish) {
  return lazy_tile(shape, {.make = std::move(make), .prefer = [wish] { return wish; }});
}

}  // namespace

void check_same_extent(const char* axis, int extent, int other) {
  if (extent != other) {
    refuse("these tiles must have the same number of ", axis, ", but have ", extent, " and ",
           other);
  }
}

Bundle transposed_tile(const Bundle& tile) {
  check_plain_columns(tile, "transposed()");
  const Node node = node_of(tile);
  node->check_use();
  if (node->preference().strength == Strength::fixed) {
    const Registers own = registers_of(tile);
    return fixed_tile(own.layout.transposed(), own.values);
  }
  Recipe recipe{.make = [node](const TileLayout& layout) { return node->in(layout.transposed()); },
                .depth = node->depth() + 1};
  if (!node->is_free()) {
    recipe.prefer = [node] {
      Preference wish = node->preference();
      wish.layout = wish.layout ? std::optional{wish.layout->transposed()} : std::nullopt;
      wish.column_major = wish.vector != 0 && !wish.column_major;
      return wish;
    };
  }
  return lazy_tile({node->columns(), node->rows(), node->element_type()}, std::move(recipe));
}

Bundle reshaped_tile(const Bundle& tile, int rows, int columns) {
  check_plain_columns(tile, "reshaped()");
  const int old_rows = tile_rows(tile);
  const int old_columns = tile_columns(tile);
  if (rows < 1 || columns < 1 || i64{rows} * columns != i64{old_rows} * old_columns) {
    refuse("a tile of ", old_rows, " x ", old_columns, " cannot be reshaped to ", rows, " x ",
           columns, ", which has another number of elements");
  }
  if (rows == old_rows) {
    return tile;
  }
  if (rows == old_columns && (rows == 1 || columns == 1)) {
    return transposed_tile(tile);
  }
  const Registers from = registers_of(tile);
  if (const std::optional<TileLayout> layout = reshaped(from.layout, rows, columns)) {
    const TileLayout sorted = is_fragment(*layout) ? *layout : with_sorted_registers(*layout);
    return fixed_tile(sorted, shift_elements({*layout, from.values}, sorted, {}));
  }
  const auto source = [=]<class I>(const PositionOf<I>& at) {
    const I flat = at.row * columns + at.column;
    return PositionOf<I>{flat / old_columns, flat % old_columns};
  };
  const auto reshape = [=](const TileLayout& layout) {
    return permute_elements("reshape", from, layout, PositionMap::of(source),
                            std::gcd(columns, old_columns));
  };
  return moved_tile({rows, columns, tile.type()}, reshape, {.strength = Strength::hint});
}

Bundle part_of(const Bundle& tile, const Value<i32>& row, const Value<i32>& column, int rows,
               int columns) {
  check_part("rows", row, rows, tile_rows(tile));
  check_part("columns", column, columns, tile_columns(tile));
  if (rows == tile_rows(tile) && columns == tile_columns(tile)) {
    return tile;
  }
  // After a scan, the last column of a window in order is each row's total.
  if (common_order({&tile, 1}).kind != ColumnOrder::Kind::shifted ||
      column.known() != tile_columns(tile) - 1) {
    check_plain_columns(tile, "a part");
  }
  const Registers from = registers_of(tile);
  const StagedPosition corner{row, column};
  const TileLayout same_threads = resized(from.layout, rows, columns);
  if (shifts_within_warps(from.layout, same_threads, corner)) {
    return fixed_tile(same_threads, shift_elements(from, same_threads, corner));
  }
  const auto cut = [from, corner](const TileLayout& layout) {
    return shift_elements(from, layout, corner);
  };
  return moved_tile({rows, columns, tile.type()}, cut, like(same_threads));
}

Bundle with_part(const Bundle& tile, const Value<i32>& row, const Value<i32>& column,
                 const Bundle& part) {
  const int rows = tile_rows(part);
  const int columns = tile_columns(part);
  check_part("rows", row, rows, tile_rows(tile));
  check_part("columns", column, columns, tile_columns(tile));
  check_plain_columns(tile, "a part");
  check_plain_columns(part, "a part");
  const Node whole = node_of(tile);
  Preference wish = whole->preference();
  if (const Preference own = node_of(part)->preference();
      wish.strength == Strength::none && own.layout) {
    // In the threads that hold the part, unless each would then hold too much.
    const TileLayout grown = resized(*own.layout, whole->rows(), whole->columns());
    if (grown.registers() <= 2 * default_layout(whole->shape(), wish).registers()) {
      wish.layout = grown;
    }
  }
  const TileLayout layout = default_layout(whole->shape(), wish);
  const Bundle old = whole->in(layout);
  const Node inner = node_of(part);
  const TileLayout part_layout = inner->preference().strength == Strength::fixed
                                     ? inner->choose_layout()
                                     : resized(layout, rows, columns);
  const Bundle placed =
      shift_elements({part_layout, inner->in(part_layout)}, layout, {-row, -column});
  const Placement placement{layout};
  return fixed_tile(
      layout, Bundle::generate(layout.registers(), [&](int place) {
        const Value<bool> is_new = placement.lies_in(place, {row, column}, rows, columns);
        return choose(is_new.bundle(), Bundle::of(placed.at(place)), Bundle::of(old.at(place)))
            .values.front();
      }));
}

Bundle joined_columns(const Bundle& left, const Bundle& right) {
  check_plain_columns(left, "a concatenation");
  const Bundle zeros = filled_tile(tile_rows(left), tile_columns(left) + tile_columns(right),
                                   Bundle::of(AnyValue::constant(left.type(), 0)));
  const Registers first = registers_of(left);
  return with_part(with_part(zeros, 0, 0, fixed_tile(first.layout, first.values)), 0,
                   tile_columns(left), right);
}

}  // namespace cubist::detail
