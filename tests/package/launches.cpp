// What a generated library asks of the driver. Two libraries are linked, to show that they can be.
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <cstdint>
#include <future>
#include <latch>
#include <random>
#include <string>
#include <vector>

#include "fake_driver.h"
#include "plans.h"
#include "sums.h"

import cubist.ir;

namespace {

using namespace cubist;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::StartsWith;
using Calls = std::vector<std::string>;

void* at(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);
}

const cubist_tensor x = cubist_matrix(at(4096), 10, 64);
const cubist_tensor y = cubist_matrix(at(1 << 30), 10, 64);
auto* const stream = static_cast<cubist_stream>(at(7));

/// Loads the kernels, so that only a launch's own calls follow.
FakeDriver& warm_driver() {
  fake_driver() = {};
  REQUIRE(tiles(x, 4, y, at(512), 260, stream) == CUBIST_OK);
  return fake_driver() = {};
}

ir::ArgumentValue as_argument(const cubist_tensor& tensor) {
  return {.type = DType::bf16,
          .rank = 2,
          .bits = reinterpret_cast<u64>(tensor.data),
          .extents = {tensor.extents[0], tensor.extents[1]},
          .strides = {tensor.strides[0], tensor.strides[1]}};
}

}  // namespace

TEST_CASE("a launch encodes its maps, zeroes its scratch, and overlaps only a kernel") {
  const FakeDriver& driver = warm_driver();
  std::size_t bytes = 0;
  REQUIRE(tiles_workspace(x, 4, y, &bytes) == CUBIST_OK);
  CHECK(bytes == 260);
  REQUIRE(tiles(x, 4, y, at(512), bytes, stream) == CUBIST_OK);
  CHECK(driver.calls == Calls{"tiled 4096 64,10 128 64,8 1,1 bf16 128B 256B zero",
                              "im2col 64,10,1 128,4096 -1 -2 8 16 1,2,1 nan",
                              "fill 768 0 4 stream 7",
                              "launch tiles_kernel 6,1,1,64,1,1,50000 [cluster 2,1,1;] 1 stream 7",
                              "launch merge_kernel 4,1,1,64,1,1,50000 [overlap 1;] 512 stream 7"});
}

TEST_CASE("a large tensor's map is left as the driver made it, and an empty one's is zero") {
  FakeDriver& driver = warm_driver();
  const auto launch_on = [&](i64 rows) {
    driver.calls.clear();
    REQUIRE(tiles(cubist_matrix(at(4096), rows, 64), 0, y, at(512), 256, stream) == CUBIST_OK);
    return driver.calls.back();
  };
  CHECK_THAT(launch_on(1023), ContainsSubstring("[cluster 2,1,1;overlap 1;] 1 "));
  CHECK_THAT(launch_on(1024), ContainsSubstring("] 2097153 "));
  CHECK_THAT(launch_on(0), ContainsSubstring("] 0 "));
  CHECK(driver.calls.size() == 1);
}

TEST_CASE("what is refused launches nothing") {
  const FakeDriver& driver = warm_driver();
  const auto refusal = [&](cubist_tensor input, int n, std::uintptr_t workspace,
                           std::size_t bytes) {
    CHECK(tiles(input, n, y, at(workspace), bytes, stream) == CUBIST_BAD_ARGUMENT);
    for (const std::string& call : driver.calls) {
      CHECK_THAT(call, !StartsWith("fill") && !StartsWith("launch"));
    }
    return std::string(plans_last_error());
  };
  CHECK(refusal(x, 4, 512, 259) ==
        "the workspace must have 260 bytes and start at a multiple of 256, but has 259 and starts "
        "0 past one");
  CHECK_THAT(refusal(x, 4, 528, 260), ContainsSubstring("starts 16 past one"));
  CHECK_THAT(refusal(x, 4, 0, 260), ContainsSubstring("but has 0"));
  CHECK_THAT(refusal(x, -1, 512, 260), StartsWith("merge_kernel cannot have -1 blocks"));
  CHECK_THAT(refusal(cubist_matrix(at(4096), 10, 63), 4, 512, 260),
             StartsWith("the driver refused the tensor map 'x'"));
}

