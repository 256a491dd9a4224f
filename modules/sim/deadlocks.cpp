// Deadlock reports: which threads wait on what, when no warp can run.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :accesses;
import :operations;
import :reports;

namespace cubist::sim {
namespace {

using ir::Opcode;

/// Why a lane group is stuck. Those listed first are more likely the cause than a consequence.
enum class Cause : u8 { divergence, registers, spin, bytes, mbarrier, warpgroup, barrier, running };

struct Stuck {
  Cause cause = Cause::running;
  OpEvent event;
  u64 steps = 0;  ///< that its warp has taken
  Wait wait;
  Element element;
};

void explain_mbarrier(const Step& step, Stuck& stuck) {
  const u64 address = step.operand(0).bits[first_lane(step.lanes)] & low_bits(rank_shift);
  const auto found = step.block.mbarriers.find(static_cast<u32>(address));
  if (found == step.block.mbarriers.end()) {
    return;
  }
  const MBarrier& barrier = found->second;
  stuck.cause = barrier.bytes + barrier.expected_bytes > 0 ? Cause::bytes : Cause::mbarrier;
  stuck.element = element_at(step.machine, {nullptr, &step.block, address});
  stuck.wait = {.object = concat("phase ", barrier.phase, " of mbarrier ", describe(stuck.element)),
                .expected = barrier.expected,
                .actual = barrier.arrivals,
                .expected_bytes = barrier.expected_bytes,
                .actual_bytes = barrier.bytes};
}

void explain_spin(const Step& step, Stuck& stuck) {
  const Poll poll = step.lane_group.exit_poll.value_or(*step.lane_group.spin.poll);
  Buffer* buffer = step.machine.simulation.memory.find(poll.address, 1);
  stuck.cause = Cause::spin;
  stuck.event.position = poll.position;
  stuck.element = element_at(step.machine, {buffer, &step.block, poll.address});
  stuck.wait.object = concat("a change of ", describe(stuck.element));
}

Stuck explain(const Step& step) {
  const Warp& warp = step.warp;
  const Opcode opcode = step.instruction.opcode;
  Stuck stuck{.event = step.event(), .steps = warp.steps};
  const auto counted = [&](Cause cause, const std::string& object, i64 actual, i64 expected) {
    stuck.cause = cause;
    stuck.wait = {.object = object, .expected = expected, .actual = actual};
  };
  if (step.instruction.collective && step.lanes != warp.lanes) {
    counted(Cause::divergence, "the rest of the warp", std::popcount(step.lanes),
            std::popcount(warp.lanes));
  } else if (const NamedBarrier* barrier = warp.awaited_barrier) {
    counted(Cause::barrier, concat("barrier ", barrier - step.block.barriers.data()),
            std::popcount(barrier->arrived_warps) * warp_size, barrier->expected);
  } else if (opcode == Opcode::cluster_wait) {
    const Cluster& cluster = *step.block.cluster;
    counted(Cause::barrier, "the cluster barrier", cluster.arrived_warps * warp_size,
            cluster.expected_warps * warp_size);
  } else if (opcode == Opcode::set_registers) {
    counted(Cause::registers, "the register pool", step.block.free_registers,
            (step.get<ir::RegisterBudget>().count - warp.register_budget) * warp_size);
  } else if (opcode == Opcode::wgmma_wait) {
    counted(Cause::warpgroup, "a wgmma that other warps of its warpgroup have not issued", 0, 0);
  } else if (opcode == Opcode::mbarrier_wait || opcode == Opcode::mbarrier_wait_token) {
    explain_mbarrier(step, stuck);
  } else if (step.lane_group.spin.poll) {
    explain_spin(step, stuck);
  }
  stuck.wait.site = site_of(step.machine, stuck.event);
  stuck.wait.threads = std::popcount(step.lanes);
  return stuck;
}

void add_warp(Machine& machine, Warp& warp, std::vector<Stuck>& all) {
  std::vector<Stuck> lane_groups;
  lane_groups.reserve(warp.lane_groups.size());
  for (LaneGroup& lane_group : warp.lane_groups) {
    lane_groups.push_back(explain({machine, warp, *warp.block, lane_group,
                                   machine.code.instructions[lane_group.position],
                                   lane_group.position, lane_group.lanes}));
  }
  // Lanes that wait for others which are stuck themselves have not diverged for good.
  const auto has_diverged = [](const Stuck& stuck) { return stuck.cause == Cause::divergence; };
  if (!std::ranges::all_of(lane_groups, has_diverged)) {
    std::erase_if(lane_groups, has_diverged);
  }
  for (const Stuck& stuck : lane_groups) {
    const auto same = std::ranges::find_if(all, [&](const Stuck& other) {
      return other.event.position == stuck.event.position && other.wait.object == stuck.wait.object;
    });
    if (same == all.end()) {
      all.push_back(stuck);
    } else {
      same->wait.threads += stuck.wait.threads;
    }
  }
}

std::vector<Stuck> list_stuck(Machine& machine) {
  std::vector<Stuck> all;
  for (const std::unique_ptr<Cluster>& cluster : machine.resident) {
    for (Block& block : cluster->blocks) {
      std::vector<Stuck> in_block;
      for (Warp& warp : block.warps) {
        add_warp(machine, warp, in_block);
      }
      all.insert(all.end(), in_block.begin(), in_block.end());
    }
  }
  std::ranges::stable_sort(all, {}, &Stuck::cause);
  return all;
}

Finding describe_deadlock(const Machine& machine, Cause cause) {
  const std::string stuck = "no thread can go on";
  const i64 unstarted =
      (machine.clusters_to_run - machine.clusters_started) * machine.kernel.cluster_size;
  switch (cause) {
    case Cause::divergence:
    case Cause::warpgroup:
      return {Hazard::divergence,
              "some threads never reach an operation that all must run together",
              "move it out of the branch or loop that only some of them take"};
    case Cause::registers:
      return {Hazard::deadlock, concat(stuck, ", as the block's registers are overdrawn"),
              "free as many registers with s.shrink_registers() in other warpgroups as these take"};
    case Cause::spin:
      if (unstarted > 0) {
        return {
            Hazard::deadlock,
            concat(stuck, ", and ", unstarted, " blocks cannot start until a resident one ends"),
            "wait only on blocks of a lower index, or size the grid by s.resident_clusters()"};
      }
      return {
          Hazard::deadlock, stuck,
          "have some thread write the value that is awaited, with atomic_store() or atomic_add()"};
    case Cause::bytes:
    case Cause::mbarrier:
      return {Hazard::deadlock, stuck,
              "check the barrier's arrival count, its expected bytes and the parity waited for"};
    case Cause::barrier:
    case Cause::running:
      break;
  }
  return {Hazard::deadlock, stuck, "make every thread that the barrier counts reach it"};
}

[[noreturn]] void report_stuck(Machine& machine, Finding finding, const std::vector<Stuck>& all) {
  for (const Stuck& stuck : all) {
    finding.waits.push_back(stuck.wait);
  }
  if (!all.empty()) {
    finding.event = all.front().event;
    finding.element = all.front().element;
  }
  report(machine, finding);
}

[[noreturn]] void report_busiest(Machine& machine, Finding finding) {
  std::vector<Stuck> all = list_stuck(machine);
  std::ranges::stable_sort(all, {}, [](const Stuck& stuck) { return ~stuck.steps; });
  report_stuck(machine, std::move(finding), all);
}

}  // namespace

void report_deadlock(Machine& machine) {
  const std::vector<Stuck> all = list_stuck(machine);
  const Stuck& first = all.front();
  if (first.cause == Cause::spin &&
      machine.clusters_to_run * machine.kernel.cluster_size < machine.block_count) {
    give_up(machine, concat("stopped at a wait that a cluster which was not chosen may end, in ",
                            describe(first.wait.site)));
  }
  report_stuck(machine, describe_deadlock(machine, first.cause), all);
}

void report_endless(Machine& machine) {
  bool polls = false;
  for (const std::unique_ptr<Cluster>& cluster : machine.resident) {
    for (Block& block : cluster->blocks) {
      for (Warp& warp : block.warps) {
        for (LaneGroup& lane_group : warp.lane_groups) {
          if (lane_group.exit_poll && repeating_since(machine, lane_group) != 0) {
            lane_group.spin.poll = lane_group.exit_poll;
            polls = true;
          }
        }
      }
    }
  }
  if (polls) {
    report_deadlock(machine);
  }
  report_busiest(machine,
                 {Hazard::step_limit, "a loop never ends, as nothing changes that decides its exit",
                  "change what its condition reads; to wait for another thread, read a "
                  "flag with atomic_load()"});
}

void report_step_limit(Machine& machine, std::string what) {
  report_busiest(
      machine, {Hazard::step_limit, std::move(what),
                "end the loop, or set a larger SimulatorOptions::step_limit if the work is meant"});
}

}  // namespace cubist::sim
