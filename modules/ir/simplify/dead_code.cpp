// Dead code elimination: keeps the operations that have an effect, and all that they need.
module;
#include <cstddef>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

module cubist.ir;

import :steps;

namespace cubist::ir {
namespace {

bool changes_variable(Opcode opcode) {
  return opcode == Opcode::declare || opcode == Opcode::write_variable;
}

/// An endless `loop` is an effect; a branch or a counted loop has only those of its contents.
bool is_root(const Operation& operation) {
  return effect_of(operation) > Effect::reads && !changes_variable(operation.opcode) &&
         operation.opcode != Opcode::branch && operation.opcode != Opcode::for_loop &&
         operation.opcode != Opcode::promise;
}

/// Scheduling neither moves it, nor moves a load past it.
bool stays_in_place(const Operation& operation) {
  return effect_of(operation) > Effect::reads && operation.opcode != Opcode::checked_index;
}

/// Operations are numbered in the order of a walk.
class Liveness {
 public:
  explicit Liveness(Kernel& kernel)
      : kernel_(kernel), makers_(kernel.values.size()), writers_(kernel.variables.size()) {}

  void run() {
    collect(kernel_.body, std::nullopt);
    while (!pending_.empty()) {
      const std::size_t next = pending_.back();
      pending_.pop_back();
      keep_needs_of(nodes_[next]);
    }
    std::size_t position = 0;
    sweep(kernel_.body, position);
  }

 private:
  struct Node {
    const Operation* operation;
    std::optional<std::size_t> parent;
    bool live = false;
  };

  void collect(const Region& region, std::optional<std::size_t> parent) {
    for (const Operation& operation : region) {
      const std::size_t position = nodes_.size();
      nodes_.push_back({.operation = &operation, .parent = parent});
      for (const ValueId result : operation.results) {
        makers_[index(result)] = position;
      }
      if (changes_variable(operation.opcode)) {
        writers_[index(operation.get<VariableId>())].push_back(position);
      }
      if (is_root(operation)) {
        keep(position);
      }
      for (const Region& nested : operation.regions) {
        collect(nested, position);
      }
    }
  }

  void keep(std::optional<std::size_t> position) {
    if (position && !std::exchange(nodes_[*position].live, true)) {
      pending_.push_back(*position);
    }
  }

  void keep_writers(VariableId variable) {
    for (const std::size_t writer : std::exchange(writers_[index(variable)], {})) {
      keep(writer);
    }
  }

  void keep_needs_of(const Node& node) {
    const Operation& operation = *node.operation;
    keep(node.parent);
    for (const ValueId operand : operation.operands) {
      keep(makers_[index(operand)]);
    }
    if (operation.opcode == Opcode::read_variable) {
      keep_writers(operation.get<VariableId>());
    } else if (operation.opcode == Opcode::wgmma) {
      const auto& mma = operation.get<Wgmma>();
      keep_writers(mma.accumulator.variable);
      keep_writers(mma.a_registers.value_or(mma.accumulator).variable);
    }
  }

  void sweep(Region& region, std::size_t& position) const {
    Region promises;  // Nothing can rely on those that are left at the end.
    for (Operation& operation : std::exchange(region, {})) {
      const bool live = nodes_[position++].live;
      for (Region& nested : operation.regions) {
        sweep(nested, position);
      }
      if (operation.opcode == Opcode::promise) {
        promises.push_back(std::move(operation));
      } else if (live) {
        if (stays_in_place(operation)) {
          operation.promises = std::exchange(promises, {});
        }
        region.push_back(std::move(operation));
      }
    }
  }

  Kernel& kernel_;
  std::vector<Node> nodes_;
  std::vector<std::optional<std::size_t>> makers_;
  std::vector<std::vector<std::size_t>> writers_;
  std::vector<std::size_t> pending_;
};

}  // namespace

void remove_dead_code(Kernel& kernel) {
  Liveness(kernel).run();
}

}  // namespace cubist::ir
