#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <cstddef>
#include <functional>
#include <numbers>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

import cubist.reference;
import cubist.matmul_harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

constexpr i64 m = 270;
constexpr i64 k = 200;

/// One for each way that an epilogue's inputs come and its result goes.
std::vector<MatmulConfig> every_route() {
  return {PipelineConfig{.cluster_rows = 2, .defers_stores = true},
          PipelineConfig{.tile_rows = 256, .tile_columns = 80, .cluster_columns = 2},
          PipelineConfig{.tile_columns = 64, .ping_pong = true},
          PipelineConfig{.tile_columns = 32, .consumers = 1, .blocks_per_sm = 2},
          PipelineConfig{.tile_columns = 64, .swapped = true},
          PipelineConfig{.tile_columns = 64, .cluster_layers = 2},
          PipelineConfig{.tile_columns = 128, .splits = 2},
          PipelineConfig{.tile_columns = 64, .stream_k = true},
          SmallConfig{.rows = 32, .columns = 32, .depth = 32},
          BufferedConfig{{.tile = {32, 32, 64}}, Loading::async_cyclic}};
}

void run(const Device& device, const MatmulConfig& config, const Guarded& a, const Guarded& b,
         const Guarded& out, const MatmulOptions& options) {
  const auto problem = MatmulProblem::of(a.on_device(), b.on_device(), out.on_device(), options);
  device.load(matmul_program(sm_90a, problem, config))
      .launch({}, matmul_arguments(a.on_device(), b.on_device(), out.on_device(), options));
}

TensorView vector_of(const Guarded& row) {
  return row.on_device().select(0, 0);
}

}  // namespace

TEST_CASE("scales, alpha, beta * c, bias, ReLU and a residual are exact, with c in place") {
  const auto [n, storage] =
      GENERATE(table<i64, Storage>({{296, Storage::rows}, {75, Storage::unaligned_rows}}));
  const Device device = small_device();
  const Guarded a = guarded_integers(device, DType::bf16, {m, k}, 1);
  const Guarded b = guarded_integers(device, DType::bf16, {k, n}, 2, Storage::columns);
  const Guarded bias = guarded_integers(device, DType::bf16, {1, n}, 3, storage);
  const Guarded row_scales = guarded_integers(device, DType::f32, {1, m}, 4);
  const Guarded column_scales = guarded_integers(device, DType::f32, {1, n}, 5, storage);
  const Guarded residual = guarded_integers(device, DType::bf16, {m, 1}, 6);
  const Tensor c = reference::random_integers(DType::bf16, {m, n}, 7, 100);

  std::vector<f64> exact = exact_product(a, b);
  const std::vector<f64> addends = reference::values_of(c);
  const std::vector<f64> biases = bias.values();
  const std::vector<f64> by_row = row_scales.values();
  const std::vector<f64> by_column = column_scales.values();
  const std::vector<f64> residuals = residual.values();
  for (i64 i = 0; i < m * n; ++i) {
    const f64 product = 0.25 * by_row[i / n] * by_column[i % n] * exact[i];
    exact[i] = reference::relu(product + 0.5 * addends[i] + biases[i % n]) + residuals[i / n];
  }
  for (const MatmulConfig& config : every_route()) {
    CAPTURE(n, describe(config));
    const Guarded out{device, c, storage};
    run(device, config, a, b, out,
        {.alpha = 0.25F,
         .beta = 0.5F,
         .c = out.on_device(),
         .bias = vector_of(bias),
         .row_scales = vector_of(row_scales),
         .column_scales = vector_of(column_scales),
         .activation = Activation::relu,
         .residual = residual.on_device()});
    check_holds(out, exact);
  }
}

