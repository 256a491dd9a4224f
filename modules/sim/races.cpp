// Takes accesses to the shadow, and words the conflicts that it finds.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <map>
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

std::string remedy_for_unfinished(Agent agent) {
  switch (kind_of(agent)) {
    case AgentKind::async_copies:
      return "commit the copy and wait for its group in the thread that issued it; other threads "
             "need a barrier after that";
    case AgentKind::bulk_reads:
    case AgentKind::bulk_writes:
      return "commit the store and wait for its group in the thread that issued it; other threads "
             "need a barrier after that";
    case AgentKind::products:
      return "commit the wgmma and wait for its group before releasing the buffer";
    case AgentKind::barrier:
    case AgentKind::warp:
    case AgentKind::earlier_kernels:
      break;
  }
  return "wait for the phase of the mbarrier that the copy completes on";
}

Finding word_conflict(const Conflict& conflict, const Touch& later, const std::string& name,
                      bool is_global) {
  const Touch& earlier = conflict.earlier;
  const std::string start = concat(name, later.kind.writes ? " is written " : " is read ");
  const char* const access = earlier.kind.writes ? "write" : "read";
  switch (conflict.lack) {
    case Conflict::Lack::exclusiveness:
      return {Hazard::data_race, concat(name, " is loaded as read-only, but the kernel writes it"),
              "use an ordinary load"};
    case Conflict::Lack::proxy_fence:
      return {
          Hazard::missing_proxy_fence,
          concat(start, "through the async proxy, with no proxy fence since an ordinary ", access),
          concat("put a proxy fence after the ", access, ", before the barrier that follows it")};
    case Conflict::Lack::visibility:
      return {Hazard::data_race, concat(start, "after a write that nothing has published to it"),
              "order the two by a release and an acquire whose scope holds both threads, such as a "
              "barrier, or warp_sync between lanes"};
    case Conflict::Lack::order:
      break;
  }
  if (kind_of(earlier.deed.epoch.agent) == AgentKind::warp) {
    return {Hazard::data_race, concat(start, "with nothing to order it after a ", access),
            "put a barrier between the two, or a release and an acquire whose scope holds both "
            "threads; or make both atomic in such a scope"};
  }
  // Two warps that write one element of a tensor rarely mean to hand it over.
  if (is_global && earlier.kind.writes && later.kind.writes &&
      earlier.deed.warp != later.deed.warp) {
    return {Hazard::data_race, concat(start, "with nothing to order it after another warp's store"),
            concat("give each element one writer; or, to hand it over, ",
                   remedy_for_unfinished(earlier.deed.epoch.agent))};
  }
  return {earlier.kind.writes ? Hazard::unfinished_copy : Hazard::source_in_use,
          concat(start, "while an asynchronous ", access, " of it may be in flight"),
          remedy_for_unfinished(earlier.deed.epoch.agent)};
}

void check_touch(Machine& machine, const Place& place, const Touch& touch, Judge& judge) {
  Shadow& shadow = place.block != nullptr ? place.block->shadow : machine.shadow;
  const auto conflict = shadow.access(place.address / granule, touch, judge);
  if (!conflict) {
    return;
  }
  Place at = place;
  at.address = place.address / granule * granule + conflict->byte;
  const Element element = element_at(machine, at);
  const bool is_remote =
      at.block != nullptr && at.block->index != machine.block_index(touch.deed.warp);
  Finding finding = word_conflict(
      *conflict, touch,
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
      step.warp.knowledge.knows(lanes, earlier_kernels, Level::ordered)) {
    return;
  }
  const Element element = element_at(step.machine, place);
  report(step.machine, {.hazard = Hazard::missing_dependency_wait,
                        .what = concat(describe(element), writes ? " is written" : " is read",
                                       " while an earlier kernel may still be running"),
                        .remedy = "put dependency_wait before the first use of global memory",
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
                          .remedy = "invalidate the barrier before reusing its bytes",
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
      Judge judge(observers, step.machine.scopes, places[first_lane(lanes)].block == nullptr);
      check_view(step, by_lanes(deed, lanes), kind, places, size, judge);
    }
  }
}

AsyncAccess::AsyncAccess(const Step& step, const Deed& deed, AccessKind kind, Block* block,
                         std::span<const Observer> observers)
    : step_(&step),
      block_(block),
      touch_{.deed = deed, .kind = kind},
      judge_(observers, step.machine.scopes, block == nullptr) {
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

void note_visit(const Place& place, const Deed& deed) {
  const Visit visit{.deed = deed, .address = static_cast<u32>(place.address)};
  for (Visit& earlier : place.block->visits) {
    if (earlier.deed.epoch.agent == deed.epoch.agent &&
        earlier.deed.epoch.lanes == deed.epoch.lanes) {
      earlier = visit;
      return;
    }
  }
  place.block->visits.push_back(visit);
}

void check_visits(Machine& machine, Block& block) {
  for (const auto& [deed, address] : block.visits) {
    const auto [agent, lanes, time] = deed.epoch;
    const LaneMask unknown = lanes & ~block.parting.lanes_known(agent, time, Level::ordered);
    if (unknown == 0) {
      continue;
    }
    const bool is_peer = kind_of(agent) == AgentKind::warp;
    const Element element = element_at(machine, {nullptr, &block, address});
    report(machine, {.hazard = Hazard::absent_block,
                     .what = concat("block ", block.index, " may exit while ",
                                    is_peer ? "a peer" : "an asynchronous operation",
                                    " still uses ", describe(element)),
                     .remedy = is_peer ? "end the kernel with a cluster barrier"
                                       : remedy_for_unfinished(agent),
                     .element = element,
                     .deed = block.last_exit,
                     .other = by_lanes(deed, unknown)});
  }
}

}  // namespace cubist::sim
