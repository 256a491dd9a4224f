module;
#include <cstddef>
#include <vector>

module cubist.ir;

import :facts;
import :steps;

namespace cubist::ir {

void simplify(Program& program) {
  const PlanFacts plan_facts(program.plan);
  for (std::size_t i = 0; i < program.kernels.size(); ++i) {
    Kernel& kernel = program.kernels[i];
    Launch& launch = program.plan.launches[i];
    fold(kernel, launch, plan_facts);
    const Region sources = sources_of_promises(kernel);
    remove_dead_code(kernel);
    schedule(kernel);
    supply_promises(kernel, sources);
    compact(kernel, launch);
  }
  compact(program.plan);
}

}  // namespace cubist::ir
