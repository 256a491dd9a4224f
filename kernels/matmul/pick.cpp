// How the dispatch table files a problem, and which of its winners a problem takes.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.matmul;

import cubist.dispatch;

namespace cubist {
namespace {

using detail::concat;

/// Another shape's winner may fill this one's last wave of tiles badly, which the model sees. So it
/// only breaks the model's near ties: on an H100, more trust than that made picks worse.
constexpr f64 most_modelled_slowdown = 1.02;
constexpr int farthest_class = 2;

std::vector<std::string> names_of(const std::vector<MatmulConfig>& configs) {
  std::vector<std::string> names(configs.size());
  std::ranges::transform(configs, names.begin(),
                         [](const MatmulConfig& config) { return describe(config); });
  return names;
}

/// Each problem has candidates of its own, so those of a few fixed ones stand for the library's.
std::string candidate_set(const Target& target) {
  std::vector<std::string> names;
  const auto add = [&](DType dtype, i64 m, i64 n, i64 k) {
    const MatmulProblem problem =
        MatmulProblem::of({nullptr, dtype, {m, k}}, TensorView(nullptr, dtype, {n, k}).transposed(),
                          {nullptr, dtype, {m, n}});
    const std::vector<std::string> more = names_of(matmul_candidates(target, problem));
    names.insert(names.end(), more.begin(), more.end());
  };
  add(DType::bf16, 4096, 4096, 4096);
  add(DType::bf16, 16, 4096, 4096);
  add(DType::f32, 1024, 1024, 1024);
  return candidate_set_of(names);
}

/// All that makes another kernel the best one, whatever the sizes.
std::string variant_of(const Target& target, const MatmulProblem& problem) {
  const auto operand = [&](InputIdent ident) {
    return concat(stage_major(problem, ident) == Major::k ? "k-major" : "mn-major",
                  needs_packing(problem, ident) ? " packed" : "");
  };
  const auto word = [](bool is_so, const char* text) { return is_so ? text : ""; };
  return concat(name_of(target), ", ", name_of(problem.tf32 ? DType::tf32 : problem.a.dtype),
                " to ", name_of(problem.out.dtype), ", a ", operand(InputIdent::lhs), ", b ",
                operand(InputIdent::rhs), ", ", name_of(problem.activation),
                word(problem.batches() > 1, ", batched"), word(problem.has_alpha, ", alpha"),
                word(problem.c.has_value(), ", c"), word(problem.bias.has_value(), ", bias"),
                word(problem.row_scales.has_value(), ", row scales"),
                word(problem.column_scales.has_value(), ", column scales"),
                word(problem.residual.has_value(), ", residual"),
                word(!has_aligned_epilogue(problem), ", ragged"));
}

}  // namespace

Target detail::matmul_target(const Device& device, const std::optional<Target>& features) {
  Target target = features.value_or(device.target());
  target.sm_count = device.target().sm_count;
  return target;
}

TableKey detail::matmul_key(const Device& device, const Target& target,
                            const MatmulProblem& problem) {
  std::vector<std::string> layouts;
  for (const std::optional<TensorForm>& form :
       {std::optional(problem.a), std::optional(problem.b), std::optional(problem.out), problem.c,
        problem.bias, problem.row_scales, problem.column_scales, problem.residual}) {
    if (form) {
      layouts.push_back(layout_of(form->extents, form->strides, form->alignment));
    }
  }
  return {.card = card_of(device),
          .kernel = "matmul",
          .candidate_set = candidate_set(target),
          .variant = variant_of(target, problem),
          .size_class =
              SizeClass::for_op(OpKind::matmul, std::array{problem.a.extents, problem.b.extents}),
          .shape = {problem.batches(), problem.m(), problem.n(), problem.k()},
          .layout = join(layouts, " ")};
}

MatmulConfig matmul_pick(const Device& device, const MatmulProblem& problem,
                         const std::optional<Target>& features) {
  const Target target = detail::matmul_target(device, features);
  const std::vector<MatmulConfig> configs = matmul_candidates(target, problem);
  const std::shared_ptr<const DispatchTable> table = table_for(device);
  if (table->entries().empty()) {
    return configs.front();
  }
  const auto time = [&](std::size_t i) {
    return detail::modelled_time(target, problem, configs[i]);
  };
  const auto carries_over = [&](std::size_t i, int distance) {
    return distance <= farthest_class && time(i) <= most_modelled_slowdown * time(0);
  };
  return configs[detail::pick_among(*table, detail::matmul_key(device, target, problem),
                                    names_of(configs), carries_over)];
}

}  // namespace cubist
