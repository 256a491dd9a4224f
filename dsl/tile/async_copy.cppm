// The parts of a copy to shared memory, for pipelines of your own: they start it, and leave every
// wait, fence and barrier to the caller.
module;
#include <vector>

export module cubist.tile:async_copy;

import cubist.thread;
import :shared_tile;

export namespace cubist {

namespace detail {

void start_vector_copies(const AnySharedTile& to, const AnyTensorTile& from);
void start_box_copies(const AnySharedTile& to, const AnyTensorTile& from, const MBarrier& barrier);
void visit_vectors(const AnySharedTile& tile,
                   FunctionRef<void(const Address&, const Value<i32>&, const Value<i32>&)> visit);

}  // namespace detail

/// By cp.async: each thread of the team starts its share, in its open group.
template <Scalar T>
void copy_async(const SharedTile<T>& to, const TensorTile<T>& from, Here here = {}) {
  const CallSite site{here};
  detail::start_vector_copies(to.any(), from.any());
}

/// By TMA: one thread calls it. It has `barrier` expect the bytes, and does not arrive.
template <Scalar T>
void copy_async(const SharedTile<T>& to, const TensorTile<T>& from, const MBarrier& barrier,
                Here here = {}) {
  const CallSite site{here};
  detail::start_box_copies(to.any(), from.any(), barrier);
}

/// Deals the tile's vectors of 16 bytes to the team's threads, free of bank conflicts. Each thread
/// calls `visit(pointer, row, column)` with the first element of each of its own.
template <Scalar T, class Visit>
void for_each_vector(const SharedTile<T>& tile, const Visit& visit, Here here = {}) {
  const CallSite site{here};
  const auto typed = [&](const Address& place, const Value<i32>& row, const Value<i32>& column) {
    const auto visit_one = [&] { visit(Pointer<T>{place}, row, column); };
    site.call_back(visit_one);
  };
  detail::visit_vectors(tile.any(), typed);
}

}  // namespace cubist
