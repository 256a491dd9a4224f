module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module cubist.ir;

namespace cubist::ir {
namespace {

using detail::concat;
using detail::join;

/// Far beyond any memory, and small enough that sums of spans cannot overflow.
constexpr i64 max_span_bytes = i64{1} << 60;

std::span<const i64> extents_of(const ArgumentValue& tensor) {
  return std::span(tensor.extents).first(static_cast<std::size_t>(tensor.rank));
}

std::span<const i64> strides_of(const ArgumentValue& tensor) {
  return std::span(tensor.strides).first(static_cast<std::size_t>(tensor.rank));
}

bool is_empty(const ArgumentValue& tensor) {
  return std::ranges::count(extents_of(tensor), 0) != 0;
}

std::string describe_kind(bool is_tensor, DType type, int rank) {
  return is_tensor ? concat("a rank-", rank, " tensor of ", name_of(type))
                   : concat("a scalar ", name_of(type));
}

[[noreturn]] void refuse_count(const Plan& plan, std::size_t given) {
  std::vector<std::string> names;
  names.reserve(plan.arguments.size());
  for (const Argument& argument : plan.arguments) {
    names.push_back(argument.name);
  }
  throw InputError(concat("expected ", names.size(), names.size() == 1 ? " argument" : " arguments",
                          " (", join(names), "), but got ", given));
}

[[noreturn]] void refuse_kind(const Argument& argument, const ArgumentValue& value) {
  throw InputError(concat("argument '", argument.name, "' must be ",
                          describe_kind(argument.is_tensor, argument.type, argument.rank),
                          ", but is ", describe_kind(value.is_tensor, value.type, value.rank)));
}

[[noreturn]] void refuse_tensor(const Argument& argument, const ArgumentValue& tensor,
                                std::string_view reason) {
  throw InputError(concat("argument '", argument.name, "', with extents [",
                          join(extents_of(tensor)), "] and strides [", join(strides_of(tensor)),
                          "], ", reason));
}

void check_elements(const Argument& argument, const ArgumentValue& tensor) {
  const auto extents = extents_of(tensor);
  const auto strides = strides_of(tensor);
  const int size = size_of(tensor.type);
  f64 reach = 0;  // in floating point, where it cannot overflow
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    reach += static_cast<f64>(extents[axis] - 1) * static_cast<f64>(strides[axis]);
    if (argument.access != Access::in && extents[axis] > 1 && strides[axis] == 0) {
      refuse_tensor(argument, tensor,
                    concat("is written, but overlaps itself: axis ", axis, " has stride 0"));
    }
  }
  if (reach * size >= static_cast<f64>(max_span_bytes)) {
    refuse_tensor(argument, tensor, "spans 2^60 bytes or more");
  }
  if (tensor.bits == 0) {
    refuse_tensor(argument, tensor, "is not empty, but its address is null");
  }
  if (const u64 excess = tensor.bits & static_cast<u64>(size - 1); excess != 0) {
    refuse_tensor(argument, tensor,
                  concat("must start at a multiple of ", size, " bytes, the size of ",
                         name_of(tensor.type), ", but starts ", excess, " past one"));
  }
}

void check_argument(const Argument& argument, const ArgumentValue& value) {
  if (value.is_tensor != argument.is_tensor || value.type != argument.type ||
      (value.is_tensor && value.rank != argument.rank)) {
    refuse_kind(argument, value);
  }
  if (!value.is_tensor) {
    return;
  }
  const auto is_negative = [](i64 number) { return number < 0; };
  if (std::ranges::any_of(extents_of(value), is_negative)) {
    refuse_tensor(argument, value, "has a negative extent");
  }
  if (std::ranges::any_of(strides_of(value), is_negative)) {
    refuse_tensor(argument, value, "has a negative stride");
  }
  if (!is_empty(value)) {
    check_elements(argument, value);
  }
}

bool is_same_view(const ArgumentValue& a, const ArgumentValue& b) {
  if (a.bits != b.bits || a.type != b.type || !std::ranges::equal(extents_of(a), extents_of(b))) {
    return false;
  }
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.extents.at(axis) > 1 && a.strides.at(axis) != b.strides.at(axis)) {
      return false;
    }
  }
  return true;
}

void check_pair(const Plan& plan, std::span<const ArgumentValue> values, int written, int other) {
  if (!may_overlap(values[written], values[other])) {
    return;
  }
  const Argument& first = plan.arguments[written];
  const Argument& second = plan.arguments[other];
  const bool in_place = first.in_place_with == other || second.in_place_with == written;
  if (in_place && is_same_view(values[written], values[other])) {
    return;
  }
  throw InputError(concat("argument '", first.name, "' is written, but overlaps argument '",
                          second.name, "'; pass tensors that share no element",
                          in_place ? ", or the very same view for both"
                                   : "; a kernel of your own can allow it with in_place_with()"));
}

