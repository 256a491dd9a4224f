// How the runtime finds its driver, NVRTC and a GPU.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

#include "fake_gpu.hpp"

using namespace cubist;
using namespace cubist::faking;

namespace {

std::string stderr_of(const std::function<void()>& work) {
  const testing::ScratchFolder folder;
  const int original = dup(STDERR_FILENO);
  const int log = creat(folder.file("log").c_str(), 0600);
  REQUIRE((original >= 0 && log >= 0));
  dup2(log, STDERR_FILENO);
  work();
  dup2(original, STDERR_FILENO);
  close(original);
  close(log);
  std::ifstream file(folder.file("log"));
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace

TEST_CASE("each way of having no usable driver gets its own message") {
  const FakeGpu fake;
  const auto refused = [](const std::string& part) {
    CHECK_THROWS_MATCHES(Device::cuda(), DeviceError, says(part));
    const Device fallback = Device::best();
    CHECK(fallback.is_simulator());
    CHECK_THAT(fallback.fallback_reason(), ContainsSubstring(part));
  };
  SECTION("none") {
    const testing::ScratchFolder empty;
    const testing::ScopedVariable choice("CUBIST_CUDA_DRIVER", empty.file("absent.so").c_str());
    refused("no CUDA driver (" + empty.file("absent.so"));
  }
  SECTION("another library") {
    const testing::ScopedVariable choice("CUBIST_CUDA_DRIVER", "libm.so.6");
    refused("libm.so.6 has no function cuDriverGetVersion");
  }
  SECTION("the stub") {
    fake->failures = {{"cuDriverGetVersion", 34}, {"cuInit", 34}};
    refused("the toolkit's stub");
  }
  SECTION("too old") {
    fake->version = 12040;
    refused("the driver supports CUDA 12.4, but Cubist needs CUDA 13.0");
  }
  SECTION("no GPU") {
    fake->failures = {{"cuInit", 100}};
    refused("the CUDA driver sees no GPU");
  }
  SECTION("a card before sm_80") {
    fake->capabilities = {75};
    refused("Fake GPU 0 is sm_75, and Cubist needs sm_80 or later");
  }
}

TEST_CASE("the best device is the first GPU that has what is needed") {
  const FakeGpu fake;
  fake->capabilities = {75, 89, 90};
  CHECK(Device::best().name() == "Fake GPU 1");
  const Device hopper = Device::best({Feature::wgmma});
  CHECK(hopper.id() == Device::cuda(2).id());
  CHECK(hopper.id() != Device::cuda(1).id());
  CHECK(name_of(hopper.target()) == "sm_90a");
  CHECK(hopper.target().sm_count == 114);
  CHECK(hopper.target().memory_bandwidth == 2039);
  CHECK(hopper.driver_version() == "13.0");
  CHECK_THROWS_MATCHES(Device::cuda(3), DeviceError, says("no GPU 3: the driver sees 3"));

  fake->capabilities.pop_back();
  CHECK_THAT(Device::best({Feature::tma, Feature::wgmma}).fallback_reason(),
             ContainsSubstring("Fake GPU 1 (sm_89) lacks TMA, wgmma"));
  CHECK_THAT(Device::best(sm_80).fallback_reason(), ContainsSubstring("166912 are needed"));
}

TEST_CASE("the best device says why it passes over a GPU, and takes no context there") {
  const FakeGpu fake;
  const auto choose = [] { Device::best({Feature::wgmma}); };
  SECTION("for the simulator") {
    fake->capabilities = {87};
    CHECK_THAT(stderr_of(choose),
               ContainsSubstring("the simulator, on the CPU, because Fake GPU 0 (sm_87) lacks"));
    CHECK(fake->retained.empty());
  }
  SECTION("for another GPU") {
    fake->capabilities = {88, 90};
    CHECK_THAT(stderr_of(choose), ContainsSubstring("chose Fake GPU 1, because Fake GPU 0"));
    CHECK(fake->retained == std::vector{1});
  }
  SECTION("that cannot start") {
    fake->failures = {{"cuMemPoolCreate", 999}};
    CHECK_THAT(stderr_of(choose), ContainsSubstring("because cuMemPoolCreate failed"));
    CHECK(fake->retained.empty());
  }
  SECTION("whose driver is too old") {
    fake->version = 11080;
    CHECK_THAT(stderr_of(choose), ContainsSubstring("the driver supports CUDA 11.8"));
  }
  SECTION("and nothing if it takes the first") {
    CHECK(stderr_of(choose).empty());
  }
  SECTION("or if there is none") {
    fake->failures = {{"cuInit", 100}};
    CHECK(stderr_of(choose).empty());
  }
}

TEST_CASE("a GPU that was reset opens afresh, and what it held is neither used nor freed") {
  const FakeGpu fake;
  const Device old = Device::cuda();
  Tensor lost = old.allocate(DType::bf16, {1, 1});
  const std::unique_ptr<void, decltype(&std::free)> fake_memory(lost.data(), std::free);
  const Executable kernel = old.load(Sketch().program);
  ++fake->resets;
  fake->is_active = GENERATE(false, true);

  const Device fresh = Device::cuda();
  CHECK(fresh.id() != old.id());
  CHECK(fresh.id() == Device::cuda().id());
  CHECK(std::ranges::count(fake->calls, "cuStreamCreate") == 2);
  CHECK(fresh.download<i32>(fresh.upload(std::vector{1, 2})) == std::vector{1, 2});
  CHECK_THROWS_MATCHES(kernel(lost), DeviceError, says("was reset"));
  CHECK_THROWS_AS(fresh.fill_bytes(lost, 0), InputError);
  CHECK(fake.calls_of([&] { lost = {}; }).empty());
}

TEST_CASE("NVRTC is sought in CUDA_PATH and among pip's packages") {
  const testing::ScratchFolder folder;
  const std::string wheel = folder.file("lib/python3.12/site-packages/nvidia/cu13/lib");
  std::filesystem::create_directories(wheel);
  const testing::ScopedVariable toolkit("CUDA_PATH", folder.file("toolkit").c_str());
  const testing::ScopedVariable programs("PATH", folder.file("bin").c_str());
  const Names folders = detail::nvrtc_folders();
  CHECK(std::ranges::count(folders, folder.file("toolkit/lib64")) == 1);
  CHECK(std::ranges::count(folders, wheel) == 1);
}
