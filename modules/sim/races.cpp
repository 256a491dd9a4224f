// Race detection: checks each access against shadow memory, and that a block outlasts the remote
// (DSMEM) and asynchronous accesses to its shared memory.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.sim;

import cubist.ir;
import :accesses;
import :reports;

namespace cubist::sim {
namespace {

using ir::Opcode;

void check_record(Machine& machine, const Place& place, const AccessRecord& record,
                  RaceChecker& checker) {
  Shadow& shadow = place.block != nullptr ? place.block->shadow : machine.shadow;
  const auto conflict = shadow.access(place.address / granule, record, checker);
  if (!conflict) {
    if (record.kind.writes && (record.kind.async || !record.kind.strong)) {
      (place.block != nullptr ? place.block->histories : machine.histories)
          .forget(place.address / granule * granule, record.bytes);
    }
    return;
  }
  Place at = place;
  at.address = place.address / granule * granule + conflict->byte;
  const Element element = element_at(machine, at);
  const bool is_remote =
      at.block != nullptr && at.block->index != machine.block_index(record.event.warp);
  Finding finding = describe_conflict(
      machine, *conflict, record,
      concat(describe(element), is_remote ? concat(" of block ", at.block->index) : ""),
      at.block == nullptr);
  finding.element = element;
  const LaneMask lanes = record.lanes_at(conflict->byte);
  LaneMask earlier = conflict->earlier_lanes;
  const LaneMask others = lanes & ~earlier;
  // Where the same lanes made both accesses, the report names two different ones.
  if (others == 0 && conflict->earlier.event.warp == record.event.warp &&
      std::popcount(earlier) > 1) {
    earlier &= ~lane_bit(first_lane(lanes));
    if (record.kind.writes && !record.kind.strong && !conflict->earlier.kind.writes) {
      finding.remedy = "if each thread updates it, use atomic_add(); otherwise " + finding.remedy;
    }
  }
  finding.other = by_lanes(conflict->earlier.event, earlier);
  finding.event = by_lanes(record.event, others != 0 ? others : lanes);
  report(machine, finding);
}

void check_dependency(const Step& step, LaneMask lanes, const Place& place, bool writes) {
  if (!step.machine.launch.dependent || !(writes || place.buffer->may_be_in_flight) ||
      step.warp.clocks.knows(lanes, earlier_kernels, Level::visible)) {
    return;
  }
  const Element element = element_at(step.machine, place);
  report(step.machine,
         {.hazard = Hazard::missing_dependency_wait,
          .what = concat(describe(element), writes ? " is written" : " is read",
                         " while an earlier kernel may still be running"),
          .remedy = "call s.wait_for_previous_kernel() before this, in this thread or "
                    "in one that a barrier orders before it",
          .element = element,
          .event = step.event(lanes)});
}

void check_no_barrier(const Step& step, const OpEvent& event, const Place& place, u64 bytes) {
  const std::map<u32, MBarrier>& barriers = place.block->mbarriers;
  if (barriers.empty() || place.address + bytes <= barriers.begin()->first ||
      step.instruction.opcode == Opcode::mbarrier_init) {
    return;
  }
  const auto found = barriers.lower_bound(static_cast<u32>(place.address) / 8 * 8);
  if (found != barriers.end() && found->first < place.address + bytes) {
    const Element element = element_at(step.machine, {nullptr, place.block, found->first});
    report(step.machine, {.hazard = Hazard::data_race,
                          .what = concat("mbarrier ", describe(element), " is overwritten"),
                          .remedy = "call the barrier's invalidate() before reusing its bytes",
                          .element = element,
                          .event = event,
                          .other = found->second.initialisation});
  }
}

/// Removes from `lanes` its first, and the others that fit in the same access record.
AccessRecord take_record(LaneMask& lanes, const Places& places, u32 size) {
  const int first = first_lane(lanes);
  const Place& place = places[first];
  const u32 offset = place.address % granule;
  LaneMask taken = lane_bit(first);
  u32 bytes = size;
  for (int lane = first + 1; lane < warp_size && offset + bytes < granule &&
                             (lanes & lane_bit(lane)) != 0 && places[lane] == place + bytes;
       ++lane) {
    taken |= lane_bit(lane);
    bytes += size;
  }
  if (bytes == size) {
    for (const int lane : EachLane(lanes)) {
      taken |= places[lane] == place ? lane_bit(lane) : 0;
    }
  }
  lanes &= ~taken;
  return {.event = {.epoch = {.lanes = taken}},
          .bytes = static_cast<u16>(low_bits(bytes) << offset),
          .first = static_cast<u8>(offset),
          .stride = static_cast<u8>(bytes == size ? 0 : size)};
}

void check_view(const Step& step, const OpEvent& event, AccessKind kind, const Places& places,
                u32 size, RaceChecker& checker) {
  const Buffer* cleared = nullptr;
  for (LaneMask rest = event.epoch.lanes; rest != 0;) {
    const Place& place = places[first_lane(rest)];
    if (place.buffer != nullptr && place.buffer != cleared) {
      check_dependency(step, rest, place, kind.writes);
      cleared = place.buffer;
    }
    AccessRecord record = take_record(rest, places, size);
    record.event = by_lanes(event, record.event.epoch.lanes);
    record.kind = kind;
    if (place.block != nullptr) {
      if (kind.writes) {
        check_no_barrier(step, record.event, place, std::popcount(record.bytes));
      }
      if (place.block != &step.block) {
        record.kind.remote = true;
        note_outstanding_access(place, record.event);
      }
    } else if (!place.buffer->writable) {
      continue;
    }
    check_record(step.machine, place, record, checker);
  }
}

}  // namespace

void check_lanes(const Step& step, const OpEvent& event, AccessKind kind, const Places& places,
                 u32 size) {
  const WarpClocks& clocks = step.warp.clocks;
  for (const WarpClocks::View& view : clocks.views()) {
    if (const LaneMask lanes = view.lanes & event.epoch.lanes; lanes != 0) {
      const std::array clock_views{clocks.clock_view(view)};
      RaceChecker checker(clock_views, step.machine.code, step.machine.scopes,
                          places[first_lane(lanes)].block == nullptr);
      check_view(step, by_lanes(event, lanes), kind, places, size, checker);
    }
  }
}

void check_rows(const Step& step, std::span<const AccessRecord> records, const Places& rows) {
  const WarpClocks& clocks = step.warp.clocks;
  for (const WarpClocks::View& view : clocks.views()) {
    const std::array clock_views{clocks.clock_view(view)};
    RaceChecker checker(clock_views, step.machine.code, step.machine.scopes, false);
    for (std::size_t row = 0; row < records.size(); ++row) {
      const AccessRecord part = records[row].by_lanes(view.lanes);
      if (part.event.epoch.lanes != 0) {
        if (part.kind.writes) {
          check_no_barrier(step, part.event, rows[row], granule);
        }
        check_record(step.machine, rows[row], part, checker);
      }
    }
  }
}

AsyncAccess::AsyncAccess(const Step& step, const OpEvent& event, AccessKind kind, Block* block,
                         std::span<const ClockView> clock_views)
    : step_(&step),
      block_(block),
      record_{.event = event, .kind = kind},
      checker_(clock_views, step.machine.code, step.machine.scopes, block == nullptr) {
  record_.kind.async = true;
}

void AsyncAccess::check(Buffer* buffer, u64 address, u64 bytes) {
  Place place{buffer, block_, address};
  if (!has_begun_) {
    has_begun_ = true;
    if (block_ != nullptr) {
      note_outstanding_access(place, record_.event);
    } else {
      check_dependency(*step_, record_.event.epoch.lanes, place, record_.kind.writes);
    }
  }
  if (block_ == nullptr && !buffer->writable) {
    return;
  }
  if (block_ != nullptr && record_.kind.writes) {
    check_no_barrier(*step_, record_.event, place, bytes);
  }
  for (const u64 end = address + bytes; place.address < end; place.address += granule) {
    record_.bytes =
        static_cast<u16>(low_bits(static_cast<u32>(std::min<u64>(granule, end - place.address))));
    check_record(step_->machine, place, record_, checker_);
  }
}

void note_outstanding_access(const Place& place, const OpEvent& event, std::optional<Epoch> phase) {
  const OutstandingAccess access{
      .event = event, .address = static_cast<u32>(place.address), .phase = phase};
  for (OutstandingAccess& earlier : place.block->outstanding_accesses) {
    if (earlier.event.epoch.agent == event.epoch.agent &&
        earlier.event.epoch.lanes == event.epoch.lanes &&
        earlier.phase.value_or(Epoch{}).agent == phase.value_or(Epoch{}).agent) {
      earlier = access;
      return;
    }
  }
  place.block->outstanding_accesses.push_back(access);
}

void check_outstanding_accesses(Machine& machine, Block& block) {
  const Clock& known = block.exit_clock;
  for (const auto& [event, address, phase] : block.outstanding_accesses) {
    const auto [agent, lanes, time] = event.epoch;
    const bool is_peer = kind_of(agent) == AgentKind::warp;
    const LaneMask unknown =
        lanes & ~known.lanes_known(agent, time, is_peer ? Level::visible : Level::issued);
    if (unknown == 0 ||
        (phase && known.lanes_known(phase->agent, phase->time, Level::issued) != 0)) {
      continue;
    }
    const Element element = element_at(machine, {nullptr, &block, address});
    report(machine, {.hazard = Hazard::absent_block,
                     .what = concat("block ", block.index, " may exit while ",
                                    is_peer ? "a peer" : "an asynchronous operation",
                                    " still uses ", describe(element)),
                     .remedy = is_peer ? "end the kernel with s.sync_cluster(); a relaxed arrival "
                                         "does not wait for earlier accesses"
                                       : remedy_for_unfinished(agent),
                     .element = element,
                     .event = block.last_exit,
                     .other = by_lanes(event, unknown)});
  }
}

}  // namespace cubist::sim
