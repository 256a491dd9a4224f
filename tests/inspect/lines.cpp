// Line information, as nvdisasm reads it from a cubin.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <sstream>
#include <string>
#include <vector>

import cubist;
import cubist.clang_cuda;
import cubist.cuda;
import cubist.testing;
import samples.gemm;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

namespace {

constexpr int first_line = __LINE__;
void multiply(Scope& s, In<f32> x, In<f32> y, Out<f32> z) {
  s.grid(1, 32);
  const auto a = x(s.lane());
  const auto b = y(s.lane());
  const auto product = a * b;
  z(s.lane()) = product;
}

Program small_program() {
  return expand(sm_90a, multiply, shape(32), shape(32), shape(32));
}

void require_toolchain() {
  if (!testing::test_device().is_simulator()) {
    SKIP("it needs the toolchain, not a GPU");
  }
}

std::string sass_of(const Program& program, bool by_clang, bool line_info) {
  require_toolchain();
  if (!by_clang) {
    return testing::disassemble(compile_to_cubin(program, {.line_info = line_info}).cubin);
  }
  const std::string source = cuda::emit_cuda(program, {.line_directives = line_info}).text;
  return cuda::disassemble(cuda::compile_with_clang(source, program.target).cubin);
}

/// "file.cpp:12" for each instruction whose text holds `instruction`.
std::vector<std::string> places_of(const std::string& sass, const std::string& instruction) {
  std::vector<std::string> places;
  std::string place;
  std::istringstream lines(sass);
  for (std::string line; std::getline(lines, line);) {
    if (line.find("//## File") != std::string::npos) {
      const std::size_t end = line.rfind('"');
      const std::size_t start = line.find_last_of("/\"", end - 1) + 1;
      place = line.substr(start, end - start) + ':' + line.substr(line.rfind(' ') + 1);
    } else if (line.find(instruction) != std::string::npos) {
      places.push_back(place);
    }
  }
  return places;
}

std::string own_line(int offset) {
  return "lines.cpp:" + std::to_string(first_line + offset);
}

}  // namespace

TEST_CASE("each instruction names the line of C++ that recorded it") {
  const bool by_clang = GENERATE(false, true);
  const std::string sass = sass_of(small_program(), by_clang, true);
  CAPTURE(by_clang, sass);
  const auto loads = places_of(sass, "LDG");
  CHECK((loads == std::vector{own_line(3), own_line(4)} ||
         loads == std::vector{own_line(4), own_line(3)}));
  CHECK(places_of(sass, "FMUL") == std::vector{own_line(5)});
  CHECK(places_of(sass, "STG") == std::vector{own_line(6)});
}

TEST_CASE("line information covers a whole GEMM, and keeps its products") {
  const bool by_clang = GENERATE(false, true);
  const TensorSpec square = shape(512, 512);
  const Program program = expand(sm_90a, samples::gemm, square, square, square);
  const std::string sass = sass_of(program, by_clang, true);
  CHECK(places_of(sass, "HGMMA.64x256x16").size() ==
        places_of(sass_of(program, by_clang, false), "HGMMA.64x256x16").size());
  const auto places = places_of(sass, " ;");
  REQUIRE(places.size() > 100);
  for (const std::string& place : places) {
    REQUIRE_THAT(place, ContainsSubstring("gemm_kernel.cppm:") || ContainsSubstring("lines.cpp:"));
  }
}

TEST_CASE("line information is a part of the cache's key, and the environment can ask for it") {
  require_toolchain();
  const testing::ScratchFolder cache;
  const testing::ScopedVariable folder("CUBIST_CACHE_DIR", cache.path().c_str());
  const testing::ScopedVariable off("CUBIST_LINE_INFO", "0");
  const Program program = small_program();
  CHECK_THAT(testing::disassemble(compile_to_cubin(program).cubin),
             !ContainsSubstring("//## File"));
  CHECK(!compile_to_cubin(program, {.line_info = true}).from_cache);

  const testing::ScopedVariable on("CUBIST_LINE_INFO", "1");
  const CompiledProgram compiled = compile_to_cubin(program);
  CHECK(compiled.from_cache);
  CHECK(places_of(testing::disassemble(compiled.cubin), "STG") == std::vector{own_line(6)});
}

TEST_CASE("line information goes with time-outs and printing") {
  const auto kernel = [](Scope& s) {
    s.grid(1, 32);
    const MBarrier barrier = s.mbarrier("barrier", 32);
    barrier.arrive_and_wait();
    s.print("\\\" thread_index( {}", s.thread_index());
  };
  const Program program = expand(sm_90a, kernel);
  const cuda::EmitOptions options{.wait_timeout_ms = 10, .line_directives = true};
  CHECK_THAT(cuda::emit_cuda(program, options).text, ContainsSubstring("\" thread_index( %d"));
  CHECK(!compile_to_cubin(program, {.wait_timeout_ms = 10, .line_info = true}).cubin.empty());
}

#line 7 "/my work/\"caf\303\251\"\n.cpp"
TEST_CASE("a file's name may hold anything") {
  const auto kernel = [](Scope& s, Out<f32> z) {
    s.grid(1, 32);
    z(s.lane()) = 1;
  };
  const bool by_clang = GENERATE(false, true);
  const std::string sass = sass_of(expand(sm_90a, kernel, shape(32)), by_clang, true);
  CHECK(places_of(sass, "STG") == std::vector<std::string>{"_caf____.cpp:10"});
}
