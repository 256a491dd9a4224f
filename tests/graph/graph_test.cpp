// Graphs, DAGs, parameters and the executor.
#include <dlfcn.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "../runtime/fake_driver.hpp"

import cubist.kernels.lowering;
import graph.harness;

namespace {

using namespace cubist;
using namespace cubist::testing;
using Says = Catch::Matchers::StringContainsMatcher;

Says says(const std::string& part) {
  return Catch::Matchers::ContainsSubstring(part);
}

/// The type of the op's result for f16 operands, or the error.
std::string result_of(const GraphOp& op, const std::vector<GraphShape>& shapes) {
  Graph graph;
  std::vector<NodeId> operands;
  operands.reserve(shapes.size());
  for (const GraphShape& shape : shapes) {
    operands.push_back(graph.input(std::to_string(operands.size()), DType::f16, shape));
  }
  try {
    return graph[graph.apply(op, operands, "it")].type.describe();
  } catch (const InputError& error) {
    return error.what();
  }
}

/// y = x * transpose(fc.weight) + fc.bias, and then a softmax.
Graph classifier() {
  Graph graph;
  const NodeId scores = layers::linear(graph, "fc", graph.input("x", DType::f16, {2, 8}), 3);
  graph.output("y", graph.apply(ops::Softmax{}, {scores}));
  return graph;
}

}  // namespace

TEST_CASE("each op's result has PyTorch's shape, with the batch left open") {
  constexpr GraphExtent batch = open_batch;
  using Kind = ops::Reduce::Kind;
  CHECK(result_of(ops::add, {{batch, 1, 5}, {4, 1}}) == "f16[batch, 4, 5]");
  CHECK(result_of(ops::Matmul{}, {{batch, 1, 3, 4}, {7, 4, 5}}) == "f16[batch, 7, 3, 5]");
  CHECK(result_of(ops::Linear{}, {{batch, 9, 4}, {6, 4}, {6}}) == "f16[batch, 9, 6]");
  CHECK(result_of(ops::Conv2d{{2, 1}, {3, 0}, {1, 2}, 2}, {{batch, 6, 224, 20}, {8, 3, 7, 3}}) ==
        "f16[batch, 8, 112, 16]");
  CHECK(result_of(ops::Pool{.window = {3, 2}, .padding = {1, 0}}, {{batch, 4, 10, 7}}) ==
        "f16[batch, 4, 4, 3]");
  CHECK(result_of(ops::Reduce{Kind::sum, {0, -1}, true}, {{batch, 3, 4}}) == "f16[1, 3, 1]");
  CHECK(result_of(ops::Reduce{Kind::argmax, {1}}, {{batch, 3, 4}}) == "i64[batch, 4]");
  CHECK(result_of(ops::Reshape{{-1, 4}}, {{batch, 3, 8}}) == "f16[6 x batch, 4]");
  CHECK(result_of(ops::Reshape{{batch, -1}}, {{batch, 3, 8}}) == "f16[batch, 24]");
  CHECK(result_of(ops::Transpose{{2, 0, 1}}, {{batch, 3, 8}}) == "f16[8, batch, 3]");
  CHECK(result_of(ops::Slice{-1, 2, 5}, {{batch, 8}}) == "f16[batch, 5]");
  CHECK(result_of(ops::Concat{0}, {{batch, 8}, {batch, 8}}) == "f16[2 x batch, 8]");
  CHECK(result_of(ops::Cast{DType::i32}, {{}}) == "i32[]");
}

