// A plain f64 interpreter of graphs, and a trial that holds a lowered graph to it.
module;
#include <map>
#include <string>
#include <vector>

export module graph.harness;

export import cubist.graph;
export import cubist.testing;

export namespace cubist::testing {

/// In row-major order.
using Numbers = std::vector<f64>;

/// Every node's value, from host tensors for the inputs and the parameters.
std::vector<Numbers> interpret(const Graph& graph, const NamedTensors& sources, LoweringMode mode);

/// The worst difference, as a part of the largest exact value. A NaN makes it infinite.
f64 worst_error(const Numbers& found, const Numbers& exact);

Numbers download(const Device& device, const TensorView& view);

/// Seeded host tensors for a graph's inputs and parameters. Weights are scaled to keep values near
/// 1, variances are positive, and integers are from 0 to 9.
struct Sources {
  explicit Sources(const Graph& graph);

  std::vector<Tensor> memory;
  NamedTensors views;
};

/// A graph that has been lowered, run and interpreted.
class Trial {
 public:
  Trial(const Device& device, const Graph& graph, const Lowering& lowering,
        LoweringMode mode = LoweringMode::inference);

  /// Of the worst output.
  [[nodiscard]] f64 error() const;

  /// Of any node whose value is kept.
  [[nodiscard]] f64 error(NodeId node) const;

  [[nodiscard]] const LoweredGraph& lowered() const { return lowered_; }
  [[nodiscard]] const Executor& executor() const { return executor_; }

 private:
  Device device_;
  Graph graph_;
  Sources sources_;
  LoweredGraph lowered_;
  Executor executor_;
  std::vector<Tensor> inputs_;
  std::vector<Numbers> exact_;
};

using Kinds = std::vector<std::string>;

/// Of the nodes that are not inputs.
Kinds kinds_in(const Dag& dag);

}  // namespace cubist::testing
