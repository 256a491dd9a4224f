// Lesson 13: a graph, and a kernel of your own inside it.
//
// A graph records tensor operations. A lowering turns it into a DAG of programs, and an executor
// runs those, on a GPU as one CUDA graph. Lowerings stack: ours takes one op, and leaves the rest
// to the library's.
#include <cmath>
#include <cstdio>
#include <map>
#include <string>
#include <variant>
#include <vector>

import cubist.reference;
import cubist.kernels.lowering;
import samples.lesson;

using namespace cubist;

namespace {

// Any kernel can be a node of the DAG. This one is SiLU in one approximate instruction.
void quick_silu(Scope& s, In<f16, 2> x, Out<f16, 2> y) {
  s.grid(x.extent(0), 128);
  const auto row = s.block_index();
  for (const auto column : s.range(s.thread_index(), x.extent(1), s.block_size())) {
    const auto half = max(cast<f32>(x(row, column)), -1e4F) * 0.5F;  // so -infinity gives 0
    y(row, column) = cast<f16>(fma(half, fast::tanh(half), half));
  }
}

class WithQuickSilu : public Lowering {
 public:
  explicit WithQuickSilu(const Device& device) : target_(device.target()), base_(device) {}

  // What we do not handle goes there. It fuses its own nodes, and never one of ours.
  [[nodiscard]] const Lowering* base_lowering() const override { return &base_; }

  [[nodiscard]] bool handles(const Graph& graph, NodeId node) const override {
    const TensorType& type = graph[node].type;
    return graph[node].is(ops::silu) && type.dtype == DType::f16 && type.rank() == 2;
  }

  // The views have no memory yet, but they have the strides and the alignment to specialise for.
  TensorView lower_node(LoweringContext& context, NodeId node) const override {
    const TensorView x = context.operand(node, 0);
    const TensorView y = context.allocate(node);
    context.dag().add({.kind = "quick_silu",
                       .program = expand(target_, quick_silu, x, y),
                       .arguments = {x, y},
                       .output = y});
    return y;
  }

 private:
  Target target_;
  LibraryLowering base_;
};

// Each call works out its result's type, and refuses operands that do not fit.
Graph feed_forward() {
  Graph graph;
  const NodeId x = graph.input("x", DType::f16, {open_batch, 64});
  const NodeId up = layers::linear(graph, "up", x, 256);  // with up.weight and up.bias
  const NodeId hidden = graph.apply(ops::silu, {up}, "activation");
  const NodeId down = layers::linear(graph, "down", hidden, 64);
  graph.output("y", graph.apply(ops::add, {down, x}));
  return graph;
}

std::vector<std::string> kinds_in(const Dag& dag) {
  std::vector<std::string> kinds(dag.size());
  for (int node = 0; node < dag.size(); ++node) {
    kinds[node] = dag[node].kind;
  }
  return kinds;
}

/// The same block in f64, and the error of `y` as a part of that result.
f64 error_of(const TensorView& y, const TensorView& x, const NamedTensors& parameters) {
  const Tensor hidden =
      reference::matmul(x, parameters.at("up.weight").transposed(),
                        {.bias = parameters.at("up.bias"), .activation = reference::silu});
  const std::vector<f64> exact = reference::values_of(
      reference::matmul(hidden, parameters.at("down.weight").transposed(),
                        {.beta = 1, .c = x, .bias = parameters.at("down.bias")}));
  const std::vector<f64> found = reference::values_of(y);
  f64 error = 0;
  f64 size = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    error = std::hypot(error, found[i] - exact[i]);
    size = std::hypot(size, exact[i]);
  }
  return error / size;
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 13: a graph, and a kernel of your own inside it"};
  const Device& device = lesson.device;
  const Graph graph = feed_forward().with_batch(48);

  // The library makes two kernels of it: the biases, the SiLU and the sum go into epilogues.
  using Kinds = std::vector<std::string>;
  const Dag fused = LibraryLowering{device}.lower(graph);
  lesson.expect(kinds_in(fused) == Kinds{"input", "linear + silu", "linear + add"}, "all fused");

  const Dag dag = WithQuickSilu{device}.lower(graph);
  std::printf("\n%s\n", to_graphviz(dag).c_str());
  lesson.expect(kinds_in(dag) == Kinds{"input", "linear", "quick_silu", "linear + add"},
                "our kernel has the SiLU, and the rest is still fused");

  // Parameters are found by name. A `SafetensorsFile` would do in place of these host tensors.
  std::vector<Tensor> memory;
  NamedTensors parameters;
  for (const ParameterType& each : dag.parameters()) {
    memory.push_back(reference::random_normal(each.dtype, each.extents, memory.size()));
    parameters.emplace(each.name, memory.back());
  }
  const Tensor host_x = reference::random_normal(DType::f16, {48, 64}, 100);
  const Tensor x = device.upload(host_x);

  Executor executor{device, dag, parameters};
  executor.run({{"x", x}});
  const TensorView y = executor.output("y");

  // Three roundings to f16 and the approximate tanh each cost up to 2^-11.
  const f64 error = error_of(lesson.on_host(y), host_x, parameters);
  lesson.expect(error < 0x1p-9, "the result, with a relative error of " + std::to_string(error));
  return lesson.status();
}
