// Meetings of threads that order less memory than they seem to, and the rules of setmaxnreg.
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

using Meeting = std::function<Value<i32>(Scope&, const InOut<i32>& matrix)>;

/// Each gives a value, so that it is not dropped.
std::vector<Meeting> warp_operations() {
  return {[](Scope& s, const InOut<i32>&) { return shuffle_xor(s.lane(), 1); },
          [](Scope& s, const InOut<i32>&) { return cast<i32>(ballot(s.lane() > 3)); },
          [](Scope&, const InOut<i32>&) { return cast<i32>(elect()); },
          [](Scope& s, const InOut<i32>& matrix) {
            return cast<i32>(load_matrix<1>(matrix.pointer(s.lane() % 8 * 4))[0]);
          },
          [](Scope& s, const InOut<i32>&) {
            const Value<u32> word = cast<u32>(s.lane());
            return mma_sync<i8>(Line<u32, 4>{word}, Line<u32, 2>{word}, Line<i32, 4>{0})[0];
          }};
}

/// Block 1 reads its own row, tells block 0 by an arrival of block scope, and block 0 refills it.
Kernel refill_peer(bool fences, bool meets) {
  return [=](Scope& s, X x, Y y) {
    s.grid(2, 32);
    s.set_cluster_size(2);
    const auto row = s.shared<i32>("row", 32);
    const auto empty = s.mbarrier("empty", 1);
    const auto full = s.mbarrier("full", 1);
    const TensorMap map{x, {1, 32}};
    const auto fill = [&](int index) {
      s.if_(s.lane() == 0, [&] {
        s.if_(
            s.cluster_rank() == 0, [&] { map.multicast(row.pointer(0), {index, 0}, full, 2); },
            [&] { full.arrive_and_expect(128); });
      });
    };
    const auto read = [&](int phase) {
      full.wait(phase);
      y(phase, s.lane()) = row(s.lane());
    };
    fill(1);
    s.if_(
        s.cluster_rank() == 0, [&] { empty.wait(0); },
        [&] {
          read(0);
          if (fences) {
            proxy_fence();
          }
          y(2, s.lane()) = shuffle(s.lane(), 0);
          if (meets) {
            s.sync_warp();
          }
          s.if_(s.lane() == 0, [&] { empty.on_peer(0).arrive(); });
        });
    fill(2);
    s.if_(s.cluster_rank() == 1, [&] { read(1); });
    s.sync_cluster();
  };
}

Kernel with_budgets(const std::function<void(Scope&)>& change) {
  return [=](Scope& s, X, Y y) {
    s.grid(1, 384);
    change(s);
    y(s.thread_index() / side, s.thread_index() % side) = 1;
  };
}

}  // namespace

TEST_CASE("no warp operation orders a read before another lane's write") {
  for (const Meeting& meet : warp_operations()) {
    const Pair pair = run_twins(
        [&](Scope& s, X x, Y y, bool mended) {
          s.grid(1, 32);
          const auto cells = s.shared<i32>("cells", 32);
          const auto matrix = s.shared<i32>("matrix", 32);
          cells(s.lane()) = x(0, s.lane());
          matrix(s.lane()) = 0;
          s.sync_warp();
          const Value<i32> neighbour = cells(s.lane() ^ 1);
          y(1, s.lane()) = meet(s, matrix);
          if (mended) {
            s.sync_warp();
          }
          cells(s.lane()) = 0;
          y(0, s.lane()) = neighbour;
        },
        {Hazard::data_race, "cells", {"load", "store"}});
    CHECK(pair.mended.at(0, 6) == 7);
    CHECK_THAT(pair.report.remedy, ContainsSubstring("s.sync_warp()"));
  }
}

TEST_CASE("a shuffle does not pass on one lane's wait for a copy") {
  const Pair pair = run_twins(
      [](Scope& s, X x, Y y, bool mended) {
        s.grid(1, 32);
        const auto full = s.mbarrier("full", 1);
        const auto row = s.shared<i32>("row", 32);
        s.if_(s.lane() == 0, [&] {
          full.arrive_and_expect(128);
          bulk_load(row.pointer(0), x.pointer(1, 0), 128, full);
          full.wait(0);
        });
        const Value<i32> other = shuffle_xor(s.lane(), 1);
        if (mended) {
          s.sync_warp();
        }
        y(0, s.lane()) = row(other);
      },
      {Hazard::data_race, "row", {"bulk_load", "load"}});
  CHECK(pair.mended.at(0, 2) == side + 3);
}

