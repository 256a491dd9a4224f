// Small whole numbers make a convolution exact.
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_container_properties.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

import cubist.reference;
import conv.harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

void check_exact(DType dtype, const Placement& image, const Placement& filter,
                 const Conv2dOptions& options, const Setting& setting = {}) {
  const Placed x = Placed::integers(dtype, image);
  const Placed weight = Placed::integers(dtype, filter, 2);
  check(x, weight, Placed{dtype, {conv2d_extents(x, weight, options)}}, options, setting);
}

const Conv2dOptions same{.padding = {1, 1}};
const Conv2dOptions uneven{.stride = {2, 3}, .padding = {3, 1}, .dilation = {2, 1}};

}  // namespace

TEST_CASE("each kind of layer gets the kernel that is meant for it") {
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const TensorView x{nullptr, DType::f16, layers[i].image};
    const TensorView weight{nullptr, DType::f16, layers[i].filter};
    const Conv2dOptions options{.groups = layers[i].groups};
    const TensorView out{nullptr, DType::f16, conv2d_extents(x, weight, options)};
    CHECK(conv2d_candidates(sm_90a, Conv2dProblem::of(x, weight, out, options)).front().index() ==
          i);
  }
}

TEST_CASE("conv2d is exact with strides, padding and dilation") {
  const Target target = GENERATE(sm_90a, sm_80);
  const DType dtype = GENERATE(DType::f16, DType::f32);
  for (const Layer& layer : layers) {
    Conv2dOptions options = uneven;
    options.groups = layer.groups;
    check_exact(dtype, {layer.image}, {layer.filter}, options, {.target = target});
  }
}

TEST_CASE("every kind of pipeline takes patches") {
  const PipelineConfig config = GENERATE(
      PipelineConfig{.tile_columns = 64, .cluster_rows = 2},
      PipelineConfig{.tile_rows = 256, .tile_columns = 64, .defers_stores = true},
      PipelineConfig{.tile_columns = 128, .ping_pong = true},
      PipelineConfig{.tile_columns = 48, .stream_k = true},
      PipelineConfig{.tile_rows = 64,
                     .tile_columns = 96,
                     .ping_pong = true,
                     .swapped = true,
                     .stream_k = true},
      PipelineConfig{.tile_columns = 96, .cluster_columns = 2, .swapped = true},
      PipelineConfig{.tile_rows = 64, .tile_columns = 64, .consumers = 1, .cluster_layers = 4},
      PipelineConfig{
          .tile_rows = 64, .tile_columns = 64, .consumers = 1, .splits = 5, .blocks_per_sm = 2});
  check_exact(DType::bf16, {{3, 13, 11, 96}}, {{136, 3, 3, 96}}, same, {config});
}

TEST_CASE("a spread of the candidates is exact with groups and a bias") {
  const i64 filters = GENERATE(40, 37);
  const Placed x = Placed::integers(DType::f16, {{2, 15, 13, 128}});
  const Placed weight = Placed::integers(DType::f16, {{2 * filters, 2, 2, 64}}, 2);
  const Placed bias = Placed::integers(DType::f16, {{2 * filters}}, 3);
  const Conv2dOptions options{.groups = 2, .bias = bias};
  const Placement results{conv2d_extents(x, weight, options)};
  const std::vector<Conv2dConfig> configs =
      conv2d_candidates(sm_90a, Conv2dProblem::of(x, weight, Placed{DType::f16, results}, options));
  constexpr std::size_t tried = 8;
  for (std::size_t i = 0; i < tried; ++i) {
    check(x, weight, Placed{DType::f16, results}, options, {configs[i * configs.size() / tried]});
  }
}

TEST_CASE("scaling each filter's result is the same as scaling the filter") {
  for (const Layer& layer : layers) {
    const Placed x = Placed::integers(DType::f16, {layer.image});
    const Placed weight = Placed::integers(DType::f16, {layer.filter}, 2);
    const Placed scales = Placed::integers(DType::f16, {{layer.filter[0]}}, 3);
    const Placed bias = Placed::integers(DType::f16, {{layer.filter[0]}}, 4);
    const std::vector<f64> factors = reference::values_of(scales.host());
    std::vector<f64> scaled = reference::values_of(weight.host());
    for (std::size_t i = 0; i < scaled.size(); ++i) {
      scaled[i] *= factors[i * factors.size() / scaled.size()];
    }

    Conv2dOptions options{.padding = {1, 1}, .groups = layer.groups, .bias = bias};
    const Placed expected{DType::f16, {conv2d_extents(x, weight, options)}};
    conv2d(device(), x, Placed{DType::f16, {layer.filter}, scaled}, expected, options);
    const Placed out{DType::f16, {expected.extents()}};
    options.scales = scales;
    conv2d(device(), x, weight, out, options);
    const bool same_results =
        reference::values_of(out.host()) == reference::values_of(expected.host());
    CHECK(same_results);
  }
}

