// Batch norms whose statistics lie far from 1.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

import cubist.kernels.lowering;
import graph.harness;

namespace {

using namespace cubist;
using namespace cubist::testing;

struct Statistics {
  f64 gain = 1;
  f64 mean = 0;
  f64 variance = 1;
};

/// The output of a graph with a batch norm "norm", and perhaps a layer before it whose weights are
/// all `weight`. Its input "x" is of f64.
Numbers result_of(const Graph& graph, const Numbers& x, const Extents& extents, f64 weight,
                  const Statistics& statistics, LoweringMode mode = LoweringMode::inference) {
  const Device device = test_device();
  const Dag dag = LibraryLowering{device}.lower(graph, mode);
  std::map<std::string, f64> numbers{{"layer.weight", weight},
                                     {"norm.weight", statistics.gain},
                                     {"norm.running_mean", statistics.mean},
                                     {"norm.running_var", statistics.variance}};
  NamedTensors parameters;
  for (const ParameterType& each : dag.parameters()) {
    parameters[each.name] =
        TensorView{&numbers[each.name], DType::f64, {1}}.broadcast_to(each.extents);
  }
  Executor executor{device, dag, parameters};
  const Tensor input = device.upload(x, extents);
  executor.run({{"x", input}});
  return download(device, executor.output("y"));
}

}  // namespace

TEST_CASE("a batch norm's small factor does not underflow in the convolution before it") {
  // The direct kernel, the halo kernel and a product.
  const auto [channels, filters] = GENERATE(table<i64, i64>({{2, 1}, {4, 16}, {8, 1}, {64, 24}}));
  Graph graph;
  const NodeId x =
      graph.apply(ops::Cast{DType::f16}, {graph.input("x", DType::f64, {2, channels, 1, 1})});
  const NodeId conv = layers::conv2d(graph, "layer", x, {.filters = filters, .bias = false});
  graph.output("y", layers::batch_norm(graph, "norm", conv));
  Numbers input(channels, 0x1p16 / static_cast<f64>(channels));
  input.resize(2 * channels, 0);
  Numbers exact(filters, 32 * 0.005 / 200);
  exact.resize(2 * filters, -exact.front());
  const Numbers found = result_of(graph, input, {2, channels, 1, 1}, 0x1p-10,
                                  {.gain = 0.005, .mean = 32, .variance = 40'000});
  CHECK(worst_error(found, exact) < 0x1p-10);
}

TEST_CASE("a batch norm's large mean cancels after a linear layer") {
  Graph graph;
  const NodeId x = graph.apply(ops::Cast{DType::bf16}, {graph.input("x", DType::f64, {3, 1})});
  graph.output("y", layers::batch_norm(graph, "norm", layers::linear(graph, "layer", x, 1)));
  const f64 step = 1 / std::sqrt(0.6);
  const Numbers found =
      result_of(graph, {199, 200, 201}, {3, 1}, 1, {.mean = 200, .variance = 0.6});
  CHECK(worst_error(found, {-step, 0, step}) < 0x1p-8);
}

TEST_CASE("batch statistics take any finite f64") {
  const f64 size = GENERATE(1e10, 1e160, 1e230, 1.7e308);
  Graph graph;
  graph.output("y", layers::batch_norm(graph, "norm", graph.input("x", DType::f64, {3, 2})));
  const Numbers found =
      result_of(graph, {-size, 1e6, size, 1e6, size, -1e6}, {3, 2}, 0, {}, LoweringMode::training);
  const f64 unit = std::sqrt(0.5);
  CHECK(worst_error(found, {-2 * unit, unit, unit, unit, unit, -2 * unit}) < 1e-12);
}
