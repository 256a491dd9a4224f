#include <catch2/catch_test_macros.hpp>
#include <string>
#include <utility>
#include <vector>

import cubist.test.recorder;

using namespace cubist;
using namespace cubist::ir;

namespace {

/// `x(i) * y(j)`, with either operand evaluated first.
std::string product_of_elements(bool left_first) {
  Recorder r(128);
  r.argument({.name = "x", .rank = 1});
  r.argument({.name = "y", .rank = 1});
  const auto element = [&](int argument) {
    const ValueId extent = r.parameter(
        DType::u64, r.expression({.kind = ExpressionKind::extent, .argument = argument}));
    const ValueId base = r.parameter(
        DType::u64, r.expression({.kind = ExpressionKind::address, .argument = argument}));
    const ValueId i = r.checked(r.convert(DType::u64, r.thread()), extent);
    return r.value(Opcode::load, DType::f32,
                   {r.binary(Opcode::add, base, r.binary(Opcode::multiply, i, 4))},
                   MemoryAccess{.space = Space::global});
  };
  const ValueId first = element(left_first ? 0 : 1);
  const ValueId second = element(left_first ? 1 : 0);
  const ValueId product = left_first ? r.binary(Opcode::multiply, first, second)
                                     : r.binary(Opcode::multiply, second, first);
  r.effect(Opcode::warp_sync);
  r.show(product);
  return print(r.simplified());
}

}  // namespace

TEST_CASE("the result does not depend on the order in which operands were evaluated") {
  CHECK(product_of_elements(true) == product_of_elements(false));
}

TEST_CASE("pure operations sink to their first use, but loads pass no effect") {
  Recorder r(128);
  const ValueId address = r.unknown("address", DType::u32);
  const ValueId old = r.value(Opcode::load, DType::i32, {address}, MemoryAccess{});
  const ValueId doubled = r.binary(Opcode::add, old, old);
  r.effect(Opcode::store, {address, r.number(0)}, MemoryAccess{});
  r.loop([&] { r.show(doubled); });
  CHECK(r.listing() == R"(
  %1: i32 = load [shared] %0.address
  store [shared] %0.address, 0
  %2: i32 = add %1, %1
  loop {
    print ["{}"] %2
  })");
}

TEST_CASE("a variable's read sinks only past writes to other elements") {
  Recorder r(128);
  const VariableId array = r.declare(DType::i32, 3);
  const std::vector reads{r.read(array, r.number(0)), r.read(array, r.number(1)),
                          r.read(array, r.number(2))};
  r.write(array, r.number(1), r.number(7));
  r.show(reads[0]);
  r.branch(r.unknown("c", DType::boolean), [&] { r.write(array, r.unknown("i"), r.number(8)); });
  r.show(reads[1]);
  r.show(reads[2]);
  CHECK(r.listing() == R"(
  declare [v0] 3 of i32
  %2: i32 = read_variable [v0] 1
  write_variable [v0] 1, 7
  %3: i32 = read_variable [v0] 0
  print ["{}"] %3
  %4: i32 = read_variable [v0] 2
  branch %0.c {
    write_variable [v0] %1.i, 8
  }
  print ["{}"] %2
  print ["{}"] %4)");
}

TEST_CASE("an accumulator that is read before its wait stays so, for the simulator to report") {
  Recorder r(128);
  const VariableId accumulator = r.declare(DType::f32, 4);
  const VariableId other = r.declare(DType::f32);
  const ValueId descriptor = r.number(0, DType::u64);
  r.effect(Opcode::wgmma, {descriptor, descriptor, r.number(0, DType::boolean)},
           Wgmma{.n = 8, .accumulator = {accumulator}});
  const ValueId unrelated = r.read(other, r.number(0));
  const ValueId early = r.read(accumulator, r.number(0));
  r.effect(Opcode::wgmma_wait, {}, GroupWait{});
  r.show(r.binary(Opcode::add, unrelated, early));
  CHECK(r.listing() == R"(
  declare [v0] 4 of f32
  declare [v1] 1 of f32
  wgmma [bf16 x bf16 n=8 d=v0+0 a=k-major b=k-major] 0:u64, 0:u64, false
  %0: f32 = read_variable [v0] 0
  wgmma_wait [pending=0]
  %1: f32 = read_variable [v1] 0
  %2: f32 = add %1, %0
  print ["{}"] %2)");
}
