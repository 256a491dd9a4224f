// What the kernels compile to, by both compilers.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <optional>
#include <string>
#include <vector>

import cubist.clang_cuda;
import cubist.cuda;
import cubist.kernels.attention;
import cubist.testing;

using namespace cubist;

namespace {

/// No spill, no serialised wgmma, and each of `instructions`.
void check_code(const Target& target, i64 queries, i64 head_dim, const AttentionOptions& options,
                const std::vector<std::string>& instructions, bool exact = false) {
  if (!testing::test_device().is_simulator()) {
    SKIP("it needs the toolchain, not a GPU");
  }
  CAPTURE(name_of(target), queries, head_dim, options.causal, exact);
  const TensorView q{nullptr, DType::bf16, {2, 32, queries, head_dim}};
  const TensorView k{nullptr, DType::bf16, {2, 8, std::max<i64>(queries, 4096), head_dim}};
  const auto call = attention_call(q, k, k, q, options);
  const Program program = (exact ? call : call.dynamic(op::Range::size_class)).program(target);

  INFO("Clang CUDA");
  const cuda::ClangOutput built = cuda::compile_with_clang(cuda::emit_cuda(program).text, target);
  INFO(built.log);
  CHECK(cuda::explain_warnings(built.log).empty());
  testing::check_sass(cuda::disassemble(built.cubin), instructions);

  INFO("NVRTC");
  const CompiledProgram compiled = compile_to_cubin(program);
  INFO(compiled.log);
  CHECK(compiled.warnings.empty());
  testing::check_sass(testing::disassemble(compiled.cubin), instructions);
}

}  // namespace

TEST_CASE("prefill uses TMA and wgmma, with two products in flight") {
  const auto [queries, head_dim, causal, exact] =
      GENERATE(table<i64, i64, bool, bool>({{4096, 64, false, false},
                                            {4096, 64, true, true},
                                            {4096, 128, false, true},
                                            {4100, 128, false, false},
                                            {4096, 128, true, false},
                                            {4096, 256, true, false}}));
  check_code(sm_90a, queries, head_dim, {.causal = causal},
             {"HGMMA", "UTMALDG", "UTMASTG", "USETMAXREG", "MUFU.EX2", "gsb0, 0x1"}, exact);
}

TEST_CASE("decode uses TMA and mma.sync") {
  check_code(sm_90a, 1, 128, {.lengths = TensorView{nullptr, DType::i32, {2}}},
             {"UTMALDG", "LDSM", "HMMA"}, GENERATE(false, true));
}

TEST_CASE("without TMA, both use cp.async, ldmatrix and mma.sync") {
  check_code(sm_80, GENERATE(4096, 1), 128, {.causal = true}, {"LDGSTS", "LDSM", "HMMA"});
}
