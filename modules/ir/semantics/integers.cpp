module;
#include <algorithm>
#include <bit>
#include <limits>
#include <string>

module cubist.ir;

import :lanes;

namespace cubist::ir {
namespace {

u64 high_product(u64 a, u64 b) {
  constexpr u64 low = 0xFFFF'FFFF;
  const u64 first = ((a >> 32) * (b & low)) + ((a & low) * (b & low) >> 32);
  const u64 second = ((a & low) * (b >> 32)) + (first & low);
  return ((a >> 32) * (b >> 32)) + (first >> 32) + (second >> 32);
}

/// Each operation on the zero-extended bits of a `T`.
template <class T>
struct Integer {
  using Limits = std::numeric_limits<T>;
  static constexpr u64 width = 8 * sizeof(T);
  static constexpr u64 mask = ~u64{0} >> (64 - width);

  static T value(u64 a) { return from_bits<T>(a); }
  static bool is_negative(u64 a) { return Limits::is_signed && a >> (width - 1) != 0; }
  static bool is_minus_one(u64 a) { return Limits::is_signed && (a & mask) == mask; }
  static u64 extended(u64 a) { return is_negative(a) ? a | ~mask : a; }

  static u64 add(u64 a, u64 b) { return (a + b) & mask; }
  static u64 subtract(u64 a, u64 b) { return (a - b) & mask; }
  static u64 multiply(u64 a, u64 b) { return (a * b) & mask; }
  static u64 negate(u64 a) { return subtract(0, a); }
  static u64 abs(u64 a) { return is_negative(a) ? negate(a) : a; }
  static u64 min(u64 a, u64 b) { return value(a) < value(b) ? a : b; }
  static u64 max(u64 a, u64 b) { return value(a) < value(b) ? b : a; }
  static u64 less(u64 a, u64 b) { return value(a) < value(b) ? 1 : 0; }
  static u64 less_equal(u64 a, u64 b) { return value(a) <= value(b) ? 1 : 0; }

  static u64 divide(u64 a, u64 b) {
    if (value(b) == 0) {
      return 0;
    }
    return is_minus_one(b) ? negate(a) : to_bits(static_cast<T>(value(a) / value(b)));
  }

  static u64 remainder(u64 a, u64 b) {
    if (value(b) == 0) {
      return a;
    }
    return is_minus_one(b) ? 0 : to_bits(static_cast<T>(value(a) % value(b)));
  }

  static u64 multiply_high(u64 a, u64 b) {
    if constexpr (width < 64) {
      return (extended(a) * extended(b)) >> width & mask;
    } else {
      return high_product(a, b) - (is_negative(a) ? b : 0) - (is_negative(b) ? a : 0);
    }
  }

  /// A result that should have moved down from `a` and went up has wrapped, and the reverse.
  static u64 saturated(u64 a, u64 wrapped, bool moves_down) {
    if (moves_down) {
      return value(wrapped) > value(a) ? to_bits(Limits::min()) : wrapped;
    }
    return value(wrapped) < value(a) ? to_bits(Limits::max()) : wrapped;
  }
  static u64 add_saturate(u64 a, u64 b) { return saturated(a, add(a, b), is_negative(b)); }
  static u64 subtract_saturate(u64 a, u64 b) {
    return saturated(a, subtract(a, b), !is_negative(b));
  }

  static u64 shift_left(u64 a, u64 count) { return count < width ? a << count & mask : 0; }
  static u64 shift_right(u64 a, u64 count) {
    const u64 fill = is_negative(a) ? mask : 0;
    return count < width ? (a ^ fill) >> count ^ fill : fill;
  }

