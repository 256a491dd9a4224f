// Bank conflicts, sectors and bytes.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <span>

module cubist.sim;

import cubist.ir;
import :accesses;

namespace cubist::sim {
namespace {

constexpr u32 banks = 32;
constexpr u32 bank_bytes = 4;
constexpr u32 sector_bytes = 32;

using Addresses = std::array<u64, warp_size>;

std::span<u64> distinct_units(LaneMask lanes, const Places& places, u32 unit, Addresses& storage) {
  const auto shift = static_cast<u32>(std::countr_zero(unit));
  auto* end = storage.begin();
  for (const int lane : EachLane(lanes)) {
    *end++ = places[lane].address >> shift;
  }
  if (!std::is_sorted(storage.begin(), end)) {
    std::sort(storage.begin(), end);
  }
  return {storage.begin(), std::unique(storage.begin(), end)};
}

/// The passes beyond the first that lanes served together need. Equal addresses are broadcast.
int extra_passes(LaneMask lanes, const Places& places, u32 unit) {
  const u32 last_slot = banks * bank_bytes / unit - 1;
  const auto shift = static_cast<u32>(std::countr_zero(unit));
  Addresses storage{};
  bool collide = false;
  for (const int lane : EachLane(lanes)) {
    const u64 number = places[lane].address >> shift;
    u64& occupant = storage[number & last_slot];
    collide |= occupant != 0 && occupant != number;
    occupant = number;
  }
  if (!collide) {
    return 0;
  }
  std::array<int, banks> depths{};
  for (const u64 number : distinct_units(lanes, places, unit, storage)) {
    ++depths[number & last_slot];
  }
  return std::ranges::max(depths) - 1;
}

}  // namespace

void count_shared(const Step& step, LaneMask lanes, const Places& places, u32 size) {
  if (!step.machine.options.counts) {
    return;
  }
  LineCounts& counts = step.machine.counts[step.position];
  counts.shared_bytes += std::popcount(lanes) * size;
  const u32 unit = std::max(size, bank_bytes);
  const u32 together = banks * bank_bytes / unit;
  for (u32 first = 0; first < warp_size; first += together) {
    counts.bank_conflicts += extra_passes(lanes & (low_bits(together) << first), places, unit);
  }
}

void count_global(const Step& step, LaneMask lanes, const Places& places, u32 size) {
  if (!step.machine.options.counts) {
    return;
  }
  LineCounts& counts = step.machine.counts[step.position];
  Addresses storage{};
  counts.global_bytes += std::popcount(lanes) * size;
  counts.sectors_requested += std::ssize(distinct_units(lanes, places, sector_bytes, storage));
  counts.sectors_used +=
      ceil_div(std::ssize(distinct_units(lanes, places, size, storage)) * size, sector_bytes);
}

void count_bulk(const Step& step, std::span<const Piece> pieces, int destinations) {
  LineCounts& counts = step.machine.counts[step.position];
  i64 bytes = 0;
  u64 last_sector = 0;
  for (const Piece& piece : pieces) {
    counts.shared_bytes += i64{piece.bytes} * destinations;
    if (piece.present > 0) {
      const u64 first = piece.global / sector_bytes;
      const u64 last = (piece.global + piece.present - 1) / sector_bytes;
      counts.sectors_requested += static_cast<i64>(last - first) + (first == last_sector ? 0 : 1);
      last_sector = last;
      bytes += piece.present;
    }
  }
  counts.global_bytes += bytes;
  counts.sectors_used += ceil_div(bytes, sector_bytes);
}

}  // namespace cubist::sim
