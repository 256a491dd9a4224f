// A CUDA driver that runs no kernel. Its memory is the host's; it records what it is asked, and
// refuses calls without a context or that would ruin a capture. cuda.h checks its signatures.
#include "fake_driver.hpp"

#include <cuda.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <source_location>
#include <utility>
#include <vector>

namespace {

thread_local FakeDriver state;

struct Function {
  std::string name;
  int shared_limit = 48 * 1024;
};

std::mutex functions_mutex;
std::deque<Function> functions;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local bool capturing = false;

/// A graph, or an instance of one.
struct Graph {
  std::vector<std::shared_ptr<void>> objects;
};

thread_local Graph recording;
thread_local cuuint64_t capture_count = 0;
thread_local std::shared_ptr<void> new_object;

enum class Needs : std::uint8_t { nothing, context, no_capture };

/// Runs `effect` unless the call is to fail. The function's name is that of the caller.
template <class Effect>
CUresult serve(Needs needs, const Effect& effect,
               std::source_location caller = std::source_location::current()) {
  const std::string signature = caller.function_name();
  const std::size_t start = signature.find(" cu") + 1;
  const std::string name = signature.substr(start, signature.find('(') - start);
  state.calls.push_back(name);
  if (const auto failure = state.failures.find(name); failure != state.failures.end()) {
    return static_cast<CUresult>(failure->second);
  }
  if (needs != Needs::nothing && state.contexts.empty()) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  if (needs == Needs::no_capture && capturing && thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  effect();
  return CUDA_SUCCESS;
}

template <class Handle>
auto creating(Handle* handle) {
  return [handle] { *handle = reinterpret_cast<Handle>(std::intptr_t{16} * ++state.live_objects); };
}

void destroying() {
  --state.live_objects;
}

void nothing() {}

void* take_memory(std::size_t bytes) {
  ++state.live_objects;
  return std::memset(std::aligned_alloc(256, (bytes + 255) / 256 * 256), 0xcd, bytes);
}

auto allocating(CUdeviceptr* address, std::size_t bytes) {
  return [=] { *address = reinterpret_cast<CUdeviceptr>(take_memory(bytes)); };
}

/// The host's memory goes even if the call is made to fail, or LeakSanitizer would report it.
auto freeing(void* memory) {
  return [owner = std::shared_ptr<void>(memory, std::free)] { destroying(); };
}

auto freeing_graph(void* graph) {
  return [owner = std::shared_ptr<Graph>(static_cast<Graph*>(graph))] { destroying(); };
}

template <class Handle>
void copy_graph(Handle* handle, const Graph& graph) {
  ++state.live_objects;
  *handle = reinterpret_cast<Handle>(new Graph(graph));
}

void answer(CUpointer_attribute attribute, void* to, const FakeMemory& memory,
            CUdeviceptr address) {
  using enum FakeMemory::Kind;
  const auto put = [&](auto value) { std::memcpy(to, &value, sizeof value); };
  const auto handle_if = [](bool exists) { return std::uintptr_t{exists ? 16U : 0U}; };
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return put(memory.kind == pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_MAPPED:
      return put(memory.kind != mapped || address - memory.first < memory.mapped_bytes);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return put(memory.kind == managed);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return put(memory.ordinal);
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return put(handle_if(memory.kind != pooled && memory.kind != mapped));
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return put(handle_if(memory.kind == pooled));
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return put(memory.is_accessible ? address : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return put(memory.first);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return put(memory.bytes);
    default:
      std::abort();
  }
}

char* host(CUdeviceptr address) {
  return reinterpret_cast<char*>(address);
}

int attribute_of(int capability, CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return capability % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return capability == 90 ? 232448 : 101376;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return 2048;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return 114;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return 1'593'000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return 5120;
    default:
      return 1;
  }
}

void record_launch(const CUlaunchConfig& config, const Function& function, void** parameters) {
  FakeLaunch launch{.kernel = function.name,
                    .blocks = config.gridDimX * config.gridDimY * config.gridDimZ,
                    .threads = config.blockDimX * config.blockDimY * config.blockDimZ,
                    .shared_bytes = config.sharedMemBytes,
                    .stream = config.hStream};
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const CUlaunchAttributeValue& value = config.attrs[i].value;
    if (config.attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      launch.cluster = value.clusterDim.x * value.clusterDim.y * value.clusterDim.z;
    } else if (config.attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      launch.dependent = value.programmaticStreamSerializationAllowed == 1;
    }
  }
  for (const std::size_t bytes : state.parameter_bytes) {
    std::memcpy(launch.parameters.emplace_back((bytes + 7) / 8).data(), *parameters++, bytes);
  }
  state.launches.push_back(std::move(launch));
}

/// The map's first word is the address, and all bits of its second are set.
void record_map(CUtensorMap* map, const void* address, FakeMap facts) {
  *map = {{reinterpret_cast<cuuint64_t>(address), ~cuuint64_t{0}}};
  state.maps.push_back(std::move(facts));
}

}  // namespace

