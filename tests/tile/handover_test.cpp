// Rings that carry vectors and computed tiles, and what else passes between teams.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <functional>
#include <string>
#include <vector>

import cubist.inspect;
import cubist.tile_harness;

using namespace cubist;
using namespace cubist::testing;

namespace {

constexpr int steps = 6;

enum class Makers : u8 { one_team, teams_together, teams_in_turn, two_roles };

/// Sums `factors[i] * (2 * a[i]) * b[i]`. One role doubles `a`, and another multiplies.
void relay(Scope& s, Makers makers, In<f16, 3> a, In<f16, 3> b, In<f32, 3> factors,
           Out<f32, 2> out) {
  s.grid(1);
  const bool in_turn = makers == Makers::teams_in_turn;
  const int teams = in_turn || makers == Makers::teams_together ? 2 : 1;
  const int rows = makers == Makers::teams_together ? 64 : 128;
  const Ring right{s, 2, tile_of(b, 16, 8)};
  const Ring left{
      s, {.teams_fill_in_turn = in_turn}, TileSpec<f16>{128, 16}, TileSpec<f32>{128, 1}};
  const auto load = [&] {
    for (const auto step : s.range(steps)) {
      right.load(b.at(step, 0, 0));
      if (makers == Makers::two_roles) {
        left.fill([&](SlotLoads& slot, auto, auto to) { slot.load(to, factors.at(step, 0, 0)); });
      }
    }
  };
  const auto make = [&](const Value<i32>& team) {
    const Value<i32> row = rows == 64 ? team * 64 : Value<i32>{0};
    for (const auto step : in_turn ? s.range(team, steps, 2) : s.range(steps)) {
      const auto doubled = cast<f16>(cast<f32>(to_registers(a.at(step, row, 0), rows, 16)) * 2);
      if (makers == Makers::two_roles) {
        left.fill([&](SlotLoads&, auto to, auto) { copy(to, doubled); });
      } else {
        left.store(doubled, to_registers(factors.at(step, row, 0), rows, 1));
      }
    }
  };
  const auto multiply = [&] {
    auto total = accumulator(128, 8);
    right.consume(steps, [&](auto rhs) {
      const auto slot = left.acquire();
      const auto [lhs, column] = slot.tiles();
      const auto factor = to_registers(column);
      auto product = accumulator(128, 8);
      slot.release(mma_async(product, lhs, rhs));
      total += product * factor;
    });
    copy(out.at(0, 0), total);
  };
  roles(s, producer(load), consumers(teams, make), consumers(1, multiply));
}

int count_of(const std::string& text, const std::string& word) {
  int count = 0;
  for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
    ++count;
  }
  return count;
}

}  // namespace

TEST_CASE("computed tiles pass from one role to another", "[handover]") {
  const Makers makers =
      GENERATE(Makers::one_team, Makers::teams_together, Makers::teams_in_turn, Makers::two_roles);
  const Target target = GENERATE(sm_90a, sm_80);
  CAPTURE(makers, name_of(target));
  const Device device = test_device();
  const Tensor a = integers_on(device, DType::f16, {steps, 128, 16}, 1);
  const Tensor b = integers_on(device, DType::f16, {steps, 16, 8}, 2);
  const Tensor factors = integers_on(device, DType::f32, {steps, 128, 1}, 3);
  const Tensor out = zeros_on(device, DType::f32, {128, 8});
  run(device, expand(target, relay, makers, a, b, factors, out), a, b, factors, out);

  const std::vector<f64> lhs = values_on(device, a);
  const std::vector<f64> rhs = values_on(device, b);
  const std::vector<f64> scales = values_on(device, factors);
  std::vector<f64> expected(128 * 8);
  for (int i = 0; i < steps * 128 * 8; ++i) {
    for (int k = 0; k < 16; ++k) {
      expected[i % 1024] +=
          scales[i / 8] * 2 * lhs[i / 8 * 16 + k] * rhs[(i / 1024 * 16 + k) * 8 + i % 8];
    }
  }
  CHECK((values_on(device, out) == expected));
}

