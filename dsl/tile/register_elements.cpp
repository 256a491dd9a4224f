// Making register tiles, and getting at their elements one by one.
module;
#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.tile;

import :column_order;
import :convert;
import :digits;
import :node;
import :product;
import :state;

namespace cubist::detail {
namespace {

Bundle zero_of(DType type) {
  return Bundle::of(AnyValue::constant(type, 0));
}

/// `function` of each register, where `wanted(place)` holds; zero elsewhere.
Bundle map_registers(const Registers& tile, const Placement& placement, DType result,
                     FunctionRef<Value<bool>(int)> wanted, ElementFunction function) {
  Bundle values = zero_of(result).broadcast_to(tile.layout.registers());
  for (const Run& run : runs_of(tile.layout, 1)) {
    const int place = run.registers.front();
    const StagedPosition at = placement.position(place);
    const auto compute = [&] { return function(tile.values.at(place), at.row, at.column); };
    const Value<bool> runs = wanted(place);
    if (runs.known()) {
      values.values[place] = *runs.known() ? compute() : values.values[place];
      continue;
    }
    const AnyVariable mapped{zero_of(result), "mapped"};
    mapped.write(zero_of(result));
    Scope::current().if_(runs, [&] { mapped.write(Bundle::of(compute())); });
    values.values[place] = mapped.read().values.front();
  }
  return values;
}

}  // namespace

int tile_rows(const Bundle& tile) {
  return tile.tile ? node_of(tile)->rows() : 1;
}

int tile_columns(const Bundle& tile) {
  return tile.tile ? node_of(tile)->columns() : 1;
}

Bundle filled_tile(int rows, int columns, const Bundle& value) {
  const auto repeat = [value](const TileLayout& layout) {
    return value.broadcast_to(layout.registers());
  };
  return lazy_tile({rows, columns, value.type()}, {.make = repeat});
}

Bundle accumulator_tile(int rows, int columns, DType type) {
  // A block whose size is still open gets one warpgroup, or two if the rows suit them.
  if (!block_size_is_set() && rows % 64 == 0) {
    Scope::current().set_block_size(rows % 128 == 0 ? 2 * warpgroup_size : warpgroup_size);
  }
  const int warps = warps_for(rows, columns);
  return rows >= 16 && columns >= 8 ? accumulator_tile(product_layout(rows, columns, warps), type)
                                    : filled_tile(rows, columns, zero_of(type));
}

Bundle accumulator_tile(const TileLayout& layout, DType type) {
  current_role().multiplies |= is_fragment(layout);
  return tile_from_elements(layout, zero_of(type).broadcast_to(layout.registers()).values);
}

Bundle index_row(int columns) {
  const auto count = [](const TileLayout& layout) {
    const Placement placement{layout};
    return Bundle::generate(layout.registers(), [&](int place) {
      return (placement.origin().column + placement.offset(place).column).any();
    });
  };
  return with_order(lazy_tile({1, columns, DType::i32}, {.make = count}),
                    {ColumnOrder::Kind::plain});
}

Bundle tile_from_elements(const TileLayout& layout, std::vector<AnyValue> values) {
  if (std::cmp_not_equal(values.size(), layout.registers())) {
    refuse("each thread holds ", layout.registers(), " elements of a tile of ", layout.rows, " x ",
           layout.columns, ", but ", values.size(), " are given");
  }
  return fixed_tile(layout, Bundle::line(std::move(values)));
}

TileLayout fragment_in_team(int rows, int columns) {
  return TileLayout::fragment(rows, columns, warps_for(rows, columns));
}

TileLayout layout_of(const Bundle& tile) {
  return node_of(tile)->choose_layout();
}

Bundle elements_of(const Bundle& tile, const TileLayout& layout) {
  return registers_in(tile, layout);
}

Bundle in_layout(const Bundle& tile, const TileLayout& layout) {
  return with_order(tile_from_elements(layout, elements_of(tile, layout).values),
                    common_order({&tile, 1}));
}

Bundle value_of(const Bundle& tile) {
  if (tile_rows(tile) != 1 || tile_columns(tile) != 1) {
    refuse("only a tile of 1 x 1 is a value, and this one is ", tile_rows(tile), " x ",
           tile_columns(tile),
           "; reduce it, as team_sum() does, or take a block(row, column, 1, 1)");
  }
  return tile.tile ? registers_of(tile).values : tile;
}

Bundle map_elements(const Bundle& tile, DType result, ElementFunction function) {
  const Registers own = registers_of(tile);
  const TileLayout& layout = own.layout;
  const Placement placement{layout};
  SideEffects effects = SideEffects::none;
  if (is_padded(layout) || is_replicated(layout)) {
    const StagedPosition& at = placement.origin();
    effects = side_effects_of([&] { function(own.values.at(0), at.row, at.column); });
  }
  const bool runs_once = effects == SideEffects::writes && is_replicated(layout);
  const Value<bool> takes_part = runs_once ? placement.is_owner() : Value<bool>{true};
  const auto wanted = [&](int place) {
    return effects == SideEffects::none ? takes_part : both(takes_part, placement.holds(place));
  };
  const Registers mapped{layout, map_registers(own, placement, result, wanted, function)};
  if (!runs_once) {
    return with_order(fixed_tile(layout, mapped.values), common_order({&tile, 1}));
  }
  // Each owner broadcasts its result to the threads that replicate it, if anything uses it.
  const auto hand_round = [mapped](const TileLayout& to) {
    const auto same = [](const StagedPosition& at, int /*place*/) { return at; };
    return permute_elements("map with a side effect", mapped, to, {.staged = same});
  };
  const Preference wish{.strength = Preference::Strength::settled, .layout = layout};
  return with_order(lazy_tile({layout.rows, layout.columns, result},
                              {.make = hand_round, .prefer = [wish] { return wish; }}),
                    common_order({&tile, 1}));
}

void visit_elements(const Bundle& tile, ElementVisitor visit) {
  Scope& s = Scope::current();
  const Registers own = registers_of(tile);
  promise_whole_team();
  const Placement placement{own.layout};
  s.if_(placement.is_owner(), [&] {
    for (const Run& run : runs_of(own.layout, 1)) {
      const int place = run.registers.front();
      const StagedPosition at = placement.position(place);
      s.if_(placement.holds(place), [&] { visit(own.values.at(place), at.row, at.column); });
    }
  });
}

void print_elements(const std::string& name, const Bundle& tile) {
  Scope& s = Scope::current();
  const AnySharedTile shared = share(registers_of(tile));
  std::string format;
  for (const char letter : name) {
    // "{}" would stand for a value.
    format += letter == '}' && format.ends_with('{') ? std::string{" }"} : std::string{letter};
  }
  format += "({}, {}) = {}";
  s.if_(current_team().thread == 0, [&] {
    for (const auto index : s.range(shared.rows() * shared.columns())) {
      const Value<i32> row = index / shared.columns();
      const Value<i32> column = index % shared.columns();
      const Bundle element = shared.element(row, column).load_bundle(tile.type(), 1, 1);
      Scope::print_values(format, {row.any(), column.any(), element.values.front()});
    }
  });
}

}  // namespace cubist::detail
