// The node of any described operation.
module;
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.kernels.lowering;

import :parts;

namespace cubist::lowering {
namespace {

/// Whether it lies as the operation's check saw it when the node was recorded.
bool is_plain(const TensorView& view) {
  return view.strides() == TensorView{nullptr, view.dtype(), view.extents()}.strides() &&
         reinterpret_cast<std::uintptr_t>(view.data()) % 16 == 0;
}

TensorView dense_copy(const Builder& builder, const TensorView& view) {
  return builder.copied(view, {nullptr, view.dtype(), view.extents()});
}

ExecutableOp launch_of(const Builder& builder, const ops::Call& call, const NamedTensors& tensors) {
  const op::AnyCall checked =
      call.operation->check({.tensors = tensors, .settings = call.settings});
  ExecutableOp launch =
      builder.launch(call.operation->name, checked, tensors.at(call.outputs.front().name));
  for (std::size_t i = 1; i < call.outputs.size(); ++i) {
    launch.other_outputs.push_back(tensors.at(call.outputs[i].name));
  }
  return launch;
}

/// Earlier kernels chose the operands' strides. If the operation refuses those, it gets copies.
ExecutableOp launch_with_any_strides(const Builder& builder, const ops::Call& call,
                                     NamedTensors tensors) {
  if (!std::ranges::all_of(tensors, is_plain, &NamedTensors::value_type::second)) {
    try {
      return launch_of(builder, call, tensors);
    } catch (const InputError&) {      // NOLINT(bugprone-empty-catch)
    } catch (const ExpansionError&) {  // NOLINT(bugprone-empty-catch)
    }
    for (auto& [name, view] : tensors) {
      view = is_plain(view) ? view : dense_copy(builder, view);
    }
  }
  return launch_of(builder, call, tensors);
}

}  // namespace

TensorView lower_call(const Builder& builder, NodeId node) {
  const ops::Call& call = *builder.graph[node].as<ops::Call>();
  NamedTensors tensors;
  for (int i = 0; i < std::ssize(call.inputs); ++i) {
    tensors.emplace(call.inputs[i], builder.context.operand(node, i));
  }
  for (const auto& [name, type] : call.outputs) {
    // A graph's values never change, so an operand that is read and written is a copy.
    const TensorView value = tensors.contains(name)
                                 ? dense_copy(builder, tensors.at(name))
                                 : builder.temporary({nullptr, type.dtype, type.extents()});
    tensors.insert_or_assign(name, value);
    builder.context.set_result(name, value);
  }
  builder.context.dag().add(launch_with_any_strides(builder, call, tensors));
  return tensors.at(call.outputs.front().name);
}

}  // namespace cubist::lowering
