// Every op, random graphs and tiny models, lowered by the library and held to the interpreter.
#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <variant>
#include <vector>

import cubist.kernels.lowering;
import graph.harness;
import samples.gpt2;
import samples.resnet;

namespace {

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;
using Reduce = ops::Reduce::Kind;

/// Two roundings to the type; for f32, those of a short sum.
f64 tolerance_of(DType dtype) {
  const std::map<DType, f64> tolerances{
      {DType::f16, 0x1p-10}, {DType::bf16, 0x1p-7}, {DType::f32, 0x1p-19}, {DType::f64, 0x1p-48}};
  return tolerances.contains(dtype) ? tolerances.at(dtype) : 0;
}

void check_result(Graph graph, const GraphOp& op, const std::vector<NodeId>& operands) {
  const NodeId result = graph.apply(op, operands);
  graph.output("y", result);
  CAPTURE(kind_of(op), graph[result].type.describe());
  const Device device = test_device();
  CHECK(Trial(device, graph, LibraryLowering{device}).error() <=
        tolerance_of(graph[result].type.dtype));
}

void check_op(const GraphOp& op, const std::vector<GraphShape>& shapes, DType dtype = DType::f16) {
  Graph graph;
  std::vector<NodeId> operands;
  operands.reserve(shapes.size());
  for (const GraphShape& shape : shapes) {
    const bool is_variance = std::holds_alternative<ops::BatchNorm>(op) && operands.size() == 4;
    operands.push_back(
        graph.input(is_variance ? "running_var" : std::to_string(operands.size()), dtype, shape));
  }
  check_result(graph, op, operands);
}

/// A value of that shape that lies with its axes reversed, and starts one element into its buffer.
NodeId awkward_view(Graph& graph, const GraphShape& shape) {
  GraphShape stored(shape.rbegin(), shape.rend());
  stored.back().count += 1;
  std::vector<int> reversed(shape.size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const NodeId whole = graph.input(std::to_string(graph.size()), DType::f16, stored);
  const NodeId part = graph.apply(ops::Slice{-1, 1, shape.front().count}, {whole});
  return graph.apply(ops::Transpose{reversed}, {part});
}

void check_on_views(const GraphOp& op, const std::vector<GraphShape>& shapes) {
  Graph graph;
  std::vector<NodeId> operands;
  operands.reserve(shapes.size());
  for (const GraphShape& shape : shapes) {
    operands.push_back(awkward_view(graph, shape));
  }
  check_result(graph, op, operands);
}

/// Every value is [2, 8, 8, 8], so that any can be an operand of any op, in whatever layout it
/// lies.
Graph random_graph(u32 seed) {
  std::mt19937 random{seed};
  Graph graph;
  std::vector values{graph.input("x", DType::f32, {2, 8, 8, 8})};
  const auto recent = [&] { return values[values.size() - 1 - random() % 4 / 3 % values.size()]; };
  const auto any = [&] { return values[random() % values.size()]; };
  for (int step = 0; step < 12; ++step) {
    const std::string name = std::to_string(step);
    const NodeId x = recent();
    const NodeId other = any();
    const auto halves_swapped = [&] {
      const NodeId low = graph.apply(ops::Slice{1, 0, 3}, {x});
      return graph.apply(ops::Concat{1}, {graph.apply(ops::Slice{1, 3, 5}, {other}), low});
    };
    const auto through_rows = [&] {
      const NodeId rows = graph.apply(ops::Reshape{{16, 64}}, {x});
      return graph.apply(ops::Reshape{{2, 8, 8, 8}}, {layers::rms_norm(graph, name, rows)});
    };
    const std::vector<std::function<NodeId()>> choices{
        [&] { return layers::conv2d(graph, name, x, {.filters = 8, .bias = step % 2 == 0}); },
        [&] { return layers::linear(graph, name, x, 8, step % 2 == 0); },
        [&] { return layers::batch_norm(graph, name, x); },
        [&] { return graph.apply(ops::add, {x, other}); },
        [&] { return graph.apply(ops::add, {other, x}); },
        [&] { return graph.apply(ops::add, {x, graph.parameter(name, DType::f32, {8, 1, 1})}); },
        [&] { return graph.apply(ops::add, {graph.parameter(name, DType::f32, {8}), x}); },
        [&] { return graph.apply(ops::subtract, {x, graph.apply(ops::tanh, {other})}); },
        [&] { return graph.apply(ops::relu, {x}); },
        [&] { return graph.apply(ops::gelu_tanh, {x}); },
        [&] { return graph.apply(ops::Transpose{{0, 2, 3, 1}}, {x}); },
        halves_swapped,
        through_rows};
    values.push_back(choices[random() % choices.size()]());
  }
  graph.output("last", values.back());
  graph.output("other", any());
  return graph;
}

Graph tiny_resnet(DType dtype) {
  return samples::resnet(
             {.dtype = dtype, .height = 24, .width = 20, .filters = 32, .stages = 2, .classes = 10})
      .with_batch(2);
}

Graph tiny_gpt2() {
  return samples::gpt2({.tokens = 24,
                        .positions = 32,
                        .vocabulary = 51,
                        .width = 64,
                        .heads = 2,
                        .blocks = 2})
      .with_batch(2);
}

}  // namespace

TEST_CASE("element-wise ops") {
  const DType dtype = GENERATE(DType::f16, DType::f32, DType::f64);
  for (const ops::Unary function : {ops::relu, ops::abs, ops::negate, ops::gelu, ops::gelu_tanh,
                                    ops::silu, ops::sigmoid, ops::tanh, ops::exp}) {
    check_op(function, {{3, 7}}, dtype);
  }
  for (const ops::Binary function :
       {ops::add, ops::subtract, ops::multiply, ops::divide, ops::minimum, ops::maximum}) {
    check_op(function, {{2, 1, 5}, {3, 1}}, dtype);
  }
  check_op(ops::BatchNorm{0.1F}, {{2, 3, 5}, {3}, {3}, {3}, {3}}, dtype);
  check_op(ops::Cast{DType::i16}, {{9}}, dtype);
  check_op(ops::Cast{DType::bf16}, {{}}, dtype);
  for (const ops::Unary function : {ops::log, ops::sqrt, ops::rsqrt}) {
    Graph graph;
    graph.output("y", graph.apply(function, {graph.input("running_var", dtype, {9})}));
    const Device device = test_device();
    CHECK(Trial(device, graph, LibraryLowering{device}).error() <= tolerance_of(dtype));
  }
}

TEST_CASE("integers are exact, and wrap at each node of a chain") {
  check_op(ops::multiply, {{4, 3}, {3}}, DType::i64);
  check_op(ops::Reduce{Reduce::sum, {0}}, {{4, 3}}, DType::i32);
  Graph graph;
  const NodeId x = graph.input("x", DType::i8, {2});
  const NodeId twice = graph.apply(ops::multiply, {x, graph.constant(DType::i8, 2)});
  graph.output("y", graph.apply(ops::relu, {twice}));
  const Device device = test_device();
  Executor executor{device, LibraryLowering{device}.lower(graph)};
  const Tensor given = device.upload(std::vector<i8>{100, -100});
  executor.run({{"x", given}});
  CHECK(download(device, executor.output("y")) == Numbers{0, 56});
}

TEST_CASE("a sum of integers is an i64") {
  Graph graph;
  const NodeId sum = graph.apply(ops::Reduce{}, {graph.input("x", DType::i8, {300})});
  CHECK(graph[sum].type.dtype == DType::i64);
  graph.output("y", sum);
  const Device device = test_device();
  Executor executor{device, LibraryLowering{device}.lower(graph)};
  const Tensor given = device.upload(std::vector<i8>(300, -128));
  executor.run({{"x", given}});
  CHECK(download(device, executor.output("y")) == Numbers{-128 * 300});
}

TEST_CASE("GELU and SiLU give zero at minus infinity, alone and after a product") {
  const ops::Unary function = GENERATE(ops::gelu, ops::gelu_tanh, ops::silu);
  Graph graph;
  const NodeId x = graph.input("x", DType::f16, {64, 64});
  const NodeId bias = graph.input("bias", DType::f16, {64});
  const NodeId product = graph.apply(ops::Linear{}, {x, x, bias});
  graph.output("fused", graph.apply(function, {product}));
  graph.output("alone", graph.apply(function, {bias}));
  graph.output("wide", graph.apply(function, {graph.apply(ops::Cast{DType::f64}, {bias})}));
  const Device device = test_device();
  Executor executor{device, LibraryLowering{device}.lower(graph)};
  std::vector biases(64, f16{-INFINITY});
  biases[1] = f16{NAN};
  const Tensor zeros = device.upload(std::vector<f16>(64 * 64), {64, 64});
  const Tensor given = device.upload(biases);
  executor.run({{"x", zeros}, {"bias", given}});
  for (const char* name : {"fused", "alone", "wide"}) {
    CAPTURE(kind_of(function), name);
    const Numbers found = download(device, executor.output(name));
    CHECK(found[0] == 0);
    CHECK(std::isnan(found[1]));
  }
}

TEST_CASE("batch statistics hold for huge and tiny values, and for a large mean") {
  Graph graph;
  const NodeId x = graph.input("x", DType::f32, {2, 3});
  const NodeId ones = graph.input("ones", DType::f32, {3});
  graph.output("y", graph.apply(ops::BatchNorm{0}, {x, ones, ones, ones, ones}));
  const Device device = test_device();
  Executor executor{device, LibraryLowering{device}.lower(graph, LoweringMode::training)};
  const Tensor given = device.upload(
      std::vector<f32>{0x1p127F, 0x1p-140F, 0x1p24F + 2, -0x1p127F, 0, 0x1p24F}, {2, 3});
  const Tensor factors = device.upload(std::vector<f32>(3, 1));
  executor.run({{"x", given}, {"ones", factors}});
  CHECK(worst_error(download(device, executor.output("y")), {2, 2, 2, 0, 0, 0}) <= 0x1p-23);
}

TEST_CASE("products") {
  const DType dtype = GENERATE(DType::f16, DType::bf16, DType::f32);
  check_op(ops::Matmul{}, {{2, 1, 5, 9}, {3, 9, 7}}, dtype);
  check_op(ops::Linear{}, {{2, 5, 16}, {11, 16}, {11}}, dtype);
  check_op(ops::Linear{}, {{16}, {8, 16}}, dtype);
  check_op(ops::Conv2d{{2, 1}, {1, 2}, {1, 2}, 2}, {{2, 12, 7, 6}, {10, 6, 3, 2}, {10}}, dtype);
}

TEST_CASE("norms, softmax, attention, pooling and reductions") {
  check_op(ops::LayerNorm{0.1F}, {{2, 3, 20}, {20}, {20}});
  check_op(ops::LayerNorm{}, {{20}});
  check_op(ops::RmsNorm{0.1F}, {{3, 20}, {20}});
  check_op(ops::Softmax{}, {{3, 20}});
  check_op(ops::Softmax{1}, {{2, 5, 4}}, DType::f32);
  check_op(ops::Attention{.causal = true}, {{2, 4, 5, 16}, {2, 2, 9, 16}, {2, 2, 9, 16}});
  check_op(ops::Attention{.scale = 0.1F}, {{1, 1, 5, 16}, {1, 1, 9, 16}, {1, 1, 9, 16}});
  check_op(ops::Pool{.window = {3, 2}, .padding = {1, 0}}, {{2, 3, 7, 6}});
  check_op(ops::Pool{ops::Pool::Kind::average, {3, 3}, {{2, 1}}, {1, 1}}, {{2, 3, 7, 6}});
  for (const Reduce kind : {Reduce::sum, Reduce::mean, Reduce::min, Reduce::max}) {
    check_op(ops::Reduce{kind, {0, -1}, kind == Reduce::sum}, {{3, 4, 5}});
  }
  check_op(ops::Reduce{Reduce::sum, {1, 0}}, {{3, 4}}, DType::f32);
  check_op(ops::Reduce{Reduce::mean}, {{3, 4}}, DType::f64);
  check_op(ops::Reduce{Reduce::argmin, {0}}, {{6, 5}});
  check_op(ops::Reduce{Reduce::argmax, {-1}, true}, {{6, 5}});
}

TEST_CASE("views, concatenation and constants, even as outputs") {
  check_op(ops::Reshape{{-1, 2}}, {{3, 4}});
  check_op(ops::Transpose{{-1, 0, 1}}, {{2, 3, 4}});
  check_op(ops::Slice{1, 1, 2}, {{3, 4}});
  check_op(ops::Concat{-1}, {{3, 1}, {3, 4}, {3, 2}});
  check_op(ops::Constant{DType::f32, 2.5}, {});

  Graph graph;
  const NodeId three = graph.constant(DType::f16, 3);
  graph.output("square", graph.apply(ops::multiply, {three, three}));
  graph.output("part", graph.apply(ops::Slice{0, 1, 2}, {graph.parameter("p", DType::i32, {4})}));
  const Device device = test_device();
  CHECK(Trial(device, graph, LibraryLowering{device}).error() == 0);
}

TEST_CASE("types that have no arithmetic are still moved and cast") {
  for (const DType dtype : {DType::u8, DType::u64, DType::e4m3}) {
    check_op(ops::Concat{0}, {{2, 5}, {1, 5}}, dtype);
    check_op(ops::Cast{DType::f32}, {{9}}, dtype);
  }
  check_op(ops::Cast{DType::boolean}, {{40}}, DType::i32);
  check_op(ops::Cast{DType::e4m3}, {{9}});
}

TEST_CASE("every kernel takes operands that are transposed and unaligned") {
  check_on_views(ops::multiply, {{3, 5, 8}, {5, 8}});
  check_on_views(ops::Matmul{}, {{2, 5, 16}, {2, 16, 8}});
  check_on_views(ops::Linear{}, {{2, 5, 16}, {8, 16}, {8}});
  check_on_views(ops::Conv2d{}, {{2, 3, 5, 4}, {8, 3, 2, 2}, {8}});
  check_on_views(ops::Conv2d{}, {{2, 32, 3, 4}, {8, 32, 2, 2}, {8}});
  check_on_views(ops::LayerNorm{}, {{2, 3, 16}, {16}, {16}});
  check_on_views(ops::Softmax{1}, {{2, 8, 3}});
  check_on_views(ops::Attention{}, {{2, 2, 5, 16}, {2, 2, 9, 16}, {2, 2, 9, 16}});
  check_on_views(ops::Pool{}, {{2, 8, 4, 6}});
  check_on_views(ops::Reduce{Reduce::mean, {0, 2}}, {{3, 4, 5}});
  check_on_views(ops::Concat{1}, {{3, 8}, {3, 2}});

  Graph graph;
  const NodeId table = awkward_view(graph, {10, 16});
  const NodeId indices = graph.input("indices", DType::i32, {7});
  check_result(graph, ops::Embedding{}, {table, indices});
}

TEST_CASE("an embedding copies rows, and traps on an index outside its table") {
  const auto lookup = [](i64 rows, i64 width, DType index) {
    Graph graph;
    const NodeId table = graph.parameter("table", DType::f16, {rows, width});
    const NodeId indices = graph.apply(ops::Transpose{{1, 0}}, {graph.input("i", index, {3, 50})});
    graph.output("y", graph.apply(ops::Embedding{}, {table, indices}));
    return graph;
  };
  const Device device = test_device();
  CHECK(Trial(device, lookup(10, 24, DType::i64), LibraryLowering{device}).error() == 0);
  CHECK(Trial(device, lookup(10, 7, DType::i32), LibraryLowering{device}).error() == 0);

  const Graph graph = lookup(5, 8, DType::i32);
  const Device simulator = Device::simulator();
  Executor executor{simulator, LibraryLowering{simulator}.lower(graph), Sources{graph}.views};
  for (const i32 outside : {-1, 5}) {
    std::vector<i32> indices(150, 4);
    indices[77] = outside;
    const Tensor given = simulator.upload(indices, {3, 50});
    CHECK_THROWS_WITH(executor.run({{"i", given}}),
                      ContainsSubstring("index is outside its table"));
  }
}

TEST_CASE("random graphs give the interpreter's results in both modes") {
  const Device device = test_device();
  for (u32 seed = 0; seed < 24; ++seed) {
    CAPTURE(seed);
    const auto mode = seed % 6 == 0 ? LoweringMode::training : LoweringMode::inference;
    CHECK(Trial(device, random_graph(seed), LibraryLowering{device}, mode).error() < 1e-5);
  }
}

TEST_CASE("a tiny ResNet is one kernel for each convolution") {
  const Device device = test_device();
  const Trial trial{device, tiny_resnet(DType::f16), LibraryLowering{device}};
  CHECK(trial.error() < 0x1p-8);
  const std::string first = "conv2d + batch_norm + relu";
  const std::string second = "conv2d + batch_norm + add + relu";
  const Kinds kinds = kinds_in(trial.lowered().dag);
  CHECK(std::multiset(kinds.begin(), kinds.end()) ==
        std::multiset<std::string>{first, "max_pool", first, second, first, second, first, second,
                                   "conv2d + batch_norm", first, second, "mean", "linear"});
}

TEST_CASE("a tiny ResNet in training uses its batch's statistics") {
  const Device device = test_device({.checks = false});
  const Graph graph = tiny_resnet(DType::f32);
  CHECK(Trial(device, graph, LibraryLowering{device}, LoweringMode::training).error() < 1e-5);
}

TEST_CASE("a tiny GPT-2 makes no copy, and holds its tied weights once") {
  // Whether GELU is fused depends on the config, and so on the count of SMs.
  const Trial trial{test_device(), tiny_gpt2(), LibraryLowering{sm_90a}.with_sm_count(4)};
  CHECK(trial.error() < 0x1p-8);
  Kinds expected{"embedding", "add"};
  for (int block = 0; block < 2; ++block) {
    expected.insert(expected.end(),
                    {"layer_norm", "matmul + add", "attention", "matmul + add + add", "layer_norm",
                     "matmul + add + gelu_tanh", "matmul + add + add"});
  }
  expected.insert(expected.end(), {"layer_norm", "linear"});
  const Dag& dag = trial.lowered().dag;
  CHECK(kinds_in(dag) == expected);
  CHECK(std::ranges::count(dag.buffers(), "wte.weight", &DagBuffer::name) == 1);
  CHECK(trial.executor().output("logits").stride(1) == 56);
}

TEST_CASE("a tiny GPT-2 in training fuses nothing") {
  const Device device = test_device({.checks = false});
  const Trial trial{device, tiny_gpt2(), LibraryLowering{device}, LoweringMode::training};
  CHECK(trial.error() < 0x1p-8);
  for (const std::string& kind : kinds_in(trial.lowered().dag)) {
    CHECK_THAT(kind, !ContainsSubstring("+"));
  }
}

TEST_CASE("a tiny GPT-2 runs on a target without Hopper's features") {
  const Device device = Device::simulator({.checks = false}, sm_80);
  CHECK(Trial(device, tiny_gpt2(), LibraryLowering{device}).error() < 0x1p-8);
}

TEST_CASE("the lowering's own kernels compile at GPT-2's size with no warning") {
  const Dag dag = LibraryLowering{sm_90a}.lower(samples::gpt2({.blocks = 1}).with_batch(8));
  int compiled = 0;
  for (int node = 0; node < dag.size(); ++node) {
    if (const std::string& kind = dag[node].kind;
        kind == "embedding" || kind == "add" || kind.ends_with("gelu_tanh")) {
      CAPTURE(kind);
      CHECK(compile_to_cubin(dag[node].program).warnings.empty());
      ++compiled;
    }
  }
  CHECK(compiled == 3);
}
