// Races between lanes, warps, blocks and kernels.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <functional>
#include <optional>
#include <string>
#include <vector>

import cubist.testing.sim;

using namespace cubist;
using namespace cubist::testing;

namespace {

constexpr Ordering acquire{.order = MemoryOrder::acquire};
constexpr Ordering release{.order = MemoryOrder::release};

void put(const InOut<i32>& buffer, const Value<i32>& index, int& line, Here here = {}) {
  const CallSite site{here};
  line = next_line();
  buffer(index) = index;
}

/// Each block writes a partial sum, and the last to finish adds them up.
void sum_in_last_block(Scope& s, X x, Y y, bool fences_before, bool fences_after) {
  constexpr int blocks = 12;
  s.grid(blocks, 64);
  auto partials = s.workspace<i32>("partials", blocks, 64);
  auto ticket = s.zeroed_workspace<i32>("ticket", 1);
  auto is_last = s.shared<i32>("is_last", 1);
  const auto thread = s.thread_index();
  partials(s.block_index(), thread) = x(s.block_index(), thread);
  if (fences_before) {
    fence({.order = MemoryOrder::seq_cst});
  }
  s.sync_block();
  s.if_(thread == 0,
        [&] { is_last(0) = cast<i32>(atomic_add(ticket.pointer(0), 1) == blocks - 1); });
  s.sync_block();
  s.if_(is_last(0) != 0, [&] {
    if (fences_after) {
      fence({.order = MemoryOrder::seq_cst});
    }
    Var<i32> sum = 0;
    for (auto block : s.range(blocks)) {
      sum += partials(block, thread);
    }
    y(0, thread) = sum;
    s.if_(thread == 0, [&] { ticket(0) = 0; });
  });
}

/// Each block adds its row to the running sum that the block before it hands on.
void hand_on(Scope& s, X x, Y y, const Ordering& raise, const Ordering& see, bool gathers) {
  s.grid(6, 64);
  auto flags = s.zeroed_workspace<i32>("flags", 6);
  const auto thread = s.thread_index();
  const auto block = s.block_index();
  s.if_((thread == 0) & (block > 0),
        [&] { s.while_([&] { return atomic_load(flags.pointer(block - 1), see) == 0; }, [] {}); });
  s.sync_block();
  y(0, thread) += x(block, thread);
  if (gathers) {
    s.sync_block();
  }
  s.if_(thread == 0, [&] { atomic_store(flags.pointer(block), 1, raise); });
}

}  // namespace

TEST_CASE("a race report names the element, both threads and both chains of lines") {
  int helper_line = 0;
  int call_line = 0;
  int load_line = 0;
  const Kernel kernel = [&](Scope& s, X, Y y) {
    s.grid(1, 64);
    auto buffer = s.shared<i32>("buffer", 64);
    s.if_(s.thread_index() == 37, [&] {
      at_expansion(call_line) = next_line();
      put(buffer, 5, at_expansion(helper_line));
    });
    s.if_(s.thread_index() == 2, [&] {
      at_expansion(load_line) = next_line();
      const auto value = buffer(5);
      buffer(6) = value;
    });
    s.sync_block();
    y(0, s.thread_index()) = buffer(6);
  };
  const Report report = run_faulty(kernel, {Hazard::data_race, "buffer", {"store", "load"}});
  const bool store_is_later = report.site->operation == "store";
  const Site& store = store_is_later ? *report.site : *report.other;
  const Site& load = store_is_later ? *report.other : *report.site;
  CHECK(report.element == std::vector<i64>{5});
  CHECK(store.thread == 37);
  CHECK(load.thread == 2);
  REQUIRE(store.lines.size() >= 2);
  CHECK(store.lines[0].line == helper_line);
  CHECK(store.lines[1].line == call_line);
  CHECK(load.lines[0].line == load_line);
  CHECK(load.lines[0].file.ends_with("races.cpp"));
  CHECK(report.message.find("buffer[5]") != std::string::npos);
  CHECK(run_once(kernel, {.seed = report.seed}).verdict.report->message == report.message);
}

