// Counts, coverage, the synchronisation-only mode, and what is not modelled.
#include <algorithm>
#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <functional>
#include <optional>
#include <string>
#include <vector>

import cubist.testing.sim;

using namespace cubist;
using namespace cubist::testing;

namespace {

LineCounts counts_at(const Verdict& verdict, int line) {
  const auto found = std::ranges::find(
      verdict.lines, line, [](const LineCounts& counts) { return counts.lines[0].line; });
  REQUIRE(found != verdict.lines.end());
  return *found;
}

/// Runs `body` on float tensors of which no byte may be touched.
Verdict run_without_payloads(const std::function<void(Scope&, In<f32>, Out<f32>)>& body) {
  const auto kernel = [&](Scope& s, In<f32> from, Out<f32> to) {
    s.grid(64, 32);
    body(s, from, to);
  };
  const auto unmapped = [](u64 address) {
    return TensorView(std::bit_cast<void*>(address), DType::f32, {2048});
  };
  return simulate(expand(sm_90a, kernel), {.synchronisation_only = true, .clusters = {5, 63}},
                  unmapped(0x1000), unmapped(0x4000));
}

}  // namespace

TEST_CASE("bank conflicts are counted for each line") {
  std::vector<int> lines;
  const Run run = run_once([&](Scope& s, X, Y y) {
    s.grid(1, 32);
    auto tile = s.shared<i32>("tile", 32, 32);
    lines.push_back(next_line());
    tile(0, s.lane()) = 1;
    s.sync_warp();
    lines.push_back(next_line());
    tile(s.lane(), 0) = 2;
    s.sync_warp();
    lines.push_back(next_line());
    tile.store({s.lane() / 4, s.lane() % 4 * 8}, Line<i32, 4>{3});
    s.sync_warp();
    lines.push_back(next_line());
    const auto broadcast = tile(0, s.lane() / 16);
    y(0, s.lane()) = broadcast;
  });
  CHECK(counts_at(run.verdict, lines[0]).bank_conflicts == 0);
  CHECK(counts_at(run.verdict, lines[1]).bank_conflicts == 31);
  CHECK(counts_at(run.verdict, lines[2]).bank_conflicts == 4);
  CHECK(counts_at(run.verdict, lines[2]).shared_bytes == 512);
  CHECK(counts_at(run.verdict, lines[3]).bank_conflicts == 0);
}

TEST_CASE("sectors, bytes and MMA work are counted for each line") {
  int load = 0;
  int product = 0;
  int store = 0;
  const Kernel kernel = [&](Scope& s, X x, Y y) {
    s.grid(2, 32);
    load = next_line();
    const auto bits = cast<u32>(x(s.lane(), 0));
    product = next_line();
    const auto sums = mma_sync<i8>(Line<u32, 4>{bits}, Line<u32, 2>{1U}, Line<i32, 4>{0});
    store = next_line();
    y(s.block_index(), s.lane()) = sums[0];
  };
  const Verdict verdict = run_once(kernel).verdict;
  CHECK(counts_at(verdict, load).sectors_requested == 2 * 32);
  CHECK(counts_at(verdict, load).sectors_used == 2 * 4);
  CHECK(counts_at(verdict, product).multiply_adds == 2 * 16 * 8 * 32);
  CHECK(counts_at(verdict, store).sectors_requested == 2 * 4);
  CHECK(counts_at(verdict, store).global_bytes == 2 * 128);
  CHECK(counts_at(verdict, store).operations == 2);
  CHECK(describe(verdict.lines).find("modes.cpp:" + std::to_string(load)) != std::string::npos);
  CHECK(run_once(kernel, {.counts = false}).verdict.lines.empty());
}

TEST_CASE("the synchronisation-only mode touches no payload, and says what it covered") {
  const Verdict verdict = run_without_payloads([](Scope& s, In<f32> from, Out<f32> to) {
    auto halves = s.shared<f32>("halves", 32);
    halves(s.lane()) = from(s.global_index()) / 2;
    to(s.global_index()) = halves(s.lane());
  });
  CHECK(verdict.outcome == Outcome::clean);
  CHECK(verdict.coverage.clusters == 64);
  CHECK(verdict.coverage.clusters_run == 2);
  CHECK_FALSE(verdict.coverage.payloads);
  CHECK(describe(verdict).starts_with("clean: ran 2 of 64 clusters"));
}