TEST_CASE("one slot takes a load, and a tile that is computed once it is free", "[handover]") {
  const auto kernel = [](Scope& s, In<f32, 3> x, Out<f32, 3> y) {
    s.grid(1);
    const Ring ring{s, 2, tile_of(x, 64, 16), tile_of(x, 64, 16)};
    const auto make = [&] {
      for (const auto step : s.range(steps)) {
        ring.fill([&](SlotLoads& slot, auto loaded, auto computed) {
          slot.load(loaded, x.at(step, 0, 0));
          copy(computed, to_registers(x.at(step, 0, 0), 64, 16) * 2);
        });
      }
    };
    const auto use = [&] {
      ring.consume(steps, [&](auto step, auto loaded, auto computed) {
        copy(y.at(step, 0, 0), to_registers(computed) - to_registers(loaded));
      });
    };
    roles(s, consumers(1, use), consumers(1, make));
  };
  const Device device = test_device();
  const Tensor x = integers_on(device, DType::f32, {steps, 64, 16}, 1, 100);
  const Tensor y = zeros_on(device, DType::f32, {steps, 64, 16});
  run_on(device, GENERATE(sm_90a, sm_80), kernel, x, y);
  CHECK((values_on(device, y) == values_on(device, x)));
}

TEST_CASE("a token's wait leaves in flight the products that surely came after it", "[handover]") {
  const auto kernel = [](Scope& s, In<i32> flag, In<f16, 2> x, Out<f32, 3> y) {
    s.grid(1, 128);
    const SharedTile tile{s, "tile", tile_of(x, 64, 64)};
    copy(tile, x.at(0, 0));
    auto first = accumulator(64, 64);
    auto second = accumulator(64, 64);
    const MmaToken token = mma_async(first, tile, tile);
    mma_async(second, tile, tile);
    s.if_(flag(0) != 0, [&] { mma_async(second, tile, tile); });
    mma_wait(token);
    copy(y.at(0, 0, 0), first);
    mma_wait();
    copy(y.at(1, 0, 0), second);
  };
  const Device device = test_device();
  const Tensor flag = device.upload(std::vector{0});
  const Tensor x = integers_on(device, DType::f16, {64, 64}, 1);
  const Tensor y = zeros_on(device, DType::f32, {2, 64, 64});
  const Program program = expand(sm_90a, kernel, flag, x, y);
  run(device, program, flag, x, y);
  const std::vector<f64> square = product_of(values_on(device, x), values_on(device, x), 64);
  CHECK((values_on(device, y.slice(0, 0, 1)) == square));
  CHECK((values_on(device, y.slice(0, 1, 1)) == square));
  CHECK(count_of(cuda_source(program), "wgmma_wait<1>") == 1);
}

TEST_CASE("a role's teams meet at a barrier, and take turns", "[handover]") {
  const auto kernel = [](Scope& s, int teams, Out<i32, 2> tickets, Out<i32> totals) {
    s.grid(1);
    const auto next = s.shared<i32>("next", 1);
    const auto count = [&](const Value<i32>& team) {
      s.if_(team == teams - 1, [&] { in_leader([&] { next(0) = 0; }); });
      sync_role();
      for (const auto round : s.range(steps)) {
        take_turn();
        in_leader([&] {
          tickets(round, team) = next(0);
          next(0) += 1;
        });
        pass_turn();
      }
      sync_role();
      in_leader([&] { totals(team) = next(0); });
    };
    roles(s, producer([] {}), consumers(teams, count).with_warps(2));
  };
  const int teams = GENERATE(1, 2, 3);
  const Device device = test_device();
  const Tensor tickets = zeros_on(device, DType::i32, {steps, teams});
  const Tensor totals = zeros_on(device, DType::i32, {teams});
  run(device, expand(sm_90a, kernel, teams, tickets, totals), tickets, totals);
  const std::vector<i32> drawn = device.download<i32>(tickets);
  for (int i = 0; i < steps * teams; ++i) {
    CHECK(drawn[i] == i);
  }
  CHECK(device.download<i32>(totals) == std::vector(teams, steps * teams));
}

