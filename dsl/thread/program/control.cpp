module;
#include <algorithm>
#include <array>
#include <exception>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

/// A step of 0 is harmless in a loop of no iterations.
void assert_step_is_positive(const LoopBounds& bounds) {
  const AnyValue zero = AnyValue::integer(bounds.step.type, 0);
  const auto test = [](ir::Opcode opcode, const AnyValue& a, const AnyValue& b) {
    return compute(opcode, DType::boolean, {a, b});
  };
  const AnyValue idle = test(ir::Opcode::bit_and, test(ir::Opcode::equal, bounds.step, zero),
                             test(ir::Opcode::less_equal, bounds.stop, bounds.start));
  record(ir::Opcode::assertion,
         {test(ir::Opcode::bit_or, test(ir::Opcode::less, zero, bounds.step), idle)},
         ir::Text{"a loop's step must be positive; to count down, subtract the counter from the "
                  "last index"});
}

/// Whether static sizes leave a loop nothing to do, as they do for an empty tensor.
bool looks_empty(const LoopBounds& bounds) {
  const auto number = [](const AnyValue& value) {
    return ir::to_integer(value.type, value.bits().value_or(0));
  };
  return (bounds.stop.bits() && number(bounds.stop) <= number(bounds.start)) ||
         std::ranges::any_of(recorder().grid, [](const Size& blocks) { return blocks.is(0); });
}

}  // namespace

SwitchMark::SwitchMark() : block_(recorder().block_serial()) {
  recorder().count_switch(1);
}

SwitchMark::~SwitchMark() {
  // An exception leaves its blocks open.
  if (recorder().block_serial() == block_) {
    recorder().count_switch(-1);
  }
}

void branch(const Value<bool>& condition, Body if_true, Here here) {
  branch(condition, if_true, [] {}, here);
}

void branch(const Value<bool>& condition, Body if_true, Body if_false, Here here) {
  if (const std::optional<bool> known = condition.known()) {
    (*known ? if_true : if_false)();
    return;
  }
  const CallSite site{here};
  KernelRecorder& kernel = recorder();
  kernel.open(ir::Opcode::branch, std::array{condition.any()});
  const int depth = kernel.depth();
  site.call_back(if_true);
  kernel.check_blocks_closed(depth);
  kernel.open_else();
  site.call_back(if_false);
  kernel.check_blocks_closed(depth);
  kernel.close();
}

LoopCursor::LoopCursor(const LoopBounds& bounds) : bounds_(bounds), counter_(bounds.start) {
  const CallSite site{bounds.here};
  if (bounds.step.bits() == 0 && looks_empty(bounds)) {
    assert_step_is_positive(bounds);
    bounds_.step = AnyValue::integer(bounds.step.type, 1);
  } else if (bounds.step.bits() && ir::to_integer(bounds.step.type, bounds.step.payload) <= 0) {
    refuse("a loop's step must be positive, but is ",
           ir::to_integer(bounds.step.type, bounds.step.payload),
           "; to count down, subtract the counter from the last index");
  }
  if (!bounds.on_host) {
    if (!bounds.step.bits()) {
      assert_step_is_positive(bounds);
    }
    counter_ =
        *recorder().open(ir::Opcode::for_loop, std::array{bounds.start, bounds.stop, bounds_.step},
                         ir::Unroll{bounds.unroll});
    counter_.low_zeros = std::min(bounds.start.low_zeros, bounds_.step.low_zeros);
    return;
  }
  if (!bounds.start.bits() || !bounds.stop.bits() || !bounds.step.bits()) {
    refuse("unrolled() needs bounds that are known at expansion; use .unroll(n) for others");
  }
  recorder().count_unrolled_loop(1);
  stop_unless_below_end();
}

LoopCursor::~LoopCursor() {
  Expansion* expansion = Expansion::current_or_null();
  if (!done_ && expansion != nullptr && expansion->pending_error.empty()) {
    const CallSite site{bounds_.here};
    expansion->pending_error =
        concat(expansion->program.locations.describe(expansion->location()),
               ": a C++ break or return left this staged loop on the host; use s.break_() or "
               "s.return_()");
  }
}

void LoopCursor::advance() {
  const CallSite site{bounds_.here};
  if (!bounds_.on_host) {
    recorder().close();
    done_ = true;
    return;
  }
  Expansion::current().count_operation();
  counter_ = compute(ir::Opcode::add_saturate, counter_.type, {counter_, bounds_.step});
  stop_unless_below_end();
}

void LoopCursor::stop_unless_below_end() {
  if (compute(ir::Opcode::less, DType::boolean, {counter_, bounds_.stop}).payload == 0) {
    recorder().count_unrolled_loop(-1);
    done_ = true;
  }
}

}  // namespace cubist::detail
