// The changes that each kind of operation undergoes. None only adds order or gives up resources,
// since such a mutant could not be wrong.
module;
#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module mutation;

namespace mutation {
namespace {

using detail::concat;
using ir::Opcode;
using ir::Operation;

struct Change {
  std::string name;
  Edit edit;
};

using Changes = std::vector<Change>;

Change deleted() {
  return {"deleted", [](ir::Kernel& /*kernel*/, ir::Region& region, std::size_t at) {
            region.erase(region.begin() + at);
          }};
}

Change repeated() {
  return {"repeated", [](ir::Kernel& /*kernel*/, ir::Region& region, std::size_t at) {
            region.insert(region.begin() + at, Operation{region[at]});
          }};
}

Change altered(std::string name, const std::function<void(Operation&)>& alter) {
  return {std::move(name),
          [=](ir::Kernel& /*kernel*/, ir::Region& region, std::size_t at) { alter(region[at]); }};
}

/// Passes one operand through `operand = arithmetic(operand, constant)`.
Change adjusted(std::string name, std::size_t operand, Opcode arithmetic, u64 constant) {
  return {std::move(name), [=](ir::Kernel& kernel, ir::Region& region, std::size_t at) {
            const ir::ValueId old = region[at].operands[operand];
            const DType type = kernel[old].type;
            const Operation adjustment{.opcode = arithmetic,
                                       .operands = {old, kernel.add_constant(type, constant)},
                                       .results = {kernel.add_value(type)},
                                       .location = region[at].location};
            region[at].operands[operand] = adjustment.results.front();
            region.insert(region.begin() + at, adjustment);
          }};
}

Changes off_by(u64 amount, const std::string& what, std::size_t operand) {
  return {adjusted(concat(what, " +", amount), operand, Opcode::add, amount),
          adjusted(concat(what, " -", amount), operand, Opcode::subtract, amount)};
}

Changes operator+(Changes first, const Changes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Change becomes(std::string name, Opcode opcode, std::size_t operands) {
  return altered(std::move(name), [=](Operation& operation) {
    operation.opcode = opcode;
    operation.operands.resize(operands);
  });
}

template <class AnyOperation>
auto* access_of(AnyOperation& operation) {
  auto* const atomic = std::get_if<ir::Atomic>(&operation.attributes);
  return atomic != nullptr ? &atomic->access : std::get_if<ir::MemoryAccess>(&operation.attributes);
}

Changes narrower(const Operation& operation) {
  if (access_of(operation)->scope == MemoryScope::block) {
    return {};
  }
  return {altered("block scope", [](Operation& it) { access_of(it)->scope = MemoryScope::block; })};
}

Changes relaxed(const Operation& operation) {
  if (access_of(operation)->order <= MemoryOrder::relaxed) {
    return {};
  }
  return {altered("relaxed", [](Operation& it) { access_of(it)->order = MemoryOrder::relaxed; })};
}

Changes group_wait_changes() {
  return {deleted(), altered("one more pending", [](Operation& wait) {
            ++std::get<ir::GroupWait>(wait.attributes).pending;
          })};
}

Changes multicast_changes(const Operation& load) {
  if (!load.get<ir::TensorCopy>().multicast) {
    return {};
  }
  return {adjusted("mask shifted", load.operands.size() - 1, Opcode::shift_right, 1),
          altered("no multicast", [](Operation& it) {
            std::get<ir::TensorCopy>(it.attributes).multicast = false;
            it.operands.pop_back();
          })};
}

Changes budget_changes(const Operation& operation) {
  const Change greedier = altered("registers +8", [](Operation& it) {
    std::get<ir::RegisterBudget>(it.attributes).count += 8;
  });
  const auto& budget = operation.get<ir::RegisterBudget>();
  if (!budget.grows) {
    return {deleted(), greedier};
  }
  return budget.count < 256 ? Changes{greedier} : Changes{};
}

Changes named_barrier_changes(const Operation& operation) {
  if (operation.operands.size() == 1) {
    return {deleted()};
  }
  Changes changes = Changes{deleted()} + off_by(warp_size, "threads", 1);
  if (operation.opcode == Opcode::barrier_sync) {
    changes.push_back(becomes("no wait", Opcode::barrier_arrive, 2));
  }
  return changes;
}

/// Fixes the second operand at 0 or at 1, unless it is that already.
Changes pinned(std::string name, const ir::Kernel& kernel, const Operation& operation, u64 bit) {
  if (kernel[operation.operands[1]].constant == bit) {
    return {};
  }
  return {adjusted(std::move(name), 1, bit == 0 ? Opcode::bit_and : Opcode::bit_or, bit)};
}

Changes changes_for(const ir::Kernel& kernel, const Operation& operation) {
  switch (operation.opcode) {
    case Opcode::proxy_fence:
    case Opcode::warp_sync:
    case Opcode::cluster_wait:
    case Opcode::mbarrier_init_fence:
    case Opcode::mbarrier_invalidate:
    case Opcode::mbarrier_wait_token:
    case Opcode::copy_async_commit:
    case Opcode::bulk_commit:
    case Opcode::wgmma_fence:
    case Opcode::wgmma_commit:
    case Opcode::dependency_wait:
      return {deleted()};
    case Opcode::load:
    case Opcode::store:
    case Opcode::atomic:
      return access_of(operation)->order == MemoryOrder::weak
                 ? Changes{}
                 : relaxed(operation) + narrower(operation);
    case Opcode::fence:
      return Changes{deleted()} + narrower(operation);
    case Opcode::barrier_sync:
    case Opcode::barrier_arrive:
      return named_barrier_changes(operation);
    case Opcode::cluster_arrive:
      return Changes{deleted()} + relaxed(operation);
    case Opcode::mbarrier_init:
      return Changes{deleted()} + off_by(1, "arrivals", 1);
    case Opcode::mbarrier_arrive:
      return (operation.results.empty() ? Changes{deleted(), repeated()} : Changes{}) +
             narrower(operation);
    case Opcode::copy_async_arrive:
      return {deleted(), repeated(), altered("does not wait for the copies", [](Operation& it) {
                it.opcode = Opcode::mbarrier_arrive;
                it.attributes = ir::MemoryAccess{};
              })};
    case Opcode::mbarrier_expect:
      return Changes{deleted()} + off_by(16, "bytes", 1);
    case Opcode::mbarrier_arrive_expect:
      return Changes{deleted(), becomes("no bytes", Opcode::mbarrier_arrive, 1),
                     becomes("no arrival", Opcode::mbarrier_expect, 2)} +
             off_by(16, "bytes", 1);
    case Opcode::mbarrier_wait:
      return Changes{deleted(), adjusted("parity flipped", 1, Opcode::bit_xor, 1)} +
             pinned("parity always 0", kernel, operation, 0) +
             pinned("parity always 1", kernel, operation, 1) + narrower(operation);
    case Opcode::peer_address:
      return pinned("always rank 0", kernel, operation, 0);
    case Opcode::copy_async_wait:
    case Opcode::bulk_wait:
    case Opcode::wgmma_wait:
      return group_wait_changes();
    case Opcode::tma_load:
      return multicast_changes(operation);
    case Opcode::set_registers:
      return budget_changes(operation);
    case Opcode::launch_dependents:  // Without it the next kernel only starts later.
    case Opcode::shuffle:            // These meet as a warp, but order no memory.
    case Opcode::ballot:
    case Opcode::elect:
    case Opcode::load_matrix:
    case Opcode::store_matrix:
    case Opcode::mma_sync:
    case Opcode::wgmma:
    case Opcode::inline_ptx:  // Its text is opaque.
      return {};
    default:
      if (ir::effect_of(operation) == ir::Effect::syncs) {
        throw InternalError(concat("no mutation is defined for ", ir::info(operation.opcode).name));
      }
      return {};
  }
}

std::string opcode_name(const Operation& operation) {
  return std::string(ir::info(operation.opcode).name);
}

/// Whether it can serve as a landmark: it touches memory, or synchronises.
bool is_landmark(const Operation& operation) {
  return operation.opcode >= Opcode::load && operation.opcode != Opcode::shuffle &&
         operation.opcode != Opcode::elect;
}

std::string landmark(const std::vector<const Operation*>& operations, i64 from, int direction) {
  for (i64 i = from + direction; i >= 0 && i < std::ssize(operations); i += direction) {
    if (is_landmark(*operations[i])) {
      return opcode_name(*operations[i]);
    }
  }
  return direction < 0 ? "start" : "end";
}

/// Counts `mutant`'s kind of operation down from `remaining`, in the order of `ir::walk`.
bool edit_in(ir::Kernel& kernel, ir::Region& region, const Mutant& mutant, int& remaining) {
  for (std::size_t at = 0; at < region.size(); ++at) {
    if (ir::info(region[at].opcode).name == mutant.operation && --remaining == 0) {
      mutant.edit(kernel, region, at);
      return true;
    }
    for (ir::Region& nested : region[at].regions) {
      if (edit_in(kernel, nested, mutant, remaining)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace

Program Mutant::apply(const Program& original) const {
  Program program = original;
  int remaining = ordinal;
  for (ir::Kernel& kernel : program.kernels) {
    if (edit_in(kernel, kernel.body, *this, remaining)) {
      ir::verify(program);
      return program;
    }
  }
  throw InternalError(concat(original.name, " has no ", operation, ' ', ordinal));
}

std::vector<Mutant> mutants_of(const Program& program) {
  std::vector<const Operation*> operations;
  std::vector<const ir::Kernel*> owners;
  for (const ir::Kernel& kernel : program.kernels) {
    ir::walk(kernel.body, [&](const Operation& operation) { operations.push_back(&operation); });
    owners.resize(operations.size(), &kernel);
  }
  std::vector<Mutant> mutants;
  std::map<Opcode, int> seen;
  for (i64 i = 0; i < std::ssize(operations); ++i) {
    const Operation& operation = *operations[i];
    const int ordinal = ++seen[operation.opcode];
    for (const Change& change : changes_for(*owners[i], operation)) {
      mutants.push_back({.name = concat(opcode_name(operation), ' ', ordinal, ": ", change.name),
                         .operation = opcode_name(operation),
                         .change = change.name,
                         .before = landmark(operations, i, -1),
                         .after = landmark(operations, i, 1),
                         .source = program.locations.describe(operation.location),
                         .ordinal = ordinal,
                         .edit = change.edit});
    }
  }
  return mutants;
}

}  // namespace mutation
