// Which memory a launch takes from a fake driver, and which a graph keeps.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <chrono>
#include <set>
#include <thread>

#include "fake_gpu.hpp"

using namespace cubist;
using namespace cubist::faking;

TEST_CASE("a launch takes every kind of memory that the driver knows, up to its end") {
  using enum FakeMemory::Kind;
  const FakeGpu fake;
  const Executable kernel = Device::cuda().load(Sketch().program);
  const FakeMemory::Kind kind = GENERATE(device, pinned, managed, pooled, mapped);
  fake->foreign = {{0x10000, kind == mapped ? 65536U : 4096U, kind, 4096}};
  CHECK_NOTHROW(kernel(matrix(2, 1024)));
  CHECK_NOTHROW(kernel(matrix(1, 1024, 0x10800)));
  CHECK_THROWS_MATCHES(kernel(matrix(1, 1025, 0x10800)), InputError, says("past the end of"));
  CHECK_THROWS_MATCHES(kernel(matrix(1, 1, 0x11000)), InputError,
                       says("argument 'x', bf16[1, 1], is not memory that Fake GPU 0 can reach"));

  fake->foreign.push_back({0x11000, 4096, kind, 4096});
  if (kind == mapped || kind == pinned) {
    fake->foreign.front().bytes = 4096;
    CHECK_NOTHROW(kernel(matrix(4, 1024)));
  } else {
    CHECK_THROWS_MATCHES(kernel(matrix(4, 1024)), InputError, says("4096 bytes past the end"));
  }
}

TEST_CASE("another GPU's memory needs peer access, and memory that its owner freed is refused") {
  const FakeGpu fake;
  const Executable kernel = Device::cuda().load(Sketch().program);
  fake->foreign = {{.first = 0x10000, .bytes = 64, .ordinal = 1, .is_accessible = false}};
  CHECK_THROWS_MATCHES(kernel(matrix(1, 8)), InputError, says("lies on GPU 1"));
  fake->foreign.front().is_accessible = true;
  CHECK_NOTHROW(kernel(matrix(1, 8)));
  fake->foreign.clear();
  std::this_thread::sleep_for(std::chrono::milliseconds(1));  // as a free would take
  CHECK_THROWS_MATCHES(kernel(matrix(1, 8)), InputError, says("was freed"));
}

TEST_CASE("a GPU checks its own tensors without the driver, and refuses the host's") {
  const FakeGpu fake;
  const Device device = Device::cuda();
  const Executable kernel = device.load(Sketch().program);
  Tensor x = device.allocate(DType::bf16, {2, 8});
  const TensorView bare = x.at_address(x.data());
  kernel(bare);
  CHECK_THROWS_MATCHES(kernel(bare.as_strided({3, 8}, {8, 1})), InputError, says("16 bytes past"));
  CHECK(std::ranges::count(fake->calls, "cuPointerGetAttributes") == 0);
  CHECK_THROWS_MATCHES(simulate(kernel.program(), {}, x), InputError, says("lies on a GPU"));
  CHECK_THROWS_MATCHES(Device::simulator().upload(x), InputError, says("lies on a GPU"));
  x = {};
  CHECK_THROWS_MATCHES(kernel(bare), InputError, says("was freed"));

  const Tensor simulated = Device::simulator().allocate(DType::bf16, {2, 8});
  CHECK_THROWS_MATCHES(kernel(simulated), InputError, says("is a simulator's tensor"));
  CHECK_THROWS_MATCHES(device.fill_bytes(simulated, 0), InputError, says("a simulator's tensor"));
  CHECK(fake->launches.size() == 1);
}

TEST_CASE("a capture takes an address that its graph will allocate, but not the host's") {
  const FakeGpu fake;
  fake->foreign.clear();
  const Device device = Device::cuda();
  const OwnedStream stream = device.create_stream();
  const Executable kernel = device.load(Sketch().program);
  const auto capture = [&](const TensorView& x) {
    return device.capture(stream, [&] { kernel.launch({.stream = stream}, x); });
  };
  CHECK_NOTHROW(capture(matrix(1, 8)));
  CHECK_THROWS_AS(capture(allocate_on_host(DType::bf16, {1, 8})), InputError);
  CHECK_THROWS_AS(kernel(matrix(1, 8)), InputError);
}

TEST_CASE("a captured graph keeps its tensors and executables alive") {
  const FakeGpu fake;
  const Device device = Device::cuda();
  const OwnedStream stream = device.create_stream();
  const int live = fake->live_objects;
  const auto work = [&] {
    const Tensor x = device.allocate(DType::bf16, {2, 8});
    device.load(Sketch().program).launch({.stream = stream}, x.at_address(x.data()));
    device.fill_bytes(device.allocate(DType::u8, {1}), 0, stream);
  };
  auto graph = device.capture(stream, work);
  CHECK(fake->live_objects == live + 4);
  graph = device.capture(stream, work, {.keeps_memory = false});
  CHECK(fake->live_objects == live + 2);
  graph = nullptr;
  CHECK(fake->live_objects == live);
}

TEST_CASE("a graph owns one workspace for each stream, and holds no allocation") {
  const FakeGpu fake;
  Sketch sketch;
  sketch.add_workspace();
  fake->parameter_bytes = {8};
  const Device device = Device::cuda();
  const OwnedStream stream = device.create_stream();
  const OwnedStream forked = device.create_stream();
  const Executable kernel = device.load(sketch.program);
  const auto workspace = [&](int launch) { return fake->launches.at(launch).parameters.at(0); };
  const auto capture = [&] {
    return device.capture(stream, [&] {
      kernel.launch({.stream = stream}, matrix(1, 2));
      kernel.launch({.stream = stream}, matrix(1, 1));
      kernel.launch({.stream = forked}, matrix(1, 2));
    });
  };
  auto first = capture();
  const auto second = capture();
  CHECK(std::ranges::count(fake->calls, "cuMemAllocFromPoolAsync") == 0);
  CHECK(workspace(0) == workspace(1));
  CHECK(std::set{workspace(0), workspace(2), workspace(3), workspace(5)}.size() == 4);

  first = nullptr;
  const auto third = capture();
  CHECK(std::set{workspace(6), workspace(8)} == std::set{workspace(0), workspace(2)});
}
