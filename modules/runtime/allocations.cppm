// Every allocation that a `Device` of this process has made and not yet freed.
module;
#include <memory>
#include <optional>
#include <string>
#include <vector>

module cubist.runtime:allocations;

import cubist.base;
import cubist.sim;
import :tensor;

namespace cubist::detail {

struct KnownAllocation {
  u64 first = 0;
  u64 bytes = 0;
  const void* gpu = nullptr;             ///< stands for its GPU; null for any simulator
  sim::Allocation* simulated = nullptr;  ///< valid while `memory` is
  std::weak_ptr<void> memory;

  /// Why `size` bytes from `address`, which lies inside, do not fit; empty if they do.
  [[nodiscard]] std::string overrun(u64 address, u64 size) const;
};

inline u64 address_of(const void* pointer) {
  return reinterpret_cast<u64>(pointer);
}

void add_allocation(const KnownAllocation& allocation);
void remove_allocation(const void* gpu, u64 first);
void remove_allocations_of(const void* gpu);

/// How many were ever removed. What was found stays true until this changes.
u64 removal_count();

std::optional<KnownAllocation> find_allocation(u64 address);

/// Refuses a view that the host is to use, if it is known to lie on a GPU or past its allocation.
void check_on_host(const TensorView& view);

/// What a graph that `Device::capture` is recording refers to, and so keeps alive.
struct Captured {
  bool keeps_memory = true;
  std::vector<TensorView> views;
  std::vector<std::shared_ptr<const void>> owners;

  void keep(const TensorView& view);
};

/// This thread's, or null.
Captured*& current_capture();

}  // namespace cubist::detail
