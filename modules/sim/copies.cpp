// Issues cp.async, bulk and tensor copies. A copy is checked at its issue, and moves its bytes
// late.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <optional>
#include <span>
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

using ir::Space;

constexpr u32 box_alignment = 128;

void enqueue(Machine& machine, CopyQueue& queue, Transfer transfer) {
  constexpr std::size_t most_pending = 1024;
  if (queue.pending.size() == most_pending) {
    finish_copies(machine, queue, {all_lanes, queue.pending[most_pending / 2].event.epoch.time});
  }
  queue.pending.push_back(std::move(transfer));
}

OpEvent async_event(const Step& step, AgentKind kind, LaneMask lanes, u32 time) {
  return {{make_agent(kind, step.warp.serial), lanes, time}, step.position, step.warp.serial};
}

void await(const Step& step, AgentKind kind, CopyGroups::Group group) {
  if (step.checks()) {
    step.warp.clocks.await_copies(async_event(step, kind, group.lanes, group.through).epoch);
  }
}

/// One lane's bulk or tensor copy, before it has a destination block or a time.
class BulkCopy {
 public:
  BulkCopy(const Step& step, int lane, Transfer transfer)
      : step_(&step), lane_(lane), transfer_(std::move(transfer)) {
    for (Piece& piece : transfer_.pieces) {
      piece.lane = lane;
      bytes_ += piece.bytes;
      if (piece.present > 0) {
        const Extent extent{piece.present, granule, transfer_.stores};
        piece.buffer = locate(step, lane, Space::global, piece.global, extent).buffer;
        note_global_access(step, piece.global);
      }
    }
    step.machine.steps += bytes_ / (step.machine.options.synchronisation_only ? 4096 : 256);
    if (step.checks()) {
      clock_ = step.warp.clocks.release(lane_bit(lane));
    }
  }

  /// Loads to the same addresses in each block of `ranks`, or if none, to those given.
  void load(u64 shared, u64 barrier, u32 ranks) {
    count_bulk(*step_, transfer_.pieces, std::max(std::popcount(ranks), 1));
    if (ranks == 0) {
      load_one(shared, barrier, true);
    }
    const int own = step_->block.rank;
    const int reader = (ranks & lane_bit(own)) != 0 ? own : first_lane(ranks);
    for (const int rank : EachLane(ranks)) {
      const u64 tag = static_cast<u64>(rank + 1) << rank_shift;
      load_one((shared & low_bits(rank_shift)) | tag, (barrier & low_bits(rank_shift)) | tag,
               rank == reader);
    }
  }

  void store(u64 shared) {
    const Step& step = *step_;
    count_bulk(step, transfer_.pieces, 1);
    CopyQueue& queue = step.warp.bulk_stores;
    ++queue.issued;
    transfer_.block = locate_box(Space::shared, shared).block;
    transfer_.event = async_event(step, AgentKind::bulk_reads, lane_bit(lane_), queue.issued);
    check_shared(transfer_);
    check_global(async_event(step, AgentKind::bulk_writes, lane_bit(lane_), queue.issued));
    enqueue(step.machine, queue, std::move(transfer_));
  }

 private:
  [[nodiscard]] SwizzleWidth swizzle() const {
    return transfer_.map != nullptr ? transfer_.map->swizzle : SwizzleWidth::none;
  }

  [[nodiscard]] Place locate_box(Space space, u64 shared) const {
    const Piece& last = transfer_.pieces.back();
    const auto width = static_cast<u32>(swizzle());
    const u64 bytes =
        (last.shared + last.bytes - transfer_.pieces.front().shared + width - 1) / width * width;
    const u32 alignment = transfer_.map != nullptr ? box_alignment : granule;
    return locate(*step_, lane_, space, shared, {bytes, alignment, !transfer_.stores});
  }

  void load_one(u64 shared, u64 barrier_address, bool stands_for_the_read) {
    const Step& step = *step_;
    const Place barrier =
        locate(step, lane_, Space::cluster, barrier_address, {8, 8, false, Operand::second});
    Transfer transfer = transfer_;
    transfer.block = locate_box(Space::cluster, shared).block;
    if (transfer.block != barrier.block) {
      report_invalid(step, lane_, "a copy's destination and its mbarrier are in different blocks",
                     "use a barrier of the block that receives the bytes");
    }
    transfer.event = {begin_transaction(step, lane_, barrier), step.position, step.warp.serial};
    check_shared(transfer);
    if (stands_for_the_read) {
      check_global(transfer.event);
    }
    schedule_completion(step.machine, {.transfer = std::move(transfer),
                                       .barrier = static_cast<u32>(barrier.address),
                                       .bytes = bytes_});
  }

  void check_shared(const Transfer& transfer) const {
    if (!step_->checks()) {
      return;
    }
    const std::array clock_views{ClockView{&clock_}};
    AsyncAccess access(*step_, transfer.event, {.writes = !transfer.stores}, transfer.block,
                       clock_views);
    for (const Piece& piece : transfer.pieces) {
      const u32 bytes = transfer.stores ? piece.present : piece.bytes;
      for (u32 offset = 0; offset < bytes; offset += granule) {
        access.check(nullptr, swizzled(piece.shared + offset, swizzle()), granule);
      }
    }
  }

