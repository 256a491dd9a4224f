// What the lowering's files share. Images are [N, C, H, W] in a graph, and lie in memory with their
// channels last, as the kernels take them.
module;
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.lowering:parts;

import cubist.graph;
import cubist.kernels.conv;
import cubist.kernels.matmul;
import cubist.kernels.memory;

namespace cubist::lowering {

/// A context, and what its programs are expanded for.
struct Builder {
  LoweringContext& context;
  const Graph& graph;
  Target target;
  std::optional<Device> device;  ///< whose dispatch table picks the configs
  bool adapts = false;

  [[nodiscard]] bool is_training() const { return context.mode() == LoweringMode::training; }

  /// Absent past the node's last operand.
  [[nodiscard]] std::optional<TensorView> operand_if(NodeId node, int index) const;

  [[nodiscard]] TensorView temporary(const TensorView& layout) const;

  /// A buffer for the node, with its axes in memory in the order of those of `model`.
  [[nodiscard]] TensorView allocate_like(NodeId node, const TensorView& model) const;

  /// A DAG node for the call's very extents: in the device's pick, or without a device in the first
  /// candidate.
  [[nodiscard]] ExecutableOp launch(std::string kind, const op::AnyCall& call,
                                    const TensorView& out) const;

  /// Adds that to the DAG, and gives back `out`.
  [[nodiscard]] TensorView add(std::string kind, const op::AnyCall& call,
                               const TensorView& out) const;

  /// The same, but the node shows no config where that leaves every choice to the kernel.
  [[nodiscard]] TensorView add(std::string kind, const MemoryJob& job, const TensorView& out) const;

  [[nodiscard]] TensorView copied(const TensorView& x, const TensorView& layout) const;

  /// A view if the strides allow one, and else a copy.
  [[nodiscard]] TensorView reshaped(const TensorView& x, const Extents& extents) const;
};

// ---- Layouts, as views with no address ----

TensorView channels_last(DType dtype, const Extents& nchw);

/// Each row starts where TMA and vectors can take it.
TensorView with_aligned_rows(DType dtype, const Extents& extents);

inline TensorView as_nhwc(const TensorView& nchw) {
  return nchw.permuted({0, 2, 3, 1});
}

/// A vector [C] as [C, 1, ...], to broadcast along axis 1 of a tensor of that rank.
TensorView along_channels(const TensorView& vector, int rank);

// ---- Fusion ----

/// A matmul, a linear layer or a convolution, and the nodes after it that its epilogue computes:
/// `activation(batch_norm(product) + bias + addend) + residual`.
struct Product {
  std::vector<NodeId> nodes;  ///< in order, from the product itself
  std::optional<NodeId> batch_norm;
  std::optional<NodeId> bias;  ///< this, the addend and the residual are operands from outside
  std::optional<NodeId> addend;
  std::optional<ops::Unary> activation;
  std::optional<NodeId> residual;
};

/// The one that ends at `last`, if there is one.
std::optional<Product> match_product(const LoweringContext& context, NodeId last);

bool is_elementwise(const GraphNode& node);

/// The element-wise nodes that one kernel computes, each after its operands, ending at `last`.
std::vector<NodeId> match_chain(const LoweringContext& context, NodeId last);

/// "linear + relu".
std::string kinds_of(const Graph& graph, const std::vector<NodeId>& nodes);

// ---- Kernels. Each function gives the value of the last node that it computes. ----

/// GELU's tanh form is `x * sigmoid` of this, which keeps its digits far below zero.
template <class Staged>
Staged tanh_gelu_logit(const Staged& x) {
  constexpr f64 twice_root_of_2_over_pi = 1.5957691216057308;
  return x * fma(x * x, 0.044715 * twice_root_of_2_over_pi, twice_root_of_2_over_pi);
}

TensorView lower_product(const Builder& builder, const Product& product);

/// For a builder that has no device.
Conv2dConfig conv_config(const Builder& builder, const Conv2dProblem& problem);

TensorView lower_chain(const Builder& builder, const std::vector<NodeId>& chain);
TensorView lower_batch_statistics(const Builder& builder, NodeId batch_norm);

/// One function of views that are not values of the graph, into a new buffer like `x`.
TensorView map_two(const Builder& builder, ops::Binary function, const TensorView& x,
                   const TensorView& y);

TensorView lower_embedding(const Builder& builder, NodeId node);

TensorView lower_call(const Builder& builder, NodeId node);

/// A node that is neither element-wise nor a product.
TensorView lower_alone(const Builder& builder, NodeId node);

}  // namespace cubist::lowering
