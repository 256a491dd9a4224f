module;
#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

export module cubist.tile:ring;

import cubist.thread;
import :copy;
import :mma;
import :mma_token;
import :register_tile;
import :shared_tile;
import :team;

export namespace cubist {

struct RingOptions {
  int depth = 2;
  std::string name = "ring";

  /// Each slot is read by only one of a role's teams. They go in the order of their indices, and
  /// each `consume` or `acquire` is one turn.
  bool teams_take_turns = false;

  /// Each slot is filled by only one of a role's teams, in the order of their indices. The depth is
  /// a multiple of their number. Otherwise each team fills its part of every slot.
  bool teams_fill_in_turn = false;
};

/// The loads that fill one slot.
class SlotLoads {
 public:
  /// `to` is one of the slot's tiles, or a part of one.
  template <Scalar T>
  void load(const SharedTile<T>& to, const TensorTile<T>& from, Here here = {}) {
    const CallSite site{here};
    add(to.any(), from.any());
  }

  /// A bulk or tensor copy of your own, such as an im2col load. One thread runs `start`, which
  /// brings `bytes` to this block on the barrier that it is given.
  void load(int bytes, std::function<void(const MBarrier&)> start, Here here = {});

 private:
  friend class AnyRing;

  struct Load {
    detail::AnySharedTile to;
    detail::AnyTensorTile from;
  };

  void add(const detail::AnySharedTile& to, const detail::AnyTensorTile& from);
  void check_is_unconditional() const;

  std::vector<Load> loads_;
  std::vector<std::function<void(const MBarrier&)>> own_copies_;
  int own_bytes_ = 0;
  u32 block_ = detail::current_block();
};

/// What a `Ring` does that does not depend on its tiles' types.
class AnyRing {
 protected:
  using Tiles = std::vector<detail::AnySharedTile>;

  struct Taken {
    Tiles tiles;
    Value<u32> slot;
    int reads_before;
  };

  AnyRing(const RingOptions& options, const std::vector<std::pair<TileFormat, Multicast>>& tiles,
          Here here);

  void fill_slot(FunctionRef<void(SlotLoads&, const Tiles&)> describe) const;
  void note_whole_fill() const;

  /// The part of a slot's tile that this team fills with a tile of these extents.
  [[nodiscard]] detail::AnySharedTile share_of(const detail::AnySharedTile& tile, int rows,
                                               int columns) const;
  [[nodiscard]] Taken acquire_slot() const;
  [[nodiscard]] const Tiles& first_slot() const;
  void release_slot(const Value<u32>& slot, int reads_before) const;
  void consume_slots(const Value<i32>& count,
                     FunctionRef<void(const Value<i32>&, const Tiles&)> body) const;

 private:
  [[nodiscard]] Taken take_slot() const;

  struct State;
  std::shared_ptr<State> state_;
};

/// A queue of slots in shared memory, from the teams that load or compute tiles to the teams that
/// read them. It owns the barriers, counts their arrivals and bytes, and keeps each thread's place.
template <Scalar... T>
class Ring : public AnyRing, public detail::Handle<Ring<T...>> {
 public:
  Ring(const Ring&) = default;
  Ring(Ring&&) noexcept = default;
  using detail::Handle<Ring>::operator=;

  Ring(detail::ScopeAt s, const RingOptions& options, const TileSpec<T>&... tiles)
      : AnyRing(options, {{tiles.format, tiles.sharers}...}, s.here) {}

  Ring(detail::ScopeAt s, int depth, const TileSpec<T>&... tiles)
      : Ring(s, RingOptions{.depth = depth}, tiles...) {}

  /// Waits for a free slot, and starts loading one source into each of its tiles. Each goes by TMA
  /// if it can, and else by the team's threads.
  void load(const TensorTile<T>&... sources, Here here = {}) const {
    const auto load_all = [&](SlotLoads& slot, const SharedTile<T>&... tiles) {
      (slot.load(tiles, sources), ...);
    };
    note_whole_fill();
    fill(load_all, here);
  }

  /// Waits for a free slot, and writes one register tile into each of its tiles. If the role has
  /// several teams, their tiles lie one below the other, or else side by side.
  void store(const RegisterTile<T>&... sources, Here here = {}) const {
    const auto store_all = [&](SlotLoads& /*slot*/, const SharedTile<T>&... tiles) {
      (write_fragments(SharedTile<T>{share_of(tiles.any(), sources.rows(), sources.columns())},
                       sources),
       ...);
    };
    note_whole_fill();
    fill(store_all, here);
  }

  /// Fills a slot in any other way. `describe(loads, tiles...)` lists loads, which start when it
  /// returns, and may write to the tiles itself.
  template <class Describe>
  void fill(const Describe& describe, Here here = {}) const {
    const CallSite site{here};
    const auto describe_slot = [&](SlotLoads& loads, const Tiles& tiles) {
      const auto describe_each = [&](const auto&... each) { describe(loads, each...); };
      std::apply(describe_each, typed(tiles));
    };
    fill_slot(describe_slot);
  }

  /// Runs `body(tiles...)`, or `body(step, tiles...)`, on each of the next `count` slots. MMAs that
  /// the body leaves in flight overlap the next step, and all have ended on return.
  template <class Body>
  void consume(const Value<i32>& count, const Body& body, Here here = {}) const {
    const CallSite site{here};
    const auto consume_slot = [&](const Value<i32>& step, const Tiles& tiles) {
      const auto run_body = [&] {
        if constexpr (std::invocable<Body, SharedTile<T>...>) {
          std::apply(body, typed(tiles));
        } else {
          const auto with_step = [&](const auto&... each) { body(step, each...); };
          std::apply(with_step, typed(tiles));
        }
      };
      site.call_back(run_body);
    };
    consume_slots(count, consume_slot);
  }

  /// A full slot, for schedules that `consume` cannot express.
  class Slot : public detail::Handle<Slot> {
   public:
    Slot(const Slot&) = default;
    Slot(Slot&&) noexcept = default;
    using detail::Handle<Slot>::operator=;

    Slot(Ring ring, Taken taken) : ring_(std::move(ring)), taken_(std::move(taken)) {}

    template <std::size_t I = 0>
    [[nodiscard]] auto tile() const {
      return std::get<I>(typed(taken_.tiles));
    }

    [[nodiscard]] std::tuple<SharedTile<T>...> tiles() const { return typed(taken_.tiles); }

    /// Waits for the last product that reads it, and hands it back to the producer.
    void release(const MmaToken& product, Here here = {}) const {
      mma_wait(product, here);
      release(here);
    }

    /// Hands it back to the producer. Wait first for the MMAs that read it.
    void release(Here here = {}) const {
      const CallSite site{here};
      ring_.release_slot(taken_.slot, taken_.reads_before);
    }

   private:
    friend detail::Handle<Slot>;
    Slot& operator=(const Slot&) && = default;  // a temporary cannot be assigned to

    Ring ring_;
    Taken taken_;
  };

  [[nodiscard]] Slot acquire(Here here = {}) const {
    const CallSite site{here};
    return {*this, acquire_slot()};
  }

  /// A tile with the shape of each slot's `I`th, for `prefetch`.
  template <std::size_t I>
  [[nodiscard]] auto model() const {
    return std::get<I>(typed(first_slot()));
  }

 private:
  friend detail::Handle<Ring>;
  Ring& operator=(const Ring&) && = default;  // a temporary cannot be assigned to

  static std::tuple<SharedTile<T>...> typed(const Tiles& tiles) {
    auto next = tiles.begin();
    return {SharedTile<T>{*next++}...};
  }
};

}  // namespace cubist
