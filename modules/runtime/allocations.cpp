module;
#include <atomic>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <vector>

module cubist.runtime;

import :allocations;

namespace cubist::detail {
namespace {

struct Registry {
  std::shared_mutex mutex;
  std::map<u64, KnownAllocation> by_address;
};

/// It is never destroyed, since a user's static tensors may outlive it.
Registry& registry() {
  static auto& all = *new Registry;
  return all;
}

std::atomic<u64> removals = 0;

}  // namespace

std::string KnownAllocation::overrun(u64 address, u64 size) const {
  const u64 room = first + bytes - address;
  if (size <= room) {
    return {};
  }
  return concat("reaches ", size - room, " bytes past the end of its allocation of ", bytes,
                " bytes; correct its extents and strides, or allocate more");
}

void add_allocation(const KnownAllocation& allocation) {
  const std::scoped_lock lock(registry().mutex);
  registry().by_address.insert_or_assign(allocation.first, allocation);
}

void remove_allocation(const void* gpu, u64 first) {
  const std::scoped_lock lock(registry().mutex);
  auto& all = registry().by_address;
  // After a GPU's reset, the address may be another allocation's.
  if (const auto found = all.find(first); found != all.end() && found->second.gpu == gpu) {
    all.erase(found);
  }
  ++removals;
}

void remove_allocations_of(const void* gpu) {
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().by_address, [&](const auto& entry) { return entry.second.gpu == gpu; });
  ++removals;
}

u64 removal_count() {
  return removals.load();
}

std::optional<KnownAllocation> find_allocation(u64 address) {
  const std::shared_lock lock(registry().mutex);
  const auto after = registry().by_address.upper_bound(address);
  if (after == registry().by_address.begin()) {
    return std::nullopt;
  }
  const KnownAllocation& found = std::prev(after)->second;
  return address - found.first < found.bytes ? std::optional(found) : std::nullopt;
}

void check_on_host(const TensorView& view) {
  const auto known = find_allocation(address_of(view.data()));
  if (!known || view.size() == 0) {
    return;
  }
  const std::string objection =
      known->gpu != nullptr
          ? "lies on a GPU, but host memory is needed; copy it there with device.download"
          : known->overrun(address_of(view.data()), view.span_bytes());
  if (!objection.empty()) {
    throw InputError(concat(view.describe(), " ", objection));
  }
}

void Captured::keep(const TensorView& view) {
  if (!keeps_memory || view.size() == 0) {
    return;
  }
  // A view that was made from a bare address does not own the tensor that it lies in.
  if (const auto known = find_allocation(address_of(view.data()))) {
    owners.push_back(known->memory.lock());
  } else {
    views.push_back(view);
  }
}

Captured*& current_capture() {
  thread_local Captured* captured = nullptr;
  return captured;
}

}  // namespace cubist::detail
