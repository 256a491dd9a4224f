module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;
import :state;
import :tma_sites;

namespace cubist::detail {
namespace {

using ir::Opcode;

/// Replaces each branch for which `choose` has an answer by its `then` or its `else`.
void splice(ir::Region& region, FunctionRef<std::optional<bool>(ir::ValueId)> choose) {
  ir::Region kept;
  kept.reserve(region.size());
  for (ir::Operation& operation : region) {
    for (ir::Region& nested : operation.regions) {
      splice(nested, choose);
    }
    const auto taken =
        operation.opcode == Opcode::branch ? choose(operation.operands.front()) : std::nullopt;
    if (taken) {
      for (ir::Operation& nested : operation.regions[*taken ? 0 : 1]) {
        kept.emplace_back(std::move(nested)).role = operation.role;
      }
    } else {
      kept.push_back(std::move(operation));
    }
  }
  region = std::move(kept);
}

class Settlement {
 public:
  explicit Settlement(TmaSites& sites)
      : recording_(recording()), kernel_(recording_.kernel), sites_(sites), origins_(recording_) {}

  void run() {
    fit_staging();
    keep_atomics_in_one_proxy();
    for (const auto& [condition, site] : sites_.stores) {
      drop_remarks(site.middle_remark, site.end_remark);
    }
    ir::walk(kernel_.body, [&](ir::Operation& operation) {
      if (sites_.store_at(operation) != nullptr) {
        operation.regions.back().clear();
      }
    });
    insert_waits(recording_, sites_, origins_);
    settle_branches();
    drop_unused();
    std::erase_if(kernel_.remarks, [](const ir::Remark& remark) { return remark.text.empty(); });
  }

 private:
  /// The memories that threads access in this way, where no store by TMA stands in for them.
  void find(const ir::Region& region, bool GlobalAccess::* way, std::set<Memory>& found) const {
    for (const ir::Operation& operation : region) {
      const auto access = origins_.access_of(operation);
      if (access && access->by_thread && (*access).*way) {
        found.insert(access->memory);
      }
      for (std::size_t i = 0; sites_.store_at(operation) == nullptr && i < operation.regions.size();
           ++i) {
        find(operation.regions[i], way, found);
      }
    }
  }

  [[nodiscard]] std::set<Memory> find(bool GlobalAccess::* way) const {
    std::set<Memory> found;
    find(kernel_.body, way, found);
    return found;
  }

  static bool holds(const std::set<Memory>& memories, Memory memory) {
    return memories.contains(memory) || memories.contains(Memory::unknown);
  }

  void drop_remarks(std::size_t first, std::size_t end) {
    for (std::size_t i = first; i < end; ++i) {
      kernel_.remarks[i].text.clear();
    }
  }

  void leave_to_threads(FunctionRef<bool(const StoreSite&)> is_affected, const std::string& why) {
    std::set<ir::ValueId> left;
    std::erase_if(sites_.stores, [&](const auto& entry) {
      const StoreSite& site = entry.second;
      if (!is_affected(site)) {
        return false;
      }
      drop_remarks(site.first_remark, site.middle_remark);
      kernel_.remarks[site.end_remark - 1].text += "; not by TMA, as " + why;
      return left.insert(entry.first).second;
    });
    splice(kernel_.body, [&](ir::ValueId condition) {
      return left.contains(condition) ? std::optional{false} : std::nullopt;
    });
  }

  /// Gives up one role's staging after another, until the blocks that an SM must hold fit in it.
  void fit_staging() {
    constexpr int reserved_bytes = 1024;
    const int room =
        (recording_.program.target.shared_bytes + reserved_bytes) / kernel_.blocks_per_sm -
        reserved_bytes;
    for (const auto& [condition, site] : sites_.stores) {
      if (site.staging) {
        stagings_.insert(*site.staging);
      }
    }
    for (auto id = stagings_.rbegin(); id != stagings_.rend() && place_shared_buffers() > room;
         ++id) {
      const int bytes = std::exchange(kernel_.shared_buffers[ir::index(*id)].bytes, 0);
      leave_to_threads([&](const StoreSite& site) { return site.staging == *id; },
                       concat(bytes,
                              " bytes of staging do not fit in shared memory; lend it "
                              "a tile with {.staging = tile}"));
    }
  }

  /// TMA's reductions are atomic only among themselves.
  void keep_atomics_in_one_proxy() {
    const std::set<Memory> atomic = find(&GlobalAccess::is_atomic);
    leave_to_threads(
        [&](const StoreSite& site) { return site.reduces && holds(atomic, site.memory); },
        "threads apply atomics to the same tensor, which are not atomic with TMA's");
  }

