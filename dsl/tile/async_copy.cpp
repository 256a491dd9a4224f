module;
#include <optional>
#include <string>
#include <vector>

module cubist.tile;

import :state;
import :transfer;

namespace cubist::detail {
namespace {

void check_whole_vectors(const AnySharedTile& tile) {
  if (tile.run_length() * tile.element_bytes() != 16) {
    refuse("the contiguous axis of this shared tile does not start and end at multiples of 16 ",
           "bytes; take a part that does, or use copy()");
  }
}

}  // namespace

void start_vector_copies(const AnySharedTile& to, const AnyTensorTile& from) {
  const Window window{from, to.storage.column_major};
  check_whole_vectors(to);
  if (const std::optional<std::string> obstacle = window.obstacle_to_vectors()) {
    refuse("cp.async needs whole, aligned vectors of 16 bytes, which this tile of ",
           from.tensor.name, " does not have: ", *obstacle, "; or use copy()");
  }
  promise_same_in_team(from);
  load_by_threads(to, window, Path::vectors, true);
}

void start_box_copies(const AnySharedTile& to, const AnyTensorTile& from, const MBarrier& barrier) {
  const Window window{from, to.storage.column_major};
  if (path_between(to, window, false) != Path::tma) {
    refuse("TMA cannot load this tile of ", from.tensor.name,
           "; declare the tensor TmaIn and take its rows as they lie, into whole slabs of a tile "
           "that is not padded, or use copy()");
  }
  barrier.expect(to.outer * to.inner * to.element_bytes());
  start_tma_load(to, window, barrier);
}

void visit_vectors(const AnySharedTile& tile,
                   FunctionRef<void(const Address&, const Value<i32>&, const Value<i32>&)> visit) {
  check_whole_vectors(tile);
  const bool swaps = tile.storage.column_major;
  for_each_run(tile, tile.run_length(), true,
               [&](const Address& place, const Value<i32>& outer, const Value<i32>& inner) {
                 visit(place, swaps ? inner : outer, swaps ? outer : inner);
               });
}

}  // namespace cubist::detail
