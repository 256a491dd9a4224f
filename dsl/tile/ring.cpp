module;
#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.tile;

import :activity;
import :ring_cursor;
import :state;
import :transfer;

namespace cubist {
namespace {

using detail::AnySharedTile;
using detail::Cursor;
using detail::Path;
using detail::Turns;

constexpr const char* slot_advice =
    "take every slot that is loaded, and use it only inside consume(), or between acquire() and "
    "release(); before release(), call mma_wait() for the MMAs that read it; never write to a "
    "multicast() tile";
constexpr const char* barrier_advice =
    "have each consumer take as many slots as the producer loads, and all its threads release() "
    "each slot from acquire(), once; with multicast(), the cluster's blocks must all load as many, "
    "and no thread may return early";

/// The copy mechanisms that a slot's loads use. Each has its own arrivals on the slot's barrier.
struct Means {
  bool tma = false;
  bool cp_async = false;
  bool stores = false;    ///< of a load, element by element
  bool computed = false;  ///< the caller's own writes

  [[nodiscard]] bool loads_by_threads() const { return cp_async || stores; }
  [[nodiscard]] int arrivals(const Team& team) const {
    return (tma ? 1 : 0) + (cp_async ? team.size() : 0) + (stores || computed ? team.size() : 0);
  }
  friend bool operator==(const Means&, const Means&) = default;
};

/// A role that fills the ring.
struct Producer {
  const detail::RoleState* role;
  Means means;
};

Multicast settled(Multicast sharers, int cluster_size) {
  sharers.blocks = sharers.blocks == 0 ? cluster_size : sharers.blocks;
  if (sharers.blocks < 1 || sharers.rank_step < 1 ||
      cluster_size % (sharers.blocks * sharers.rank_step) != 0) {
    refuse("a multicast to ", sharers.blocks, " blocks, ", sharers.rank_step,
           " ranks apart, does not divide a cluster of ", cluster_size,
           "; set the cluster's size before making the ring");
  }
  return sharers;
}

/// Whether block `other` loads into the slots of block `rank`; and so, the other way round.
template <class I>
auto shares_tiles(const std::vector<AnySharedTile>& tiles, const I& rank, const I& other) {
  auto shares = rank == other;
  for (const AnySharedTile& tile : tiles) {
    const int step = tile.sharers.rank_step;
    const int span = step * tile.sharers.blocks;
    if (tile.sharers.blocks > 1) {
      const auto same_span = rank / span == other / span;
      const auto same_place = rank % step == other % step;
      shares = shares | (same_span & same_place);
    }
  }
  return shares;
}

}  // namespace

struct AnyRing::State {
  RingOptions options;
  MBarriers full;
  MBarriers empty;
  Cursor filling;
  Cursor reading;
  Tiles first_slot;
  int releases_to = 0;  ///< the blocks that load into a slot, which its release must signal

  std::vector<Producer> producers;
  bool is_filled_whole = false;     ///< by a call that leaves nothing of a slot to another role
  bool has_unfenced_reads = false;  ///< that count on every write to be fenced by its writer
  std::vector<const detail::RoleState*> consumers;
  std::optional<Turns> turns;

  [[nodiscard]] Tiles tiles_in(const Value<u32>& slot) const {
    Tiles tiles;
    for (const AnySharedTile& tile : first_slot) {
      tiles.push_back(tile.copy_number(cast<i32>(slot)));
    }
    return tiles;
  }

  /// Of the current role: how many teams fill each slot, and how many slots one round fills.
  [[nodiscard]] int teams_for_each_slot() const {
    return options.teams_fill_in_turn ? 1 : current_team().count;
  }
  [[nodiscard]] int slots_for_each_round() const {
    return options.teams_fill_in_turn ? current_team().count : 1;
  }

  [[noreturn]] void refuse_whole_tile() const {
    refuse("each of this role's ", current_team().count, " teams would fill a whole tile of ",
           options.name,
           "; give each team its share of the rows or columns, or give each its own slots with "
           "teams_fill_in_turn");
  }

