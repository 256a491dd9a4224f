// Checks promises, and that the blocks of a multicast load the same tile.
module;
#include <algorithm>
#include <bit>
#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :machine;
import :promises;
import :reports;

namespace cubist::sim {
namespace {

Element corner_of(const Machine& machine, const SharedLoad& load) {
  return {machine.launch.tensor_maps[load.map].name, {load.corner.rbegin(), load.corner.rend()}};
}

bool are_one_tile(const Machine& machine, const SharedLoad& a, const SharedLoad& b) {
  if (a.map != b.map) {
    return false;
  }
  // A tile that misses an axis which the map leaves out has every share sent to one place past the
  // tensor's end.
  const i64 end = machine.simulation.binding[machine.launch.tensor_maps[a.map].extents.back()];
  return a.corner == b.corner || (a.outermost == b.outermost && a.outermost >= end);
}

void note_outstanding_access(const Step& step, const ir::Promise& promise) {
  const int warp = step.warp.index - promise.first_warp;
  TeamArrivals& arrivals =
      step.machine.promise_arrivals[step.block.index][{step.position, warp / promise.team_warps}];
  if (arrivals.sums.empty()) {
    arrivals = {.first = step.event(), .sums = std::vector<u64>(promise.team_warps * warp_size)};
  }
  for (const int lane : EachLane(step.lanes)) {
    arrivals.sums[warp % promise.team_warps * warp_size + lane] +=
        Random{step.operand(0).bits[lane]}.below(~u64{0});
  }
}

}  // namespace

void check_teams(Machine& machine, const Block& block) {
  for (const auto& [place, arrivals] : machine.promise_arrivals[block.index]) {
    if (std::ranges::adjacent_find(arrivals.sums, std::not_equal_to{}) != arrivals.sums.end()) {
      const auto& promise = machine.operation_at(arrivals.first.position).get<ir::Promise>();
      report(machine, {.hazard = Hazard::divergence,
                       .what = promise.breach,
                       .remedy = promise.remedy,
                       .event = arrivals.first});
    }
  }
  machine.promise_arrivals.erase(block.index);
}

void check_promise(const Step& step) {
  const auto& promise = step.get<ir::Promise>();
  if (promise.team_warps != 0) {
    if (step.checks()) {
      note_outstanding_access(step, promise);
    }
    return;
  }
  const Register& values = step.operand(0);
  const DType type = step.operand_type(0);
  const auto factor = static_cast<u64>(promise.factor);
  // Data that nothing wrote is reported where it is used.
  for (const int lane : EachLane(step.checks() ? step.lanes & ~values.tainted : 0)) {
    const i64 value = ir::to_integer(type, values.bits[lane]);
    const u64 size = value < 0 && is_signed_integer(type) ? 0 - static_cast<u64>(value)
                                                          : static_cast<u64>(value);
    const bool is_multiple =
        (std::has_single_bit(factor) ? size & (factor - 1) : size % factor) == 0;
    if (is_multiple && value >= promise.lowest && value <= promise.highest) {
      continue;
    }
    std::string what = promise.breach;
    if (const std::size_t hole = what.find("{}"); hole != std::string::npos) {
      what.replace(hole, 2, is_signed_integer(type) ? std::to_string(value) : std::to_string(size));
    }
    report(step.machine, {.hazard = is_multiple ? Hazard::out_of_bounds : Hazard::misaligned,
                          .what = what,
                          .remedy = promise.remedy,
                          .event = step.event(lane_bit(lane))});
  }
}

void check_share(const Step& step, int lane, u32 ranks) {
  const auto& copy = step.get<ir::TensorCopy>();
  if (!copy.share || !step.checks()) {
    return;
  }
  Machine& machine = step.machine;
  const u32 own = lane_bit(step.block.rank);
  const i64 earlier_shares = std::popcount(ranks & (own - 1));
  SharedLoad load{.event = step.event(lane_bit(lane)), .map = copy.map, .ranks = own};
  for (int axis = 0; axis < machine.tensor_maps[copy.map].rank(); ++axis) {
    load.corner.push_back(from_bits<i32>(step.control(2 + axis).bits[lane]));
  }
  load.outermost = load.corner.back();
  load.corner[copy.share->axis] -= earlier_shares * copy.share->elements;

  const std::tuple key{step.block.index / machine.kernel.cluster_size, ranks,
                       step.control(0).bits[lane] - earlier_shares * copy.share->shared_bytes};
  std::vector<SharedLoad>& open = machine.shared_loads[key];
  const auto first = std::ranges::find_if(
      open, [&](const SharedLoad& candidate) { return (candidate.ranks & own) == 0; });
  if (first == open.end()) {
    open.push_back(std::move(load));
    return;
  }
  if (!are_one_tile(machine, *first, load)) {
    report(machine,
           {.hazard = Hazard::invalid_operand,
            .what = concat("multicast() promises that the blocks load the same tile, but this one "
                           "loads from ",
                           describe(corner_of(machine, load)), " and its peer from ",
                           describe(corner_of(machine, *first))),
            .remedy = "give multicast() only to a tile whose tensor and corner are the same in "
                      "all the blocks that share it",
            .element = corner_of(machine, load),
            .event = load.event,
            .other = first->event});
  }
  first->ranks |= own;
  if (first->ranks == ranks) {
    open.erase(first);
  }
  if (open.empty()) {
    machine.shared_loads.erase(key);
  }
}

}  // namespace cubist::sim