  void check_global(const OpEvent& event) const {
    if (!step_->checks()) {
      return;
    }
    const std::array clock_views{ClockView{&clock_}};
    const AccessKind kind{
        .writes = transfer_.stores,
        .strong = transfer_.reduction.has_value(),
        .size = static_cast<u8>(transfer_.reduction ? size_of(transfer_.map->type) : 0),
        .scope = MemoryScope::device};
    AsyncAccess access(*step_, event, kind, nullptr, clock_views);
    for (const Piece& piece : transfer_.pieces) {
      if (piece.present > 0) {
        access.check(piece.buffer, piece.global, piece.present);
      }
    }
  }

  const Step* step_;
  int lane_;
  Transfer transfer_;
  i64 bytes_ = 0;
  Clock clock_;
};

Transfer flat_transfer(const Step& step, int lane, u64 shared, u64 global) {
  const auto bytes = static_cast<u32>(step.control(2).bits[lane]);
  if (bytes % granule != 0) {
    report_invalid(step, lane, concat("a bulk copy has ", bytes, " bytes"),
                   "copy a multiple of 16");
  }
  return {.pieces = {{.shared = static_cast<u32>(shared) & low_bits(rank_shift),
                      .bytes = bytes,
                      .present = bytes,
                      .global = global}}};
}

std::vector<i64> integers(const Step& step, int lane, int first, int count) {
  std::vector<i64> values;
  for (int i = first; i < first + count; ++i) {
    values.push_back(ir::to_integer(step.operand_type(i), step.control(i).bits[lane]));
  }
  return values;
}

const TensorMap& map_of(const Step& step) {
  return step.machine.tensor_maps[step.get<ir::TensorCopy>().map];
}

std::vector<i64> coordinates_of(const Step& step, int lane, int first) {
  const TensorMap& map = map_of(step);
  const std::string& name = map.recipe().name;
  std::vector<i64> coordinates = integers(step, lane, first, map.rank());
  if (map.is_empty()) {
    report_invalid(step, lane, concat("a copy goes through the map of ", name, ", which is empty"),
                   "skip the copy when the tensor has no elements");
  }
  if (const i64 start = coordinates[0] * size_of(map.recipe().type); start % granule != 0) {
    report(step.machine, {.hazard = Hazard::misaligned,
                          .what = concat("a box of ", name, " starts ", start,
                                         " bytes into a row, which is not a multiple of 16"),
                          .remedy = "align the innermost coordinate",
                          .element = {name, {coordinates.rbegin(), coordinates.rend()}},
                          .event = step.event(lane_bit(lane))});
  }
  if (!map.starts_in_window(coordinates)) {
    report_invalid(step, lane, concat("an im2col load of ", name, " starts outside its corners"),
                   "start at a window's origin");
  }
  return coordinates;
}

/// TMA clips a store in units of 16 bytes.
void widen_ragged_rows(const Step& step, int lane, std::vector<Piece>& pieces) {
  GlobalMemory& memory = step.machine.simulation.memory;
  for (Piece& piece : pieces) {
    if (piece.present % granule == 0) {
      continue;
    }
    const u32 inside = std::exchange(piece.present, (piece.present / granule + 1) * granule);
    const Buffer* buffer = memory.find(piece.global, inside);
    if (buffer != nullptr && !buffer->holds(piece.global, piece.present)) {
      const Element element = buffer->element_at(piece.global + inside);
      report(step.machine,
             {.hazard = Hazard::out_of_bounds,
              .what = concat("a TMA store clips rows in units of 16 bytes, so it overwrites ",
                             piece.present - inside, " bytes from ", describe(element), " on"),
              .remedy = "use ordinary stores where a row is no multiple of 16 bytes long",
              .element = element,
              .event = step.event(lane_bit(lane))});
    }
  }
}

}  // namespace

void copy_async(const Step& step) {
  const u32 size = step.get<ir::AsyncCopy>().bytes;
  CopyQueue& queue = step.warp.async_copies;
  Transfer transfer{.event = async_event(step, AgentKind::async_copies, step.lanes, ++queue.issued),
                    .block = &step.block};
  Places to;
  Places from;
  LaneMask whole = 0;
  transfer.pieces.reserve(std::popcount(step.lanes));
  for (const int lane : EachLane(step.lanes)) {
    const auto present = static_cast<u32>(step.control(2).bits[lane]);
    if (present > size) {
      report_invalid(step, lane, concat("a copy of ", size, " bytes reads ", present),
                     "read no more than the copy's size");
    }
    to[lane] = locate(step, lane, Space::shared, step.control(0).bits[lane], {size, size, true});
    if (present > 0) {
      from[lane] = locate(step, lane, Space::global, step.control(1).bits[lane], {present, size});
      note_global_access(step, from[lane].address);
    }
    if (present == size) {
      whole |= lane_bit(lane);
    } else if (present > 0) {
      count_global(step, lane_bit(lane), from, present);
      if (step.checks()) {
        check_lanes(step, by_lanes(transfer.event, lane_bit(lane)), {}, from, present);
      }
    }
    transfer.pieces.push_back({static_cast<u32>(to[lane].address), size, present, lane,
                               from[lane].address, from[lane].buffer});
  }
  count_shared(step, step.lanes, to, size);
  count_global(step, whole, from, size);
  if (step.checks()) {
    check_lanes(step, by_lanes(transfer.event, whole), {}, from, size);
    check_lanes(step, transfer.event, {.writes = true}, to, size);
    note_outstanding_access(to[first_lane(step.lanes)], transfer.event);
  }
  enqueue(step.machine, queue, std::move(transfer));
}

