module;
#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.kernels.lowering;

import cubist.dispatch;
import :parts;

namespace cubist {

LibraryLowering LibraryLowering::with_sm_count(int sm_count) const {
  if (sm_count < 1) {
    throw InputError(detail::concat("an SM count is at least 1, not ", sm_count));
  }
  LibraryLowering adaptive{target_};
  adaptive.target_.sm_count = sm_count;
  adaptive.adapts_ = true;
  return adaptive;
}

bool LibraryLowering::handles(const Graph& graph, NodeId node) const {
  return graph[node].as<ops::Custom>() == nullptr;
}

std::vector<NodeId> LibraryLowering::fused_into(const LoweringContext& context, NodeId node) const {
  std::vector<NodeId> group{node};
  if (const auto product = lowering::match_product(context, node)) {
    group = product->nodes;
  } else if (lowering::is_elementwise(context.graph()[node])) {
    group = lowering::match_chain(context, node);
  }
  group.pop_back();
  return group;
}

TensorView LibraryLowering::lower_node(LoweringContext& context, NodeId node) const {
  const lowering::Builder builder{context, context.graph(), target_, device_, adapts_};
  if (const auto product = lowering::match_product(context, node)) {
    return lowering::lower_product(builder, *product);
  }
  if (builder.graph[node].as<ops::Call>()) {
    return lowering::lower_call(builder, node);
  }
  if (builder.is_training() && builder.graph[node].as<ops::BatchNorm>()) {
    return lowering::lower_batch_statistics(builder, node);
  }
  return lowering::is_elementwise(builder.graph[node])
             ? lowering::lower_chain(builder, lowering::match_chain(context, node))
             : lowering::lower_alone(builder, node);
}

}  // namespace cubist

namespace cubist::lowering {

std::optional<TensorView> Builder::operand_if(NodeId node, int index) const {
  return index < std::ssize(graph[node].operands) ? std::optional{context.operand(node, index)}
                                                  : std::nullopt;
}

TensorView Builder::temporary(const TensorView& layout) const {
  return context.dag().add_temporary(layout);
}

TensorView Builder::allocate_like(NodeId node, const TensorView& model) const {
  const TensorType& type = graph[node].type;
  const Extents extents = type.extents();
  std::vector<int> axes(type.rank());
  std::iota(axes.rbegin(), axes.rend(), 0);
  std::ranges::stable_sort(axes, {}, [&](int axis) { return model.stride(axis); });
  Extents strides = extents;
  i64 step = 1;
  for (const int axis : axes) {
    strides[axis] = std::exchange(step, step * extents[axis]);
  }
  return temporary({nullptr, type.dtype, extents, strides});
}

ExecutableOp Builder::launch(std::string kind, const op::AnyCall& call,
                             const TensorView& out) const {
  std::vector<Candidate> configs;
  if (device) {
    const op::Pick pick = call.pick(*device, {.exact = true});
    configs.push_back({pick.config, pick.expand});
  } else {
    configs = call.candidates(target);
  }
  if (configs.empty()) {
    throw InputError(detail::concat(call.operation().name,
                                    " has no candidate for these operands on ", name_of(target)));
  }
  return {.kind = std::move(kind),
          .config = configs.front().name,
          .program = configs.front().expand(),
          .arguments = call.arguments(),
          .output = out};
}

TensorView Builder::add(std::string kind, const op::AnyCall& call, const TensorView& out) const {
  context.dag().add(launch(std::move(kind), call, out));
  return out;
}

TensorView Builder::add(std::string kind, const MemoryJob& job, const TensorView& out) const {
  ExecutableOp node = launch(std::move(kind), job, out);
  if (node.config == job.candidates(target).front().name) {
    node.config.clear();
  }
  context.dag().add(std::move(node));
  return out;
}

TensorView Builder::copied(const TensorView& x, const TensorView& layout) const {
  const TensorView copy = temporary(layout);
  return add("copy", convert_job(x, copy), copy);
}

TensorView Builder::reshaped(const TensorView& x, const Extents& extents) const {
  try {
    return x.reshaped(extents);
  } catch (const InputError&) {
    return copied(x, {nullptr, x.dtype(), x.extents()}).reshaped(extents);
  }
}

TensorView channels_last(DType dtype, const Extents& nchw) {
  return TensorView{nullptr, dtype, {nchw[0], nchw[2], nchw[3], nchw[1]}}.permuted({0, 3, 1, 2});
}

TensorView with_aligned_rows(DType dtype, const Extents& extents) {
  const i64 length = extents[extents.size() - 1];
  const i64 bytes = length * size_of(dtype);
  // A long row loses little by starting at a whole line of the cache.
  const i64 unit = bytes % 16 != 0 && bytes > 2048 ? 128 : 16;
  Extents padded = extents;
  padded[extents.size() - 1] = ceil_div(bytes, unit) * unit / size_of(dtype);
  return {nullptr, dtype, extents, TensorView{nullptr, dtype, padded}.strides()};
}

TensorView along_channels(const TensorView& vector, int rank) {
  Extents extents = vector.extents();
  while (extents.size() < rank - 1) {
    extents.push_back(1);
  }
  return vector.reshaped(extents);
}

}  // namespace cubist::lowering
