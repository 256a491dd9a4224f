// A GPU as a device: finding it, its memory, and its streams.
module;
#include <cuda.h>

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

module cubist.runtime;

import cubist.ir;
import :allocations;
import :backend;
import :driver;
import :library;
import :workspaces;

namespace cubist::detail {
namespace {

/// Freed workspaces are kept for reuse up to this size.
constexpr cuuint64_t kept_workspace_bytes = cuuint64_t{1} << 30;

int attribute(const Driver& driver, CUdevice device, CUdevice_attribute which) {
  int value = 0;
  driver.call(driver.device_attribute, &value, which, device);
  return value;
}

/// The richest known target whose code a card of this capability runs.
Target family_of(int capability) {
  if (capability == sm_90a.compute_capability) {
    return sm_90a;
  }
  if (capability > sm_90a.compute_capability) {
    return sm_120;
  }
  return capability == sm_89.compute_capability ? sm_89 : sm_80;
}

Target read_target(const Driver& driver, CUdevice device, const std::string& name) {
  const auto read = [&](CUdevice_attribute which) { return attribute(driver, device, which); };
  const int capability = (10 * read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)) +
                         read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (capability < sm_80.compute_capability) {
    throw DeviceError(concat(name, " is sm_", capability, ", and Cubist needs sm_80 or later"));
  }
  // The clock is in kHz, the width in bits, and data moves twice in a clock.
  const i64 bits_per_millisecond = i64{2} * read(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                                   read(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  return {.compute_capability = capability,
          .features = family_of(capability).features,
          .shared_bytes = read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
          .threads_per_sm = read(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
          .sm_count = read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .memory_bandwidth = static_cast<int>(bits_per_millisecond / 8'000'000)};
}

/// A pool of our own, so that the settings of the caller's default pool stay as they are.
CUmemoryPool create_pool(const Gpu& gpu) {
  const OutsideCapture scope(gpu);
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu.ordinal;
  CUmemoryPool pool = nullptr;
  gpu.driver.call(gpu.driver.pool_create, &pool, &properties);
  cuuint64_t threshold = kept_workspace_bytes;
  gpu.driver.call(gpu.driver.pool_set, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
  return pool;
}

CUdevice device_at(const Driver& driver, int ordinal) {
  CUdevice device = 0;
  driver.call(driver.device_get, &device, ordinal);
  return device;
}

DeviceFacts read_facts(const Driver& driver, CUdevice device) {
  std::array<char, 256> name{};
  driver.call(driver.device_name, name.data(), static_cast<int>(name.size() - 1), device);
  return {name.data(), read_target(driver, device, name.data()), spell_version(driver.version)};
}

class GpuBackend final : public Backend {
 public:
  GpuBackend(const Driver& driver, int ordinal, CUdevice device)
      : Backend(read_facts(driver, device)),
        gpu_{.driver = driver, .name = facts().name, .target = facts().target, .ordinal = ordinal},
        driver_(driver),
        device_(device) {
    driver.call(driver.context_retain, &gpu_.context, device);
    try {
      driver.call(driver.context_id, gpu_.context, &gpu_.context_id);
      if (attribute(driver, device, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0) {
        gpu_.workspaces = create_pool(gpu_);
      }
      uploads_ = new_stream();
    } catch (const DeviceError&) {
      driver.attempt(driver.context_release, device);
      throw;
    }
  }

  /// Whether the caller has reset the GPU. If so, this backend refuses all work from then on.
  [[nodiscard]] bool retire_if_reset() const {
    unsigned flags = 0;
    int is_active = 1;
    if (driver_.context_state.function(device_, &flags, &is_active) == CUDA_SUCCESS &&
        (is_active == 0 || gpu_.was_reset())) {
      gpu_.is_retired = true;
      remove_allocations_of(&gpu_);
    }
    return gpu_.is_retired;
  }

  [[nodiscard]] std::shared_ptr<void> allocate(i64 bytes,
                                               const std::string& purpose) const override {
    const OutsideCapture scope(gpu_);
    free_idle_workspaces(gpu_);
    CUdeviceptr address = 0;
    CUresult result = driver_.allocate.function(&address, bytes);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
      gpu_.trim_pool();
      result = driver_.allocate.function(&address, bytes);
    }
    if (result != CUDA_SUCCESS) {
      gpu_.fail_allocation(result, bytes, purpose);
    }
    std::shared_ptr<void> memory(reinterpret_cast<void*>(address), [this](void* held) {
      remove_allocation(&gpu_, address_of(held));
      gpu_.release(driver_.free, address_of(held));
    });
    add_allocation(
        {.first = address, .bytes = static_cast<u64>(bytes), .gpu = &gpu_, .memory = memory});
    return memory;
  }

  [[nodiscard]] std::string objection_to(const TensorView& view, Stream stream) const override {
    const CurrentContext context(gpu_);
    return ReachCheck(gpu_, stream).objection(address_of(view.data()), view.span_bytes());
  }

  /// The memory is new, so the copy need wait for none of the caller's streams.
  void copy_in(void* to, const void* host, i64 bytes) const override {
    const OutsideCapture scope(gpu_);
    driver_.call(driver_.copy_in, address_of(to), host, bytes, Stream{uploads_});
    driver_.call(driver_.stream_wait, Stream{uploads_});
  }

  void copy_out(void* host, const void* from, i64 bytes, Stream stream) const override {
    const CurrentContext context(gpu_);
    driver_.call(driver_.copy_out, host, address_of(from), bytes, stream);
    driver_.call(driver_.stream_wait, stream);
  }

  void fill(const Rows& rows, u8 byte, Stream stream) const override {
    constexpr i64 widest_pitch = (i64{1} << 31) - 1;
    const CurrentContext context(gpu_);
    const CUdeviceptr first = address_of(rows.first);
    if (rows.count > 1 && rows.pitch <= widest_pitch) {
      driver_.call(driver_.fill_rows, first, rows.pitch, byte, rows.width, rows.count, stream);
      return;
    }
    for (i64 row = 0; row < rows.count; ++row) {
      driver_.call(driver_.fill, first + (row * rows.pitch), byte, rows.width, stream);
    }
  }

  [[nodiscard]] Executable load(Program program, const CompileOptions& options) const override {
    return load_on_gpu(gpu_, std::move(program), options);
  }

  void synchronize(Stream stream) const override {
    const CurrentContext context(gpu_);
    driver_.call(driver_.stream_wait, stream);
  }

  [[nodiscard]] OwnedStream create_stream() const override { return new_stream(); }

  [[nodiscard]] std::function<void(Stream)> capture(
      Stream stream, const std::function<void()>& work) const override {
    if (stream == nullptr) {
      throw InputError("the default stream cannot be captured; pass one from create_stream()");
    }
    const CurrentContext context(gpu_);
    const auto graph = record(stream, work);
    CUgraphExec instance = nullptr;
    driver_.call(driver_.graph_instantiate, &instance, graph.get(), 0ULL);
    return [this, owned = own(driver_.instance_destroy, instance)](Stream target) {
      const CurrentContext replaying(gpu_);
      driver_.call(driver_.instance_launch, owned.get(), target);
    };
  }

  [[nodiscard]] bool is_capturing(Stream stream) const override {
    const CurrentContext context(gpu_);
    return gpu_.is_capturing(stream);
  }

  [[nodiscard]] std::vector<f64> time_each(
      Stream stream, std::span<const std::function<void()>> works) const override {
    const CurrentContext context(gpu_);
    std::vector<std::shared_ptr<CUevent_st>> events(works.size() + 1);
    for (auto& owned : events) {
      CUevent event = nullptr;
      driver_.call(driver_.event_create, &event, CU_EVENT_DEFAULT);
      owned = own(driver_.event_destroy, event);
    }
    driver_.call(driver_.event_record, events[0].get(), stream);
    for (std::size_t i = 0; i < works.size(); ++i) {
      works[i]();
      driver_.call(driver_.event_record, events[i + 1].get(), stream);
    }
    driver_.call(driver_.stream_wait, stream);

    std::vector<f64> times(works.size());
    for (std::size_t i = 0; i < works.size(); ++i) {
      float milliseconds = 0;
      driver_.call(driver_.event_elapsed, &milliseconds, events[i].get(), events[i + 1].get());
      times[i] = 1000.0 * milliseconds;
    }
    return times;
  }

 private:
  template <class Signature, class Object>
  std::shared_ptr<Object> own(const Driver::Entry<Signature>& destroy, Object* handle) const {
    return {handle, [this, destroy](Object* held) { gpu_.release(destroy, held); }};
  }

  [[nodiscard]] OwnedStream new_stream() const {
    const OutsideCapture scope(gpu_);
    CUstream stream = nullptr;
    driver_.call(driver_.stream_create, &stream, CU_STREAM_NON_BLOCKING);
    return OwnedStream(own(driver_.stream_destroy, stream));
  }

  std::shared_ptr<CUgraph_st> record(Stream stream, const std::function<void()>& work) const {
    driver_.call(driver_.capture_begin, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    CUgraph graph = nullptr;
    try {
      work();
    } catch (...) {
      // The work's own error is more useful than the failure to end the invalidated capture.
      if (driver_.capture_end.function(stream, &graph) == CUDA_SUCCESS) {
        gpu_.release(driver_.graph_destroy, graph);
      }
      throw;
    }
    driver_.call(driver_.capture_end, stream, &graph);
    return own(driver_.graph_destroy, graph);
  }

  Gpu gpu_;
  const Driver& driver_;
  CUdevice device_;
  OwnedStream uploads_{nullptr};
};

struct OpenDriver {
  explicit OpenDriver(const std::string& path) : driver(path) {}

  Driver driver;
  std::map<int, std::shared_ptr<const GpuBackend>> gpus;
  std::vector<std::shared_ptr<const GpuBackend>> retired;  ///< what they made refers to them
};

std::mutex registry_mutex;

/// The registry is never destroyed, since a user's static tensors may outlive it.
OpenDriver& open_driver() {
  static auto& drivers = *new std::map<std::string, OpenDriver>;
  const std::string chosen = environment("CUBIST_CUDA_DRIVER");
  const std::string path = chosen.empty() ? "libcuda.so.1" : chosen;
  return drivers.try_emplace(path, path).first->second;
}

int count_of(const Driver& driver) {
  int count = 0;
  driver.call(driver.device_count, &count);
  return count;
}

}  // namespace

int count_gpus() {
  const std::scoped_lock lock(registry_mutex);
  return count_of(open_driver().driver);
}

DeviceFacts describe_gpu(int ordinal) {
  const std::scoped_lock lock(registry_mutex);
  const Driver& driver = open_driver().driver;
  return read_facts(driver, device_at(driver, ordinal));
}

std::shared_ptr<const Backend> open_gpu(int ordinal) {
  const std::scoped_lock lock(registry_mutex);
  OpenDriver& open = open_driver();
  if (const int count = count_of(open.driver); ordinal < 0 || ordinal >= count) {
    throw DeviceError(
        concat("there is no GPU ", ordinal, ": the driver sees ", count, ", numbered from 0"));
  }
  std::shared_ptr<const GpuBackend>& gpu = open.gpus[ordinal];
  if (gpu != nullptr && gpu->retire_if_reset()) {
    open.retired.push_back(std::exchange(gpu, nullptr));
  }
  if (gpu == nullptr) {
    gpu = std::make_shared<GpuBackend>(open.driver, ordinal, device_at(open.driver, ordinal));
  }
  return gpu;
}

}  // namespace cubist::detail