void copy_async_wait(const Step& step) {
  CopyQueue& queue = step.warp.async_copies;
  for (const auto group : queue.groups.retire(step.lanes, step.get<ir::GroupWait>().pending)) {
    finish_copies(step.machine, queue, group);
    await(step, AgentKind::async_copies, group);
  }
}

void bulk_load(const Step& step) {
  for (const int lane : EachLane(step.lanes)) {
    const u64 shared = step.control(0).bits[lane];
    Transfer transfer = flat_transfer(step, lane, shared, step.control(1).bits[lane]);
    if (transfer.pieces[0].bytes > 0) {
      BulkCopy(step, lane, std::move(transfer)).load(shared, step.control(3).bits[lane], 0);
    }
  }
}

void bulk_store(const Step& step) {
  for (const int lane : EachLane(step.lanes)) {
    const u64 shared = step.control(1).bits[lane];
    Transfer transfer = flat_transfer(step, lane, shared, step.control(0).bits[lane]);
    transfer.stores = true;
    BulkCopy(step, lane, std::move(transfer)).store(shared);
  }
}

void tma_load(const Step& step) {
  const TensorMap& map = map_of(step);
  const bool multicast = step.get<ir::TensorCopy>().multicast;
  for (const int lane : EachLane(step.lanes)) {
    const u64 shared = step.control(0).bits[lane];
    const auto ranks =
        multicast ? static_cast<u32>(step.control(step.operand_count() - 1).bits[lane]) : 0;
    const int cluster_size = step.machine.kernel.cluster_size;
    if (multicast && (ranks == 0 || ranks > low_bits(cluster_size))) {
      report_invalid(step, lane,
                     concat("a multicast has the mask ", ranks, " in a cluster of ", cluster_size),
                     "set one bit for each block that receives it");
    }
    check_share(step, lane, ranks);
    const auto offsets =
        integers(step, lane, 2 + map.rank(), map.recipe().im2col ? map.rank() - 2 : 0);
    Transfer transfer{.pieces = map.box(static_cast<u32>(shared) & low_bits(rank_shift),
                                        coordinates_of(step, lane, 2), offsets),
                      .map = &map.recipe()};
    BulkCopy(step, lane, std::move(transfer)).load(shared, step.control(1).bits[lane], ranks);
  }
}

void tma_store(const Step& step) {
  const TensorMap& map = map_of(step);
  for (const int lane : EachLane(step.lanes)) {
    const u64 shared = step.control(0).bits[lane];
    const std::vector<i64> coordinates = coordinates_of(step, lane, 1);
    if (const i64 lowest = std::ranges::min(coordinates); lowest < 0) {
      report_invalid(step, lane, concat("a TMA store has the coordinate ", lowest),
                     "start a store's box inside the tensor");
    }
    Transfer transfer{
        .stores = true,
        .pieces = map.box(static_cast<u32>(shared) & low_bits(rank_shift), coordinates, {}),
        .map = &map.recipe(),
        .reduction = step.get<ir::TensorCopy>().reduction};
    widen_ragged_rows(step, lane, transfer.pieces);
    BulkCopy(step, lane, std::move(transfer)).store(shared);
  }
}

void tma_prefetch(const Step& step) {
  for (const int lane : EachLane(step.lanes)) {
    coordinates_of(step, lane, 0);
  }
}

void bulk_commit(const Step& step) {
  const CopyGroups::Group group{.lanes = step.lanes, .through = step.warp.bulk_stores.issued};
  step.warp.bulk_stores.groups.commit(group);
  step.warp.bulk_writes.commit(group);
}

void bulk_wait(const Step& step) {
  const auto [pending, reads_only] = step.get<ir::GroupWait>();
  CopyQueue& queue = step.warp.bulk_stores;
  for (const auto group : queue.groups.retire(step.lanes, pending)) {
    finish_copies(step.machine, queue, group);
    await(step, AgentKind::bulk_reads, group);
  }
  if (!reads_only) {
    for (const auto group : step.warp.bulk_writes.retire(step.lanes, pending)) {
      await(step, AgentKind::bulk_writes, group);
    }
  }
}

}  // namespace cubist::sim
