// Two static analyses, both of which err toward dependence: a forward slice from each strong read,
// and a backward slice from the exits of each unbounded loop.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <ranges>
#include <unordered_map>
#include <vector>

module cubist.sim;

import cubist.ir;
import :code;

namespace cubist::sim {
namespace {

using ir::index;
using ir::Opcode;
using ir::Operation;

using Instructions = std::unordered_map<const Operation*, Instruction*>;

/// The access of a load, a store or an atomic.
const ir::MemoryAccess* access_of(const Operation& operation) {
  if (operation.opcode == Opcode::atomic) {
    return &operation.get<ir::Atomic>().access;
  }
  const bool is_access = operation.opcode == Opcode::load || operation.opcode == Opcode::store;
  return is_access ? &operation.get<ir::MemoryAccess>() : nullptr;
}

bool is_strong(const Operation& operation) {
  const ir::MemoryAccess* access = access_of(operation);
  return operation.opcode == Opcode::atomic ||
         (access != nullptr && access->order != MemoryOrder::weak);
}

bool is_barrier(Opcode opcode) {
  return opcode >= Opcode::barrier_sync && opcode <= Opcode::mbarrier_wait_token;
}

bool leaves(Opcode opcode) {
  return opcode == Opcode::break_loop || opcode == Opcode::continue_loop || opcode == Opcode::exit;
}

u64 bit_for(std::size_t number) {
  return u64{1} << (number % 64);
}

/// Sets of bits that only grow, for finding a fixed point.
class FixedPoint {
 public:
  void add(u64& set, u64 bits) {
    has_grown_ |= (bits & ~set) != 0;
    set |= bits;
  }

  template <class Pass>
  void settle(const Pass& pass) {
    for (has_grown_ = true; has_grown_;) {
      has_grown_ = false;
      pass();
    }
  }

 private:
  bool has_grown_ = false;
};

/// Bits that flow from operands to results, and through variables.
struct Flow {
  std::vector<u64> values;
  std::vector<u64> variables;

  explicit Flow(const ir::Kernel& kernel)
      : values(kernel.values.size()), variables(kernel.variables.size()) {}

  [[nodiscard]] u64 of_operands(const Operation& operation) const {
    u64 bits = 0;
    for (const ir::ValueId id : operation.operands) {
      bits |= values[index(id)];
    }
    return bits;
  }

  void propagate(FixedPoint& fixed_point, const Operation& operation, u64 bits) {
    if (operation.opcode == Opcode::write_variable) {
      fixed_point.add(variables[index(operation.get<ir::VariableId>())], bits);
    } else if (operation.opcode == Opcode::read_variable) {
      bits |= variables[index(operation.get<ir::VariableId>())];
    }
    for (const ir::ValueId id : operation.results) {
      fixed_point.add(values[index(id)], bits);
    }
  }
};

class ForwardSlice {
 public:
  ForwardSlice(const ir::Kernel& kernel, const Instructions& instructions)
      : instructions_(&instructions), flow_(kernel) {
    fixed_point_.settle([&] { follow(kernel.body, 0); });
  }

 private:
  /// `control` has the reads that decide whether the region runs.
  void follow(const ir::Region& region, u64 control) {
    for (const Operation& operation : region) {
      Instruction& instruction = *instructions_->at(&operation);
      u64 inputs = flow_.of_operands(operation) | control;
      instruction.depends_on = control | everything_;
      if (const ir::MemoryAccess* access = access_of(operation)) {
        instruction.depends_on |= flow_.values[index(operation.operands.front())];
        u64& memory = memory_[access->space == ir::Space::global ? 1 : 0];
        fixed_point_.add(memory, operation.opcode == Opcode::load ? 0 : inputs);
        inputs |= memory | instruction.dependence_bit;
      } else if (leaves(operation.opcode) || is_barrier(operation.opcode)) {
        fixed_point_.add(everything_,
                         inputs);  // Other threads may wait for what this one does next.
      }
      flow_.propagate(fixed_point_, operation, inputs);
      for (const ir::Region& nested : operation.regions) {
        follow(nested, inputs);
      }
    }
  }