TEST_CASE("warps need a block barrier between a write and a read") {
  const Pair pair = run_twins(
      [](Scope& s, X x, Y y, bool mended) {
        s.grid(2, 64);
        auto buffer = s.shared<i32>("buffer", 64);
        const auto thread = s.thread_index();
        y(s.block_index(), thread) = x(1, thread);
        mended ? s.sync_block() : s.sync_warp();
        buffer(thread) = y(s.block_index(), 63 - thread);
        s.sync_block();
        y(s.block_index(), thread) = buffer(thread);
      },
      {Hazard::data_race, "y", {"store", "load"}});
  CHECK(pair.mended.at(1, 3) == side + 60);
}

TEST_CASE("lanes need warp_sync, as a shuffle publishes nothing") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 32);
        auto buffer = s.shared<i32>("buffer", 32);
        buffer(s.lane()) = s.lane();
        const auto neighbour = shuffle_xor(s.lane(), 1);
        if (mended) {
          s.sync_warp();
        }
        y(0, s.lane()) = buffer(neighbour);
      },
      {Hazard::data_race, "buffer", {"store", "load"}});
  CHECK((pair.report.site->thread ^ pair.report.other->thread) == 1);
  CHECK(pair.mended.at(0, 6) == 7);
}

TEST_CASE("a read races with a later write") {
  run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 64);
        auto buffer = s.shared<i32>("buffer", 64);
        for (auto row : s.range(3)) {
          buffer(s.thread_index()) = row;
          s.sync_block();
          y(row, s.thread_index()) = buffer(0);
          if (mended) {
            s.sync_block();
          }
        }
      },
      {Hazard::data_race, "buffer", {"store", "load"}});
}

TEST_CASE("lanes may store to one place together only if they agree") {
  run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 32);
        y(0, s.lane() % 4) = mended ? s.lane() % 4 : s.lane();
      },
      {Hazard::data_race, "y", {"store", "store"}});
}

TEST_CASE("neighbouring bytes do not race") {
  const Run run = run_clean([](Scope& s, X, Y y) {
    s.grid(1, 64);
    auto bytes = s.shared<u8>("bytes", 64);
    const auto place = s.lane() * 2 + s.warp();
    bytes(place) = cast<u8>(place);
    y(0, place) = cast<i32>(bytes(place));
  });
  CHECK(run.at(0, 33) == 33);
}

TEST_CASE("blocks race even when one ends before the other starts") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(40, 1024);
        const auto block = s.block_index();
        s.if_((s.thread_index() == 0) & (block % 39 == 0),
              [&] { y(3, mended ? block : block * 0) = block; });
      },
      {Hazard::data_race, "y", {"store", "store"}}, {.sm_count = 1});
  CHECK(pair.report.site->block == 39);
  CHECK(pair.report.other->block == 0);
  CHECK(pair.report.element == std::vector<i64>{3, 0});
}

TEST_CASE("atomics do not race within their scope") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(5, 64);
        atomic_add(y.pointer(0, s.lane() % 2), 1,
                   {.scope = mended ? MemoryScope::device : MemoryScope::block});
      },
      {Hazard::data_race, "y", {"atomic", "atomic"}});
  CHECK(pair.mended.at(0, 1) == 5 * 32);
}

TEST_CASE("a last-block reduction is clean with both its fences") {
  const Expected race{Hazard::data_race, "partials", {"store", "load"}};
  const Pair pair = run_twins(
      [](Scope& s, X x, Y y, bool mended) { sum_in_last_block(s, x, y, mended, true); }, race);
  CHECK(pair.mended.at(0, 1) == 12 + 66 * side);
  run_faulty([](Scope& s, X x, Y y) { sum_in_last_block(s, x, y, true, false); }, race);
}

