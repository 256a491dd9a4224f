module;
#include <concepts>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

export module cubist.graph:nodes;

import cubist.operation.core;
import cubist.runtime;
import :ops;

export namespace cubist {

/// A node's place in its graph, in the order of recording.
struct NodeId {
  int index = -1;

  friend bool operator==(const NodeId&, const NodeId&) = default;
};

struct GraphNode {
  GraphOp op;
  std::vector<NodeId> operands;
  TensorType type;
  std::string name;  ///< may be empty

  /// Null for any other op.
  template <class Op>
  [[nodiscard]] const Op* as() const {
    return std::get_if<Op>(&op);
  }

  [[nodiscard]] bool is(ops::Unary function) const;
  [[nodiscard]] bool is(ops::Binary function) const;
};

// Unless GCC 15 declares the special members here, it deletes them in other files.
static_assert(std::destructible<GraphNode>);

/// Tensor operations, each with the type of its result. What a call refuses, it refuses with an
/// `InputError` that names the node, and the graph stays as it was.
class Graph {
 public:
  NodeId input(std::string name, DType dtype, GraphShape shape);

  /// The file may hold it in another type of the same kind: it is converted to `dtype`.
  NodeId parameter(std::string name, DType dtype, GraphShape shape);

  NodeId constant(DType dtype, f64 value);

  /// No two nodes have one name.
  NodeId apply(GraphOp op, std::vector<NodeId> operands, std::string name = {});

  /// Records any described operation, such as `op::operation<RmsNorm>()`, and gives a node for each
  /// of its outputs. The first bears `name`, and the others "name.output".
  ///
  /// A list's tensors are "x0", "x1" and so on. An operand that is read and written is among both
  /// the inputs and the outputs, and the node that was passed keeps its old value.
  std::map<std::string, NodeId> call(const op::Operation& operation,
                                     const std::map<std::string, NodeId>& inputs,
                                     op::SettingValues settings = {}, const std::string& name = {},
                                     CallOptions options = {});

  void output(const std::string& name, NodeId node);

  /// Gives a node another operand of the same type, unless that would close a cycle.
  void rewire(NodeId node, int operand, NodeId source);

  /// A copy in which `open_batch` is this number.
  [[nodiscard]] Graph with_batch(i64 batch) const;

  [[nodiscard]] int size() const { return static_cast<int>(nodes_.size()); }
  [[nodiscard]] const GraphNode& operator[](NodeId node) const;
  [[nodiscard]] std::optional<NodeId> find(const std::string& name) const;
  [[nodiscard]] const std::map<std::string, NodeId>& outputs() const { return outputs_; }

  /// Each node after its operands. Of the nodes that are ready, the last to become so goes first.
  [[nodiscard]] std::vector<NodeId> topological_order() const;

  /// For messages: "conv2d 'layer1.conv1'", or "relu (node 7)".
  [[nodiscard]] std::string describe(NodeId node) const;

 private:
  /// The node with its type, or the `InputError` that names it.
  [[nodiscard]] GraphNode inferred(GraphNode node) const;
  void check_name(const GraphNode& node, int index) const;
  NodeId append(GraphNode node);

  std::vector<GraphNode> nodes_;
  std::map<std::string, NodeId> names_;
  std::map<std::string, NodeId> outputs_;
};

/// Layers that declare their parameters as PyTorch's modules do: `name.weight`, `name.bias`.
namespace layers {

struct Conv2d {
  i64 filters = 1;
  int size = 1;
  int stride = 1;
  int padding = 0;
  int dilation = 1;
  int groups = 1;
  bool bias = true;
};

NodeId conv2d(Graph& graph, const std::string& name, NodeId x, const Conv2d& layer);
NodeId linear(Graph& graph, const std::string& name, NodeId x, i64 features, bool bias = true);

/// Also declares `name.running_mean` and `name.running_var`.
NodeId batch_norm(Graph& graph, const std::string& name, NodeId x, f32 eps = 1e-5F);

NodeId layer_norm(Graph& graph, const std::string& name, NodeId x, f32 eps = 1e-5F);
NodeId rms_norm(Graph& graph, const std::string& name, NodeId x, f32 eps = 1e-5F);

}  // namespace layers
}  // namespace cubist
