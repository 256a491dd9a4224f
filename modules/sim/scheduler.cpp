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
        kept.spin.polled_address = other.polled_address;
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
/// of one that is blocked stay put, to be rejoined, unless the warp is `restless`.
bool take_turn(Machine& machine, Warp& warp, bool restless, std::optional<Tracer>& tracer) {
  Random& random = machine.simulation.random;
  LaneMask resting = 0;
  if (warp.strands.size() > 1 && ++warp.held_turns % patience == 0) {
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
      if (!run_round(Pace::seeded) && !run_round(Pace::everyone) && !land_earliest() &&
          !run_round(Pace::restless)) {
        report_deadlock(*machine_);
      }
    }
  }

 private:
  enum class Pace : u8 { seeded, everyone, restless };

  bool run_round(Pace pace) {
    Random& random = machine_->simulation.random;
    bool has_moved = false;
    for (std::size_t i = 0; i < warps_.size(); ++i) {
      std::swap(warps_[i], warps_[i + random.below(warps_.size() - i)]);
      Warp& warp = *warps_[i];
      if (!warp.strands.empty() && (pace != Pace::seeded || random.below(16) >= warp.sloth)) {
        has_moved |= take_turn(*machine_, warp, pace == Pace::restless, tracer_);
      }
      if (machine_->steps > machine_->options.step_limit) {
        report_step_limit(*machine_);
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
};

}  // namespace

void schedule(Machine& machine) {
  Scheduler(machine).run();
}

}  // namespace cubist::sim
