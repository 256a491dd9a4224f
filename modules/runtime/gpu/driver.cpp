module;
#include <cuda.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

module cubist.runtime;

import :backend;
import :driver;
import :library;

namespace cubist::detail {
namespace {

/// A cubin from any NVRTC 13 loads on any driver for CUDA 13.
constexpr int least_version = 13000;

bool is_sticky(CUresult result) {
  switch (result) {
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_NVLINK_UNCORRECTABLE:
    case CUDA_ERROR_CONTAINED:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_TENSOR_MEMORY_LEAK:
    case CUDA_ERROR_MPS_CLIENT_TERMINATED:
    case CUDA_ERROR_EXTERNAL_DEVICE:
      return true;
    default:
      return false;
  }
}

/// Without the driver's library, only the kernel module's device file tells of a GPU.
[[noreturn]] void refuse_library(const std::string& message) {
  std::error_code ignored;
  if (environment("CUBIST_CUDA_DRIVER").empty() &&
      std::filesystem::exists("/dev/nvidiactl", ignored)) {
    throw DeviceError(message);
  }
  throw NoGpu(message);
}

[[noreturn]] void refuse_stub(const SharedLibrary& library) {
  refuse_library(concat("no CUDA driver: the ", library.path(),
                        " that was found is the toolkit's stub, which is only for linking; "
                        "take its folder off the library path"));
}

int checked_version(const SharedLibrary& library) {
  if (!library.is_open()) {
    refuse_library(concat("no CUDA driver (", library.failure(), ")"));
  }
  const Driver::Entry<decltype(cuDriverGetVersion)> get_version(library, "cuDriverGetVersion");
  int version = 0;
  const CUresult result = get_version.function(&version);
  if (result == CUDA_ERROR_STUB_LIBRARY) {
    refuse_stub(library);
  }
  if (result != CUDA_SUCCESS) {
    throw DeviceError(concat("cuDriverGetVersion failed with error ", static_cast<int>(result)));
  }
  if (version < least_version) {
    throw DeviceError(concat("the driver supports CUDA ", spell_version(version),
                             ", but Cubist needs CUDA ", spell_version(least_version),
                             "; install driver 580 or later"));
  }
  return version;
}

}  // namespace

std::string spell_version(int version) {
  return concat(version / 1000, ".", version % 1000 / 10);
}

Driver::Driver(const std::string& path) : library(path), version(checked_version(library)) {
  const CUresult result = init.function(0);
  if (result == CUDA_ERROR_STUB_LIBRARY) {
    refuse_stub(library);
  }
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NO_DEVICE) {
    throw DeviceError(concat("the CUDA driver cannot start: ", describe(result)));
  }
  int count = 0;
  if (result == CUDA_SUCCESS) {
    call(device_count, &count);
  }
  if (count == 0) {
    const bool masked = std::getenv("CUDA_VISIBLE_DEVICES") != nullptr;
    throw NoGpu(concat(
        "the CUDA driver sees no GPU",
        masked ? concat(" (CUDA_VISIBLE_DEVICES is '", environment("CUDA_VISIBLE_DEVICES"), "')")
               : ""));
  }
}

std::string Driver::describe(CUresult result) const {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (error_name.function(result, &name) != CUDA_SUCCESS ||
      error_string.function(result, &meaning) != CUDA_SUCCESS) {
    return concat("error ", static_cast<int>(result));
  }
  return concat(meaning, " (", name, ")");
}

void Driver::fail(CUresult result, std::string_view action) const {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    throw OutOfMemory(concat(action, " failed: ", describe(result)));
  }
  if (!is_sticky(result)) {
    throw DeviceError(concat(action, " failed: ", describe(result)));
  }
  std::string message = concat("a kernel faulted on the GPU: ", describe(result),
                               ". This process cannot use that GPU again.");
  std::string testimony;
  const std::scoped_lock lock(mutex_);
  for (const auto& witness : witnesses_) {
    testimony += witness();
  }
  message += testimony.empty() ? " To find the line, run the kernel on the simulator, or compile "
                                 "it with wait_timeout_ms."
                               : "\n" + testimony;
  throw DeviceFault(message);
}

void Driver::warn_of(CUresult result, const char* action) const noexcept {
  if (!is_sticky(result) && result != CUDA_ERROR_DEINITIALIZED) {
    std::fprintf(stderr, "cubist: warning: %s failed with CUDA error %d\n", action,
                 static_cast<int>(result));
  }
}

Driver::Witnesses::iterator Driver::add_witness(std::function<std::string()> witness) const {
  const std::scoped_lock lock(mutex_);
  return witnesses_.insert(witnesses_.end(), std::move(witness));
}

void Driver::remove_witness(Witnesses::iterator witness) const {
  const std::scoped_lock lock(mutex_);
  witnesses_.erase(witness);
}

bool Gpu::was_reset() const noexcept {
  if (is_retired) {
    return true;
  }
  unsigned long long id = 0;
  const CUresult result = driver.context_id.function(context, &id);
  return result == CUDA_SUCCESS
             ? id != context_id
             : result == CUDA_ERROR_CONTEXT_IS_DESTROYED || result == CUDA_ERROR_INVALID_CONTEXT;
}

bool Gpu::is_capturing(Stream stream) const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver.capture_status.function(stream, &status);
  // The default stream answers so while a stream that it would wait for is being captured.
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
    return true;
  }
  if (result != CUDA_SUCCESS) {
    driver.fail(result, driver.capture_status.name);
  }
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void Gpu::trim_pool() const {
  if (workspaces != nullptr) {
    driver.call(driver.pool_trim, workspaces, std::size_t{0});
  }
}

void Gpu::fail_allocation(CUresult result, i64 bytes, std::string_view purpose) const {
  if (result != CUDA_ERROR_OUT_OF_MEMORY) {
    driver.fail(result, concat("allocating ", bytes, " bytes for ", purpose));
  }
  std::string message =
      concat("out of memory on ", name, ": ", purpose, " needs ", bytes, " bytes");
  std::size_t available = 0;
  std::size_t total = 0;
  if (driver.attempt(driver.memory_info, &available, &total)) {
    message += concat(", and ", available, " of ", total, " are free");
  }
  throw OutOfMemory(message);
}

}  // namespace cubist::detail
