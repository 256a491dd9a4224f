#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <string>
#include <vector>

import cubist.tile_harness;

using namespace cubist;

namespace {

constexpr int depth = 96;
constexpr int width = 32;

/// Each job, from device memory, is (first row, end row, expert, steps of 16). Its rows of `x` are
/// gathered through `order`, and its weights come by TMA into the same slot.
void grouped_gemm(Scope& s, In<i32> job_count, In<i32, 2> jobs, In<i32> order, In<f16, 2> x,
                  TmaIn<f16, 3> weights, Out<f32, 2> out) {
  persistent_grid(s);
  const Ring ring{s, 3, tile_of(x, 64, 16), tile_of(weights, 16, width)};
  const auto load = [&] {
    for (const auto job : persistent_range(s, job_count(0))) {
      for (const auto step : s.range(jobs(job, 3))) {
        const auto rows = x.at(jobs(job, 0), step * 16).rows_below(jobs(job, 1));
        ring.load(rows.rows_through([=](const Value<i32>& row) { return order(row); }),
                  weights.at(jobs(job, 2), step * 16, 0));
      }
    }
  };
  const auto multiply = [&] {
    for (const auto job : persistent_range(s, job_count(0))) {
      auto sum = accumulator(64, width);
      ring.consume(jobs(job, 3), [&](auto lhs, auto rhs) { mma_async(sum, lhs, rhs); });
      copy(out.at(jobs(job, 0), 0).rows_below(jobs(job, 1)), sum);
    }
  };
  roles(s, producer(load), consumers(1, multiply));
}

/// Adds up blocks of 64 rows, each made of four pages. Two teams take the blocks in turn.
void paged_sum(Scope& s, In<i32> page_table, TmaIn<f32, 3> pages, Out<f32, 3> sums) {
  s.grid(1);
  const Size blocks = page_table.extent(0) / 4;
  const Ring ring{s, {.depth = 2, .teams_take_turns = true}, tile_of(pages, 64, 8)};
  const auto load = [&] {
    for (const auto block : s.range(blocks)) {
      ring.fill([&](SlotLoads& slot, const SharedTile<f32>& tile) {
        for (int page = 0; page < 4; ++page) {
          slot.load(tile.rows(page * 16, 16), pages.at(page_table(block * 4 + page), 0, 0));
        }
      });
    }
  };
  const auto add = [&](const Value<i32>& team) {
    auto sum = accumulator(64, 8);
    for ([[maybe_unused]] const auto block : s.range(team, blocks, 2)) {
      const auto slot = ring.acquire();
      sum += to_registers(slot.tile());
      slot.release();
    }
    copy(sums.at(team, 0, 0), sum);
  };
  roles(s, producer(load).with_warps(1), consumers(2, add));
}

/// Run `r` multiplies steps `starts(r)` to `starts(r + 1)`, leaving out those that are not
/// `wanted`.
void runs_in_turn(Scope& s, int teams, bool branches, In<i32> starts, In<i32> wanted, In<f16, 2> a,
                  In<f16, 2> b, Out<f32, 3> sums) {
  s.grid(1);
  const Ring ring{s, {.depth = 2, .teams_take_turns = true}, tile_of(a, 64, 16), tile_of(b, 16, 8)};
  const auto load = [&] {
    for (const auto step : s.range(wanted.extent(0))) {
      ring.load(a.at(0, step * 16), b.at(step * 16, 0));
    }
  };
  const auto multiply = [&](const Value<i32>& team) {
    for (const auto run : s.range(team, sums.extent(0), teams)) {
      auto sum = accumulator(64, 8);
      const Value<i32> first = starts(run);
      ring.consume(starts(run + 1) - first, [&](auto step, auto lhs, auto rhs) {
        s.if_(branches ? wanted(first + step) != 0 : Value<bool>{true},
              [&] { mma_async(sum, lhs, rhs); });
      });
      copy(sums.at(run, 0, 0), sum);
    }
  };
  roles(s, producer(load), consumers(teams, multiply));
}

void check_runs(const Target& target, int teams, bool branches) {
  CAPTURE(name_of(target), teams);
  // Runs of 5, 0, 1, 7, 0, 0 and 3 steps, through a ring of 2.
  const std::vector<i32> starts{0, 5, 5, 6, 13, 13, 13, 16};
  const std::vector<i32> wanted{1, 0, 0, 1, 0, 0, 1, 1, 0, 1, 0, 1, 1, 0, 1, 0};
  const Device device = testing::test_device();
  const Tensor a = testing::integers_on(device, DType::f16, {64, 256}, 1);
  const Tensor b = testing::integers_on(device, DType::f16, {256, 8}, 2);
  const Tensor sums = device.allocate(DType::f32, {7, 64, 8});
  const Tensor first_steps = device.upload(starts);
  const Tensor flags = device.upload(wanted);
  testing::run(device,
               expand(target, runs_in_turn, teams, branches, first_steps, flags, a, b, sums),
               first_steps, flags, a, b, sums);

  const std::vector<f64> lhs = testing::values_on(device, a);
  const std::vector<f64> rhs = testing::values_on(device, b);
  std::vector<f64> expected(7 * 64 * 8);
  for (int i = 0; i < 7 * 64 * 8; ++i) {
    for (int k = starts[i / 512] * 16; k < starts[i / 512 + 1] * 16; ++k) {
      if (!branches || wanted[k / 16] != 0) {
        expected[i] += lhs[i / 8 % 64 * 256 + k] * rhs[k * 8 + i % 8];
      }
    }
  }
  CHECK((testing::values_on(device, sums) == expected));
}

}  // namespace

