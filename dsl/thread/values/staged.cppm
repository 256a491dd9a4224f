// What values, lines and register tiles have in common: operands, and the operators on them.
module;
#include <concepts>
#include <limits>
#include <memory>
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

template <class V>
class Promoted;

template <class X>
constexpr bool is_promoted = false;
template <class V>
constexpr bool is_promoted<Promoted<V>> = true;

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
  // Not `type`: GCC 15 would then reuse one `T`'s answer for another.
  if constexpr (requires { requires dtype_of<X> == dtype_of<T>; }) {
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
      if (Integer<T>) {
        refuse(number, " does not fit in ", name_of(type));
      }
      return AnyValue::real(type, static_cast<f64>(number));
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
    if constexpr (is_promoted<X>) {
      return without_promotion(operand.bundle());
    } else {
      return without_promotion(operand.read().bundle());
    }
  } else {
    return Bundle::of(literal<T>(operand));
  }
}

/// A host integer whose type holds numbers that `T` does not. An `int` never counts: it is what a
/// literal without a suffix is.
template <class X, class T>
concept Outranks = Integer<T> && std::integral<X> && sizeof(X) >= 4 && !std::same_as<X, int> &&
                   (sizeof(X) > sizeof(T) ||
                    (sizeof(X) == sizeof(T) && std::is_unsigned_v<X> && std::is_signed_v<T>));

template <class X>
using PromotedType =
    std::conditional_t<sizeof(X) == 4, u32, std::conditional_t<std::is_signed_v<X>, i64, u64>>;

template <class X, class V>
concept PromotedFor =
    is_promoted<X> && FitsShape<X, V> && std::same_as<ElementOf<X>, typename V::Element>;

/// C++ would give arithmetic on `X` and `V` another type than that of `V`'s elements.
template <class X, class V>
concept Promotes = PromotedFor<X, V> || Outranks<X, typename V::Element>;

/// As `bundle_of`, with the type that C++ would give `operand`.
template <Scalar T, class X>
Bundle promoted_bundle_of(const X& operand, Here here) {
  Bundle bundle = bundle_of<T>(operand, here);
  if constexpr (is_promoted<X>) {
    bundle.promotion = operand.bundle().promotion;
    bundle.promoted = operand.bundle().promoted;
  } else if constexpr (Outranks<X, T>) {
    bundle.promotion = dtype_of<PromotedType<X>>;
  }
  return bundle;
}

/// An operator's operand. Its constructor is the one place where an operator can learn its line.
/// A right operand accepts a wrong element type, only to refuse it with a useful message.
template <class V, bool IsRight = true>
struct Operand {
  Bundle bundle;
  Here here;

  template <class X>
    requires HostNumber<X> ||
                 (FitsShape<X, V> && (IsRight || std::same_as<ElementOf<X>, typename V::Element>))
  Operand(const X& operand, Here caller = {})
      : bundle(promoted_bundle_of<typename V::Element>(operand, caller)), here(caller) {}
};

/// The right side of an assignment. A value's may also be a register tile of 1 x 1.
template <class V>
struct AssignedOperand : Operand<V> {
  template <class X>
    requires HostNumber<X> || FitsShape<X, V>
  AssignedOperand(const X& operand, Here caller = {}) : Operand<V>(operand, caller) {}

  template <Staged X>
    requires requires(const SnapshotOf<X>& tile) {
      { tile.value() } -> std::same_as<V>;
    }
  AssignedOperand(const X& tile, Here caller = {})
      : Operand<V>(tile.read().value(caller), caller) {}
};

/// A right operand that asks for no promotion, so that one overload serves where both sides do.
template <class V>
struct PlainOperand : Operand<V> {
  template <class X>
    requires(!Promotes<X, V>) && (HostNumber<X> || FitsShape<X, V>)
  PlainOperand(const X& operand, Here caller = {}) : Operand<V>(operand, caller) {}
};

/// Gives `V`, and whatever holds a `V`, its operators.
template <class V, class T>
class Operators {
  using Left = const Operand<V, false>&;
  using Right = const Operand<V>&;
  using Plain = const PlainOperand<V>&;
  using Op = ir::Opcode;

