// How a dispatch table files a convolution, and which options its programs fix. Tables on disk hold
// these texts, so they never change.
module;
#include <algorithm>
#include <initializer_list>
#include <iterator>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.conv;

import cubist.dispatch;
import cubist.kernels.fused;
import :internal;

namespace cubist::library {
namespace {

using Axis = ConvWindow::Axis;
using detail::concat;

/// A member of both axes, the height's first.
std::string pair_of(const Conv2dProblem& problem, int Axis::* member, const char* between) {
  return concat(problem.window.down.*member, between, problem.window.across.*member);
}

std::string variant_of(const Conv2dProblem& problem) {
  const auto both = [&](int Axis::* member) { return pair_of(problem, member, "x"); };
  const auto word = [](const auto& operand, const char* text) { return operand ? text : ""; };
  return concat(name_of(conv::stage_type(problem)), " to ", name_of(problem.out.dtype), ", filter ",
                both(&Axis::taps), ", stride ", both(&Axis::stride), ", padding ",
                both(&Axis::padding), ", dilation ", both(&Axis::dilation), ", groups ",
                problem.groups, ", ", name_of(problem.activation), word(problem.alpha, ", alpha"),
                word(problem.c, ", c"), word(problem.bias, ", bias"),
                word(problem.scales, ", scales"), word(problem.pixel_scales, ", pixel scales"),
                word(problem.residual, ", residual"), word(problem.epilogue.function, ", epilogue"),
                word(problem.epilogue.function && conv::halves_of(problem) > 1, " with a gate"));
}

}  // namespace

TableKey Conv2d::key(const Target& /*target*/, const Problem& problem) {
  std::string layout = op::layout_of({problem.x, problem.weight, problem.out});
  for (const TensorForm& form : conv::epilogue_forms(problem)) {
    layout += " " + op::layout_of({form});
  }
  const i64 depth = i64{problem.window.taps()} * problem.channels();
  return {.variant = variant_of(problem),
          .size_class = SizeClass::matmul(problem.pixels(), problem.filters(), depth),
          .shape = {problem.pixels(), problem.filters(), depth},
          .layout = layout};
}

std::vector<op::FixedOption> Conv2d::options(const Problem& problem) {
  const auto both = [&](int Axis::* member) { return pair_of(problem, member, " x "); };
  std::vector<op::FixedOption> all{{"stride", both(&Axis::stride)},
                                   {"padding", both(&Axis::padding)},
                                   {"dilation", both(&Axis::dilation)},
                                   {"groups", concat(problem.groups)}};
  std::ranges::move(fused::options(problem.activation, problem.epilogue, problem.tf32),
                    std::back_inserter(all));
  return all;
}

}  // namespace cubist::library
