#include <catch2/catch_test_macros.hpp>
#include <string>
#include <vector>

import cubist.test.recorder;

using namespace cubist;
using namespace cubist::ir;

TEST_CASE("exact operations on constants fold, and inexact ones stay") {
  Recorder r(128);
  const ValueId four = r.bits(DType::f32, to_bits(4.0F));
  r.show(r.binary(Opcode::remainder, r.number(-5), 3));
  r.show(r.value(Opcode::math, DType::f32, {four}, MathFunction::sqrt));
  r.show(r.value(Opcode::math, DType::f32, {four}, MathFunction::exp));
  r.show(r.binary(Opcode::multiply, r.value(Opcode::block_size, DType::i32),
                  r.value(Opcode::block_count, DType::i32)));
  r.show(r.value(Opcode::cluster_rank, DType::i32));
  CHECK(r.listing() == R"(
  print ["{}"] -2
  print ["{}"] 2:f32
  %0: f32 = math [exp] 4:f32
  print ["{}"] %0
  print ["{}"] 512
  print ["{}"] 0)");
}

TEST_CASE("integer identities apply, and float ones do not") {
  Recorder r(128);
  const ValueId x = r.unknown("x");
  const ValueId y = r.unknown("y", DType::f32);
  r.show(r.binary(Opcode::divide,
                  r.binary(Opcode::multiply, r.number(1), r.binary(Opcode::add, x, 0)), 1));
  r.show(r.binary(Opcode::subtract, r.binary(Opcode::add, r.number(3), x), 10));
  r.show(r.binary(Opcode::multiply, x, 0));
  r.show(r.convert(DType::i32, r.convert(DType::u64, x)));
  r.show(r.binary(Opcode::add, y, r.bits(DType::f32, 0)));
  r.show(r.binary(Opcode::equal, y, y));
  CHECK(r.listing() == R"(
  print ["{}"] %0.x
  %2: i32 = subtract %0.x, 7
  print ["{}"] %2
  print ["{}"] 0
  print ["{}"] %0.x
  %3: f32 = add %1.y, 0:f32
  print ["{}"] %3
  %4: bool = equal %1.y, %1.y
  print ["{}"] %4)");
}

TEST_CASE("conversions that lose something are kept") {
  Recorder r(128);
  r.show(r.convert(DType::i32, r.convert(DType::i8, r.unknown("x"))));
  r.show(r.convert(DType::f32, r.convert(DType::f16, r.unknown("y", DType::f32))));
  r.show(r.convert(DType::e5m2, r.convert(DType::f32, r.unknown("z", DType::e5m2))));
  CHECK(r.count(Opcode::convert) == 6);
}

TEST_CASE("pairs are packed straight from f32, and not repacked") {
  Recorder r(128);
  const ValueId low = r.convert(DType::bf16, r.unknown("a", DType::f32));
  const ValueId high = r.convert(DType::bf16, r.unknown("b", DType::f32));
  const ValueId pair = r.unknown("p", DType::f16x2);
  r.show(r.value(Opcode::pack, DType::bf16x2, {low, high}));
  r.show(r.value(Opcode::pack, DType::f16x2,
                 {r.value(Opcode::low_half, DType::f16, {pair}),
                  r.value(Opcode::high_half, DType::f16, {pair})}));
  CHECK(r.listing() == R"(
  %3: bf16x2 = pack %0.a, %1.b
  print ["{}"] %3
  print ["{}"] %2.p)");
}

TEST_CASE("signed division needs no signs only where its operands have none") {
  Recorder r(128);
  r.show(r.binary(Opcode::divide, r.thread(), 32));
  r.show(r.binary(Opcode::remainder, r.thread(), 32));
  r.show(r.binary(Opcode::divide, r.thread(), 3));
  r.show(r.binary(Opcode::divide, r.unknown("x"), 32));
  CHECK(r.listing() == R"(
  %1: i32 = thread_index
  %2: i32 = shift_right %1, 5
  print ["{}"] %2
  %3: i32 = bit_and %1, 31
  print ["{}"] %3
  %4: u32 = convert %1
  %5: u32 = divide %4, 3:u32
  %6: i32 = convert %5
  print ["{}"] %6
  %7: i32 = divide %0.x, 32
  print ["{}"] %7)");
}

