// Named and cluster barriers, and programmatic dependent launch (PDL).
module;
#include <array>
#include <bit>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :operations;
import :reports;

namespace cubist::sim {
namespace {

void try_complete(Block& block, NamedBarrier& barrier) {
  const int dropped_warps = barrier.takes_whole_block ? block.returned_warps : 0;
  if (barrier.arrived_warps == 0 ||
      (std::popcount(barrier.arrived_warps) + dropped_warps) * warp_size < barrier.expected) {
    return;
  }
  barrier.arrived_warps = 0;
  ++barrier.generation;
  Clock completed = std::exchange(barrier.gathered, {});
  if (!completed.empty()) {
    completed.join(Clock(Epoch{barrier.agent, all_lanes, barrier.generation}));
  }
  for (Warp& warp : block.warps) {
    if (warp.awaited_barrier == &barrier) {
      warp.awaited_barrier = nullptr;
      warp.clocks.acquire(all_lanes, completed);
    }
  }
}

void try_complete(Cluster& cluster) {
  if (cluster.arrived_warps > 0 && cluster.arrived_warps >= cluster.expected_warps) {
    cluster.arrived_warps = 0;
    ++cluster.generation;
    cluster.completed = std::exchange(cluster.gathered, {});
  }
}

[[noreturn]] void report_miscount(const Step& step, u64 id, const std::string& what) {
  report(step.machine,
         {.hazard = Hazard::miscounted_barrier,
          .what = concat("barrier ", id, ' ', what),
          .remedy = "give s.named_barrier() exactly the threads that take part, and each group of "
                    "threads a barrier of its own",
          .element = {concat("barrier ", id)},
          .event = step.event(),
          .other = step.block.barriers[id].last_arrival});
}

void arrive(const Step& step, u64 id) {
  Block& block = step.block;
  NamedBarrier& barrier = block.barriers[id];
  const int whole = static_cast<int>(block.warps.size()) * warp_size;
  const bool takes_whole_block = step.operand_count() == 1;
  const int threads = takes_whole_block ? whole : from_bits<i32>(step.uniform(1));
  if (threads <= 0 || threads % warp_size != 0) {
    report_invalid(step, 0, concat("a barrier counts ", threads, " threads"),
                   "count a positive multiple of 32");
  }
  if (barrier.arrived_warps != 0 && threads != barrier.expected) {
    report_miscount(step, id,
                    concat("counts ", threads, " threads here, but ", barrier.expected,
                           " in a warp that has already arrived"));
  }
  if ((barrier.arrived_warps & lane_bit(step.warp.index)) != 0) {
    report_miscount(step, id, "has a second arrival from one warp before it completes");
  }
  if (step.checks()) {
    WarpClocks& clocks = step.warp.clocks;
    if (barrier.generation == 0 && barrier.arrived_warps == 0) {
      barrier.agent = step.machine.new_barrier_agent();
    } else if (barrier.generation > 0 &&
               !clocks.knows(step.lanes, {barrier.agent, all_lanes, barrier.generation},
                             Level::issued)) {
      report_miscount(step, id,
                      concat("may count this arrival among the ", barrier.expected,
                             " threads of its previous use"));
    }
    barrier.gathered.join(clocks.release(all_lanes));
  }
  step.machine.steps += threads / warp_size;  // An arrival joins each warp's clock.
  barrier.expected = threads;
  barrier.takes_whole_block = takes_whole_block;
  barrier.arrived_warps |= lane_bit(step.warp.index);
  barrier.last_arrival = step.event();
}

}  // namespace

Status named_barrier(const Step& step) {
  Warp& warp = step.warp;
  if (warp.is_in_barrier) {
    warp.is_in_barrier = warp.awaited_barrier != nullptr;
    return warp.is_in_barrier ? Status::blocked : Status::next;
  }
  const u64 id = step.uniform(0);
  if (id >= Target::named_barriers) {
    report_invalid(step, 0, concat("there is no barrier ", from_bits<i32>(id)),
                   "use an id from 0 to 15");
  }
  arrive(step, id);
  if (step.instruction.opcode == ir::Opcode::barrier_sync) {
    warp.is_in_barrier = true;
    warp.awaited_barrier = &step.block.barriers[id];
  }
  try_complete(step.block, step.block.barriers[id]);
  return warp.is_in_barrier ? Status::stayed : Status::next;
}

void cluster_arrive(const Step& step) {
  Warp& warp = step.warp;
  Cluster& cluster = *step.block.cluster;
  if (warp.cluster_arrivals != warp.cluster_waits) {
    report(step.machine, {.hazard = Hazard::miscounted_barrier,
                          .what = "a warp arrives on the cluster barrier twice",
                          .remedy = "call s.cluster_wait() after each s.cluster_arrive()",
                          .event = step.event()});
  }
  if (step.checks()) {
    WarpClocks& clocks = warp.clocks;
    if (step.get<ir::MemoryAccess>().order == MemoryOrder::relaxed) {
      cluster.gathered.join(released_by_fences(step, all_lanes, scope_index(MemoryScope::cluster)));
      cluster.gathered.join(clocks.release(all_lanes).only({Level::issued, Level::initialised}));
    } else {
      cluster.gathered.join(clocks.release(all_lanes));
    }
  }
  ++warp.cluster_arrivals;
  ++cluster.arrived_warps;
  try_complete(cluster);
}

Status cluster_wait(const Step& step) {
  Warp& warp = step.warp;
  const Cluster& cluster = *step.block.cluster;
  if (cluster.generation <= warp.cluster_waits) {
    return Status::blocked;
  }
  ++warp.cluster_waits;
  warp.clocks.acquire(all_lanes, cluster.completed);
  return Status::yielded;
}

void drop_from_barriers(const Step& step) {
  Block& block = step.block;
  ++block.returned_warps;
  for (NamedBarrier& barrier : block.barriers) {
    try_complete(block, barrier);
  }
  Cluster& cluster = *block.cluster;
  cluster.arrived_warps -= step.warp.cluster_arrivals > cluster.generation ? 1 : 0;
  --cluster.expected_warps;
  try_complete(cluster);
}

void dependency_wait(const Step& step) {
  step.machine.has_awaited_dependency = true;
  if (step.checks()) {
    step.warp.clocks.acquire(step.lanes, Clock(earlier_kernels));
  }
}

void launch_dependents(const Step& step) {
  step.machine.has_triggered_early |=
      !step.warp.clocks.knows(step.lanes, earlier_kernels, Level::issued);
}

}  // namespace cubist::sim
