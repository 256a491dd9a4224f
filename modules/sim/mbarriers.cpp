// mbarriers. A phase must be seen to complete before anything counts toward the next, and must not
// complete before all that waited for the previous one have passed: these two rules make the
// phase that each arrival, copy and wait meets the same in every schedule.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <map>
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

constexpr u32 barrier_bytes = 8;
constexpr i64 max_count = (1 << 20) - 1;
constexpr const char* recount =
    "make the barrier's arrival count and its expected bytes match what each phase brings, and "
    "wait() for a phase before starting the next";

[[noreturn]] void report_barrier(Machine& machine, const Place& place, Finding finding) {
  finding.element = element_at(machine, place);
  finding.what = concat("mbarrier ", describe(finding.element), " of block ", place.block->index,
                        ' ', finding.what);
  report(machine, finding);
}

std::string describe_counts(const MBarrier& barrier) {
  return concat(" (phase ", barrier.phase, " has ", barrier.arrivals, " of ", barrier.expected,
                " arrivals and ", barrier.bytes, " of ", barrier.expected_bytes, " bytes)");
}

/// Calls `visit(lanes, place)` for each barrier that operand 0 names.
template <class Visit>
void for_each_barrier(const Step& step, ir::Space space, const Visit& visit) {
  const Register& addresses = step.control(0);
  const Register& second = step.operand_count() > 1 ? step.control(1) : addresses;
  for (LaneMask rest = step.lanes; rest != 0;) {
    const int first = first_lane(rest);
    LaneMask lanes = 0;
    for (const int lane : EachLane(rest)) {
      const bool same =
          addresses.bits[lane] == addresses.bits[first] && second.bits[lane] == second.bits[first];
      lanes |= same ? lane_bit(lane) : 0;
    }
    rest &= ~lanes;
    visit(lanes, locate(step, first, space, addresses.bits[first], {barrier_bytes, barrier_bytes}));
  }
}

MBarrier& find_barrier(const Step& step, LaneMask lanes, const Place& place) {
  const auto found = place.block->mbarriers.find(static_cast<u32>(place.address));
  const bool exists = found != place.block->mbarriers.end();
  const auto knows = [&](Level level) {
    return step.warp.clocks.knows(lanes, found->second.initialisation.epoch, level);
  };
  if (exists && (!step.checks() || knows(Level::visible) ||
                 (knows(Level::initialised) && knows(Level::issued)))) {
    return found->second;
  }
  report_barrier(
      step.machine, place,
      {.hazard = Hazard::uninitialised_barrier,
       .what = exists ? "is used before its initialisation is visible" : "is not initialised",
       .remedy = "make it with s.mbarrier(); or call initialize() and mbarrier_init_fence() in one "
                 "thread, then s.sync_block(), or s.sync_cluster() if peers use it",
       .event = step.event(lanes),
       .other = exists ? std::optional(found->second.initialisation) : std::nullopt});
}

bool has_seen_phases(const Step& step, LaneMask lanes, const MBarrier& barrier, u32 count) {
  return count == 0 ||
         step.warp.clocks.knows(lanes, {barrier.agent, all_lanes, count}, Level::issued);
}

void check_phase(const Step& step, LaneMask lanes, const Place& place, const MBarrier& barrier) {
  if (step.checks() && !has_seen_phases(step, lanes, barrier, barrier.phase)) {
    report_barrier(step.machine, place,
                   {.hazard = Hazard::miscounted_barrier,
                    .what = concat("may count this toward phase ", barrier.phase - 1, " or phase ",
                                   barrier.phase,
                                   ": nothing orders it after a wait for the first,"
                                   " which took ",
                                   barrier.expected, " arrivals"),
                    .remedy = recount,
                    .event = step.event(lanes),
                    .other = barrier.completer});
  }
}

