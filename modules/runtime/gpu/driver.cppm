// The CUDA driver, loaded at run time, and one GPU's primary context.
module;
#include <cuda.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

module cubist.runtime:driver;

import cubist.ir;
import :backend;
import :compile;
import :executable;
import :library;

namespace cubist::detail {

/// 13000 as "13.0".
std::string spell_version(int version);

class Driver {
 public:
  template <class Signature>
  using Entry = Symbol<Signature, DeviceError>;

  /// Throws a `DeviceError` unless the library is a recent driver that sees a GPU.
  explicit Driver(const std::string& path);

  /// Throws a `DeviceFault` for an error that ruins the context, else a `DeviceError`.
  [[noreturn]] void fail(CUresult result, std::string_view action) const;

  template <class Signature, class... Arguments>
  void call(const Entry<Signature>& entry, Arguments... arguments) const {
    if (const CUresult result = entry.function(arguments...); result != CUDA_SUCCESS) {
      fail(result, entry.name);
    }
  }

  /// For destructors: a failure is a warning, unless a fault or the process's exit explains it.
  template <class Signature, class... Arguments>
  bool attempt(const Entry<Signature>& entry, Arguments... arguments) const noexcept {
    const CUresult result = entry.function(arguments...);
    if (result != CUDA_SUCCESS) {
      warn_of(result, entry.name);
    }
    return result == CUDA_SUCCESS;
  }

  /// A witness says, after a fault, what a kernel recorded about it.
  using Witnesses = std::list<std::function<std::string()>>;
  Witnesses::iterator add_witness(std::function<std::string()> witness) const;
  void remove_witness(Witnesses::iterator witness) const;

  SharedLibrary library;
  int version;  // checked before any newer function is looked for

  // cuda.h renames some functions by macro, so each is spelt here as it is exported.
  Entry<decltype(cuInit)> init{library, "cuInit"};
  Entry<decltype(cuGetErrorName)> error_name{library, "cuGetErrorName"};
  Entry<decltype(cuGetErrorString)> error_string{library, "cuGetErrorString"};

  Entry<decltype(cuDeviceGetCount)> device_count{library, "cuDeviceGetCount"};
  Entry<decltype(cuDeviceGet)> device_get{library, "cuDeviceGet"};
  Entry<decltype(cuDeviceGetName)> device_name{library, "cuDeviceGetName"};
  Entry<decltype(cuDeviceGetAttribute)> device_attribute{library, "cuDeviceGetAttribute"};

  Entry<decltype(cuDevicePrimaryCtxRetain)> context_retain{library, "cuDevicePrimaryCtxRetain"};
  Entry<decltype(cuDevicePrimaryCtxRelease_v2)> context_release{library,
                                                                "cuDevicePrimaryCtxRelease_v2"};
  Entry<decltype(cuDevicePrimaryCtxGetState)> context_state{library, "cuDevicePrimaryCtxGetState"};
  Entry<decltype(cuCtxGetId)> context_id{library, "cuCtxGetId"};
  Entry<decltype(cuCtxGetCurrent)> context_current{library, "cuCtxGetCurrent"};
  Entry<decltype(cuCtxPushCurrent_v2)> context_push{library, "cuCtxPushCurrent_v2"};
  Entry<decltype(cuCtxPopCurrent_v2)> context_pop{library, "cuCtxPopCurrent_v2"};