TEST_CASE("pixel scales multiply each pixel's result") {
  for (const Layer& layer : layers) {
    const Placed x = Placed::integers(DType::f16, {layer.image});
    const Placed weight = Placed::integers(DType::f16, {layer.filter}, 2);
    const Placed scales = Placed::integers(DType::f32, {{2, 7, 9}}, 3);
    Conv2dOptions options{.padding = {1, 1}, .groups = layer.groups};
    const Placed plain{DType::f32, {conv2d_extents(x, weight, options)}};
    check(x, weight, plain, options);
    const std::vector<f64> factors = reference::values_of(scales.host());
    std::vector<f64> expected = reference::values_of(plain.host());
    for (std::size_t i = 0; i < expected.size(); ++i) {
      expected[i] *= factors[i / layer.filter[0]];
    }

    const Placed out{DType::f32, {plain.extents()}};
    options.pixel_scales = scales;
    conv2d(device(), x, weight, out, options);
    const bool same_results = reference::values_of(out.host()) == expected;
    CHECK(same_results);
  }
}

TEST_CASE("with SwiGLU, the first half of the filters gates the second") {
  const auto [channels, gates] = GENERATE(table<i64, i64>({{64, 72}, {64, 13}, {3, 20}}));
  const Placed x = Placed::integers(DType::f16, {{2, 7, 9, channels}});
  const Placed weight = Placed::integers(DType::f16, {{2 * gates, 3, 3, channels}}, 2);
  const Placed bias = Placed::integers(DType::f32, {{2 * gates}}, 3);
  Conv2dOptions options{.padding = {1, 1}, .alpha = 0x1p-6F, .bias = bias};
  const Placed plain{DType::f32, {{2, 7, 9, 2 * gates}}};
  check(x, weight, plain, options);
  const std::vector<f64> sums = reference::values_of(plain.host());

  options.activation = Activation::swiglu;
  const Placement results{conv2d_extents(x, weight, options)};
  const std::vector<Conv2dConfig> configs = conv2d_candidates(
      device().target(), Conv2dProblem::of(x, weight, Placed{DType::f32, results}, options));
  for (const Conv2dConfig& config :
       {configs.front(), configs[configs.size() / 2], configs.back()}) {
    const Placed out{DType::f32, results};
    const auto problem = Conv2dProblem::of(x, weight, out, options);
    const std::vector<KernelArgument> arguments = conv2d_arguments(x, weight, out, options);
    device()
        .load(conv2d_program(device().target(), problem, config))
        .launch({}, std::span{arguments});

    const std::vector<f64> found = reference::values_of(out.host());
    reference::Comparison comparison{DType::f32, out.size()};
    for (i64 i = 0; i < out.size(); ++i) {
      const i64 gate = (i / gates * 2 * gates) + (i % gates);
      const f64 exact = reference::silu(sums[gate]) * sums[gate + gates];
      comparison.add(i / gates, i % gates, found[i], exact, 0x1p-18 * std::abs(exact));
    }
    INFO(describe_conv2d(config) << ": " << comparison.describe());
    CHECK(comparison.passed());
  }
}

TEST_CASE("conv2d takes any number of channels and filters") {
  const auto [channels, filters] =
      GENERATE(table<i64, i64>({{1, 1}, {1, 5}, {4, 70}, {7, 16}, {9, 3}, {35, 17}, {100, 40}}));
  check_exact(DType::f16, {{2, 6, 5, channels}}, {{filters, 3, 3, channels}}, same);
}

