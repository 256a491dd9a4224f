// The library's matmul as a linear layer: out [M, N] = a [M, K] * transpose(weight [N, K]).
#include <optional>
#include <vector>

import cubist.kernels.matmul;

void cubist_exports(cubist::Exports& exports, const std::vector<cubist::Dimension>& shape) {
  using namespace cubist;
  const i64 m = shape.at(0).value.value_or(512);  // a dynamic M is tiled for 512 rows
  const i64 n = shape.at(1).value.value();
  const i64 k = shape.at(2).value.value();
  const TensorView a(nullptr, DType::bf16, {m, k});
  const TensorView weight(nullptr, DType::bf16, {n, k});
  const TensorView out(nullptr, DType::bf16, {m, n});

  MatmulProblem problem = MatmulProblem::of(a, weight.transposed(), out);
  problem.any_m = !shape.at(0).value;
  exports.add("linear", matmul_program(exports.target(), problem));
}