  const Instructions* instructions_;
  FixedPoint fixed_point_;
  Flow flow_;
  std::array<u64, 2> memory_{};
  u64 everything_ = 0;
};

class LoopExits {
 public:
  LoopExits(const ir::Kernel& kernel, const Instructions& instructions)
      : instructions_(&instructions), buffers_(kernel) {
    find_buffers(kernel);
    std::vector<const Operation*> loops;
    ir::walk(kernel.body, [&](const Operation& operation) {
      has_barrier_ |= is_barrier(operation.opcode);
      if (operation.opcode == Opcode::loop && depth_of(operation) < watched_depth) {
        loops.push_back(&operation);
      }
    });
    // Loops of one depth hold different operations, but may share variables.
    std::vector<u64> values(kernel.values.size());
    std::vector<std::unordered_map<std::size_t, u64>> variables(loops.size());
    fixed_point_.settle([&] {
      for (std::size_t i = 0; i < loops.size(); ++i) {
        slice(loops[i]->regions.front(), {bit_for(depth_of(*loops[i])), &values, &variables[i]});
      }
    });
  }

 private:
  /// What one loop's exit depends on.
  struct Needs {
    u64 bit = 0;
    std::vector<u64>* values = nullptr;
    std::unordered_map<std::size_t, u64>* variables = nullptr;

    [[nodiscard]] u64& of_variable(const Operation& operation) const {
      return (*variables)[index(operation.get<ir::VariableId>())];
    }
  };

  [[nodiscard]] int depth_of(const Operation& operation) const {
    return instructions_->at(&operation)->loop_depth;
  }

  /// Which arguments and shared buffers each value may point into.
  void find_buffers(const ir::Kernel& kernel) {
    for (std::size_t i = 0; i < kernel.parameters.size(); ++i) {
      const ir::ValueId id = kernel.parameters[i];
      buffers_.values[index(id)] = kernel[id].type == DType::u64 ? bit_for(i) : 0;
    }
    fixed_point_.settle([&] {
      ir::walk(kernel.body, [&](const Operation& operation) {
        if (operation.opcode == Opcode::shared_address) {
          const std::size_t buffer = index(operation.get<ir::SharedBufferId>());
          buffers_.propagate(fixed_point_, operation, bit_for(kernel.parameters.size() + buffer));
        } else if (access_of(operation) == nullptr) {
          buffers_.propagate(fixed_point_, operation, buffers_.of_operands(operation));
        }
      });
    });
  }

  [[nodiscard]] u64 buffers_of(const Operation& access) const {
    const u64 buffers = buffers_.values[index(access.operands.front())];
    return buffers != 0 ? buffers : ~u64{0};
  }

  /// Whether what it writes, or the mere running of it, may decide the exit of some loop.
  [[nodiscard]] bool has_deciding_effect(const Operation& operation, const Needs& needs) const {
    const Opcode opcode = operation.opcode;
    if (opcode == Opcode::write_variable) {
      return needs.of_variable(operation) != 0;
    }
    if (opcode == Opcode::store || opcode == Opcode::atomic) {
      // A weak store reaches another thread's poll only through a barrier.
      const u64 read = weakly_read_ | (is_strong(operation) || has_barrier_ ? polled_ : 0);
      return (buffers_of(operation) & read) != 0;
    }
    return opcode == Opcode::exit || opcode == Opcode::assertion || opcode == Opcode::inline_ptx ||
           (opcode >= Opcode::barrier_sync && opcode <= Opcode::wgmma_wait);
  }

