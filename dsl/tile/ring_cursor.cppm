// Where each thread is in a ring, and how teams hand that place on.
module;
#include <string>
#include <vector>

module cubist.tile:ring_cursor;

import cubist.thread;
import :state;
import :team;

namespace cubist::detail {

/// A thread's place in the ring: a slot, and the parity of the phase to wait for there.
class Cursor {
 public:
  Cursor(const char* slot_name, const char* parity_name, u32 parity, int depth)
      : slot_(kernel_counter(slot_name, 0)),
        parity_(kernel_counter(parity_name, parity)),
        depth_(depth) {}

  [[nodiscard]] Value<u32> slot() const { return read(slot_); }
  [[nodiscard]] Value<u32> parity() const { return read(parity_); }
  [[nodiscard]] Value<u32> previous_slot() const {
    return select(slot() == 0, depth_ - 1, slot() - 1);
  }

  /// `count` divides the depth, and is the same each time.
  void advance(int count = 1) const {
    const Value<u32> next = slot() + count;
    const Value<bool> wraps = next == depth_;
    slot_.write(select(wraps, 0, next).bundle());
    parity_.write((parity() ^ cast<u32>(wraps)).bundle());
  }

  /// Where it will be after `count` more slots, in one word.
  [[nodiscard]] Value<u32> place_after(const Value<u32>& count) const {
    const Value<u32> lap = parity() * depth_;
    const Value<u32> place = lap + slot();
    return (place + count) % (2 * depth_);
  }

  void move_to(const Value<u32>& place) const {
    slot_.write((place % depth_).bundle());
    parity_.write((place / depth_).bundle());
  }

 private:
  AnyVariable slot_;
  AnyVariable parity_;
  int depth_;
};

/// Hands the reading of a ring from team to team. A barrier has one phase of history, so a team
/// may wait for a slot only once every earlier one is known to have been filled.
class Turns {
 public:
  Turns(const std::string& name, const Team& team)
      : ready_(Scope::current().mbarriers(name + " turns", team.count, team.warps).unchecked()),
        places_(Scope::current().aligned_shared<u32>(name + " places", 4, team.count).unchecked()),
        taken_(kernel_counter("turns_taken", 0)) {}

  /// Waits for this team's turn of `count` slots, and moves `cursor` to the first.
  void take(const Cursor& cursor, const Value<i32>& count) const {
    Scope& s = Scope::current();
    const Team team = current_team();
    const Value<u32> taken = read(taken_);
    const Value<u32> handovers = taken + cast<u32>(team.index != 0);
    s.if_(handovers > 0, [&] {
      ready_[team.index].wait((handovers - 1) & 1);
      // The shuffle keeps the slot's address in uniform registers.
      cursor.move_to(shuffle(places_(team.index), 0));
    });
    taken_.write((taken + 1).bundle());
    const Value<u32> end = cursor.place_after(cast<u32>(max(count, 0)));
    s.if_(team.thread == 0, [&] { places_(next(team)) = end; });
  }

  void pass() const {
    Scope& s = Scope::current();
    s.sync_warp();
    s.if_(s.lane() == 0, [&] { ready_[next(current_team())].arrive(); });
  }

 private:
  static Value<i32> next(const Team& team) { return (team.index + 1) % team.count; }

  MBarriers ready_;
  InOut<u32> places_;
  AnyVariable taken_;
};

}  // namespace cubist::detail