void check_aliasing(const Plan& plan, std::span<const ArgumentValue> values) {
  const auto count = static_cast<int>(values.size());
  const auto is_written = [&](int i) { return plan.arguments[i].access != Access::in; };
  for (int written = 0; written < count; ++written) {
    if (!is_written(written)) {
      continue;
    }
    for (int other = 0; other < count; ++other) {
      if (other > written || !is_written(other)) {
        check_pair(plan, values, written, other);
      }
    }
  }
}

[[noreturn]] void refuse_check(const Check& check, const Binding& binding) {
  std::string message;
  std::string_view rest = check.message;
  for (const ExpressionId value : check.values) {
    const auto hole = rest.find("{}");
    if (hole == std::string_view::npos) {
      break;
    }
    message += concat(rest.substr(0, hole), binding[value]);
    rest.remove_prefix(hole + 2);
  }
  throw InputError(concat(message, rest));
}

/// How far a tensor's bytes reach past its address when both are taken modulo `period`.
u64 reach_modulo(const ArgumentValue& tensor, u64 period) {
  const auto size = static_cast<u64>(size_of(tensor.type));
  u64 reach = size;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const u64 step = static_cast<u64>(tensor.strides.at(axis)) * size % period;
    reach += static_cast<u64>(tensor.extents.at(axis) - 1) * step;
  }
  return reach;
}

/// Whether the tensors keep to different parts of each repeat of one of `a`'s strides.
bool interleaves(const ArgumentValue& a, const ArgumentValue& b) {
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.extents.at(axis) == 1 || a.strides.at(axis) == 0) {
      continue;
    }
    const auto period = static_cast<u64>(a.strides.at(axis) * size_of(a.type));
    const u64 gap = ((b.bits % period) + period - (a.bits % period)) % period;
    if (reach_modulo(a, period) <= gap && gap + reach_modulo(b, period) <= period) {
      return true;
    }
  }
  return false;
}

/// False if it overflows or divides by zero.
inline bool compute(ExpressionKind kind, i64 left, i64 right, i64& result) {
  switch (kind) {
    case ExpressionKind::add:
      return !__builtin_add_overflow(left, right, &result);
    case ExpressionKind::subtract:
      return !__builtin_sub_overflow(left, right, &result);
    case ExpressionKind::multiply:
      return !__builtin_mul_overflow(left, right, &result);
    case ExpressionKind::equal:
      result = left == right ? 1 : 0;
      return true;
    case ExpressionKind::less_equal:
      result = left <= right ? 1 : 0;
      return true;
    case ExpressionKind::divide:
      result = evaluate(kind, left, right);
      return right != 0 && (right != -1 || left != std::numeric_limits<i64>::min());
    case ExpressionKind::remainder: {
      // Every launch checks alignments, which this keeps out of a 64-bit division.
      const bool is_mask = left >= 0 && right > 0 && (right & (right - 1)) == 0;
      result = is_mask ? left & (right - 1) : evaluate(kind, left, right);
      return right != 0;
    }
    default:
      result = evaluate(kind, left, right);
      return true;
  }
}

/// For each expression that has no value, the one that overflowed or divided by zero.
using Causes = std::vector<std::optional<ExpressionId>>;

Causes trace_causes(const Plan& plan, const Binding& binding) {
  const std::vector<bool> conditions = find_conditions(plan);
  Causes causes(plan.expressions.size());
  for (std::size_t i = 0; i < causes.size(); ++i) {
    const Expression& node = plan.expressions[i];
    if (!node.is_binary()) {
      continue;
    }
    const auto settles = [&](ExpressionId operand) {
      return !causes[index(operand)] &&
             ((node.kind == ExpressionKind::multiply && binding[operand] == 0) ||
              (node.kind == ExpressionKind::max && conditions[i] && binding[operand] == 1));
    };
    if (std::ranges::any_of(node.operands, settles)) {
      continue;
    }
    const auto [left, right] = node.operands;
    causes[i] = causes[index(left)] ? causes[index(left)] : causes[index(right)];
    if (i64 unused = 0; !causes[i] && !compute(node.kind, binding[left], binding[right], unused)) {
      causes[i] = static_cast<ExpressionId>(i);
    }
  }
  return causes;
}

[[noreturn]] void refuse_arithmetic(const Plan& plan, const Binding& binding, ExpressionId id) {
  const auto [left, right] = plan[id].operands;
  const auto line = plan.lines.find(plan[id].location);
  const std::string size = concat(line == plan.lines.end() ? "" : line->second + ": ", "the size ",
                                  formula_of(plan, id));
  if (binding[right] == 0) {
    throw InputError(concat(size, " divides ", binding[left],
                            " by zero; if the divisor may be 0, divide by max(divisor, 1)"));
  }
  throw InputError(concat(size, " overflows 64 bits: its operands are ", binding[left], " and ",
                          binding[right]));
}

