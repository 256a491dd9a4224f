// Strong loads, stores and read-modify-writes, with PTX's release and acquire patterns. A load
// returns, by seed, any value that coherence has not ruled out.
module;
#include <algorithm>
#include <array>
#include <cstddef>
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
    // Without a reader that could tell, the latest value is all that matters.
    const Code& code = step.machine.code;
    if (step.checks() && (code.has_strong_loads || code.can_acquire)) {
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
    const std::size_t chosen = choose_version();
    const bool is_latest = chosen == latest();
    check({.observes = is_latest});
    const Version version = history_->versions()[chosen];
    history_->add_witness(chosen, step_->warp.knowledge.now(lanes_));
    receive(version.message);
    if (is_latest) {
      return {read_bits(place_, size_), read_traced(*step_, lane, place_, size_)};
    }
    if (step_->instruction.is_used) {
      note_stale_read(*step_);
    }
    return {version.bits, trace(step_->machine, version.taint, step_->deed(lanes_), place_)};
  }

  /// The reading half of a read-modify-write, which always gets the latest value.
  void begin_update() {
    check({.writes = true, .observes = true});
    if (history_ != nullptr) {
      // If nothing looks at the result, nothing rules out that the update came first.
      receive(
          history_->versions()[step_->instruction.is_used ? latest() : oldest_allowed()].message);
      history_->add_witness(latest(), step_->warp.knowledge.now(lanes_));
    }
  }

  void check(AccessKind kind) const {
    if (step_->checks()) {
      kind.strong = true;
      kind.size = size_ & low_bits(5);
      kind.scope = access_.scope;
      Places places;
      for (const int lane : EachLane(lanes_)) {
        places[lane] = place_;
      }
      check_lanes(*step_, step_->deed(lanes_), kind, places, size_);
    }
  }

  /// A write that `continues` hands on what the writes before it released.
  void write(u64 bits, Taint taint, bool continues) {
    if (histories_ != nullptr && history_ == nullptr) {
      history_ = &histories_->start(place_.address, size_,
                                    {read_bits(place_, size_), read_taint(place_, size_)});
    }
    write_bits(*step_, first_lane(lanes_), place_, size_, bits, taint);
    if (history_ != nullptr) {
      Version version{.bits = read_bits(place_, size_),
                      .taint = read_taint(place_, size_),
                      .message = continues ? history_->versions().back().message : Message{},
                      .witnesses = {step_->warp.knowledge.now(lanes_)}};
      publish(version.message);
      history_->add(std::move(version));
    }
  }

 private:
  [[nodiscard]] std::size_t latest() const { return history_->versions().size() - 1; }

  /// Whether any of the lanes follows it.
  [[nodiscard]] bool follows(const Epoch& witness) const {
    const Knowledge& knowledge = step_->warp.knowledge;
    if (witness.agent == knowledge.now(0).agent && (witness.lanes & lanes_) != 0) {
      return true;
    }
    return std::ranges::any_of(knowledge.views(), [&](const Knowledge::View& view) {
      const auto known = [&](Level level) {
        return knowledge.observer(view).lanes_known(witness.agent, witness.time, level);
      };
      return (view.lanes & lanes_) != 0 &&
             ((known(Level::visible) | known(Level::sc_ordered)) & witness.lanes) != 0;
    });
  }

  [[nodiscard]] std::size_t oldest_allowed() const {
    std::size_t version = latest();
    while (version > 0 && !step_->machine.loads_latest &&
           std::ranges::none_of(history_->versions()[version].witnesses,
                                [&](const Epoch& witness) { return follows(witness); })) {
      --version;
    }
    return version;
  }

  [[nodiscard]] std::size_t choose_version() const {
    const std::size_t oldest = oldest_allowed();
    if (oldest == latest() || !step_->instruction.is_used) {
      return oldest;
    }
    Random& random = step_->machine.simulation.random;
    return random.below(3) == 0 ? latest() : oldest + random.below(latest() - oldest);
  }

  void receive(const Message& message) const {
    Warp& warp = step_->warp;
    const std::size_t widest = scope_index(access_.scope);
    const bool is_acquire = acquires(access_.order);
    for (std::size_t scope = 0; scope <= widest; ++scope) {
      const Handover& handover = message.handovers[scope];
      if (handover.empty() || message.domains[scope] != domain_of(*step_, scope)) {
        continue;
      }
      if (is_acquire) {
        warp.knowledge.acquire(lanes_, handover.released);
        note_glimpse(*step_, lanes_, scope, {.sc_fenced = handover.sc_fenced});
      } else {
        note_glimpse(*step_, lanes_, scope, handover);
        join_into(warp.own_accesses[place_.key()].seen, {lanes_, scope, handover.released});
      }
    }
    const auto own = is_acquire ? warp.own_accesses.find(place_.key()) : warp.own_accesses.end();
    if (own != warp.own_accesses.end()) {
      for (const LaneClock& seen : own->second.seen) {
        warp.knowledge.acquire(seen.scope <= widest ? seen.lanes & lanes_ : 0, seen.clock);
      }
    }
  }

  void publish(Message& message) const {
    Warp& warp = step_->warp;
    const std::size_t widest = scope_index(access_.scope);
    if (releases(access_.order)) {
      join_into(warp.own_accesses[place_.key()].released,
                {lanes_, widest, warp.knowledge.release(lanes_)});
    }
    const auto own = warp.own_accesses.find(place_.key());
    for (std::size_t scope = 0; scope <= widest; ++scope) {
      Handover added{.released = released_by_fences(*step_, lanes_, scope),
                     .sc_fenced = warp.knowledge.sc_fenced(lanes_, scope)};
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
      if (std::exchange(message.domains[scope], domain_of(*step_, scope)) !=
          domain_of(*step_, scope)) {
        message.handovers[scope] = {};
      }
      message.handovers[scope].join(added);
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
  step.strand.spin.poll = {step.position, places[first_lane(step.lanes)].address};
  if (step.instruction.decides != 0) {
    step.strand.deciding_poll = step.strand.spin.poll;
  }
}

/// An f32 atomic add in global memory takes subnormal operands and results as zeros of their sign.
u64 add_flushing(u64 a, u64 b) {
  const auto flushed = [](u64 bits) {
    constexpr u64 exponent = 0x7F800000;
    constexpr u64 sign = 0x80000000;
    return (bits & exponent) == 0 ? bits & sign : bits;
  };
  return flushed(combine(AtomicOp::add, DType::f32, flushed(a), flushed(b)));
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
      StrongAccess store(step, access, lane_bit(lane), places[lane] + (i - 1) * size, size);
      store.check({.writes = true});
      store.write(step.operand(i).bits[lane], step.operand(i).taint(lane), false);
    }
  });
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
  const auto& attributes = step.get<ir::Atomic>();
  const AtomicOp op = attributes.op;
  const DType type = step.operand_type(1);
  const u32 size = size_of(type);
  const Places places = begin(step, attributes.access, size, true);
  const Register& values = step.operand(step.operand_count() - 1);
  for_each_lane(step, [&](int lane) {
    const Place& place = places[lane];
    const u64 old = read_bits(place, size);
    const Taint old_taint = read_traced(step, lane, place, size);
    if (op == AtomicOp::compare_exchange && old_taint.origin > Origin::skipped) {
      report_taint(step.machine, step.deed(lane_bit(lane)), old_taint, "a comparison");
    }
    StrongAccess update(step, attributes.access, lane_bit(lane), place, size);
    update.begin_update();
    if (op != AtomicOp::compare_exchange || old == step.control(1).bits[lane]) {
      const u64 bits = type == DType::f32 && op == AtomicOp::add && place.block == nullptr
                           ? add_flushing(old, values.bits[lane])
                           : combine(op, type, old, values.bits[lane]);
      const Taint taint = values.taint(lane) | (op == AtomicOp::exchange ? Taint{} : old_taint);
      update.write(bits, Taint::whole(static_cast<int>(size), taint.origin), true);
      step.machine.disturbances += bits != old ? 1 : 0;
    }
    if (step.result_count() > 0) {
      step.result().set(lane, old, old_taint);
    }
  });
  note_poll(step, places);
}

}  // namespace cubist::sim
