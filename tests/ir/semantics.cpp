#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <vector>

import cubist.ir;

using namespace cubist;
using namespace cubist::ir;

namespace {

constexpr f32 infinity = std::numeric_limits<f32>::infinity();
constexpr f32 not_a_number = std::numeric_limits<f32>::quiet_NaN();

template <class T>
T apply(Opcode opcode, T a, T b = {}, T c = {}) {
  const Arithmetic arithmetic{.opcode = opcode, .operand = dtype_of<T>, .result = dtype_of<T>};
  return from_bits<T>(evaluate(arithmetic, to_bits(a), to_bits(b), to_bits(c)));
}

u64 on_bits(Opcode opcode, DType type, u64 a, u64 b = 0, u64 c = 0) {
  return evaluate({.opcode = opcode, .operand = type, .result = type}, a, b, c);
}

template <class To, class From>
To cast(From x) {
  const Arithmetic arithmetic{
      .opcode = Opcode::convert, .operand = dtype_of<From>, .result = dtype_of<To>};
  return from_bits<To>(evaluate(arithmetic, to_bits(x)));
}

f32 math(MathFunction function, f32 x, f32 y = 0) {
  return from_bits<f32>(
      evaluate({Opcode::math, DType::f32, DType::f32, function}, to_bits(x), to_bits(y)));
}

/// What an 8-bit operation gives, worked out in plain `int`.
std::optional<int> wide_result(Opcode opcode, int a, int b, int low, int high) {
  const int count = b & 0xFF;
  switch (opcode) {
    case Opcode::add:
      return a + b;
    case Opcode::subtract:
      return a - b;
    case Opcode::multiply:
      return a * b;
    case Opcode::divide:
      return b == 0 ? 0 : a / b;
    case Opcode::remainder:
      return b == 0 ? a : a % b;
    case Opcode::min:
      return std::min(a, b);
    case Opcode::max:
      return std::max(a, b);
    case Opcode::multiply_high:
      return a * b >> 8;
    case Opcode::add_saturate:
      return std::clamp(a + b, low, high);
    case Opcode::subtract_saturate:
      return std::clamp(a - b, low, high);
    case Opcode::shift_left:
      return a * (1 << std::min(count, 8));
    case Opcode::shift_right:
      return a >> std::min(count, 8);
    case Opcode::less:
      return a < b ? 1 : 0;
    case Opcode::less_equal:
      return a <= b ? 1 : 0;
    default:
      return std::nullopt;
  }
}

int count_wrong_bytes(Opcode opcode, DType type, int low) {
  int wrong = 0;
  for (int a = low; a < low + 256; ++a) {
    for (int b = low; b < low + 256; ++b) {
      const auto expected = wide_result(opcode, a, b, low, low + 255);
      if (!expected) {
        return 0;
      }
      wrong += on_bits(opcode, type, a & 0xFF, b & 0xFF) != static_cast<u8>(*expected) ? 1 : 0;
    }
  }
  return wrong;
}

struct Format {
  DType type;
  int fraction_bits;
  int bias;
  u64 largest;

