// Functions of values, lines and register tiles. Each works element by element.
module;
#include <concepts>
#include <limits>
#include <type_traits>

export module cubist.thread:functions;

import cubist.ir;
import :bundle;
import :call_site;
import :line;
import :size;
import :staged;
import :value;

export namespace cubist {

namespace detail {

template <class X>
constexpr int breadth = Staged<X> ? (StagedScalar<X> ? 1 : 2) : 0;

template <class First, class... Rest>
struct Broadest : std::type_identity<First> {};

template <class First, class Second, class... Rest>
struct Broadest<First, Second, Rest...>
    : Broadest<std::conditional_t<(breadth<Second> > breadth<First>), Second, First>, Rest...> {};

template <class... Xs>
concept Operands = (Staged<Xs> || ...) && ((Staged<Xs> || HostNumber<Xs>) && ...);

/// The type that a function of these operands gives.
template <class... Xs>
using Common = SnapshotOf<typename Broadest<Xs...>::type>;

/// `V`, promoted if one of these operands asks for it.
template <class V, class... Xs>
using PromotedBy = std::conditional_t<(Promotes<Xs, V> || ...), Promoted<V>, V>;

/// The operand of a function that works in the staged type alone.
template <Scalar T, class X>
Bundle argument(const X& operand) {
  if constexpr (is_promoted<X>) {
    return bundle_of<T>(operand.read(), {});
  } else {
    return bundle_of<T>(operand, {});
  }
}

/// For the functions whose result is one of their operands, up to its sign.
template <class... Xs>
auto pick(ir::Opcode opcode, Here here, const Xs&... operands) {
  using T = Common<Xs...>::Element;
  static_assert(!is_storage_only(dtype_of<T>),
                "fp8 and tf32 have no arithmetic: cast<f32>() first");
  const CallSite site{here};
  return PromotedBy<Common<Xs...>, Xs...>{
      apply_promoted(opcode, promoted_bundle_of<T>(operands, {})...)};
}

template <class... Xs>
Common<Xs...> arithmetic(ir::Opcode opcode, Here here, const Xs&... operands) {
  using T = Common<Xs...>::Element;
  static_assert(!is_storage_only(dtype_of<T>),
                "fp8 and tf32 have no arithmetic: cast<f32>() first");
  const CallSite site{here};
  return Common<Xs...>{apply(opcode, argument<T>(operands)...)};
}

template <class... Xs>
Common<Xs...> integer_arithmetic(ir::Opcode opcode, Here here, const Xs&... operands) {
  static_assert(Integer<typename Common<Xs...>::Element>, "this function takes integers");
  return arithmetic(opcode, here, operands...);
}

template <class V>
constexpr int bytes_in = 0;
template <class T>
constexpr int bytes_in<Value<T>> = sizeof(T);
template <class T, int N>
constexpr int bytes_in<Line<T, N>> = sizeof(T) * N;

}  // namespace detail

/// As a literal, it takes the type of the float beside it.
constexpr f32 infinity = std::numeric_limits<f32>::infinity();

/// Converts by value.
template <Scalar To, Staged X>
auto cast(const X& x, Here here = {}) {
  const CallSite site{here};
  return typename SnapshotOf<X>::template With<To>{
      detail::convert_promoted(detail::promoted_bundle_of<ElementOf<X>>(x, {}), dtype_of<To>)};
}

/// Keeps the bits. `To` is a scalar type or a `Line`, of the same size in all as `x`; or, for a
/// register tile, a scalar type of the size of its elements.
template <class To, Staged X>
auto bit_cast(const X& x, Here here = {}) {
  using Held = detail::Held<To>;
  using Element = Held::Element;
  constexpr bool is_tile = detail::bytes_in<SnapshotOf<X>> == 0;
  using Result = std::conditional_t<is_tile, typename SnapshotOf<X>::template With<Element>, Held>;
  static_assert(is_tile ? Scalar<To> && sizeof(Element) == sizeof(ElementOf<X>)
                        : detail::bytes_in<Held> == detail::bytes_in<SnapshotOf<X>>,
                "bit_cast keeps the size; to convert a number, use cast<T>()");
  const CallSite site{here};
  return Result{detail::reinterpret(detail::bundle_of<ElementOf<X>>(x, {}), dtype_of<Element>)};
}

/// Both sides are always computed. To guard a load, use `s.if_()` or `load_or()`.
template <Staged C, class A, class B>
  requires detail::Operands<C, A, B>
auto select(const C& condition, const A& if_true, const B& if_false, Here here = {}) {
  static_assert(std::same_as<ElementOf<C>, bool>, "the condition of select() is a bool");
  constexpr auto element = [] {
    if constexpr (Staged<A> || Staged<B>) {
      return std::type_identity<typename detail::Common<A, B>::Element>{};
    } else {
      return std::type_identity<std::conditional_t<Scalar<A>, A, i32>>{};
    }
  }();
  using T = decltype(element)::type;
  const CallSite site{here};
  using V = detail::Common<C, A, B>::template With<T>;
  return detail::PromotedBy<V, A, B>{
      detail::choose_promoted(condition.read().bundle(), detail::promoted_bundle_of<T>(if_true, {}),
                              detail::promoted_bundle_of<T>(if_false, {}))};
}

template <class A, class B>
  requires detail::Operands<A, B>
auto select(const Condition& condition, const A& if_true, const B& if_false, Here here = {}) {
  return select(Value<bool>{condition, here}, if_true, if_false, here);
}

/// A NaN on either side is the result.
template <class A, class B>
  requires detail::Operands<A, B>
auto min(const A& a, const B& b, Here here = {}) {
  return detail::pick(ir::Opcode::min, here, a, b);
}

/// A NaN on either side is the result.
template <class A, class B>
  requires detail::Operands<A, B>
auto max(const A& a, const B& b, Here here = {}) {
  return detail::pick(ir::Opcode::max, here, a, b);
}

template <Staged X, class Low, class High>
auto clamp(const X& x, const Low& low, const High& high, Here here = {}) {
  return min(max(x, low, here), high, here);
}

template <Staged X>
auto abs(const X& x, Here here = {}) {
  return detail::pick(ir::Opcode::abs, here, x);
}

/// `a * b + c`, rounded once. Nothing else is ever fused.
template <class A, class B, class C>
  requires detail::Operands<A, B, C>
auto fma(const A& a, const B& b, const C& c, Here here = {}) {
  return detail::arithmetic(ir::Opcode::fma, here, a, b, c);
}

/// Division that rounds up, for `a >= 0` and `b > 0`.
template <class A, class B>
  requires detail::Operands<A, B>
auto ceil_div(const A& a, const B& b, Here here = {}) {
  using T = detail::Common<A, B>::Element;
  static_assert(Integer<T>, "ceil_div() takes integers: for floats, write ceil(a / b)");
  const CallSite site{here};
  return detail::Common<A, B>{
      detail::divide_rounding_up(detail::argument<T>(a), detail::argument<T>(b))};
}

/// The upper half of the double-width product.
template <class A, class B>
  requires detail::Operands<A, B>
auto multiply_high(const A& a, const B& b, Here here = {}) {
  return detail::integer_arithmetic(ir::Opcode::multiply_high, here, a, b);
}

template <class A, class B>
  requires detail::Operands<A, B>
auto saturating_add(const A& a, const B& b, Here here = {}) {
  return detail::integer_arithmetic(ir::Opcode::add_saturate, here, a, b);
}

template <class A, class B>
  requires detail::Operands<A, B>
auto saturating_subtract(const A& a, const B& b, Here here = {}) {
  return detail::integer_arithmetic(ir::Opcode::subtract_saturate, here, a, b);
}

}  // namespace cubist
