// cp.async, bulk copies and TMA.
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

constexpr int row_bytes = side * 4;

/// Loads row 2 of x by a bulk copy, and stores it to y.
Kernel load_row(int announced, bool arrives, bool waits) {
  return [=](Scope& s, X x, Y y) {
    s.grid(1, 64);
    auto full = s.mbarrier("full", 1);
    auto row = s.shared<i32>("row", side);
    s.if_(s.thread_index() == 0, [&] {
      bulk_load(row.pointer(0), x.pointer(2, 0), row_bytes, full);
      arrives ? full.arrive_and_expect(announced) : full.expect(announced);
    });
    waits ? full.wait(0) : s.sync_block();
    y(0, s.thread_index()) = row(s.thread_index());
    full.wait(0);
  };
}

/// Stores a row of thread indices through TMA.
Kernel store_row(const std::function<void(Scope&, X)>& fence, bool drains = true) {
  return [=](Scope& s, X x, Y y) {
    s.grid(1, 64);
    auto row = s.shared<i32>("row", side);
    row(s.thread_index()) = s.thread_index();
    fence(s, x);
    s.sync_block();
    s.if_(s.thread_index() == 0, [&] {
      TensorMap(y, {1, side}).store({3, 0}, row.pointer(0));
      bulk_commit();
      if (drains) {
        bulk_wait_for_reads();
      }
    });
  };
}

/// Loads one box of `elements` elements, and copies it out as it lies in shared memory.
Run dump_box(int elements, const std::function<void(X, const Address&, const MBarrier&)>& load) {
  return run_clean([=](Scope& s, X x, Y y) {
    s.grid(1, 32);
    auto full = s.mbarrier("full", 1);
    auto box = s.aligned_shared<i32>("box", 1024, elements);
    s.if_(elect(), [&] {
      full.arrive_and_expect(4 * elements);
      load(x, box.pointer(0), full);
    });
    full.wait(0);
    for (auto i : s.range(s.lane(), elements, 32)) {
      y(i / side, i % side) = box(i);
    }
  });
}

/// Stores a box of ones to any view, without the launch checks that keep TMA from bad ones.
Program unguarded_store() {
  const auto kernel = [](Scope& s, TmaOut<i32> out) {
    s.grid(2, 1);
    auto box = s.shared<i32>("box", 8);
    box.store(0, Line<i32, 8>{1});
    proxy_fence();
    TensorMap(out, {1, 8}).store({s.block_index(), 0}, box.pointer(0));
    bulk_commit();
    bulk_wait();
  };
  Program program = expand(sm_90a, kernel, any_tensor("out"));
  program.plan.checks.clear();
  return program;
}

Report report_of(const Program& program, const TensorView& view) {
  const Verdict verdict = simulate(program, {}, view);
  REQUIRE(verdict.report);
  return *verdict.report;
}

}  // namespace

TEST_CASE("a bulk copy's destination is read only after its wait") {
  CHECK(run_clean(load_row(row_bytes, true, true)).at(0, 5) == 2 * side + 5);
  run_faulty(load_row(row_bytes, true, false),
             {Hazard::unfinished_copy, "row", {"bulk_load", "load"}});
}

TEST_CASE("bytes expected with nobody to arrive are reported with the barrier's counts") {
  const Report report =
      run_faulty(load_row(row_bytes, false, true), {Hazard::deadlock, "full", {"mbarrier_wait"}});
  CHECK(report.waits[0].expected == 1);
  CHECK(report.waits[0].actual == 0);
  CHECK(report.waits[0].expected_bytes == row_bytes);
  CHECK(report.waits[0].actual_bytes == row_bytes);
}

TEST_CASE("a wrong byte count is reported") {
  for (const int announced : {row_bytes + 16, row_bytes - 16}) {
    const Report report = run_faulty(load_row(announced, true, true), {Hazard::deadlock, "full"});
    CHECK(report.waits[0].expected_bytes == announced);
    CHECK(report.waits[0].actual_bytes == row_bytes);
  }
}

TEST_CASE("a phase that completes without one of its copies is reported") {
  run_twins(
      [](Scope& s, X x, Y, bool mended) {
        s.grid(1, 1);
        auto full = s.mbarrier("full", 1);
        auto rows = s.shared<i32>("rows", 2, side);
        full.arrive_and_expect(mended ? 2 * row_bytes : row_bytes);
        bulk_load(rows.pointer(0, 0), x.pointer(0, 0), row_bytes, full);
        bulk_load(rows.pointer(1, 0), x.pointer(1, 0), row_bytes, full);
        full.wait(0);
      },
      {Hazard::miscounted_barrier, "full", {"bulk_load", "bulk_load"}});
}

