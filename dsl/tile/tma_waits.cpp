// A store by TMA completes some time after its copy returns. It is waited for before the next
// access to the same memory, and before any synchronisation that can lead another thread to such an
// access.
module;
#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;
import :tma_sites;

namespace cubist::detail {
namespace {

using ir::Opcode;

bool is_loop(const ir::Operation& operation) {
  return operation.opcode == Opcode::for_loop || operation.opcode == Opcode::loop;
}

/// Whether it can release earlier stores to other blocks, through a flag.
bool publishes(const ir::Operation& operation) {
  if (operation.opcode == Opcode::store) {
    return operation.get<ir::MemoryAccess>().order >= MemoryOrder::release;
  }
  const auto* atomic = std::get_if<ir::Atomic>(&operation.attributes);
  return atomic != nullptr ? atomic->access.order >= MemoryOrder::release
                           : operation.opcode == Opcode::fence;
}

/// Each i32 as a term plus a constant, where the same pure computation gives the same term.
class Sums {
 public:
  explicit Sums(const ir::Kernel& kernel) : kernel_(kernel) {
    ir::walk(kernel.body, [&](const ir::Operation& operation) { add(operation); });
  }

  /// `b - a`, if that is a constant.
  [[nodiscard]] std::optional<i64> distance(const AnyValue& a, const AnyValue& b) const {
    if (a.kind == AnyValue::Kind::from_plan || b.kind == AnyValue::Kind::from_plan) {
      return std::nullopt;
    }
    const Sum from = sum_of(a);
    const Sum to = sum_of(b);
    return from.first == to.first ? std::optional{to.second - from.second} : std::nullopt;
  }

 private:
  using Sum = std::pair<std::size_t, i64>;  ///< term 0 is zero

  [[nodiscard]] Sum sum_of(const AnyValue& value) const {
    return value.kind == AnyValue::Kind::constant ? Sum{0, static_cast<i32>(value.payload)}
                                                  : sum_of(static_cast<ir::ValueId>(value.payload));
  }

  [[nodiscard]] Sum sum_of(ir::ValueId id) const {
    if (kernel_[id].constant && kernel_[id].type == DType::i32) {
      return {0, static_cast<i32>(*kernel_[id].constant)};
    }
    const auto found = sums_.find(id);
    return found != sums_.end() ? found->second : Sum{ir::index(id) + 1, 0};
  }

  void add(const ir::Operation& operation) {
    if (ir::effect_of(operation) != ir::Effect::pure || operation.results.size() != 1 ||
        operation.attributes.index() != 0 || kernel_[operation.results[0]].type != DType::i32) {
      return;
    }
    std::vector<Sum> operands;
    operands.reserve(operation.operands.size());
    for (const ir::ValueId id : operation.operands) {
      operands.push_back(sum_of(id));
    }
    const ir::ValueId result = operation.results[0];
    i64 constant = 0;
    if (operation.opcode == Opcode::add || operation.opcode == Opcode::multiply) {
      std::ranges::sort(operands);
    }
    if (operation.opcode == Opcode::add) {
      constant = std::exchange(operands[0].second, 0) + std::exchange(operands[1].second, 0);
    } else if (operation.opcode == Opcode::multiply && operands[0].first == 0) {
      constant = operands[0].second * std::exchange(operands[1].second, 0);
    }
    const std::size_t term =
        operation.opcode == Opcode::add && operands[0].first == 0
            ? operands[1].first
            : terms_.try_emplace({operation.opcode, operands}, ir::index(result) + 1).first->second;
    sums_.try_emplace(result, term, static_cast<i32>(constant));
  }

  const ir::Kernel& kernel_;
  std::map<ir::ValueId, Sum> sums_;
  std::map<std::pair<Opcode, std::vector<Sum>>, std::size_t> terms_;
};

/// What a statement does, with all that is nested in it.
struct Deeds {
  std::set<Memory> accesses;
  std::vector<const StoreSite*> stores;
  bool meets = false;    ///< threads that all go on from the same place
  bool signals = false;  ///< to threads that may be anywhere
  bool passes_slots = false;
  bool leaves = false;  ///< so that some lanes may miss what follows
  std::size_t size = 0;
};

/// What the whole kernel does to one memory. Positions count operations in the order of the text.
struct Uses {
  bool is_read = false;
  std::size_t last = 0;

  /// The role of each access, with its position or that of the outermost loop around it.
  std::set<std::pair<int, std::size_t>> places;
};

class Waits {
 public:
  Waits(const Recording& recording, const TmaSites& sites, const Origins& origins)
      : kernel_(recording.kernel), sites_(sites), origins_(origins) {
    for (const auto& [condition, site] : sites.stores) {
      team_sizes_.insert(site.team_size);
      uses_[site.memory];
    }
    for (const ir::Operation& outermost : kernel_.body) {
      for (const ir::Region& region : outermost.regions) {
        ir::walk(region, [&](const ir::Operation& operation) {
          cluster_meets_apart_ |= operation.opcode == Opcode::cluster_arrive;
        });
      }
    }
  }

