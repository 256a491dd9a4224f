// What both compilers make of the patterns on which speed depends.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>
#include <string>
#include <vector>

import cubist.testing.sketch;

namespace {

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;
using ir::MemoryAccess;
using ir::Opcode;
using ir::Space;

/// Neither compiler may find anything to warn of.
void for_each_sass(const Sketch& s, const std::function<void(const std::string&)>& examine) {
  for (const Build& build : build_with_both(s.program)) {
    const std::string sass = cuda::disassemble(build.cubin);
    INFO(build.compiler << '\n' << build.log << cuda::emit_cuda(s.program).text << sass);
    CHECK(cuda::explain_warnings(build.log).empty());
    CHECK_THAT(build.log, ContainsSubstring(" 0 bytes stack frame"));
    examine(sass);
  }
}

void issue(Sketch& s, const ir::Wgmma& mma, Value descriptor, Value accumulate) {
  s.add(Opcode::wgmma_fence);
  for (int i = 0; i < 4; ++i) {
    ir::Wgmma step = mma;
    Values operands{s.plus(descriptor, 2 * i), i == 0 ? accumulate : s.constant(DType::boolean, 1)};
    if (step.a_registers) {
      step.a_registers->first = 4 * i;
    } else {
      operands.insert(operands.begin(), s.plus(descriptor, 1024 + 2 * i));
    }
    s.add(Opcode::wgmma, operands, step);
  }
  s.add(Opcode::wgmma_commit);
}

void keep_all(Sketch& s, ir::VariableId variable) {
  for (int i = 0; i < s.kernel()[variable].length; ++i) {
    s.keep(s.read(variable, i));
  }
}

/// A persistent consumer that leaves one group in flight, and waits for `last_wait` at the end.
void add_gemm_consumer(Sketch& s, Value barrier, int last_wait) {
  const Value steps = s.parameter(DType::i32, "steps");
  const Value descriptor = s.parameter(DType::u64, "descriptor");
  s.for_loop({s.index(0), s.parameter(DType::i32, "tiles"), s.index(1)}, [&](Value) {
    const auto acc = s.zeros("acc", DType::f32, 128);
    s.for_loop({s.index(0), steps, s.index(1)}, [&](Value k) {
      s.add(Opcode::mbarrier_wait, {barrier, s.word(0)}, MemoryAccess{});
      s.make(Opcode::checked_index, DType::i32, {k, s.index(1000)}, ir::Text{"k"});
      issue(s, {.n = 256, .accumulator = {acc}}, descriptor,
            s.make(Opcode::less, DType::boolean, {s.index(0), k}));
      s.add(Opcode::wgmma_wait, {}, ir::GroupWait{1});
      s.add(Opcode::mbarrier_arrive, {barrier}, MemoryAccess{});
    });
    s.add(Opcode::wgmma_wait, {}, ir::GroupWait{last_wait});
    keep_all(s, acc);
  });
}

void add_gemm(Sketch& s, int last_wait) {
  const Value tile = s.shared("tile", 16384);
  const Value barrier = s.shared("barrier", 8);
  const int map = s.tensor_map("a", 2);
  const Value thread = s.make(Opcode::thread_index, DType::i32);
  const Value warp = s.make(Opcode::shuffle, DType::i32,
                            {s.compute(Opcode::divide, {thread, s.index(32)}), s.index(0)},
                            ir::ShuffleMode::index);
  const auto produce = [&] {
    s.add(Opcode::set_registers, {}, ir::RegisterBudget{40, false});
    s.branch(s.make(Opcode::elect, DType::boolean), [&] {
      s.for_loop({s.index(0), s.index(4096), s.index(64)}, [&](Value k) {
        s.add(Opcode::mbarrier_wait, {barrier, s.word(1)}, MemoryAccess{});
        s.add(Opcode::tma_load, {tile, barrier, k, s.unknown(DType::i32)},
              ir::TensorCopy{.map = map, .cache = CacheHint::evict_first});
      });
    });
  };
  s.branch(s.make(Opcode::less, DType::boolean, {warp, s.index(4)}), produce, [&] {
    s.add(Opcode::set_registers, {}, ir::RegisterBudget{232, true});
    add_gemm_consumer(s, barrier, last_wait);
  });
}

}  // namespace

