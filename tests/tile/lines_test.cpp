#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <limits>
#include <string>
#include <vector>

import cubist.tile_harness;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

namespace {

Line<i32, 2> numbers_from(const Value<i32>& row, const Value<i32>& column) {
  return {row * 32 + column, row * 32 + column + 1};
}

}  // namespace

TEST_CASE("lines are neighbours in a row, in any layout") {
  const TileLayout layout =
      GENERATE(TileLayout::fragment(64, 32, 4), TileLayout::blocked(64, 32, 4, 8));
  const auto kernel = [&](Scope& s, Out<i32, 2> y) {
    s.grid(1, 128);
    const auto reversed = [](const Line<i32, 4>& x) {
      return Line<i32, 4>{x[3], x[2], x[1], x[0]};
    };
    copy(y.at(0, 0), map_lines<4>(generate_lines<2>(layout, numbers_from), reversed));
  };
  const Device device = testing::test_device();
  const Tensor y = testing::zeros_on(device, DType::i32, {64, 32});
  testing::run_on(device, sm_90a, kernel, y);
  std::vector<f64> expected(64 * 32);
  for (int i = 0; i < 64 * 32; ++i) {
    expected[i] = i ^ 3;
  }
  CHECK((testing::values_on(device, y) == expected));
}

TEST_CASE("lines that do not fit a tile or its layout are refused") {
  const TileLayout layout =
      GENERATE(TileLayout::blocked(64, 32, 4, 1), TileLayout::blocked(63, 32, 4, 2),
               TileLayout::blocked(64, 31, 4, 2), TileLayout::blocked(64, 32, 2, 2));
  const auto kernel = [&](Scope& s) {
    s.grid(1, 128);
    static_cast<void>(generate_lines<2>(layout, numbers_from));
  };
  CHECK_THROWS_WITH(expand(sm_90a, kernel), ContainsSubstring("lines of 2"));
}

TEST_CASE("mask_columns keeps each row's columns below its limit, however far off that is") {
  const TileLayout layout =
      GENERATE(TileLayout::fragment(4, 21, 4), TileLayout::blocked(4, 21, 4, 4));
  const auto kernel = [&](Scope& s, In<i32, 2> limits, Out<i32, 2> y) {
    s.grid(1, 128);
    const auto ones = RegisterTile<i32>::filled(4, 21, 1).with_layout(layout);
    copy(y.at(0, 0), mask_columns(ones, to_registers(limits.at(0, 0), 4, 1), -1));
  };
  const std::vector<i32> ends{std::numeric_limits<i32>::min(), 1, 14,
                              std::numeric_limits<i32>::max()};
  const Device device = testing::test_device();
  const Tensor y = testing::zeros_on(device, DType::i32, {4, 21});
  testing::run_on(device, sm_90a, kernel, device.upload(ends, {4, 1}), y);
  std::vector<f64> expected(4 * 21);
  for (int i = 0; i < 4 * 21; ++i) {
    expected[i] = i % 21 < ends[i / 21] ? 1 : -1;
  }
  CHECK((testing::values_on(device, y) == expected));
}
