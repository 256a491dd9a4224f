module;
#include <algorithm>
#include <optional>
#include <vector>

module cubist.kernels.attention;

import :parts;

namespace cubist::attend {

QueryOrder::QueryOrder(const Sizes& sizes, const AttentionTiling& tiling, bool causal)
    : cluster_heads(sizes.group() % tiling.cluster == 0 ? tiling.cluster : 1),
      cluster_rows(64 * tiling.teams * tiling.cluster / cluster_heads),
      row_tiles(static_cast<int>(ceil_div(sizes.queries, cluster_rows))),
      streams(sizes.batch * sizes.heads / cluster_heads * sizes.slices()) {
  if (causal) {
    const i64 head_bytes = i64{4} * std::max(sizes.keys, 1) * sizes.width();
    const i64 key_heads = std::max((i64{tiling.band_megabytes} << 20) / head_bytes, i64{1});
    const i64 widest = key_heads * sizes.group() / cluster_heads;
    band = static_cast<int>(ceil_div(streams, ceil_div(streams, widest)));
  }
}

/// Deals the tiles as `QuerySchedule` does. The first waves stand for the rest.
f64 busiest_causal_block(const Target& target, const Sizes& sizes, const AttentionTiling& tiling) {
  constexpr int start_keys = 128;
  constexpr int most_waves = 128;
  const QueryOrder order{sizes, tiling, true};
  const auto keys_of = [&](i64 position) {
    const i64 seen = (position + 1) * order.cluster_rows + sizes.keys - sizes.queries;
    const i64 keys = std::max<i64>(std::min<i64>(seen, sizes.keys), 1);
    return static_cast<f64>(ceil_div(keys, tiling.keys) * tiling.keys + start_keys);
  };
  const int clusters = std::max(target.sm_count / tiling.cluster, 1);
  const i64 items = i64{order.row_tiles} * order.streams;
  const i64 dealt = std::min(items, i64{most_waves} * clusters);
  const i64 band_items = i64{order.band} * order.row_tiles;
  std::vector<f64> loads(clusters);
  f64 total = 0;
  for (i64 item = 0; item < dealt; ++item) {
    const i64 band = item / band_items;
    const i64 height = std::min<i64>(order.band, order.streams - band * order.band);
    const i64 position = item % band_items / height;
    const bool shortens = ((order.streams - 1) / order.band - band) % 2 == 0;
    const f64 keys = keys_of(shortens ? order.row_tiles - 1 - position : position);
    loads[item / clusters % 2 == 0 ? item % clusters : clusters - 1 - item % clusters] += keys;
    total += keys;
  }
  const f64 all = (keys_of(0) + keys_of(order.row_tiles - 1)) / 2 * static_cast<f64>(items);
  return std::ranges::max(loads) * (dealt == items ? 1 : all / total);
}

QuerySchedule::QuerySchedule(Scope& s, const Plan& plan)
    : plan_(&plan), order_(plan.sizes, plan.tiling, plan.problem.causal) {
  s.set_cluster_size(plan.tiling.cluster);
  // Causal tiles differ in length, so every block that can be had shortens the last wave.
  const Size items = Size{order_.row_tiles} * order_.streams;
  if (plan.problem.causal) {
    s.grid(min(max(s.sm_count() / plan.tiling.cluster, 1), items) * plan.tiling.cluster);
  } else {
    persistent_grid(s, items);
  }
}

void QuerySchedule::for_each(FunctionRef<void(const QueryTile&)> body) const {
  Scope& s = Scope::current();
  const Size clusters = s.block_count() / s.cluster_size();
  const Size items = Size{order_.row_tiles} * order_.streams;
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
  const auto [stream, position] = banded_order(item, order_.streams, order_.row_tiles, order_.band);
  Value<i32> first_row = position * order_.cluster_rows;
  Value<i32> keys = sizes.keys;
  if (plan_->problem.causal) {
    // Bands go from long tiles to short and back, ending short: neighbours are always alike.
    const auto shortens = ((order_.streams - 1) / order_.band - stream / order_.band) % 2 == 0;
    first_row = select(shortens, order_.row_tiles - 1 - position, position) * order_.cluster_rows;
    keys = min(first_row + (order_.cluster_rows + sizes.keys - sizes.queries), keys);
  }
  const Value<i32> rank = Scope::current().cluster_rank();
  const Value<i32> head =
      (stream / sizes.slices() * order_.cluster_heads) + (rank % order_.cluster_heads);
  return {.batch = (head / sizes.heads).named("batch"),
          .head = (head % sizes.heads).named("head"),
          .row = (first_row + (rank / order_.cluster_heads * (64 * tiling.teams))).named("row"),
          .column = stream % sizes.slices() * sizes.slice_width(),
          .steps = (max(keys, 1) + (tiling.keys - 1)) / tiling.keys};
}

}  // namespace cubist::attend
