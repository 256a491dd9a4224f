module;
#include <algorithm>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.graph;

namespace cubist::layers {
namespace {

/// A parameter, by the last part of its name.
using Slot = std::pair<const char*, TensorType>;

/// Checks the whole layer first, so that one which is refused leaves no parameters behind.
NodeId add_layer(Graph& graph, const std::string& name, const GraphOp& op, NodeId x,
                 const std::vector<Slot>& slots) {
  const auto record = [&](Graph& into, NodeId source) {
    std::vector<NodeId> operands{source};
    for (const auto& [slot, type] : slots) {
      operands.push_back(into.parameter(name + "." + slot, type.dtype, type.shape));
    }
    return into.apply(op, operands, name);
  };
  Graph trial;
  record(trial, trial.input(name + " operand", graph[x].type.dtype, graph[x].type.shape));
  for (int index = 1; index < trial.size(); ++index) {
    if (const std::string& wanted = trial[{index}].name; graph.find(wanted)) {
      graphs::reject(trial.describe({index}), ": another node has that name");
    }
  }
  return record(graph, x);
}

/// 1 if there is no such axis, which the op then refuses.
GraphExtent extent_of(const TensorType& x, int axis) {
  return axis >= 0 && axis < x.rank() ? x.shape[axis] : GraphExtent{1};
}

TensorType row_of(const TensorType& x) {
  return {x.dtype, {extent_of(x, x.rank() - 1)}};
}

}  // namespace

NodeId conv2d(Graph& graph, const std::string& name, NodeId x, const Conv2d& layer) {
  const TensorType type = graph[x].type;
  const i64 channels = std::max<i64>(extent_of(type, 1).count / std::max(layer.groups, 1), 1);
  std::vector<Slot> slots{
      {"weight", {type.dtype, {layer.filters, channels, layer.size, layer.size}}}};
  if (layer.bias) {
    slots.emplace_back("bias", TensorType{type.dtype, {layer.filters}});
  }
  const ops::Conv2d op{.stride = {layer.stride, layer.stride},
                       .padding = {layer.padding, layer.padding},
                       .dilation = {layer.dilation, layer.dilation},
                       .groups = layer.groups};
  return add_layer(graph, name, op, x, slots);
}

NodeId linear(Graph& graph, const std::string& name, NodeId x, i64 features, bool bias) {
  const TensorType row = row_of(graph[x].type);
  std::vector<Slot> slots{{"weight", {row.dtype, {features, row.shape[0]}}}};
  if (bias) {
    slots.emplace_back("bias", TensorType{row.dtype, {features}});
  }
  return add_layer(graph, name, ops::Linear{}, x, slots);
}

NodeId batch_norm(Graph& graph, const std::string& name, NodeId x, f32 eps) {
  // A variance may be past the range of f16.
  const TensorType each{DType::f32, {extent_of(graph[x].type, 1)}};
  return add_layer(
      graph, name, ops::BatchNorm{eps}, x,
      {{"weight", each}, {"bias", each}, {"running_mean", each}, {"running_var", each}});
}

NodeId layer_norm(Graph& graph, const std::string& name, NodeId x, f32 eps) {
  const TensorType row = row_of(graph[x].type);
  return add_layer(graph, name, ops::LayerNorm{eps}, x, {{"weight", row}, {"bias", row}});
}

NodeId rms_norm(Graph& graph, const std::string& name, NodeId x, f32 eps) {
  return add_layer(graph, name, ops::RmsNorm{eps}, x, {{"weight", row_of(graph[x].type)}});
}

}  // namespace cubist::layers
