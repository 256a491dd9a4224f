// The library call, which keeps each kernel that it has loaded.
module;
#include <compare>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.kernels.matmul;

import cubist.dispatch;
import cubist.dispatch.calls;

namespace cubist {
namespace {

/// All that `MatmulProblem::of` looks at, with what it passes in the order of `matmul_arguments`.
void describe_call(detail::CallForm& form, const TensorView& a, const TensorView& b,
                   const TensorView& out, const MatmulOptions& options) {
  form.note(static_cast<i64>(options.activation));
  form.note(options.tf32 ? 1 : 0);
  form.note(options.beta.is_given() ? 1 : 0);
  form.note(options.features ? options.features->compute_capability : 0);
  if (out.dtype() == DType::i32) {
    form.note(static_cast<i64>(to_bits(options.alpha) << 32 | to_bits(f32{options.beta})));
  }
  form.pass(a);
  form.pass(b);
  form.pass(out);
  form.pass(options.alpha, options.alpha != 1);
  form.pass(options.row_scales);
  form.pass(options.column_scales);
  form.pass(options.beta, options.beta != 0);
  form.pass(options.c, options.beta != 0);
  form.pass(options.bias);
  form.pass(options.residual);
}

/// Null if there is nothing to compute.
std::shared_ptr<const detail::PreparedCall> prepare(const Device& device, const TensorView& a,
                                                    const TensorView& b, const TensorView& out,
                                                    const MatmulOptions& options) {
  static detail::PickedKernels<std::pair<int, MatmulProblem>> kernels;
  const u64 generation = detail::table_generation();
  detail::CallForm form(kernels.owner(), device, generation);
  describe_call(form, a, b, out, options);
  if (auto known = form.find()) {
    return known;
  }
  const MatmulProblem problem = MatmulProblem::of(a, b, out, options);
  if (out.size() == 0) {
    return nullptr;
  }
  const Target target = detail::matmul_target(device, options.features);
  const auto pick = [&] {
    const MatmulConfig config = matmul_pick(device, problem, options.features);
    return Candidate{describe(config),
                     [&, config] { return matmul_program(target, problem, config); }};
  };
  return form.keep({&kernels.get(device, {target.compute_capability, problem}, generation, pick),
                    matmul_arguments(a, b, out, options)});
}

}  // namespace

Program matmul_program(const Target& target, const MatmulProblem& problem,
                       const std::optional<MatmulConfig>& config) {
  Program program =
      std::visit([&](const auto& chosen) { return program_for(target, problem, chosen); },
                 config ? *config : matmul_candidates(target, problem).front());
  program.fixed_options = fixed_options_of(problem);
  return program;
}

void matmul(const Device& device, const TensorView& a, const TensorView& b, const TensorView& out,
            const MatmulOptions& options) {
  if (const auto call = prepare(device, a, b, out, options)) {
    call->kernel->launch({.stream = options.stream, .workspace = options.workspace},
                         call->arguments);
  }
}

i64 matmul_workspace_bytes(const Device& device, const TensorView& a, const TensorView& b,
                           const TensorView& out, const MatmulOptions& options) {
  const auto call = prepare(device, a, b, out, options);
  return call ? call->kernel->workspace_bytes(call->arguments) : 0;
}

}  // namespace cubist
