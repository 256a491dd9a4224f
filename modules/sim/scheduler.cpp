// Gives warps their turns, and lands copies, in an order that the seed picks.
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

/// Lanes wait this many turns for others to rejoin them before they run ahead.
constexpr u32 patience = 1024;

/// Loops that only repeat themselves are left to run for this long before they are reported.
constexpr u64 idle_steps = u64{1} << 17U;
constexpr u64 idle_rounds = 16;

/// Without a `step_limit`, unbounded loops get this many steps in which to touch new global memory.
constexpr u64 fruitless_steps = 100'000'000;

enum class Pace : u8 {
  seeded,    ///< each warp sits out some rounds
  everyone,  ///< none does
  restless,  ///< and strands run ahead of blocked ones
  working,   ///< and those in loops that only repeat themselves rest
};

/// Restores the order of a warp's strands, and merges those that have met.
void regroup(Warp& warp) {
  std::vector<Strand>& strands = warp.strands;
  std::erase_if(strands, [](const Strand& strand) { return strand.lanes == 0; });
  if (!std::ranges::is_sorted(strands, {}, &Strand::position)) {
    std::ranges::sort(strands, {}, &Strand::position);
  }
  for (std::size_t i = strands.size(); i-- > 1;) {
    Strand& kept = strands[i - 1];
    if (kept.position == strands[i].position) {
      const SpinWatch& other = strands[i].spin;
      if (kept.spin.latch != other.latch || kept.spin.disturbances != other.disturbances) {
        kept.spin = {};
      } else if (!kept.spin.poll) {
        kept.spin.poll = other.poll;
      }
      for (std::size_t depth = 0; depth < watched_depth; ++depth) {
        const Trip& theirs = strands[i].trips[depth];
        kept.trips[depth].hash += theirs.hash;
        kept.trips[depth].repeated_from =
            std::min(kept.trips[depth].repeated_from, theirs.repeated_from);
      }
      if (!kept.deciding_poll) {
        kept.deciding_poll = strands[i].deciding_poll;
      }
      kept.spin.changed_depth = std::min(kept.spin.changed_depth, other.changed_depth);
      kept.lanes |= strands[i].lanes;
      strands.erase(strands.begin() + static_cast<std::ptrdiff_t>(i));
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

Status run_step(Machine& machine, Warp& warp, Strand& strand, std::optional<Tracer>& tracer) {
  const Instruction& instruction = machine.code.instructions[strand.position];
  const Step step{machine, warp, *warp.block, strand, instruction, strand.position, strand.lanes};
  if (instruction.collective) {
    check_collective(step);
    if (step.checks()) {
      warp.knowledge.converge();
    }
  }
  const Status status = tracer ? tracer->watch(step) : execute(step);
  if (status == Status::blocked) {
    return status;
  }
  ++machine.steps;
  ++warp.steps;
  if (instruction.loop_depth == 0) {
    machine.has_stirred = machine.has_advanced = true;
  } else {
    note_step(step);
  }
  ++machine.counts[step.position].operations;
  machine.disturbances += instruction.disturbs ? 1 : 0;
  if (status == Status::next || status == Status::yielded) {
    ++strand.position;
  }
  if (status == Status::moved || warp.strands.size() > 1) {
    regroup(warp);
  }
  return status;
}

/// Runs a warp until it waits or its time is up, and tells whether it got anywhere. Strands ahead
/// of one that is blocked stay put, to be rejoined, unless the pace is restless.
bool take_turn(Machine& machine, Warp& warp, Pace pace, std::optional<Tracer>& tracer) {
  Random& random = machine.simulation.random;
  bool restless = pace >= Pace::restless;
  LaneMask resting = 0;
  if (pace == Pace::working) {
    for (const Strand& strand : warp.strands) {
      resting |= repeating_since(machine, strand) != 0 ? strand.lanes : 0;
    }
  } else if (warp.strands.size() > 1 && ++warp.held_turns % patience == 0) {
    restless = true;
    for (u64 i = random.below(warp.strands.size()); i-- > 0;) {
      resting |= warp.strands[i].lanes;
    }
  }
  bool has_moved = false;
  for (u64 budget = 64 + random.below(1024); budget > 0; --budget) {
    const auto strand = std::ranges::find_if(
        warp.strands, [&](const Strand& candidate) { return (candidate.lanes & ~resting) != 0; });
    if (strand == warp.strands.end()) {
      return has_moved;
    }
    const LaneMask lanes = strand->lanes;
    if (machine.code.instructions[strand->position].collective && lanes != warp.lanes) {
      resting |= lanes;
      continue;
    }
    const Status status = run_step(machine, warp, *strand, tracer);
    if (status == Status::blocked && restless) {
      resting |= lanes;
    } else if (status != Status::next && status != Status::moved) {
      return has_moved || status != Status::blocked;
    } else {
      has_moved = true;
    }
  }
  // Lanes that are busy, and not waiting, will rejoin the others by themselves.
  warp.held_turns -= warp.held_turns % patience != 0 ? 1 : 0;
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
      land_all([&](const Landing& landing) { return landing.due <= machine_->round; });
      if ((is_idle() || !run_round(Pace::seeded)) && !run_round(Pace::everyone) &&
          !land_earliest() && !run_round(Pace::restless)) {
        report_deadlock(*machine_);
      }
      check_progress();
    }
  }

 private:
  [[nodiscard]] u64 total_steps() const {
    return machine_->simulation.verdict.coverage.steps + machine_->steps;
  }

  [[nodiscard]] bool is_idle() const { return total_steps() - stirred_at_ > idle_steps; }

  /// Whether every loop that still runs has repeated itself since anything else last happened.
  [[nodiscard]] bool have_loops_repeated() const {
    return std::ranges::all_of(warps_, [&](const Warp* warp) {
      return warp->last_round + idle_rounds < machine_->round ||
             std::ranges::all_of(
                 warp->strands,
                 [&](const Strand& strand) {
                   const u64 since = repeating_since(*machine_, strand);
                   return since == 0 || since > stirred_in_;
                 });
    });
  }

  void check_progress() {
    Machine& machine = *machine_;
    const bool is_due = is_idle() && ++idle_for_ % (2 * idle_rounds) == 0;
    if (is_due && !run_round(Pace::working) && !machine.has_stirred && machine.landings.empty() &&
        have_loops_repeated()) {
      report_endless(machine);
    }
    if (std::exchange(machine.has_stirred, false)) {
      stirred_at_ = total_steps();
      stirred_in_ = machine.round;
      idle_for_ = 0;
    }
    if (std::exchange(machine.has_advanced, false)) {
      advanced_at_ = total_steps();
    }
    if (machine.options.step_limit == 0 && total_steps() - advanced_at_ > fruitless_steps) {
      report_step_limit(machine, concat("a loop has taken ", fruitless_steps,
                                        " steps without ending or touching new global memory"));
    }
  }

  bool run_round(Pace pace) {
    Random& random = machine_->simulation.random;
    bool has_moved = false;
    for (std::size_t i = 0; i < warps_.size(); ++i) {
      std::swap(warps_[i], warps_[i + random.below(warps_.size() - i)]);
      Warp& warp = *warps_[i];
      if (!warp.strands.empty() && (pace != Pace::seeded || random.below(16) >= warp.sloth)) {
        has_moved |= take_turn(*machine_, warp, pace, tracer_);
      }
      if (const u64 limit = machine_->options.step_limit; limit != 0 && machine_->steps > limit) {
        report_step_limit(*machine_, concat("no cluster finished within ", limit, " steps"));
      }
    }
    return has_moved;
  }

  template <class IsDue>
  void land_all(const IsDue& is_due) {
    std::vector<Landing>& landings = machine_->landings;
    for (std::size_t i = 0; i < landings.size();) {
      if (is_due(landings[i])) {
        std::swap(landings[i], landings.back());
        land(*machine_, landings.back());
        if (tracer_) {
          tracer_->note_landed(landings.back());
        }
        landings.pop_back();
      } else {
        ++i;
      }
    }
  }

  bool land_earliest() {
    if (machine_->landings.empty()) {
      return false;
    }
    machine_->round = std::ranges::min_element(machine_->landings, {}, &Landing::due)->due - 1;
    return true;
  }

  /// Replaces finished clusters with the next ones, in the order of their indices.
  void refill() {
    Machine& machine = *machine_;
    std::erase_if(warps_, [](const Warp* warp) { return warp->strands.empty(); });
    std::erase_if(machine.resident, [&](const std::unique_ptr<Cluster>& cluster) {
      if (cluster->live_blocks > 0) {
        return false;
      }
      land_all(
          [&](const Landing& landing) { return landing.transfer.block->cluster == cluster.get(); });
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
  u64 stirred_at_ = total_steps();
  u64 advanced_at_ = total_steps();
  u64 stirred_in_ = 0;  ///< a round
  u64 idle_for_ = 0;    ///< rounds
};

}  // namespace

void schedule(Machine& machine) {
  Scheduler(machine).run();
}

}  // namespace cubist::sim
