// Shadow memory: the happens-before check of each access against a granule's earlier ones.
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
constexpr u32 min_log_length = 8;
constexpr std::size_t spare_nodes = std::size_t{1} << 22U;

/// Of two records with equal patterns, the later subsumes the earlier.
auto pattern_of(const AccessRecord& record) {
  const AccessKind kind = record.kind;
  return std::tuple(record.event.epoch.agent, record.event.epoch.lanes, record.bytes, record.first,
                    record.stride, record.lane_step, kind.read_only, kind.observes,
                    kind.strong ? record.event.position : 0);
}

/// The lanes of `earlier` whose access to a byte comes before `later`'s in their own program order.
LaneMask own_lanes(const AccessRecord& earlier, const AccessRecord& later, int byte,
                   const ClockView& clock_view) {
  if (later.kind.async || earlier.event.warp != later.event.warp) {
    return 0;
  }
  const LaneMask finished = kind_of(earlier.event.epoch.agent) == AgentKind::warp
                                ? all_lanes
                                : clock_view.lanes_that_awaited(earlier.event.epoch);
  const LaneMask before = earlier.lanes_at(byte);
  const LaneMask after = later.lanes_at(byte);
  // Lanes that store one value together may each read it back.
  if (!later.kind.writes && !earlier.kind.strong && (after & ~before) == 0) {
    return before & finished;
  }
  return std::has_single_bit(after) ? after & finished : 0;
}

}  // namespace

AccessRecord AccessRecord::by_lanes(LaneMask lanes) const {
  AccessRecord part = *this;
  part.event.epoch.lanes &= lanes;
  if (stride == 0 || part.event.epoch.lanes == 0 || part.event.epoch.lanes == event.epoch.lanes) {
    return part;
  }
  const auto start_of = [&](int lane) {
    return static_cast<u32>(first + (lane - first_lane(event.epoch.lanes)) / lane_step * stride);
  };
  part.first = static_cast<u8>(start_of(first_lane(part.event.epoch.lanes)));
  part.bytes = 0;
  for (const int lane : EachLane(part.event.epoch.lanes)) {
    part.bytes |= static_cast<u16>(low_bits(stride) << start_of(lane));
  }
  return part;
}

bool RaceChecker::are_atomic(const AccessRecord& a, const AccessRecord& b) const {
  const MemoryScope scope = a.kind.scope < b.kind.scope ? a.kind.scope : b.kind.scope;
  return a.kind.strong && b.kind.strong && a.kind.size == b.kind.size &&
         a.kind.async == b.kind.async &&
         scopes_.domain(a.event.warp, scope) == scopes_.domain(b.event.warp, scope);
}

LaneMask RaceChecker::lanes_known(Epoch epoch, Level level) {
  for (const Answer& answer : answers_) {
    if (answer.time == epoch.time && answer.agent == epoch.agent && answer.level == level) {
      return answer.lanes;
    }
  }
  LaneMask lanes = all_lanes;
  for (const ClockView& clock_view : clock_views_) {
    lanes &= clock_view.lanes_known(epoch.agent, epoch.time, level);
  }
  answers_[next_answer_++ % answers_.size()] = {epoch.agent, epoch.time, level, lanes};
  return lanes;
}

std::optional<Conflict> RaceChecker::require(const AccessRecord& earlier, const AccessRecord& later,
                                             Level level, Conflict::Missing missing) {
  const LaneMask known = lanes_known(earlier.event.epoch, level);
  if ((earlier.event.epoch.lanes & ~known) == 0) {
    return std::nullopt;
  }
  for (const int byte : EachLane(earlier.bytes & later.bytes)) {
    const LaneMask unknown =
        earlier.lanes_at(byte) & ~known & ~own_lanes(earlier, later, byte, clock_views_.front());
    if (unknown != 0) {
      return Conflict{
          .earlier = earlier, .missing = missing, .byte = byte, .earlier_lanes = unknown};
    }
  }
  return std::nullopt;
}

