// setmaxnreg: the block's register pool, and the rules for a warpgroup that draws on it.
module;
#include <cstddef>
#include <string>
#include <vector>

module cubist.sim;

import cubist.ir;
import :operations;
import :reports;

namespace cubist::sim {
namespace {

constexpr const char* change_together =
    "call the same s.shrink_registers() or s.grow_registers() in all four warps of a warpgroup, "
    "or let roles() do it";

void check_warpgroup(const Step& step) {
  std::vector<BudgetChange>& changes = warpgroup_of(step).budget_changes;
  const std::size_t number = step.warp.budget_changes++;
  if (number > 0) {
    const std::vector<OpEvent>& previous = changes[number - 1].events;
    bool follows_all = previous.size() == warps_per_warpgroup;
    for (const OpEvent& event : previous) {
      follows_all &= event.warp == step.warp.serial ||
                     step.warp.clocks.knows(step.lanes, event.epoch, Level::visible);
    }
    if (!follows_all) {
      report(step.machine,
             {.hazard = Hazard::divergence,
              .what = "a warpgroup changes its register budget twice with no barrier between",
              .remedy = "call s.sync_block(), or sync() on a named barrier of the warpgroup, "
                        "between the two",
              .event = step.event(),
              .other = previous.front()});
    }
  }
  if (number == changes.size()) {
    changes.emplace_back();
  } else if (changes[number].events.front().position != step.position) {
    report(step.machine, {.hazard = Hazard::divergence,
                          .what = "two warps of a warpgroup differ in a change of register budget",
                          .remedy = change_together,
                          .event = step.event(),
                          .other = changes[number].events.front()});
  }
  changes[number].events.push_back(step.event());
}

}  // namespace

Status set_registers(const Step& step) {
  const auto [count, grows] = step.get<ir::RegisterBudget>();
  const int change = count - step.warp.register_budget;
  if (grows ? change < 0 : change > 0) {
    report_invalid(step, 0,
                   concat("a budget of ", step.warp.register_budget, " registers cannot ",
                          grows ? "grow" : "shrink", " to ", count),
                   "change the count, or the direction");
  }
  if (change * warp_size > step.block.free_registers) {
    return Status::blocked;
  }
  if (step.checks()) {
    check_warpgroup(step);
  }
  step.block.free_registers -= change * warp_size;
  step.warp.register_budget = count;
  return Status::next;
}

void check_budget_changes(Machine& machine, const Block& block) {
  for (const Warpgroup& group : block.warpgroups) {
    for (const BudgetChange& change : group.budget_changes) {
      if (change.events.size() < warps_per_warpgroup) {
        report(machine, {.hazard = Hazard::divergence,
                         .what = concat("only ", change.events.size(),
                                        " of a warpgroup's 4 warps change their register budget"),
                         .remedy = change_together,
                         .event = change.events.front()});
      }
    }
  }
}

}  // namespace cubist::sim