TEST_CASE("one row or one column is added to in place") {
  const auto [rows, columns] = GENERATE(table<i64, i64>({{1, 136}, {136, 1}, {1, 1}}));
  const Device device = small_device();
  const Guarded a = guarded_integers(device, DType::bf16, {rows, k}, 1);
  const Guarded b = guarded_integers(device, DType::bf16, {k, columns}, 2, Storage::columns);
  const Tensor before = reference::random_integers(DType::f32, {rows, columns}, 3, 100);
  std::vector<f64> exact = exact_product(a, b);
  std::ranges::transform(exact, reference::values_of(before), exact.begin(), std::plus{});
  const bool as_c = GENERATE(false, true);
  for (const MatmulConfig& config : every_route()) {
    CAPTURE(rows, columns, as_c, describe(config));
    const Guarded out{device, before};
    run(device, config, a, b, out,
        as_c ? MatmulOptions{.beta = 1, .c = out.on_device()}
             : MatmulOptions{.residual = out.on_device()});
    check_holds(out, exact);
  }
}

TEST_CASE("the epilogue and each activation follow the manual's formulas") {
  const Device device = test_device();
  const std::vector<f32> b{-1.5F, 0.25F, 2, -3};
  const std::vector<f32> column_scales{1, 2, 0.5F, -1};
  const std::vector<f32> c{4, -2, 1, 0};
  const std::vector<f32> bias{0.5F, 0, -1, 0.25F};
  const auto z = [&](int j) { return 0.25 * 3 * column_scales[j] * (2 * b[j]) - c[j] + bias[j]; };
  const auto silu = [](f64 x) { return x / (1 + std::exp(-x)); };
  const auto formula = [&](Activation activation, int j) -> f64 {
    switch (activation) {
      case Activation::linear:
        return z(j) + 7;
      case Activation::relu:
        return std::max(z(j), 0.0) + 7;
      case Activation::gelu:
        return z(j) * (1 + std::erf(z(j) / std::numbers::sqrt2)) / 2 + 7;
      case Activation::silu:
        return silu(z(j)) + 7;
      default:
        return silu(z(j)) * z(j + 2);
    }
  };
  const Activation activation = GENERATE(Activation::linear, Activation::relu, Activation::gelu,
                                         Activation::silu, Activation::swiglu);
  const bool is_gated = activation == Activation::swiglu;
  const Tensor weights = device.upload(b, {1, 4});
  const Tensor addends = device.upload(c);
  const Tensor biases = device.upload(bias);
  const Tensor factors = device.upload(column_scales);
  const Tensor numbers = device.upload(std::vector<f32>{2, 3, 7});
  const auto number = [&](int i) { return numbers.slice(0, i, 1); };
  const Tensor out = device.allocate(DType::f32, {1, is_gated ? 2 : 4});
  matmul(device, number(0).reshaped({1, 1}), weights, out,
         {.alpha = 0.25F,
          .beta = -1,
          .c = addends,
          .bias = biases,
          .row_scales = number(1),
          .column_scales = factors,
          .activation = activation,
          .residual = is_gated ? std::nullopt : std::optional{number(2)}});
  const std::vector<f32> found = device.download<f32>(out);
  for (int j = 0; j < std::ssize(found); ++j) {
    CAPTURE(name_of(activation), j);
    CHECK(std::abs(found[j] - formula(activation, j)) <= 0x1p-18 * std::abs(found[j]));
  }
}

TEST_CASE("GELU, SiLU and SwiGLU give zero at minus infinity, and keep a NaN") {
  const Activation activation = GENERATE(Activation::gelu, Activation::silu, Activation::swiglu);
  const Device device = test_device();
  const Tensor b = device.upload(std::vector<f32>{1, 1}, {1, 2});
  const Tensor zeros = device.upload(std::vector<f32>(3), {3, 1});
  const Tensor c = device.upload(std::vector<f32>{-INFINITY, 2, INFINITY, 2, NAN, 2}, {3, 2});
  const Tensor out = device.allocate(DType::f32, matmul_extents(zeros, b, activation));
  matmul(device, zeros, b, out, {.beta = 1, .c = c, .activation = activation});
  const std::vector<f32> found = device.download<f32>(out.select(1, 0));
  CHECK(found[0] == 0);
  CHECK(found[1] == INFINITY);
  CHECK(std::isnan(found[2]));
}

