module;
#include <algorithm>
#include <optional>
#include <variant>
#include <vector>

module cubist.ir;

namespace cubist::ir {

Effect effect_of(const Operation& operation) {
  if (operation.opcode == Opcode::load &&
      operation.get<MemoryAccess>().order != MemoryOrder::weak) {
    return Effect::syncs;
  }
  if (operation.opcode == Opcode::inline_ptx && !operation.get<InlinePtx>().has_effects) {
    return Effect::pure;
  }
  return info(operation.opcode).effect;
}

ValueId Kernel::add_value(DType type) {
  values.push_back({.type = type});
  return static_cast<ValueId>(values.size() - 1);
}

ValueId Kernel::add_constant(DType type, u64 bits) {
  values.push_back({.type = type, .constant = bits});
  return static_cast<ValueId>(values.size() - 1);
}

int Kernel::shared_bytes() const {
  int end = 0;
  for (const SharedBuffer& buffer : shared_buffers) {
    end = std::max(end, buffer.offset + buffer.bytes);
  }
  return end;
}

int Kernel::entry_registers() const {
  constexpr i64 granule = 8;
  constexpr i64 most = 256;
  const i64 warps = std::max<i64>(ceil_div(block_size, warp_size) * blocks_per_sm, 1);
  const i64 share = Target::registers_per_sm / (warps * warp_size);
  return static_cast<int>(std::min(share / granule * granule, most));
}

}  // namespace cubist::ir
