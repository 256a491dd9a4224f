// The rules that configs must keep, and the call itself.
module;
#include <array>
#include <compare>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.kernels.conv;

import cubist.dispatch;
import cubist.dispatch.calls;

namespace cubist {
namespace {

using detail::concat;

const char* objection_to(const Target& target, const Conv2dProblem& problem,
                         const PipelineConfig& config) {
  if (!problem.window.down.suits_im2col() || !problem.window.across.suits_im2col()) {
    return "im2col TMA takes strides up to 8, padding up to 127, and a filter up to 128 past that";
  }
  if (problem.groups > 1 && problem.channels() % conv::slice_of(problem) != 0) {
    return "with groups, im2col TMA needs each one's channels to take a multiple of 128 bytes";
  }
  if ((config.swapped ? config.cluster_rows : config.cluster_columns) > 1 ||
      config.step_bytes != 128) {
    return "patches come in steps of 128 bytes, and are not multicast";
  }
  return config.validate(target, conv::stage_type(problem), conv::halves_of(problem.activation));
}

const char* objection_to(const Target& target, const Conv2dProblem& problem, const Stage& config) {
  if (config.lhs_major != Major::k || config.rhs_major != Major::k) {
    return "both operands are gathered along K";
  }
  return config.validate(target, conv::stage_type(problem), conv::halves_of(problem.activation));
}

const char* objection_to(const Target& /*target*/, const Conv2dProblem& problem,
                         const HaloConfig& config) {
  if (config.rows < 1 || config.rows > 16 || config.blocks_per_sm < 1 || config.blocks_per_sm > 8) {
    return "a tile has 1 to 16 rows, and an SM 1 to 8 blocks";
  }
  const auto shape = conv::HaloShape::of(problem.window, problem.channels(), config.rows);
  return shape.height > conv::most_halo_elements / shape.pitch
             ? "the input under a tile is too large"
             : nullptr;
}

const char* objection_to(const Target& /*target*/, const Conv2dProblem& /*problem*/,
                         const DirectConfig& config) {
  return config.pixels < 1 || config.pixels > 8 ? "a thread makes 1 to 8 pixels" : nullptr;
}

ConvMethod method_of(const Conv2dConfig& config) {
  if (std::holds_alternative<HaloConfig>(config)) {
    return ConvMethod::halo;
  }
  return std::holds_alternative<DirectConfig>(config) ? ConvMethod::direct : ConvMethod::product;
}

/// All that `Conv2dProblem::of` looks at, with what it passes in the order of `conv2d_arguments`.
void describe_call(detail::CallForm& form, const TensorView& x, const TensorView& weight,
                   const TensorView& out, const Conv2dOptions& options) {
  for (const int axis : {0, 1}) {
    form.note(options.stride[axis]);
    form.note(options.padding[axis]);
    form.note(options.dilation[axis]);
  }
  form.note(options.groups);
  form.note(static_cast<i64>(options.activation));
  form.note(options.tf32 ? 1 : 0);
  form.note(options.beta.is_given() ? 1 : 0);
  form.pass(x);
  form.pass(weight);
  form.pass(out);
  form.pass(options.alpha, options.alpha != 1);
  form.pass(options.beta, options.beta != 0);
  form.pass(options.scales);
  form.pass(options.pixel_scales);
  form.pass(options.c, options.beta != 0);
  form.pass(options.bias);
  form.pass(options.residual);
}

/// Null if there is nothing to compute.
std::shared_ptr<const detail::PreparedCall> prepare(const Device& device, const TensorView& x,
                                                    const TensorView& weight, const TensorView& out,
                                                    const Conv2dOptions& options) {
  static detail::PickedKernels<Conv2dProblem> kernels;
  const u64 generation = detail::table_generation();
  detail::CallForm form(kernels.owner(), device, generation);
  describe_call(form, x, weight, out, options);
  if (auto known = form.find()) {
    return known;
  }
  const Conv2dProblem problem = Conv2dProblem::of(x, weight, out, options);
  if (out.size() == 0) {
    return nullptr;
  }
  const auto pick = [&] {
    const Conv2dConfig config = conv2d_pick(device, problem);
    return Candidate{describe_conv2d(config),
                     [&, config] { return conv2d_program(device.target(), problem, config); }};
  };
  return form.keep(
      {&kernels.get(device, problem, generation, pick), conv2d_arguments(x, weight, out, options)});
}

}  // namespace

DType conv::stage_type(const Conv2dProblem& problem) {
  return problem.tf32 ? DType::tf32 : problem.x.dtype;
}

int conv::slice_of(const Conv2dProblem& problem) {
  return 128 / size_of(problem.x.dtype);
}

int conv::padded_channels(const Conv2dProblem& problem) {
  const int run = 16 / size_of(problem.x.dtype);
  return static_cast<int>(ceil_div(problem.channels(), run) * run);
}

const char* conv::objection(const Target& target, const Conv2dProblem& problem,
                            const Conv2dConfig& config) {
  if (method_of(config) != problem.method) {
    return "it is not one for the problem's method";
  }
  return std::visit([&](const auto& each) { return objection_to(target, problem, each); }, config);
}

std::string describe_conv2d(const Conv2dConfig& config) {
  if (const auto* stage = std::get_if<Stage>(&config)) {
    return concat(stage_extent(*stage, InputIdent::lhs), "x", stage_extent(*stage, InputIdent::rhs),
                  " gathered");
  }
  if (const auto* halo = std::get_if<HaloConfig>(&config)) {
    return concat("halo rows ", halo->rows, " per-sm ", halo->blocks_per_sm);
  }
  if (const auto* direct = std::get_if<DirectConfig>(&config)) {
    return concat("direct pixels ", direct->pixels);
  }
  const auto& pipeline = std::get<PipelineConfig>(config);
  const auto if_more = [](int count, const char* label) {
    return count > 1 ? concat(label, count) : "";
  };
  return concat(pipeline.tile_rows, "x", pipeline.tile_columns, pipeline.swapped ? " swapped" : "",
                pipeline.consumers == 1 ? " solo" : "", pipeline.ping_pong ? " ping-pong" : "",
                if_more(pipeline.cluster_rows * pipeline.cluster_columns, " multicast "),
                if_more(pipeline.cluster_layers, " layers "), if_more(pipeline.splits, " splits "),
                if_more(pipeline.blocks_per_sm, " per-sm "),
                pipeline.defers_stores ? " deferred" : "");
}

Program conv2d_program(const Target& target, const Conv2dProblem& problem,
                       const std::optional<Conv2dConfig>& config) {
  const Conv2dConfig chosen = config ? *config : conv2d_candidates(target, problem).front();
  if (const char* rule = conv::objection(target, problem, chosen)) {
    throw InputError(concat("conv2d cannot use this config: ", rule));
  }
  Program program = std::visit(
      [&](const auto& each) { return conv::program_for(target, problem, each); }, chosen);
  program.fixed_options = conv::fixed_options_of(problem);
  return program;
}

void conv2d(const Device& device, const TensorView& x, const TensorView& weight,
            const TensorView& out, const Conv2dOptions& options) {
  if (const auto call = prepare(device, x, weight, out, options)) {
    call->kernel->launch({.stream = options.stream, .workspace = options.workspace},
                         call->arguments);
  }
}

i64 conv2d_workspace_bytes(const Device& device, const TensorView& x, const TensorView& weight,
                           const TensorView& out, const Conv2dOptions& options) {
  const auto call = prepare(device, x, weight, out, options);
  return call ? call->kernel->workspace_bytes(call->arguments) : 0;
}

}  // namespace cubist
