module;
#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

export module cubist.base:numbers;

export namespace cubist {

using i8 = std::int8_t;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;
using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using f32 = float;
using f64 = double;

/// An element type. `f16x2` and `bf16x2` are two numbers in one register, the first in the low
/// half.
enum class DType : u8 {
  boolean,
  i8,
  i16,
  i32,
  i64,
  u8,
  u16,
  u32,
  u64,
  e4m3,
  e5m2,
  f16,
  bf16,
  tf32,
  f32,
  f64,
  f16x2,
  bf16x2,
};

constexpr int size_of(DType type) {
  constexpr std::array sizes{1, 1, 2, 4, 8, 1, 2, 4, 8, 1, 1, 2, 2, 4, 4, 8, 4, 4};
  return sizes.at(static_cast<std::size_t>(type));
}

constexpr bool is_signed_integer(DType type) {
  return type >= DType::i8 && type <= DType::i64;
}
constexpr bool is_integer(DType type) {
  return type >= DType::i8 && type <= DType::u64;
}
constexpr bool is_float(DType type) {
  return type >= DType::e4m3 && type <= DType::f64;
}
constexpr bool is_pair(DType type) {
  return type == DType::f16x2 || type == DType::bf16x2;
}

/// These can be moved, converted and fed to tensor cores, but have no arithmetic.
constexpr bool is_storage_only(DType type) {
  return type == DType::e4m3 || type == DType::e5m2 || type == DType::tf32;
}

std::string_view name_of(DType type);
std::optional<DType> parse_dtype(std::string_view name);

/// The bits of `value` as a `type`, by the conversion rules of docs/reference/semantics.md.
u64 encode(DType type, f64 value);
f64 decode(DType type, u64 bits);

/// A float that C++20 lacks, held as its bits.
template <DType Type, class Bits>
struct NarrowFloat {
  static constexpr DType dtype = Type;
  Bits bits = 0;

  NarrowFloat() = default;
  explicit NarrowFloat(f64 value) : bits(static_cast<Bits>(encode(Type, value))) {}
  explicit operator f32() const { return static_cast<f32>(decode(Type, bits)); }
  explicit operator f64() const { return decode(Type, bits); }
};

/// The 8-bit floats, IEEE half precision, bfloat16 and TensorFloat-32.
using e4m3 = NarrowFloat<DType::e4m3, u8>;
using e5m2 = NarrowFloat<DType::e5m2, u8>;
using f16 = NarrowFloat<DType::f16, u16>;
using bf16 = NarrowFloat<DType::bf16, u16>;
using tf32 = NarrowFloat<DType::tf32, u32>;

template <DType Type, class Half>
struct alignas(4) FloatPair {
  static constexpr DType dtype = Type;
  Half low;
  Half high;
};

using f16x2 = FloatPair<DType::f16x2, f16>;
using bf16x2 = FloatPair<DType::bf16x2, bf16>;

/// A C++ type that stands for a `DType`.
template <class T>
concept Scalar =
    (std::is_arithmetic_v<T> && sizeof(T) <= 8) || std::same_as<decltype(T::dtype), const DType>;

template <Scalar T>
constexpr DType dtype_of = [] {
  if constexpr (std::same_as<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::integral<T>) {
    const DType narrowest = std::is_signed_v<T> ? DType::i8 : DType::u8;
    return static_cast<DType>(static_cast<int>(narrowest) + std::countr_zero(sizeof(T)));
  } else if constexpr (std::floating_point<T>) {
    return sizeof(T) == 4 ? DType::f32 : DType::f64;
  } else {
    return T::dtype;
  }
}();

namespace detail {

template <std::size_t Bytes>
using UnsignedOfSize = std::conditional_t<
    Bytes == 1, u8, std::conditional_t<Bytes == 2, u16, std::conditional_t<Bytes == 4, u32, u64>>>;

}  // namespace detail

/// The bits of `value`, zero-extended.
template <Scalar T>
constexpr u64 to_bits(T value) {
  return std::bit_cast<detail::UnsignedOfSize<sizeof(T)>>(value);
}

template <Scalar T>
constexpr T from_bits(u64 bits) {
  return std::bit_cast<T>(static_cast<detail::UnsignedOfSize<sizeof(T)>>(bits));
}

/// Division that rounds up, for `a >= 0` and `b > 0`.
constexpr i64 ceil_div(i64 a, i64 b) {
  return a / b + (a % b > 0 ? 1 : 0);
}

}  // namespace cubist
