// Reductions and scans of register tiles: along each row, down each column, or over a whole team.
// Each takes a tile, whose `combine` takes two values; or a tuple or a struct of tiles, whose
// `combine` takes two of that type.
module;
#include <concepts>
#include <cstddef>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

export module cubist.tile:reduce;

import cubist.thread;
import :register_tile;

export namespace cubist {

struct TileScanOptions {
  bool reverse = false;  ///< from the last element to the first
};

namespace detail {

/// The staged fields of an object.
using Parts = std::vector<Bundle>;
using Combine = FunctionRef<Parts(const Parts&, const Parts&)>;

enum class Over : u8 { each_row, each_column, team };
enum class BuiltIn : u8 { sum, min, max };

Parts reduce_parts(const Parts& parts, Over over, Combine combine);
Bundle reduce_part(const Bundle& part, Over over, BuiltIn operation);

/// Exclusive if there is an `initial`.
Parts scan_parts(const Parts& parts, Over over, Combine combine, const Parts* initial,
                 const TileScanOptions& options);
Bundle cumulative_sum(const Bundle& tile, Over over, const TileScanOptions& options);

template <class X>
Parts parts_of(const X& object) {
  Parts parts;
  const auto collect = [&](const Bundle& part) { return parts.emplace_back(part); };
  map_bundles(object, collect);
  return parts;
}

template <class X>
X from_parts(const X& model, const Parts& parts) {
  std::size_t next = 0;
  const auto take = [&](const Bundle& /*old*/) { return parts[next++]; };
  return map_bundles(model, take);
}

/// A tile's elements are values. The fields of a struct keep their types.
template <class X>
auto element_like(const X& object) {
  if constexpr (StagedTile<X>) {
    return Value<ElementOf<X>>{AnyValue::constant(dtype_of<ElementOf<X>>, 0)};
  } else {
    return object;
  }
}

template <class Element, class Function>
auto on_parts(const Element& model, const Function& combine) {
  auto untyped = [&model, &combine](const Parts& a, const Parts& b) {
    return parts_of(Element{combine(from_parts(model, a), from_parts(model, b))});
  };
  return untyped;
}

template <class X, class Function>
ReturnedFor<X> reduce_object(const X& x, Over over, const Function& combine, Here here) {
  const CallSite site{here};
  const auto object = snapshot(x);
  const auto element = element_like(object);
  return from_parts(object, reduce_parts(parts_of(object), over, on_parts(element, combine)));
}

template <Staged X>
SnapshotOf<X> reduce_object(const X& x, Over over, BuiltIn operation, Here here) {
  static_assert(!is_storage_only(dtype_of<ElementOf<X>>),
                "fp8 and tf32 have no arithmetic: cast<f32>() first");
  const CallSite site{here};
  return SnapshotOf<X>{reduce_part(bundle_of<ElementOf<X>>(x, {}), over, operation)};
}

template <class X, class Function, class... Initial>
ReturnedFor<X> scan_object(const X& x, Over over, const Function& combine,
                           const TileScanOptions& options, Here here, const Initial&... initial) {
  const CallSite site{here};
  const auto object = snapshot(x);
  const auto element = element_like(object);
  std::optional<Parts> first;
  if constexpr (StagedTile<X> && (StagedTile<Initial> || ...)) {
    first = parts_of(SnapshotOf<X>{initial...});
  } else if constexpr (sizeof...(Initial) == 1) {
    first = parts_of(decltype(element){initial...});
  }
  return from_parts(object, scan_parts(parts_of(object), over, on_parts(element, combine),
                                       first ? &*first : nullptr, options));
}

/// The total of a tile is a value.
template <class X>
auto as_total(const X& total) {
  if constexpr (StagedTile<X>) {
    return total.value();
  } else {
    return total;
  }
}

}  // namespace detail

// ---- Reductions. `combine` is associative and commutative. ----

/// Combines each row into one element.
template <class X, class Combine>
detail::ReturnedFor<X> row_reduce(const X& x, const Combine& combine, Here here = {}) {
  return detail::reduce_object(x, detail::Over::each_row, combine, here);
}

/// Combines each column into one element.
template <class X, class Combine>
detail::ReturnedFor<X> column_reduce(const X& x, const Combine& combine, Here here = {}) {
  return detail::reduce_object(x, detail::Over::each_column, combine, here);
}

/// Combines all elements of a tile; or one value, line or struct of those from each thread.
template <class X, class Combine>
auto team_reduce(const X& x, const Combine& combine, Here here = {}) {
  return detail::as_total(detail::reduce_object(x, detail::Over::team, combine, here));
}

/// A column that holds the sum of each row.
template <StagedTile X>
SnapshotOf<X> row_sum(const X& x, Here here = {}) {
  return detail::reduce_object(x, detail::Over::each_row, detail::BuiltIn::sum, here);
}

/// A column that holds the maximum of each row.
template <StagedTile X>
SnapshotOf<X> row_max(const X& x, Here here = {}) {
  return detail::reduce_object(x, detail::Over::each_row, detail::BuiltIn::max, here);
}

template <StagedTile X>
SnapshotOf<X> row_min(const X& x, Here here = {}) {
  return detail::reduce_object(x, detail::Over::each_row, detail::BuiltIn::min, here);
}

/// A row that holds the sum of each column.
template <StagedTile X>
SnapshotOf<X> column_sum(const X& x, Here here = {}) {
  return detail::reduce_object(x, detail::Over::each_column, detail::BuiltIn::sum, here);
}

template <StagedTile X>
SnapshotOf<X> column_max(const X& x, Here here = {}) {
  return detail::reduce_object(x, detail::Over::each_column, detail::BuiltIn::max, here);
}

template <StagedTile X>
SnapshotOf<X> column_min(const X& x, Here here = {}) {
  return detail::reduce_object(x, detail::Over::each_column, detail::BuiltIn::min, here);
}

/// One value: the sum of a tile's elements, or of a value from each of the team's threads.
template <Staged X>
auto team_sum(const X& x, Here here = {}) {
  return detail::as_total(detail::reduce_object(x, detail::Over::team, detail::BuiltIn::sum, here));
}

template <Staged X>
auto team_max(const X& x, Here here = {}) {
  return detail::as_total(detail::reduce_object(x, detail::Over::team, detail::BuiltIn::max, here));
}

template <Staged X>
auto team_min(const X& x, Here here = {}) {
  return detail::as_total(detail::reduce_object(x, detail::Over::team, detail::BuiltIn::min, here));
}

// ---- Scans. `combine` is associative, and takes the earlier element first. ----

/// Each element is combined with those before it in its row.
template <class X, class Combine>
detail::ReturnedFor<X> row_scan(const X& x, const Combine& combine,
                                const TileScanOptions& options = {}, Here here = {}) {
  return detail::scan_object(x, detail::Over::each_row, combine, options, here);
}

/// Each element becomes `initial`, combined with those before it. `initial` may be a column.
template <class X, class Initial, class Combine>
detail::ReturnedFor<X> row_exclusive_scan(const X& x, const Initial& initial,
                                          const Combine& combine,
                                          const TileScanOptions& options = {}, Here here = {}) {
  return detail::scan_object(x, detail::Over::each_row, combine, options, here, initial);
}

/// The inclusive sums along each row.
template <StagedTile X>
SnapshotOf<X> row_cumsum(const X& x, const TileScanOptions& options = {}, Here here = {}) {
  const CallSite site{here};
  return SnapshotOf<X>{detail::cumulative_sum(x.read().bundle(), detail::Over::each_row, options)};
}

template <class X, class Combine>
detail::ReturnedFor<X> column_scan(const X& x, const Combine& combine,
                                   const TileScanOptions& options = {}, Here here = {}) {
  return detail::scan_object(x, detail::Over::each_column, combine, options, here);
}

template <class X, class Initial, class Combine>
detail::ReturnedFor<X> column_exclusive_scan(const X& x, const Initial& initial,
                                             const Combine& combine,
                                             const TileScanOptions& options = {}, Here here = {}) {
  return detail::scan_object(x, detail::Over::each_column, combine, options, here, initial);
}

template <StagedTile X>
SnapshotOf<X> column_cumsum(const X& x, const TileScanOptions& options = {}, Here here = {}) {
  const CallSite site{here};
  return SnapshotOf<X>{
      detail::cumulative_sum(x.read().bundle(), detail::Over::each_column, options)};
}

/// Of one value, or struct of values, from each thread, in the order of their numbers.
template <class X, class Combine>
detail::ReturnedFor<X> team_scan(const X& x, const Combine& combine,
                                 const TileScanOptions& options = {}, Here here = {}) {
  return detail::scan_object(x, detail::Over::team, combine, options, here);
}

template <class X, class Initial, class Combine>
detail::ReturnedFor<X> team_exclusive_scan(const X& x, const Initial& initial,
                                           const Combine& combine,
                                           const TileScanOptions& options = {}, Here here = {}) {
  return detail::scan_object(x, detail::Over::team, combine, options, here, initial);
}

}  // namespace cubist
