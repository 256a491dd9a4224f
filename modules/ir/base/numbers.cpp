module;
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <limits>
#include <optional>
#include <string_view>

module cubist.base;

namespace cubist {
namespace {

constexpr std::array<std::string_view, 18> dtype_names{
    "bool", "i8",   "i16", "i32",  "i64",  "u8",  "u16", "u32",   "u64",
    "e4m3", "e5m2", "f16", "bf16", "tf32", "f32", "f64", "f16x2", "bf16x2"};
static_assert(dtype_names.size() == static_cast<std::size_t>(DType::bf16x2) + 1);

constexpr int f32_fraction_bits = 23;
constexpr int f32_bias = 127;
constexpr u32 f32_sign = 0x8000'0000;
constexpr u32 f32_infinity = 0x7F80'0000;

/// A float whose exponent is narrower than f32's.
struct Format {
  int width;
  int fraction_bits;
  int bias;
  u32 largest;  ///< the bits of the largest finite number
  bool has_infinity;
  bool saturates;

  [[nodiscard]] constexpr u32 sign() const { return 1U << (width - 1); }
  [[nodiscard]] constexpr int dropped_bits() const { return f32_fraction_bits - fraction_bits; }
  [[nodiscard]] constexpr u32 exponent_offset() const {
    return static_cast<u32>(f32_bias - bias) << f32_fraction_bits;
  }
};

constexpr Format e4m3_format{.width = 8,
                             .fraction_bits = 3,
                             .bias = 7,
                             .largest = 0x7E,
                             .has_infinity = false,
                             .saturates = true};
constexpr Format e5m2_format{.width = 8,
                             .fraction_bits = 2,
                             .bias = 15,
                             .largest = 0x7B,
                             .has_infinity = true,
                             .saturates = true};
constexpr Format f16_format{.width = 16,
                            .fraction_bits = 10,
                            .bias = 15,
                            .largest = 0x7BFF,
                            .has_infinity = true,
                            .saturates = false};

constexpr u32 shift_right_to_nearest_even(u32 bits, int count) {
  const u32 below_half = (1U << (count - 1)) - 1;
  return (bits + below_half + (bits >> count & 1U)) >> count;
}

template <Format Narrow>
u32 narrow_magnitude(u32 magnitude) {
  if (magnitude > f32_infinity) {
    return Narrow.sign() - 1;
  }
  const int exponent = static_cast<int>(magnitude >> f32_fraction_bits) - f32_bias + Narrow.bias;
  if (exponent <= 0) {
    constexpr u32 leading_one = 1U << f32_fraction_bits;
    const u32 significand = (magnitude & (leading_one - 1)) | leading_one;
    return shift_right_to_nearest_even(significand,
                                       std::min(Narrow.dropped_bits() + 1 - exponent, 31));
  }
  const u32 rounded =
      shift_right_to_nearest_even(magnitude - Narrow.exponent_offset(), Narrow.dropped_bits());
  return std::min(rounded, Narrow.saturates ? Narrow.largest : Narrow.largest + 1);
}

template <Format Narrow>
u32 narrow(f32 value) {
  const auto bits = std::bit_cast<u32>(value);
  const u32 sign = (bits & f32_sign) >> (32 - Narrow.width);
  return sign | narrow_magnitude<Narrow>(bits & ~f32_sign);
}

template <Format Narrow>
f32 widen_magnitude(u32 magnitude) {
  if (magnitude > Narrow.largest) {
    const bool infinite = Narrow.has_infinity && magnitude == Narrow.largest + 1;
    return infinite ? std::numeric_limits<f32>::infinity() : std::numeric_limits<f32>::quiet_NaN();
  }
  if (magnitude >> Narrow.fraction_bits == 0) {
    constexpr f32 smallest = 1.0F / (1U << (Narrow.bias - 1 + Narrow.fraction_bits));
    return static_cast<f32>(magnitude) * smallest;
  }
  return std::bit_cast<f32>((magnitude << Narrow.dropped_bits()) + Narrow.exponent_offset());
}

template <Format Narrow>
f32 widen(u64 bits) {
  const f32 magnitude = widen_magnitude<Narrow>(static_cast<u32>(bits) & (Narrow.sign() - 1));
  const u32 sign = (static_cast<u32>(bits) & Narrow.sign()) << (32 - Narrow.width);
  return std::bit_cast<f32>(std::bit_cast<u32>(magnitude) | sign);
}

u32 narrow_to_bf16(f32 value) {
  return std::isnan(value) ? 0x7FFF : shift_right_to_nearest_even(std::bit_cast<u32>(value), 16);
}

u32 narrow_to_tf32(f32 value) {
  constexpr u32 kept = 0xFFFF'E000;
  constexpr u32 half = 0x1000;
  return (std::isnan(value) ? ~f32_sign : std::bit_cast<u32>(value) + half) & kept;
}

template <class Integer>
u64 saturate(f64 value) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(value)) {
    return 0;
  }
  if (value >= static_cast<f64>(Limits::max())) {
    return to_bits(Limits::max());
  }
  return to_bits(static_cast<Integer>(std::max(value, static_cast<f64>(Limits::min()))));
}

