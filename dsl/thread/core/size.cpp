module;
#include <cstdlib>
#include <initializer_list>
#include <limits>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist {
namespace {

using Kind = ir::ExpressionKind;

std::optional<Size> by_identity(Kind kind, const Size& a, const Size& b) {
  const bool same = !a.known() && !b.known() && a.expression() == b.expression();
  const bool divides = b.known() > 0 && a.is_multiple_of(*b.known());
  if ((kind == Kind::add && a.is(0)) || (kind == Kind::multiply && (a.is(1) || b.is(0)))) {
    return b;
  }
  if (((kind == Kind::add || kind == Kind::subtract) && b.is(0)) ||
      (kind == Kind::multiply && (b.is(1) || a.is(0))) || (kind == Kind::divide && b.is(1)) ||
      ((kind == Kind::min || kind == Kind::max) && same)) {
    return a;
  }
  if ((kind == Kind::remainder && divides) || (kind == Kind::subtract && same)) {
    return Size{0};
  }
  if ((kind == Kind::equal || kind == Kind::less_equal) && same) {
    return Size{1};
  }
  return std::nullopt;
}

i64 divisor_of(Kind kind, const Size& a, const Size& b) {
  switch (kind) {
    case Kind::multiply: {
      i64 product = 0;
      return __builtin_mul_overflow(a.divisor(), b.divisor(), &product) ? 1 : product;
    }
    case Kind::divide:
      return b.known() > 0 && a.is_multiple_of(*b.known()) ? a.divisor() / *b.known() : 1;
    case Kind::remainder:
      return b.is(0) ? 1 : std::gcd(a.divisor(), b.divisor());
    case Kind::equal:
    case Kind::less_equal:
      return 1;
    default:
      return std::gcd(a.divisor(), b.divisor());
  }
}

/// Refuses arithmetic on static sizes that overflows.
void check_overflow(Kind kind, const Size& a, const Size& b) {
  if (!a.known() || !b.known()) {
    return;
  }
  const i64 left = *a.known();
  const i64 right = *b.known();
  const auto check = [&](bool overflows, char sign) {
    if (overflows) {
      refuse("the size ", left, ' ', sign, ' ', right, " overflows 64 bits");
    }
  };
  i64 result = 0;
  check(kind == Kind::add && __builtin_add_overflow(left, right, &result), '+');
  check(kind == Kind::subtract && __builtin_sub_overflow(left, right, &result), '-');
  check(kind == Kind::multiply && __builtin_mul_overflow(left, right, &result), '*');
  check(kind == Kind::divide && left == std::numeric_limits<i64>::min() && right == -1, '/');
}

}  // namespace

std::optional<i64> Size::known() const {
  return expansion_ == 0 ? std::optional{value_} : std::nullopt;
}

int Size::fixed(Here here) const {
  const CallSite site{here};
  if (!known()) {
    refuse(
        "this size is needed at expansion, but is dynamic; give the extent a number in the "
        "tensor's spec, as in shape(dynamic, 1024), or use a fixed width that may overhang");
  }
  if (!std::in_range<int>(value_)) {
    refuse("a size of ", value_, " does not fit in an int");
  }
  return static_cast<int>(value_);
}

std::string Size::describe() const {
  return known() ? std::to_string(value_) : "?";
}

Size Size::from_plan(const ir::Expression& leaf, i64 divisor) {
  detail::Expansion& expansion = detail::Expansion::current();
  Size size{ir::index(expansion.intern(leaf))};
  size.divisor_ = divisor;
  size.expansion_ = expansion.serial();
  return size;
}

Size Size::combine(Kind kind, const Size& a, const Size& b) {
  check_overflow(kind, a, b);
  const bool divides = kind == Kind::divide || kind == Kind::remainder;
  // In a kernel it goes into the plan, as a dynamic one does, and is refused only if it is needed.
  const bool by_zero = divides && b.is(0);
  if (by_zero && detail::Expansion::current_or_null() == nullptr) {
    refuse(detail::divided_by_zero);
  }
  if (a.known() && b.known() && !by_zero) {
    return ir::evaluate(kind, a.value_, b.value_);
  }
  if (const std::optional<Size> simpler = by_identity(kind, a, b)) {
    return *simpler;
  }
  const Size result = from_plan({.kind = kind, .operands = {a.expression(), b.expression()}},
                                divisor_of(kind, a, b));
  return by_zero || (divides && !b.known()) ? detail::recorder().guard_division(result, b) : result;
}

ir::ExpressionId Size::expression() const {
  detail::Expansion& expansion = detail::Expansion::current();
  if (known()) {
    return expansion.intern({.constant = value_});
  }
  if (expansion_ != expansion.serial()) {
    refuse("this size belongs to another program's expansion");
  }
  return static_cast<ir::ExpressionId>(value_);
}

i64 Size::divisor() const {
  return known() ? std::abs(value_) : divisor_;
}

Size Size::assuming_multiple_of(i64 factor) const {
  Size size = *this;
  size.divisor_ = std::lcm(divisor_, factor);
  return size;
}

Size detail::divide_rounding_up(const Size& a, const Size& b) {
  return a / b + (a % b >= 1).bit();
}

void detail::require(const Condition& condition, const std::string& message,
                     std::initializer_list<Size> values) {
  if (condition.is_certain()) {
    return;
  }
  if (condition.bit().is(0)) {
    std::string text = message;
    for (const Size& value : values) {
      if (const std::size_t slot = text.find("{}"); slot != std::string::npos) {
        text.replace(slot, 2, value.describe());
      }
    }
    refuse(text);
  }
  ir::Check check{.condition = condition.bit().expression(), .message = message};
  for (const Size& value : values) {
    check.values.push_back(value.expression());
  }
  Expansion::current().add_check(std::move(check));
}

}  // namespace cubist
