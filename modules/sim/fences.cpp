// Memory fences, proxy fences and the mbarrier init fence.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

module cubist.sim;

import cubist.ir;
import :operations;

namespace cubist::sim {
namespace {

/// Past this many entries, the order of sc fences would slow every barrier that follows one.
constexpr std::size_t largest_sc_order = 1024;

/// A fence acquires what its own lanes have read. Two sc fences also synchronise through a write
/// and a read of other threads, since the other order of the two would contradict that read.
void complete_acquires(const Step& step, std::size_t scope, bool is_sc) {
  WarpClocks& clocks = step.warp.clocks;
  for (const PendingAcquire& pending : step.block.pending_acquires) {
    if (pending.scope > scope) {
      continue;
    }
    const auto [agent, lanes, time] = pending.epoch;
    LaneMask after = agent == clocks.now(0).agent ? lanes : 0;
    clocks.acquire(after & step.lanes, pending.seen.released);
    if (is_sc) {
      for (const WarpClocks::View& view : clocks.views()) {
        const LaneMask known = clocks.clock_view(view).lanes_known(agent, time, Level::visible);
        after |= (known & lanes) != 0 ? view.lanes : 0;
      }
      clocks.acquire(after & step.lanes, pending.seen.sc_fenced);
    }
  }
}

/// The order in which sc fences ran rules out stale loads. It orders no weak access, as another
/// schedule would give another order.
void join_sc_order(const Step& step, std::size_t scope) {
  Machine& machine = step.machine;
  if (!(machine.code.has_strong_loads || machine.code.mixes_updates) || machine.loads_latest) {
    return;
  }
  const std::array orders{&step.block.sc_order, &step.block.cluster->sc_order, &machine.sc_order};
  step.warp.clocks.fence(step.lanes, [&](const Clock& known) {
    Clock order = known.promoted(Level::sc_ordered);
    order.join(known.only({Level::sc_ordered}));
    for (std::size_t i = 0; i <= scope; ++i) {
      order.join(*orders[i]);
    }
    for (std::size_t i = 0; i <= scope; ++i) {
      *orders[i] = order;
    }
    machine.loads_latest |= order.entries().size() > largest_sc_order;
    return order;
  });
}

}  // namespace

void defer_acquire(const Step& step, LaneMask lanes, std::size_t scope, const ReleaseClocks& seen) {
  if (seen.empty()) {
    return;
  }
  const Epoch now = step.warp.clocks.now(lanes);
  for (PendingAcquire& pending : step.block.pending_acquires) {
    if (pending.epoch.agent == now.agent && pending.epoch.lanes == lanes &&
        pending.scope == scope) {
      pending.epoch = now;
      pending.seen.join(seen);
      return;
    }
  }
  step.block.pending_acquires.push_back({.epoch = now, .scope = scope, .seen = seen});
}

Clock released_by_fences(const Step& step, LaneMask lanes, std::size_t scope) {
  Clock released;
  for (const ReleaseFence& earlier : step.warp.release_fences) {
    if (earlier.scope >= scope && (earlier.lanes & lanes) != 0) {
      released.join(WarpClocks(earlier.clocks).release(earlier.lanes & lanes));
    }
  }
  return released;
}

void memory_fence(const Step& step, MemoryOrder order, MemoryScope scope) {
  if (!step.checks()) {
    return;
  }
  const std::size_t width = scope_index(scope);
  const bool is_sc = order == MemoryOrder::seq_cst;
  if (order != MemoryOrder::release) {
    complete_acquires(step, width, is_sc);
  }
  if (order == MemoryOrder::acquire) {
    return;
  }
  WarpClocks& clocks = step.warp.clocks;
  if (is_sc) {
    join_sc_order(step, width);
    clocks.fence(step.lanes,
                 [&](const Clock& known) { return known.promoted(sc_fenced_level(width)); });
  }
  std::vector<ReleaseFence>& fences = step.warp.release_fences;
  for (ReleaseFence& earlier : fences) {
    earlier.lanes &= earlier.scope <= width ? ~step.lanes : all_lanes;
  }
  std::erase_if(fences, [](const ReleaseFence& earlier) { return earlier.lanes == 0; });
  fences.push_back({.lanes = step.lanes, .scope = width, .clocks = clocks});
  clocks.tick();
}

void fence(const Step& step) {
  const auto& access = step.get<ir::MemoryAccess>();
  memory_fence(step, access.order, access.scope);
}

void proxy_fence(const Step& step) {
  if (!step.checks()) {
    return;
  }
  const bool is_global = step.get<ir::MemoryAccess>().space == ir::Space::global;
  step.warp.clocks.fence(step.lanes, [&](const Clock& known) {
    return is_global ? known.promoted(Level::global_fenced)
                     : known.proxy_fenced(step.block.warps.front().serial,
                                          step.machine.scopes.warps_per_block);
  });
}

void mbarrier_init_fence(const Step& step) {
  if (step.checks()) {
    // It covers the same thread's initialisations alone.
    WarpClocks& clocks = step.warp.clocks;
    clocks.acquire(step.lanes, Clock(clocks.now(step.lanes)).promoted(Level::initialised));
    clocks.tick();
  }
}

}  // namespace cubist::sim