TEST_CASE("a shape error names the node, its operands and the rule") {
  CHECK(result_of(ops::add, {{open_batch, 5}, {4, 5}}) ==
        "add 'it' of f16[batch, 5], f16[4, 5]: the shapes do not broadcast");
  CHECK_THAT(result_of(ops::relu, {{1}, {1}}), says("takes 1 operand"));
  CHECK_THAT(result_of(ops::Matmul{}, {{3, 4}, {5, 6}}), says("as many as the second's rows"));
  CHECK_THAT(result_of(ops::Linear{}, {{3, 4}, {5, 4}, {4}}), says("the bias must be [N]"));
  CHECK_THAT(result_of(ops::Conv2d{}, {{1, 3, 2, 2}, {4, 3, 3, 3}}), says("does not fit"));
  CHECK_THAT(result_of(ops::Conv2d{.groups = 0}, {{1, 3, 9, 9}, {4, 3, 3, 3}}), says("groups"));
  CHECK_THAT(result_of(ops::Pool{.stride = {{0, 1}}}, {{1, 3, 9, 9}}), says("must be positive"));
  CHECK_THAT(result_of(ops::BatchNorm{}, {{2, 3}, {3}, {3}, {3}, {2}}), says("each channel"));
  CHECK_THAT(result_of(ops::LayerNorm{-1}, {{2, 3}}), says("eps"));
  CHECK_THAT(result_of(ops::Softmax{2}, {{2, 3}}), says("no axis 2"));
  CHECK_THAT(result_of(ops::Attention{}, {{1, 3, 4, 8}, {1, 2, 4, 8}, {1, 2, 4, 8}}), says("Hkv"));
  CHECK_THAT(result_of(ops::Reshape{{4, 2}}, {{open_batch, 8}}), says("the same elements"));
  CHECK_THAT(result_of(ops::Reshape{{-1, 3}}, {{8}}), says("the same elements"));
  CHECK_THAT(result_of(ops::Reshape{{-1, -1}}, {{8}}), says("an extent below 1"));
  CHECK_THAT(result_of(ops::Transpose{{0, -2}}, {{2, 3}}), says("named twice"));
  CHECK_THAT(result_of(ops::Slice{0, 0, 1}, {{open_batch}}), says("the open batch"));
  CHECK_THAT(result_of(ops::Slice{0, 3, 2}, {{4}}), says("2 elements from index 3"));
  CHECK_THAT(result_of(ops::Concat{0}, {{2, 3}, {2, 4}}), says("every other axis"));
  CHECK_THAT(result_of(ops::Embedding{}, {{9, 4}, {2}}), says("indices of i32 or i64"));
  CHECK_THAT(result_of(ops::add, {{1 << 20, 1}, {1 << 20}}), says("2^38 elements"));
}

TEST_CASE("a graph that refuses a call stays as it was") {
  Graph graph;
  const NodeId x = graph.input("x", DType::f32, {4});
  const NodeId y = graph.input("y", DType::f16, {4});
  graph.parameter("fc.bias", DType::f32, {2});
  CHECK_THROWS_WITH(graph.apply(ops::add, {x, y}), says("add (node 3) of f32[4], f16[4]"));
  CHECK_THROWS_WITH(graph.apply(ops::relu, {x}, "y"), says("another node has that name"));
  CHECK_THROWS_WITH(graph.apply(ops::relu, {NodeId{7}}), says("no node 7"));
  CHECK_THROWS_WITH(graph.constant(DType::i8, 300), says("does not hold its value"));
  CHECK_THROWS_WITH(layers::conv2d(graph, "conv", x, {}), says("conv2d 'conv'"));
  CHECK_THROWS_WITH(layers::linear(graph, "fc", x, 2), says("'fc.bias': another node"));
  CHECK(graph.size() == 3);
}