TEST_CASE("a call runs the first program that suits the device and takes the arguments") {
  FakeDriver& driver = fake_driver() = {};
  const auto chosen = [&](int capability, int n) {
    driver.capability = capability;
    return either(x, n, y, nullptr, 0, nullptr) == CUBIST_OK ? driver.calls.back()
                                                             : std::string(plans_last_error());
  };
  CHECK_THAT(chosen(90, -10),
             StartsWith("launch to_10_sm_90a_kernel") && ContainsSubstring("] 10 "));
  CHECK_THAT(chosen(90, 11), StartsWith("launch to_20_sm_90a_kernel"));
  CHECK_THAT(chosen(80, 11), StartsWith("launch to_20_sm_80_kernel"));
  for (const int capability : {86, 87, 89}) {
    CHECK_THAT(chosen(capability, 11), StartsWith("launch to_20_sm_86_kernel"));
  }
  CHECK(chosen(90, 21) ==
        "none of the 2 specialisations fits; of the last: n is 21, over 20 \"%s\" */ ?\?/\n");
  CHECK(chosen(100, 1) ==
        "the GPU is an sm_100, but these kernels were built for sm_90a, sm_86, sm_80");
}

TEST_CASE("a call passes over code that needs more shared memory than the card has") {
  FakeDriver& driver = fake_driver() = {.capability = 80};
  REQUIRE(roomy_or_not(x, 1, y, nullptr, 0, nullptr) == CUBIST_OK);
  CHECK_THAT(driver.calls.back(), StartsWith("launch shared_150000"));

  driver = {.capability = 86, .device = 1};
  REQUIRE(roomy_or_not(x, 1, y, nullptr, 0, nullptr) == CUBIST_OK);
  CHECK_THAT(driver.calls.back(), StartsWith("launch shared_90000"));
  std::size_t bytes = 0;
  CHECK(roomy_workspace(x, 1, y, &bytes) == CUBIST_NO_DEVICE);
  CHECK(plans_last_error() ==
        std::string("the GPU is an sm_86 with 101376 bytes of shared memory for a block, but the "
                    "kernel for sm_80 needs 150000; add 86 to the library's ARCHITECTURES"));
}

TEST_CASE(
    "a persistent grid has the clusters that the driver finds room for, which is asked once") {
  FakeDriver& driver = fake_driver() = {.device = 5};
  for (int call = 0; call < 2; ++call) {
    REQUIRE(in_blocks(x, 1, y, nullptr, 0, nullptr) == CUBIST_OK);
    REQUIRE(in_threes(x, 1, y, nullptr, 0, nullptr) == CUBIST_OK);
  }
  const std::string blocks = "launch persistent_kernel 6,1,1,64,1,1,150000 [] 1 stream 0";
  const std::string threes =
      "launch persistent_kernel 3,1,1,64,1,1,150000 [cluster 3,1,1;] 1 stream 0";
  const std::string allow = "allow persistent_kernel 150000 on 5";
  CHECK(driver.calls == Calls{allow, "occupancy persistent_kernel 64 150000", blocks, allow,
                              "occupancy persistent_kernel 64 150000 3", threes, blocks, threes});
}

TEST_CASE("a size that overflows or divides by zero is refused, unless a condition guards it") {
  const FakeDriver& driver = fake_driver() = {};
  CHECK(either(x, 0, y, nullptr, 0, nullptr) == CUBIST_BAD_ARGUMENT);
  CHECK_THAT(plans_last_error(), ContainsSubstring("the size -100 / int */ divides -100 by zero"));
  const cubist_tensor tall = cubist_matrix(at(4096), 1 << 22, 0);
  CHECK(guarded(tall, 1, y, nullptr, 0, nullptr) == CUBIST_BAD_ARGUMENT);
  CHECK(plans_last_error() ==
        std::string("the size (x.extent(0) * x.extent(0)) * x.extent(0) overflows 64 bits: its "
                    "operands are 17592186044416 and 4194304"));
  CHECK(guarded(tall, 3, y, nullptr, 0, nullptr) == CUBIST_BAD_ARGUMENT);
  CHECK(plans_last_error() == std::string("no divisor"));
  CHECK(driver.calls.empty());

  REQUIRE(guarded(x, 4, y, nullptr, 0, nullptr) == CUBIST_OK);
  CHECK_THAT(driver.calls.back(), ContainsSubstring("] 25 "));
  REQUIRE(guarded(x, 0, y, nullptr, 0, nullptr) == CUBIST_OK);
  CHECK_THAT(driver.calls.back(), ContainsSubstring("] 4294967295 "));
}

TEST_CASE("a workspace may touch an argument, but not overlap one") {
  FakeDriver& driver = warm_driver();
  CHECK(tiles(x, 0, y, at(4096 - 256), 1 << 20, stream) == CUBIST_OK);
  CHECK(tiles(x, 4, y, at(4096 + 1280), 260, stream) == CUBIST_OK);
  driver.calls.clear();
  CHECK(tiles(x, 1, y, at(4096 - 256), 257, stream) == CUBIST_BAD_ARGUMENT);
  CHECK(plans_last_error() ==
        std::string("the workspace's 257 bytes overlap argument 'x'; give it memory of its own"));
  CHECK(tiles(x, 4, y, at((1 << 30) + 1024), 260, stream) == CUBIST_BAD_ARGUMENT);
  CHECK_THAT(plans_last_error(), ContainsSubstring("overlap argument 'y'"));
  CHECK(driver.calls.empty());
}

