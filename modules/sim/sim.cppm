// Runs a program on the CPU.
module;
#include <span>

export module cubist.sim;

export import cubist.sim.verdict;
import cubist.ir;

export namespace cubist::sim {

/// Addresses in `arguments` are host pointers, and the simulator supplies the workspace. Arguments
/// that the plan refuses throw an `InputError`; all that goes wrong in a kernel is in the verdict.
Verdict run(const ir::Program& program, std::span<const ir::ArgumentValue> arguments,
            const SimulatorOptions& options);

}  // namespace cubist::sim
