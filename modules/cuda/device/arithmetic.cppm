// Floating-point arithmetic, and the choice among all the kinds of arithmetic.
module;
#include <string>
#include <string_view>
#include <vector>

module cubist.cuda:arithmetic;

import cubist.ir;
import :code;
import :conversions;
import :integers;
import :prelude;
import :text;

namespace cubist::cuda {

using ir::MathFunction;
using ir::Opcode;

Code libdevice(Prelude& prelude, std::string_view function, const std::vector<Code>& operands) {
  const DType type = operands.front().type;
  const std::string name = concat("__nv_", function, type == DType::f32 ? "f" : "");
  const std::vector<std::string> parameters(operands.size(), storage_of(type));
  prelude.define(name, concat("extern \"C\" __device__ ", storage_of(type), ' ', name, '(',
                              join(parameters), ");"));
  return call(name, type, operands);
}

/// The one instruction that computes a function, less its result type; empty if there is none.
std::string mnemonic_of(MathFunction function, DType type) {
  switch (function) {
    case MathFunction::sqrt:
      return "sqrt.rn";
    case MathFunction::floor:
      return concat("cvt.rmi.", name_of(type));
    case MathFunction::ceil:
      return concat("cvt.rpi.", name_of(type));
    case MathFunction::trunc:
      return concat("cvt.rzi.", name_of(type));
    case MathFunction::round:
      return concat("cvt.rni.", name_of(type));
    case MathFunction::fast_exp2:
      return "ex2.approx.ftz";
    case MathFunction::fast_log2:
      return "lg2.approx.ftz";
    case MathFunction::fast_reciprocal:
      return "rcp.approx.ftz";
    case MathFunction::fast_rsqrt:
      return "rsqrt.approx.ftz";
    case MathFunction::fast_sin:
      return "sin.approx.ftz";
    case MathFunction::fast_cos:
      return "cos.approx.ftz";
    case MathFunction::fast_tanh:
      return "tanh.approx";
    default:
      return "";
  }
}

Code math(Prelude& prelude, MathFunction function, const std::vector<Code>& operands) {
  const DType type = operands.front().type;
  const std::string mnemonic = mnemonic_of(function, type);
  if (mnemonic.empty()) {
    return libdevice(prelude, ir::name_of(function), operands);
  }
  return prelude.compute(concat(ir::name_of(function), '_', name_of(type)),
                         concat(mnemonic, '.', name_of(type)), type, operands);
}

std::string_view mnemonic_of(Opcode opcode) {
  switch (opcode) {
    case Opcode::add:
      return "add.rn";
    case Opcode::subtract:
      return "sub.rn";
    case Opcode::multiply:
      return "mul.rn";
    case Opcode::fma:
      return "fma.rn";
    case Opcode::min:
      return "min.NaN";
    case Opcode::max:
      return "max.NaN";
    case Opcode::negate:
      return "neg";
    case Opcode::abs:
      return "abs";
    default:
      throw InternalError(concat(ir::info(opcode).name, " is not defined on floats"));
  }
}

Code float_instruction(Prelude& prelude, Opcode opcode, const std::vector<Code>& operands) {
  const DType type = operands.front().type;
  return prelude.compute(concat(ir::info(opcode).name, '_', name_of(type)),
                         concat(mnemonic_of(opcode), '.', name_of(type)), type, operands);
}

/// Before sm_90, fma is bf16's only rounding instruction.
Code through_fma(Prelude& prelude, Opcode opcode, const Code& a, const Code& b) {
  const auto constant = [&](u64 half) {
    return literal(a.type, is_pair(a.type) ? half << 16 | half : half);
  };
  constexpr u64 one = 0x3f80;
  constexpr u64 minus = 0x8000;
  const Code x = identifier("a", a.type);
  const Code y = identifier("b", a.type);
  const std::vector<Code> operands =
      opcode == Opcode::multiply
          ? std::vector{x, y, constant(minus)}
          : std::vector{y, constant(opcode == Opcode::add ? one : minus | one), x};
  return prelude.function(ir::info(opcode).name, "HELPER $T $name($T a, $T b) { return $fma; }",
                          a.type, {a, b},
                          {{"fma", float_instruction(prelude, Opcode::fma, operands).text}});
}

Code f64_extreme(Prelude& prelude, Opcode opcode, const Code& a, const Code& b) {
  const std::string stem = opcode == Opcode::min ? "min" : "max";
  return prelude.function(stem, R"(
HELPER f64 $name(f64 a, f64 b) {
  f64 result;
  PER_THREAD asm("$stem.f64 %0, %1, %2;" : "=d"(result) : "d"(a), "d"(b));
  return a != a ? a : b != b ? b : result;
})",
                          DType::f64, {a, b}, {{"stem", stem}});
}