  static u64 leading_zeros(u64 a) { return width - static_cast<u64>(std::bit_width(a)); }
  static u64 bit_reverse(u64 a) {
    u64 reversed = 0;
    for (u64 bit = 0; bit < width; ++bit) {
      reversed = reversed << 1 | (a >> bit & 1);
    }
    return reversed;
  }
};

template <class T>
void evaluate_as(Opcode opcode, const Lanes& lanes) {
  using I = Integer<T>;
  switch (opcode) {
    case Opcode::add:
      lanes.map<I::add>();
      break;
    case Opcode::subtract:
      lanes.map<I::subtract>();
      break;
    case Opcode::multiply:
      lanes.map<I::multiply>();
      break;
    case Opcode::divide:
      lanes.map<I::divide>();
      break;
    case Opcode::remainder:
      lanes.map<I::remainder>();
      break;
    case Opcode::min:
      lanes.map<I::min>();
      break;
    case Opcode::max:
      lanes.map<I::max>();
      break;
    case Opcode::negate:
      lanes.map<I::negate>();
      break;
    case Opcode::abs:
      lanes.map<I::abs>();
      break;
    case Opcode::multiply_high:
      lanes.map<I::multiply_high>();
      break;
    case Opcode::add_saturate:
      lanes.map<I::add_saturate>();
      break;
    case Opcode::subtract_saturate:
      lanes.map<I::subtract_saturate>();
      break;
    case Opcode::shift_left:
      lanes.map<I::shift_left>();
      break;
    case Opcode::shift_right:
      lanes.map<I::shift_right>();
      break;
    case Opcode::leading_zeros:
      lanes.map<I::leading_zeros>();
      break;
    case Opcode::bit_reverse:
      lanes.map<I::bit_reverse>();
      break;
    case Opcode::less:
      lanes.map<I::less>();
      break;
    case Opcode::less_equal:
      lanes.map<I::less_equal>();
      break;
    default:
      throw InternalError(detail::concat(info(opcode).name, " has no meaning on integers"));
  }
}

void evaluate_by_type(Opcode opcode, DType type, const Lanes& lanes) {
  switch (type) {
    case DType::i8:
      evaluate_as<i8>(opcode, lanes);
      break;
    case DType::i16:
      evaluate_as<i16>(opcode, lanes);
      break;
    case DType::i32:
      evaluate_as<i32>(opcode, lanes);
      break;
    case DType::i64:
      evaluate_as<i64>(opcode, lanes);
      break;
    case DType::u8:
      evaluate_as<u8>(opcode, lanes);
      break;
    case DType::u16:
      evaluate_as<u16>(opcode, lanes);
      break;
    case DType::u32:
      evaluate_as<u32>(opcode, lanes);
      break;
    case DType::u64:
      evaluate_as<u64>(opcode, lanes);
      break;
    default:
      throw InternalError(detail::concat(info(opcode).name, " has no meaning on ", name_of(type)));
  }
}

}  // namespace

void evaluate_integer(Opcode opcode, DType type, const Lanes& lanes) {
  switch (opcode) {
    case Opcode::bit_and:
      lanes.map([](u64 a, u64 b) { return a & b; });
      break;
    case Opcode::bit_or:
      lanes.map([](u64 a, u64 b) { return a | b; });
      break;
    case Opcode::bit_xor:
      lanes.map([](u64 a, u64 b) { return a ^ b; });
      break;
    case Opcode::bit_not:
      lanes.map([ones = wrap_to(type, -1)](u64 a) { return a ^ ones; });
      break;
    case Opcode::popcount:
      lanes.map([](u64 a) { return static_cast<u64>(std::popcount(a)); });
      break;
    case Opcode::equal:
      lanes.map([](u64 a, u64 b) { return to_bits(a == b); });
      break;
    case Opcode::not_equal:
      lanes.map([](u64 a, u64 b) { return to_bits(a != b); });
      break;
    default:
      evaluate_by_type(opcode, type, lanes);
  }
}

i64 evaluate(ExpressionKind kind, i64 left, i64 right) {
  using I = Integer<i64>;
  const u64 a = to_bits(left);
  const u64 b = to_bits(right);
  switch (kind) {
    case ExpressionKind::add:
      return I::value(I::add(a, b));
    case ExpressionKind::subtract:
      return I::value(I::subtract(a, b));
    case ExpressionKind::multiply:
      return I::value(I::multiply(a, b));
    case ExpressionKind::divide:
      return I::value(I::divide(a, b));
    case ExpressionKind::remainder:
      return I::value(I::remainder(a, b));
    case ExpressionKind::min:
      return std::min(left, right);
    case ExpressionKind::max:
      return std::max(left, right);
    case ExpressionKind::equal:
      return left == right ? 1 : 0;
    case ExpressionKind::less_equal:
      return left <= right ? 1 : 0;
    default:
      throw InternalError("evaluate: the expression is not binary");
  }
}

}  // namespace cubist::ir
