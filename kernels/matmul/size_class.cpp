// Which values of M, and of the batch count, share a pick. Classes that pick the same config share
// its kernel too, so they can be fine.
module;
#include <algorithm>

module cubist.kernels.matmul;

namespace cubist {

// A class is picked for at its top, so it must not span two counts of tiles. A small M is cut into
// tiles in steps of 8, and a large one into tiles of 128 rows.
i64 top_of_m_class(const MatmulProblem& problem) {
  const i64 m = problem.m();
  if (m <= 2048) {
    return op::class_top(ceil_div(m, 8) * 8, 8);
  }
  return op::class_top(ceil_div(m, 128) * 128, 32);
}

i64 top_of_batch_class(i64 batches) {
  return op::class_top(batches, 4);
}

}  // namespace cubist
