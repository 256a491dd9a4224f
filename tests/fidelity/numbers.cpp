// Inputs that expose how tensor cores round.
module;
#include <algorithm>
#include <cmath>
#include <vector>

module fidelity.probes;

namespace fidelity {
namespace {

struct Exponents {
  int lowest;  ///< of a normal number
  int highest;
};

Exponents exponents_of(DType type) {
  if (type == DType::e4m3) {
    return {.lowest = -6, .highest = 8};
  }
  if (type == DType::f16 || type == DType::e5m2) {
    return {.lowest = -14, .highest = 15};
  }
  return {.lowest = -126, .highest = 127};
}

/// Around which products underflow f32, or both factors are subnormal if the type is too narrow.
int tiny_exponent(DType type) {
  return std::max(exponents_of(type).lowest - 1, -68);
}

/// A tf32 keeps its low 13 bits, to show what the hardware does with them.
u64 bits_of(DType type, f64 value) {
  return encode(type == DType::tf32 ? DType::f32 : type, value);
}

u64 sign_bit(DType type) {
  return u64{1} << (8U * size_of(type) - 1);
}

u64 draw_wide(Random& random, DType type) {
  const int spread = std::min(exponents_of(type).highest - 3, 16);
  return bits_of(type, random.normal(random.between(-spread, spread)));
}

/// Infinities, NaNs, zeros of both signs, and numbers whose products overflow f32.
u64 draw_extreme(Random& random, DType type) {
  const u64 sign = random.one_in(2) ? sign_bit(type) : 0;
  if (random.one_in(150)) {
    return sign | (sign_bit(type) - 1);
  }
  if (random.one_in(50)) {
    return sign | (type == DType::e5m2 ? 0x7CU : bits_of(type, HUGE_VAL));
  }
  const int exponent = type == DType::f32 ? 125 : std::min(exponents_of(type).highest - 3, 63);
  return random.one_in(4) ? sign : bits_of(type, random.normal(exponent));
}

u64 draw_element(Random& random, Numbers numbers, DType type, Side side) {
  if (is_integer(type)) {
    return random.bits();
  }
  switch (numbers) {
    case Numbers::integers:
      return bits_of(type, random.between(-7, 7));
    case Numbers::normal:
    case Numbers::cancelling:
      return bits_of(type, random.normal());
    case Numbers::wide:
      return draw_wide(random, type);
    case Numbers::sparse:
      // Few products, so that each one's rounding shows; at times none, for the sign of zero.
      return side == Side::a && !random.one_in(8) ? sign_bit(type) : draw_wide(random, type);
    case Numbers::subnormal:
      return bits_of(type, random.normal(side == Side::a ? exponents_of(type).lowest - 1 : 0));
    case Numbers::tiny:
      return bits_of(type, random.normal(tiny_exponent(type) - random.between(0, 3)));
    case Numbers::extreme:
      return draw_extreme(random, type);
  }
  return 0;
}

}  // namespace

std::vector<u64> draw_operand(Random& random, Numbers numbers, DType type, Side side, int count) {
  std::vector<u64> elements(count);
  for (u64& element : elements) {
    element = draw_element(random, numbers, type, side);
  }
  if (numbers == Numbers::cancelling) {
    // The two halves of K cancel, but for one small product in each.
    const int half = count / 2;
    for (int k = 0; k < half; ++k) {
      elements[half + k] = elements[k] ^ (side == Side::a ? sign_bit(type) : 0);
    }
    for (const int k : {0, half}) {
      elements[k] = bits_of(type, random.normal(size_of(type) == 1 ? -4 : -8));
    }
  }
  return elements;
}

u64 draw_accumulator(Random& random, Numbers numbers, DType a, DType b) {
  if (is_integer(a)) {
    // Near the ends of i32, to show whether sums wrap.
    return 0x80000000U + static_cast<u32>(random.between(-200'000, 200'000));
  }
  switch (numbers) {
    case Numbers::normal:
      return bits_of(DType::f32, random.normal(3));
    case Numbers::sparse:
      return random.one_in(2) ? sign_bit(DType::f32) : draw_wide(random, DType::f32);
    case Numbers::cancelling:
      return bits_of(DType::f32, random.normal(-12));
    case Numbers::subnormal:
      return bits_of(DType::f32, random.normal(exponents_of(a).lowest - 1));
    case Numbers::tiny:
      return random.one_in(2)
                 ? 0
                 : bits_of(DType::f32, random.normal(tiny_exponent(a) + tiny_exponent(b)));
    default:
      return draw_element(random, numbers, DType::f32, Side::a);
  }
}

}  // namespace fidelity
