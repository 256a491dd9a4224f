// Address translation, with the checks of bounds and alignment.
module;
#include <algorithm>
#include <string>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :accesses;
import :reports;

namespace cubist::sim {
namespace {

/// Atomic means here that the access may meet another kernel's atomic access without a race.
Usage usage_of(const Step& step, Extent extent) {
  const ir::Opcode opcode = step.instruction.opcode;
  bool is_atomic = false;
  if (opcode == ir::Opcode::atomic) {
    is_atomic = step.get<ir::Atomic>().access.scope >= MemoryScope::device;
  } else if (opcode == ir::Opcode::load || opcode == ir::Opcode::store) {
    const auto& access = step.get<ir::MemoryAccess>();
    is_atomic = access.order != MemoryOrder::weak && access.scope >= MemoryScope::device;
  } else if (opcode == ir::Opcode::tma_store) {
    is_atomic = step.get<ir::TensorCopy>().reduction.has_value();
  }
  if (is_atomic) {
    return extent.writes ? Usage::atomic_write : Usage::atomic_read;
  }
  return extent.writes ? Usage::write : Usage::read;
}

Place locate_global(const Step& step, int lane, u64 address, Extent extent) {
  GlobalMemory& memory = step.machine.simulation.memory;
  Buffer* buffer = memory.find(address, extent.bytes);
  if (buffer == nullptr) {
    const Buffer* nearest = memory.nearest(address);
    report_outside(step, lane,
                   nearest != nullptr ? nearest->element_at(address) : Element{"any argument"},
                   extent);
  }
  if (extent.writes && !buffer->writable) {
    const Element element = buffer->element_at(address);
    report(step.machine, {.hazard = Hazard::out_of_bounds,
                          .what = concat(describe(element), " is written, but is an input"),
                          .remedy = "correct the address, or declare the argument InOut",
                          .element = element,
                          .event = step.event(lane_bit(lane))});
  }
  if (Footprint* footprint = buffer->memory.footprint) {
    (*footprint)[ir::index(usage_of(step, extent))].add({address, address + extent.bytes});
  }
  return {.buffer = buffer, .address = address};
}

void check_presence(const Step& step, int lane, const Place& place) {
  const Block& peer = *place.block;
  const auto knows_start = [&](const WarpClocks::View& view) {
    return (view.lanes & lane_bit(lane)) != 0 &&
           view.clock.knows_any(make_agent(AgentKind::warp, peer.warps.front().serial),
                                make_agent(AgentKind::warp, peer.warps.back().serial));
  };
  const bool has_exited = peer.live_warps == 0;
  if (!has_exited &&
      (!step.checks() || std::ranges::any_of(step.warp.clocks.views(), knows_start))) {
    return;
  }
  const Element element = element_at(step.machine, place);
  Finding finding{
      .hazard = Hazard::absent_block,
      .what = concat(describe(element), " of block ", peer.index, " is used, but that block ",
                     has_exited ? "has exited" : "may not have started"),
      .remedy = has_exited ? "end the kernel with s.sync_cluster()"
                           : "call s.sync_cluster() before using a peer's memory",
      .element = element,
      .event = step.event(lane_bit(lane))};
  if (has_exited) {
    finding.other = peer.last_exit;
  }
  report(step.machine, finding);
}

Place locate_shared(const Step& step, int lane, ir::Space space, u64 address, Extent extent) {
  Place place{.block = &step.block, .address = address};
  std::vector<Block>& blocks = step.block.cluster->blocks;
  const u64 tag = address >> rank_shift;
  if (space == ir::Space::cluster && tag > blocks.size()) {
    report(step.machine, {.hazard = Hazard::out_of_bounds,
                          .what = concat("the rank given to on_peer() is not one of a cluster of ",
                                         blocks.size()),
                          .remedy = "give a rank from 0 to s.cluster_size() - 1",
                          .event = step.event(lane_bit(lane))});
  }
  if (tag != 0 && tag <= blocks.size()) {
    place = {.block = &blocks[tag - 1], .address = address & low_bits(rank_shift)};
  }
  const auto covers = [&](std::pair<u32, u32> range) {
    return place.address >= range.first && place.address + extent.bytes <= range.second;
  };
  if (!std::ranges::any_of(step.machine.shared_ranges, covers)) {
    report_outside(step, lane, element_at(step.machine, place), extent);
  }
  if (place.block != &step.block) {
    if (space != ir::Space::cluster) {
      report_invalid(step, lane, "the operation cannot reach another block's shared memory",
                     "use the block's own address");
    }
    check_presence(step, lane, place);
  }
  return place;
}

}  // namespace

Place locate(const Step& step, int lane, ir::Space space, u64 address, Extent extent) {
  check_array(step, lane, space, address, extent);
  const Place place = space == ir::Space::global
                          ? locate_global(step, lane, address, extent)
                          : locate_shared(step, lane, space, address, extent);
  if (const u64 excess = place.address & (extent.alignment - 1); excess != 0) {
    const Element element = element_at(step.machine, place);
    report(step.machine, {.hazard = Hazard::misaligned,
                          .what = concat(describe(element), " lies ", excess,
                                         " bytes past a multiple of ", extent.alignment),
                          .remedy = "align the buffer and the index, or use a narrower access",
                          .element = element,
                          .event = step.event(lane_bit(lane))});
  }
  return place;
}

Taint read_taint(const Place& place, u32 size) {
  if (place.block != nullptr) {
    return place.block->taints.read(place.address, size);
  }
  const Buffer& buffer = *place.buffer;
  if (buffer.skipped) {
    return Taint::whole(static_cast<int>(size), Origin::skipped);
  }
  if (buffer.is_scratch) {
    return buffer.taints.read(buffer.taint_offset(place.address), size);
  }
  return buffer.is_checked ? Taint::of(buffer.memory.allocation->unwritten(place.address, size),
                                       Origin::never_written)
                           : Taint{};
}

bool write_taint(Machine& machine, const OpEvent& writer, const Place& place, u32 size,
                 Taint taint) {
  if (place.block != nullptr) {
    place.block->taints.write(place.address, size, taint);
    return true;
  }
  Buffer& buffer = *place.buffer;
  buffer.written = true;
  if (buffer.is_scratch) {
    buffer.taints.write(buffer.taint_offset(place.address), size, taint);
  } else if (taint.origin > Origin::skipped) {
    report_taint(machine, writer, taint, describe(buffer.element_at(place.address)));
  } else if (taint && machine.options.synchronisation_only) {
    buffer.skipped = true;
  } else if (taint) {
    machine.simulation.note_gap(concat("a value that was not simulated reached ", buffer.name));
  }
  if (buffer.memory.allocation != nullptr && !buffer.skipped) {
    buffer.memory.allocation->mark_written(place.address, size);
  }
  return !buffer.skipped;
}

}  // namespace cubist::sim
