// How the dispatch table files a problem, and how a stored name becomes a config.
module;
#include <array>
#include <optional>
#include <sstream>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.matmul;

import cubist.dispatch;

namespace cubist {
namespace {

using detail::concat;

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
                word(problem.epilogue.function.has_value(), ", epilogue"),
                word(problem.epilogue.function && halves_of(problem) > 1, " with a gate"),
                word(!has_aligned_epilogue(problem), ", ragged"));
}

/// Such as "128x256 buffered async-cyclic warps 2x4". The rest follows from the problem.
std::optional<MatmulConfig> parse_buffered(const Target& target, const MatmulProblem& problem,
                                           const std::string& name) {
  BufferedConfig config;
  int rows = 0;
  int columns = 0;
  char times = 0;
  std::string word;
  std::istringstream words{name};
  words >> rows >> times >> columns >> word >> word >> word >> config.warp_rows >> times >>
      config.warp_columns;
  if (!words || config.warp_rows < 1 || config.warp_columns < 1) {
    return std::nullopt;
  }
  const DType type = stage_type(target, problem);
  config.tile = {
      .m = rows / config.warp_rows, .n = columns / config.warp_columns, .k = 128 / size_of(type)};
  config.lhs_major = stage_major(problem, InputIdent::lhs);
  config.rhs_major = stage_major(problem, InputIdent::rhs);
  for (int loading = 0; loading <= static_cast<int>(Loading::sync_strided); ++loading) {
    config.loading = static_cast<Loading>(loading);
    if (describe(config) == name) {
      return config;
    }
  }
  return std::nullopt;
}

}  // namespace

TableKey library::Matmul::key(const Target& target, const MatmulProblem& problem) {
  std::string layout = op::layout_of({problem.a, problem.b, problem.out, problem.c, problem.bias,
                                      problem.row_scales, problem.column_scales, problem.residual});
  for (const TensorForm& input : problem.epilogue_inputs) {
    layout += concat(" ", name_of(input.dtype), " ", op::layout_of({input}));
  }
  return {.variant = variant_of(target, problem),
          .size_class = SizeClass::matmul(problem.m(), problem.n(), problem.k()),
          .shape = {problem.batches(), problem.m(), problem.n(), problem.k()},
          .layout = layout};
}

std::optional<MatmulConfig> library::Matmul::parse(const Target& target,
                                                   const MatmulProblem& problem,
                                                   const std::string& text) {
  if (const std::optional<PipelineConfig> config = parse_pipeline_config(text)) {
    return *config;
  }
  if (const std::optional<SmallConfig> config = parse_small_config(text)) {
    return *config;
  }
  return parse_buffered(target, problem, text);
}

std::vector<MatmulConfig> library::Matmul::candidates(const Target& target,
                                                      const MatmulProblem& problem) {
  return matmul_candidates(target, problem);
}

f64 library::Matmul::cost(const Target& target, const MatmulProblem& problem,
                          const MatmulConfig& config) {
  return detail::modelled_time(target, problem, config);
}

}  // namespace cubist