  static V arithmetic(ir::Opcode opcode, Left a, Right b) {
    static_assert(!is_storage_only(dtype_of<T>) && !std::same_as<T, bool>,
                  "bool, fp8 and tf32 have no arithmetic: cast<f32>() or cast<i32>() first");
    const CallSite site{a.here};
    return V{apply(opcode, a.bundle, b.bundle)};
  }

  static V bitwise(ir::Opcode opcode, Left a, Right b) {
    static_assert(std::integral<T>, "bit operations take integers and bools: use bit_cast<u32>()");
    const CallSite site{a.here};
    return V{apply(opcode, a.bundle, b.bundle)};
  }

  template <class A>
  static Promoted<V> promote(ir::Opcode opcode, const A& a, Right b) {
    const CallSite site{b.here};
    return Promoted<V>{apply_promoted(opcode, a.bundle, b.bundle)};
  }

  template <class X>
  static auto shift(ir::Opcode opcode, X number, Left count) {
    using U = PromotedType<X>;
    const CallSite site{count.here};
    return typename V::template With<U>{
        apply(opcode, Bundle::of(literal<U>(number)), convert(count.bundle, dtype_of<U>))};
  }

  static auto compare(ir::Opcode opcode, const Bundle& a, const Bundle& b, Here here) {
    static_assert(!is_storage_only(dtype_of<T>) && !is_pair(dtype_of<T>),
                  "fp8, tf32 and pairs have no comparisons: cast<f32>() first");
    const CallSite site{here};
    return typename V::template With<bool>{apply_promoted(opcode, a, b)};
  }

  static V unary(ir::Opcode opcode, Left a) {
    const CallSite site{a.here};
    return V{apply(opcode, a.bundle)};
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

  // Better matches than those above, where C++ would change the type.
  template <Promotes<V> X>
  friend Promoted<V> operator+(Left a, const X& b) {
    return promote(Op::add, a, {b, a.here});
  }
  template <Promotes<V> X>
  friend Promoted<V> operator+(const X& a, Plain b) {
    return promote(Op::add, Operand<V>{a, b.here}, b);
  }
  template <Promotes<V> X>
  friend Promoted<V> operator-(Left a, const X& b) {
    return promote(Op::subtract, a, {b, a.here});
  }
  template <Promotes<V> X>
  friend Promoted<V> operator-(const X& a, Plain b) {
    return promote(Op::subtract, Operand<V>{a, b.here}, b);
  }
  template <Promotes<V> X>
  friend Promoted<V> operator*(Left a, const X& b) {
    return promote(Op::multiply, a, {b, a.here});
  }
  template <Promotes<V> X>
  friend Promoted<V> operator*(const X& a, Plain b) {
    return promote(Op::multiply, Operand<V>{a, b.here}, b);
  }
  template <Promotes<V> X>
  friend Promoted<V> operator/(Left a, const X& b) {
    return promote(Op::divide, a, {b, a.here});
  }
  template <Promotes<V> X>
  friend Promoted<V> operator/(const X& a, Plain b) {
    return promote(Op::divide, Operand<V>{a, b.here}, b);
  }
  template <Promotes<V> X>
  friend Promoted<V> operator%(Left a, const X& b) {
    return promote(Op::remainder, a, {b, a.here});
  }
  template <Promotes<V> X>
  friend Promoted<V> operator%(const X& a, Plain b) {
    return promote(Op::remainder, Operand<V>{a, b.here}, b);
  }
  template <Promotes<V> X>
  friend Promoted<V> operator&(Left a, const X& b) {
    return promote(Op::bit_and, a, {b, a.here});
  }
  template <Promotes<V> X>
  friend Promoted<V> operator&(const X& a, Plain b) {
    return promote(Op::bit_and, Operand<V>{a, b.here}, b);
  }
  template <Promotes<V> X>
  friend Promoted<V> operator|(Left a, const X& b) {
    return promote(Op::bit_or, a, {b, a.here});
  }
  template <Promotes<V> X>
  friend Promoted<V> operator|(const X& a, Plain b) {
    return promote(Op::bit_or, Operand<V>{a, b.here}, b);
  }
  template <Promotes<V> X>
  friend Promoted<V> operator^(Left a, const X& b) {
    return promote(Op::bit_xor, a, {b, a.here});
  }
  template <Promotes<V> X>
  friend Promoted<V> operator^(const X& a, Plain b) {
    return promote(Op::bit_xor, Operand<V>{a, b.here}, b);
  }
  template <PromotedFor<V> X>
  friend Promoted<V> operator<<(const X& a, Right b) {
    return promote(Op::shift_left, Operand<V>{a, b.here}, b);
  }
  template <PromotedFor<V> X>
  friend Promoted<V> operator>>(const X& a, Right b) {
    return promote(Op::shift_right, Operand<V>{a, b.here}, b);
  }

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
    return compare(Op::equal, a.bundle, b.bundle, a.here);
  }
  friend inline auto operator!=(Left a, Right b) {
    return compare(Op::not_equal, a.bundle, b.bundle, a.here);
  }
  friend inline auto operator<(Left a, Right b) {
    return compare(Op::less, a.bundle, b.bundle, a.here);
  }
  friend inline auto operator>(Left a, Right b) {
    return compare(Op::less, b.bundle, a.bundle, a.here);
  }
  friend inline auto operator<=(Left a, Right b) {
    return compare(Op::less_equal, a.bundle, b.bundle, a.here);
  }
  friend inline auto operator>=(Left a, Right b) {
    return compare(Op::less_equal, b.bundle, a.bundle, a.here);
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
  using Right = const AssignedOperand<V>&;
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
    rebind(apply_compound(opcode, bundle_, operand.bundle), {});
  }