TEST_CASE("rewiring reorders a graph, and refuses a cycle") {
  Graph graph;
  const NodeId a = graph.input("a", DType::f32, {4});
  const NodeId b = graph.input("b", DType::f32, {4});
  const NodeId sum = graph.apply(ops::add, {a, b}, "sum");
  CHECK(graph.topological_order() == std::vector{b, a, sum});

  const NodeId late = graph.apply(ops::exp, {b}, "late");
  graph.rewire(sum, 0, late);
  CHECK(graph.topological_order() == std::vector{b, late, sum, a});
  CHECK_THROWS_WITH(graph.rewire(late, 0, sum),
                    "add 'sum' depends on exp 'late', so it would close a cycle");
  CHECK_THROWS_WITH(graph.rewire(late, 0, late), says("cycle"));
  CHECK_THROWS_WITH(graph.rewire(late, 0, graph.constant(DType::f32, 1)), says("is f32[]"));
  graph.output("y", sum);
  const Device device = test_device();
  CHECK(Trial(device, graph, LibraryLowering{device}).error() < 1e-6);
}

TEST_CASE("a DAG takes only its own buffers, in an order that can run") {
  const auto copy = [](Scope& s, In<f32> from, Out<f32> to) {
    s.grid(1, 32);
    to.store_if({s.thread_index()}, from.load_or({s.thread_index()}, 0));
  };
  const Program program = expand(sm_90a, copy);
  Dag dag;
  const TensorView x = dag.add_input("x", DType::f32, {4});
  const TensorView a = dag.add_temporary(x);
  const TensorView b = dag.add_temporary(x);
  const auto add = [&](const TensorView& from, const TensorView& to) {
    return dag.add({.kind = "copy", .program = program, .arguments = {from, to}, .output = to});
  };
  std::vector<f32> real(4);
  CHECK_THROWS_WITH(add(a, b), says("which no earlier node writes"));
  CHECK_THROWS_WITH(add(x, x), says("writes to 'x'"));
  CHECK_THROWS_WITH(add({real.data(), DType::f32, {4}}, a), says("does not lie in a buffer"));
  CHECK_THROWS_WITH(add(x, {a.data(), DType::f32, {5}}), says("does not lie in a buffer"));
  CHECK_THROWS_WITH(dag.add_output("y", b), says("no node writes"));
  CHECK(dag.parents(add(x, a)) == std::vector{0});
  CHECK(dag.parents(add(a, b)) == std::vector{1});
}

TEST_CASE("Graphviz gets every edge, and names as text") {
  Graph graph;
  const NodeId x = graph.input("x\"];\n\\N&lt;", DType::f32, {4});
  graph.output("y", graph.apply(ops::add, {x, x}, "twice"));
  CHECK(to_graphviz(LibraryLowering{sm_90a}.lower(graph)) == R"(digraph {
  node [shape=box];
  n0 [label="x\"]; \\N&amp;lt;\ninput\nf32[4]", shape=ellipse];
  n1 [label="twice\nadd\nf32[4]"];
  n0 -> n1;
  n0 -> n1;
  output0 [label="y\nf32[4]", shape=ellipse];
  n1 -> output0;
}
)");
}

TEST_CASE("parameters load from a file by name, and a missing or misshapen one is named") {
  const Device device = test_device();
  const Dag dag = LibraryLowering{device}.lower(classifier());
  const ScratchFolder folder;
  const auto load = [&](const NamedTensors& tensors) {
    write_safetensors(folder.file("model.safetensors"), tensors);
    return Executor{device, dag, SafetensorsFile{folder.file("model.safetensors")}};
  };
  std::vector<f32> numbers = integer_values<f32>(24, 1);
  const TensorView weight{numbers.data(), DType::f32, {3, 8}};
  const TensorView bias{numbers.data(), DType::f32, {3}};
  const TensorView count{numbers.data(), DType::i32, {3}};

  std::vector<f16> host_x = normal_values<f16>(16, 2);
  const Tensor x = device.upload(host_x, {2, 8});
  NamedTensors all{{"fc.weight", weight}, {"fc.bias", bias}, {"unused", count}};
  Executor executor = load(all);
  executor.run({{"x", x}});
  all.emplace("x", TensorView{host_x.data(), DType::f16, {2, 8}});
  CHECK(worst_error(download(device, executor.output("y")),
                    interpret(classifier(), all, LoweringMode::inference).back()) < 0x1p-7);

  CHECK_THROWS_WITH(load({{"fc.weight", weight.transposed()}}),
                    "cannot load the parameters: 'fc.bias', f16[3], is missing; 'fc.weight' is "
                    "f32[8, 3], but the graph has f16[3, 8]");
  CHECK_THROWS_WITH(load({{"fc.weight", weight}, {"fc.bias", count}}), says("'fc.bias' is i32[3]"));
  const NamedTensors hollow{{"fc.weight", weight}, {"fc.bias", {nullptr, DType::f32, {3}}}};
  CHECK_THROWS_WITH(Executor(device, dag, hollow), "the parameter 'fc.bias' has no memory");
  numbers[20] = 70000;
  CHECK_THROWS_WITH(load(all), says("'fc.weight' holds 70000"));
}

