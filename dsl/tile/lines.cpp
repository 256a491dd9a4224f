module;
#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

module cubist.tile;

import :column_order;
import :digits;
import :node;

namespace cubist::detail {
namespace {

void check_whole_lines(int columns, int length) {
  if (columns % length != 0) {
    refuse("a tile of ", columns, " columns does not divide into lines of ", length);
  }
}

Bundle tile_of_runs(const TileLayout& layout, int length, FunctionRef<Bundle(const Run&)> make) {
  Bundle values;
  for (const Run& run : runs_of(layout, length)) {
    const Bundle line = make(run);
    if (values.values.empty()) {
      values = Bundle::of(line.at(0)).broadcast_to(layout.registers());
    }
    for (int i = 0; i < length; ++i) {
      values.values[run.registers[i]] = line.at(i);
    }
  }
  return fixed_tile(layout, values);
}

}  // namespace

Bundle generate_runs(const TileLayout& layout, int length,
                     FunctionRef<Bundle(const Value<i32>&, const Value<i32>&)> make) {
  check_whole_lines(layout.columns, length);
  const int warps = warps_for(layout.rows, layout.columns);
  if (vector_length(layout) % length != 0 || is_padded(layout) || layout.warps() != warps) {
    refuse("generate_lines() needs a layout for the team's ", warps, " warps, with whole lines of ",
           length, " and no padding, which this one of ", layout.rows, " x ", layout.columns, " (",
           describe(layout), ") is not; use generate()");
  }
  const Placement placement{layout};
  return tile_of_runs(layout, length, [&](const Run& run) {
    const StagedPosition at = placement.position(run.registers.front());
    return make(at.row, at.column);
  });
}

Bundle map_runs(const Bundle& tile, int length, FunctionRef<Bundle(const Bundle&)> function) {
  TileLayout layout = node_of(tile)->choose_layout();
  check_whole_lines(layout.columns, length);
  if (vector_length(layout) % length != 0) {
    layout = TileLayout::blocked(layout.rows, layout.columns, layout.warps(), length);
  }
  const Bundle values = registers_in(tile, layout);
  const Bundle mapped = tile_of_runs(layout, length, [&](const Run& run) {
    return function(Bundle::generate(length, [&](int i) { return values.at(run.registers[i]); }));
  });
  return with_order(mapped, common_order({&tile, 1}));
}

Bundle mask_columns(const Bundle& tile, const Bundle& limits, const Bundle& other) {
  check_plain_columns(tile, "mask_columns()");
  const TileLayout layout = node_of(tile)->choose_layout();
  const Placement placement{layout};
  const Bundle ends = registers_in(limits, layout);
  const Bundle shown = Bundle::generate(layout.registers(), [&](int place) {
    const Value<i32> margin = max(Value<i32>{ends.at(place)}, 0) - placement.origin().column;
    return (margin > placement.offset(place).column).any();
  });
  return fixed_tile(layout, choose(shown, registers_in(tile, layout), other));
}

}  // namespace cubist::detail
