module;
#include <functional>
#include <memory>
#include <span>

module cubist.tile;

import :column_order;
import :node;

namespace cubist::detail {

Bundle with_order(Bundle tile, const ColumnOrder& order) {
  if (tile_columns(tile) > 1) {
    node_of(tile)->set_order(order);
  }
  return tile;
}

ColumnOrder common_order(std::span<const Bundle> tiles) {
  ColumnOrder common;
  for (const Bundle& tile : tiles) {
    const ColumnOrder own = tile.tile ? node_of(tile)->order() : ColumnOrder{};
    if (own.kind == ColumnOrder::Kind::any) {
      continue;
    }
    if (common.kind != ColumnOrder::Kind::any && common.is_of_window() != own.is_of_window()) {
      refuse(
          "a RowWindow's tile has its columns in the window's own order, and this other tile does "
          "not; load both with the window's load(), and take indices from its column_index()");
    }
    common = own;
  }
  return common;
}

void check_plain_columns(const Bundle& tile, const char* operation) {
  if (common_order({&tile, 1}).is_of_window()) {
    refuse("a RowWindow's tile has its columns in the window's own order, so ", operation,
           " cannot take it; it serves element-wise work, row_ reductions, row_top_k() and the "
           "window's store(). For anything else, load with to_registers()");
  }
}

}  // namespace cubist::detail
