module;
#include <deque>
#include <functional>
#include <optional>
#include <variant>
#include <vector>

module cubist.tile;

import :node;
import :state;

namespace cubist::detail {

Parts gather_from_cluster(const Parts& parts) {
  if (current_role().team) {
    refuse("all threads of a cluster meet to exchange tiles, so do it outside roles()");
  }
  Parts columns;
  for (const Bundle& part : parts) {
    if (!part.tile) {
      refuse(
          "a cluster exchanges tiles; make one of a value with RegisterTile::filled(1, 1, value)");
    }
    columns.push_back(reshaped_tile(part, tile_rows(part) * tile_columns(part), 1));
  }
  Scope& s = Scope::current();
  const int blocks = s.cluster_size();
  if (blocks == 1) {
    return columns;
  }

  // The peers must have started, and in a loop have read what the previous iteration sent them.
  s.cluster_arrive(is_inside_loop() ? MemoryOrder::release : MemoryOrder::relaxed);
  s.cluster_wait();
  std::vector<AnyTensor> tables;
  for (const Bundle& column : columns) {
    AnyTensor& table = tables.emplace_back(Scope::allocate_shared(
        "cluster exchange", column.type(), {tile_rows(column), blocks}, vector_bytes));
    table.writable = true;
    visit_elements(column, [&](const AnyValue& value, const Value<i32>& row, const Value<i32>&) {
      const Address own = table.unchecked().address(std::vector<Index>{row, s.cluster_rank()});
      for (int peer = 0; peer < blocks; ++peer) {
        own.on_peer(peer).store_bundle(Bundle::of(value), size_of(value.type));
      }
    });
  }
  s.sync_cluster();
  Parts gathered;
  for (const AnyTensor& table : tables) {
    const auto rows = static_cast<int>(*table.axis(0).extent.known());
    gathered.push_back(copy_to_registers({table, {0, 0}}, rows, blocks, std::nullopt));
  }
  return gathered;
}

Parts reduce_over_cluster(const Parts& parts, Combine combine) {
  const TileShape shape = common_shape(parts);
  Parts whole;
  for (const Bundle& part : parts) {
    whole.push_back(part.tile ? part.broadcast_like(
                                    filled_tile(shape.rows, shape.columns, Value<i32>{0}.bundle()))
                              : part);
  }
  Parts totals = reduce_parts(gather_from_cluster(whole), Over::each_row, combine);
  for (Bundle& total : totals) {
    total = reshaped_tile(total, shape.rows, shape.columns);
  }
  return totals;
}

}  // namespace cubist::detail
