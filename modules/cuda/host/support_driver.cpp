// The C that loads the driver. Its declarations and numbers are the driver's ABI, which never
// changes; tests/package checks them against a driver built from cuda.h.
module;
#include <string_view>

module cubist.cuda;

import :support;

namespace cubist::cuda {

std::string_view driver_support() {
  return R"c(
/* The driver, loaded on first use. */

struct cbt_attribute {
  int id;
  union {
    unsigned words[16];
    cbt_uint alignment;
  } value;
};

struct cbt_launch {
  unsigned grid[3], block[3], shared_bytes;
  cubist_stream stream;
  struct cbt_attribute* attributes;
  unsigned attribute_count;
};

struct cbt_tensor_map {
  cbt_uint opaque[16];
} __attribute__((aligned(128)));

enum {
  cbt_out_of_memory = 2, cbt_stub_driver = 34, cbt_no_device = 100, cbt_invalid_value = 1,
  cbt_sm_count = 16, cbt_major = 75, cbt_minor = 76, cbt_most_shared_bytes = 97,
  cbt_dynamic_shared_limit = 8, cbt_relaxed_capture = 2, cbt_cluster_size = 4, cbt_may_overlap = 6
};

#define CBT_DRIVER_FUNCTIONS(X)                                                                    \
  X(cuGetErrorString, int, const char**)                                                           \
  X(cuInit, unsigned)                                                                              \
  X(cuDeviceGet, int*, int)                                                                        \
  X(cuDeviceGetAttribute, int*, int, int)                                                          \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                         \
  X(cuCtxGetCurrent, void**)                                                                       \
  X(cuCtxGetDevice, int*)                                                                          \
  X(cuCtxPushCurrent_v2, void*)                                                                    \
  X(cuCtxPopCurrent_v2, void**)                                                                    \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                       \
  X(cuLibraryLoadData, void**, const void*, int*, void**, unsigned, int*, void**, unsigned)        \
  X(cuLibraryGetKernel, void**, void*, const char*)                                                \
  X(cuKernelSetAttribute, int, int, void*, int)                                                    \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, int*, void*, int, size_t)                         \
  X(cuOccupancyMaxActiveClusters, int*, void*, const struct cbt_launch*)                           \
  X(cuMemsetD8Async, cbt_uint, unsigned char, size_t, cubist_stream)                               \
  X(cuLaunchKernelEx, const struct cbt_launch*, void*, void**, void**)                             \
  X(cuTensorMapEncodeTiled, struct cbt_tensor_map*, int, unsigned, void*, const cbt_uint*,         \
    const cbt_uint*, const unsigned*, const unsigned*, int, int, int, int)                         \
  X(cuTensorMapEncodeIm2col, struct cbt_tensor_map*, int, unsigned, void*, const cbt_uint*,        \
    const cbt_uint*, const int*, const int*, unsigned, unsigned, const unsigned*, int, int, int, int)

static struct {
#define CBT_DECLARE(name, ...) int (*name)(__VA_ARGS__);
  CBT_DRIVER_FUNCTIONS(CBT_DECLARE)
  int version;
  bool is_ready;
  void* primary_context;
} cbt_driver;

/* Held to change the driver's state above, or a program's below. */
static pthread_mutex_t cbt_mutex = PTHREAD_MUTEX_INITIALIZER;

static cubist_status cbt_check(int result, const char* call) {
  const char* text = NULL;
  if (result == 0) return CUBIST_OK;
  if (cbt_driver.cuGetErrorString(result, &text) != 0 || text == NULL) text = "no description";
  const cubist_status status = result == cbt_out_of_memory ? CUBIST_OUT_OF_MEMORY
                               : result == cbt_stub_driver ? CUBIST_NO_DRIVER
                               : result == cbt_no_device   ? CUBIST_NO_DEVICE
                                                           : CUBIST_DRIVER_ERROR;
  return cbt_fail(status, "%s failed with CUDA error %d: %s", call, result, text);
}

#define CBT_CALL(name, ...) cbt_check(cbt_driver.name(__VA_ARGS__), #name)

static cubist_status cbt_find(void* library, const char* name, void* function) {
  void* address = dlsym(library, name);
  memcpy(function, &address, sizeof address);
  return address != NULL ? CUBIST_OK : cbt_fail(CUBIST_NO_DRIVER, "the driver has no %s", name);
}

static cubist_status cbt_load_driver(void) {
  const int major = cbt_cuda_version / 1000, minor = cbt_cuda_version % 1000 / 10;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == NULL) {
    return cbt_fail(CUBIST_NO_DRIVER, "there is no NVIDIA driver (%s); install one for CUDA %d.%d or later",
                    dlerror(), major, minor);
  }
  int (*get_version)(int*);
  CBT_TRY(cbt_find(library, "cuGetErrorString", &cbt_driver.cuGetErrorString));
  CBT_TRY(cbt_find(library, "cuDriverGetVersion", &get_version));
  CBT_TRY(cbt_check(get_version(&cbt_driver.version), "cuDriverGetVersion"));
  if (cbt_driver.version < cbt_cuda_version) {
    return cbt_fail(CUBIST_OLD_DRIVER,
                    "the NVIDIA driver supports CUDA %d.%d, but these kernels need %d.%d; update it",
                    cbt_driver.version / 1000, cbt_driver.version % 1000 / 10, major, minor);
  }
#define CBT_FIND(name, ...) CBT_TRY(cbt_find(library, #name, &cbt_driver.name));
  CBT_DRIVER_FUNCTIONS(CBT_FIND)
  CBT_TRY(CBT_CALL(cuInit, 0));
  cbt_driver.is_ready = true;
  return CUBIST_OK;
}

struct cbt_device {
  int handle, sm_count, capability, shared_bytes;
  bool pushed_context;
};

/* Makes a context current, unless the caller has. */
static cubist_status cbt_enter_context(struct cbt_device* device) {
  void* context = NULL;
  if (!cbt_driver.is_ready) CBT_TRY(cbt_load_driver());
  CBT_TRY(CBT_CALL(cuCtxGetCurrent, &context));
  if (context != NULL) return CUBIST_OK;
  if (cbt_driver.primary_context == NULL) {
    CBT_TRY(CBT_CALL(cuDeviceGet, &device->handle, 0));
    CBT_TRY(CBT_CALL(cuDevicePrimaryCtxRetain, &context, device->handle));
    cbt_driver.primary_context = context;
  }
  CBT_TRY(CBT_CALL(cuCtxPushCurrent_v2, cbt_driver.primary_context));
  device->pushed_context = true;
  return CUBIST_OK;
}

static cubist_status cbt_open_device(struct cbt_device* device) {
  int major = 0, minor = 0;
  pthread_mutex_lock(&cbt_mutex);
  const cubist_status status = cbt_enter_context(device);
  pthread_mutex_unlock(&cbt_mutex);
  CBT_TRY(status);
  CBT_TRY(CBT_CALL(cuCtxGetDevice, &device->handle));
  CBT_TRY(CBT_CALL(cuDeviceGetAttribute, &device->sm_count, cbt_sm_count, device->handle));
  CBT_TRY(CBT_CALL(cuDeviceGetAttribute, &major, cbt_major, device->handle));
  CBT_TRY(CBT_CALL(cuDeviceGetAttribute, &minor, cbt_minor, device->handle));
  CBT_TRY(CBT_CALL(cuDeviceGetAttribute, &device->shared_bytes, cbt_most_shared_bytes, device->handle));
  device->capability = 10 * major + minor;
  return CUBIST_OK;
}
)c";
}

}  // namespace cubist::cuda
