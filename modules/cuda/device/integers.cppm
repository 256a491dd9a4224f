// Integer and boolean arithmetic, with no input left undefined.
module;
#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.cuda:integers;

import cubist.ir;
import :code;
import :prelude;
import :text;

namespace cubist::cuda {

using ir::Opcode;

/// Undoes C++'s promotion of 8- and 16-bit operands.
Code narrowed(const Code& value) {
  return size_of(value.type) < 4 ? cast(value.type, value) : value;
}

/// A shift of 16-bit operands could overflow the `int` that they are promoted to.
Code promoted(const Code& value) {
  return size_of(value.type) < 4 ? cast("u32", value.type, value) : value;
}

bool is_narrow_integer(DType type) {
  return is_integer(type) && size_of(type) < 4;
}

// ptxas 13.0 gets three things wrong: `max(a, b) == a` in 16 bits on sm_90, the 16-bit negation of
// the lowest value, and `abs(MIN) < 0` in any width. The device compiler forms these instructions
// from whatever it can see through, so such arithmetic is hidden from it.

Code opaque(Prelude& prelude, const Code& word) {
  return prelude.compute("opaque", "mov.b32", DType::i32, {word});
}

/// An 8- or 16-bit integer as an i32 that cannot be narrowed again.
Code in_32_bits(Prelude& prelude, const Code& value) {
  if (value.constant) {
    return literal(DType::i32,
                   ir::wrap_to(DType::i32, ir::to_integer(value.type, *value.constant)));
  }
  return opaque(prelude, cast(DType::i32, with_sign(value)));
}

Code negated(Prelude& prelude, const Code& a) {
  return prelude.compute(concat("negate_", name_of(a.type)), concat("neg.s", bits_of(a.type)),
                         a.type, {a});
}

Code magnitude(Prelude& prelude, const Code& a) {
  return prelude(
      {.name = concat("abs_", name_of(a.type)),
       .ptx = substitute("{ .reg .b$bits sign, flipped; shr.s$bits sign, %1, $top;\n"
                         "xor.b$bits flipped, %1, sign; sub.s$bits %0, flipped, sign; }",
                         {{"bits", concat(bits_of(a.type))}, {"top", concat(bits_of(a.type) - 1)}}),
       .inputs = {{"a", a}},
       .results = {a.type},
       .motion = Motion::free});
}

bool is_natural_constant(const Code& value) {
  return value.constant && *value.constant <= largest(value.type);
}

bool is_positive_constant(const Code& value) {
  return is_natural_constant(value) && *value.constant > 0;
}

Code integer_sum(const Code& a, const Code& b) {
  if (b.constant && is_signed_integer(b.type) && *b.constant > largest(b.type)) {
    const Code size = literal(b.type, (0 - *b.constant) & all_ones(b.type));
    return binary(a, "-", Precedence::sum, size);
  }
  return binary(a, "+", Precedence::sum, b);
}

/// An operator whose meaning depends on the sign, on a constant for which C++ defines it.
Code by_constant(const Code& a, std::string_view symbol, Precedence precedence, const Code& b) {
  if (!is_signed_integer(a.type)) {
    return narrowed(binary(typed(a), symbol, precedence, b));
  }
  return without_sign(binary(with_sign(typed(a)), symbol, precedence, with_sign(b)));
}

Code integer_quotient(Prelude& prelude, const Code& a, const Code& b) {
  if (is_positive_constant(b)) {
    return by_constant(a, "/", Precedence::product, b);
  }
  return prelude.function("divide",
                          is_signed_integer(a.type) ? R"(
HELPER $T $name($T a, $T b) {
  return b == 0 ? 0 : $S(b) == -1 ? $T(0 - a) : $T($S(a) / $S(b));
})"
                                                    : R"(
HELPER $T $name($T a, $T b) { return b == 0 ? 0 : a / b; })",
                          a.type, {a, b});
}

Code integer_remainder(Prelude& prelude, const Code& a, const Code& b) {
  if (is_positive_constant(b)) {
    return by_constant(a, "%", Precedence::product, b);
  }
  return prelude.function("remainder",
                          is_signed_integer(a.type) ? R"(
HELPER $T $name($T a, $T b) {
  return b == 0 ? a : $S(b) == -1 ? 0 : $T($S(a) % $S(b));
})"
                                                    : R"(
HELPER $T $name($T a, $T b) { return b == 0 ? a : a % b; })",
                          a.type, {a, b});
}

bool is_within_width(const Code& count, DType type) {
  return count.constant && *count.constant < static_cast<u64>(bits_of(type));
}

