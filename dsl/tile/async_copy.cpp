module;
#include <optional>
#include <string>
#include <vector>

module cubist.tile;

import :transfer;

namespace cubist::detail {
namespace {

int vector_length(const AnySharedTile& tile) {
  if (tile.run_length() * tile.element_bytes() != 16) {
    refuse("the contiguous axis of this shared tile does not start and end at multiples of 16 ",
           "bytes; take a part that does, or use copy()");
  }
  return tile.run_length();
}

}  // namespace

void start_vector_copies(const AnySharedTile& to, const AnyTensorTile& from) {
  const Window window{from, to.storage.column_major};
  if (!from.tensor.is_global() || !window.has_aligned_runs(vector_length(to))) {
    refuse("cp.async needs global memory whose start, pitch and corner are known multiples of 16 ",
           "bytes along the tile's contiguous axis, and this tile of ", from.tensor.name,
           " is not; say assume_multiple_of() of a staged corner, or use copy()");
  }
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
  const bool swaps = tile.storage.column_major;
  for_each_run(tile, vector_length(tile), true,
               [&](const Address& place, const Value<i32>& outer, const Value<i32>& inner) {
                 visit(place, swaps ? inner : outer, swaps ? outer : inner);
               });
}

}  // namespace cubist::detail
