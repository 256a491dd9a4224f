// The host divides sizes before the launch, wherever in the kernel the division is written, and
// refuses a divisor of zero. This lifts that refusal when sizes alone show that no thread gets to
// the division: the grid or a loop around it is empty, or a staged condition on the way is false.
module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <optional>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

using ir::Opcode;
using ir::ValueId;
using Kind = ir::ExpressionKind;

/// How many operations are followed back from a condition.
constexpr int deepest = 6;

Condition truth(bool value) {
  return Condition{value ? 1 : 0};
}

bool is_positive(const ir::Plan& plan, ir::ExpressionId id, int depth = 0) {
  const ir::Expression& node = plan[id];
  if (node.kind == Kind::max && depth < deepest) {
    return is_positive(plan, node.operands[0], depth + 1) ||
           is_positive(plan, node.operands[1], depth + 1);
  }
  return node.kind == Kind::sm_count || node.kind == Kind::resident_clusters ||
         (node.kind == Kind::constant && node.constant > 0);
}

bool ends_in_jump(const ir::Region& region) {
  return !region.empty() &&
         (region.back().opcode == Opcode::exit || region.back().opcode == Opcode::break_loop ||
          region.back().opcode == Opcode::continue_loop);
}

/// What sizes say about the values that are visible at the recorder's position.
class HostView {
 public:
  explicit HostView(const KernelRecorder& recorder) : recorder_(&recorder) {}

  void add(const ir::Operation& operation) { visible_.push_back(&operation); }

  /// False only at a launch where no thread sees `condition` equal to `wanted`.
  [[nodiscard]] Condition may_be(bool wanted, ValueId condition, int depth = 0) const {
    if (const std::optional<u64> bits = recorder_->kernel[condition].constant) {
      return truth((*bits != 0) == wanted);
    }
    const ir::Operation* const source = depth < deepest ? definition(condition) : nullptr;
    if (source == nullptr) {
      return truth(true);
    }
    const std::vector<ValueId>& operands = source->operands;
    switch (source->opcode) {
      case Opcode::bit_not:
        return may_be(!wanted, operands[0], depth + 1);
      case Opcode::bit_and:
      case Opcode::bit_or: {
        const Condition left = may_be(wanted, operands[0], depth + 1);
        const Condition right = may_be(wanted, operands[1], depth + 1);
        return (source->opcode == Opcode::bit_and) == wanted ? left & right : left | right;
      }
      case Opcode::convert:
        return may_equal(!wanted, exact(operands[0]), Size{0});
      case Opcode::equal:
      case Opcode::not_equal:
        return may_equal((source->opcode == Opcode::equal) == wanted, exact(operands[0]),
                         exact(operands[1]));
      case Opcode::less:
      case Opcode::less_equal: {
        const bool strictly = (source->opcode == Opcode::less) == wanted;
        return may_precede(operands[wanted ? 0 : 1], operands[wanted ? 1 : 0], strictly);
      }
      default:
        return truth(true);
    }
  }

  [[nodiscard]] Condition may_precede(ValueId low, ValueId high, bool strictly) const {
    const std::optional<Size> limit = exact(high);
    std::optional<Size> least = exact(low);
    if (!least && is_natural(low)) {
      least.emplace(0);
    }
    if (!least || !limit) {
      return truth(true);
    }
    return strictly ? *least < *limit : *least <= *limit;
  }

 private:
  static Condition may_equal(bool wanted, const std::optional<Size>& a,
                             const std::optional<Size>& b) {
    if (!a || !b) {
      return truth(true);
    }
    return wanted ? *a == *b : *a != *b;
  }

  [[nodiscard]] const ir::Operation* definition(ValueId value) const {
    const auto found = std::ranges::find_if(visible_, [&](const ir::Operation* operation) {
      return std::ranges::count(operation->results, value) != 0;
    });
    return found == visible_.end() ? nullptr : *found;
  }

  /// A constant or a parameter, as the size that it is.
  [[nodiscard]] std::optional<Size> exact(ValueId value) const {
    const ir::Kernel& kernel = recorder_->kernel;
    const ir::ValueInfo& info = kernel[value];
    if (!is_integer(info.type) || info.type == DType::u64) {
      return std::nullopt;
    }
    if (info.constant) {
      return Size{ir::to_integer(info.type, *info.constant)};
    }
    const auto found = std::ranges::find(kernel.parameters, value);
    if (found == kernel.parameters.end()) {
      return std::nullopt;
    }
    const ir::ExpressionId id = recorder_->launch.parameters[found - kernel.parameters.begin()];
    const ir::Expression source = Expansion::current().program.plan[id];
    return Size::from_plan(source);
  }

