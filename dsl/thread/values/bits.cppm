// Work on the bits of integers.
module;
#include <concepts>
#include <type_traits>
#include <vector>

export module cubist.thread:bits;

import cubist.ir;
import :bundle;
import :call_site;
import :functions;
import :handle;
import :line;
import :size;
import :staged;
import :value;

export namespace cubist {

template <Staged X>
auto popcount(const X& x, Here here = {}) {
  return detail::integer_arithmetic(ir::Opcode::popcount, here, x);
}

template <Staged X>
auto leading_zeros(const X& x, Here here = {}) {
  return detail::integer_arithmetic(ir::Opcode::leading_zeros, here, x);
}

template <Staged X>
auto reverse_bits(const X& x, Here here = {}) {
  return detail::integer_arithmetic(ir::Opcode::bit_reverse, here, x);
}

template <Staged X>
auto trailing_zeros(const X& x, Here here = {}) {
  return leading_zeros(reverse_bits(x, here), here);
}

/// One more than the position of the lowest set bit, or 0 if there is none.
template <Staged X>
auto find_first_set(const X& x, Here here = {}) {
  const CallSite site{here};
  return select(x == 0, 0, trailing_zeros(x) + 1);
}

/// Each of the selector's four low nibbles picks one of the eight bytes of `high:low`; its top bit
/// asks for that byte's sign instead.
inline Value<u32> permute_bytes(const Value<u32>& low, const Value<u32>& high,
                                const Value<u32>& selector, Here here = {}) {
  return detail::arithmetic(ir::Opcode::byte_permute, here, low, high, selector);
}

/// `count` bits from position `first`, sign-extended if `x` is signed. The field lies within `x`.
template <Staged X, class First, class Count>
auto extract_bits(const X& x, const First& first, const Count& count, Here here = {}) {
  const CallSite site{here};
  constexpr int width = 8 * sizeof(ElementOf<X>);
  const Value<ElementOf<X>> unused = width - Value<ElementOf<X>>{count};
  return (x << (unused - first)) >> unused;
}

/// `x` with `count` bits from position `first` replaced by the low bits of `field`.
template <Staged X, class Field, class First, class Count>
auto insert_bits(const X& x, const Field& field, const First& first, const Count& count,
                 Here here = {}) {
  const CallSite site{here};
  const Value<ElementOf<X>> one = 1;
  const auto mask = ((one << count) - 1) << first;
  return (x & ~mask) | ((field * (one << first)) & mask);
}

/// The eight 4-bit integers of a word, lowest first. `T` is i8 for signed ones, or u8.
template <class T>
  requires std::same_as<T, i8> || std::same_as<T, u8>
Line<T, 8> unpack_nibbles(const Value<u32>& word, Here here = {}) {
  const CallSite site{here};
  const auto bits = cast<std::conditional_t<std::is_signed_v<T>, i32, u32>>(word);
  const auto nibble = [&](int i) { return cast<T>(extract_bits(bits, 4 * i, 4)); };
  return Line<T, 8>::generate(nibble);
}

/// The low four bits of each element, lowest first.
template <Integer T>
Value<u32> pack_nibbles(const Line<T, 8>& line, Here here = {}) {
  const CallSite site{here};
  Value<u32> word = 0;
  for (int i = 0; i < 8; ++i) {
    word = word | ((cast<u32>(line[i]) & 15) << (4 * i));
  }
  return word;
}

/// Divides by a size with one multiplication, whose constant the host works out at launch.
class FastDivisor : public detail::Handle<FastDivisor> {
 public:
  FastDivisor(const FastDivisor&) = default;
  using detail::Handle<FastDivisor>::operator=;

  /// The divisor lies between 1 and 2^31 - 1.
  explicit FastDivisor(const Size& divisor, Here here = {});

  struct Result {
    Value<i32> quotient;
    Value<i32> remainder;
  };

  /// For a dividend that is not negative.
  [[nodiscard]] Result divide(const Value<i32>& dividend, Here here = {}) const;

 private:
  friend detail::Handle<FastDivisor>;
  FastDivisor& operator=(const FastDivisor&) && = default;  // a temporary cannot be assigned to

  Size divisor_;
};

}  // namespace cubist
