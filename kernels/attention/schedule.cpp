module;
#include <algorithm>
#include <optional>
#include <vector>

module cubist.kernels.attention;

import :parts;

namespace cubist::attend {

QuerySchedule::QuerySchedule(Scope& s, const Plan& plan)
    : plan_(&plan),
      cluster_heads_(plan.sizes.group() % plan.tiling.cluster == 0 ? plan.tiling.cluster : 1),
      cluster_rows_(64 * plan.tiling.teams * plan.tiling.cluster / cluster_heads_),
      row_tiles_(static_cast<int>(ceil_div(plan.sizes.queries, cluster_rows_))),
      streams_(plan.sizes.batch * plan.sizes.heads / cluster_heads_ * plan.sizes.slices()),
      band_(1) {
  const Sizes& sizes = plan.sizes;
  if (plan.problem.causal) {
    const i64 head_bytes = i64{4} * std::max(sizes.keys, 1) * sizes.width();
    const i64 key_heads = std::max((i64{plan.tiling.band_megabytes} << 20) / head_bytes, i64{1});
    const i64 widest = key_heads * sizes.group() / cluster_heads_;
    band_ = static_cast<int>(ceil_div(streams_, ceil_div(streams_, widest)));
  }
  s.set_cluster_size(plan.tiling.cluster);
  // Causal tiles differ in length, so every block that can be had shortens the last wave.
  const Size items = Size{row_tiles_} * streams_;
  if (plan.problem.causal) {
    s.grid(min(max(s.sm_count() / plan.tiling.cluster, 1), items) * plan.tiling.cluster);
  } else {
    persistent_grid(s, items);
  }
}

void QuerySchedule::for_each(FunctionRef<void(const QueryTile&)> body) const {
  Scope& s = Scope::current();
  const Size clusters = s.block_count() / s.cluster_size();
  const Size items = Size{row_tiles_} * streams_;
  for (const auto wave : s.range(ceil_div(items, clusters))) {
    // Waves go back and forth, so that no block always gets the longest tile of each.
    const auto place = select(wave % 2 == 0, s.cluster_index(), clusters - 1 - s.cluster_index());
    const auto item = (wave * clusters) + place;
    s.if_(item < items, [&] { body(tile(item)); });
  }
}

QueryTile QuerySchedule::tile(const Value<i32>& item) const {
  const Sizes& sizes = plan_->sizes;
  const AttentionTiling& tiling = plan_->tiling;
  const auto [stream, position] = banded_order(item, streams_, row_tiles_, band_);
  Value<i32> first_row = position * cluster_rows_;
  Value<i32> keys = sizes.keys;
  if (plan_->problem.causal) {
    // Bands go from long tiles to short and back, ending short: neighbours are always alike.
    const auto shortens = ((streams_ - 1) / band_ - stream / band_) % 2 == 0;
    first_row = select(shortens, row_tiles_ - 1 - position, position) * cluster_rows_;
    keys = min(first_row + (cluster_rows_ + sizes.keys - sizes.queries), keys);
  }
  const Value<i32> rank = Scope::current().cluster_rank();
  const Value<i32> head = (stream / sizes.slices() * cluster_heads_) + (rank % cluster_heads_);
  return {.batch = (head / sizes.heads).named("batch"),
          .head = (head % sizes.heads).named("head"),
          .row = (first_row + (rank / cluster_heads_ * (64 * tiling.teams))).named("row"),
          .column = stream % sizes.slices() * sizes.slice_width(),
          .steps = ceil_div(max(keys, 1), tiling.keys)};
}

}  // namespace cubist::attend
