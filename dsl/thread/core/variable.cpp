module;
#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {

AnyVariable::AnyVariable(const Bundle& shape, std::string_view name, int levels_up,
                         std::string description)
    : shape_(without_promotion(shape)), kernel_(recorder().serial()) {
  if (shape.tile) {
    tile_ = shape.tile->declare(name, levels_up);
    return;
  }
  id_ = recorder().declare(
      {.name = std::string{name},
       .type = shape.type(),
       .length = shape.size(),
       .description = description.empty() ? describe_variable(shape, name) : std::move(description),
       .location = Expansion::current().location()},
      levels_up);
}

ir::VariableId AnyVariable::id() const {
  if (tile_) {
    return tile_->registers().id();
  }
  recorder().check_visible(id_, kernel_);
  return id_;
}

void AnyVariable::check_exchange() const {
  if (!recorder().is_declared_here(id())) {
    refuse(
        "this swaps vectors of Vars from outside the staged block, which would happen once, on "
        "the host; swap their elements, as std::ranges::swap_ranges() does");
  }
}

Bundle AnyVariable::read() const {
  if (tile_) {
    return tile_->read();
  }
  const ir::VariableId variable = id();
  Bundle snapshot = shape_;
  i64 element = 0;
  for (AnyValue& value : snapshot.values) {
    const AnyValue position = AnyValue::integer(DType::i32, element++);
    value = compute(ir::Opcode::read_variable, value.type, {position}, variable);
  }
  return snapshot;
}

void AnyVariable::write(const Bundle& source) const {
  if (tile_) {
    tile_->write(source);
    return;
  }
  const ir::VariableId variable = id();
  const Bundle fitted = source.broadcast_like(shape_);
  const AnyValue& first = fitted.values.front();
  const int length = fitted.size();
  const auto is_first = [&](const AnyValue& value) { return value.bits() == first.bits(); };
  if (length > 8 && first.bits() && std::ranges::all_of(fitted.values, is_first)) {
    // A loop that the device compiler unrolls reads better than a page of assignments.
    for (const Value<i32> i : Scope::current().range(length).unroll(length)) {
      record(ir::Opcode::write_variable, {i.any(), first}, variable);
    }
    return;
  }
  i64 element = 0;
  for (const AnyValue& value : fitted.values) {
    record(ir::Opcode::write_variable, {AnyValue::integer(DType::i32, element++), value}, variable);
  }
}

}  // namespace cubist::detail
