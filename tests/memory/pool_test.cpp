#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

import cubist.reference;
import memory.harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

/// `image` is [H, W], and the window starts at `corner`.
void pool_one(Pooling pooling, const PoolOptions& options, const TensorView& image,
              std::array<i64, 2> corner, reference::Exact& exact) {
  TensorView window = image;
  for (int axis = 0; axis < 2; ++axis) {
    const i64 first = std::max<i64>(corner[axis], 0);
    window = window.slice(
        axis, first, std::min(corner[axis] + options.window[axis], image.extent(axis)) - first);
  }
  f64 largest = -INFINITY;
  f64 sum = 0;
  f64 magnitude = 0;
  for (const f64 value : reference::values_of(window)) {
    largest = std::isnan(value) || value > largest ? value : largest;
    sum += value;
    magnitude += std::abs(value);
  }
  const auto taps = static_cast<f64>(options.counts_padding ? options.window[0] * options.window[1]
                                                            : window.size());
  exact.values.push_back(pooling == Pooling::max ? largest : sum / taps);
  exact.slack.push_back(pooling == Pooling::max ? 0 : magnitude / taps * 0x1p-21);
}

void check(const Placed& x, const PoolOptions& options, const Extents& extents,
           std::optional<Target> target = {}) {
  REQUIRE(pool_extents(x, options) == extents);
  const Tensor host = x.host();
  const std::array<int, 2> stride = options.stride.value_or(options.window);
  for (const Pooling pooling : {Pooling::max, Pooling::average}) {
    CAPTURE(pooling, x.describe());
    const Placed out{x.dtype(), {extents}};
    reference::Exact exact;
    for (i64 i = 0; i < out.size(); ++i) {
      const i64 pixel = i / extents[3];
      const TensorView image =
          host.select(0, pixel / extents[2] / extents[1]).select(2, i % extents[3]);
      pool_one(pooling, options, image,
               {pixel / extents[2] % extents[1] * stride[0] - options.padding[0],
                pixel % extents[2] * stride[1] - options.padding[1]},
               exact);
    }
    run(pool_job(pooling, x, out, options), {}, target);
    expect(out, exact);
  }
}

const PoolOptions overlapping{.window = {3, 3}, .stride = {{2, 2}}, .padding = {1, 1}};

}  // namespace

TEST_CASE("pooling matches f64") {
  check(Placed::normal(DType::f16, {{2, 11, 12, 16}}), overlapping, {2, 6, 6, 16});
  check(Placed::normal(DType::f32, {{2, 9, 8, 3}}), {}, {2, 4, 4, 3}, sm_80);
  check(Placed::normal(DType::bf16, {{3, 7, 7, 24}}), {.window = {7, 7}}, {3, 1, 1, 24});
  check(Placed::normal(DType::f32, {{1, 5, 20, 4}}),
        {.window = {2, 11}, .stride = {{1, 3}}, .padding = {1, 5}, .counts_padding = false},
        {1, 6, 7, 4});
  check(Placed{DType::f32, {{0, 4, 4, 8}}}, {}, {0, 2, 2, 8});
}

TEST_CASE("pooling takes any strides, past 2^32 bytes too") {
  check(Placed::normal(DType::f16, {{2, 5, 6, 8}, Extents{240, 6, 1, 30}}), overlapping,
        {2, 3, 3, 8});
  check(Placed::normal(DType::bf16, {{3, 4, 4, 8}, Extents{(i64{1} << 30) + 16, 32, 8, 1}}),
        overlapping, {3, 2, 2, 8});
}

TEST_CASE("pooling keeps NaN and infinities, and padding never wins") {
  Numbers values(6 * 6, -1e30);
  values[0] = NAN;
  values[5] = INFINITY;
  values[35] = -INFINITY;
  check(Placed{DType::f32, {{1, 6, 6, 1}}, values}, overlapping, {1, 3, 3, 1});
}

TEST_CASE("an average is finite although its sum is not") {
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  const Placed x{dtype, {{1, 4, 4, 2}}, Numbers(32, 0x1p127)};
  const Placed out{dtype, {{1, 1, 1, 2}}};
  pool(device(), Pooling::average, x, out, {.window = {4, 4}});
  expect(out, Numbers(2, 0x1p127));
}

TEST_CASE("pooling says why it refuses") {
  const TensorView x{nullptr, DType::f16, {1, 4, 4, 8}};
  CHECK_THROWS_WITH(pool_job(Pooling::max, x, x),
                    ContainsSubstring("gives [1, 2, 2, 8], but out is f16[1, 4, 4, 8]"));
  CHECK_THROWS_WITH(pool_extents(x, {.window = {5, 2}}), ContainsSubstring("5 x 2 does not fit"));
  CHECK_THROWS_WITH(pool_extents(x, {.padding = {2, 0}}), ContainsSubstring("padding of 2"));
  CHECK_THROWS_WITH(pool_extents(x, {.stride = {{1, 0}}}), ContainsSubstring("a stride of 0"));
  CHECK_THROWS_WITH(pool_extents(x.select(0, 0), {}), ContainsSubstring("[N, H, W, C]"));
}
