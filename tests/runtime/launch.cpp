// Real kernels through `Executable`. Untagged cases run on the simulator or on a GPU alike.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

import cubist;
import cubist.testing;

namespace {

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

void add_to_each(Scope& s, InOut<i32> x, Value<i32> amount) {
  s.grid(ceil_div(x.extent(0), 64), 64);
  const auto i = s.global_index();
  s.if_(x.contains({i}), [&] { x(i) += amount; });
}

/// Two kernels, and a workspace that must start at zero on every launch.
void add_sum(Scope& s, In<i32> x, InOut<i32> total) {
  const auto partial = s.zeroed_workspace<i32>("partial", 1);
  s.kernel("gather", [&] {
    s.grid(ceil_div(x.extent(0), 64), 64);
    s.wait_for_previous_kernel();
    atomic_add(partial.pointer(0), x.load_or({s.global_index()}, 0));
  });
  s.kernel("publish", [&] {
    s.grid(1, 32);
    s.wait_for_previous_kernel();
    s.if_(s.thread_index() == 0, [&] { total(0) += partial(0); });
  });
}

void store_past_the_end(Scope& s, Out<i32> x) {
  s.grid(1, 32);
  x(s.thread_index()) = 1;
}

constexpr int line_of_the_wait = __LINE__ + 3;
void wait_for_nobody(Scope& s) {
  s.grid(1, 32);
  s.mbarrier("lonely", 1).wait(0);
}

/// Runs one of this program's hidden cases in a process of its own, and gives what it printed.
std::string output_of_child(const std::string& name) {
  const testing::ScratchFolder folder;
  const std::string log = folder.file("log");
  const pid_t child = fork();
  if (child == 0) {
    dup2(creat(log.c_str(), 0600), STDOUT_FILENO);
    dup2(STDOUT_FILENO, STDERR_FILENO);
    execl("/proc/self/exe", "child", name.c_str(), nullptr);
    _exit(127);
  }
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child);
  std::ifstream file(log);
  std::string output(std::istreambuf_iterator<char>(file), {});
  INFO(output);
  CHECK(status == 0);
  return output;
}

}  // namespace

TEST_CASE("a kernel takes tensors, views and literals") {
  const Device device = testing::test_device();
  const Executable add = compile(device, add_to_each);
  const Tensor x = device.upload(std::vector<i32>(6, 1), {2, 3});
  add(x.select(1, 2), 4);
  add(x.select(0, 0), 2.0);
  CHECK(device.download<i32>(x) == std::vector{3, 3, 7, 1, 1, 5});
  CHECK(add.warnings().empty());
  CHECK_THROWS_WITH(add(x.select(0, 0), 2.5), ContainsSubstring("i32, which cannot hold 2.5"));
  CHECK_THROWS_WITH(add(x.select(0, 0)), ContainsSubstring("expected 2 arguments"));
}

TEST_CASE("a program for sm_80 runs on a newer device") {
  const Device device = testing::test_device();
  const Tensor x = device.upload(std::vector<i32>(100, 1));
  device.load(expand(sm_80, add_to_each))(x, 1);
  CHECK(device.download<i32>(x) == std::vector<i32>(100, 2));
}

TEST_CASE("a workspace is zeroed for each launch, whoever owns it") {
  const Device device = testing::test_device();
  const Executable sum = compile(device, add_sum);
  const Tensor x = device.upload(std::vector<i32>(1000, 1));
  const Tensor total = device.upload(std::vector<i32>{0});
  const Tensor mine = device.allocate(DType::u8, {sum.workspace_bytes(x, total)});
  device.fill_bytes(mine, 0xff);
  for (int repeat = 0; repeat < 2; ++repeat) {
    sum(x, total);
    sum.launch({.workspace = mine}, x, total);
  }
  CHECK(device.download<i32>(total) == std::vector{4000});
  CHECK_THROWS_WITH(sum.launch({.workspace = mine.slice(0, 0, 1)}, x, total),
                    ContainsSubstring("the workspace must be"));
}

TEST_CASE("threads load and launch at once, and their streams share no workspace") {
  const Device device = testing::test_device();
  const Executable sum = compile(device, add_sum);
  const int repeats = device.is_simulator() ? 5 : 500;
  std::array<i32, 4> totals{};
  const auto work = [&](int id) {
    const OwnedStream stream = device.create_stream();
    const Tensor x = device.upload(std::vector<i32>(1000, 0));
    const Tensor total = device.upload(std::vector<i32>{0});
    const Executable add = compile(device, add_to_each);
    add.launch({.stream = stream}, x, id + 1);
    for (int repeat = 0; repeat < repeats; ++repeat) {
      sum.launch({.stream = stream}, x, total);
    }
    totals.at(id) = device.download<i32>(total, stream).at(0);
  };
  {
    const std::array threads{std::jthread(work, 0), std::jthread(work, 1), std::jthread(work, 2),
                             std::jthread(work, 3)};
  }
  CHECK(totals == std::array{1000 * repeats, 2000 * repeats, 3000 * repeats, 4000 * repeats});
}