extern "C" FakeDriver* fake_driver() {
  return &state;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuDriverGetVersion(int* version) {
  return serve(Needs::nothing, [&] { *version = state.version; });
}
CUresult cuInit(unsigned /*flags*/) {
  return serve(Needs::nothing, nothing);
}
CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_FAKE";
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "a planned failure";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return serve(Needs::nothing, [&] { *count = static_cast<int>(state.capabilities.size()); });
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return serve(Needs::nothing, [&] { *device = ordinal; });
}
CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return serve(Needs::nothing, [&] { std::snprintf(name, size, "Fake GPU %d", device); });
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return serve(Needs::nothing,
               [&] { *value = attribute_of(state.capabilities.at(device), attribute); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return serve(Needs::nothing, [&] {
    *context = reinterpret_cast<CUcontext>(&state.capabilities.at(device));
    state.retained.push_back(device);
    state.is_active = true;
  });
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return serve(Needs::nothing, [&] { std::erase(state.retained, device); });
}
CUresult cuDevicePrimaryCtxGetState(CUdevice /*device*/, unsigned* /*flags*/, int* active) {
  return serve(Needs::nothing, [&] { *active = state.is_active ? 1 : 0; });
}
CUresult cuCtxGetId(CUcontext /*context*/, unsigned long long* id) {
  return state.is_active ? serve(Needs::nothing, [&] { *id = 1 + state.resets; })
                         : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return serve(Needs::nothing, [&] {
    *context = static_cast<CUcontext>(state.contexts.empty() ? nullptr : state.contexts.back());
  });
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return serve(Needs::nothing, [&] { state.contexts.push_back(context); });
}
CUresult cuCtxPopCurrent(CUcontext* /*context*/) {
  return serve(Needs::context, [] { state.contexts.pop_back(); });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return bytes > state.memory_bytes ? CUDA_ERROR_OUT_OF_MEMORY
                                    : serve(Needs::no_capture, allocating(address, bytes));
}
CUresult cuMemFree(CUdeviceptr address) {
  return serve(Needs::no_capture, freeing(host(address)));
}
CUresult cuMemGetInfo(size_t* available, size_t* total) {
  return serve(Needs::context, [&] { *available = *total = state.memory_bytes; });
}
// NOLINTNEXTLINE(readability-non-const-parameter)
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers,
                                CUdeviceptr address) {
  return serve(Needs::context, [&] {
    for (const FakeMemory& memory : state.foreign) {
      for (unsigned i = 0; i < count && address - memory.first < memory.bytes; ++i) {
        answer(attributes[i], answers[i], memory, address);
      }
    }
  });
}
CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return serve(Needs::no_capture, [&] { *memory = take_memory(bytes); });
}
CUresult cuMemFreeHost(void* memory) {
  return serve(Needs::no_capture, freeing(memory));
}
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* /*properties*/) {
  return serve(Needs::no_capture, creating(pool));
}
CUresult cuMemPoolSetAttribute(CUmemoryPool /*pool*/, CUmemPool_attribute /*which*/,
                               void* /*value*/) {
  return serve(Needs::no_capture, nothing);
}
CUresult cuMemPoolTrimTo(CUmemoryPool /*pool*/, size_t /*kept*/) {
  return serve(Needs::no_capture, nothing);
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool /*pool*/,
                                 CUstream /*stream*/) {
  return bytes > state.memory_bytes ? CUDA_ERROR_OUT_OF_MEMORY
                                    : serve(Needs::context, allocating(address, bytes));
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream /*stream*/) {
  return serve(Needs::context, freeing(host(address)));
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream /*stream*/) {
  return serve(Needs::context, [&] { std::memcpy(host(to), from, bytes); });
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream /*stream*/) {
  return serve(Needs::context, [&] { std::memcpy(to, host(from), bytes); });
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream /*stream*/) {
  return serve(Needs::context, [&] { std::memset(host(to), byte, bytes); });
}
CUresult cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, unsigned char byte, size_t width,
                           size_t height, CUstream /*stream*/) {
  return width > pitch ? CUDA_ERROR_INVALID_VALUE : serve(Needs::context, [&] {
    for (size_t row = 0; row < height; ++row) {
      std::memset(host(to) + (row * pitch), byte, width);
    }
  });
}

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  state.cubin_start.assign(static_cast<const char*>(image), 64);
  return serve(Needs::no_capture, creating(loaded));
}
CUresult cuModuleUnload(CUmodule /*loaded*/) {
  return serve(Needs::no_capture, destroying);
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule /*loaded*/, const char* name) {
  return serve(Needs::context, [&] {
    const std::scoped_lock lock{functions_mutex};
    functions.push_back({name});
    *function = reinterpret_cast<CUfunction>(&functions.back());
  });
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return serve(Needs::context, [&] {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      reinterpret_cast<Function*>(function)->shared_limit = value;
    }
  });
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction /*function*/,
                                                     int /*threads*/, size_t /*shared_bytes*/) {
  return serve(Needs::context, [&] { *blocks = 1; });
}
CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction /*function*/,
                                      const CUlaunchConfig* config) {
  return serve(Needs::context,
               [&] { *clusters = 100 / static_cast<int>(config->attrs->value.clusterDim.x); });
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** parameters,
                          void** /*extra*/) {
  const Function& function = *reinterpret_cast<Function*>(handle);
  return std::cmp_greater(config->sharedMemBytes, function.shared_limit)
             ? CUDA_ERROR_INVALID_VALUE
             : serve(Needs::context, [&] { record_launch(*config, function, parameters); });
}
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  const FakeMap facts{type,
                      {extents, extents + rank},
                      {strides, strides + rank - 1},
                      {box, box + rank},
                      {steps, steps + rank},
                      swizzle,
                      promotion,
                      fill};
  const auto is_ragged = [](std::uint64_t stride) { return stride % 16 != 0; };
  return std::ranges::any_of(facts.byte_strides, is_ragged)
             ? CUDA_ERROR_INVALID_VALUE
             : serve(Needs::context, [&] { record_map(map, address, facts); });
}
CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                 void* address, const cuuint64_t* extents,
                                 const cuuint64_t* strides, const int* lower, const int* upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  std::vector<int> window(lower, lower + rank - 2);
  window.insert(window.end(), upper, upper + rank - 2);
  window.insert(window.end(), {static_cast<int>(channels), static_cast<int>(pixels)});
  const FakeMap facts{type,
                      {extents, extents + rank},
                      {strides, strides + rank - 1},
                      window,
                      {steps, steps + rank},
                      swizzle,
                      promotion,
                      fill};
  return serve(Needs::context, [&] { record_map(map, address, facts); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return serve(Needs::context, creating(stream));
}
CUresult cuStreamDestroy(CUstream /*stream*/) {
  return serve(Needs::context, destroying);
}
CUresult cuStreamSynchronize(CUstream /*stream*/) {
  return serve(Needs::no_capture, nothing);
}
CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return serve(Needs::context, creating(event));
}
CUresult cuEventDestroy(CUevent /*event*/) {
  return serve(Needs::context, destroying);
}
CUresult cuEventRecord(CUevent /*event*/, CUstream /*stream*/) {
  return serve(Needs::context, nothing);
}
CUresult cuEventElapsedTime(float* milliseconds, CUevent /*start*/, CUevent /*end*/) {
  return serve(Needs::context, [&] { *milliseconds = 0.25F; });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return serve(Needs::nothing, [&] { std::swap(*mode, thread_mode); });
}
CUresult cuStreamBeginCapture(CUstream /*stream*/, CUstreamCaptureMode /*mode*/) {
  return serve(Needs::no_capture, [] {
    capturing = true;
    ++capture_count;
  });
}
CUresult cuStreamEndCapture(CUstream /*stream*/, CUgraph* graph) {
  capturing = false;
  const Graph recorded = std::exchange(recording, {});
  return serve(Needs::context, [&] { copy_graph(graph, recorded); });
}
CUresult cuStreamIsCapturing(CUstream /*stream*/, CUstreamCaptureStatus* status) {
  return serve(Needs::context, [&] {
    *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}
CUresult cuStreamGetCaptureInfo(CUstream /*stream*/, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** /*nodes*/,
                                const CUgraphEdgeData** /*edges*/, size_t* /*count*/) {
  return serve(Needs::context, [&] {
    *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    *id = capture_count;
    *graph = reinterpret_cast<CUgraph>(&recording);
  });
}
CUresult cuUserObjectCreate(CUuserObject* object, void* pointer, CUhostFn destroy,
                            unsigned /*count*/, unsigned /*flags*/) {
  return serve(Needs::context, [&] {
    new_object = {pointer, destroy};
    *object = static_cast<CUuserObject>(pointer);
  });
}
CUresult cuUserObjectRelease(CUuserObject /*object*/, unsigned /*count*/) {
  return serve(Needs::context, [] { new_object = nullptr; });
}
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject /*object*/, unsigned /*count*/,
                                 unsigned /*flags*/) {
  return serve(Needs::context,
               [&] { reinterpret_cast<Graph*>(graph)->objects.push_back(std::move(new_object)); });
}
CUresult cuGraphDestroy(CUgraph graph) {
  return serve(Needs::context, freeing_graph(graph));
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph handle,
                                     unsigned long long /*flags*/) {
  const Graph& graph = *reinterpret_cast<Graph*>(handle);
  return serve(Needs::context, [&] { copy_graph(instance, graph); });
}
CUresult cuGraphExecDestroy(CUgraphExec instance) {
  return serve(Needs::context, freeing_graph(instance));
}
CUresult cuGraphLaunch(CUgraphExec /*instance*/, CUstream /*stream*/) {
  return serve(Needs::context, nothing);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
