module;
#include <algorithm>
#include <optional>
#include <vector>

module cubist.kernels.attention;

import :plan;
import :schedule;

namespace cubist::attend {
namespace {

/// An item's place in the order.
struct Place {
  Value<i32> stream;
  Value<i32> position;  ///< among the stream's row tiles
  Value<i32> band;
};

/// As `banded_order` goes, also where the band is known only at launch.
Place place_of(const Value<i32>& item, const QueryOrder& order) {
  if (order.streams.known() && order.row_tiles.known() && order.band.known()) {
    const auto [stream, position] =
        banded_order(item, order.streams, order.row_tiles, order.band.fixed());
    return {stream, position, stream / order.band};
  }
  const auto [band, within] = divide(item, order.band * order.row_tiles);
  if (order.band.is(1)) {
    return {band, within, band};
  }
  const FastDivisor::Result in_full = divide(within, order.band);
  const FastDivisor::Result in_last = divide(within, order.streams % order.band);
  const Value<bool> is_full = band < order.streams / order.band;
  return {(band * order.band) + select(is_full, in_full.remainder, in_last.remainder),
          select(is_full, in_full.quotient, in_last.quotient), band};
}

}  // namespace

QueryOrder::QueryOrder(const Shape& shape, const Lengths& lengths, const AttentionTiling& tiling,
                       bool causal)
    : cluster_heads(shape.group() % tiling.cluster == 0 ? tiling.cluster : 1),
      cluster_rows(team_rows * tiling.teams * tiling.cluster / cluster_heads),
      row_tiles(ceil_div(lengths.queries, cluster_rows)),
      streams(lengths.batch * (shape.heads / cluster_heads * shape.slices())),
      band(1) {
  if (causal) {
    const Size head_bytes = max(lengths.keys * (4 * shape.width()), 4 * shape.width());
    const Size key_heads = max(Size{i64{tiling.band_megabytes} << 20} / head_bytes, 1);
    const Size widest = max(key_heads * (shape.group() / cluster_heads), 1);
    band = max(ceil_div(streams, max(ceil_div(streams, widest), 1)), 1);
  }
}

/// Assigns the tiles as `QuerySchedule` does. The first waves stand for the rest.
f64 busiest_causal_block(const Target& target, const Shape& shape, const AttentionTiling& tiling) {
  constexpr int prologue_keys = 128;
  constexpr int most_waves = 128;
  const QueryOrder order{shape, {shape.batch, shape.queries, shape.keys}, tiling, true};
  const i64 row_tiles = *order.row_tiles.known();
  const i64 streams = *order.streams.known();
  const i64 band_height = *order.band.known();
  const auto keys_of = [&](i64 position) {
    const i64 seen = (position + 1) * order.cluster_rows + shape.keys - shape.queries;
    const i64 keys = std::max<i64>(std::min<i64>(seen, shape.keys), 1);
    return static_cast<f64>(ceil_div(keys, tiling.keys) * tiling.keys + prologue_keys);
  };
  const int clusters = std::max(target.sm_count / tiling.cluster, 1);
  const i64 items = row_tiles * streams;
  const i64 assigned = std::min(items, i64{most_waves} * clusters);
  const i64 band_items = band_height * row_tiles;
  std::vector<f64> loads(clusters);
  f64 total = 0;
  for (i64 item = 0; item < assigned; ++item) {
    const i64 band = item / band_items;
    const i64 height = std::min(band_height, streams - band * band_height);
    const i64 position = item % band_items / height;
    const bool shortens = ((streams - 1) / band_height - band) % 2 == 0;
    const f64 keys = keys_of(shortens ? row_tiles - 1 - position : position);
    loads[item / clusters % 2 == 0 ? item % clusters : clusters - 1 - item % clusters] += keys;
    total += keys;
  }
  const f64 all = (keys_of(0) + keys_of(row_tiles - 1)) / 2 * static_cast<f64>(items);
  return std::ranges::max(loads) * (assigned == items ? 1 : all / total);
}

QuerySchedule::QuerySchedule(Scope& s, const Plan& plan)
    : plan_(&plan), order_(plan.shape, plan.lengths, plan.tiling, plan.problem.causal) {
  s.set_cluster_size(plan.tiling.cluster);
  // Causal tiles differ in length, so every block that can be had shortens the last wave.
  const Size items = order_.row_tiles * order_.streams;
  if (plan.problem.causal) {
    s.grid(min(max(s.sm_count() / plan.tiling.cluster, 1), items) * plan.tiling.cluster);
  } else {
    persistent_grid(s, items);
  }
}

void QuerySchedule::for_each(FunctionRef<void(const QueryTile&)> body) const {
  Scope& s = Scope::current();
  const Size clusters = s.block_count() / s.cluster_size();
  const Size items = order_.row_tiles * order_.streams;
  for (const auto wave : s.range(ceil_div(items, max(clusters, 1)))) {
    // Waves go back and forth, so that no block always gets the longest tile of each.
    const auto place = select(wave % 2 == 0, s.cluster_index(), clusters - 1 - s.cluster_index());
    const auto item = (wave * clusters) + place;
    s.if_(item < items, [&] { body(tile(item)); });
  }
}

QueryTile QuerySchedule::tile(const Value<i32>& item) const {
  const Shape& shape = plan_->shape;
  const Lengths& lengths = plan_->lengths;
  const AttentionTiling& tiling = plan_->tiling;
  const auto [stream, position, band] = place_of(item, order_);
  Value<i32> first_row = position * order_.cluster_rows;
  Value<i32> keys = lengths.keys;
  if (plan_->problem.causal) {
    // Bands go from long tiles to short and back, ending short: neighbours are always alike.
    const auto shortens = ((order_.streams - 1) / order_.band - band) % 2 == 0;
    first_row = select(shortens, order_.row_tiles - 1 - position, position) * order_.cluster_rows;
    keys = min(first_row + (order_.cluster_rows + lengths.keys - lengths.queries), keys);
  }
  const Value<i32> rank = Scope::current().cluster_rank();
  const Value<i32> head =
      (stream / shape.slices() * order_.cluster_heads) + (rank % order_.cluster_heads);
  return {
      .batch = (head / shape.heads).named("batch"),
      .head = (head % shape.heads).named("head"),
      .row = (first_row + (rank / order_.cluster_heads * (team_rows * tiling.teams))).named("row"),
      .column = stream % shape.slices() * shape.slice_width(),
      .steps = (max(keys, 1) + (tiling.keys - 1)) / tiling.keys};
}

}  // namespace cubist::attend