  void settle_branches() {
    const std::set<Memory> read = find(&GlobalAccess::reads);
    const std::set<Memory> written = find(&GlobalAccess::writes);
    splice(kernel_.body, [&](ir::ValueId condition) -> std::optional<bool> {
      if (const auto found = sites_.fences.find(condition); found != sites_.fences.end()) {
        const auto [memory, before_store] = found->second;
        return holds(written, memory) || (before_store && holds(read, memory));
      }
      return sites_.stores.contains(condition) ? std::optional{true} : std::nullopt;
    });
  }

  /// What only the stores that were left to threads needed: staging, and tensor maps.
  void drop_unused() {
    for (const auto& [condition, site] : sites_.stores) {
      if (site.staging) {
        stagings_.erase(*site.staging);
      }
    }
    std::set<int> maps;
    ir::walk(kernel_.body, [&](const ir::Operation& operation) {
      const auto* copy = std::get_if<ir::TensorCopy>(&operation.attributes);
      if (copy != nullptr && operation.opcode != Opcode::tensor_map_prefetch) {
        maps.insert(copy->map);
      }
    });
    const auto is_unused = [&](const ir::Operation& operation) {
      if (operation.opcode == Opcode::shared_address) {
        return stagings_.contains(operation.get<ir::SharedBufferId>());
      }
      return operation.opcode == Opcode::tensor_map_prefetch &&
             !maps.contains(operation.get<ir::TensorCopy>().map);
    };
    std::erase_if(kernel_.body, is_unused);
    ir::walk(kernel_.body, [&](ir::Operation& operation) {
      for (ir::Region& region : operation.regions) {
        std::erase_if(region, is_unused);
      }
      if (auto* id = std::get_if<ir::SharedBufferId>(&operation.attributes)) {
        const auto earlier = std::distance(stagings_.begin(), stagings_.lower_bound(*id));
        *id = static_cast<ir::SharedBufferId>(ir::index(*id) - earlier);
      }
    });
    std::for_each(stagings_.rbegin(), stagings_.rend(), [&](ir::SharedBufferId id) {
      kernel_.shared_buffers.erase(kernel_.shared_buffers.begin() + static_cast<int>(id));
    });
  }

  Recording recording_;
  ir::Kernel& kernel_;
  TmaSites& sites_;
  Origins origins_;
  std::set<ir::SharedBufferId> stagings_;
};

TmaSites& kernel_sites() {
  std::shared_ptr<TmaSites>& sites = kernel_tile_state().tma_sites;
  if (!sites) {
    sites = std::make_shared<TmaSites>();
    once_recorded([sites] { Settlement{*sites}.run(); });
  }
  return *sites;
}

/// Records a branch, and gives the condition by which it is found again.
ir::ValueId open_question(FunctionRef<void()> then, FunctionRef<void()> otherwise) {
  Scope& s = Scope::current();
  const Value<bool> condition = s.thread_index() >= 0;
  s.if_(condition, then, otherwise);
  return static_cast<ir::ValueId>(condition.any().payload);
}

std::optional<Memory> memory_of(const AnyTensor& tensor) {
  return memory_at(recording().program.plan,
                   std::get<GlobalStorage>(tensor.storage).address.expression());
}

}  // namespace

const StoreSite* TmaSites::store_at(const ir::Operation& operation) const {
  if (operation.opcode != Opcode::branch) {
    return nullptr;
  }
  const auto found = stores.find(operation.operands.front());
  return found == stores.end() ? nullptr : &found->second;
}

void record_store(StoreSite site, const AnyTensorTile& to, int rows, int columns,
                  FunctionRef<void()> by_tma, FunctionRef<void()> by_threads) {
  const auto add_span = [&](const Axis& axis, const Index& first, int count) {
    if (axis.root >= 0 && !axis.origin) {
      site.spans.try_emplace({axis.root, axis.stride.expression()}, first.saturated(), count);
    }
  };
  std::vector<int> counts(to.tensor.rank() - 2, 1);
  counts.insert(counts.end(), {rows, columns});
  for (int axis = 0; axis < to.tensor.rank(); ++axis) {
    add_span(to.tensor.axes[axis], to.corner[axis], counts[axis]);
  }
  for (const FixedAxis& fixed : to.tensor.fixed) {
    add_span(fixed.axis, fixed.index, 1);
  }
  site.memory = memory_of(to.tensor).value_or(Memory::unknown);
  site.team_size = current_team().size();

  const std::vector<ir::Remark>& remarks = recording().kernel.remarks;
  site.first_remark = remarks.size();
  const ir::ValueId condition = open_question(by_tma, [&] {
    site.middle_remark = remarks.size();
    if (site.staging || site.reduces) {
      by_threads();
    }
  });
  site.end_remark = remarks.size();
  kernel_sites().stores.emplace(condition, std::move(site));
}

void fence_for_tma(const AnyTensor& tensor, bool before_store) {
  if (const std::optional<Memory> memory = memory_of(tensor)) {
    const ir::ValueId condition = open_question([] { global_proxy_fence(); }, [] {});
    kernel_sites().fences.try_emplace(condition, *memory, before_store);
  }
}

}  // namespace cubist::detail