/// For a call at which some arithmetic failed. A check that fails without depending on that
/// arithmetic gives a clearer error, so it is reported first.
void check_needed_values(const Plan& plan, const Binding& binding) {
  const Causes causes = trace_causes(plan, binding);
  const auto need = [&](ExpressionId id) {
    if (const std::optional<ExpressionId> cause = causes[index(id)]) {
      refuse_arithmetic(plan, binding, *cause);
    }
  };
  for (const Check& check : plan.checks) {
    if (!causes[index(check.condition)] && binding[check.condition] == 0) {
      refuse_check(check, binding);
    }
  }
  for (const Check& check : plan.checks) {
    need(check.condition);
  }
  for (const Scratch& scratch : plan.scratch) {
    need(scratch.offset);
    need(scratch.bytes);
  }
  for (const Launch& launch : plan.launches) {
    need(launch.blocks);
    if (binding[launch.blocks] != 0) {
      std::ranges::for_each(inputs_of(launch), need);
    }
  }
}

}  // namespace

i64 ArgumentValue::span_bytes() const {
  if (is_empty(*this)) {
    return 0;
  }
  i64 last = 0;
  for (int axis = 0; axis < rank; ++axis) {
    last += (extents.at(axis) - 1) * strides.at(axis);
  }
  return (last + 1) * size_of(type);
}

bool may_overlap(const ArgumentValue& a, const ArgumentValue& b) {
  if (!a.is_tensor || !b.is_tensor) {
    return false;
  }
  const ArgumentValue& lower = a.bits <= b.bits ? a : b;
  const ArgumentValue& upper = a.bits <= b.bits ? b : a;
  if (static_cast<u64>(lower.span_bytes()) <= upper.bits - lower.bits || is_empty(upper)) {
    return false;
  }
  return !interleaves(a, b) && !interleaves(b, a);
}

std::vector<ExpressionId> address_dependents(const Plan& plan) {
  std::vector<bool> depends(plan.expressions.size());
  std::vector<ExpressionId> dependents;
  for (std::size_t i = 0; i < depends.size(); ++i) {
    const Expression& node = plan.expressions[i];
    depends[i] = node.is_binary()
                     ? depends[index(node.operands[0])] || depends[index(node.operands[1])]
                     : node.kind == ExpressionKind::address;
    if (depends[i]) {
      dependents.push_back(static_cast<ExpressionId>(i));
    }
  }
  return dependents;
}

bool Binding::move(const Plan& plan, std::span<const ArgumentValue> arguments,
                   std::span<const ExpressionId> moving) {
  bool is_sound = std::ranges::all_of(arguments, [](const ArgumentValue& value) {
    return !value.is_tensor ||
           (value.bits != 0 && (value.bits & static_cast<u64>(size_of(value.type) - 1)) == 0);
  });
  for (const ExpressionId id : moving) {
    const Expression& node = plan[id];
    i64& value = values_[index(id)];
    if (node.is_binary()) {
      is_sound &= compute(node.kind, (*this)[node.operands[0]], (*this)[node.operands[1]], value);
    } else {
      value = static_cast<i64>(arguments[node.argument].bits);
    }
  }
  for (const Check& check : plan.checks) {
    is_sound &= (*this)[check.condition] != 0;
  }
  if (is_sound) {
    check_aliasing(plan, arguments);
  }
  return is_sound;
}

void Binding::bind(const Plan& plan, std::span<const ArgumentValue> arguments,
                   const Capacity& capacity, u64 workspace) {
  if (arguments.size() != plan.arguments.size()) {
    refuse_count(plan, arguments.size());
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    check_argument(plan.arguments[i], arguments[i]);
  }

  bool all_computed = true;
  const auto value_of = [&](const Expression& expression) -> i64 {
    switch (expression.kind) {
      case ExpressionKind::constant:
        return expression.constant;
      case ExpressionKind::address:
        return static_cast<i64>(arguments[expression.argument].bits);
      case ExpressionKind::extent:
        return arguments[expression.argument].extents[expression.axis];
      case ExpressionKind::stride:
        return arguments[expression.argument].strides[expression.axis];
      case ExpressionKind::scalar:
        return to_integer(arguments[expression.argument].type, arguments[expression.argument].bits);
      case ExpressionKind::sm_count:
        return capacity.sm_count;
      case ExpressionKind::resident_clusters:
        return capacity.resident_clusters.at(expression.argument);
      case ExpressionKind::workspace:
        return static_cast<i64>(workspace);
      default: {
        i64 result = 0;
        all_computed &= compute(expression.kind, values_[index(expression.operands[0])],
                                values_[index(expression.operands[1])], result);
        return result;
      }
    }
  };
  values_.resize(plan.expressions.size());
  i64* next = values_.data();
  for (const Expression& expression : plan.expressions) {
    *next++ = value_of(expression);
  }

  if (!all_computed) {
    check_needed_values(plan, *this);
  }
  for (const Check& check : plan.checks) {
    if (values_[index(check.condition)] == 0) {
      refuse_check(check, *this);
    }
  }
  check_aliasing(plan, arguments);

  workspace_bytes_ = 0;
  for (const Scratch& scratch : plan.scratch) {
    i64 end = 0;
    if (!compute(ExpressionKind::add, (*this)[scratch.offset], (*this)[scratch.bytes], end)) {
      throw InputError("the workspace would have 2^63 bytes or more");
    }
    workspace_bytes_ = std::max(workspace_bytes_, end);
  }
}

}  // namespace cubist::ir