TEST_CASE("a GEMM keeps a wgmma group in flight, and an elected lane issues TMA with no loop") {
  Sketch s(sm_90a, 384);
  add_gemm(s, 0);
  for_each_sass(s, [](const std::string& sass) {
    CHECK(occurrences(sass, "HGMMA.64x256x16.F32.BF16") == 4);
    CHECK(occurrences(sass, "WARPGROUP.ARRIVE") == 1);
    CHECK(occurrences(sass, "WARPGROUP.DEPBAR.LE gsb0, 0x1") == 1);
    CHECK(occurrences(sass, "USETMAXREG") == 2);
    CHECK(occurrences(sass, "UTMALDG.2D") == 1);
    CHECK(occurrences(sass, "BRA.U.ANY") == 0);
    CHECK(occurrences(sass, " MOV R") < 16);
  });
}

TEST_CASE("time-outs leave a GEMM's wgmma and register budgets as they are") {
  Sketch s(sm_90a, 384);
  s.add(Opcode::barrier_sync, {s.index(0)});
  add_gemm(s, 0);
  for (const Build& build : build_with_both(s.program, 100)) {
    INFO(build.compiler << '\n' << build.log);
    CHECK(cuda::explain_warnings(build.log).empty());
  }
}

TEST_CASE("a wait frees one accumulator while another stays in flight, as in attention") {
  Sketch s(sm_90a);
  const Value descriptor = s.parameter(DType::u64, "descriptor");
  const auto output = s.zeros("output", DType::f32, 64);
  const auto weights = s.zeros("weights", DType::u32, 16);
  s.for_loop({s.index(0), s.parameter(DType::i32, "steps"), s.index(1)}, [&](Value) {
    const auto scores = s.variable("scores", DType::f32, 32);
    issue(s, {.n = 64, .accumulator = {scores}}, descriptor, s.constant(DType::boolean, 0));
    issue(s, {.n = 128, .accumulator = {output}, .a_registers = {{weights}}, .b_major = Major::mn},
          descriptor, s.constant(DType::boolean, 1));
    s.add(Opcode::wgmma_wait, {}, ir::GroupWait{1});
    Values powers;
    for (int i = 0; i < 32; ++i) {
      powers.push_back(
          s.make(Opcode::math, DType::f32, {s.read(scores, i)}, ir::MathFunction::fast_exp2));
      s.write(scores, powers.back(), i);
    }
    s.add(Opcode::wgmma_wait, {}, ir::GroupWait{0});
    for (int i = 0; i < 16; ++i) {
      const Value pair =
          s.make(Opcode::pack, DType::bf16x2, {s.read(scores, 2 * i), s.read(scores, 2 * i + 1)});
      s.write(weights, s.make(Opcode::bit_cast, DType::u32, {pair}), i);
    }
    for (int i = 0; i < 64; ++i) {
      s.write(output, s.compute(Opcode::multiply, {s.read(output, i), powers[0]}), i);
    }
  });
  keep_all(s, output);
  for_each_sass(s, [](const std::string& sass) {
    const auto trips = occurrences(sass, "MUFU.EX2") / 32;  // that a compiler has unrolled
    REQUIRE(trips > 0);
    CHECK(occurrences(sass, "HGMMA") == 8 * trips);
    CHECK(occurrences(sass, "WARPGROUP.DEPBAR") == 2 * trips);
    CHECK(occurrences(sass, "F2FP.BF16.F32.PACK_AB") == 16 * trips);
    CHECK(sass.find("WARPGROUP.DEPBAR.LE gsb0, 0x1") < sass.find("MUFU.EX2"));
    CHECK(sass.find("MUFU.EX2") < sass.find("WARPGROUP.DEPBAR.LE gsb0, 0x0"));
  });
}

