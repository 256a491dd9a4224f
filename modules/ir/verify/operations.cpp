// Picks an operation's rules, and holds those for arithmetic, variables and control.
module;
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

module cubist.ir;

import :rules;

namespace cubist::ir {

Fault Rules::check() const {
  if (auto found = needs(info(operation_.opcode).feature, name_)) {
    return found;
  }
  if (auto found = find_signature_fault(kernel_, operation_)) {
    return found;
  }
  return dispatch();
}

Fault Rules::dispatch() const {
  switch (operation_.opcode) {
    case Opcode::convert:
      return convert();
    case Opcode::bit_cast:
      return bit_cast();
    case Opcode::pack:
      return pack();
    case Opcode::low_half:
    case Opcode::high_half:
      return has_type(result(), half_of(operand(0)), "a half of this pair");
    case Opcode::math:
      return with(&Rules::math);
    case Opcode::checked_index:
    case Opcode::assertion:
      return carries<Text>();
    case Opcode::promise:
      return with(&Rules::promise);
    case Opcode::declare:
    case Opcode::read_variable:
    case Opcode::write_variable:
      return with(&Rules::variable);
    case Opcode::read_table:
      return with(&Rules::table);
    case Opcode::for_loop:
      return with(&Rules::for_loop);
    case Opcode::shared_address:
      return with(&Rules::shared_address);
    case Opcode::load:
    case Opcode::store:
      return with(&Rules::load_or_store);
    case Opcode::atomic:
      return with(&Rules::atomic);
    case Opcode::fence:
      return with(&Rules::fence);
    case Opcode::proxy_fence:
      return with(&Rules::reach);
    case Opcode::shuffle:
      return carries<ShuffleMode>();
    case Opcode::barrier_sync:
    case Opcode::barrier_arrive:
      return barrier();
    case Opcode::cluster_arrive:
      return with(&Rules::cluster_arrive);
    case Opcode::mbarrier_init:
      return within(1, 1, max_mbarrier_count, "an mbarrier's arrival count");
    case Opcode::mbarrier_arrive:
    case Opcode::mbarrier_expect:
    case Opcode::mbarrier_arrive_expect:
    case Opcode::mbarrier_wait:
    case Opcode::mbarrier_wait_token:
      return with(&Rules::mbarrier);
    case Opcode::copy_async:
      return with(&Rules::copy_async);
    case Opcode::copy_async_wait:
    case Opcode::bulk_wait:
    case Opcode::wgmma_wait:
      return with(&Rules::group_wait);
    case Opcode::bulk_load:
    case Opcode::bulk_store:
      return bulk_copy();
    case Opcode::tma_load:
    case Opcode::tma_store:
    case Opcode::tma_prefetch:
    case Opcode::tensor_map_prefetch:
      return with(&Rules::tensor_copy);
    case Opcode::load_matrix:
    case Opcode::store_matrix:
      return with(&Rules::matrix_move);
    case Opcode::mma_sync:
      return with(&Rules::mma_sync);
    case Opcode::wgmma:
      return with(&Rules::wgmma);
    case Opcode::set_registers:
      return with(&Rules::set_registers);
    case Opcode::print:
      return with(&Rules::print);
    case Opcode::inline_ptx:
      return with(&Rules::inline_ptx);
    default:
      return {};
  }
}

Fault Rules::needs(Feature feature, std::string_view user) const {
  return target_.has(feature)
             ? Fault()
             : fault(user, " needs the feature '", name_of(feature), "', which ", name_of(target_),
                     " lacks; use a target that has it, such as sm_90a");
}

Fault Rules::within(std::size_t i, i64 low, i64 high, std::string_view what) const {
  const auto value = constant(i);
  return !value || (*value >= low && *value <= high)
             ? Fault()
             : fault(what, " must be from ", low, " to ", high, ", not ", *value);
}

Fault Rules::convert() const {
  if (is_pair(operand(0)) || is_pair(result())) {
    return fault("cannot convert ", name_of(operand(0)), " to ", name_of(result()),
                 "; convert a pair's halves one by one");
  }
  return {};
}

Fault Rules::bit_cast() const {
  if (operand(0) == DType::boolean || result() == DType::boolean) {
    return fault("cannot bit_cast to or from bool; convert instead");
  }
  if (size_of(operand(0)) != size_of(result())) {
    return fault("cannot bit_cast ", name_of(operand(0)), " (", 8 * size_of(operand(0)),
                 " bits) to ", name_of(result()), " (", 8 * size_of(result()), " bits)");
  }
  return {};
}

Fault Rules::pack() const {
  if (operand(0) != half_of(result()) && operand(0) != DType::f32) {
    return fault(name_of(result()), " is packed from ", name_of(half_of(result())), " or f32, not ",
                 name_of(operand(0)));
  }
  return {};
}

Fault Rules::math(const MathFunction& function) const {
  const bool binary = function >= MathFunction::pow && function <= MathFunction::hypot;
  if (operation_.operands.size() != (binary ? 2 : 1)) {
    return fault(name_of(function), " takes ", binary ? "two operands" : "one operand");
  }
  if (function >= MathFunction::fast_exp2 && result() != DType::f32) {
    return fault(name_of(function), " exists only in f32, not in ", name_of(result()));
  }
  return {};
}

Fault Rules::element(std::string_view array, DType type, std::size_t length) const {
  const DType given = operation_.results.empty() ? operand(1) : result();
  if (given != type) {
    return fault('\'', array, "' holds ", name_of(type), ", not ", name_of(given));
  }
  if (const auto at = constant(0); at && static_cast<u64>(*at) >= length) {
    return fault("index ", *at, " is outside '", array, "', whose length is ", length);
  }
  return {};
}

Fault Rules::variable(const VariableId& id) const {
  if (index(id) >= kernel_.variables.size()) {
    return fault(name_, " names no variable of this kernel");
  }
  const Variable& array = kernel_[id];
  if (array.length < 1) {
    return fault('\'', array.name, "' needs a length of at least 1, not ", array.length);
  }
  return is(Opcode::declare) ? Fault() : element(array.name, array.type, array.length);
}

Fault Rules::table(const TableId& id) const {
  if (index(id) >= kernel_.tables.size() || kernel_[id].elements.empty()) {
    return fault("read_table names no table of this kernel, or an empty one");
  }
  return element(kernel_[id].name, kernel_[id].type, kernel_[id].elements.size());
}

Fault Rules::for_loop(const Unroll& unroll) const {
  const auto step = constant(2);
  if (step && (*step == 0 || (*step < 0 && is_signed_integer(result())))) {
    return fault("a loop's step must be positive, not ", *step);
  }
  return unroll.factor >= 0 ? Fault()
                            : fault("an unroll factor cannot be negative: ", unroll.factor);
}

Fault Rules::shared_address(const SharedBufferId& id) const {
  return index(id) < kernel_.shared_buffers.size()
             ? Fault()
             : fault("shared_address names no buffer of this kernel");
}

Fault Rules::set_registers(const RegisterBudget& budget) const {
  return budget.count < 24 || budget.count > 256 || budget.count % 8 != 0
             ? fault("a register budget must be a multiple of 8 from 24 to 256, not ", budget.count)
             : Fault();
}

Fault Rules::print(const Text& format) const {
  std::size_t holes = 0;
  for (auto at = format.text.find("{}"); at != std::string::npos;
       at = format.text.find("{}", at + 2)) {
    ++holes;
  }
  return holes == operation_.operands.size()
             ? Fault()
             : fault("print's text has ", holes, " {} for ", operation_.operands.size(), " values");
}

Fault Rules::promise(const Promise& promise) const {
  return promise.factor >= 1 ? Fault()
                             : fault(name_, " needs a positive factor, not ", promise.factor);
}

Fault Rules::inline_ptx(const InlinePtx& /*ptx*/) const {
  for (const auto* values : {&operation_.operands, &operation_.results}) {
    for (const ValueId id : *values) {
      if (size_of(kernel_[id].type) < 2) {
        return fault("inline PTX takes and gives values of 16 bits or more, not ",
                     name_of(kernel_[id].type), "; widen it");
      }
    }
  }
  return {};
}

std::optional<std::string> find_fault(const Target& target, const Kernel& kernel,
                                      const Launch& launch, const Operation& operation) {
  return Rules(target, kernel, launch, operation).check();
}

}  // namespace cubist::ir
