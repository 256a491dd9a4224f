module;
#include <concepts>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

export module cubist.thread:value;

import cubist.base;
import :bundle;
import :call_site;
import :handle;
import :size;
import :staged;

export namespace cubist {

/// One immutable number in each thread.
template <Scalar T>
class Value : public detail::Immutable<Value<T>, T> {
  using Base = detail::Immutable<Value, T>;

 public:
  template <Scalar U>
  using With = Value<U>;

  /// From a literal, a size, or the present contents of a variable.
  template <class X>
    requires HostNumber<X> || detail::StagedScalar<X>
  Value(const X& source, Here here = {}) : Base(detail::bundle_of<T>(source, here)) {}

  explicit Value(detail::Bundle bundle) : Base(std::move(bundle)) {}
  explicit Value(const detail::AnyValue& value) : Base(detail::Bundle::of(value)) {}
  Value(const Value&) = default;
  ~Value() = default;

  /// Makes this name stand for another value. Only the staged block that made it may do so.
  Value& operator=(const detail::Operand<Value>& other) & {
    return this->rebind(other.bundle, other.here);
  }

  template <detail::FieldOf<Value> X>
  Value& operator=(X&& other) & {
    return this->rebind(other.bundle(), {});
  }

  void operator=(const Value& /*other*/) && {
    static_assert(detail::never<T>,
                  "this is a value, not a place: a tensor that is written must be Out or InOut, a "
                  "line changes by with(), and a Var is assigned to as a whole");
  }

  /// The number, if it is settled at expansion.
  [[nodiscard]] std::optional<T> known() const {
    const std::optional<u64> bits = any().bits();
    return bits ? std::optional<T>{from_bits<T>(*bits)} : std::nullopt;
  }

  /// A promise, which the simulator checks. It lets tile copies choose wider instructions.
  [[nodiscard]] Value assume_multiple_of(int factor, Here here = {}) const
    requires Integer<T>
  {
    const CallSite site{here};
    if (factor < 1) {
      refuse("assume_multiple_of() takes a positive factor, not ", factor);
    }
    detail::AnyValue value = any();
    detail::promise_multiple(value, factor);
    while (value.low_zeros < 31 && factor % (i64{2} << value.low_zeros) == 0) {
      ++value.low_zeros;
    }
    return Value{value};
  }

  [[nodiscard]] const detail::AnyValue& any() const { return this->bundle().values.front(); }
};

template <Scalar T>
Value(T) -> Value<T>;

template <detail::StagedScalar X>
Value(const X&) -> Value<ElementOf<X>>;

namespace detail {

/// `Value<T>` for a scalar type, and any other type itself.
template <class T>
struct HeldType : std::type_identity<T> {};
template <Scalar T>
struct HeldType<T> : std::type_identity<Value<T>> {};
template <class T>
using Held = HeldType<T>::type;

}  // namespace detail

/// A position along an axis: a staged integer of any type, a size or a literal.
class Index {
 public:
  template <class X>
    requires HostNumber<X> || detail::StagedScalar<X>
  Index(const X& source, Here caller = {}) : here(caller) {
    if constexpr (Staged<X>) {
      static_assert(Integer<ElementOf<X>>, "an index is an integer: use cast<i32>()");
      const CallSite site{caller};
      staged = source.read().any();
    } else {
      static_assert(std::convertible_to<X, Size>, "an index is an integer");
      host = source;
    }
  }

  explicit Index(const detail::AnyValue& value) : staged(value) {}

  std::optional<detail::AnyValue> staged;
  Size host = 0;  ///< unless it is staged
  Here here;

  /// Converted to `type`; a staged index may wrap.
  [[nodiscard]] detail::AnyValue as(DType type) const {
    return staged ? detail::convert(detail::Bundle::of(*staged), type).values.front()
                  : detail::AnyValue::of(type, host);
  }

  /// As an i32. An index that does not fit stays out of every range.
  [[nodiscard]] detail::AnyValue saturated() const;

  [[nodiscard]] bool is_multiple_of(i64 power_of_two) const {
    return staged ? staged->is_multiple_of(power_of_two) : host.is_multiple_of(power_of_two);
  }
};

}  // namespace cubist
