module;
#include <cmath>
#include <limits>
#include <string>

module cubist.ir;

import :lanes;

namespace cubist::ir {
namespace {

/// `a * b + c` in f32, rounded to odd, so that a second rounding to 16 bits is still correct.
f32 fma_to_odd(f32 a, f32 b, f32 c) {
  const f64 product = static_cast<f64>(a) * b;
  const f64 sum = product + c;
  const f64 part_of_c = sum - product;
  const f64 sum_error = (product - (sum - part_of_c)) + (c - part_of_c);
  const auto nearest = static_cast<f32>(sum);
  const f64 error = (sum - nearest) + sum_error;
  if (!std::isfinite(nearest) || error == 0 || (to_bits(nearest) & 1) != 0) {
    return nearest;
  }
  constexpr f32 infinity = std::numeric_limits<f32>::infinity();
  return std::nextafter(nearest, error > 0 ? infinity : -infinity);
}

/// f32 or f64.
template <class T>
struct Native {
  static T value(u64 a) { return from_bits<T>(a); }
  static u64 bits(T x) { return to_bits(x); }
  static T fused(T a, T b, T c) { return std::fma(a, b, c); }
};

/// f16 or bf16.
template <DType Type>
struct Half {
  static f32 value(u64 a) { return static_cast<f32>(decode(Type, a)); }
  static u64 bits(f32 x) { return encode(Type, x); }
  static f32 fused(f32 a, f32 b, f32 c) { return fma_to_odd(a, b, c); }
};

/// Each operation on the bits of a format.
template <class F>
struct Float {
  static u64 add(u64 a, u64 b) { return F::bits(F::value(a) + F::value(b)); }
  static u64 subtract(u64 a, u64 b) { return F::bits(F::value(a) - F::value(b)); }
  static u64 multiply(u64 a, u64 b) { return F::bits(F::value(a) * F::value(b)); }
  static u64 divide(u64 a, u64 b) { return F::bits(F::value(a) / F::value(b)); }
  static u64 remainder(u64 a, u64 b) { return F::bits(std::fmod(F::value(a), F::value(b))); }
  static u64 negate(u64 a) { return F::bits(-F::value(a)); }
  static u64 abs(u64 a) { return F::bits(std::fabs(F::value(a))); }
  static u64 fma(u64 a, u64 b, u64 c) {
    return F::bits(F::fused(F::value(a), F::value(b), F::value(c)));
  }

  static u64 equal(u64 a, u64 b) { return to_bits(F::value(a) == F::value(b)); }
  static u64 not_equal(u64 a, u64 b) { return to_bits(F::value(a) != F::value(b)); }
  static u64 less(u64 a, u64 b) { return to_bits(F::value(a) < F::value(b)); }
  static u64 less_equal(u64 a, u64 b) { return to_bits(F::value(a) <= F::value(b)); }

  // Equal numbers differ at most in the sign of a zero, which `|` keeps and `&` drops.
  static u64 min(u64 a, u64 b) {
    if (F::value(a) == F::value(b)) {
      return a | b;
    }
    return std::isnan(F::value(a)) || F::value(a) < F::value(b) ? a : b;
  }
  static u64 max(u64 a, u64 b) {
    if (F::value(a) == F::value(b)) {
      return a & b;
    }
    return std::isnan(F::value(a)) || F::value(a) > F::value(b) ? a : b;
  }
};

template <auto Function>
void map_halves_or_whole(DType type, const Lanes& lanes) {
  if (is_pair(type)) {
    lanes.map([](auto... pairs) -> decltype(Function(pairs...)) {
      return Function((pairs >> 16)...) << 16 | Function((pairs & 0xFFFF)...);
    });
  } else {
    lanes.map<Function>();
  }
}

template <class Format>
void evaluate_as(Opcode opcode, DType type, const Lanes& lanes) {
  using F = Float<Format>;
  switch (opcode) {
    case Opcode::add:
      map_halves_or_whole<F::add>(type, lanes);
      break;
    case Opcode::subtract:
      map_halves_or_whole<F::subtract>(type, lanes);
      break;
    case Opcode::multiply:
      map_halves_or_whole<F::multiply>(type, lanes);
      break;
    case Opcode::min:
      map_halves_or_whole<F::min>(type, lanes);
      break;
    case Opcode::max:
      map_halves_or_whole<F::max>(type, lanes);
      break;
    case Opcode::negate:
      map_halves_or_whole<F::negate>(type, lanes);
      break;
    case Opcode::abs:
      map_halves_or_whole<F::abs>(type, lanes);
      break;
    case Opcode::fma:
      map_halves_or_whole<F::fma>(type, lanes);
      break;
    case Opcode::divide:
      lanes.map<F::divide>();
      break;
    case Opcode::remainder:
      lanes.map<F::remainder>();
      break;
    case Opcode::equal:
      lanes.map<F::equal>();
      break;
    case Opcode::not_equal:
      lanes.map<F::not_equal>();
      break;
    case Opcode::less:
      lanes.map<F::less>();
      break;
    case Opcode::less_equal:
      lanes.map<F::less_equal>();
      break;
    default:
      throw InternalError(detail::concat(info(opcode).name, " has no meaning on floats"));
  }
}

}  // namespace

void evaluate_float(Opcode opcode, DType type, const Lanes& lanes) {
  switch (is_pair(type) ? half_of(type) : type) {
    case DType::f16:
      evaluate_as<Half<DType::f16>>(opcode, type, lanes);
      break;
    case DType::bf16:
      evaluate_as<Half<DType::bf16>>(opcode, type, lanes);
      break;
    case DType::f32:
      evaluate_as<Native<f32>>(opcode, type, lanes);
      break;
    case DType::f64:
      evaluate_as<Native<f64>>(opcode, type, lanes);
      break;
    default:
      throw InternalError(detail::concat(name_of(type), " has no arithmetic"));
  }
}

}  // namespace cubist::ir
