// What the kernels compile to, by both compilers.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_container_properties.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

import cubist.clang_cuda;
import cubist.cuda;
import memory.harness;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

namespace {

enum class Stores : u8 { vectors, any };

void check_sass(const std::string& sass, Stores stores) {
  int loads = 0;
  std::istringstream words{sass};
  for (std::string word; words >> word;) {
    const bool is_load = word.starts_with("LDG.");
    loads += is_load ? 1 : 0;
    const bool moves_data = is_load || (stores == Stores::vectors && word.starts_with("STG."));
    if (moves_data && word.find("STRONG") == std::string::npos) {  // those are between blocks
      CHECK_THAT(word, ContainsSubstring(".128"));
    }
    if (word.starts_with("STL")) {
      FAIL_CHECK("a register is spilled");
    }
  }
  CHECK((loads > 0 || sass.find("STG.E.128") != std::string::npos));
}

/// No spill, and 16 bytes in every access, in the program of its size class.
void check_code(const MemoryJob& job, const Target& target, Stores stores = Stores::vectors) {
  if (!testing::device().is_simulator()) {
    SKIP("it needs the toolchain, not a GPU");
  }
  const Program program = job.dynamic(op::Range::size_class).program(target);
  CAPTURE(job.arguments().back().tensor.describe(), name_of(target));
  const cuda::ClangOutput built = cuda::compile_with_clang(cuda::emit_cuda(program).text, target);
  CHECK_THAT(cuda::explain_warnings(built.log), Catch::Matchers::IsEmpty());
  check_sass(cuda::disassemble(built.cubin), stores);

  INFO("NVRTC");
  const CompiledProgram compiled = compile_to_cubin(program);
  CHECK_THAT(compiled.warnings, Catch::Matchers::IsEmpty());
  check_sass(testing::disassemble(compiled.cubin), stores);
}

TensorView tensor(const Extents& extents, DType dtype = DType::bf16) {
  return {nullptr, dtype, extents};
}

}  // namespace

TEST_CASE("softmax and the norms move 16 bytes at a time, and do not spill") {
  const TensorView longest = tensor({2048, 131072});
  check_code(softmax_job(longest, longest), sm_90a);
  check_code(softmax_job(longest, longest), sm_80);
  const TensorView wide = tensor({32768, 8192});
  check_code(rms_norm_job(wide, wide, {.weight = tensor({8192})}), sm_90a);
  const TensorView narrow = tensor({262144, 768});
  check_code(layer_norm_job(narrow, narrow, {.weight = tensor({768}), .bias = tensor({768})}),
             sm_90a);
}

TEST_CASE("the other memory-bound kernels move 16 bytes at a time, and do not spill") {
  const TensorView x = tensor({16384, 8192}, DType::f32);
  check_code(reduce_job(Reduction::sum, x, tensor({16384}, DType::f32)), sm_90a, Stores::any);
  check_code(scan_job(Reduction::sum, x, x), sm_90a);
  check_code(random_job(Distribution::uniform, {}, x), sm_90a);
  const TensorView square = tensor({16384, 16384});
  check_code(gelu_job(square, square), sm_90a);
  check_code(convert_job(square.transposed(), square), sm_90a);
  check_code(pool_job(Pooling::max, tensor({64, 112, 112, 64}), tensor({64, 56, 56, 64})), sm_90a);
}
