// Takes accesses to the shadow, and checks that blocks outlast the uses of their memory.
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

void check_touch(Machine& machine, const Place& place, const Touch& touch, Judge& judge) {
  Shadow& shadow = place.block != nullptr ? place.block->shadow : machine.shadow;
  const auto conflict = shadow.access(place.address / granule, touch, judge);
  if (!conflict) {
    if (touch.kind.writes && (touch.kind.async || !touch.kind.strong)) {
      (place.block != nullptr ? place.block->histories : machine.histories)
          .forget(place.address / granule * granule, touch.bytes);
    }
    return;
  }
  Place at = place;
  at.address = place.address / granule * granule + conflict->byte;
  const Element element = element_at(machine, at);
  const bool is_remote =
      at.block != nullptr && at.block->index != machine.block_index(touch.deed.warp);
  Finding finding = word_conflict(
      machine, *conflict, touch,
      concat(describe(element), is_remote ? concat(" of block ", at.block->index) : ""),
      at.block == nullptr);
  finding.element = element;
  finding.other = by_lanes(conflict->earlier.deed, conflict->earlier_lanes);
  const LaneMask lanes = touch.lanes_at(conflict->byte);
  const LaneMask others = lanes & ~conflict->earlier_lanes;
  finding.deed = by_lanes(touch.deed, others != 0 ? others : lanes);
  report(machine, finding);
}

void check_dependency(const Step& step, LaneMask lanes, const Place& place, bool writes) {
  if (!step.machine.launch.dependent || !(writes || place.buffer->unsettled) ||
      step.warp.knowledge.knows(lanes, earlier_kernels, Level::visible)) {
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
          .deed = step.deed(lanes)});
}

void check_no_barrier(const Step& step, const Deed& deed, const Place& place, u64 bytes) {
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
                          .deed = deed,
                          .other = found->second.initialisation});
  }
}

/// Takes from `lanes` its first, with the others that one touch can stand for.
Touch take_touch(LaneMask& lanes, const Places& places, u32 size) {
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
  return {.deed = {.epoch = {.lanes = taken}},
          .bytes = static_cast<u16>(low_bits(bytes) << offset),
          .first = static_cast<u8>(offset),
          .stride = static_cast<u8>(bytes == size ? 0 : size)};
}

void check_view(const Step& step, const Deed& deed, AccessKind kind, const Places& places, u32 size,
                Judge& judge) {
  const Buffer* cleared = nullptr;
  for (LaneMask rest = deed.epoch.lanes; rest != 0;) {
    const Place& place = places[first_lane(rest)];
    if (place.buffer != nullptr && place.buffer != cleared) {
      check_dependency(step, rest, place, kind.writes);
      cleared = place.buffer;
    }
    Touch touch = take_touch(rest, places, size);
    touch.deed = by_lanes(deed, touch.deed.epoch.lanes);
    touch.kind = kind;
    if (place.block != nullptr) {
      if (kind.writes) {
        check_no_barrier(step, touch.deed, place, std::popcount(touch.bytes));
      }
      if (place.block != &step.block) {
        touch.kind.remote = true;
        note_visit(place, touch.deed);
      }
    } else if (!place.buffer->writable) {
      continue;
    }
    check_touch(step.machine, place, touch, judge);
  }
}

}  // namespace

void check_lanes(const Step& step, const Deed& deed, AccessKind kind, const Places& places,
                 u32 size) {
  const Knowledge& knowledge = step.warp.knowledge;
  for (const Knowledge::View& view : knowledge.views()) {
    if (const LaneMask lanes = view.lanes & deed.epoch.lanes; lanes != 0) {
      const std::array observers{knowledge.observer(view)};
      Judge judge(observers, step.machine.code, step.machine.scopes,
                  places[first_lane(lanes)].block == nullptr);
      check_view(step, by_lanes(deed, lanes), kind, places, size, judge);
    }
  }
}

void check_rows(const Step& step, std::span<const Touch> touches, const Places& rows) {
  const Knowledge& knowledge = step.warp.knowledge;
  for (const Knowledge::View& view : knowledge.views()) {
    const std::array observers{knowledge.observer(view)};
    Judge judge(observers, step.machine.code, step.machine.scopes, false);
    for (std::size_t row = 0; row < touches.size(); ++row) {
      const Touch part = touches[row].by_lanes(view.lanes);
      if (part.deed.epoch.lanes != 0) {
        if (part.kind.writes) {
          check_no_barrier(step, part.deed, rows[row], granule);
        }
        check_touch(step.machine, rows[row], part, judge);
      }
    }
  }
}

AsyncAccess::AsyncAccess(const Step& step, const Deed& deed, AccessKind kind, Block* block,
                         std::span<const Observer> observers)
    : step_(&step),
      block_(block),
      touch_{.deed = deed, .kind = kind},
      judge_(observers, step.machine.code, step.machine.scopes, block == nullptr) {
  touch_.kind.async = true;
}

void AsyncAccess::check(Buffer* buffer, u64 address, u64 bytes) {
  Place place{buffer, block_, address};
  if (!has_begun_) {
    has_begun_ = true;
    if (block_ != nullptr) {
      note_visit(place, touch_.deed);
    } else {
      check_dependency(*step_, touch_.deed.epoch.lanes, place, touch_.kind.writes);
    }
  }
  if (block_ == nullptr && !buffer->writable) {
    return;
  }
  if (block_ != nullptr && touch_.kind.writes) {
    check_no_barrier(*step_, touch_.deed, place, bytes);
  }
  for (const u64 end = address + bytes; place.address < end; place.address += granule) {
    touch_.bytes =
        static_cast<u16>(low_bits(static_cast<u32>(std::min<u64>(granule, end - place.address))));
    check_touch(step_->machine, place, touch_, judge_);
  }
}

void note_visit(const Place& place, const Deed& deed, std::optional<Epoch> phase) {
  const Visit visit{.deed = deed, .address = static_cast<u32>(place.address), .phase = phase};
  for (Visit& earlier : place.block->visits) {
    if (earlier.deed.epoch.agent == deed.epoch.agent &&
        earlier.deed.epoch.lanes == deed.epoch.lanes &&
        earlier.phase.value_or(Epoch{}).agent == phase.value_or(Epoch{}).agent) {
      earlier = visit;
      return;
    }
  }
  place.block->visits.push_back(visit);
}

void check_visits(Machine& machine, Block& block) {
  const Clock& known = block.parting;
  for (const auto& [deed, address, phase] : block.visits) {
    const auto [agent, lanes, time] = deed.epoch;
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
                     .deed = block.last_exit,
                     .other = by_lanes(deed, unknown)});
  }
}

}  // namespace cubist::sim
