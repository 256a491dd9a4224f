// The named calls, each of which hands the description to the operation core.
module;
#include <array>
#include <compare>
#include <optional>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.conv;

import cubist.dispatch;
import cubist.kernels.fused;
import :internal;

namespace cubist {
namespace {

using library::Conv2d;

conv::Views operands_of(const TensorView& x, const TensorView& weight, const TensorView& out,
                        const Conv2dOptions& options) {
  return {.x = x,
          .weight = weight,
          .out = out,
          .scales = options.scales,
          .pixel_scales = options.pixel_scales,
          .c = options.c,
          .bias = options.bias,
          .epilogue_inputs = fused::tensors_of(options.epilogue),
          .residual = options.residual};
}

Conv2d::Settings settings_of(const Conv2dOptions& options) {
  return {.stride = options.stride,
          .padding = options.padding,
          .dilation = options.dilation,
          .groups = options.groups,
          .alpha = options.alpha,
          .beta = options.beta.if_given(),
          .activation = options.activation,
          .tf32 = options.tf32,
          .epilogue = options.epilogue};
}

op::RunOptions run_options_of(const Conv2dOptions& options) {
  return {.stream = options.stream, .workspace = options.workspace, .exact = options.exact};
}

}  // namespace

void conv2d(const Device& device, const TensorView& x, const TensorView& weight,
            const TensorView& out, const Conv2dOptions& options) {
  op::run<Conv2d>(device, operands_of(x, weight, out, options), settings_of(options),
                  run_options_of(options));
}

i64 conv2d_workspace_bytes(const Device& device, const TensorView& x, const TensorView& weight,
                           const TensorView& out, const Conv2dOptions& options) {
  return op::workspace_bytes<Conv2d>(device, operands_of(x, weight, out, options),
                                     settings_of(options), run_options_of(options));
}

Extents conv2d_extents(const TensorView& x, const TensorView& weight,
                       const Conv2dOptions& options) {
  return conv::result_extents(x, weight, settings_of(options));
}

op::Call<Conv2dConfig> conv2d_call(const TensorView& x, const TensorView& weight,
                                   const TensorView& out, const Conv2dOptions& options) {
  return op::call<Conv2d>(operands_of(x, weight, out, options), settings_of(options));
}

Conv2dProblem Conv2dProblem::of(const TensorView& x, const TensorView& weight,
                                const TensorView& out, const Conv2dOptions& options) {
  return op::problem<Conv2d>(operands_of(x, weight, out, options), settings_of(options));
}

std::string describe_conv2d(const Conv2dConfig& config) {
  return Conv2d::describe(config);
}

std::vector<Conv2dConfig> conv2d_candidates(const Target& target, const Conv2dProblem& problem) {
  return Conv2d::candidates(target, problem);
}

Conv2dConfig conv2d_pick(const Device& device, const Conv2dProblem& problem) {
  return op::pick<Conv2d>(device, problem);
}

Program conv2d_program(const Target& target, const Conv2dProblem& problem,
                       const std::optional<Conv2dConfig>& config) {
  return op::program<Conv2d>(target, problem, config);
}

std::vector<KernelArgument> conv2d_arguments(const TensorView& x, const TensorView& weight,
                                             const TensorView& out, const Conv2dOptions& options) {
  return conv2d_call(x, weight, out, options).arguments();
}

}  // namespace cubist
