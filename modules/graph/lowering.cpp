// The walk that all lowerings share: backwards to settle what is fused, then forwards to lower it.
module;
#include <algorithm>
#include <functional>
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

using graphs::reject;

bool is_source(const GraphNode& node) {
  return node.as<ops::Input>() || node.as<ops::Parameter>() || node.as<ops::Constant>();
}

/// A kernel that works in place must not take a value from those that have yet to read it.
/// `members` are the graph nodes that became the DAG's nodes from `first` on.
void check_overwrites(const LoweringContext& context, const LoweredGraph& lowered,
                      const std::vector<NodeId>& members, int first) {
  const auto is_overwritten = [&](const DagBuffer& buffer) {
    return !buffer.writers.empty() && buffer.writers.front() < first &&
           buffer.writers.back() >= first;
  };
  const Dag& dag = lowered.dag;
  if (std::ranges::none_of(dag.buffers(), is_overwritten)) {
    return;
  }
  const auto is_waiting = [&](NodeId user) {
    return !lowered.values[user.index] && !lowered.mapping[user.index] &&
           std::ranges::count(members, user) == 0;
  };
  const Graph& graph = context.graph();
  for (NodeId node{0}; node.index < graph.size(); ++node.index) {
    const std::optional<TensorView>& value = lowered.values[node.index];
    const auto is_it = [&](const auto& output) { return output.second == node; };
    if (value && is_overwritten(dag.buffers()[dag.buffer_of(*value)]) &&
        (context.mode() == LoweringMode::training || std::ranges::any_of(graph.outputs(), is_it) ||
         std::ranges::any_of(context.users(node), is_waiting))) {
      reject("it writes to the buffer of ", graph.describe(node),
             ", whose value is still needed; write to a new one");
    }
  }
}

}  // namespace

Dag Lowering::lower(const Graph& graph, LoweringMode mode) const {
  return lower_with_mapping(graph, mode).dag;
}

LoweredGraph Lowering::lower_with_mapping(const Graph& graph, LoweringMode mode) const {
  return LoweringContext{graph, mode}.run(*this);
}

std::vector<DagName> Lowering::extra_dag_names(const Graph& graph, LoweringMode mode) const {
  return lower_with_mapping(graph, mode).extra_names;
}

LoweringContext::LoweringContext(const Graph& graph, LoweringMode mode)
    : graph_(graph), mode_(mode), states_(graph.size()) {
  lowered_.mapping.resize(graph.size());
  lowered_.values.resize(graph.size());
}

TensorView LoweringContext::value(NodeId node) const {
  if (!lowered_.values.at(node.index)) {
    reject(graph_.describe(node), " has no value: it is fused, dropped or not yet lowered");
  }
  return *lowered_.values[node.index];
}

TensorView LoweringContext::operand(NodeId node, int index) const {
  const std::vector<NodeId>& operands = graph_[node].operands;
  if (index < 0 || index >= std::ssize(operands)) {
    reject("it has no operand ", index);
  }
  return value(operands[index]);
}

TensorView LoweringContext::allocate(NodeId node) {
  const TensorType& type = graph_[node].type;
  return dag().add_temporary({nullptr, type.dtype, type.extents()});
}

void LoweringContext::set_result(const std::string& name, const TensorView& value) {
  results_.insert_or_assign(name, value);
}

TensorView LoweringContext::parameter(NodeId node, const Extents& strides) {
  const GraphNode& source = graph_[node];
  if (source.as<ops::Parameter>() == nullptr) {
    reject(graph_.describe(node), " is not a parameter");
  }
  std::vector<TensorView>& layouts = states_[node.index].as_loaded;
  if (const auto found = std::ranges::find(layouts, strides, &TensorView::strides);
      found != layouts.end()) {
    return *found;
  }
  const TensorView layout{nullptr, source.type.dtype, source.type.extents(), strides};
  const ParameterType type{source.name, layout.dtype(), layout.extents()};
  return layouts.emplace_back(dag().add_constant(source.name, layout, {.parameters = {type}}));
}

const std::vector<NodeId>& LoweringContext::users(NodeId node) const {
  return states_.at(node.index).users;
}

bool LoweringContext::can_fuse(NodeId node) const {
  const NodeState& state = states_.at(node.index);
  return mode_ == LoweringMode::inference && state.owner == asking_ && !state.is_output;
}

LoweredGraph LoweringContext::run(const Lowering& outermost) && {
  if (graph_.outputs().empty()) {
    reject("the graph has no output; name one with Graph::output");
  }
  for (const auto& [name, node] : graph_.outputs()) {
    states_[node.index].is_output = true;
  }
  const std::vector<NodeId> order = graph_.topological_order();
  const std::vector<NodeId> backwards(order.rbegin(), order.rend());
  for (const NodeId node : backwards) {
    NodeState& state = states_[node.index];
    // An input stays, so that callers pass the same ones whatever is dropped.
    state.is_live = mode_ == LoweringMode::training || state.is_output || !state.users.empty() ||
                    graph_[node].as<ops::Input>() != nullptr;
    if (state.is_live) {
      assign_owner(outermost, node);
      for (const NodeId operand : graph_[node].operands) {
        states_[operand.index].users.push_back(node);
      }
    }
  }
  for (const NodeId node : backwards) {
    if (states_[node.index].owner != nullptr && !states_[node.index].is_fused) {
      group(node);
    }
  }
  for (const NodeId node : order) {
    if (states_[node.index].is_live && !states_[node.index].is_fused &&
        graph_[node].as<ops::Result>() == nullptr) {
      lower_group(node);
    }
  }
  for (const auto& [name, node] : graph_.outputs()) {
    dag().add_output(name, value(node));
  }
  return std::move(lowered_);
}