TEST_CASE("ldmatrix reads a row in the lanes that receive it, whichever gives its address") {
  const auto kernel = [](bool by_rows, bool syncs) -> Kernel {
    return [=](Scope& s, X, Y y) {
      s.grid(1, 32);
      const auto matrix = s.shared<i32>("matrix", 32);
      if (by_rows) {
        s.if_(s.lane() < 8, [&] { matrix.store(s.lane() * 4, Line<i32, 4>{s.lane()}); });
      } else {
        matrix(s.lane()) = s.lane() / 4;
      }
      if (syncs) {
        s.sync_warp();
      }
      y(0, s.lane()) = cast<i32>(load_matrix<1>(matrix.pointer(s.lane() % 8 * 4))[0]);
    };
  };
  run_faulty(kernel(true, false), {Hazard::data_race, "matrix", {"store", "load_matrix"}});
  CHECK(run_clean(kernel(true, true)).at(0, 13) == 3);
  CHECK(run_clean(kernel(false, false)).at(0, 13) == 3);
}

TEST_CASE("a lane needs no barrier to store the fragment that it loaded, but does for another") {
  const auto kernel = [](bool loads_transposed, bool stores_transposed) -> Kernel {
    return [=](Scope& s, X, Y y) {
      s.grid(1, 32);
      const auto matrix = s.shared<i32>("matrix", 32);
      const auto row = matrix.pointer(s.lane() % 8 * 4);
      matrix(s.lane()) = s.lane();
      s.sync_warp();
      store_matrix(row, load_matrix<1>(row, loads_transposed) * 2, stores_transposed);
      s.sync_warp();
      y(0, s.lane()) = matrix(s.lane());
    };
  };
  CHECK(run_clean(kernel(false, false)).at(0, 9) == 18);
  CHECK(run_clean(kernel(true, true)).at(0, 9) == 18);
  run_faulty(kernel(false, true), {Hazard::data_race, "matrix", {"load_matrix", "store_matrix"}});
}

TEST_CASE("neither a relaxed cluster barrier nor a block-scope arrival ends a peer's read") {
  for (const bool by_mbarrier : {false, true}) {
    const Pair pair = run_twins(
        [&](Scope& s, X, Y y, bool mended) {
          s.grid(2, 32);
          s.set_cluster_size(2);
          const auto peer = 1 - s.cluster_rank();
          const auto read = s.mbarrier("read", 32);
          const auto cells = s.shared<i32>("cells", 32);
          cells(s.lane()) = s.block_index() + 10;
          s.sync_cluster();
          y(s.block_index(), s.lane()) = cells.on_peer(peer)(s.lane());
          if (by_mbarrier) {
            const MemoryScope scope = mended ? MemoryScope::cluster : MemoryScope::block;
            proxy_fence();
            read.on_peer(peer).arrive(scope);
            read.wait(0, scope);
          } else {
            s.cluster_arrive(mended ? MemoryOrder::release : MemoryOrder::relaxed);
            s.cluster_wait();
          }
          cells(s.lane()) = 0;
          s.sync_cluster();
        },
        {Hazard::data_race, "cells", {"load", "store"}});
    CHECK(pair.mended.at(0, 0) == 11);
    CHECK_THAT(pair.report.remedy, ContainsSubstring("MemoryScope::cluster"));
  }
}