  void insert() {
    survey(kernel_.body, 0, std::nullopt);
    position_ = 0;
    Pending pending;
    order(kernel_.body, pending, std::nullopt);
  }

 private:
  /// Stores in flight. One from an earlier iteration of a loop may have gone anywhere.
  struct Pending {
    std::set<const StoreSite*> of_this_trip;
    std::set<const StoreSite*> earlier;

    void join(const Pending& other) {
      of_this_trip.insert(other.of_this_trip.begin(), other.of_this_trip.end());
      earlier.insert(other.earlier.begin(), other.earlier.end());
    }
  };

  void note(const ir::Operation& operation, Deeds& deeds) const {
    if (const auto access = origins_.access_of(operation)) {
      deeds.accesses.insert(access->memory);
    }
    const std::vector<ir::ValueId>& operands = operation.operands;
    switch (operation.opcode) {
      case Opcode::barrier_sync: {
        const u64 threads =
            operands.size() == 1 ? kernel_.block_size : kernel_[operands[1]].constant.value_or(0);
        const bool is_team = team_sizes_ == std::set{static_cast<int>(threads)};
        (is_team ? deeds.meets : deeds.signals) = true;
        break;
      }
      case Opcode::cluster_arrive:
        (cluster_meets_apart_ ? deeds.signals : deeds.meets) = true;
        break;
      case Opcode::mbarrier_arrive:
      case Opcode::mbarrier_arrive_expect:
        (origins_.is_ring(operands.front()) ? deeds.passes_slots : deeds.signals) = true;
        break;
      case Opcode::barrier_arrive:
        deeds.signals = true;
        break;
      case Opcode::inline_ptx:
        deeds.signals |= operation.get<ir::InlinePtx>().has_effects;
        break;
      case Opcode::continue_loop:
      case Opcode::exit:
        deeds.leaves = true;
        break;
      default:
        deeds.signals |= publishes(operation);
        break;
    }
  }

  [[nodiscard]] Deeds deeds_of(const ir::Operation& statement) const {
    Deeds deeds;
    const auto visit = [&](const ir::Operation& operation) {
      ++deeds.size;
      note(operation, deeds);
      if (const StoreSite* site = sites_.store_at(operation)) {
        deeds.stores.push_back(site);
      }
    };
    visit(statement);
    for (const ir::Region& region : statement.regions) {
      ir::walk(region, visit);
    }
    return deeds;
  }

  void survey(const ir::Region& region, int outer_role, std::optional<std::size_t> place) {
    for (const ir::Operation& operation : region) {
      const int role = operation.role != 0 ? operation.role : outer_role;
      ++position_;
      Deeds deeds;
      note(operation, deeds);
      has_flags_ |= publishes(operation);
      last_signal_ = deeds.signals ? position_ : last_signal_;
      last_slot_ = deeds.passes_slots ? position_ : last_slot_;
      if (const auto access = origins_.access_of(operation)) {
        for (auto& [memory, uses] : uses_) {
          if (access->memory == memory || access->memory == Memory::unknown) {
            uses.is_read |= access->reads;
            uses.last = position_;
            uses.places.emplace(role, place.value_or(position_));
          }
        }
      }
      const bool is_place = is_loop(operation) || sites_.store_at(operation) != nullptr;
      const auto inner_place = !place && is_place ? std::optional{position_} : place;
      for (const ir::Region& nested : operation.regions) {
        survey(nested, role, inner_place);
      }
    }
  }

  /// Whether a statement needs the store complete. What lies from `reach` on can follow it.
  [[nodiscard]] bool needs(const Deeds& deeds, const StoreSite& store, std::size_t reach,
                           bool is_of_this_trip) const {
    // A ring hands over its slots, and does not order the stores of one role's loop among
    // themselves.
    const Uses& uses = uses_.at(store.memory);
    const bool slots_order = has_flags_ || uses.is_read || uses.places.size() > 1;
    if (deeds.accesses.contains(store.memory) || deeds.accesses.contains(Memory::unknown) ||
        deeds.signals || (deeds.passes_slots && slots_order)) {
      return true;
    }
    return (deeds.meets || (deeds.leaves && is_of_this_trip)) &&
           std::max({uses.last, last_signal_, slots_order ? last_slot_ : 0}) >= reach;
  }

