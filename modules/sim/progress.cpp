// Tells unbounded loops that work from those that only repeat themselves.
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

/// In trips.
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

u64 repeating_since(const Machine& machine, const Strand& strand) {
  const int depth = std::min(machine.code.instructions[strand.position].loop_depth, watched_depth);
  u64 since = 0;
  for (int i = 0; i < depth; ++i) {
    since = std::max(since, strand.trips[i].repeated_from);
  }
  return since;
}

void note_step(const Step& step) {
  step.warp.last_round = step.machine.round;
  if (step.instruction.decides != 0) {
    const u64 hash = hash_of_results(step);
    for (const int depth : EachLane(step.instruction.decides)) {
      step.strand.trips[depth].hash += hash;
    }
  }
  // A strand that has just left the kernel has no position.
  step.machine.has_stirred |=
      step.strand.lanes == 0 || repeating_since(step.machine, step.strand) == 0;
}

void end_trip(const Step& step) {
  if (const int depth = step.instruction.loop_depth - 1; depth < watched_depth) {
    Trip& trip = step.strand.trips[depth];
    std::unordered_map<u64, u64>& recent = step.warp.recent_trips[depth];
    if (recent.size() == longest_cycle) {
      recent.clear();
    }
    const u64 hash = std::exchange(trip.hash, 0) + Random(trip.entry).below(~u64{0}) + step.lanes;
    trip.repeated_from = std::exchange(recent[hash], std::exchange(trip.began, step.machine.round));
  }
}

void note_stale_read(const Step& step) {
  ++step.machine.disturbances;
  for (Trip& trip : step.strand.trips) {
    trip.hash += step.machine.disturbances;
  }
}

void note_global_access(const Step& step, u64 address) {
  constexpr u64 line_bytes = 1024;
  if (step.instruction.loop_depth > 0) {
    step.machine.has_advanced |= step.machine.touched_lines.insert(address / line_bytes).second;
  }
}

}  // namespace cubist::sim