std::optional<Conflict> RaceChecker::compare(const AccessRecord& earlier,
                                             const AccessRecord& later) {
  using enum Conflict::Missing;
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

std::optional<Conflict> Shadow::access(u64 granule_number, const AccessRecord& record,
                                       RaceChecker& checker) {
  Cell& cell = cell_at(granule_number);
  std::optional<Conflict> conflict = check_weak(cell, cell.writes, record, checker);
  if (!conflict && record.kind.writes) {
    conflict = check_weak(cell, cell.reads.head, record, checker);
    has_missed_accesses_ |= cell.reads.has_forgotten;
  }
  if (!conflict && cell.strong.head != 0) {
    conflict = check_strong(cell, record, checker);
  }
  if (conflict) {
    return conflict;
  }
  if (record.kind.strong || !record.kind.writes) {
    add(cell, record.kind.strong ? cell.strong : cell.reads, record, checker);
  } else {
    push(cell, cell.writes, record);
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

std::optional<Conflict> Shadow::check_weak(Cell& cell, Link& list, const AccessRecord& record,
                                           RaceChecker& checker) {
  for (Link* link = &list; *link != 0;) {
    AccessRecord& earlier = nodes_[*link].record;
    if ((earlier.bytes & record.bytes) != 0) {
      if (auto conflict = checker.compare(earlier, record)) {
        return conflict;
      }
      if (record.kind.writes && !record.kind.strong) {
        earlier.bytes &= static_cast<u16>(~record.bytes);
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
std::optional<Conflict> Shadow::check_strong(Cell& cell, const AccessRecord& record,
                                             RaceChecker& checker) {
  const AccessRecord& newest = nodes_[cell.strong.head].record;
  const bool is_alike =
      newest.kind.scope == record.kind.scope && checker.are_atomic(newest, record);
  if (is_alike && !cell.strong.is_mixed) {
    return std::nullopt;
  }
  cell.strong.is_mixed |= record.kind.strong;
  has_missed_accesses_ |= cell.strong.has_forgotten;

  const u64 depends_on = record.kind.async ? 0 : checker.instruction_of(record).depends_on;
  u32 observed = 0;  // the bytes whose older writes happen before the access
  for (Link* link = &cell.strong.head; *link != 0;) {
    AccessRecord& earlier = nodes_[*link].record;
    const u32 overlap = earlier.bytes & record.bytes;
    if (overlap != 0 && !checker.are_atomic(earlier, record)) {
      const std::optional<Conflict> conflict = checker.compare(earlier, record);
      if (conflict && (earlier.kind.writes ? (overlap & ~observed) != 0 : record.kind.writes)) {
        return conflict;
      }
      if (earlier.kind.writes && !earlier.kind.updates) {
        observed &= ~overlap;
      } else if (!conflict && earlier.kind.observes &&
                 (checker.instruction_of(earlier).dependence_bit & depends_on) != 0) {
        observed |= overlap;
      }
      if (record.kind.writes && !record.kind.strong) {
        earlier.bytes &= static_cast<u16>(~record.bytes);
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

void Shadow::add(Cell& cell, Log& log, const AccessRecord& record, const RaceChecker& checker) {
  if (log.head == 0) {
    log.until_pruning = 2 * min_log_length;
    log.is_mixed = false;
  } else if (AccessRecord& newest = nodes_[log.head].record;
             record.kind.strong && !checker.instruction_of(record).is_used &&
             newest.event.position == record.event.position && newest.bytes == record.bytes &&
             newest.stride + record.stride == 0 &&
             newest.event.epoch.time == record.event.epoch.time &&
             newest.event.epoch.agent == record.event.epoch.agent) {
    // The order among these lanes cannot be observed.
    newest.event.epoch.lanes |= record.event.epoch.lanes;
    return;
  }
  // Strong accesses stay in the order in which they happened.
  Link link = log.head;
  for (int tries = record.kind.strong ? 1 : 3; tries > 0 && link != 0; --tries) {
    if (pattern_of(nodes_[link].record) == pattern_of(record)) {
      nodes_[link].record = record;
      return;
    }
    link = nodes_[link].next;
  }
  push(cell, log.head, record);
  if (--log.until_pruning == 0) {
    prune(cell, log);
  }
}

void Shadow::prune(Cell& cell, Log& log) {
  std::vector<Link> links;
  for (Link link = log.head; link != 0; link = nodes_[link].next) {
    links.push_back(link);
  }
  const auto pattern_at = [&](Link link) { return pattern_of(nodes_[link].record); };
  std::ranges::stable_sort(links, {}, [&](Link link) {
    return std::pair(pattern_at(link), ~nodes_[link].record.event.epoch.time);
  });
  for (std::size_t i = links.size() - 1; i > 0; --i) {
    if (pattern_at(links[i]) == pattern_at(links[i - 1])) {
      nodes_[links[i]].record.bytes = 0;
    }
  }
  const bool is_over_budget = nodes_.size() > spare_nodes + pages_.size() * cells_per_page * 4;
  u32 kept = 0;
  for (Link* link = &log.head; *link != 0;) {
    const bool repeats = nodes_[*link].record.bytes == 0;
    if (repeats || (is_over_budget && kept == min_log_length)) {
      log.has_forgotten |= !repeats;
      remove(cell, *link);
    } else {
      link = &nodes_[*link].next;
      ++kept;
    }
  }
  log.until_pruning = (kept + 2 * min_log_length) & low_bits(30);
}

void Shadow::push(Cell& cell, Link& list, const AccessRecord& record) {
  if (cell.spare == 0) {
    nodes_.resize(std::max<std::size_t>(nodes_.size() + 1, 2));
    cell.spare = static_cast<Link>(nodes_.size() - 1);
  }
  const Link link = cell.spare;
  cell.spare = nodes_[link].next;
  nodes_[link] = {.record = record, .next = list};
  list = link;
}

void Shadow::remove(Cell& cell, Link& link) {
  const Link removed = link;
  link = nodes_[removed].next;
  nodes_[removed].next = cell.spare;
  cell.spare = removed;
}

}  // namespace cubist::sim
