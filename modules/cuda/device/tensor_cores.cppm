// ldmatrix, stmatrix, mma.sync and wgmma.
module;
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.cuda:tensor_cores;

import cubist.ir;
import :code;
import :memory;
import :prelude;
import :text;

namespace cubist::cuda {

Spelling spell_matrices(std::size_t count, ir::MatrixMove move) {
  return Spelling{"", ".sync.aligned.m8n8"} + spell(concat('x', count)) +
         (move.transposed ? Spelling{"_transposed", ".trans"} : Spelling{}) +
         Spelling{"", ".shared.b16"};
}

Code load_matrix(Prelude& prelude, ir::MatrixMove move, const Code& row,
                 std::vector<DType> results) {
  const Spelling form = spell_matrices(results.size(), move);
  return prelude({.name = "load_matrix" + form.name,
                  .ptx = concat("ldmatrix", form.ptx,
                                results.size() == 1 ? " {$result}" : " $result", ", [$row];"),
                  .inputs = {{"row", row}},
                  .results = std::move(results),
                  .motion = Motion::collective});
}

Code store_matrix(Prelude& prelude, ir::MatrixMove move, const std::vector<Code>& operands) {
  const std::size_t count = operands.size() - 1;
  const Spelling form = spell_matrices(count, move);
  Instruction instruction{.name = "store_matrix" + form.name,
                          .inputs = {{"row", operands[0]}},
                          .motion = Motion::collective};
  const std::string matrices = add_inputs(instruction, "x", operands, 1, count);
  instruction.ptx = concat("stmatrix", form.ptx, " [$row], ", matrices, ';');
  return prelude(instruction);
}

DType accumulator_type(ir::MmaTypes types) {
  return is_integer(types.a) ? DType::i32 : DType::f32;
}

std::string mma_type(DType type) {
  return is_signed_integer(type) ? concat(".s", bits_of(type)) : concat('.', name_of(type));
}

Spelling spell_shape(int m, int n, ir::MmaTypes types) {
  constexpr int k_bytes = 32;
  return spell(concat('m', m, 'n', n, 'k', k_bytes / size_of(types.a)));
}

/// The types of D, A and B.
Spelling spell(ir::MmaTypes types) {
  return {concat('_', name_of(types.a), types.a == types.b ? "" : concat('_', name_of(types.b))),
          mma_type(accumulator_type(types)) + mma_type(types.a) + mma_type(types.b)};
}

Code mma_sync(Prelude& prelude, ir::MmaTypes types, const std::vector<Code>& operands) {
  const Spelling form = spell_shape(16, 8, types) + Spelling{"", ".row.col"} + spell(types);
  const DType sum = accumulator_type(types);
  Instruction mma{
      .name = "mma" + form.name, .results = {sum, sum, sum, sum}, .motion = Motion::collective};
  const std::string a = add_inputs(mma, "a", operands, 0, 4);
  const std::string b = add_inputs(mma, "b", operands, 4, 2);
  const std::string c = add_inputs(mma, "c", operands, 6, 4);
  mma.ptx =
      concat("mma.sync.aligned", form.ptx, mma_type(sum), "\n $result, ", a, ", ", b, ", ", c, ';');
  return prelude(mma);
}

/// `{%first, ...}`, in lines of sixteen.
std::string operand_list(int first, int count) {
  std::string list = "{";
  for (int i = 0; i < count; ++i) {
    list += concat(i > 0 && i % 16 == 0 ? "\n   " : "", '%', first + i, i + 1 < count ? "," : "}");
  }
  return list;
}

/// What follows the predicate: the signs of A and B, then which of them to transpose.
std::string wgmma_immediates(const ir::Wgmma& mma) {
  if (is_integer(mma.types.a)) {
    return "";
  }
  const auto flag = [](Major major) { return major == Major::mn ? ", 1" : ", 0"; };
  if (size_of(mma.types.a) != 2) {
    return ", 1, 1";
  }
  return concat(", 1, 1", mma.a_registers ? "" : flag(mma.a_major), flag(mma.b_major));
}

/// The arguments are the accumulator's first register, A's descriptor or first register, B's
/// descriptor, and whether to accumulate.
Code wgmma(Prelude& prelude, const ir::Wgmma& mma, const std::vector<Code>& arguments) {
  const Spelling form = spell_shape(64, mma.n, mma.types) + spell(mma.types);
  const std::string name =
      concat("wgmma", form.name, mma.a_registers ? "_register_a" : "",
             mma.a_major == Major::mn ? "_mn_a" : "", mma.b_major == Major::mn ? "_mn_b" : "");
  const DType sum = accumulator_type(mma.types);
  const int count = mma.n / 2;
  std::vector<std::string> outputs;
  outputs.reserve(count);
  for (int i = 0; i < count; ++i) {
    outputs.push_back(asm_operand("+", sum, concat("d[", i, ']')));
  }
  std::vector<std::string> inputs{asm_operand("", DType::u32, "u32(accumulate)"),
                                  asm_operand("", DType::u64, "b")};
  if (mma.a_registers) {
    for (int i = 0; i < 4; ++i) {
      inputs.push_back(asm_operand("", DType::u32, concat("a[", i, ']')));
    }
  } else {
    inputs.push_back(asm_operand("", DType::u64, "a"));
  }
  const std::string a = mma.a_registers ? operand_list(count + 2, 4) : concat('%', count + 2);
  const std::string ptx =
      concat("{ .reg .pred p; setp.ne.b32 p, %", count, ", 0;\n  wgmma.mma_async.sync.aligned",
             form.ptx, "\n  ", operand_list(0, count), ",\n  ", a, ", %", count + 1, ", p",
             wgmma_immediates(mma), "; }");
  prelude.define(name,
                 concat("HELPER void ", name, '(', storage_of(sum), "* d, ",
                        mma.a_registers ? "const u32* a" : "u64 a", ", u64 b, bool accumulate) {\n",
                        asm_statement(Motion::collective, ptx, outputs, inputs), '}'));
  return call(name, sum, arguments);
}

Code wgmma_wait(Prelude& prelude, int pending) {
  return prelude({.name = "wgmma_wait",
                  .ptx = "wgmma.wait_group.sync.aligned $N;",
                  .motion = Motion::collective,
                  .immediate = pending});
}

/// Triggers no event, but ptxas moves no instruction across it.
Code scheduling_fence(Prelude& prelude) {
  return prelude({.name = "scheduling_fence", .ptx = "pmevent.mask 0;"});
}

/// A copy that no compiler erases, as each does a `mov`. `serial` goes where the selector is
/// ignored, and keeps ptxas from merging two copies of one value.
Code copy_register(Prelude& prelude, const Code& word, int serial) {
  return prelude({.name = "copy_register",
                  .ptx = "prmt.b32 $result, $word, 0, $N * 0x10000 + 0x3210;",
                  .inputs = {{"word", word}},
                  .results = {word.type},
                  .immediate = serial % 0x8000});
}

/// wgmma's fence and wait name no registers, so the C++ compiler needs telling what they guard.
Code pin(Prelude& prelude, const Code& array) {
  return prelude.function("pin", R"(
// Keeps the compiler from moving a use of these registers across this point.
template <int N>
HELPER void $name($T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) PER_THREAD asm volatile("" : $operand : : "memory");
})",
                          array.type, {array},
                          {{"operand", asm_operand("+", array.type, "registers[i]")}});
}

}  // namespace cubist::cuda
