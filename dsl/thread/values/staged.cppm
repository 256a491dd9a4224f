// What values, lines and register tiles have in common: operands, and the operators on them.
module;
#include <concepts>
#include <limits>
#include <type_traits>
#include <utility>

export module cubist.thread:staged;

import cubist.ir;
import :bundle;
import :call_site;
import :handle;
import :size;

export namespace cubist {

template <Scalar T>
class Value;

/// A value, a line or a register tile; or a variable or a tensor's element that holds one.
template <class X>
concept Staged = requires { typename X::Snapshot::Element; };

template <Staged X>
using SnapshotOf = X::Snapshot;

template <Staged X>
using ElementOf = X::Snapshot::Element;

template <class T>
concept Integer = Scalar<T> && is_integer(dtype_of<T>);

/// A float that has arithmetic: f16, bf16, f32 or f64.
template <class T>
concept Float = Scalar<T> && is_float(dtype_of<T>) && !is_storage_only(dtype_of<T>);

/// A number that the host knows, which takes the type of the staged operand beside it.
template <class X>
concept HostNumber = Scalar<X> || std::same_as<X, Size> || std::same_as<X, Condition>;

namespace detail {

template <class X>
concept StagedScalar = Staged<X> && std::same_as<SnapshotOf<X>, Value<ElementOf<X>>>;

/// `X` has the form of `V`, or is a scalar to be broadcast. Its element type may differ.
template <class X, class V>
concept FitsShape =
    StagedScalar<X> ||
    (Staged<X> && std::same_as<typename SnapshotOf<X>::template With<typename V::Element>, V>);

template <Scalar T, HostNumber X>
AnyValue literal(const X& number) {
  constexpr DType type = dtype_of<T>;
  if constexpr (requires { requires dtype_of<X> == type; }) {
    return AnyValue::constant(type, to_bits(number));
  } else if constexpr (std::same_as<X, Condition>) {
    static_assert(std::same_as<T, bool>, "a comparison of sizes is a bool");
    return AnyValue::of(type, number.bit());
  } else if constexpr (std::same_as<T, bool> || std::same_as<X, bool>) {
    static_assert(never<X>, "bools and numbers do not mix: compare with 0, or use cast<T>()");
  } else if constexpr (std::same_as<X, Size>) {
    return AnyValue::of(type, number);
  } else if constexpr (std::integral<X>) {
    if (std::is_unsigned_v<X> && static_cast<u64>(number) > std::numeric_limits<i64>::max()) {
      refuse(number, " does not fit in ", name_of(type));
    }
    return AnyValue::integer(type, static_cast<i64>(number));
  } else {
    static_assert(!Integer<T>, "a float cannot be an integer operand: cast<f32>() the other side");
    return AnyValue::real(type, static_cast<f64>(number));
  }
}

template <Scalar T, class X>
Bundle bundle_of(const X& operand, Here here) {
  const CallSite site{here};
  if constexpr (Staged<X>) {
    static_assert(std::same_as<ElementOf<X>, T>,
                  "staged types never mix implicitly: convert one side with cast<T>()");
    return operand.read().bundle();
  } else {
    return Bundle::of(literal<T>(operand));
  }
}

/// What C++ would do to a `T` beside an `X`. An `int` asks for nothing: it is what a literal
/// without a suffix is. Nor does a `long` that only just misses `int`, beside a u32, for the same
/// reason.
template <class T, class X>
Promotion promotion_by(const X& operand) {
  if constexpr (Integer<T> && std::integral<X>) {
    const bool is_bare = std::same_as<X, long> && std::is_unsigned_v<T> &&
                         static_cast<i64>(operand) > std::numeric_limits<i32>::max();
    return {.to_64_bits = sizeof(X) == 8 && sizeof(T) < 8 && !is_bare,
            .to_unsigned = std::is_unsigned_v<X> && std::is_signed_v<T> && sizeof(X) >= 4 &&
                           sizeof(X) >= sizeof(T)};
  } else {
    return {};
  }
}

/// A host integer on the left of a shift, whose type holds numbers that `T` does not.
template <class X, class T>
concept Outranks = Integer<T> && std::integral<X> && sizeof(X) >= 4 && !std::same_as<X, int> &&
                   (sizeof(X) > sizeof(T) ||
                    (sizeof(X) == sizeof(T) && std::is_unsigned_v<X> && std::is_signed_v<T>));

/// An operator's operand. Its constructor is the one place where an operator can learn its line.
/// A right operand accepts a wrong element type, only to refuse it with a useful message.
template <class V, bool IsRight = true>
struct Operand {
  Bundle bundle;
  Here here;
  Promotion promotion;

