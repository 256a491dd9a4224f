// What a GPU takes on trust, the simulator checks.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <optional>
#include <string>
#include <vector>

import cubist.inspect;
import cubist.tile_harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

void check_report(const Verdict& verdict, Hazard hazard, int line, const std::string& words) {
  INFO(describe(verdict));
  REQUIRE(verdict.report);
  CHECK(verdict.report->hazard == hazard);
  CHECK(verdict.report->site->lines.front().line == line);
  CHECK_THAT(verdict.report->message, ContainsSubstring(words));
}

Tensor numbers(const std::vector<i32>& values) {
  return Device::simulator().upload(values);
}

}  // namespace

TEST_CASE("a part of a shared tile at a staged position must fit", "[promises]") {
  enum class Cut : u8 { rows, columns, rows_of_rows, rows_of_slot };
  const Cut cut = GENERATE(Cut::rows, Cut::columns, Cut::rows_of_rows, Cut::rows_of_slot);
  int line = 0;
  const auto kernel = [&](Scope& s, In<i32> at, In<f16, 2> x, Out<f16, 2> y) {
    s.grid(1, 128);
    const Ring ring{s, 2, tile_of(x, 192, 128)};
    const SharedTile own{s, "own", tile_of(x, 192, 128)};
    ring.load(x.at(0, 0));
    copy(own, x.at(0, 0));
    const auto slot = ring.acquire();
    const auto whole = cut == Cut::rows_of_slot ? slot.tile() : own;
    const auto tile = cut == Cut::rows_of_rows ? whole.rows(0, 128) : whole;
    const Value<i32> first = at(0) * 64;
    line = __LINE__ + 1;
    const auto part = cut == Cut::columns ? tile.columns(first, 64) : tile.rows(first, 64);
    copy(y.at(0, 0), part.rows(0, 64).columns(0, 64));
  };
  const Device device = Device::simulator();
  const Tensor x = integers_on(device, DType::f16, {192, 128}, 1);
  const Tensor y = zeros_on(device, DType::f16, {64, 64});
  const int last = cut == Cut::columns || cut == Cut::rows_of_rows ? 1 : 2;

  REQUIRE(verdict_of(kernel, numbers({last}), x, y).outcome == Outcome::clean);
  const int axis = cut == Cut::columns ? 1 : 0;
  CHECK(values_on(device, y) ==
        values_on(device, x.slice(axis, last * 64, 64).slice(1 - axis, 0, 64)));
  for (const int beyond : {last + 1, -1}) {
    const Verdict verdict = verdict_of(kernel, numbers({beyond}), x, y);
    check_report(verdict, Hazard::out_of_bounds, line,
                 "a part of 64 from " + std::to_string(beyond * 64));
  }
}

TEST_CASE("assume_multiple_of is checked, whatever becomes of its value", "[promises]") {
  enum class Use : u8 { at_once, merged, in_a_branch, from_a_variable };
  const Use use = GENERATE(Use::at_once, Use::merged, Use::in_a_branch, Use::from_a_variable);
  const int factor = GENERATE(8, 6);
  int line = 0;
  const auto kernel = [&](Scope& s, bool promises, In<i32> x, Out<i32> y) {
    s.grid(1, 1);
    const Var<i32> held = x(0) + 1;
    const Value<i32> number = use == Use::from_a_variable ? held.read() : x(0) + 1;
    const auto promised = [&] {
      at_expansion(line) = __LINE__ + 1;
      return promises ? number.assume_multiple_of(factor) : number;
    };
    if (use == Use::at_once || use == Use::merged) {
      y(0) = use == Use::at_once ? promised() : promised() + 16;
      return;
    }
    s.if_(x(1) > 0, [&] {
      static_cast<void>(promised());
      y(1) = 1;
    });
    y(0) = number;
  };
  const ExpandOptions options{.name = "promiser", .simplify = GENERATE(true, false)};
  const Program program = expand(options, kernel, true);
  const Tensor y = numbers({0, 0});
  CHECK(simulate(program, {}, numbers({-25, 1}), y).outcome == Outcome::clean);
  CHECK(Device::simulator().download<i32>(y)[0] == (use == Use::merged ? -8 : -24));
  check_report(simulate(program, {}, numbers({3, 1}), y), Hazard::misaligned, line, "is given 4");
  if (use == Use::in_a_branch) {
    CHECK(simulate(program, {}, numbers({3, 0}), y).outcome == Outcome::clean);
  }
  if (options.simplify) {
    CHECK(cuda_source(program) == cuda_source(expand(options, kernel, false)));
  }
}

TEST_CASE("a promise keeps no load and no argument alive", "[promises]") {
  const auto kernel = [](Scope& s, bool promises, In<i32> x, Value<i32> n, Out<i32> y) {
    s.grid(1, 1);
    if (promises) {
      static_cast<void>((x.unchecked()(0) + n).assume_multiple_of(8));
    }
    y(0) = 1;
  };
  CHECK(cuda_source(expand(sm_90a, kernel, true)) == cuda_source(expand(sm_90a, kernel, false)));
}

TEST_CASE("a promise about an argument, made before any kernel, holds for all", "[promises]") {
  const auto kernel = [](Scope& s, Value<i32> n, Out<i32> y) {
    const Value<i32> even = n.assume_multiple_of(2);
    s.kernel("only", [&] {
      s.grid(1, 1);
      y(0) = even;
    });
  };
  const Device device = test_device();
  const Executable store = compile(device, kernel);
  const Tensor y = zeros_on(device, DType::i32, {1});
  store(6, y);
  CHECK(device.download<i32>(y)[0] == 6);
  CHECK_THROWS_WITH(store(7, y), ContainsSubstring("assume_multiple_of(2) is given 7"));
}

