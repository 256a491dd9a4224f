// The library's calls, which are the description's.
module;
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.attention;

import :plan;

namespace cubist {
namespace {

using library::Attention;

attend::Views operands_of(const TensorView& q, const TensorView& k, const TensorView& v,
                          const TensorView& out, const AttentionOptions& options) {
  return {.q = q,
          .k = k,
          .v = v,
          .out = out,
          .log_sum_exp = options.log_sum_exp,
          .lengths = options.lengths,
          .page_table = options.page_table,
          .score_data = options.score_data};
}

Attention::Settings settings_of(const AttentionOptions& options) {
  return {.causal = options.causal, .scale = options.scale, .score = options.score};
}

op::RunOptions run_options_of(const AttentionOptions& options) {
  return {.stream = options.stream, .workspace = options.workspace, .exact = options.exact};
}

}  // namespace

void attention(const Device& device, const TensorView& q, const TensorView& k, const TensorView& v,
               const TensorView& out, const AttentionOptions& options) {
  op::run<Attention>(device, operands_of(q, k, v, out, options), settings_of(options),
                     run_options_of(options));
}

i64 attention_workspace_bytes(const Device& device, const TensorView& q, const TensorView& k,
                              const TensorView& v, const TensorView& out,
                              const AttentionOptions& options) {
  return op::workspace_bytes<Attention>(device, operands_of(q, k, v, out, options),
                                        settings_of(options), run_options_of(options));
}

op::Call<AttentionTiling> attention_call(const TensorView& q, const TensorView& k,
                                         const TensorView& v, const TensorView& out,
                                         const AttentionOptions& options) {
  return op::call<Attention>(operands_of(q, k, v, out, options), settings_of(options));
}

AttentionProblem AttentionProblem::of(const TensorView& q, const TensorView& k, const TensorView& v,
                                      const TensorView& out, const AttentionOptions& options) {
  return op::problem<Attention>(operands_of(q, k, v, out, options), settings_of(options));
}

Program attention_program(const Target& target, const AttentionProblem& problem,
                          const ScoreFunction& score,
                          const std::optional<AttentionTiling>& tiling) {
  AttentionProblem scored = problem;
  if (score) {
    attend::set_score_function(scored, score);
  }
  return op::program<Attention>(target, scored, tiling);
}

std::vector<KernelArgument> attention_arguments(const TensorView& q, const TensorView& k,
                                                const TensorView& v, const TensorView& out,
                                                const AttentionOptions& options) {
  return attention_call(q, k, v, out, options).arguments();
}

}  // namespace cubist