  Bundle bundle_;
  Birth birth_;
};

/// What arithmetic on a `V` and a wider or unsigned host integer gives. Operators and `cast` see
/// the number that C++ would have. Converting it to a `V` wraps, as converting to an int does.
template <class V>
class Promoted : public V, public CompoundAssignments<Promoted<V>, V> {
  using Compound = CompoundAssignments<Promoted, V>;

 public:
  explicit Promoted(Bundle bundle) : V(std::move(bundle)) {}
  Promoted(const Promoted& other) : V(Bundle{other.bundle()}) {}
  ~Promoted() = default;

  Promoted& operator=(const Operand<V>& other) & { return assign(other.bundle, other.here); }

  template <FieldOf<Promoted> X>
  Promoted& operator=(X&& other) & {
    return assign(other.bundle(), {});
  }

  void operator=(const Promoted&) && = delete;

  using Compound::operator+=;
  using Compound::operator-=;
  using Compound::operator*=;
  using Compound::operator/=;
  using Compound::operator%=;
  using Compound::operator&=;
  using Compound::operator|=;
  using Compound::operator^=;
  using Compound::operator<<=;
  using Compound::operator>>=;

  /// For whatever takes its type from its argument, and so has no room for more than a `V`.
  [[nodiscard]] V read(Here here = {}) const {
    const CallSite site{here};
    return V{narrow_checked(this->bundle())};
  }

  [[nodiscard]] Promoted named(const char* name) const {
    set_name(this->bundle(), name);
    return *this;
  }

  /// An element of a line.
  template <class Position>
  auto operator[](const Position& position) const {
    using Item = decltype(V::operator[](position));
    Bundle item = V::operator[](position).bundle();
    item.promotion = this->bundle().promotion;
    if (const auto& wide = this->bundle().promoted) {
      item.promoted = std::make_shared<Bundle>(V{*wide}[position].bundle());
    }
    return Promoted<Item>{std::move(item)};
  }

  Promoted operator-() const {
    return Promoted{apply_promoted(ir::Opcode::negate, this->bundle())};
  }
  Promoted operator~() const {
    return Promoted{apply_promoted(ir::Opcode::bit_not, this->bundle())};
  }

 private:
  friend Compound;

  Promoted& assign(const Bundle& source, Here here) {
    const CallSite site{here};
    this->rebind(promote_like(source, this->bundle()), here);
    return *this;
  }

  void update(ir::Opcode opcode, const Operand<V>& operand) {
    const CallSite site{operand.here};
    assign(apply_promoted(opcode, this->bundle(), operand.bundle), {});
  }
};

}  // namespace detail
}  // namespace cubist