TEST_CASE("a FastDivisor's dividend is not negative", "[promises]") {
  int line = 0;
  const auto kernel = [&](Scope& s, In<i32> x, Out<i32> y) {
    s.grid(1, 1);
    line = __LINE__ + 1;
    y(0) = FastDivisor{3}.divide(x(0)).quotient;
  };
  CHECK(verdict_of(kernel, numbers({0}), numbers({0})).outcome == Outcome::clean);
  const Verdict verdict = verdict_of(kernel, numbers({-7}), numbers({0}));
  check_report(verdict, Hazard::out_of_bounds, line, "dividend -7");
}

TEST_CASE("the blocks of a multicast load the same tile at each step", "[promises]") {
  enum class Slip : u8 { none, all_miss_the_tensor, row, column, plane, tensor, order };
  const Slip slip = GENERATE(Slip::none, Slip::all_miss_the_tensor, Slip::row, Slip::column,
                             Slip::plane, Slip::tensor, Slip::order);
  const int width = GENERATE(64, 128);  // shared out by rows, and by slabs
  const bool fills = GENERATE(false, true);
  const int planes = slip == Slip::plane ? 2 : 1;
  const auto kernel = [&](Scope& s, In<f16, 3> x, In<f16, 3> other, Out<f16, 3> y) {
    s.grid(4, 128);
    s.set_cluster_size(4);
    const Ring ring{s, 2, tile_of(x, 64, width).multicast({.blocks = 2, .rank_step = 2})};
    // Ranks 0 and 2 share one tile, and ranks 1 and 3 another. Rank 3 slips.
    const Value<bool> is_last = s.cluster_rank() == 3;
    const auto off = [&](Slip kind) { return slip == kind ? cast<i32>(is_last) : Value<i32>{0}; };
    for (const auto step : s.range(4)) {
      const auto load = [&](const In<f16, 3>& from) {
        const Value<i32> row = (step ^ off(Slip::order)) * 64 + off(Slip::row) * (step / 3);
        const Value<i32> column = s.cluster_rank() % 2 * width + off(Slip::column) * 8;
        const Value<i32> plane = off(Slip::plane) + (slip == Slip::all_miss_the_tensor ? 1 : 0);
        if (!fills) {
          ring.load(from.at(plane, row, column));
          return;
        }
        ring.fill([&](SlotLoads& slot, const SharedTile<f16>& tile) {
          slot.load(tile.rows(0, 32), from.at(plane, row, column));
          slot.load(tile.rows(32, 32), from.at(plane, row + 32, column));
        });
      };
      s.if_(is_last, [&] { load(slip == Slip::tensor ? other : x); }, [&] { load(x); });
      ring.consume(1, [&](auto tile) { copy(y.at(s.block_index(), step * 64, 0), tile); });
    }
  };
  const Device device = Device::simulator();
  const Tensor x = integers_on(device, DType::f16, {planes, 256, 2 * width}, 1);
  const Tensor other = integers_on(device, DType::f16, {planes, 256, 2 * width}, 2);
  const Tensor y = zeros_on(device, DType::f16, {4, 256, width});
  const Verdict verdict = verdict_of(kernel, x, other, y);
  INFO(describe(verdict));
  if (slip == Slip::none || slip == Slip::all_miss_the_tensor) {
    REQUIRE(verdict.outcome == Outcome::clean);
    CHECK(values_on(device, y.select(0, 3)) == (slip == Slip::none
                                                    ? values_on(device, x.slice(2, width, width))
                                                    : std::vector<f64>(y.size() / 4)));
    return;
  }
  REQUIRE(verdict.report);
  CHECK(verdict.report->hazard == Hazard::invalid_operand);
  CHECK(verdict.report->site->block + verdict.report->other->block == 1 + 3);
  CHECK_THAT(verdict.report->message, ContainsSubstring("multicast() promises"));
}

TEST_CASE("a tensor map refuses an element stride on its last axis", "[promises]") {
  const auto kernel = [](Scope& s, In<f16, 2> x) {
    s.grid(1, 1);
    const TensorMap map{x, {8, 32}, {.element_strides = {1, 2}}};
  };
  CHECK_THROWS_WITH(expand(sm_90a, kernel, shape(8, 64)),
                    ContainsSubstring("promises_test.cpp") && ContainsSubstring("last axis"));
}

TEST_CASE("every thread of a team gets to each tile operation", "[promises]") {
  enum class Who : u8 { one_team, one_warp, half_of_each_warp, each_warp_in_its_own_trip };
  const Who who = GENERATE(Who::one_team, Who::one_warp, Who::half_of_each_warp,
                           Who::each_warp_in_its_own_trip);
  int line = 0;
  const auto kernel = [&](Scope& s, Out<f32, 2> y) {
    s.grid(1);
    const auto store = [&](const Value<i32>& team) {
      for (const auto trip : s.range(4)) {
        const std::vector<Value<bool>> takes_part{team == 1, s.warp() == 5, s.lane() < 16,
                                                  s.warp() == trip + 4};
        at_expansion(line) = __LINE__ + 2;
        s.if_(takes_part[static_cast<int>(who)],
              [&] { copy(y.at(team * 4 + trip, 0), RegisterTile<f32>::filled(1, 512, 1)); });
      }
    };
    roles(s, producer([] {}), consumers(2, store));
  };
  const Verdict verdict = verdict_of(kernel, zeros_on(Device::simulator(), DType::f32, {8, 512}));
  if (who == Who::one_team) {
    CHECK(verdict.outcome == Outcome::clean);
  } else {
    check_report(verdict, Hazard::divergence, line, "only some threads of the team");
  }
}
