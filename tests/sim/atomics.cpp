// Atomics, fences, and the values that an atomic load may return.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

import cubist.testing.sim;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

constexpr Ordering relaxed{};
constexpr Ordering acquire{.order = MemoryOrder::acquire};
constexpr Ordering release{.order = MemoryOrder::release};
constexpr Ordering acq_rel{.order = MemoryOrder::acq_rel};
constexpr Ordering seq_cst{.order = MemoryOrder::seq_cst};

void await(Scope& s, const Pointer<i32>& flag, int least, const Ordering& ordering = {}) {
  s.while_([&] { return atomic_load(flag, ordering) < least; }, [] {});
}

using Outcomes = std::set<std::pair<int, int>>;

/// Every pair of y(0, 0) and y(0, 1) that some seed gives, each with a clean verdict.
Outcomes outcomes_of(const Kernel& kernel) {
  Outcomes outcomes;
  for (u64 seed = 0; seed < 40; ++seed) {
    const Run run = run_once(kernel, {.seed = seed});
    INFO(describe(run.verdict));
    REQUIRE(run.verdict.outcome == Outcome::clean);
    outcomes.emplace(run.at(0, 0), run.at(0, 1));
  }
  return outcomes;
}

/// Block 0 writes an atomic message and a flag. Block 1 reads the flag, and then the message.
Kernel message_passing(Ordering raise, Ordering see) {
  return [=](Scope& s, X, Y y) {
    s.grid(2, 1);
    s.if_(
        s.block_index() == 0,
        [&] {
          atomic_store(y.pointer(1, 0), 42);
          atomic_store(y.pointer(1, 1), 1, raise);
        },
        [&] {
          await(s, y.pointer(1, 1), 1, see);
          y(0, 0) = atomic_load(y.pointer(1, 0));
        });
  };
}

/// Each block raises its own flag and reads the other's.
Kernel store_buffering(Ordering between) {
  return [=](Scope& s, X, Y y) {
    s.grid(2, 1);
    atomic_store(y.pointer(1, s.block_index()), 1);
    fence(between);
    y(0, s.block_index()) = atomic_load(y.pointer(1, 1 - s.block_index()));
  };
}

/// Thread `fencer` of each block runs the fence, and thread 0 accesses the flag.
Kernel fenced_message(int writer_fencer, int reader_fencer, Ordering strength) {
  return [=](Scope& s, X, Y y) {
    s.grid(2, 64);
    const auto in_thread = [&](int thread, const std::function<void()>& body) {
      s.if_(s.thread_index() == thread, body);
      s.sync_block();
    };
    s.if_(
        s.block_index() == 0,
        [&] {
          in_thread(40, [&] { y(1, 0) = 42; });
          in_thread(writer_fencer, [&] { fence(strength); });
          in_thread(0, [&] { atomic_store(y.pointer(2, 0), 1); });
        },
        [&] {
          in_thread(0, [&] { await(s, y.pointer(2, 0), 1); });
          in_thread(reader_fencer, [&] { fence(strength); });
          in_thread(40, [&] { y(0, 0) = y(1, 0); });
        });
  };
}

}  // namespace

TEST_CASE("an atomic load may be stale unless a release and an acquire rule it out") {
  const Outcomes fresh{{42, 0}};
  const Outcomes either{{0, 0}, {42, 0}};
  CHECK(outcomes_of(message_passing(release, acquire)) == fresh);
  CHECK(outcomes_of(message_passing(relaxed, relaxed)) == either);
  CHECK(outcomes_of(message_passing(release, relaxed)) == either);
  CHECK(outcomes_of(message_passing(relaxed, acquire)) == either);
}

TEST_CASE("only sc fences of enough scope forbid store buffering") {
  const std::pair neither{0, 0};
  CHECK_FALSE(outcomes_of(store_buffering(seq_cst)).contains(neither));
  CHECK(outcomes_of(store_buffering(acq_rel)).contains(neither));
  CHECK(outcomes_of(store_buffering(Ordering{MemoryOrder::seq_cst, MemoryScope::block}))
            .contains(neither));
}

