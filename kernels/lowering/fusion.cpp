// Which nodes one kernel computes. Both matches start from the last node, and work backwards.
module;
#include <algorithm>
#include <optional>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.lowering;

import :parts;

namespace cubist::lowering {
namespace {

bool are_parameters_after_first(const Graph& graph, const GraphNode& node) {
  return std::all_of(node.operands.begin() + 1, node.operands.end(),
                     [&](NodeId operand) { return graph[operand].as<ops::Parameter>(); });
}

/// Whether `addend` has one number for each of the product's columns, or filters.
bool is_bias_for(const GraphNode& product, const TensorType& addend) {
  const int from_end = product.as<ops::Conv2d>() ? 3 : 1;
  if (addend.rank() < from_end) {
    return false;
  }
  GraphShape expected(addend.rank(), GraphExtent{1});
  expected[addend.rank() - from_end] = product.type.shape[product.type.rank() - from_end];
  return addend.shape == expected;
}

bool can_fold_batch_norm(const Graph& graph, const Product& product, const GraphNode& norm) {
  const GraphNode& head = graph[product.nodes.front()];
  const bool has_channels_on_axis_1 =
      head.as<ops::Conv2d>() || (head.as<ops::Linear>() && head.type.rank() == 2);
  return product.nodes.size() == 1 && has_channels_on_axis_1 &&
         are_parameters_after_first(graph, head) && are_parameters_after_first(graph, norm);
}

/// Gives the epilogue the sum with `other`, if it has a place left for it.
bool take_sum(const Graph& graph, Product& product, NodeId other) {
  const GraphNode& head = graph[product.nodes.front()];
  const bool is_whole = graph[other].type == head.type;
  if (product.activation) {
    const bool has_place = is_whole && !product.residual;
    product.residual = other;
    return has_place;
  }
  if (!product.bias && !product.batch_norm && is_bias_for(head, graph[other].type)) {
    product.bias = other;
    return true;
  }
  const bool has_place = is_whole && !product.addend;
  product.addend = other;
  return has_place;
}

/// `product`, followed by `next`, whose operand `slot` it is.
std::optional<Product> extended(const Graph& graph, Product product, NodeId next, int slot) {
  const GraphNode& head = graph[product.nodes.front()];
  const GraphNode& node = graph[next];
  bool fits = false;
  if (node.as<ops::BatchNorm>()) {
    fits = slot == 0 && can_fold_batch_norm(graph, product, node);
    product.batch_norm = next;
  } else if (node.is(ops::add)) {
    fits = node.type == head.type && take_sum(graph, product, node.operands[1 - slot]);
  } else if (const auto* function = node.as<ops::Unary>()) {
    fits = !product.activation && (node.is(ops::relu) || node.is(ops::gelu) ||
                                   node.is(ops::gelu_tanh) || node.is(ops::silu));
    product.activation = *function;
  }
  product.nodes.push_back(next);
  return fits ? std::optional{product} : std::nullopt;
}

std::optional<Product> match_within(const LoweringContext& context, NodeId last, int steps) {
  const GraphNode& node = context.graph()[last];
  if (node.as<ops::Matmul>() || node.as<ops::Linear>() || node.as<ops::Conv2d>()) {
    return Product{
        .nodes = {last},
        .bias = node.operands.size() > 2 ? std::optional{node.operands[2]} : std::nullopt};
  }
  if (steps == 0 || !is_elementwise(node)) {
    return std::nullopt;
  }
  for (int slot = 0; slot < std::ssize(node.operands); ++slot) {
    const NodeId operand = node.operands[slot];
    if (!context.can_fuse(operand) || context.users(operand).size() != 1) {
      continue;
    }
    if (const auto before = match_within(context, operand, steps - 1)) {
      if (auto product = extended(context.graph(), *before, last, slot)) {
        return product;
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Product> match_product(const LoweringContext& context, NodeId last) {
  constexpr int longest_epilogue = 4;
  return match_within(context, last, longest_epilogue);
}

bool is_elementwise(const GraphNode& node) {
  return node.as<ops::Unary>() || node.as<ops::Binary>() || node.as<ops::Cast>() ||
         node.as<ops::BatchNorm>();
}

std::vector<NodeId> match_chain(const LoweringContext& context, NodeId last) {
  // A thread holds vectors of every input at once, so the operands from outside are bounded too.
  constexpr std::size_t most_nodes = 64;
  constexpr std::size_t most_inputs = 12;
  const Graph& graph = context.graph();
  std::vector<NodeId> chain{last};
  const auto is_inside = [&](NodeId node) { return std::ranges::count(chain, node) != 0; };
  const auto count_inputs = [&] {
    std::vector<NodeId> inputs;
    for (const NodeId member : chain) {
      const std::vector<NodeId>& operands = graph[member].operands;
      for (const NodeId operand : operands) {
        if (!is_inside(operand) && !graph[operand].as<ops::Constant>() &&
            std::ranges::count(inputs, operand) < std::ranges::count(operands, operand)) {
          inputs.push_back(operand);
        }
      }
    }
    return inputs.size();
  };
  // A node joins after all of its users, so the reverse of this order is one to compute in.
  for (std::size_t next = 0; next < chain.size(); ++next) {
    for (const NodeId operand : graph[chain[next]].operands) {
      if (chain.size() < most_nodes && !is_inside(operand) && is_elementwise(graph[operand]) &&
          context.can_fuse(operand) && graph[operand].type.shape == graph[last].type.shape &&
          std::ranges::all_of(context.users(operand), is_inside) &&
          !match_product(context, operand)) {
        chain.push_back(operand);
        if (count_inputs() > most_inputs) {
          chain.pop_back();
        }
      }
    }
  }
  std::ranges::reverse(chain);
  return chain;
}

std::string kinds_of(const Graph& graph, const std::vector<NodeId>& nodes) {
  std::string kinds;
  for (const NodeId node : nodes) {
    kinds += (kinds.empty() ? "" : " + ") + kind_of(graph[node].op);
  }
  return kinds;
}

}  // namespace cubist::lowering
