// The arithmetic and the operand layouts of mma.sync and wgmma.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>
#include <span>
#include <vector>

module cubist.sim;

import cubist.ir;
import :tensor_core;
import :tensor_map;

namespace cubist::sim {
namespace {

using Row = std::array<f32, max_mma_columns>;

template <DType Type>
const f32* decoding_table() {
  static const std::vector<f32> table = [] {
    std::vector<f32> values(std::size_t{1} << (8U * size_of(Type)));
    for (u64 bits = 0; bits < values.size(); ++bits) {
      values[bits] = static_cast<f32>(
          is_integer(Type) ? static_cast<f64>(ir::to_integer(Type, bits)) : decode(Type, bits));
    }
    return values;
  }();
  return table.data();
}

const f32* byte_table(DType type) {
  if (is_integer(type)) {
    return type == DType::i8 ? decoding_table<DType::i8>() : decoding_table<DType::u8>();
  }
  return type == DType::e4m3 ? decoding_table<DType::e4m3>() : decoding_table<DType::e5m2>();
}

template <class Bits, class Convert>
void decode_each(const std::byte* bytes, std::span<f32> values, const Convert& convert) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    Bits bits = 0;
    std::memcpy(&bits, bytes + i * sizeof bits, sizeof bits);
    values[i] = convert(u32{bits});
  }
}

void decode_all(DType type, const std::byte* bytes, std::span<f32> values) {
  if (type == DType::bf16) {
    decode_each<u16>(bytes, values, [](u32 bits) { return std::bit_cast<f32>(bits << 16U); });
  } else if (type == DType::tf32) {
    decode_each<u32>(bytes, values, [](u32 bits) { return std::bit_cast<f32>(bits & ~0x1FFFU); });
  } else if (type == DType::f16) {
    const f32* table = decoding_table<DType::f16>();
    decode_each<u16>(bytes, values, [&](u32 bits) { return table[bits]; });
  } else {
    const f32* table = byte_table(type);
    decode_each<u8>(bytes, values, [&](u32 bits) { return table[bits]; });
  }
}

void unpack_along_k(MmaOperand& operand, int row, int first_k, std::span<const std::byte> bytes,
                    Taint taint) {
  std::array<f32, granule> storage{};
  const auto values = std::span(storage).first(bytes.size() / size_of(operand.type));
  decode_all(operand.type, bytes.data(), values);
  for (std::size_t i = 0; i < values.size(); ++i) {
    operand.values[first_k + i][row] = values[i];
  }
  operand.origins[row] = std::max(operand.origins[row], taint.origin);
}

void unpack_fragment(MmaOperand& operand, int first_row, int half, const Register& fragment) {
  const int per_register = 4 / size_of(operand.type);
  for (int lane = 0; lane < warp_size; ++lane) {
    const auto bits = static_cast<u32>(fragment.bits[lane]);
    unpack_along_k(operand, first_row + lane / 4, (4 * half + lane % 4) * per_register,
                   std::as_bytes(std::span(&bits, 1)), fragment.taint(lane));
  }
}

/// The sums of products for one row. Those of 8-bit integers are small enough to be exact.
void dot_products(const MmaOperand& a, int row, const MmaOperand& b, int columns, Row& sums) {
  std::fill_n(sums.begin(), columns, 0.0F);
  for (int k = 0; k < a.depth(); k += 4) {
    const std::array x{a.values[k][row], a.values[k + 1][row], a.values[k + 2][row],
                       a.values[k + 3][row]};
    for (int column = 0; column < columns; ++column) {
      sums[column] += (x[0] * b.values[k][column] + x[1] * b.values[k + 1][column]) +
                      (x[2] * b.values[k + 2][column] + x[3] * b.values[k + 3][column]);
    }
  }
}

/// The exponent that a number of the type is stored with: subnormals are not normalised.
int stored_exponent(DType type, f32 value) {
  const int exponent = static_cast<int>((std::bit_cast<u32>(value) >> 23U) & 0xFFU) - 127;
  if (type == DType::e4m3) {
    return std::max(exponent, -6);
  }
  return std::max(exponent, type == DType::f16 || type == DType::e5m2 ? -14 : -126);
}

f64 power_of_two(int exponent) {
  return std::bit_cast<f64>(static_cast<u64>(exponent + 1023) << 52U);
}

