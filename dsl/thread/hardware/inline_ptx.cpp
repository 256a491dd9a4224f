module;
#include <span>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {

std::vector<AnyValue> inline_ptx(const ir::InlinePtx& instruction, std::span<const AnyValue> inputs,
                                 std::span<const DType> outputs) {
  return recorder().record(ir::Opcode::inline_ptx, inputs, outputs, instruction);
}

}  // namespace cubist::detail
