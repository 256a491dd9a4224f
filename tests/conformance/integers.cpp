#include <algorithm>
#include <bit>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <limits>
#include <string>
#include <type_traits>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

using Wide = __int128;

template <class T>
std::vector<T> edge_values() {
  using Limits = std::numeric_limits<T>;
  const std::vector<Wide> values{0,
                                 1,
                                 2,
                                 3,
                                 7,
                                 -1,
                                 -5,
                                 100,
                                 8 * sizeof(T) - 1,
                                 8 * sizeof(T),
                                 Limits::min(),
                                 Limits::min() + 1,
                                 Limits::max(),
                                 Limits::max() / 2 + 1,
                                 0x0123456789ABCDEF,
                                 -0x7654321076543210};
  return tabulate<T>(16, [&](int i) { return values[i]; });
}

u64 reversed(u64 bits, int width) {
  u64 result = 0;
  for (int bit = 0; bit < width; ++bit) {
    result = result << 1 | (bits >> bit & 1);
  }
  return result;
}

}  // namespace

TEMPLATE_TEST_CASE("integer operations follow the written semantics on all pairs of edge values",
                   "", i8, i16, i32, i64, u8, u16, u32, u64) {
  using T = TestType;
  using Unsigned = std::make_unsigned_t<T>;
  using Product = std::conditional_t<std::is_signed_v<T>, Wide, unsigned __int128>;
  constexpr int width = 8 * sizeof(T);
  const std::vector<T> edges = edge_values<T>();
  const auto a = [&](int i) { return Wide{edges[i / 16]}; };
  const auto b = [&](int i) { return Wide{edges[i % 16]}; };
  const auto bits = [&](int i) { return static_cast<Unsigned>(a(i)); };
  const auto count = [&](int i) { return std::min<u64>(static_cast<Unsigned>(b(i)), width); };
  const auto product = [&](int i) {
    return static_cast<Product>(a(i)) * static_cast<Product>(b(i));
  };
  const auto saturated = [](Wide value) {
    return std::clamp<Wide>(value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
  };

  Sheet::run({}, {.threads = 256}, [&](Scope&, Sheet& t) {
    const auto x = t.input(tabulate<T>(256, a));
    const auto y = t.input(edges);
    t.expect(x + y, [&](int i) { return a(i) + b(i); });
    t.expect(x - y, [&](int i) { return a(i) - b(i); });
    t.expect(x * y, product);
    t.expect(abs(x) < 0, [&](int i) { return a(i) == -(Wide{1} << (width - 1)); });
    t.expect(cast<f64>(0 - x), [&](int i) { return static_cast<f64>(static_cast<T>(-a(i))); });
    t.expect(max(x, y) == x, [&](int i) { return a(i) >= b(i); });
    t.expect(select(x < y, x, y) != y, [&](int i) { return a(i) < b(i); });
    t.expect(x / y, [&](int i) { return b(i) == 0 ? 0 : a(i) / b(i); });
    t.expect(x % y, [&](int i) { return b(i) == 0 ? a(i) : a(i) % b(i); });
    t.expect(-x, [&](int i) { return -a(i); });
    t.expect(abs(x), [&](int i) { return std::max(a(i), -a(i)); });
    t.expect(min(x, y), [&](int i) { return std::min(a(i), b(i)); });
    t.expect(max(x, y), [&](int i) { return std::max(a(i), b(i)); });
    t.expect(clamp(x, 2, 7), [&](int i) { return std::clamp<Wide>(a(i), 2, 7); });
    t.expect(multiply_high(x, y), [&](int i) { return product(i) >> width; });
    t.expect(saturating_add(x, y), [&](int i) { return saturated(a(i) + b(i)); });
    t.expect(saturating_subtract(x, y), [&](int i) { return saturated(a(i) - b(i)); });

    t.expect(x & y, [&](int i) { return a(i) & b(i); });
    t.expect(x | y, [&](int i) { return a(i) | b(i); });
    t.expect(x ^ ~y, [&](int i) { return a(i) ^ ~b(i); });
    t.expect(x << y, [&](int i) { return a(i) << count(i); });
    t.expect(x >> y, [&](int i) { return a(i) >> count(i); });
    t.expect(popcount(x), [&](int i) { return std::popcount(bits(i)); });
    t.expect(leading_zeros(x), [&](int i) { return std::countl_zero(bits(i)); });
    t.expect(trailing_zeros(x), [&](int i) { return std::countr_zero(bits(i)); });
    t.expect(find_first_set(x), [&](int i) { return __builtin_ffsll(static_cast<i64>(a(i))); });
    t.expect(reverse_bits(x), [&](int i) { return reversed(bits(i), width); });
    t.expect(extract_bits(x, width - 5, 5), [&](int i) { return a(i) >> (width - 5); });
    t.expect(insert_bits(x, y, 2, 3), [&](int i) { return (a(i) & ~28) | (b(i) & 7) << 2; });

    t.expect(x == y, [&](int i) { return a(i) == b(i); });
    t.expect(x != y, [&](int i) { return a(i) != b(i); });
    t.expect(x < y, [&](int i) { return a(i) < b(i); });
    t.expect(x <= y, [&](int i) { return a(i) <= b(i); });
    t.expect(x > y, [&](int i) { return a(i) > b(i); });
    t.expect(3 >= y, [&](int i) { return 3 >= b(i); });

    t.expect(cast<bool>(x), a);
    t.expect(cast<i8>(x), a);
    t.expect(cast<u16>(x), a);
    t.expect(cast<i32>(x), a);
    t.expect(cast<u64>(x), a);
    t.expect(cast<f32>(x), [&](int i) { return static_cast<f32>(edges[i / 16]); });
    t.expect(cast<f64>(x), [&](int i) { return static_cast<f64>(edges[i / 16]); });
    t.expect(cast<bf16>(x),
             [&](int i) { return rounded(DType::bf16, static_cast<f32>(edges[i / 16])); });
  });
}

TEST_CASE("bools combine, compare, select and convert") {
  const auto a = [](int i) { return i % 2 == 1; };
  const auto b = [](int i) { return i % 4 >= 2; };
  Sheet::run({}, {}, [&](Scope&, Sheet& t) {
    const auto x = t.input(tabulate<bool>(4, a));
    const auto y = t.input(tabulate<bool>(4, b));
    t.expect(x & y, [&](int i) { return a(i) && b(i); });
    t.expect(x | !y, [&](int i) { return a(i) || !b(i); });
    t.expect(x ^ y, [&](int i) { return a(i) != b(i); });
    t.expect(x == y, [&](int i) { return a(i) == b(i); });
    t.expect(select(x, y, true), [&](int i) { return !a(i) || b(i); });
    t.expect(select(x, 2.5F, -1), [&](int i) { return a(i) ? 2.5 : -1; });
    t.expect(cast<i64>(x), a);
    t.expect(cast<f16>(x), a);
  });
}

TEST_CASE("bytes permute, and bit fields move at staged positions") {
  const auto word = [](int i) { return 0x9E3779B9U * (i + 1U); };
  const auto selector = [&](int i) { return word(i + 100) >> 16; };
  const auto permuted = [&](int i) {
    const u64 source = u64{~word(i)} << 32 | word(i);
    u32 result = 0;
    for (int place = 0; place < 4; ++place) {
      const u32 digit = selector(i) >> (4 * place) & 15;
      const u32 byte = source >> (8 * (digit & 7)) & 255;
      result |= (digit < 8 ? byte : byte / 128 * 255) << (8 * place);
    }
    return result;
  };
  Sheet::run({}, {}, [&](Scope& s, Sheet& t) {
    const auto x = t.input(tabulate<u32>(32, word));
    t.expect(permute_bytes(x, ~x, t.input(tabulate<u32>(32, selector))), permuted);

    const auto first = cast<u32>(s.lane() % 16);
    const auto count = cast<u32>(s.lane() / 2 + 1);
    const auto mask = [](int i) { return (1U << (i / 2 + 1)) - 1; };
    t.expect(extract_bits(x, first, count), [&](int i) { return word(i) >> (i % 16) & mask(i); });
    t.expect(insert_bits(x, ~0U, first, count),
             [&](int i) { return word(i) | mask(i) << (i % 16); });
    t.expect(cast<u64>(x) | 1ULL << 63, [&](int i) { return word(i) | 1ULL << 63; });
  });
}

TEST_CASE("4-bit integers unpack with and without their sign, and pack again") {
  const auto word = [](int i) { return 0x9E3779B9U * (i + 1U); };
  const auto nibble = [&](int i, int n) { return static_cast<int>(word(i) >> (4 * n) & 15); };
  Sheet::run({}, {}, [&](Scope&, Sheet& t) {
    const auto x = t.input(tabulate<u32>(32, word));
    t.expect(unpack_nibbles<u8>(x), nibble);
    t.expect(unpack_nibbles<i8>(x), [&](int i, int n) { return (nibble(i, n) ^ 8) - 8; });
    t.expect(pack_nibbles(unpack_nibbles<i8>(x)), word);
  });
}

TEST_CASE("a FastDivisor divides exactly, whether its divisor is static or given at launch") {
  const auto kernel = [](Scope& s, In<i32> x, Size divisor, Out<i32, 2> out) {
    s.grid(1, 8);
    const auto i = s.thread_index();
    const auto [quotient, remainder] = FastDivisor{divisor}.divide(x(i));
    out(0, i) = quotient;
    out(1, i) = remainder;
    out(2, i) = FastDivisor{7}.divide(x(i)).quotient;
  };
  constexpr int most = std::numeric_limits<i32>::max();
  const std::vector<i32> dividends{0, 1, 6, 7, 65535, 1 << 30, most - 1, most};
  const Executable divide = build({}, kernel);
  for (const int divisor : {1, 2, 3, 641, 65537, most - 1, most}) {
    const Tensor out = blank(DType::i32, {3, 8});
    divide(device().upload(dividends), divisor, out);
    check_elements(out.select(0, 0), [&](int i) { return dividends[i] / divisor; });
    check_elements(out.select(0, 1), [&](int i) { return dividends[i] % divisor; });
    check_elements(out.select(0, 2), [&](int i) { return dividends[i] / 7; });
  }
}

TEMPLATE_TEST_CASE("no instruction that ptxas gets wrong reaches it", "", i8, u8, i16, u16, i32,
                   i64) {
  const auto kernel = [](Scope& s, In<TestType> x, Out<bool> y) {
    s.grid(1, 1);
    const Value<TestType> a = x(0);
    const Value<TestType> b = x(1);
    y(0) = max(a, 1) == 1;
    y(1) = select(a < b, a, b) == b;
    y(2) = max(cast<i32>(a), cast<i32>(b)) == cast<i32>(a);
    y(3) = abs(a) < b;
    y(4) = select(a < 0, 0 - a, a) < b;
    y(5) = ~b + 1 < a;
  };
  const std::string ptx = compile_to_cubin(expand(sm_90a, kernel), {.ptx = true}).ptx;
  for (const char* instruction : {"min.s16", "min.u16", "max.s16", "max.u16", "neg.s16", "abs.s"}) {
    CHECK(occurrences(ptx, instruction) == 0);
  }
}

TEST_CASE("a shifted literal keeps the type that its suffix gives it") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    const Value<u32> bit = 1U << s.lane();
    const Value<i64> wide = 1LL << (s.lane() + 20);
    t.expect(bit >> 31, [](int i) { return i == 31; });
    t.expect(wide, [](int i) { return i64{1} << (i + 20); });
    t.expect(0xFFFFFFFFU >> s.lane(), [](int i) { return 0xFFFFFFFFU >> i; });
  });
}

TEST_CASE("ceil_div is right at the top of its type") {
  Sheet::run({}, {}, [](Scope&, Sheet& t) {
    const auto check = [&]<class T>(T divisor) {
      constexpr T top = std::numeric_limits<T>::max();
      const std::vector<T> dividends{0, 1, divisor, static_cast<T>(top - 1), top};
      const auto expected = [&](int i) { return (Wide{dividends[i % 5]} + divisor - 1) / divisor; };
      t.expect(ceil_div(t.input(dividends), divisor), expected);
      t.expect(ceil_div(t.input(dividends), t.input<T>({divisor})), expected);
    };
    check(u8{16});
    check(i32{256});
    check(std::numeric_limits<i32>::max());
    check(u32{3});
    check(i64{1000});
  });
}
