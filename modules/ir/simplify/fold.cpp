// One walk that rebuilds a kernel, learning facts from the control flow around each operation.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.ir;

import :facts;
import :steps;

namespace cubist::ir {
namespace {

/// Whether control can reach the end of a region.
enum class Flow : u8 { continues, leaves };

class Folder {
 public:
  Folder(Kernel& kernel, Launch& launch, const PlanFacts& plan)
      : kernel_(kernel),
        launch_(launch),
        plan_(plan),
        old_values_(std::exchange(kernel.values, {})),
        replacements_(old_values_.size()),
        builder_(kernel),
        facts_(builder_.facts()) {}

  void run() {
    Region old_body = std::exchange(kernel_.body, {});
    builder_.insert_at(kernel_.body, LocationId::unknown);
    make_positions();
    make_parameters();
    fold_into(kernel_.body, old_body);
  }

 private:
  ValueId position(Opcode opcode, Interval range) {
    const ValueId id = builder_.make(opcode, DType::i32, {});
    facts_.assume_within(id, range);
    return id;
  }

  /// Made first, so that every use shares them and their facts. The unused ones die later.
  void make_positions() {
    const Interval blocks =
        Interval{1, Interval::of(DType::i32).high}.meet(plan_.range(launch_.blocks));
    position(Opcode::thread_index, {0, kernel_.block_size - 1});
    position(Opcode::block_size, {kernel_.block_size, kernel_.block_size});
    position(Opcode::cluster_rank, {0, kernel_.cluster_size - 1});
    block_index_ = position(Opcode::block_index, {0, blocks.high - 1});
    facts_.assume(block_index_, Order::less, position(Opcode::block_count, blocks));
  }

  void make_parameters() {
    std::map<std::pair<ExpressionId, DType>, ValueId> made;
    for (std::size_t i = 0; i < kernel_.parameters.size(); ++i) {
      ValueId& parameter = kernel_.parameters[i];
      const DType type = old_values_[index(parameter)].type;
      const ValueId fresh = builder_.opaque(type);
      const ExpressionId given = launch_.parameters[i];
      const ExpressionId source = launch_.parameters[i] = plan_.representative(given);
      if (is_integral(type) && Interval::of(type).contains(plan_.range(given))) {
        facts_.assume_within(fresh, plan_.range(given));
      }
      if (is_integer(type) && size_of(type) >= 4 &&
          source == plan_.representative(launch_.blocks)) {
        facts_.assume(block_index_, Order::less, fresh);
      }
      replace(parameter, made.try_emplace({source, type}, fresh).first->second);
      parameter = fresh;
    }
  }

  void replace(ValueId old, ValueId fresh) {
    replacements_[index(old)] = fresh;
    ValueInfo& value = kernel_.values[index(fresh)];
    if (value.name.empty() && !value.constant) {
      value.name = std::move(old_values_[index(old)].name);
    }
  }

  ValueId current(ValueId old) {
    const ValueInfo& value = old_values_[index(old)];
    return value.constant ? builder_.constant(value.type, *value.constant)
                          : builder_.settled(replacements_[index(old)]);
  }

  void renew_results(Operation& operation) {
    for (ValueId& result : operation.results) {
      const ValueId fresh = builder_.opaque(old_values_[index(result)].type);
      replace(std::exchange(result, fresh), fresh);
    }
  }

  Flow fold_into(Region& out, Region& region) {
    for (Operation& operation : region) {
      Region promises = std::exchange(operation.promises, {});
      fold_into(out, promises);
      for (ValueId& operand : operation.operands) {
        operand = current(operand);
      }
      if (fold_operation(out, operation) == Flow::leaves) {
        return Flow::leaves;
      }
    }
    return Flow::continues;
  }

  /// Folds a region in place, under what `assume` adds to the facts.
  template <class Assume>
  Flow fold_nested(Region& region, const Assume& assume) {
    const Builder::Mark mark = builder_.mark();
    assume();
    Region old = std::exchange(region, {});
    const Flow flow = fold_into(region, old);
    builder_.rewind(mark);
    return flow;
  }

  Flow fold_operation(Region& out, Operation& operation) {
    switch (operation.opcode) {
      case Opcode::branch:
        return fold_branch(out, operation);
      case Opcode::for_loop:
        fold_for_loop(out, operation);
        return Flow::continues;
      case Opcode::loop:
        fold_nested(operation.regions[0], [] {});
        out.push_back(std::move(operation));
        return Flow::continues;
      case Opcode::break_loop:
      case Opcode::continue_loop:
      case Opcode::exit:
        out.push_back(std::move(operation));
        return Flow::leaves;
      default:
        fold_straight(out, operation);
        return Flow::continues;
    }
  }