TEST_CASE("a register operand outlasts another's products, from slot to slot", "[handover]") {
  const auto kernel = [](Scope& s, In<f16, 3> x, Out<f32, 2> y) {
    s.grid(1);
    const Ring first{s, 2, tile_of(x, 64, 64)};
    const Ring second{s, 2, tile_of(x, 64, 64)};
    const auto load = [&] {
      for (const auto step : s.range(steps)) {
        first.load(x.at(step, 0, 0));
        second.load(x.at(step, 0, 0));
      }
    };
    const auto multiply = [&] {
      const auto kept = to_registers(x.at(0, 0, 0), 64, 64);
      auto sum = accumulator(64, 64);
      first.consume(steps, [&](auto left) {
        const auto product = dot(kept, left);
        second.consume(1, [&](auto right) { mma(sum, cast<f16>(product), right); });
      });
      copy(y.at(0, 0), sum);
    };
    roles(s, producer(load), consumers(1, multiply));
  };
  const Device device = test_device();
  const Tensor x = integers_on(device, DType::f16, {steps, 64, 64}, 1);
  const Tensor y = zeros_on(device, DType::f32, {64, 64});
  run_on(device, sm_90a, kernel, x, y);

  std::vector<f64> expected(64 * 64);
  for (int step = 0; step < steps; ++step) {
    const std::vector<f64> factor = values_on(device, x.slice(0, step, 1));
    const std::vector<f64> term =
        product_of(product_of(values_on(device, x.slice(0, 0, 1)), factor, 64), factor, 64);
    std::ranges::transform(expected, term, expected.begin(), std::plus{});
  }
  CHECK((values_on(device, y) == expected));
}

TEST_CASE("a wgmma's variable from before a loop outlasts another's products", "[handover]") {
  const auto kernel = [](Scope& s, In<f16> x, Out<f32, 2> y) {
    s.grid(1, 128);
    const auto t = s.thread_index();
    const auto ones = s.shared<f16>("ones", 128);
    const MBarrier fresh = s.mbarrier("fresh", 1);
    const auto numbers = s.shared<u32>("numbers", 32, 4);
    ones(t) = x(1);
    numbers(t / 4, t % 4) = cast<u32>(bit_cast<u16>(x(t / 4 % 16).read())) * 0x10001U;
    proxy_fence();
    s.sync_block();
    const MatrixDescriptor b = matrix_descriptor(ones.pointer(0), {.leading_bytes = 128});
    Var first = Line<f32, 4>{0};
    Var second = Line<f32, 4>{0};
    Var kept = numbers.load<4>({1, 0});
    const auto multiply = [&](Var<Line<f32, 4>>& sum, Var<Line<u32, 4>>& a) {
      wgmma_fence();
      wgmma<f16>(sum, a, b);
      wgmma_commit();
      wgmma_wait();
    };
    for (const auto step : s.range(16)) {
      multiply(first, kept);
      fresh.wait(1);  // a loop between the two
      Var other = numbers.load<4>({step, 0});
      multiply(second, other);
    }
    y(0, t) = first.read()[0];
    y(1, t) = second.read()[0];
  };
  std::vector<f16> counts;
  counts.reserve(16);
  for (int i = 0; i < 16; ++i) {
    counts.push_back(from_bits<f16>(encode(DType::f16, i)));
  }
  const Device device = test_device();
  const Tensor x = device.upload(counts);
  const Tensor y = zeros_on(device, DType::f32, {2, 128});
  const Program program = expand(sm_90a, kernel, x, y);
  run(device, program, x, y);
  CHECK((values_on(device, y.slice(0, 0, 1)) == std::vector<f64>(128, 16 * 16)));
  CHECK((values_on(device, y.slice(0, 1, 1)) == std::vector<f64>(128, 16 * 120)));
  CHECK(count_of(cuda_source(program), "= copy_register<") == 4);
}
