// The configs that `conv2d` chooses among.
module;
#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

module cubist.kernels.conv;

import cubist.kernels.internal;

namespace cubist::conv {
namespace {

/// How a pipeline covers a problem.
struct Cover {
  i64 pixels;  ///< of a tile, that lie in range
  i64 filters;
  i64 blocks;
  i64 steps;  ///< of each

  Cover(const Conv2dProblem& problem, const PipelineConfig& config) {
    const i64 all_pixels = problem.out.extents[1];
    pixels = config.swapped ? config.tile_columns : config.tile_rows;
    filters = config.swapped ? config.tile_rows : config.tile_columns;
    blocks = problem.groups * ceil_div(all_pixels, pixels) * ceil_div(problem.filters(), filters) *
             config.cluster_size() * config.splits;
    steps = ceil_div(problem.window.taps() * ceil_div(problem.channels(), slice_of(problem)),
                     config.cluster_layers * config.splits);
    filters = std::min<i64>(filters, problem.filters());
  }
};

constexpr f64 sharpness = 8;  ///< of a bottleneck

/// In clocks of an SM, fitted to sweeps on an H200. Only the order that it gives matters.
f64 modelled_time(const Target& target, const Conv2dProblem& problem,
                  const PipelineConfig& config) {
  const Cover cover{problem, config};
  const auto real = [](i64 count) { return static_cast<f64>(count); };
  const f64 sms =
      target.sm_count * (config.cluster_size() > 2 ? 0.9 : 1);  // large clusters strand some
  const f64 waves = std::max(std::ceil(real(cover.blocks) / sms), 1.0);

  const f64 multiplying =
      config.tile_rows / 16.0 * std::max(config.tile_columns / 2.0, 19 + config.tile_columns / 4.0);
  const f64 into_sm = 1.7 * real(cover.pixels + cover.filters);
  const f64 from_l2 = 0.014 * real(cover.pixels + cover.filters) * real(cover.blocks) / waves;
  const f64 waiting =
      1600 / ((config.stage_count(target) - 1) * std::min<f64>(config.blocks_per_sm, waves));
  const f64 step =
      bottleneck({multiplying, into_sm, from_l2, waiting}, sharpness) + 0.1 * from_l2 + 10;

  const f64 storing = 200 + 0.13 * config.tile_rows * config.tile_columns / config.cluster_layers;
  const f64 exposed = config.ping_pong || config.blocks_per_sm > 1 ? 0.4 : 0.85;
  f64 time = waves * real(cover.steps) * step + storing * (1 + (waves - 1) * exposed);
  time += config.cluster_layers > 1 ? 1200 + 0.2 * config.tile_rows * config.tile_columns : 0;
  time += config.splits > 1 ? 3000 + config.splits * real(problem.out.view().size()) / 375 : 0;
  return time;
}

/// The accumulator must leave room for the epilogue's inputs, and for the addresses and masks of
/// those that come element by element.
int most_sum_registers(const Conv2dProblem& problem, bool swapped) {
  const bool is_aligned =
      std::ranges::all_of(std::array{std::optional{problem.out}, problem.scales, problem.c,
                                     problem.bias, problem.residual},
                          [](const auto& form) {
                            return !form || (form->has_aligned_rows() && form->extents[2] % 8 == 0);
                          });
  if (problem.c || problem.residual) {
    return swapped ? 0 : (is_aligned && !(problem.c && problem.residual) ? 128 : 64);
  }
  return is_aligned ? 128 : 64;
}

/// A config alone, and each way for idle SMs to share its K. Multicasting the filters lost in
/// sweeps.
std::vector<PipelineConfig> variants_of(const Target& target, const Conv2dProblem& problem,
                                        const PipelineConfig& alone) {
  const Cover cover{problem, alone};
  std::vector<PipelineConfig> all{alone};
  all.front().defers_stores =
      cover.blocks > target.sm_count && !alone.ping_pong && alone.blocks_per_sm == 1;
  const i64 spare = std::min(target.sm_count / std::max<i64>(cover.blocks, 1), cover.steps / 4);
  for (int layers = 2; layers <= std::min<i64>(spare, Target::max_cluster_size); layers *= 2) {
    all.emplace_back(alone).cluster_layers = layers;
  }
  if (spare > 4) {
    all.emplace_back(alone).splits =
        static_cast<int>(ceil_div(cover.steps, ceil_div(cover.steps, spare)));
  }
  return all;
}

/// The fastest first by the model; none if most of each step would be padding.
void add_pipelined(const Target& target, const Conv2dProblem& problem,
                   std::vector<Conv2dConfig>& all) {
  constexpr std::array<PipelineConfig, 7> teams{
      {{.tile_rows = 128},
       {.tile_rows = 256},
       {.tile_rows = 128, .ping_pong = true},
       {.tile_rows = 64, .ping_pong = true},
       {.tile_rows = 64, .consumers = 1},
       {.tile_rows = 64, .consumers = 1, .blocks_per_sm = 2},
       {.tile_rows = 128, .consumers = 1, .blocks_per_sm = 2}}};
  if (2 * problem.channels() < slice_of(problem)) {
    return;
  }
  std::vector<std::pair<f64, PipelineConfig>> timed;
  for (PipelineConfig alone : teams) {
    for (const bool swapped : {false, true}) {
      for (const int columns : {16, 32, 64, 96, 128, 160, 192, 224, 256}) {
        alone.swapped = swapped;
        alone.tile_columns = columns;
        for (const PipelineConfig& config : variants_of(target, problem, alone)) {
          if (objection(target, problem, config) == nullptr && config.stage_count(target) >= 3 &&
              config.sum_registers() <= most_sum_registers(problem, swapped)) {
            timed.emplace_back(modelled_time(target, problem, config), config);
          }
        }
      }
    }
  }
  std::ranges::stable_sort(timed, {}, &std::pair<f64, PipelineConfig>::first);
  for (const auto& [time, config] : timed) {
    all.emplace_back(config);
  }
}

/// The largest tile that the filters fill and that gives every SM a block, and then the others.
void add_gathered(const Target& target, const Conv2dProblem& problem,
                  std::vector<Conv2dConfig>& all) {
  std::vector<Stage> stages{{.tile = {.m = 32, .n = 32}, .warp_rows = 4, .warp_columns = 2},
                            {.tile = {.m = 32, .n = 32}, .warp_rows = 4, .warp_columns = 1},
                            {.tile = {.m = 16, .n = 16}, .warp_rows = 4, .warp_columns = 1}};
  std::ranges::stable_partition(stages, [&](const Stage& stage) {
    const int columns = stage_extent(stage, InputIdent::rhs);
    const i64 blocks = problem.groups * ceil_div(problem.filters(), columns) *
                       ceil_div(problem.out.extents[1], stage_extent(stage, InputIdent::lhs));
    return columns == 16 || (2 * problem.filters() > columns && blocks >= target.sm_count);
  });
  for (Stage& stage : stages) {
    stage.tile.k = slice_of(problem);
    all.emplace_back(stage);
  }
}

/// A whole tensor in the epilogue needs the registers of one of the blocks.
void add_halo(const Conv2dProblem& problem, std::vector<Conv2dConfig>& all) {
  for (const int rows : {4, 2, 1}) {
    all.emplace_back(
        HaloConfig{.rows = rows, .blocks_per_sm = problem.c || problem.residual ? 3 : 4});
  }
}

/// More pixels share more loads, as long as those fit in registers.
void add_direct(const Conv2dProblem& problem, std::vector<Conv2dConfig>& all) {
  constexpr int many = 7;
  const Sweep& across = problem.window.across;
  const bool loads_vectors = problem.filters() == problem.channels() && problem.channels() != 3;
  const auto loaded = [&](int pixels) { return i64{pixels - 1} * across.stride + across.reach(); };
  if (loads_vectors && loaded(many) < 16 && size_of(problem.x.dtype) == 2 &&
      across.outputs() >= many) {
    all.emplace_back(DirectConfig{.pixels = many});
  }

  // Without vector loads, each of a pixel's channels takes a register for each of eight filters.
  int few = 4;
  while (!loads_vectors && few > 1 && loaded(few) * problem.channels() > 20) {
    few /= 2;
  }
  all.emplace_back(DirectConfig{.pixels = few});
}

}  // namespace
}  // namespace cubist::conv

namespace cubist {

std::vector<Conv2dConfig> conv2d_candidates(const Target& target, const Conv2dProblem& problem) {
  std::vector<Conv2dConfig> all;
  if (problem.method == ConvMethod::halo) {
    conv::add_halo(problem, all);
  } else if (problem.method == ConvMethod::direct) {
    conv::add_direct(problem, all);
  } else {
    conv::add_pipelined(target, problem, all);
    conv::add_gathered(target, problem, all);
  }
  std::erase_if(all, [&](const Conv2dConfig& config) {
    return conv::objection(target, problem, config) != nullptr;
  });
  return all;
}

}  // namespace cubist