TEST_CASE("the synchronisation-only mode still finds races and unwritten data") {
  const Verdict race = run_without_payloads(
      [](Scope& s, In<f32> from, Out<f32> to) { to(s.lane()) = from(s.global_index()); });
  REQUIRE(race.report);
  CHECK(race.report->hazard == Hazard::data_race);
  CHECK(race.report->site->block + race.report->other->block == 5 + 63);

  const Verdict unwritten = run_without_payloads([](Scope& s, In<f32> from, Out<f32> to) {
    auto buffer = s.shared<f32>("buffer", 32);
    s.if_(s.lane() != 9, [&] { buffer(s.lane()) = from(s.lane()); });
    to(s.global_index()) = buffer(s.lane());
  });
  REQUIRE(unwritten.report);
  CHECK(unwritten.report->element == std::vector<i64>{9});
}

TEST_CASE("a skipped value or block that matters makes the verdict incomplete") {
  const Verdict value = run_without_payloads([](Scope& s, In<f32> from, Out<f32> to) {
    s.if_(from(0) > 0, [&] { to(s.global_index()) = 1; });
  });
  CHECK(value.outcome == Outcome::incomplete);
  CHECK(describe(value).find("reached a branch") != std::string::npos);

  const Verdict block = run_without_payloads([](Scope& s, In<f32>, Out<f32>) {
    auto count = s.zeroed_workspace<i32>("count", 1);
    atomic_add(count.pointer(0), 1);
    s.while_([&] { return atomic_load(count.pointer(0)) < 64 * 32; }, [] {});
  });
  CHECK(block.outcome == Outcome::incomplete);
  CHECK(describe(block).find("not chosen") != std::string::npos);
}

TEST_CASE("choosing no cluster that exists proves nothing") {
  const Kernel kernel = [](Scope& s, X, Y) { s.grid(2, 32); };
  CHECK(run_once(kernel, {.clusters = {2}}).verdict.outcome == Outcome::incomplete);
  CHECK_THROWS_AS(run_once(kernel, {.clusters = {-1}}), InputError);
  CHECK_THROWS_AS(run_once(kernel, {.sm_count = 0}), InputError);
}

TEST_CASE("inline PTX runs by its meaning, and without one the verdict is incomplete") {
  const auto kernel = [](const InlinePtx<i32(i32)>& negate) -> Kernel {
    return [=](Scope& s, X, Y y) {
      s.grid(1, 32);
      y(0, s.lane()) = negate(s.lane());
    };
  };
  const std::string text = "neg.s32 %0, %1;";
  CHECK(run_clean(kernel({text, [](i32 value) { return -value; }})).at(0, 4) == -4);
  const Verdict verdict = run_once(kernel(InlinePtx<i32(i32)>{text})).verdict;
  CHECK(verdict.outcome == Outcome::incomplete);
  CHECK(verdict.coverage.gaps.at(0).find("modes.cpp") != std::string::npos);
}

TEST_CASE("what a kernel prints is in the verdict") {
  const Run run = run_once([](Scope& s, X, Y) {
    s.grid(1, 2);
    s.print("{} has {}%", s.lane() - 1, cast<f32>(s.lane()) / 4);
  });
  CHECK(run.verdict.printed == "-1 has 0%\n0 has 0.25%\n");
}

TEST_CASE("seeds give different schedules, and each replays") {
  const Kernel tickets = [](Scope& s, X, Y y) {
    s.grid(16, 32);
    s.if_(s.lane() == 0, [&] { y(1, s.block_index()) = atomic_add(y.pointer(0, 0), 1); });
  };
  CHECK((run_once(tickets, {.seed = 1}).y == run_once(tickets, {.seed = 1}).y));
  CHECK((run_once(tickets, {.seed = 1}).y != run_once(tickets, {.seed = 2}).y));
}
