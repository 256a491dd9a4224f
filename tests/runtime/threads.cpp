// The runtime from several threads at once. `toolchain/do check threads` runs these under
// ThreadSanitizer; Catch2's macros stay on the main thread.
#include <dlfcn.h>

#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <functional>
#include <future>
#include <latch>
#include <string>
#include <vector>

#include "fake_driver.hpp"

import cubist;
import cubist.testing;

/// NVRTC is not instrumented, so ThreadSanitizer sees the mutexes that it makes on first use, but
/// not how it publishes them.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __tsan_default_suppressions() {
  return "called_from_lib:libnvrtc.so";
}

namespace {

using namespace cubist;

constexpr int thread_count = 4;
constexpr int rounds = 20;

/// What `work` gives on each of several threads that start together.
std::vector<i64> on_threads(const std::function<i64(int)>& work) {
  std::latch start{thread_count};
  std::vector<std::future<i64>> futures;
  futures.reserve(thread_count);
  for (int id = 0; id < thread_count; ++id) {
    futures.push_back(std::async(std::launch::async, [&, id] {
      start.arrive_and_wait();
      return work(id);
    }));
  }
  std::vector<i64> results;
  results.reserve(thread_count);
  for (std::future<i64>& future : futures) {
    results.push_back(future.get());
  }
  return results;
}

void fill(Scope& s, Out<i32> x, i32 value) {
  s.grid(1, 32);
  x.store_if({s.thread_index()}, value);
}

/// Two kernels and a workspace.
void add_sum(Scope& s, In<i32> x, InOut<i32> total) {
  const auto partial = s.zeroed_workspace<i32>("partial", 1);
  s.kernel("gather", [&] {
    s.grid(1, 32);
    s.wait_for_previous_kernel();
    atomic_add(partial.pointer(0), x.load_or({s.thread_index()}, 0));
  });
  s.kernel("publish", [&] {
    s.grid(1, 1);
    s.wait_for_previous_kernel();
    total(0) += partial(0);
  });
}

/// Its launches encode a tensor map.
void zero_tile(Scope& s, TmaOut<bf16> to) {
  s.grid(1, 128);
  copy(to.at(0, 0), cast<bf16>(accumulator(64, 64)));
}

}  // namespace

TEST_CASE("threads expand, load and simulate at once, and share an executable", "[threads]") {
  const Device device = Device::simulator();
  const Executable sum = compile(device, add_sum);
  const auto totals = on_threads([&](int id) {
    const Tensor x = device.allocate(DType::i32, {32});
    const Tensor total = device.upload(std::vector<i32>{0});
    compile(device, fill, any_tensor(), id)(x);
    for (int round = 0; round < rounds; ++round) {
      sum(x, total);
    }
    return device.download<i32>(total).at(0) + std::ssize(sum.warnings());
  });
  CHECK(totals == std::vector<i64>{0, 32 * rounds, 64 * rounds, 96 * rounds});
}

TEST_CASE("threads open a GPU, compile into one cache, and share its executables", "[threads]") {
  const testing::ScopedVariable choice{"CUBIST_CUDA_DRIVER", CUBIST_FAKE_DRIVER};
  void* const library = dlopen(CUBIST_FAKE_DRIVER, RTLD_NOW);
  REQUIRE(library != nullptr);
  const auto own_driver = reinterpret_cast<FakeDriver* (*)()>(dlsym(library, "fake_driver"));

  const auto ids = on_threads([](int id) {
    const Device device = Device::cuda();
    const Tensor x = device.allocate(DType::i32, {32});
    compile(device, fill, any_tensor(), id / 2)(x);
    return static_cast<i64>(device.id());
  });
  const Device device = Device::cuda();
  CHECK(ids == std::vector(thread_count, static_cast<i64>(device.id())));

  const Executable sum = compile(device, add_sum);
  const Executable tile = compile(device, zero_tile);
  const auto own_launches = on_threads([&](int id) {
    const OwnedStream stream = device.create_stream();
    const Tensor x = device.upload(std::vector<i32>(32, id));
    const Tensor total = device.upload(std::vector<i32>{0});
    const Tensor to = device.allocate(DType::bf16, {64, 64});
    i64 right = 0;
    for (int round = 0; round < rounds; ++round) {
      own_driver()->parameter_bytes = {};
      sum.launch({.stream = stream}, x, total);

      // The fake driver puts a tensor's address in the first word of its map.
      own_driver()->parameter_bytes = {128};
      tile.launch({.stream = stream}, to);
      const u64 address = own_driver()->launches.back().parameters.at(0).at(0);
      right += address == reinterpret_cast<u64>(to.data()) ? 1 : 0;
    }
    device.synchronize(stream);
    return right;
  });
  CHECK(own_launches == std::vector<i64>(thread_count, rounds));
}