  template <class X>
    requires HostNumber<X> ||
                 (FitsShape<X, V> && (IsRight || std::same_as<ElementOf<X>, typename V::Element>))
  Operand(const X& operand, Here caller = {})
      : bundle(bundle_of<typename V::Element>(operand, caller)),
        here(caller),
        promotion(promotion_by<typename V::Element>(operand)) {}

  /// For a binary operator. An assignment converts to its own type, as C++'s does.
  [[nodiscard]] Bundle promoted() const {
    const bool asks = promotion.to_64_bits || promotion.to_unsigned;
    return asks ? detail::promoted(bundle, promotion) : bundle;
  }
};

/// Gives `V`, and whatever holds a `V`, its operators.
template <class V, class T>
class Operators {
  using Left = const Operand<V, false>&;
  using Right = const Operand<V>&;
  using Op = ir::Opcode;

  static V arithmetic(ir::Opcode opcode, Left a, Right b) {
    static_assert(!is_storage_only(dtype_of<T>) && !std::same_as<T, bool>,
                  "bool, fp8 and tf32 have no arithmetic: cast<f32>() or cast<i32>() first");
    const CallSite site{a.here};
    return V{apply_operator(opcode, a.promoted(), b.promoted())};
  }

  static V bitwise(ir::Opcode opcode, Left a, Right b) {
    static_assert(std::integral<T>, "bit operations take integers and bools: use bit_cast<u32>()");
    const CallSite site{a.here};
    return V{apply_operator(opcode, a.promoted(), b.promoted())};
  }

  template <class X>
  static auto shift(ir::Opcode opcode, X number, Left count) {
    using U =
        std::conditional_t<sizeof(X) == 4, u32, std::conditional_t<std::is_signed_v<X>, i64, u64>>;
    const CallSite site{count.here};
    return typename V::template With<U>{
        apply(opcode, Bundle::of(literal<U>(number)), convert(count.bundle, dtype_of<U>))};
  }

  static auto compare(ir::Opcode opcode, const Bundle& a, const Bundle& b, Here here) {
    static_assert(!is_storage_only(dtype_of<T>) && !is_pair(dtype_of<T>),
                  "fp8, tf32 and pairs have no comparisons: cast<f32>() first");
    const CallSite site{here};
    return typename V::template With<bool>{apply_operator(opcode, a, b)};
  }

  static V unary(ir::Opcode opcode, Left a) {
    const CallSite site{a.here};
    return V{promoted(apply(opcode, a.bundle), a.bundle.values.front().promotion)};
  }

 public:
  // Without `inline`, GCC 15 defines these once in every importer.
  friend inline V operator+(Left a, Right b) { return arithmetic(Op::add, a, b); }
  friend inline V operator-(Left a, Right b) { return arithmetic(Op::subtract, a, b); }
  friend inline V operator*(Left a, Right b) { return arithmetic(Op::multiply, a, b); }
  friend inline V operator/(Left a, Right b) { return arithmetic(Op::divide, a, b); }
  friend inline V operator%(Left a, Right b) { return arithmetic(Op::remainder, a, b); }
  friend inline V operator-(Left a) { return unary(Op::negate, a); }

  friend inline V operator&(Left a, Right b) { return bitwise(Op::bit_and, a, b); }
  friend inline V operator|(Left a, Right b) { return bitwise(Op::bit_or, a, b); }
  friend inline V operator^(Left a, Right b) { return bitwise(Op::bit_xor, a, b); }
  friend inline V operator<<(Left a, Right b) { return bitwise(Op::shift_left, a, b); }
  friend inline V operator>>(Left a, Right b) { return bitwise(Op::shift_right, a, b); }
  friend inline V operator~(Left a) { return unary(Op::bit_not, a); }