  [[nodiscard]] f64 value(u64 code) const {
    const auto exponent = static_cast<int>(code >> fraction_bits);
    const f64 fraction = std::ldexp(static_cast<f64>(code % (1U << fraction_bits)), -fraction_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }

  /// Whether a code, and the numbers around its midpoint with the next, convert as they should.
  [[nodiscard]] bool is_right_at(u64 code) const {
    const auto middle = static_cast<f32>((value(code) + value(code + 1)) / 2);
    const u64 sign = u64{1} << ((8 * size_of(type)) - 1);
    return decode(type, code) == value(code) && decode(type, code | sign) == -value(code) &&
           encode(type, value(code)) == code && encode(type, -value(code)) == (code | sign) &&
           encode(type, std::nextafter(middle, 0.0F)) == code &&
           encode(type, middle) == code + (code % 2) &&
           encode(type, std::nextafter(middle, infinity)) == code + 1;
  }
};

}  // namespace

TEST_CASE("8-bit arithmetic agrees with wide arithmetic on every pair of operands") {
  for (int code = 0; is_arithmetic(static_cast<Opcode>(code)); ++code) {
    const auto opcode = static_cast<Opcode>(code);
    INFO(std::string(info(opcode).name));
    CHECK(count_wrong_bytes(opcode, DType::i8, -128) == 0);
    CHECK(count_wrong_bytes(opcode, DType::u8, 0) == 0);
  }
}

TEST_CASE("wide integers are defined where C++ is not") {
  constexpr i64 lowest = std::numeric_limits<i64>::min();
  constexpr i64 highest = std::numeric_limits<i64>::max();
  CHECK(apply<i32>(Opcode::remainder, -5, 3) == -2);
  CHECK(apply<i64>(Opcode::divide, lowest, -1) == lowest);
  CHECK(apply<i64>(Opcode::remainder, lowest, -1) == 0);
  CHECK(apply<u64>(Opcode::divide, 7, 0) == 0);
  CHECK(apply<u64>(Opcode::remainder, 7, 0) == 7);
  CHECK(apply<i64>(Opcode::abs, lowest) == lowest);
  CHECK(apply<i64>(Opcode::add_saturate, highest, 1) == highest);
  CHECK(apply<i64>(Opcode::subtract_saturate, 0, lowest) == highest);
  CHECK(apply<i64>(Opcode::shift_left, 1, 64) == 0);
  CHECK(apply<i64>(Opcode::shift_right, -8, -1) == -1);
  CHECK(apply<u64>(Opcode::shift_right, 8, u64{1} << 32) == 0);
  CHECK(apply<u64>(Opcode::multiply_high, ~u64{0}, ~u64{0}) == ~u64{1});
  CHECK(apply<i64>(Opcode::multiply_high, lowest, lowest) == i64{1} << 62);
  CHECK(apply<i64>(Opcode::multiply_high, -3, 5) == -1);
  CHECK(evaluate(ExpressionKind::divide, lowest, -1) == lowest);
  CHECK(evaluate(ExpressionKind::remainder, 9, 0) == 9);
}

TEST_CASE("stray high bits, as in a warp's idle lanes, do not make a division trap") {
  CHECK(on_bits(Opcode::divide, DType::u8, 7, 0x100) == 0);
  CHECK(on_bits(Opcode::remainder, DType::i32, 0x8000'0000, ~u64{0}) == 0);
}

TEST_CASE("bit operations work at their operand's width") {
  CHECK(apply<i16>(Opcode::leading_zeros, 0) == 16);
  CHECK(apply<i16>(Opcode::leading_zeros, -1) == 0);
  CHECK(apply<i16>(Opcode::popcount, -1) == 16);
  CHECK(apply<u16>(Opcode::bit_reverse, 0x0013) == 0xC800);
  CHECK(apply<u32>(Opcode::byte_permute, 0x4433'2211, 0x8877'6655, 0xABCD'F840) == 0xFF00'5511);
  CHECK(on_bits(Opcode::bit_not, DType::boolean, 1) == 0);
}

TEST_CASE("every narrow float converts exactly, and every midpoint rounds to even") {
  for (const Format& format :
       {Format{DType::e4m3, 3, 7, 0x7E}, Format{DType::e5m2, 2, 15, 0x7B},
        Format{DType::f16, 10, 15, 0x7BFF}, Format{DType::bf16, 7, 127, 0x7F7F}}) {
    u64 code = 0;
    while (code < format.largest && format.is_right_at(code)) {
      ++code;
    }
    CHECK(code == format.largest);
    CHECK(std::isnan(decode(format.type, encode(format.type, not_a_number))));
  }
}

TEST_CASE("fp8 saturates, 16-bit floats overflow, and tf32 rounds ties away") {
  CHECK(cast<f32>(cast<e4m3>(infinity)) == 448);
  CHECK(cast<f32>(cast<e5m2>(-1e9F)) == -57344);
  CHECK(decode(DType::e5m2, 0x7C) == infinity);
  CHECK(cast<f16>(65519.0F).bits == 0x7BFF);
  CHECK(cast<f16>(65520.0F).bits == 0x7C00);
  CHECK(cast<bf16>(std::numeric_limits<f32>::max()).bits == 0x7F80);
  CHECK(cast<tf32>(from_bits<f32>(0xBF80'1000)).bits == 0xBF80'2000);
  CHECK(cast<tf32>(from_bits<f32>(0x3F80'0FFF)).bits == 0x3F80'0000);
  CHECK(std::isnan(cast<f32>(cast<tf32>(from_bits<f32>(0x7F80'0001)))));
  CHECK(to_bits(cast<f32>(from_bits<tf32>(0x3F80'0001))) == 0x3F80'0001);
}

TEST_CASE("conversions saturate, extend and round as written") {
  CHECK(cast<i32>(3e9F) == 2147483647);
  CHECK(cast<i8>(-200.0) == -128);
  CHECK(cast<u8>(-3.0F) == 0);
  CHECK(cast<i32>(-2.9F) == -2);
  CHECK(cast<i64>(not_a_number) == 0);
  CHECK(cast<u64>(infinity) == ~u64{0});
  CHECK(cast<u64>(i8{-1}) == ~u64{0});
  CHECK(cast<i64>(u8{255}) == 255);
  CHECK(cast<bool>(i32{256}));
  CHECK(cast<bool>(not_a_number));
  CHECK(cast<bool>(1e-300));
  CHECK_FALSE(cast<bool>(-0.0F));
  // Through f64, the first would lose its last bit and tie. The second ties in f32.
  CHECK(cast<f32>((i64{1} << 60) + (i64{1} << 36) + 1) == 0x1.000002p60F);
  CHECK(cast<f16>(1 + 0x1p-11 + 0x1p-40).bits == 0x3C00);
}

TEST_CASE("min and max keep NaN and order the zeros") {
  for (const Opcode opcode : {Opcode::min, Opcode::max}) {
    CHECK(std::isnan(apply(opcode, not_a_number, 1.0F)));
    CHECK(std::isnan(apply(opcode, 1.0F, not_a_number)));
    CHECK(std::signbit(apply(opcode, 0.0, -0.0)) == (opcode == Opcode::min));
    CHECK(std::signbit(apply(opcode, -0.0, 0.0)) == (opcode == Opcode::min));
  }
  CHECK(on_bits(Opcode::not_equal, DType::f16, 0x7E00, 0x7E00) == 1);
  CHECK(on_bits(Opcode::less_equal, DType::f16, 0x7E00, 0x7E00) == 0);
  CHECK(apply(Opcode::remainder, -5.5F, 2.0F) == -1.5F);
}

TEST_CASE("a 16-bit fma rounds once") {
  // Each product is a tie, which an addend too small for f32 to notice must break.
  CHECK(on_bits(Opcode::fma, DType::f16, 0x3C20, 0x3C10, 0) == 0x3C30);
  CHECK(on_bits(Opcode::fma, DType::f16, 0x3C20, 0x3C10, 1) == 0x3C31);
  CHECK(on_bits(Opcode::fma, DType::bf16, 0x3F88, 0x3F88, 0x0D80) == 0x3F91);
  CHECK(on_bits(Opcode::fma, DType::bf16, 0x3F88, 0x3F88, 0x8D80) == 0x3F90);
}

TEST_CASE("pairs work on each half") {
  CHECK(on_bits(Opcode::add, DType::f16x2, 0x4000'3C00, 0x4000'BC00) == 0x4400'0000);
  CHECK(on_bits(Opcode::negate, DType::bf16x2, 0x3F80'8000) == 0xBF80'0000);
  CHECK(evaluate({Opcode::pack, DType::f32, DType::bf16x2}, to_bits(1.0F), to_bits(-2.0F)) ==
        0xC000'3F80);
}

TEST_CASE("math functions round ties to even, and the fast ones flush subnormals") {
  CHECK(math(MathFunction::round, 2.5F) == 2);
  CHECK(math(MathFunction::pow, 2, 5) == 32);
  CHECK(math(MathFunction::exp2, -140) == 0x1p-140F);
  CHECK(math(MathFunction::fast_exp2, -140) == 0);
  CHECK(math(MathFunction::fast_log2, 0x1p-140F) == -infinity);
}

TEST_CASE("targets and dtypes are parsed from their names") {
  CHECK(parse_target("90a") == sm_90a);
  CHECK(parse_target("sm_120") == sm_120);
  CHECK_THROWS_WITH(parse_target("sm_90"),
                    "unknown target 'sm_90'; the targets are sm_80, sm_86, sm_89, sm_90a, sm_120");
  CHECK(parse_dtype("bf16") == DType::bf16);
  CHECK_FALSE(parse_dtype("float").has_value());
}
