// Host numbers that would lose their magnitude or their type, and sizes that have no value.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <limits>
#include <string>
#include <vector>

import cubist.refusals;

using namespace cubist;
using namespace cubist::refusals;

using Catch::Matchers::ContainsSubstring;

namespace {

using Matrix = InOut<f32, 2>;

/// The line that calls it is the one at fault.
Refusal refusal_of(FunctionRef<void(const Value<f16>&)> statement, Here here = {}) {
  return refusal([&](Scope&, Matrix x) {
    blame_line(here);
    statement(cast<f16>(x(0, 0)));
  });
}

/// `body` gets `number`, which only the device knows, and must fail an assertion.
void check_traps(i32 number, const char* words, FunctionRef<void(const Value<i32>&)> body,
                 Here here = {}) {
  const auto kernel = [&](Scope& s, In<i32> x) {
    s.grid(1, 1);
    body(x(0));
  };
  const Device device = Device::simulator();
  const std::string line = detail::concat("numbers.cpp:", here.where.line());
  CHECK_THROWS_WITH(
      compile(device, kernel)(device.upload(std::vector{number})),
      ContainsSubstring("assertion") && ContainsSubstring(words) && ContainsSubstring(line));
}

}  // namespace

TEST_CASE("a number that a float would make infinite or zero is refused") {
  refusal_of([](auto h) { h = h * 100000; }).says({"does not fit in f16", "become inf", "wider"});
  refusal_of([](auto h) { h = h + 1e-8; }).says({"1e-08 does not fit in f16", "become 0"});
  refusal_of([](auto h) { select(h < 1e5, h, 0); }).says({"does not fit in f16"});
  refusal_of([](auto h) { select(h < 0, h, -1e30F); }).says({"become -inf", "write infinity"});
  refusal_of([](auto h) { max(h, 1e-9); }).says({"become 0"});
  refusal_of([](auto h) { h = h / Size{70000}; }).says({"70000 does not fit in f16"});
  refusal_of([](auto) { const Var<f32> big = 1e39; }).says({"does not fit in f32"});
  refusal_of([](auto) { const Value<e4m3> big = 500; }).says({"e4m3", "become 448"});
}

TEST_CASE("a size that an f16 cannot hold is refused at launch") {
  const auto kernel = [](Scope& s, Size count, InOut<f16> x) {
    s.grid(1, 1);
    x(0) /= count;
  };
  const Device device = Device::simulator();
  const Tensor x = device.upload(std::vector{f16{1}});
  const Executable mean = compile(device, kernel);
  CHECK_NOTHROW(mean(65504, x));
  CHECK_THROWS_WITH(mean(70000, x), ContainsSubstring("70000 does not fit in the kernel's f16"));
}

TEST_CASE("a promoted result must fit where no type is written for it") {
  const char* const words = "does not fit in i32";
  constexpr i64 pitch = 100'000;
  const auto read_at = [](const Index& index) { return index.staged; };
  check_traps(100'000, words, [&](auto x) { read_at(x * pitch); });
  check_traps(100'000, words, [&](auto x) { ceil_div(x * pitch, 3); });
  check_traps(100'000, words, [&](auto x) { const Var offset = x * pitch; });
  refusal_of([](auto) { shuffle(Value{1 << 30} * 4LL, 0); }).says({words, "cast<i64>()"});
}

TEST_CASE("a staged step must be positive, even where a loop would have no trips") {
  const auto loop = [](int start, int stop, const Value<i32>& step, Here here = {}) {
    for ([[maybe_unused]] const auto k : Scope::current().range(start, stop, step, here)) {
    }
  };
  check_traps(-1, "step must be positive", [&](auto step) { loop(3, -1, step); });
  check_traps(0, "step must be positive", [&](auto step) { loop(0, 4, step); });
}

TEST_CASE("arithmetic on static sizes may not overflow or divide by zero") {
  constexpr i64 top = std::numeric_limits<i64>::max();
  const Size n = 0;
  refusal_of([](auto) { const Size sum = Size{top} + 1; }).says({"+ 1 overflows 64 bits"});
  refusal_of([](auto) { const Size less = -2 - Size{top}; }).says({"overflows 64 bits"});
  refusal_of([](auto) { const Size product = Size{top / 2} * 3; }).says({"* 3 overflows"});
  refusal_of([](auto) { const Size quotient = Size{-top - 1} / -1; }).says({"overflows"});
  const auto use = [](const Size& size) { Scope::current().print("{}", Value<i64>{size}); };
  refusal_of([&](auto) { use(Size{8} / n + 1); }).says({"divided by zero", "max(divisor, 1)"});
  refusal_of([&](auto) { use(Scope::current().sm_count() % n); }).says({"divided by zero"});
  refusal_of([&](auto) { use(ceil_div(8, n)); }).says({"divided by zero"});
  CHECK_THROWS_WITH(8 / n, ContainsSubstring("divided by zero"));
  CHECK_THROWS_WITH(n + ~std::size_t{0}, ContainsSubstring("does not fit in a size"));
}