  void check_new_producer(const Means& used) const {
    if (options.depth % slots_for_each_round() != 0) {
      refuse(slots_for_each_round(), " teams fill ", options.name,
             " in turn, so its depth must be a multiple of that, not ", options.depth);
    }
    if (has_unfenced_reads && used.loads_by_threads()) {
      refuse("this role's threads load into ", options.name,
             " after its readers were expanded; in roles(), list it before them");
    }
  }

  void enrol_producer(const Means& used) {
    const detail::RoleState* role = &detail::current_role();
    const auto known = std::ranges::find(producers, role, &Producer::role);
    if (known == producers.end()) {
      check_new_producer(used);
      producers.push_back({.role = role, .means = used});
      full.add_arrivals(used.arrivals(current_team()) * teams_for_each_slot());
    } else if (known->means != used) {
      refuse("the slots of ", options.name,
             " are filled by different paths at different places (TMA, cp.async, elements or "
             "your own stores), which one barrier cannot count; give the loads the same "
             "alignment, or their own rings");
    }
    const auto is_block = [](const Producer& producer) { return !producer.role->team; };
    if (producers.size() > 1 && (is_filled_whole || options.teams_fill_in_turn ||
                                 std::ranges::any_of(producers, is_block))) {
      refuse(options.name,
             " is filled by more than one role; give each its own ring, or have each fill() its "
             "part of every slot");
    }
  }

  /// One lane arrives for the whole warp, on each block's barrier. The arrival has block scope,
  /// which is cheap, so the warp's reads must be known to have ended: by a wgmma wait, or a proxy
  /// fence and a barrier.
  void announce_free(const Value<u32>& slot) const {
    Scope& s = Scope::current();
    const Value<i32> lane = s.lane();
    const bool tells_some = releases_to > 1 && releases_to < s.cluster_size();
    s.if_(tells_some ? shares_tiles(first_slot, s.cluster_rank(), lane) : lane < releases_to, [&] {
      const MBarrier barrier = empty[slot];
      (releases_to > 1 ? barrier.on_peer(lane) : barrier).arrive();
    });
  }

  void enrol_consumer() {
    if (std::ranges::find(consumers, &detail::current_role()) == consumers.end()) {
      consumers.push_back(&detail::current_role());
      const Team team = current_team();
      empty.add_arrivals(team.warps * (options.teams_take_turns ? 1 : team.count) * releases_to);
      if (options.teams_take_turns && consumers.size() > 1) {
        refuse("the teams that take turns at ", options.name, " must be of one role");
      }
      if (options.teams_take_turns && team.count > 1) {
        turns.emplace(options.name, team);
        detail::advise(options.name + " turns", barrier_advice);
      }
    }
  }

  void begin_turn(const Value<i32>& count) {
    enrol_consumer();
    if (turns) {
      turns->take(reading, count);
    }
  }

