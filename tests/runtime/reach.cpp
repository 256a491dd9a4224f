// Memory that a call refuses, on the simulator and on a GPU alike.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <string>
#include <vector>

import cubist;
import cubist.kernels.memory;
import cubist.testing;

namespace {

using namespace cubist;

auto says(const std::string& part) {
  return Catch::Matchers::MessageMatches(Catch::Matchers::ContainsSubstring(part));
}

void increment(Scope& s, In<i32> x, Out<i32> y) {
  const auto counter = s.zeroed_workspace<i32>("counter", 1);
  s.grid(1, 32);
  atomic_add(counter.pointer(0), 1);
  y(s.thread_index()) = x(s.thread_index()) + 1;
}

}  // namespace

TEST_CASE("host memory, freed memory and a view past its allocation are refused") {
  const Device device = testing::test_device();
  const Executable kernel = compile(device, increment);
  const Tensor x = device.upload(std::vector<i32>(64, 1));
  const Tensor y = device.allocate(DType::i32, {64});
  const Tensor host = allocate_on_host(DType::i32, {64});
  const Tensor small = device.allocate(DType::i32, {63});
  const auto check_refused = [&](const TensorView& view, const std::string& reason) {
    CHECK_THROWS_MATCHES(kernel(view, y), InputError, says(reason));
    CHECK_THROWS_MATCHES(kernel(x, view), InputError, says(reason));
    CHECK_THROWS_MATCHES(kernel.launch({.workspace = view}, x, y), InputError, says(reason));
    CHECK_THROWS_MATCHES(device.fill_bytes(view, 0), InputError, says(reason));
    if (!device.is_simulator() || view.data() == small.data()) {
      CHECK_THROWS_MATCHES(device.download<i32>(view), InputError, says(reason));
    }
  };
  check_refused(host, "device.upload");
  CHECK(Device::simulator().download<i32>(host) == std::vector<i32>(64));
  check_refused(small.as_strided({64}, {1}), "4 bytes past the end of its allocation of 252");

  Tensor freed = device.upload(std::vector<i32>(64));
  const TensorView bare = freed.at_address(freed.data());
  kernel(bare, y);
  freed = {};
  check_refused(bare, "was freed");

  kernel(x, y);
  CHECK(device.download<i32>(y.slice(0, 0, 32)) == std::vector<i32>(32, 2));
}

TEST_CASE("simulate takes host memory, but no view past a simulator's tensor") {
  const Program program = expand(sm_90a, increment);
  std::vector<i32> x(32, 1);
  std::vector<i32> y(32);
  const TensorView input(x.data(), DType::i32, {32});
  CHECK(simulate(program, {}, input, input.at_address(y.data())).outcome == Outcome::clean);
  CHECK(y == std::vector<i32>(32, 2));
  const Tensor small = Device::simulator().allocate(DType::i32, {8});
  CHECK_THROWS_MATCHES(simulate(program, {}, input, small.as_strided({32}, {1})), InputError,
                       says("96 bytes past"));
}

TEST_CASE("a workspace may lie beside an argument, but not over one") {
  const Device device = testing::test_device();
  const Executable kernel = compile(device, increment);
  const Tensor arena = device.upload(std::vector<i32>(192, 1), {3, 64});
  const TensorView x = arena.select(0, 0);
  const TensorView y = arena.select(0, 2);
  CHECK_THROWS_MATCHES(kernel.launch({.workspace = arena.slice(0, 0, 2)}, x, y), InputError,
                       says("the workspace overlaps argument"));
  CHECK_THROWS_MATCHES(kernel.launch({.workspace = arena.slice(0, 1, 2)}, x, y), InputError,
                       says("the workspace overlaps argument"));
  kernel.launch({.workspace = arena.select(0, 1)}, x, y);
  CHECK(device.download<i32>(y).front() == 2);
}

TEST_CASE("nothing writes through a read-only view") {
  const Device device = testing::test_device();
  const Executable kernel = compile(device, increment);
  const TensorView x = device.upload(std::vector<i32>(64, 1)).read_only();
  const Tensor y = device.upload(std::vector<i32>(64));
  const TensorView host = allocate_on_host(DType::i32, {64}).read_only();
  CHECK_THROWS_MATCHES(kernel(y, x.slice(0, 0, 32)), InputError, says("read-only"));
  CHECK_THROWS_MATCHES(kernel.launch({.workspace = y.read_only()}, x, device.upload(host)),
                       InputError, says("read-only"));
  CHECK_THROWS_MATCHES(simulate(kernel.program(), {}, y, host), InputError, says("read-only"));
  CHECK_THROWS_MATCHES(device.fill_bytes(x, 0), InputError, says("read-only"));
  CHECK_THROWS_MATCHES(device.download(x, host), InputError, says("read-only"));
  kernel(x, y);
  CHECK(device.download<i32>(y).front() == 2);
}

TEST_CASE("a warm library call keeps no tensor alive, and still checks its views") {
  const Device device = testing::test_device();
  const Tensor out = device.allocate(DType::f32, {4, 8});
  Tensor x = device.upload(std::vector<f32>(32), {4, 8});
  softmax(device, x, out);
  CHECK_THROWS_MATCHES(softmax(device, x, out.read_only()), InputError, says("read-only"));
  softmax(device, x, out);
  CHECK(device.download<f32>(out) == std::vector<f32>(32, 0.125F));

  const TensorView bare = x.at_address(x.data());
  x = {};
  CHECK_THROWS_MATCHES(softmax(device, bare, out), InputError, says("was freed"));
}