TEST_CASE("a stream-K flag needs its release, its acquire and the barrier before it") {
  const Expected race{Hazard::data_race, "y"};
  const Pair pair = run_twins(
      [](Scope& s, X x, Y y, bool mended) { hand_on(s, x, y, release, acquire, mended); }, race);
  CHECK(pair.mended.at(0, 40) == 6 * 40 + 15 * side);
  run_faulty([](Scope& s, X x, Y y) { hand_on(s, x, y, {}, acquire, true); }, race);
  run_faulty([](Scope& s, X x, Y y) { hand_on(s, x, y, release, {}, true); }, race);
}

TEST_CASE("lanes of one warp can take turns at a lock") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(2, 32);
        auto lock = s.zeroed_workspace<i32>("lock", 1);
        s.while_([&] { return atomic_compare_exchange(lock.pointer(0), 0, 1, acquire) != 0; },
                 [] {});
        y(0, 0) += 1;
        atomic_store(lock.pointer(0), 0, mended ? release : Ordering{});
      },
      {Hazard::data_race, "y"});
  CHECK(pair.mended.at(0, 0) == 64);
}

TEST_CASE("a relaxed cluster barrier publishes no stores") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(4, 32);
        s.set_cluster_size(2);
        auto buffer = s.shared<i32>("buffer", 32);
        buffer(s.lane()) = s.block_index();
        s.cluster_arrive(mended ? MemoryOrder::release : MemoryOrder::relaxed);
        s.cluster_wait();
        y(s.block_index(), s.lane()) = buffer.on_peer(1 - s.cluster_rank())(s.lane());
        s.sync_cluster();
      },
      {Hazard::data_race, "buffer", {"store", "load"}});
  CHECK(pair.mended.at(2, 9) == 3);
}

TEST_CASE("a block-scope arrival on a peer publishes no stores") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(2, 32);
        s.set_cluster_size(2);
        const auto scope = mended ? MemoryScope::cluster : MemoryScope::block;
        const auto peer = 1 - s.cluster_rank();
        auto written = s.mbarrier("written", 32);
        auto read = s.mbarrier("read", 32);
        auto buffer = s.shared<i32>("buffer", 32);
        buffer(s.lane()) = s.block_index() + 10;
        written.on_peer(peer).arrive(scope);
        written.wait(0, scope);
        y(s.block_index(), s.lane()) = buffer.on_peer(peer)(s.lane());
        read.on_peer(peer).arrive(MemoryScope::cluster);
        read.wait(0, MemoryScope::cluster);
        buffer(s.lane()) = 0;
      },
      {Hazard::data_race, "buffer", {"store", "load"}});
  CHECK(pair.mended.at(0, 0) == 11);
}

TEST_CASE("a dependent kernel waits before it touches what an earlier one may write") {
  const auto touch = [](bool writes) -> Twins {
    return [=](Scope& s, X x, Y y, bool mended) {
      s.grid(1, 32);
      if (mended) {
        s.wait_for_previous_kernel();
      }
      y(0, s.lane()) = writes ? s.lane() : x(0, s.lane());
      s.wait_for_previous_kernel();
    };
  };
  run_twins(touch(false), {Hazard::missing_dependency_wait, "x", {"load"}});
  run_twins(touch(true), {Hazard::missing_dependency_wait, "y", {"store"}});
}

TEST_CASE("a later dependent kernel may read early what no running kernel writes") {
  const Pair pair = run_twins(
      [](Scope& s, X x, Y y, bool mended) {
        auto middle = s.workspace<i32>("middle", 32);
        s.kernel("first", [&] {
          s.grid(1, 32);
          middle(s.lane()) = x(1, s.lane());
        });
        s.kernel("second", [&] {
          s.grid(1, 32);
          const Value<i32> early = mended ? x(1, s.lane()) : middle(s.lane()).read();
          s.wait_for_previous_kernel();
          y(0, s.lane()) = early + middle(s.lane());
        });
      },
      {Hazard::missing_dependency_wait, "middle", {"load"}});
  CHECK(pair.report.kernel.ends_with("second"));
  CHECK(pair.mended.at(0, 1) == 2 * (side + 1));
}
