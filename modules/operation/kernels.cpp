module;
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

module cubist.operation.core;

import cubist.files;
import :kernels;

namespace cubist::op {
namespace {

std::atomic<u64> ticks = 1;

/// A device, and two hashes of a program's code.
using CodeKey = std::tuple<u64, u64, std::size_t>;

struct Picked {
  u64 generation = 0;
  std::weak_ptr<CachedKernel> kernel;
};

using Kernels = std::vector<std::shared_ptr<CachedKernel>>;

struct Cache {
  std::mutex mutex;
  std::map<KernelRequest, Picked> picks;
  std::map<CodeKey, std::shared_ptr<CachedKernel>> kernels;
  Kernels captured;  ///< which stay loaded, even one that was evicted as it was being captured
  i64 limit = default_cache_limit;
  i64 loads = 0;

  /// Never destroyed, since a user's static objects may launch from their destructors.
  static Cache& instance() {
    static Cache& cache = *new Cache;
    return cache;
  }

  /// The caller drops them once it has let go of the lock, since unloading waits for the GPU. One
  /// that is captured or in use is passed over.
  [[nodiscard]] Kernels evict() {
    Kernels evicted;
    for (i64 excess = std::ssize(kernels) - std::ssize(captured) - limit; excess > 0; --excess) {
      const auto age = [](const auto& each) {
        const bool stays = each.second.use_count() > 1;
        return std::pair{stays, each.second->last_use.load()};
      };
      const auto oldest = std::ranges::min_element(kernels, {}, age);
      if (age(*oldest).first) {
        break;
      }
      evicted.push_back(std::move(kernels.extract(oldest).mapped()));
    }
    return evicted;
  }
};

}  // namespace

void CachedKernel::touch() {
  if (last_use.load(std::memory_order_relaxed) != ticks.load(std::memory_order_relaxed)) {
    last_use.store(++ticks, std::memory_order_relaxed);
  }
}

bool KernelRequest::operator<(const KernelRequest& other) const {
  const auto place = [](const KernelRequest& request) {
    const Target& of = request.target;
    return std::tuple{request.device.id(),   reinterpret_cast<u64>(&request.problem->operation()),
                      of.compute_capability, of.features,
                      of.shared_bytes,       of.threads_per_sm};
  };
  const auto order = place(*this) <=> place(other);
  return std::is_eq(order) ? problem->precedes(*other.problem) : std::is_lt(order);
}

std::shared_ptr<CachedKernel> loaded_kernel(const KernelRequest& request) {
  Cache& cache = Cache::instance();
  const std::scoped_lock lock(cache.mutex);
  const auto found = cache.picks.find(request);
  const bool is_current =
      found != cache.picks.end() && found->second.generation >= pick_generation();
  return is_current ? found->second.kernel.lock() : nullptr;
}

Expanded pick_and_expand(const KernelRequest& request) {
  const u64 generation = pick_generation();
  const detail::Choice choice = choose_config(request.problem, request.device, request.target);
  return {request.problem->program(request.target, choice.config), generation};
}

std::shared_ptr<CachedKernel> load_kernel(const KernelRequest& request, Expanded expanded) {
  Cache& cache = Cache::instance();
  const std::string code = describe(expanded.program);
  const CodeKey key{request.device.id(), cubist::detail::checksum(code),
                    std::hash<std::string>{}(code)};
  std::shared_ptr<CachedKernel> kernel;
  {
    const std::scoped_lock lock(cache.mutex);
    std::shared_ptr<CachedKernel>& known = cache.kernels[key];
    kernel = known != nullptr ? known : known = std::make_shared<CachedKernel>();
  }
  bool is_new = false;
  {
    const std::scoped_lock lock(kernel->loading);
    if (!kernel->executable) {
      kernel->executable =
          request.device.load(std::move(expanded.program), {.keeps_operations = false});
      is_new = true;
    }
  }
  kernel->touch();

  Kernels evicted;
  const std::scoped_lock lock(cache.mutex);
  if (cache.picks.size() >= most_problems) {
    cache.picks.clear();
  }
  cache.picks[request] = {expanded.generation, kernel};
  cache.loads += is_new ? 1 : 0;
  evicted = cache.evict();
  return kernel;
}

void pin(const std::shared_ptr<CachedKernel>& kernel) {
  if (kernel->is_captured) {
    return;
  }
  Cache& cache = Cache::instance();
  const std::scoped_lock lock(cache.mutex);
  if (!kernel->is_captured.exchange(true)) {
    cache.captured.push_back(kernel);
  }
}

CacheStatistics cache_statistics() {
  Cache& cache = Cache::instance();
  const std::scoped_lock lock(cache.mutex);
  return {.kernels = std::ssize(cache.kernels),
          .captured = std::ssize(cache.captured),
          .loads = cache.loads};
}

i64 cache_limit() {
  Cache& cache = Cache::instance();
  const std::scoped_lock lock(cache.mutex);
  return cache.limit;
}

void set_cache_limit(i64 kernels) {
  if (kernels < 1) {
    throw InputError(detail::concat("the cache holds at least one kernel, not ", kernels));
  }
  Cache& cache = Cache::instance();
  Kernels evicted;
  const std::scoped_lock lock(cache.mutex);
  cache.limit = kernels;
  evicted = cache.evict();
}

}  // namespace cubist::op
