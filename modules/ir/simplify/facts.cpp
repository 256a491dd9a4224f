module;
#include <array>
#include <cstddef>
#include <optional>
#include <vector>

module cubist.ir;

import :facts;

namespace cubist::ir {
namespace {

/// The least difference that an order allows.
Wide gap(Order order) {
  return order == Order::less ? 1 : 0;
}

}  // namespace

void Facts::add(const std::optional<Definition>& definition) {
  const auto id = static_cast<ValueId>(entries_.size());
  const ValueInfo& value = kernel_[id];
  Entry entry{.state = {.range = Interval::of(value.type)}, .origin = id, .definition = definition};
  if (value.constant) {
    const Wide number = to_wide(value.type, *value.constant);
    entry.state.range = {number, number};
  } else if (definition) {
    entry.state.range = range(*definition);
  }
  entries_.push_back(entry);
  if (definition && is_integral(value.type)) {
    add_bounds(id, *definition);
  }
}

void Facts::add_bounds(ValueId id, const Definition& definition) {
  const auto [a, b, unused] = definition.operands;
  switch (definition.opcode) {
    case Opcode::convert:
    case Opcode::bit_cast:
      if (is_integral(kernel_[a].type) && Interval::of(definition.type).contains(range(a))) {
        entries_[index(id)].origin = origin(a);
      }
      break;
    case Opcode::min:
      add_bound(id, Order::less_equal, a);
      add_bound(id, Order::less_equal, b);
      break;
    case Opcode::checked_index:
      add_bound(id, Order::less_equal, a);
      add_bound(id, Order::less, b);
      break;
    case Opcode::remainder:
      if (range(b).low > 0) {
        add_bound(id, Order::less, b);
      }
      break;
    case Opcode::subtract:
      if (range(b).low >= 0 && range(a).low - range(b).high >= Interval::of(definition.type).low) {
        add_bound(id, range(b).low > 0 ? Order::less : Order::less_equal, a);
      }
      break;
    case Opcode::divide:
    case Opcode::shift_right:
    case Opcode::bit_and:
      if (range(a).low >= 0) {
        add_bound(id, Order::less_equal, a);
      }
      break;
    default:
      break;
  }
}

std::optional<Definition> Facts::made_by(Opcode opcode, ValueId id) const {
  const auto& definition = entries_[index(id)].definition;
  return definition && definition->opcode == opcode ? definition : std::nullopt;
}

Interval Facts::range(ValueId id, int depth) const {
  const Entry& source = entries_[index(origin(id))];
  const Interval known = entries_[index(id)].state.range.meet(source.state.range);
  return depth > 0 && source.definition ? known.meet(range(*source.definition, depth - 1)) : known;
}

Interval Facts::range(const Definition& definition, int depth) const {
  std::array<Interval, 3> operands;
  for (std::size_t i = 0; i < definition.arity; ++i) {
    const ValueId operand = definition.operands.at(i);
    if (!is_integral(kernel_[operand].type) || !is_integral(definition.type)) {
      return Interval::of(definition.type);
    }
    operands.at(i) = range(operand, depth);
  }
  return interval_of(definition.opcode, definition.type, operands);
}

bool Facts::proves(ValueId a, Order order, ValueId b) const {
  int budget = 32;
  return sharp_range(a).high + gap(order) <= sharp_range(b).low ||
         reaches(origin(a), order, origin(b), budget);
}

bool Facts::reaches(ValueId a, Order order, ValueId b, int& budget) const {
  if (a == b) {
    return order == Order::less_equal;
  }
  auto link = entries_[index(a)].state.first_bound;
  for (; link && budget-- > 0; link = bounds_[*link].next) {
    const Bound& bound = bounds_[*link];
    if (reaches(bound.upper, bound.order == Order::less ? Order::less_equal : order, b, budget)) {
      return true;
    }
  }
  return false;
}

Facts::State& Facts::change(ValueId id) {
  State& state = entries_[index(id)].state;
  history_.push_back({.id = id, .before = state});
  return state;
}

void Facts::rewind(std::size_t mark) {
  for (; history_.size() > mark; history_.pop_back()) {
    entries_[index(history_.back().id)].state = history_.back().before;
  }
}

void Facts::narrow(ValueId id, Interval interval) {
  State& state = change(origin(id));
  state.range = state.range.meet(interval);
}

void Facts::add_bound(ValueId a, Order order, ValueId b) {
  if (kernel_[a].constant || kernel_[b].constant) {
    return;  // ranges say as much
  }
  State& state = change(origin(a));
  bounds_.push_back({.upper = origin(b), .order = order, .next = state.first_bound});
  state.first_bound = bounds_.size() - 1;
}

void Facts::assume_within(ValueId id, Interval interval) {
  narrow(id, interval);

  // Offsets are merged, so what holds of `x + c` must reach `x`.
  for (const Opcode opcode : {Opcode::add, Opcode::subtract}) {
    const auto sum = made_by(opcode, origin(id));
    if (!sum || !kernel_[sum->operands[1]].constant) {
      continue;
    }
    const Wide offset = range(sum->operands[1]).low * (opcode == Opcode::add ? 1 : -1);
    const Interval base = range(sum->operands[0]);
    if (Interval::of(sum->type).contains({base.low + offset, base.high + offset})) {
      narrow(sum->operands[0], {interval.low - offset, interval.high - offset});
    }
  }
}

void Facts::assume(ValueId a, Order order, ValueId b) {
  const Wide low = range(a).low;
  const Wide high = range(b).high;
  assume_within(a, {low, high - gap(order)});
  assume_within(b, {low + gap(order), high});
  add_bound(a, order, b);
}

void Facts::assume_unequal(ValueId a, ValueId b) {
  if (proves(a, Order::less_equal, b)) {
    assume(a, Order::less, b);
  } else if (proves(b, Order::less_equal, a)) {
    assume(b, Order::less, a);
  }
}

void Facts::assume(ValueId condition, bool truth, int depth) {
  narrow(condition, truth ? Interval{1, 1} : Interval{0, 0});
  const auto& definition = entries_[index(condition)].definition;
  if (depth == 0 || !definition || !is_integral(kernel_[definition->operands[0]].type)) {
    return;
  }
  const auto [a, b, unused] = definition->operands;
  switch (const Opcode opcode = definition->opcode) {
    case Opcode::bit_not:
      assume(a, !truth, depth - 1);
      break;
    case Opcode::bit_and:
    case Opcode::bit_or:
      if (truth == (opcode == Opcode::bit_and)) {
        assume(a, truth, depth - 1);
        assume(b, truth, depth - 1);
      }
      break;
    case Opcode::less:
    case Opcode::less_equal: {
      const Order order = truth == (opcode == Opcode::less) ? Order::less : Order::less_equal;
      assume(truth ? a : b, order, truth ? b : a);
      break;
    }
    case Opcode::equal:
    case Opcode::not_equal:
      if (truth == (opcode == Opcode::equal)) {
        assume(a, Order::less_equal, b);
        assume(b, Order::less_equal, a);
      } else {
        assume_unequal(a, b);
      }
      break;
    default:
      break;
  }
}

}  // namespace cubist::ir
