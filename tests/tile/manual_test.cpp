// The examples of the manual's page on tiles, run.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <functional>
#include <numeric>
#include <string>
#include <tuple>
#include <vector>

import cubist.inspect;
import cubist.tile_cases;

using namespace cubist;
using testing::Matrix;

namespace {

void softmax(Scope& s, In<bf16, 2> x, Out<bf16, 2> y) {
  s.grid(x.extent(0));
  const auto row = cast<f32>(to_registers(x.at(s.block_index(), 0), 1, x.extent(1)));
  const auto weights = fast::exp(row - row_max(row));
  copy(y.at(s.block_index(), 0), cast<bf16>(weights * reciprocal(row_sum(weights))));
}

void add_rows(Scope& s, In<bf16, 2> x, Out<f32> sums) {
  s.grid(x.extent(0));
  Var total = RegisterTile<f32>::filled(1, 512, 0);
  for (const auto column : s.range(0, x.extent(1), 512)) {
    total += cast<f32>(to_registers(x.at(s.block_index(), column), 1, 512));
  }
  copy(sums.at(s.block_index()), row_sum(total));
}

void recur(Scope& s, In<f32, 2> x, In<f32> decays, Out<f32, 2> y) {
  s.grid(1);
  const auto input = to_registers(x.at(0, 0), x.extent(0), x.extent(1));
  const auto decay = to_registers(decays.at(0), x.extent(0), 1);
  const auto step = [](const auto& earlier, const auto& later) {
    const auto& [a, h] = earlier;
    const auto& [b, u] = later;
    return std::tuple{a * b, fma(b, h, u)};
  };
  const auto [decayed, states] = column_scan(std::tuple{decay, input}, step);
  copy(y.at(0, 0), states);
}

void attend(Scope& s, In<bf16, 2> x, Out<f32, 2> y) {
  s.grid(1);
  const auto values = to_registers(x.at(0, 0), x.extent(0), x.extent(1));
  const auto queries = values * 0;
  const auto& keys = values;
  auto sum = accumulator(x.extent(0), x.extent(1));
  const auto scores = dot(queries, keys.transposed());
  const auto masked = select(scores.column_index() <= scores.row_index(), scores, -infinity);
  mma(sum, cast<bf16>(fast::exp(masked - row_max(masked))), values);
  copy(y.at(0, 0), sum);
}

}  // namespace

TEST_CASE("the manual's softmax and its sum over a dynamic row") {
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::bf16, {3, 777}, 1);
  const Tensor y = testing::zeros_on(device, DType::bf16, {3, 777});
  const Tensor sums = testing::zeros_on(device, DType::f32, {3});
  compile(device, softmax, x, y)(x, y);
  compile(device, add_rows)(x, sums);
  const Matrix input{3, 777, testing::values_on(device, x)};
  const Matrix output{3, 777, testing::values_on(device, y)};
  for (int i = 0; i < 3; ++i) {
    f64 sum = 0;
    f64 weight = 0;
    for (int j = 0; j < 777; ++j) {
      sum += input(i, j);
      weight += std::exp(input(i, j));
    }
    f64 worst = 0;
    for (int j = 0; j < 777; ++j) {
      worst = std::max(worst, std::abs(output(i, j) * weight / std::exp(input(i, j)) - 1));
    }
    CHECK(worst < 0x1p-8);
    CHECK(testing::values_on(device, sums)[i] == sum);
  }
}

TEST_CASE("the manual's recurrence and its masked products") {
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f32, {40, 24}, 1);
  const Tensor narrow = testing::integers_on(device, DType::bf16, {40, 24}, 1);
  const Tensor decays = testing::integers_on(device, DType::f32, {40}, 2, 1);
  const Tensor states = testing::zeros_on(device, DType::f32, {40, 24});
  const Tensor sums = testing::zeros_on(device, DType::f32, {40, 24});
  testing::run_on(device, sm_90a, recur, x, decays, states);
  testing::run_on(device, sm_90a, attend, narrow, sums);

  // Queries of zero give each earlier key the weight 1.
  const std::vector<f64> decay = testing::values_on(device, decays);
  std::vector<f64> expected_states = testing::values_on(device, x);
  std::vector<f64> expected_sums = testing::values_on(device, narrow);
  for (int i = 24; i < 40 * 24; ++i) {
    expected_states[i] += decay[i / 24] * expected_states[i - 24];
    expected_sums[i] += expected_sums[i - 24];
  }
  CHECK((testing::values_on(device, states) == expected_states));
  CHECK((testing::values_on(device, sums) == expected_sums));
}

TEST_CASE("a tile is printed in order, under a name that stays text") {
  const auto kernel = [](Scope& s) {
    s.grid(1);
    print_tile("%d {} \"t\"", arange(2).transposed() * 10 + arange(2));
  };
  const Verdict verdict = simulate(expand(sm_90a, kernel), {});
  CHECK(verdict.outcome == Outcome::clean);
  std::string expected;
  for (const char* element : {"(0, 0) = 0", "(0, 1) = 1", "(1, 0) = 10", "(1, 1) = 11"}) {
    expected += std::string{"%d { } \"t\""} + element + "\n";
  }
  CHECK(verdict.printed == expected);
}