constexpr u32 in_both_halves(u32 bits) {
  return bits << 16 | bits;
}

}  // namespace

std::string_view name_of(DType type) {
  return dtype_names.at(static_cast<std::size_t>(type));
}

std::optional<DType> parse_dtype(std::string_view name) {
  for (std::size_t i = 0; i < dtype_names.size(); ++i) {
    if (dtype_names.at(i) == name) {
      return static_cast<DType>(i);
    }
  }
  return std::nullopt;
}

u64 encode(DType type, f64 value) {
  const auto single = static_cast<f32>(value);
  switch (type) {
    case DType::boolean:
      return value != 0 ? 1 : 0;
    case DType::i8:
      return saturate<i8>(value);
    case DType::i16:
      return saturate<i16>(value);
    case DType::i32:
      return saturate<i32>(value);
    case DType::i64:
      return saturate<i64>(value);
    case DType::u8:
      return saturate<u8>(value);
    case DType::u16:
      return saturate<u16>(value);
    case DType::u32:
      return saturate<u32>(value);
    case DType::u64:
      return saturate<u64>(value);
    case DType::e4m3:
      return narrow<e4m3_format>(single);
    case DType::e5m2:
      return narrow<e5m2_format>(single);
    case DType::f16:
      return narrow<f16_format>(single);
    case DType::bf16:
      return narrow_to_bf16(single);
    case DType::tf32:
      return narrow_to_tf32(single);
    case DType::f32:
      return to_bits(single);
    case DType::f64:
      return to_bits(value);
    case DType::f16x2:
      return in_both_halves(narrow<f16_format>(single));
    case DType::bf16x2:
      return in_both_halves(narrow_to_bf16(single));
  }
  throw InternalError("encode: unknown dtype");
}

f64 decode(DType type, u64 bits) {
  switch (type) {
    case DType::boolean:
      return bits != 0 ? 1 : 0;
    case DType::i8:
      return from_bits<i8>(bits);
    case DType::i16:
      return from_bits<i16>(bits);
    case DType::i32:
      return from_bits<i32>(bits);
    case DType::i64:
      return static_cast<f64>(from_bits<i64>(bits));
    case DType::u8:
    case DType::u16:
    case DType::u32:
    case DType::u64:
      return static_cast<f64>(bits);
    case DType::e4m3:
      return widen<e4m3_format>(bits);
    case DType::e5m2:
      return widen<e5m2_format>(bits);
    case DType::f16:
    case DType::f16x2:
      return widen<f16_format>(bits);
    case DType::bf16:
    case DType::bf16x2:
      return from_bits<f32>(bits << 16);
    case DType::tf32:
    case DType::f32:
      return from_bits<f32>(bits);
    case DType::f64:
      return from_bits<f64>(bits);
  }
  throw InternalError("decode: unknown dtype");
}

}  // namespace cubist
