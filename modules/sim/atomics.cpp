// Strong loads, stores and read-modify-writes, with PTX's release and acquire patterns. A load
// returns, by seed, any value that coherence has not ruled out.
module;
#include <algorithm>
#include <array>
#include <cstddef>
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

u32 domain_of(const Step& step, std::size_t scope) {
  return step.machine.scopes.domain(step.warp.serial, static_cast<MemoryScope>(scope));
}

void join_into(std::vector<LaneClock>& clocks, const LaneClock& added) {
  const auto same = std::ranges::find_if(clocks, [&](const LaneClock& earlier) {
    return earlier.lanes == added.lanes && earlier.scope == added.scope;
  });
  if (same == clocks.end()) {
    clocks.push_back(added);
  } else {
    same->clock.join(added.clock);
  }
}

/// Some lanes' strong access to one element.
class StrongAccess {
 public:
  StrongAccess(const Step& step, const MemoryAccess& access, LaneMask lanes, const Place& place,
               u32 size)
      : step_(&step), access_(access), lanes_(lanes), place_(place), size_(size) {
    // If no load can return a stale value, only the latest one is kept.
    const Code& code = step.machine.code;
    if (step.checks() && (code.has_strong_loads || code.can_acquire || code.mixes_updates)) {
      histories_ = place.block != nullptr ? &place.block->histories : &step.machine.histories;
      history_ = histories_->find(place.address, size);
    }
  }

  /// Gives the value that a load returns.
  std::pair<u64, Taint> load() {
    const int lane = first_lane(lanes_);
    if (history_ == nullptr) {
      check({.observes = true});
      return {read_bits(place_, size_), read_traced(*step_, lane, place_, size_)};
    }
    const std::size_t oldest = oldest_allowed();
    const std::size_t chosen = step_->instruction.is_used ? choose_from(oldest) : oldest;
    const bool is_latest = chosen == latest();
    check({.observes = is_latest});
    const Version version = history_->versions()[chosen];
    history_->add_access(chosen, step_->warp.clocks.now(lanes_));
    receive(version.sequence);
    if (is_latest) {
      return {read_bits(place_, size_), read_traced(*step_, lane, place_, size_)};
    }
    if (step_->instruction.is_used) {
      note_stale_read(*step_);
    }
    return {version.bits, trace(step_->machine, version.taint, step_->event(lanes_), place_)};
  }

  void store(u64 bits, Taint taint) {
    check({.writes = true});
    start_history();
    write_bits(*step_, first_lane(lanes_), place_, size_, bits, taint);
    if (history_ != nullptr) {
      record(latest(), {});
    }
  }

  /// Gives the old value. With `expected`, it writes only over that.
  std::pair<u64, Taint> update(const Update& update, Taint taint, std::optional<u64> expected) {
    const int lane = first_lane(lanes_);
    const bool is_used = step_->instruction.is_used;
    const Taint old_taint = read_traced(*step_, lane, place_, size_);
    if (expected && old_taint.origin > Origin::skipped) {
      report_taint(step_->machine, step_->event(lanes_), old_taint, "a comparison");
    }
    start_history();
    const bool is_real = !taint && !old_taint;
    const std::size_t chosen =
        history_ != nullptr && is_real && is_used ? choose_place() : latest();
    const bool is_latest = chosen == latest();
    const u64 old = is_latest ? read_bits(place_, size_) : history_->versions()[chosen].bits;
    check({.writes = true, .updates = true, .observes = is_latest});
    if (history_ != nullptr) {
      // If its result is unused, the update may come earlier in the modification order.
      receive(history_->versions()[is_used ? chosen : oldest_allowed()].sequence);
    }
    if (!is_latest) {
      note_stale_read(*step_);
    }
    if (expected && old != *expected) {
      if (history_ != nullptr) {
        history_->add_access(chosen, step_->warp.clocks.now(lanes_));
      }
      return {old, old_taint};
    }
    const u64 bits = update.apply(old);
    const Origin origin = (taint | (update.op == AtomicOp::exchange ? Taint{} : old_taint)).origin;
    write_bits(*step_, lane, place_, size_, bits, Taint::whole(static_cast<int>(size_), origin));
    step_->machine.side_effects += bits != old ? 1 : 0;
    if (history_ != nullptr) {
      const bool may_be_overtaken = is_real && !is_used && !expected;
      record(chosen,
             {.sequence = history_->versions()[chosen].sequence,
              .unobserved_update = may_be_overtaken ? std::optional(update) : std::nullopt});
    }
    if (!is_latest) {
      write_bits(*step_, lane, place_, size_, history_->versions().back().bits, {});
    }
    return {old, old_taint};
  }

