module;
#include <concepts>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

export module cubist.tile:register_tile;

import cubist.thread;
import :register_layout;

export namespace cubist {

/// A tile's rows or columns: an integer, or a `Size` that is static.
class TileExtent {
 public:
  template <std::convertible_to<Size> Number>
  TileExtent(const Number& count, Here here = {}) : count_(Size{count}.fixed(here)) {}

  operator int() const { return count_; }

 private:
  int count_;
};

namespace detail {

int tile_rows(const Bundle& tile);
int tile_columns(const Bundle& tile);

Bundle filled_tile(int rows, int columns, const Bundle& value);
Bundle accumulator_tile(int rows, int columns, DType type);
Bundle accumulator_tile(const TileLayout& layout, DType type);
Bundle index_row(int columns);
Bundle tile_from_elements(const TileLayout& layout, std::vector<AnyValue> values);

TileLayout fragment_in_team(int rows, int columns);
TileLayout layout_of(const Bundle& tile);
Bundle elements_of(const Bundle& tile, const TileLayout& layout);
Bundle in_layout(const Bundle& tile, const TileLayout& layout);
Bundle value_of(const Bundle& tile);

/// These take an element, its row and its column.
using ElementFunction =
    FunctionRef<AnyValue(const AnyValue&, const Value<i32>&, const Value<i32>&)>;
using ElementVisitor = FunctionRef<void(const AnyValue&, const Value<i32>&, const Value<i32>&)>;
Bundle map_elements(const Bundle& tile, DType result, ElementFunction function);
void visit_elements(const Bundle& tile, ElementVisitor visit);
void print_elements(const std::string& name, const Bundle& tile);

Bundle transposed_tile(const Bundle& tile);
Bundle reshaped_tile(const Bundle& tile, int rows, int columns);
Bundle part_of(const Bundle& tile, const Value<i32>& row, const Value<i32>& column, int rows,
               int columns);
Bundle with_part(const Bundle& tile, const Value<i32>& row, const Value<i32>& column,
                 const Bundle& part);
Bundle joined_columns(const Bundle& left, const Bundle& right);
void check_same_extent(const char* axis, int extent, int other);

template <class T, class Function>
decltype(auto) call_on_element(const Function& function, const AnyValue& element,
                               const Value<i32>& row, const Value<i32>& column) {
  if constexpr (std::invocable<Function, Value<T>>) {
    return function(Value<T>{element});
  } else {
    return function(Value<T>{element}, row, column);
  }
}

}  // namespace detail

/// An immutable matrix of any extents, spread over the current team's registers. Every function of
/// values works on it element by element, and an axis of length 1 is broadcast. Its layout is
/// chosen where it is first used, and converted where another is needed.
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

  static RegisterTile filled(TileExtent rows, TileExtent columns, const Value<T>& value,
                             Here here = {}) {
    const CallSite site{here};
    return RegisterTile{detail::filled_tile(rows, columns, value.bundle())};
  }

  /// The element at each position is `make(row, column)`.
  template <class Make>
  static RegisterTile generate(TileExtent rows, TileExtent columns, const Make& make,
                               Here here = {}) {
    const auto element_at = [&](const Value<T>& /*zero*/, const Value<i32>& row,
                                const Value<i32>& column) { return Value<T>{make(row, column)}; };
    return filled(rows, columns, Value<T>{detail::AnyValue::constant(dtype_of<T>, 0)}, here)
        .map(element_at, here);
  }

  /// From each thread's own registers.
  static RegisterTile from_elements(const TileLayout& layout, const std::vector<Value<T>>& elements,
                                    Here here = {}) {
    const CallSite site{here};
    std::vector<detail::AnyValue> values;
    values.reserve(elements.size());
    for (const Value<T>& element : elements) {
      values.push_back(element.any());
    }
    return RegisterTile{detail::tile_from_elements(layout, std::move(values))};
  }

  /// In the order of `fragment_layout`.
  static RegisterTile from_elements(int rows, int columns, const std::vector<Value<T>>& elements,
                                    Here here = {}) {
    const CallSite site{here};
    return from_elements(detail::fragment_in_team(rows, columns), elements);
  }

  RegisterTile& operator=(const detail::Operand<RegisterTile>& other) & {
    const CallSite site{other.here};
    const detail::Bundle& source = other.bundle;
    return this->rebind(source.tile ? source : source.broadcast_like(this->bundle()), {});
  }