void check_completion(Machine& machine, const Place& place, const MBarrier& barrier,
                      const OpEvent& event) {
  if (barrier.in_flight > 0) {
    report_barrier(machine, place,
                   {.hazard = Hazard::miscounted_barrier,
                    .what = concat("completes a phase while a copy of that phase is in flight",
                                   describe_counts(barrier)),
                    .remedy = recount,
                    .event = event,
                    .other = barrier.last_in_flight});
  }
  for (const OpEvent& waiter : barrier.waiters) {
    const auto [agent, lanes, time] = waiter.epoch;
    if ((barrier.gathered[0].lanes_known(agent, time, Level::issued) & lanes) == 0) {
      report_barrier(machine, place,
                     {.hazard = Hazard::lapped_waiter,
                      .what = concat("may complete phase ", barrier.phase,
                                     " before a wait for the previous phase has passed"),
                      .remedy = "make the next phase depend on every waiter, as a ring's `empty` "
                                "barrier does, and check the parities",
                      .event = event,
                      .other = waiter});
    }
  }
}

void try_complete(Machine& machine, const Place& place, MBarrier& barrier, const OpEvent& event) {
  if (barrier.arrivals != barrier.expected || barrier.bytes != barrier.expected_bytes) {
    return;
  }
  if (machine.options.checks) {
    check_completion(machine, place, barrier, event);
    const Clock phase(Epoch{barrier.agent, all_lanes, barrier.phase + 1});
    barrier.completed = std::exchange(barrier.gathered, {});
    for (Clock& clock : barrier.completed) {
      clock.join(phase);
    }
  }
  ++barrier.phase;
  barrier.arrivals = barrier.bytes = barrier.expected_bytes = 0;
  barrier.completer = event;
  barrier.waiters.clear();
}

void count_arrival(Machine& machine, const Place& place, MBarrier& barrier, const OpEvent& event) {
  if (barrier.arrivals == barrier.expected) {
    report_barrier(machine, place,
                   {.hazard = Hazard::miscounted_barrier,
                    .what = concat("has one arrival too many", describe_counts(barrier)),
                    .remedy = recount,
                    .event = event,
                    .other = barrier.last_arrival});
  }
  ++barrier.arrivals;
  barrier.last_arrival = event;
  try_complete(machine, place, barrier, event);
}

void expect_bytes(const Step& step, int lane, const Place& place, MBarrier& barrier) {
  barrier.expected_bytes += static_cast<i64>(step.operand(1).bits[lane]);
  if (barrier.expected_bytes - barrier.bytes > max_count) {
    report_barrier(
        step.machine, place,
        {.hazard = Hazard::miscounted_barrier,
         .what = concat("expects more than ", max_count, " bytes", describe_counts(barrier)),
         .remedy = recount,
         .event = step.event(lane_bit(lane))});
  }
}

void release_to(const Step& step, LaneMask lanes, const Place& place, MBarrier& barrier) {
  const auto& access = step.get<ir::MemoryAccess>();
  WarpClocks& clocks = step.warp.clocks;
  const bool is_local = place.block == &step.block;
  const bool releases =
      access.order != MemoryOrder::relaxed && step.instruction.opcode != Opcode::mbarrier_expect;
  if (!is_local) {
    note_outstanding_access(place, step.event(lanes),
                            Epoch{barrier.agent, all_lanes, barrier.phase + 1});
  }
  const Clock all = clocks.release(lanes);
  if (releases && is_local) {
    barrier.gathered[0].join(all);
    return;
  }
  barrier.gathered[0].join(releases ? all.ended() : all.only({Level::issued}));
  if (is_local) {
    barrier.gathered[0].join(released_by_fences(step, lanes, scope_index(MemoryScope::block)));
  } else if (releases && access.scope != MemoryScope::block) {
    barrier.gathered[1].join(all);
  }
}

void pass(const Step& step, LaneMask lanes, MBarrier& barrier) {
  const OpEvent event = step.event(lanes);
  const auto same_waiter = [&](const OpEvent& waiter) {
    return waiter.warp == event.warp && waiter.epoch.lanes == lanes;
  };
  std::erase_if(barrier.waiters, same_waiter);
  barrier.waiters.push_back(event);

  step.warp.clocks.acquire(lanes, barrier.completed[0]);
  if (step.get<ir::MemoryAccess>().scope != MemoryScope::block) {
    step.warp.clocks.acquire(lanes, barrier.completed[1]);
  }
}

