// Ordinary and atomic accesses, fences, ldmatrix and stmatrix.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :accesses;
import :operations;
import :reports;

namespace cubist::sim {
namespace {

using ir::MemoryAccess;

bool acquires(MemoryOrder order) {
  return order == MemoryOrder::acquire || order >= MemoryOrder::acq_rel;
}

bool releases(MemoryOrder order) {
  return order >= MemoryOrder::release;
}

AccessKind kind_of(const MemoryAccess& access, bool writes) {
  return AccessKind{.writes = writes,
                    .strong = access.order != MemoryOrder::weak,
                    .read_only = access.read_only,
                    .scope = access.scope};
}

Places locate_lanes(const Step& step, LaneMask lanes, ir::Space space, u32 size, bool writes) {
  const Register& addresses = step.operand(0);
  if (const LaneMask tainted = addresses.tainted & lanes; tainted != 0) {
    report_taint(step.machine, step.deed(tainted), addresses.taint(first_lane(tainted)),
                 "an address");
  }
  Places places;
  for (const int lane : EachLane(lanes)) {
    places[lane] = locate(step, lane, space, addresses.bits[lane], {size, size, writes});
  }
  (space == ir::Space::global ? count_global : count_shared)(step, lanes, places, size);
  return places;
}

template <class Bits>
u64 read_as(const std::byte* data) {
  Bits bits = 0;
  std::memcpy(&bits, data, sizeof bits);
  return bits;
}

u64 read_bits(const Place& place, u32 size) {
  if (place.buffer != nullptr && place.buffer->skipped) {
    return 0;
  }
  if (size >= 4) {
    return size == 4 ? read_as<u32>(place.data()) : read_as<u64>(place.data());
  }
  return size == 2 ? read_as<u16>(place.data()) : read_as<u8>(place.data());
}

Taint read_traced(const Step& step, int lane, const Place& place, u32 size) {
  const Taint taint = read_taint(place, size);
  return taint ? trace(step.machine, taint, step.deed(lane_bit(lane)), place) : taint;
}

void write_bits(const Step& step, int lane, const Place& place, u32 size, u64 bits, Taint taint) {
  if (write_taint(step.machine, step.deed(lane_bit(lane)), place, size, taint)) {
    std::memcpy(place.data(), &bits, size);
  }
}

std::unordered_map<u64, Message>& messages_at(const Step& step, const Place& place) {
  return place.block != nullptr ? place.block->messages : step.machine.messages;
}

u32 domain_of(const Step& step, std::size_t scope) {
  return step.machine.scopes.domain(step.warp.serial, static_cast<MemoryScope>(scope));
}

/// The acquiring half of a strong read.
void receive(const Step& step, LaneMask lanes, const Place& place, const MemoryAccess& access) {
  const auto& messages = messages_at(step, place);
  const auto found = messages.find(place.address);
  if (found == messages.end()) {
    return;
  }
  for (std::size_t scope = 0; scope <= scope_index(access.scope); ++scope) {
    if (found->second.domains[scope] != domain_of(step, scope)) {
      continue;
    }
    if (acquires(access.order)) {
      step.warp.knowledge.acquire(lanes, found->second.clocks[scope]);
    } else {
      note_glimpse(step, lanes, scope, found->second.clocks[scope]);
    }
  }
}

/// The releasing half of a strong write. It adds to what the address has released so far.
void publish(const Step& step, int lane, const Place& place, const MemoryAccess& access) {
  Knowledge& knowledge = step.warp.knowledge;
  const Clock released = releases(access.order) ? knowledge.release(lane_bit(lane)) : Clock{};
  for (std::size_t scope = 0; scope <= scope_index(access.scope); ++scope) {
    const Clock clock = released.empty() ? knowledge.published(lane_bit(lane), scope) : released;
    if (clock.empty()) {
      return;
    }
    Message& message = messages_at(step, place)[place.address];
    if (message.domains[scope] != domain_of(step, scope)) {
      message.domains[scope] = domain_of(step, scope);
      message.clocks[scope] = {};
    }
    message.clocks[scope].join(clock);
  }
}

/// Calls `visit(lanes, place)` on each run of lanes that share a place.
template <class Visit>
void for_each_place(LaneMask lanes, const Places& places, const Visit& visit) {
  while (lanes != 0) {
    const Place& place = places[first_lane(lanes)];
    LaneMask run = 0;
    for (; lanes != 0 && places[first_lane(lanes)] == place; lanes &= lanes - 1) {
      run |= lane_bit(first_lane(lanes));
    }
    visit(run, place);
  }
}

void note_poll(const Step& step, const Places& places) {
  step.strand.spin.poll = step.position;
  step.strand.spin.polled_address = places[first_lane(step.lanes)].address;
}

/// The lanes of `lanes` that store to the same place as its first, and the same values.
LaneMask agreeing_lanes(const Step& step, LaneMask lanes, const Places& places) {
  const int first = first_lane(lanes);
  LaneMask agreeing = 0;
  for (const int lane : EachLane(lanes)) {
    bool agrees = places[lane] == places[first];
    for (int i = 1; agrees && i < step.operand_count(); ++i) {
      agrees = step.operand(i).bits[lane] == step.operand(i).bits[first];
    }
    agreeing |= agrees ? lane_bit(lane) : 0;
  }
  return agreeing;
}

/// Lanes that store one value to one place together count as one writer.
void check_store(const Step& step, AccessKind kind, const Places& places, u32 size) {
  u64 previous = 0;
  bool ascends = true;
  for (const int lane : EachLane(step.lanes)) {
    ascends &= std::exchange(previous, places[lane].address) < places[lane].address;
  }
  for (LaneMask rest = step.lanes; rest != 0;) {
    const LaneMask lanes = ascends ? rest : agreeing_lanes(step, rest, places);
    check_lanes(step, step.deed(lanes), kind, places, size);
    rest &= ~lanes;
  }
}

/// The 16-bit element of an 8x8 matrix that is one half of a lane's register.
Place matrix_element(const Places& rows, int matrix, int lane, int half, bool transposed) {
  const int across = lane / 4;
  const int along = 2 * (lane % 4) + half;
  return transposed ? rows[8 * matrix + along] + 2 * across : rows[8 * matrix + across] + 2 * along;
}

}  // namespace

void note_glimpse(const Step& step, LaneMask lanes, std::size_t scope, const Clock& clock) {
  if (clock.empty()) {
    return;
  }
  const Epoch now = step.warp.knowledge.now(lanes);
  for (Glimpse& glimpse : step.block.glimpses) {
    if (glimpse.epoch.agent == now.agent && glimpse.epoch.lanes == lanes &&
        glimpse.scope == scope) {
      glimpse.epoch = now;
      glimpse.clock.join(clock);
      return;
    }
  }
  step.block.glimpses.push_back({.epoch = now, .scope = scope, .clock = clock});
}

void peer_address(const Step& step) {
  const Register& addresses = step.control(0);
  const Register& ranks = step.control(1);
  for (const int lane : EachLane(step.lanes)) {
    // Only the use of a rank past the cluster's size is a fault.
    const u64 tag = std::min<u64>(ranks.bits[lane] + 1, 0xFF);
    step.result().set(lane, (addresses.bits[lane] & low_bits(rank_shift)) | tag << rank_shift);
  }
}

Status load(const Step& step) {
  const auto& access = step.get<MemoryAccess>();
  const DType type = step.result_type();
  const u32 size = size_of(type);
  const u32 bytes = size * step.result_count();
  const Places places = locate_lanes(step, step.lanes, access.space, bytes, false);
  if (step.checks()) {
    check_lanes(step, step.deed(), kind_of(access, false), places, bytes);
  }
  for (int i = 0; i < step.result_count(); ++i) {
    Register& result = step.result(i);
    for (const int lane : EachLane(step.lanes)) {
      const Place place = places[lane] + i * size;
      const u64 bits = read_bits(place, size);
      result.set(lane, type == DType::boolean ? u64{bits != 0} : bits,
                 read_traced(step, lane, place, size));
    }
  }
  if (access.order == MemoryOrder::weak) {
    return Status::next;
  }
  note_poll(step, places);
  if (step.checks()) {
    for_each_place(step.lanes, places, [&](LaneMask lanes, const Place& place) {
      receive(step, lanes, place, access);
    });
  }
  return Status::yielded;
}

void store(const Step& step) {
  const auto& access = step.get<MemoryAccess>();
  const u32 size = size_of(step.operand_type(1));
  const u32 bytes = size * (step.operand_count() - 1);
  const Places places = locate_lanes(step, step.lanes, access.space, bytes, true);
  if (step.checks()) {
    check_store(step, kind_of(access, true), places, bytes);
  }
  for (int i = 1; i < step.operand_count(); ++i) {
    const Register& value = step.operand(i);
    for (const int lane : EachLane(step.lanes)) {
      write_bits(step, lane, places[lane] + (i - 1) * size, size, value.bits[lane],
                 value.taint(lane));
    }
  }
  if (step.checks() && access.order != MemoryOrder::weak) {
    for (const int lane : EachLane(step.lanes)) {
      messages_at(step, places[lane]).erase(places[lane].address);
      publish(step, lane, places[lane], access);
    }
  }
}

u64 combine(AtomicOp op, DType type, u64 old, u64 value) {
  using enum ir::Opcode;
  constexpr std::array opcodes{add, min, max, bit_and, bit_or, bit_xor};
  if (op >= AtomicOp::exchange) {
    return value;
  }
  return ir::evaluate({.opcode = opcodes.at(ir::index(op)), .operand = type, .result = type}, old,
                      value);
}

void atomic(const Step& step) {
  const auto& [op, access] = step.get<ir::Atomic>();
  const DType type = step.operand_type(1);
  const u32 size = size_of(type);
  const Places places = locate_lanes(step, step.lanes, access.space, size, true);
  const Register& values = step.operand(step.operand_count() - 1);
  const AccessKind kind{.writes = true, .strong = true, .scope = access.scope};
  for (const int lane : EachLane(step.lanes)) {
    const Place& place = places[lane];
    const u64 old = read_bits(place, size);
    const Taint old_taint = read_traced(step, lane, place, size);
    const bool writes = op != AtomicOp::compare_exchange || old == step.control(1).bits[lane];
    if (step.checks()) {
      check_lanes(step, step.deed(lane_bit(lane)), kind, places, size);
      receive(step, lane_bit(lane), place, access);
    }
    if (writes) {
      const u64 bits = combine(op, type, old, values.bits[lane]);
      const Taint taint = values.taint(lane) | (op == AtomicOp::exchange ? Taint{} : old_taint);
      write_bits(step, lane, place, size, bits, Taint::whole(static_cast<int>(size), taint.origin));
      step.machine.disturbances += bits != old ? 1 : 0;
    }
    if (writes && step.checks()) {
      publish(step, lane, place, access);
    }
    if (step.result_count() > 0) {
      step.result().set(lane, old, old_taint);
    }
  }
  note_poll(step, places);
}

void fence(const Step& step) {
  if (!step.checks()) {
    return;
  }
  const auto& access = step.get<MemoryAccess>();
  Knowledge& knowledge = step.warp.knowledge;
  for (const Glimpse& glimpse : step.block.glimpses) {
    if (access.order == MemoryOrder::release || glimpse.scope > scope_index(access.scope)) {
      continue;
    }
    const bool is_own = glimpse.epoch.agent == knowledge.now(0).agent;
    LaneMask after = is_own ? glimpse.epoch.lanes : 0;
    for (const Knowledge::View& view : knowledge.views()) {
      const LaneMask known = knowledge.observer(view).lanes_known(
          glimpse.epoch.agent, glimpse.epoch.time, Level::ordered);
      after |= (known & glimpse.epoch.lanes) != 0 ? view.lanes : 0;
    }
    knowledge.acquire(after & step.lanes, glimpse.clock);
  }
  if (access.order != MemoryOrder::acquire) {
    knowledge.fence(step.lanes, Level::visible, published_level(scope_index(access.scope)));
  }
}

void proxy_fence(const Step& step) {
  if (!step.checks()) {
    return;
  }
  Knowledge& knowledge = step.warp.knowledge;
  if (step.get<MemoryAccess>().space == ir::Space::global) {
    knowledge.fence(step.lanes, Level::visible, Level::global_fenced);
  } else {
    knowledge.fence(step.lanes, Level::ordered, Level::read_fenced);
    knowledge.fence(step.lanes, Level::visible, Level::write_fenced);
  }
}

void load_matrix(const Step& step) {
  const bool transposed = step.get<ir::MatrixMove>().transposed;
  const LaneMask addressing = low_bits(8 * step.result_count());
  const Places rows = locate_lanes(step, addressing, ir::Space::shared, granule, false);
  if (step.checks()) {
    check_lanes(step, step.deed(addressing), {}, rows, granule);
    step.warp.knowledge.converge();  // Other lanes receive what these have read.
  }
  for (int matrix = 0; matrix < step.result_count(); ++matrix) {
    for (int lane = 0; lane < warp_size; ++lane) {
      const Place low = matrix_element(rows, matrix, lane, 0, transposed);
      const Place high = matrix_element(rows, matrix, lane, 1, transposed);
      step.result(matrix).set(
          lane, read_bits(low, 2) | read_bits(high, 2) << 16U,
          read_traced(step, lane, low, 2) | read_traced(step, lane, high, 2).moved_up(2));
    }
  }
}

void store_matrix(const Step& step) {
  const bool transposed = step.get<ir::MatrixMove>().transposed;
  const int matrices = step.operand_count() - 1;
  const LaneMask addressing = low_bits(8 * matrices);
  const Places rows = locate_lanes(step, addressing, ir::Space::shared, granule, true);
  if (step.checks()) {
    for (const int lane : EachLane(addressing)) {
      check_lanes(step, step.deed(lane_bit(lane)), {.writes = true}, rows, granule);
    }
  }
  for (int matrix = 0; matrix < matrices; ++matrix) {
    const Register& value = step.operand(1 + matrix);
    for (int lane = 0; lane < warp_size; ++lane) {
      for (int half = 0; half < 2; ++half) {
        write_bits(step, lane, matrix_element(rows, matrix, lane, half, transposed), 2,
                   value.bits[lane] >> (16U * half), value.taint(lane).part(2 * half, 2));
      }
    }
  }
}

}  // namespace cubist::sim
