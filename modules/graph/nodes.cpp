module;
#include <algorithm>
#include <cstddef>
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

/// " of f16[4, 5], f16[5]", with each operand's name if it has one.
std::string listed(const GraphNode& node, const std::vector<TensorType>& types) {
  const auto* call = node.as<ops::Call>();
  std::string text;
  for (std::size_t i = 0; i < types.size(); ++i) {
    const bool is_named = call != nullptr && i < call->inputs.size();
    text += concat(i == 0 ? " of " : ", ", is_named ? call->inputs[i] + " = " : "",
                   types[i].describe());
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

std::vector<TensorType> operand_types(const Graph& graph, const GraphNode& node) {
  std::vector<TensorType> types;
  types.reserve(node.operands.size());
  for (const NodeId operand : node.operands) {
    types.push_back(graph[operand].type);
  }
  return types;
}

TensorType type_of_result(const Graph& graph, const GraphNode& node) {
  const auto* call = node.operands.size() == 1 ? graph[node.operands[0]].as<ops::Call>() : nullptr;
  if (call == nullptr) {
    reject("it takes one operand, which is a call");
  }
  const std::string& name = node.as<ops::Result>()->name;
  const std::span further = std::span{call->outputs}.subspan(1);
  const auto found = std::ranges::find(further, name, &ops::Call::Output::name);
  if (found == further.end()) {
    reject(graph.describe(node.operands[0]), " has no further output '", name, "'");
  }
  return found->type;
}

/// A check has seen only a few batches while that was open, so it is asked about this one.
void settle_call(ops::Call& call, const std::vector<TensorType>& operands, i64 batch) {
  for (auto& [name, type] : call.options.types) {
    graphs::settle(type.shape, batch);
  }
  const std::vector<ops::Call::Output> found = graphs::call_outputs(call, operands);
  if (found.size() != call.outputs.size()) {
    reject("its outputs depend on the batch");
  }
  for (std::size_t i = 0; i < found.size(); ++i) {
    TensorType& recorded = call.outputs[i].type;
    const std::string open = recorded.describe();
    graphs::settle(recorded.shape, batch);
    if (found[i] != call.outputs[i]) {
      reject("with a batch of ", batch, " its '", found[i].name, "' is ", found[i].type.describe(),
             ", not ", open, "; give the graph's inputs a fixed batch");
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

void Graph::check_name(const GraphNode& node, int index) const {
  if (names_.contains(node.name)) {
    reject(described(node, index), ": another node has that name");
  }
}

GraphNode Graph::inferred(GraphNode node) const {
  std::vector<TensorType> types;
  try {
    if (node.name.empty() && (node.as<ops::Input>() || node.as<ops::Parameter>())) {
      reject("it needs a name");
    }
    types = operand_types(*this, node);
    if (auto* call = std::get_if<ops::Call>(&node.op)) {
      call->outputs = graphs::call_outputs(*call, types);
      node.type = call->outputs.front().type;
    } else {
      node.type = node.as<ops::Result>() ? type_of_result(*this, node)
                                         : graphs::result_type(node.op, types);
    }
  } catch (const InputError& error) {
    reject(described(node, size()), listed(node, types), ": ", error.what());
  }
  return node;
}

NodeId Graph::append(GraphNode node) {
  const NodeId id{size()};
  if (!node.name.empty()) {
    names_.emplace(node.name, id);
  }
  nodes_.push_back(std::move(node));
  return id;
}

NodeId Graph::apply(GraphOp op, std::vector<NodeId> operands, std::string name) {
  GraphNode node{.op = std::move(op), .operands = std::move(operands), .name = std::move(name)};
  check_name(node, size());
  return append(inferred(std::move(node)));
}

std::map<std::string, NodeId> Graph::call(const op::Operation& operation,
                                          const std::map<std::string, NodeId>& inputs,
                                          op::SettingValues settings, const std::string& name,
                                          CallOptions options) {
  ops::Call call{
      .operation = &operation, .settings = std::move(settings), .options = std::move(options)};
  std::vector<NodeId> operands;
  for (const auto& [input, node] : inputs) {
    call.inputs.push_back(input);
    operands.push_back(node);
  }
  GraphNode first{.op = std::move(call), .operands = std::move(operands), .name = name};
  check_name(first, size());
  std::vector nodes{inferred(std::move(first))};
  const std::vector<ops::Call::Output> outputs = nodes.front().as<ops::Call>()->outputs;
  for (int i = 1; i < std::ssize(outputs); ++i) {
    nodes.push_back({.op = ops::Result{outputs[i].name},
                     .operands = {NodeId{size()}},
                     .type = outputs[i].type,
                     .name = name.empty() ? name : concat(name, ".", outputs[i].name)});
    check_name(nodes.back(), size() + i);
  }
  std::map<std::string, NodeId> by_name;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    by_name.emplace(outputs[i].name, append(std::move(nodes[i])));
  }
  return by_name;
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
  if ((*this)[node].as<ops::Result>() != nullptr) {
    reject(describe(node), " is an output of ", describe(operands[0]), "; rewire its users");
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
  for (GraphNode& node : settled.nodes_) {
    graphs::settle(node.type.shape, batch);
    if (GraphShape* shape = stated_shape(node.op)) {
      graphs::settle(*shape, batch);
    }
  }
  for (int index = 0; index < size(); ++index) {
    GraphNode& node = settled.nodes_[index];
    try {
      graphs::check_type(node.type);
      if (auto* call = std::get_if<ops::Call>(&node.op)) {
        settle_call(*call, operand_types(settled, node), batch);
      }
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
