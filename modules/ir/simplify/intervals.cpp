// Interval arithmetic, on a kernel's operations and on the plan's.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <optional>
#include <vector>

module cubist.ir;

import :facts;

namespace cubist::ir {
namespace {

/// For a function that is monotonic in each operand.
template <class Function>
Interval from_corners(Interval a, Interval b, Function function) {
  const auto [low, high] = std::minmax({function(a.low, b.low), function(a.low, b.high),
                                        function(a.high, b.low), function(a.high, b.high)});
  return {low, high};
}

std::optional<Interval> product(Interval a, Interval b) {
  const Interval safe = Interval::of(DType::i64);
  if (!safe.contains(a) || !safe.contains(b)) {
    return std::nullopt;
  }
  return from_corners(a, b, [](Wide x, Wide y) { return x * y; });
}

std::optional<Interval> quotient(Interval a, Interval b) {
  if (b.low > 0) {
    return from_corners(a, b, [](Wide x, Wide y) { return x / y; });
  }
  return a.low >= 0 && b.low == 0 ? std::optional(Interval{0, a.high}) : std::nullopt;
}

Interval remainder(Interval a, Interval b) {
  const Interval toward_zero{std::min<Wide>(a.low, 0), std::max<Wide>(a.high, 0)};
  return b.low > 0 ? toward_zero.meet({1 - b.high, b.high - 1}) : toward_zero;
}

std::optional<Interval> conjunction(Interval a, Interval b) {
  if (a.low < 0 && b.low < 0) {
    return std::nullopt;
  }
  return Interval{0, std::min(a.low >= 0 ? a.high : b.high, b.low >= 0 ? b.high : a.high)};
}

/// Of `|` and `^`.
std::optional<Interval> merged_bits(Interval a, Interval b) {
  if (a.low < 0 || b.low < 0) {
    return std::nullopt;
  }
  const Wide all_ones = (Wide{1} << std::bit_width(static_cast<u64>(a.high | b.high))) - 1;
  return Interval{0, std::min(all_ones, a.high + b.high)};
}

/// The interval of the results as if they never wrapped.
std::optional<Interval> unwrapped(Opcode opcode, int width, Interval a, Interval b) {
  const bool plain_shift = Interval{0, width - 1}.contains(b);
  switch (opcode) {
    case Opcode::add:
      return Interval{a.low + b.low, a.high + b.high};
    case Opcode::subtract:
      return Interval{a.low - b.high, a.high - b.low};
    case Opcode::multiply:
      return product(a, b);
    case Opcode::divide:
      return quotient(a, b);
    case Opcode::remainder:
      return remainder(a, b);
    case Opcode::min:
      return Interval{std::min(a.low, b.low), std::min(a.high, b.high)};
    case Opcode::max:
      return Interval{std::max(a.low, b.low), std::max(a.high, b.high)};
    case Opcode::negate:
      return Interval{-a.high, -a.low};
    case Opcode::abs:
      return Interval{0, std::max(-a.low, a.high)};
    case Opcode::bit_and:
      return conjunction(a, b);
    case Opcode::bit_or:
    case Opcode::bit_xor:
      return merged_bits(a, b);
    case Opcode::shift_left:
      return plain_shift ? product(a, {Wide{1} << b.low, Wide{1} << b.high}) : std::nullopt;
    case Opcode::shift_right:
      return plain_shift ? from_corners(a, b, [](Wide x, Wide count) { return x >> count; })
                         : Interval{std::min<Wide>(a.low, 0), std::max<Wide>(a.high, 0)};
    case Opcode::popcount:
    case Opcode::leading_zeros:
      return Interval{0, width};
    case Opcode::convert:
    case Opcode::bit_cast:
      return a;
    case Opcode::checked_index:
      return Interval{0, std::max<Wide>(b.high - 1, 0)}.meet(a);
    default:
      return std::nullopt;
  }
}

Opcode opcode_of(ExpressionKind kind) {
  constexpr std::array opcodes{Opcode::add,    Opcode::subtract,  Opcode::multiply,
                               Opcode::divide, Opcode::remainder, Opcode::min,
                               Opcode::max,    Opcode::equal,     Opcode::less_equal};
  return opcodes.at(index(kind) - index(ExpressionKind::add));
}

Interval leaf_range(const Plan& plan, const Expression& leaf) {
  const Interval any = Interval::of(DType::i64);
  switch (leaf.kind) {
    case ExpressionKind::constant:
      return {leaf.constant, leaf.constant};
    case ExpressionKind::extent:
    case ExpressionKind::stride:
      return {0, any.high};
    case ExpressionKind::sm_count:
    case ExpressionKind::resident_clusters:
      return {1, Interval::of(DType::i32).high};
    case ExpressionKind::scalar: {
      const DType type = plan.arguments[leaf.argument].type;
      return is_integral(type) && type != DType::u64 ? Interval::of(type) : any;
    }
    case ExpressionKind::equal:
    case ExpressionKind::less_equal:
      return {0, 1};
    default:
      return any;
  }
}

}  // namespace

Wide to_wide(DType type, u64 bits) {
  return is_signed_integer(type) ? Wide{to_integer(type, bits)} : Wide{bits};
}

Interval Interval::of(DType type) {
  const Wide count = Wide{wrap_to(type, -1)} + 1;
  return is_signed_integer(type) ? Interval{-count / 2, (count / 2) - 1} : Interval{0, count - 1};
}

Interval Interval::meet(Interval other) const {
  const Interval both{std::max(low, other.low), std::min(high, other.high)};
  return both.low <= both.high ? both : *this;
}

Interval interval_of(Opcode opcode, DType result, const std::array<Interval, 3>& operands) {
  const auto [a, b, c] = operands;
  if (opcode == Opcode::select) {
    return {std::min(b.low, c.low), std::max(b.high, c.high)};
  }
  const Interval any = Interval::of(result);
  const auto interval = unwrapped(opcode, 8 * size_of(result), a, b);
  return interval && any.contains(*interval) ? *interval : any;
}

PlanFacts::PlanFacts(const Plan& plan) {
  for (const Expression& expression : plan.expressions) {
    equals_.push_back(static_cast<ExpressionId>(ranges_.size()));
    ranges_.push_back(leaf_range(plan, expression));
  }
  // The second round lets an equality pass on a limit that was checked after it.
  for (int round = 0; round < 2; ++round) {
    for (const Check& check : plan.checks) {
      assume(plan[check.condition]);
    }
    propagate(plan);
  }
}

ExpressionId PlanFacts::representative(ExpressionId id) const {
  while (equals_[index(id)] != id) {
    id = equals_[index(id)];
  }
  return id;
}

void PlanFacts::propagate(const Plan& plan) {
  for (std::size_t i = 0; i < ranges_.size(); ++i) {
    if (const Expression& node = plan.expressions[i]; node.is_binary()) {
      ranges_[i] = ranges_[i].meet(interval_of(opcode_of(node.kind), DType::i64,
                                               {range(node.operands[0]), range(node.operands[1])}));
    }
  }
}

void PlanFacts::assume(const Expression& condition) {
  if (!condition.is_binary()) {
    return;
  }
  const auto [left, right] = condition.operands;
  Interval& a = ranges_[index(left)];
  Interval& b = ranges_[index(right)];
  if (condition.kind == ExpressionKind::less_equal) {
    a = a.meet({a.low, b.high});
    b = b.meet({a.low, b.high});
  } else if (condition.kind == ExpressionKind::equal) {
    a = a.meet(b);
    b = b.meet(a);
    equals_[index(representative(right))] = representative(left);
  }
}

}  // namespace cubist::ir
