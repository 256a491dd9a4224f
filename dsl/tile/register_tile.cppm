module;
#include <concepts>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

export module cubist.tile:register_tile;

import cubist.thread;

export namespace cubist {

namespace detail {

/// The bundle that each thread of the current team holds of such a tile, with no values.
Bundle tile_shape(int rows, int columns);
int tile_rows(const Bundle& tile);
int tile_columns(const Bundle& tile);

/// Refuses a tile that another size of team made.
void check_team(const Bundle& tile);

/// A thread's elements lie at these constant distances from its first, whose position is staged.
int row_distance(const Bundle& tile, int row);
int column_distance(int column);
Value<i32> first_row(const Bundle& tile);
Value<i32> first_column(const Bundle& tile);

Bundle row_indices(const Bundle& tile);
Bundle column_indices(const Bundle& tile);
Bundle slice_rows(const Bundle& tile, int first, int count);
Bundle slice_columns(const Bundle& tile, int first, int count);
Bundle replace_columns(const Bundle& tile, int first, const Bundle& part);
Bundle tile_from_values(int rows, int columns, std::vector<AnyValue> values);

using Combine = FunctionRef<AnyValue(const AnyValue&, const AnyValue&)>;
Bundle reduce_rows(const Bundle& tile, Combine combine);
Bundle reduce_columns(const Bundle& tile, Combine combine);

}  // namespace detail

/// An immutable matrix, spread over the current team's registers as `fragment_layout` says: each
/// warp holds 16 rows at a time, and all columns. Every function of values works on it element by
/// element, and an axis of length 1 is broadcast.
template <Scalar T>
class RegisterTile : public detail::Immutable<RegisterTile<T>, T> {
  using Base = detail::Immutable<RegisterTile, T>;

 public:
  template <Scalar U>
  using With = RegisterTile<U>;

  /// From the present contents of a variable.
  template <Staged X>
    requires std::same_as<SnapshotOf<X>, RegisterTile>
  RegisterTile(const X& source, Here here = {}) : Base(detail::bundle_of<T>(source, here)) {}

  explicit RegisterTile(detail::Bundle bundle) : Base(std::move(bundle)) {}
  RegisterTile(const RegisterTile&) = default;
  ~RegisterTile() = default;

  /// `rows` is 1 or a multiple of 16 for each warp of the team; `columns`, 1 or a multiple of 8.
  static RegisterTile filled(int rows, int columns, const Value<T>& value, Here here = {}) {
    const CallSite site{here};
    return RegisterTile{value.bundle().broadcast_like(detail::tile_shape(rows, columns))};
  }

  /// Each thread calls `make(row, column)` for its own elements.
  template <class Make>
  static RegisterTile generate(int rows, int columns, const Make& make, Here here = {}) {
    const CallSite site{here};
    const detail::Bundle shape = detail::tile_shape(rows, columns);
    const detail::Bundle row = detail::row_indices(shape);
    const detail::Bundle column = detail::column_indices(shape);
    const auto element_at = [&](int r, int c) {
      return Value<T>{make(Value<i32>{row.at(r, c)}, Value<i32>{column.at(r, c)})}.any();
    };
    return RegisterTile{shape.generate(element_at)};
  }

  /// From each thread's own elements, in the order of `fragment_layout`.
  static RegisterTile from_elements(int rows, int columns, const std::vector<Value<T>>& elements,
                                    Here here = {}) {
    const CallSite site{here};
    std::vector<detail::AnyValue> values;
    values.reserve(elements.size());
    for (const Value<T>& element : elements) {
      values.push_back(element.any());
    }
    return RegisterTile{detail::tile_from_values(rows, columns, std::move(values))};
  }

  RegisterTile& operator=(const detail::Operand<RegisterTile>& other) & {
    const bool is_scalar = other.bundle.warps == 0;
    return this->rebind(is_scalar ? other.bundle.broadcast_like(this->bundle()) : other.bundle,
                        other.here);
  }

  template <detail::FieldOf<RegisterTile> X>
  RegisterTile& operator=(X&& other) & {
    return this->rebind(other.bundle(), {});
  }

  void operator=(const RegisterTile&) && = delete;

  [[nodiscard]] int rows() const { return detail::tile_rows(this->bundle()); }
  [[nodiscard]] int columns() const { return detail::tile_columns(this->bundle()); }

