// Barriers of every kind, deadlocks, and control flow that diverges.
#include <catch2/catch_test_macros.hpp>
#include <functional>
#include <optional>
#include <string>
#include <vector>

import cubist.testing.sim;

using namespace cubist;
using namespace cubist::testing;

namespace {

struct Ring {
  int empty_arrivals = 32;
  bool producer_waits = true;
  u32 producer_parity = 1;
  bool carries_data = true;
};

/// One warp hands six rows to another through two slots.
Kernel ring(Ring shape) {
  return [=](Scope& s, X x, Y y) {
    s.grid(1, 64);
    auto full = s.mbarriers("full", 2, 32);
    auto empty = s.mbarriers("empty", 2, shape.empty_arrivals);
    auto slots = s.shared<i32>("slots", 2, 32);
    for (auto row : s.range(6)) {
      const auto slot = row % 2;
      const auto parity = cast<u32>(row / 2 % 2);
      const auto produce = [&] {
        if (shape.producer_waits) {
          empty[slot].wait(parity ^ shape.producer_parity);
        }
        if (shape.carries_data) {
          slots(slot, s.lane()) = x(row, s.lane());
        }
        full[slot].arrive();
      };
      s.if_(s.warp() == 0, produce, [&] {
        full[slot].wait(parity);
        if (shape.carries_data) {
          y(row, s.lane()) = slots(slot, s.lane());
        }
        empty[slot].arrive();
      });
    }
  };
}

}  // namespace

TEST_CASE("a ring of mbarriers is clean") {
  CHECK(run_clean(ring({})).at(5, 7) == 5 * side + 7);
}

TEST_CASE("too high an arrival count is a deadlock, with the counts") {
  const Report report =
      run_faulty(ring({.empty_arrivals = 33}), {Hazard::deadlock, "empty", {"mbarrier_wait"}});
  REQUIRE(report.waits.size() == 2);
  CHECK(report.waits[0].site.thread == 0);
  CHECK(report.waits[0].threads == 32);
  CHECK(report.waits[0].expected == 33);
  CHECK(report.waits[0].actual == 32);
  CHECK(report.waits[1].object == "phase 1 of mbarrier full[0]");
}

TEST_CASE("too low an arrival count overflows a phase") {
  run_faulty(ring({.empty_arrivals = 16}), {Hazard::miscounted_barrier, "empty"});
}

TEST_CASE("a wrong parity is a deadlock, with or without checks") {
  run_faulty(ring({.producer_parity = 0}), {Hazard::deadlock, "empty"});
  run_faulty(ring({.producer_parity = 0}), {Hazard::deadlock, "empty"}, {.checks = false});
}

TEST_CASE("a producer that never waits is reported, even if no data moves") {
  run_faulty(ring({.producer_waits = false, .carries_data = false}),
             {Hazard::miscounted_barrier, "full"});
}

TEST_CASE("a waiter that the next phase does not depend on is lapped in every schedule") {
  run_twins(
      [](Scope& s, X, Y, bool mended) {
        s.grid(1, 64);
        auto tick = s.mbarrier("tick", 32);
        for (auto phase : s.range(2)) {
          s.if_(s.warp() == 0, [&] { tick.arrive(); });
          tick.wait(cast<u32>(phase));
          if (mended) {
            s.sync_block();
          }
        }
      },
      {Hazard::lapped_waiter, "tick", {"mbarrier_arrive", "mbarrier_wait"}});
}

TEST_CASE("tokens wait for the phase that they arrived in") {
  const Run run = run_clean([](Scope& s, X, Y y) {
    s.grid(1, 64);
    auto barrier = s.mbarrier("barrier", 64);
    for (auto row : s.range(4)) {
      y(row + 1, s.thread_index()) = y(row, 63 - s.thread_index()) + s.thread_index();
      barrier.arrive_and_wait();
    }
  });
  CHECK(run.at(4, 10) == 2 * 63);
}

