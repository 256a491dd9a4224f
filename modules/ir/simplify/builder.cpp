// Constant folding and value numbering.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

module cubist.ir;

import :facts;
import :steps;

namespace cubist::ir {
namespace {

bool commutes(Opcode opcode) {
  constexpr std::array commutative{Opcode::add,     Opcode::multiply, Opcode::min,
                                   Opcode::max,     Opcode::bit_and,  Opcode::bit_or,
                                   Opcode::bit_xor, Opcode::equal,    Opcode::not_equal};
  return std::ranges::count(commutative, opcode) != 0;
}

}  // namespace

std::size_t Builder::Hash::operator()(const Definition& definition) const {
  u64 hash =
      u64{definition.attribute} << 16 | index(definition.opcode) << 8 | index(definition.type);
  for (const ValueId operand : definition.operands) {
    hash = (hash * 0x9E37'79B9'7F4A'7C15) + index(operand);
  }
  return hash;
}

ValueId Builder::constant(DType type, u64 bits) {
  const auto [entry, is_new] = constants_.try_emplace({type, bits});
  if (is_new) {
    entry->second = kernel_.add_constant(type, bits);
    facts_.add();
  }
  return entry->second;
}

ValueId Builder::integer(DType type, Wide number) {
  return constant(type, wrap_to(type, static_cast<i64>(number)));
}

ValueId Builder::opaque(DType type) {
  const ValueId id = kernel_.add_value(type);
  facts_.add();
  return id;
}

ValueId Builder::settled(ValueId id) {
  if (kernel_[id].constant || !is_integral(kernel_[id].type)) {
    return id;
  }
  const Interval range = facts_.range(id);
  return range.is_point() ? integer(kernel_[id].type, range.low) : id;
}

ValueId Builder::make(Opcode opcode, DType type, std::initializer_list<ValueId> operands) {
  Definition definition{.opcode = opcode, .type = type, .arity = operands.size()};
  std::ranges::copy(operands, definition.operands.begin());
  return make(definition);
}

ValueId Builder::make(Definition definition, const Attributes& attributes) {
  // Identities expect a constant on the right. Other operands keep their order, since their ids
  // depend on the host compiler.
  auto& [a, b, unused] = definition.operands;
  if (commutes(definition.opcode) && kernel_[a].constant && is_integral(kernel_[a].type)) {
    std::swap(a, b);
  }
  if (const auto folded = fold_to_constant(definition)) {
    return *folded;
  }
  if (const auto simpler = apply_identities(*this, definition)) {
    return *simpler;
  }
  const auto known = visible_.find(definition);
  return known != visible_.end() ? known->second : record(definition, attributes);
}

std::optional<ValueId> Builder::fold_to_constant(const Definition& definition) {
  if (!is_arithmetic(definition.opcode)) {
    return std::nullopt;
  }
  const Arithmetic arithmetic{.opcode = definition.opcode,
                              .operand = kernel_[definition.operands.at(definition.arity - 1)].type,
                              .result = definition.type,
                              .function = static_cast<MathFunction>(definition.attribute)};
  std::array<u64, 3> bits{};
  bool foldable = is_exact(arithmetic);
  for (std::size_t i = 0; i < definition.arity; ++i) {
    const auto& known = kernel_[definition.operands.at(i)].constant;
    foldable = foldable && known.has_value();
    bits.at(i) = known.value_or(0);
  }
  if (foldable) {
    return constant(definition.type, evaluate(arithmetic, bits[0], bits[1], bits[2]));
  }
  const Interval range = facts_.range(definition);
  return range.is_point() ? std::optional(integer(definition.type, range.low)) : std::nullopt;
}

ValueId Builder::record(const Definition& definition, const Attributes& attributes) {
  const ValueId result = kernel_.add_value(definition.type);
  facts_.add(definition);
  visible_.emplace(definition, result);
  made_.push_back(definition);
  region_->push_back(
      {.opcode = definition.opcode,
       .operands = {definition.operands.begin(), definition.operands.begin() + definition.arity},
       .results = {result},
       .attributes = attributes,
       .location = location_});
  return result;
}

void Builder::rewind(Mark mark) {
  facts_.rewind(mark.facts);
  for (; made_.size() > mark.definitions; made_.pop_back()) {
    visible_.erase(made_.back());
  }
}

}  // namespace cubist::ir
