#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <functional>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

int number(int thread) {
  return thread * 29 % 23 - 9;
}

/// Combines `value(thread)` over `count` threads from `first`, in order.
template <class Combine, class Of = int(int)>
int fold(int first, int count, Combine combine, const Of& value = number) {
  int total = value(first);
  for (int thread = first + 1; thread < first + count; ++thread) {
    total = combine(total, value(thread));
  }
  return total;
}

}  // namespace

TEST_CASE("shuffles move values of every size between the lanes of one warp") {
  const auto wide = [](int i) { return 0x0123456789ABCDEFU * (i + 1U); };
  Sheet::run({}, {.threads = 64}, [&](Scope& s, Sheet& t) {
    const auto x = t.input(tabulate<i32>(64, number));
    t.expect(shuffle(x, 5), [](int i) { return number(i / 32 * 32 + 5); });
    t.expect(shuffle(x, s.lane() * 3), [](int i) { return number(i / 32 * 32 + i * 3 % 32); });
    t.expect(shuffle_xor(x, 9), [](int i) { return number(i ^ 9); });
    t.expect(shuffle_up(x, 3), [](int i) { return number(i % 32 < 3 ? i : i - 3); });
    t.expect(shuffle_down(x, 20), [](int i) { return number(i % 32 >= 12 ? i : i + 20); });

    t.expect(shuffle_xor(x > 0, 1), [](int i) { return number(i ^ 1) > 0; });
    t.expect(shuffle_xor(cast<i8>(x), 2), [](int i) { return number(i ^ 2); });
    t.expect(shuffle_xor(cast<bf16>(x), 3), [](int i) { return number(i ^ 3); });
    t.expect(shuffle_xor(cast<f64>(x) / 3, 4), [](int i) { return number(i ^ 4) / 3.0; });
    t.expect(shuffle_xor(t.input(tabulate<u64>(64, wide)), 31),
             [&](int i) { return wide(i ^ 31); });
    t.expect(shuffle_xor(Line<i32, 2>{x, x + 1}, 6),
             [](int i, int n) { return number(i ^ 6) + n; });
  });
}

TEST_CASE("votes see every lane, and elect picks the same one each time") {
  Sheet::run({}, {.threads = 96}, [](Scope& s, Sheet& t) {
    const auto x = s.thread_index();
    t.expect(ballot(x % 3 == 0), [](int i) { return 0x49249249U << (i / 32); });
    t.expect(warp_any(x == 40), [](int i) { return i / 32 == 1; });
    t.expect(warp_all(x < 63), [](int i) { return i < 32; });
    t.expect(popcount(ballot(elect())), 1);
    t.expect(elect() == elect(), true);
  });
}

TEST_CASE("reductions combine a warp, or groups within it") {
  const auto least = [](int a, int b) { return std::min(a, b); };
  const auto most = [](int a, int b) { return std::max(a, b); };
  Sheet::run({}, {.threads = 64}, [&](Scope&, Sheet& t) {
    const auto x = t.input(tabulate<i32>(64, number));
    t.expect(warp_sum(x), [](int i) { return fold(i / 32 * 32, 32, std::plus{}); });
    t.expect(warp_sum(cast<f32>(x), 8), [](int i) { return fold(i / 8 * 8, 8, std::plus{}); });
    t.expect(warp_sum(x, 1), number);
    t.expect(warp_product(x, 4), [](int i) { return fold(i / 4 * 4, 4, std::multiplies{}); });
    t.expect(warp_min(cast<i64>(x), 16), [&](int i) { return fold(i / 16 * 16, 16, least); });
    t.expect(warp_max(Line<f16, 2>{cast<f16>(x)}, 2),
             [&](int i, int) { return fold(i / 2 * 2, 2, most); });
    t.expect(warp_reduce(x, std::bit_xor{}),
             [](int i) { return fold(i / 32 * 32, 32, std::bit_xor{}); });
  });
}

TEST_CASE("scans combine the lanes below, in order") {
  const auto factor = [](int i) { return i % 5 == 0 ? -2 : 1; };
  Sheet::run({}, {.threads = 64}, [&](Scope&, Sheet& t) {
    const auto x = t.input(tabulate<i32>(64, number));
    const auto below = [](int i) { return fold(i / 32 * 32, i % 32 + 1, std::plus{}); };
    t.expect(warp_inclusive_scan(x, std::plus{}), below);
    t.expect(warp_exclusive_scan(x, 0, std::plus{}), [&](int i) { return below(i) - number(i); });
    t.expect(warp_exclusive_scan(t.input(tabulate<f32>(64, factor)), 1, std::multiplies{}),
             [&](int i) {
               return i % 32 == 0 ? 1 : fold(i / 32 * 32, i % 32, std::multiplies{}, factor);
             });

    // Not commutative, so it shows the order.
    const auto last_positive = [](const auto& a, const auto& b) { return select(b > 0, b, a); };
    t.expect(warp_inclusive_scan(x, last_positive), [](int i) {
      return fold(i / 32 * 32, i % 32 + 1, [](int a, int b) { return b > 0 ? b : a; });
    });
  });
}

TEST_CASE("sync_warp orders a warp's accesses to shared memory") {
  Sheet::run({}, {.threads = 64}, [](Scope& s, Sheet& t) {
    const auto slots = s.shared<i32>("slots", 2, 32).select(0, s.warp());
    slots(s.lane()) = s.thread_index();
    s.sync_warp();
    t.expect(slots(31 - s.lane()), [](int i) { return i ^ 31; });
  });
}