  Entry<decltype(cuMemAlloc_v2)> allocate{library, "cuMemAlloc_v2"};
  Entry<decltype(cuMemFree_v2)> free{library, "cuMemFree_v2"};
  Entry<decltype(cuMemGetInfo_v2)> memory_info{library, "cuMemGetInfo_v2"};
  Entry<decltype(cuPointerGetAttributes)> pointer_attributes{library, "cuPointerGetAttributes"};
  Entry<decltype(cuMemHostAlloc)> host_allocate{library, "cuMemHostAlloc"};
  Entry<decltype(cuMemFreeHost)> host_free{library, "cuMemFreeHost"};
  Entry<decltype(cuMemPoolCreate)> pool_create{library, "cuMemPoolCreate"};
  Entry<decltype(cuMemPoolSetAttribute)> pool_set{library, "cuMemPoolSetAttribute"};
  Entry<decltype(cuMemPoolTrimTo)> pool_trim{library, "cuMemPoolTrimTo"};
  Entry<decltype(cuMemAllocFromPoolAsync)> pool_allocate{library, "cuMemAllocFromPoolAsync"};
  Entry<decltype(cuMemFreeAsync)> pool_free{library, "cuMemFreeAsync"};
  Entry<decltype(cuMemcpyHtoDAsync_v2)> copy_in{library, "cuMemcpyHtoDAsync_v2"};
  Entry<decltype(cuMemcpyDtoHAsync_v2)> copy_out{library, "cuMemcpyDtoHAsync_v2"};
  Entry<decltype(cuMemsetD8Async)> fill{library, "cuMemsetD8Async"};
  Entry<decltype(cuMemsetD2D8Async)> fill_rows{library, "cuMemsetD2D8Async"};

  Entry<decltype(cuModuleLoadData)> module_load{library, "cuModuleLoadData"};
  Entry<decltype(cuModuleUnload)> module_unload{library, "cuModuleUnload"};
  Entry<decltype(cuModuleGetFunction)> module_function{library, "cuModuleGetFunction"};
  Entry<decltype(cuFuncSetAttribute)> function_set{library, "cuFuncSetAttribute"};
  Entry<decltype(cuOccupancyMaxActiveBlocksPerMultiprocessor)> active_blocks{
      library, "cuOccupancyMaxActiveBlocksPerMultiprocessor"};
  Entry<decltype(cuOccupancyMaxActiveClusters)> active_clusters{library,
                                                                "cuOccupancyMaxActiveClusters"};
  Entry<decltype(cuLaunchKernelEx)> launch{library, "cuLaunchKernelEx"};
  Entry<decltype(cuTensorMapEncodeTiled)> encode_tiled{library, "cuTensorMapEncodeTiled"};
  Entry<decltype(cuTensorMapEncodeIm2col)> encode_im2col{library, "cuTensorMapEncodeIm2col"};

  Entry<decltype(cuStreamCreate)> stream_create{library, "cuStreamCreate"};
  Entry<decltype(cuStreamDestroy_v2)> stream_destroy{library, "cuStreamDestroy_v2"};
  Entry<decltype(cuStreamSynchronize)> stream_wait{library, "cuStreamSynchronize"};
  Entry<decltype(cuEventCreate)> event_create{library, "cuEventCreate"};
  Entry<decltype(cuEventDestroy_v2)> event_destroy{library, "cuEventDestroy_v2"};
  Entry<decltype(cuEventRecord)> event_record{library, "cuEventRecord"};
  Entry<decltype(cuEventElapsedTime_v2)> event_elapsed{library, "cuEventElapsedTime_v2"};

  Entry<decltype(cuThreadExchangeStreamCaptureMode)> capture_mode{
      library, "cuThreadExchangeStreamCaptureMode"};
  Entry<decltype(cuStreamBeginCapture_v2)> capture_begin{library, "cuStreamBeginCapture_v2"};
  Entry<decltype(cuStreamEndCapture)> capture_end{library, "cuStreamEndCapture"};
  Entry<decltype(cuStreamIsCapturing)> capture_status{library, "cuStreamIsCapturing"};
  Entry<decltype(cuStreamGetCaptureInfo_v3)> capture_info{library, "cuStreamGetCaptureInfo_v3"};
  Entry<decltype(cuUserObjectCreate)> object_create{library, "cuUserObjectCreate"};
  Entry<decltype(cuUserObjectRelease)> object_release{library, "cuUserObjectRelease"};
  Entry<decltype(cuGraphRetainUserObject)> graph_retain{library, "cuGraphRetainUserObject"};
  Entry<decltype(cuGraphDestroy)> graph_destroy{library, "cuGraphDestroy"};
  Entry<decltype(cuGraphInstantiateWithFlags)> graph_instantiate{library,
                                                                 "cuGraphInstantiateWithFlags"};
  Entry<decltype(cuGraphExecDestroy)> instance_destroy{library, "cuGraphExecDestroy"};
  Entry<decltype(cuGraphLaunch)> instance_launch{library, "cuGraphLaunch"};

