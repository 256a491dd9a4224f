#include <catch2/catch_test_macros.hpp>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

TEST_CASE("named barriers join some warps, and leave the others be") {
  Sheet::run({}, {.threads = 160}, [](Scope& s, Sheet& t) {
    const auto x = s.thread_index();
    const auto slots = s.shared<i32>("slots", 160);
    const NamedBarriers pairs = s.named_barriers(2, 64);
    const NamedBarrier handover = s.named_barrier(64);
    slots(x) = x * x;
    s.if_(s.warp() == 0, [&] { handover.arrive(); });
    const auto seen = s.if_(
        s.warp() < 4,
        [&] {
          pairs[s.warp() / 2].sync();
          return slots(x ^ 32);
        },
        [&] {
          handover.sync();
          return slots(s.lane());
        });
    t.expect(seen, [](int i) { return i < 128 ? (i ^ 32) * (i ^ 32) : (i % 32) * (i % 32); });
  });
}

TEST_CASE("mbarriers pass a buffer back and forth, phase after phase") {
  Sheet::run({}, {.threads = 64}, [](Scope& s, Sheet& t) {
    const auto buffer = s.shared<i32>("buffer", 2, 32);
    const MBarriers full = s.mbarriers("full", 2, 32);
    const MBarriers empty = s.mbarriers("empty", 2, 32);
    Var total = 0;
    for (const auto step : s.range(7)) {
      const auto slot = step % 2;
      const auto parity = cast<u32>(step / 2 % 2);
      s.if_(
          s.warp() == 0,
          [&] {
            empty[slot].wait(parity ^ 1);
            buffer(slot, s.lane()) = step * s.lane();
            full[slot].arrive();
          },
          [&] {
            full[slot].wait(parity);
            total += buffer(slot, 31 - s.lane());
            empty[slot].arrive();
          });
    }
    t.expect(total, [](int i) { return i < 32 ? 0 : 21 * (63 - i); });
  });
}

TEST_CASE("an mbarrier that is set up by hand gives tokens, and can be set up again") {
  Sheet::run({}, {.threads = 64}, [](Scope& s, Sheet& t) {
    const auto x = s.thread_index();
    const auto slots = s.shared<i32>("slots", 2, 64);
    const MBarrier barrier{s.shared<u64>("barrier", 1).pointer(0)};
    s.if_(x == 0, [&] { barrier.initialize(64); });
    s.sync_block();
    slots(0, x) = x;
    const ArrivalToken token = barrier.arrive_with_token();
    barrier.wait(token);
    slots(1, x) = slots(0, 63 - x) * 2;
    barrier.arrive_and_wait();
    t.expect(slots(1, x ^ 33), [](int i) { return (63 - (i ^ 33)) * 2; });

    s.sync_block();
    s.if_(x == 0, [&] {
      barrier.invalidate();
      barrier.initialize(1);
    });
    s.sync_block();
    s.if_(x == 63, [&] {
      slots(0, 0) = 77;
      barrier.arrive();
    });
    barrier.wait(0);
    t.expect(slots(0, 0), 77);
  });
}

TEST_CASE("the blocks of a cluster read, write and add to each other's shared memory") {
  Sheet::run({Feature::clusters}, {.blocks = 8}, [](Scope& s, Sheet& t) {
    s.set_cluster_size(4);
    const auto next = (s.cluster_rank() + 1) % 4;
    const auto own = s.shared<i32>("own", 32);
    const auto inbox = s.shared<i32>("inbox", 32, 4);
    const auto total = s.shared<i32>("total", 32);
    own(s.lane()) = s.global_index();
    total(s.lane()) = 0;
    s.sync_cluster();

    t.expect(s.cluster_index() * 10 + s.cluster_rank(),
             [](int i) { return i / 128 * 10 + i / 32 % 4; });
    t.expect(own.on_peer(next)(s.lane()), [](int i) { return i / 128 * 128 + (i + 32) % 128; });
    inbox.pointer(s.lane(), 0).on_peer(next).store(Line<i32, 4>{0, 1, 2, 3} + s.global_index());
    atomic_add(total.on_peer(0).pointer(s.lane()), s.block_index(),
               {.scope = MemoryScope::cluster});
    s.cluster_arrive();
    s.cluster_wait();

    t.expect(inbox.load<4>({s.lane(), 0}),
             [](int i, int n) { return i / 128 * 128 + (i + 96) % 128 + n; });
    t.expect(total(s.lane()), [](int i) { return i % 128 >= 32 ? 0 : i < 128 ? 6 : 22; });
  });
}

TEST_CASE("an arrival on a peer's mbarrier publishes stores to that peer") {
  Sheet::run({Feature::clusters}, {.blocks = 4}, [](Scope& s, Sheet& t) {
    s.set_cluster_size(2);
    const auto peer = 1 - s.cluster_rank();
    const auto inbox = s.shared<i32>("inbox", 32);
    const MBarrier filled = s.mbarrier("filled", 32);
    inbox.on_peer(peer)(s.lane()) = s.global_index();
    filled.on_peer(peer).arrive(MemoryScope::cluster);
    filled.wait(0, MemoryScope::cluster);
    t.expect(inbox(31 - s.lane()), [](int i) { return i ^ 63; });
    s.sync_cluster();
  });
}

TEST_CASE("warpgroups hand registers to each other") {
  Sheet::run({Feature::register_budgets}, {.threads = 384}, [](Scope& s, Sheet& t) {
    s.set_blocks_per_sm(1);
    const auto role = s.if_(
        s.warp() < 4,
        [&] {
          s.shrink_registers(40);
          return s.lane();
        },
        [&] {
          s.grow_registers(232);
          return -s.lane();
        });
    t.expect(role, [](int i) { return i < 128 ? i % 32 : -(i % 32); });
  });
}
