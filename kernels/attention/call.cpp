// From a problem to a program, and the library call.
module;
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.attention;

import :parts;

namespace cubist {
namespace {

/// Absent, unless there is such a tensor and it has this type.
std::optional<TensorSpec> spec_if(const std::optional<TensorForm>& form, DType dtype,
                                  const char* name) {
  return form && form->dtype == dtype ? std::optional{form->spec(name)} : std::nullopt;
}

template <class T>
Program expand_attention(const Target& target, const attend::Plan& plan) {
  const auto kernel = [&](Scope& s, const attend::Operands<T>& x) {
    if (plan.problem.out.view().size() == 0) {
      s.grid(0, warp_size);
      return;
    }
    (plan.tiling.decodes ? attend::decode<T> : attend::prefill<T>)(s, plan, x);
  };
  const AttentionProblem& problem = plan.problem;
  return expand(ExpandOptions{.target = target, .name = "attention"}, kernel, problem.q.spec("q"),
                problem.k.spec("k"), problem.v.spec("v"), spec_if(problem.out, dtype_of<T>, "out"),
                spec_if(problem.out, DType::f32, "out"), scalar("scale"),
                spec_if(problem.log_sum_exp, DType::f32, "log_sum_exp"),
                spec_if(problem.lengths, DType::i32, "lengths"),
                spec_if(problem.page_table, DType::i32, "page_table"),
                spec_if(problem.score_data, dtype_of<T>, "score_data"),
                spec_if(problem.score_data, DType::f32, "score_data"));
}

}  // namespace

Program attention_program(const Target& target, const AttentionProblem& problem,
                          const ScoreFunction& score,
                          const std::optional<AttentionTiling>& tiling) {
  bool reads_data = false;
  const auto watched = [&](const Value<f32>& given, const ScorePosition& at) {
    ScorePosition watching = at;
    watching.data = [&](const Coordinates<any_rank>& where) {
      reads_data = true;
      return at.data(where);
    };
    return score(given, watching);
  };
  AttentionProblem scored = problem;
  scored.defers_scale = problem.defers_scale && !score;
  const attend::Plan plan{.problem = scored,
                          .sizes = attend::Sizes::of(problem),
                          .tiling = tiling ? *tiling : AttentionTiling::choose(target, scored),
                          .score = score ? ScoreFunction{watched} : ScoreFunction{}};
  attend::check_tiling(plan);
  Program program = problem.q.dtype == DType::bf16 ? expand_attention<bf16>(target, plan)
                                                   : expand_attention<f16>(target, plan);
  if (problem.score_data && !reads_data && (!score || problem.out.view().size() > 0)) {
    throw InputError(
        "the options have score_data, but no score function reads it; give attention_program one "
        "that calls at.data, such as score + at.data({at.query, at.key}) for an additive mask");
  }
  program.fixed_options = attend::fixed_options_of(scored);
  return program;
}

void attention(const Device& device, const TensorView& q, const TensorView& k, const TensorView& v,
               const TensorView& out, const AttentionOptions& options) {
  static KernelCache<AttentionProblem> kernels;
  const AttentionProblem problem = AttentionProblem::of(q, k, v, out, options);
  kernels.get(device, problem, [&] { return attention_program(device.target(), problem); })
      .launch({.stream = options.stream}, attend::plain_arguments(q, k, v, out, options));
}

}  // namespace cubist
