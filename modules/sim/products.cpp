// mma.sync, and wgmma with the rules on its registers. A wgmma belongs to its whole warpgroup: it
// starts once all four warps have issued it, and is computed when the first of them waits for it.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :accesses;
import :operations;
import :reports;

namespace cubist::sim {
namespace {

constexpr int wgmma_rows = 64;
constexpr int a_registers = 4;

using ChunkStorage = std::array<Chunk, std::size_t{2} * max_mma_columns>;

std::span<Warp> warps_of_group(const Step& step) {
  const int first = step.warp.index / warps_per_warpgroup * warps_per_warpgroup;
  return std::span(step.block.warps).subspan(first, warps_per_warpgroup);
}

u32 first_element(const Machine& machine, ir::Registers registers) {
  return machine.code.variables[ir::index(registers.variable)].first + registers.first;
}

[[noreturn]] void report_register(const Step& step, int lane, Hazard hazard, const Element& element,
                                  std::optional<Position> other) {
  const bool is_busy = hazard == Hazard::register_in_use;
  Finding finding{
      .hazard = hazard,
      .what = concat(describe(element),
                     is_busy ? " is used while a wgmma may still be using it"
                             : " goes to a wgmma with no wgmma fence since its last use"),
      .remedy = is_busy ? "call mma_wait() first, or after wgmma(), wgmma_commit() and wgmma_wait()"
                        : "call wgmma_fence() before the wgmma",
      .element = element,
      .event = step.event(lane_bit(lane))};
  if (other) {
    finding.other = finding.event;
    finding.other->position = *other;
  }
  report(step.machine, finding);
}

void claim_registers(const Step& step, ir::Registers registers, int count, bool accumulates) {
  WgmmaQueue& queue = step.warp.products;
  const u32 first = first_element(step.machine, registers);
  for (int i = 0; i < count; ++i) {
    RegisterUse& use = queue.uses[first + i];
    const auto fail = [&](Hazard hazard, std::optional<Position> other) {
      report_register(step, 0, hazard,
                      element_of(step.machine, registers.variable, registers.first + i), other);
    };
    if (use.fences_at_access == queue.fences) {
      fail(Hazard::missing_wgmma_fence, use.last_access);
    }
    if (use.busy_until > queue.awaited && use.accumulates != accumulates) {
      fail(Hazard::register_in_use, use.user);
    }
    const int n = step.get<ir::Wgmma>().n;
    if (use.busy_until > queue.awaited && accumulates && use.fences_at_use == queue.fences &&
        use.n != n) {
      fail(Hazard::missing_wgmma_fence, use.user);
    }
    use.busy_until = queue.issued;
    use.user = step.position;
    use.n = n;
    use.fences_at_use = queue.fences;
    use.accumulates = accumulates;
  }
}

void check_chunks(const Step& step, const OpEvent& event, std::span<const Chunk> chunks,
                  std::span<const ClockView> clock_views, Operand operand = Operand::first) {
  const auto [lowest, highest] = std::ranges::minmax(chunks, {}, &Chunk::address);
  for (const u32 address : {lowest.address, highest.address}) {
    check_array(step, 0, ir::Space::shared, address, {.bytes = granule, .operand = operand});
  }
  const auto covers = [&](const auto& range) {
    return lowest.address >= range.first && highest.address + granule <= range.second;
  };
  if (!std::ranges::any_of(step.machine.shared_ranges, covers)) {
    for (const Chunk& chunk : chunks) {
      locate(step, 0, ir::Space::shared, chunk.address, {granule, granule});
    }
  }
  if (step.checks()) {
    AsyncAccess access(step, event, {}, &step.block, clock_views);
    for (const Chunk& chunk : chunks) {
      access.check(nullptr, chunk.address, granule);
    }
  }
}

/// Each warp reads its own rows of A and all of B, with the clock that it had at its own issue.
void start(const Step& step, PendingWgmma& product) {
  const auto& shape = step.get<ir::Wgmma>();
  std::array<ClockView, warps_per_warpgroup> clock_views;
  for (std::size_t i = 0; i < clock_views.size(); ++i) {
    clock_views[i].clock = &product.clocks[i];
  }
  ChunkStorage storage;
  if (!shape.a_registers) {
    const auto chunks =
        MatrixDescriptor(product.a, shape.a_major, shape.types.a).chunks(wgmma_rows, storage);
    for (std::size_t i = 0; i < clock_views.size(); ++i) {
      check_chunks(step, product.event, chunks.subspan(i * 2 * warp_rows, 2 * warp_rows),
                   std::span(clock_views).subspan(i, 1));
    }
  }
  check_chunks(step, product.event,
               MatrixDescriptor(product.b, shape.b_major, shape.types.b).chunks(shape.n, storage),
               clock_views, Operand::second);

  LineCounts& counts = step.machine.counts[step.position];
  counts.shared_bytes += (shape.n + (shape.a_registers ? 0 : wgmma_rows)) * mma_k_bytes;
  counts.multiply_adds += wgmma_rows * shape.n * mma_k_bytes / size_of(shape.types.a);
}

void unpack_shared(const Step& step, const OpEvent& event, MmaOperand& operand, u64 descriptor,
                   Major major, int rows) {
  ChunkStorage storage;
  for (const Chunk chunk :
       MatrixDescriptor(descriptor, major, operand.type).chunks(rows, storage)) {
    const Place place{.block = &step.block, .address = chunk.address};
    const Taint taint = step.block.taints.read(chunk.address, granule);
    unpack_chunk(operand, chunk, major, place.data(),
                 taint ? trace(step.machine, taint, event, place) : taint);
  }
}

/// A warp's registers for a wgmma, with an origin for any that nothing wrote.
std::span<Register> registers_of(Machine& machine, const OpEvent& event, Warp& warp,
                                 ir::Registers registers, int count, bool are_read) {
  const auto elements = std::span(warp.variables).subspan(first_element(machine, registers), count);
  for (int i = 0; are_read && i < count; ++i) {
    for (const int lane : EachLane(elements[i].tainted)) {
      elements[i].taints[lane] =
          trace(machine, elements[i].taints[lane], event, registers.variable, registers.first + i);
    }
  }
  return elements;
}

void skip(std::span<Register> accumulator) {
  for (Register& element : accumulator) {
    element.taint_lanes(all_lanes, Taint::whole(4, Origin::skipped));
  }
}

void compute_wgmma(const Step& step, const PendingWgmma& product) {
  Machine& machine = step.machine;
  const OpEvent& event = product.event;
  const auto& shape = machine.operation_at(event.position).get<ir::Wgmma>();
  if (machine.options.synchronisation_only) {
    for (Warp& warp : warps_of_group(step)) {
      skip(registers_of(machine, event, warp, shape.accumulator, shape.n / 2, false));
    }
    return;
  }
  MmaOperand& a = machine.mma_operands[0];
  MmaOperand& b = machine.mma_operands[1];
  a.reset(shape.types.a);
  b.reset(shape.types.b);
  unpack_shared(step, event, b, product.b, shape.b_major, shape.n);
  if (!shape.a_registers) {
    unpack_shared(step, event, a, product.a, shape.a_major, wgmma_rows);
  }
  for (Warp& warp : warps_of_group(step)) {
    const int first_row = warp.index % warps_per_warpgroup * warp_rows;
    if (shape.a_registers) {
      const auto fragments =
          registers_of(machine, event, warp, *shape.a_registers, a_registers, true);
      for (int i = 0; i < a_registers; ++i) {
        unpack_a(a, first_row, i, fragments[i]);
      }
    }
    multiply(
        a, first_row, b,
        registers_of(machine, event, warp, shape.accumulator, shape.n / 2, product.accumulates),
        {.accumulates = product.accumulates, .exact = machine.options.exact_mma});
  }
}

/// Finds the warpgroup's record of the wgmma that this warp is issuing.
PendingWgmma& join_wgmma(const Step& step) {
  const int last = step.operand_count() - 1;
  const u32 serial = ++step.warp.products.issued;
  const u32 leader = warps_of_group(step).front().serial;
  const PendingWgmma issued{.event = {{make_agent(AgentKind::products, leader), all_lanes, serial},
                                      step.position,
                                      step.warp.serial},
                            .a = last == 2 ? step.uniform(0) : 0,
                            .b = step.uniform(last - 1),
                            .accumulates = step.uniform(last) != 0};
  Warpgroup& group = warpgroup_of(step);
  if (serial > group.retired + group.products.size()) {
    return group.products.emplace_back(issued);
  }
  PendingWgmma& product = group.products[serial - group.retired - 1];
  if (product.event.position != step.position || product.a != issued.a || product.b != issued.b ||
      product.accumulates != issued.accumulates) {
    report(step.machine,
           {.hazard = Hazard::divergence,
            .what = "two warps of a warpgroup differ in a wgmma or in its operands",
            .remedy = "run the same wgmma with the same descriptors in all four warps",
            .event = step.event(),
            .other = product.event});
  }
  return product;
}

}  // namespace

Warpgroup& warpgroup_of(const Step& step) {
  const std::size_t index = step.warp.index / warps_per_warpgroup;
  if (index >= step.block.warpgroups.size()) {
    report_invalid(step, 0, "this warp is not part of a whole warpgroup",
                   "give the block a multiple of 128 threads");
  }
  return step.block.warpgroups[index];
}

void note_register_access(const Step& step, int lane, u32 index, bool writes) {
  WgmmaQueue& queue = step.warp.products;
  if (queue.uses.empty()) {
    return;
  }
  const auto variable = step.get<ir::VariableId>();
  RegisterUse& use = queue.uses[first_element(step.machine, {variable}) + index];
  if (use.busy_until > queue.awaited && (writes || use.accumulates)) {
    report_register(step, lane, Hazard::register_in_use, element_of(step.machine, variable, index),
                    use.user);
  }
  if (writes || use.accumulates) {
    use.fences_at_access = queue.fences;
    use.last_access = step.position;
  }
}

void mma_sync(const Step& step) {
  Machine& machine = step.machine;
  const auto [a_type, b_type] = step.get<ir::MmaTypes>();
  machine.counts[step.position].multiply_adds += warp_rows * 8 * mma_k_bytes / size_of(a_type);
  std::array accumulator{step.operand(6), step.operand(7), step.operand(8), step.operand(9)};
  if (machine.options.synchronisation_only) {
    skip(accumulator);
  } else {
    const bool is_modelled = machine.simulation.program.target.has(Feature::wgmma);
    if (machine.options.exact_mma && !is_modelled && !is_integer(a_type)) {
      machine.simulation.note_gap("exact rounding of mma.sync is known only on sm_90a");
    }
    MmaOperand& a = machine.mma_operands[0];
    MmaOperand& b = machine.mma_operands[1];
    a.reset(a_type);
    b.reset(b_type);
    for (int i = 0; i < a_registers; ++i) {
      unpack_a(a, 0, i, step.operand(i));
    }
    unpack_b(b, 0, step.operand(4));
    unpack_b(b, 1, step.operand(5));
    multiply(a, 0, b, accumulator,
             {.exact = machine.options.exact_mma && is_modelled, .widens_fp8 = true});
    machine.steps += 16;
  }
  for (int i = 0; i < step.result_count(); ++i) {
    step.result(i) = accumulator[i];
  }
}

void wgmma(const Step& step) {
  const auto& shape = step.get<ir::Wgmma>();
  warpgroup_of(step);
  PendingWgmma& product = join_wgmma(step);
  step.machine.steps += step.machine.options.synchronisation_only ? 8 : 32 + shape.n;
  if (step.checks()) {
    claim_registers(step, shape.accumulator, shape.n / 2, true);
    if (shape.a_registers) {
      claim_registers(step, *shape.a_registers, a_registers, false);
    }
    product.clocks[step.warp.index % warps_per_warpgroup] = step.warp.clocks.release(all_lanes);
  }
  if (++product.issuers == warps_per_warpgroup) {
    start(step, product);
  }
}

Status wgmma_wait(const Step& step) {
  WgmmaQueue& queue = step.warp.products;
  const auto finished = std::ssize(queue.groups) - step.get<ir::GroupWait>().pending;
  if (finished <= 0) {
    return Status::yielded;
  }
  Warpgroup& group = warpgroup_of(step);
  if (const u32 last = queue.groups[finished - 1]; last > queue.awaited) {
    const auto products = std::span(group.products).first(last - group.retired);
    if (products.back().issuers < warps_per_warpgroup) {
      return Status::blocked;
    }
    for (PendingWgmma& product : products) {
      if (!std::exchange(product.done, true)) {
        compute_wgmma(step, product);
      }
    }
    if (step.checks()) {
      Clock completion(products.back().event.epoch);
      for (const Clock& clock : products.back().clocks) {
        completion.join(clock.only({Level::issued}));
      }
      step.warp.clocks.acquire(all_lanes, completion);
    }
    queue.awaited = last;
  }
  queue.groups.erase(queue.groups.begin(), queue.groups.begin() + finished);

  u32 awaited_by_all = queue.awaited;
  for (const Warp& warp : warps_of_group(step)) {
    awaited_by_all = std::min(awaited_by_all, warp.products.awaited);
  }
  group.products.erase(group.products.begin(),
                       group.products.begin() + (awaited_by_all - group.retired));
  group.retired = awaited_by_all;
  return Status::yielded;
}

}  // namespace cubist::sim