TEST_CASE("equal values merge within a region, but not across the arms of a branch") {
  Recorder r(128);
  const ValueId x = r.unknown("x");
  const auto use = [&] { r.show(r.checked(r.binary(Opcode::multiply, x, x), r.number(9))); };
  r.branch(r.unknown("c", DType::boolean), use, use);
  use();
  r.branch(r.unknown("d", DType::boolean), use, use);
  CHECK(r.count(Opcode::multiply) == 3);
  CHECK(r.count(Opcode::checked_index) == 3);
}

TEST_CASE("a bounds check goes exactly when it cannot fail") {
  for (const int missing : {0, 1}) {
    const auto expect = [&](const auto& make_index, i64 extent) {
      Recorder r(128, 4);
      make_index(r, [&](ValueId i) { r.checked(i, r.number(extent - missing)); });
      CAPTURE(extent);
      CHECK(r.count(Opcode::checked_index) == missing);
    };
    expect(
        [](Recorder& r, auto check) {
          check(r.binary(Opcode::add,
                         r.binary(Opcode::multiply, r.value(Opcode::block_index, DType::i32), 128),
                         r.thread()));
        },
        512);
    expect([](Recorder& r, auto check) { check(r.binary(Opcode::bit_and, r.unknown("x"), 15)); },
           16);
    expect(
        [](Recorder& r, auto check) { r.for_loop(r.number(0), r.number(64), r.number(16), check); },
        49);
    expect(
        [](Recorder& r, auto check) {
          const ValueId early = r.binary(Opcode::multiply, r.thread(), 2);
          r.branch(r.binary(Opcode::less, r.thread(), 10), [&] { check(early); });
        },
        19);
    expect(
        [](Recorder& r, auto check) {
          const ValueId warp = r.binary(Opcode::divide, r.thread(), 32);
          check(r.value(Opcode::shuffle, DType::i32, {warp, r.number(0)}, ShuffleMode::index));
        },
        4);
  }
}

TEST_CASE("loop bounds, conditions and early exits prove checks against a dynamic extent") {
  Recorder r(128);
  const ValueId n = r.unknown("n");
  const ValueId i = r.thread();
  const auto check = [&](ValueId position) {
    r.checked(r.convert(DType::i64, position), r.convert(DType::i64, n));
  };
  int remaining = 0;
  SECTION("a loop") {
    r.for_loop(i, r.binary(Opcode::min, n, r.unknown("m")), r.number(128), check);
  }
  SECTION("a condition") {
    r.branch(
        r.binary(Opcode::bit_and, r.binary(Opcode::less, i, n), r.unknown("c", DType::boolean)),
        [&] { check(i); });
  }
  SECTION("an exit") {
    r.branch(r.binary(Opcode::less_equal, n, i), [&] { r.effect(Opcode::exit); });
    check(i);
  }
  SECTION("but not the other arm, nor what follows") {
    r.branch(r.binary(Opcode::less, i, n), [] {}, [&] { check(i); });
    check(i);
    remaining = 2;
  }
  SECTION("nor <=, nor an index that may be negative") {
    const ValueId x = r.unknown("x");
    r.branch(r.binary(Opcode::less_equal, i, n), [&] { check(i); });
    r.branch(r.binary(Opcode::less, x, n), [&] { check(x); });
    remaining = 2;
  }
  CHECK(r.count(Opcode::checked_index) == remaining);
}

TEST_CASE("a sum that may wrap is not taken to be positive") {
  Recorder r(128);
  const ValueId x = r.binary(Opcode::max, r.unknown("x"), 0);
  r.show(r.binary(Opcode::less, r.binary(Opcode::add, x, 1), 0));
  CHECK(r.count(Opcode::less) == 1);
}

