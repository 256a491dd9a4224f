// A convolution's config. Without a device, the lowering sets the tile's width, and the cost model
// chooses the rest.
module;
#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <variant>
#include <vector>

module cubist.kernels.lowering;

import :parts;

namespace cubist {

int pick_adaptive_block_n(i64 extent, i64 fixed_blocks, i64 target_blocks,
                          std::span<const int> candidates) {
  if (candidates.empty() || std::ranges::min(candidates) < 1 || extent < 1 || fixed_blocks < 1) {
    throw InputError("pick_adaptive_block_n takes a positive extent, blocks and candidates");
  }
  const auto enough = std::ranges::find_if(candidates, [&](int width) {
    return ceil_div(extent, width) >= ceil_div(target_blocks, fixed_blocks);
  });
  return enough != candidates.end() ? *enough : candidates.back();
}

Conv2dConfig lowering::conv_config(const Builder& builder, const Conv2dProblem& problem) {
  const std::vector<Conv2dConfig> all = conv2d_candidates(builder.target, problem);
  if (!std::holds_alternative<PipelineConfig>(all.front())) {
    return all.front();
  }
  constexpr int tile_pixels = 128;
  constexpr std::array widths{128, 64, 32, 16};
  const auto from_base = std::span{widths}.subspan(problem.filters() >= 128 ? 0 : 1);
  const i64 tiles_down = problem.groups * ceil_div(problem.pixels(), tile_pixels);
  const int width = builder.adapts ? pick_adaptive_block_n(problem.filters(), tiles_down,
                                                           builder.target.sm_count, from_base)
                                   : from_base.front();
  const auto has_that_tile = [&](const Conv2dConfig& config) {
    const auto* tile = std::get_if<PipelineConfig>(&config);
    return tile != nullptr && (tile->swapped ? tile->tile_rows : tile->tile_columns) == width &&
           (builder.adapts || (!tile->swapped && tile->tile_rows == tile_pixels));
  };
  const auto chosen = std::ranges::find_if(all, has_that_tile);
  return chosen != all.end() ? *chosen : all.front();
}

}  // namespace cubist