  void end_turn(const Value<bool>& now) const {
    if (turns) {
      Scope::current().if_(now, [&] { turns->pass(); });
    }
  }
};

void SlotLoads::check_is_unconditional() const {
  if (detail::current_block() != block_) {
    refuse(
        "a slot's loads are counted at expansion, so none can be inside a staged branch or loop; "
        "use a C++ loop, and a position out of range to load zeros");
  }
}

void SlotLoads::add(const AnySharedTile& to, const detail::AnyTensorTile& from) {
  check_is_unconditional();
  detail::promise_same_in_team(from);
  loads_.push_back({.to = to, .from = from.facing(to.rows(), to.columns())});
}

void SlotLoads::load(int bytes, std::function<void(const MBarrier&)> start, Here here) {
  const CallSite site{here};
  check_is_unconditional();
  own_bytes_ += bytes;
  own_copies_.push_back(std::move(start));
}

AnyRing::AnyRing(const RingOptions& options,
                 const std::vector<std::pair<TileFormat, Multicast>>& tiles, Here here) {
  const CallSite site{here};
  Scope& s = Scope::current();
  if (options.depth < 1) {
    refuse("a ring has at least one slot, not ", options.depth);
  }
  state_ = std::make_shared<State>(
      State{.options = options,
            .full = s.mbarriers(options.name + " full", options.depth, 0).unchecked(),
            .empty = s.mbarriers(options.name + " empty", options.depth, 0).unchecked(),
            .filling = {"fill_slot", "fill_parity", 1, options.depth},
            .reading = {"read_slot", "read_parity", 0, options.depth}});
  for (const auto& [format, sharers] : tiles) {
    const std::string name = detail::concat(options.name, " tile ", state_->first_slot.size());
    AnySharedTile& tile =
        state_->first_slot.emplace_back(AnySharedTile::allocate(name, format, options.depth));
    tile.sharers = settled(sharers, s.cluster_size());
    detail::advise(name, slot_advice);
  }
  detail::advise(options.name + " full", barrier_advice);
  detail::advise(options.name + " empty", barrier_advice);
  for (int other = 0; other < s.cluster_size(); ++other) {
    state_->releases_to += shares_tiles(state_->first_slot, 0, other) ? 1 : 0;
  }
  if (state_->releases_to > 1) {
    // A block must outlive its peers' arrivals on its barriers.
    detail::at_exit([&s] { s.sync_cluster(); });
  }
}

AnySharedTile AnyRing::share_of(const AnySharedTile& tile, int rows, int columns) const {
  const int teams = state_->teams_for_each_slot();
  if (teams == 1) {
    return tile;
  }
  if (rows * teams == tile.rows()) {
    return tile.part_of_rows(current_team().index * rows, rows);
  }
  if (columns * teams != tile.columns()) {
    state_->refuse_whole_tile();
  }
  return tile.part_of_columns(current_team().index * columns, columns);
}

void AnyRing::note_whole_fill() const {
  state_->is_filled_whole = true;
}

void AnyRing::fill_slot(FunctionRef<void(SlotLoads&, const Tiles&)> describe) const {
  Scope& s = Scope::current();
  State& ring = *state_;
  detail::promise_whole_team();
  const int round = ring.slots_for_each_round();
  const Value<u32> slot =
      round == 1 ? ring.filling.slot() : ring.filling.slot() + cast<u32>(current_team().index);
  const auto wait_until_free = [&] { ring.empty[slot].wait(ring.filling.parity()); };

  // Listing loads needs no free slot, but writing to it does.
  const detail::Mark start = detail::Mark::here();
  const int writes_before = detail::activity().shared_writes;
  SlotLoads list;
  describe(list, ring.tiles_in(slot));
  const bool computed = detail::activity().shared_writes != writes_before;

  std::vector<std::pair<detail::Window, Path>> sources;
  Means means{.tma = !list.own_copies_.empty(), .computed = computed};
  int tma_bytes = list.own_bytes_;
  for (const auto& [to, from] : list.loads_) {
    if (to.is_whole() && ring.teams_for_each_slot() > 1) {
      ring.refuse_whole_tile();
    }
    const detail::Window window{from, to.storage.column_major};
    const Path path = sources.emplace_back(window, path_between(to, window, false)).second;
    if (to.sharers.blocks > 1 && path != Path::tma) {
      refuse(
          "a tile that is multicast must come by TMA, which this tile of ", from.tensor.name,
          " cannot; declare the tensor TmaIn and take its rows as they lie, or drop multicast()");
    }
    detail::remark(detail::concat("load from ", from.tensor.name, " into ", ring.options.name, ": ",
                                  describe_path(to, window, false)));
    means.tma |= path == Path::tma;
    means.cp_async |= path == Path::vectors;
    means.stores |= path == Path::elements;
    tma_bytes += path == Path::tma ? to.outer * to.inner * to.element_bytes() : 0;
  }
  if (means == Means{}) {
    refuse("nothing is loaded or stored into this slot of ", ring.options.name);
  }
  ring.enrol_producer(means);

  const MBarrier full = ring.full[slot];
  if (computed) {
    start.record(wait_until_free);
  } else {
    s.if_(means.loads_by_threads() ? Value<bool>{true} : current_team().warp == 0, wait_until_free);
  }
  if (means.tma) {
    in_leader([&] {
      full.arrive_and_expect(tma_bytes);
      for (const auto& start : list.own_copies_) {
        start(full);
      }
      for (std::size_t i = 0; i < sources.size(); ++i) {
        if (sources[i].second == Path::tma) {
          start_tma_load(list.loads_[i].to, sources[i].first, full);
        }
      }
    });
  }
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].second != Path::tma) {
      load_by_threads(list.loads_[i].to, sources[i].first, sources[i].second);
    }
  }
  if (means.cp_async) {
    full.arrive_after_copies();
  }
  if (computed) {
    proxy_fence();
  }
  if (means.stores || computed) {
    full.arrive();
  }
  ring.filling.advance(round);
}

