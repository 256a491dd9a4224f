// The kernels that only the lowering of a graph makes.
module;
#include <cmath>
#include <functional>
#include <numbers>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module mutation;

import cubist.kernels.lowering;
import cubist.reference;

namespace mutation {
namespace {

using reference::random_integers;
using reference::values_of;

/// Gives the subject the program that `last` becomes, which must be of this kind, and an output.
void lower_into(Subject& subject, Graph graph, NodeId last, const std::string& kind) {
  graph.output("out", last);
  Target target = sm_90a;
  target.sm_count = subject.sm_count;
  const Dag dag = LibraryLowering{target}.lower(graph);
  const ExecutableOp& op = dag[dag.size() - 1];
  if (op.kind != kind) {
    throw InternalError(detail::concat("the graph ends in '", op.kind, "', not in '", kind, '\''));
  }
  subject.program = op.program;
  subject.tensors.push_back(Device::simulator().allocate(op.output.dtype(), op.output.extents()));
}

NodeId add_input(Subject& subject, Graph& graph, const std::string& name,
                 const TensorView& values) {
  subject.tensors.push_back(Device::simulator().upload(values));
  return graph.input(name, values.dtype(),
                     GraphShape(values.extents().begin(), values.extents().end()));
}

/// x / 2 * (1 + tanh(u)), in a form that keeps its digits where x is far below 0.
f64 tanh_gelu(f64 x) {
  return x / (1 + std::exp(-2 * std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

Subject linear_with_tanh_gelu() {
  constexpr i64 m = 376;
  constexpr i64 n = 504;
  constexpr i64 k = 240;
  Subject subject{.sm_count = 2};
  subject.arguments = [](Subject::Views views) {
    return std::vector<KernelArgument>{views[0], views[1].transposed(), views[3], views[2]};
  };
  subject.is_right = [](Subject::Views views) {
    return reference::check_matmul(views[0], views[1].transposed(), views[3],
                                   {.bias = views[2], .activation = tanh_gelu})
        .passed();
  };
  Graph graph;
  const NodeId x = add_input(subject, graph, "x", random_integers(DType::bf16, {m, k}, 0, 1));
  const NodeId weight =
      add_input(subject, graph, "weight", random_integers(DType::bf16, {n, k}, 1, 1));
  const NodeId bias = add_input(subject, graph, "bias", random_integers(DType::bf16, {n}, 2));
  const NodeId last = graph.apply(ops::gelu_tanh, {graph.apply(ops::Linear{}, {x, weight, bias})});
  lower_into(subject, graph, last, "linear + gelu_tanh");
  return subject;
}

Subject embedding() {
  const std::vector<i32> rows{5, 0, 9, 5, 2};
  Subject subject{.sm_count = 2};
  subject.is_right = [=](Subject::Views views) {
    for (i64 i = 0; i < std::ssize(rows); ++i) {
      if (values_of(views[2].select(0, i)) != values_of(views[0].select(0, rows[i]))) {
        return false;
      }
    }
    return true;
  };
  Graph graph;
  const NodeId table =
      add_input(subject, graph, "table", random_integers(DType::f32, {10, 512}, 0));
  const NodeId indices = add_input(subject, graph, "indices", Device::simulator().upload(rows));
  const NodeId last = graph.apply(ops::Embedding{}, {table, indices});
  lower_into(subject, graph, last, "embedding");
  return subject;
}

Subject chain() {
  Subject subject{.sm_count = 2};
  subject.is_right = [](Subject::Views views) {
    std::vector<f64> exact = values_of(views[0]);
    for (f64& value : exact) {
      value = reference::relu(-value);
    }
    return values_of(views[1]) == exact;
  };
  Graph graph;
  const NodeId x = add_input(subject, graph, "x", random_integers(DType::f32, {5000}, 0));
  const NodeId last = graph.apply(ops::relu, {graph.apply(ops::negate, {x})});
  lower_into(subject, graph, last, "negate + relu");
  return subject;
}

}  // namespace

void enrol_lowering(Enrol enrol) {
  enrol("graph-tanh-gelu", [] { return linear_with_tanh_gelu(); });
  enrol("graph-embedding", [] { return embedding(); });
  enrol("graph-chain", [] { return chain(); });
}

}  // namespace mutation
