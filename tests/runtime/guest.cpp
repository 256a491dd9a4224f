// Cubist inside a program that calls the real driver itself.
#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <chrono>
#include <cstddef>
#include <thread>
#include <vector>

import cubist;
import cubist.testing;

namespace {

using namespace cubist;

template <class Signature>
void call(const char* name, auto... arguments) {
  INFO(name);
  void* const function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  REQUIRE(function != nullptr);
  REQUIRE(reinterpret_cast<Signature*>(function)(arguments...) == CUDA_SUCCESS);
}

/// Adds the size of `x` to its first and last elements, by way of a workspace.
void mark_ends(Scope& s, InOut<i32> x) {
  const auto size = s.zeroed_workspace<i32>("size", 1);
  s.grid(1, 1);
  size(0) += x.extent(0);
  x(0) += size(0);
  x(x.extent(0) - 1) += size(0);
}

/// The first GPU, with its context current as the CUDA runtime would leave it.
struct Guest {
  Guest() {
    CUcontext context = nullptr;
    call<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain", &context, 0);
    call<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent", context);
  }

  static TensorView view_of(CUdeviceptr address, std::size_t bytes) {
    return {reinterpret_cast<void*>(address), DType::i32, {bytes / sizeof(i32)}};
  }

  void mark(const TensorView& x) const {
    device.fill_bytes(x, 0, stream);
    kernel.launch({.stream = stream}, x);
  }

  [[nodiscard]] i32 last_of(const TensorView& x) const {
    return device.download<i32>(x.slice(0, x.size() - 1, 1), stream).at(0);
  }

  void check_works(const TensorView& x) const {
    mark(x);
    CHECK(last_of(x) == x.size());
    const auto graph = device.capture(stream, [&] { kernel.launch({.stream = stream}, x); });
    graph(stream);
    CHECK(last_of(x) == 2 * x.size());
  }

  Device device = testing::gpu_or_skip();
  OwnedStream stream = device.create_stream();
  Executable kernel = compile(device, mark_ends);
};

}  // namespace

TEST_CASE("the caller's device, managed and pinned memory is used until it is freed", "[gpu]") {
  const Guest guest;
  const std::size_t bytes = GENERATE(1000U, 100'000'000U);
  CUdeviceptr address = 0;
  const auto check_until_freed = [&](const auto& free) {
    const TensorView x = Guest::view_of(address, bytes);
    guest.check_works(x);
    CHECK_THROWS_AS(guest.mark(Guest::view_of(address, bytes + (std::size_t{1} << 32))),
                    InputError);
    guest.mark(x);
    free();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));  // past the driver's last answer
    CHECK_THROWS_AS(guest.kernel(x), InputError);
  };
  const auto free_on_device = [&] { call<decltype(cuMemFree_v2)>("cuMemFree_v2", address); };
  SECTION("device") {
    call<decltype(cuMemAlloc_v2)>("cuMemAlloc_v2", &address, bytes);
    CHECK_THROWS_AS(guest.mark(Guest::view_of(address, bytes + 4096)), InputError);
    check_until_freed(free_on_device);
  }
  SECTION("managed") {
    call<decltype(cuMemAllocManaged)>("cuMemAllocManaged", &address, bytes, CU_MEM_ATTACH_GLOBAL);
    check_until_freed(free_on_device);
  }
  SECTION("pinned") {
    void* memory = nullptr;
    call<decltype(cuMemAllocHost_v2)>("cuMemAllocHost_v2", &memory, bytes);
    address = reinterpret_cast<CUdeviceptr>(memory);
    check_until_freed([&] { call<decltype(cuMemFreeHost)>("cuMemFreeHost", memory); });
  }
  guest.device.synchronize(guest.stream);
}