 private:
  void check(AccessKind kind) const {
    if (step_->checks()) {
      kind.strong = true;
      kind.size = size_ & low_bits(5);
      kind.scope = access_.scope;
      Places places;
      for (const int lane : EachLane(lanes_)) {
        places[lane] = place_;
      }
      check_lanes(*step_, step_->event(lanes_), kind, places, size_);
    }
  }

  void start_history() {
    if (histories_ != nullptr && history_ == nullptr) {
      history_ = &histories_->start(place_.address, size_,
                                    {read_bits(place_, size_), read_taint(place_, size_)});
    }
  }

  /// Completes the version that has just been written, and puts it after the given one.
  void record(std::size_t after, Version version) {
    version.bits = read_bits(place_, size_);
    version.taint = read_taint(place_, size_);
    version.accesses = {step_->warp.clocks.now(lanes_)};
    publish(version.sequence);
    history_->add(after, std::move(version));
  }

  [[nodiscard]] std::size_t latest() const {
    return history_ != nullptr ? history_->versions().size() - 1 : 0;
  }

  /// Whether it happens before any of the lanes.
  [[nodiscard]] bool follows(const Epoch& access) const {
    const WarpClocks& clocks = step_->warp.clocks;
    if (access.agent == clocks.now(0).agent && (access.lanes & lanes_) != 0) {
      return true;
    }
    return std::ranges::any_of(clocks.views(), [&](const WarpClocks::View& view) {
      const auto known = [&](Level level) {
        return clocks.clock_view(view).lanes_known(access.agent, access.time, level);
      };
      return (view.lanes & lanes_) != 0 &&
             ((known(Level::visible) | known(Level::sc_ordered)) & access.lanes) != 0;
    });
  }

  [[nodiscard]] std::size_t oldest_allowed() const {
    std::size_t version = latest();
    while (version > 0 && !step_->machine.loads_latest &&
           std::ranges::none_of(history_->versions()[version].accesses,
                                [&](const Epoch& access) { return follows(access); })) {
      --version;
    }
    return version;
  }

  [[nodiscard]] std::size_t choose_from(std::size_t oldest) const {
    if (oldest == latest()) {
      return oldest;
    }
    Random& random = step_->machine.simulation.random;
    return random.below(3) == 0 ? latest() : oldest + random.below(latest() - oldest);
  }

  /// A read-modify-write may go before updates that are unobserved and not ordered before it.
  [[nodiscard]] std::size_t choose_place() const {
    std::size_t first = latest();
    while (first > 0 && history_->versions()[first].unobserved_update) {
      --first;
    }
    return first == latest() ? first : choose_from(std::max(first, oldest_allowed()));
  }

  void receive(const ReleaseSequence& sequence) const {
    Warp& warp = step_->warp;
    const std::size_t widest = scope_index(access_.scope);
    const bool is_acquire = acquires(access_.order);
    for (std::size_t scope = 0; scope <= widest; ++scope) {
      const ReleaseClocks& clocks = sequence.by_scope[scope];
      if (clocks.empty() || sequence.domains[scope] != domain_of(*step_, scope)) {
        continue;
      }
      if (is_acquire) {
        warp.clocks.acquire(lanes_, clocks.released);
        defer_acquire(*step_, lanes_, scope, {.sc_fenced = clocks.sc_fenced});
      } else {
        defer_acquire(*step_, lanes_, scope, clocks);
        join_into(warp.own_accesses[place_.key()].seen, {lanes_, scope, clocks.released});
      }
    }
    const auto own = is_acquire ? warp.own_accesses.find(place_.key()) : warp.own_accesses.end();
    if (own != warp.own_accesses.end()) {
      for (const LaneClock& seen : own->second.seen) {
        warp.clocks.acquire(seen.scope <= widest ? seen.lanes & lanes_ : 0, seen.clock);
      }
    }
  }

  void publish(ReleaseSequence& sequence) const {
    Warp& warp = step_->warp;
    const std::size_t widest = scope_index(access_.scope);
    if (releases(access_.order)) {
      join_into(warp.own_accesses[place_.key()].released,
                {lanes_, widest, warp.clocks.release(lanes_)});
    }
    const auto own = warp.own_accesses.find(place_.key());
    for (std::size_t scope = 0; scope <= widest; ++scope) {
      ReleaseClocks added{.released = released_by_fences(*step_, lanes_, scope),
                          .sc_fenced = warp.clocks.sc_fenced(lanes_, scope)};
      if (own != warp.own_accesses.end()) {
        for (const LaneClock& released : own->second.released) {
          if (released.lanes == lanes_ && released.scope >= scope) {
            added.released.join(released.clock);
          }
        }
      }
      if (added.empty()) {
        return;
      }
      sequence.add(scope, domain_of(*step_, scope), added);
    }
  }

