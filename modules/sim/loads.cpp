// Weak loads and stores, ldmatrix and stmatrix.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>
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

template <class Bits>
u64 read_as(const std::byte* data) {
  Bits bits = 0;
  std::memcpy(&bits, data, sizeof bits);
  return bits;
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
    check_lanes(step, step.event(lanes), kind, places, size);
    rest &= ~lanes;
  }
}

/// The 16-bit element of an 8x8 matrix that is one half of a lane's register.
Place matrix_element(const Places& rows, int matrix, int lane, int half, bool transposed) {
  const int across = lane / 4;
  const int along = 2 * (lane % 4) + half;
  return transposed ? rows[8 * matrix + along] + 2 * across : rows[8 * matrix + across] + 2 * along;
}

/// A row is accessed by the lanes that hold its elements, not by the one that gives its address.
void check_matrices(const Step& step, AccessKind kind, const Places& rows, int matrices,
                    bool transposed) {
  constexpr LaneMask quad = 0xFU;
  constexpr LaneMask every_fourth = 0x11111111U;
  std::array<AccessRecord, warp_size> records;
  for (int row = 0; row < 8 * matrices; ++row) {
    const u32 in_matrix = row % 8;
    const LaneMask lanes = transposed ? every_fourth << (in_matrix / 2) : quad << (4 * in_matrix);
    records[row] = {.event = step.event(lanes),
                    .bytes = 0xFFFF,
                    .stride = static_cast<u8>(transposed ? 2 : 4),
                    .lane_step = static_cast<u8>(transposed ? 4 : 1),
                    .kind = kind};
  }
  check_rows(step, std::span(records).first(8 * static_cast<std::size_t>(matrices)), rows);
}

}  // namespace

Places locate_lanes(const Step& step, LaneMask lanes, ir::Space space, u32 size, bool writes) {
  const Register& addresses = step.operand(0);
  if (const LaneMask tainted = addresses.tainted & lanes; tainted != 0) {
    report_taint(step.machine, step.event(tainted), addresses.taint(first_lane(tainted)),
                 "an address");
  }
  Places places;
  for (const int lane : EachLane(lanes)) {
    places[lane] = locate(step, lane, space, addresses.bits[lane], {size, size, writes});
  }
  if (space == ir::Space::global) {
    count_global(step, lanes, places, size);
    note_global_access(step, addresses.bits[first_lane(lanes)]);
  } else {
    count_shared(step, lanes, places, size);
  }
  return places;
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
  return taint ? trace(step.machine, taint, step.event(lane_bit(lane)), place) : taint;
}

void write_bits(const Step& step, int lane, const Place& place, u32 size, u64 bits, Taint taint) {
  if (write_taint(step.machine, step.event(lane_bit(lane)), place, size, taint)) {
    std::memcpy(place.data(), &bits, size);
  }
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
  if (access.order != MemoryOrder::weak) {
    return strong_load(step);
  }
  const DType type = step.result_type();
  const u32 size = size_of(type);
  const u32 bytes = size * step.result_count();
  const Places places = locate_lanes(step, step.lanes, access.space, bytes, false);
  if (step.checks()) {
    check_lanes(step, step.event(), {.read_only = access.read_only}, places, bytes);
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
  return Status::next;
}

void store(const Step& step) {
  const auto& access = step.get<MemoryAccess>();
  if (access.order != MemoryOrder::weak) {
    strong_store(step);
    return;
  }
  const u32 size = size_of(step.operand_type(1));
  const u32 bytes = size * (step.operand_count() - 1);
  const Places places = locate_lanes(step, step.lanes, access.space, bytes, true);
  if (step.checks()) {
    check_store(step, {.writes = true}, places, bytes);
  }
  for (int i = 1; i < step.operand_count(); ++i) {
    const Register& value = step.operand(i);
    for (const int lane : EachLane(step.lanes)) {
      write_bits(step, lane, places[lane] + (i - 1) * size, size, value.bits[lane],
                 value.taint(lane));
    }
  }
}

void load_matrix(const Step& step) {
  const bool transposed = step.get<ir::MatrixMove>().transposed;
  const LaneMask addressing = low_bits(8 * step.result_count());
  const Places rows = locate_lanes(step, addressing, ir::Space::shared, granule, false);
  if (step.checks()) {
    check_matrices(step, {}, rows, step.result_count(), transposed);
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
    check_matrices(step, {.writes = true}, rows, matrices, transposed);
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