TEST_CASE("conv2d takes any groups") {
  const auto [groups, channels, filters] = GENERATE(table<int, i64, i64>({{3, 64, 40},
                                                                          {2, 40, 5},
                                                                          {5, 6, 6},
                                                                          {3, 8, 8},
                                                                          {18, 4, 4},
                                                                          {5, 3, 2},
                                                                          {77, 1, 1},
                                                                          {6, 1, 2}}));
  check_exact(DType::bf16, {{2, 6, 7, groups * channels}}, {{groups * filters, 3, 3, channels}},
              {.padding = {1, 1}, .groups = groups});
}

TEST_CASE("conv2d takes filters of any shape") {
  check_exact(DType::f16, {{1, 21, 150, 3}}, {{64, 7, 7, 3}},
              {.stride = {2, 2}, .padding = {3, 3}});
  check_exact(DType::f16, {{9, 9, 70, 3}}, {{8, 3, 3, 3}}, same, {HaloConfig{.blocks_per_sm = 1}});
  check_exact(DType::f16, {{1, 32, 48, 3}}, {{24, 16, 16, 3}}, {.stride = {16, 16}});
  check_exact(DType::f16, {{1, 20, 30, 64}}, {{16, 2, 2, 64}}, {.stride = {9, 9}});
  check_exact(DType::f16, {{2, 9, 9, 64}}, {{16, 1, 1, 64}}, {.stride = {2, 2}});
  check_exact(DType::f16, {{1, 1, 1, 64}}, {{16, 3, 3, 64}}, {.padding = {4, 2}});
  check_exact(DType::f16, {{1, 1, 40, 32}}, {{16, 1, 5, 32}}, {.dilation = {1, 3}});
  check_exact(DType::f16, {{1, 9, 9, 3}}, {{8, 3, 3, 3}}, {.dilation = {2, 2}});
  check_exact(DType::f16, {{1, 9, 9, 16}}, {{16, 7, 7, 1}}, {.padding = {3, 3}, .groups = 16});
}

TEST_CASE("conv2d applies the whole epilogue, in place too") {
  const auto [result, activation] = GENERATE(
      table<DType, Activation>({{DType::bf16, Activation::relu}, {DType::f32, Activation::gelu}}));
  for (const Layer& layer : layers) {
    const Placed x = Placed::normal(DType::bf16, {layer.image});
    const Placed weight = Placed::normal(DType::bf16, {layer.filter}, 2);
    const Extents extents{2, 7, 9, layer.filter[0]};
    const Placed out = Placed::normal(result, {extents}, 3);
    const Placed bias = Placed::normal(result, {{extents[3]}}, 4);
    const Placed residual = Placed::normal(result, {extents}, 5);
    check(x, weight, out,
          {.padding = {1, 1},
           .groups = layer.groups,
           .alpha = 0.25F,
           .beta = -2,
           .c = out,
           .bias = bias,
           .activation = activation,
           .residual = residual},
          {.is_exact = false});
  }
}

TEST_CASE("one pixel, one column of pixels or one filter is added to in place") {
  const Layer layer =
      GENERATE(Layer{{1, 3, 3, 64}, {72, 3, 3, 64}}, Layer{{2, 7, 9, 64}, {1, 3, 3, 64}},
               Layer{{1, 3, 3, 16}, {24, 3, 3, 8}, 2}, Layer{{2, 7, 9, 32}, {2, 3, 3, 16}, 2},
               Layer{{2, 7, 3, 3}, {24, 3, 3, 3}}, Layer{{2, 7, 9, 6}, {1, 3, 3, 6}},
               Layer{{1, 3, 3, 24}, {24, 3, 3, 1}, 24}, Layer{{2, 7, 9, 2}, {1, 3, 3, 2}});
  const Placed x = Placed::integers(DType::f16, {layer.image});
  const Placed weight = Placed::integers(DType::f16, {layer.filter}, 2);
  const Placed out =
      Placed::integers(DType::f32, {conv2d_extents(x, weight, {.groups = layer.groups})}, 3);
  check(x, weight, out, {.groups = layer.groups, .residual = out});
  check(x, weight, out, {.groups = layer.groups, .beta = 2, .c = out}, {.target = sm_80});
}