  const Step* step_;
  MemoryAccess access_;
  LaneMask lanes_;
  Place place_;
  u32 size_;
  Histories* histories_ = nullptr;
  History* history_ = nullptr;
};

/// A sequentially consistent access is an sc fence and then an ordered one, as it is emitted.
Places begin(const Step& step, const MemoryAccess& access, u32 bytes, bool writes) {
  if (access.order == MemoryOrder::seq_cst) {
    memory_fence(step, access.order, access.scope);
  }
  return locate_lanes(step, step.lanes, access.space, bytes, writes);
}

/// Calls `visit` on each lane. A GPU promises no order among them, so the seed picks one.
template <class Visit>
void for_each_lane(const Step& step, const Visit& visit) {
  const auto turn = static_cast<int>(step.machine.simulation.random.below(warp_size));
  for (int i = 0; i < warp_size; ++i) {
    if (const int lane = i ^ turn; (step.lanes & lane_bit(lane)) != 0) {
      visit(lane);
    }
  }
}

void note_poll(const Step& step, const Places& places) {
  step.lane_group.spin.poll = {step.position, places[first_lane(step.lanes)].address};
  if (step.instruction.loop_exits != 0) {
    step.lane_group.exit_poll = step.lane_group.spin.poll;
  }
}

}  // namespace

Status strong_load(const Step& step) {
  const auto& access = step.get<MemoryAccess>();
  const DType type = step.result_type();
  const u32 size = size_of(type);
  const Places places = begin(step, access, size * step.result_count(), false);
  for (LaneMask rest = step.lanes; rest != 0;) {
    const Place& place = places[first_lane(rest)];
    LaneMask lanes = 0;
    for (const int lane : EachLane(rest)) {
      lanes |= places[lane] == place ? lane_bit(lane) : 0;
    }
    rest &= ~lanes;
    for (int i = 0; i < step.result_count(); ++i) {
      const auto [bits, taint] = StrongAccess(step, access, lanes, place + i * size, size).load();
      step.result(i).fill(lanes, type == DType::boolean ? u64{bits != 0} : bits);
      step.result(i).taint_lanes(lanes, taint);
    }
  }
  note_poll(step, places);
  return Status::yielded;
}

void strong_store(const Step& step) {
  const auto& access = step.get<MemoryAccess>();
  const u32 size = size_of(step.operand_type(1));
  const Places places = begin(step, access, size * (step.operand_count() - 1), true);
  for_each_lane(step, [&](int lane) {
    for (int i = 1; i < step.operand_count(); ++i) {
      StrongAccess(step, access, lane_bit(lane), places[lane] + (i - 1) * size, size)
          .store(step.operand(i).bits[lane], step.operand(i).taint(lane));
    }
  });
}

void atomic(const Step& step) {
  const auto& attributes = step.get<ir::Atomic>();
  const AtomicOp op = attributes.op;
  const bool compares = op == AtomicOp::compare_exchange;
  const int first_value = compares ? 2 : 1;
  // A line of 16-bit floats is packed into pairs, whose halves stay elements of their own.
  const DType word = step.operand_type(1);
  const DType type = is_pair(word) && step.result_count() == 0 ? ir::half_of(word) : word;
  const u32 size = size_of(type);
  const u32 word_size = size_of(word);
  const u32 bytes = word_size * (step.operand_count() - first_value);
  const Places places = begin(step, attributes.access, bytes, true);
  for_each_lane(step, [&](int lane) {
    const bool flushes = op == AtomicOp::add && places[lane].block == nullptr;
    const auto expected = compares ? std::optional(step.control(1).bits[lane]) : std::nullopt;
    for (u32 byte = 0; byte < bytes; byte += size) {
      const Register& values = step.operand(first_value + static_cast<int>(byte / word_size));
      const u32 offset = byte % word_size;
      const u64 bits = type == word ? values.bits[lane] : values.bits[lane] >> 8 * offset & 0xFFFF;
      const auto [old, old_taint] =
          StrongAccess(step, attributes.access, lane_bit(lane), places[lane] + byte, size)
              .update({op, type, bits, flushes}, values.taint(lane).part(offset, size), expected);
      if (step.result_count() > 0) {
        step.result().set(lane, old, old_taint);
      }
    }
  });
  note_poll(step, places);
}

}  // namespace cubist::sim
