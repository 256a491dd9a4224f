// The library's GEMM for three rows of the workloads, compiled by Clang at build time.
#include <array>
#include <optional>

import cubist.kernels.matmul;

void cubist_exports(cubist::Exports& exports) {
  using namespace cubist;
  constexpr std::array shapes{std::array{4096, 4096, 4096}, std::array{8192, 8192, 8192},
                              std::array{4096, 6144, 4096}};
  for (const auto& [m, n, k] : shapes) {
    const TensorView a(nullptr, DType::bf16, {m, k});
    const TensorView weight(nullptr, DType::bf16, {n, k});
    const TensorView out(nullptr, DType::bf16, {m, n});
    exports.add("built_gemm",
                matmul_program(exports.target(), MatmulProblem::of(a, weight.transposed(), out)));
  }
}