  template <detail::FieldOf<RegisterTile> X>
  RegisterTile& operator=(X&& other) & {
    return this->rebind(other.bundle(), {});
  }

  void operator=(const RegisterTile&) && = delete;

  [[nodiscard]] int rows() const { return detail::tile_rows(this->bundle()); }
  [[nodiscard]] int columns() const { return detail::tile_columns(this->bundle()); }

  /// The one element of a tile of 1 x 1.
  [[nodiscard]] Value<T> value(Here here = {}) const {
    const CallSite site{here};
    return Value<T>{detail::value_of(this->bundle())};
  }

  operator Value<T>() const { return value(); }

  // ---- Parts. A position may be staged, and is then the same in all of the team. ----

  [[nodiscard]] RegisterTile block(const Value<i32>& row, const Value<i32>& column,
                                   TileExtent row_count, TileExtent column_count,
                                   Here here = {}) const {
    const CallSite site{here};
    return RegisterTile{detail::part_of(this->bundle(), row, column, row_count, column_count)};
  }

  [[nodiscard]] RegisterTile rows(const Value<i32>& first, TileExtent count, Here here = {}) const {
    return block(first, 0, count, columns(), here);
  }

  [[nodiscard]] RegisterTile columns(const Value<i32>& first, TileExtent count,
                                     Here here = {}) const {
    return block(0, first, rows(), count, here);
  }

  [[nodiscard]] RegisterTile row(const Value<i32>& index, Here here = {}) const {
    return rows(index, 1, here);
  }

  [[nodiscard]] RegisterTile column(const Value<i32>& index, Here here = {}) const {
    return columns(index, 1, here);
  }

  /// A copy in which `part` stands for the elements from this position.
  [[nodiscard]] RegisterTile with_block(const Value<i32>& row, const Value<i32>& column,
                                        const RegisterTile& part, Here here = {}) const {
    const CallSite site{here};
    return RegisterTile{detail::with_part(this->bundle(), row, column, part.bundle())};
  }

  [[nodiscard]] RegisterTile with_rows(const Value<i32>& first, const RegisterTile& part,
                                       Here here = {}) const {
    const CallSite site{here};
    detail::check_same_extent("columns", columns(), part.columns());
    return with_block(first, 0, part);
  }

  [[nodiscard]] RegisterTile with_columns(const Value<i32>& first, const RegisterTile& part,
                                          Here here = {}) const {
    const CallSite site{here};
    detail::check_same_extent("rows", rows(), part.rows());
    return with_block(0, first, part);
  }

  [[nodiscard]] RegisterTile transposed(Here here = {}) const {
    const CallSite site{here};
    return RegisterTile{detail::transposed_tile(this->bundle())};
  }

  /// The same elements, in row-major order.
  [[nodiscard]] RegisterTile reshaped(TileExtent row_count, TileExtent column_count,
                                      Here here = {}) const {
    const CallSite site{here};
    return RegisterTile{detail::reshaped_tile(this->bundle(), row_count, column_count)};
  }

  // ---- Elements ----

  /// Each row's number, as a tile of one column: `select(t.column_index() <= t.row_index(), t, 0)`.
  [[nodiscard]] RegisterTile<i32> row_index(Here here = {}) const {
    const CallSite site{here};
    return RegisterTile<i32>{detail::transposed_tile(detail::index_row(rows()))};
  }

  [[nodiscard]] RegisterTile<i32> column_index(Here here = {}) const {
    const CallSite site{here};
    return RegisterTile<i32>{detail::index_row(columns())};
  }

  /// `function(value)` or `function(value, row, column)` of each element. A side effect in it
  /// happens once for each.
  template <class Function>
  [[nodiscard]] auto map(const Function& function, Here here = {}) const {
    using Result = decltype(detail::call_on_element<T>(function, {}, 0, 0));
    using U = ElementOf<std::remove_cvref_t<Result>>;
    const CallSite site{here};
    const auto apply = [&](const detail::AnyValue& element, const Value<i32>& row,
                           const Value<i32>& column) {
      return Value<U>{detail::call_on_element<T>(function, element, row, column)}.any();
    };
    return RegisterTile<U>{detail::map_elements(this->bundle(), dtype_of<U>, apply)};
  }

