// The meaning of arithmetic, as docs/reference/semantics.md states it. The constant folder and the
// simulator both compute with this, and the emitted CUDA is tested against it.
module;
#include <array>
#include <cstddef>
#include <span>
#include <string_view>

export module cubist.ir:semantics;

import cubist.base;
import :attributes;
import :kernel;
import :opcode;

export namespace cubist::ir {

/// An arithmetic operation apart from its values.
struct Arithmetic {
  Opcode opcode = Opcode::add;
  DType operand = DType::i32;  ///< of the last operand
  DType result = DType::i32;
  MathFunction function = MathFunction::sqrt;
};

Arithmetic arithmetic_of(const Kernel& kernel, const Operation& operation);

/// Computes `results[i]` from element `i` of each operand. All are zero-extended bits. Operands
/// that the operation lacks may be null. No input is undefined behaviour.
void evaluate(const Arithmetic& arithmetic, std::array<const u64*, 3> operands,
              std::span<u64> results);

u64 evaluate(const Arithmetic& arithmetic, u64 a, u64 b = 0, u64 c = 0);

/// Whether every device computes the same result, a NaN's sign and payload aside. Only these fold.
bool is_exact(const Arithmetic& arithmetic);

/// An integer's value, sign-extended if its type is signed.
i64 to_integer(DType type, u64 bits);

/// The bits of `value`, wrapped to an integer type.
u64 wrap_to(DType type, i64 value);

/// The half type of a pair.
constexpr DType half_of(DType pair) {
  return pair == DType::f16x2 ? DType::f16 : DType::bf16;
}

std::string_view name_of(MathFunction function);

}  // namespace cubist::ir
