// The batch is dynamic: in the ordinary call within a size class, and in a shipped program for all.
#include <array>
#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <variant>
#include <vector>

import conv.harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

enum class Order : u8 { nhwc, nchw, chwn };

/// Small images for each kernel, and for the packing pass before each implicit GEMM.
struct Small {
  i64 channels;
  i64 filters;
  int groups = 1;
  Order order = Order::nhwc;
};

constexpr std::array<Small, 8> smalls{{{64, 24},
                                       {16, 24, 2},
                                       {3, 16},
                                       {16, 16, 16},
                                       {40, 16, 1, Order::nchw},
                                       {12, 8},
                                       {3, 8, 1, Order::chwn},
                                       {32, 8, 1, Order::chwn}}};

constexpr i64 height = 3;
constexpr i64 width = 5;

/// A call with a whole epilogue.
struct Batch {
  Placed x;
  Placed weight;
  Placed out;
  Placed bias;
  Placed mask;
  Placed residual;
  Conv2dOptions options;

  Batch(const Small& layer, i64 images, u64 seed)
      : x(Placed::integers(DType::f16, placement(layer, images), seed)),
        weight(
            Placed::integers(DType::f16, {{layer.filters, 3, 3, layer.channels / layer.groups}})),
        out(DType::f16, {{images, height, width, layer.filters}}),
        bias(Placed::integers(DType::f16, {{layer.filters}}, seed + 1)),
        mask(Placed::integers(DType::f16, {{images, height, width}}, seed + 2)),
        residual(Placed::integers(DType::f16, {out.extents()}, seed + 3)),
        options{.padding = {1, 1},
                .groups = layer.groups,
                .bias = bias,
                .pixel_scales = mask,
                .residual = residual} {}

  static Placement placement(const Small& layer, i64 n) {
    const i64 c = layer.channels;
    const std::array<Extents, 3> strides{{{height * width * c, width * c, c, 1},
                                          {c * height * width, width, 1, height * width},
                                          {1, width * n, n, height * width * n}}};
    return {{n, height, width, c}, strides.at(static_cast<int>(layer.order))};
  }
};

}  // namespace

TEST_CASE("the ordinary call is exact for seeded batches, in every kernel") {
  std::mt19937_64 engine{14};
  for (const Small& layer : smalls) {
    for (int trial = 0; trial < 6; ++trial) {
      const auto images = static_cast<i64>(1 + (engine() % (trial < 2 ? 4 : 40)));
      CAPTURE(layer.channels, layer.groups, images);
      const Batch batch{layer, images, engine()};
      check_result(batch.x, batch.weight, batch.out, batch.options, true,
                   [&] { conv2d(device(), batch.x, batch.weight, batch.out, batch.options); });
    }
  }
}

TEST_CASE("a size class of batches loads one kernel, unless the exact one is asked for") {
  const Device simulator = Device::simulator();
  for (const Layer& layer : layers) {
    const Tensor x = simulator.allocate(DType::bf16, {1024, 5, 4, layer.image[3]});
    const Tensor weight = simulator.allocate(DType::bf16, layer.filter);
    const Tensor out = simulator.allocate(DType::bf16, {1024, 3, 2, layer.filter[0]});
    const auto loads_for = [&](i64 first, i64 last, bool exact) {
      const i64 before = op::cache_statistics().loads;
      for (i64 images = first; images <= last; ++images) {
        conv2d_workspace_bytes(simulator, x.slice(0, 0, images), weight, out.slice(0, 0, images),
                               {.groups = layer.groups, .exact = exact});
      }
      return op::cache_statistics().loads - before;
    };
    CAPTURE(layer.image[3]);
    CHECK(loads_for(897, 1024, false) == 1);
    CHECK(loads_for(1000, 1001, true) == 2);

    // Four classes to a doubling, and those whose configs are the same share their kernel.
    const bool has_one_config = layer.image[3] == 3 || layer.groups == 24;
    CHECK(loads_for(1, 256, false) <= (has_one_config ? 1 : 28));
  }
}