f32 round_toward_zero(f64 value, int mantissa_bits) {
  if (value == 0) {
    return 0;
  }
  const int exponent = std::max(std::ilogb(value), -126);
  if (exponent > 127) {
    return std::copysign(std::numeric_limits<f32>::infinity(), value < 0 ? -1.0F : 1.0F);
  }
  const f64 unit = power_of_two(exponent - mantissa_bits);
  return static_cast<f32>(std::trunc(value / unit) * unit);
}

f32 with_canonical_nan(f32 value) {
  return std::isnan(value) ? std::bit_cast<f32>(0x7FFFFFFFU) : value;
}

/// The factors of the products that one pass of a tensor core adds up.
struct Factors {
  DType a_type = DType::f16;
  DType b_type = DType::f16;
  int count = 0;
  std::array<f32, mma_k_bytes> a{};
  std::array<f32, mma_k_bytes> b{};

  void add(f32 x, f32 y) {
    a[count] = x;
    b[count++] = y;
  }
};

/// Hopper aligns the exact products and the old value to the largest exponent among them, cuts
/// each to a fixed number of fraction bits, adds them, and rounds toward zero.
f32 exact_sum(const Factors& factors, f32 old) {
  constexpr int lowest_exponent = -133;
  std::array<f64, mma_k_bytes + 1> terms{old};
  int top = old == 0 ? lowest_exponent : stored_exponent(DType::f32, old);
  f64 plain = old;
  for (int k = 0; k < factors.count; ++k) {
    const f32 x = factors.a[k];
    const f32 y = factors.b[k];
    terms[k + 1] = f64{x} * y;
    plain += terms[k + 1];
    if (terms[k + 1] != 0) {
      top = std::max(top, stored_exponent(factors.a_type, x) + stored_exponent(factors.b_type, y));
    }
  }
  if (!std::isfinite(plain)) {
    return with_canonical_nan(static_cast<f32>(plain));
  }
  const bool is_fp8 = size_of(factors.a_type) == 1;
  const int fraction_bits = is_fp8 ? 13 : 25;
  const f64 scale = power_of_two(fraction_bits - top);
  i64 sum = 0;
  for (int i = 0; i <= factors.count; ++i) {
    sum += static_cast<i64>(terms[i] * scale);
  }
  return round_toward_zero(static_cast<f64>(sum) / scale, is_fp8 ? 13 : 23);
}

f32 exact_element(const MmaOperand& a, int row, const MmaOperand& b, int column, f32 old) {
  Factors factors{.a_type = a.type, .b_type = b.type};
  for (int k = 0; k < a.depth(); ++k) {
    factors.add(a.values[k][row], b.values[k][column]);
  }
  return exact_sum(factors, old);
}

/// Hopper has no mma.sync for fp8. ptxas widens the low halves of the registers to f16 and
/// multiplies them, then the high halves, and ends with an ordinary addition of the old value.
f32 widened_element(const MmaOperand& a, int row, const MmaOperand& b, int column, f32 old) {
  std::array<Factors, 2> halves;
  for (int k = 0; k < a.depth(); ++k) {
    halves[k / 2 % 2].add(a.values[k][row], b.values[k][column]);
  }
  return with_canonical_nan(old + exact_sum(halves[1], exact_sum(halves[0], 0)));
}

/// Calls `update(bits, column)` on each accumulator element of one of a warp's 16 rows.
template <class Update>
void update_row(std::span<Register> accumulator, int row, const Update& update) {
  const int lane = 4 * (row % 8);
  for (int group = 0; group < std::ssize(accumulator) / 4; ++group) {
    for (int odd = 0; odd < 2; ++odd) {
      Register& element = accumulator[4 * group + 2 * (row / 8) + odd];
      for (int quad = 0; quad < 4; ++quad) {
        u64& bits = element.bits[lane + quad];
        bits = update(bits, 8 * group + 2 * quad + odd);
      }
    }
  }
}

void spread_taints(const MmaOperand& a, int first_row, const MmaOperand& b,
                   std::span<Register> accumulator) {
  const auto is_clean = [](std::span<const Origin> origins) {
    return std::ranges::all_of(origins, [](Origin origin) { return origin == Origin::none; });
  };
  if (is_clean(std::span(a.origins).subspan(first_row, warp_rows)) &&
      is_clean(std::span(b.origins).first(2 * accumulator.size()))) {
    return;
  }
  for (int i = 0; i < std::ssize(accumulator); ++i) {
    for (int lane = 0; lane < warp_size; ++lane) {
      const int row = first_row + lane / 4 + 8 * (i / 2 % 2);
      const int column = 8 * (i / 4) + 2 * (lane % 4) + i % 2;
      const Taint taint = Taint::whole(4, std::max(a.origins[row], b.origins[column]));
      accumulator[i].set_taint(lane, accumulator[i].taint(lane) | taint);
    }
  }
}

}  // namespace