TEST_CASE("fences do not widen the scope of an arrival or of a wait") {
  const auto kernel = [](MemoryScope arrival, MemoryScope wait) -> Kernel {
    return [=](Scope& s, X, Y y) {
      s.grid(2, 1);
      s.set_cluster_size(2);
      const auto peer = 1 - s.cluster_rank();
      const auto cell = s.shared<i32>("cell", 1);
      const auto written = s.mbarrier("written", 1);
      cell.on_peer(peer)(0) = 7;
      fence();
      written.on_peer(peer).arrive(arrival);
      written.wait(0, wait);
      fence();
      y(0, s.block_index()) = cell(0);
      s.sync_cluster();
    };
  };
  using enum MemoryScope;
  run_faulty(kernel(block, cluster), {Hazard::data_race, "cell"});
  run_faulty(kernel(cluster, block), {Hazard::data_race, "cell"});
  CHECK(run_clean(kernel(cluster, cluster)).at(0, 1) == 7);
}

TEST_CASE("a peer's rank past the cluster is named as such") {
  const Report report = run_faulty(
      [](Scope& s, X, Y) {
        s.grid(2, 1);
        s.set_cluster_size(2);
        s.shared<i32>("cell", 1).on_peer(2 + s.cluster_rank())(0) = 1;
      },
      {Hazard::out_of_bounds, ""});
  CHECK_THAT(report.message, ContainsSubstring("rank given to on_peer()"));
}

TEST_CASE("a block-scope arrival on a peer covers reads that a proxy fence has ended") {
  CHECK(run_clean(refill_peer(true, true)).at(1, 5) == 2 * side + 5);
  const Expected race{Hazard::data_race, "row", {"load", "tma_load"}};
  run_faulty(refill_peer(false, true), race);
  run_faulty(refill_peer(true, false), race);
}

TEST_CASE("a relaxed cluster barrier does not keep a block alive for its peer's accesses") {
  for (const bool arrives : {false, true}) {
    run_twins(
        [&](Scope& s, X, Y y, bool mended) {
          s.grid(2, 32);
          s.set_cluster_size(2);
          const auto peer = 1 - s.cluster_rank();
          const auto cells = s.shared<i32>("cells", 32);
          const auto barrier = s.mbarrier("barrier", 32);
          cells(s.lane()) = 1;
          s.sync_cluster();
          if (arrives) {
            barrier.on_peer(peer).arrive();
          } else {
            y(s.block_index(), s.lane()) = cells.on_peer(peer)(s.lane());
          }
          if (arrives && mended) {
            barrier.wait(0);
          }
          s.cluster_arrive(mended && !arrives ? MemoryOrder::release : MemoryOrder::relaxed);
          s.cluster_wait();
        },
        {Hazard::absent_block, arrives ? "barrier" : "cells"});
  }
}

TEST_CASE("a proxy fence covers the shared memory of its own block") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(2, 32);
        s.set_cluster_size(2);
        const auto row = s.shared<i32>("row", 32);
        s.sync_cluster();
        row.on_peer(1 - s.cluster_rank())(s.lane()) = s.block_index() + 10;
        proxy_fence();
        s.sync_cluster();
        s.if_(s.lane() == 0, [&] {
          if (mended) {
            proxy_fence();
          }
          bulk_store(y.pointer(s.block_index(), 0), row.pointer(0), 128);
          bulk_commit();
          bulk_wait();
        });
      },
      {Hazard::missing_proxy_fence, "row", {"store", "bulk_store"}});
  CHECK(pair.mended.at(0, 3) == 11);
  CHECK_THAT(pair.report.remedy, ContainsSubstring("the block that owns the memory"));
}

TEST_CASE("a bulk store over what was loaded needs the global proxy fence") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 32);
        const auto row = s.shared<i32>("row", 32);
        row(s.lane()) = y(0, s.lane()) + 1;
        proxy_fence();
        if (mended) {
          global_proxy_fence();
        }
        s.sync_warp();
        s.if_(s.lane() == 0, [&] {
          bulk_store(y.pointer(0, 0), row.pointer(0), 128);
          bulk_commit();
          bulk_wait();
        });
      },
      {Hazard::missing_proxy_fence, "y", {"load", "bulk_store"}});
  CHECK(pair.mended.at(0, 31) == 1);
  CHECK_THAT(pair.report.remedy, ContainsSubstring("global_proxy_fence()"));
}

