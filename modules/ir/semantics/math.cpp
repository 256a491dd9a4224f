// The math functions, computed in f64. Rounding that to f32 keeps the exact ones exact.
module;
#include <array>
#include <cmath>
#include <cstddef>
#include <string_view>

module cubist.ir;

import :lanes;

namespace cubist::ir {
namespace {

struct Definition {
  MathFunction function;
  std::string_view name;
  f64 (*unary)(f64) = nullptr;
  f64 (*binary)(f64, f64) = nullptr;
};

constexpr std::array<Definition, index(MathFunction::fast_tanh) + 1> definitions{{
    {MathFunction::sqrt, "sqrt", [](f64 x) { return std::sqrt(x); }},
    {MathFunction::floor, "floor", [](f64 x) { return std::floor(x); }},
    {MathFunction::ceil, "ceil", [](f64 x) { return std::ceil(x); }},
    {MathFunction::trunc, "trunc", [](f64 x) { return std::trunc(x); }},
    {MathFunction::round, "round", [](f64 x) { return std::nearbyint(x); }},
    {MathFunction::rsqrt, "rsqrt", [](f64 x) { return 1 / std::sqrt(x); }},
    {MathFunction::exp, "exp", [](f64 x) { return std::exp(x); }},
    {MathFunction::exp2, "exp2", [](f64 x) { return std::exp2(x); }},
    {MathFunction::expm1, "expm1", [](f64 x) { return std::expm1(x); }},
    {MathFunction::log, "log", [](f64 x) { return std::log(x); }},
    {MathFunction::log2, "log2", [](f64 x) { return std::log2(x); }},
    {MathFunction::log1p, "log1p", [](f64 x) { return std::log1p(x); }},
    {MathFunction::sin, "sin", [](f64 x) { return std::sin(x); }},
    {MathFunction::cos, "cos", [](f64 x) { return std::cos(x); }},
    {MathFunction::tan, "tan", [](f64 x) { return std::tan(x); }},
    {MathFunction::asin, "asin", [](f64 x) { return std::asin(x); }},
    {MathFunction::acos, "acos", [](f64 x) { return std::acos(x); }},
    {MathFunction::atan, "atan", [](f64 x) { return std::atan(x); }},
    {MathFunction::sinh, "sinh", [](f64 x) { return std::sinh(x); }},
    {MathFunction::cosh, "cosh", [](f64 x) { return std::cosh(x); }},
    {MathFunction::tanh, "tanh", [](f64 x) { return std::tanh(x); }},
    {MathFunction::asinh, "asinh", [](f64 x) { return std::asinh(x); }},
    {MathFunction::acosh, "acosh", [](f64 x) { return std::acosh(x); }},
    {MathFunction::atanh, "atanh", [](f64 x) { return std::atanh(x); }},
    {MathFunction::erf, "erf", [](f64 x) { return std::erf(x); }},
    {MathFunction::pow, "pow", nullptr, [](f64 x, f64 y) { return std::pow(x, y); }},
    {MathFunction::atan2, "atan2", nullptr, [](f64 x, f64 y) { return std::atan2(x, y); }},
    {MathFunction::hypot, "hypot", nullptr, [](f64 x, f64 y) { return std::hypot(x, y); }},
    {MathFunction::fast_exp2, "fast_exp2", [](f64 x) { return std::exp2(x); }},
    {MathFunction::fast_log2, "fast_log2", [](f64 x) { return std::log2(x); }},
    {MathFunction::fast_reciprocal, "fast_reciprocal", [](f64 x) { return 1 / x; }},
    {MathFunction::fast_rsqrt, "fast_rsqrt", [](f64 x) { return 1 / std::sqrt(x); }},
    {MathFunction::fast_sin, "fast_sin", [](f64 x) { return std::sin(x); }},
    {MathFunction::fast_cos, "fast_cos", [](f64 x) { return std::cos(x); }},
    {MathFunction::fast_tanh, "fast_tanh", [](f64 x) { return std::tanh(x); }},
}};

constexpr bool is_in_function_order() {
  for (std::size_t i = 0; i < definitions.size(); ++i) {
    if (index(definitions.at(i).function) != i) {
      return false;
    }
  }
  return true;
}
static_assert(is_in_function_order());

f32 flushed(f32 x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x;
}

}  // namespace

void evaluate_math(MathFunction function, DType type, const Lanes& lanes) {
  const Definition& definition = definitions.at(index(function));
  if (definition.binary != nullptr) {
    lanes.map([&](u64 a, u64 b) {
      return encode(type, definition.binary(decode(type, a), decode(type, b)));
    });
  } else if (function >= MathFunction::fast_exp2 && function != MathFunction::fast_tanh) {
    lanes.map([&](u64 a) {
      return to_bits(flushed(static_cast<f32>(definition.unary(flushed(from_bits<f32>(a))))));
    });
  } else {
    lanes.map([&](u64 a) { return encode(type, definition.unary(decode(type, a))); });
  }
}

std::string_view name_of(MathFunction function) {
  return definitions.at(index(function)).name;
}

}  // namespace cubist::ir
