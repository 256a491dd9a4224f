// The library's names for what the description gives.
module;
#include <any>
#include <compare>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.kernels.matmul;

import cubist.kernels.fused;

namespace cubist {
namespace {

using library::Matmul;

op::ViewsOf<Matmul> operands_of(const TensorView& a, const TensorView& b, const TensorView& out,
                                const MatmulOptions& options) {
  return {.a = a,
          .b = b,
          .out = out,
          .row_scales = options.row_scales,
          .column_scales = options.column_scales,
          .c = options.c,
          .bias = options.bias,
          .residual = options.residual,
          .epilogue_inputs = fused::tensors_of(options.epilogue)};
}

Matmul::Settings settings_of(const MatmulOptions& options) {
  return {.alpha = options.alpha,
          .beta = options.beta.if_given(),
          .activation = options.activation,
          .tf32 = options.tf32,
          .epilogue = options.epilogue};
}

op::RunOptions running(const MatmulOptions& options) {
  return {options.stream, options.workspace, options.exact, options.features};
}

MatmulProblem as_asked(const MatmulProblem& problem) {
  return problem.any_m ? Matmul::dynamic(problem, op::Range::any) : problem;
}

}  // namespace

void matmul(const Device& device, const TensorView& a, const TensorView& b, const TensorView& out,
            const MatmulOptions& options) {
  op::run<Matmul>(device, operands_of(a, b, out, options), settings_of(options), running(options));
}

i64 matmul_workspace_bytes(const Device& device, const TensorView& a, const TensorView& b,
                           const TensorView& out, const MatmulOptions& options) {
  return op::workspace_bytes<Matmul>(device, operands_of(a, b, out, options), settings_of(options),
                                     running(options));
}

op::Call<MatmulConfig> matmul_call(const TensorView& a, const TensorView& b, const TensorView& out,
                                   const MatmulOptions& options) {
  return op::call<Matmul>(operands_of(a, b, out, options), settings_of(options));
}

MatmulProblem MatmulProblem::of(const TensorView& a, const TensorView& b, const TensorView& out,
                                const MatmulOptions& options) {
  return op::problem<Matmul>(operands_of(a, b, out, options), settings_of(options));
}

MatmulConfig matmul_pick(const Device& device, const MatmulProblem& problem,
                         const std::optional<Target>& features) {
  return op::pick<Matmul>(device, as_asked(problem), {.features = features});
}

Program matmul_program(const Target& target, const MatmulProblem& problem,
                       const std::optional<MatmulConfig>& config) {
  return op::program<Matmul>(target, as_asked(problem), config);
}

std::vector<KernelArgument> matmul_arguments(const TensorView& a, const TensorView& b,
                                             const TensorView& out, const MatmulOptions& options) {
  return matmul_call(a, b, out, options).arguments();
}

}  // namespace cubist
