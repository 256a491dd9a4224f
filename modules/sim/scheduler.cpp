// A seeded random scheduler, which interleaves warps and completes asynchronous copies.
module;
#include <algorithm>
#include <bit>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :operations;
import :reports;
import :tracer;

namespace cubist::sim {
namespace {

/// Lanes wait this many turns to reconverge before they run ahead.
constexpr u32 reconvergence_turns = 1024;

/// Loops that only repeat themselves are left to run for this long before they are reported.
constexpr u64 idle_steps = u64{1} << 17U;
constexpr u64 idle_rounds = 16;

/// Without a `step_limit`, unbounded loops get this many steps in which to touch new global memory.
constexpr u64 livelock_steps = 100'000'000;

enum class Policy : u8 {
  seeded,         ///< each warp is skipped in some rounds
  all_warps,      ///< no warp is skipped
  run_ahead,      ///< and lane groups run ahead of blocked ones
  skip_spinning,  ///< and those in repeating loops are skipped
};

/// Restores the order of a warp's lane groups, and merges those at one position.
void reconverge(Warp& warp) {
  std::vector<LaneGroup>& lane_groups = warp.lane_groups;
  std::erase_if(lane_groups, [](const LaneGroup& lane_group) { return lane_group.lanes == 0; });
  if (!std::ranges::is_sorted(lane_groups, {}, &LaneGroup::position)) {
    std::ranges::sort(lane_groups, {}, &LaneGroup::position);
  }
  for (std::size_t i = lane_groups.size(); i-- > 1;) {
    LaneGroup& kept = lane_groups[i - 1];
    if (kept.position == lane_groups[i].position) {
      const SpinWatch& other = lane_groups[i].spin;
      if (kept.spin.latch != other.latch || kept.spin.side_effects != other.side_effects) {
        kept.spin = {};
      } else if (!kept.spin.poll) {
        kept.spin.poll = other.poll;
      }
      for (std::size_t depth = 0; depth < watched_depth; ++depth) {
        const Iteration& theirs = lane_groups[i].iterations[depth];
        kept.iterations[depth].hash += theirs.hash;
        kept.iterations[depth].repeated_from =
            std::min(kept.iterations[depth].repeated_from, theirs.repeated_from);
      }
      if (!kept.exit_poll) {
        kept.exit_poll = lane_groups[i].exit_poll;
      }
      kept.spin.changed_depth = std::min(kept.spin.changed_depth, other.changed_depth);
      kept.lanes |= lane_groups[i].lanes;
      lane_groups.erase(lane_groups.begin() + static_cast<std::ptrdiff_t>(i));
      warp.held_turns = 0;
    }
  }
}

void check_collective(const Step& step) {
  const ir::Opcode opcode = step.instruction.opcode;
  if (step.lanes != all_lanes && opcode >= ir::Opcode::load_matrix) {
    report_invalid(step, 0, "the operation needs a warp of 32 lanes",
                   "give the block a multiple of 32 threads");
  }
}

Status run_step(Machine& machine, Warp& warp, LaneGroup& lane_group,
                std::optional<Tracer>& tracer) {
  const Instruction& instruction = machine.code.instructions[lane_group.position];
  const Step step{machine,         warp, *warp.block, lane_group, instruction, lane_group.position,
                  lane_group.lanes};
  if (instruction.collective) {
    check_collective(step);
    if (step.checks()) {
      warp.clocks.converge();
    }
  }
  const Status status = tracer ? tracer->watch(step) : execute(step);
  if (status == Status::blocked) {
    return status;
  }
  ++machine.steps;
  ++warp.steps;
  if (instruction.loop_depth == 0) {
    machine.has_new_state = machine.has_advanced = true;
  } else {
    note_step(step);
  }
  ++machine.counts[step.position].operations;
  machine.side_effects += instruction.has_side_effect ? 1 : 0;
  if (status == Status::next || status == Status::yielded) {
    ++lane_group.position;
  }
  if (status == Status::moved || warp.lane_groups.size() > 1) {
    reconverge(warp);
  }
  return status;
}

/// Runs a warp until it waits or its time is up, and tells whether it took a step. Lane groups
/// ahead of a blocked one wait to reconverge, unless the policy lets them run ahead.
bool take_turn(Machine& machine, Warp& warp, Policy policy, std::optional<Tracer>& tracer) {
  Random& random = machine.simulation.random;
  bool run_ahead = policy >= Policy::run_ahead;
  LaneMask skipped = 0;
  if (policy == Policy::skip_spinning) {
    for (const LaneGroup& lane_group : warp.lane_groups) {
      skipped |= repeating_since(machine, lane_group) != 0 ? lane_group.lanes : 0;
    }
  } else if (warp.lane_groups.size() > 1 && ++warp.held_turns % reconvergence_turns == 0) {
    run_ahead = true;
    for (u64 i = random.below(warp.lane_groups.size()); i-- > 0;) {
      skipped |= warp.lane_groups[i].lanes;
    }
  }
  bool has_moved = false;
  for (u64 budget = 64 + random.below(1024); budget > 0; --budget) {
    const auto lane_group = std::ranges::find_if(warp.lane_groups, [&](const LaneGroup& candidate) {
      return (candidate.lanes & ~skipped) != 0;
    });
    if (lane_group == warp.lane_groups.end()) {
      return has_moved;
    }
    const LaneMask lanes = lane_group->lanes;
    if (machine.code.instructions[lane_group->position].collective && lanes != warp.lanes) {
      skipped |= lanes;
      continue;
    }
    const Status status = run_step(machine, warp, *lane_group, tracer);
    if (status == Status::blocked && run_ahead) {
      skipped |= lanes;
    } else if (status != Status::next && status != Status::moved) {
      return has_moved || status != Status::blocked;
    } else {
      has_moved = true;
    }
  }
  // Lanes that are busy, and not waiting, will reconverge by themselves.
  warp.held_turns -= warp.held_turns % reconvergence_turns != 0 ? 1 : 0;
  return true;
}

class Scheduler {
 public:
  explicit Scheduler(Machine& machine) : machine_(&machine), limit_(resident_limit(machine)) {
    if (machine.options.trace) {
      tracer_.emplace(machine);
    }
  }