  void fold_straight(Region& out, Operation& operation) {
    const Opcode opcode = operation.opcode;
    builder_.insert_at(out, operation.location);
    if (info(opcode).effect == Effect::pure || opcode == Opcode::checked_index) {
      replace(operation.results[0], builder_.make(definition_of(operation), operation.attributes));
      return;
    }
    if (const auto element = constant_element(operation)) {
      replace(operation.results[0], *element);
      return;
    }
    if (opcode == Opcode::promise && is_always_kept(operation)) {
      return;
    }
    if (opcode == Opcode::assertion) {
      if (kernel_[operation.operands[0]].constant == 1) {
        return;
      }
      facts_.assume(operation.operands[0], true);
    }
    fold_global_address(operation);
    renew_results(operation);
    // Every lane is here, so the lane that is read knows what this one knows.
    if (opcode == Opcode::shuffle && kernel_.block_size % warp_size == 0 &&
        is_integer(kernel_[operation.results[0]].type)) {
      facts_.assume_within(operation.results[0], facts_.range(operation.operands[0]));
    }
    out.push_back(std::move(operation));
  }

  [[nodiscard]] bool is_always_kept(const Operation& operation) const {
    const auto& promise = operation.get<Promise>();
    const Interval range = facts_.sharp_range(operation.operands[0]);
    return promise.team_warps == 0 && Interval{promise.lowest, promise.highest}.contains(range) &&
           (promise.factor == 1 || (range.is_point() && range.low % promise.factor == 0));
  }

  void fold_global_address(Operation& operation) {
    const Opcode opcode = operation.opcode;
    if (opcode == Opcode::load || opcode == Opcode::store || opcode == Opcode::atomic ||
        opcode == Opcode::copy_async) {
      ValueId& address = operation.operands[opcode == Opcode::copy_async ? 1 : 0];
      if (kernel_[address].type == DType::u64) {
        address = with_outer_offset(builder_, address);
      }
    }
  }

  [[nodiscard]] Definition definition_of(const Operation& operation) const {
    Definition definition{.opcode = operation.opcode,
                          .type = old_values_[index(operation.results[0])].type,
                          .arity = operation.operands.size()};
    std::ranges::copy(operation.operands, definition.operands.begin());
    if (operation.opcode == Opcode::math) {
      definition.attribute = static_cast<u32>(operation.get<MathFunction>());
    } else if (operation.opcode == Opcode::shared_address) {
      definition.attribute = static_cast<u32>(operation.get<SharedBufferId>());
    }
    return definition;
  }

  std::optional<ValueId> constant_element(const Operation& operation) {
    if (operation.opcode != Opcode::read_table) {
      return std::nullopt;
    }
    const Table& table = kernel_[operation.get<TableId>()];
    const auto at = kernel_[operation.operands[0]].constant;
    if (!at || *at >= table.elements.size()) {
      return std::nullopt;
    }
    return builder_.constant(table.type, table.elements[*at]);
  }

  Flow fold_branch(Region& out, Operation& branch) {
    const ValueId condition = branch.operands[0];
    if (const auto known = kernel_[condition].constant) {
      return fold_into(out, branch.regions[*known != 0 ? 0 : 1]);
    }
    const Flow taken = fold_nested(branch.regions[0], [&] { facts_.assume(condition, true); });
    const Flow other = fold_nested(branch.regions[1], [&] { facts_.assume(condition, false); });
    out.push_back(std::move(branch));
    if (taken == other) {
      return taken;
    }
    facts_.assume(condition, taken == Flow::continues);
    return Flow::continues;
  }

  [[nodiscard]] Interval counter_range(ValueId start, ValueId stop, ValueId step) const {
    const Interval first = facts_.sharp_range(start);
    const Interval stride = facts_.range(step);
    Interval range{first.low, facts_.sharp_range(stop).high - 1};
    if (first.is_point() && stride.is_point() && stride.low > 0) {
      range.high -= (range.high - range.low) % stride.low;
    }
    return range;
  }

  void fold_for_loop(Region& out, Operation& loop) {
    const ValueId start = loop.operands[0];
    const ValueId stop = loop.operands[1];
    if (facts_.proves(stop, Order::less_equal, start)) {
      return;
    }
    renew_results(loop);
    fold_nested(loop.regions[0], [&] {
      facts_.assume_within(loop.results[0], counter_range(start, stop, loop.operands[2]));
      facts_.assume(start, Order::less_equal, loop.results[0]);
      facts_.assume(loop.results[0], Order::less, stop);
    });
    out.push_back(std::move(loop));
  }

  Kernel& kernel_;
  Launch& launch_;
  const PlanFacts& plan_;
  std::vector<ValueInfo> old_values_;
  std::vector<ValueId> replacements_;
  Builder builder_;
  Facts& facts_;
  ValueId block_index_{};
};

}  // namespace

void fold(Kernel& kernel, Launch& launch, const PlanFacts& plan) {
  Folder(kernel, launch, plan).run();
}

}  // namespace cubist::ir
