module;
#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <random>
#include <vector>

module cubist.fuzz;

import :values;

namespace cubist::fuzz {

using ir::Opcode;
using ir::ValueId;

RandomValues::RandomValues(Harness& harness, u64 seed) : r_(harness), random_(seed) {
  favourites_ = {DType::i32, static_cast<DType>(1 + below(8)),
                 static_cast<DType>(below(type_count)), static_cast<DType>(below(type_count))};
}

DType RandomValues::type() {
  return chance(85) ? one_of(favourites_) : static_cast<DType>(below(type_count));
}

DType RandomValues::integer_type() {
  return favourites_.at(below(2));
}

ValueId RandomValues::constant(DType type) {
  if (is_integer(type) && chance(70)) {
    return r_.number(chance(40) ? (1 << below(7)) - below(2) : below(24) - 4, type);
  }
  return r_.bits(type, sample(type, below(edge_count)));
}

std::optional<ValueId> RandomValues::recent(DType type) {
  std::optional<ValueId> found;
  for (std::size_t remaining = visible.size(); remaining > 0; --remaining) {
    if (const ValueId id = visible[remaining - 1]; r_.type_of(id) == type) {
      found = id;
      if (chance(45)) {
        break;
      }
    }
  }
  return found;
}

ValueId RandomValues::pick(DType type) {
  if (chance(12)) {
    return constant(type);
  }
  if (const auto found = recent(type); found && chance(88)) {
    return *found;
  }
  if (const ValueId other = one_of(visible);
      !is_pair(type) && !is_pair(r_.type_of(other)) && chance(40)) {
    return visible.emplace_back(r_.convert(type, other));
  }
  const ValueId scattered = r_.binary(Opcode::multiply, r_.global_thread(), 1 + (2 * below(32)));
  const ValueId shifted = r_.binary(Opcode::shift_right, scattered, below(3));
  const int mask = (chance(60) ? edge_count : sample_count) - 1;
  return visible.emplace_back(r_.load_sample(type, r_.binary(Opcode::bit_and, shifted, mask)));
}

ValueId RandomValues::condition() {
  switch (below(12)) {
    case 0:
      return pick(DType::boolean);
    case 1:
      return r_.value(Opcode::bit_not, DType::boolean, {condition()});
    case 2:
    case 3: {
      const Opcode opcode = chance(50) ? Opcode::bit_and : Opcode::bit_or;
      return r_.value(opcode, DType::boolean, {condition(), condition()});
    }
    default: {
      const DType compared = integer_type();
      const Opcode opcode =
          one_of(std::array{Opcode::less, Opcode::less, Opcode::less_equal, Opcode::less_equal,
                            Opcode::equal, Opcode::not_equal});
      return r_.value(opcode, DType::boolean,
                      {pick(compared), chance(40) ? constant(compared) : pick(compared)});
    }
  }
}

ValueId RandomValues::index_below(int bound) {
  if (chance(40)) {
    return r_.number(below(bound));
  }
  const ValueId any = pick(DType::i32);
  if (chance(50)) {
    return r_.binary(Opcode::min, r_.binary(Opcode::max, any, 0), bound - 1);
  }
  // Both stay in range, but the simplifier can prove it only of the first.
  const Opcode reduce = chance(70) ? Opcode::remainder : Opcode::multiply_high;
  const ValueId wrapped = r_.binary(reduce, r_.convert(DType::u32, any), bound);
  return r_.checked(r_.convert(DType::i32, wrapped), r_.number(bound));
}

const Form& RandomValues::form_on(Opcode opcode, DType operand) {
  const std::vector<Form>& all = exact_forms()[ir::index(opcode)];
  const DType result = type();
  std::vector<const Form*> fitting;
  for (const Form& form : all) {
    if (form.operands.back() == operand) {
      if (form.result == result && opcode != Opcode::math) {
        return form;
      }
      fitting.push_back(&form);
    }
  }
  return fitting.empty() ? all[below(all.size())] : *one_of(fitting);
}

ValueId RandomValues::apply(const Form& form, const std::vector<ValueId>& operands) {
  const ValueId result = r_.value(form.opcode, form.result, operands, form.attributes);
  if (on_operation) {
    on_operation(form, operands, result);
  }
  return visible.emplace_back(result);
}

ValueId RandomValues::index_arithmetic() {
  constexpr std::array opcodes{
      Opcode::add,         Opcode::add,       Opcode::subtract,   Opcode::multiply,
      Opcode::divide,      Opcode::remainder, Opcode::min,        Opcode::max,
      Opcode::bit_and,     Opcode::bit_or,    Opcode::bit_xor,    Opcode::shift_left,
      Opcode::shift_right, Opcode::less,      Opcode::less_equal, Opcode::equal};
  const DType integer = integer_type();
  const Form& form = form_on(one_of(opcodes), integer);
  return apply(form, {pick(integer), chance(60) ? constant(integer) : pick(integer)});
}

ValueId RandomValues::arithmetic() {
  const DType operand = type();
  Opcode opcode = Opcode::convert;
  const Form* form = &form_on(opcode, operand);
  for (int tries = chance(15) ? 0 : 4; tries > 0; --tries) {
    opcode = static_cast<Opcode>(below(exact_forms().size()));
    form = &form_on(opcode, operand);
    if (form->operands.back() == operand) {
      break;
    }
  }
  std::vector<ValueId> operands;
  for (const DType needed : form->operands) {
    const ValueId x = needed == DType::boolean && chance(50) ? condition() : pick(needed);
    operands.push_back(opcode == Opcode::bit_cast ? without_nan(x) : x);
  }
  return apply(*form, operands);
}

ValueId RandomValues::without_nan(ValueId x) {
  const DType held = r_.type_of(x);
  if (is_pair(held)) {
    const DType half = ir::half_of(held);
    return r_.value(Opcode::pack, held,
                    {without_nan(r_.value(Opcode::low_half, half, {x})),
                     without_nan(r_.value(Opcode::high_half, half, {x}))});
  }
  if (!is_float(held)) {
    return x;
  }
  const ValueId number = is_storage_only(held) ? r_.convert(DType::f32, x) : x;
  return r_.value(Opcode::select, held,
                  {r_.binary(Opcode::equal, number, number), x, r_.bits(held, encode(held, -42))});
}

}  // namespace cubist::fuzz
