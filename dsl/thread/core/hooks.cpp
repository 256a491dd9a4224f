module;
#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {

Activity activity() {
  return recorder().activity;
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

void advise(const std::string& buffer, const char* remedy) {
  std::vector<ir::SharedBuffer>& buffers = recorder().kernel.shared_buffers;
  std::ranges::find(buffers.rbegin(), buffers.rend(), buffer, &ir::SharedBuffer::name)->advice =
      remedy;
}

void let_handles_out() {
  recorder().let_handles_out();
}

void mark_role(const char* kind, int registers) {
  constexpr int most_registers = 255;
  const ir::LocationId site = Expansion::current().location();
  std::vector<ir::Role>& roles = recorder().kernel.roles;
  ir::Role& role = roles.emplace_back(kind, std::min(registers, most_registers), site);
  for (ir::Operation& operation : recorder().block_operations()) {
    if (operation.opcode != ir::Opcode::set_registers) {
      operation.role = static_cast<int>(roles.size());
    }
  }
  ir::walk(recorder().block_operations(), [&](const ir::Operation& operation) {
    role.location = role.location == site ? operation.location : role.location;
  });
}

u32 current_block() {
  return recorder().block_serial();
}

int mma_groups_in_block() {
  return recorder().count_in_block(ir::Opcode::wgmma_commit);
}

std::shared_ptr<void>& tile_state() {
  return recorder().tile_state;
}

}  // namespace cubist::detail
