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
#include <vector>

module cubist.sim;

import cubist.ir;
import :shadow;

namespace cubist::sim {
namespace {

/// A granule always keeps this many readers. It keeps more while the shadow is within its budget.
constexpr u32 sure_readers = 8;
constexpr std::size_t spare_nodes = std::size_t{1} << 22U;

/// Touches with equal patterns differ in their times and positions alone.
auto pattern_of(const Touch& touch) {
  return std::tuple(touch.deed.epoch.agent, touch.deed.epoch.lanes, touch.bytes, touch.first,
                    touch.stride, touch.kind.strong, touch.kind.read_only, touch.kind.scope);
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
  if (!later.kind.writes && (after & ~before) == 0) {
    return before & finished;
  }
  return std::has_single_bit(after) ? after & finished : 0;
}

}  // namespace

bool Judge::are_atomic(const Touch& a, const Touch& b) const {
  const MemoryScope scope = a.kind.scope < b.kind.scope ? a.kind.scope : b.kind.scope;
  return a.kind.strong && b.kind.strong &&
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
  if (auto conflict = require(earlier, later, Level::ordered, order)) {
    return conflict;
  }
  if (earlier.kind.writes && !earlier.kind.async) {
    if (auto conflict = require(earlier, later, Level::visible, visibility)) {
      return conflict;
    }
  }
  if (!later.kind.async || earlier.kind.async || (is_global_ && !earlier.kind.writes)) {
    return std::nullopt;
  }
  const Level shared_level = earlier.kind.writes ? Level::write_fenced : Level::read_fenced;
  return require(earlier, later, is_global_ ? Level::global_fenced : shared_level, proxy_fence);
}

std::optional<Conflict> Shadow::access(u64 granule_number, const Touch& touch, Judge& judge) {
  Cell& cell = cell_at(granule_number);
  if (auto conflict = check_writes(cell, touch, judge)) {
    return conflict;
  }
  if (!touch.kind.writes) {
    add_read(cell, touch);
    return std::nullopt;
  }
  if (auto conflict = check_reads(cell, touch, judge)) {
    return conflict;
  }
  has_missed_readers_ |= cell.has_forgotten;
  push(cell, cell.writes, touch);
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

std::optional<Conflict> Shadow::check_writes(Cell& cell, const Touch& touch, Judge& judge) {
  for (Link* link = &cell.writes; *link != 0;) {
    Touch& earlier = nodes_[*link].touch;
    if ((earlier.bytes & touch.bytes) != 0) {
      const bool atomic = touch.kind.strong && judge.are_atomic(earlier, touch);
      if (!atomic) {
        auto conflict = judge.compare(earlier, touch);
        if (conflict && (touch.kind.async || !was_observed(cell, earlier, touch, judge))) {
          return conflict;
        }
      }
      // Whoever is ordered after an atomic write is ordered after those that it followed.
      if (touch.kind.writes &&
          (!touch.kind.strong || (atomic && earlier.kind.scope >= touch.kind.scope))) {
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

bool Shadow::was_observed(const Cell& cell, const Touch& write, const Touch& later,
                          Judge& judge) const {
  for (Link link = cell.reads; link != 0; link = nodes_[link].next) {
    const Touch& read = nodes_[link].touch;
    if (nodes_[link].is_fresh && (write.bytes & ~read.bytes) == 0 &&
        judge.are_atomic(write, read) && !judge.compare(read, later)) {
      return true;
    }
  }
  return false;
}

std::optional<Conflict> Shadow::check_reads(Cell& cell, const Touch& touch, Judge& judge) {
  for (Link* link = &cell.reads; *link != 0;) {
    Node& node = nodes_[*link];
    if ((node.touch.bytes & touch.bytes) != 0) {
      if (!touch.kind.strong || !judge.are_atomic(node.touch, touch)) {
        if (auto conflict = judge.compare(node.touch, touch)) {
          return conflict;
        }
      }
      node.is_fresh = false;
      if (!touch.kind.strong) {
        node.touch.bytes &= static_cast<u16>(~touch.bytes);
      }
    }
    if (node.touch.bytes == 0) {
      remove(cell, *link);
    } else {
      link = &node.next;
    }
  }
  if (cell.reads == 0) {
    cell.new_reads = 0;
    cell.kept_reads = 0;
  }
  return std::nullopt;
}

void Shadow::add_read(Cell& cell, const Touch& touch) {
  Link link = cell.reads;
  for (int tries = 0; tries < 3 && link != 0; ++tries, link = nodes_[link].next) {
    if (pattern_of(nodes_[link].touch) == pattern_of(touch)) {
      nodes_[link].touch = touch;
      nodes_[link].is_fresh = true;
      return;
    }
  }
  push(cell, cell.reads, touch);
  if (++cell.new_reads > cell.kept_reads + 2 * sure_readers) {
    prune_reads(cell);
  }
}

void Shadow::prune_reads(Cell& cell) {
  std::vector<Link> links;
  for (Link link = cell.reads; link != 0; link = nodes_[link].next) {
    links.push_back(link);
  }
  std::ranges::sort(links, {}, [&](Link link) {
    return std::pair(pattern_of(nodes_[link].touch), ~nodes_[link].touch.deed.epoch.time);
  });
  const bool is_over_budget = nodes_.size() > spare_nodes + pages_.size() * cells_per_page * 4;
  u32 kept = 0;
  cell.reads = 0;
  for (Link link : links) {
    const bool repeats =
        kept > 0 && pattern_of(nodes_[link].touch) == pattern_of(nodes_[cell.reads].touch);
    if (repeats || (is_over_budget && kept == sure_readers)) {
      cell.has_forgotten |= !repeats;
      remove(cell, link);
    } else {
      nodes_[link].next = cell.reads;
      cell.reads = link;
      ++kept;
    }
  }
  cell.new_reads = 0;
  cell.kept_reads = kept & low_bits(31);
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
