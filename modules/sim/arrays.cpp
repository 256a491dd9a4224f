// Pointer provenance: a static analysis that follows each address back to its array.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

module cubist.sim;

import cubist.ir;
import :accesses;
import :arrays;
import :machine;
import :reports;

namespace cubist::sim {
namespace {

using ir::Opcode;

/// The array that a value points into, if any.
struct Source {
  const Buffer* global = nullptr;
  const ir::SharedBuffer* shared = nullptr;

  friend bool operator==(const Source&, const Source&) = default;
};

const Buffer* buffer_of(const Simulation& simulation, ir::ExpressionId parameter) {
  const ir::Plan& plan = simulation.program.plan;
  ir::ExpressionId start = parameter;
  while (plan[start].kind == ir::ExpressionKind::add) {
    start = plan[start].operands[0];
  }
  if (plan[start].kind == ir::ExpressionKind::workspace) {
    return simulation.memory.find(simulation.binding[parameter], 1);
  }
  if (plan[start].kind != ir::ExpressionKind::address) {
    return nullptr;
  }
  // Inputs may overlap, so an address alone does not tell which is meant.
  const auto address = static_cast<u64>(simulation.binding[start]);
  const Buffer* found = nullptr;
  for (const Buffer& buffer : simulation.memory.buffers()) {
    if (buffer.base() == address && buffer.name == plan.arguments[plan[start].argument].name) {
      if (found != nullptr) {
        return nullptr;
      }
      found = &buffer;
    }
  }
  return found;
}

/// An address is always the left operand, and its offset the right. A wgmma descriptor is made of
/// an address's bits in the same way.
Source source_of(const ir::Kernel& kernel, const ir::Operation& operation,
                 const std::vector<Source>& sources) {
  const auto operand = [&](int i) { return sources[ir::index(operation.operands[i])]; };
  switch (operation.opcode) {
    case Opcode::shared_address:
      return {.shared = &kernel[operation.get<ir::SharedBufferId>()]};
    case Opcode::add:
    case Opcode::subtract:
    case Opcode::bit_and:
    case Opcode::bit_or:
    case Opcode::shift_right:
    case Opcode::convert:
    case Opcode::peer_address:
      return operand(0);
    case Opcode::select:
      return operand(1) == operand(2) ? operand(1) : Source{};
    default:
      return {};
  }
}

Arrays arrays_of(const ir::Operation& operation, const std::vector<Source>& sources) {
  const auto operand = [&](std::size_t i) {
    return i < operation.operands.size() ? sources[ir::index(operation.operands[i])] : Source{};
  };
  switch (operation.opcode) {
    case Opcode::copy_async:
    case Opcode::bulk_load:
      return {.global = operand(1).global, .shared = {operand(0).shared, operand(3).shared}};
    case Opcode::bulk_store:
      return {.global = operand(0).global, .shared = {operand(1).shared}};
    case Opcode::tma_load:
      return {.shared = {operand(0).shared, operand(1).shared}};
    case Opcode::wgmma:
      return {.shared = {operand(0).shared, operand(operation.operands.size() - 2).shared}};
    default:
      return {.global = operand(0).global, .shared = {operand(0).shared}};
  }
}

}  // namespace

void report_outside(const Step& step, int lane, const Element& element, const Extent& extent) {
  report(step.machine,
         {.hazard = Hazard::out_of_bounds,
          .what = concat(extent.writes ? "a write of " : "a read of ", extent.bytes, " bytes at ",
                         describe(element), " is not within ", element.buffer),
          .remedy = "guard or mask the access, or correct its index",
          .element = element,
          .event = step.event(lane_bit(lane))});
}

std::vector<Arrays> trace_arrays(const Machine& machine) {
  const ir::Kernel& kernel = machine.kernel;
  std::vector<Source> sources(kernel.values.size());
  for (std::size_t i = 0; i < kernel.parameters.size(); ++i) {
    sources[ir::index(kernel.parameters[i])].global =
        buffer_of(machine.simulation, machine.launch.parameters[i]);
  }
  std::vector<Arrays> arrays;
  arrays.reserve(machine.code.instructions.size());
  for (const Instruction& instruction : machine.code.instructions) {
    const ir::Operation& operation = *instruction.operation;
    if (operation.results.size() == 1) {
      sources[ir::index(operation.results[0])] = source_of(kernel, operation, sources);
    }
    arrays.push_back(arrays_of(operation, sources));
  }
  return arrays;
}

void check_array(const Step& step, int lane, ir::Space space, u64 address, const Extent& extent) {
  const Arrays& arrays = step.machine.arrays[step.position];
  if (space == ir::Space::global) {
    if (arrays.global != nullptr && !arrays.global->holds(address, extent.bytes)) {
      report_outside(step, lane, arrays.global->element_at(address), extent);
    }
  } else if (const ir::SharedBuffer* buffer = arrays.shared[ir::index(extent.operand)]) {
    const i64 offset =
        static_cast<i64>(address & low_bits(rank_shift)) - shared_base - buffer->offset;
    if (offset < 0 || offset + static_cast<i64>(extent.bytes) > buffer->bytes) {
      report_outside(step, lane, {buffer->name, {offset / size_of(buffer->type)}}, extent);
    }
  }
}

}  // namespace cubist::sim
