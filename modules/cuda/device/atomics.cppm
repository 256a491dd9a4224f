// Read-modify-writes: `atom`, `red` where nothing needs the old value, and a loop where the target
// has no instruction.
module;
#include <cstddef>
#include <string>
#include <vector>

module cubist.cuda:atomics;

import cubist.ir;
import :arithmetic;
import :code;
import :memory;
import :prelude;
import :text;

namespace cubist::cuda {

std::string atomic_type(AtomicOp op, DType type, const Spelling& vector) {
  if (op > AtomicOp::max) {
    return concat(".b", bits_of(type));
  }
  if (is_integer(type)) {
    return concat(op != AtomicOp::add && is_signed_integer(type) ? ".s" : ".u", bits_of(type));
  }
  return concat(is_native_float(type) ? "" : ".noftz", vector.ptx, '.', name_of(type));
}

Code atomic_instruction(Prelude& prelude, ir::Atomic atomic, const std::vector<Code>& operands,
                        bool is_used) {
  const DType type = operands[1].type;
  const bool compares = atomic.op == AtomicOp::compare_exchange;
  MemoryAccess& access = atomic.access;
  access.cache = compares ? CacheHint::normal : access.cache;
  const bool reduces =
      !is_used && atomic.op < AtomicOp::exchange &&
      (access.order == MemoryOrder::relaxed || access.order == MemoryOrder::release);
  const std::size_t count = compares ? 1 : operands.size() - 1;
  const Spelling vector = count > 1 ? spell(concat('v', count)) : Spelling{};
  const Spelling order = spell_order(access, "acq_rel", prelude.target());
  const Spelling space = spell(access.space);
  const Spelling op = spell(atomic.op);
  const Spelling hint = spell(hint_of(access));
  Instruction instruction{
      .name = concat(reduces ? "reduce" : "atomic", (op + order + space + hint + vector).name, '_',
                     name_of(type)),
      .inputs = {{"address", operands[0]}},
      .results = reduces ? std::vector<DType>{} : std::vector{type}};
  std::string values = compares ? "$expected, $value" : "$value";
  if (compares) {
    instruction.inputs.push_back({"expected", operands[1]});
  }
  if (count > 1) {
    values = add_inputs(instruction, "x", operands, 1, count);
  } else {
    instruction.inputs.push_back({"value", operands.back()});
  }
  instruction.ptx = finished(concat(reduces ? "red" : "atom", (order + space + op + hint).ptx,
                                    atomic_type(atomic.op, type, vector),
                                    reduces ? "" : " $result,", " [$address], ", values),
                             access, prelude.target());
  return prelude(instruction);
}

/// A relaxed min or max that would change nothing, as most do, ends at its load.
Code atomic_by_exchange(Prelude& prelude, const ir::Atomic& atomic,
                        const std::vector<Code>& operands) {
  const MemoryAccess& access = atomic.access;
  const DType type = operands[1].type;
  const DType bits = type == DType::f64 ? DType::u64 : size_of(type) == 4 ? DType::u32 : DType::u16;
  const auto compute = [&](ir::Opcode opcode, DType result, const std::vector<Code>& inputs) {
    return arithmetic(prelude, {.opcode = opcode}, result, inputs);
  };
  const ir::Opcode extreme = atomic.op == AtomicOp::min ? ir::Opcode::min : ir::Opcode::max;
  const Code address = identifier("address", operands[0].type);
  const Code expected = identifier("expected", bits);
  const Code combined =
      compute(atomic.op == AtomicOp::add ? ir::Opcode::add : extreme, type,
              {compute(ir::Opcode::bit_cast, type, {expected}), identifier("value", type)});
  const Code first =
      load(prelude, {.space = access.space, .order = MemoryOrder::relaxed, .scope = access.scope},
           address, {bits});
  const Code exchange =
      atomic_instruction(prelude, {.op = AtomicOp::compare_exchange, .access = access},
                         {address, expected, identifier("desired", bits)}, true);
  const bool may_skip = atomic.op != AtomicOp::add && access.order == MemoryOrder::relaxed;
  const Spelling form =
      spell(atomic.op) + spell_order(access, "", prelude.target()) + spell(access.space);
  const std::string name = concat("atomic", form.name, '_', name_of(type));
  prelude.define(name,
                 substitute(R"(
HELPER $T $name($A address, $T value) {
  $B found = $first, expected;
  do {
    expected = found;
    const $B desired = $desired;
    $exchange;
  } while (found != expected);
  return $result;
})",
                            {{"name", name},
                             {"T", storage_of(type)},
                             {"A", storage_of(address.type)},
                             {"B", storage_of(bits)},
                             {"first", first.text},
                             {"desired", compute(ir::Opcode::bit_cast, bits, {combined}).text},
                             {"exchange", concat(may_skip ? "if (desired != expected) " : "",
                                                 "found = ", exchange.text)},
                             {"result", compute(ir::Opcode::bit_cast, type, {expected}).text}}));
  return call(name, type, operands);
}

/// No instruction takes the min or max of one float, nor, before sm_90, adds bf16.
Code atomic(Prelude& prelude, ir::Atomic attributes, const std::vector<Code>& operands,
            bool is_used) {
  MemoryOrder& order = attributes.access.order;
  order = order == MemoryOrder::weak ? MemoryOrder::relaxed : order;
  const DType type = operands[1].type;
  const bool is_old_bf16 =
      (type == DType::bf16 || type == DType::bf16x2) && prelude.target().compute_capability < 90;
  if (!is_integer(type) && (attributes.op != AtomicOp::add || is_old_bf16)) {
    return atomic_by_exchange(prelude, attributes, operands);
  }
  return atomic_instruction(prelude, attributes, operands, is_used);
}

}  // namespace cubist::cuda