/// A copy or a deferred arrival will count toward the current phase.
void promise(const Step& step, LaneMask lanes, const Place& place, MBarrier& barrier) {
  check_phase(step, lanes, place, barrier);
  ++barrier.in_flight;
  barrier.last_in_flight = step.event(lanes);
  if (step.checks()) {
    barrier.gathered[0].join(step.warp.clocks.release(lanes).only({Level::issued}));
  }
}

void check_idle(const Step& step, LaneMask lanes, const Place& place, const MBarrier& barrier) {
  std::optional<OpEvent> user;
  if (barrier.in_flight > 0) {
    user = barrier.last_in_flight;
  }
  for (const OpEvent& waiter : barrier.waiters) {
    if (!step.warp.clocks.knows(lanes, waiter.epoch, Level::visible)) {
      user = waiter;
    }
  }
  if (user) {
    report_barrier(step.machine, place,
                   {.hazard = Hazard::data_race,
                    .what = "is invalidated or initialised again while it may be in use",
                    .remedy = "wait() for its last phase, and call s.sync_block(), first",
                    .event = step.event(lanes),
                    .other = user});
  }
}

}  // namespace

void mbarrier_init(const Step& step) {
  for_each_barrier(step, ir::Space::shared, [&](LaneMask lanes, const Place& place) {
    const int lane = first_lane(lanes);
    const auto count = static_cast<i64>(step.operand(1).bits[lane]);
    if (count < 1 || count > max_count) {
      report_invalid(step, lane, concat("an mbarrier expects ", count, " arrivals"),
                     concat("expect from 1 to ", max_count));
    }
    MBarrier& barrier = step.block.mbarriers[static_cast<u32>(place.address)];
    check_idle(step, lanes, place, barrier);
    if (step.checks()) {
      Places places;
      places.fill(place);
      check_lanes(step, step.event(lanes), {.writes = true}, places, barrier_bytes);
    }
    barrier = {.agent = step.machine.new_barrier_agent(),
               .initialisation = step.event(lane_bit(lane)),
               .expected = count};
  });
}

void mbarrier_invalidate(const Step& step) {
  for_each_barrier(step, ir::Space::shared, [&](LaneMask lanes, const Place& place) {
    check_idle(step, lanes, place, find_barrier(step, lanes, place));
    step.block.mbarriers.erase(static_cast<u32>(place.address));
  });
}

void mbarrier_arrive(const Step& step) {
  const Opcode opcode = step.instruction.opcode;
  for_each_barrier(step, step.get<ir::MemoryAccess>().space,
                   [&](LaneMask lanes, const Place& place) {
                     MBarrier& barrier = find_barrier(step, lanes, place);
                     check_phase(step, lanes, place, barrier);
                     if (step.checks()) {
                       release_to(step, lanes, place, barrier);
                     }
                     const u32 phase = barrier.phase;
                     for (const int lane : EachLane(lanes)) {
                       const OpEvent event = step.event(lane_bit(lane));
                       if (barrier.phase != phase) {
                         check_phase(step, lane_bit(lane), place, barrier);
                       }
                       if (step.result_count() > 0) {
                         step.result().set(lane, barrier.phase);
                       }
                       if (opcode != Opcode::mbarrier_arrive) {
                         expect_bytes(step, lane, place, barrier);
                       }
                       (opcode == Opcode::mbarrier_expect ? try_complete : count_arrival)(
                           step.machine, place, barrier, event);
                     }
                   });
}

