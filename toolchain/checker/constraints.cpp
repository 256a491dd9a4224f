// Finds arguments that pass a plan's checks. The common checks are read off directly: a fixed
// extent, two that agree, a multiple, a dense layout. A local search meets the rest.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

module cubist.checker;

namespace cubist::checker {
namespace {

using ir::ExpressionId;
using ir::index;
using Kind = ir::ExpressionKind;

constexpr i64 longest = std::numeric_limits<i32>::max();

i64 rounded_up(i64 number, i64 multiple) {
  return ceil_div(number, multiple) * multiple;
}

void add_nodes(const ir::Plan& plan, ExpressionId id, std::set<ExpressionId>& nodes) {
  if (nodes.insert(id).second && plan[id].is_binary()) {
    add_nodes(plan, plan[id].operands[0], nodes);
    add_nodes(plan, plan[id].operands[1], nodes);
  }
}

/// Shrinking costs more than growing, since a check often has an exception for an extent of 1.
f64 distance(i64 from, i64 to) {
  const f64 doublings = std::log2(static_cast<f64>(to + 1) / static_cast<f64>(from + 1));
  return doublings < 0 ? -3 * doublings : doublings / 2;
}

/// Adds `change` to the unknown's whole group. False if one of them cannot take it.
bool shift_group(Sizes& sizes, const Groups& groups, int unknown, i64 change,
                 const std::map<int, i64>& fixed) {
  for (int other = 0; other < std::ssize(sizes); ++other) {
    if (groups[other] == groups[unknown]) {
      sizes[other] += change;
      if (sizes[other] < 1 || fixed.contains(other)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

Constraints::Constraints(const Program& program, const Uses& uses, int sm_count, bool pads_rows)
    : multiples(uses.unknowns.size(), 1),
      plan_(program.plan),
      uses_(uses),
      capacity_(ir::modelled_capacity(program, sm_count)),
      pads_rows_(pads_rows) {
  const std::vector<bool> conditions = ir::find_conditions(plan_);
  for (const ir::Check& check : plan_.checks) {
    add(check.condition, conditions);
  }
}

void Constraints::add(ExpressionId condition, const std::vector<bool>& conditions) {
  if (plan_[condition].kind == Kind::multiply && conditions[index(condition)]) {
    add(plan_[condition].operands[0], conditions);
    add(plan_[condition].operands[1], conditions);
    return;
  }
  conditions_.push_back(condition);

  // Of alternatives, the first is the rule and the others are its exceptions.
  ExpressionId rule = condition;
  while (plan_[rule].kind == Kind::max) {
    rule = plan_[rule].operands[0];
  }
  if (const auto [left, right] = plan_[rule].operands; plan_[rule].kind == Kind::equal) {
    if (rule == condition) {
      equations.push_back(uses_.leaves[index(rule)]);
    }
    learn_from(left, right, rule == condition);
    if (plan_[left].kind != Kind::stride) {
      learn_from(right, left, rule == condition);
    }
  }
}

void Constraints::learn_from(ExpressionId side, ExpressionId other, bool always_holds) {
  const auto unknown_of = [&](ExpressionId id) {
    const bool is_one = !plan_[id].is_binary() && uses_.leaves[index(id)].any();
    return is_one ? std::optional{members_of(uses_.leaves[index(id)]).front()} : std::nullopt;
  };
  const ir::Expression& node = plan_[side];
  if (node.kind == Kind::stride) {
    strides_.emplace(Axis{node.argument, node.axis}, other);
  } else if (node.kind == Kind::remainder && plan_[other] == ir::Expression{}) {
    const ir::Expression& dividend = plan_[node.operands[0]];
    const i64 factor = std::clamp<i64>(plan_[node.operands[1]].constant, 1, longest);
    if (dividend.kind == Kind::stride) {
      i64& multiple =
          stride_multiples_.emplace(Axis{dividend.argument, dividend.axis}, 1).first->second;
      multiple = std::lcm(multiple, factor);
    } else if (const std::optional<int> unknown = unknown_of(node.operands[0])) {
      multiples[*unknown] = std::lcm(multiples[*unknown], factor);
    }
  } else if (const std::optional<int> unknown = unknown_of(side); unknown && always_holds) {
    if (plan_[other].kind == Kind::constant) {
      fixed.emplace(*unknown, plan_[other].constant);
    } else if (const std::optional<int> partner = unknown_of(other)) {
      equalities.emplace(*unknown, *partner);
    }
  }
}

void Constraints::lay_out(int argument, const std::vector<i64>& values,
                          ir::ArgumentValue& tensor) const {
  i64 span = 1;
  const auto place = [&](int axis, i64 stride) {
    tensor.strides[axis] = stride;
    span = std::max(span, ir::evaluate(Kind::multiply, stride, tensor.extents[axis]));
    span = std::min(span, i64{1} << 60);
  };
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (const auto given = strides_.find({argument, axis}); given != strides_.end()) {
      place(axis, values[index(given->second)]);
    }
  }
  // A gap after each row shows an access that runs past it. It keeps the rows' alignment.
  const bool pads = pads_rows_ && uses_.arguments[argument].has_strides_read;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (!strides_.contains({argument, axis})) {
      const auto multiple = stride_multiples_.find({argument, axis});
      const i64 gap = pads && axis == tensor.rank - 2 ? 16 / size_of(tensor.type) : 0;
      place(axis,
            rounded_up(span + gap, multiple == stride_multiples_.end() ? 1 : multiple->second));
    }
  }
}

std::vector<i64> Constraints::evaluate(const Sizes& sizes,
                                       std::vector<ir::ArgumentValue>& arguments) const {
  arguments.clear();
  for (const ir::Argument& argument : plan_.arguments) {
    const auto first = sizes.begin() + uses_.first_unknown[arguments.size()];
    ir::ArgumentValue value{
        .type = argument.type, .is_tensor = argument.is_tensor, .rank = argument.rank};
    if (argument.is_tensor) {
      value.bits = (arguments.size() + 1) << 48;
      std::copy_n(first, argument.rank, value.extents.begin());
    } else if (is_integer(argument.type) || argument.type == DType::boolean) {
      value.bits =
          argument.type == DType::boolean ? *first % 2 : ir::wrap_to(argument.type, *first);
    }
    arguments.push_back(value);
  }

  std::vector<i64> values(plan_.expressions.size());
  const auto value_of = [&](const ir::Expression& node) -> i64 {
    switch (node.kind) {
      case Kind::constant:
      case Kind::workspace:
        return node.constant;
      case Kind::address:
        return static_cast<i64>(arguments[node.argument].bits);
      case Kind::extent:
        return arguments[node.argument].extents[node.axis];
      case Kind::stride:
        return arguments[node.argument].strides[node.axis];
      case Kind::scalar:
        return ir::to_integer(arguments[node.argument].type, arguments[node.argument].bits);
      case Kind::sm_count:
        return capacity_.sm_count;
      case Kind::resident_clusters:
        return capacity_.resident_clusters.at(node.argument);
      default:
        return ir::evaluate(node.kind, values[index(node.operands[0])],
                            values[index(node.operands[1])]);
    }
  };
  // Strides follow from extents, and may then follow from other strides.
  for (int pass = 0;; ++pass) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = value_of(plan_.expressions[i]);
    }
    if (pass == 2) {
      return values;
    }
    for (int argument = 0; argument < std::ssize(arguments); ++argument) {
      lay_out(argument, values, arguments[argument]);
    }
  }
}

std::set<i64> Constraints::candidates(ExpressionId condition, const std::vector<i64>& values,
                                      i64 size, i64 multiple) const {
  std::set<ExpressionId> nodes;
  add_nodes(plan_, condition, nodes);
  std::set<i64> found{static_cast<i64>(std::bit_ceil(static_cast<u64>(size)))};
  const auto offer = [&](i64 near) {
    found.insert({near - 1, near, near + 1, near / multiple * multiple});
  };
  const auto is_size = [](i64 value) { return value > 0 && value <= longest; };
  for (const ExpressionId id : nodes) {
    const ir::Expression& node = plan_[id];
    if (const i64 value = values[index(id)]; is_size(value)) {
      offer(value);
      found.insert(rounded_up(size, std::lcm(value, multiple)));
    }
    if (node.kind != Kind::equal && node.kind != Kind::less_equal) {
      continue;
    }
    const i64 left = std::clamp(values[index(node.operands[0])], -longest, longest);
    const i64 right = std::clamp(values[index(node.operands[1])], -longest, longest);
    for (const auto& [from, to] : {std::pair{left, right}, std::pair{right, left}}) {
      offer(size + to - from);
      offer(from > 0 ? size * to / from : size);
    }
  }
  std::erase_if(found, [&](i64 value) { return !is_size(value); });
  return found;
}

void Constraints::satisfy(Sizes& sizes, const std::vector<Groups>& groupings) const {
  constexpr int most_changes = 64;
  std::vector<ir::ArgumentValue> scratch;
  std::set<Sizes> seen;
  while (seen.insert(sizes).second && std::ssize(seen) < most_changes) {
    const std::vector<i64> values = evaluate(sizes, scratch);
    const auto failed =
        std::ranges::find(conditions_, 0, [&](ExpressionId id) { return values[index(id)]; });
    if (failed == conditions_.end()) {
      return;
    }

    Sizes best = sizes;
    f64 least_cost = std::numeric_limits<f64>::infinity();
    const auto consider = [&](int unknown, i64 size, std::size_t level) {
      Sizes changed = sizes;
      if (!shift_group(changed, groupings[level], unknown, size - sizes[unknown], fixed)) {
        return;
      }
      f64 cost = distance(sizes[unknown], size) + (2 * static_cast<f64>(level));
      if (cost >= least_cost || seen.contains(changed)) {
        return;
      }
      const std::vector<i64> after = evaluate(changed, scratch);
      for (const ExpressionId id : conditions_) {
        cost += after[index(id)] == 0 ? 2 : 0;
      }
      if (after[index(*failed)] != 0 && cost < least_cost) {
        least_cost = cost;
        best = std::move(changed);
      }
    };
    for (const int unknown : members_of(uses_.leaves[index(*failed)])) {
      const i64 size = std::clamp<i64>(sizes[unknown], 0, longest);
      for (const i64 candidate : candidates(*failed, values, size, multiples[unknown])) {
        for (std::size_t level = 0; level < groupings.size(); ++level) {
          consider(unknown, candidate, level);
        }
      }
    }
    sizes = best;
  }
}

std::vector<ir::ArgumentValue> Constraints::arguments(const Sizes& sizes) const {
  std::vector<ir::ArgumentValue> values;
  evaluate(sizes, values);
  return values;
}

std::optional<std::string> Constraints::refusal(const Sizes& sizes) const {
  const std::vector<ir::ArgumentValue> values = arguments(sizes);
  try {
    ir::Binding().bind(plan_, values, capacity_);
  } catch (const InputError& error) {
    return error.what();
  }
  // Rows that are longer than a fixed stride would overlap, and so seem to race.
  for (std::size_t i = 0; i < values.size(); ++i) {
    const ir::ArgumentValue& tensor = values[i];
    const i64 bytes = std::accumulate(
        tensor.extents.begin(), tensor.extents.begin() + tensor.rank, i64{size_of(tensor.type)},
        [](i64 a, i64 b) { return ir::evaluate(Kind::multiply, a, b); });
    if (plan_.arguments[i].access != Access::in && tensor.span_bytes() < bytes) {
      return concat(plan_.arguments[i].name, " would overlap itself, given its strides");
    }
  }
  return std::nullopt;
}

}  // namespace cubist::checker
