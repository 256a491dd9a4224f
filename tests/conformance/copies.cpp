#include <catch2/catch_test_macros.hpp>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

TEST_CASE("cp.async copies 4, 8 or 16 bytes in groups, and fills what is not valid with zeros") {
  const auto kernel = [](Scope& s, In<i32, 2> x, Out<i32, 3> y) {
    s.grid(1, 32);
    const auto i = s.lane();
    const auto stage = s.shared<i32>("stage", 2, 32, 4);
    copy_async(stage.pointer(0, i, 0), x.pointer(i, 2), 8);
    copy_async(stage.pointer(0, i, 2), x.pointer(i, 0), 4);
    copy_async(stage.pointer(0, i, 3), x.pointer(i, 1), 4);
    copy_async_commit();
    copy_async(stage.pointer(1, i, 0), x.pointer(i, 0), 16, cast<u32>(i % 5 * 4));
    copy_async_commit();

    copy_async_wait(1);
    y.store({0, i, 0}, stage.load<4>({0, i, 0}));
    copy_async_wait();
    s.sync_block();
    y.store({1, 31 - i, 0}, stage.load<4>({1, 31 - i, 0}));
  };
  const Tensor y = blank(DType::i32, {2, 32, 4});
  build({}, kernel, shape(32, 4), y)(counting({32, 4}), y);
  check_elements(y.select(0, 0), [](int i) { return (i ^ 2) + 1; });
  check_elements(y.select(0, 1), [](int i) { return i % 4 < i / 4 % 5 ? i + 1 : 0; });
}

TEST_CASE("an mbarrier can wait for other threads' cp.async") {
  const auto kernel = [](Scope& s, In<i32> x, Out<i32> y) {
    s.grid(1, 64);
    const auto i = s.thread_index();
    const auto stage = s.shared<i32>("stage", 64);
    const MBarrier landed = s.mbarrier("landed", 64);
    copy_async(stage.pointer(i), x.pointer(i), 4);
    landed.arrive_after_copies();
    landed.wait(0);
    y(i) = stage(63 - i);
  };
  const Tensor y = blank(DType::i32, {64});
  build({}, kernel)(counting({64}), y);
  check_elements(y, [](int i) { return 64 - i; });
}

TEST_CASE("bulk copies load, and store, ranges whose size is known only on the device") {
  const auto kernel = [](Scope& s, In<i32> x, Value<i32> count, Out<i32, 2> y) {
    s.grid(1, 64);
    const auto i = s.thread_index();
    const auto bytes = cast<u32>(count * 4);
    const auto stage = s.shared<i32>("stage", 64);
    const MBarrier landed = s.mbarrier("landed", 1);
    s.if_(i == 0, [&] {
      landed.expect(16);
      bulk_load(stage.pointer(0), x.pointer(60), 16, landed);
      landed.arrive_and_expect(bytes - 16);
      bulk_load(stage.pointer(4), x.pointer(0), bytes - 16, landed);
    });
    landed.wait(0);
    for (const auto row : s.range(2)) {
      s.if_(i < count, [&] { stage(i) *= 10; });
      proxy_fence();
      s.sync_block();
      s.if_(i == 0, [&] {
        bulk_store(y.pointer(row, 0), stage.pointer(0), bytes);
        bulk_commit();
        bulk_wait_for_reads();
      });
      s.sync_block();
    }
    s.if_(i == 0, [] { bulk_wait(); });
  };
  const Tensor y = zeros(DType::i32, {2, 64});
  build({Feature::tma}, kernel, shape(64), y)(counting({64}), 40, y);
  check_elements(y, [](int i) {
    const int loaded = i % 64 < 4 ? i % 64 + 61 : i % 64 - 3;
    return i % 64 >= 40 ? 0 : loaded * (i < 64 ? 10 : 100);
  });
}

TEST_CASE("a bulk copy sees ordinary stores to global memory after a proxy fence") {
  Sheet::run({Feature::tma}, {}, [](Scope& s, Sheet& t) {
    const auto scratch = s.workspace<i32>("scratch", 32);
    const auto stage = s.shared<i32>("stage", 32);
    const MBarrier landed = s.mbarrier("landed", 1);
    scratch(s.lane()) = s.lane() * 3;
    global_proxy_fence();
    s.sync_block();
    s.if_(elect(), [&] {
      landed.arrive_and_expect(128);
      bulk_load(stage.pointer(0), scratch.pointer(0), 128, landed);
    });
    landed.wait(0);
    t.expect(stage(31 - s.lane()), [](int i) { return (31 - i) * 3; });
  });
}