 private:
  [[nodiscard]] std::string describe(CUresult result) const;
  void warn_of(CUresult result, const char* action) const noexcept;

  mutable std::mutex mutex_;
  mutable Witnesses witnesses_;
};

/// One GPU. It lives as long as the process, so whatever it made can refer to it.
struct Gpu {
  const Driver& driver;
  CUcontext context = nullptr;
  CUmemoryPool workspaces = nullptr;  ///< null where the GPU has no stream-ordered allocation
  std::string name;
  Target target;
  int ordinal = 0;
  unsigned long long context_id = 0;  ///< a reset keeps the context's handle, but changes this
  mutable std::atomic<bool> is_retired = false;  ///< a reset was noticed

  /// Whether the context was reset, which destroyed all that was made in it.
  [[nodiscard]] bool was_reset() const noexcept;

  /// These need the context to be current.
  [[nodiscard]] bool is_capturing(Stream stream) const;
  void trim_pool() const;

  [[noreturn]] void fail_allocation(CUresult result, i64 bytes, std::string_view purpose) const;

  /// Destroys something of this GPU's, from any thread and even during a capture.
  template <class Signature, class Handle>
  void release(const Driver::Entry<Signature>& destroy, Handle handle) const noexcept {
    if (was_reset() || !driver.attempt(driver.context_push, context)) {
      return;
    }
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    const bool relaxed = driver.attempt(driver.capture_mode, &mode);
    driver.attempt(destroy, handle);
    if (relaxed) {
      driver.attempt(driver.capture_mode, &mode);
    }
    CUcontext popped = nullptr;
    driver.attempt(driver.context_pop, &popped);
  }
};

/// Makes a GPU's context current, and leaves the thread as it found it.
class CurrentContext {
 public:
  explicit CurrentContext(const Gpu& gpu) : driver_(gpu.driver) {
    if (gpu.is_retired) {
      throw DeviceError(concat(gpu.name,
                               " was reset, which destroyed its tensors and executables; "
                               "make new ones with a new Device::cuda()"));
    }
    CUcontext current = nullptr;
    driver_.call(driver_.context_current, &current);
    if (current != gpu.context) {
      driver_.call(driver_.context_push, gpu.context);
      pushed_ = true;
    }
  }
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext() {
    if (pushed_) {
      CUcontext popped = nullptr;
      driver_.attempt(driver_.context_pop, &popped);
    }
  }

 private:
  const Driver& driver_;
  bool pushed_ = false;
};

/// For calls that are no part of any stream's work, and that would otherwise ruin a graph capture
/// under way on this thread or another.
class OutsideCapture {
 public:
  explicit OutsideCapture(const Gpu& gpu) : context_(gpu), driver_(gpu.driver) {
    driver_.call(driver_.capture_mode, &mode_);
  }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { driver_.attempt(driver_.capture_mode, &mode_); }

 private:
  CurrentContext context_;
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Checks the memory of one call. The GPU's context must be current.
class ReachCheck {
 public:
  ReachCheck(const Gpu& gpu, Stream stream) : gpu_(gpu), stream_(stream) {}

  /// Why the GPU cannot use the range; empty if it can.
  [[nodiscard]] std::string objection(u64 first, u64 bytes);

 private:
  const Gpu& gpu_;
  Stream stream_;
  std::optional<std::chrono::steady_clock::time_point> now_;
};

Executable load_on_gpu(const Gpu& gpu, Program program, const CompileOptions& options);

/// `recipe_id` stands for the recipe among all that this process ever loads.
void encode_tensor_map(const Driver& driver, const ir::TensorMapRecipe& recipe, u64 recipe_id,
                       const ir::Binding& binding, CUtensorMap& map);

/// How many of a loaded kernel's clusters the GPU has room for. Its context must be current.
i64 fitting_clusters(const Gpu& gpu, CUfunction function, const ir::Kernel& kernel,
                     unsigned shared_bytes);

}  // namespace cubist::detail
