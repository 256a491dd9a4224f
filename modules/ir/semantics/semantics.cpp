module;
#include <array>
#include <span>
#include <variant>
#include <vector>

module cubist.ir;

import :lanes;

namespace cubist::ir {
namespace {

u64 permute_bytes(u64 low, u64 high, u64 selector) {
  const u64 source = high << 32 | low;
  u64 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u64 nibble = selector >> (4 * i);
    const u64 byte = source >> (8 * (nibble & 7)) & 0xFF;
    const bool spreads_sign = (nibble & 8) != 0;
    result |= (spreads_sign ? (byte >> 7) * 0xFF : byte) << (8 * i);
  }
  return result;
}

/// Rounds once to f32, as going through f64 would not.
template <class Integer>
u64 integer_to_float(DType to, Integer value) {
  return encode(to, to == DType::f64 ? static_cast<f64>(value) : static_cast<f32>(value));
}

void convert(DType from, DType to, const Lanes& lanes) {
  if (from == to || (from == DType::tf32 && to == DType::f32)) {
    lanes.map([](u64 a) { return a; });
  } else if (is_float(from) || to == DType::boolean) {
    lanes.map([=](u64 a) { return encode(to, decode(from, a)); });
  } else if (is_integer(to)) {
    lanes.map([=](u64 a) { return wrap_to(to, to_integer(from, a)); });
  } else if (is_signed_integer(from)) {
    lanes.map([=](u64 a) { return integer_to_float(to, to_integer(from, a)); });
  } else {
    lanes.map([=](u64 a) { return integer_to_float(to, a); });
  }
}

void pack(DType from, DType half, const Lanes& lanes) {
  if (from == half) {
    lanes.map([](u64 low, u64 high) { return high << 16 | low; });
  } else {
    lanes.map([=](u64 low, u64 high) {
      return encode(half, from_bits<f32>(high)) << 16 | encode(half, from_bits<f32>(low));
    });
  }
}

}  // namespace

Arithmetic arithmetic_of(const Kernel& kernel, const Operation& operation) {
  Arithmetic arithmetic{.opcode = operation.opcode,
                        .operand = kernel[operation.operands.back()].type,
                        .result = kernel[operation.results.front()].type};
  if (operation.opcode == Opcode::math) {
    arithmetic.function = operation.get<MathFunction>();
  }
  return arithmetic;
}

void evaluate(const Arithmetic& arithmetic, std::array<const u64*, 3> operands,
              std::span<u64> results) {
  const Lanes lanes(operands, results);
  switch (arithmetic.opcode) {
    case Opcode::select:
      lanes.map([](u64 condition, u64 a, u64 b) { return condition != 0 ? a : b; });
      break;
    case Opcode::byte_permute:
      lanes.map<permute_bytes>();
      break;
    case Opcode::convert:
      convert(arithmetic.operand, arithmetic.result, lanes);
      break;
    case Opcode::bit_cast:
      lanes.map([](u64 a) { return a; });
      break;
    case Opcode::pack:
      pack(arithmetic.operand, half_of(arithmetic.result), lanes);
      break;
    case Opcode::low_half:
      lanes.map([](u64 pair) { return pair & 0xFFFF; });
      break;
    case Opcode::high_half:
      lanes.map([](u64 pair) { return pair >> 16; });
      break;
    case Opcode::math:
      evaluate_math(arithmetic.function, arithmetic.operand, lanes);
      break;
    default:
      if (is_float(arithmetic.operand) || is_pair(arithmetic.operand)) {
        evaluate_float(arithmetic.opcode, arithmetic.operand, lanes);
      } else {
        evaluate_integer(arithmetic.opcode, arithmetic.operand, lanes);
      }
  }
}

u64 evaluate(const Arithmetic& arithmetic, u64 a, u64 b, u64 c) {
  u64 result = 0;
  evaluate(arithmetic, {&a, &b, &c}, {&result, 1});
  return result;
}

bool is_exact(const Arithmetic& arithmetic) {
  return arithmetic.opcode != Opcode::math || arithmetic.function <= MathFunction::round;
}

i64 to_integer(DType type, u64 bits) {
  const int unused = is_signed_integer(type) ? 64 - (8 * size_of(type)) : 0;
  return static_cast<i64>(bits << unused) >> unused;
}

u64 wrap_to(DType type, i64 value) {
  const int unused = type == DType::boolean ? 63 : 64 - (8 * size_of(type));
  return static_cast<u64>(value) << unused >> unused;
}

}  // namespace cubist::ir
