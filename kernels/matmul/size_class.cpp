// Which values of M, and of the batch count, share a pick. Classes that pick the same config share
// its kernel too, so they can be fine.
module;
#include <functional>

module cubist.kernels.matmul;

import cubist.kernels.gemm_model;

namespace cubist {

i64 top_of_m_class(const MatmulProblem& problem) {
  return top_of_gemm_class(problem.m(), problem.n() * problem.k());
}

i64 top_of_batch_class(i64 batches) {
  return op::class_top(batches, 2);
}

}  // namespace cubist
