// What the runtime asks of the driver, seen by a fake one. The programs are plans written by hand
// around kernels that do nothing.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <limits>
#include <memory>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "fake_driver.hpp"

import cubist.ir;
import cubist.testing;

namespace {

using namespace cubist;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::MessageMatches;
using Kind = ir::ExpressionKind;
using Names = std::vector<std::string>;
using Words = std::vector<u64>;

auto says(const std::string& part) {
  return MessageMatches(ContainsSubstring(part));
}

/// A fresh copy of the fake driver, which `Device::cuda` uses while this lives.
class FakeGpu {
 public:
  FakeGpu() {
    std::filesystem::copy_file(CUBIST_FAKE_DRIVER, path_);
    void* const library = dlopen(path_.c_str(), RTLD_NOW);
    REQUIRE(library != nullptr);
    state_ = reinterpret_cast<FakeDriver* (*)()>(dlsym(library, "fake_driver"))();
  }

  FakeDriver* operator->() const { return state_; }

  /// The calls that `work` makes, but for those that only set the thread's state or ask about
  /// memory.
  Names calls_of(const std::function<void()>& work) const {
    state_->calls.clear();
    work();
    std::erase_if(state_->calls, [](const std::string& name) {
      return name.starts_with("cuCtx") || name.starts_with("cuThread") ||
             name.starts_with("cuPointer");
    });
    return state_->calls;
  }

 private:
  testing::ScratchFolder folder_;
  std::string path_ = folder_.file("libcuda.so.1");
  testing::ScopedVariable choice_{"CUBIST_CUDA_DRIVER", path_.c_str()};
  FakeDriver* state_ = nullptr;
};

/// One kernel over `x` [rows, columns] of bf16, with a block for each row.
struct Sketch {
  explicit Sketch(const Target& target = sm_90a) {
    program = {.name = "idle", .target = target};
    program.plan.arguments.push_back({.name = "x", .type = DType::bf16, .rank = 2});
    add_kernel("first");
  }

  ir::ExpressionId add(const ir::Expression& expression) {
    program.plan.expressions.push_back(expression);
    return static_cast<ir::ExpressionId>(program.plan.expressions.size() - 1);
  }
  ir::ExpressionId constant(i64 value) { return add({.constant = value}); }
  ir::ExpressionId extent(int axis) { return add({.kind = Kind::extent, .axis = axis}); }
  ir::Kernel& kernel() { return program.kernels.back(); }
  ir::Launch& launch() { return program.plan.launches.back(); }

  void add_kernel(const std::string& name) {
    program.kernels.push_back({.name = name, .block_size = 64});
    program.plan.launches.push_back({.blocks = extent(0)});
  }

  void add_parameter(DType type, ir::ExpressionId value) {
    kernel().parameters.push_back(kernel().add_value(type));
    launch().parameters.push_back(value);
  }

  /// 1024 bytes for each column of `x`; the second half is zeroed.
  void add_workspace() {
    const auto half = add({.kind = Kind::multiply, .operands = {extent(1), constant(512)}});
    program.plan.scratch = {{.name = "partials", .offset = constant(0), .bytes = half},
                            {.name = "flags", .offset = half, .bytes = half, .zeroed = true}};
    add_parameter(DType::u64, add({.kind = Kind::workspace}));
  }

  ir::TensorMapRecipe& add_map() {
    const auto pitch =
        add({.kind = Kind::multiply, .operands = {add({.kind = Kind::stride}), constant(2)}});
    launch().tensor_maps.push_back({.name = "tiles",
                                    .address = add({.kind = Kind::address}),
                                    .extents = {extent(1), extent(0)},
                                    .byte_strides = {pitch},
                                    .box = {32, 8},
                                    .element_strides = {1, 2},
                                    .swizzle = SwizzleWidth::b64,
                                    .l2_promotion_bytes = 256});
    return launch().tensor_maps.back();
  }

