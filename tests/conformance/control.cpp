#include <algorithm>
#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

int collatz_steps(int number) {
  int steps = 0;
  for (; number != 1; ++steps) {
    number = number % 2 == 0 ? number / 2 : 3 * number + 1;
  }
  return steps;
}

int sum_of_range(int start, int stop, int step) {
  int total = 0;
  for (int k = start; k < stop; k += step) {
    total += k;
  }
  return total;
}

}  // namespace

TEST_CASE("if_ runs one arm in each thread, and can give a value") {
  Sheet::run({}, {.threads = 64}, [](Scope& s, Sheet& t) {
    const auto x = s.thread_index();
    Var<i32> mark = 0;
    s.if_(x % 2 == 0, [&] { mark += 1; });
    s.if_(x < 40, [&] { s.if_(x % 3 == 0, [&] { mark += 10; }); }, [&] { mark += 100; });
    t.expect(mark, [](int i) { return (i + 1) % 2 + (i >= 40 ? 100 : i % 3 == 0 ? 10 : 0); });

    t.expect(s.if_(
                 x < 5, [&] { return x * x; }, [] { return -1; }),
             [](int i) { return i < 5 ? i * i : -1; });
    t.expect(s.if_(
                 x < 5, [] { return 2; }, [&] { return cast<f32>(x) / 2; }),
             [](int i) { return i < 5 ? 2 : i / 2.0; });
    t.expect(s.if_(
                 x < 5, [&] { return Line<i32, 2>{x, 1}; }, [&] { return Line<i32, 2>{2, x}; }),
             [](int i, int n) { return (i < 5) == (n == 0) ? i : 2 - n; });
  });
}

TEST_CASE("a condition that is settled at expansion expands only the arm that is taken") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    const auto never_expanded = []() -> Value<i32> { refuse("this arm was expanded"); };
    t.expect(
        s.if_(Value{3} > 2, [&] { return s.lane(); }, never_expanded), [](int i) { return i; });
    t.expect(s.if_(s.block_count() == 2, never_expanded, [] { return 7; }), 7);
  });
}

TEST_CASE("switch_ picks a case or the default, and can give a value") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    const auto x = s.lane() % 4 - 1;
    const auto chosen = s.switch_(x, case_(-1, [&] { return s.lane(); }),
                                  case_(2, [] { return 200; }), [&] { return x + 50; });
    t.expect(chosen, [](int i) { return i % 4 == 0 ? i : i % 4 == 3 ? 200 : i % 4 + 49; });

    Var<i32> mark = 9;
    s.switch_(x, case_(0, [&] { mark = 1; }), case_(1, [&] { mark = 2; }));
    t.expect(mark, [](int i) { return i % 4 == 1 || i % 4 == 2 ? i % 4 : 9; });
  });
}

TEST_CASE("counted loops take any bounds, with or without unrolling") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    const auto x = s.lane();
    const auto total = [](const auto& loop) {
      Var<i32> sum = 0;
      for (const auto k : loop) {
        sum += cast<i32>(k);
      }
      return sum.read();
    };
    t.expect(total(s.range(x)), [](int i) { return sum_of_range(0, i, 1); });
    t.expect(total(s.range(x - 9, 15, x % 4 + 1)),
             [](int i) { return sum_of_range(i - 9, 15, i % 4 + 1); });
    t.expect(total(s.range(x).unroll(4)), [](int i) { return sum_of_range(0, i, 1); });
    t.expect(total(s.range(2, 12, 3).unrolled()), 26);
    t.expect(total(s.range(5, 5).unrolled()), 0);
    t.expect(total(s.range(4).map([&](const Value<i32>& k) { return k * x; })),
             [](int i) { return 6 * i; });

    // Near the top of its type, a counter that wrapped would never stop.
    t.expect(total(s.range<u8>(cast<u8>(x + 200), 255, 40)),
             [](int i) { return sum_of_range(i + 200, 255, 40); });
    constexpr i64 far = i64{1} << 40;
    t.expect(total(s.range<i64>(far, far + cast<i64>(x))),
             [](int i) { return sum_of_range(0, i, 1); });
  });
}

TEST_CASE("an unrolled loop's counter is known on the host") {
  std::vector<i32> seen;
  expand(sm_80, [&](Scope& s) {
    s.grid(1, 1);
    for (const auto k : s.range(1, 8, 3).unrolled()) {
      seen.push_back(k.known().value());
    }
  });
  CHECK(seen == std::vector{1, 4, 7});
}