TEST_CASE("shared stores need a proxy fence before a TMA store") {
  const Expected missing{Hazard::missing_proxy_fence, "row", {"store", "tma_store"}};
  CHECK(run_clean(store_row([](Scope&, X) { proxy_fence(); })).at(3, 50) == 50);
  run_faulty(store_row([](Scope&, X) {}), missing);
  run_faulty(store_row([](Scope&, X) { global_proxy_fence(); }), missing);
  run_faulty(store_row([](Scope& s, X x) {
               for ([[maybe_unused]] auto trip : s.range(x(0, 0))) {
                 proxy_fence();
               }
             }),
             missing);
}

TEST_CASE("a proxy fence counts anywhere on the path, and nowhere else") {
  run_twins(
      [](Scope& s, X x, Y y, bool mended) {
        store_row([&](Scope&, X) {
          if (mended) {
            s.sync_block();
          }
          s.if_(s.thread_index() == 0, [] { proxy_fence(); });
        })(s, x, y);
      },
      {Hazard::missing_proxy_fence, "row", {"store", "tma_store"}});
}

TEST_CASE("shared loads need a proxy fence before a copy overwrites them") {
  run_twins(
      [](Scope& s, X x, Y y, bool mended) {
        s.grid(1, 64);
        auto full = s.mbarrier("full", 1);
        auto buffer = s.shared<i32>("buffer", side);
        for (auto row : s.range(2)) {
          s.if_(s.thread_index() == 0, [&] {
            full.arrive_and_expect(row_bytes);
            bulk_load(buffer.pointer(0), x.pointer(row, 0), row_bytes, full);
          });
          full.wait(cast<u32>(row));
          y(row, s.thread_index()) = buffer(s.thread_index());
          if (mended) {
            proxy_fence();
          }
          s.sync_block();
        }
      },
      {Hazard::missing_proxy_fence, "buffer", {"load", "bulk_load"}});
}

TEST_CASE("a block does not exit while a store reads its memory") {
  const Report report = run_faulty(store_row([](Scope&, X) { proxy_fence(); }, false),
                                   {Hazard::absent_block, "row", {"exit", "tma_store"}});
  CHECK(describe(*report.site).ends_with("exit at the kernel's end"));
}

TEST_CASE("a store's source is reused only after the wait for its group") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 32);
        auto buffers = s.shared<i32>("buffers", 2, 32);
        const auto leads = elect();
        for (auto row : s.range(5)) {
          s.if_(leads, [&] { bulk_wait_for_reads(mended ? 1 : 2); });
          s.sync_warp();
          buffers(row % 2, s.lane()) = row;
          proxy_fence();
          s.sync_warp();
          s.if_(leads, [&] {
            bulk_store(y.pointer(row, 0), buffers.pointer(row % 2, 0), 128);
            bulk_commit();
          });
        }
        s.if_(leads, [] { bulk_wait_for_reads(); });
      },
      {Hazard::source_in_use, "buffers", {"store", "bulk_store"}});
  CHECK(pair.mended.at(2, 31) == 2);
  CHECK(pair.mended.at(4, 0) == 4);
}

TEST_CASE("a wait for a store's reads says nothing of its writes") {
  run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(1, 1);
        auto buffer = s.shared<i32>("buffer", 4);
        buffer.store(0, Line<i32, 4>{7});
        proxy_fence();
        bulk_store(y.pointer(0, 0), buffer.pointer(0), 16);
        bulk_commit();
        mended ? bulk_wait() : bulk_wait_for_reads();
        y(1, 0) = y(0, 0);
      },
      {Hazard::unfinished_copy, "y", {"load", "bulk_store"}});
}

