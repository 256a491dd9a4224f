// Tiles from all the blocks of a cluster, through distributed shared memory. Every thread of the
// cluster calls these, with a tile, or a tuple or a struct of tiles.
module;
#include <cstddef>
#include <vector>

export module cubist.tile:cluster;

import cubist.thread;
import :reduce;
import :register_tile;

export namespace cubist {

namespace detail {

Parts gather_from_cluster(const Parts& parts);
Parts reduce_over_cluster(const Parts& parts, Combine combine);

}  // namespace detail

/// A row for each element of `x`, in row-major order, with a column for each block's value of it.
template <class X>
detail::ReturnedFor<X> cluster_gather(const X& x, Here here = {}) {
  const CallSite site{here};
  const auto object = detail::snapshot(x);
  return detail::from_parts(object, detail::gather_from_cluster(detail::parts_of(object)));
}

/// Combines the blocks' tiles element by element, as `row_reduce` does a row. All get the result.
template <class X, class Combine>
detail::ReturnedFor<X> cluster_reduce(const X& x, const Combine& combine, Here here = {}) {
  const CallSite site{here};
  const auto object = detail::snapshot(x);
  const auto element = detail::element_like(object);
  return detail::from_parts(
      object,
      detail::reduce_over_cluster(detail::parts_of(object), detail::on_parts(element, combine)));
}

}  // namespace cubist
