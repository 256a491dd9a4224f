// Which values of M, and of the batch count, share a kernel.
module;
#include <algorithm>

module cubist.kernels.matmul;

namespace cubist {

i64 top_of_m_class(const MatmulProblem& problem) {
  const i64 m = problem.m();
  if (m <= 64) {
    return std::max<i64>(op::class_top(m), 8);
  }
  return m <= 512 ? ceil_div(m, 64) * 64 : op::class_top(m, 4);
}

i64 top_of_batch_class(i64 batches) {
  return op::class_top(batches);
}

}  // namespace cubist
