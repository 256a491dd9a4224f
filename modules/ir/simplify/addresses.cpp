// Moves the constant part of a global address to the outside, where it costs nothing: an
// instruction adds it, and neighbouring accesses share the rest. NVRTC does not look for it
// inside a widening conversion.
module;
#include <array>
#include <initializer_list>
#include <optional>

module cubist.ir;

import :facts;
import :steps;

namespace cubist::ir {
namespace {

/// What an instruction's offset field holds.
constexpr Interval immediates{-(1 << 23), (1 << 23) - 1};

/// A value as `rest + offset`, in its type's wrapping arithmetic.
struct Split {
  ValueId rest;
  Wide offset = 0;
};

Split split(Builder& builder, ValueId id, int depth);

Split split_conversion(Builder& builder, ValueId id, ValueId source, int depth) {
  const DType from = builder[source].type;
  const auto [rest, offset] = is_integer(from) ? split(builder, source, depth) : Split{source};
  const auto fits = [&](ValueId value, Wide shift) {
    const Interval range = builder.facts().sharp_range(value);
    return Interval::of(from).contains({range.low + shift, range.high + shift});
  };
  const bool widens = size_of(builder[id].type) > size_of(from);
  if (offset == 0 || (widens && !fits(rest, offset) && !fits(source, -offset))) {
    return {id};
  }
  return {builder.make(Opcode::convert, builder[id].type, {rest}), offset};
}

Split split(Builder& builder, ValueId id, int depth) {
  const DType type = builder[id].type;
  if (const auto bits = builder[id].constant) {
    const Wide number = to_wide(type, *bits);
    return immediates.contains({number, number}) ? Split{builder.integer(type, 0), number}
                                                 : Split{id};
  }
  if (depth == 0) {
    return {id};
  }
  const Facts& facts = builder.facts();
  if (const auto conversion = facts.made_by(Opcode::convert, id)) {
    return split_conversion(builder, id, conversion->operands[0], depth - 1);
  }
  const auto rebuilt = [&](Opcode opcode, ValueId a, ValueId b, Wide offset) {
    return offset != 0 && immediates.contains({offset, offset})
               ? Split{builder.make(opcode, type, {a, b}), offset}
               : Split{id};
  };
  if (const auto sum = facts.made_by(Opcode::add, id)) {
    const Split a = split(builder, sum->operands[0], depth - 1);
    const Split b = split(builder, sum->operands[1], depth - 1);
    return rebuilt(Opcode::add, a.rest, b.rest, a.offset + b.offset);
  }
  if (const auto product = facts.made_by(Opcode::multiply, id)) {
    if (const auto factor = builder[product->operands[1]].constant) {
      const Split a = split(builder, product->operands[0], depth - 1);
      return rebuilt(Opcode::multiply, a.rest, product->operands[1],
                     a.offset * to_wide(type, *factor));
    }
  }
  return {id};
}

}  // namespace

ValueId with_outer_offset(Builder& builder, ValueId address) {
  const auto [rest, offset] = split(builder, address, 8);
  return builder.make(Opcode::add, DType::u64, {rest, builder.integer(DType::u64, offset)});
}

}  // namespace cubist::ir