  [[nodiscard]] RegisterTile rows(int first, int count, Here here = {}) const {
    const CallSite site{here};
    return RegisterTile{detail::slice_rows(this->bundle(), first, count)};
  }

  [[nodiscard]] RegisterTile columns(int first, int count, Here here = {}) const {
    const CallSite site{here};
    return RegisterTile{detail::slice_columns(this->bundle(), first, count)};
  }

  /// A copy in which `part` stands for the columns from `first`.
  [[nodiscard]] RegisterTile with_columns(int first, const RegisterTile& part,
                                          Here here = {}) const {
    const CallSite site{here};
    return RegisterTile{detail::replace_columns(this->bundle(), first, part.bundle())};
  }

  /// Each row's number, as a tile of one column: `select(t.column_index() <= t.row_index(), t, 0)`.
  [[nodiscard]] RegisterTile<i32> row_index(Here here = {}) const {
    const CallSite site{here};
    return RegisterTile<i32>{detail::row_indices(this->bundle())};
  }

  [[nodiscard]] RegisterTile<i32> column_index(Here here = {}) const {
    const CallSite site{here};
    return RegisterTile<i32>{detail::column_indices(this->bundle())};
  }

  /// This thread's elements, in the order of `fragment_layout`.
  [[nodiscard]] const std::vector<Value<T>> elements() const {
    std::vector<Value<T>> all;
    all.reserve(this->bundle().values.size());
    for (const detail::AnyValue& value : this->bundle().values) {
      all.emplace_back(value);
    }
    return all;
  }

  /// Applies a function of one value, for those that only take values.
  template <class Function>
  [[nodiscard]] auto map(const Function& function, Here here = {}) const {
    using U = ElementOf<std::invoke_result_t<Function, Value<T>>>;
    const CallSite site{here};
    const detail::Bundle& tile = this->bundle();
    const auto element_at = [&](int r, int c) {
      return Value<U>{function(Value<T>{tile.at(r, c)})}.any();
    };
    return RegisterTile<U>{tile.generate(element_at)};
  }
};

template <class X>
concept StagedTile = Staged<X> && std::same_as<SnapshotOf<X>, RegisterTile<ElementOf<X>>>;

/// A register tile that MMAs add to.
template <Scalar T = f32>
using Accumulator = Var<RegisterTile<T>>;

/// It starts at zero.
template <Scalar T = f32>
Accumulator<T> accumulator(int rows, int columns, Here here = {}) {
  return {RegisterTile<T>::filled(rows, columns, 0, here), "acc", here};
}

namespace detail {

template <class T, class Function>
auto on_any_values(const Function& combine) {
  auto untyped = [&combine](const AnyValue& a, const AnyValue& b) {
    return Value<T>{combine(Value<T>{a}, Value<T>{b})}.any();
  };
  return untyped;
}

}  // namespace detail

/// Combines each row into one element. `combine` is commutative.
template <StagedTile X, class Combine>
SnapshotOf<X> row_reduce(const X& tile, const Combine& combine, Here here = {}) {
  const CallSite site{here};
  return SnapshotOf<X>{
      detail::reduce_rows(tile.read().bundle(), detail::on_any_values<ElementOf<X>>(combine))};
}

/// Combines each column into one element. Across warps, it goes through shared memory.
template <StagedTile X, class Combine>
SnapshotOf<X> column_reduce(const X& tile, const Combine& combine, Here here = {}) {
  const CallSite site{here};
  return SnapshotOf<X>{
      detail::reduce_columns(tile.read().bundle(), detail::on_any_values<ElementOf<X>>(combine))};
}

template <StagedTile X>
SnapshotOf<X> row_sum(const X& tile, Here here = {}) {
  const auto add = [](const auto& a, const auto& b) { return a + b; };
  return row_reduce(tile, add, here);
}

template <StagedTile X>
SnapshotOf<X> row_max(const X& tile, Here here = {}) {
  const auto greater = [](const auto& a, const auto& b) { return max(a, b); };
  return row_reduce(tile, greater, here);
}

template <StagedTile X>
SnapshotOf<X> column_sum(const X& tile, Here here = {}) {
  const auto add = [](const auto& a, const auto& b) { return a + b; };
  return column_reduce(tile, add, here);
}

template <StagedTile X>
SnapshotOf<X> column_max(const X& tile, Here here = {}) {
  const auto greater = [](const auto& a, const auto& b) { return max(a, b); };
  return column_reduce(tile, greater, here);
}

}  // namespace cubist
