module;
#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.graph;

namespace cubist {
namespace {

using detail::concat;
using graphs::reject;

std::string described(const GraphNode& node, int index) {
  return node.name.empty() ? concat(kind_of(node.op), " (node ", index, ")")
                           : concat(kind_of(node.op), " '", node.name, "'");
}

std::string listed(const std::vector<TensorType>& types) {
  std::string text;
  for (const TensorType& type : types) {
    text += (text.empty() ? " of " : ", ") + type.describe();
  }
  return text;
}

/// Whether `node` is `user`, or among what it is computed from.
bool feeds(const Graph& graph, NodeId node, NodeId user) {
  std::vector<bool> seen(graph.size());
  std::vector<NodeId> pending{user};
  while (!pending.empty() && pending.back() != node) {
    const NodeId next = pending.back();
    pending.pop_back();
    for (const NodeId operand : graph[next].operands) {
      if (!seen[operand.index]) {
        seen[operand.index] = true;
        pending.push_back(operand);
      }
    }
  }
  return !pending.empty();
}

void settle(GraphShape& shape, i64 batch) {
  for (GraphExtent& extent : shape) {
    if (extent.per_batch) {
      extent = extent.count * batch;
    }
  }
}

/// The shape that an op states, if it states one.
GraphShape* stated_shape(GraphOp& op) {
  if (auto* input = std::get_if<ops::Input>(&op)) {
    return &input->type.shape;
  }
  if (auto* custom = std::get_if<ops::Custom>(&op)) {
    return &custom->result.shape;
  }
  auto* reshape = std::get_if<ops::Reshape>(&op);
  return reshape != nullptr ? &reshape->shape : nullptr;
}

}  // namespace

bool GraphNode::is(ops::Unary function) const {
  return as<ops::Unary>() != nullptr && *as<ops::Unary>() == function;
}

bool GraphNode::is(ops::Binary function) const {
  return as<ops::Binary>() != nullptr && *as<ops::Binary>() == function;
}

NodeId Graph::input(std::string name, DType dtype, GraphShape shape) {
  return apply(ops::Input{{dtype, std::move(shape)}}, {}, std::move(name));
}

NodeId Graph::parameter(std::string name, DType dtype, GraphShape shape) {
  return apply(ops::Parameter{{dtype, std::move(shape)}}, {}, std::move(name));
}

NodeId Graph::constant(DType dtype, f64 value) {
  return apply(ops::Constant{dtype, value}, {});
}

NodeId Graph::apply(GraphOp op, std::vector<NodeId> operands, std::string name) {
  GraphNode node{.op = std::move(op), .operands = std::move(operands), .name = std::move(name)};
  std::vector<TensorType> types;
  try {
    if (names_.contains(node.name)) {
      reject("another node has that name");
    }
    if (node.name.empty() && (node.as<ops::Input>() || node.as<ops::Parameter>())) {
      reject("it needs a name");
    }
    for (const NodeId operand : node.operands) {
      types.push_back((*this)[operand].type);
    }
    node.type = graphs::result_type(node.op, types);
  } catch (const InputError& error) {
    reject(described(node, size()), listed(types), ": ", error.what());
  }
  const NodeId id{size()};
  if (!node.name.empty()) {
    names_.emplace(node.name, id);
  }
  nodes_.push_back(std::move(node));
  return id;
}

void Graph::output(const std::string& name, NodeId node) {
  const std::string source = describe(node);
  if (!outputs_.emplace(name, node).second) {
    reject(source, " cannot be the output '", name, "': ", describe(outputs_.at(name)), " is");
  }
}

void Graph::rewire(NodeId node, int operand, NodeId source) {
  const std::vector<NodeId>& operands = (*this)[node].operands;
  if (operand < 0 || operand >= std::ssize(operands)) {
    reject(describe(node), " has no operand ", operand);
  }
  if (const TensorType& wanted = (*this)[operands[operand]].type; (*this)[source].type != wanted) {
    reject("operand ", operand, " of ", describe(node), " is ", wanted.describe(), ", but ",
           describe(source), " is ", (*this)[source].type.describe());
  }
  if (feeds(*this, node, source)) {
    reject(describe(source), " depends on ", describe(node), ", so it would close a cycle");
  }
  nodes_[node.index].operands[operand] = source;
}

Graph Graph::with_batch(i64 batch) const {
  constexpr i64 largest = i64{1} << 24;
  if (batch < 1 || batch > largest) {
    reject("a batch is from 1 to ", largest, ", not ", batch);
  }
  Graph settled = *this;
  for (int index = 0; index < size(); ++index) {
    GraphNode& node = settled.nodes_[index];
    settle(node.type.shape, batch);
    if (GraphShape* shape = stated_shape(node.op)) {
      settle(*shape, batch);
    }
    try {
      graphs::check_type(node.type);
    } catch (const InputError& error) {
      reject(described(node, index), ": ", error.what());
    }
  }
  return settled;
}

const GraphNode& Graph::operator[](NodeId node) const {
  if (node.index < 0 || node.index >= size()) {
    reject("the graph has no node ", node.index);
  }
  return nodes_[node.index];
}

std::optional<NodeId> Graph::find(const std::string& name) const {
  const auto found = names_.find(name);
  return found == names_.end() ? std::nullopt : std::optional{found->second};
}

std::vector<NodeId> Graph::topological_order() const {
  std::vector<std::vector<NodeId>> users(size());
  std::vector<std::size_t> awaited(size());
  std::vector<NodeId> ready;
  for (int index = 0; index < size(); ++index) {
    awaited[index] = nodes_[index].operands.size();
    for (const NodeId operand : nodes_[index].operands) {
      users[operand.index].push_back({index});
    }
    if (awaited[index] == 0) {
      ready.push_back({index});
    }
  }
  std::vector<NodeId> order;
  while (!ready.empty()) {
    order.push_back(ready.back());
    ready.pop_back();
    for (const NodeId user : users[order.back().index]) {
      if (--awaited[user.index] == 0) {
        ready.push_back(user);
      }
    }
  }
  return order;
}

std::string Graph::describe(NodeId node) const {
  return described((*this)[node], node.index);
}

}  // namespace cubist
