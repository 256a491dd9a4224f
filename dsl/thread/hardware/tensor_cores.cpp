module;
#include <bit>
#include <optional>
#include <span>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist {
namespace {

using detail::AnyValue;
using detail::recorder;
using ir::Opcode;

/// A descriptor holds 18-bit byte counts in units of 16.
u64 descriptor_field(int bytes, const char* name) {
  if (bytes < 0 || bytes % 16 != 0 || bytes >= 1 << 18) {
    refuse("a descriptor's ", name, " is a multiple of 16 below 262144, not ", bytes);
  }
  return bytes / 16;
}

u64 descriptor_mode(SwizzleWidth swizzle) {
  return swizzle == SwizzleWidth::none ? 0 : 8 - std::countr_zero(static_cast<u32>(swizzle));
}

}  // namespace

MatrixDescriptor matrix_descriptor(const Address& start, const MatrixStrides& strides, Here here) {
  const CallSite site{here};
  const Value<u32> address{start.in(ir::Space::shared, "a wgmma operand")};
  const u64 layout = descriptor_field(strides.leading_bytes, "leading_bytes") << 16U |
                     descriptor_field(strides.stride_bytes, "stride_bytes") << 32U |
                     descriptor_mode(strides.swizzle) << 62U;
  return {(cast<u64>((address & 0x3FFFF) >> 4) | layout).named("descriptor")};
}

std::vector<AnyValue> detail::load_matrix(const Address& row, int count, bool transposed) {
  return recorder().record(Opcode::load_matrix, {&row.in(ir::Space::shared, "a matrix's row"), 1},
                           std::vector(count, DType::u32), ir::MatrixMove{transposed});
}

void detail::store_matrix(const Address& row, std::span<const AnyValue> words, bool transposed) {
  std::vector<AnyValue> operands{row.in(ir::Space::shared, "a matrix's row")};
  operands.insert(operands.end(), words.begin(), words.end());
  recorder().record(Opcode::store_matrix, operands, {}, ir::MatrixMove{transposed});
}

std::vector<AnyValue> detail::mma_sync(const ir::MmaTypes& types, std::span<const AnyValue> a,
                                       std::span<const AnyValue> b, std::span<const AnyValue> c) {
  std::vector<AnyValue> operands;
  for (const std::span<const AnyValue> fragment : {a, b, c}) {
    operands.insert(operands.end(), fragment.begin(), fragment.end());
  }
  return recorder().record(Opcode::mma_sync, operands, std::vector(c.size(), c.front().type),
                           types);
}

void detail::wgmma(const ir::Wgmma& instruction, const std::optional<MatrixDescriptor>& a,
                   const MatrixDescriptor& b, const Value<bool>& accumulate) {
  std::vector<AnyValue> operands{b.bits.any(), accumulate.any()};
  if (a) {
    operands.insert(operands.begin(), a->bits.any());
  }
  recorder().record(Opcode::wgmma, operands, {}, instruction);
}

void wgmma_fence(Here here) {
  const CallSite site{here};
  detail::record(Opcode::wgmma_fence);
}

void wgmma_commit(Here here) {
  const CallSite site{here};
  detail::record(Opcode::wgmma_commit);
}

void wgmma_wait(int pending, Here here) {
  const CallSite site{here};
  detail::record(Opcode::wgmma_wait, {}, ir::GroupWait{.pending = pending});
}

}  // namespace cubist