void LoweringContext::assign_owner(const Lowering& outermost, NodeId node) {
  if (std::ranges::any_of(graph_[node].type.shape, &GraphExtent::per_batch)) {
    reject(graph_.describe(node), " is ", graph_[node].type.describe(),
           "; settle the batch with Graph::with_batch before lowering");
  }
  if (is_source(graph_[node]) || graph_[node].as<ops::Result>() != nullptr) {
    return;
  }
  const Lowering* owner = &outermost;
  while (owner != nullptr && !owner->handles(graph_, node)) {
    owner = owner->base_lowering();
  }
  if (owner == nullptr) {
    reject("no lowering handles ", graph_.describe(node));
  }
  states_[node.index].owner = owner;
}

void LoweringContext::group(NodeId root) {
  asking_ = states_[root.index].owner;
  std::vector<NodeId> fused = asking_->fused_into(*this, root);
  const auto is_inside = [&](NodeId user) {
    return user == root || std::ranges::count(fused, user) != 0;
  };
  for (const NodeId node : fused) {
    if (node == root || !can_fuse(node) || !std::ranges::all_of(users(node), is_inside)) {
      reject(graph_.describe(node), " cannot be fused into ", graph_.describe(root),
             ": its value is needed, or another lowering handles it");
    }
    states_[node.index].is_fused = true;
  }
  std::ranges::sort(fused, {}, &NodeId::index);
  states_[root.index].fused = std::move(fused);
}

TensorView LoweringContext::lower_source(NodeId node) {
  const GraphNode& source = graph_[node];
  const TensorView dense{nullptr, source.type.dtype, source.type.extents()};
  if (const auto* constant = source.as<ops::Constant>()) {
    const auto compute = [number = constant->value](auto /*none*/) { return std::vector{number}; };
    return dag().add_constant(graph_.describe(node), dense, {.compute = compute});
  }
  return source.as<ops::Input>() ? dag().add_input(source.name, dense.dtype(), dense.extents())
                                 : parameter(node, dense.strides());
}

void LoweringContext::set_value(NodeId node, const TensorView& value) {
  const TensorType& type = graph_[node].type;
  if (value.dtype() != type.dtype || value.extents() != type.extents()) {
    reject("its lowering gave ", value.describe(), ", not ", type.describe());
  }
  // Parameters are left out, since those that no kernel reads need not be loaded.
  if (mode_ == LoweringMode::training && !is_source(graph_[node])) {
    dag().keep(value);
  }
  lowered_.values[node.index] = value;
}

std::vector<NodeId> LoweringContext::take_results(NodeId call) {
  const std::map<std::string, TensorView> values = std::exchange(results_, {});
  std::vector<NodeId> results;
  for (const NodeId user : users(call)) {
    if (const auto* result = graph_[user].as<ops::Result>()) {
      if (!values.contains(result->name)) {
        reject("its lowering gave no '", result->name,
               "'; pass that to LoweringContext::set_result");
      }
      set_value(user, values.at(result->name));
      results.push_back(user);
    }
  }
  return results;
}

void LoweringContext::lower_group(NodeId root) {
  const GraphNode& node = graph_[root];
  const int first = dag().size();
  asking_ = states_[root.index].owner;
  std::vector<NodeId> members = states_[root.index].fused;
  members.push_back(root);
  try {
    const TensorView result =
        is_source(node) ? lower_source(root) : asking_->lower_node(*this, root);
    check_overwrites(*this, lowered_, members, first);
    set_value(root, result);
    const std::vector<NodeId> results = take_results(root);
    members.insert(members.end(), results.begin(), results.end());
    if (mode_ == LoweringMode::training && !is_source(node)) {
      for (int added = first; added < dag().size(); ++added) {
        for (const TensorView& output : dag()[added].outputs()) {
          dag().keep(output);
        }
      }
    }
  } catch (const InputError& error) {
    reject("cannot lower ", graph_.describe(root), ": ", error.what());
  } catch (const ExpansionError& error) {
    reject("cannot lower ", graph_.describe(root), ": ", error.what());
  }

  const int last = dag().size() - 1;
  if (last < first) {
    return;
  }
  std::string name;
  for (const NodeId member : members) {
    lowered_.mapping[member.index] = last;
    name = name.empty() ? graph_[member].name : name;
  }
  for (int added = first; added <= last && !name.empty(); ++added) {
    dag().set_name(added, name);
    if (added != last) {
      lowered_.extra_names.emplace_back(added, name);
    }
  }
}

}  // namespace cubist
