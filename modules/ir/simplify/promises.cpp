// Lets the simulator check promises without changing what a GPU runs.
//
// The kernel is simplified as if it had none. By then a promise's operand may have been merged into
// another value, or be computed further on, so the promise computes it for itself.
module;
#include <algorithm>
#include <cstddef>
#include <optional>
#include <ranges>
#include <utility>
#include <vector>

module cubist.ir;

import :steps;

namespace cubist::ir {
namespace {

class Supplier {
 public:
  Supplier(Kernel& kernel, const Region& sources) : kernel_(kernel), values_(kernel.values.size()) {
    walk(kernel.body, [&](const Operation& operation) {
      for (const auto* ids : {&operation.operands, &operation.results}) {
        for (const ValueId id : *ids) {
          at(id).is_obtainable = true;
        }
      }
    });
    for (const ValueId parameter : kernel.parameters) {
      at(parameter).holder = parameter;
    }
    for (std::size_t i = 0; i < values_.size(); ++i) {
      if (kernel.values[i].constant) {
        values_[i] = {.is_obtainable = true, .holder = static_cast<ValueId>(i)};
      }
    }
    for (const Operation& source : sources) {
      const bool can_be_repeated =
          effect_of(source) == Effect::pure &&
          std::ranges::all_of(source.operands, [&](ValueId id) { return at(id).is_obtainable; });
      for (const ValueId result : source.results) {
        at(result).source = &source;
        at(result).is_obtainable |= can_be_repeated;
      }
    }
  }

  void supply(Region& region) {
    const std::size_t mark = copied_.size();
    for (Operation& operation : region) {
      for (Operation& promise : std::exchange(operation.promises, {})) {
        if (ValueId& operand = promise.operands[0]; at(operand).is_obtainable) {
          operand = obtain(operand, operation.promises);
          operation.promises.push_back(std::move(promise));
        }
      }
      for (const ValueId result : operation.results) {
        at(result).holder = result;
      }
      for (Region& nested : operation.regions) {
        supply(nested);
      }
    }
    for (; copied_.size() > mark; copied_.pop_back()) {
      at(copied_.back()).holder.reset();
    }
  }

 private:
  struct Value {
    bool is_obtainable = false;
    const Operation* source = nullptr;
    std::optional<ValueId> holder;  ///< the value itself or a copy, if either is visible here
  };

  Value& at(ValueId id) { return values_[index(id)]; }

  /// Keeps its own stack, as a chain of values can be far deeper than the call stack.
  ValueId obtain(ValueId wanted, Region& out) {
    const auto is_missing = [&](ValueId id) { return !at(id).holder; };
    for (std::vector<ValueId> path{wanted}; is_missing(wanted);) {
      const Operation& source = *at(path.back()).source;
      const auto missing = std::ranges::find_if(source.operands, is_missing);
      if (missing != source.operands.end()) {
        path.push_back(*missing);
      } else {
        out.push_back(copy_of(source));
        path.pop_back();
      }
    }
    return *at(wanted).holder;
  }

  Operation copy_of(Operation source) {
    for (ValueId& operand : source.operands) {
      operand = *at(operand).holder;
    }
    for (ValueId& result : source.results) {
      const ValueId copy = kernel_.add_value(kernel_[result].type);
      at(result).holder = copy;
      copied_.push_back(std::exchange(result, copy));
    }
    return source;
  }

  Kernel& kernel_;
  std::vector<Value> values_;
  std::vector<ValueId> copied_;
};

}  // namespace

Region sources_of_promises(const Kernel& kernel) {
  std::vector<const Operation*> operations;
  walk(kernel.body, [&](const Operation& operation) { operations.push_back(&operation); });
  std::vector<bool> needed(kernel.values.size());
  const auto is_needed = [&](ValueId id) -> bool { return needed[index(id)]; };
  Region sources;
  for (const Operation* operation : std::views::reverse(operations)) {
    const bool is_source = effect_of(*operation) <= Effect::reads &&
                           operation->opcode != Opcode::load &&
                           std::ranges::any_of(operation->results, is_needed);
    if (is_source) {
      sources.push_back(*operation);
    }
    if (is_source || operation->opcode == Opcode::promise) {
      for (const ValueId operand : operation->operands) {
        needed[index(operand)] = true;
      }
    }
  }
  std::ranges::reverse(sources);
  return sources;
}

void supply_promises(Kernel& kernel, const Region& sources) {
  Supplier(kernel, sources).supply(kernel.body);
}

}  // namespace cubist::ir
