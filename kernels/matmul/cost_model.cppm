module cubist.kernels.matmul:cost_model;

import cubist.kernels.gemm_model;
import :problem;

namespace cubist {

/// The problem as the GEMM model sees it, after any packing.
GemmDescription gemm_of(const Target& target, const MatmulProblem& problem);

}  // namespace cubist
