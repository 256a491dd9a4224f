#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <optional>
#include <string>
#include <vector>

import cubist.test.recorder;

namespace cubist::ir {
namespace {

using Catch::Matchers::ContainsSubstring;
using enum DType;

struct Fixture {
  Recorder r{128};

  /// The fault of an operation on values of these types, or "sound".
  std::string fault_of(Opcode opcode, const std::vector<DType>& operands,
                       const std::vector<DType>& results, const Attributes& attributes = {}) {
    Operation operation{.opcode = opcode, .attributes = attributes};
    for (const DType type : operands) {
      operation.operands.push_back(r.kernel().add_value(type));
    }
    for (const DType type : results) {
      operation.results.push_back(r.kernel().add_value(type));
    }
    return fault_of(operation);
  }

  std::string fault_of(const Operation& operation) {
    return find_fault(r.program.target, r.kernel(), r.launch(), operation).value_or("sound");
  }

  TensorMapRecipe& add_map() {
    const ExpressionId size = r.expression({.constant = 1024});
    return r.launch().tensor_maps.emplace_back(TensorMapRecipe{.name = "a",
                                                               .address = size,
                                                               .extents = {size, size},
                                                               .byte_strides = {size},
                                                               .box = {64, 128},
                                                               .element_strides = {1, 1},
                                                               .swizzle = SwizzleWidth::b128});
  }

  void at_line(int line) { r.location = r.program.locations.add({"src/kernel.cpp", line}); }

