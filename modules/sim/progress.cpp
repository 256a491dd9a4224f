// Livelock detection: finds unbounded loops whose iterations repeat, by hashing each iteration.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <utility>

module cubist.sim;

import cubist.ir;
import :operations;

namespace cubist::sim {
namespace {

/// In iterations.
constexpr std::size_t longest_cycle = 1024;

u64 hash_of_results(const Step& step) {
  u64 hash = u64{step.position} << 32U | step.lanes;
  for (int i = 0; i < step.result_count(); ++i) {
    for (const int lane : EachLane(step.lanes)) {
      hash = Random(hash ^ step.result(i).bits[lane]).below(~u64{0});
    }
  }
  return hash;
}

}  // namespace

u64 repeating_since(const Machine& machine, const LaneGroup& lane_group) {
  const int depth =
      std::min(machine.code.instructions[lane_group.position].loop_depth, watched_depth);
  u64 since = 0;
  for (int i = 0; i < depth; ++i) {
    since = std::max(since, lane_group.iterations[i].repeated_from);
  }
  return since;
}

void note_step(const Step& step) {
  step.warp.last_round = step.machine.round;
  if (step.instruction.loop_exits != 0) {
    const u64 hash = hash_of_results(step);
    for (const int depth : EachLane(step.instruction.loop_exits)) {
      step.lane_group.iterations[depth].hash += hash;
    }
  }
  // A lane group that has just left the kernel has no position.
  step.machine.has_new_state |=
      step.lane_group.lanes == 0 || repeating_since(step.machine, step.lane_group) == 0;
}

void end_iteration(const Step& step) {
  if (const int depth = step.instruction.loop_depth - 1; depth < watched_depth) {
    Iteration& iteration = step.lane_group.iterations[depth];
    std::unordered_map<u64, u64>& recent = step.warp.recent_iterations[depth];
    if (recent.size() == longest_cycle) {
      recent.clear();
    }
    const u64 hash =
        std::exchange(iteration.hash, 0) + Random(iteration.entry).below(~u64{0}) + step.lanes;
    iteration.repeated_from =
        std::exchange(recent[hash], std::exchange(iteration.began, step.machine.round));
  }
}

void note_stale_read(const Step& step) {
  ++step.machine.side_effects;
  for (Iteration& iteration : step.lane_group.iterations) {
    iteration.hash += step.machine.side_effects;
  }
}

void note_global_access(const Step& step, u64 address) {
  constexpr u64 line_bytes = 1024;
  if (step.instruction.loop_depth > 0) {
    step.machine.has_advanced |= step.machine.accessed_lines.insert(address / line_bytes).second;
  }
}

}  // namespace cubist::sim