TEST_CASE("each device is readied once, and a borrowed context is given back after a failure") {
  FakeDriver& driver = warm_driver();
  driver = {.device = 3, .has_context = false, .failing = "launch"};
  CHECK(either(x, 1, y, nullptr, 0, nullptr) == CUBIST_OUT_OF_MEMORY);
  CHECK(plans_last_error() ==
        std::string("cuLaunchKernelEx failed with CUDA error 2: as the test asked"));
  REQUIRE(driver.calls.size() == 4);
  CHECK(driver.calls[0] == "push");
  CHECK(driver.calls[1] == "allow to_10_sm_90a_kernel 50000 on 3");
  CHECK(driver.calls[3] == "pop");

  driver = {.device = 3};
  CHECK(either(x, 1, y, nullptr, 0, nullptr) == CUBIST_OK);
  CHECK(plans_last_error() == std::string());
  CHECK(driver.calls.size() == 1);
}

TEST_CASE("threads make their first calls at once, and each keeps its own error", "[threads]") {
  constexpr int count = 4;
  std::latch start{count};
  std::latch called{count};
  const auto work = [&](int id) {
    fake_driver() = {.device = id / 2};
    start.arrive_and_wait();
    const bool launched = tiles(x, 4, y, at(512), 260, stream) == CUBIST_OK;
    either(x, 100 + id, y, nullptr, 0, nullptr);
    called.arrive_and_wait();
    return launched ? std::string(plans_last_error()) : std::string();
  };
  std::array<std::future<std::string>, count> errors;
  for (int id = 0; id < count; ++id) {
    errors.at(id) = std::async(std::launch::async, work, id);
  }
  for (int id = 0; id < count; ++id) {
    CHECK_THAT(errors.at(id).get(), ContainsSubstring("n is " + std::to_string(100 + id)));
  }
}

TEST_CASE("a library carries its signature") {
  CHECK(sums_signature() == std::string(R"({"cubist_signature": 1, "library": "sums", "functions": [
  {"name": "scaled_sum", "architectures": ["sm_120", "sm_90a", "sm_80"], "arguments": [
    {"name": "x", "type": "f32", "rank": 1, "access": "in"},
    {"name": "scale", "type": "f32"},
    {"name": "total", "type": "f32", "rank": 1, "access": "out"}]}]}
)"));
  // The first of these was named `int */`.
  CHECK_THAT(plans_signature(), ContainsSubstring(R"({"name": "int_2", "type": "i32"},
    {"name": "y", "type": "bf16", "rank": 2, "access": "out", "in_place_with": 0})"));
}

TEST_CASE("a driver that is too old is refused, with both versions") {
  fake_driver() = {.version = 12040};
  std::size_t bytes = 0;
  CHECK(scaled_sum_workspace(cubist_vector(at(4096), 8), 1, cubist_vector(at(512), 1), &bytes) ==
        CUBIST_OLD_DRIVER);
  CHECK_THAT(sums_last_error(),
             ContainsSubstring("supports CUDA 12.4, but these kernels need 13.0"));
}

TEST_CASE("the library refuses exactly the tensors that the runtime does") {
  fake_driver() = {};
  ir::Plan plan;
  plan.arguments = {{.type = DType::bf16, .rank = 2},
                    {.type = DType::bf16, .rank = 2, .access = Access::out, .in_place_with = 0}};
  std::mt19937 random(1);
  const auto any_tensor = [&] {
    const auto below = [&](u32 limit) { return static_cast<i64>(random() % limit); };
    return cubist_tensor{at(2 * below(24) + (below(20) == 0 ? 1 : 0)),
                         2,
                         {below(5), below(40) == 0 ? -1 : below(4)},
                         {4 * below(4), below(3)}};
  };
  std::array<int, 2> verdicts{};
  for (int round = 0; round < 10'000; ++round) {
    const cubist_tensor input = any_tensor();
    const cubist_tensor output = round % 10 == 0 ? input : any_tensor();
    bool accepted = true;
    try {
      ir::Binding().bind(plan, std::array{as_argument(input), as_argument(output)}, {1});
    } catch (const InputError&) {
      accepted = false;
    }
    std::size_t bytes = 0;
    INFO("round " << round);
    REQUIRE((either_workspace(input, 1, output, &bytes) == CUBIST_OK) == accepted);
    ++verdicts.at(accepted ? 1 : 0);
  }
  CHECK(verdicts[0] > 1000);
  CHECK(verdicts[1] > 1000);
}
