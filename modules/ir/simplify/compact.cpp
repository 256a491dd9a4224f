// Renumbers the tables of a kernel and of the plan by first use.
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

/// Empties a table, and moves each entry back when its id is first renumbered.
template <class Id, class Entry>
class Renumbering {
 public:
  explicit Renumbering(std::vector<Entry>& table)
      : table_(table), old_(std::exchange(table, {})), ids_(old_.size()) {}

  [[nodiscard]] bool has(Id old) const { return ids_[index(old)].has_value(); }
  Entry& old_entry(Id old) { return old_[index(old)]; }

  void operator()(Id& id) {
    std::optional<Id>& fresh = ids_[index(id)];
    if (!fresh) {
      fresh = static_cast<Id>(table_.size());
      table_.push_back(std::move(old_[index(id)]));
    }
    id = *fresh;
  }

 private:
  std::vector<Entry>& table_;
  std::vector<Entry> old_;
  std::vector<std::optional<Id>> ids_;
};

/// What only promises use is numbered last, so that they leave no trace in the rest.
template <class Visit>
void walk_with_promises(Region& body, const Visit& visit) {
  walk(body, visit);
  walk(body, [&](Operation& operation) { walk(operation.promises, visit); });
}

void compact_values(Kernel& kernel, Launch& launch) {
  std::vector<std::optional<ExpressionId>> sources(kernel.values.size());
  for (std::size_t i = 0; i < kernel.parameters.size(); ++i) {
    sources[index(kernel.parameters[i])] = launch.parameters[i];
  }
  kernel.parameters.clear();
  launch.parameters.clear();

  Renumbering<ValueId, ValueInfo> renumber(kernel.values);
  walk_with_promises(kernel.body, [&](Operation& operation) {
    for (ValueId& operand : operation.operands) {
      const auto source = std::exchange(sources[index(operand)], std::nullopt);
      renumber(operand);
      if (source) {
        kernel.parameters.push_back(operand);
        launch.parameters.push_back(*source);
      }
    }
    for (ValueId& result : operation.results) {
      renumber(result);
    }
  });
}

void compact_attributes(Kernel& kernel, Launch& launch) {
  Renumbering<VariableId, Variable> variables(kernel.variables);
  Renumbering<TableId, Table> tables(kernel.tables);
  Renumbering<int, TensorMapRecipe> maps(launch.tensor_maps);
  walk_with_promises(kernel.body, [&](Operation& operation) {
    if (auto* variable = std::get_if<VariableId>(&operation.attributes)) {
      variables(*variable);
    } else if (auto* table = std::get_if<TableId>(&operation.attributes)) {
      tables(*table);
    } else if (auto* copy = std::get_if<TensorCopy>(&operation.attributes)) {
      maps(copy->map);
    } else if (auto* mma = std::get_if<Wgmma>(&operation.attributes)) {
      variables(mma->accumulator.variable);
      if (mma->a_registers) {
        variables(mma->a_registers->variable);
      }
    }
  });
}

/// Renumbers an expression after its operands, without recursion.
void renumber_tree(Renumbering<ExpressionId, Expression>& renumber, ExpressionId& root) {
  std::vector<ExpressionId> path{root};
  while (!path.empty()) {
    ExpressionId id = path.back();
    Expression& node = renumber.old_entry(id);
    if (node.is_binary() && !renumber.has(id)) {
      auto& [left, right] = node.operands;
      if (!renumber.has(left) || !renumber.has(right)) {
        path.push_back(renumber.has(left) ? right : left);
        continue;
      }
      renumber(left);
      renumber(right);
    }
    renumber(id);
    path.pop_back();
  }
  renumber(root);
}

}  // namespace

void compact(Kernel& kernel, Launch& launch) {
  compact_values(kernel, launch);
  compact_attributes(kernel, launch);
}

void compact(Plan& plan) {
  Renumbering<ExpressionId, Expression> renumbering(plan.expressions);
  const auto renumber = [&](ExpressionId& id) { renumber_tree(renumbering, id); };
  const auto renumber_all = [&](std::vector<ExpressionId>& ids) {
    for (ExpressionId& id : ids) {
      renumber(id);
    }
  };
  for (Check& check : plan.checks) {
    renumber(check.condition);
    renumber_all(check.values);
  }
  for (Scratch& scratch : plan.scratch) {
    renumber(scratch.offset);
    renumber(scratch.bytes);
  }
  for (Launch& launch : plan.launches) {
    renumber(launch.blocks);
    renumber_all(launch.parameters);
    for (TensorMapRecipe& map : launch.tensor_maps) {
      renumber(map.address);
      renumber_all(map.extents);
      renumber_all(map.byte_strides);
    }
  }
}

}  // namespace cubist::ir
