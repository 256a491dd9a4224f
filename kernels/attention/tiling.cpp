// Attention's candidate tilings, and the cost model that ranks them.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.attention;

import :plan;
import :schedule;

namespace cubist {
namespace {

using attend::Shape;
using detail::concat;
using Tilings = std::vector<AttentionTiling>;

constexpr int barrier_bytes = 1024;
constexpr int decode_keys = 64;

int prefill_bytes(const Target& target, const Shape& shape, const AttentionTiling& tiling) {
  const int staging = target.has(Feature::tma) ? tiling.teams * 16384 : 0;
  const int queries = tiling.query_stages * tiling.teams * 64 * shape.width() * 2;
  const int stage = tiling.keys * (shape.width() + shape.slice_width()) * 2;
  return barrier_bytes + staging + queries + (tiling.stages * stage);
}

/// The time that the busiest block takes for its tiles, in no particular unit.
f64 prefill_cost(const Target& target, const AttentionProblem& problem,
                 const AttentionTiling& tiling) {
  // A block's rough speed, which grows with the teams that can hide each other's softmax.
  constexpr std::array speeds{0.6, 0.9, 0.96, 1.0};
  const Shape shape = Shape::of(problem);
  const f64 per_key = tiling.teams / speeds[tiling.teams - 1];
  if (problem.causal) {
    // Some bands keep giving the same blocks the long tiles. Wide ones miss L2 more often.
    const f64 misses = 1 + 0.03 * std::log2(tiling.band_megabytes);
    return attend::busiest_causal_block(target, shape, tiling) * per_key * misses;
  }
  const i64 tiles =
      ceil_div(shape.queries, 64 * tiling.teams) * shape.batch * shape.heads * shape.slices();
  return static_cast<f64>(ceil_div(tiles, target.sm_count)) * (shape.keys + 1) * per_key;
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
  const Shape shape = Shape::of(problem);
  const int width = shape.width();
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
        shape.group() % 2 == 0 || ceil_div(shape.queries, 64 * tiling.teams) % 2 == 0;
    tiling.cluster = pairs_up && !problem.causal ? 2 : 1;
  }
  // Narrow heads make short tiles, which gain from a second stage even with queries in registers.
  tiling.query_stages = tiling.holds_queries && width > 64 ? 1 : 2;
  const auto fits = [&] { return prefill_bytes(target, shape, tiling) <= target.shared_bytes; };
  if (!fits()) {
    tiling.query_stages = 1;
  }
  while (!fits() && tiling.keys > 16) {
    tiling.keys /= 2;
  }
  return tiling;
}

constexpr std::array band_megabytes{4, 6, 8, 12, 16, 24, 32};

/// For each number of teams that fits, the tiling in its best band. The cheapest comes first.
Tilings prefill_bases(const Target& target, const AttentionProblem& problem) {
  const Shape shape = Shape::of(problem);
  std::multimap<f64, AttentionTiling> ranked;
  for (int teams = most_teams(target, problem, shape.width()); teams >= 1; --teams) {
    AttentionTiling tiling = prefill_with(target, problem, teams);
    if (prefill_bytes(target, shape, tiling) > target.shared_bytes) {
      continue;
    }
    std::multimap<f64, AttentionTiling> banded;
    for (const int megabytes : band_megabytes) {
      tiling.band_megabytes = megabytes;
      banded.emplace(prefill_cost(target, problem, tiling), tiling);
    }
    ranked.insert(*banded.begin());
  }
  if (ranked.empty()) {
    throw InputError(concat("heads as deep as those of ", problem.q.view().describe(),
                            " do not fit in the shared memory of ", name_of(target)));
  }
  Tilings tilings;
  for (const auto& [cost, tiling] : ranked) {
    tilings.push_back(tiling);
  }
  return tilings;
}

void add_once(Tilings& tilings, const AttentionTiling& tiling) {
  if (std::ranges::count(tilings, tiling) == 0) {
    tilings.push_back(tiling);
  }
}

/// The bases, and what differs from the best two in one choice.
Tilings prefill_candidates(const Target& target, const AttentionProblem& problem) {
  const Shape shape = Shape::of(problem);
  const Tilings bases = prefill_bases(target, problem);
  const bool is_fast_path = target.has(Feature::wgmma) && attend::loads_by_tma(target, problem);
  Tilings tilings = bases;
  for (const AttentionTiling& base :
       std::span{bases}.first(std::min<std::size_t>(bases.size(), 2))) {
    const auto vary = [&]<class Member>(Member AttentionTiling::* member, Member value) {
      AttentionTiling tiling = base;
      tiling.*member = value;
      if (prefill_bytes(target, shape, tiling) <= target.shared_bytes) {
        add_once(tilings, tiling);
      }
    };
    if (is_fast_path) {
      vary(&AttentionTiling::cluster, 3 - base.cluster);
      vary(&AttentionTiling::holds_queries, false);
    }
    vary(&AttentionTiling::stages, base.stages + 1);
    vary(&AttentionTiling::query_stages, 3 - base.query_stages);
    // Narrower steps take fewer registers, and pad a short sequence less.
    for (const int keys : {base.keys * 3 / 4, base.keys / 2}) {
      vary(&AttentionTiling::keys, keys % 16 == 0 ? keys : base.keys);
    }
    if (target.has(Feature::wgmma) && base.teams > 1) {
      vary(&AttentionTiling::takes_turns, false);
    }
    for (const int megabytes : band_megabytes) {
      vary(&AttentionTiling::band_megabytes, problem.causal ? megabytes : base.band_megabytes);
    }
  }
  return tilings;
}

i64 decode_tiles(const Shape& shape) {
  return i64{shape.batch} * shape.key_heads *
         ceil_div(i64{shape.group()} * shape.queries, shape.packed_rows());
}

/// The steps that the busiest SM takes, with two for each block's prologue and merge.
f64 decode_cost(const Target& target, const Shape& shape, const AttentionTiling& tiling) {
  const i64 splits = std::max(i64{tiling.cluster} * tiling.splits, i64{1});
  const i64 waves = ceil_div(decode_tiles(shape) * splits, target.sm_count);
  return static_cast<f64>(waves * (ceil_div(ceil_div(shape.keys, decode_keys), splits) + 2));
}

/// The fewest splits of each sequence that keep most SMs busy to the end.
int splits_for(const Target& target, i64 tiles, i64 steps, bool is_ragged) {
  const i64 most = std::clamp<i64>(steps / 4, 1, target.sm_count);
  // Lengths are not known here. Small splits let the SMs that get short ones take more.
  const i64 fewest_blocks = is_ragged ? 3 * target.sm_count : 1;
  for (int splits = 1; splits < most; ++splits) {
    const i64 blocks = tiles * splits;
    const i64 places = ceil_div(blocks, target.sm_count) * target.sm_count;
    if (blocks >= fewest_blocks && 20 * blocks >= 19 * places) {
      return splits;
    }
  }
  return static_cast<int>(most);
}

/// With as many stages as fit, and two blocks on an SM if that is allowed and leaves each two.
AttentionTiling with_decode_stages(const Target& target, const Shape& shape, AttentionTiling tiling,
                                   bool may_pair) {
  const int merging = barrier_bytes + (5 * shape.packed_rows() * shape.width() * 4);
  const int stage = tiling.keys * shape.width() * 4;
  const int half = (target.shared_bytes / 2) - 1024;
  const bool pairs = may_pair && target.has(Feature::register_budgets) && shape.width() <= 128 &&
                     merging + (2 * stage) <= half;
  tiling.blocks_per_sm = pairs ? 2 : 1;
  tiling.stages = std::min(((pairs ? half : target.shared_bytes) - merging) / stage, 8);
  return tiling;
}

AttentionTiling choose_decode(const Target& target, const AttentionProblem& problem) {
  const Shape shape = Shape::of(problem);
  AttentionTiling tiling{.decodes = true, .keys = decode_keys};
  const i64 tiles = decode_tiles(shape);
  const i64 steps = ceil_div(shape.keys, tiling.keys);
  const int splits = splits_for(target, tiles, steps, problem.lengths.has_value());
  // A cluster saves the second kernel, but large ones spread unevenly, which long splits feel.
  if (target.has(Feature::clusters) &&
      (splits == 2 || (splits <= 8 && tiles * steps <= 4 * target.sm_count))) {
    tiling.cluster = static_cast<int>(std::bit_floor(static_cast<unsigned>(splits)));
  } else {
    tiling.splits = splits;
  }

  // With one tile of rows for each head, no key is read twice.
  tiling.streams = tiles == i64{shape.batch} * shape.key_heads;
  tiling = with_decode_stages(target, shape, tiling, true);
  tiling.stages = std::max(tiling.stages, 1);
  return tiling;
}

/// The model's choice, other ways to split the keys, and other uses of shared memory.
Tilings decode_candidates(const Target& target, const AttentionProblem& problem) {
  const Shape shape = Shape::of(problem);
  const AttentionTiling base = choose_decode(target, problem);
  const i64 steps = std::max<i64>(ceil_div(shape.keys, base.keys), 1);
  Tilings tilings{base};
  const auto split = [&](int cluster, int splits) {
    AttentionTiling tiling = base;
    tiling.cluster = cluster;
    tiling.splits = splits;
    if (cluster * splits <= steps && (cluster == 1 || target.has(Feature::clusters))) {
      add_once(tilings, tiling);
    }
  };
  for (const int cluster : {1, 2, 4, 8}) {
    split(cluster, 1);
  }
  for (const int splits : {2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64}) {
    split(1, splits);
  }
  std::ranges::stable_sort(tilings.begin() + 1, tilings.end(), {},
                           [&](const auto& tiling) { return decode_cost(target, shape, tiling); });

  AttentionTiling cached = base;
  cached.streams = !base.streams;
  tilings.push_back(cached);
  for (const int keys : {decode_keys, 2 * decode_keys}) {
    for (const bool may_pair : {true, false}) {
      AttentionTiling tiling = base;
      tiling.keys = keys;
      if (tiling = with_decode_stages(target, shape, tiling, may_pair); tiling.stages >= 2) {
        add_once(tilings, tiling);
      }
    }
  }
  return tilings;
}

}  // namespace

