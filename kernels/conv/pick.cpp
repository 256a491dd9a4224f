// How the dispatch table files a convolution, and which of its winners a problem takes.
module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.conv;

import cubist.dispatch;

namespace cubist {
namespace {

using detail::concat;

/// The winner of another shape in the class must be among this one's most promising.
constexpr std::size_t promising = 4;

std::vector<std::string> names_of(const std::vector<Conv2dConfig>& configs) {
  std::vector<std::string> names(configs.size());
  std::ranges::transform(configs, names.begin(), describe_conv2d);
  return names;
}

/// Each problem has candidates of its own, so those of a few fixed ones stand for the library's.
std::string candidate_set(const Target& target) {
  std::vector<std::string> names;
  const auto add = [&](int channels, int groups) {
    const TensorView x(nullptr, DType::f16, {32, 56, 56, channels});
    const TensorView weight(nullptr, DType::f16, {128, 3, 3, channels / groups});
    const Conv2dOptions options{.groups = groups};
    const TensorView out(nullptr, DType::f16, conv2d_extents(x, weight, options));
    const std::vector<std::string> more =
        names_of(conv2d_candidates(target, Conv2dProblem::of(x, weight, out, options)));
    names.insert(names.end(), more.begin(), more.end());
  };
  add(128, 1);
  add(3, 1);
  add(128, 128);
  return candidate_set_of(names);
}

std::string variant_of(const Conv2dProblem& problem) {
  const auto both = [&](int Sweep::* member) {
    return concat(problem.window.down.*member, "x", problem.window.across.*member);
  };
  const auto word = [](bool is_so, const char* text) { return is_so ? text : ""; };
  return concat(name_of(conv::stage_type(problem)), " to ", name_of(problem.out.dtype), ", filter ",
                both(&Sweep::taps), ", stride ", both(&Sweep::stride), ", padding ",
                both(&Sweep::padding), ", dilation ", both(&Sweep::dilation), ", groups ",
                problem.groups, ", ", name_of(problem.activation),
                word(problem.has_alpha, ", alpha"), word(problem.c.has_value(), ", c"),
                word(problem.bias.has_value(), ", bias"),
                word(problem.scales.has_value(), ", scales"),
                word(problem.pixel_scales.has_value(), ", pixel scales"),
                word(problem.residual.has_value(), ", residual"));
}

}  // namespace

TableKey detail::conv2d_key(const Device& device, const Conv2dProblem& problem) {
  std::vector<std::string> layouts;
  for (const std::optional<TensorForm>& form :
       {std::optional(problem.x), std::optional(problem.weight), std::optional(problem.out),
        problem.c, problem.bias, problem.scales, problem.pixel_scales, problem.residual}) {
    if (form) {
      layouts.push_back(layout_of(form->extents, form->strides, form->alignment));
    }
  }
  const ConvWindow& window = problem.window;
  const i64 pixels = problem.x.extents[0] * window.down.outputs() * window.across.outputs();
  const i64 depth = i64{window.taps()} * problem.channels();
  return {.card = card_of(device),
          .kernel = "conv2d",
          .candidate_set = candidate_set(device.target()),
          .variant = variant_of(problem),
          .size_class = SizeClass::matmul(pixels, problem.filters(), depth),
          .shape = {pixels, problem.filters(), depth},
          .layout = join(layouts, " ")};
}

Conv2dConfig conv2d_pick(const Device& device, const Conv2dProblem& problem) {
  const std::vector<Conv2dConfig> configs = conv2d_candidates(device.target(), problem);
  const std::shared_ptr<const DispatchTable> table = table_for(device);
  if (table->entries().empty()) {
    return configs.front();
  }
  const auto carries_over = [](std::size_t i, int distance) {
    return distance == 0 && i < promising;
  };
  return configs[detail::pick_among(*table, detail::conv2d_key(device, problem), names_of(configs),
                                    carries_over)];
}

}  // namespace cubist