TEST_CASE("an mbarrier's initialisation must be visible") {
  const auto kernel = [](bool fences, bool meets) -> Kernel {
    return [=](Scope& s, X, Y) {
      s.grid(2, 64);
      s.set_cluster_size(2);
      const MBarrier barrier{s.shared<u64>("barrier", 1).pointer(0)};
      s.if_(s.thread_index() == 0, [&] {
        barrier.initialize(64);
        if (fences) {
          mbarrier_init_fence();
        }
      });
      if (meets) {
        s.cluster_arrive(MemoryOrder::relaxed);
        s.cluster_wait();
      }
      barrier.arrive();
      barrier.wait(0);
    };
  };
  run_clean(kernel(true, true));
  run_faulty(kernel(true, false), {Hazard::uninitialised_barrier, "barrier"});
  run_faulty(kernel(false, true),
             {Hazard::uninitialised_barrier, "barrier", {"mbarrier_arrive", "mbarrier_init"}});
}

TEST_CASE("an mbarrier's bytes are reused only after it is invalidated") {
  run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 1);
        auto storage = s.shared<u64>("storage", 1);
        const MBarrier barrier{storage.pointer(0)};
        barrier.initialize(1);
        barrier.arrive_and_wait();
        if (mended) {
          barrier.invalidate();
        }
        storage(0) = 3;
        y(0, 0) = cast<i32>(storage(0));
      },
      {Hazard::data_race, "storage", {"store", "mbarrier_init"}});
}

TEST_CASE("a block barrier that only even threads reach is reported with its line") {
  int line = 0;
  const Report report = run_faulty(
      [&](Scope& s, X, Y) {
        s.grid(1, 64);
        s.if_(s.thread_index() % 2 == 0, [&] {
          at_expansion(line) = next_line();
          s.sync_block();
        });
      },
      {Hazard::divergence, "", {"barrier_sync"}});
  CHECK(report.site->lines[0].line == line);
  CHECK(report.waits[0].actual == 16);
  CHECK(report.waits[0].expected == 32);
}

TEST_CASE("a warp that skips a barrier holds it up, unless it has returned") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 96);
        if (mended) {
          s.if_(s.warp() == 2, [&] { s.return_(); });
        }
        s.if_(s.thread_index() < 64, [&] {
          s.sync_block();
          y(0, s.thread_index()) = 1;
        });
      },
      {Hazard::deadlock, "", {"barrier_sync"}});
  CHECK(pair.report.waits[0].object == "barrier 0");
  CHECK(pair.report.waits[0].actual == 64);
  CHECK(pair.report.waits[0].expected == 96);
}

TEST_CASE("two groups cannot share a named barrier") {
  run_twins(
      [](Scope& s, X, Y, bool mended) {
        s.grid(1, 128);
        s.named_barriers(2, 64)[mended ? s.warp() / 2 : s.warp() * 0].sync();
      },
      {Hazard::miscounted_barrier, "barrier 1", {"barrier_sync", "barrier_sync"}});
}

TEST_CASE("named barriers let two warps take turns") {
  const Run run = run_clean([](Scope& s, X, Y y) {
    s.grid(1, 64);
    const auto turns = s.named_barriers(2, 64);
    s.if_(s.warp() == 1, [&] { turns[0].arrive(); });
    for (auto round : s.range(3)) {
      turns[s.warp()].sync();
      y(0, s.lane()) = y(0, s.lane()) * 10 + round * 2 + s.warp();
      turns[1 - s.warp()].arrive();
    }
  });
  CHECK(run.at(0, 4) == 12345);
}

TEST_CASE("an overdrawn register pool is a deadlock") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y, bool mended) {
        s.grid(1, 384);
        s.if_(
            s.warp() < 4, [&] { s.shrink_registers(mended ? 40 : 56); },
            [&] { s.grow_registers(232); });
      },
      {Hazard::deadlock, "", {"set_registers"}});
  CHECK(pair.report.waits[0].object == "the register pool");
  CHECK(pair.report.waits[0].expected == 64 * 32);
}