TEST_CASE("the caller's stream-ordered and registered memory is used", "[gpu]") {
  const Guest guest;
  for (const std::size_t bytes : {1000U, 40'000'000U, 300'000'000U}) {
    CUdeviceptr address = 0;
    call<decltype(cuMemAllocAsync)>("cuMemAllocAsync", &address, bytes, Stream{guest.stream});
    guest.check_works(Guest::view_of(address, bytes));
    call<decltype(cuMemFreeAsync)>("cuMemFreeAsync", address, Stream{guest.stream});
  }
  const Tensor host = allocate_on_host(DType::i32, {100'000});
  CHECK_THROWS_AS(guest.check_works(host), InputError);
  CHECK_THROWS_AS(guest.device.capture(guest.stream, [&] { guest.mark(host); }), InputError);
  call<decltype(cuMemHostRegister_v2)>("cuMemHostRegister_v2", host.data(), host.size_bytes(), 0U);
  guest.check_works(host);
  call<decltype(cuMemHostUnregister)>("cuMemHostUnregister", host.data());
}

TEST_CASE("a view may span several mappings, as far as they go", "[gpu]") {
  const Guest guest;
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  constexpr std::size_t part = std::size_t{2} << 20;
  CUdeviceptr address = 0;
  call<decltype(cuMemAddressReserve)>("cuMemAddressReserve", &address, 8 * part, 0U, 0U, 0U);
  for (std::size_t mapped = part; mapped <= 3 * part; mapped += part) {
    CHECK_THROWS_AS(guest.mark(Guest::view_of(address, mapped)), InputError);
    CUmemGenericAllocationHandle handle = 0;
    call<decltype(cuMemCreate)>("cuMemCreate", &handle, part, &properties, 0U);
    call<decltype(cuMemMap)>("cuMemMap", address + mapped - part, part, 0U, handle, 0U);
    call<decltype(cuMemSetAccess)>("cuMemSetAccess", address + mapped - part, part, &access, 1U);
    call<decltype(cuMemRelease)>("cuMemRelease", handle);
    guest.check_works(Guest::view_of(address, mapped));
  }
  call<decltype(cuMemUnmap)>("cuMemUnmap", address, 3 * part);
  call<decltype(cuMemAddressFree)>("cuMemAddressFree", address, 8 * part);
}

TEST_CASE("a captured launch takes memory that its graph allocates", "[gpu]") {
  const Guest guest;
  Stream stream = guest.stream;
  TensorView x;
  const auto graph = guest.device.capture(stream, [&] {
    CUdeviceptr address = 0;
    call<decltype(cuMemAllocAsync)>("cuMemAllocAsync", &address, 4000U, stream);
    x = Guest::view_of(address, 4000);
    guest.mark(x);
  });
  graph(stream);
  guest.kernel.launch({.stream = stream}, x);
  CHECK(guest.last_of(x) == 2000);
  call<decltype(cuMemFreeAsync)>("cuMemFreeAsync", reinterpret_cast<CUdeviceptr>(x.data()), stream);
  guest.device.synchronize(stream);
}

TEST_CASE("the caller's graph of a launch with a workspace has many instances", "[gpu]") {
  const Guest guest;
  Stream stream = guest.stream;
  const Tensor x = guest.device.upload(std::vector<i32>(10));
  CUgraph graph = nullptr;
  call<decltype(cuStreamBeginCapture_v2)>("cuStreamBeginCapture_v2", stream,
                                          CU_STREAM_CAPTURE_MODE_GLOBAL);
  guest.kernel.launch({.stream = stream}, x);
  call<decltype(cuStreamEndCapture)>("cuStreamEndCapture", stream, &graph);
  std::array<CUgraphExec, 2> instances{};
  for (CUgraphExec& instance : instances) {
    call<decltype(cuGraphInstantiateWithFlags)>("cuGraphInstantiateWithFlags", &instance, graph,
                                                0U);
  }
  call<decltype(cuGraphDestroy)>("cuGraphDestroy", graph);
  const Tensor other = guest.device.upload(std::vector<i32>(64, 7));
  for (CUgraphExec instance : instances) {
    call<decltype(cuGraphLaunch)>("cuGraphLaunch", instance, stream);
    call<decltype(cuGraphExecDestroy)>("cuGraphExecDestroy", instance);
  }
  CHECK(guest.last_of(x) == 20);
  CHECK(guest.device.download<i32>(other) == std::vector<i32>(64, 7));
}

TEST_CASE("child: reset", "[.]") {
  const Guest before;
  const Tensor lost = before.device.allocate(DType::i32, {10});
  before.check_works(lost);
  call<decltype(cuDevicePrimaryCtxReset_v2)>("cuDevicePrimaryCtxReset_v2", 0);
  const Guest after;
  after.check_works(after.device.upload(std::vector<i32>(10)));
  CHECK_THROWS_AS(before.kernel(lost), DeviceError);
}
