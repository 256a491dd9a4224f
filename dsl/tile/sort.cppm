// Sorting, top-k and argmax of register tiles. A NaN counts as the largest number, but is also what
// argmin names. Equal elements keep the order of their indices.
module;
#include <utility>

export module cubist.tile:sort;

import cubist.thread;
import :register_tile;

export namespace cubist {

/// Elements, and where along the axis each came from.
template <Scalar T>
struct Ranked {
  RegisterTile<T> values;
  RegisterTile<i32> indices;

  static constexpr auto fields = field_list(&Ranked::values, &Ranked::indices);
};

struct SortOptions {
  bool descending = false;
};

namespace detail {

enum class Order : u8 { descending, ascending, ascending_after_nan };

/// The first `count` of each row in that order: their values and their indices.
std::pair<Bundle, Bundle> first_in_rows(const Bundle& tile, int count, Order order);

template <Scalar T>
Ranked<T> ranked_rows(const RegisterTile<T>& tile, int count, Order order, Here here) {
  static_assert(Float<T> || Integer<T>, "only numbers have an order: cast<f32>() first");
  const CallSite site{here};
  const auto [values, indices] = first_in_rows(tile.bundle(), count, order);
  return {RegisterTile<T>{values}, RegisterTile<i32>{indices}};
}

template <Scalar T>
Ranked<T> ranked_columns(const RegisterTile<T>& tile, int count, Order order, Here here) {
  const CallSite site{here};
  const auto [values, indices] = ranked_rows(tile.transposed(), count, order, here);
  return {values.transposed(), indices.transposed()};
}

inline Order order_of(const SortOptions& options) {
  return options.descending ? Order::descending : Order::ascending;
}

}  // namespace detail

template <StagedTile X>
Ranked<ElementOf<X>> row_sort(const X& x, const SortOptions& options = {}, Here here = {}) {
  const SnapshotOf<X> tile{x, here};
  return detail::ranked_rows(tile, tile.columns(), detail::order_of(options), here);
}

/// The `k` largest of each row, the largest first.
template <StagedTile X>
Ranked<ElementOf<X>> row_top_k(const X& x, TileExtent k, Here here = {}) {
  return detail::ranked_rows(SnapshotOf<X>{x, here}, k, detail::Order::descending, here);
}

template <StagedTile X>
RegisterTile<i32> row_argmax(const X& x, Here here = {}) {
  return row_top_k(x, 1, here).indices;
}

template <StagedTile X>
RegisterTile<i32> row_argmin(const X& x, Here here = {}) {
  return detail::ranked_rows(SnapshotOf<X>{x, here}, 1, detail::Order::ascending_after_nan, here)
      .indices;
}

template <StagedTile X>
Ranked<ElementOf<X>> column_sort(const X& x, const SortOptions& options = {}, Here here = {}) {
  const SnapshotOf<X> tile{x, here};
  return detail::ranked_columns(tile, tile.rows(), detail::order_of(options), here);
}

template <StagedTile X>
Ranked<ElementOf<X>> column_top_k(const X& x, TileExtent k, Here here = {}) {
  return detail::ranked_columns(SnapshotOf<X>{x, here}, k, detail::Order::descending, here);
}

template <StagedTile X>
RegisterTile<i32> column_argmax(const X& x, Here here = {}) {
  return column_top_k(x, 1, here).indices;
}

template <StagedTile X>
RegisterTile<i32> column_argmin(const X& x, Here here = {}) {
  return detail::ranked_columns(SnapshotOf<X>{x, here}, 1, detail::Order::ascending_after_nan, here)
      .indices;
}

}  // namespace cubist
