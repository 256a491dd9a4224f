// Runs a program's kernels in order, and completes the verdict.
module;
#include <algorithm>
#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.sim;

import cubist.ir;
import :machine;
import :reports;

namespace cubist::sim {
namespace {

void check_options(const SimulatorOptions& options) {
  if (options.sm_count < 1) {
    throw InputError(
        concat("the simulator needs at least one SM, but sm_count is ", options.sm_count));
  }
  for (const int cluster : options.clusters) {
    if (cluster < 0) {
      throw InputError(concat("clusters are numbered from 0, but cluster ", cluster, " is chosen"));
    }
  }
}

/// False if the run stopped early.
bool run_kernels(Simulation& simulation) {
  try {
    for (std::size_t index = 0; index < simulation.program.kernels.size(); ++index) {
      run_kernel(simulation, index);
    }
  } catch (const Stop&) {
    return false;
  }
  return true;
}

}  // namespace

Verdict run(const ir::Program& program, std::span<const ir::ArgumentValue> arguments,
            const SimulatorOptions& options, std::span<const ArgumentMemory> memories) {
  check_options(options);
  ir::Binding binding;
  GlobalMemory memory(program, arguments, memories, options, binding);
  Simulation simulation{program, options, binding, memory, Random(options.seed)};
  const bool finished = run_kernels(simulation);

  Verdict verdict = std::move(simulation.verdict);
  verdict.coverage.checks = options.checks;
  verdict.coverage.payloads = !options.synchronisation_only;
  for (auto& [location, counts] : simulation.counts) {
    counts.lines = lines_of(program, location);
    verdict.lines.push_back(std::move(counts));
  }
  if (verdict.report) {
    verdict.outcome = Outcome::hazard;
  } else if (!finished || !verdict.coverage.gaps.empty()) {
    verdict.outcome = Outcome::incomplete;
  }
  memory.mark_unsimulated_writes(verdict.outcome == Outcome::incomplete ||
                                 !options.clusters.empty());
  return verdict;
}

}  // namespace cubist::sim
