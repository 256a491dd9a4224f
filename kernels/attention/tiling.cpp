// Which kernel a problem gets, and in what tiles.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.attention;

import :parts;

namespace cubist {
namespace {

using attend::Sizes;
using detail::concat;

constexpr int barrier_bytes = 1024;

int prefill_bytes(const Target& target, const Sizes& sizes, const AttentionTiling& tiling) {
  const int staging = target.has(Feature::tma) ? tiling.teams * 16384 : 0;
  const int queries = tiling.query_stages * tiling.teams * 64 * sizes.width() * 2;
  const int stage = tiling.keys * (sizes.width() + sizes.slice_width()) * 2;
  return barrier_bytes + staging + queries + (tiling.stages * stage);
}

/// The time that the busiest block takes for its tiles, in no particular unit.
f64 prefill_cost(const Target& target, const AttentionProblem& problem,
                 const AttentionTiling& tiling) {
  // A block's rough speed, which grows with the teams that can hide each other's softmax.
  constexpr std::array speeds{0.6, 0.9, 0.96, 1.0};
  const Sizes sizes = Sizes::of(problem);
  const f64 per_key = tiling.teams / speeds[tiling.teams - 1];
  if (problem.causal) {
    // Some bands keep giving the same blocks the long tiles. Wide ones miss L2 more often.
    const f64 misses = 1 + 0.03 * std::log2(tiling.band_megabytes);
    return attend::busiest_causal_block(target, sizes, tiling) * per_key * misses;
  }
  const i64 tiles =
      ceil_div(sizes.queries, 64 * tiling.teams) * sizes.batch * sizes.heads * sizes.slices();
  return static_cast<f64>(ceil_div(tiles, target.sm_count)) * (sizes.keys + 1) * per_key;
}

/// Registers set the limit.
int most_teams(const Target& target, const AttentionProblem& problem, int width) {
  if (!target.has(Feature::wgmma)) {
    return width <= 128 ? 2 : 1;
  }
  if (width <= 64 && attend::loads_by_tma(target, problem) && problem.defers_scale) {
    return 4;
  }
  return width <= 256 ? 2 : 1;
}

/// It may be too large for shared memory.
AttentionTiling prefill_with(const Target& target, const AttentionProblem& problem, int teams) {
  const Sizes sizes = Sizes::of(problem);
  const int width = sizes.width();
  AttentionTiling tiling{.teams = teams};
  if (target.has(Feature::wgmma)) {
    tiling.keys = width <= 128 && tiling.teams < 4 ? 128 : 64;
    tiling.stages = tiling.teams < 4 ? 2 : 4;
  } else {
    tiling.keys = width <= 64 ? 64 : 32;
    tiling.takes_turns = false;
  }
  if (target.has(Feature::wgmma) && attend::loads_by_tma(target, problem)) {
    // Both save power, which is what bounds the speed.
    tiling.holds_queries = width <= 128 && tiling.teams <= 2;
    const bool pairs_up =
        sizes.group() % 2 == 0 || ceil_div(sizes.queries, 64 * tiling.teams) % 2 == 0;
    tiling.cluster = pairs_up && !problem.causal ? 2 : 1;
  }
  tiling.query_stages = tiling.holds_queries ? 1 : 2;
  const auto fits = [&] { return prefill_bytes(target, sizes, tiling) <= target.shared_bytes; };
  if (!fits()) {
    tiling.query_stages = 1;
  }
  while (!fits() && tiling.keys > 16) {
    tiling.keys /= 2;
  }
  return tiling;
}

AttentionTiling choose_prefill(const Target& target, const AttentionProblem& problem) {
  const Sizes sizes = Sizes::of(problem);
  std::vector<AttentionTiling> tilings;
  for (int teams = most_teams(target, problem, sizes.width()); teams >= 1; --teams) {
    AttentionTiling tiling = prefill_with(target, problem, teams);
    if (prefill_bytes(target, sizes, tiling) > target.shared_bytes) {
      continue;
    }
    for (const int megabytes : {4, 6, 8, 12, 16, 24, 32}) {
      tiling.band_megabytes = megabytes;
      tilings.push_back(tiling);
    }
  }
  if (tilings.empty()) {
    throw InputError(concat("heads as deep as those of ", problem.q.view().describe(),
                            " do not fit in the shared memory of ", name_of(target)));
  }
  return std::ranges::min(tilings, {}, [&](const AttentionTiling& tiling) {
    return prefill_cost(target, problem, tiling);
  });
}

/// The fewest parts of each sequence that keep most SMs busy to the end.
int parts_for(const Target& target, i64 tiles, i64 steps, bool is_ragged) {
  const i64 most = std::clamp<i64>(steps / 4, 1, target.sm_count);
  // Lengths are not known here. Small parts let the SMs that get short ones take more.
  const i64 fewest_blocks = is_ragged ? 3 * target.sm_count : 1;
  for (int parts = 1; parts < most; ++parts) {
    const i64 blocks = tiles * parts;
    const i64 places = ceil_div(blocks, target.sm_count) * target.sm_count;
    if (blocks >= fewest_blocks && 20 * blocks >= 19 * places) {
      return parts;
    }
  }
  return static_cast<int>(most);
}

AttentionTiling choose_decode(const Target& target, const AttentionProblem& problem) {
  const Sizes sizes = Sizes::of(problem);
  AttentionTiling tiling{.decodes = true, .keys = 64};
  const i64 tiles = i64{sizes.batch} * sizes.key_heads *
                    ceil_div(i64{sizes.group()} * sizes.queries, sizes.packed_rows());
  const i64 steps = ceil_div(sizes.keys, tiling.keys);
  const int parts = parts_for(target, tiles, steps, problem.lengths.has_value());
  // A cluster saves the second kernel, but large ones spread unevenly, which long parts feel.
  if (target.has(Feature::clusters) &&
      (parts == 2 || (parts <= 8 && tiles * steps <= 4 * target.sm_count))) {
    tiling.cluster = static_cast<int>(std::bit_floor(static_cast<unsigned>(parts)));
  } else {
    tiling.splits = parts;
  }

  // With one tile of rows for each head, no key is read twice.
  tiling.streams = tiles == i64{sizes.batch} * sizes.key_heads;

  const int merging = barrier_bytes + (5 * sizes.packed_rows() * sizes.width() * 4);
  const int stage = tiling.keys * sizes.width() * 4;
  const int half = (target.shared_bytes / 2) - 1024;
  const bool pairs = target.has(Feature::register_budgets) && sizes.width() <= 128 &&
                     merging + (2 * stage) <= half;
  tiling.blocks_per_sm = pairs ? 2 : 1;
  tiling.stages = std::clamp(((pairs ? half : target.shared_bytes) - merging) / stage, 1, 8);
  return tiling;
}

}  // namespace

int attend::Sizes::packed_rows() const {
  return static_cast<int>(std::min<i64>(i64{group()} * queries, width() > 128 ? 8 : 16));
}

bool attend::loads_by_tma(const Target& target, const AttentionProblem& problem) {
  return target.has(Feature::tma) && problem.q.has_aligned_rows() && problem.k.has_aligned_rows() &&
         problem.v.has_aligned_rows();
}

void attend::check_tiling(const Plan& plan) {
  const AttentionTiling& tiling = plan.tiling;
  const auto require = [](bool holds, const char* rule) {
    if (!holds) {
      throw InputError(concat("this tiling of attention breaks a rule: ", rule));
    }
  };
  require(tiling.keys > 0 && tiling.keys % (tiling.decodes ? 64 : 16) == 0,
          "a step has a multiple of 16 keys, or of 64 in decode");
  require(tiling.teams > 0 && tiling.splits > 0, "there is at least one team and one split");
  require(tiling.cluster > 0 && 8 % tiling.cluster == 0, "a cluster has 1, 2, 4 or 8 blocks");
  require(tiling.slack >= 0 && tiling.slack <= 12, "the slack is from 0 to 12");
  require(tiling.decodes || !(plan.problem.lengths || plan.problem.page_table),
          "only decode takes lengths and pages");
  require(!tiling.decodes || plan.sizes.width() <= 256, "decode takes heads of at most 256");
}

AttentionTiling AttentionTiling::choose(const Target& target, const AttentionProblem& problem) {
  const Sizes sizes = Sizes::of(problem);
  if (problem.out.view().size() == 0) {
    return {.decodes = problem.lengths || problem.page_table};
  }
  const bool decodes =
      problem.lengths || problem.page_table || (sizes.queries <= 16 && sizes.width() <= 256);
  return decodes ? choose_decode(target, problem) : choose_prefill(target, problem);
}

}  // namespace cubist
