// Whether a GPU can reach a range of memory. Cubist knows its own allocations, and asks the driver
// about any other.
module;
#include <cuda.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <optional>
#include <string>

module cubist.runtime;

import :allocations;
import :driver;

namespace cubist::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// Nothing tells Cubist when another library frees memory, so the driver's answer serves only for
/// the next few launches of a burst. Asking at every launch would double its overhead.
constexpr std::chrono::microseconds answer_lifetime{50};

/// A range that was found reachable. Refusals are never remembered.
struct Reachable {
  const Gpu* gpu = nullptr;
  u64 first = 0;
  u64 bytes = 0;
  u64 removals = 0;
  Clock::time_point expiry = Clock::time_point::max();
};

struct RecentRanges {
  std::array<Reachable, 16> ranges;
  std::size_t next = 0;
};

/// What the driver knows of an address; all zero if nothing.
struct PointerFacts {
  unsigned memory_type = 0;
  unsigned is_mapped = 0;
  unsigned is_managed = 0;
  int ordinal = 0;
  CUcontext context = nullptr;
  CUmemoryPool pool = nullptr;
  CUdeviceptr on_device = 0;
  CUdeviceptr first = 0;
  std::size_t bytes = 0;

  [[nodiscard]] bool exists() const {
    return memory_type != 0 && (is_mapped != 0 || !is_reservation());
  }

  /// Its range is then one of addresses, which the owner maps in parts and may have extended.
  [[nodiscard]] bool is_reservation() const {
    return context == nullptr && pool == nullptr && is_managed == 0;
  }
};

PointerFacts ask_driver(const Driver& driver, u64 address) {
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_MAPPED,
                        CU_POINTER_ATTRIBUTE_IS_MANAGED,     CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                        CU_POINTER_ATTRIBUTE_CONTEXT,        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                        CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                        CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  PointerFacts facts;
  std::array<void*, attributes.size()> answers{&facts.memory_type,
                                               &facts.is_mapped,
                                               &facts.is_managed,
                                               &facts.ordinal,
                                               static_cast<void*>(&facts.context),
                                               static_cast<void*>(&facts.pool),
                                               &facts.on_device,
                                               &facts.first,
                                               &facts.bytes};
  const CUresult result = driver.pointer_attributes.function(
      static_cast<unsigned>(attributes.size()), attributes.data(), answers.data(), address);
  if (result == CUDA_ERROR_INVALID_VALUE) {
    return {};
  }
  if (result != CUDA_SUCCESS) {
    driver.fail(result, driver.pointer_attributes.name);
  }
  return facts;
}

bool host_can_read(u64 address) {
  std::byte byte{};
  const iovec to{&byte, 1};
  const iovec from{reinterpret_cast<void*>(address), 1};
  return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1;
}

/// Why `range` is out of reach; else empty, and `range` grows to all that is known to be in reach.
std::string foreign_objection(const Gpu& gpu, Reachable& range) {
  const PointerFacts facts = ask_driver(gpu.driver, range.first);
  if (!facts.exists()) {
    return concat("is not memory that ", gpu.name,
                  " can reach: it is the host's, or was freed; copy host memory with "
                  "device.upload");
  }
  if (facts.memory_type == CU_MEMORYTYPE_DEVICE && facts.is_managed == 0 &&
      facts.ordinal != gpu.ordinal && facts.on_device == 0) {
    return concat("lies on GPU ", facts.ordinal, ", which GPU ", gpu.ordinal,
                  " cannot reach; allocate it on this device, or enable peer access");
  }
  const KnownAllocation whole{.first = facts.first, .bytes = facts.bytes};
  std::string overrun = whole.overrun(range.first, range.bytes);
  if (overrun.empty() && !facts.is_reservation()) {
    range.first = whole.first;
    range.bytes = whole.bytes;
    return {};
  }
  // Mappings, and registrations of host memory, may lie end to end.
  if (!facts.is_reservation() && facts.memory_type != CU_MEMORYTYPE_HOST) {
    return overrun;
  }
  if (ask_driver(gpu.driver, range.first + range.bytes - 1).exists()) {
    return {};
  }
  return overrun.empty() ? "reaches past the end of what is mapped; correct its extents and strides"
                         : overrun;
}

}  // namespace

std::string ReachCheck::objection(u64 first, u64 bytes) {
  if (bytes == 0) {
    return {};
  }
  const auto now = [&] { return now_ ? *now_ : now_.emplace(Clock::now()); };
  thread_local RecentRanges thread_recent;
  RecentRanges& recent = thread_recent;
  Reachable range{.gpu = &gpu_, .first = first, .bytes = bytes, .removals = removal_count()};
  Reachable* stale = nullptr;
  for (Reachable& seen : recent.ranges) {
    const u64 offset = first - seen.first;
    if (offset < seen.bytes && bytes <= seen.bytes - offset && seen.gpu == &gpu_) {
      if (seen.removals == range.removals &&
          (seen.expiry == Clock::time_point::max() || now() < seen.expiry)) {
        return {};
      }
      stale = &seen;
    }
  }

  const std::optional<KnownAllocation> known = find_allocation(first);
  if (known && known->gpu == &gpu_) {
    if (std::string overrun = known->overrun(first, bytes); !overrun.empty()) {
      return overrun;
    }
    range.first = known->first;
    range.bytes = known->bytes;
  } else if (std::string reason = foreign_objection(gpu_, range); reason.empty()) {
    range.expiry = now() + answer_lifetime;
  } else if (known && known->gpu == nullptr) {
    return concat("is a simulator's tensor, which ", gpu_.name,
                  " cannot reach; copy it with device.upload");
  } else {
    // What a graph allocates has an address at once, but no memory until the graph runs.
    const bool may_be_planned = !known && gpu_.is_capturing(stream_) && !host_can_read(first) &&
                                ask_driver(gpu_.driver, first).context == nullptr;
    return may_be_planned ? std::string() : reason;
  }
  (stale != nullptr ? *stale : recent.ranges.at(recent.next++ % recent.ranges.size())) = range;
  return {};
}

}  // namespace cubist::detail