TEST_CASE("a read-modify-write may overtake updates that no fence orders before it") {
  const auto collect = [](bool fences) -> Kernel {
    return [=](Scope& s, X, Y y) {
      s.grid(3, 1);
      const auto order = [&] {
        if (fences) {
          fence();
        }
      };
      atomic_add(y.pointer(1, 0), 1);
      order();
      s.if_(atomic_add(y.pointer(2, 0), 1) == 2, [&] {
        order();
        y(0, 0) = atomic(AtomicOp::exchange, y.pointer(1, 0), 0);
      });
    };
  };
  CHECK(outcomes_of(collect(true)) == Outcomes{{3, 0}});
  std::set<int> collected;
  for (u64 seed = 0; seed < 40; ++seed) {
    const Run run = run_once(collect(false), {.seed = seed});
    collected.insert(run.at(0, 0));
    CHECK(run.at(0, 0) + run.at(1, 0) == 3);
  }
  CHECK(collected.contains(2));
  CHECK(collected.contains(3));
}

TEST_CASE("no load is older than one that happens before it") {
  const Outcomes outcomes = outcomes_of([](Scope& s, X, Y y) {
    s.grid(2, 64);
    s.if_(s.global_index() == 0, [&] {
      for (int value = 1; value <= 3; ++value) {
        atomic_store(y.pointer(1, 0), value);
      }
    });
    for (const int reader : {0, 1}) {
      s.if_(s.global_index() == 64 + 32 * reader,
            [&] { y(0, reader) = atomic_load(y.pointer(1, 0)); });
      s.sync_block();
    }
  });
  CHECK(outcomes.size() > 4);
  for (const auto& [first, second] : outcomes) {
    CHECK(first <= second);
  }
}

TEST_CASE("a weak store ends the values that a load may return") {
  const Outcomes outcomes = outcomes_of([](Scope& s, X, Y y) {
    s.grid(2, 1);
    s.if_(
        s.block_index() == 0,
        [&] {
          atomic_store(y.pointer(1, 0), 5);
          y(1, 0) = 6;
          atomic_store(y.pointer(1, 1), 1, release);
          atomic_store(y.pointer(1, 0), 7);
        },
        [&] {
          await(s, y.pointer(1, 1), 1, acquire);
          y(0, 0) = atomic_load(y.pointer(1, 0));
        });
  });
  CHECK(outcomes == Outcomes{{6, 0}, {7, 0}});
}

TEST_CASE("a later strong write of the releasing thread completes the release pattern") {
  for (const bool adds : {false, true}) {
    const Pair pair = run_twins(
        [&](Scope& s, X, Y y, bool mended) {
          s.grid(2, 1);
          s.if_(
              s.block_index() == 0,
              [&] {
                y(1, 0) = 42;
                atomic_store(y.pointer(2, 0), 1, mended ? release : relaxed);
                adds ? void(atomic_add(y.pointer(2, 0), 1)) : atomic_store(y.pointer(2, 0), 2);
              },
              [&] {
                await(s, y.pointer(2, 0), 2, acquire);
                y(0, 0) = y(1, 0);
              });
        },
        {Hazard::data_race, "y", {"store", "load"}});
    CHECK(pair.mended.at(0, 0) == 42);
    CHECK_THAT(pair.report.remedy, ContainsSubstring("MemoryOrder::release"));
  }
}

TEST_CASE("a later acquire of the reading thread completes the acquire pattern") {
  const Run run = run_clean([](Scope& s, X, Y y) {
    s.grid(2, 1);
    s.if_(
        s.block_index() == 0,
        [&] {
          y(1, 0) = 42;
          atomic_store(y.pointer(2, 0), 1, release);
        },
        [&] {
          await(s, y.pointer(2, 0), 1);
          atomic_store(y.pointer(2, 0), 0);
          y(0, 1) = atomic_load(y.pointer(2, 0), acquire);
          y(0, 0) = y(1, 0);
        });
  });
  CHECK(run.at(0, 0) == 42);
}

TEST_CASE("a fence counts in the thread that accesses the flag, unless both are sc fences") {
  const Expected race{Hazard::data_race, "y", {"store", "load"}};
  CHECK(run_clean(fenced_message(0, 0, acq_rel)).at(0, 0) == 42);
  run_faulty(fenced_message(32, 0, acq_rel), race);
  run_faulty(fenced_message(0, 32, acq_rel), race);
  CHECK(run_clean(fenced_message(32, 32, seq_cst)).at(0, 0) == 42);
}

