// Rewrites that hold for every input under docs/reference/semantics.md. Float arithmetic has none.
module;
#include <array>
#include <bit>
#include <initializer_list>
#include <optional>

module cubist.ir;

import :facts;
import :steps;

namespace cubist::ir {
namespace {

using Result = std::optional<ValueId>;

Result when(bool holds, ValueId value) {
  return holds ? Result(value) : std::nullopt;
}

DType unsigned_of(DType type) {
  return static_cast<DType>(index(type) - index(DType::i8) + index(DType::u8));
}

/// Looks at one operation, `a op b` or `select(a, b, c)`.
class Identities {
 public:
  Identities(Builder& builder, const Definition& definition)
      : builder_(builder),
        facts_(builder.facts()),
        opcode_(definition.opcode),
        type_(definition.type),
        a_(definition.operands[0]),
        b_(definition.operands[1]),
        c_(definition.operands[2]) {}

  Result apply() {
    switch (opcode_) {
      case Opcode::select:
        return select();
      case Opcode::convert:
        return convert();
      case Opcode::bit_cast:
        return bit_cast();
      case Opcode::pack:
        return pack();
      case Opcode::low_half:
      case Opcode::high_half:
        return half();
      default:
        return is_integral(type_of(a_)) ? on_integers() : std::nullopt;
    }
  }

 private:
  Result on_integers() {
    switch (opcode_) {
      case Opcode::add:
      case Opcode::subtract:
        return sum();
      case Opcode::multiply:
        return product();
      case Opcode::divide:
      case Opcode::remainder:
        return division();
      case Opcode::min:
      case Opcode::max:
        return extreme();
      case Opcode::abs:
        return when(is_natural(a_), a_);
      case Opcode::negate:
      case Opcode::bit_not:
        return operand_of(opcode_, a_);
      case Opcode::bit_and:
        return conjunction();
      case Opcode::bit_or:
        return is_all_ones(b_) ? b_ : when(a_ == b_ || is(b_, 0), a_);
      case Opcode::bit_xor:
        return a_ == b_ ? number(0) : when(is(b_, 0), a_);
      case Opcode::shift_left:
      case Opcode::shift_right:
        return when(is(b_, 0), a_);
      case Opcode::equal:
      case Opcode::not_equal:
        return equality();
      case Opcode::less:
        return ordering(Order::less, Order::less_equal);
      case Opcode::less_equal:
        return ordering(Order::less_equal, Order::less);
      case Opcode::checked_index:
        return when(is_natural(a_) && facts_.proves(a_, Order::less, b_), a_);
      default:
        return std::nullopt;
    }
  }

  [[nodiscard]] DType type_of(ValueId id) const { return builder_[id].type; }
  [[nodiscard]] std::optional<u64> bits_of(ValueId id) const { return builder_[id].constant; }
  [[nodiscard]] bool is(ValueId id, u64 bits) const { return bits_of(id) == bits; }
  [[nodiscard]] bool is_all_ones(ValueId id) const { return is(id, wrap_to(type_, -1)); }
  [[nodiscard]] bool is_natural(ValueId id) const { return facts_.sharp_range(id).low >= 0; }

  [[nodiscard]] Result operand_of(Opcode opcode, ValueId id) const {
    const auto inner = facts_.made_by(opcode, id);
    return inner ? Result(inner->operands[0]) : std::nullopt;
  }

  /// How `a` was made, if both it and this operation have a constant on the right.
  [[nodiscard]] std::optional<Definition> inner_with_constant(Opcode opcode) const {
    const auto inner = facts_.made_by(opcode, a_);
    return inner && bits_of(b_) && bits_of(inner->operands[1]) ? inner : std::nullopt;
  }

  ValueId number(Wide value) { return builder_.integer(type_, value); }

  ValueId make(Opcode opcode, std::initializer_list<ValueId> operands) {
    return builder_.make(opcode, type_, operands);
  }

  Result sum() {
    if (is(b_, 0)) {
      return a_;
    }
    if (opcode_ == Opcode::subtract && a_ == b_) {
      return number(0);
    }
    const auto offset_of = [&](Opcode opcode, ValueId constant) {
      return to_wide(type_, *bits_of(constant)) * (opcode == Opcode::add ? 1 : -1);
    };
    for (const Opcode opcode : {Opcode::add, Opcode::subtract}) {
      if (const auto inner = inner_with_constant(opcode)) {
        const Wide offset = offset_of(opcode, inner->operands[1]) + offset_of(opcode_, b_);
        return offset < 0 ? make(Opcode::subtract, {inner->operands[0], number(-offset)})
                          : make(Opcode::add, {inner->operands[0], number(offset)});
      }
    }
    return std::nullopt;
  }

  /// `(x op c1) op c2`, for an associative operation.
  Result merge_constants() {
    const auto inner = inner_with_constant(opcode_);
    return inner ? Result(
                       make(opcode_, {inner->operands[0], make(opcode_, {inner->operands[1], b_})}))
                 : std::nullopt;
  }

  Result product() {
    if (is(b_, 0) || is(b_, 1)) {
      return is(b_, 0) ? b_ : a_;
    }
    return merge_constants();
  }

