#include <optional>

import cubist.kernels.matmul;

void cubist_exports(cubist::Exports& exports) {
  using namespace cubist;
  const TensorView square(nullptr, DType::bf16, {4096, 4096});
  const MatmulProblem problem = MatmulProblem::of(square, square.transposed(), square);
  exports.add("library_gemm", matmul_program(exports.target(), problem));
}
