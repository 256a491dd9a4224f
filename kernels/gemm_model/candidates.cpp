// The configs of `pipelined_matmul` that are worth a thought for one GEMM.
module;
#include <algorithm>
#include <array>
#include <functional>
#include <range/v3/view/cartesian_product.hpp>
#include <vector>

module cubist.kernels.gemm_model;

namespace cubist {
namespace {

/// Tiles' rows, the consumers that take them, and how many such blocks an SM holds.
constexpr std::array<PipelineConfig, 9> team_choices{{
    {.tile_rows = 128, .consumers = 2},
    {.tile_rows = 256, .consumers = 2},
    {.tile_rows = 192, .consumers = 3},
    {.tile_rows = 128, .consumers = 2, .ping_pong = true},
    {.tile_rows = 64, .consumers = 2, .ping_pong = true},
    {.tile_rows = 64, .consumers = 1},
    {.tile_rows = 128, .consumers = 1},
    {.tile_rows = 64, .consumers = 1, .blocks_per_sm = 2},
    {.tile_rows = 128, .consumers = 1, .blocks_per_sm = 2},
}};

constexpr std::array width_choices{8,   16,  24,  32,  40,  48,  56,  64,  72,  80,  88,  96,
                                   104, 112, 120, 128, 144, 160, 176, 192, 208, 224, 240, 256};

struct ClusterShape {
  int rows = 1;
  int columns = 1;
  int layers = 1;
};

constexpr std::array<ClusterShape, 6> cluster_choices{
    {{}, {.rows = 2}, {.columns = 2}, {.layers = 2}, {.layers = 4}, {.layers = 8}}};

constexpr std::array split_choices{2, 3, 4, 5, 6, 8, 11, 16, 22, 33, 44, 66, 132};

constexpr int fewest_stages = 3;

/// Of one part of a split K.
constexpr int fewest_steps = 4;

int halves_of(const GemmDescription& gemm) {
  return gemm.activation == Activation::swiglu ? 2 : 1;
}

bool has_epilogue_inputs(const GemmDescription& gemm) {
  return gemm.matrix_inputs + gemm.vector_inputs > 0;
}

/// The accumulator must leave room for the epilogue's inputs, and for the addresses and masks of
/// those that come element by element.
int most_sum_registers(const GemmDescription& gemm) {
  const bool is_gelu = gemm.activation == Activation::gelu;
  if (!has_epilogue_inputs(gemm)) {
    return is_gelu ? 128 : 208;
  }
  if (!gemm.is_aligned) {
    return is_gelu ? 32 : 64;
  }
  return gemm.matrix_inputs > 1 ? 96 : 128;
}

/// What a tile's width must be a multiple of.
int width_unit(const GemmDescription& gemm, const PipelineConfig& config) {
  const int parts = config.cluster_rows * halves_of(gemm);
  if ((config.swapped ? gemm.a : gemm.b).major == Major::mn) {
    return 64 * parts;
  }
  // Unless it is swapped, a tile's width is that of its stores, which need whole sectors.
  return std::max(8 * parts * config.cluster_layers, config.swapped || gemm.n <= 8 ? 8 : 16);
}

/// Whether a narrower tile would cover the GEMM with no more tiles. One whose stores fill whole
/// lines is worth a try all the same.
bool is_needlessly_wide(const GemmDescription& gemm, const PipelineConfig& config, int unit) {
  const i64 columns = ceil_div(config.swapped ? gemm.m : gemm.n, config.cluster_columns);
  const auto does_as_well = [&](int width) {
    return width < config.tile_columns && width % unit == 0 &&
           (config.tile_columns % 32 != 0 || width % 32 == 0 || 2 * width <= config.tile_columns) &&
           ceil_div(columns, width) == ceil_div(columns, config.tile_columns);
  };
  return std::ranges::any_of(width_choices, does_as_well);
}

/// Whether the tile suits the GEMM's shape and layout.
bool fits_shape(const GemmDescription& gemm, const PipelineConfig& config) {
  const i64 rows = config.swapped ? gemm.n : gemm.m;
  const i64 columns = config.swapped ? gemm.m : gemm.n;
  const bool fills_cluster = (config.cluster_rows == 1 || rows > config.tile_rows) &&
                             (config.cluster_columns == 1 || columns > config.tile_columns);
  const bool gains_by_swapping = gemm.m < gemm.n || gemm.n <= 1024;
  // Three consumers have few registers to spare.
  const bool suits_three = !has_epilogue_inputs(gemm) && gemm.activation <= Activation::relu;
  const int unit = width_unit(gemm, config);
  return config.tile_columns % unit == 0 && fills_cluster &&
         (!config.swapped || gains_by_swapping) && (config.consumers < 3 || suits_three) &&
         config.sum_registers() <= most_sum_registers(gemm) &&
         (config.consumers > 1 || config.sum_registers() <= 128) &&
         !is_needlessly_wide(gemm, config, unit);
}

/// The last wave must leave SMs idle, and a tile must not go to many blocks.
bool suits_stream_k(const Target& target, const GemmDescription& gemm,
                    const PipelineConfig& config) {
  const i64 items = work_items(gemm, config);
  const i64 places = ceil_div(items, target.sm_count) * target.sm_count;
  const i64 steps = step_count(gemm, config) * std::min<i64>(items, target.sm_count);
  const bool suits_tile = config.consumers == 1
                              ? config.tile_columns <= 32 && config.cluster_size() == 1
                              : config.tile_rows == 128 && config.tile_columns >= 64;
  return suits_tile && config.blocks_per_sm == 1 && 50 * items < 49 * places &&
         5 * items > target.sm_count && steps >= i64{2} * fewest_steps * target.sm_count &&
         (!config.ping_pong || items > 2 * target.sm_count);
}

/// The most parts of K that still fit one wave; 1 if it has no room for more.
int most_splits(const Target& target, const GemmDescription& gemm, const PipelineConfig& config) {
  const i64 places = i64{target.sm_count} * config.blocks_per_sm;
  const i64 most = std::min(places / std::max<i64>(work_items(gemm, config), 1),
                            step_count(gemm, config) / fewest_steps);
  const auto past = std::ranges::upper_bound(split_choices, most);
  return past == split_choices.begin() ? 1 : *(past - 1);
}

bool gains_by_deferring(const Target& target, const GemmDescription& gemm,
                        const PipelineConfig& config) {
  return !config.ping_pong && config.consumers < 3 && config.blocks_per_sm == 1 &&
         config.cluster_layers == 1 && config.sum_registers() <= 128 &&
         !needs_promotion(gemm.stage) && work_items(gemm, config) > target.sm_count;
}

/// Settles the choices that follow from the others.
PipelineConfig completed(const Target& target, const GemmDescription& gemm, PipelineConfig config) {
  const bool promotes = needs_promotion(gemm.stage);
  config.defers_stores = gains_by_deferring(target, gemm, config);
  // Longer steps halve the promotions, where enough of them fit.
  PipelineConfig longer = config;
  longer.step_bytes = 256;
  if (promotes && gemm.k > 512 && !gemm.a.is_im2col &&
      longer.stage_count(target) >= fewest_stages) {
    config = longer;
  }
  // When the right operand stays in L2 anyway, low bands keep the output's traffic in whole rows.
  constexpr i64 cached_bytes = 12 << 20;
  const i64 columns = config.swapped ? gemm.m : gemm.n;
  if (gemm.matrix_inputs > 0 && !gemm.a.is_im2col && config.defers_stores &&
      columns <= cached_bytes / (gemm.k * size_of(gemm.stage))) {
    config.band = 2;
  }
  return config;
}

/// Calls `visit` with the config, and with each other way to run its tile.
void for_each_variant(const Target& target, const GemmDescription& gemm, PipelineConfig config,
                      FunctionRef<void(const PipelineConfig&)> visit) {
  const auto with_each_step = [&](PipelineConfig variant) {
    visit(variant);
    // Small tiles spend much of a short step on its barriers.
    if (variant.step_bytes == 128 && variant.tile_rows + variant.tile_columns <= 192 &&
        !variant.ping_pong && !gemm.a.is_im2col) {
      variant.step_bytes = 256;
      if (step_count(gemm, variant) >= i64{2} * variant.cluster_layers * variant.splits) {
        visit(variant);
      }
    }
  };
  with_each_step(config);

  PipelineConfig streamed = config;
  streamed.stream_k = true;
  visit(streamed);

  config.splits = most_splits(target, gemm, config);
  if (config.splits > 1) {
    with_each_step(config);
  }
}

}  // namespace

bool fits_grid(const Target& target, const GemmDescription& gemm, const PipelineConfig& config) {
  // What this leaves out all but never won a ranking.
  const bool multicasts = config.cluster_size() > config.cluster_layers;
  const i64 waves = ceil_div(work_items(gemm, config), target.sm_count);
  if (!config.defers_stores && gains_by_deferring(target, gemm, config)) {
    return false;
  }
  if (config.stream_k) {
    return suits_stream_k(target, gemm, config);
  }
  if (config.splits > 1) {
    return waves <= 1 && config.tile_rows <= 128 && !config.ping_pong &&
           config.blocks_per_sm == 1 && !multicasts &&
           (config.consumers == 1 || (config.tile_columns >= 96 && config.step_bytes == 128) ||
            needs_promotion(gemm.stage));
  }
  if (config.blocks_per_sm > 1) {
    const bool is_small = config.tile_rows == 64 || config.tile_columns <= 64;
    return !multicasts && (is_small || gemm.a.is_im2col) &&
           (config.cluster_layers == 1 ||
            (waves <= 2 && config.cluster_layers < 8 && config.swapped && config.tile_rows == 64));
  }
  if (config.cluster_layers > 1) {
    return waves <= 1 && config.tile_rows < 256;
  }
  if (config.consumers == 1) {
    // Nothing hides a lone consumer's epilogues.
    return waves <= 1 || (config.tile_columns <= 64 && !multicasts);
  }
  if (config.tile_rows == 256) {
    return config.cluster_rows == 1 && !(config.swapped && gemm.a.is_im2col);
  }
  return !config.ping_pong || (waves > 1 && (config.tile_rows == 128 || !multicasts));
}

std::vector<TimedConfig> timed_candidates(const Target& target, const GemmDescription& gemm,
                                          const ConfigFilter& allows) {
  std::vector<TimedConfig> timed;
  const auto consider = [&](const PipelineConfig& config) {
    if (fits_grid(target, gemm, config) &&
        config.validate(target, gemm.stage, halves_of(gemm)) == nullptr &&
        config.stage_count(target) >= fewest_stages && (!allows || allows(config))) {
      timed.push_back({pipeline_time(target, gemm, config), config});
    }
  };
  constexpr std::array either{false, true};
  for (const auto [swapped, teams, width, cluster] :
       ranges::views::cartesian_product(either, team_choices, width_choices, cluster_choices)) {
    PipelineConfig config = teams;
    config.tile_columns = width;
    config.cluster_rows = cluster.rows;
    config.cluster_columns = cluster.columns;
    config.cluster_layers = cluster.layers;
    config.swapped = swapped;
    if (fits_shape(gemm, config)) {
      for_each_variant(target, gemm, completed(target, gemm, config), consider);
    }
  }
  std::ranges::stable_sort(timed, {}, &TimedConfig::time);
  return timed;
}

std::vector<PipelineConfig> pipeline_candidates(const Target& target, const GemmDescription& gemm,
                                                const ConfigFilter& allows) {
  if (!target.has(Feature::wgmma) || gemm.k == 0) {
    return {};
  }
  const std::vector<TimedConfig> timed = gemm.is_size_class
                                             ? class_candidates(target, gemm, allows)
                                             : timed_candidates(target, gemm, allows);
  std::vector<PipelineConfig> configs(timed.size());
  std::ranges::transform(timed, configs.begin(), &TimedConfig::config);
  return configs;
}

}  // namespace cubist
