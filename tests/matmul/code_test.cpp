// What the shipped kernels compile to, by both compilers.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_container_properties.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

import cubist.clang_cuda;
import cubist.cuda;
import cubist.kernels.matmul;
import cubist.testing;
import samples.gemm;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

namespace {

/// No spill, no serialised wgmma, and each of `instructions`.
void check_code(const Program& program, const std::vector<std::string>& instructions) {
  if (testing::test_device().is_simulator()) {
    INFO("Clang CUDA");
    const cuda::ClangOutput built =
        cuda::compile_with_clang(cuda::emit_cuda(program).text, program.target);
    CHECK_THAT(cuda::explain_warnings(built.log), Catch::Matchers::IsEmpty());
    testing::check_sass(cuda::disassemble(built.cubin), instructions);

    INFO("NVRTC");
    const CompiledProgram compiled = compile_to_cubin(program);
    CHECK_THAT(compiled.warnings, Catch::Matchers::IsEmpty());
    testing::check_sass(testing::disassemble(compiled.cubin), instructions);
  } else {
    SKIP("it needs the toolchain, not a GPU");
  }
}

TensorView matrix(DType dtype, i64 rows, i64 columns) {
  return {nullptr, dtype, {rows, columns}};
}

}  // namespace

TEST_CASE("the large GEMM uses wgmma, multicast TMA, stmatrix, TMA stores and register budgets") {
  const DType dtype = GENERATE(DType::bf16, DType::f16);
  const TensorView square = matrix(dtype, 4096, 4096);
  const TensorView b = dtype == DType::bf16 ? square.transposed() : square;
  const auto problem = MatmulProblem::of(square, b, square);
  check_code(matmul_program(sm_90a, problem),
             {"HGMMA", "UTMALDG", "STSM", "UTMASTG", "USETMAXREG"});
  check_code(
      matmul_program(sm_90a, problem, PipelineConfig{.cluster_rows = 2, .defers_stores = true}),
      {"HGMMA.64x256x16.F32", "MULTICAST"});
}

TEST_CASE("fused epilogues do not spill") {
  const auto [activation, result, n] =
      GENERATE(table<Activation, DType, i64>({{Activation::relu, DType::bf16, 4096},
                                              {Activation::gelu, DType::bf16, 5000},
                                              {Activation::silu, DType::f32, 5000},
                                              {Activation::relu, DType::f32, 4999},
                                              {Activation::gelu, DType::bf16, 4999}}));
  CAPTURE(activation, result, n);
  const TensorView out = matrix(result, 3000, n);
  const MatmulOptions options{.alpha = 2,
                              .beta = 1,
                              .c = out,
                              .bias = TensorView{nullptr, result, {n}},
                              .activation = activation};
  const auto problem = MatmulProblem::of(matrix(DType::bf16, 3000, 2040),
                                         matrix(DType::bf16, n, 2040).transposed(), out, options);
  check_code(matmul_program(sm_90a, problem), {"HGMMA", "UTMALDG"});
}

TEST_CASE("without TMA, the GEMM uses cp.async, ldmatrix and mma.sync") {
  const Target target = GENERATE(sm_80, sm_89, sm_120);
  CAPTURE(name_of(target));
  const TensorView square = matrix(DType::bf16, 4096, 4096);
  check_code(matmul_program(target, MatmulProblem::of(square, square.transposed(), square)),
             {"LDGSTS", "LDSM", "HMMA"});
}

TEST_CASE("each precision reaches its own instruction") {
  const auto [dtype, tf32, instruction] =
      GENERATE(table<DType, bool, std::string>({{DType::f32, true, "F32.TF32"},
                                                {DType::f32, false, "FFMA"},
                                                {DType::e4m3, false, "F32.E4M3.E4M3"},
                                                {DType::i8, false, "IGMMA"}}));
  const TensorView square = matrix(dtype, 4096, 4096);
  const TensorView out = matrix(matmul_result_type(dtype), 4096, 4096);
  check_code(
      matmul_program(sm_90a, MatmulProblem::of(square, square.transposed(), out, {.tf32 = tf32})),
      {instruction});
}

TEST_CASE("skinny, deep, unaligned and gated problems do not spill") {
  const auto [m, n, k, activation] =
      GENERATE(table<i64, i64, i64, Activation>({{8, 8192, 8192, Activation::linear},
                                                 {200, 300, 50000, Activation::linear},
                                                 {3001, 4099, 1001, Activation::linear},
                                                 {2048, 8192, 1024, Activation::swiglu}}));
  CAPTURE(m, n, k);
  const TensorView a = matrix(DType::bf16, m, k);
  const TensorView b = matrix(DType::bf16, n, k).transposed();
  const TensorView out{nullptr, DType::bf16, matmul_extents(a, b, activation)};
  check_code(matmul_program(sm_90a, MatmulProblem::of(a, b, out, {.activation = activation})),
             {"HGMMA"});
}

TEST_CASE("the sample GEMM compiles to the same instructions for any shape") {
  check_code(expand(sm_90a, samples::gemm),
             {"HGMMA.64x256x16.F32.BF16", "MULTICAST", "STSM", "UTMASTG"});
}

TEST_CASE("a GEMM for any M keeps its instructions, and does not spill") {
  const Target target = GENERATE(sm_90a, sm_80, sm_120);
  const TensorView square = matrix(DType::bf16, 4096, 4096);
  auto problem = MatmulProblem::of(square, square.transposed(), square);
  problem.any_m = true;
  using Names = std::vector<std::string>;
  check_code(matmul_program(target, problem),
             target != sm_90a ? Names{"HMMA", "LDGSTS"} : Names{"HGMMA", "UTMALDG", "UTMASTG"});
}

TEST_CASE("a user's epilogue does not spill") {
  const Target target = GENERATE(sm_90a, sm_80);
  const TensorView square = matrix(DType::bf16, 4096, 4096);
  const auto mix = [](auto x, auto gate, auto shift) { return tanh(x) * erf(gate) + shift; };
  const auto call = matmul_call(square, square.transposed(), square,
                                {.bias = TensorView{nullptr, DType::bf16, {4096}},
                                 .epilogue = Epilogue<>{mix, square, matrix(DType::f32, 4096, 1)}});
  check_code(call.dynamic(op::Range::size_class).program(target), {"MMA"});
}
