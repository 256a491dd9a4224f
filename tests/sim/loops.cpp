// Loops that cannot end, and loops that are merely long.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>
#include <optional>
#include <string>
#include <vector>

import cubist.testing.sim;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

/// Several times the steps after which a loop that only repeats itself is reported.
constexpr int many_trips = 60'000;

/// The report must come long before any limit on steps.
Report report_soon(const Kernel& kernel) {
  const Verdict verdict = run_once(kernel).verdict;
  REQUIRE(verdict.report);
  CHECK(verdict.coverage.steps < 1'000'000);
  return *verdict.report;
}

Run run_long(const Kernel& kernel) {
  Run run = run_once(kernel);
  INFO(describe(run.verdict));
  REQUIRE(run.verdict.outcome == Outcome::clean);
  CHECK(run.verdict.coverage.steps > 400'000);
  return run;
}

}  // namespace

TEST_CASE("a spin that cannot end is reported however it counts its polls") {
  using Count = std::function<void(Scope&, Y, Var<i32>&)>;
  const std::vector<Count> counts{
      [](Scope&, Y, Var<i32>& polls) { polls += 1; },
      [](Scope& s, Y y, Var<i32>&) { y(s.block_index(), s.thread_index()) += 1; },
      [](Scope&, Y y, Var<i32>&) { atomic_add(y.pointer(9, 0), 1); },
      [](Scope& s, Y, Var<i32>& polls) {
        for (const auto i : s.range(polls % 7 + 1)) {
          polls += i + 1;
        }
      },
      [](Scope& s, Y, Var<i32>& polls) {
        polls += 1;
        Var<i32> delay = polls % 13;
        s.while_([&] { return delay > 0; }, [&] { delay -= 1; });
      }};
  for (const Count& count : counts) {
    const Report report = report_soon([&](Scope& s, X, Y y) {
      s.grid(2, 64);
      const auto flag = s.zeroed_workspace<i32>("flag", 1);
      Var<i32> polls = 0;
      s.while_([&] { return atomic_load(flag.pointer(0)) == 0; }, [&] { count(s, y, polls); });
      y(s.block_index(), s.thread_index()) = polls;
    });
    CHECK(report.hazard == Hazard::deadlock);
    CHECK(report.buffer == "flag");
  }
}

TEST_CASE("a spin over several flags is reported, unless one of them is ever raised") {
  const auto kernel = [](bool raises) -> Kernel {
    return [=](Scope& s, X, Y y) {
      s.grid(2, 1);
      const auto flags = s.zeroed_workspace<i32>("flags", 50);
      s.if_(s.block_index() == 1, [&] {
        for (const auto i : s.range(raises ? many_trips : 1)) {
          atomic_store(flags.pointer(49), cast<i32>(i == many_trips - 1));
        }
        s.return_();
      });
      Var<i32> next = 0;
      s.while_([&] { return atomic_load(flags.pointer(next)) == 0; },
               [&] { next = (next + 1) % 50; });
      y(0, 0) = next;
    };
  };
  CHECK(report_soon(kernel(false)).hazard == Hazard::deadlock);
  const Run run = run_once(kernel(true));
  CHECK(run.verdict.outcome == Outcome::clean);
  CHECK(run.at(0, 0) == 49);
}

TEST_CASE("a spin of a whole block, through a barrier, is reported") {
  const Report report = report_soon([](Scope& s, X, Y y) {
    s.grid(1, 64);
    const auto flag = s.zeroed_workspace<i32>("flag", 1);
    const auto seen = s.shared<i32>("seen", 1);
    Var<i32> polls = 0;
    s.loop([&] {
      s.if_(s.thread_index() == 0, [&] { seen(0) = atomic_load(flag.pointer(0)); });
      s.sync_block();
      s.if_(seen(0) != 0, [&] { s.break_(); });
      polls += 1;
      s.sync_block();
    });
    y(0, s.thread_index()) = polls;
  });
  CHECK(report.hazard == Hazard::deadlock);
  CHECK(report.buffer == "flag");
}

TEST_CASE("a loop whose condition never changes is reported") {
  const Report report = report_soon([](Scope& s, X x, Y y) {
    s.grid(1, 32);
    s.while_([&] { return x(0, 0) == 0; }, [&] { y(0, s.lane()) += 1; });
  });
  CHECK(report.hazard == Hazard::step_limit);
  CHECK_THAT(report.remedy, ContainsSubstring("atomic_load()"));
}

TEST_CASE("a spin may wait as long as another thread works") {
  const Run run = run_long([](Scope& s, X, Y y) {
    s.grid(2, 1);
    const auto flag = s.zeroed_workspace<i32>("flag", 1);
    Var<i32> trips = 0;
    s.while_([&] { return atomic_load(flag.pointer(0)) == 0; },
             [&] {
               trips += 1;
               s.if_(s.block_index() == 0,
                     [&] { atomic_store(flag.pointer(0), cast<i32>(trips == many_trips)); });
             });
    y(0, s.block_index()) = trips;
  });
  CHECK(run.at(0, 0) == many_trips);
}

TEST_CASE("a spin that gives up after many polls ends") {
  const Run run = run_long([](Scope& s, X, Y y) {
    s.grid(1, 1);
    Var<i32> polls = 0;
    s.while_([&] { return (atomic_load(y.pointer(1, 0)) == 0) & (polls < many_trips); },
             [&] { polls += 1; });
    y(0, 0) = polls;
  });
  CHECK(run.at(0, 0) == many_trips);
}

TEST_CASE("a loop may learn of its end through memory alone") {
  const Run run = run_long([](Scope& s, X, Y y) {
    s.grid(1, 1);
    const auto done = s.shared<i32>("done", 1);
    done(0) = 0;
    s.while_([&] { return done(0) == 0; },
             [&] {
               y(0, 0) += 1;
               done(0) = cast<i32>(y(0, 0) == many_trips);
             });
  });
  CHECK(run.at(0, 0) == many_trips);
}