  void run() {
    for (refill(); !warps_.empty(); refill()) {
      ++machine_->round;
      complete_all([&](const Completion& completion) { return completion.due <= machine_->round; });
      if ((is_idle() || !run_round(Policy::seeded)) && !run_round(Policy::all_warps) &&
          !advance_to_next_completion() && !run_round(Policy::run_ahead)) {
        report_deadlock(*machine_);
      }
      check_progress();
    }
  }

 private:
  [[nodiscard]] u64 total_steps() const {
    return machine_->simulation.verdict.coverage.steps + machine_->steps;
  }

  [[nodiscard]] bool is_idle() const { return total_steps() - new_state_at_ > idle_steps; }

  /// Whether every loop that still runs has repeated itself since anything else last happened.
  [[nodiscard]] bool have_loops_repeated() const {
    return std::ranges::all_of(warps_, [&](const Warp* warp) {
      return warp->last_round + idle_rounds < machine_->round ||
             std::ranges::all_of(
                 warp->lane_groups,
                 [&](const LaneGroup& lane_group) {
                   const u64 since = repeating_since(*machine_, lane_group);
                   return since == 0 || since > new_state_in_;
                 });
    });
  }

  void check_progress() {
    Machine& machine = *machine_;
    const bool is_due = is_idle() && ++idle_for_ % (2 * idle_rounds) == 0;
    if (is_due && !run_round(Policy::skip_spinning) && !machine.has_new_state &&
        machine.completions.empty() && have_loops_repeated()) {
      report_endless(machine);
    }
    if (std::exchange(machine.has_new_state, false)) {
      new_state_at_ = total_steps();
      new_state_in_ = machine.round;
      idle_for_ = 0;
    }
    if (std::exchange(machine.has_advanced, false)) {
      advanced_at_ = total_steps();
    }
    if (machine.options.step_limit == 0 && total_steps() - advanced_at_ > livelock_steps) {
      report_step_limit(machine, concat("a loop has taken ", livelock_steps,
                                        " steps without ending or touching new global memory"));
    }
  }

  bool run_round(Policy policy) {
    Random& random = machine_->simulation.random;
    bool has_moved = false;
    for (std::size_t i = 0; i < warps_.size(); ++i) {
      std::swap(warps_[i], warps_[i + random.below(warps_.size() - i)]);
      Warp& warp = *warps_[i];
      if (!warp.lane_groups.empty() &&
          (policy != Policy::seeded || random.below(16) >= warp.skip_rate)) {
        has_moved |= take_turn(*machine_, warp, policy, tracer_);
      }
      if (const u64 limit = machine_->options.step_limit; limit != 0 && machine_->steps > limit) {
        report_step_limit(*machine_, concat("no cluster finished within ", limit, " steps"));
      }
    }
    return has_moved;
  }

  template <class IsDue>
  void complete_all(const IsDue& is_due) {
    std::vector<Completion>& completions = machine_->completions;
    for (std::size_t i = 0; i < completions.size();) {
      if (is_due(completions[i])) {
        std::swap(completions[i], completions.back());
        complete(*machine_, completions.back());
        if (tracer_) {
          tracer_->note_completed(completions.back());
        }
        completions.pop_back();
      } else {
        ++i;
      }
    }
  }

  bool advance_to_next_completion() {
    if (machine_->completions.empty()) {
      return false;
    }
    machine_->round =
        std::ranges::min_element(machine_->completions, {}, &Completion::due)->due - 1;
    return true;
  }

  /// Replaces finished clusters with the next ones, in the order of their indices.
  void refill() {
    Machine& machine = *machine_;
    std::erase_if(warps_, [](const Warp* warp) { return warp->lane_groups.empty(); });
    std::erase_if(machine.resident, [&](const std::unique_ptr<Cluster>& cluster) {
      if (cluster->live_blocks > 0) {
        return false;
      }
      complete_all([&](const Completion& completion) {
        return completion.transfer.block->cluster == cluster.get();
      });
      ++machine.simulation.verdict.coverage.clusters_run;
      machine.simulation.verdict.coverage.steps += std::exchange(machine.steps, 0);
      return true;
    });
    while (std::ssize(machine.resident) < limit_ &&
           machine.clusters_started < machine.clusters_to_run) {
      for (Block& block : machine.resident.emplace_back(start_cluster(machine))->blocks) {
        for (Warp& warp : block.warps) {
          warps_.push_back(&warp);
        }
      }
    }
  }

  Machine* machine_;
  i64 limit_;
  std::vector<Warp*> warps_;
  std::optional<Tracer> tracer_;
  u64 new_state_at_ = total_steps();
  u64 advanced_at_ = total_steps();
  u64 new_state_in_ = 0;  ///< a round
  u64 idle_for_ = 0;      ///< rounds
};

}  // namespace

void schedule(Machine& machine) {
  Scheduler(machine).run();
}

}  // namespace cubist::sim
