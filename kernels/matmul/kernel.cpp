// What every config's program starts with.
module;
#include <optional>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.matmul;

import cubist.kernels.fused;
import :signature;

namespace cubist {
namespace {

using Arguments = MatmulOperands<op::Staged>;

/// Checks at each launch what `Matmul::check` checks of static extents.
void require_extents(Scope& s, const MatmulProblem& problem, const Arguments& x) {
  Size row_tiles = ceil_div(problem.n(), 8);
  for (int axis = 0; axis < x.out.rank() - 2; ++axis) {
    row_tiles = row_tiles * x.out.extent(axis);
  }
  const Size most = min(Size{longest_axis} / max(row_tiles, 1) * 16, longest_axis);
  const Size rows = x.a.extent(-2);
  s.require(rows == x.out.extent(-2), "a has {} rows, but out has {}", rows, x.out.extent(-2));
  s.require(rows <= most, "M is {}, but this matmul takes up to {}", rows, most);
}

}  // namespace

fused::StagedTerms staged_terms(const MatmulProblem& problem, const Arguments& x) {
  std::vector<UntypedTensor> scales;
  if (x.row_scales) {
    scales.push_back(x.row_scales->broadcast(1, 1));
  }
  if (x.column_scales) {
    scales.push_back(*x.column_scales);
  }
  return {.scales = scales,
          .alpha = x.alpha,
          .beta = x.beta,
          .c = x.c,
          .bias = x.bias,
          .activation = problem.activation,
          .epilogue = problem.epilogue,
          .epilogue_inputs = {x.epilogue_inputs.begin(), x.epilogue_inputs.end()},
          .residual = x.residual};
}

void library::Matmul::kernel(Scope& s, const MatmulProblem& problem, const MatmulConfig& config,
                             const Arguments& x) {
  if (!problem.out.is_exact()) {
    require_extents(s, problem, x);
  }
  std::visit([&](const auto& chosen) { add_kernels(s, problem, chosen, x); }, config);
}

}  // namespace cubist