TEST_CASE("a spin on a block that is not resident is a deadlock") {
  const Kernel grid_barrier = [](Scope& s, X, Y y) {
    s.grid(6, 1024);
    s.if_(s.thread_index() == 0, [&] {
      atomic_add(y.pointer(1, 2), 1);
      s.while_([&] { return atomic_load(y.pointer(1, 2)) < 6; }, [] {});
    });
  };
  run_clean(grid_barrier, {.sm_count = 3});
  const Report report =
      run_faulty(grid_barrier, {Hazard::deadlock, "y", {"load"}}, {.sm_count = 2});
  CHECK(report.element == std::vector<i64>{1, 2});
  CHECK(report.waits.size() == 4);
  CHECK(report.message.find("2 blocks cannot start") != std::string::npos);
}

TEST_CASE("a cluster larger than the device still runs") {
  const Run run = run_clean(
      [](Scope& s, X, Y y) {
        s.grid(16, 1024);
        s.set_cluster_size(8);
        s.sync_cluster();
        s.if_(s.thread_index() == 0, [&] { y(0, s.block_index()) = s.cluster_rank(); });
      },
      {.sm_count = 1});
  CHECK(run.at(0, 13) == 5);
}

TEST_CASE("a block outlives its peers' use of it, and starts before that") {
  const auto kernel = [](bool enters, bool leaves) -> Kernel {
    return [=](Scope& s, X, Y) {
      s.grid(2, 32);
      s.set_cluster_size(2);
      auto buffer = s.shared<i32>("buffer", 32);
      if (enters) {
        s.sync_cluster();
      }
      s.if_(s.cluster_rank() == 0, [&] { buffer.on_peer(1)(s.lane()) = 1; });
      if (leaves) {
        s.sync_cluster();
      }
    };
  };
  run_clean(kernel(true, true));
  run_faulty(kernel(false, true), {Hazard::absent_block, "buffer", {"store"}});
  run_faulty(kernel(true, false), {Hazard::absent_block, "buffer", {"store", "exit"}});
}

TEST_CASE("lanes in different branches can wait on each other") {
  const Run run = run_clean([](Scope& s, X, Y y) {
    s.grid(1, 32);
    auto ready = s.mbarriers("ready", 2, 1);
    s.if_(s.lane() == 0, [&] {
      ready[0].wait(0);
      y(0, 0) += 2;
      ready[1].arrive();
    });
    s.if_(s.lane() == 1, [&] {
      y(0, 0) = 3;
      ready[0].arrive();
      ready[1].wait(0);
      y(0, 0) *= 10;
    });
    y(1, s.lane()) = warp_sum(s.lane());
  });
  CHECK(run.at(0, 0) == 50);
  CHECK(run.at(1, 9) == 31 * 16);
}

TEST_CASE("a lane that counts while it spins does not starve the lane it waits for") {
  run_clean([](Scope& s, X, Y y) {
    s.grid(1, 32);
    Var<i32> tries = 0;
    s.if_(s.lane() == 0, [&] {
      s.while_([&] { return atomic_load(y.pointer(0, 0)) == 0; }, [&] { tries += 1; });
    });
    s.if_(s.lane() == 1, [&] { atomic_store(y.pointer(0, 0), 1); });
    y(1, s.lane()) = cast<i32>(tries < 0);
  });
}

TEST_CASE("lanes rejoin after breaks and continues") {
  const Run run = run_clean([](Scope& s, X, Y y) {
    s.grid(1, 32);
    Var<i32> sum = 0;
    for (auto i : s.range(100)) {
      s.if_(i > s.lane(), [&] { s.break_(); });
      s.if_(i % 2 == s.lane() % 2, [&] { s.continue_(); });
      sum += i;
    }
    y(0, s.lane()) = shuffle_xor(sum, 1);
  });
  CHECK(run.at(0, 6) == 0 + 2 + 4 + 6);
  CHECK(run.at(0, 7) == 1 + 3 + 5);
}

TEST_CASE("an endless loop ends at the step limit") {
  int line = 0;
  const Report report = run_faulty(
      [&](Scope& s, X, Y y) {
        s.grid(3, 64);
        line = next_line();
        s.loop([&] { y(s.block_index(), s.thread_index()) += 1; });
      },
      {Hazard::step_limit, ""}, {.step_limit = 5000});
  CHECK(report.site->lines.at(0).line == line);
  CHECK(report.message.find("5000 steps") != std::string::npos);
}
