// A user's epilogue, in each of the four kernels.
#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

import cubist.reference;
import conv.harness;
import cubist.kernels.tuning;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

using Tile = RegisterTile<f32>;

/// A layer on whole numbers, with its plain result.
struct Convolved {
  Placed x;
  Placed weight;
  Conv2dOptions options;
  Extents extents;
  Numbers sums;

  explicit Convolved(const Layer& layer)
      : x(Placed::integers(DType::f16, {layer.image})),
        weight(Placed::integers(DType::f16, {layer.filter}, 2)),
        options{.padding = {1, 1}, .groups = layer.groups},
        extents(conv2d_extents(x, weight, options)) {
    const Placed plain{DType::f32, {extents}};
    check(x, weight, plain, options);
    sums = plain.values();
  }

  /// One for each of the sums.
  [[nodiscard]] Numbers spread(const Placed& tensor) const {
    const Tensor on_host = tensor.host();
    return reference::values_of(on_host.view().broadcast_to(extents));
  }
};

}  // namespace

TEST_CASE("a user's epilogue reads tensors of any broadcast, between the bias and the residual") {
  const auto combine = [](const Tile& sum, const Tile& gain, const Tile& shift, const Tile& place,
                          const Tile& keep) {
    return select(keep > 0, max(sum * gain + shift, place), -1);
  };
  for (const Layer& layer : layers) {
    CAPTURE(layer.image[3]);
    Convolved conv{layer};
    const i64 filters = layer.filter[0];
    const Placed bias = Placed::integers(DType::f32, {{filters}}, 3);
    const Placed gain = Placed::integers(DType::bf16, {{filters}}, 4);
    const Placed shift = Placed::integers(DType::f16, {{2, 1, 1, filters}}, 5);
    const Placed place = Placed::integers(DType::f32, {{7, 9, filters}}, 6);
    const Placed keep = Placed::integers(DType::i8, {conv.extents}, 7);
    const Placed residual = Placed::integers(DType::f32, {{9, 1}}, 8);
    conv.options.bias = bias;
    conv.options.residual = residual;
    conv.options.epilogue = Epilogue<>{combine, TensorView{gain}, TensorView{shift},
                                       TensorView{place}, TensorView{keep}};
    const Placed out{DType::f32, {conv.extents}};
    check_result(conv.x, conv.weight, out, conv.options, true,
                 [&] { conv2d(device(), conv.x, conv.weight, out, conv.options); });

    const std::array terms{conv.spread(bias),  conv.spread(gain), conv.spread(shift),
                           conv.spread(place), conv.spread(keep), conv.spread(residual)};
    Numbers expected = conv.sums;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const f64 kept =
          std::max(((expected[i] + terms[0][i]) * terms[1][i]) + terms[2][i], terms[3][i]);
      expected[i] = (terms[4][i] > 0 ? kept : -1) + terms[5][i];
    }
    expect(out, expected);
  }
}

TEST_CASE("a user's epilogue may read the output in place, and a new factor makes a new kernel") {
  for (const Layer& layer : layers) {
    Convolved conv{layer};
    const Placed out = Placed::integers(DType::f32, {conv.extents}, 3);
    Numbers expected = out.values();
    for (const f32 factor : {2.0F, 3.0F}) {
      const auto blend = [factor](const Tile& sum, const Tile& old) { return old * factor - sum; };
      conv.options.epilogue = Epilogue<>{blend, TensorView{out}};
      conv2d(device(), conv.x, conv.weight, out, conv.options);
      for (std::size_t i = 0; i < expected.size(); ++i) {
        expected[i] = (expected[i] * factor) - conv.sums[i];
      }
      expect(out, expected);
    }
  }
}

TEST_CASE("a user's gate halves the channels") {
  const Epilogue<> gate =
      Epilogue<>::gated([](const Tile& first, const Tile& second) { return first - 2 * second; });
  for (const Layer& layer : {layers[0], layers[2]}) {
    Convolved conv{layer};
    conv.options.epilogue = gate;
    const Placed out{DType::f32, {conv2d_extents(conv.x, conv.weight, conv.options)}};
    conv2d(device(), conv.x, conv.weight, out, conv.options);
    const i64 half = layer.filter[0] / 2;
    Numbers expected(out.size());
    for (i64 i = 0; i < out.size(); ++i) {
      const i64 first = (i / half * 2 * half) + (i % half);
      expected[i] = conv.sums[first] - (2 * conv.sums[first + half]);
    }
    expect(out, expected);
  }
  const TensorView x{nullptr, DType::f16, layers[1].image};
  CHECK_THROWS_WITH(
      conv2d_extents(x, {nullptr, DType::f16, layers[1].filter}, {.groups = 2, .epilogue = gate}),
      ContainsSubstring("a gate needs one group"));
}

TEST_CASE("a convolution with a user's mask of booleans is tuned against the reference") {
  const auto masked = [](const Tile& sum, const Tile& keep, const Tile& gain) {
    return select(keep > 0, tanh(sum * gain), 0);
  };
  for (const Layer& layer : layers) {
    const TensorView x{nullptr, DType::f16, layer.image};
    const TensorView weight{nullptr, DType::f16, layer.filter};
    const TensorView out{nullptr, DType::f16, {2, 5, 7, layer.filter[0]}};
    const Epilogue<> epilogue{masked, TensorView{nullptr, DType::boolean, {2, 5, 7, 1}},
                              TensorView{nullptr, DType::f32, {1}}};
    const TableEntry entry = tune_conv2d(
        device(), x, weight, out, {.groups = layer.groups, .epilogue = epilogue}, {.shortlist = 1});
    INFO(describe(entry));
    CHECK(entry.scores.at(0).standing == Standing::ranked);
  }
}