  /// Calls such a function once for each element, in one of the threads that hold it.
  template <class Function>
  void for_each(const Function& function, Here here = {}) const {
    const CallSite site{here};
    const auto visit = [&](const detail::AnyValue& element, const Value<i32>& row,
                           const Value<i32>& column) {
      static_cast<void>(detail::call_on_element<T>(function, element, row, column));
    };
    detail::visit_elements(this->bundle(), visit);
  }

  // ---- Layouts, for those who wish to name them ----

  /// The one that the tile has, or would take now.
  [[nodiscard]] TileLayout layout(Here here = {}) const {
    const CallSite site{here};
    return detail::layout_of(this->bundle());
  }

  [[nodiscard]] RegisterTile with_layout(const TileLayout& wanted, Here here = {}) const {
    const CallSite site{here};
    return RegisterTile{detail::in_layout(this->bundle(), wanted)};
  }

  /// This thread's registers, padding included.
  [[nodiscard]] const std::vector<Value<T>> elements(const TileLayout& wanted,
                                                     Here here = {}) const {
    const CallSite site{here};
    std::vector<Value<T>> all;
    all.reserve(wanted.registers());
    const detail::Bundle registers = detail::elements_of(this->bundle(), wanted);
    for (const detail::AnyValue& element : registers.values) {
      all.emplace_back(element);
    }
    return all;
  }

  /// In the order of `fragment_layout`.
  [[nodiscard]] const std::vector<Value<T>> elements(Here here = {}) const {
    const CallSite site{here};
    return elements(detail::fragment_in_team(rows(), columns()));
  }
};

template <class X>
concept StagedTile = Staged<X> && std::same_as<SnapshotOf<X>, RegisterTile<ElementOf<X>>>;

/// A register tile that MMAs add to.
template <Scalar T = f32>
using Accumulator = Var<RegisterTile<T>>;

/// It starts at zero.
template <Scalar T = f32>
Accumulator<T> accumulator(TileExtent rows, TileExtent columns, Here here = {}) {
  const CallSite site{here};
  return {RegisterTile<T>{detail::accumulator_tile(rows, columns, dtype_of<T>)}, "acc"};
}

template <Scalar T = f32>
Accumulator<T> accumulator(const TileLayout& layout, Here here = {}) {
  const CallSite site{here};
  return {RegisterTile<T>{detail::accumulator_tile(layout, dtype_of<T>)}, "acc"};
}

/// The row 0, 1, ..., count - 1.
inline RegisterTile<i32> arange(TileExtent count, Here here = {}) {
  const CallSite site{here};
  return RegisterTile<i32>{detail::index_row(count)};
}

/// `left` and `right`, side by side.
template <StagedTile X>
SnapshotOf<X> concat_columns(const X& left, const SnapshotOf<X>& right, Here here = {}) {
  const CallSite site{here};
  const SnapshotOf<X> first = left.read();
  detail::check_same_extent("rows", first.rows(), right.rows());
  return SnapshotOf<X>{detail::joined_columns(first.bundle(), right.bundle())};
}

template <StagedTile X>
SnapshotOf<X> concat_rows(const X& top, const SnapshotOf<X>& bottom, Here here = {}) {
  const CallSite site{here};
  const SnapshotOf<X> first = top.read();
  detail::check_same_extent("columns", first.columns(), bottom.columns());
  return concat_columns(first.transposed(), bottom.transposed()).transposed();
}

/// Chooses between two structs or tuples of tiles, field by field.
template <StagedTile Condition, class Parts>
  requires(HasFields<Parts> || detail::TupleLike<Parts>)
detail::Returned<Parts> select(const Condition& condition, const Parts& if_true,
                               const Parts& if_false, Here here = {}) {
  const CallSite site{here};
  const detail::Bundle chosen = detail::bundle_of<bool>(condition, {});
  Parts result = if_true;
  const auto choose_part = [&](detail::Bundle& a, const detail::Bundle& b) {
    a = detail::choose(chosen, a, b);
  };
  detail::zip_bundles(result, if_false, choose_part);
  return result;
}

/// One thread of the team prints "name(row, column) = value" for each element, in row-major order.
template <StagedTile X>
void print_tile(const std::string& name, const X& tile, Here here = {}) {
  const CallSite site{here};
  detail::print_elements(name, tile.read().bundle());
}

}  // namespace cubist