TEST_CASE("f32 is rounded to tf32 only when that is allowed") {
  const Target target = GENERATE(sm_90a, sm_80);
  const Placed x{DType::f32, {{1, 3, 3, 32}}, Numbers(9 * 32, 1 + 0x3p-12)};
  const Placed weight{DType::f32, {{8, 2, 2, 32}}, Numbers(8 * 4 * 32, 1)};
  const Placed out{DType::f32, {{1, 2, 2, 8}}};
  const Device chosen = device().is_simulator() ? Device::simulator({}, target) : device();
  conv2d(chosen, x, weight, out);
  expect(out, Numbers(32, 128 * (1 + 0x3p-12)));
  conv2d(chosen, x, weight, out, {.tf32 = true});
  expect(out, Numbers(32, 128 * (1 + 0x1p-10)));
  check_exact(DType::f32, {{2, 7, 9, 41}}, {{20, 3, 3, 41}}, {.tf32 = true}, {.target = target});
}

TEST_CASE("a NaN reaches only the windows and the group that hold it") {
  for (const Layer& layer : layers) {
    Numbers values = Placed::integers(DType::f16, {layer.image}).values();
    values[layer.image[3] * (9 * 3 + 4)] = NAN;
    values.back() = INFINITY;
    const Placed x{DType::f16, {layer.image}, values};
    const Placed weight = Placed::integers(DType::f16, {layer.filter}, 2);
    const Placed out{DType::f16, {{2, 7, 9, layer.filter[0]}}};
    const Placed unread{DType::f16, {out.extents()}};
    check(x, weight, out, {.padding = {1, 1}, .groups = layer.groups, .beta = 0, .c = unread});
  }
}

TEST_CASE("conv2d reads NCHW and OIHW, and writes a slice of channels") {
  const auto channels_first = [](const Extents& e) {
    return Placement{e, Extents{e[1] * e[2] * e[3], e[2], 1, e[1] * e[2]}, 1};
  };
  for (const Layer& layer : layers) {
    const i64 pitch = layer.filter[0] + 3;
    check(
        Placed::integers(DType::f16, channels_first(layer.image)),
        Placed::integers(DType::f16, channels_first(layer.filter), 2),
        Placed{DType::f16, {{2, 7, 9, layer.filter[0]}, Extents{63 * pitch, 9 * pitch, pitch, 1}}},
        {.padding = {1, 1}, .groups = layer.groups});
  }
}

TEST_CASE("the halo and direct kernels write into a larger image") {
  for (const Layer& layer : {layers[2], layers[3]}) {
    const i64 filters = layer.filter[0];
    const Placement inner{{2, 7, 9, filters}, Extents{99 * filters, 11 * filters, filters, 1}};
    check(Placed::integers(DType::f16, {layer.image}),
          Placed::integers(DType::f16, {layer.filter}, 2), Placed{DType::f16, inner},
          {.padding = {1, 1}, .groups = layer.groups});
  }
}

TEST_CASE("conv2d reaches past 2^32 bytes") {
  constexpr i64 far = (i64{1} << 31) + 64;
  for (const Layer& layer : layers) {
    const i64 channels = layer.image[3];
    const Placed x = Placed::integers(
        DType::f16, {{2, 3, 3, channels}, Extents{far, 3 * channels, channels, 1}});
    const Placed out{DType::f16, {{2, 1, 1, layer.filter[0]}, Extents{far, far, far, 1}}};
    const Placed weight = Placed::integers(DType::f16, {layer.filter}, 2);
    const Conv2dOptions options{.groups = layer.groups};
    check(x, weight, out, options);
    device().fill_bytes(out, 0xff);
    check_result(x, weight, out, options, true, [&] { conv2d(device(), x, weight, out, options); });
  }
}

TEST_CASE("no images or no filters give nothing, and no channels give the bias") {
  for (const Layer& layer : layers) {
    check_exact(DType::f16, {{0, 7, 9, layer.image[3]}}, {layer.filter}, {.groups = layer.groups});
    check_exact(DType::f16, {layer.image}, {{0, 3, 3, layer.filter[3]}}, {.groups = layer.groups});
  }
  const Placed bias = Placed::integers(DType::f16, {{5}});
  check(Placed{DType::f16, {{1, 4, 4, 0}}}, Placed{DType::f16, {{5, 3, 3, 0}}},
        Placed{DType::f16, {{1, 2, 2, 5}}}, {.bias = bias});
}

