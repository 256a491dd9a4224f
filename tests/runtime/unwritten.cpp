// The simulator follows which bytes of a tensor were written, from call to call.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <cstring>
#include <vector>

import cubist;
import cubist.testing;

namespace {

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

template <class T>
void copy_all(Scope& s, In<T> x, Out<T> y) {
  s.grid(1, 1);
  for (const auto i : s.range(x.extent(0))) {
    y(i) = x(i);
  }
}

void count(Scope& s, InOut<i32> total) {
  s.grid(2, 32);
  atomic_add(total.pointer(0), 1);
}

template <class T>
Verdict copy_of(const TensorView& x, const SimulatorOptions& options = {}) {
  return simulate(expand(sm_90a, copy_all<T>), options, x,
                  allocate_on_host(x.dtype(), x.extents()));
}

/// The first element of `x` that a copy finds unwritten; -1 if there is none.
template <class T>
i64 first_unwritten(const TensorView& x) {
  const Verdict verdict = copy_of<T>(x);
  if (!verdict.report) {
    return -1;
  }
  CHECK(verdict.report->hazard == Hazard::unwritten_data);
  return verdict.report->element.at(0);
}

}  // namespace

TEST_CASE("an atomic add into a fresh tensor is reported, until it is filled") {
  const Device device = Device::simulator();
  const Executable kernel = compile(device, count);
  const Tensor total = device.allocate(DType::i32, {1});
  CHECK_THROWS_WITH(kernel(total),
                    ContainsSubstring("nothing wrote") && ContainsSubstring("unwritten.cpp:"));
  CHECK(simulate(kernel.program(), {}, total).outcome == Outcome::hazard);
  device.fill_bytes(total, 0);
  kernel(total);
  CHECK(device.download<i32>(total) == std::vector{64});
}

TEST_CASE("a fresh tensor may be neither an address nor a branch") {
  const Device device = Device::simulator();
  const Tensor fresh = device.allocate(DType::i32, {1});
  const Tensor y = device.allocate(DType::i32, {1});
  const Executable scatter = compile(device, [](Scope& s, In<i32> x, Out<i32> out) {
    s.grid(1, 1);
    out(x(0)) = 1;
  });
  const Executable choose = compile(device, [](Scope& s, In<i32> x, Out<i32> out) {
    s.grid(1, 1);
    s.if_(x(0) == 0, [&] { out(0) = 1; });
  });
  CHECK_THROWS_WITH(scatter(fresh, y), ContainsSubstring("reaches an address"));
  CHECK_THROWS_WITH(choose(fresh, y), ContainsSubstring("reaches a branch"));
}

TEST_CASE("kernels and fills write only the bytes that they reach") {
  const Device device = Device::simulator();
  const i64 size = GENERATE(i64{64}, i64{5'000'000}, i64{40'000'000'000});
  const TensorView x = device.allocate(DType::u8, {size}).slice(0, size - 41, 41);
  compile(device, copy_all<u8>)(device.upload(std::vector<u8>(19)), x.slice(0, 0, 19));
  CHECK(first_unwritten<u8>(x) == 19);
  device.fill_bytes(x.slice(0, 19, 22).reshaped({11, 2}).select(1, 0), 0);
  CHECK(first_unwritten<u8>(x) == 20);
  device.fill_bytes(x.slice(0, 20, 20), 0);
  CHECK(first_unwritten<u8>(x) == 40);
  CHECK(first_unwritten<u8>(x.slice(0, 0, 40)) == -1);
}

TEST_CASE("a fresh tensor downloads as NaN, and what the host writes into one counts") {
  const Device device = Device::simulator();
  const Tensor x = device.allocate(DType::f32, {GENERATE(64, 3'000'000)});
  CHECK(std::ranges::all_of(device.download<f32>(x), [](f32 value) { return std::isnan(value); }));
  std::memset(x.data(), GENERATE(0, 0xFF), 32 * sizeof(f32));
  CHECK(first_unwritten<f32>(x.slice(0, 0, 64)) == 32);
  device.download(device.upload(std::vector<f32>(32)), x.slice(0, 32, 32));
  CHECK(first_unwritten<f32>(x.slice(0, 0, 64)) == -1);
}

TEST_CASE("a launch leaves nothing of use in the caller's workspace") {
  const Device device = Device::simulator();
  const Executable kernel = compile(device, [](Scope& s) {
    const auto counter = s.zeroed_workspace<i32>("counter", 4);
    s.grid(1, 32);
    atomic_add(counter.pointer(0), 1);
  });
  const Tensor mine = device.upload(std::vector<u8>(1024));
  kernel.launch({.workspace = mine});
  CHECK(first_unwritten<u8>(mine.slice(0, 0, 64)) == 0);
  CHECK(first_unwritten<u8>(mine.slice(0, kernel.workspace_bytes(), 64)) == -1);
}

TEST_CASE("what a run left out may have written its outputs") {
  const Device device = Device::simulator();
  const SimulatorOptions partial =
      GENERATE(SimulatorOptions{.synchronisation_only = true}, SimulatorOptions{.clusters = {0}});
  const Program ones = expand(sm_90a, [](Scope& s, Out<f32> y) {
    s.grid(2, 32);
    y(s.global_index()) = 1;
  });
  const Tensor y = device.allocate(DType::f32, {64});
  CHECK(copy_of<f32>(y, {.checks = false}).outcome == Outcome::clean);
  CHECK(simulate(ones, partial, y).outcome != Outcome::hazard);
  CHECK(first_unwritten<f32>(y) == -1);
}
