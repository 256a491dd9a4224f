// Wide and unsigned host integers beside narrower staged ones, against the same C++ on the host.
#include <algorithm>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <limits>
#include <type_traits>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

/// `T` for a host operand, and `Value<T>` for a staged one.
template <class T, class Operand>
using Like = std::conditional_t<Staged<Operand>, Value<T>, T>;

/// Runs `formula` on staged numbers and on host ones.
template <class T, class Formula>
void agree(Sheet& t, const Formula& formula, Here here = {}) {
  const std::vector<T> numbers{0, 1, 3, static_cast<T>(-7), 100'000, 1 << 30};
  const auto on_host = [&](int i) { return static_cast<i64>(formula(numbers[i % 6])); };
  t.expect(cast<i64>(formula(t.input(numbers))), on_host, {}, here);
}

/// The literal is a long, so for the largest x the host must wrap the product by hand.
template <class OnHost, class X>
auto times_hash_factor(X x) {
  if constexpr (Staged<X>) {
    return x * 2654435761;
  } else {
    return static_cast<OnHost>(x * 2654435761UL);
  }
}

}  // namespace

TEMPLATE_TEST_CASE("a wide or unsigned host operand gives C++'s result", "", i32, u32) {
  Sheet::run({}, {}, [](Scope&, Sheet& t) {
    using T = TestType;
    static constexpr i64 pitch = 2'000'000'000;
    agree<T>(t, [](auto x) { return 1LL * x * 100'000 >> 32; });
    agree<T>(t, [](auto x) { return 1ULL * x * x; });
    agree<T>(t, [](auto x) { return x * pitch + x; });
    agree<T>(t, [](auto x) { return x * pitch - x * 3L; });
    agree<T>(t, [](auto x) { return x * pitch % 1000; });
    agree<T>(t, [](auto x) { return x * sizeof(f32) / 3; });
    agree<T>(t, [](auto x) { return (0L + x + x) / 2; });
    agree<T>(t, [](auto x) { return (x | 1UL) << 40; });
    agree<T>(t, [](auto x) { return -(x * 4L) ^ ~(x & 255L); });
    agree<T>(t, [](auto x) { return x * 747796405U >> 28; });
    agree<T>(t, [](auto x) { return x + 0U + 1L; });
    agree<T>(t, [](auto x) { return x - 2U < 10U; });
    agree<T>(t, [](auto x) { return x - 5L < 0; });
    agree<T>(t, [](auto x) {
      auto offset = x * 1L;
      offset *= 100'000;
      offset = offset + x;
      return offset;
    });
  });
}

TEST_CASE("a promotion ends where the result is stored in the staged type") {
  Sheet::run({}, {}, [](Scope&, Sheet& t) {
    static constexpr std::size_t radius = 2;
    agree<i32>(t, []<class X>(X x) {
      const Like<i32, X> left = x - radius;
      return left < 0;
    });
    agree<i32>(t, []<class X>(X x) {
      const auto is_negative = [](Like<i32, X> number) { return number < 0; };
      return is_negative(x - radius);
    });
    agree<i32>(t, [](auto x) {
      x = x * radius - 1;
      x /= 3;
      return x;
    });
    agree<u32>(t, [](auto x) {
      x = times_hash_factor<u32>(x);
      x *= 1664525UL;
      return x * 0x85ebca6bU >> 13;
    });
    agree<u32>(t, [](auto x) { return times_hash_factor<i64>(x) >> 32; });
    const Value<u32> wrapped = t.input<u32>({4294967289U}) * 2654435761;
    t.expect(wrapped, 4294967289U * 2654435761U);

    const Value<i32> zero = t.input<i32>({0});
    Var<i32> last = zero + radius - 3;
    t.expect(last < 0, true);
    last = zero - radius;
    t.expect(cast<f32>(last), -2);
    Var deduced = zero - radius;
    deduced -= 1;
    t.expect(deduced < 0, true);
  });
}

TEST_CASE("min, max, abs, select, if_ and lines hand a promotion on") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    const Value<i32> x = t.input<i32>({100'000});
    constexpr i64 square = 10'000'000'000;
    t.expect(cast<i64>(max(1LL * x, 1) * x), square);
    t.expect(cast<i64>(min(x, 200'000L) * x), square);
    t.expect(cast<i64>(abs(x * -100'000L)), square);
    t.expect(cast<i64>(select(x > 0, x * 100'000L, 0)), square);
    t.expect(cast<i64>((Line<i32, 2>{1, x} * (x * 1L))[1]), square);
    t.expect(cast<i64>(sum(Line<i32, 2>{x, x} * 50'000L)), square);
    const auto wide = [&] { return x * 100'000L; };
    const auto narrow = [&] { return -x; };
    t.expect(cast<i64>(s.if_(s.lane() < 7, wide, narrow) * x),
             [](int i) { return i < 7 ? square * 100'000 : -square; });
    t.expect(max(x - std::size_t{200'000}, 0), 0);
  });
}

TEST_CASE("a float takes a host integer of any size") {
  Sheet::run({}, {}, [](Scope&, Sheet& t) {
    t.expect(t.input<f32>({0x1p63F}) / std::numeric_limits<u64>::max(), 0.5);
  });
}

TEST_CASE("a comparison of sizes selects between staged values") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    t.expect(select(s.sm_count() > 0, s.lane(), 0), [](int i) { return i; });
    t.expect(select(s.sm_count() < 0, s.lane(), s.lane() + 1), [](int i) { return i + 1; });
  });
}