TEST_CASE("a hazard on the simulator is thrown by a launch and returned by simulate") {
  const Device device = Device::simulator();
  const Executable kernel = compile(device, store_past_the_end);
  const Tensor x = device.allocate(DType::i32, {31});
  const Verdict verdict = simulate(kernel.program(), {}, x);
  REQUIRE(verdict.outcome == Outcome::hazard);
  try {
    kernel(x);
    FAIL("nothing was thrown");
  } catch (const HazardError& error) {
    CHECK(error.verdict().report->hazard == verdict.report->hazard);
    CHECK(error.what() == describe(verdict));
  }
  CHECK_NOTHROW(kernel(device.allocate(DType::i32, {32})));
}

TEST_CASE("an incomplete verdict is a warning, kept once") {
  const Device device = Device::simulator({.clusters = {0}});
  const Executable sum = compile(device, add_sum);
  const Tensor x = device.upload(std::vector<i32>(1000, 1));
  const Tensor total = device.upload(std::vector<i32>{0});
  sum(x, total);
  sum(x, total);
  REQUIRE(sum.warnings().size() == 1);
  CHECK_THAT(sum.warnings().at(0), ContainsSubstring("incomplete", Catch::CaseSensitive::No));
}

TEST_CASE("what a kernel prints reaches stdout") {
  CHECK_THAT(output_of_child("child: print"), ContainsSubstring("lane 7 says hello\n"));
}

TEST_CASE("child: print", "[.]") {
  const Device device = testing::test_device();
  const Executable kernel = compile(device, [](Scope& s) {
    s.grid(1, 32);
    s.if_(s.lane() == 7, [&] { s.print("lane {} says hello", s.lane()); });
  });
  kernel();
  device.synchronize();
}

TEST_CASE("a captured graph does nothing until it is replayed, workspace and all", "[gpu]") {
  const Device device = testing::gpu_or_skip();
  const OwnedStream stream = device.create_stream();
  const Tensor x = device.upload(std::vector<i32>(1000, 0));
  const Tensor total = device.upload(std::vector<i32>{0});
  std::vector<Executable> kernels;
  const auto graph = device.capture(stream, [&] {
    kernels = {compile(device, add_to_each), compile(device, add_sum)};
    kernels[0].launch({.stream = stream}, x, 1);
    kernels[1].launch({.stream = stream}, x, total);
    kernels[1].launch({.stream = stream}, x, total);
  });
  CHECK(device.download<i32>(total, stream) == std::vector{0});
  for (int replay = 0; replay < 3; ++replay) {
    graph(stream);
  }
  CHECK(device.download<i32>(total, stream) == std::vector{2 * (1000 + 2000 + 3000)});
}

TEST_CASE("a launch does not wait for another stream, nor for its own", "[gpu]") {
  const Device device = testing::gpu_or_skip();
  const OwnedStream waiting = device.create_stream();
  const OwnedStream releasing = device.create_stream();
  const Tensor flag = device.upload(std::vector<i32>{0});
  const Tensor seen = device.upload(std::vector<i32>{0});
  const Tensor one = device.upload(std::vector<i32>{1});
  const Executable raise = compile(device, add_sum);
  // It gives up after some seconds, so that a hidden wait fails the test instead of hanging it.
  const Executable await = compile(device, [](Scope& s, InOut<i32> signal, Out<i32> result) {
    s.grid(1, 1);
    Var<i32> polls{0};
    s.while_([&] { return (atomic_load(signal.pointer(0)) == 0) & (polls < 20'000'000); },
             [&] { polls += 1; });
    result(0) = atomic_load(signal.pointer(0));
  });
  raise.launch({.stream = releasing}, one, seen);  // the driver's first use of each may wait
  device.fill_bytes(seen, 0, releasing);
  device.synchronize(releasing);

  await.launch({.stream = waiting}, flag, seen);
  raise.launch({.stream = releasing}, one, flag);
  CHECK(device.download<i32>(seen, waiting) == std::vector{1});
}

TEST_CASE("a fault on the GPU is a DeviceFault, and the process still ends in order", "[gpu]") {
  testing::gpu_or_skip();
  CHECK_THAT(output_of_child(GENERATE("child: fault", "child: hang")),
             ContainsSubstring("All tests passed") && !ContainsSubstring("cubist: warning"));
}

TEST_CASE("a GPU opens again after its reset", "[gpu]") {
  testing::gpu_or_skip();
  CHECK_THAT(output_of_child("child: reset"),
             ContainsSubstring("All tests passed") && !ContainsSubstring("cubist: warning"));
}

TEST_CASE("child: fault", "[.]") {
  const Device device = Device::cuda();
  const Tensor x = device.allocate(DType::i32, {31});
  const Executable kernel = compile(device, store_past_the_end);
  kernel(x);
  CHECK_THROWS_AS(device.synchronize(), DeviceFault);
  CHECK_THROWS_AS(device.allocate(DType::u8, {1}), DeviceFault);
}

TEST_CASE("child: hang", "[.]") {
  const Device device = Device::cuda();
  const Executable kernel =
      device.load(expand(device.target(), wait_for_nobody), {.wait_timeout_ms = 50});
  kernel();
  CHECK_THROWS_WITH(device.synchronize(),
                    ContainsSubstring("launch.cpp:" + std::to_string(line_of_the_wait)));
}
