// The library call, which keeps each kernel that it has loaded.
module;
#include <compare>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

module cubist.kernels.matmul;

namespace cubist {
namespace {

Executable kernel_for(const Device& device, const MatmulProblem& problem,
                      const std::optional<Target>& features) {
  static KernelCache<std::pair<int, MatmulProblem>> kernels;
  Target target = features.value_or(device.target());
  target.sm_count = device.target().sm_count;
  return kernels.get(device, {target.compute_capability, problem},
                     [&] { return matmul_program(target, problem); });
}

}  // namespace

Program matmul_program(const Target& target, const MatmulProblem& problem,
                       const std::optional<MatmulConfig>& config) {
  return std::visit([&](const auto& chosen) { return program_for(target, problem, chosen); },
                    config ? *config : matmul_candidates(target, problem).front());
}

void matmul(const Device& device, const TensorView& a, const TensorView& b, const TensorView& out,
            const MatmulOptions& options) {
  const MatmulProblem problem = MatmulProblem::of(a, b, out, options);
  if (out.size() > 0) {
    kernel_for(device, problem, options.features)
        .launch({.stream = options.stream, .workspace = options.workspace},
                matmul_arguments(a, b, out, options));
  }
}

i64 matmul_workspace_bytes(const Device& device, const TensorView& a, const TensorView& b,
                           const TensorView& out, const MatmulOptions& options) {
  const MatmulProblem problem = MatmulProblem::of(a, b, out, options);
  if (out.size() == 0) {
    return 0;
  }
  return kernel_for(device, problem, options.features)
      .workspace_bytes(matmul_arguments(a, b, out, options));
}

}  // namespace cubist