TEST_CASE("cp.async is waited for by group, in the thread that issued it") {
  const auto kernel = [](int pending, bool syncs) -> Kernel {
    return [=](Scope& s, X x, Y y) {
      s.grid(1, 16);
      auto rows = s.shared<i32>("rows", 2, side);
      const auto column = s.lane() * 4;
      for (int row = 0; row < 2; ++row) {
        copy_async(rows.pointer(row, column), x.pointer(row + 1, column), 16, 12);
        copy_async_commit();
      }
      copy_async_wait(pending);
      if (syncs) {
        s.sync_warp();
      }
      y(0, s.lane()) = rows(0, s.lane());
      copy_async_wait();
    };
  };
  const Run run = run_clean(kernel(1, true));
  CHECK(run.at(0, 6) == side + 6);
  CHECK(run.at(0, 7) == 0);
  const Expected early{Hazard::unfinished_copy, "rows", {"load", "copy_async"}};
  run_faulty(kernel(2, true), early);
  run_faulty(kernel(1, false), early);
}

TEST_CASE("a lane that has waited sees its own cp.async") {
  const Run run = run_clean([](Scope& s, X x, Y y) {
    s.grid(1, 32);
    auto row = s.shared<i32>("row", 32);
    copy_async(row.pointer(s.lane()), x.pointer(1, s.lane()), 4);
    copy_async_commit();
    copy_async_wait();
    y(0, s.lane()) = row(s.lane());
  });
  CHECK(run.at(0, 31) == side + 31);
}

TEST_CASE("cp.async can complete on an mbarrier") {
  const Pair pair = run_twins(
      [](Scope& s, X x, Y y, bool mended) {
        s.grid(1, 64);
        auto full = s.mbarrier("full", 64);
        auto row = s.shared<i32>("row", side);
        copy_async(row.pointer(s.thread_index()), x.pointer(1, s.thread_index()), 4);
        mended ? full.arrive_after_copies() : full.arrive();
        full.wait(0);
        y(0, s.thread_index()) = row(63 - s.thread_index());
      },
      {Hazard::unfinished_copy, "row", {"load", "copy_async"}});
  CHECK(pair.mended.at(0, 0) == side + 63);
}

TEST_CASE("a multicast waits for the readers in every block that it writes to") {
  const Pair pair = run_twins(
      [](Scope& s, X x, Y y, bool mended) {
        s.grid(2, 32);
        s.set_cluster_size(2);
        auto full = s.mbarrier("full", 1);
        auto buffer = s.shared<i32>("buffer", 32);
        const auto leads = elect();
        for (auto row : s.range(2)) {
          s.if_(leads, [&] { full.arrive_and_expect(128); });
          s.if_(leads & (s.cluster_rank() == 0),
                [&] { TensorMap(x, {1, 32}).multicast(buffer.pointer(0), {row, 0}, full, 3); });
          full.wait(cast<u32>(row));
          s.sync_cluster();
          y(row * 2 + s.cluster_rank(), s.lane()) = buffer(s.lane());
          proxy_fence();
          mended ? s.sync_cluster() : s.sync_block();
        }
      },
      {Hazard::data_race, "buffer", {"load", "tma_load"}, Hazard::unfinished_copy});
  CHECK(pair.mended.at(3, 4) == side + 4);
}

TEST_CASE("TMA swizzles 16-byte chunks by the address") {
  for (const SwizzleWidth width : {SwizzleWidth::b32, SwizzleWidth::b64, SwizzleWidth::b128}) {
    const int columns = static_cast<int>(width) / 4;
    const Run run = dump_box(16 * columns, [&](X x, const Address& to, const MBarrier& full) {
      TensorMap(x, {16, columns}, {.swizzle = width}).load(to, {1, 4}, full);
    });
    for (int i = 0; i < 16 * columns; ++i) {
      const int place = i ^ (i / 32 % (columns / 4) * 4);
      REQUIRE(run.y[place] == (1 + i / columns) * side + 4 + i % columns);
    }
  }
}

TEST_CASE("TMA fills what overhangs, and follows element strides") {
  const Run run = dump_box(3 * 8, [](X x, const Address& to, const MBarrier& full) {
    TensorMap(x, {6, 8}, {.element_strides = {2, 1}}).load(to, {60, -4}, full);
  });
  const std::vector<i32> box(run.y.begin(), run.y.begin() + 24);
  CHECK(box == std::vector<i32>{0,    0,    0,    0,    3840, 3841, 3842, 3843, 0, 0, 0, 0,
                                3968, 3969, 3970, 3971, 0,    0,    0,    0,    0, 0, 0, 0});
}

