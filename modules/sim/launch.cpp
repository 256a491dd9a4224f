// Checks a launch as the driver would, and sets up its blocks.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :machine;
import :reports;

namespace cubist::sim {
namespace {

constexpr i64 max_serial = low_bits(agent_serial_bits);

std::vector<u64> parameter_bits(const ir::Kernel& kernel, const ir::Launch& launch,
                                const ir::Binding& binding) {
  std::vector<u64> bits;
  for (std::size_t i = 0; i < kernel.parameters.size(); ++i) {
    const u32 size = size_of(kernel[kernel.parameters[i]].type);
    bits.push_back(binding[launch.parameters[i]] & (~u64{0} >> (64 - 8 * size)));
  }
  return bits;
}

std::vector<std::pair<u32, u32>> shared_ranges(const ir::Kernel& kernel) {
  std::vector<ir::SharedBuffer> buffers = kernel.shared_buffers;
  std::ranges::sort(buffers, {}, &ir::SharedBuffer::offset);
  std::vector<std::pair<u32, u32>> ranges;
  for (const ir::SharedBuffer& buffer : buffers) {
    const u32 start = shared_base + buffer.offset;
    if (ranges.empty() || start > ranges.back().second) {
      ranges.emplace_back(start, start);
    }
    ranges.back().second = std::max(ranges.back().second, start + buffer.bytes);
  }
  return ranges;
}

std::optional<std::string> find_launch_fault(const Machine& machine) {
  const ir::Kernel& kernel = machine.kernel;
  const int shared_limit = machine.simulation.program.target.shared_bytes;
  if (machine.block_count < 0 || machine.block_count > std::numeric_limits<i32>::max()) {
    return concat("a grid of ", machine.block_count, " blocks, where the most is 2^31 - 1");
  }
  if (kernel.block_size < 1 || kernel.block_size > Target::max_block_size) {
    return concat("blocks of ", kernel.block_size, " threads, where the most is ",
                  Target::max_block_size);
  }
  if (kernel.cluster_size < 1 || kernel.cluster_size > Target::max_cluster_size) {
    return concat("clusters of ", kernel.cluster_size, " blocks, where the most is ",
                  Target::max_cluster_size);
  }
  if (machine.block_count % kernel.cluster_size != 0) {
    return concat("a grid of ", machine.block_count,
                  " blocks, which is no multiple of its clusters of ", kernel.cluster_size);
  }
  if (kernel.shared_bytes() > shared_limit) {
    return concat(kernel.shared_bytes(), " bytes of shared memory, where the most is ",
                  shared_limit);
  }
  return std::nullopt;
}

void check_launch(Machine& machine) {
  if (const auto fault = find_launch_fault(machine)) {
    report(machine, {.hazard = Hazard::invalid_launch,
                     .what = concat("the driver would refuse ", *fault),
                     .remedy = "change the launch to fit"});
  }
  for (const ir::TensorMapRecipe& recipe : machine.launch.tensor_maps) {
    if (const auto fault =
            machine.tensor_maps.emplace_back(recipe, machine.simulation.binding).find_fault()) {
      report(machine, {.hazard = Hazard::invalid_launch,
                       .what = concat("the driver would refuse the tensor map of ", recipe.name,
                                      ": ", *fault),
                       .remedy = "change the tensor or the box to fit, or copy without TMA",
                       .element = {recipe.name}});
    }
  }
}

void choose_clusters(Machine& machine) {
  const i64 count = machine.block_count / machine.kernel.cluster_size;
  std::vector<int>& chosen = machine.chosen_clusters;
  chosen = machine.options.clusters;
  std::ranges::sort(chosen);
  chosen.erase(std::unique(chosen.begin(), chosen.end()), chosen.end());
  std::erase_if(chosen, [&](int index) { return index >= count; });
  machine.clusters_to_run = machine.options.clusters.empty() ? count : std::ssize(chosen);
  machine.simulation.verdict.coverage.clusters += count;
  if (machine.clusters_to_run == 0) {
    machine.simulation.note_gap(concat("none of the chosen clusters is among the ", count,
                                       " of kernel ", machine.kernel.name));
  }
  if (machine.clusters_to_run * machine.scopes.warps_per_cluster > max_serial) {
    give_up(machine, concat("kernel ", machine.kernel.name, " has more than ", max_serial,
                            " warps; choose some of its clusters"));
  }
}

void start_warp(Machine& machine, Warp& warp) {
  const int threads = std::min(warp_size, machine.kernel.block_size - warp.index * warp_size);
  warp.lanes = low_bits(threads);
  warp.lane_groups.reserve(warp_size);
  warp.lane_groups.push_back({.lanes = warp.lanes});
  warp.skip_rate = static_cast<u32>(machine.simulation.random.below(15));
  warp.registers.resize(machine.code.registers);
  warp.variables.resize(machine.code.variable_elements);
  warp.clocks = WarpClocks(make_agent(AgentKind::warp, warp.serial));
  if (machine.code.sets_registers) {
    warp.register_budget = machine.kernel.entry_registers();
  }
  if (machine.code.uses_wgmma && machine.options.checks) {
    warp.products.uses.resize(machine.code.variable_elements);
  }
}

void start_block(Machine& machine, Block& block, u32 first_serial) {
  block.index = machine.block_index(first_serial);
  block.live_warps = static_cast<int>(machine.scopes.warps_per_block);
  block.warps.resize(block.live_warps);
  block.warpgroups.resize(machine.kernel.block_size / warpgroup_size);
  if (!machine.shared_ranges.empty()) {
    const u32 end = machine.shared_ranges.back().second;
    block.shared.assign(end, std::byte{0xFF});  // NaN in every float type
    block.taints = TaintMap(end, machine.options.checks ? Origin::never_written : Origin::none);
  }
  for (int index = 0; index < block.live_warps; ++index) {
    Warp& warp = block.warps[index];
    warp.block = &block;
    warp.index = index;
    warp.serial = first_serial + index;
    start_warp(machine, warp);
  }
}

void add_up(Machine& machine) {
  Simulation& simulation = machine.simulation;
  simulation.verdict.coverage.steps += machine.steps;
  for (Position position = 0; position < machine.counts.size(); ++position) {
    const LineCounts& part = machine.counts[position];
    if (machine.options.counts && part.global_bytes + part.shared_bytes + part.multiply_adds > 0) {
      LineCounts& total = simulation.counts[machine.operation_at(position).location];
      total.operations += part.operations;
      total.bank_conflicts += part.bank_conflicts;
      total.sectors_requested += part.sectors_requested;
      total.sectors_used += part.sectors_used;
      total.global_bytes += part.global_bytes;
      total.shared_bytes += part.shared_bytes;
      total.multiply_adds += part.multiply_adds;
    }
  }
}

/// A kernel that ends without its wait lets the next one run beside the previous one.
void check_dependency_awaited(Machine& machine) {
  if (!machine.options.checks || !machine.launch.dependent || machine.has_awaited_dependency ||
      !machine.options.clusters.empty()) {
    return;
  }
  const auto& instructions = machine.code.instructions;
  const auto wait =
      std::ranges::find(instructions, ir::Opcode::dependency_wait, &Instruction::opcode);
  Finding finding{.hazard = Hazard::missing_dependency_wait,
                  .what = "no thread waits for the previous kernel, so later ones may overtake it",
                  .remedy = "call s.wait_for_previous_kernel() before any early return or branch"};
  if (wait != instructions.end()) {
    finding.event = OpEvent{.epoch = {.lanes = 1},
                            .position = static_cast<Position>(wait - instructions.begin())};
  }
  report(machine, finding);
}

/// Records which buffers may still be being written when the next kernel starts (PDL).
void end_kernel(Machine& machine) {
  const bool overlaps_earlier =
      machine.launch.dependent && (machine.has_triggered_early || !machine.has_awaited_dependency);
  const bool ran_all = machine.clusters_to_run * machine.kernel.cluster_size == machine.block_count;
  for (Buffer& buffer : machine.simulation.memory.buffers()) {
    buffer.may_be_in_flight = buffer.written || (buffer.may_be_in_flight && overlaps_earlier);
    buffer.skipped |= buffer.written && !ran_all;
    buffer.written = false;
  }
  if (machine.shadow.has_missed_accesses()) {
    machine.simulation.note_gap(
        concat("kernel ", machine.kernel.name,
               " used global memory that had too many earlier accesses to remember"));
  }
}

}  // namespace

int Machine::block_index(u32 warp_serial) const {
  const u32 started = warp_serial / scopes.warps_per_cluster;
  const int cluster =
      chosen_clusters.empty() ? static_cast<int>(started) : chosen_clusters[started];
  return cluster * kernel.cluster_size +
         static_cast<int>(warp_serial % scopes.warps_per_cluster / scopes.warps_per_block);
}

Agent Machine::new_barrier_agent() {
  if (barrier_serials == max_serial) {
    give_up(*this, concat("kernel ", kernel.name, " uses more than ", max_serial, " barriers"));
  }
  return make_agent(AgentKind::barrier, barrier_serials++);
}

i64 resident_limit(const Machine& machine) {
  return ir::modelled_clusters(machine.simulation.program.target, machine.kernel,
                               machine.options.sm_count);
}

std::unique_ptr<Cluster> start_cluster(Machine& machine) {
  const Scopes scopes = machine.scopes;
  const auto first_serial = static_cast<u32>(machine.clusters_started++ * scopes.warps_per_cluster);
  auto cluster = std::make_unique<Cluster>();
  cluster->live_blocks = machine.kernel.cluster_size;
  cluster->expected_warps = static_cast<int>(scopes.warps_per_cluster);
  cluster->blocks = std::vector<Block>(cluster->live_blocks);
  for (int rank = 0; rank < cluster->live_blocks; ++rank) {
    Block& block = cluster->blocks[rank];
    block.cluster = cluster.get();
    block.rank = rank;
    start_block(machine, block, first_serial + rank * scopes.warps_per_block);
  }
  return cluster;
}

void run_kernel(Simulation& simulation, std::size_t index) {
  const ir::Kernel& kernel = simulation.program.kernels[index];
  const ir::Launch& launch = simulation.program.plan.launches[index];
  const auto warps = static_cast<u32>(ceil_div(kernel.block_size, warp_size));
  Machine machine{.simulation = simulation,
                  .options = simulation.options,
                  .kernel = kernel,
                  .launch = launch,
                  .code = lay_out(kernel, parameter_bits(kernel, launch, simulation.binding)),
                  .shared_ranges = shared_ranges(kernel),
                  .scopes = {warps, warps * kernel.cluster_size},
                  .block_count = simulation.binding[launch.blocks]};
  if (machine.block_count == 0) {
    return;
  }
  machine.counts.resize(machine.code.instructions.size());
  machine.mma_operands.resize(2);
  machine.arrays = trace_arrays(machine);
  try {
    check_launch(machine);
    choose_clusters(machine);
    schedule(machine);
    check_dependency_awaited(machine);
  } catch (const Stop&) {
    add_up(machine);
    throw;
  }
  add_up(machine);
  end_kernel(machine);
}

}  // namespace cubist::sim