  /// Whether anything in the region is needed. The jumps of an inner loop matter only if
  /// something else in that loop does.
  bool slice(const ir::Region& region, const Needs& needs, bool jumps_matter = true) {
    bool is_live = false;
    for (const Operation& operation : std::views::reverse(region)) {
      const bool is_read = std::ranges::any_of(operation.results, [&](ir::ValueId id) {
        return ((*needs.values)[index(id)] & needs.bit) != 0;
      });
      const Opcode opcode = operation.opcode;
      const bool jumps = opcode == Opcode::break_loop || opcode == Opcode::continue_loop;
      bool is_needed = is_read || (jumps ? jumps_matter : has_deciding_effect(operation, needs));
      for (const ir::Region& nested : operation.regions) {
        is_needed |= opcode == Opcode::branch ? slice(nested, needs, jumps_matter)
                                              : slice(nested, needs, was_live(operation, needs));
      }
      if (is_needed && !operation.regions.empty()) {
        fixed_point_.add(live_[&operation], needs.bit);
      }
      if (is_read) {
        note_read(operation, needs);
      }
      for (const ir::ValueId id : operation.operands) {
        fixed_point_.add((*needs.values)[index(id)], is_needed ? needs.bit : 0);
      }
      is_live |= is_needed;
    }
    return is_live;
  }

  [[nodiscard]] bool was_live(const Operation& loop, const Needs& needs) const {
    const auto found = live_.find(&loop);
    return found != live_.end() && (found->second & needs.bit) != 0;
  }

  void note_read(const Operation& operation, const Needs& needs) {
    if (operation.opcode == Opcode::read_variable) {
      fixed_point_.add(needs.of_variable(operation), 1);
    } else if (access_of(operation) != nullptr) {
      fixed_point_.add(is_strong(operation) ? polled_ : weakly_read_, buffers_of(operation));
    } else if (operation.opcode == Opcode::load_matrix) {
      fixed_point_.add(weakly_read_, buffers_of(operation));
    } else if (operation.opcode != Opcode::inline_ptx) {
      return;
    }
    instructions_->at(&operation)->loop_exits |= static_cast<u8>(needs.bit);
  }

  const Instructions* instructions_;
  FixedPoint fixed_point_;
  Flow buffers_;
  std::unordered_map<const Operation*, u64> live_;  ///< by the depth of the loop that needs it
  u64 polled_ = 0;  ///< the buffers that some loop's exit depends on, through strong reads
  u64 weakly_read_ = 0;
  bool has_barrier_ = false;
};

}  // namespace

void find_dependences(const ir::Kernel& kernel, Code& code) {
  std::vector<bool> is_used(kernel.values.size());
  std::size_t strong_reads = 0;
  bool has_loop = false;
  std::array<bool, 2> has_update{};  // whose result is unused, and used
  for (const Instruction& instruction : code.instructions) {
    for (const ir::ValueId id : instruction.operation->operands) {
      is_used[index(id)] = true;
    }
  }
  for (Instruction& instruction : code.instructions) {
    const Operation& operation = *instruction.operation;
    instruction.is_used =
        std::ranges::any_of(operation.results, [&](ir::ValueId id) { return is_used[index(id)]; });
    has_loop |= operation.opcode == Opcode::loop;
    code.can_acquire |= operation.opcode == Opcode::fence;
    if (is_strong(operation)) {
      code.has_strong_loads |= operation.opcode == Opcode::load;
      has_update[instruction.is_used ? 1 : 0] |= operation.opcode == Opcode::atomic;
      code.can_acquire |= access_of(operation)->order > MemoryOrder::relaxed;
      instruction.dependence_bit = instruction.is_used ? bit_for(strong_reads++) : 0;
    }
  }
  code.mixes_updates = has_update[0] && has_update[1];
  if (strong_reads == 0 && !has_loop) {
    return;
  }
  Instructions instructions;
  for (Instruction& instruction : code.instructions) {
    instructions.try_emplace(instruction.operation, &instruction);
  }
  if (strong_reads > 0) {
    const ForwardSlice forward_slice(kernel, instructions);
  }
  if (has_loop) {
    const LoopExits exits(kernel, instructions);
  }
}

}  // namespace cubist::sim
