module;
#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

module cubist.tile;

import cubist.ir;
import :tma_sites;

namespace cubist::detail {

using ir::Opcode;

std::optional<Memory> memory_at(const ir::Plan& plan, ir::ExpressionId address) {
  const ir::Expression& source = plan[address];
  if (source.kind == ir::ExpressionKind::address) {
    const int argument = plan.arguments[source.argument].in_place_with.value_or(source.argument);
    const bool is_written = plan.arguments[argument].access != Access::in ||
                            std::ranges::any_of(plan.arguments, [&](const ir::Argument& other) {
                              return other.in_place_with == argument;
                            });
    return is_written ? std::optional{Memory{argument}} : std::nullopt;
  }
  const auto is_workspace = [&](ir::ExpressionId id) {
    return plan[id].kind == ir::ExpressionKind::workspace;
  };
  if (is_workspace(address) || (source.kind == ir::ExpressionKind::add &&
                                std::ranges::any_of(source.operands, is_workspace))) {
    return Memory{static_cast<int>(plan.arguments.size() + ir::index(address))};
  }
  return Memory::unknown;
}

Origins::Origins(const Recording& recording) : recording_(recording) {
  for (std::size_t i = 0; i < recording.kernel.parameters.size(); ++i) {
    const auto memory = memory_at(recording.program.plan, recording.launch.parameters[i]);
    if (memory != Memory::unknown) {
      memories_.emplace(recording.kernel.parameters[i], memory);
    }
  }
  ir::walk(recording.kernel.body, [&](const ir::Operation& operation) { trace(operation); });
}

void Origins::trace(const ir::Operation& operation) {
  if (operation.opcode == Opcode::shared_address) {
    if (!recording_.kernel[operation.get<ir::SharedBufferId>()].advice.empty()) {
      rings_.insert(operation.results.front());
    }
  } else if (operation.opcode == Opcode::add || operation.opcode == Opcode::peer_address) {
    // An address is the first operand, and the distance from it the second.
    const ir::ValueId base = operation.operands.front();
    if (const auto found = memories_.find(base); found != memories_.end()) {
      memories_.emplace(operation.results.front(), found->second);
    } else if (rings_.contains(base)) {
      rings_.insert(operation.results.front());
    }
  }
}

std::optional<GlobalAccess> Origins::at(ir::ValueId address, GlobalAccess access) const {
  if (const auto found = memories_.find(address); found != memories_.end()) {
    if (!found->second) {
      return std::nullopt;
    }
    access.memory = *found->second;
  }
  return access;
}

std::optional<GlobalAccess> Origins::access_of(const ir::Operation& operation) const {
  const std::vector<ir::ValueId>& operands = operation.operands;
  const auto by_thread = [&](const ir::MemoryAccess& access, bool reads, bool writes) {
    return access.space != ir::Space::global || access.read_only
               ? std::nullopt
               : at(operands[0], {.reads = reads,
                                  .writes = writes,
                                  .is_atomic = access.order != MemoryOrder::weak});
  };
  switch (operation.opcode) {
    case Opcode::load:
      return by_thread(operation.get<ir::MemoryAccess>(), true, false);
    case Opcode::store:
      return by_thread(operation.get<ir::MemoryAccess>(), false, true);
    case Opcode::atomic:
      return by_thread(operation.get<ir::Atomic>().access, true, true);
    case Opcode::copy_async:
      return at(operands[1], {.reads = true});
    case Opcode::bulk_load:
      return at(operands[1], {.reads = true, .by_thread = false});
    case Opcode::bulk_store:
      return at(operands[0], {.writes = true, .by_thread = false});
    case Opcode::tma_load:
    case Opcode::tma_store: {
      const auto& map = recording_.launch.tensor_maps[operation.get<ir::TensorCopy>().map];
      const auto memory = memory_at(recording_.program.plan, map.address);
      const bool stores = operation.opcode == Opcode::tma_store;
      return memory ? std::optional{GlobalAccess{*memory, !stores, stores, false}} : std::nullopt;
    }
    case Opcode::inline_ptx: {
      const bool may_take_an_address = std::ranges::any_of(
          operands, [&](ir::ValueId id) { return size_of(recording_.kernel[id].type) == 8; });
      return may_take_an_address && operation.get<ir::InlinePtx>().has_effects
                 ? std::optional{GlobalAccess{.reads = true, .writes = true}}
                 : std::nullopt;
    }
    default:
      return std::nullopt;
  }
}

}  // namespace cubist::detail