TEST_CASE("a ring mixes gathered rows with TMA, on trip counts and limits from device memory") {
  const std::vector<i32> jobs{0,  64,  0, 6, 64,  70,  0, 6, 70,  70,  1, 6,
                              70, 100, 2, 0, 100, 150, 1, 5, 150, 151, 2, 1};
  std::vector<i32> order(151);
  for (int row = 0; row < 151; ++row) {
    order[row] = row * 37 % 90;
  }
  const Device device = testing::test_device({.sm_count = 2});
  const Tensor x = testing::integers_on(device, DType::f16, {90, depth}, 1);
  const Tensor weights = testing::integers_on(device, DType::f16, {3, depth, width}, 2);
  const Tensor out = device.upload(std::vector(160 * width, -1.0F), {160, width});
  testing::run_on(device, GENERATE(sm_90a, sm_80), grouped_gemm, device.upload(std::vector{6}),
                  device.upload(jobs, {6, 4}), device.upload(order), x, weights, out);

  const std::vector<f64> inputs = testing::values_on(device, x);
  const std::vector<f64> experts = testing::values_on(device, weights);
  std::vector<f64> expected(160 * width, -1);
  for (auto job = jobs.begin(); job != jobs.end(); job += 4) {
    for (int i = job[0] * width; i < job[1] * width; ++i) {
      expected[i] = 0;
      for (int k = 0; k < job[3] * 16; ++k) {
        expected[i] += inputs[order[i / width] * depth + k] *
                       experts[(job[2] * depth + k) * width + i % width];
      }
    }
  }
  CHECK((testing::values_on(device, out) == expected));
}

TEST_CASE("a slot is made of pages, and teams take turns with acquire and release") {
  std::vector<i32> table(7 * 4);
  for (int i = 0; i < 7 * 4; ++i) {
    table[i] = i * 5 % 9;
  }
  const Device device = testing::test_device();
  const Tensor pages = testing::integers_on(device, DType::f32, {9, 16, 8}, 1, 100);
  const Tensor sums = device.allocate(DType::f32, {2, 64, 8});
  testing::run_on(device, GENERATE(sm_90a, sm_80), paged_sum, device.upload(table), pages, sums);

  const std::vector<f64> values = testing::values_on(device, pages);
  std::vector<f64> expected(2 * 64 * 8);
  for (int i = 0; i < 7 * 64 * 8; ++i) {
    expected[i % (2 * 64 * 8)] += values[table[i / 128] * 128 + i % 128];
  }
  CHECK((testing::values_on(device, sums) == expected));
}

TEST_CASE("teams take turns of unequal length, some empty and some longer than the ring") {
  check_runs(GENERATE(sm_90a, sm_80), GENERATE(2, 3), false);
}

TEST_CASE("a slot is not released before an MMA in a branch has read it") {
  check_runs(sm_90a, GENERATE(1, 2), true);
}