TEST_CASE("a constant leaves a widened address, unless the narrow sum may wrap") {
  Recorder r(128);
  const ValueId base = r.unknown("base", DType::u64);
  for (const ValueId i : {r.thread(), r.unknown("x")}) {
    const ValueId element = r.convert(DType::u64, r.binary(Opcode::add, i, 3));
    const ValueId address = r.binary(Opcode::add, base, r.binary(Opcode::multiply, element, 4));
    r.effect(Opcode::store, {address, r.number(0)}, MemoryAccess{.space = Space::global});
  }
  CHECK(r.listing() == R"(
  %2: i32 = thread_index
  %3: u64 = convert %2
  %4: u64 = multiply %3, 4:u64
  %5: u64 = add %0.base, %4
  %6: u64 = add %5, 12:u64
  store [global] %6, 0
  %7: i32 = add %1.x, 3
  %8: u64 = convert %7
  %9: u64 = multiply %8, 4:u64
  %10: u64 = add %0.base, %9
  store [global] %10, 0)");
}

TEST_CASE("the launch's checks and its grid are facts") {
  Recorder r(128);
  r.argument({.name = "x", .rank = 2});
  const ExpressionId rows = r.expression({.kind = ExpressionKind::extent, .axis = 0});
  const ExpressionId columns = r.expression({.kind = ExpressionKind::extent, .axis = 1});
  r.launch().blocks = rows;
  const ValueId width = r.parameter(DType::i32, columns);
  r.checked(r.value(Opcode::block_index, DType::i32), width);
  r.show(r.binary(Opcode::less, width, 0));
  CHECK(r.count(Opcode::checked_index) == 1);
  CHECK(r.count(Opcode::less) == 1);

  r.require(rows, ExpressionKind::equal, columns);
  r.require(rows, ExpressionKind::less_equal, r.expression({.constant = 0x7FFF'FFFF}));
  CHECK(r.listing() == "\n  print [\"{}\"] false");
}

TEST_CASE("settled and empty control flow disappears, with what only it needed") {
  Recorder r(128);
  const ValueId n = r.unknown("n");
  const VariableId unread = r.declare(DType::i32);
  r.for_loop(r.number(0), n, r.number(1), [&](ValueId i) {
    r.write(unread, r.number(0), r.binary(Opcode::add, r.read(unread, r.number(0)), i));
  });
  r.for_loop(n, n, r.number(1), [&](ValueId i) { r.show(i); });
  r.value(Opcode::load, DType::f32, {r.unknown("address", DType::u32)}, MemoryAccess{});
  r.loop([&] {
    r.branch(r.binary(Opcode::less, r.thread(), 128), [&] { r.effect(Opcode::break_loop); });
    r.show(n);
  });
  r.loop([] {});
  CHECK(r.listing() == "\n  loop {\n    break_loop\n  }\n  loop {\n  }");
  const Program program = r.simplified();
  CHECK(program.plan.launches[0].parameters.empty());
  CHECK(program.kernels[0].variables.empty());
}

TEST_CASE("unused tensor maps go, and the rest are numbered by first use") {
  Recorder r(128);
  const ExpressionId size = r.expression({.constant = 64});
  for (const char* name : {"a", "b", "c"}) {
    r.launch().tensor_maps.push_back(
        {.name = name, .address = size, .extents = {size}, .box = {64}, .element_strides = {1}});
  }
  r.effect(Opcode::tensor_map_prefetch, {}, TensorCopy{.map = 2});
  r.effect(Opcode::tensor_map_prefetch, {}, TensorCopy{.map = 0});
  const Program program = r.simplified();
  const auto& maps = program.plan.launches[0].tensor_maps;
  REQUIRE(maps.size() == 2);
  CHECK(maps[0].name == "c");
  CHECK(maps[1].name == "a");
  CHECK(program.kernels[0].body[1].get<TensorCopy>().map == 1);
}

TEST_CASE("a chain of 100,000 operations needs no deep recursion") {
  Recorder r(128);
  const ValueId x = r.unknown("x");
  ValueId chain = x;
  ValueId count = x;
  for (int i = 0; i < 50'000; ++i) {
    chain = r.binary(i % 2 == 0 ? Opcode::multiply : Opcode::bit_xor, chain, x);
    count = r.binary(Opcode::add, count, 1);
  }
  r.show(r.binary(Opcode::less, chain, count));
  CHECK(r.simplified().kernels[0].body.size() == 50'003);
}