TEST_CASE("while_ and loop run until each thread is done") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    Var number = s.lane() + 1;
    Var steps = 0;
    s.while_([&] { return number != 1; },
             [&] {
               number = select(number % 2 == 0, number / 2, 3 * number + 1);
               steps += 1;
             });
    t.expect(steps, [](int i) { return collatz_steps(i + 1); });

    Var power = 1;
    s.loop([&] {
      power <<= 1;
      s.if_(power > s.lane(), [&] { s.break_(); });
    });
    t.expect(power, [](int i) { return std::max(2U, std::bit_ceil(i + 1U)); });
  });
}

TEST_CASE("break_ and continue_ act on the innermost loop") {
  const auto expected = [](int i) {
    int total = 0;
    for (int outer = 0; outer < 5; ++outer) {
      for (int inner = 0; inner < 10 && inner * outer <= i; ++inner) {
        total += inner % 3 == i % 3 ? 0 : inner;
      }
      total += outer == i % 5 ? 0 : 100;
    }
    return total;
  };
  Sheet::run({}, {}, [&](Scope& s, Sheet& t) {
    const auto x = s.lane();
    Var total = 0;
    for (const auto outer : s.range(5)) {
      for (const auto inner : s.range(10)) {
        s.if_(inner * outer > x, [&] { s.break_(); });
        s.if_(inner % 3 == x % 3, [&] { s.continue_(); });
        total += inner;
      }
      s.if_(outer == x % 5, [&] { s.continue_(); });
      total += 100;
    }
    t.expect(total, expected);
  });
}

TEST_CASE("and_then and or_else run their second part only where it decides") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    const auto x = s.lane();
    Var calls = 0;
    const auto is_even = [&] {
      calls += 1;
      return x % 2 == 0;
    };
    t.expect(s.and_then(x < 10, is_even), [](int i) { return i < 10 && i % 2 == 0; });
    t.expect(s.or_else(x < 5, is_even), [](int i) { return i < 5 || i % 2 == 0; });
    t.expect(calls, [](int i) { return i >= 5 && i < 10 ? 2 : 1; });
  });
}

TEST_CASE("return_ ends a thread, even from inside a loop") {
  const auto kernel = [](Scope& s, InOut<i32> counts) {
    s.grid(2, 32);
    const auto i = s.global_index();
    s.if_(i >= counts.extent(0), [&] { s.return_(); });
    for (const auto k : s.range(10)) {
      s.if_(k == i, [&] { s.return_(); });
      counts(i) += 1;
    }
    counts(i) += 100;
  };
  const Tensor counts = zeros(DType::i32, {45});
  build({}, kernel)(counts);
  check_elements(counts, [](int i) { return i < 10 ? i : 110; });
}

TEST_CASE("each thread knows its place in a grid of three axes") {
  const auto kernel = [](Scope& s, Size depth, Out<i32, 2> out) {
    s.grid({2, 3, depth}, 64);
    const auto i = s.global_index();
    out(0, i) = s.block_index(0) * 100 + s.block_index(1) * 10 + s.block_index(2);
    out(1, i) = s.warp() * 100 + s.lane();
    out(2, i) = cast<i32>(s.global_index<i64>()) - s.thread_index();
    out(3, i) = s.global_size() + s.block_count(2) + s.sm_count();
  };
  const Tensor out = blank(DType::i32, {4, 24 * 64});
  build({}, kernel)(4, out);
  check_elements(out.select(0, 0),
                 [](int i) { return i / 64 % 2 * 100 + i / 128 % 3 * 10 + i / 384; });
  check_elements(out.select(0, 1), [](int i) { return i / 32 % 2 * 100 + i % 32; });
  check_elements(out.select(0, 2), [](int i) { return i / 64 * 64; });
  check_elements(out.select(0, 3), [](int) { return 24 * 64 + 4 + device().target().sm_count; });
}

TEST_CASE("a case may end its own loop, or go on to the next trip of the one around it") {
  Sheet::run({}, {}, [](Scope& s, Sheet& t) {
    Var total = 0;
    for (const auto k : s.range(5)) {
      s.switch_(k, case_(0, [&] { s.continue_(); }), [&] {
        s.loop([&] {
          total += 10;
          s.break_();
        });
      });
      total += 1;
      s.if_(k == 2, [&] { s.break_(); });
    }
    t.expect(total, 22);
  });
}
