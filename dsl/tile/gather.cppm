// Loads and stores at positions that tiles of indices give. An index out of range reads as a fill
// value, and is not written; so `select(mask, index, -1)` masks an access.
module;
#include <concepts>
#include <optional>
#include <type_traits>
#include <vector>

export module cubist.tile:gather;

import cubist.thread;
import :copy;
import :register_tile;

export namespace cubist {

/// A position along one axis for each element: a tile of integers, or one index for all.
struct IndexTile {
  detail::Bundle indices;
  Here here;

  template <StagedTile X>
  IndexTile(const X& tile, Here caller = {}) : here(caller) {
    static_assert(Integer<ElementOf<X>>, "an index is an integer: use cast<i32>()");
    indices = detail::bundle_of<ElementOf<X>>(tile.read(), caller);
  }

  template <std::convertible_to<Index> X>
  IndexTile(const X& position, Here caller = {}) : here(caller) {
    const CallSite site{caller};
    const Index index{position};
    indices = detail::Bundle::of(index.staged ? *index.staged : index.as(DType::i64));
  }
};

namespace detail {

Bundle gather_elements(const AnyTensor& from, const std::vector<IndexTile>& at,
                       const AnyValue& other);
void scatter_elements(const AnyTensor& to, const std::vector<IndexTile>& at, const Bundle& values,
                      std::optional<AtomicOp> reduce);
Bundle gather_in_rows(const Bundle& tile, const Bundle& columns);

/// As i32; a number that does not fit stays out of range.
Bundle row_numbers(const IndexTile& indices, int rows);

}  // namespace detail

/// `from(first, rest...)` for each element of the indices, which are broadcast together.
template <Scalar T, int Rank, Access Rights, class... Rest>
RegisterTile<T> gather_or(const TensorRef<T, Rank, Rights>& from,
                          const std::type_identity_t<Value<T>>& other, const IndexTile& first,
                          const Rest&... rest) {
  static_assert(Rights != Access::out, "an Out tensor cannot be read: declare it InOut");
  const CallSite site{first.here};
  return RegisterTile<T>{detail::gather_elements(from.any(), {first, rest...}, other.any())};
}

/// With a fill value of zero.
template <Scalar T, int Rank, Access Rights, class... Rest>
RegisterTile<T> gather(const TensorRef<T, Rank, Rights>& from, const IndexTile& first,
                       const Rest&... rest) {
  return gather_or(from, Value<T>{detail::AnyValue::constant(dtype_of<T>, 0)}, first, rest...);
}

/// `to(first, rest...) = value`, once for each element. Two that go to one place are a race.
template <Scalar T, int Rank, Access Rights, class X, class... Rest>
void scatter(const TensorRef<T, Rank, Rights>& to, const X& values, const IndexTile& first,
             const Rest&... rest) {
  const CallSite site{first.here};
  detail::scatter_elements(to.any(), {first, rest...}, detail::bundle_of<T>(values, {}), {});
}

/// The same by atomics, for which indices may repeat.
template <Scalar T, int Rank, Access Rights, class X, class... Rest>
void scatter(AtomicOp reduce, const TensorRef<T, Rank, Rights>& to, const X& values,
             const IndexTile& first, const Rest&... rest) {
  const CallSite site{first.here};
  detail::scatter_elements(to.any(), {first, rest...}, detail::bundle_of<T>(values, {}), reduce);
}

/// Whole rows, in vectors. `rows` is a column of their numbers, counted from the corner.
template <Scalar T>
RegisterTile<T> gather_rows(const TensorTile<T>& from, const IndexTile& rows, TileExtent columns,
                            const LoadOptions<T>& options = {}, Here here = {}) {
  const CallSite site{here};
  const int count = detail::tile_rows(rows.indices);
  const detail::Bundle numbers = detail::row_numbers(rows, count);
  return RegisterTile<T>{
      detail::copy_to_registers(from.any(), count, columns, options.any(), &numbers)};
}

template <Scalar T, StagedTile X>
void scatter_rows(const TensorTile<T>& to, const IndexTile& rows, const X& values,
                  std::optional<AtomicOp> reduce = {}, Here here = {}) {
  const CallSite site{here};
  const detail::Bundle tile = detail::bundle_of<T>(values, {});
  const detail::Bundle numbers = detail::row_numbers(rows, detail::tile_rows(tile));
  detail::copy_to_tensor(to.any(), tile, reduce, &numbers);
}

/// Within a tile: element (i, j) is `tile(i, columns(i, j))`, or zero if there is no such column.
template <StagedTile X>
SnapshotOf<X> row_gather(const X& tile, const RegisterTile<i32>& columns, Here here = {}) {
  const CallSite site{here};
  return SnapshotOf<X>{detail::gather_in_rows(tile.read().bundle(), columns.bundle())};
}

/// Element (i, j) is `tile(rows(i, j), j)`.
template <StagedTile X>
SnapshotOf<X> column_gather(const X& tile, const RegisterTile<i32>& rows, Here here = {}) {
  const CallSite site{here};
  return row_gather(SnapshotOf<X>{tile}.transposed(), rows.transposed()).transposed();
}

}  // namespace cubist
