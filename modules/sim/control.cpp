// Branches, loops and exits.
module;
#include <array>
#include <limits>
#include <optional>
#include <vector>

module cubist.sim;

import cubist.ir;
import :accesses;
import :operations;
import :promises;
import :reports;

namespace cubist::sim {
namespace {

/// Sends `jumping` to the instruction's target, and the other lanes on.
Status fork(const Step& step, LaneMask jumping) {
  if (jumping == 0) {
    return Status::next;
  }
  step.strand.position = step.position + 1;
  step.send(jumping, step.instruction.target);
  return Status::moved;
}

void end_block(const Step& step) {
  Block& block = step.block;
  if (step.checks()) {
    check_visits(step.machine, block);
    check_budget_changes(step.machine, block);
    check_teams(step.machine, block);
  }
  for (Warp& warp : block.warps) {
    finish_copies(step.machine, warp.bulk_stores, {all_lanes, warp.bulk_stores.issued});
  }
  ++step.machine.disturbances;
  --block.cluster->live_blocks;
}

}  // namespace

void Step::send(LaneMask leaving, Position target) const {
  if (leaving == strand.lanes) {
    strand.position = target;
    return;
  }
  strand.lanes &= ~leaving;
  // A warp has room for a strand for each lane, so this moves none.
  Strand& parted = warp.strands.emplace_back(strand);
  parted.position = target;
  parted.lanes = leaving;
  for (Trip& trip : parted.trips) {
    trip.hash = 0;  // The parts are added up when they rejoin.
  }
}

Status branch(const Step& step) {
  if (step.instruction.closes) {
    return fork(step, step.lanes);
  }
  const Register& condition = step.control(0);
  LaneMask otherwise = 0;
  for (int lane = 0; lane < warp_size; ++lane) {
    otherwise |= condition.bits[lane] == 0 ? lane_bit(lane) : 0;
  }
  return fork(step, otherwise & step.lanes);
}

Status for_loop(const Step& step) {
  const DType type = step.result_type();
  // With its sign bit flipped, a signed number compares and subtracts as an unsigned one.
  const u64 sign = is_signed_integer(type) ? u64{1} << (8U * size_of(type) - 1) : 0;
  const Register& stops = step.control(1);
  const Register& strides = step.control(2);
  Register& counter = step.result();
  LaneMask looping = 0;
  if (step.instruction.closes) {
    for (const int lane : EachLane(step.lanes)) {
      const u64 count = counter.bits[lane] ^ sign;
      if ((stops.bits[lane] ^ sign) - count > strides.bits[lane]) {
        counter.bits[lane] = (count + strides.bits[lane]) ^ sign;
        looping |= lane_bit(lane);
      }
    }
    return fork(step, looping);
  }
  counter.assign(step.lanes, step.control(0));
  for (const int lane : EachLane(step.lanes)) {
    if ((counter.bits[lane] ^ sign) >= (stops.bits[lane] ^ sign)) {
      continue;
    }
    if ((strides.bits[lane] ^ sign) <= sign) {
      report_invalid(step, lane,
                     concat("a loop has a step of ", ir::to_integer(type, strides.bits[lane])),
                     "give it a positive step");
    }
    looping |= lane_bit(lane);
  }
  return fork(step, step.lanes & ~looping);
}

Status loop(const Step& step) {
  SpinWatch& spin = step.strand.spin;
  if (!step.instruction.closes) {
    spin = {};
    if (step.instruction.loop_depth < watched_depth) {
      step.strand.trips[step.instruction.loop_depth] = {.entry = step.warp.steps};
    }
    if (step.instruction.loop_depth == 0) {
      step.strand.deciding_poll.reset();
    }
    return Status::next;
  }
  // A trip that changed nothing would repeat itself until another thread acts.
  if (spin.poll && spin.latch == step.position && spin.disturbances == step.machine.disturbances &&
      spin.changed_depth >= step.instruction.loop_depth) {
    return Status::blocked;
  }
  spin = {.latch = step.position, .disturbances = step.machine.disturbances};
  end_trip(step);
  return fork(step, step.lanes);
}

Status exit_lanes(const Step& step) {
  Warp& warp = step.warp;
  Block& block = step.block;
  block.last_exit = step.deed();
  if (step.checks()) {
    block.parting.join(warp.knowledge.release(step.lanes));
  }
  warp.returned |= step.instruction.closes ? 0 : step.lanes;
  step.strand.lanes = 0;
  if (warp.strands.size() == 1) {
    if (warp.returned == warp.lanes) {
      excuse_from_barriers(step);
    }
    if (--block.live_warps == 0) {
      end_block(step);
    }
  }
  return Status::moved;
}

}  // namespace cubist::sim
