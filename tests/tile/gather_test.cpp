#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <cmath>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

import cubist.tile_cases;

using namespace cubist;
using testing::Matrix;
using testing::TileCase;

TEST_CASE(
    "tiles of indices gather from a tensor and scatter to one, and skip what is out of range") {
  TileCase c{GENERATE(range(0, testing::case_count(40)))};
  INFO(c.describe());
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f32, {c.rows, c.columns}, 3, 50);
  const Tensor y = testing::zeros_on(device, DType::f32, {4, c.rows, c.columns});
  const Tensor counts = testing::zeros_on(device, DType::i32, {3});
  const auto kernel = [&](Scope& s, In<f32, 2> from, Out<f32, 3> to, InOut<i32> histogram) {
    s.grid(1, c.warps * warp_size);
    const auto rows = c.rows - 2 - arange(c.rows).transposed();
    const auto columns = arange(c.columns) * 2;
    const auto plain =
        to_registers(from.at(0, 0), c.rows, c.columns).with_layout(c.any_layout(c.rows, c.columns));
    copy(to.at(0, 0, 0), gather_or(from, -77, rows, columns));
    scatter(to, plain, 1, rows, columns);
    copy(to.at(2, 0, 0), gather_rows(from.at(0, 0), rows, c.columns, {.other = -77}));
    scatter_rows(to.at(3, 0, 0), select(rows < 0, i64{1} << 32, cast<i64>(rows)), plain);
    scatter(AtomicOp::add, histogram, 1, (plain.row_index() + plain.column_index()) % 4);
  };
  device.load(expand(sm_90a, kernel, x, y, counts))(x, y, counts);
  const Matrix source{c.rows, c.columns, testing::values_on(device, x)};
  const auto expected = [&](int line, int j) -> f64 {
    const int plane = line / c.rows;
    const int row = c.rows - 2 - line % c.rows;
    const int column = plane == 0 ? 2 * j : (plane == 1 ? (j % 2 == 0 ? j / 2 : c.columns) : j);
    return row >= 0 && column < c.columns ? source(row, column) : (plane % 2 == 0 ? -77 : 0);
  };
  CHECK((testing::values_on(device, y) == Matrix::of(4 * c.rows, c.columns, expected).values));
  std::vector<f64> histogram(4);
  for (int i = 0; i < c.rows * c.columns; ++i) {
    ++histogram[(i / c.columns + i % c.columns) % 4];
  }
  histogram.pop_back();
  CHECK((testing::values_on(device, counts) == histogram));
}

TEST_CASE("a tile of indices gathers within a tile, along either axis") {
  TileCase c{GENERATE(range(0, testing::case_count(40)))};
  INFO(c.describe());
  const auto pick = [](const RegisterTile<f32>& x) {
    return row_gather(x, cast<i32>(x)) + 100 * column_gather(x, x.rows() - 1 - x.row_index());
  };
  const auto expected = [&](int i, int j) {
    const auto column = static_cast<int>(c.x(i, j));
    return (column >= 0 && column < c.columns ? c.x(i, column) : 0) + 100 * c.x(c.rows - 1 - i, j);
  };
  CHECK((c.result_of(pick, c.rows, c.columns).values ==
         Matrix::of(c.rows, c.columns, expected).values));
}

TEST_CASE("a random tile is a window of its seed's matrix, whatever its layout") {
  TileCase c{GENERATE(range(0, testing::case_count(12)))};
  const int left = c.pick(9);
  CAPTURE(c.describe(), left);
  const auto compare = [&](const RegisterTile<f32>& x) {
    const auto word = [&](const Value<f32>& /*x*/, const Value<i32>& row,
                          const Value<i32>& column) {
      return philox(11, cast<u64>(row + 5), cast<u64>((column + left) / 4))[(column + left) % 4];
    };
    return cast<f32>(random_bits({.seed = 11, .row = 5, .column = left}, c.rows, c.columns) ==
                     x.map(word));
  };
  CHECK((c.result_of(compare, c.rows, c.columns).values == std::vector<f64>(c.x.values.size(), 1)));
}

TEST_CASE("random tiles have their distributions' moments") {
  const Device device = testing::test_device();
  const Tensor y = testing::zeros_on(device, DType::f32, {6});
  const auto kernel = [](Scope& s, Out<f32> moments) {
    s.grid(1);
    const auto uniform = random_uniform({.seed = 3}, 128, 128);
    const auto normal = random_normal({.seed = 4}, 128, 128);
    const Line<f32, 6> sums{team_sum(uniform), team_sum(uniform * uniform),
                            team_sum(normal),  team_sum(normal * normal),
                            team_min(uniform), team_max(uniform)};
    s.if_(s.thread_index() == 0, [&] { moments.store({0}, sums); });
  };
  testing::run_on(device, sm_90a, kernel, y);
  // Four standard errors of a mean of 16,384.
  const std::vector<f64> sums = testing::values_on(device, y);
  CHECK(std::abs(sums[0] / 16384 - 0.5) < 0.009);
  CHECK(std::abs(sums[1] / 16384 - 1.0 / 3) < 0.0094);
  CHECK(std::abs(sums[2] / 16384) < 0.032);
  CHECK(std::abs(sums[3] / 16384 - 1) < 0.045);
  CHECK((sums[4] >= 0 && sums[5] < 1));
}
