// Host numbers take the type of the staged operand beside them. These checks see to it that neither
// their magnitude nor what their own type asks for is lost on the way.
module;
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

using ir::Opcode;

DType element_of(DType type) {
  if (!is_pair(type)) {
    return type;
  }
  return type == DType::f16x2 ? DType::f16 : DType::bf16;
}

std::string shortest(f64 number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

/// Refused now if it is certain to fail, and else checked on the device unless it is proved.
void check(const AnyValue& holds, const std::string& message) {
  if (holds.bits() == 0) {
    refuse(message);
  }
  if (!holds.bits()) {
    record(Opcode::assertion, {holds}, ir::Text{message});
  }
}

AnyValue at_most(const AnyValue& a, const AnyValue& b) {
  return compute(Opcode::less_equal, DType::boolean, {a, b});
}

void check_fits(Opcode opcode, const AnyValue& a, const AnyValue& b) {
  const AnyValue exact =
      compute(opcode, DType::i64, {convert(a, DType::i64), convert(b, DType::i64)});
  const auto [lowest, highest] = range_of(a.type);
  check(compute(Opcode::bit_and, DType::boolean,
                {at_most(AnyValue::integer(DType::i64, lowest), exact),
                 at_most(exact, AnyValue::integer(DType::i64, highest))}),
        concat("a 64-bit host operand asks for 64-bit arithmetic, and the result does not fit in ",
               name_of(a.type), "; cast<i64>() the staged operand"));
}

void check_not_negative(const AnyValue& value) {
  check(at_most(AnyValue::integer(value.type, 0), value),
        concat("an unsigned host operand asks for unsigned arithmetic, and an ",
               name_of(value.type), " is negative; cast<u", 8 * size_of(value.type),
               ">() the staged operand, or make the host one signed"));
}

bool can_overflow(Opcode opcode) {
  return opcode == Opcode::add || opcode == Opcode::subtract || opcode == Opcode::multiply ||
         opcode == Opcode::shift_left;
}

bool depends_on_sign(Opcode opcode) {
  return opcode == Opcode::divide || opcode == Opcode::remainder || opcode == Opcode::shift_right ||
         opcode == Opcode::less || opcode == Opcode::less_equal;
}

bool is_promoted(const Bundle& bundle) {
  return std::ranges::any_of(bundle.values, [](const AnyValue& value) {
    return value.promotion.to_64_bits || value.promotion.to_unsigned;
  });
}

}  // namespace

AnyValue AnyValue::real(DType type, f64 number) {
  const DType element = element_of(type);
  const f64 held = decode(element, encode(element, number));
  // An fp8 saturates where other floats become infinite.
  const f64 largest = decode(element, encode(element, std::numeric_limits<f64>::infinity()));
  const bool overflows = std::isinf(held) || std::abs(number) > largest;
  if (std::isfinite(number) && (overflows || (held == 0 && number != 0))) {
    refuse(shortest(number), " does not fit in ", name_of(element), ", where it would become ",
           shortest(held), "; cast the other operand to a wider type, or write ",
           overflows ? "infinity" : "0", " if that is meant");
  }
  return constant(type, encode(type, number));
}

Bundle apply_operator(Opcode opcode, const Bundle& a, const Bundle& b) {
  const bool shifts = opcode == Opcode::shift_left || opcode == Opcode::shift_right;
  Bundle result = apply(opcode, a, b);
  if (!is_promoted(a) && !is_promoted(b)) {
    return result;
  }
  return result.generate([&](int row, int column) {
    const AnyValue& left = a.at(row, column);
    const AnyValue& right = b.at(row, column);
    // The type of a shift's count has no say in that of its result.
    const Promotion other = shifts ? Promotion{} : right.promotion;
    const Promotion both{.to_64_bits = left.promotion.to_64_bits || other.to_64_bits,
                         .to_unsigned = left.promotion.to_unsigned || other.to_unsigned};
    if (both.to_64_bits && can_overflow(opcode)) {
      check_fits(opcode, left, right);
    }
    if (both.to_unsigned && depends_on_sign(opcode)) {
      check_not_negative(left);
      if (!shifts) {
        check_not_negative(right);
      }
    }
    AnyValue value = result.at(row, column);
    value.promotion = is_integer(value.type) ? both : Promotion{};
    return value;
  });
}

Bundle apply_compound(Opcode opcode, const Bundle& place, const Bundle& operand,
                      Promotion by_host) {
  // The result goes back to the place's type, so only the operand's sign can make a difference.
  const bool to_unsigned = by_host.to_unsigned || operand.values.front().promotion.to_unsigned;
  return promoted(apply_operator(opcode, place, promoted(operand, {.to_unsigned = to_unsigned})),
                  place.values.front().promotion);
}

Bundle promoted(Bundle bundle, Promotion promotion) {
  for (AnyValue& value : bundle.values) {
    value.promotion = promotion;
  }
  return bundle;
}

Bundle cast_bundle(const Bundle& source, DType type) {
  if (is_float(type) || size_of(type) > size_of(source.type())) {
    for (const AnyValue& value : source.values) {
      if (value.promotion.to_unsigned) {
        check_not_negative(value);
      }
    }
  }
  return promoted(convert(source, type), {});
}

}  // namespace cubist::detail