TEST_CASE("a later atomic does not hide earlier ones from a weak read") {
  for (const int threads : {32, 64}) {
    for (const bool uses_result : {false, true}) {
      const Pair pair = run_twins(
          [&](Scope& s, X, Y y, bool mended) {
            s.grid(1, threads);
            const auto count = s.shared<i32>("count", 1);
            s.if_(s.thread_index() == 0, [&] { count(0) = 0; });
            s.sync_block();
            const Value<i32> slot = atomic_add(count.pointer(0), 1);
            if (uses_result) {
              y(1, slot) = 1;
            }
            if (mended) {
              s.sync_block();
            }
            s.if_(s.thread_index() == threads - 1, [&] { y(0, 0) = count(0); });
          },
          {Hazard::data_race, "count", {"atomic", "load"}});
      CHECK(pair.mended.at(0, 0) == threads);
    }
  }
}

TEST_CASE("the thread that draws the last ticket has observed all the others") {
  const Run run = run_clean([](Scope& s, X, Y y) {
    s.grid(3, 64);
    s.if_(atomic_add(y.pointer(1, 0), 1) == 3 * 64 - 1, [&] {
      y(0, 0) = y(1, 0);
      y(1, 0) = 0;
    });
  });
  CHECK(run.at(0, 0) == 3 * 64);
}

TEST_CASE("an acquire whose result is unused may have come first") {
  run_faulty(
      [](Scope& s, X, Y y) {
        s.grid(2, 1);
        s.if_(s.block_index() == 0, [&] { y(1, 0) = 42; });
        atomic_add(y.pointer(2, 0), 1, acq_rel);
        s.if_(s.block_index() == 1, [&] { y(0, 0) = y(1, 0); });
      },
      {Hazard::data_race, "y", {"store", "load"}});
}

TEST_CASE("a later TMA reduction does not hide an earlier one that is still in flight") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(3, 1);
        const auto box = s.shared<i32>("box", 4);
        box.store(0, Line<i32, 4>{5});
        proxy_fence();
        TensorMap(y, {1, 4}).reduce(AtomicOp::add, {1, 0}, box.pointer(0));
        bulk_commit();
        mended ? bulk_wait() : bulk_wait_for_reads();
        s.if_(atomic_add(y.pointer(2, 0), 1, acq_rel) == 2, [&] {
          bulk_wait();
          y(0, 0) = y(1, 3);
        });
      },
      {Hazard::unfinished_copy, "y", {"tma_store", "load"}});
  CHECK(pair.mended.at(0, 0) == 15);
  CHECK_THAT(pair.report.remedy, ContainsSubstring("bulk_wait()"));
}

TEST_CASE("atomics of different sizes race") {
  const Report report = run_faulty(
      [](Scope& s, X, Y) {
        s.grid(1, 64);
        const auto cell = s.zeroed_workspace<u64>("cell", 1);
        s.if_(
            s.warp() == 0, [&] { atomic_add(cell.pointer(0), 1); },
            [&] { atomic_add(Pointer<u32>{cell.pointer(0)}, 1); });
      },
      {Hazard::data_race, "cell", {"atomic", "atomic"}});
  CHECK_THAT(report.remedy, ContainsSubstring("same size"));
}

TEST_CASE("atomics of too narrow a scope are told the one that they need") {
  const Report report = run_faulty(
      [](Scope& s, X, Y y) {
        s.grid(2, 32);
        s.set_cluster_size(2);
        atomic_add(y.pointer(0, 0), 1, {.scope = MemoryScope::block});
      },
      {Hazard::data_race, "y", {"atomic", "atomic"}});
  CHECK_THAT(report.remedy, ContainsSubstring("give both atomics MemoryScope::cluster"));
}

TEST_CASE("the seed picks the order in which a warp's lanes take their turns at an atomic") {
  const Outcomes outcomes = outcomes_of([](Scope& s, X, Y y) {
    s.grid(1, 32);
    y(0, s.lane()) = atomic_add(y.pointer(1, 0), 1);
  });
  CHECK(outcomes.size() > 10);
}