  Program program;
};

/// The fake driver never reads a kernel's tensors.
TensorView matrix(i64 rows, i64 columns, u64 address = 0x10000) {
  return {reinterpret_cast<void*>(address), DType::bf16, {rows, columns}};
}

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

void use_everything(const Program& program) {
  const Device device = Device::cuda();
  const OwnedStream stream = device.create_stream();
  const Tensor x = device.upload(std::vector<bf16>(32), {4, 8});
  const Executable kernel = device.load(program, {.wait_timeout_ms = 10});
  const auto graph = device.capture(stream, [&] { kernel.launch({.stream = stream}, x); });
  const f64 microseconds = device.time(stream, [&] { graph(stream); });
  kernel.launch({.stream = stream}, matrix(4, 8));
  device.fill_bytes(x.slice(1, 0, 4), 1, stream);
  const std::vector<bf16> result = device.download<bf16>(x, stream);
  CHECK(microseconds == 250);
  CHECK(result.at(0).bits == 0x0101);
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
  CHECK(hopper.driver_version() == "13.0");
  CHECK_THROWS_MATCHES(Device::cuda(3), DeviceError, says("no GPU 3: the driver sees 3"));

  fake->capabilities.pop_back();
  CHECK_THAT(Device::best({Feature::tma, Feature::wgmma}).fallback_reason(),
             ContainsSubstring("Fake GPU 1 (sm_89) lacks TMA, wgmma"));
  CHECK_THAT(Device::best(sm_80).fallback_reason(), ContainsSubstring("166912 are needed"));
}

TEST_CASE("a program is compiled for the card, and refused if it uses what the card lacks") {
  const FakeGpu fake;
  fake->capabilities = {90, 86};
  const auto loaded_architecture = [&](int ordinal, const Program& program) {
    const Executable kernel = Device::cuda(ordinal).load(program);
    return int{fake->cubin_start.at(49)};  // in the ELF header's flags
  };
  CHECK(loaded_architecture(0, Sketch(sm_80).program) == 90);
  CHECK(loaded_architecture(1, Sketch(sm_90a).program) == 86);

  Sketch clustered;
  clustered.kernel().cluster_size = 2;
  CHECK_THROWS_MATCHES(Device::cuda(1).load(clustered.program), DeviceError,
                       says("'idle' was expanded for sm_90a and cannot run on Fake GPU 1 (sm_86)"));
  CHECK_THROWS_MATCHES(Device::simulator({}, sm_80).load(clustered.program), DeviceError,
                       says("clusters"));
}

TEST_CASE("a program that needs more shared memory than the card has is refused") {
  const FakeGpu fake;
  fake->capabilities = {86};
  Sketch sketch(sm_80);
  sketch.kernel().shared_buffers.push_back({.name = "stage", .bytes = 150'000});
  CHECK_THROWS_MATCHES(Device::cuda().load(sketch.program), DeviceError, says("at most 101376"));
}

TEST_CASE("the resident clusters are the driver's answer, which a launch does not ask again") {
  const FakeGpu fake;
  const auto blocks_for = [&](int cluster_size) {
    Sketch sketch;
    sketch.kernel().cluster_size = cluster_size;
    sketch.kernel().blocks_per_sm = 2;
    const auto clusters = sketch.add({.kind = Kind::resident_clusters});
    sketch.launch().blocks =
        sketch.add({.kind = Kind::multiply, .operands = {clusters, sketch.constant(cluster_size)}});
    const Executable kernel = Device::cuda().load(sketch.program);
    CHECK(fake.calls_of([&] { kernel(matrix(1, 8)); }) == Names{"cuLaunchKernelEx"});
    return fake->launches.back().blocks;
  };
  CHECK(blocks_for(1) == 114);
  CHECK(blocks_for(8) == 96);
}

TEST_CASE("a launch follows the plan, on the caller's stream, and calls nothing else") {
  const FakeGpu fake;
  Sketch sketch;
  sketch.kernel().cluster_size = 2;
  sketch.kernel().shared_buffers.push_back({.name = "stage", .bytes = 200 * 1024});
  sketch.launch().dependent = true;
  sketch.add_parameter(DType::u64, sketch.add({.kind = Kind::address}));
  sketch.add_parameter(DType::i32, sketch.add({.kind = Kind::sm_count}));
  fake->parameter_bytes = {8, 4};
  const Executable kernel = Device::cuda().load(sketch.program);

  auto* const stream = reinterpret_cast<Stream>(0x77);
  int callers_context = 0;
  fake->contexts = {&callers_context};
  CHECK(fake.calls_of([&] { kernel.launch({.stream = stream}, matrix(6, 8)); }) ==
        Names{"cuLaunchKernelEx"});
  CHECK(fake->contexts == std::vector<void*>{&callers_context});
  const FakeLaunch launch = fake->launches.at(0);
  CHECK(launch.blocks == 6);
  CHECK(launch.threads == 64);
  CHECK(launch.cluster == 2);
  CHECK(launch.shared_bytes >= 200 * 1024);
  CHECK(launch.dependent);
  CHECK(launch.stream == stream);
  CHECK(launch.parameters == std::vector<Words>{{0x10000}, {114}});

  CHECK(fake.calls_of([&] { kernel(matrix(0, 8)); }).empty());
  CHECK_THROWS_MATCHES(kernel(matrix(5, 8)), InputError, says("cannot have 5 blocks"));
  CHECK_THROWS_MATCHES(kernel(matrix(i64{1} << 32, 1)), InputError, says("4294967296 blocks"));
  CHECK_THROWS_MATCHES(kernel(1.5), InputError, says("idle: argument 'x' must be a rank-2 tensor"));
  CHECK(fake->launches.size() == 1);
}

TEST_CASE("a launch that resembles the last takes its own addresses, and is checked as fully") {
  const FakeGpu fake;
  Sketch sketch;
  sketch.program.plan.arguments.push_back(
      {.name = "y", .type = DType::bf16, .rank = 2, .access = Access::out});
  const auto address = sketch.add({.kind = Kind::address});
  const auto excess =
      sketch.add({.kind = Kind::remainder, .operands = {address, sketch.constant(16)}});
  sketch.program.plan.checks.push_back(
      {.condition = sketch.add({.kind = Kind::equal, .operands = {excess, sketch.constant(0)}}),
       .message = "x must be aligned"});
  sketch.add_parameter(DType::u64,
                       sketch.add({.kind = Kind::add, .operands = {address, sketch.extent(1)}}));
  fake->parameter_bytes = {8};
  const Executable kernel = Device::cuda().load(sketch.program);
  const TensorView y = matrix(2, 8, 0x10400);
  const auto passes = [&](const TensorView& x) {
    kernel(x, y);
    return fake->launches.back().parameters.at(0).at(0);
  };

  CHECK(passes(matrix(2, 8)) == 0x10008);
  CHECK(passes(matrix(2, 8)) == 0x10008);
  CHECK(passes(matrix(2, 8, 0x10100)) == 0x10108);
  CHECK(passes(matrix(2, 16, 0x10100)) == 0x10110);
  for (const auto& [start, reason] : {std::pair{0x10102U, "x must be aligned"},
                                      {0x10400U, "overlaps argument"},
                                      {0U, "is null"}}) {
    CHECK(passes(matrix(2, 8)) == 0x10008);
    CHECK_THROWS_MATCHES(passes(matrix(2, 8, start)), InputError, says(reason));
    CHECK_THROWS_MATCHES(passes(matrix(2, 8, start)), InputError, says(reason));
  }
}

TEST_CASE("scalars convert to the declared type only when it holds them") {
  const FakeGpu fake;
  const auto passed = [&](DType type, auto scalar) {
    Sketch sketch;
    sketch.program.plan.arguments.push_back({.name = "n", .type = type, .is_tensor = false});
    sketch.add_parameter(type, sketch.add({.kind = Kind::scalar, .argument = 1}));
    fake->parameter_bytes = {static_cast<std::size_t>(size_of(type))};
    Device::cuda().load(sketch.program)(matrix(1, 1), scalar);
    return fake->launches.back().parameters.at(0).at(0);
  };
  CHECK(passed(DType::i8, -128) == 0x80);
  CHECK(passed(DType::i64, -1) == ~u64{0});
  CHECK(passed(DType::i64, (u64{1} << 63) - 1) == (u64{1} << 63) - 1);
  CHECK(passed(DType::u8, 255.0) == 255);
  CHECK(passed(DType::boolean, 1) == 1);
  CHECK(passed(DType::f32, 3) == to_bits(3.0F));
  CHECK(passed(DType::f32, 0.1) == to_bits(0.1F));
  CHECK(passed(DType::f32, -0.0) == to_bits(-0.0F));
  CHECK(passed(DType::f32, -std::numeric_limits<f64>::infinity()) == 0xff800000);
  CHECK(passed(DType::bf16, 1.001F) == 0x3f80);

  CHECK_THROWS_MATCHES(passed(DType::i8, 128), InputError,
                       says("argument 'n' is a scalar i8, which cannot hold 128"));
  CHECK_THROWS_MATCHES(passed(DType::u8, -1), InputError, says("cannot hold -1"));
  CHECK_THROWS_MATCHES(passed(DType::u8, 2.5), InputError, says("cannot hold 2.5"));
  CHECK_THROWS_MATCHES(passed(DType::u8, std::nan("")), InputError, says("cannot hold nan"));
  CHECK_THROWS_MATCHES(passed(DType::i64, ~u64{0}), InputError, says("18446744073709551615"));
  CHECK_THROWS_MATCHES(passed(DType::boolean, 2), InputError, says("cannot hold 2"));
  CHECK_THROWS_MATCHES(passed(DType::f32, 16777217), InputError, says("cannot hold 16777217"));
  CHECK_THROWS_MATCHES(passed(DType::f32, 1e39), InputError, says("cannot hold 1e+39"));
  CHECK_THROWS_MATCHES(passed(DType::e4m3, 1000.0), InputError, says("cannot hold 1000"));
}

TEST_CASE("a workspace is the caller's, or is allocated and freed in stream order") {
  const FakeGpu fake;
  Sketch sketch;
  sketch.add_workspace();
  sketch.launch().dependent = true;
  sketch.add_kernel("second");
  sketch.add_workspace();
  sketch.launch().dependent = true;
  fake->parameter_bytes = {8};
  const Device device = Device::cuda();
  const Executable kernel = device.load(sketch.program);
  REQUIRE(kernel.workspace_bytes(matrix(1, 2)) == 2048);

  CHECK(fake.calls_of([&] { kernel(matrix(1, 2)); }) ==
        Names{"cuStreamGetCaptureInfo_v3", "cuMemAllocFromPoolAsync", "cuMemsetD8Async",
              "cuLaunchKernelEx", "cuLaunchKernelEx", "cuMemFreeAsync"});
  CHECK(fake->launches.at(0).parameters != std::vector<Words>{{0}});
  CHECK(fake->launches.at(0).parameters == fake->launches.at(1).parameters);
  CHECK_FALSE(fake->launches.at(0).dependent);
  CHECK(fake->launches.at(1).dependent);

  const Tensor mine = device.upload(std::vector<u8>(4096, 7));
  CHECK(fake.calls_of([&] { kernel.launch({.workspace = mine}, matrix(1, 2)); }) ==
        Names{"cuMemsetD8Async", "cuLaunchKernelEx", "cuLaunchKernelEx"});
  std::vector<u8> expected(4096, 7);
  std::fill_n(expected.begin() + 1024, 1024, 0);
  CHECK(device.download<u8>(mine) == expected);

  CHECK_THROWS_MATCHES(kernel.launch({.workspace = mine}, matrix(1, 5)), InputError,
                       says("must be 5120 contiguous bytes or more, but is u8[4096]"));
  CHECK_THROWS_MATCHES(kernel.launch({.workspace = mine.slice(0, 16, 3000)}, matrix(1, 2)),
                       InputError, says("starts 16 past"));
  CHECK_THROWS_MATCHES(kernel(matrix(1, 2048)), OutOfMemory, says("workspace needs 2097152 bytes"));
}

TEST_CASE("tensor maps are encoded by their recipes, once for the same tensor") {
  const FakeGpu fake;
  Sketch sketch;
  sketch.add_map();
  sketch.launch().blocks = sketch.constant(1);
  fake->parameter_bytes = {128};
  const Executable kernel = Device::cuda().load(sketch.program);
  const auto passed_map = [&](const TensorView& x) {
    kernel(x);
    return fake->launches.back().parameters.at(0);
  };

  const TensorView padded = matrix(16, 64).slice(1, 0, 40);
  CHECK(passed_map(padded).at(0) == 0x10000);
  const FakeMap map = fake->maps.at(0);
  CHECK(map.type == 9);
  CHECK(map.extents == Words{40, 16});
  CHECK(map.byte_strides == Words{128});
  CHECK(map.box == std::vector{32, 8});
  CHECK(map.element_strides == std::vector{1, 2});
  CHECK(std::vector{map.swizzle, map.promotion, map.fill} == std::vector{2, 3, 0});

  CHECK(passed_map(padded).at(0) == 0x10000);
  CHECK(fake->maps.size() == 1);
  CHECK(passed_map(matrix(16, 40)).at(0) == 0x10000);
  CHECK(passed_map(matrix(17, 40)).at(0) == 0x10000);
  CHECK(passed_map(matrix(17, 40, 0x20000)).at(0) == 0x20000);
  CHECK(fake->maps.size() == 4);

  CHECK(passed_map(matrix(1023, 64)).at(1) == ~(u64{1} << 21));
  CHECK(passed_map(matrix(1024, 64)).at(1) == ~u64{0});
  CHECK(passed_map(matrix(0, 64)) == Words(16, 0));
  CHECK_THROWS_MATCHES(kernel(matrix(4, 7)), InputError,
                       says("tensor map 'tiles' with extents [7, 4] and byte strides [14]"));
}

TEST_CASE("an im2col map passes its window innermost first") {
  const FakeGpu fake;
  Sketch sketch;
  ir::TensorMapRecipe& recipe = sketch.add_map();
  recipe.extents = {sketch.constant(32), sketch.constant(5), sketch.constant(6), sketch.extent(0)};
  recipe.byte_strides = {sketch.constant(64), sketch.constant(320), sketch.constant(1920)};
  recipe.box = {};
  recipe.element_strides = {1, 2, 3, 1};
  recipe.fills_nan = true;
  recipe.im2col = {.lower_corner = {-1, -2}, .upper_corner = {-3, 0}, .channels = 32, .pixels = 16};
  Device::cuda().load(sketch.program)(matrix(2, 960));

  const FakeMap map = fake->maps.at(0);
  CHECK(map.extents == Words{32, 5, 6, 2});
  CHECK(map.byte_strides == Words{64, 320, 1920});
  CHECK(map.box == std::vector{-1, -2, -3, 0, 32, 16});
  CHECK(map.element_strides == std::vector{1, 2, 3, 1});
  CHECK(map.fill == 1);
}

TEST_CASE("running out of memory names the bytes and leaves the device usable") {
  const FakeGpu fake;
  const Device device = Device::cuda();
  CHECK_THROWS_MATCHES(
      device.allocate(DType::f32, {1024, 1024}), OutOfMemory,
      says("f32[1024, 1024] needs 4194304 bytes, and 1048576 of 1048576 are free"));
  CHECK(device.download<i32>(device.upload(std::vector{1, 2})) == std::vector{1, 2});
}

TEST_CASE("a sticky error is a DeviceFault, and destructors then stay quiet") {
  const FakeGpu fake;
  const Device device = Device::cuda();
  const Tensor x = device.allocate(DType::bf16, {1, 1});
  const Executable kernel = device.load(Sketch().program);
  fake->failures["cuStreamSynchronize"] = 810;  // MPS_CLIENT_TERMINATED
  CHECK_THROWS_AS(device.synchronize(), DeviceFault);
  for (const char* name : {"cuStreamSynchronize", "cuLaunchKernelEx", "cuMemFree_v2"}) {
    fake->failures[name] = 700;
  }
  CHECK_THROWS_MATCHES(device.synchronize(), DeviceFault, says("CUDA_ERROR_ILLEGAL_ADDRESS"));
  CHECK_THROWS_AS(kernel(x), DeviceFault);
}

TEST_CASE("allocating, loading and freeing do not ruin a capture, nor does an exception") {
  const FakeGpu fake;
  const Device device = Device::cuda();
  const OwnedStream stream = device.create_stream();
  const int live = fake->live_objects;
  CHECK_THROWS_AS(device.capture(stream, [] { throw std::domain_error("mine"); }),
                  std::domain_error);
  CHECK_NOTHROW(device.capture(stream, [&] {
    const Tensor x = device.upload(std::vector<bf16>(1), {1, 1});
    device.load(Sketch().program).launch({.stream = stream}, x);
  }));
  CHECK(fake->live_objects == live);
  CHECK_THROWS_MATCHES(device.capture(nullptr, [] {}), InputError, says("default stream"));
}

TEST_CASE("the failure of any driver call is an error, unless it only releases something") {
  Sketch sketch;
  sketch.add_map();
  sketch.add_workspace();
  std::set<std::string> used;
  {
    const FakeGpu fake;
    use_everything(sketch.program);
    used.insert(fake->calls.begin(), fake->calls.end());
    CHECK(Device::cuda().allocate(DType::u8, {1}).size() == 1);  // frees the graph's workspace
    CHECK(fake->live_objects == 2);                              // the device's own pool and stream
    CHECK(fake->contexts.empty());
  }
  REQUIRE(used.size() > 35);
  for (const std::string& name : used) {
    CAPTURE(name);
    const FakeGpu fake;
    fake->failures[name] = 999;
    const auto is_in_name = [&](const char* part) { return name.find(part) != std::string::npos; };
    if (std::ranges::any_of(std::vector{"Free", "Destroy", "Unload", "Pop"}, is_in_name)) {
      CHECK_NOTHROW(use_everything(sketch.program));
    } else {
      CHECK_THROWS_AS(use_everything(sketch.program), DeviceError);
    }
  }
}

TEST_CASE("a fill through a strided view sets only its elements") {
  const FakeGpu fake;
  const Device device = Device::cuda();
  const Tensor x = device.upload(std::vector<u8>(12, 0), {2, 2, 3});
  CHECK(fake.calls_of([&] { device.fill_bytes(x.slice(2, 1, 2), 9); }) ==
        Names{"cuMemsetD2D8Async"});
  CHECK(device.download<u8>(x) == std::vector<u8>{0, 9, 9, 0, 9, 9, 0, 9, 9, 0, 9, 9});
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