  /// As in C++, `1u << lane` is a u32 and `1LL << lane` an i64.
  template <Outranks<T> X>
  friend auto operator<<(X a, Left b) {
    return shift(Op::shift_left, a, b);
  }
  template <Outranks<T> X>
  friend auto operator>>(X a, Left b) {
    return shift(Op::shift_right, a, b);
  }

  /// A template, to be a better match than C++'s own `!` on the conversion below.
  template <std::derived_from<Operators> X>
  friend V operator!(const X& a) {
    static_assert(std::same_as<T, bool>, "! takes a bool: write x == 0");
    return unary(Op::bit_not, a);
  }

  friend inline auto operator==(Left a, Right b) {
    return compare(Op::equal, a.promoted(), b.promoted(), a.here);
  }
  friend inline auto operator!=(Left a, Right b) {
    return compare(Op::not_equal, a.promoted(), b.promoted(), a.here);
  }
  friend inline auto operator<(Left a, Right b) {
    return compare(Op::less, a.promoted(), b.promoted(), a.here);
  }
  friend inline auto operator>(Left a, Right b) {
    return compare(Op::less, b.promoted(), a.promoted(), a.here);
  }
  friend inline auto operator<=(Left a, Right b) {
    return compare(Op::less_equal, a.promoted(), b.promoted(), a.here);
  }
  friend inline auto operator>=(Left a, Right b) {
    return compare(Op::less_equal, b.promoted(), a.promoted(), a.here);
  }

  explicit operator bool() const {
    static_assert(never<V>,
                  "C++'s if, while, ?:, && and || run on the host, which cannot see a staged value:"
                  " use s.if_(), s.while_(), select(), s.and_then() or s.or_else()");
    return false;
  }
};

/// `+=` and its kin, for a `Place` that has `update(opcode, operand)`.
template <class Place, class V>
class CompoundAssignments {
  using Right = const Operand<V>&;
  using Op = ir::Opcode;

  void update(ir::Opcode opcode, Right b) { static_cast<Place&>(*this).update(opcode, b); }

 public:
  void operator+=(Right b) & { update(Op::add, b); }
  void operator-=(Right b) & { update(Op::subtract, b); }
  void operator*=(Right b) & { update(Op::multiply, b); }
  void operator/=(Right b) & { update(Op::divide, b); }
  void operator%=(Right b) & { update(Op::remainder, b); }
  void operator&=(Right b) & { update(Op::bit_and, b); }
  void operator|=(Right b) & { update(Op::bit_or, b); }
  void operator^=(Right b) & { update(Op::bit_xor, b); }
  void operator<<=(Right b) & { update(Op::shift_left, b); }
  void operator>>=(Right b) & { update(Op::shift_right, b); }
};

/// The base of `Value`, `Line` and `RegisterTile`.
template <class V, class T>
class Immutable : public Operators<V, T>, public CompoundAssignments<V, V> {
 public:
  using Snapshot = V;
  using Element = T;

  explicit Immutable(Bundle bundle) : bundle_(std::move(bundle)) {}

  [[nodiscard]] const V& read() const { return static_cast<const V&>(*this); }
  [[nodiscard]] const Bundle& bundle() const { return bundle_; }
  Bundle& bundle() { return bundle_; }

  /// The same value, under this name in emitted code.
  [[nodiscard]] V named(const char* name) const {
    set_name(bundle_, name);
    return read();
  }

 protected:
  V& rebind(Bundle bundle, Here here) {
    const CallSite site{here};
    birth_.check_rebinding("an immutable value", "declare it as a Var");
    bundle_ = std::move(bundle);
    return static_cast<V&>(*this);
  }

 private:
  friend CompoundAssignments<V, V>;

  void update(ir::Opcode opcode, const Operand<V>& operand) {
    const CallSite site{operand.here};
    rebind(apply_compound(opcode, bundle_, operand.bundle, operand.promotion), {});
  }

  Bundle bundle_;
  Birth birth_;
};

}  // namespace detail
}  // namespace cubist
