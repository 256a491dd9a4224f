#include "fake_driver.h"

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <sstream>
#include <string>
#include <utility>

FakeDriver& fake_driver() {
  thread_local FakeDriver driver;
  return driver;
}

const char* fake_driver_take_calls() {
  thread_local std::string text;
  text.clear();
  for (const std::string& call : std::exchange(fake_driver().calls, {})) {
    text += call + '\n';
  }
  return text.c_str();
}

namespace {

template <class... Parts>
CUresult note(const char* function, const Parts&... parts) {
  std::ostringstream line;
  line << function;
  ((line << ' ' << parts), ...);
  fake_driver().calls.push_back(line.str());
  return fake_driver().failing == function ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

template <class Number>
std::string list(const Number* numbers, std::size_t count) {
  std::string text;
  for (const Number number : std::span(numbers, count)) {
    text += (text.empty() ? "" : ",") + std::to_string(number);
  }
  return text;
}

CUcontext the_context() {
  return reinterpret_cast<CUcontext>(&fake_driver());
}

int most_shared_bytes() {
  switch (fake_driver().capability) {
    case 80:
    case 87:
      return 166912;
    case 90:
    case 100:
      return 232448;
    default:
      return 101376;
  }
}

int blocks_on_an_sm(std::size_t shared_bytes) {
  return static_cast<int>((most_shared_bytes() + 1024) / (shared_bytes + 1024));
}

/// A kernel's handle is its name.
const char* name_of(const void* kernel) {
  return static_cast<const char*>(kernel);
}

}  // namespace

// cuda.h has chosen the names of these functions and of their parameters.
// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "as the test asked";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = fake_driver().version;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) {
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      *value = 6;
      return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      *value = fake_driver().capability / 10;
      return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      *value = fake_driver().capability % 10;
      return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      *value = most_shared_bytes();
      return CUDA_SUCCESS;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice /*device*/) {
  *context = the_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = fake_driver().has_context ? the_context() : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = fake_driver().device;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext /*context*/) {
  return note("push");
}

CUresult cuCtxPopCurrent(CUcontext* /*context*/) {
  return note("pop");
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return *mode == CU_STREAM_CAPTURE_MODE_RELAXED ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option* /*options*/,
                           void** /*values*/, unsigned /*count*/, CUlibraryOption* /*more*/,
                           void** /*more_values*/, unsigned /*more_count*/) {
  *library = reinterpret_cast<CUlibrary>(&fake_driver());
  return std::memcmp(code, "\177ELF", 4) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary /*library*/, const char* name) {
  *kernel = reinterpret_cast<CUkernel>(const_cast<char*>(name));
  return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  return attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
                 value <= most_shared_bytes()
             ? note("allow", name_of(kernel), value, "on", device)
             : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction kernel, int threads,
                                                     size_t shared_bytes) {
  *blocks = blocks_on_an_sm(shared_bytes);
  return note("occupancy", name_of(kernel), threads, shared_bytes);
}

/// The six SMs are in one GPC of four and one of two.
CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction kernel,
                                      const CUlaunchConfig* config) {
  if (config->numAttrs != 1 || config->attrs->id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const auto size = static_cast<int>(config->attrs->value.clusterDim.x);
  *clusters = (4 / size + 2 / size) * blocks_on_an_sm(config->sharedMemBytes);
  return note("occupancy", name_of(kernel), config->blockDimX, config->sharedMemBytes, size);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t bytes, CUstream stream) {
  return note("fill", address, int{byte}, bytes, "stream",
              reinterpret_cast<std::uintptr_t>(stream));
}

/// Shows the first four bytes of the first parameter, or of a map the word that has bit 21.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** parameters,
                          void** /*extra*/) {
  if (std::cmp_greater(config->sharedMemBytes, most_shared_bytes())) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  std::string attributes = "[";
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      attributes += "cluster " + list(&attribute.value.clusterDim.x, 3) + ';';
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      attributes +=
          "overlap " + list(&attribute.value.programmaticStreamSerializationAllowed, 1) + ';';
    }
  }
  if (fake_driver().on_launch) {
    fake_driver().on_launch(
        {config->gridDimX, config->blockDimX, config->sharedMemBytes, parameters});
  }
  const bool has_maps = std::string(name_of(kernel)).starts_with("tiles");
  const std::uint64_t first = has_maps ? static_cast<CUtensorMap*>(parameters[0])->opaque[1]
                                       : *static_cast<std::uint32_t*>(parameters[0]);
  return note("launch", name_of(kernel), list(&config->gridDimX, 7), attributes + ']', first,
              "stream", reinterpret_cast<std::uintptr_t>(config->hStream));
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  *map = {{reinterpret_cast<cuuint64_t>(address), 1 << 21 | 1, extents[rank - 1]}};
  if (interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || (rank > 1 && strides[0] % 16 != 0)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return note("tiled", reinterpret_cast<std::uintptr_t>(address), list(extents, rank),
              list(strides, rank - 1), list(box, rank), list(steps, rank),
              type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 ? "bf16" : "other",
              swizzle == CU_TENSOR_MAP_SWIZZLE_128B ? "128B" : "other",
              promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_256B ? "256B" : "other",
              fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE ? "zero" : "nan");
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* /*map*/, CUtensorMapDataType /*type*/,
                                 cuuint32_t rank, void* /*address*/, const cuuint64_t* extents,
                                 const cuuint64_t* strides, const int* lower, const int* upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave /*interleave*/,
                                 CUtensorMapSwizzle /*swizzle*/,
                                 CUtensorMapL2promotion /*promotion*/,
                                 CUtensorMapFloatOOBfill fill) {
  return note("im2col", list(extents, rank), list(strides, rank - 1), list(lower, rank - 2),
              list(upper, rank - 2), channels, pixels, list(steps, rank),
              fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA ? "nan" : "zero");
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
