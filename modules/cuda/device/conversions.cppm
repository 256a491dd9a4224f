// Conversions between element types, and pairs.
module;
#include <string>
#include <string_view>
#include <utility>

module cubist.cuda:conversions;

import cubist.ir;
import :code;
import :integers;
import :prelude;
import :text;

namespace cubist::cuda {

constexpr bool converts_fp8(const Target& target) {
  return target.compute_capability >= 89;
}

Code f16_to_f32(Prelude& prelude, const Code& value) {
  return prelude.compute("f32_from_f16", "cvt.f32.f16", DType::f32, {value});
}

Code fp8_to_f32(Prelude& prelude, const Code& value) {
  if (converts_fp8(prelude.target())) {
    return prelude({.name = concat("f32_from_", name_of(value.type)),
                    .ptx = concat("{ .reg .b32 pair; .reg .b16 low, high;\n  cvt.rn.f16x2.",
                                  name_of(value.type),
                                  "x2 pair, $a;\n  mov.b32 {low, high}, pair;\n"
                                  "  cvt.f32.f16 $result, low; }"),
                    .inputs = {{"a", value}},
                    .results = {DType::f32},
                    .motion = Motion::free});
  }
  const auto through_f16 = [&](std::string bits) {
    return Substitutions{
        {"half", f16_to_f32(prelude, identifier(std::move(bits), DType::f16)).text}};
  };
  if (value.type == DType::e5m2) {
    return prelude.function("f32_from", "HELPER f32 $name(e5m2 a) { return $half; }", DType::f32,
                            {value}, through_f16("a << 8"));
  }
  return prelude.function("f32_from", R"(
HELPER f32 $name(e4m3 a) {
  const f16 scaled = (a & 0x7f) == 0x7f ? 0x7fff : (a & 0x80) << 8 | (a & 0x7f) << 7;
  return $half * 256.0f;
})",
                          DType::f32, {value}, through_f16("scaled"));
}

/// A narrow float as an f32, which is exact; any other value as it is.
Code widened(Prelude& prelude, const Code& value) {
  switch (value.type) {
    case DType::e4m3:
    case DType::e5m2:
      return fp8_to_f32(prelude, value);
    case DType::f16:
      return f16_to_f32(prelude, value);
    case DType::bf16:
      return prelude.function("f32_from",
                              "HELPER f32 $name(bf16 a) { return bit_cast<f32>(u32(a) << 16); }",
                              DType::f32, {value});
    case DType::tf32:
      return reinterpret(DType::f32, value);
    default:
      return value;
  }
}

Code f32_to_fp8(Prelude& prelude, DType type, const Code& value) {
  if (converts_fp8(prelude.target())) {
    return prelude({.name = concat(name_of(type), "_from_f32"),
                    .ptx = concat("cvt.rn.satfinite.", name_of(type), "x2.f32 $result, 0.0, $a;"),
                    .inputs = {{"a", value}},
                    .results = {type},
                    .motion = Motion::free});
  }
  const bool e4m3 = type == DType::e4m3;
  const int fraction_bits = e4m3 ? 3 : 2;
  const int bias = e4m3 ? 7 : 15;
  return prelude.function(concat(name_of(type), "_from"), R"(
HELPER $R $name(f32 a) {
  const u32 sign = bit_cast<u32>(a) >> 24 & 0x80;
  const u32 bits = bit_cast<u32>(a) & 0x7fffffff;
  const f32 magnitude = bit_cast<f32>(bits);
  if (a != a) return 0x7f;
  if (magnitude >= $largest) return sign | $largestBits;
  // The sum rounds a subnormal to a whole number of steps.
  if (magnitude < $leastNormal) return sign | (bit_cast<u32>(magnitude + $rounder) & 0xf);
  const u32 rounded = bits + $belowHalf + (bits >> $dropped & 1);
  return sign | ((rounded >> $dropped) - $rebias);
})",
                          type, {value},
                          {{"R", storage_of(type)},
                           {"largest", e4m3 ? "448.0f" : "57344.0f"},
                           {"largestBits", e4m3 ? "0x7e" : "0x7b"},
                           {"leastNormal", concat("0x1p", 1 - bias, 'f')},
                           {"rounder", concat("0x1p", 24 - bias - fraction_bits, 'f')},
                           {"belowHalf", hex((u64{1} << (22 - fraction_bits)) - 1)},
                           {"dropped", concat(23 - fraction_bits)},
                           {"rebias", concat((127 - bias) << fraction_bits)}});
}

