// The rules that configs must keep, and the call itself.
module;
#include <compare>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.kernels.conv;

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

Executable kernel_for(const Device& device, const Conv2dProblem& problem) {
  static KernelCache<Conv2dProblem> kernels;
  return kernels.get(device, problem, [&] { return conv2d_program(device.target(), problem); });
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
  return std::visit([&](const auto& each) { return conv::program_for(target, problem, each); },
                    chosen);
}

void conv2d(const Device& device, const TensorView& x, const TensorView& weight,
            const TensorView& out, const Conv2dOptions& options) {
  const Conv2dProblem problem = Conv2dProblem::of(x, weight, out, options);
  if (out.size() > 0) {
    kernel_for(device, problem)
        .launch({.stream = options.stream, .workspace = options.workspace},
                conv2d_arguments(x, weight, out, options));
  }
}

i64 conv2d_workspace_bytes(const Device& device, const TensorView& x, const TensorView& weight,
                           const TensorView& out, const Conv2dOptions& options) {
  const Conv2dProblem problem = Conv2dProblem::of(x, weight, out, options);
  if (out.size() == 0) {
    return 0;
  }
  return kernel_for(device, problem).workspace_bytes(conv2d_arguments(x, weight, out, options));
}

}  // namespace cubist