Code native_arithmetic(Prelude& prelude, Opcode opcode, const std::vector<Code>& operands) {
  const Code& a = operands.front();
  const Code& b = operands.back();
  switch (opcode) {
    case Opcode::add:
      return binary(a, "+", Precedence::sum, b);
    case Opcode::subtract:
      return binary(a, "-", Precedence::sum, b);
    case Opcode::multiply:
      return binary(a, "*", Precedence::product, b);
    case Opcode::divide:
      return binary(a, "/", Precedence::product, b);
    case Opcode::negate:
      return unary("-", a);
    case Opcode::remainder:
      return libdevice(prelude, "fmod", operands);
    case Opcode::min:
    case Opcode::max:
      return a.type == DType::f64 ? f64_extreme(prelude, opcode, a, b)
                                  : float_instruction(prelude, opcode, operands);
    default:
      return float_instruction(prelude, opcode, operands);
  }
}

Code half_arithmetic(Prelude& prelude, Opcode opcode, const std::vector<Code>& operands) {
  const Code& a = operands.front();
  const Code& b = operands.back();
  if (opcode == Opcode::divide || opcode == Opcode::remainder) {
    return rounded(prelude, a.type,
                   native_arithmetic(prelude, opcode, {widened(prelude, a), widened(prelude, b)}));
  }
  const bool rounds =
      opcode == Opcode::add || opcode == Opcode::subtract || opcode == Opcode::multiply;
  const bool is_bf16 = a.type == DType::bf16 || a.type == DType::bf16x2;
  if (rounds && is_bf16 && prelude.target().compute_capability < 90) {
    return through_fma(prelude, opcode, a, b);
  }
  return float_instruction(prelude, opcode, operands);
}

Code compared(Prelude& prelude, const Code& a, std::string_view symbol, const Code& b) {
  const auto comparable = [&](const Code& value) {
    if (is_narrow_integer(value.type)) {
      return with_sign(in_32_bits(prelude, value));
    }
    return symbol.starts_with('<') ? with_sign(widened(prelude, value)) : widened(prelude, value);
  };
  const Code left = comparable(a);
  return binary(left, symbol, Precedence::comparison, comparable(b));
}

/// Any operation of which `ir::is_arithmetic` is true.
Code arithmetic(Prelude& prelude, const ir::Operation& operation, DType result,
                const std::vector<Code>& operands) {
  const Code& a = operands.front();
  const Code& b = operands.back();
  switch (operation.opcode) {
    case Opcode::equal:
      return compared(prelude, a, "==", b);
    case Opcode::not_equal:
      return compared(prelude, a, "!=", b);
    case Opcode::less:
      return compared(prelude, a, "<", b);
    case Opcode::less_equal:
      return compared(prelude, a, "<=", b);
    case Opcode::select:
      return conditional(a, operands[1], b);
    case Opcode::convert:
      return converted(prelude, result, a);
    case Opcode::bit_cast:
      return reinterpret(result, a);
    case Opcode::pack:
      return packed(prelude, result, a, b);
    case Opcode::low_half:
    case Opcode::high_half:
      return half_of_pair(prelude, operation.opcode == Opcode::high_half, a);
    case Opcode::math:
      return math(prelude, operation.get<MathFunction>(), operands);
    default:
      break;
  }
  if (is_native_float(result)) {
    return native_arithmetic(prelude, operation.opcode, operands);
  }
  return is_float(result) || is_pair(result)
             ? half_arithmetic(prelude, operation.opcode, operands)
             : integer_arithmetic(prelude, operation.opcode, operands);
}

}  // namespace cubist::cuda