/// An f32, rounded to a narrow float.
Code rounded(Prelude& prelude, DType type, const Code& value) {
  if (type == DType::f16 || type == DType::bf16) {
    return prelude.compute(concat(name_of(type), "_from_f32"),
                           concat("cvt.rn.", name_of(type), ".f32"), type, {value});
  }
  if (type != DType::tf32) {
    return f32_to_fp8(prelude, type, value);
  }
  // Clearing the low bits must not turn a NaN into an infinity.
  return prelude.function("tf32_from", R"(
HELPER tf32 $name(f32 a) {
  tf32 result;
  PER_THREAD asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(result) : "f"(a));
  return a != a ? 0x7fffe000 : result & 0xffffe000;
})",
                          type, {value});
}

/// cvt saturates, but only from f32 to 32 bits does it turn a NaN into 0.
Code float_to_integer(Prelude& prelude, DType type, const Code& value) {
  const bool is_signed = is_signed_integer(type);
  const std::string mnemonic = concat("cvt.rzi.", is_signed ? 's' : 'u',
                                      size_of(type) == 8 ? 64 : 32, '.', name_of(value.type));
  const std::string stem = concat(name_of(type), "_from");
  if (size_of(type) == 4 && value.type == DType::f32) {
    return prelude.compute(stem + "_f32", mnemonic, type, {value});
  }
  const DType wide = size_of(type) == 8 ? DType::u64 : DType::u32;
  std::string clamped = "whole";
  if (size_of(type) < 4) {
    clamped =
        substitute(is_signed ? "i32(whole) < $min ? $min : i32(whole) > $max ? $max : i32(whole)"
                             : "whole > $max ? $max : whole",
                   {{"min", concat('-', largest(type) + 1)}, {"max", concat(largest(type))}});
  }
  return prelude.function(
      stem, "HELPER $R $name($T a) {\n  $W whole;\n$convert  return a != a ? 0 : $clamped;\n}",
      type, {value},
      {{"R", storage_of(type)},
       {"W", storage_of(wide)},
       {"convert",
        asm_statement(Motion::free, mnemonic + " %0, %1;", {asm_operand("=", wide, "whole")},
                      {asm_operand("", value.type, "a")})},
       {"clamped", clamped}});
}

Code converted(Prelude& prelude, DType type, const Code& value) {
  if (type == value.type) {
    return value;
  }
  Code source = widened(prelude, value);
  if (type == source.type) {
    return source;
  }
  if (is_narrow_integer(source.type) &&
      (type == DType::boolean || (is_integer(type) && size_of(type) > size_of(source.type)))) {
    return converted(prelude, type, in_32_bits(prelude, source));
  }
  if (type == DType::boolean) {
    return binary(source, "!=", Precedence::comparison, literal(source.type, 0));
  }
  if (is_native_float(type)) {
    return cast(type, with_sign(source));
  }
  if (is_float(type)) {
    const bool is_f32 = source.type == DType::f32;
    return rounded(prelude, type, is_f32 ? source : cast(DType::f32, with_sign(source)));
  }
  if (is_float(source.type)) {
    return float_to_integer(prelude, type, source);
  }
  if (is_integer(source.type) && size_of(type) == size_of(source.type)) {
    return reinterpret(type, source);
  }
  return cast(type, size_of(type) > size_of(source.type) ? with_sign(source) : source);
}

Code packed(Prelude& prelude, DType pair, const Code& low, const Code& high) {
  const bool converts = low.type == DType::f32;
  return prelude({.name = concat(name_of(pair), "_from_", name_of(low.type)),
                  .ptx = converts ? concat("cvt.rn.", name_of(pair), ".f32 $result, $high, $low;")
                                  : "mov.b32 $result, {$low, $high};",
                  .inputs = {{"low", low}, {"high", high}},
                  .results = {pair},
                  .motion = Motion::free});
}

Code half_of_pair(Prelude& prelude, bool high, const Code& pair) {
  const std::string name = high ? "high_half" : "low_half";
  prelude.define(
      name, concat("HELPER u16 ", name, "(u32 pair) { return pair", high ? " >> 16" : "", "; }"));
  return call(name, ir::half_of(pair.type), {pair});
}

}  // namespace cubist::cuda
