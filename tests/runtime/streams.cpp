// The simulator's model of streams.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <vector>

import cubist;
import cubist.testing;

namespace {

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

void twice(Scope& s, In<i32> x, Out<i32> y) {
  s.grid(1, 32);
  const auto i = s.thread_index();
  s.if_(x.contains({i}), [&] { y(i) = x(i) * 2; });
}

struct TwoStreams {
  Device device = Device::simulator();
  OwnedStream first = device.create_stream();
  OwnedStream second = device.create_stream();
  Executable kernel = compile(device, twice);
  Tensor x = device.upload(std::vector<i32>(8, 1));
  Tensor y = device.upload(std::vector<i32>(8));
  Tensor z = device.upload(std::vector<i32>(8));
};

}  // namespace

TEST_CASE_METHOD(TwoStreams, "work that conflicts with another stream's is a race") {
  kernel.launch({.stream = first}, x, y);
  const auto races = ContainsSubstring("data race between streams");
  for (Stream other : {Stream{second}, Stream{nullptr}}) {
    CHECK_THROWS_WITH(kernel.launch({.stream = other}, y, z), races);
    CHECK_THROWS_WITH(kernel.launch({.stream = other}, z, y), races);
    CHECK_THROWS_WITH(kernel.launch({.stream = other}, z, x), races);
    CHECK_THROWS_WITH(device.fill_bytes(x.slice(0, 7, 1), 0, other), races);
    CHECK_THROWS_WITH(device.download<i32>(y, other), races && ContainsSubstring("download reads"));
    device.synchronize(other);
  }
}

TEST_CASE_METHOD(TwoStreams, "a created stream does not wait for the default one") {
  device.fill_bytes(x, 0);
  CHECK_THROWS_WITH(kernel.launch({.stream = first}, x, y),
                    ContainsSubstring("earlier: fill_bytes writes a tensor on the default stream"));
}

TEST_CASE_METHOD(TwoStreams, "each call that waits for a stream orders its work") {
  const auto produce = [&] { kernel.launch({.stream = first}, x, y); };
  SECTION("synchronize") {
    produce();
    device.synchronize(first);
  }
  SECTION("download") {
    produce();
    CHECK(device.download<i32>(z, first).size() == 8);
  }
  SECTION("time") {
    CHECK(device.time(first, produce) >= 0);
  }
  kernel.launch({.stream = second}, y, z);
  CHECK(device.download<i32>(z, second) == std::vector<i32>(8, 4));
}

TEST_CASE_METHOD(TwoStreams, "streams may share inputs, and write bytes that lie apart") {
  const TensorView pairs = y.reshaped({4, 2});
  kernel.launch({.stream = first}, x.slice(0, 0, 4), pairs.select(1, 0));
  kernel.launch({.stream = second}, x.slice(0, 0, 4), pairs.select(1, 1));
  CHECK(device.download<i32>(pairs.select(1, 0), first) == std::vector<i32>(4, 2));

  // Only what a kernel touches counts, and not all of its argument.
  kernel.launch({.stream = first}, x.slice(0, 0, 4), z);
  CHECK_NOTHROW(device.fill_bytes(z.slice(0, 4, 4), 0, second));
}

TEST_CASE_METHOD(TwoStreams, "streams may add to one counter, but not share a workspace") {
  const Executable count = compile(device, [](Scope& s, InOut<i32> total) {
    const auto own = s.zeroed_workspace<i32>("own", 1);
    s.grid(1, 32);
    atomic_add(own.pointer(0), 1);
    atomic_add(total.pointer(0), 1);
  });
  const Tensor workspace = device.allocate(DType::u8, {count.workspace_bytes(y)});
  count.launch({.stream = first, .workspace = workspace}, y);
  count.launch({.stream = second}, y);
  CHECK_THROWS_AS(device.download<i32>(y, first), HazardError);
  CHECK_THROWS_WITH(count.launch({.stream = second, .workspace = workspace}, z),
                    ContainsSubstring("writes 'workspace'"));
}

TEST_CASE_METHOD(TwoStreams, "pending work outlasts its stream, but not its tensor") {
  kernel.launch({.stream = device.create_stream()}, x, y);
  CHECK_THROWS_WITH(device.download<i32>(y), ContainsSubstring("a stream that was destroyed"));
  for (int round = 0; round < 20; ++round) {
    const Tensor reused = device.allocate(DType::i32, {1 << 20});
    CHECK_NOTHROW(device.fill_bytes(reused.slice(0, 0, 8), 0, round % 2 == 0 ? first : second));
  }
}