TEST_CASE("sums of int8 products never wrap") {
  const Target target = GENERATE(sm_90a, sm_80);
  const Device device = Device::simulator({}, target);  // a fault would end a GPU's context
  const TensorView deep{nullptr, DType::i8, {1, 131072}};
  CHECK_THROWS_WITH(MatmulProblem::of(deep, deep.transposed(), {nullptr, DType::f32, {1, 1}}),
                    ContainsSubstring("beyond K = 131071"));

  constexpr i32 sum = 128 * 128 * 1024;
  const Tensor x = device.upload(std::vector(20 * 1024, i8{-128}), {20, 1024});
  const Tensor out = device.upload(std::vector(20 * 20, 0x7fffffff - sum), {20, 20});
  const MatmulOptions in_place{.beta = 1, .c = out};
  matmul(device, x, x.transposed(), out, in_place);
  CHECK(device.download<i32>(out) == std::vector(20 * 20, 0x7fffffff));
  const auto too_large = ContainsSubstring("passes the range of i32");
  CHECK_THROWS_WITH(matmul(device, x, x.transposed(), out, in_place), too_large);
  CHECK_THROWS_WITH(matmul(device, x, x.transposed(), out, {.alpha = 128}), too_large);
}

TEST_CASE("SwiGLU multiplies SiLU of the first half of the columns by the second, after the bias") {
  const auto [half, storage] = GENERATE(
      table<i64, Storage>({{136, Storage::columns}, {136, Storage::rows}, {75, Storage::rows}}));
  const Device device = small_device();
  const Guarded a = guarded_integers(device, DType::f16, {m, k}, 1);
  const Guarded b = guarded_integers(device, DType::f16, {k, 2 * half}, 2, storage);
  const Guarded bias = guarded_integers(device, DType::f32, {1, 2 * half}, 3);
  const std::vector<f64> product = exact_product(a, b);
  const std::vector<f64> biases = bias.values();
  const MatmulConfig config =
      GENERATE(MatmulConfig{PipelineConfig{.cluster_rows = 2}},
               MatmulConfig{PipelineConfig{.tile_columns = 128, .splits = 2}},
               MatmulConfig{BufferedConfig{{.tile = {32, 32, 64}}, Loading::sync_cyclic}});
  CAPTURE(half, storage, describe(config));
  const Guarded out = Guarded::poisoned(device, DType::f32, {m, half});
  run(device, config, a, b, out,
      {.alpha = 0x1p-5F, .bias = vector_of(bias), .activation = Activation::swiglu});

  const std::vector<f64> found = out.values();
  i64 wrong = 0;
  for (i64 i = 0; i < m * half; ++i) {
    const auto part = [&](i64 column) {
      return product[i / half * 2 * half + column] / 32 + biases[column];
    };
    const f64 exact = reference::silu(part(i % half)) * part(half + i % half);
    wrong += std::abs(found[i] - exact) <= 0x1p-18 * std::abs(exact) ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE("each activation is within one rounding of f64 on normal values") {
  const auto [activation, function] =
      GENERATE(table<Activation, f64 (*)(f64)>({{Activation::linear, reference::linear},
                                                {Activation::relu, reference::relu},
                                                {Activation::gelu, reference::gelu},
                                                {Activation::silu, reference::silu}}));
  const Device device = test_device();
  const Guarded a{device, reference::random_normal(DType::bf16, {150, 72}, 1)};
  const Guarded b{device, reference::random_normal(DType::bf16, {72, 136}, 2), Storage::columns};
  const Guarded c{device, reference::random_normal(DType::bf16, {150, 136}, 3)};
  const Tensor out = device.allocate(DType::bf16, {150, 136});
  matmul(device, a.on_device(), b.on_device(), out,
         {.alpha = 0.25F, .beta = 0.5F, .c = c.on_device(), .activation = activation});

  const Tensor found = Device::simulator().allocate(DType::bf16, out.extents());
  device.download(out, found);
  const auto comparison = reference::check_matmul(
      a.on_host(), b.on_host(), found,
      {.alpha = 0.25, .beta = 0.5, .c = c.on_host(), .activation = function});
  INFO(comparison.describe());
  CHECK(comparison.passed());
}

TEST_CASE("int8 is summed in i32, and dequantized by one scale for each operand") {
  const Target target = GENERATE(sm_90a, sm_80);
  const Device device = test_device();
  constexpr i64 depth = 2048;
  const Tensor x = device.upload(std::vector(32 * depth, i8{127}), {32, depth});
  const Tensor ones = device.upload(std::vector(32 * 32, 1), {32, 32});
  const Tensor sums = device.allocate(DType::i32, {32, 32});
  // Odd, and past 2^24, so that it would not survive f32.
  matmul(device, x, x.transposed(), sums, {.alpha = 3, .beta = 1, .c = ones, .features = target});
  CHECK(device.download<i32>(sums).back() == 3 * 127 * 127 * depth + 1);

  const Tensor scales = device.upload(std::vector{0.25F, 0x1p-10F});
  const Tensor out = device.allocate(DType::f32, {32, 32});
  matmul(device, x, x.transposed(), out,
         {.row_scales = scales.slice(0, 0, 1),
          .column_scales = scales.slice(0, 1, 1),
          .features = target});
  CHECK(device.download<f32>(out).back() == 127 * 127 / 2.0F);
}

TEST_CASE("the epilogue on NaN and on an empty product") {
  const Device device = test_device();
  const Tensor ones = device.upload(std::vector(8 * 8, bf16{1}), {8, 8});
  const Tensor nans = device.upload(std::vector(8 * 8, bf16{std::nan("")}), {8, 8});
  const Tensor out = device.allocate(DType::bf16, {8, 8});
  const auto last = [&] { return static_cast<f64>(device.download<bf16>(out).back()); };

  SECTION("c is not read when beta is 0") {
    matmul(device, ones, ones, out, {.beta = 0, .c = nans});
    CHECK(last() == 8);
  }
  SECTION("a c with no beta is refused, even after a call that gave a beta of 0") {
    matmul(device, ones, ones, out, {.beta = 0, .c = nans});
    CHECK_THROWS_WITH(matmul(device, ones, ones, out, {.c = nans}), ContainsSubstring("no beta"));
  }
  SECTION("c is not read by a kernel that learns at launch that beta is 0") {
    const auto problem = MatmulProblem::of(ones, ones.transposed(), out, {.beta = 1, .c = nans});
    for (const MatmulConfig& config : every_route()) {
      INFO(describe(config));
      device.fill_bytes(out, 0);
      device.load(matmul_program(sm_90a, problem, config))(ones, ones.transposed(), out, 0.0F,
                                                           nans);
      CHECK(last() == 8);
    }
  }
  SECTION("ReLU keeps a NaN") {
    matmul(device, ones, nans, out, {.activation = Activation::relu});
    CHECK(std::isnan(last()));
  }
  SECTION("K = 0 leaves beta * c") {
    matmul(device, ones.slice(1, 0, 0), ones.slice(0, 0, 0), out, {.beta = 3, .c = ones});
    CHECK(last() == 3);
  }
}

TEST_CASE("a user's lambda and tensors join Relu, in a kernel for any shape") {
  using MP = Precision<f16>;
  const auto kernel = [](Scope& s, TmaIn<f16> a, TmaIn<f16> b, In<f16, 2> c, In<u8, 2> keep,
                         Value<f32> beta, TmaOut<f16> out) {
    const Epilogue<> dropout{[](auto x, auto kept) { return select(kept > 0, x * 2, 0); }, keep};
    constexpr auto config = checked<MP>(PipelineConfig{.tile_columns = 64}, sm_90a);
    pipelined_matmul<MP>(s, config, a, b, out, Relu<f32>{1, beta, c}.then(dropout));
  };
  const Device device = small_device();
  const Executable loaded = device.load(expand(sm_90a, kernel));
  for (const i64 n : {72, 200}) {
    const Guarded a = guarded_integers(device, DType::f16, {m, k}, 1);
    const Guarded b = guarded_integers(device, DType::f16, {k, n}, 2);
    const Guarded c = guarded_integers(device, DType::f16, {m, n}, 3, Storage::columns);
    std::vector<u8> mask(m * n);
    std::ranges::generate(mask, [i = 0]() mutable { return i++ % 3; });
    const Guarded out = Guarded::poisoned(device, DType::f16, {m, n});
    loaded(a.on_device(), b.on_device(), c.on_device(), device.upload(mask, {m, n}), 3.0F,
           out.on_device());

    std::vector<f64> exact = exact_product(a, b);
    const std::vector<f64> addends = c.values();
    for (std::size_t i = 0; i < exact.size(); ++i) {
      exact[i] = mask[i] > 0 ? 2 * reference::relu(exact[i] + 3 * addends[i]) : 0;
    }
    check_holds(out, exact);
    CHECK_THROWS_WITH(loaded(a.on_device(), b.on_device(), c.on_device().slice(0, 0, 8),
                             device.upload(mask, {m, n}), 3.0F, out.on_device()),
                      ContainsSubstring("input of 8 x"));
  }
}

TEST_CASE("a program refuses arguments that were made for other options") {
  const Device device = test_device();
  const Tensor a = device.upload(std::vector{1.0F}, {1, 1});
  const Tensor number = device.upload(std::vector{10.0F});
  const Tensor out = device.allocate(DType::f32, {1, 1});
  const auto load = [&](const MatmulOptions& options) {
    return device.load(matmul_program(device.target(), MatmulProblem::of(a, a, out, options)));
  };
  const Executable kernel = load({.alpha = 2, .bias = number});
  const auto launch = [&](const MatmulOptions& options) {
    kernel.launch({}, matmul_arguments(a, a, out, options));
    return device.download<f32>(out).front();
  };
  CHECK_THROWS_WITH(
      launch({.alpha = 2, .bias = number, .activation = Activation::relu}),
      ContainsSubstring("made for activation = linear, but its arguments for activation = relu;"));
  CHECK_THROWS_WITH(launch({.alpha = 2, .column_scales = number}),
                    ContainsSubstring("column_scales = none"));
  CHECK_THROWS_WITH(launch({.bias = number}), ContainsSubstring("alpha = none"));
  CHECK_THROWS_WITH(load({.tf32 = true}).launch({}, matmul_arguments(a, a, out)),
                    ContainsSubstring("tf32 = false"));
  CHECK(launch({.alpha = 3, .bias = number, .tf32 = true}) == 13);
  kernel(a, a, out, 4.0F, number);
  CHECK(device.download<f32>(out).front() == 14);
}

TEST_CASE("a bias of f32 keeps its digits on every route to a 16-bit result") {
  const Device device = test_device();
  constexpr i64 n = 136;
  const Tensor a = device.upload(std::vector(m * 64, bf16{1}), {m, 64});
  const Tensor b = device.upload(std::vector(n * 64, bf16{8}), {n, 64});
  std::vector<f32> addends;
  for (int column = 0; column < n; ++column) {
    addends.push_back(static_cast<f32>(column) / 2 - 512);
  }
  const Tensor bias = device.upload(addends);
  for (const MatmulConfig& config : every_route()) {
    CAPTURE(describe(config));
    const Tensor out = device.allocate(DType::bf16, {m, n});
    const auto problem = MatmulProblem::of(a, b.transposed(), out, {.bias = bias});
    device.load(matmul_program(sm_90a, problem, config))
        .launch({}, matmul_arguments(a, b.transposed(), out, {.bias = bias}));
    const std::vector<bf16> found = device.download<bf16>(out);
    i64 wrong = 0;
    for (i64 i = 0; i < m * n; ++i) {
      wrong += decode(DType::bf16, to_bits(found[i])) != addends[i % n] + 512 ? 1 : 0;
    }
    CHECK(wrong == 0);
  }
}
