// What the four algorithms have in common: the rules for their configs, the checks of a launch, and
// the staged epilogue.
module;
#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.conv;

import cubist.kernels.fused;
import :internal;

namespace cubist::conv {
namespace {

const char* rule_against(const Target& target, const Conv2dProblem& problem,
                         const PipelineConfig& config) {
  if (!problem.window.down.suits_im2col() || !problem.window.across.suits_im2col()) {
    return "im2col TMA takes strides up to 8, padding up to 127, and a filter up to 128 past that";
  }
  if (problem.groups > 1 && problem.channels() % slice_of(problem) != 0) {
    return "with groups, im2col TMA needs each one's channels to take a multiple of 128 bytes";
  }
  if ((config.swapped ? config.cluster_rows : config.cluster_columns) > 1 ||
      config.step_bytes != 128) {
    return "patches come in steps of 128 bytes, and are not multicast";
  }
  return config.validate(target, stage_type(problem), halves_of(problem));
}

const char* rule_against(const Target& target, const Conv2dProblem& problem, const Stage& config) {
  if (config.lhs_major != Major::k || config.rhs_major != Major::k) {
    return "both operands are gathered along K";
  }
  return config.validate(target, stage_type(problem), halves_of(problem));
}

const char* rule_against(const Target& /*target*/, const Conv2dProblem& problem,
                         const HaloConfig& config) {
  if (config.rows < 1 || config.rows > 16 || config.blocks_per_sm < 1 || config.blocks_per_sm > 8) {
    return "a tile has 1 to 16 rows, and an SM 1 to 8 blocks";
  }
  const auto shape = HaloShape::of(problem.window, problem.channels(), config.rows);
  return shape.height > most_halo_elements / shape.pitch ? "the input under a tile is too large"
                                                         : nullptr;
}

const char* rule_against(const Target& /*target*/, const Conv2dProblem& /*problem*/,
                         const DirectConfig& config) {
  return config.pixels < 1 || config.pixels > 8 ? "a thread makes 1 to 8 pixels" : nullptr;
}

ConvMethod method_of(const Conv2dConfig& config) {
  if (std::holds_alternative<HaloConfig>(config)) {
    return ConvMethod::halo;
  }
  return std::holds_alternative<DirectConfig>(config) ? ConvMethod::direct : ConvMethod::product;
}

/// Where N is left to the launch, the tensor must hold as many images as `x` does.
void require_batch(Scope& s, const Conv2dProblem& problem, const Size& batch,
                   const UntypedTensor& tensor) {
  const bool counts_pixels = tensor.rank() == 3;
  const Size extent = tensor.extent(counts_pixels ? 1 : 0);
  const i64 unit = counts_pixels ? problem.window.outputs() : 1;
  if (!extent.known()) {
    s.require(extent / unit == batch, "x has {} images, but out or a tensor of the epilogue has {}",
              batch, extent / unit);
    s.require(extent <= problem.most_images * unit,
              "x has {} images, but this convolution takes up to {}", batch,
              Size{problem.most_images});
  }
}

/// A tensor [N, P, Q, K] whose pixels are not evenly spaced, as a product's epilogue reads it.
UntypedTensor as_matrices(const Conv2dProblem& problem, const UntypedTensor& tensor) {
  const int height = problem.window.down.outputs();
  const int width = problem.window.across.outputs();
  const int filters = problem.filters();
  const auto read = [=](const Value<i32>& group, const Value<i32>& pixel,
                        const Value<i32>& filter) {
    const Indices at{pixel / width / height, pixel / width % height, pixel % width,
                     group * filters + filter};
    return tensor.load_or(at, Value<f32>{0}).value<f32>();
  };
  const Size pixels = tensor.extent(0) * problem.window.outputs();
  return UntypedTensor{
      VirtualTensor<f32, 3>{"the epilogue's tensor", {problem.groups, pixels, filters}, read}
          .any()};
}

fused::StagedTerms staged_terms(Scope& s, const Conv2dProblem& problem, const Staged& staged) {
  const auto taken = [&](const UntypedTensor& tensor) {
    require_batch(s, problem, staged.x.extent(0), tensor);
    return tensor.rank() == staged.out.rank() ? tensor : as_matrices(problem, tensor);
  };
  const auto if_there = [&](const auto& tensor) {
    return tensor ? std::optional{taken(*tensor)} : std::nullopt;
  };
  fused::StagedTerms terms{.alpha = staged.alpha,
                           .beta = staged.beta,
                           .c = if_there(staged.c),
                           .bias = if_there(staged.bias),
                           .activation = problem.activation,
                           .epilogue = problem.epilogue,
                           .residual = if_there(staged.residual)};
  for (const auto* scales : {&staged.scales, &staged.pixel_scales}) {
    if (*scales) {
      terms.scales.push_back(taken(**scales));
    }
  }
  for (const UntypedTensor& input : staged.epilogue_inputs) {
    terms.epilogue_inputs.push_back(taken(input));
  }
  return terms;
}

}  // namespace

const char* broken_rule(const Target& target, const Conv2dProblem& problem,
                        const Conv2dConfig& config) {
  if (method_of(config) != problem.method) {
    return "it is not one for the problem's method";
  }
  return std::visit([&](const auto& each) { return rule_against(target, problem, each); }, config);
}

}  // namespace cubist::conv

namespace cubist::library {

void Conv2d::kernel(Scope& s, const Problem& problem, const Config& config,
                    const conv::Staged& staged) {
  if (const char* rule = conv::broken_rule(s.target(), problem, config)) {
    throw InputError(detail::concat("conv2d cannot use this config: ", rule));
  }
  const Size batch = staged.x.extent(0);
  conv::require_batch(s, problem, batch, staged.x);
  conv::require_batch(s, problem, batch, staged.out);
  const fused::StagedTerms terms = conv::staged_terms(s, problem, staged);
  std::visit([&](const auto& each) { conv::add_kernels(s, problem, each, staged, terms); }, config);
}

}  // namespace cubist::library
