// Vector clocks: join, release and acquire.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <memory>
#include <span>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :clock;

namespace cubist::sim {
namespace {

using Entry = Clock::Entry;
using ir::index;

u64 key_of(const Entry& entry) {
  return u64{static_cast<u32>(entry.agent)} << 32U | entry.lanes;
}

bool says_nothing(const Entry& entry) {
  return std::ranges::all_of(entry.times, [](u32 time) { return time == 0; });
}

Entry make_entry(Agent agent, LaneMask lanes, u32 issued, u32 visible) {
  Entry entry{.agent = agent, .lanes = lanes};
  entry.times[index(Level::issued)] = issued;
  entry.times[index(Level::visible)] = visible;
  return entry;
}

void append(std::vector<Entry>& entries, const Entry& entry) {
  if (entries.empty() || key_of(entries.back()) != key_of(entry)) {
    entries.push_back(entry);
    return;
  }
  for (std::size_t level = 0; level < level_count; ++level) {
    entries.back().times[level] = std::max(entries.back().times[level], entry.times[level]);
  }
}

/// Drops the times that an entry with more lanes already covers. Such an entry sorts later.
void prune(std::vector<Entry>& entries) {
  bool dropped = false;
  for (auto entry = entries.begin(); entry != entries.end(); ++entry) {
    for (auto wider = entry + 1; wider != entries.end() && wider->agent == entry->agent; ++wider) {
      if ((entry->lanes & ~wider->lanes) == 0) {
        for (std::size_t level = 0; level < level_count; ++level) {
          entry->times[level] = entry->times[level] > wider->times[level] ? entry->times[level] : 0;
        }
        dropped |= says_nothing(*entry);
      }
    }
  }
  if (dropped) {
    std::erase_if(entries, says_nothing);
  }
}

std::span<const Entry> entries_of(std::span<const Entry> entries, Agent agent) {
  const auto first = std::ranges::lower_bound(entries, agent, {}, &Entry::agent);
  const auto last =
      std::find_if(first, entries.end(), [&](const Entry& entry) { return entry.agent != agent; });
  return {first, last};
}

u32 sc_fenced_until(const Entry& entry, std::size_t scope) {
  return *std::max_element(entry.times.begin() + index(sc_fenced_level(scope)), entry.times.end());
}

}  // namespace

Clock::Clock(const Clock& other) = default;
Clock::Clock(Clock&& other) noexcept = default;
Clock& Clock::operator=(const Clock& other) = default;
Clock& Clock::operator=(Clock&& other) noexcept = default;

Clock::Clock(Epoch epoch) : Clock({make_entry(epoch.agent, epoch.lanes, epoch.time, epoch.time)}) {}

Clock::Clock(std::vector<Entry> entries) {
  if (!std::ranges::is_sorted(entries, {}, key_of)) {
    std::ranges::sort(entries, {}, key_of);
  }
  std::vector<Entry> merged;
  merged.reserve(entries.size());
  for (const Entry& entry : entries) {
    if (!says_nothing(entry)) {
      append(merged, entry);
    }
  }
  prune(merged);
  if (!merged.empty()) {
    entries_ = std::make_shared<const std::vector<Entry>>(std::move(merged));
  }
}

std::span<const Entry> Clock::entries() const {
  return empty() ? std::span<const Entry>{} : *entries_;
}

bool Clock::same_as(const Clock& other) const {
  return entries_ == other.entries_ || std::ranges::equal(entries(), other.entries());
}

void Clock::join(const Clock& other) {
  if (other.empty() || entries_ == other.entries_) {
    return;
  }
  if (empty()) {
    entries_ = other.entries_;
    return;
  }
  std::vector<Entry> merged;
  merged.reserve(entries_->size() + other.entries_->size());
  auto theirs = other.entries_->begin();
  for (const Entry& mine : *entries_) {
    for (; theirs != other.entries_->end() && key_of(*theirs) < key_of(mine); ++theirs) {
      append(merged, *theirs);
    }
    append(merged, mine);
  }
  for (; theirs != other.entries_->end(); ++theirs) {
    append(merged, *theirs);
  }
  prune(merged);
  if (merged == *other.entries_) {
    entries_ = other.entries_;
  } else if (merged != *entries_) {
    entries_ = std::make_shared<const std::vector<Entry>>(std::move(merged));
  }
}

LaneMask Clock::lanes_known(Agent agent, u32 time, Level level) const {
  LaneMask lanes = 0;
  for (const Entry& entry : entries_of(entries(), agent)) {
    lanes |= entry.times[index(level)] >= time ? entry.lanes : 0;
  }
  return lanes;
}

bool Clock::knows_any(Agent first, Agent last) const {
  const std::span<const Entry> all = entries();
  const auto found = std::ranges::lower_bound(all, first, {}, &Entry::agent);
  return found != all.end() && found->agent <= last;
}

Clock Clock::only(std::initializer_list<Level> levels) const {
  std::vector<Entry> kept;
  kept.reserve(entries().size());
  for (const Entry& entry : entries()) {
    kept.push_back({.agent = entry.agent, .lanes = entry.lanes});
    for (const Level level : levels) {
      kept.back().times[index(level)] = entry.times[index(level)];
    }
  }
  return Clock(std::move(kept));
}

Clock Clock::ended() const {
  std::vector<Entry> kept;
  const auto keep = [&](Agent agent, LaneMask lanes, u32 time) {
    if (lanes != 0 && time != 0) {
      kept.push_back({.agent = agent, .lanes = lanes});
      kept.back().times[index(Level::ended)] = time;
    }
  };
  for (const Entry& entry : entries()) {
    const AgentKind kind = kind_of(entry.agent);
    const u32 visible = entry.times[index(Level::visible)];
    if (kind == AgentKind::warp) {
      // The proxy fence waits for the reads. It is the same machine code as PTX's release fence of
      // cluster scope that is restricted to the block's shared memory.
      for (const Entry& fenced : entries_of(entries(), entry.agent)) {
        keep(entry.agent, entry.lanes & fenced.lanes,
             std::min(visible, fenced.times[index(Level::shared_fenced)]));
      }
    } else if (kind == AgentKind::bulk_reads || kind == AgentKind::products ||
               kind == AgentKind::barrier) {
      keep(entry.agent, entry.lanes, visible);
    }
  }
  Clock clock(std::move(kept));
  clock.join(only({Level::issued, Level::ended}));
  return clock;
}

Clock Clock::sc_fenced(std::size_t scope) const {
  std::vector<Entry> kept;
  for (const Entry& fenced : entries()) {
    const u32 limit = sc_fenced_until(fenced, scope);
    if (limit == 0) {
      continue;
    }
    for (Entry entry : entries_of(entries(), fenced.agent)) {
      entry.lanes &= fenced.lanes;
      for (u32& time : entry.times) {
        time = entry.lanes == 0 ? 0 : std::min(time, limit);
      }
      kept.push_back(entry);
    }
  }
  return Clock(std::move(kept));
}

Clock Clock::promoted(Level to) const {
  std::vector<Entry> added;
  added.reserve(entries().size());
  for (const Entry& entry : entries()) {
    added.push_back({.agent = entry.agent, .lanes = entry.lanes});
    added.back().times[index(to)] = entry.times[index(Level::visible)];
  }
  return Clock(std::move(added));
}

Clock Clock::proxy_fenced(u32 first_warp, u32 warps) const {
  std::vector<Entry> added;
  for (const Entry& entry : entries()) {
    if (kind_of(entry.agent) <= AgentKind::async_copies) {
      const bool is_own = serial_of(entry.agent) - first_warp < warps;
      added.push_back({.agent = entry.agent, .lanes = entry.lanes});
      added.back().times[index(is_own ? Level::shared_fenced : Level::peer_fenced)] =
          entry.times[index(Level::visible)];
    }
  }
  return Clock(std::move(added));
}

LaneMask ClockView::lanes_that_awaited(Epoch epoch) const {
  LaneMask lanes = 0;
  for (const Epoch& awaited : own_copies) {
    lanes |= awaited.agent == epoch.agent && awaited.time >= epoch.time ? awaited.lanes : 0;
  }
  return lanes;
}

void WarpClocks::await_copies(Epoch epoch) {
  std::erase_if(own_copies_, [&](const Epoch& older) {
    return older.agent == epoch.agent && older.time <= epoch.time &&
           (older.lanes & ~epoch.lanes) == 0;
  });
  own_copies_.push_back(epoch);
  agree_on_order_ = false;
}

bool WarpClocks::knows(LaneMask lanes, Epoch epoch, Level level) const {
  return std::ranges::all_of(views_, [&](const View& view) {
    const LaneMask asking = view.lanes & lanes;
    if (asking == 0) {
      return true;
    }
    const LaneMask unknown =
        epoch.lanes & ~clock_view(view).lanes_known(epoch.agent, epoch.time, level);
    const bool is_own = epoch.agent == agent_ && unknown == asking &&
                        (level == Level::issued || level == Level::visible);
    return unknown == 0 || is_own;
  });
}

Clock WarpClocks::release(LaneMask lanes) {
  std::vector<Entry> own{make_entry(agent_, lanes, now_, now_),
                         make_entry(agent_, all_lanes, converged_at_, synced_at_)};
  for (const Epoch& copies : own_copies_) {
    if ((copies.lanes & lanes) != 0) {
      own.push_back(make_entry(copies.agent, copies.lanes & lanes, copies.time, copies.time));
    }
  }
  Clock clock(std::move(own));
  for (const View& view : views_) {
    if ((view.lanes & lanes) != 0) {
      clock.join(view.clock);
    }
  }
  ++now_;
  return clock;
}

void WarpClocks::acquire(LaneMask lanes, const Clock& clock) {
  if (clock.empty() || lanes == 0) {
    return;
  }
  const std::size_t count = views_.size();
  for (std::size_t i = 0; i < count; ++i) {
    const View old = views_[i];
    if ((old.lanes & lanes) == 0) {
      continue;
    }
    views_[i].lanes &= lanes;
    views_[i].clock.join(clock);
    if ((old.lanes & ~lanes) != 0) {
      views_.push_back({.lanes = old.lanes & ~lanes, .clock = old.clock});
    }
  }
  agree_on_order_ &= lanes == all_lanes;
  merge_equal_views();
}

Clock WarpClocks::sc_fenced(LaneMask lanes, std::size_t scope) const {
  const auto has_fenced = [&](const Entry& entry) { return sc_fenced_until(entry, scope) != 0; };
  Clock clock;
  for (const View& view : views_) {
    if ((view.lanes & lanes) != 0 && std::ranges::any_of(view.clock.entries(), has_fenced)) {
      WarpClocks copy = *this;
      clock.join(copy.release(view.lanes & lanes).sc_fenced(scope));
    }
  }
  return clock;
}

void WarpClocks::converge() {
  converged_at_ = now_++;
  if (!agree_on_order_ && (views_.size() > 1 || !own_copies_.empty())) {
    acquire(all_lanes, release(all_lanes).only({Level::issued}));
  }
  agree_on_order_ = true;
}

void WarpClocks::synchronise() {
  converged_at_ = now_;
  synced_at_ = now_++;
  for (; views_.size() > 1; views_.pop_back()) {
    views_.front().clock.join(views_.back().clock);
  }
  for (; !own_copies_.empty(); own_copies_.pop_back()) {
    views_.front().clock.join(Clock(own_copies_.back()));
  }
  views_.front().lanes = all_lanes;
  agree_on_order_ = true;
}

void WarpClocks::merge_equal_views() {
  for (std::size_t i = views_.size() - 1; i > 0; --i) {
    for (std::size_t j = 0; j < i; ++j) {
      if (views_[j].clock.same_as(views_[i].clock)) {
        views_[j].lanes |= views_[i].lanes;
        views_.erase(views_.begin() + static_cast<std::ptrdiff_t>(i));
        break;
      }
    }
  }
}

}  // namespace cubist::sim