TEST_CASE("conv2d says why it refuses") {
  const TensorView x{nullptr, DType::f16, {1, 8, 8, 16}};
  const TensorView weight{nullptr, DType::f16, {4, 3, 3, 16}};
  const TensorView out{nullptr, DType::f16, {1, 6, 6, 4}};
  const auto shapes = ContainsSubstring("x is f16[1, 8, 8, 16] and weight is f16[4, 3, 3, 16]");
  CHECK_THROWS_WITH(conv2d_extents(x, weight, {.groups = 2}),
                    shapes && ContainsSubstring("2 groups"));
  CHECK_THROWS_WITH(conv2d_extents(x, weight, {.groups = 0}), shapes);
  CHECK_THROWS_WITH(conv2d_extents(x, weight, {.dilation = {4, 1}}),
                    shapes && ContainsSubstring("does not fit"));
  CHECK_THROWS_WITH(conv2d_extents(x, weight, {.stride = {1, 0}}),
                    ContainsSubstring("positive stride"));
  CHECK_THROWS_WITH(conv2d_extents(x, weight, {.padding = {1 << 30, 0}}), shapes);
  CHECK_THROWS_WITH(conv2d_extents(x.select(0, 0), weight), ContainsSubstring("[N, H, W, C]"));
  CHECK_THROWS_WITH(Conv2dProblem::of(x, weight, x),
                    ContainsSubstring("gives [1, 6, 6, 4], but out is"));
  CHECK_THROWS_WITH(Conv2dProblem::of(x, {nullptr, DType::bf16, weight.extents()}, out),
                    ContainsSubstring("the same in both"));
  CHECK_THROWS_WITH(Conv2dProblem::of(x, weight, out.permuted({0, 2, 1, 3})),
                    ContainsSubstring("evenly spaced"));
  CHECK_THROWS_WITH(
      Conv2dProblem::of(x, weight, out, {.bias = TensorView{nullptr, DType::f16, {5}}}),
      ContainsSubstring("needs f16[4]"));
  CHECK_THROWS_WITH(Conv2dProblem::of(x, weight, out, {.beta = 1}),
                    ContainsSubstring("there is none"));
  CHECK_THROWS_WITH(Conv2dProblem::of(x, weight, out, {.c = out}), ContainsSubstring("no beta"));
  CHECK_THROWS_WITH(
      Conv2dProblem::of(x, weight, {nullptr, DType::f16, out.extents(), {72, 12, 2, 1}}),
      ContainsSubstring("overlap"));
  CHECK_THROWS_WITH(conv2d_extents(x, weight.slice(0, 0, 3), {.activation = Activation::swiglu}),
                    ContainsSubstring("an even number of filters"));
  const TensorView half = out.slice(3, 0, 2);
  CHECK_THROWS_WITH(
      Conv2dProblem::of(x, weight, half, {.activation = Activation::swiglu, .residual = half}),
      ContainsSubstring("no residual"));
  CHECK_THROWS_WITH(Conv2dProblem::of(x, weight, out, {.scales = half}),
                    ContainsSubstring("scales must be f16[4], or f32"));
  CHECK_THROWS_WITH(Conv2dProblem::of(x, weight, out, {.pixel_scales = half}),
                    ContainsSubstring("pixel_scales must be f16[1, 6, 6]"));
  CHECK_THROWS_WITH(conv2d_program(sm_90a, Conv2dProblem::of(x, weight, out),
                                   PipelineConfig{.cluster_columns = 2}),
                    ContainsSubstring("not multicast"));
}

TEST_CASE("a convolution refuses arguments that were made for other options") {
  const Placed x = Placed::integers(DType::f32, {{1, 5, 5, 1}});
  const Placed weight = Placed::integers(DType::f32, {{1, 3, 3, 1}});
  const Placed number = Placed::integers(DType::f32, {{1}});
  const Placed out{DType::f32, {{1, 5, 5, 1}}};
  const Executable kernel = device().load(conv2d_program(
      device().target(), Conv2dProblem::of(x, weight, out, {.padding = {1, 1}, .bias = number})));
  const auto check_refused = [&](const Conv2dOptions& options, const std::string& option) {
    CHECK_THROWS_WITH(kernel.launch({}, conv2d_arguments(x, weight, out, options)),
                      ContainsSubstring("its arguments for " + option));
  };
  check_refused({.padding = {1, 1}, .bias = number, .activation = Activation::relu},
                "activation = relu");
  check_refused({.padding = {2, 2}, .dilation = {2, 2}, .bias = number}, "padding = 2 x 2");
  check_refused({.padding = {1, 1}, .scales = number}, "scales = a tensor");
}
