// What the convolutions compile to, by both compilers.
#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_container_properties.hpp>
#include <optional>
#include <string>
#include <variant>
#include <vector>

import cubist.clang_cuda;
import cubist.cuda;
import cubist.kernels.conv;
import cubist.testing;

using namespace cubist;

namespace {

/// The ordinary call's kernel has no spill, no serialised wgmma, each of `instructions`, and no
/// workspace.
void check_code(const Target& target, const Extents& image, const Extents& filter,
                const Conv2dOptions& options, const std::vector<std::string>& instructions) {
  if (!testing::test_device().is_simulator()) {
    SKIP("it needs the toolchain, not a GPU");
  }
  const TensorView x{nullptr, DType::f16, image};
  const TensorView weight{nullptr, DType::f16, filter};
  const TensorView out{nullptr, DType::f16, conv2d_extents(x, weight, options)};
  const Program program =
      conv2d_call(x, weight, out, options).dynamic(op::Range::size_class).program(target);
  CHECK(program.plan.scratch.empty());

  const cuda::ClangOutput built = cuda::compile_with_clang(cuda::emit_cuda(program).text, target);
  CHECK_THAT(cuda::explain_warnings(built.log), Catch::Matchers::IsEmpty());
  testing::check_sass(cuda::disassemble(built.cubin), instructions);

  INFO("NVRTC");
  const CompiledProgram compiled = compile_to_cubin(program);
  CHECK_THAT(compiled.warnings, Catch::Matchers::IsEmpty());
  testing::check_sass(testing::disassemble(compiled.cubin), instructions);
}

}  // namespace

TEST_CASE("on Hopper, patches come by im2col TMA") {
  check_code(sm_90a, {64, 14, 14, 256}, {256, 3, 3, 256}, {.padding = {1, 1}},
             {"IM2COL", "HGMMA", "UTMASTG"});
}

TEST_CASE("without TMA, patches come by cp.async") {
  check_code(sm_80, {64, 14, 14, 256}, {256, 3, 3, 256}, {.padding = {1, 1}},
             {"LDGSTS", "LDSM", "HMMA"});
}

TEST_CASE("an RGB stem runs on tensor cores") {
  check_code(sm_90a, {64, 224, 224, 3}, {64, 7, 7, 3}, {.stride = {2, 2}, .padding = {3, 3}},
             {"HGMMA", "UTMASTG"});
}

TEST_CASE("a tiny filter with an odd count compiles without a warning") {
  check_code(sm_90a, {1, 32, 32, 3}, {3, 1, 1, 3}, {}, {"HGMMA"});
  check_code(sm_90a, {1, 4, 16, 4}, {7, 2, 2, 4}, {}, {"HGMMA"});
}

TEST_CASE("fused epilogues do not spill") {
  const auto tensor = [](const Extents& extents) {
    return TensorView{nullptr, DType::f16, extents};
  };
  Conv2dOptions options{.padding = {1, 1}, .bias = tensor({64}), .activation = Activation::gelu};
  check_code(sm_90a, {64, 56, 56, 64}, {64, 3, 3, 64}, options, {"IM2COL"});
  check_code(sm_90a, {64, 112, 112, 3}, {64, 7, 7, 3}, options, {"HGMMA"});
  options.residual = tensor({64, 56, 56, 64});
  check_code(sm_90a, {64, 56, 56, 64}, {64, 3, 3, 64}, options, {"IM2COL"});
  options = {.padding = {1, 1}, .bias = tensor({256}), .activation = Activation::swiglu};
  check_code(sm_90a, {64, 56, 56, 64}, {256, 3, 3, 64}, options, {"IM2COL"});
  check_code(sm_80, {64, 56, 56, 64}, {256, 3, 3, 64}, options, {"HMMA"});
}

TEST_CASE("a batch norm's scales and bias in f32 do not spill") {
  const auto check_layer = [](i64 side, i64 filters) {
    const TensorView numbers{nullptr, DType::f32, {filters}};
    const Extents image{64, side, side, filters};
    check_code(sm_90a, image, {filters, 3, 3, filters},
               {.padding = {1, 1},
                .beta = 1,
                .c = TensorView{nullptr, DType::f16, image},
                .bias = numbers,
                .scales = numbers,
                .activation = Activation::relu},
               {"IM2COL"});
  };
  check_layer(56, 64);
  check_layer(14, 256);
  const TensorView numbers{nullptr, DType::f32, {64}};
  check_code(sm_90a, {64, 224, 224, 3}, {64, 7, 7, 3},
             {.stride = {2, 2},
              .padding = {3, 3},
              .bias = numbers,
              .scales = numbers,
              .activation = Activation::relu},
             {"HGMMA"});
}

TEST_CASE("a user's epilogue with a vector for each image does not spill") {
  const auto shifted = [](const RegisterTile<f32>& sum, const RegisterTile<f32>& shift) {
    return tanh(sum + shift);
  };
  const Epilogue<> epilogue{shifted, TensorView{nullptr, DType::f16, {16, 1, 1, 64}}};
  check_code(sm_90a, {16, 64, 64, 64}, {64, 3, 3, 64}, {.padding = {1, 1}, .epilogue = epilogue},
             {"IM2COL"});
  check_code(sm_90a, {16, 64, 64, 3}, {64, 3, 3, 3}, {.padding = {1, 1}, .epilogue = epilogue},
             {"HGMMA"});
}

TEST_CASE("small groups with more filters than channels do not spill") {
  check_code(sm_90a, {8, 14, 14, 384}, {768, 5, 5, 4}, {.padding = {2, 2}, .groups = 96}, {"FFMA"});
  check_code(sm_80, {1, 14, 14, 8}, {510, 5, 5, 4}, {.stride = {2, 2}, .groups = 2}, {"FFMA"});
}

TEST_CASE("a size class's halo and direct kernels are hardly longer than the exact ones") {
  const auto check_layer = [](const Extents& image, const Extents& filter,
                              const Conv2dOptions& options) {
    const TensorView x{nullptr, DType::f16, image};
    const TensorView weight{nullptr, DType::f16, filter};
    const TensorView out{nullptr, DType::f16, conv2d_extents(x, weight, options)};
    const auto lines_of = [](const op::AnyCall& call) {
      return std::ranges::count(testing::disassemble(compile_to_cubin(call.program(sm_90a)).cubin),
                                '\n');
    };
    const op::AnyCall call = conv2d_call(x, weight, out, options);
    CHECK(100 * lines_of(call.dynamic(op::Range::size_class)) <= 105 * lines_of(call));
  };
  if (!testing::test_device().is_simulator()) {
    SKIP("it needs the toolchain, not a GPU");
  }
  check_layer({64, 224, 224, 3}, {64, 7, 7, 3}, {.stride = {2, 2}, .padding = {3, 3}});
  check_layer({64, 56, 56, 128}, {128, 3, 3, 1}, {.padding = {1, 1}, .groups = 128});
}

TEST_CASE("a depthwise filter moves 16 bytes at a time") {
  check_code(sm_90a, {64, 56, 56, 128}, {128, 3, 3, 1}, {.padding = {1, 1}, .groups = 128},
             {"LDG.E.128", "STG.E.128"});
}
