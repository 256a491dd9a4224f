// Finds the roles that spill. ptxas counts spills only for a whole kernel, so it is given kernels
// that each keep the body of one role.
module;
#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

module cubist.cuda;

import :text;

namespace cubist::cuda {
namespace {

constexpr int no_role = 0;

/// Empties every other role's body, and gives the number of operations that are left.
int keep_role(ir::Region& region, int role) {
  const auto is_another_role = [&](const ir::Operation& operation) {
    return operation.role != no_role && operation.role != role;
  };
  region.erase(std::ranges::find_if(region, is_another_role), region.end());
  int size = 0;
  for (ir::Operation& operation : region) {
    ++size;
    for (ir::Region& nested : operation.regions) {
      size += keep_role(nested, role);
    }
  }
  return size;
}

struct Trial {
  int role = no_role;
  ir::Program program;
  int size = 0;
};

}  // namespace

std::string blame_roles(const ir::Program& program, std::size_t kernel,
                        const Recompile& recompile) {
  const std::vector<ir::Role>& roles = program.kernels[kernel].roles;
  ir::Program alone = program;
  alone.kernels = {program.kernels[kernel]};
  alone.plan.launches = {program.plan.launches[kernel]};
  std::vector<Trial> trials;
  for (int role = no_role; role <= static_cast<int>(roles.size()); ++role) {
    Trial& trial = trials.emplace_back(role, alone);
    trial.size = keep_role(trial.program.kernels.front().body, role);
  }
  std::ranges::stable_sort(trials, {}, &Trial::size);

  int outside = 0;
  std::string blame;
  for (const Trial& trial : trials) {
    // If no other code spills, the longest role does, and compiling it would only double the time.
    const bool is_only_suspect = &trial == &trials.back() && blame.empty();
    const int bytes =
        is_only_suspect ? 0 : spilled_bytes(recompile(trial.program), entry_points_of(alone)[0]);
    if (trial.role == no_role) {
      outside = bytes;
      blame += bytes > 0 ? "The code outside its roles spills. " : "";
    } else if (is_only_suspect || bytes > outside) {
      const ir::Role& role = roles[trial.role - 1];
      blame += concat("Its role ", trial.role, " of ", roles.size(), " (", role.kind, ", at ",
                      program.locations.describe(role.location), ") does not fit in its ",
                      role.registers, " registers. ");
    }
  }
  return blame + "Keep fewer values live there, or share the registers out with with_registers().";
}

}  // namespace cubist::cuda
