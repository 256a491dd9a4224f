module;
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

export module cubist.graph:lowering;

import cubist.runtime;
import :dag;
import :nodes;

export namespace cubist {

enum class LoweringMode : u8 {
  /// Uses running statistics, fuses nodes, drops those that reach no output, and reuses buffers.
  inference,

  /// The forward pass that a backward pass needs: batch statistics, and every node's value kept.
  /// No gradients are computed.
  training,
};

/// A DAG node, and the name that it bears.
using DagName = std::pair<int, std::string>;

struct LoweredGraph {
  Dag dag;

  /// For each graph node, the last DAG node that it became. Fused nodes share one, and so do a
  /// call's outputs. Parameters, views and dropped nodes have none.
  std::vector<std::optional<int>> mapping;

  /// For each graph node that was not fused away or dropped, its value: see `Executor::resolve`.
  std::vector<std::optional<TensorView>> values;

  /// The other DAG nodes that named graph nodes became.
  std::vector<DagName> extra_names;
};

class LoweringContext;

/// Turns a graph into programs. It compiles and runs nothing.
///
/// Each node goes to the first lowering that `handles` it: this one, its `base_lowering`, that
/// one's base, and so on. So a middleware overrides those two and `lower_node`.
class Lowering {
 public:
  virtual ~Lowering() = default;

  /// These throw an `InputError` that names the node which cannot be lowered.
  [[nodiscard]] Dag lower(const Graph& graph, LoweringMode mode = LoweringMode::inference) const;
  [[nodiscard]] LoweredGraph lower_with_mapping(const Graph& graph,
                                                LoweringMode mode = LoweringMode::inference) const;
  [[nodiscard]] std::vector<DagName> extra_dag_names(
      const Graph& graph, LoweringMode mode = LoweringMode::inference) const;

  [[nodiscard]] virtual const Lowering* base_lowering() const { return nullptr; }

  /// It is not asked about inputs, parameters, constants and the further results of a call.
  [[nodiscard]] virtual bool handles(const Graph& graph, NodeId node) const = 0;

  /// The earlier nodes that `lower_node` will compute along with this one. Each is one that the
  /// context `can_fuse`, and has all its users among them or in `node`.
  [[nodiscard]] virtual std::vector<NodeId> fused_into(const LoweringContext& /*context*/,
                                                       NodeId /*node*/) const {
    return {};
  }

  /// Adds to the context's DAG what computes the node, and gives its value, with any strides.
  /// For an `ops::Call` that is its first output, and `LoweringContext::set_result` takes the rest.
  virtual TensorView lower_node(LoweringContext& context, NodeId node) const = 0;
};

/// A graph on its way to a DAG.
class LoweringContext {
 public:
  [[nodiscard]] const Graph& graph() const { return graph_; }
  [[nodiscard]] LoweringMode mode() const { return mode_; }
  [[nodiscard]] Dag& dag() { return lowered_.dag; }

  /// Of a node that has been lowered.
  [[nodiscard]] TensorView value(NodeId node) const;
  [[nodiscard]] TensorView operand(NodeId node, int index) const;

  /// A new dense buffer of the node's type.
  TensorView allocate(NodeId node);

  /// The value of a further output of the `ops::Call` that is being lowered.
  void set_result(const std::string& name, const TensorView& value);

  /// A parameter node's value, loaded with these strides.
  TensorView parameter(NodeId node, const Extents& strides);

  /// One for each use, leaving out dropped nodes.
  [[nodiscard]] const std::vector<NodeId>& users(NodeId node) const;

  /// Whether the node's value need not be kept, and it belongs to the lowering that asks.
  [[nodiscard]] bool can_fuse(NodeId node) const;

 private:
  friend class Lowering;

  struct NodeState {
    bool is_live = false;
    bool is_output = false;
    bool is_fused = false;
    const Lowering* owner = nullptr;
    std::vector<NodeId> users;
    std::vector<NodeId> fused;          ///< into it
    std::vector<TensorView> as_loaded;  ///< a parameter's layouts
  };

  LoweringContext(const Graph& graph, LoweringMode mode);

  LoweredGraph run(const Lowering& outermost) &&;
  void assign_owner(const Lowering& outermost, NodeId node);
  void group(NodeId root);
  void lower_group(NodeId root);
  TensorView lower_source(NodeId node);
  void set_value(NodeId node, const TensorView& value);

  /// Gives the `ops::Result`s of a call their values, and lists them.
  std::vector<NodeId> take_results(NodeId call);

  const Graph& graph_;
  LoweringMode mode_;
  std::vector<NodeState> states_;
  const Lowering* asking_ = nullptr;
  std::map<std::string, TensorView> results_;  ///< of the call that is being lowered
  LoweredGraph lowered_;
};

}  // namespace cubist
