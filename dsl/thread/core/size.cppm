module;
#include <concepts>
#include <initializer_list>
#include <optional>
#include <string>
#include <type_traits>

export module cubist.thread:size;

import cubist.ir;
import :call_site;
import :handle;

export namespace cubist {

class Condition;

/// An integer that the host knows: either now (static), or at launch, from the arguments and the
/// device (dynamic). Arithmetic on sizes costs a kernel nothing; a dynamic result that the kernel
/// uses becomes one of its parameters.
class Size : public detail::Handle<Size> {
  using Left = const detail::WithLine<Size>&;

 public:
  /// A copy of a static size belongs to no block, so that a static table may be first used in one.
  constexpr Size(const Size& other)
      : Handle(other),
        value_(other.value_),
        divisor_(other.divisor_),
        expansion_(other.expansion_) {
    if (!std::is_constant_evaluated() && expansion_ == 0) {
      let_out();
    }
  }
  Size(Size&&) = default;
  ~Size() = default;
  using detail::Handle<Size>::operator=;

  template <std::integral Integer>
  constexpr Size(Integer value) : value_(static_cast<i64>(value)) {
    if (std::is_unsigned_v<Integer> && value_ < 0) {
      refuse(static_cast<u64>(value), " does not fit in a size, which is an i64");
    }
  }

  [[nodiscard]] std::optional<i64> known() const;

  /// The number, for where the expansion needs one, such as a tile's width. A dynamic size is
  /// refused.
  [[nodiscard]] int fixed(Here here = {}) const;

  [[nodiscard]] bool is(i64 value) const { return known() == value; }

  /// Whether it is certain to be a multiple of `factor`.
  [[nodiscard]] bool is_multiple_of(i64 factor) const { return divisor() % factor == 0; }

  friend Size operator+(Left a, const Size& b) { return combine_at(Kind::add, a, b); }
  friend Size operator-(Left a, const Size& b) { return combine_at(Kind::subtract, a, b); }
  friend Size operator*(Left a, const Size& b) { return combine_at(Kind::multiply, a, b); }
  friend Size operator/(Left a, const Size& b) { return combine_at(Kind::divide, a, b); }
  friend Size operator%(Left a, const Size& b) { return combine_at(Kind::remainder, a, b); }

  /// The value, or "?" if it is dynamic.
  [[nodiscard]] std::string describe() const;

  // The rest is for the DSL's own use.
  using Kind = ir::ExpressionKind;
  static Size from_plan(const ir::Expression& leaf, i64 divisor = 1);
  static Size combine(Kind kind, const Size& a, const Size& b);
  [[nodiscard]] ir::ExpressionId expression() const;
  [[nodiscard]] i64 divisor() const;  ///< 0 for a static 0, which everything divides
  [[nodiscard]] Size assuming_multiple_of(i64 factor) const;

 private:
  friend detail::Handle<Size>;
  Size& operator=(const Size&) && = default;  // a temporary cannot be assigned to

  static Size combine_at(Kind kind, Left a, const Size& b) {
    const CallSite site{a.here};
    return combine(kind, a.value, b);
  }

  i64 value_ = 0;      ///< the number, or its expression in the plan
  i64 divisor_ = 1;    ///< of a dynamic size
  u32 expansion_ = 0;  ///< whose plan holds the expression; 0 for a static size
};

/// A comparison of sizes, settled at expansion or at launch.
class Condition : public detail::Handle<Condition> {
 public:
  Condition(const Condition&) = default;
  using detail::Handle<Condition>::operator=;

  explicit Condition(const Size& bit) : bit_(bit) {}

  [[nodiscard]] const Size& bit() const { return bit_; }
  [[nodiscard]] bool is_certain() const { return bit_.is(1); }

  template <std::same_as<bool> Bool>
  explicit operator Bool() const {
    static_assert(!std::same_as<Bool, bool>,
                  "a size may be unknown until launch, so C++ cannot branch on it: use s.if_(), "
                  "s.require(), & and |, or ask size.known()");
    return false;
  }

  friend Condition operator!(const Condition& a) { return Condition{1 - a.bit_}; }
  friend Condition operator&(const Condition& a, const Condition& b) {
    return Condition{a.bit_ * b.bit_};
  }
  friend Condition operator|(const Condition& a, const Condition& b) {
    if (a.is_certain() || b.bit_.is(0)) {
      return a;
    }
    return b.is_certain() || a.bit_.is(0)
               ? b
               : Condition{Size::combine(Size::Kind::max, a.bit_, b.bit_)};
  }

 private:
  friend detail::Handle<Condition>;
  Condition& operator=(const Condition&) && = default;  // a temporary cannot be assigned to

  Size bit_;
};

inline Condition operator==(const Size& a, const Size& b) {
  return Condition{Size::combine(Size::Kind::equal, a, b)};
}
inline Condition operator<=(const Size& a, const Size& b) {
  return Condition{Size::combine(Size::Kind::less_equal, a, b)};
}
inline Condition operator!=(const Size& a, const Size& b) {
  return !(a == b);
}
inline Condition operator>=(const Size& a, const Size& b) {
  return b <= a;
}
inline Condition operator<(const Size& a, const Size& b) {
  return !(b <= a);
}
inline Condition operator>(const Size& a, const Size& b) {
  return !(a <= b);
}

namespace detail {

/// Keeps `min(1.5, 2)` and `min(1, 2)` away from the overloads on sizes.
template <class A, class B>
concept SizePair = (std::same_as<A, Size> || std::same_as<B, Size>) &&
                   std::convertible_to<A, Size> && std::convertible_to<B, Size>;

/// Refuses the expansion if `condition` is false now, and else any launch at which it is.
void require(const Condition& condition, const std::string& message,
             std::initializer_list<Size> values = {});

Size divide_rounding_up(const Size& a, const Size& b);

}  // namespace detail

template <class A, class B>
  requires detail::SizePair<A, B>
Size min(const A& a, const B& b) {
  return Size::combine(Size::Kind::min, a, b);
}

template <class A, class B>
  requires detail::SizePair<A, B>
Size max(const A& a, const B& b) {
  return Size::combine(Size::Kind::max, a, b);
}

template <class A, class B>
  requires detail::SizePair<A, B>
Size ceil_div(const A& a, const B& b, Here here = {}) {
  const CallSite site{here};
  return detail::divide_rounding_up(a, b);
}

inline Size select(const Condition& condition, const Size& if_true, const Size& if_false) {
  return condition.bit() * if_true + (!condition).bit() * if_false;
}

}  // namespace cubist