Code shifted_left(Prelude& prelude, const Code& a, const Code& count) {
  if (is_within_width(count, a.type)) {
    return narrowed(binary(promoted(a), "<<", Precedence::shift, count));
  }
  return prelude.function(
      "shift_left", "HELPER $T $name($T a, $T count) { return count < $bits ? a << count : 0; }",
      a.type, {a, count});
}

Code shifted_right(Prelude& prelude, const Code& a, const Code& count) {
  if (is_within_width(count, a.type)) {
    return by_constant(a, ">>", Precedence::shift, count);
  }
  return prelude.function("shift_right",
                          is_signed_integer(a.type) ? R"(
HELPER $T $name($T a, $T count) { return $S(a) >> (count < $bits ? count : $bits - 1); })"
                                                    : R"(
HELPER $T $name($T a, $T count) { return count < $bits ? a >> count : 0; })",
                          a.type, {a, count});
}

Code integer_extreme(Prelude& prelude, bool least, const Code& a, const Code& b) {
  return prelude.function(least ? "min" : "max",
                          "HELPER $T $name($S a, $S b) { return a $beats b ? a : b; }", a.type,
                          {a, b}, {{"beats", least ? "<" : ">"}});
}

Code high_product(Prelude& prelude, const Code& a, const Code& b) {
  const bool is_signed = is_signed_integer(a.type);
  if (size_of(a.type) >= 4) {
    return prelude.compute(concat("multiply_high_", name_of(a.type)),
                           concat("mul.hi.", is_signed ? 's' : 'u', bits_of(a.type)), a.type,
                           {a, b});
  }
  return prelude.function("multiply_high",
                          "HELPER $T $name($T a, $T b) { return $wide($S(a)) * $S(b) >> $bits; }",
                          a.type, {a, b}, {{"wide", is_signed ? "i32" : "u32"}});
}

Code saturated(Prelude& prelude, bool adds, const Code& a, const Code& b) {
  const std::string_view stem = adds ? "add_saturate" : "subtract_saturate";
  if (is_signed_integer(a.type)) {
    return prelude.function(stem, R"(
HELPER $T $name($T a, $T b) {
  const $T wrapped = a $op b;
  const bool overflows = $S((a ^ wrapped) & $signs) < 0;
  return !overflows ? wrapped : $S(a) < 0 ? $min : $max;
})",
                            a.type, {a, b},
                            {{"op", adds ? "+" : "-"},
                             {"signs", adds ? "~(a ^ b)" : "(a ^ b)"},
                             {"min", concat(hex(largest(a.type) + 1), suffix_of(a.type))},
                             {"max", concat(hex(largest(a.type)), suffix_of(a.type))}});
  }
  return prelude.function(
      stem,
      adds ? "HELPER $T $name($T a, $T b) { return $T(a + b) < a ? ~$T() : a + b; }"
           : "HELPER $T $name($T a, $T b) { return a < b ? 0 : a - b; }",
      a.type, {a, b});
}

/// The instructions that count and reverse bits exist for 32 and 64 of them.
Code bit_instruction(Prelude& prelude, Opcode opcode, const Code& a) {
  const DType wide = size_of(a.type) == 8 ? DType::u64 : DType::u32;
  const Code padding = literal(DType::u32, bits_of(wide) - bits_of(a.type));
  const auto apply = [&](std::string_view stem, std::string_view mnemonic, DType result) {
    Code operand = a;
    operand.type = wide;
    return prelude.compute(concat(stem, '_', name_of(wide)), concat(mnemonic, ".b", bits_of(wide)),
                           result, {operand});
  };
  const bool is_padded = size_of(a.type) < 4;
  Code result;
  if (opcode == Opcode::popcount) {
    result = apply("popcount", "popc", DType::u32);
  } else if (opcode == Opcode::leading_zeros) {
    result = apply("leading_zeros", "clz", DType::u32);
    result = is_padded ? binary(result, "-", Precedence::sum, padding) : result;
  } else {
    result = apply("bit_reverse", "brev", wide);
    result = is_padded ? binary(result, ">>", Precedence::shift, padding) : result;
  }
  return size_of(result.type) == size_of(a.type) ? reinterpret(a.type, result)
                                                 : cast(a.type, result);
}

/// Steps a loop's counter, which is below `stop`, so that it cannot wrap.
std::string advanced(Prelude& prelude, const Code& counter, const Code& stop, const Code& step) {
  if (step.constant == 1U) {
    return "++" + counter.text;
  }
  if (is_natural_constant(stop) && is_positive_constant(step) &&
      *step.constant - 1 <= largest(stop.type) - *stop.constant) {
    return concat(counter.text, " += ", step.text);
  }
  const Code next = prelude.function("advance", R"(
HELPER $T $name($T counter, $T step, $T stop) {
  return $T(stop - counter) > step ? counter + step : stop;
})",
                                     counter.type, {counter, step, stop});
  return concat(counter.text, " = ", next.text);
}