  [[nodiscard]] bool lie_apart(const StoreSite& a, const StoreSite& b) const {
    return sums_ && std::ranges::any_of(a.spans, [&](const auto& entry) {
             const auto other = b.spans.find(entry.first);
             const auto distance = other == b.spans.end()
                                       ? std::nullopt
                                       : sums_->distance(entry.second.first, other->second.first);
             return distance &&
                    (*distance >= entry.second.count || -*distance >= other->second.count);
           });
  }

  [[nodiscard]] bool must_wait(const Pending& pending, const ir::Operation& statement,
                               const Deeds& deeds, std::size_t reach) const {
    // Keeps the comparisons linear in the number of stores.
    constexpr std::size_t most_pending = 64;
    const StoreSite* next = sites_.store_at(statement);
    const auto delays_next = [&](const StoreSite* store) {
      if (next == nullptr) {
        return needs(deeds, *store, reach, true);
      }
      return store->memory == next->memory && !lie_apart(*store, *next);
    };
    return pending.of_this_trip.size() + pending.earlier.size() > most_pending ||
           std::ranges::any_of(pending.of_this_trip, delays_next) ||
           std::ranges::any_of(pending.earlier, [&](const StoreSite* store) {
             return needs(deeds, *store, reach, false);
           });
  }

  static void expect(std::set<const StoreSite*>& pending, const Deeds& deeds) {
    for (const StoreSite* store : deeds.stores) {
      if (!store->is_final) {
        pending.insert(store);
      }
    }
  }

  void wait_before(ir::Operation& statement, ir::Region& before) const {
    if (sites_.store_at(statement) != nullptr) {
      // A store that begins by waiting for all its staging can wait for the writes there.
      ir::Region& store = statement.regions.front();
      const auto own = std::ranges::find(store, Opcode::bulk_wait, &ir::Operation::opcode);
      if (own != store.end() && own->get<ir::GroupWait>().pending == 0) {
        own->attributes = ir::GroupWait{};
        return;
      }
    }
    before.push_back({.opcode = Opcode::bulk_wait,
                      .attributes = ir::GroupWait{},
                      .location = statement.location});
    before.push_back({.opcode = Opcode::warp_sync, .location = statement.location});
  }

  /// Waits go only where whole warps run: in the regions around a store, which its team runs.
  void order(ir::Region& region, Pending& pending, std::optional<std::size_t> loop) {
    ir::Region ordered;
    for (ir::Operation& statement : region) {
      const std::size_t position = ++position_;
      const Deeds deeds = deeds_of(statement);
      if (deeds.stores.empty() || sites_.store_at(statement) != nullptr) {
        if (must_wait(pending, statement, deeds, loop.value_or(position))) {
          wait_before(statement, ordered);
          pending = {};
        }
        expect(pending.of_this_trip, deeds);
        position_ += deeds.size - 1;
      } else if (is_loop(statement)) {
        expect(pending.earlier, deeds);
        Pending inside = pending;
        order(statement.regions.front(), inside, loop.value_or(position));
      } else {
        Pending otherwise = pending;
        order(statement.regions.front(), pending, loop);
        order(statement.regions.back(), otherwise, loop);
        pending.join(otherwise);
      }
      ordered.push_back(std::move(statement));
    }
    region = std::move(ordered);
  }

  ir::Kernel& kernel_;
  const TmaSites& sites_;
  const Origins& origins_;
  std::optional<Sums> sums_ =
      sites_.stores.size() > 1 ? std::optional<Sums>{std::in_place, kernel_} : std::nullopt;
  std::set<int> team_sizes_;
  bool cluster_meets_apart_ = false;
  bool has_flags_ = false;
  std::map<Memory, Uses> uses_;
  std::size_t last_signal_ = 0;
  std::size_t last_slot_ = 0;
  std::size_t position_ = 0;
};

/// Staging must outlast the stores that read it, wherever their threads end.
void wait_before_exits(ir::Region& region, bool ends_the_kernel, ir::LocationId store) {
  for (ir::Operation& operation : region) {
    for (ir::Region& nested : operation.regions) {
      wait_before_exits(nested, false, store);
    }
  }
  const auto exit = std::ranges::find(region, Opcode::exit, &ir::Operation::opcode);
  if (exit != region.end() || ends_the_kernel) {
    region.insert(exit, {.opcode = Opcode::bulk_wait,
                         .attributes = ir::GroupWait{.reads_only = true},
                         .location = store});
  }
}

}  // namespace

void insert_waits(const Recording& recording, const TmaSites& sites, const Origins& origins) {
  if (sites.stores.empty()) {
    return;
  }
  Waits{recording, sites, origins}.insert();
  const auto staged = std::ranges::find_if(
      sites.stores, [](const auto& entry) { return entry.second.staging.has_value(); });
  if (staged != sites.stores.end()) {
    wait_before_exits(recording.kernel.body, true,
                      recording.kernel.remarks[staged->second.first_remark].location);
  }
}

}  // namespace cubist::detail
