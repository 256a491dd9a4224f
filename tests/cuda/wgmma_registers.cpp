// No compiled kernel writes a register that a wgmma in flight is using.
#include <elf.h>

#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstring>
#include <fstream>
#include <functional>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

import cubist;
import cubist.clang_cuda;
import cubist.cuda;
import cubist.kernels.attention;
import cubist.testing.sketch;
import cubist.testing.wgmma_scan;
import mutation;

using namespace cubist;

namespace {

using Strings = std::vector<std::string>;

/// With an unknown count, ptxas would run the products one at a time, which hides any hazard.
constexpr int steps = 16;

constexpr std::string_view lasting_copy = "prmt.b32 %0, %1, 0, %2 * 0x10000 + 0x3210;";

struct Tiles {
  Scope& s;
  Accumulator<f32>& sum;
  SharedTile<bf16> a;
  SharedTile<bf16> b;

  [[nodiscard]] RegisterTile<bf16> fetch(const Value<i32>& part) const {
    return to_registers(a.rows(part % 4 * 64, 64));
  }

  void multiply(const RegisterTile<bf16>& left, int pending) const {
    mma_async(sum, left, b);
    mma_wait(pending);
  }
};

Program with_tiles(const std::function<void(const Tiles&)>& body) {
  const auto kernel = [&](Scope& s, In<bf16, 2> x, Out<f32, 2> y) {
    s.grid(1, 128);
    const SharedTile a{s, "a", tile_of(x, 256, 32)};
    const SharedTile b{s, "b", tile_of(x, 32, 32)};
    copy(a, x.at(0, 0));
    copy(b, x.at(0, 0));
    auto sum = accumulator(64, 32);
    body({s, sum, a, b});
    mma_wait();
    copy(y.at(0, 0), sum);
  };
  return expand(sm_90a, kernel, shape(256, 32), shape(64, 32));
}

void fetched_ahead(const Tiles& t) {
  for (const auto step : t.s.range(steps)) {
    const auto first = t.fetch(2 * step);
    const auto second = t.fetch(2 * step + 1);
    t.multiply(first, 1);
    t.multiply(second, 1);
  }
}

void used_twice(const Tiles& t) {
  for (const auto step : t.s.range(steps)) {
    const auto only = t.fetch(step);
    t.multiply(only, 1);
    t.multiply(only, 1);
  }
}

void carried_round(const Tiles& t) {
  Var next = t.fetch(0);
  for (const auto step : t.s.range(steps)) {
    mma_async(t.sum, next, t.b);
    next = t.fetch(step + 1);
    mma_wait();
  }
}

void issued_in_a_branch(const Tiles& t) {
  Var next = t.fetch(0);
  for (const auto step : t.s.range(steps)) {
    t.s.if_(step % 3 != 0, [&] { mma_async(t.sum, next, t.b); });
    next = t.fetch(step + 1);
    mma_wait();
  }
}

void waited_for_in_the_next_trip(const Tiles& t) {
  for (const auto step : t.s.range(steps).unroll(2)) {
    const auto next = t.fetch(step);
    mma_wait();
    mma_async(t.sum, next, t.b);
  }
}

/// The thread level: two variables take turns, and each is assigned only once it is free.
void taking_turns(Scope& s, In<u32, 2> x, Out<f32, 2> y) {
  s.grid(1, 128);
  const auto t = s.thread_index();
  const auto cells = s.shared<u32>("cells", 128, 4);
  cells.store({t, 0}, x.load<4>({t, 0}));
  proxy_fence();
  s.sync_block();
  const MatrixDescriptor b = matrix_descriptor(cells.pointer(0, 0), {.leading_bytes = 128});
  Var sum = Line<f32, 4>{0};
  Var even = Line<u32, 4>{0};
  Var odd = Line<u32, 4>{0};
  for (const auto step : s.range(steps)) {
    const auto first = cells.load<4>({(t + step) & 127, 0});
    const auto second = cells.load<4>({(t ^ step) & 127, 0});
    const auto multiply = [&](Var<Line<u32, 4>>& a, const Line<u32, 4>& words) {
      a = words;
      wgmma_fence();
      wgmma<bf16>(sum, a, b);
      wgmma_commit();
      wgmma_wait(1);
    };
    multiply(even, first);
    multiply(odd, second);
  }
  wgmma_wait();
  y.store({t, 0}, sum.read());
}

/// Returns how many wgmma instructions take A from registers.
int check_cubin(std::string_view cubin) {
  const std::string sass = cuda::disassemble(cubin);
  const testing::WgmmaScan scan = testing::scan_wgmmas(sass);
  CAPTURE(scan.hazards);
  CHECK(scan.hazards.empty());
  return scan.register_operands;
}

void check_both_compilers(const Program& program) {
  for (const testing::Build& build : testing::build_with_both(program)) {
    INFO(build.compiler << '\n' << build.log);
    CHECK(check_cubin(build.cubin) > 0);
    CHECK(cuda::explain_warnings(build.log).empty());
  }
}

bool has_lasting_copies(const Program& program) {
  return cuda::emit_cuda(program).text.find(lasting_copy) != std::string::npos;
}

/// Each cubin among a file's bytes.
Strings cubins_in(const char* path) {
  std::ifstream file(path, std::ios::binary);
  const std::string bytes{std::istreambuf_iterator<char>(file), {}};
  Strings cubins;
  for (std::size_t at = bytes.find(ELFMAG); at != std::string::npos;
       at = bytes.find(ELFMAG, at + 1)) {
    Elf64_Ehdr header{};
    std::memcpy(&header, &bytes[at], std::min(sizeof(header), bytes.size() - at));
    if (header.e_machine == EM_CUDA) {
      cubins.push_back(
          bytes.substr(at, std::max(header.e_shoff + header.e_shnum * header.e_shentsize,
                                    header.e_phoff + header.e_phnum * header.e_phentsize)));
    }
  }
  return cubins;
}

}  // namespace

