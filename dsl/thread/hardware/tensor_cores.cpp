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

/// `extent` is the operand's M or N.
void check_strides(const MatrixDescriptor& operand, Major major, int extent, DType type) {
  if (!operand.tile) {
    return;
  }
  const auto& [strides, slab_bytes] = *operand.tile;
  const int width = static_cast<int>(strides.swizzle);
  const bool is_plain = strides.swizzle == SwizzleWidth::none;
  const auto check = [&](bool is_leading, int expected, const char* step) {
    const int given = is_leading ? strides.leading_bytes : strides.stride_bytes;
    if (given != expected) {
      refuse("this wgmma takes ", is_leading ? "leading_bytes" : "stride_bytes", " as the step ",
             "between its shared tile's ", step, ", which is ", expected, ", but the descriptor ",
             "says ", given, "; correct that, or describe the pointer's untiled()");
    }
  };
  const bool rows_lead = is_plain && major == Major::mn;
  if (major == Major::mn || extent > 8) {
    check(rows_lead, 8 * width, "groups of 8 rows");
  }
  if (major == Major::mn ? extent * size_of(type) > width : is_plain) {
    check(!rows_lead, slab_bytes, "slabs");
  }
}

}  // namespace

MatrixDescriptor matrix_descriptor(const Address& start, const MatrixStrides& strides, Here here) {
  const CallSite site{here};
  const Value<u32> address{start.in(ir::Space::shared, "a wgmma operand")};
  const u64 layout = descriptor_field(strides.leading_bytes, "leading_bytes") << 16U |
                     descriptor_field(strides.stride_bytes, "stride_bytes") << 32U |
                     descriptor_mode(strides.swizzle) << 62U;
  MatrixDescriptor descriptor{(cast<u64>((address & 0x3FFFF) >> 4) | layout).named("descriptor")};
  if (const std::optional<detail::TilePlace>& place = start.tile_place()) {
    place->check_descriptor(strides.swizzle);
    descriptor.tile = {.strides = strides, .slab_bytes = place->slab_rows * place->width};
  }
  return descriptor;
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
  check_strides(b, instruction.b_major, instruction.n, instruction.types.b);
  if (a) {
    check_strides(*a, instruction.a_major, 64, instruction.types.a);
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
