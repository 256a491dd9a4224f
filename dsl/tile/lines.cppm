// Register tiles by runs of neighbours in a row, for packed loads and packed arithmetic.
module;
#include <type_traits>
#include <vector>

export module cubist.tile:lines;

import cubist.thread;
import :register_layout;
import :register_tile;

export namespace cubist {

namespace detail {

Bundle generate_runs(const TileLayout& layout, int length,
                     FunctionRef<Bundle(const Value<i32>&, const Value<i32>&)> make);
Bundle map_runs(const Bundle& tile, int length, FunctionRef<Bundle(const Bundle&)> function);
Bundle mask_columns(const Bundle& tile, const Bundle& limits, const Bundle& other);

}  // namespace detail

/// Each thread calls `make(row, column)` for the `Line` of `N` that starts there, for those that
/// `layout` gives it. Its vectors are whole lines, and it has no padding.
template <int N, class Make>
auto generate_lines(const TileLayout& layout, const Make& make, Here here = {}) {
  using T = ElementOf<std::invoke_result_t<Make, Value<i32>, Value<i32>>>;
  const CallSite site{here};
  const auto untyped = [&](const Value<i32>& row, const Value<i32>& column) {
    return Line<T, N>{make(row, column)}.bundle();
  };
  return RegisterTile<T>{detail::generate_runs(layout, N, untyped)};
}

/// Applies a function, which has no effects, from a `Line` of `N` neighbours to another.
template <int N, StagedTile X, class Function>
auto map_lines(const X& tile, const Function& function, Here here = {}) {
  using From = Line<ElementOf<X>, N>;
  using T = ElementOf<std::invoke_result_t<Function, From>>;
  const CallSite site{here};
  const auto untyped = [&](const detail::Bundle& line) {
    return Line<T, N>{function(From{line})}.bundle();
  };
  return RegisterTile<T>{detail::map_runs(tile.read().bundle(), N, untyped)};
}

/// `select(tile.column_index() < limits, tile, other)`, for one limit in each row. It compares
/// with constants, so no column's index takes a register.
template <StagedTile X>
SnapshotOf<X> mask_columns(const X& tile, const RegisterTile<i32>& limits,
                           const Value<ElementOf<X>>& other, Here here = {}) {
  const CallSite site{here};
  return SnapshotOf<X>{detail::mask_columns(tile.read().bundle(), limits.bundle(), other.bundle())};
}

}  // namespace cubist
