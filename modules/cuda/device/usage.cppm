// How a kernel uses its values and variables: what decides the shape of its source.
module;
#include <algorithm>
#include <cstddef>
#include <map>
#include <vector>

module cubist.cuda:usage;

import cubist.ir;

namespace cubist::cuda {

class Usage {
 public:
  explicit Usage(const ir::Kernel& kernel)
      : values_(kernel.values.size()), variables_(kernel.variables.size()) {
    ir::walk(kernel.body, [&](const ir::Operation& operation) { count(kernel, operation); });
    place(kernel.body);
  }

  [[nodiscard]] bool is_used(ir::ValueId value) const { return values_[ir::index(value)].uses > 0; }

  /// Whether computing the value where its only user stands would give the same result.
  [[nodiscard]] bool may_inline(ir::ValueId value) const {
    return values_[ir::index(value)].may_inline;
  }

  [[nodiscard]] bool feeds_wgmma(ir::VariableId variable) const {
    return variables_[ir::index(variable)].feeds_wgmma;
  }

  [[nodiscard]] bool has_dynamic_index(ir::VariableId variable) const {
    return variables_[ir::index(variable)].has_dynamic_index;
  }

  [[nodiscard]] bool contains(ir::Opcode opcode) const {
    return std::ranges::find(opcodes_, opcode) != opcodes_.end();
  }

 private:
  struct ValueUse {
    int uses = 0;
    const ir::Region* region = nullptr;  ///< of a user
    std::size_t statement = 0;           ///< the position at which that user is computed
    bool may_inline = false;
  };

  struct VariableUse {
    bool feeds_wgmma = false;
    bool has_dynamic_index = false;
  };

  /// The nearest later positions in a region at which what a read sees could change.
  struct Hazards {
    std::size_t memory = 0;
    std::size_t all_variables = 0;
    std::map<ir::VariableId, std::size_t> variable;

    void note(const ir::Operation& operation, std::size_t position) {
      const ir::Effect effect = ir::effect_of(operation);
      if (operation.opcode == ir::Opcode::write_variable) {
        variable[operation.get<ir::VariableId>()] = position;
      } else if (operation.opcode != ir::Opcode::declare && effect > ir::Effect::reads) {
        memory = position;
        const bool is_wgmma =
            operation.opcode >= ir::Opcode::wgmma && operation.opcode <= ir::Opcode::wgmma_wait;
        all_variables = is_wgmma || effect == ir::Effect::control ? position : all_variables;
      }
    }

    [[nodiscard]] bool allow(const ir::Operation& operation, std::size_t statement) const {
      if (operation.opcode == ir::Opcode::read_variable) {
        const auto write = variable.find(operation.get<ir::VariableId>());
        return statement <= all_variables &&
               (write == variable.end() || statement <= write->second);
      }
      if (operation.opcode == ir::Opcode::load) {
        return ir::effect_of(operation) <= ir::Effect::reads && statement <= memory;
      }
      return operation.opcode < ir::Opcode::load && ir::effect_of(operation) <= ir::Effect::reads;
    }
  };

  void count(const ir::Kernel& kernel, const ir::Operation& operation) {
    if (!contains(operation.opcode)) {
      opcodes_.push_back(operation.opcode);
    }
    for (const ir::ValueId operand : operation.operands) {
      ++values_[ir::index(operand)].uses;
    }
    if (operation.opcode == ir::Opcode::wgmma) {
      const auto& mma = operation.get<ir::Wgmma>();
      variables_[ir::index(mma.accumulator.variable)].feeds_wgmma = true;
      if (mma.a_registers) {
        variables_[ir::index(mma.a_registers->variable)].feeds_wgmma = true;
      }
    }
    const bool indexes = operation.opcode == ir::Opcode::read_variable ||
                         operation.opcode == ir::Opcode::write_variable;
    if (indexes && !kernel[operation.operands.front()].constant) {
      variables_[ir::index(operation.get<ir::VariableId>())].has_dynamic_index = true;
    }
  }

  /// Goes backwards, so that a value's user has found its statement before the value asks.
  void place(const ir::Region& region) {
    Hazards hazards{.memory = region.size(), .all_variables = region.size()};
    for (std::size_t position = region.size(); position-- > 0;) {
      const ir::Operation& operation = region[position];
      std::size_t statement = position;
      if (operation.results.size() == 1) {
        ValueUse& result = values_[ir::index(operation.results.front())];
        result.may_inline = result.uses == 1 && result.region == &region &&
                            (hazards.allow(operation, result.statement) ||
                             elects_for_next_branch(region, position));
        statement = result.may_inline ? result.statement : position;
      }
      for (const ir::ValueId operand : operation.operands) {
        values_[ir::index(operand)].region = &region;
        values_[ir::index(operand)].statement = statement;
      }
      hazards.note(operation, position);
      for (const ir::Region& nested : operation.regions) {
        place(nested);
      }
    }
  }

  static bool elects_for_next_branch(const ir::Region& region, std::size_t position) {
    const ir::Operation& next = region.at(position + 1);
    return region[position].opcode == ir::Opcode::elect && next.opcode == ir::Opcode::branch &&
           next.operands == region[position].results;
  }

  std::vector<ValueUse> values_;
  std::vector<VariableUse> variables_;
  std::vector<ir::Opcode> opcodes_;
};

}  // namespace cubist::cuda