TEST_CASE("a box starts at a multiple of 16 bytes") {
  const Report report = run_faulty(
      [](Scope& s, X x, Y) {
        s.grid(1, 1);
        TensorMap(x, {1, 4}).load(s.shared<i32>("box", 4).pointer(0), {5, x(0, 2)},
                                  s.mbarrier("full", 1));
      },
      {Hazard::misaligned, "x", {"tma_load"}});
  CHECK(report.element == std::vector<i64>{5, 2});
}

TEST_CASE("a TMA store that spills past a ragged row is out of bounds") {
  const Tensor whole = Device::simulator().allocate(DType::i32, {2, 8});
  CHECK(simulate(unguarded_store(), {}, whole.slice(1, 0, 4)).outcome == Outcome::clean);
  const Report report = report_of(unguarded_store(), whole.slice(1, 0, 5));
  CHECK(report.hazard == Hazard::out_of_bounds);
  CHECK(report.element.at(1) == 5);
  CHECK(report.message.find("12 bytes") != std::string::npos);
}

TEST_CASE("a tensor map or a launch that the driver would refuse is reported") {
  const Tensor whole = Device::simulator().allocate(DType::i32, {2, 12});
  const auto refusal = [](const Program& program, const TensorView& view) {
    const Report report = report_of(program, view);
    CHECK(report.hazard == Hazard::invalid_launch);
    return report.message;
  };
  Program program = unguarded_store();
  CHECK_THAT(refusal(program, whole.slice(1, 1, 8)), ContainsSubstring("4 bytes past"));
  CHECK_THAT(refusal(program, TensorView(whole.data(), DType::i32, {2, 8}, {9, 1})),
             ContainsSubstring("stride of 36 bytes"));
  program.plan.launches[0].tensor_maps[0].box[1] = 257;
  CHECK_THAT(refusal(program, whole), ContainsSubstring("extent of 257"));
  program.kernels[0].cluster_size = 4;
  CHECK_THAT(refusal(program, whole), ContainsSubstring("clusters of 4"));
}

TEST_CASE("TMA reductions from several blocks add up, where stores race") {
  const Pair pair = run_twins(
      [](Scope& s, X, Y y, bool mended) {
        s.grid(3, 32);
        auto row = s.shared<i32>("row", 32);
        row(s.lane()) = s.lane();
        proxy_fence();
        s.sync_warp();
        s.if_(elect(), [&] {
          const TensorMap map(y, {1, 32});
          mended ? map.reduce(AtomicOp::add, {0, 48}, row.pointer(0))
                 : map.store({0, 48}, row.pointer(0));
          bulk_commit();
          bulk_wait();
        });
      },
      {Hazard::data_race, "y", {"tma_store", "tma_store"}});
  CHECK(pair.report.remedy.starts_with("give each element one writer"));
  CHECK(pair.mended.at(0, 63) == 3 * 15);
  CHECK(pair.mended.at(1, 0) == 0);
}

TEST_CASE("im2col walks the windows of a padded, strided convolution") {
  static constexpr int pixels = 12;
  const Program program = expand(
      sm_90a,
      [](Scope& s, In<i32, 4> image, Out<i32, 2> patches) {
        s.grid(1, 1);
        auto full = s.mbarrier("full", 1);
        auto box = s.shared<i32>("box", pixels, 4);
        const Im2colMap map(image, {{-1, -1}, {-1, -1}, {2, 2}, pixels, 4});
        full.arrive_and_expect(map.box_bytes());
        map.load(box.pointer(0, 0), {0, -1, 1, 0}, {1, 2}, full);
        full.wait(0);
        for (auto pixel : s.range(pixels)) {
          patches(pixel, 0) = box(pixel, 1);
        }
      },
      shape(2, 3, 5, 4), shape(pixels, 1));
  const Device device = Device::simulator();
  std::vector<i32> image;
  image.reserve(120);
  for (int i = 0; i < 120; ++i) {
    image.push_back(i);
  }
  const Tensor patches = device.allocate(DType::i32, {pixels, 1});
  device.load(program)(device.upload(image, {2, 3, 5, 4}), patches);

  std::vector<i32> expected;
  for (int window = 1; window <= pixels; ++window) {
    const int n = window / 6;
    const int h = window / 3 % 2 * 2 - 1 + 1;
    const int w = window % 3 * 2 - 1 + 2;
    expected.push_back(n < 2 && w < 5 ? ((n * 3 + h) * 5 + w) * 4 + 1 : 0);
  }
  CHECK(device.download<i32>(patches) == expected);
}