TEST_CASE("a tile may be fetched again while a wgmma reads its last contents") {
  const std::array patterns{fetched_ahead, used_twice, carried_round, issued_in_a_branch,
                            waited_for_in_the_next_trip};
  const int pattern = GENERATE(0, 1, 2, 3, 4);
  CAPTURE(pattern);
  check_both_compilers(with_tiles(patterns.at(pattern)));
}

TEST_CASE("what was assigned to a wgmma's variable may be loaded again while it is in flight") {
  check_both_compilers(expand(sm_90a, taking_turns, shape(128, 4), shape(128, 4)));
}

TEST_CASE("the scan finds the overwritten operand if the copy into it is a plain move") {
  std::string source = cuda::emit_cuda(with_tiles(fetched_ahead)).text;
  source.replace(source.find(lasting_copy), lasting_copy.size(), "mov.b32 %0, %1;");
  const Strings hazards =
      testing::scan_wgmmas(cuda::disassemble(cuda::compile_with_clang(source, sm_90a).cubin))
          .hazards;
  CAPTURE(hazards);
  CHECK(std::ranges::any_of(
      hazards, [](const std::string& line) { return line.find("LDSM") != std::string::npos; }));
}

TEST_CASE("the scan follows groups through waits and branches") {
  const auto hazards_of = [](const std::string& wait, const std::string& write) {
    return testing::scan_wgmmas(
               ".text.k:\n"
               "  /*00*/ HGMMA.64x8x16.F32 R24, R8, gdesc[UR4], R24, gsb0 ;\n"
               "  /*10*/ HGMMA.64x8x16.F32 R28, R12, gdesc[UR4], R28, gsb0 ;\n"
               "  /*20*/ " +
               wait +
               " ;\n  /*30*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;\n"
               ".L_x_0:\n  /*40*/ " +
               write + " ;\n  /*50*/ EXIT ;\n")
        .hazards.size();
  };
  CHECK(hazards_of("NOP", "MOV R8, R12") == 0);
  CHECK(hazards_of("NOP", "STS [R2], R12") == 0);
  CHECK(hazards_of("NOP", "LDS.64 R14, [R2]") == 1);
  CHECK(hazards_of("NOP", "SHFL.IDX PT, R31, R2, R3, 0x1f") == 1);
  CHECK(hazards_of("@P0 BRA `(.L_x_0)", "MOV R8, R12") == 1);
  CHECK(hazards_of("WARPGROUP.DEPBAR.LE gsb0, 0x0", "MOV R12, RZ") == 0);
}