TEST_CASE("the init fence covers only its own thread's initialisations") {
  run_twins(
      [](Scope& s, X, Y, bool mended) {
        s.grid(2, 64);
        s.set_cluster_size(2);
        const MBarrier barrier{s.shared<u64>("barrier", 1).pointer(0)};
        s.if_(s.thread_index() == 0, [&] { barrier.initialize(64); });
        s.sync_block();
        s.if_(s.thread_index() == (mended ? 0 : 32), [] { mbarrier_init_fence(); });
        s.cluster_arrive(MemoryOrder::relaxed);
        s.cluster_wait();
        barrier.on_peer(1 - s.cluster_rank()).arrive();
        barrier.wait(0);
      },
      {Hazard::uninitialised_barrier, "barrier"});
}

TEST_CASE("a wait for a wgmma orders no ordinary access of the other warps") {
  run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 128);
        const auto operand = s.shared<bf16>("operand", 1024);
        const auto cells = s.shared<i32>("cells", 128);
        operand.store(s.thread_index() * 8, Line<bf16, 8>{bf16{1.0F}});
        cells(s.thread_index()) = 1;
        proxy_fence();
        s.sync_block();
        const Value<i32> other = cells(127 - s.thread_index());
        Var<Line<f32, 4>> sums = Line<f32, 4>{0.0F};
        const auto descriptor =
            matrix_descriptor(operand.pointer(0), {.leading_bytes = 128, .stride_bytes = 256});
        wgmma_fence();
        wgmma<bf16>(sums, descriptor, descriptor);
        wgmma_commit();
        wgmma_wait();
        if (mended) {
          s.sync_block();
        }
        cells(s.thread_index()) = 0;
        y(s.warp(), s.lane()) = other + cast<i32>(sums.read()[0]);
      },
      {Hazard::data_race, "cells", {"load", "store"}});
}

TEST_CASE("all four warps of a warpgroup run the same setmaxnreg") {
  const Expected expected{Hazard::divergence, ""};
  run_faulty(with_budgets([](Scope& s) { s.if_(s.warp() == 0, [&] { s.shrink_registers(40); }); }),
             expected);
  run_faulty(
      with_budgets([](Scope& s) {
        s.if_(s.warp() % 4 < 2, [&] { s.shrink_registers(40); }, [&] { s.shrink_registers(80); });
      }),
      expected);
  const Run run = run_clean(
      with_budgets([](Scope& s) { s.if_(s.warp() < 4, [&] { s.shrink_registers(40); }); }));
  CHECK(run.at(5, 63) == 1);
}

TEST_CASE("a warpgroup passes a barrier between two setmaxnreg") {
  const auto twice = [](bool syncs) {
    return with_budgets([=](Scope& s) {
      s.shrink_registers(40);
      if (syncs) {
        s.sync_block();
      }
      s.grow_registers(168);
    });
  };
  run_faulty(twice(false), {Hazard::divergence, "", {"set_registers", "set_registers"}});
  CHECK(run_clean(twice(true)).at(5, 63) == 1);
}

TEST_CASE("some thread of a dependent kernel must wait for the previous one") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 32);
        s.if_(s.lane() < (mended ? 16 : 32) + s.block_index(), [&] { s.return_(); });
        s.wait_for_previous_kernel();
        y(0, s.lane()) = 1;
      },
      {Hazard::missing_dependency_wait, ""});
  CHECK(pair.mended.at(0, 16) == 1);
}

TEST_CASE("a hazard in a ring has a remedy in the ring's words") {
  const auto kernel = [](bool releases) -> Kernel {
    return [=](Scope& s, X x, Y y) {
      s.grid(1);
      const Ring ring{s, 1, tile_of(x, 64, 8)};
      const auto produce = [&] {
        ring.load(x.at(0, 0));
        ring.load(x.at(0, 8));
      };
      const auto consume = [&] {
        for (const int column : {0, 8}) {
          const auto slot = ring.acquire();
          if (releases) {
            slot.release();
          }
          copy(y.at(0, column), to_registers(slot.tile<0>()));
        }
      };
      roles(s, producer(produce), consumers(1, consume));
    };
  };
  for (const bool releases : {false, true}) {
    const Verdict verdict = run_once(kernel(releases)).verdict;
    REQUIRE(verdict.report);
    CHECK_THAT(verdict.report->remedy, ContainsSubstring("release()"));
  }
}
