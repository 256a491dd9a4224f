// What the cache of kernels asks of a GPU, seen by the fake driver.
#include <dlfcn.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "../runtime/fake_driver.hpp"
#include "../runtime/fake_gpu.hpp"

import tests.shift;

using namespace cubist;

TEST_CASE("a kernel that was captured is never unloaded, and the others are") {
  const faking::FakeGpu gpu;
  const Device device = Device::cuda();
  const OwnedStream stream = device.create_stream();
  const auto run = [&](i64 rows) {
    const auto at = [](u64 address, const Extents& extents) {
      return TensorView{reinterpret_cast<void*>(address), DType::f32, extents};
    };
    op::run<tests::Shift>(device,
                          {at(0x10000, {rows, 32}), at(0x20000, {rows, 32}), at(0x30000, {rows})},
                          {}, {.stream = stream, .exact = true});
  };
  const auto count = [&](const char* call, i64 rows) {
    return std::ranges::count(gpu.calls_of([&] { run(rows); }), call);
  };
  op::set_cache_limit(1);
  run(2);
  // The graph is dropped at once, so only the cache keeps the kernel, as for a caller's own
  // capture.
  static_cast<void>(device.capture(stream, [&] { run(2); }));
  CHECK(op::cache_statistics().captured == 1);

  CHECK(count("cuModuleUnload", 3) == 0);
  CHECK(count("cuModuleUnload", 4) == 1);
  CHECK(count("cuModuleLoadData", 2) == 0);
  CHECK(count("cuModuleLoadData", 3) == 1);
}