AnyRing::Taken AnyRing::take_slot() const {
  State& ring = *state_;
  detail::promise_whole_team();
  const Value<u32> slot = ring.reading.slot();
  ring.full[slot].wait(ring.reading.parity());
  const auto by_threads = [](const Producer& each) { return each.means.loads_by_threads(); };
  if (ring.producers.empty() || std::ranges::any_of(ring.producers, by_threads)) {
    proxy_fence();
  } else {
    ring.has_unfenced_reads = true;
  }
  ring.reading.advance();
  return {
      .tiles = ring.tiles_in(slot), .slot = slot, .reads_before = detail::activity().shared_reads};
}

AnyRing::Taken AnyRing::acquire_slot() const {
  state_->begin_turn(1);
  Taken taken = take_slot();
  state_->end_turn(true);
  return taken;
}

const AnyRing::Tiles& AnyRing::first_slot() const {
  return state_->first_slot;
}

void AnyRing::release_slot(const Value<u32>& slot, int reads_before) const {
  if (detail::activity().shared_reads != reads_before) {
    proxy_fence();
  }
  Scope::current().sync_warp();
  state_->announce_free(slot);
}

void AnyRing::consume_slots(const Value<i32>& count,
                            FunctionRef<void(const Value<i32>&, const Tiles&)> body) const {
  Scope& s = Scope::current();
  State& ring = *state_;
  ring.begin_turn(count);
  const detail::Counts before = detail::activity();
  // If only wgmma read the slot, any lane that has waited for it can arrive for the warp.
  const auto release_after_wait = [&](const Value<u32>& slot) {
    if (detail::activity().shared_reads == before.shared_reads) {
      ring.announce_free(slot);
    } else {
      release_slot(slot, before.shared_reads);
    }
  };
  bool overlaps = false;
  for (const auto step : s.range(count)) {
    detail::forbid_jumps("the ring's slot would never be released; put the rest in an s.if_()");
    const Value<u32> previous = ring.reading.previous_slot();
    const Taken taken = take_slot();
    // Before the last MMAs, so that the next team's follow them without a gap.
    ring.end_turn(step == count - 1);
    body(step.named("step"), taken.tiles);

    const detail::Counts after = detail::activity();
    const int groups = after.mma_groups - before.mma_groups;
    // A group in a branch may not exist, and a wait there may not run.
    const bool is_straight = detail::activity().certain_groups_after(before.mma_groups) == groups;
    const int in_flight =
        is_straight ? std::min(groups, after.mma_groups - after.finished_mma_groups) : groups;
    // The next step would overwrite register operands.
    overlaps = in_flight > 0 && ring.options.depth > 1 && is_straight &&
               after.mmas_from_registers == before.mmas_from_registers;
    if (in_flight > 0) {
      wgmma_wait(overlaps ? in_flight : 0);
    }
    if (overlaps) {
      s.if_(step > 0, [&] { release_after_wait(previous); });
    } else if (in_flight > 0) {
      release_after_wait(taken.slot);
    } else {
      release_slot(taken.slot, before.shared_reads);
    }
  }
  ring.end_turn(count <= 0);
  if (overlaps) {
    wgmma_wait();
    s.if_(count > 0, [&] { release_after_wait(ring.reading.previous_slot()); });
  }
}

}  // namespace cubist