TEST_CASE("a program for any batch takes them all") {
  const Target target = GENERATE(sm_90a, sm_80);
  const Device chosen = device().is_simulator() ? Device::simulator({}, target) : device();
  for (const Small& layer : std::span{smalls}.first(6)) {
    const Batch typical{layer, 8, 1};
    const Executable kernel =
        chosen.load(conv2d_call(typical.x, typical.weight, typical.out, typical.options)
                        .dynamic()
                        .program(chosen.target()));
    for (const i64 images : {0, 1, 19}) {
      CAPTURE(layer.channels, layer.groups, images);
      const Batch batch{layer, images, 2};
      check_result(batch.x, batch.weight, batch.out, batch.options, true, [&] {
        kernel.launch({}, conv2d_arguments(batch.x, batch.weight, batch.out, batch.options));
      });
    }
  }
}

TEST_CASE("split-K and stream-K take any batch") {
  const PipelineConfig config = GENERATE(
      PipelineConfig{.tile_rows = 64, .tile_columns = 32, .consumers = 1, .cluster_layers = 2},
      PipelineConfig{.tile_rows = 64, .tile_columns = 32, .consumers = 1, .splits = 3},
      PipelineConfig{.tile_rows = 64, .tile_columns = 32, .consumers = 1, .stream_k = true});
  const Batch typical{smalls[0], 2, 1};
  const Executable kernel =
      device().load(conv2d_call(typical.x, typical.weight, typical.out, typical.options)
                        .dynamic()
                        .program(device().target(), config));
  for (const i64 images : {1, 21}) {
    const Batch batch{smalls[0], images, 2};
    check_result(batch.x, batch.weight, batch.out, batch.options, true, [&] {
      kernel.launch({}, conv2d_arguments(batch.x, batch.weight, batch.out, batch.options));
    });
  }
}

TEST_CASE("a program for any batch refuses tensors whose batches differ") {
  for (const Small& layer : std::span{smalls}.first(4)) {
    const Batch two{layer, 2, 1};
    const Batch three{layer, 3, 1};
    const op::AnyCall call = conv2d_call(two.x, two.weight, two.out, two.options).dynamic();
    const Executable kernel = device().load(call.program(device().target()));
    const std::vector<KernelArgument> others =
        conv2d_arguments(three.x, three.weight, three.out, three.options);
    for (const std::size_t place : {std::size_t{2}, others.size() - 1}) {
      std::vector<KernelArgument> arguments = call.arguments();
      arguments[place] = others[place];
      CHECK_THROWS_WITH(kernel.launch({}, arguments), ContainsSubstring("x has 2 images"));
    }
    const Batch one{layer, 1, 1};
    CHECK_THROWS_WITH(conv2d_call(one.x, one.weight, one.out, one.options).dynamic(),
                      ContainsSubstring("a typical N of at least 2"));
  }
}

TEST_CASE("a size class takes the largest batch that the exact kernel does") {
  // Asking for the workspace checks a launch, and touches no memory.
  const Device simulator = Device::simulator();
  const auto far = [](u64 place, const Extents& extents) {
    return TensorView{std::bit_cast<void*>(place << 44), DType::f16, extents};
  };
  for (const Small& layer : std::span{smalls}.first(6)) {
    for (const i64 images : {i64{3'000'000}, ((i64{1} << 31) - (1 << 16)) / (height * width)}) {
      CAPTURE(layer.channels, layer.groups, images);
      const Placement image = Batch::placement(layer, images);
      const TensorView x = far(1, image.extents).as_strided(image.extents, *image.strides);
      const TensorView weight = far(2, {layer.filters, 3, 3, layer.channels / layer.groups});
      const TensorView out = far(3, {images, height, width, layer.filters});
      Conv2dOptions options{.padding = {1, 1}, .groups = layer.groups, .residual = out};
      const i64 for_class = conv2d_workspace_bytes(simulator, x, weight, out, options);
      options.exact = true;
      CHECK(conv2d_workspace_bytes(simulator, x, weight, out, options) == for_class);
    }
  }
}
