// The names that a library may export.
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <string>

import cubist.cuda;
import cubist.ir;

namespace {

using namespace cubist;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::StartsWith;

cuda::HostLibrary emit(const ir::Program& first, const ir::Program& second) {
  const std::array<cuda::Specialisation, 2> programs{{{&first}, {&second}}};
  return cuda::emit_host_library("my-kernels", programs, 13000);
}

std::string header_with(const std::string& name) {
  const ir::Program program{.name = name, .target = sm_80};
  return emit(program, program).header;
}

}  // namespace

TEST_CASE("exports that C cannot declare are refused") {
  const ir::Program good{.name = "good", .target = sm_80};
  const std::string name =
      GENERATE("", "two words", "9lives", "int", "_f", "cbt_call", "cubist_tensor", "f();");
  CHECK_THROWS_WITH(emit(good, {.name = name, .target = sm_80}), StartsWith("cannot export"));
  CHECK_THROWS_WITH(emit(good, {.name = "good_workspace", .target = sm_80}),
                    ContainsSubstring("two functions called good_workspace"));
  CHECK_THROWS_WITH(emit(good, {.name = "good", .target = sm_80, .plan = {.arguments = {{}}}}),
                    ContainsSubstring("must take the same arguments"));
  CHECK_THAT(emit(good, good).header, ContainsSubstring("my_kernels_last_error(void)"));
}

TEST_CASE("an export cannot take a name of the C library, of CUDA or of a header") {
  const auto refuses = [](const std::string& name, const std::string& owner) {
    CHECK_THROWS_WITH(header_with(name), ContainsSubstring(owner + " has taken that name") &&
                                             ContainsSubstring("such as \"my_" + name));
  };
  for (const char* name : {"tanh", "expf", "erf", "gamma", "y1", "rsqrt", "rsqrtf", "random",
                           "free", "select", "index", "memcpy", "stat", "atexit", "dlopen",
                           "environ", "pthread_create", "sem_wait", "shm_open"}) {
    refuses(name, "the C library");
  }
  for (const char* name : {"cuInit", "cudaMalloc", "nvrtcVersion"}) {
    refuses(name, "CUDA");
  }
  for (const char* name : {"std", "new", "NULL", "INT32_MAX", "uintptr_t", "va_start", "signbit"}) {
    refuses(name, "C, C++ or Cubist");
  }
  for (const char* name : {"cubist_typed", "cubist_type", "cubist_from_dlpack", "CUBIST_F32"}) {
    refuses(name, "Cubist's C API");
  }
}

TEST_CASE("names that only resemble those are exported") {
  const std::string name = GENERATE("my_tanh", "softmax", "cumsum", "cuda_add", "int8_gemm",
                                    "matmul_t", "GEMM", "scale", "norm", "cubist_gemm");
  CHECK_THAT(header_with(name), ContainsSubstring("cubist_status " + name + "("));
}
