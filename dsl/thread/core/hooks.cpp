module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

ir::SharedBuffer& shared_buffer(const std::string& name) {
  std::vector<ir::SharedBuffer>& buffers = recorder().kernel.shared_buffers;
  return *std::ranges::find(buffers.rbegin(), buffers.rend(), name, &ir::SharedBuffer::name);
}

SideEffects side_effects_of(const ir::Operation& operation, std::size_t outer_variables) {
  switch (operation.opcode) {
    case ir::Opcode::declare:
    case ir::Opcode::shuffle:
    case ir::Opcode::ballot:
    case ir::Opcode::elect:
      return SideEffects::none;
    case ir::Opcode::write_variable:
      return ir::index(operation.get<ir::VariableId>()) < outer_variables ? SideEffects::writes
                                                                          : SideEffects::none;
    case ir::Opcode::checked_index:
    case ir::Opcode::assertion:
    case ir::Opcode::promise:
    case ir::Opcode::load:
      return SideEffects::reads;
    default:
      break;
  }
  const ir::Effect effect = ir::effect_of(operation);
  if (effect == ir::Effect::writes || effect == ir::Effect::syncs) {
    return SideEffects::writes;
  }
  return effect == ir::Effect::pure ? SideEffects::none : SideEffects::reads;
}

}  // namespace

void observe(std::function<void(const ir::Operation&)> observer) {
  recorder().observer = std::move(observer);
}

void promise_together(int first_warp, int warps) {
  promise(recorder().loop_counter(),
          {.breach = "only some threads of the team get to this tile operation",
           .remedy = "move it out of the branch or loop that only some of them take; to give "
                     "warps tiles of their own, make them teams with roles() and with_warps()",
           .first_warp = first_warp,
           .team_warps = warps});
}

void at_entry(FunctionRef<void()> body) {
  recorder().at_entry(body);
}

void at_exit(std::function<void()> hook) {
  Expansion& expansion = Expansion::current();
  expansion.kernel().exit_hooks.emplace_back(
      [&expansion, location = expansion.location(), hook = std::move(hook)] {
        expansion.call_site = location;
        hook();
      });
}

void forbid_jumps(const char* reason) {
  recorder().forbid_jumps(reason);
}

Mark Mark::here() {
  return recorder().mark();
}

void Mark::check_is_open(bool is_variable) const {
  recorder().check_mark(*this, is_variable);
}

void Mark::record(FunctionRef<void()> body) const {
  check_is_open();
  Expansion& expansion = Expansion::current();
  const ir::LocationId outer = std::exchange(expansion.call_site, ir::LocationId{location});
  recorder().record_at(*this, body);
  expansion.call_site = outer;
}

SideEffects side_effects_of(FunctionRef<void()> body) {
  KernelRecorder& kernel = recorder();
  const std::size_t outer_variables = kernel.kernel.variables.size();
  const AnyValue never = AnyValue::constant(DType::boolean, 0);
  kernel.open(ir::Opcode::branch, {&never, 1});
  body();
  kernel.close();
  SideEffects found = SideEffects::none;
  ir::walk(kernel.block_operations().back().regions.front(), [&](const ir::Operation& operation) {
    found = std::max(found, side_effects_of(operation, outer_variables));
  });
  return found;
}

bool is_inside_loop() {
  return recorder().is_inside_loop();
}

void seek_occupancy() {
  recorder().kernel.seeks_occupancy = !recorder().blocks_per_sm_given;
}

bool block_size_is_set() {
  return recorder().kernel.block_size != 0;
}

void grow_shared(const std::string& buffer, int bytes) {
  int& size = shared_buffer(buffer).bytes;
  size = std::max(size, bytes);
}

void remark(std::string text) {
  recorder().kernel.remarks.push_back(
      {.location = Expansion::current().location(), .text = std::move(text)});
}

void advise(const std::string& buffer, const char* remedy) {
  shared_buffer(buffer).advice = remedy;
}

void let_handles_out() {
  recorder().let_handles_out();
}

Recording recording() {
  return {Expansion::current().program, recorder().kernel, recorder().launch};
}

void once_recorded(std::function<void()> pass) {
  recorder().passes.push_back(std::move(pass));
}

void mark_role(const char* kind, int registers) {
  constexpr int most_registers = 255;
  const ir::LocationId site = Expansion::current().location();
  std::vector<ir::Role>& roles = recorder().kernel.roles;
  ir::Role& role = roles.emplace_back(kind, std::min(registers, most_registers), site);
  ir::Region& body = recorder().finished_operations();
  for (ir::Operation& operation : body) {
    if (operation.opcode != ir::Opcode::set_registers) {
      operation.role = static_cast<int>(roles.size());
    }
  }
  ir::walk(body, [&](const ir::Operation& operation) {
    role.location = role.location == site ? operation.location : role.location;
  });
}

u32 current_block() {
  return recorder().block_serial();
}

bool is_open(u32 block) {
  return recorder().has_open_block(block);
}

std::shared_ptr<void>& tile_state() {
  return recorder().tile_state;
}

}  // namespace cubist::detail
