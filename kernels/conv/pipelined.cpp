// Implicit GEMM on Hopper: matmul's own kernel, whose left operand is patches that im2col TMA
// loads.
module;
#include <algorithm>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.conv;

import cubist.kernels.fused;
import :internal;
import :packing;

namespace cubist::conv {

void add_kernels(Scope& s, const Conv2dProblem& problem, const PipelineConfig& config,
                 const Staged& staged, const fused::StagedTerms& terms) {
  const auto add = [&]<MatmulPrecision MP>(MP /*precision*/) {
    using Input = MP::Input;
    using T = MP::Stage;
    const int channels = padded_channels(problem);
    const In<T, 4> images = aligned_channels<T>(s, "x", staged.x.as<Input, 4>(), problem);
    const In<T, 4> filters =
        aligned_channels<T>(s, "weight", staged.weight.as<Input, 4>(), problem);
    pipelined_matmul<MP>(s, config, patch_source(images, problem.window, channels),
                         filter_source(filters, problem.window, channels, problem.filters()),
                         staged.out.as<typename MP::Output>(), terms.chain());
  };
  problem.tf32 ? add(Precision<f32, f32, tf32>{}) : with_narrow_precision(problem, add);
}

}  // namespace cubist::conv