  /// Whether it is an index that is made of positions in the grid, and so is not negative.
  [[nodiscard]] bool is_natural(ValueId value, int depth = 0) const {
    if (const std::optional<Size> size = exact(value)) {
      return size->known() >= 0;
    }
    const ir::Operation* const source = depth < deepest ? definition(value) : nullptr;
    if (source == nullptr) {
      return false;
    }
    const auto natural = [&](ValueId operand) { return is_natural(operand, depth + 1); };
    switch (source->opcode) {
      case Opcode::thread_index:
      case Opcode::block_index:
      case Opcode::cluster_rank:
        return true;
      case Opcode::for_loop:
      case Opcode::remainder:
        return natural(source->operands[0]);
      case Opcode::add:
      case Opcode::multiply:
      case Opcode::divide:
        return std::ranges::all_of(source->operands, natural);
      case Opcode::convert:
        return recorder_->kernel[value].type == DType::i64 && natural(source->operands[0]);
      default:
        return false;
    }
  }

  const KernelRecorder* recorder_;
  std::vector<const ir::Operation*> visible_;
};

}  // namespace

Size KernelRecorder::guard_division(const Size& result, const Size& divisor) const {
  if (is_positive(expansion_->program.plan, divisor.expression())) {
    return result;
  }
  std::vector<Condition> on_the_way;
  on_the_way.reserve(grid.size());
  for (const Size& blocks : grid) {
    on_the_way.push_back(blocks != 0);
  }
  HostView view(*this);
  for (const Block& block : blocks_) {
    const ir::Operation& owner = block.owner;
    view.add(owner);
    if (owner.opcode == Opcode::branch) {
      on_the_way.push_back(view.may_be(owner.regions.empty(), owner.operands[0]));
    } else if (owner.opcode == Opcode::for_loop) {
      on_the_way.push_back(view.may_precede(owner.operands[0], owner.operands[1], true));
    }
    for (const ir::Operation& operation : block.operations) {
      view.add(operation);
      if (operation.opcode == Opcode::branch && ends_in_jump(operation.regions[0])) {
        on_the_way.push_back(view.may_be(false, operation.operands[0]));
      }
    }
  }
  const Condition is_reached =
      std::accumulate(on_the_way.begin(), on_the_way.end(), truth(true), std::bit_and{});
  return is_reached.is_certain() ? result : (is_reached | (divisor != 0)).bit() * result;
}

void check_static_divisions(Expansion& expansion) {
  const ir::Plan& plan = expansion.program.plan;
  // For each expression that has a value at no launch, the division that is the cause.
  std::vector<const ir::Expression*> causes;
  causes.reserve(plan.expressions.size());
  const auto cause_of = [&](const ir::Expression& node) -> const ir::Expression* {
    if (!node.is_binary()) {
      return nullptr;
    }
    const auto [left, right] = node.operands;
    const auto may_guard = [&](ir::ExpressionId operand) {
      return causes[ir::index(operand)] == nullptr && plan[operand].kind != Kind::constant;
    };
    if ((node.kind == Kind::multiply || node.kind == Kind::max) &&
        std::ranges::any_of(node.operands, may_guard)) {
      return nullptr;
    }
    if ((node.kind == Kind::divide || node.kind == Kind::remainder) &&
        plan[right] == ir::Expression{}) {
      return &node;
    }
    return causes[ir::index(causes[ir::index(left)] != nullptr ? left : right)];
  };
  for (const ir::Expression& node : plan.expressions) {
    causes.push_back(cause_of(node));
  }
  const auto need = [&](ir::ExpressionId id) {
    if (const ir::Expression* const cause = causes[ir::index(id)]) {
      expansion.call_site = cause->location;
      refuse(divided_by_zero);
    }
  };
  for (const ir::Check& check : plan.checks) {
    need(check.condition);
  }
  const ir::Launch& launch = expansion.kernel().launch;
  need(launch.blocks);
  if (plan[launch.blocks] != ir::Expression{}) {
    std::ranges::for_each(ir::inputs_of(launch), need);
  }
}

}  // namespace cubist::detail
