// What can be read off a plan without any arguments.
module;
#include <array>
#include <cstddef>
#include <string>
#include <vector>

module cubist.ir;

namespace cubist::ir {
namespace {

using detail::concat;

std::string leaf_formula(const Plan& plan, const Expression& leaf) {
  const auto argument = [&] { return plan.arguments.at(leaf.argument).name; };
  switch (leaf.kind) {
    case ExpressionKind::address:
      return concat("the address of ", argument());
    case ExpressionKind::extent:
      return concat(argument(), ".extent(", leaf.axis, ')');
    case ExpressionKind::stride:
      return concat(argument(), ".stride(", leaf.axis, ')');
    case ExpressionKind::scalar:
      return argument();
    case ExpressionKind::sm_count:
      return "s.sm_count()";
    case ExpressionKind::workspace:
      return "the address of the workspace";
    case ExpressionKind::resident_clusters:
      return "s.resident_clusters()";
    default:
      return concat(leaf.constant);
  }
}

std::string formula(const Plan& plan, ExpressionId id, int depth, bool is_operand) {
  constexpr int deepest = 3;
  const Expression& node = plan[id];
  if (!node.is_binary()) {
    return leaf_formula(plan, node);
  }
  if (depth == deepest) {
    return "...";
  }
  constexpr std::array signs{"+", "-", "*", "/", "%", "min", "max", "==", "<="};
  const std::string sign = signs.at(index(node.kind) - index(ExpressionKind::add));
  const bool is_call = node.kind == ExpressionKind::min || node.kind == ExpressionKind::max;
  const std::string left = formula(plan, node.operands[0], depth + 1, !is_call);
  const std::string right = formula(plan, node.operands[1], depth + 1, !is_call);
  if (is_call) {
    return concat(sign, '(', left, ", ", right, ')');
  }
  return concat(is_operand ? "(" : "", left, ' ', sign, ' ', right, is_operand ? ")" : "");
}

}  // namespace

std::vector<bool> find_conditions(const Plan& plan) {
  std::vector<bool> found(plan.expressions.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    const Expression& node = plan.expressions[i];
    const auto [left, right] = node.operands;
    switch (node.kind) {
      case ExpressionKind::equal:
      case ExpressionKind::less_equal:
        found[i] = true;
        break;
      case ExpressionKind::subtract:
        found[i] = plan[left] == Expression{.constant = 1} && found[index(right)];
        break;
      case ExpressionKind::multiply:
      case ExpressionKind::max:
        found[i] = found[index(left)] && found[index(right)];
        break;
      default:
        break;
    }
  }
  return found;
}

std::string formula_of(const Plan& plan, ExpressionId id) {
  return formula(plan, id, 0, false);
}

std::vector<ExpressionId> inputs_of(const Launch& launch) {
  std::vector<ExpressionId> inputs = launch.parameters;
  for (const TensorMapRecipe& map : launch.tensor_maps) {
    inputs.push_back(map.address);
    inputs.insert(inputs.end(), map.extents.begin(), map.extents.end());
    inputs.insert(inputs.end(), map.byte_strides.begin(), map.byte_strides.end());
  }
  return inputs;
}

}  // namespace cubist::ir
