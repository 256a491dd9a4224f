module;
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :shadow;

namespace cubist::sim {
namespace {

/// A log always keeps this many accesses. It keeps more while the shadow is within its budget.
constexpr u32 sure_accesses = 8;
constexpr std::size_t spare_nodes = std::size_t{1} << 22U;

/// Of two touches with equal patterns, the later stands for both.
auto pattern_of(const Touch& touch) {
  const AccessKind kind = touch.kind;
  return std::tuple(touch.deed.epoch.agent, touch.deed.epoch.lanes, touch.bytes, touch.first,
                    touch.stride, touch.lane_step, kind.read_only, kind.observes,
                    kind.strong ? touch.deed.position : 0);
}

/// The lanes of `earlier` whose access to a byte comes before `later`'s in their own program order.
LaneMask own_lanes(const Touch& earlier, const Touch& later, int byte, const Observer& observer) {
  if (later.kind.async || earlier.deed.warp != later.deed.warp) {
    return 0;
  }
  const LaneMask finished = kind_of(earlier.deed.epoch.agent) == AgentKind::warp
                                ? all_lanes
                                : observer.lanes_that_awaited(earlier.deed.epoch);
  const LaneMask before = earlier.lanes_at(byte);
  const LaneMask after = later.lanes_at(byte);
  // Lanes that store one value together may each read it back.
  if (!later.kind.writes && !earlier.kind.strong && (after & ~before) == 0) {
    return before & finished;
  }
  return std::has_single_bit(after) ? after & finished : 0;
}

}  // namespace

Touch Touch::by_lanes(LaneMask lanes) const {
  Touch part = *this;
  part.deed.epoch.lanes &= lanes;
  if (stride == 0 || part.deed.epoch.lanes == 0 || part.deed.epoch.lanes == deed.epoch.lanes) {
    return part;
  }
  const auto start_of = [&](int lane) {
    return static_cast<u32>(first + (lane - first_lane(deed.epoch.lanes)) / lane_step * stride);
  };
  part.first = static_cast<u8>(start_of(first_lane(part.deed.epoch.lanes)));
  part.bytes = 0;
  for (const int lane : EachLane(part.deed.epoch.lanes)) {
    part.bytes |= static_cast<u16>(low_bits(stride) << start_of(lane));
  }
  return part;
}

bool Judge::are_atomic(const Touch& a, const Touch& b) const {
  const MemoryScope scope = a.kind.scope < b.kind.scope ? a.kind.scope : b.kind.scope;
  return a.kind.strong && b.kind.strong && a.kind.size == b.kind.size &&
         a.kind.async == b.kind.async &&
         scopes_.domain(a.deed.warp, scope) == scopes_.domain(b.deed.warp, scope);
}

LaneMask Judge::lanes_known(Epoch epoch, Level level) {
  for (const Answer& answer : answers_) {
    if (answer.time == epoch.time && answer.agent == epoch.agent && answer.level == level) {
      return answer.lanes;
    }
  }
  LaneMask lanes = all_lanes;
  for (const Observer& observer : observers_) {
    lanes &= observer.lanes_known(epoch.agent, epoch.time, level);
  }
  answers_[next_answer_++ % answers_.size()] = {epoch.agent, epoch.time, level, lanes};
  return lanes;
}

std::optional<Conflict> Judge::require(const Touch& earlier, const Touch& later, Level level,
                                       Conflict::Lack lack) {
  const LaneMask known = lanes_known(earlier.deed.epoch, level);
  if ((earlier.deed.epoch.lanes & ~known) == 0) {
    return std::nullopt;
  }
  for (const int byte : EachLane(earlier.bytes & later.bytes)) {
    const LaneMask unknown =
        earlier.lanes_at(byte) & ~known & ~own_lanes(earlier, later, byte, observers_.front());
    if (unknown != 0) {
      return Conflict{.earlier = earlier, .lack = lack, .byte = byte, .earlier_lanes = unknown};
    }
  }
  return std::nullopt;
}

std::optional<Conflict> Judge::compare(const Touch& earlier, const Touch& later) {
  using enum Conflict::Lack;
  if (earlier.kind.read_only || later.kind.read_only) {
    const int byte = first_lane(earlier.bytes & later.bytes);
    return Conflict{earlier, exclusiveness, byte, earlier.lanes_at(byte)};
  }
  if (auto conflict = require(earlier, later, Level::visible, release)) {
    const bool can_end =
        earlier.kind.async || !(is_global_ || earlier.kind.writes || earlier.kind.remote);
    if (later.kind.writes && can_end && !require(earlier, later, Level::ended, release)) {
      return std::nullopt;
    }
    return require(earlier, later, Level::issued, order).value_or(*conflict);
  }
  if (!later.kind.async || earlier.kind.async) {
    return std::nullopt;
  }
  const Level shared_level = earlier.kind.remote ? Level::peer_fenced : Level::shared_fenced;
  return require(earlier, later, is_global_ ? Level::global_fenced : shared_level, proxy_fence);
}

std::optional<Conflict> Shadow::access(u64 granule_number, const Touch& touch, Judge& judge) {
  Cell& cell = cell_at(granule_number);
  std::optional<Conflict> conflict = check_weak(cell, cell.writes, touch, judge);
  if (!conflict && touch.kind.writes) {
    conflict = check_weak(cell, cell.reads.head, touch, judge);
    has_missed_accesses_ |= cell.reads.has_forgotten;
  }
  if (!conflict && cell.strong.head != 0) {
    conflict = check_strong(cell, touch, judge);
  }
  if (conflict) {
    return conflict;
  }
  if (touch.kind.strong || !touch.kind.writes) {
    add(cell, touch.kind.strong ? cell.strong : cell.reads, touch, judge);
  } else {
    push(cell, cell.writes, touch);
  }
  return std::nullopt;
}

Shadow::Cell& Shadow::cell_at(u64 granule_number) {
  const u64 page_number = granule_number / cells_per_page;
  if (last_page_ == nullptr || page_number != last_page_number_) {
    std::unique_ptr<Page>& page = pages_[page_number];
    if (!page) {
      page = std::make_unique<Page>();
    }
    last_page_ = page.get();
    last_page_number_ = page_number;
  }
  return (*last_page_)[granule_number % cells_per_page];
}

std::optional<Conflict> Shadow::check_weak(Cell& cell, Link& list, const Touch& touch,
                                           Judge& judge) {
  for (Link* link = &list; *link != 0;) {
    Touch& earlier = nodes_[*link].touch;
    if ((earlier.bytes & touch.bytes) != 0) {
      if (auto conflict = judge.compare(earlier, touch)) {
        return conflict;
      }
      if (touch.kind.writes && !touch.kind.strong) {
        earlier.bytes &= static_cast<u16>(~touch.bytes);
      }
    }
    if (earlier.bytes == 0) {
      remove(cell, *link);
    } else {
      link = &nodes_[*link].next;
    }
  }
  return std::nullopt;
}

/// A strong write also precedes whatever follows a read that observed it, directly or through
/// read-modify-writes. That counts only if the value read decides whether the later access happens:
/// otherwise the read might as well have come first.
std::optional<Conflict> Shadow::check_strong(Cell& cell, const Touch& touch, Judge& judge) {
  const Touch& newest = nodes_[cell.strong.head].touch;
  const bool is_alike = newest.kind.scope == touch.kind.scope && judge.are_atomic(newest, touch);
  if (is_alike && !cell.strong.is_mixed) {
    return std::nullopt;
  }
  cell.strong.is_mixed |= touch.kind.strong;
  has_missed_accesses_ |= cell.strong.has_forgotten;

  const u64 steered_by = touch.kind.async ? 0 : judge.instruction_of(touch).steered_by;
  u32 observed = 0;  // the bytes whose older writes the touch is known to follow
  for (Link* link = &cell.strong.head; *link != 0;) {
    Touch& earlier = nodes_[*link].touch;
    const u32 overlap = earlier.bytes & touch.bytes;
    if (overlap != 0 && !judge.are_atomic(earlier, touch)) {
      const std::optional<Conflict> conflict = judge.compare(earlier, touch);
      if (conflict && (earlier.kind.writes ? (overlap & ~observed) != 0 : touch.kind.writes)) {
        return conflict;
      }
      if (earlier.kind.writes && !earlier.kind.updates) {
        observed &= ~overlap;
      } else if (!conflict && earlier.kind.observes &&
                 (judge.instruction_of(earlier).steers & steered_by) != 0) {
        observed |= overlap;
      }
      if (touch.kind.writes && !touch.kind.strong) {
        earlier.bytes &= static_cast<u16>(~touch.bytes);
      }
    }
    if (earlier.bytes == 0) {
      remove(cell, *link);
    } else {
      link = &nodes_[*link].next;
    }
  }
  return std::nullopt;
}

void Shadow::add(Cell& cell, Log& log, const Touch& touch, const Judge& judge) {
  if (log.head == 0) {
    log.room = 2 * sure_accesses;
    log.is_mixed = false;
  } else if (Touch& newest = nodes_[log.head].touch;
             touch.kind.strong && !judge.instruction_of(touch).is_used &&
             newest.deed.position == touch.deed.position && newest.bytes == touch.bytes &&
             newest.stride + touch.stride == 0 && newest.deed.epoch.time == touch.deed.epoch.time &&
             newest.deed.epoch.agent == touch.deed.epoch.agent) {
    // Nothing can tell in which order these lanes came.
    newest.deed.epoch.lanes |= touch.deed.epoch.lanes;
    return;
  }
  // Strong accesses stay in the order in which they happened.
  Link link = log.head;
  for (int tries = touch.kind.strong ? 1 : 3; tries > 0 && link != 0; --tries) {
    if (pattern_of(nodes_[link].touch) == pattern_of(touch)) {
      nodes_[link].touch = touch;
      return;
    }
    link = nodes_[link].next;
  }
  push(cell, log.head, touch);
  if (--log.room == 0) {
    prune(cell, log);
  }
}

void Shadow::prune(Cell& cell, Log& log) {
  std::vector<Link> links;
  for (Link link = log.head; link != 0; link = nodes_[link].next) {
    links.push_back(link);
  }
  const auto pattern_at = [&](Link link) { return pattern_of(nodes_[link].touch); };
  std::ranges::stable_sort(links, {}, [&](Link link) {
    return std::pair(pattern_at(link), ~nodes_[link].touch.deed.epoch.time);
  });
  for (std::size_t i = links.size() - 1; i > 0; --i) {
    if (pattern_at(links[i]) == pattern_at(links[i - 1])) {
      nodes_[links[i]].touch.bytes = 0;
    }
  }
  const bool is_over_budget = nodes_.size() > spare_nodes + pages_.size() * cells_per_page * 4;
  u32 kept = 0;
  for (Link* link = &log.head; *link != 0;) {
    const bool repeats = nodes_[*link].touch.bytes == 0;
    if (repeats || (is_over_budget && kept == sure_accesses)) {
      log.has_forgotten |= !repeats;
      remove(cell, *link);
    } else {
      link = &nodes_[*link].next;
      ++kept;
    }
  }
  log.room = (kept + 2 * sure_accesses) & low_bits(30);
}

void Shadow::push(Cell& cell, Link& list, const Touch& touch) {
  if (cell.spare == 0) {
    nodes_.resize(std::max<std::size_t>(nodes_.size() + 1, 2));
    cell.spare = static_cast<Link>(nodes_.size() - 1);
  }
  const Link link = cell.spare;
  cell.spare = nodes_[link].next;
  nodes_[link] = {.touch = touch, .next = list};
  list = link;
}

void Shadow::remove(Cell& cell, Link& link) {
  const Link removed = link;
  link = nodes_[removed].next;
  nodes_[removed].next = cell.spare;
  cell.spare = removed;
}

}  // namespace cubist::sim