  void refuses(const std::string& reason) const {
    CHECK_THROWS_WITH(verify(r.program), ContainsSubstring(reason));
  }
};

void says(const std::string& fault, const std::string& part) {
  CHECK_THAT(fault, ContainsSubstring(part));
}

}  // namespace

TEST_CASE_METHOD(Fixture, "operands are counted and typed by the opcode's signature") {
  says(fault_of(Opcode::add, {f16x2, f16x2}, {f16x2}), "sound");
  says(fault_of(Opcode::add, {i32}, {i32}), "add has 2 operands, not 1");
  says(fault_of(Opcode::add, {i32, f32}, {i32}), "has i32 and f32; convert one");
  says(fault_of(Opcode::add, {e4m3, e4m3}, {e4m3}), "e4m3, which has no arithmetic");
  says(fault_of(Opcode::less, {i32, i32}, {i32}), "result 1 of less must be bool, not i32");
  says(fault_of(Opcode::shuffle, {f64, i32}, {f64}, ShuffleMode::up), "32 bits wide, not f64");
  says(fault_of(Opcode::barrier_sync, {}, {}), "has 1 or 2 operands, not 0");
  says(fault_of(Opcode::wgmma, {u64, u64}, {}), "lacks its last operand, bool");
  says(fault_of(Opcode::wgmma, {u64, boolean, boolean}, {}), "one too many");
  says(fault_of(Opcode::bit_cast, {f16}, {u32}), "f16 (16 bits) to u32 (32 bits)");
  says(fault_of(Opcode::pack, {bf16, bf16}, {f16x2}), "from f16 or f32, not bf16");
  says(fault_of(Opcode::math, {f64}, {f64}, MathFunction::fast_sin), "only in f32");
  says(fault_of(Opcode::math, {f32}, {f32}), "lacks its attributes");
  says(fault_of(Opcode::print, {i32}, {}, Text{"{} {}"}), "2 {} for 1 values");
}

TEST_CASE_METHOD(Fixture, "memory operations keep to what PTX has") {
  const MemoryAccess global{.space = Space::global};
  says(fault_of(Opcode::load, {u64}, {f32, f32, f32, f32}, global), "sound");
  says(fault_of(Opcode::load, {u64}, {f64, f64, f64, f64}, global), "at most 16 bytes");
  says(fault_of(Opcode::store, {u32, f32}, {}, global), "a global address is u64, not u32");
  says(fault_of(Opcode::load, {u32}, {f32}, MemoryAccess{.order = MemoryOrder::release}),
       "weak, relaxed or acquire");
  says(fault_of(Opcode::atomic, {u32, f32}, {f32}, Atomic{AtomicOp::bit_or}), "add, min and max");
  says(fault_of(Opcode::atomic, {u32, f32, f32}, {}, Atomic{}), "in global memory");
  says(fault_of(Opcode::atomic, {u64, f32, f32}, {}, Atomic{.access = global}), "sound");
  says(fault_of(Opcode::mbarrier_wait, {u32, u32}, {}, MemoryAccess{.space = Space::cluster}),
       "no wait");
  says(fault_of(r.effect(Opcode::barrier_sync, {r.number(16)})), "from 0 to 15, not 16");
  says(fault_of(r.effect(Opcode::barrier_sync, {r.number(1), r.number(48)})), "of 32, not 48");
}

TEST_CASE_METHOD(Fixture, "a missing feature is named with the target") {
  r.program.target = sm_80;
  says(fault_of(Opcode::wgmma_fence, {}, {}), "the feature 'wgmma', which sm_80 lacks");
  says(fault_of(Opcode::load, {u32}, {f32}, MemoryAccess{.space = Space::cluster}), "'clusters'");
  says(fault_of(Opcode::fence, {}, {},
                MemoryAccess{.order = MemoryOrder::acq_rel, .scope = MemoryScope::cluster}),
       "cluster scope needs");
  const auto fp8_mma = [&] {
    return fault_of(Opcode::mma_sync, {u32, u32, u32, u32, u32, u32, f32, f32, f32, f32},
                    {f32, f32, f32, f32}, MmaTypes{e4m3, e5m2});
  };
  says(fp8_mma(), "'fp8 mma.sync', which sm_80 lacks");
  r.program.target = sm_89.with(Feature::tma);
  says(fp8_mma(), "sound");
  add_map();
  says(fault_of(Opcode::tma_load, {u32, u32, i32, i32, u16}, {}, TensorCopy{.multicast = true}),
       "multicast needs");
}

TEST_CASE_METHOD(Fixture, "wgmma's shape, types and registers are checked") {
  const Registers acc{r.declare(f32, 64)};
  const auto mma = [&](const Wgmma& shape) {
    return fault_of(Opcode::wgmma, {u64, u64, boolean}, {}, shape);
  };
  says(mma({.n = 128, .accumulator = acc, .b_major = Major::mn}), "sound");
  says(mma({.n = 100, .accumulator = acc}), "multiple of 8 from 8 to 256, not 100");
  says(mma({.n = 136, .accumulator = acc}), "takes 68 elements");
  says(mma({.types = {f16, bf16}, .n = 8, .accumulator = acc}), "cannot multiply f16 by bf16");
  says(mma({.types = {i8, u8}, .n = 40, .accumulator = acc}), "multiple of 16, not 40");
  says(mma({.types = {i8, u8}, .n = 48, .accumulator = acc}), "accumulator is i32, not f32");
  says(mma({.types = {tf32, tf32}, .n = 8, .accumulator = acc, .a_major = Major::mn}), "K-major");
  says(fault_of(Opcode::set_registers, {}, {}, RegisterBudget{100}), "24 to 256, not 100");
}

TEST_CASE_METHOD(Fixture, "a TMA copy fits its tensor map") {
  says(fault_of(Opcode::tma_store, {u32, i32, i32}, {}, TensorCopy{}), "names no tensor map");
  add_map();
  says(fault_of(Opcode::tma_store, {u32, i32, i32}, {}, TensorCopy{}), "sound");
  says(fault_of(Opcode::tma_load, {u32, u32, i32}, {}, TensorCopy{}), "2 axes, but tma_load has 1");
  says(fault_of(Opcode::tma_load, {u32, u32, i32, i32}, {}, TensorCopy{.multicast = true}),
       "a multicast mask");
  says(fault_of(Opcode::tma_store, {u32, i32, i32}, {}, TensorCopy{.reduction = AtomicOp::bit_or}),
       "no such reduction on bf16");
}

TEST_CASE_METHOD(Fixture, "a tensor map keeps the driver's rules") {
  TensorMapRecipe& map = add_map();
  CHECK_NOTHROW(verify(r.program));
  map.box = {128, 128};
  refuses("256 bytes, more than its swizzle's 128");
  map.box = {4, 128};
  refuses("8 bytes, but TMA needs a multiple of 16");
  map.box = {64, 257};
  refuses("box is [64, 257]");
  map.byte_strides = {r.expression({.constant = 1733 * 4})};
  refuses("tensor map 'a': a pitch is 6932 bytes, but TMA needs a multiple of 16");
}

TEST_CASE_METHOD(Fixture, "what escapes its region is refused, naming both lines") {
  const ValueId condition = r.unknown("c", boolean);
  ValueId value{};
  VariableId variable{};
  at_line(3);
  SECTION("a value") {
    r.branch(condition, [&] { value = r.thread(); });
    at_line(9);
    r.show(value);
    refuses("kernel.cpp:9: a value made at kernel.cpp:3 is used after");
  }
  SECTION("a counter") {
    r.for_loop(r.number(0), r.number(4), r.number(1), [&](ValueId i) { value = i; });
    r.show(value);
    refuses("is used after its branch or loop");
  }
  SECTION("a variable") {
    r.branch(condition, [&] { variable = r.declare(f32); });
    at_line(9);
    r.read(variable, r.number(0));
    refuses("kernel.cpp:9: variable '', declared at kernel.cpp:3");
  }
  SECTION("a break") {
    r.loop([] {});
    r.branch(condition, [&] { r.effect(Opcode::break_loop); });
    refuses("kernel.cpp:3: break is outside any loop");
  }
}

TEST_CASE_METHOD(Fixture, "a kernel past a limit is refused with the numbers") {
  r.kernel().shared_buffers = {{.name = "a", .type = bf16, .bytes = 200000},
                               {.name = "b", .bytes = 32448, .offset = 200000}};
  CHECK_NOTHROW(verify(r.program));
  r.kernel().cluster_size = 3;
  refuses("4 blocks do not make whole clusters of 3");
  r.kernel().shared_buffers[1].bytes += 1;
  refuses("232449 bytes of shared memory, but a block on sm_90a has at most 232448");
  refuses("\n         0    200000  a (bf16)\n    200000     32449  b (u8)");
  r.program.target = sm_80;
  refuses("sm_80 lacks the feature 'clusters'");
  r.kernel().block_size = 1025;
  refuses("kernel 'k': a block has 1 to 1024 threads, not 1025");
  r.expression({.kind = ExpressionKind::extent});
  refuses("plan expression 1 names a missing");
}

TEST_CASE_METHOD(Fixture, "the printer shows the plan and the kernels") {
  r.argument({.name = "my x", .rank = 1, .access = Access::out});
  const ExpressionId extent = r.expression({.kind = ExpressionKind::extent});
  r.require(extent, ExpressionKind::less_equal, r.launch().blocks);
  r.program.plan.checks[0].message = "too \"long\"\n";
  const ValueId address = r.parameter(u64, r.expression({.kind = ExpressionKind::address}));
  r.branch(r.binary(Opcode::less, r.thread(), -1), [&] {
    at_line(7);
    r.effect(Opcode::store, {address, r.bits(f32, 1)}, MemoryAccess{.space = Space::global});
    r.location = LocationId::unknown;
  });
  const std::string expected = R"(program test for sm_90a
  argument "my x": out f32 rank 1
  $0 = "my x".extent(0) <= 4
  check $0 else "too \"long\"\x0a" []

kernel k: 4 blocks of 128 {
  parameter %0: u64 = "my x".address
  %1: i32 = thread_index
  %2: bool = less %1, -1
  branch %2 {
    store [global] %0, 1e-45:f32  // kernel.cpp:7
  }
}
)";
  CHECK(print(r.program, {.locations = true}) == expected);
}

}  // namespace cubist::ir
