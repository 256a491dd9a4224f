// What launches and copies ask of the driver, seen by a fake one.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <cmath>
#include <limits>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "fake_gpu.hpp"

using namespace cubist;
using namespace cubist::faking;

namespace {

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
