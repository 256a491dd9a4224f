// Matmuls, linear layers and convolutions, with their epilogues.
module;
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.kernels.lowering;

import :parts;

namespace cubist::lowering {
namespace {

using Values = ConstantRecipe::Values;

Activation built_in(const Product& product) {
  if (product.activation == ops::relu) {
    return Activation::relu;
  }
  if (product.activation == ops::gelu) {
    return Activation::gelu;
  }
  return product.activation == ops::silu ? Activation::silu : Activation::linear;
}

/// The activation that the kernels do not have built in.
std::optional<Epilogue<>> own_epilogue(const Product& product) {
  if (product.activation != ops::gelu_tanh) {
    return std::nullopt;
  }
  return Epilogue<>{[](const RegisterTile<f32>& given) {
    const RegisterTile<f32> x = max(given, std::numeric_limits<f32>::lowest());
    return x * fast::reciprocal(1 + fast::exp(-tanh_gelu_logit(x)));
  }};
}

struct Weights {
  TensorView weight;
  std::optional<TensorView> bias;
  std::optional<TensorView> scales;
};

/// A batch norm as a factor and a bias for each filter, which the host computes in f64 from the
/// checkpoint's own numbers. They are f32, and the weight stays as it is: in 16 bits a scaled
/// weight could underflow, and a rounded bias would not cancel the mean.
Weights with_batch_norm(const Builder& builder, const Product& product, const TensorView& weight) {
  const Graph& graph = builder.graph;
  const GraphNode& norm = graph[*product.batch_norm];
  const auto type_of = [&](NodeId node) {
    return ParameterType{graph[node].name, graph[node].type.dtype, graph[node].type.extents()};
  };
  const ParameterType gain = type_of(norm.operands[1]);
  const ParameterType variance = type_of(norm.operands[4]);

  // Both recipes start with the gain and the variance.
  const auto scale = [eps = norm.as<ops::BatchNorm>()->eps](std::span<const Values> x) {
    Values factors = x[0];
    for (std::size_t filter = 0; filter < factors.size(); ++filter) {
      factors[filter] /= std::sqrt(x[1][filter] + eps);
    }
    return factors;
  };
  const auto shift = [scale](std::span<const Values> x) {
    const Values factors = scale(x);
    Values shifted = x[2];
    for (std::size_t filter = 0; filter < shifted.size(); ++filter) {
      const f64 own_bias = x.size() > 4 ? x[4][filter] : 0;
      // With the factor as the kernel has it, whose rounding then cancels with the mean.
      shifted[filter] += (own_bias - x[3][filter]) * static_cast<f32>(factors[filter]);
    }
    return shifted;
  };
  std::vector for_bias{gain, variance, type_of(norm.operands[2]), type_of(norm.operands[3])};
  if (product.bias) {
    for_bias.push_back(type_of(*product.bias));
  }
  Dag& dag = builder.context.dag();
  const TensorView layout{nullptr, DType::f32, gain.extents};
  const std::string name = graph.describe(*product.batch_norm);
  return {.weight = weight,
          .bias = dag.add_constant("the shift of " + name, layout, {for_bias, shift}),
          .scales = dag.add_constant("the scale of " + name, layout, {{gain, variance}, scale})};
}

/// The second operand, which is loaded in `layout` if it is a parameter, and the bias.
Weights weights_of(const Builder& builder, const Product& product, const TensorView& layout) {
  const NodeId weight = builder.graph[product.nodes.front()].operands[1];
  Weights weights{builder.graph[weight].as<ops::Parameter>()
                      ? builder.context.parameter(weight, layout.strides())
                      : builder.context.value(weight)};
  if (product.batch_norm) {
    return with_batch_norm(builder, product, weights.weight);
  }
  if (product.bias) {
    const TensorView bias = builder.context.value(*product.bias);
    weights.bias = bias.reshaped({bias.size()});
  }
  return weights;
}

/// As [N, H, W, C] with evenly spaced pixels, which is how an epilogue reads an image.
std::optional<TensorView> epilogue_image(const Builder& builder, std::optional<NodeId> node) {
  if (!node) {
    return std::nullopt;
  }
  const TensorView image = builder.context.value(*node);
  const TensorView layout = channels_last(image.dtype(), image.extents());
  return as_nhwc(as_nhwc(image).is_dense() ? image : builder.copied(image, layout));
}

TensorView lower_convolution(const Builder& builder, const Product& product) {
  const NodeId head = product.nodes.front();
  const GraphNode& node = builder.graph[head];
  const ops::Conv2d& op = *node.as<ops::Conv2d>();
  const DType dtype = node.type.dtype;
  const Weights weights = weights_of(
      builder, product, channels_last(dtype, builder.graph[node.operands[1]].type.extents()));
  const bool adds_bias_apart = builder.is_training() && weights.bias;
  const Conv2dOptions options{.stride = op.stride,
                              .padding = op.padding,
                              .dilation = op.dilation,
                              .groups = op.groups,
                              .beta = product.addend ? 1.0F : 0.0F,
                              .c = epilogue_image(builder, product.addend),
                              .bias = adds_bias_apart ? std::nullopt : weights.bias,
                              .scales = weights.scales,
                              .activation = built_in(product),
                              .residual = epilogue_image(builder, product.residual),
                              .epilogue = own_epilogue(product)};
  const TensorView x = as_nhwc(builder.context.operand(head, 0));
  const TensorView filters = as_nhwc(weights.weight);
  const TensorView out = builder.temporary(channels_last(dtype, node.type.extents()));
  const op::Call<Conv2dConfig> call = conv2d_call(x, filters, as_nhwc(out), options);
  const std::string kind = kinds_of(builder.graph, product.nodes);
  if (builder.device) {
    builder.context.dag().add(builder.launch(kind, call, out));
  } else {
    const Conv2dConfig config =
        conv_config(builder, Conv2dProblem::of(x, filters, as_nhwc(out), options));
    builder.context.dag().add({.kind = kind,
                               .config = describe_conv2d(config),
                               .program = call.program(builder.target, config),
                               .arguments = call.arguments(),
                               .output = out});
  }
  return adds_bias_apart ? map_two(builder, ops::add, out, along_channels(*weights.bias, 4)) : out;
}

/// A linear layer also takes a vector, which is one row.
TensorView as_matrices(const TensorView& view) {
  return view.rank() == 1 ? view.reshaped({1, view.size()}) : view;
}

TensorView lower_matmul(const Builder& builder, const Product& product) {
  const NodeId head = product.nodes.front();
  const GraphNode& node = builder.graph[head];
  const bool is_linear = node.as<ops::Linear>() != nullptr;
  const DType dtype = node.type.dtype;

  // A parameter is loaded with K contiguous, which leaves the kernel all of its tile widths.
  const TensorView stated{nullptr, dtype, builder.graph[node.operands[1]].type.extents()};
  const TensorView layout =
      is_linear ? with_aligned_rows(dtype, stated.extents())
                : with_aligned_rows(dtype, stated.transposed().extents()).transposed();
  const Weights weights = weights_of(builder, product, layout);
  const auto value_if = [&](std::optional<NodeId> operand) {
    return operand ? std::optional{builder.context.value(*operand)} : std::nullopt;
  };
  const MatmulOptions options{.beta = product.addend ? 1.0F : 0.0F,
                              .c = value_if(product.addend),
                              .bias = weights.bias,
                              .column_scales = weights.scales,
                              .activation = built_in(product),
                              .residual = value_if(product.residual),
                              .epilogue = own_epilogue(product)};
  const TensorView a = as_matrices(builder.context.operand(head, 0));
  const TensorView b = is_linear ? weights.weight.transposed() : weights.weight;
  const TensorView out = builder.temporary(with_aligned_rows(dtype, node.type.extents()));
  return builder.add(kinds_of(builder.graph, product.nodes),
                     matmul_call(a, b, as_matrices(out), options), out);
}

}  // namespace

TensorView lower_product(const Builder& builder, const Product& product) {
  return builder.graph[product.nodes.front()].as<ops::Conv2d>()
             ? lower_convolution(builder, product)
             : lower_matmul(builder, product);
}

}  // namespace cubist::lowering
