// Scalars: constants, what is known of their low bits, and recording one operation on them.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <initializer_list>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

using ir::Opcode;

constexpr int max_low_zeros = 62;

u8 low_zeros_of(u64 number) {
  return static_cast<u8>(std::min(std::countr_zero(number), max_low_zeros));
}

int low_zeros_of(Opcode opcode, std::span<const AnyValue> operands) {
  switch (opcode) {
    case Opcode::add:
    case Opcode::subtract:
    case Opcode::min:
    case Opcode::max:
    case Opcode::remainder:
    case Opcode::bit_or:
    case Opcode::bit_xor:
      return std::min(operands[0].low_zeros, operands[1].low_zeros);
    case Opcode::multiply:
      return operands[0].low_zeros + operands[1].low_zeros;
    case Opcode::bit_and:
      return std::max(operands[0].low_zeros, operands[1].low_zeros);
    case Opcode::shift_left:
      return operands[0].low_zeros +
             static_cast<int>(std::min<u64>(operands[1].bits().value_or(0), max_low_zeros));
    case Opcode::select:
      return std::min(operands[1].low_zeros, operands[2].low_zeros);
    case Opcode::negate:
    case Opcode::convert:
    case Opcode::bit_cast:
    case Opcode::checked_index:
    case Opcode::shuffle:
      return operands[0].low_zeros;
    default:
      return 0;
  }
}

std::optional<AnyValue> fold(Opcode opcode, DType type, std::span<const AnyValue> operands,
                             const ir::Attributes& attributes) {
  if (!ir::is_arithmetic(opcode)) {
    return std::nullopt;
  }
  if (opcode == Opcode::select && operands[0].bits()) {
    return operands[operands[0].payload != 0 ? 1 : 2];
  }
  std::array<u64, 3> bits{};
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].bits()) {
      return std::nullopt;
    }
    bits.at(i) = operands[i].payload;
  }
  ir::Arithmetic arithmetic{.opcode = opcode, .operand = operands.back().type, .result = type};
  if (const auto* function = std::get_if<ir::MathFunction>(&attributes)) {
    arithmetic.function = *function;
  }
  if (!ir::is_exact(arithmetic)) {
    return std::nullopt;
  }
  return AnyValue::constant(type, ir::evaluate(arithmetic, bits[0], bits[1], bits[2]));
}

}  // namespace

std::pair<i64, i64> range_of(DType type) {
  const int bits = 8 * size_of(type);
  if (bits == 64) {
    return {is_signed_integer(type) ? std::numeric_limits<i64>::min() : 0,
            std::numeric_limits<i64>::max()};
  }
  const i64 count = i64{1} << bits;
  const i64 lowest = is_signed_integer(type) ? -count / 2 : 0;
  return {lowest, lowest + count - 1};
}

AnyValue AnyValue::constant(DType type, u64 bits) {
  return {
      .type = type, .low_zeros = is_integer(type) ? low_zeros_of(bits) : u8{0}, .payload = bits};
}

AnyValue AnyValue::integer(DType type, i64 value) {
  if (!is_integer(type)) {
    return real(type, static_cast<f64>(value));
  }
  const auto [lowest, highest] = range_of(type);
  if (value < lowest || value > highest) {
    refuse(value, " does not fit in ", name_of(type), "; cast the other operand to a wider type");
  }
  return constant(type, ir::wrap_to(type, value));
}

AnyValue AnyValue::of(DType type, const Size& size) {
  if (size.known()) {
    return integer(type, *size.known());
  }
  if (type == DType::f16 || type == DType::e4m3 || type == DType::e5m2) {
    const i64 largest = type == DType::f16 ? 65504 : (type == DType::e4m3 ? 448 : 57344);
    require((size <= largest) & (size >= -largest),
            concat("a size of {} does not fit in the kernel's ", name_of(type),
                   "; cast<f32>() the other operand"),
            {size});
  }
  if (!is_integer(type)) {
    return convert(of(DType::i64, size), type);
  }
  const Expansion& expansion = Expansion::current();
  if (size_of(type) < 8) {
    const auto [lowest, highest] = range_of(type);
    const std::string rule = concat("a size of {} does not fit in the kernel's ", name_of(type),
                                    "; it needs i64 there, as in s.range<i64>()");
    require(size <= highest, rule, {size});
    require(size >= lowest, rule, {size});
  }
  return {.kind = Kind::from_plan,
          .type = type,
          .low_zeros = low_zeros_of(size.divisor()),
          .owner = expansion.serial(),
          .payload = ir::index(size.expression())};
}

std::optional<u64> AnyValue::bits() const {
  return kind == Kind::constant ? std::optional{payload} : std::nullopt;
}

bool AnyValue::is_multiple_of(i64 power_of_two) const {
  return (i64{1} << low_zeros) % power_of_two == 0;
}

void record(Opcode opcode, std::initializer_list<AnyValue> operands, ir::Attributes attributes) {
  recorder().record(opcode, operands, {}, std::move(attributes));
}

AnyValue compute(Opcode opcode, DType type, std::span<const AnyValue> operands,
                 ir::Attributes attributes) {
  if (std::optional<AnyValue> folded = fold(opcode, type, operands, attributes)) {
    return *folded;
  }
  AnyValue result = recorder().record(opcode, operands, {&type, 1}, std::move(attributes)).front();
  if (is_integer(type)) {
    result.low_zeros = static_cast<u8>(std::min(low_zeros_of(opcode, operands), max_low_zeros));
  }
  return result;
}

AnyValue compute(Opcode opcode, DType type, std::initializer_list<AnyValue> operands,
                 ir::Attributes attributes) {
  return compute(opcode, type, std::span{operands}, std::move(attributes));
}

AnyValue convert(const AnyValue& value, DType type) {
  return value.type == type ? value : compute(Opcode::convert, type, {value});
}

}  // namespace cubist::detail
