// Kernels of several modules, expanded in one file. The compiler must merge what those modules
// instantiated alike, which Clang 22.1.0 cannot do for a lambda that a template leaves unnamed.
#include <catch2/catch_test_macros.hpp>
#include <string>
#include <vector>

import cubist;
import cubist.cuda;
import samples.gemm;
import samples.grouped_fp8;
import samples.int4_gemm;
import samples.rope_rms_norm;

using namespace cubist;

namespace {

/// A tensor with no memory behind it.
TensorView form(DType dtype, const Extents& extents) {
  return {nullptr, dtype, extents};
}

bool emits(const Program& program, const std::string& text) {
  return cuda::emit_cuda(program).text.find(text) != std::string::npos;
}

}  // namespace

TEST_CASE("one file expands the kernels of several modules") {
  using enum DType;
  const TensorView square = form(bf16, {256, 256});
  CHECK(emits(expand(sm_90a, samples::gemm, square, square, square), ".f32.bf16.bf16"));

  CHECK(emits(
      expand(sm_90a, samples::grouped::grouped_gemm, form(e4m3, {256, 256}), form(f32, {256, 2}),
             form(e4m3, {4, 256, 256}), form(f32, {4, 2, 2}), form(i32, {4}), square),
      ".f32.e4m3.e4m3"));

  CHECK(emits(expand(sm_90a, samples::quantised::int4_gemm, form(bf16, {16, 1024}),
                     form(u32, {256, 1024 / 8}),
                     form(bf16, {256, 1024 / samples::quantised::group}), form(bf16, {16, 256})),
              ".f32.bf16.bf16"));

  using samples::rope::head_size;
  const TensorView heads = form(bf16, {16, 8, head_size});
  const TensorView gain = form(bf16, {head_size});
  CHECK(emits(expand(sm_90a, samples::rope::rope_rms_norm, heads, heads, gain, gain,
                     form(i32, {16}), form(f32, {16, head_size})),
              "shfl"));
}
