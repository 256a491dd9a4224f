// Runs a program on the CPU.
module;
#include <span>

export module cubist.sim;

export import cubist.sim.verdict;
export import :allocation;
import cubist.ir;

export namespace cubist::sim {

/// Addresses in `arguments` are host pointers, and the simulator supplies the workspace. Arguments
/// that the plan refuses throw an `InputError`; all that goes wrong in a kernel is in the verdict.
/// `memories` is empty, or has an entry for each argument.
Verdict run(const ir::Program& program, std::span<const ir::ArgumentValue> arguments,
            const SimulatorOptions& options, std::span<const ArgumentMemory> memories = {});

}  // namespace cubist::sim
