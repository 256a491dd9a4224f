// The configs that `matmul` chooses among.
module;
#include <algorithm>
#include <array>
#include <optional>
#include <range/v3/view/cartesian_product.hpp>
#include <range/v3/view/iota.hpp>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.kernels.matmul;

namespace cubist {
namespace {

using detail::concat;

/// Tiles' rows, and the consumers that take them.
constexpr std::array<PipelineConfig, 7> team_choices{{
    {.tile_rows = 128, .consumers = 2},
    {.tile_rows = 256, .consumers = 2},
    {.tile_rows = 192, .consumers = 3},
    {.tile_rows = 128, .consumers = 2, .ping_pong = true},
    {.tile_rows = 64, .consumers = 2, .ping_pong = true},
    {.tile_rows = 64, .consumers = 1},
    {.tile_rows = 128, .consumers = 1},
}};

struct ClusterShape {
  int rows = 1;
  int columns = 1;
  int layers = 1;
};

constexpr std::array<ClusterShape, 5> cluster_choices{
    {{}, {.rows = 2}, {.columns = 2}, {.layers = 2}, {.layers = 4}}};

/// The accumulator must leave room for the epilogue's inputs, and for the addresses and masks of
/// those that come element by element.
int most_sum_registers(const MatmulProblem& problem) {
  // An i32 epilogue checks for overflow, and ptxas uses no more registers in a role that can trap
  // than the launch gave it.
  if (problem.out.dtype == DType::i32 && (problem.has_alpha || has_epilogue_inputs(problem))) {
    return 64;
  }
  if (!has_epilogue_inputs(problem)) {
    return problem.activation == Activation::gelu ? 128 : 192;
  }
  if (!has_aligned_epilogue(problem)) {
    return problem.activation == Activation::gelu ? 32 : 64;
  }
  return problem.c && problem.residual ? 96 : 128;
}

/// Whether the tile suits the problem's shape and layout.
bool fits_shape(const MatmulProblem& problem, const PipelineConfig& config) {
  const InputIdent right = config.swapped ? InputIdent::lhs : InputIdent::rhs;
  const i64 rows = config.swapped ? problem.n() : problem.m();
  const i64 columns = config.swapped ? problem.m() : problem.n();
  const int slab = 64 * config.cluster_rows * halves_of(problem);
  const bool fills_slabs =
      stage_major(problem, right) == Major::k || config.tile_columns % slab == 0;
  const bool fills_cluster = (config.cluster_rows == 1 || rows > config.tile_rows) &&
                             (config.cluster_columns == 1 || columns > config.tile_columns);
  const bool fills_tile = config.tile_columns < 2 * columns || config.tile_columns <= 64;
  // Three consumers have few registers to spare, and earn their place only on few rows.
  const bool suits_three = rows <= 3 * config.tile_rows && !has_epilogue_inputs(problem) &&
                           problem.activation <= Activation::relu;
  return fills_slabs && fills_cluster && fills_tile && (config.consumers < 3 || suits_three) &&
         config.sum_registers() <= most_sum_registers(problem) &&
         (!config.swapped || problem.m() < problem.n());
}

/// Whether each of the config's devices has something to gain on this many SMs.
bool fits_grid(const Target& target, const MatmulProblem& problem, const PipelineConfig& config) {
  const i64 blocks = block_count(problem, config);
  const bool is_one_wave = blocks <= target.sm_count;
  if (config.blocks_per_sm > 1) {
    // For streaming weights through nearly all SMs. Fewer blocks would pair up on the same ones.
    return is_one_wave && 4 * blocks > 3 * target.sm_count && config.swapped &&
           config.tile_rows == 128 && config.tile_columns <= 32 && config.cluster_size() == 1 &&
           config.splits == 1;
  }
  if (config.splits > 1) {
    // The second kernel's blocks start early, and need the registers that one consumer leaves.
    return config.consumers == 1 && config.cluster_size() == 1;
  }
  return is_one_wave ? !config.ping_pong : config.cluster_layers == 1;
}

/// 1, and for a problem with few tiles, as many as give every SM one.
std::vector<int> split_choices(const Target& target, const MatmulProblem& problem,
                               const PipelineConfig& config) {
  constexpr int fewest_steps = 4;
  const i64 blocks = std::max<i64>(block_count(problem, config), 1);
  const i64 steps = ceil_div(problem.k() * size_of(problem.a.dtype), config.step_bytes);
  const i64 most = std::min(target.sm_count / blocks, steps / fewest_steps);
  if (most < 2) {
    return {1};
  }
  return {1, static_cast<int>(ceil_div(steps, ceil_div(steps, most)))};
}

/// Settles the choices that follow from the others.
PipelineConfig completed(const Target& target, const MatmulProblem& problem,
                         PipelineConfig config) {
  const bool promotes = needs_promotion(problem.a.dtype);
  config.defers_stores = !config.ping_pong && config.consumers < 3 &&
                         config.sum_registers() <= 128 && !promotes &&
                         block_count(problem, config) > target.sm_count;
  // Longer steps halve the promotions, where enough of them fit.
  PipelineConfig longer = config;
  longer.step_bytes = 256;
  if (promotes && problem.k() > 512 && longer.stage_count(target) >= 3) {
    config = longer;
  }
  // When the right operand stays in L2 anyway, low bands keep the output's traffic in whole rows.
  constexpr i64 cached_bytes = 12 << 20;
  const i64 columns = config.swapped ? problem.m() : problem.n();
  if (problem.c && columns * problem.k() * size_of(problem.a.dtype) <= cached_bytes) {
    config.band = 2;
  }
  return config;
}

void add_pipelined(const Target& target, const MatmulProblem& problem,
                   std::vector<MatmulConfig>& all) {
  constexpr std::array either{false, true};
  const auto widths = ranges::views::closed_iota(0, 16);
  const auto space =
      ranges::views::cartesian_product(team_choices, widths, cluster_choices, either, either);
  for (const auto [teams, sixteens, cluster, swapped, shares_sm] : space) {
    PipelineConfig config = teams;
    config.tile_columns = std::max(16 * sixteens, 8);
    config.cluster_rows = cluster.rows;
    config.cluster_columns = cluster.columns;
    config.cluster_layers = cluster.layers;
    config.swapped = swapped;
    config.blocks_per_sm = shares_sm ? 2 : 1;
    config = completed(target, problem, config);
    for (const int splits : split_choices(target, problem, config)) {
      config.splits = splits;
      if (config.validate(target, stage_type(target, problem), halves_of(problem)) == nullptr &&
          config.stage_count(target) >= 3 && fits_shape(problem, config) &&
          fits_grid(target, problem, config)) {
        all.emplace_back(config);
      }
    }
  }
}

std::vector<Loading> loading_choices(const Target& target, const MatmulProblem& problem) {
  const auto inner_axis = [&](InputIdent ident) {
    const TensorForm form = by_depth(problem, ident);
    const int axis = form.extents.size() - (stage_major(problem, ident) == Major::k ? 1 : 2);
    return std::pair{form.extents[axis], form.strides[axis]};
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
  return type == DType::f32 || !has_aligned_epilogue(problem) || problem.any_m ? 64 : 128;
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
        config.validate(target, type, halves_of(problem)) == nullptr) {
      all.emplace_back(config);
    }
  }
}

std::string described(const PipelineConfig& config) {
  const auto if_more = [](int count, const char* label) {
    return count > 1 ? concat(" ", label, " ", count) : "";
  };
  const bool multicasts = config.cluster_rows * config.cluster_columns > 1;
  return concat(
      config.tile_rows, "x", config.tile_columns, config.swapped ? " swapped" : "",
      config.consumers == 1 ? " solo" : "", config.consumers == 3 ? " trio" : "",
      config.ping_pong ? " ping-pong" : "",
      multicasts ? concat(" cluster ", config.cluster_rows, "x", config.cluster_columns) : "",
      if_more(config.cluster_layers, "layers"), if_more(config.splits, "splits"),
      if_more(config.blocks_per_sm, "per-sm"), if_more(config.step_bytes / 128, "step"),
      config.stages != 0 ? concat(" stages ", config.stages) : "",
      config.band != PipelineConfig{}.band ? concat(" band ", config.band) : "",
      config.defers_stores ? " deferred" : "");
}

std::string described(const BufferedConfig& config) {
  constexpr std::array names{"async-cyclic", "async-slices", "tma", "sync-cyclic", "sync-strided"};
  return concat(stage_extent(config, InputIdent::lhs), "x", stage_extent(config, InputIdent::rhs),
                " buffered ", names.at(static_cast<int>(config.loading)), " warps ",
                config.warp_rows, "x", config.warp_columns);
}

}  // namespace

std::string describe(const MatmulConfig& config) {
  return std::visit([](const auto& either) { return described(either); }, config);
}

std::vector<MatmulConfig> matmul_candidates(const Target& target, const MatmulProblem& problem) {
  std::vector<MatmulConfig> all;
  if (target.has(Feature::wgmma) && problem.k() > 0) {
    add_pipelined(target, problem, all);
  }
  add_buffered(target, problem, all);

  std::vector<std::pair<f64, MatmulConfig>> timed;
  timed.reserve(all.size());
  for (const MatmulConfig& config : all) {
    timed.emplace_back(detail::modelled_time(target, problem, config), config);
  }
  std::ranges::stable_sort(timed, {}, &std::pair<f64, MatmulConfig>::first);
  std::ranges::transform(timed, all.begin(), &std::pair<f64, MatmulConfig>::second);
  return all;
}

}  // namespace cubist