  Result division() {
    const bool divides = opcode_ == Opcode::divide;
    if (is(b_, 1)) {
      return divides ? a_ : number(0);
    }
    if (!is_natural(a_) || !is_natural(b_)) {
      return std::nullopt;
    }
    if (facts_.proves(a_, Order::less, b_)) {
      return divides ? number(0) : a_;
    }
    if (const u64 divisor = bits_of(b_).value_or(0); std::has_single_bit(divisor)) {
      return divides ? make(Opcode::shift_right, {a_, number(std::countr_zero(divisor))})
                     : make(Opcode::bit_and, {a_, number(divisor - 1)});
    }
    if (!is_signed_integer(type_)) {
      return std::nullopt;
    }
    // Unsigned division needs no code for the signs.
    const DType natural = unsigned_of(type_);
    const ValueId dividend = builder_.make(Opcode::convert, natural, {a_});
    const ValueId divisor = builder_.make(Opcode::convert, natural, {b_});
    return make(Opcode::convert, {builder_.make(opcode_, natural, {dividend, divisor})});
  }

  Result extreme() {
    const bool least = opcode_ == Opcode::min;
    if (facts_.proves(a_, Order::less_equal, b_)) {
      return least ? a_ : b_;
    }
    return when(facts_.proves(b_, Order::less_equal, a_), least ? b_ : a_);
  }

  Result conjunction() {
    if (a_ == b_ || is_all_ones(b_)) {
      return a_;
    }
    const auto mask = bits_of(b_);
    const bool keeps_low_bits = mask && std::has_single_bit(*mask + 1);
    if (keeps_low_bits && Interval{0, *mask}.contains(facts_.sharp_range(a_))) {
      return a_;
    }
    return merge_constants();
  }

  Result equality() {
    const bool equal = opcode_ == Opcode::equal;
    if (a_ == b_) {
      return number(equal ? 1 : 0);
    }
    if (facts_.proves(a_, Order::less, b_) || facts_.proves(b_, Order::less, a_)) {
      return number(equal ? 0 : 1);
    }
    return std::nullopt;
  }

  Result ordering(Order order, Order opposite) {
    if (facts_.proves(a_, order, b_)) {
      return number(1);
    }
    return facts_.proves(b_, opposite, a_) ? Result(number(0)) : std::nullopt;
  }

  Result select() {
    if (bits_of(a_) || b_ == c_) {
      return is(a_, 0) ? c_ : b_;
    }
    if (type_ == DType::boolean && is(c_, 0)) {
      return make(Opcode::bit_and, {a_, b_});
    }
    if (type_ == DType::boolean && is(b_, 1)) {
      return make(Opcode::bit_or, {a_, c_});
    }
    return std::nullopt;
  }

  /// Whether converting `source` to the type of `a` changed nothing that the result shows.
  [[nodiscard]] bool can_skip_step(ValueId source) const {
    const DType from = type_of(source);
    const DType step = type_of(a_);
    if (is_integral(from) && is_integral(step)) {
      const bool cut_away =
          is_integer(step) && is_integer(type_) && size_of(type_) <= size_of(step);
      return cut_away || Interval::of(step).contains(facts_.range(source));
    }
    return is_float(from) && !is_storage_only(from) && (step == DType::f32 || step == DType::f64) &&
           size_of(from) < size_of(step);
  }

  Result convert() {
    if (type_of(a_) == type_) {
      return a_;
    }
    const auto source = operand_of(Opcode::convert, a_);
    return source && can_skip_step(*source) ? Result(make(Opcode::convert, {*source}))
                                            : std::nullopt;
  }

  Result bit_cast() {
    if (type_of(a_) == type_) {
      return a_;
    }
    if (const auto source = operand_of(Opcode::bit_cast, a_)) {
      return make(Opcode::bit_cast, {*source});
    }
    return is_integer(type_) && is_integer(type_of(a_)) ? Result(make(Opcode::convert, {a_}))
                                                        : std::nullopt;
  }

  Result pack() {
    const auto whole = operand_of(Opcode::low_half, a_);
    if (whole && whole == operand_of(Opcode::high_half, b_)) {
      return whole;
    }
    const auto low = operand_of(Opcode::convert, a_);
    const auto high = operand_of(Opcode::convert, b_);
    if (low && high && type_of(*low) == DType::f32 && type_of(*high) == DType::f32) {
      return make(Opcode::pack, {*low, *high});
    }
    return std::nullopt;
  }

  Result half() {
    const auto pair = facts_.made_by(Opcode::pack, a_);
    if (!pair) {
      return std::nullopt;
    }
    return make(Opcode::convert, {pair->operands.at(opcode_ == Opcode::low_half ? 0 : 1)});
  }

  Builder& builder_;
  const Facts& facts_;
  Opcode opcode_;
  DType type_;
  ValueId a_;
  ValueId b_;
  ValueId c_;
};

}  // namespace

std::optional<ValueId> apply_identities(Builder& builder, const Definition& definition) {
  return definition.arity == 0 ? std::nullopt : Identities(builder, definition).apply();
}

}  // namespace cubist::ir
