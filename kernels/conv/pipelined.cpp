// The implicit GEMM on Hopper: matmul's own kernel, with patches for its left operand.
module;
#include <algorithm>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.conv;

import :signature;

namespace cubist::conv {

Program program_for(const Target& target, const Conv2dProblem& problem,
                    const PipelineConfig& config) {
  const auto make = [&]<MatmulPrecision MP>(MP /*precision*/) {
    using Input = In<typename MP::Input, 4>;
    using T = MP::Stage;
    const auto kernel = [&](Scope& s, Input x, Input weight, OutMatrices<typename MP::Output> out,
                            const Finishing<typename MP::Output>& finishing) {
      const int channels = padded_channels(problem);
      const In<T, 4> images = in_runs<T>(s, "x", x, problem);
      const In<T, 4> filters = in_runs<T>(s, "weight", weight, problem);
      pipelined_matmul<MP>(s, config, patch_source(images, problem.window, channels),
                           filter_source(filters, problem.window, channels, problem.filters()), out,
                           finishing.epilogue());
    };
    return expand_conv2d(target, problem, kernel);
  };
  return problem.tf32 ? make(Precision<f32, f32, tf32>{}) : with_narrow_precision(problem, make);
}

}  // namespace cubist::conv