TEST_CASE("an operand that a loop keeps is copied, unless the loop's others overlap with it") {
  const int pending = GENERATE(0, 1);
  const Program program = with_tiles([&](const Tiles& t) {
    const auto kept = t.fetch(0);
    for (const auto step : t.s.range(steps)) {
      t.multiply(kept, pending);
      t.multiply(t.fetch(step), 0);
    }
  });
  CHECK(has_lasting_copies(program) == (pending == 0));
  check_both_compilers(program);
}

TEST_CASE("work that is written between two waits stays between them") {
  const Program program = with_tiles([](const Tiles& t) {
    auto other = accumulator(64, 32);
    for (const auto step : t.s.range(steps)) {
      const MmaToken first = mma_async(other, t.a.rows(step % 4 * 64, 64), t.b);
      mma_async(t.sum, t.a.rows(0, 64), t.b);
      mma_wait(first);
      const auto weights = fast::exp2(other - row_max(other));
      mma_wait();
      t.sum *= weights;
    }
  });
  for (const testing::Build& build : testing::build_with_both(program)) {
    INFO(build.compiler);
    const std::string sass = cuda::disassemble(build.cubin);
    const std::size_t first_wait = sass.find("gsb0, 0x1");
    REQUIRE(first_wait != std::string::npos);
    CHECK(sass.find("SHFL.BFLY", first_wait) < sass.find("gsb0, 0x0", first_wait));
  }
}

TEST_CASE("an operand whose group ends before its source can change is not copied") {
  CHECK_FALSE(has_lasting_copies(with_tiles([](const Tiles& t) {
    for (const auto step : t.s.range(steps)) {
      t.multiply(t.fetch(step), 1);
      t.multiply(t.fetch(step + 1), 0);
    }
  })));
}

TEST_CASE("attention passes its weights and queries in registers at no cost") {
  const i64 depth = GENERATE(64, 128, 256);
  const bool causal = GENERATE(false, true);
  const i64 length = GENERATE(512, 1000, 16384);
  CAPTURE(depth, causal, length);
  const TensorView x{nullptr, DType::bf16, {2, 16, length, depth}};
  CHECK_FALSE(has_lasting_copies(
      attention_program(sm_90a, AttentionProblem::of(x, x, x, x, {.causal = causal}))));
}

TEST_CASE("no kernel of the library or the samples writes a wgmma's registers in flight") {
  int register_operands = 0;
  for (const mutation::Subject& subject : mutation::catalogue()) {
    if (cuda::emit_cuda(subject.program).text.find("_register_a") == std::string::npos) {
      continue;
    }
    for (const testing::Build& build : testing::build_with_both(subject.program)) {
      CAPTURE(subject.name, build.compiler, has_lasting_copies(subject.program));
      register_operands += check_cubin(build.cubin);
    }
  }
  CHECK(register_operands > 0);
}

TEST_CASE("no cubin in a C library writes a wgmma's registers in flight") {
  for (const char* const library : {CUBIST_C_LIBRARIES}) {
    CAPTURE(library);
    const Strings cubins = cubins_in(library);
    CHECK_FALSE(cubins.empty());
    for (const std::string& cubin : cubins) {
      check_cubin(cubin);
    }
  }
}