TEST_CASE("vector accesses are whole, batched, and hold their constant offsets") {
  Sketch s(sm_90a);
  const Value in = s.parameter(DType::u64, "in");
  const Value shared = s.shared("staging", 8192);
  const Value thread = s.make(Opcode::thread_index, DType::i32);
  const auto at = [&](Value base, Value index) {
    const DType type = s.type_of(base);
    const Value offset = s.make(Opcode::convert, type, {index});
    return s.compute(Opcode::add,
                     {base, s.compute(Opcode::multiply, {offset, s.integer(type, 16)})});
  };
  const std::vector<DType> four(4, DType::f32);
  for (int i = 0; i < 4; ++i) {
    Values values = s.add(Opcode::load, {s.plus(at(in, thread), 2048 * i)},
                          MemoryAccess{.space = Space::global, .read_only = true}, four);
    values.insert(values.begin(), at(shared, s.plus(thread, 128 * i)));
    s.add(Opcode::store, values, MemoryAccess{});
    values.front() = s.plus(at(s.out, thread), 2048 * i);
    s.add(Opcode::store, values, MemoryAccess{.space = Space::global});
  }
  for_each_sass(s, [](const std::string& sass) {
    CHECK(occurrences(sass, "LDG.E.128.CONSTANT") == 4);
    CHECK(occurrences(sass, "STG.E.128") == 4);
    CHECK(occurrences(sass, "STS.128") == 4);
    CHECK(sass.rfind("LDG") < sass.find("STG"));
    CHECK(occurrences(sass, "+0x1800]") == 3);
  });
}

TEST_CASE("a read-only load stays below a dependency wait") {
  Sketch s(sm_90a);
  s.add(Opcode::dependency_wait);
  s.keep(s.make(Opcode::load, DType::f32, {s.parameter(DType::u64)},
                MemoryAccess{.space = Space::global, .read_only = true}));
  for_each_sass(s, [](const std::string& sass) {
    CHECK(sass.find("ACQBULK") < sass.find("LDG"));
    CHECK(occurrences(sass, "CONSTANT") == 0);
  });
}

TEST_CASE("a product and a sum are not contracted, and a loop unrolls as it is told") {
  Sketch s(sm_80);
  const auto add_loop = [&](DType type, int unroll) {
    const auto body = [&](Value) {
      const Value x = s.unknown(type);
      s.keep(s.compute(Opcode::add, {s.compute(Opcode::multiply, {x, x}), x}));
    };
    s.for_loop({s.index(0), s.index(64), s.index(1)}, body, unroll);
  };
  add_loop(DType::f32, 1);
  add_loop(DType::f64, 4);
  for_each_sass(s, [](const std::string& sass) {
    CHECK(occurrences(sass, "FFMA") + occurrences(sass, "DFMA") == 0);
    CHECK(occurrences(sass, "FMUL") == 1);
    CHECK(occurrences(sass, "DMUL") == 4);
  });
}

TEST_CASE("a spill is explained") {
  Sketch s(sm_80, 1024);
  Values live;
  for (int i = 0; i < 100; ++i) {
    live.push_back(s.unknown(DType::f32));
  }
  s.add(Opcode::fence, {}, MemoryAccess{.order = MemoryOrder::seq_cst});
  s.keep(live);
  for (const Build& build : build_with_both(s.program)) {
    const std::vector<std::string> warnings = cuda::explain_warnings(build.log);
    REQUIRE(warnings.size() == 1);
    CHECK_THAT(warnings[0],
               ContainsSubstring("sketch_kernel loses speed: it runs out of registers"));
  }
}

TEST_CASE("a serialised wgmma is explained by its cause") {
  Sketch s(sm_90a, 384);
  std::string cause;
  SECTION("an accumulator is read too early") {
    add_gemm(s, 1);
    cause = "and wait before";
  }
  SECTION("the kernel prints") {
    s.add(Opcode::print, {}, ir::Text{"hello"});
    add_gemm(s, 0);
    cause = "because it calls a function";
  }
  for (const Build& build : build_with_both(s.program)) {
    INFO(build.log);
    const std::string warnings = detail::join(cuda::explain_warnings(build.log), "\n");
    CHECK_THAT(warnings, ContainsSubstring("sketch_kernel loses speed: ") &&
                             ContainsSubstring(cause) && ContainsSubstring("(ptxas C75"));
  }
}

TEST_CASE("libdevice takes exact square roots under both compilers") {
  Sketch s(sm_90a);
  s.keep(s.make(Opcode::math, DType::f32, {s.unknown(DType::f32), s.unknown(DType::f32)},
                ir::MathFunction::hypot));
  for (const Build& build : build_with_both(s.program)) {
    INFO(build.compiler << '\n' << build.ptx);
    CHECK(occurrences(build.ptx, "sqrt.rn.f32") == 1);
    CHECK(occurrences(build.ptx, "sqrt.approx") == 0);
  }
}
