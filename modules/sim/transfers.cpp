// Moves the bytes of asynchronous copies, and keeps their commit groups.
module;
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <optional>
#include <vector>

module cubist.sim;

import cubist.ir;
import :accesses;
import :operations;
import :reports;

namespace cubist::sim {
namespace {

/// What a tensor map of tf32 does to the f32 that it loads: nearest, ties to even.
void round_to_tf32(std::byte* elements, u32 bytes) {
  constexpr u32 dropped = 0x1FFF;
  for (u32 offset = 0; offset < bytes; offset += sizeof(u32)) {
    u32 bits = 0;
    std::memcpy(&bits, elements + offset, sizeof bits);
    const u32 rounded = bits + dropped / 2 + (bits >> 13U & 1U);
    bits = (std::isnan(from_bits<f32>(bits)) ? ~u32{0} >> 1U : rounded) & ~dropped;
    std::memcpy(elements + offset, &bits, sizeof bits);
  }
}

void load_granule(Machine& machine, const Transfer& transfer, const Place& to, const Place& from,
                  u32 size, u32 present) {
  Taint taint;
  if (present < size) {
    constexpr std::array nan{std::byte{0xF7}, std::byte{0x7F}};
    const bool fills_nan = transfer.map != nullptr && transfer.map->fills_nan;
    for (u32 i = present; i < size; ++i) {
      to.data()[i] = fills_nan ? nan[i % 2] : std::byte{0};
    }
  }
  if (present > 0) {
    taint = read_taint(from, present);
    if (!from.buffer->skipped) {
      std::memcpy(to.data(), from.data(), present);
    }
    if (transfer.map != nullptr && transfer.map->type == DType::tf32) {
      round_to_tf32(to.data(), present);
    }
  }
  to.block->taints.write(to.address, size,
                         taint ? trace(machine, taint, transfer.event, from) : taint);
}

void reduce(AtomicOp op, DType type, const Place& to, const Place& from, u32 bytes) {
  const u32 size = size_of(type);
  for (u32 offset = 0; offset < bytes; offset += size) {
    u64 old = 0;
    u64 value = 0;
    std::memcpy(&old, to.data() + offset, size);
    std::memcpy(&value, from.data() + offset, size);
    u64 result = Update{.op = op, .type = type, .operand = value}.apply(old);
    if (is_float(type) && std::isnan(decode(type, result))) {
      result = ~u64{0} >> (65U - 8U * size);  // The hardware's one NaN: all bits but the sign.
    }
    std::memcpy(to.data() + offset, &result, size);
  }
}

void store_granule(Machine& machine, const Transfer& transfer, const Place& to, const Place& from,
                   u32 size) {
  Taint taint = trace(machine, read_taint(from, size), transfer.event, from);
  if (transfer.reduction) {
    taint = taint | trace(machine, read_taint(to, size), transfer.event, to);
  }
  if (!write_taint(machine, transfer.event, to, size, taint)) {
    return;
  }
  if (transfer.reduction) {
    reduce(*transfer.reduction, transfer.map->type, to, from, size);
  } else {
    std::memcpy(to.data(), from.data(), size);
  }
}

}  // namespace

void move_bytes(Machine& machine, const Transfer& transfer, LaneMask lanes) {
  const SwizzleWidth swizzle = transfer.map != nullptr ? transfer.map->swizzle : SwizzleWidth::none;
  for (const Piece& piece : transfer.pieces) {
    if ((lanes & lane_bit(piece.lane)) == 0) {
      continue;
    }
    for (u32 offset = 0; offset < piece.bytes; offset += granule) {
      const Place shared{.block = transfer.block,
                         .address = swizzled(piece.shared + offset, swizzle)};
      const Place global{.buffer = piece.buffer, .address = piece.global + offset};
      const u32 size = std::min(granule, piece.bytes - offset);
      const u32 present = std::min(size, piece.present - std::min(piece.present, offset));
      if (!transfer.stores) {
        load_granule(machine, transfer, shared, global, size, present);
      } else if (present > 0) {
        store_granule(machine, transfer, global, shared, present);
      }
    }
  }
}

void finish_copies(Machine& machine, CopyQueue& queue, CopyGroups::Group group) {
  for (Transfer& transfer : queue.pending) {
    LaneMask& lanes = transfer.event.epoch.lanes;
    if (transfer.event.epoch.time <= group.through && (lanes & group.lanes) != 0) {
      move_bytes(machine, transfer, lanes & group.lanes);
      lanes &= ~group.lanes;
    }
  }
  std::erase_if(queue.pending, [](const Transfer& done) { return done.event.epoch.lanes == 0; });
}

void CopyGroups::commit(Group group) {
  groups_.push_back(group);
  // Groups that are never waited for must not pile up. No wait leaves this many pending.
  constexpr std::size_t most = 2048;
  if (groups_.size() == 2 * most) {
    const std::vector<Group> oldest = retire(all_lanes, most / warp_size);
    groups_.insert(groups_.begin(), oldest.rbegin(), oldest.rend());
  }
}

std::vector<CopyGroups::Group> CopyGroups::retire(LaneMask lanes, int pending) {
  std::vector<Group> newest;
  std::array<int, warp_size> seen{};
  LaneMask found = 0;
  for (std::size_t i = groups_.size(); i-- > 0;) {
    Group& group = groups_[i];
    LaneMask fresh = 0;
    for (const int lane : EachLane(group.lanes & lanes & ~found)) {
      fresh |= seen[lane]++ == pending ? lane_bit(lane) : 0;
    }
    if (fresh != 0) {
      newest.push_back({.lanes = fresh, .through = group.through});
    }
    found |= fresh;
    group.lanes &= ~found;
  }
  std::erase_if(groups_, [](const Group& group) { return group.lanes == 0; });
  return newest;
}

}  // namespace cubist::sim
