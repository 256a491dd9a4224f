// The configs that `matmul` chooses among.
module;
#include <algorithm>
#include <array>
#include <functional>
#include <iterator>
#include <optional>
#include <range/v3/view/cartesian_product.hpp>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.kernels.matmul;

import cubist.kernels.gemm_model;
import :cost_model;

namespace cubist {
namespace {

using detail::concat;

/// Whether a thread that holds this many sums has room for a user's functions and their tensors.
bool leaves_user_registers(const MatmulProblem& problem, int sums) {
  const int matrices = epilogue_matrices(problem);
  const int most = matrices > 2 ? 48 : matrices == 2 || halves_of(problem) > 1 ? 96 : 128;
  return !problem.epilogue.function || sums <= most;
}

std::vector<PipelineConfig> pipelined(const Target& target, const MatmulProblem& problem) {
  // An i32 epilogue checks for overflow, and ptxas uses no more registers in a role that can trap
  // than the launch gave it.
  const bool can_trap =
      problem.out.dtype == DType::i32 && (problem.has_alpha || has_epilogue_inputs(problem));
  const auto leaves_registers = [&](const PipelineConfig& config) {
    return (!can_trap || (config.sum_registers() <= 64 && config.consumers < 3)) &&
           leaves_user_registers(problem, config.sum_registers());
  };
  const bool is_limited = can_trap || problem.epilogue.function;
  return pipeline_candidates(target, gemm_of(target, problem),
                             is_limited ? leaves_registers : ConfigFilter{});
}

std::vector<Loading> loading_choices(const Target& target, const MatmulProblem& problem) {
  const auto inner_axis = [&](InputIdent ident) {
    const TensorForm form = by_depth(problem, ident);
    const int axis = form.extents.size() - (stage_major(problem, ident) == Major::k ? 1 : 2);
    const i64 unit = form.is_dynamic(axis) ? form.dynamic_extents[axis] : form.extents[axis];
    return std::pair{unit, form.strides[axis]};
  };
  const auto [a_extent, a_stride] = inner_axis(InputIdent::lhs);
  const auto [b_extent, b_stride] = inner_axis(InputIdent::rhs);
  const Loading sync =
      a_stride == 1 && b_stride == 1 ? Loading::sync_strided : Loading::sync_cyclic;
  const DType stage = stage_type(target, problem);
  if (problem.k() == 0 || size_of(stage) != size_of(problem.a.dtype)) {
    return {sync};
  }
  std::vector<Loading> choices{Loading::async_cyclic};
  if (needs_packing(problem, InputIdent::lhs) || needs_packing(problem, InputIdent::rhs)) {
    choices.push_back(sync);
  }
  if (stage == DType::f32 && target.has(Feature::tma)) {
    choices.push_back(Loading::tma);
    if (a_extent % 4 == 0 && b_extent % 4 == 0) {
      choices.push_back(Loading::async_slices);
    }
  }
  return choices;
}

/// What else a warp must hold decides how many sums fit in its registers.
int most_sums(const MatmulProblem& problem, const BufferedConfig& config, DType type) {
  if (config.is_synchronous() || needs_promotion(type)) {
    return 32;
  }
  // With four warps a thread masks eight rows of a dynamic M. That spills if a's pitch is dynamic
  // too, and in Clang's build of a program for any M.
  const bool masks_many_rows =
      config.warp_rows * config.warp_columns < 8 &&
      (problem.any_m || (problem.has_dynamic_m() && config.lhs_major == Major::mn));
  return type == DType::f32 || !has_aligned_epilogue(problem) || masks_many_rows ? 64 : 128;
}

void add_buffered(const Target& target, const MatmulProblem& problem,
                  std::vector<MatmulConfig>& all) {
  constexpr std::array<Stage, 5> stages{{
      {.tile = {.m = 64, .n = 64}, .warp_rows = 2, .warp_columns = 4},
      {.tile = {.m = 64, .n = 64}, .warp_rows = 2, .warp_columns = 2},
      {.tile = {.m = 64, .n = 32}, .warp_rows = 2, .warp_columns = 4},
      {.tile = {.m = 32, .n = 32}, .warp_rows = 2, .warp_columns = 2},
      {.tile = {.m = 16, .n = 16}, .warp_rows = 1, .warp_columns = 4},
  }};
  const DType type = stage_type(target, problem);
  const std::vector<Loading> loadings = loading_choices(target, problem);
  for (const auto [stage, loading] : ranges::views::cartesian_product(stages, loadings)) {
    BufferedConfig config{stage, loading};
    config.tile.k = 128 / size_of(type);
    config.lhs_major = stage_major(problem, InputIdent::lhs);
    config.rhs_major = stage_major(problem, InputIdent::rhs);
    const int sums = config.tile.m * config.tile.n * halves_of(problem) / warp_size;
    if (sums <= most_sums(problem, config, type) &&
        (sums <= 64 || leaves_user_registers(problem, sums)) &&
        config.validate(target, type, halves_of(problem)) == nullptr) {
      all.emplace_back(config);
    }
  }
}

std::string described(const BufferedConfig& config) {
  constexpr std::array names{"async-cyclic", "async-slices", "tma", "sync-cyclic", "sync-strided"};
  return concat(stage_extent(config, InputIdent::lhs), "x", stage_extent(config, InputIdent::rhs),
                " buffered ", names.at(static_cast<int>(config.loading)), " warps ",
                config.warp_rows, "x", config.warp_columns);
}

}  // namespace

std::string describe(const MatmulConfig& config) {
  const auto name = [](const auto& either) {
    if constexpr (requires { described(either); }) {
      return described(either);
    } else {
      return describe(either);
    }
  };
  return std::visit(name, config);
}

std::vector<MatmulConfig> matmul_candidates(const Target& target, const MatmulProblem& problem) {
  const auto time = [&](const MatmulConfig& config) {
    return detail::modelled_time(target, problem, config);
  };
  std::vector<MatmulConfig> others;
  add_buffered(target, problem, others);
  std::ranges::copy(small_candidates(problem), std::back_inserter(others));
  std::ranges::stable_sort(others, {}, time);

  // The pipelined ones keep their order, which weighs more than their time.
  const std::vector<PipelineConfig> configs = pipelined(target, problem);
  std::vector<MatmulConfig> all(configs.begin(), configs.end());
  auto place = all.begin();
  for (const MatmulConfig& other : others) {
    place =
        all.insert(std::ranges::upper_bound(place, all.end(), time(other), {}, time), other) + 1;
  }
  return all;
}

}  // namespace cubist
