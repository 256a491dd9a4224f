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
  step.lane_group.position = step.position + 1;
  step.send(jumping, step.instruction.target);
  return Status::moved;
}

void end_block(const Step& step) {
  Block& block = step.block;
  if (step.checks()) {
    check_outstanding_accesses(step.machine, block);
    check_budget_changes(step.machine, block);
    check_teams(step.machine, block);
  }
  for (Warp& warp : block.warps) {
    finish_copies(step.machine, warp.bulk_stores, {all_lanes, warp.bulk_stores.issued});
  }
  ++step.machine.side_effects;
  --block.cluster->live_blocks;
}

}  // namespace

void Step::send(LaneMask leaving, Position target) const {
  if (leaving == lane_group.lanes) {
    lane_group.position = target;
    return;
  }
  lane_group.lanes &= ~leaving;
  // The vector has capacity for one group for each lane, so this does not reallocate.
  LaneGroup& diverged = warp.lane_groups.emplace_back(lane_group);
  diverged.position = target;
  diverged.lanes = leaving;
  for (Iteration& iteration : diverged.iterations) {
    iteration.hash = 0;  // The parts are added up when they reconverge.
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
  SpinWatch& spin = step.lane_group.spin;
  if (!step.instruction.closes) {
    spin = {};
    if (step.instruction.loop_depth < watched_depth) {
      step.lane_group.iterations[step.instruction.loop_depth] = {.entry = step.warp.steps};
    }
    if (step.instruction.loop_depth == 0) {
      step.lane_group.exit_poll.reset();
    }
    return Status::next;
  }
  // A iteration that changed nothing would repeat itself until another thread acts.
  if (spin.poll && spin.latch == step.position && spin.side_effects == step.machine.side_effects &&
      spin.changed_depth >= step.instruction.loop_depth) {
    return Status::blocked;
  }
  spin = {.latch = step.position, .side_effects = step.machine.side_effects};
  end_iteration(step);
  return fork(step, step.lanes);
}

Status exit_lanes(const Step& step) {
  Warp& warp = step.warp;
  Block& block = step.block;
  block.last_exit = step.event();
  if (step.checks()) {
    block.exit_clock.join(warp.clocks.release(step.lanes));
  }
  warp.returned |= step.instruction.closes ? 0 : step.lanes;
  step.lane_group.lanes = 0;
  if (warp.lane_groups.size() == 1) {
    if (warp.returned == warp.lanes) {
      drop_from_barriers(step);
    }
    if (--block.live_warps == 0) {
      end_block(step);
    }
  }
  return Status::moved;
}

}  // namespace cubist::sim
