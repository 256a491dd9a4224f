// The ops that are never fused: each is a view, or one of the library's kernels.
module;
#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.lowering;

import cubist.kernels.attention;
import :parts;

namespace cubist::lowering {
namespace {

/// `axes` last, in their order, and the others as they were.
TensorView with_last(const TensorView& view, const std::vector<int>& axes) {
  Extents order;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (std::ranges::count(axes, axis) + std::ranges::count(axes, axis - view.rank()) == 0) {
      order.push_back(axis);
    }
  }
  std::ranges::for_each(axes, [&](int axis) { order.push_back(axis); });
  return view.permuted(order);
}

/// Visits the op of `node`, whose first operand is `x`.
struct Lowerer {
  const Builder& builder;
  NodeId node;
  TensorView x;

  [[nodiscard]] const GraphNode& recorded() const { return builder.graph[node]; }

  [[nodiscard]] TensorView add(const auto& call, const TensorView& out) const {
    return builder.add(kind_of(recorded().op), call, out);
  }

  TensorView operator()(const ops::Reshape& /*op*/) const {
    return builder.reshaped(x, recorded().type.extents());
  }

  TensorView operator()(const ops::Transpose& op) const { return with_last(x, op.order); }

  TensorView operator()(const ops::Slice& op) const { return x.slice(op.axis, op.first, op.count); }

  TensorView operator()(const ops::Concat& op) const {
    TensorView out = builder.allocate_like(node, x);
    i64 first = 0;
    for (const NodeId operand : recorded().operands) {
      const TensorView part = builder.context.value(operand);
      out = add(convert_job(part, out.slice(op.axis, first, part.extent(op.axis))), out);
      first += part.extent(op.axis);
    }
    return out;
  }

  TensorView operator()(const ops::LayerNorm& op) const {
    const TensorView out = builder.context.allocate(node);
    return add(layer_norm_job(x, out, norm_options(op.eps)), out);
  }

  TensorView operator()(const ops::RmsNorm& op) const {
    const TensorView out = builder.context.allocate(node);
    return add(rms_norm_job(x, out, norm_options(op.eps)), out);
  }

  [[nodiscard]] NormOptions norm_options(f32 eps) const {
    return {.weight = builder.operand_if(node, 1), .bias = builder.operand_if(node, 2), .eps = eps};
  }

  TensorView operator()(const ops::Softmax& op) const {
    const TensorView out = builder.allocate_like(node, x);
    return add(softmax_job(with_last(x, {op.axis}), with_last(out, {op.axis})), out);
  }

  TensorView operator()(const ops::Pool& op) const {
    const TensorView out = builder.temporary(channels_last(x.dtype(), recorded().type.extents()));
    const Pooling pooling = op.kind == ops::Pool::Kind::max ? Pooling::max : Pooling::average;
    const PoolOptions options{.window = op.window, .stride = op.stride, .padding = op.padding};
    return add(pool_job(pooling, as_nhwc(x), as_nhwc(out), options), out);
  }

  TensorView operator()(const ops::Reduce& op) const {
    // In the order of their strides, several axes are most often one already.
    std::vector<int> axes = op.axes;
    std::ranges::stable_sort(axes, std::greater{}, [&](int axis) { return x.stride(axis); });
    const TensorView turned = with_last(x, axes);
    const TensorView out = builder.context.allocate(node);
    Extents extents{std::span{turned.extents()}.first(x.rank() - axes.size())};
    const TensorView results = out.reshaped(extents);
    extents.push_back(x.size() / out.size());
    constexpr std::array reductions{Reduction::sum, Reduction::mean,   Reduction::min,
                                    Reduction::max, Reduction::argmin, Reduction::argmax};
    const Reduction reduction = reductions.at(static_cast<int>(op.kind));
    return add(reduce_job(reduction, builder.reshaped(turned, extents), results), out);
  }

  /// The result lies as the queries do, so heads that were split by views are joined by views.
  TensorView operator()(const ops::Attention& op) const {
    const TensorView k = builder.context.operand(node, 1);
    const TensorView v = builder.context.operand(node, 2);
    const TensorView out =
        x.stride(-1) == 1 ? builder.allocate_like(node, x) : builder.context.allocate(node);
    return add(attention_call(x, k, v, out, {.causal = op.causal, .scale = op.scale}), out);
  }

  TensorView operator()(const ops::Embedding& /*op*/) const {
    return lower_embedding(builder, node);
  }

  TensorView operator()(const auto& /*op*/) const {
    throw InputError("the library has no kernel for it");
  }
};

}  // namespace

TensorView lower_alone(const Builder& builder, NodeId node) {
  return std::visit(Lowerer{builder, node, builder.context.operand(node, 0)},
                    builder.graph[node].op);
}

}  // namespace cubist::lowering
