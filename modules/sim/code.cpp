// Flattens the IR, and allocates register slots by live range.
module;
#include <algorithm>
#include <cstddef>
#include <limits>
#include <map>
#include <optional>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :code;

namespace cubist::sim {
namespace {

using ir::Opcode;

bool is_collective(Opcode opcode) {
  return (opcode >= Opcode::shuffle && opcode <= Opcode::cluster_wait) ||
         (opcode >= Opcode::load_matrix && opcode <= Opcode::set_registers);
}

bool has_side_effect(Opcode opcode) {
  return opcode == Opcode::store || opcode == Opcode::print ||
         (opcode >= Opcode::barrier_sync && opcode <= Opcode::mbarrier_arrive_expect) ||
         (opcode >= Opcode::copy_async && opcode <= Opcode::wgmma_wait);
}

/// Lays out the operations, and finds how long each value lives.
class Flattener {
 public:
  Flattener(const ir::Kernel& kernel, Code& code)
      : code_(&code), live_ranges_(kernel.values.size()) {
    static const ir::Operation end_of_kernel{.opcode = Opcode::exit};
    add_region(kernel.body);
    add(end_of_kernel, true);
  }

  /// The last position at which the value may be read.
  [[nodiscard]] Position last_use(ir::ValueId id) const { return live_ranges_[ir::index(id)].last; }

 private:
  struct LiveRange {
    std::size_t depth = 0;  ///< how many loops hold its definition
    Position last = 0;
  };

  struct OpenLoop {
    std::vector<Position> breaks;
    std::vector<Position> continues;
    std::vector<ir::ValueId> held;  ///< values from outside, which every iteration needs
  };

  [[nodiscard]] Position here() const { return static_cast<Position>(code_->instructions.size()); }

  Position add(const ir::Operation& operation, bool closes = false) {
    code_->instructions.push_back({.operation = &operation,
                                   .opcode = operation.opcode,
                                   .closes = closes,
                                   .collective = is_collective(operation.opcode),
                                   .has_side_effect = has_side_effect(operation.opcode),
                                   .loop_depth = unbounded_loops_});
    return here() - 1;
  }

  void aim(Position jump, Position target) { code_->instructions[jump].target = target; }

  void use(ir::ValueId id, Position position) {
    LiveRange& live_range = live_ranges_[ir::index(id)];
    live_range.last = position;
    if (live_range.depth < loops_.size()) {
      loops_[live_range.depth].held.push_back(id);
    }
  }

  void add_region(const ir::Region& region) {
    for (const ir::Operation& operation : region) {
      add_region(operation.promises);
      add_operation(operation);
    }
  }

  void add_operation(const ir::Operation& operation) {
    const Position position = add(operation);
    for (const ir::ValueId operand : operation.operands) {
      use(operand, position);
    }
    for (const ir::ValueId result : operation.results) {
      live_ranges_[ir::index(result)] = {.depth = loops_.size(), .last = position};
    }
    if (operation.opcode == Opcode::branch) {
      add_branch(operation, position);
    } else if (operation.opcode == Opcode::for_loop || operation.opcode == Opcode::loop) {
      add_loop(operation, position);
    } else if (operation.opcode == Opcode::break_loop) {
      loops_.back().breaks.push_back(position);
    } else if (operation.opcode == Opcode::continue_loop) {
      loops_.back().continues.push_back(position);
    } else if (operation.opcode == Opcode::declare) {
      code_->variables[ir::index(operation.get<ir::VariableId>())].loop_depth = unbounded_loops_;
    }
  }

  void add_branch(const ir::Operation& operation, Position head) {
    add_region(operation.regions.front());
    if (operation.regions.size() < 2 || operation.regions[1].empty()) {
      aim(head, here());
      return;
    }
    const Position skip = add(operation, true);
    aim(head, here());
    add_region(operation.regions[1]);
    aim(skip, here());
  }

  void add_loop(const ir::Operation& operation, Position head) {
    const int unbounded = operation.opcode == Opcode::loop ? 1 : 0;
    loops_.push_back({.held = operation.operands});
    unbounded_loops_ += unbounded;
    add_region(operation.regions.front());
    const Position latch = add(operation, true);
    unbounded_loops_ -= unbounded;
    const OpenLoop loop = std::move(loops_.back());
    loops_.pop_back();

    aim(latch, head + 1);
    aim(head, here());
    for (const Position jump : loop.breaks) {
      aim(jump, here());
    }
    for (const Position jump : loop.continues) {
      aim(jump, latch);
    }
    for (const auto* values : {&loop.held, &operation.results}) {
      for (const ir::ValueId id : *values) {
        live_ranges_[ir::index(id)].last = latch;
      }
    }
  }

  Code* code_;
  std::vector<LiveRange> live_ranges_;
  std::vector<OpenLoop> loops_;
  int unbounded_loops_ = 0;
};

/// Gives each value a slot, and reuses those of dead values so that a warp's state stays in cache.
class SlotAllocator {
 public:
  SlotAllocator(const ir::Kernel& kernel, const std::vector<u64>& parameters, Code& code)
      : kernel_(&kernel), code_(&code), slots_(kernel.values.size()) {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      slots_[ir::index(kernel.parameters[i])] = constant(parameters[i]);
    }
  }

  void assign(const Flattener& live_ranges) {
    std::vector<std::vector<Slot>> dying(code_->instructions.size());
    for (std::size_t position = 0; position < dying.size(); ++position) {
      Instruction& instruction = code_->instructions[position];
      for (const ir::ValueId id : instruction.operation->operands) {
        instruction.operands.push_back(slot_of(id));
      }
      for (const ir::ValueId id : instruction.operation->results) {
        if (!instruction.closes) {
          slots_[ir::index(id)] = take();
          dying[live_ranges.last_use(id)].push_back(slot_of(id));
        }
        instruction.results.push_back(slot_of(id));
      }
      free_.insert(free_.end(), dying[position].begin(), dying[position].end());
    }
  }

 private:
  Slot constant(u64 bits) {
    const auto [entry, is_new] = constants_.try_emplace(bits, code_->constants.size());
    if (is_new) {
      code_->constants.emplace_back().bits.fill(bits);
    }
    return entry->second | constant_slot;
  }

  Slot slot_of(ir::ValueId id) {
    const std::optional<u64> bits = (*kernel_)[id].constant;
    return bits ? constant(*bits) : slots_[ir::index(id)];
  }

  Slot take() {
    if (free_.empty()) {
      return code_->registers++;
    }
    const Slot slot = free_.back();
    free_.pop_back();
    return slot;
  }

  const ir::Kernel* kernel_;
  Code* code_;
  std::vector<Slot> slots_;
  std::vector<Slot> free_;
  std::map<u64, Slot> constants_;
};

}  // namespace

Code lay_out(const ir::Kernel& kernel, const std::vector<u64>& parameters) {
  Code code;
  for (const ir::Variable& variable : kernel.variables) {
    code.variables.push_back({.first = code.variable_elements});
    code.variable_elements += variable.length;
  }
  const Flattener flattener(kernel, code);
  SlotAllocator(kernel, parameters, code).assign(flattener);
  for (Instruction& instruction : code.instructions) {
    if (ir::is_arithmetic(instruction.opcode)) {
      instruction.arithmetic = ir::arithmetic_of(kernel, *instruction.operation);
    }
    code.uses_wgmma |= instruction.opcode == Opcode::wgmma;
    code.sets_registers |= instruction.opcode == Opcode::set_registers;
  }
  find_dependences(kernel, code);
  return code;
}

}  // namespace cubist::sim
