// Arithmetic on sizes that has no value at some launches.
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <vector>

import cubist.tile_harness;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

namespace {

using Y = const InOut<i32>&;
using Body = void (*)(Scope& s, const Size& n, Y y);

/// What one thread leaves in a number that starts as -1, with `n` known only at launch.
i32 result_of(Body body, i64 n) {
  const auto kernel = [&](Scope& s, In<i32, 2> x, InOut<i32> y) {
    s.grid(1, 1);
    body(s, x.extent(0), y);
  };
  const Device device = testing::test_device();
  const Tensor x = device.allocate(DType::i32, {n, 0});
  const Tensor y = device.upload(std::vector{-1});
  device.load(expand(sm_80, kernel, any_tensor("x"), any_tensor("y")))(x, y);
  return device.download<i32>(y).at(0);
}

/// The same, with `n` known at expansion.
i32 static_result_of(Body body, i64 n) {
  const auto kernel = [&](Scope& s, InOut<i32> y) {
    s.grid(1, 1);
    body(s, n, y);
  };
  const Device device = testing::test_device();
  const Tensor y = device.upload(std::vector{-1});
  compile(device, kernel)(y);
  return device.download<i32>(y).at(0);
}

}  // namespace

TEST_CASE("a launch is refused if a size that it uses divides by zero") {
  static constexpr std::array<Body, 6> bodies{
      [](Scope&, const Size& n, Y y) { y(0) = 12 / n; },
      [](Scope&, const Size& n, Y y) { y(0) = max(12 / n, 1); },
      [](Scope&, const Size& n, Y y) { y(0) = select(n < 5, 12 / n, Size{1}); },
      [](Scope& s, const Size& n, Y y) { s.if_(n < 5, [&] { y(0) = 12 / n; }); },
      [](Scope& s, const Size& n, Y y) { s.if_(n > 5, [] {}, [&] { y(0) = 12 / n; }); },
      [](Scope& s, const Size& n, Y y) { s.if_(y(0) < n, [&] { y(0) = 12 / n; }); }};
  const int which = GENERATE(range(0, 6));
  CAPTURE(which);
  CHECK(result_of(bodies.at(which), 4) == 3);
  CHECK_THROWS_WITH(result_of(bodies.at(which), 0),
                    ContainsSubstring("the size 12 / x.extent(0) divides 12 by zero") &&
                        ContainsSubstring("size_test.cpp:"));
  CHECK_THROWS_WITH(static_result_of(bodies.at(which), 0),
                    ContainsSubstring("by zero") && ContainsSubstring("size_test.cpp:"));
}

TEST_CASE("a division that sizes show to be out of reach may have a divisor of zero") {
  static constexpr std::array<Body, 8> bodies{
      [](Scope&, const Size& n, Y y) { y(0) = select(n > 0, 12 / n, Size{-1}); },
      [](Scope& s, const Size& n, Y y) { s.if_(n > 0, [&] { y(0) = 12 / n; }); },
      [](Scope& s, const Size& n, Y y) { s.if_(n == 0, [] {}, [&] { y(0) = 12 / n; }); },
      [](Scope& s, const Size& n, Y y) { s.if_(s.global_index() < n, [&] { y(0) = 12 / n; }); },
      [](Scope& s, const Size& n, Y y) {
        s.if_((y(0) < 0) & (Value<i32>{n} != 0), [&] { y(0) = 15 % n; });
      },
      [](Scope& s, const Size& n, Y y) {
        s.if_(s.thread_index() >= n, [&] { s.return_(); });
        y(0) = 12 / n;
      },
      [](Scope& s, const Size& n, Y y) {
        for ([[maybe_unused]] const auto i : s.range(n)) {
          y(0) = 12 / n;
        }
      },
      [](Scope& s, const Size& n, Y y) {
        s.require((n == 0) | (12 % n == 0), "n must divide 12");
        s.if_((n != 0) & (12 / n == 3), [&] { y(0) = 3; });
      }};
  const int which = GENERATE(range(0, 8));
  CAPTURE(which);
  CHECK(result_of(bodies.at(which), 4) == 3);
  CHECK(result_of(bodies.at(which), 0) == -1);
  CHECK(static_result_of(bodies.at(which), 0) == -1);
}

TEST_CASE("a kernel with an empty grid may divide by zero") {
  const auto kernel = [](Scope& s, Out<i32> y) {
    s.grid(y.extent(0), 1);
    y(s.block_index()) = 12 / y.extent(0);
  };
  const Device device = testing::test_device();
  const Executable shares = compile(device, kernel);
  const Tensor y = device.allocate(DType::i32, {2});
  shares(y);
  CHECK_NOTHROW(shares(y.slice(0, 0, 0)));
  const Tensor none = device.allocate(DType::i32, {0});
  CHECK_NOTHROW(compile(device, kernel, none)(none));
  CHECK(device.download<i32>(y) == std::vector{6, 6});
}

TEST_CASE("a grid-stride loop over a tensor that is known to be empty has no trips") {
  const auto kernel = [](Scope& s, Out<i32> y) {
    s.grid(ceil_div(y.extent(0), 128), 128);
    for (const auto i : s.range(s.global_index(), y.extent(0), s.global_size())) {
      y(i) = i;
    }
  };
  const Device device = testing::test_device();
  const Tensor none = device.allocate(DType::i32, {0});
  CHECK_NOTHROW(compile(device, kernel, none)(none));
}

TEST_CASE("a launch is refused if a size overflows, even where the wrapped one would fit") {
  const Body body = [](Scope&, const Size& n, Y y) { y(0) = n * n * n * n; };
  CHECK(result_of(body, 3) == 81);
  CHECK_THROWS_WITH(result_of(body, 1 << 16),
                    ContainsSubstring("overflows 64 bits") && ContainsSubstring("size_test.cpp:"));
}