Status mbarrier_wait(const Step& step) {
  LaneMask passing = 0;
  for_each_barrier(step, ir::Space::shared, [&](LaneMask lanes, const Place& place) {
    MBarrier& barrier = find_barrier(step, lanes, place);
    if (step.checks() && barrier.phase > 1 &&
        !has_seen_phases(step, lanes, barrier, barrier.phase - 1)) {
      report_barrier(
          step.machine, place,
          {.hazard = Hazard::lapped_waiter,
           .what = concat("is in phase ", barrier.phase,
                          ", but this wait could as well "
                          "meet phase ",
                          barrier.phase - 2, ", of the same parity"),
           .remedy = "wait for every phase in turn, keep the next from completing before "
                     "that, and check the parities",
           .event = step.event(lanes),
           .other = barrier.completer});
    }
    // A token is the number of its phase, of which the hardware keeps the parity alone.
    if (((step.operand(1).bits[first_lane(lanes)] ^ barrier.phase) & 1U) != 0) {
      passing |= lanes;
      if (step.checks()) {
        pass(step, lanes, barrier);
      }
    }
  });
  if (passing == 0 || passing == step.lanes) {
    return passing == 0 ? Status::blocked : Status::yielded;
  }
  step.send(passing, step.position + 1);
  return Status::moved;
}

void copy_async_arrive(const Step& step) {
  for_each_barrier(step, ir::Space::shared, [&](LaneMask lanes, const Place& place) {
    MBarrier& barrier = find_barrier(step, lanes, place);
    promise(step, lanes, place, barrier);
    OpEvent event = step.event(lanes);
    event.epoch = {make_agent(AgentKind::async_copies, step.warp.serial), lanes,
                   step.warp.async_copies.issued};
    if (step.checks()) {
      barrier.gathered[0].join(Clock(event.epoch));
    }
    schedule_completion(step.machine, {.transfer = {.event = event, .block = place.block},
                                       .barrier = static_cast<u32>(place.address),
                                       .arriver = &step.warp});
  });
}

Epoch begin_transaction(const Step& step, int lane, const Place& place) {
  MBarrier& barrier = find_barrier(step, lane_bit(lane), place);
  const auto knows = [&](Level level) {
    return step.warp.clocks.knows(lane_bit(lane), barrier.initialisation.epoch, level);
  };
  if (step.checks() && !knows(Level::initialised) && !knows(Level::shared_fenced)) {
    report_barrier(step.machine, place,
                   {.hazard = Hazard::uninitialised_barrier,
                    .what = "is used by a bulk copy, to which its initialisation is not visible",
                    .remedy = "call mbarrier_init_fence() in the thread that called initialize(), "
                              "before the barrier that follows",
                    .event = step.event(lane_bit(lane)),
                    .other = barrier.initialisation});
  }
  promise(step, lane_bit(lane), place, barrier);
  return {barrier.agent, lane_bit(lane), barrier.phase + 1};
}

void schedule_completion(Machine& machine, Completion completion) {
  Random& random = machine.simulation.random;
  completion.due = machine.round + 1 + random.below(u64{2} << random.below(6));
  machine.completions.push_back(std::move(completion));
}

void complete(Machine& machine, Completion& completion) {
  const OpEvent& event = completion.transfer.event;
  const Place place{.block = completion.transfer.block, .address = completion.barrier};
  MBarrier& barrier = place.block->mbarriers.at(completion.barrier);
  ++machine.side_effects;
  --barrier.in_flight;
  if (completion.arriver == nullptr) {
    move_bytes(machine, completion.transfer, all_lanes);
    barrier.bytes += completion.bytes;
    try_complete(machine, place, barrier, event);
    return;
  }
  finish_copies(machine, completion.arriver->async_copies, {event.epoch.lanes, event.epoch.time});
  const u32 phase = barrier.phase;
  for (const int lane : EachLane(event.epoch.lanes)) {
    if (barrier.phase != phase && machine.options.checks) {
      report_barrier(machine, place,
                     {.hazard = Hazard::miscounted_barrier,
                      .what = concat("has more than ", barrier.expected, " arrivals in a phase"),
                      .remedy = recount,
                      .event = by_lanes(event, lane_bit(lane)),
                      .other = barrier.completer});
    }
    count_arrival(machine, place, barrier, by_lanes(event, lane_bit(lane)));
  }
}

}  // namespace cubist::sim