Code boolean_arithmetic(Opcode opcode, const Code& a, const Code& b) {
  switch (opcode) {
    case Opcode::bit_and:
      return binary(a, "&&", Precedence::logical_and, b);
    case Opcode::bit_or:
      return binary(a, "||", Precedence::logical_or, b);
    case Opcode::bit_xor:
      return binary(a, "!=", Precedence::comparison, b);
    case Opcode::bit_not:
      return unary("!", a);
    default:
      throw InternalError(concat(ir::info(opcode).name, " is not defined on booleans"));
  }
}

Code integer_arithmetic(Prelude& prelude, Opcode opcode, const std::vector<Code>& operands);

/// Whether the device compiler could make a negation, a minimum or a maximum of it.
bool needs_32_bits(Opcode opcode) {
  constexpr std::array opcodes{Opcode::add,    Opcode::subtract,     Opcode::multiply,
                               Opcode::divide, Opcode::negate,       Opcode::abs,
                               Opcode::min,    Opcode::add_saturate, Opcode::subtract_saturate,
                               Opcode::max};
  return std::ranges::count(opcodes, opcode) != 0;
}

Code narrow_arithmetic(Prelude& prelude, Opcode opcode, const std::vector<Code>& operands) {
  const DType type = operands.front().type;
  std::vector<Code> wide;
  wide.reserve(operands.size());
  for (const Code& operand : operands) {
    wide.push_back(in_32_bits(prelude, operand));
  }
  if (opcode != Opcode::add_saturate && opcode != Opcode::subtract_saturate) {
    return cast(type, opaque(prelude, integer_arithmetic(prelude, opcode, wide)));
  }
  const Code exact = integer_arithmetic(
      prelude, opcode == Opcode::add_saturate ? Opcode::add : Opcode::subtract, wide);
  const Code lowest = literal(type, is_signed_integer(type) ? largest(type) + 1 : 0);
  const Code raised = integer_extreme(prelude, false, exact, in_32_bits(prelude, lowest));
  const Code clamped = integer_extreme(prelude, true, raised, literal(DType::i32, largest(type)));
  return cast(type, opaque(prelude, clamped));
}

Code integer_arithmetic(Prelude& prelude, Opcode opcode, const std::vector<Code>& operands) {
  const Code& a = operands.front();
  const Code& b = operands.back();
  if (a.type == DType::boolean) {
    return boolean_arithmetic(opcode, a, b);
  }
  if (is_narrow_integer(a.type) && needs_32_bits(opcode)) {
    return narrow_arithmetic(prelude, opcode, operands);
  }
  switch (opcode) {
    case Opcode::add:
      return integer_sum(a, b);
    case Opcode::subtract:
      return a.constant == 0U ? negated(prelude, b) : binary(a, "-", Precedence::sum, b);
    case Opcode::multiply:
      return b.constant == all_ones(b.type) ? negated(prelude, a)
                                            : binary(a, "*", Precedence::product, b);
    case Opcode::divide:
      return integer_quotient(prelude, a, b);
    case Opcode::remainder:
      return integer_remainder(prelude, a, b);
    case Opcode::min:
    case Opcode::max:
      return integer_extreme(prelude, opcode == Opcode::min, a, b);
    case Opcode::negate:
      return negated(prelude, a);
    case Opcode::abs:
      return is_signed_integer(a.type) ? magnitude(prelude, a) : a;
    case Opcode::multiply_high:
      return high_product(prelude, a, b);
    case Opcode::add_saturate:
    case Opcode::subtract_saturate:
      return saturated(prelude, opcode == Opcode::add_saturate, a, b);
    case Opcode::bit_and:
      return narrowed(binary(a, "&", Precedence::bit_and, b));
    case Opcode::bit_or:
      return narrowed(binary(a, "|", Precedence::bit_or, b));
    case Opcode::bit_xor:
      return narrowed(binary(a, "^", Precedence::bit_xor, b));
    case Opcode::bit_not:
      return narrowed(unary("~", typed(a)));
    case Opcode::shift_left:
      return shifted_left(prelude, a, b);
    case Opcode::shift_right:
      return shifted_right(prelude, a, b);
    case Opcode::popcount:
    case Opcode::leading_zeros:
    case Opcode::bit_reverse:
      return bit_instruction(prelude, opcode, a);
    case Opcode::byte_permute:
      return prelude.compute("byte_permute", "prmt.b32", DType::u32, operands);
    default:
      throw InternalError(concat(ir::info(opcode).name, " is not defined on integers"));
  }
}

}  // namespace cubist::cuda
