// Promises: assumptions that a GPU does not check, recorded for the simulator to check.
module;
#include <optional>
#include <string>
#include <utility>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {

void promise(const AnyValue& value, ir::Promise promised) {
  record(ir::Opcode::promise, {value}, std::move(promised));
}

void promise_multiple(const AnyValue& value, int factor) {
  if (value.is_multiple_of(factor)) {
    return;
  }
  const std::string breach =
      concat("assume_multiple_of(", factor, ") is given {}, which is no such multiple");
  if (value.kind == AnyValue::Kind::result || !recorder().is_blank()) {
    promise(value, {.factor = factor,
                    .breach = breach,
                    .remedy = "correct the value, or promise only a factor that it always has"});
    return;
  }
  // No kernel has begun, and several may follow, so the host checks it for all of them.
  const Size size =
      value.bits()
          ? Size{ir::to_integer(value.type, value.payload)}
          : Size::from_plan(
                Expansion::current().program.plan[static_cast<ir::ExpressionId>(value.payload)]);
  require(size % factor == 0, breach, {size});
}

}  // namespace cubist::detail