bool attend::loads_by_tma(const Target& target, const AttentionProblem& problem) {
  return target.has(Feature::tma) && problem.q.has_aligned_rows() && problem.k.has_aligned_rows() &&
         problem.v.has_aligned_rows();
}

Tilings library::Attention::candidates(const Target& target, const Problem& problem) {
  const Shape shape = Shape::of(problem);
  const bool decodes = attend::wants_decode(problem);
  Tilings tilings = (decodes ? decode_candidates : prefill_candidates)(target, problem);

  // With a few queries, either kernel may win.
  if (!problem.lengths && !problem.page_table && shape.width() <= 256 && shape.queries > 1 &&
      shape.queries <= attend::team_rows) {
    tilings.insert(tilings.begin() + 1, decodes ? prefill_bases(target, problem).front()
                                                : choose_decode(target, problem));
  }
  return tilings;
}

f64 library::Attention::cost(const Target& target, const Problem& problem, const Config& tiling) {
  // The two kernels' costs have no common unit.
  if (tiling.decodes != attend::wants_decode(problem) || tiling.teams > 4 ||
      std::min({tiling.teams, tiling.keys, tiling.cluster, tiling.band_megabytes}) < 1) {
    return std::numeric_limits<f64>::infinity();
  }
  return tiling.decodes ? decode_cost(target, Shape::of(problem), tiling)
                        : prefill_cost(target, problem, tiling);
}

AttentionTiling AttentionTiling::choose(const Target& target, const AttentionProblem& problem) {
  if (problem.out.view().size() == 0) {
    return {.decodes = problem.lengths || problem.page_table};
  }
  return library::Attention::candidates(target, problem).front();
}

}  // namespace cubist