TEST_CASE("a run checks its inputs, and follows them from one address to another") {
  Graph graph;
  graph.output("y", graph.apply(ops::negate, {graph.input("x", DType::f32, {2, 2})}));
  const Device device = test_device();
  Executor executor{device, LibraryLowering{device}.lower(graph)};
  const Tensor first = device.upload(std::vector<f32>{1, 2, 3, 4}, {2, 2});
  const Tensor second = device.upload(std::vector<f32>{5, 6, 7, 8}, {2, 2});
  executor.run({{"x", first}});
  CHECK(download(device, executor.output("y")) == Numbers{-1, -2, -3, -4});
  executor.run({{"x", second}});
  CHECK(download(device, executor.output("y")) == Numbers{-5, -6, -7, -8});

  CHECK_THROWS_WITH(executor.run({}), "the input 'x' is missing");
  CHECK_THROWS_WITH(executor.run({{"z", first}}), "the graph has no input 'z'");
  CHECK_THROWS_WITH(executor.run({{"x", first.select(0, 0)}}), says("is f32[2, 2], not f32[2]"));
  CHECK_THROWS_WITH(executor.run({{"x", first.transposed()}}), says("must be dense"));
  CHECK_THROWS_WITH(executor.run({{"x", executor.output("y")}}), says("the run overwrites"));
  CHECK_THROWS_WITH(executor.output("z"), "the graph has no output 'z'");
}

TEST_CASE("on a GPU, a run is one launch of a CUDA graph") {
  if (!std::filesystem::exists(CUBIST_FAKE_DRIVER)) {
    SKIP("the fake driver stays in the build folder");
  }
  const ScopedVariable choice{"CUBIST_CUDA_DRIVER", CUBIST_FAKE_DRIVER};
  void* const library = dlopen(CUBIST_FAKE_DRIVER, RTLD_NOW);
  REQUIRE(library != nullptr);
  FakeDriver& fake = *reinterpret_cast<FakeDriver* (*)()>(dlsym(library, "fake_driver"))();
  const auto count = [&](const char* call) { return std::ranges::count(fake.calls, call); };

  const Device device = Device::cuda();
  const Graph graph = classifier();
  Executor executor{device, LibraryLowering{device}.lower(graph), Sources{graph}.views};
  const Tensor x = device.allocate(DType::f16, {2, 8});
  const Tensor other = device.allocate(DType::f16, {2, 8});
  for (int run = 0; run < 3; ++run) {
    executor.run({{"x", x}});
  }
  CHECK(fake.launches.size() == 2);
  CHECK(count("cuStreamEndCapture") == 1);
  CHECK(count("cuGraphLaunch") == 3);

  executor.run({{"x", other}});
  CHECK(count("cuStreamEndCapture") == 2);

  // The kernels join a capture of the caller's.
  const OwnedStream stream = device.create_stream();
  const auto replay = device.capture(stream, [&] { executor.run({{"x", x}}, stream); });
  CHECK(fake.launches.size() == 6);
  CHECK(fake.launches.back().stream == Stream{stream});
  CHECK(count("cuGraphLaunch") == 4);
}