void MmaOperand::reset(DType new_type) {
  type = new_type;
  origins.fill(Origin::none);
}

MatrixDescriptor::MatrixDescriptor(u64 bits, Major major, DType type)
    : start_(static_cast<u32>(bits & 0x3FFFU) * granule),
      leading_(static_cast<u32>((bits >> 16U) & 0x3FFFU) * granule),
      stride_(static_cast<u32>((bits >> 32U) & 0x3FFFU) * granule),
      base_offset_(static_cast<u32>((bits >> 49U) & 7U)),
      swizzle_(std::array{SwizzleWidth::none, SwizzleWidth::b128, SwizzleWidth::b64,
                          SwizzleWidth::b32}[bits >> 62U]),
      major_(major),
      size_(size_of(type)) {}

u32 MatrixDescriptor::offset(u32 row, u32 k) const {
  const auto width = static_cast<u32>(swizzle_);
  const bool plain = swizzle_ == SwizzleWidth::none;
  if (major_ == Major::k) {
    const u32 along = plain ? k * size_ / granule * leading_ : k * size_;
    return row / 8 * stride_ + row % 8 * width + along;
  }
  const u32 bytes = row * size_;
  return plain ? bytes / granule * stride_ + k / 8 * leading_ + k % 8 * granule
               : bytes / width * leading_ + bytes % width + k / 8 * stride_ + k % 8 * width;
}

std::span<Chunk> MatrixDescriptor::chunks(int rows, std::span<Chunk> storage) const {
  const auto result = storage.first(2 * static_cast<std::size_t>(rows));
  const u32 per_chunk = granule / size_;
  for (u32 i = 0; i < result.size(); ++i) {
    const u32 row = major_ == Major::k ? i / 2 : i / 16 * 8;
    const u32 k = major_ == Major::k ? i % 2 * per_chunk : i % 16;
    result[i] = {.address = swizzled((start_ + offset(row, k)) & 0x3FFFFU, swizzle_, base_offset_),
                 .row = static_cast<u16>(row),
                 .k = static_cast<u16>(k)};
  }
  return result;
}

void unpack_chunk(MmaOperand& operand, Chunk chunk, Major major, const std::byte* bytes,
                  Taint taint) {
  if (major == Major::k) {
    unpack_along_k(operand, chunk.row, chunk.k, {bytes, granule}, taint);
    return;
  }
  const u32 size = size_of(operand.type);
  decode_all(operand.type, bytes,
             std::span(operand.values[chunk.k]).subspan(chunk.row, granule / size));
  for (u32 i = 0; taint && i < granule / size; ++i) {
    Origin& origin = operand.origins[chunk.row + i];
    origin = std::max(origin, taint.part(i * size, size).origin);
  }
}

void unpack_a(MmaOperand& a, int first_row, int index, const Register& fragment) {
  unpack_fragment(a, first_row + 8 * (index % 2), index / 2, fragment);
}

void unpack_b(MmaOperand& b, int index, const Register& fragment) {
  unpack_fragment(b, 0, index, fragment);
}

void multiply(const MmaOperand& a, int first_row, const MmaOperand& b,
              std::span<Register> accumulator, MmaMode mode) {
  if (!mode.accumulates) {
    for (Register& element : accumulator) {
      element.bits.fill(0);
      element.tainted = 0;
    }
  }
  Row sums{};
  for (int row = 0; row < warp_rows; ++row) {
    if (mode.exact && !is_integer(a.type)) {
      const auto element =
          mode.widens_fp8 && size_of(a.type) == 1 ? widened_element : exact_element;
      update_row(accumulator, row, [&](u64 bits, int column) {
        return to_bits(element(a, first_row + row, b, column, from_bits<f32>(bits)));
      });
      continue;
    }
    dot_products(a, first_row + row, b, 2 * static_cast<int>(accumulator.size()), sums);
    if (is_integer(a.type)) {
      update_row(accumulator, row, [&](u64 bits, int column) {
        return u64{static_cast<u32>(bits + static_cast<i32>(sums[column]))};
      });
    } else {
      update_row(accumulator, row, [&](u64 bits, int column) {
        return to_bits(from_bits<f32>(bits) + sums[column]);
      });
    }
  }
  spread_taints(a, first_row, b, accumulator);
}

}  // namespace cubist::sim
