// Attention for few queries, which is bound by reading the keys and values. The queries of all
// heads that share keys are the rows of one tile. The keys are split among the warps of a block,
// the blocks of a cluster, and clusters; the partial results are merged in that order.
module;
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.attention;

import :merge;
import :parts;

namespace cubist::attend {
namespace {

constexpr int warps = 4;

/// Which rows a block takes. A row is a query of one of the heads that share `key_head`.
struct Rows {
  Value<i32> batch;
  Value<i32> key_head;
  Value<i32> first;
  Sizes sizes;

  static int tiles_per_head(const Sizes& sizes) {
    return static_cast<int>(ceil_div(i64{sizes.group()} * sizes.queries, sizes.packed_rows()));
  }

  static Size tiles(const Sizes& sizes) {
    return Size{sizes.batch} * sizes.key_heads * tiles_per_head(sizes);
  }

  static Rows of_tile(const Sizes& sizes, const Value<i32>& tile) {
    const Value<i32> head = tile / tiles_per_head(sizes);
    return {.batch = head / sizes.key_heads,
            .key_head = head % sizes.key_heads,
            .first = tile % tiles_per_head(sizes) * sizes.packed_rows(),
            .sizes = sizes};
  }

  /// Past the last head, for a row that is only padding.
  [[nodiscard]] Value<i32> head(const Value<i32>& row) const {
    const Value<i32> member = (first + row) / sizes.queries;
    return select((row < sizes.packed_rows()) & (member < sizes.group()),
                  (key_head * sizes.group()) + member, sizes.heads);
  }

  [[nodiscard]] Value<i32> query(const Value<i32>& row) const {
    return (first + row) % sizes.queries;
  }
};

/// A block's share of a sequence's keys. It counts in places: each page is padded to a whole number
/// of warps' shares of a step, so that no such share straddles two pages.
class KeyRange {
 public:
  KeyRange(const Plan& plan, const Value<i32>& length, const Value<i32>& part)
      : length_(length),
        step_(plan.tiling.keys),
        is_paged_(plan.problem.page_table.has_value()),
        page_keys_(static_cast<int>(plan.problem.k.extents[2])),
        page_places_(static_cast<int>(ceil_div(page_keys_, step_ / warps)) * (step_ / warps)),
        first_step_(0),
        steps_(0) {
    const Value<i32> places =
        is_paged_ ? (length / page_keys_ * page_places_) + (length % page_keys_) : length;
    const Value<i32> all = ceil_div(places, step_);
    const Value<i32> each = ceil_div(all, plan.tiling.cluster * plan.tiling.splits);
    first_step_ = part * each;
    steps_ = clamp(all - first_step_, 0, each);
  }

  [[nodiscard]] const Value<i32>& length() const { return length_; }
  [[nodiscard]] const Value<i32>& steps() const { return steps_; }
  [[nodiscard]] Value<i32> place(const Value<i32>& step) const {
    return (first_step_ + step) * step_;
  }

  /// The places that one load brings.
  [[nodiscard]] int run() const { return is_paged_ ? std::gcd(page_places_, step_) : step_; }

  [[nodiscard]] Value<i32> page(const Value<i32>& place) const { return place / page_places_; }
  [[nodiscard]] Value<i32> row(const Value<i32>& place) const {
    return is_paged_ ? place % page_places_ : place;
  }
  [[nodiscard]] Value<i32> key(const Value<i32>& place) const {
    return is_paged_ ? (page(place) * page_keys_) + row(place) : place;
  }

  /// How many keys lie side by side from `place`; none if it is not positive.
  [[nodiscard]] Value<i32> keys_from(const Value<i32>& place) const {
    return min(length_ - key(place), page_keys_ - row(place));
  }

 private:
  Value<i32> length_;
  int step_;
  bool is_paged_;
  int page_keys_;
  int page_places_;
  Value<i32> first_step_;
  Value<i32> steps_;
};

/// The page that holds a place. Entries past the sequence's end are not read, and give -1.
Value<i32> page_at(const In<i32, 2>& table, const Rows& rows, const KeyRange& range,
                   const Value<i32>& place) {
  const auto entry = select(range.key(place) < range.length(), range.page(place), -1);
  return table.load_or({rows.batch, entry}, -1);
}

Value<bool> is_page(const Plan& plan, const Value<i32>& number) {
  return (number >= 0) & (number < plan.problem.k.extents[0]);
}

/// Without `lengths`, a paged sequence ends with its last page. Only the queries' places among the
/// keys depend on that, since a missing page is hidden wherever it is.
template <class T>
Value<i32> length_of(Scope& s, const Plan& plan, const Operands<T>& x, const Value<i32>& batch) {
  if (x.lengths) {
    return clamp((*x.lengths)(batch), 0, plan.sizes.keys);
  }
  const bool places_queries = plan.score || (plan.problem.causal && plan.sizes.queries > 1);
  if (!x.page_table || !places_queries) {
    return plan.sizes.keys;
  }
  Var<i32> pages = 0;
  for (const auto entry : s.range(s.lane(), x.page_table->extent(1), warp_size)) {
    pages = select(is_page(plan, (*x.page_table)(batch, entry)), entry + 1, pages.read());
  }
  return warp_max(pages.read()) * plan.problem.k.extents[2];
}

template <class T>
void load_keys(Scope& s, const Operands<T>& x, const Rows& rows, const KeyRange& range,
               const Ring<T, T>& ring, bool streams) {
  const CacheHint hint = streams ? CacheHint::evict_first : CacheHint::normal;
  const In<T, 4> k = x.k.with_cache_hint(hint);
  const In<T, 4> v = x.v.with_cache_hint(hint);
  for (const auto step : s.range(range.steps())) {
    ring.fill([&](SlotLoads& slot, const SharedTile<T>& keys, const SharedTile<T>& values) {
      for (int first = 0; first < keys.rows(); first += range.run()) {
        const Value<i32> place = range.place(step) + first;
        // A missing page loads zeros.
        const Value<i32> page =
            x.page_table ? page_at(*x.page_table, rows, range, place) : rows.batch;
        slot.load(keys.rows(first, range.run()), k.at(page, rows.key_head, range.row(place), 0));
        slot.load(values.rows(first, range.run()), v.at(page, rows.key_head, range.row(place), 0));
      }
    });
  }
}

/// A weight of 0 would not stop a NaN that lies past the sequence's end.
template <class T>
void clear_rows_from(Scope& s, const SharedTile<T>& values, const Value<i32>& first) {
  s.if_(first < values.rows(), [&] {
    for (const auto row : s.range(max(first, 0), values.rows())) {
      s.if_(s.lane() * 8 < values.columns(),
            [&] { values.pointer(row, s.lane() * 8).store(Line<T, 8>{0}); });
    }
    s.sync_warp();
  });
}

/// One warp's pass over its share of each step.
template <class T>
void attend_to_keys(Scope& s, const Plan& plan, const Operands<T>& x, const Rows& rows,
                    const KeyRange& range, const Ring<T, T>& ring, const Partials& results) {
  const int share = plan.tiling.keys / warps;
  const Value<i32> warp = current_team().index;
  const auto queries = RegisterTile<T>::generate(
      16, plan.sizes.width(), [&](const Value<i32>& row, const Value<i32>& column) {
        return x.q.load_or({rows.batch, rows.head(row), rows.query(row), column}, 0);
      });
  const Scoring scoring{plan, x.scale};
  OnlineSoftmax softmax{16, scoring.unit(), plan.tiling.slack};
  auto sum = accumulator(16, plan.sizes.width());

  ring.consume(range.steps(), [&](const Value<i32>& step, const SharedTile<T>& keys,
                                  const SharedTile<T>& values) {
    const Value<i32> place = range.place(step) + (warp * share);
    const Value<i32> first_key = range.key(place);
    const Value<bool> has_page = x.page_table
                                     ? is_page(plan, page_at(*x.page_table, rows, range, place))
                                     : Value<bool>{true};
    auto weights = accumulator(16, share);
    mma(weights, queries, keys.rows(warp * share, share).transposed());
    const Tile scores =
        scoring.apply(weights, [&](const Value<i32>& row, const Value<i32>& column) {
          return ScorePosition{.batch = rows.batch,
                               .head = rows.head(row),
                               .query = rows.query(row),
                               .key = first_key + column,
                               .position = rows.query(row) + range.length() - plan.sizes.queries,
                               .data = [&](const Coordinates<any_rank>& at) { return x.data(at); }};
        });
    const auto seen = scores.row_index().map([&](const Value<i32>& row) {
      const Value<i32> later = plan.problem.causal ? plan.sizes.queries - 1 - rows.query(row) : 0;
      return select(has_page, min(range.keys_from(place), range.length() - later - first_key), 0);
    });
    softmax.rescale(sum, softmax.absorb(mask_columns(scores, seen, -infinity), weights));
    if (x.lengths) {
      clear_rows_from(s, values.rows(warp * share, share), range.keys_from(place));
    }
    mma(sum, cast<T>(weights), values.rows(warp * share, share));
  });
  results.write_tile(warp, sum, softmax.level(), softmax.total());
}

template <class T>
void finish(Scope& s, const Plan& plan, const Operands<T>& x, const Rows& rows,
            const Partial& merged) {
  const Value<i32> head = rows.head(merged.row);
  const Value<i32> query = rows.query(merged.row);
  const Line<f32, 4> result = merged.sum * normaliser(merged.total);
  if (x.out) {
    x.out->store_if({rows.batch, head, query, merged.column}, cast<T>(result));
  } else {
    x.wide_out->store_if({rows.batch, head, query, merged.column}, result);
  }
  if (x.log_sum_exp) {
    s.if_(merged.column == 0, [&] {
      x.log_sum_exp->store_if({rows.batch, head, query},
                              Scoring{plan, x.scale}.log_sum_exp(merged.level, merged.total));
    });
  }
}

/// With `spilled`, each cluster leaves its result there.
template <class T>
void attend_in_parts(Scope& s, const Plan& plan, const Operands<T>& x,
                     const std::optional<Partials>& spilled) {
  const Sizes& sizes = plan.sizes;
  const AttentionTiling& tiling = plan.tiling;
  s.set_cluster_size(tiling.cluster);
  s.set_blocks_per_sm(tiling.blocks_per_sm);
  s.grid({tiling.cluster, Rows::tiles(sizes), tiling.splits});
  const Rows rows = Rows::of_tile(sizes, s.block_index(1));
  const Value<i32> part = (s.block_index(2) * tiling.cluster) + s.block_index(0);
  const TileSpec<T> tile{tiling.keys, sizes.width()};
  const Ring<T, T> ring{s, tiling.stages, tile, tile};
  const BlockMerge merge{s, warps, sizes.packed_rows(), sizes.width()};

  s.wait_for_previous_kernel();
  s.release_next_kernel();
  const KeyRange range{plan, length_of(s, plan, x, rows.batch), part};

  const auto compute = [&] {
    attend_to_keys(s, plan, x, rows, range, ring, merge.of_warps());
    merge.run([&](const Partial& merged) {
      if (spilled) {
        spilled->write((s.block_index(1) * tiling.splits) + s.block_index(2), merged);
      } else {
        finish(s, plan, x, rows, merged);
      }
    });
  };
  const auto load = [&] { load_keys(s, x, rows, range, ring, tiling.streams); };
  roles(s, producer(load).with_warps(loads_by_tma(s.target(), plan.problem) ? 1 : 4),
        consumers(warps, compute).with_warps(1));
}

}  // namespace

template <class T>
void decode(Scope& s, const Plan& plan, const Operands<T>& x) {
  const Sizes& sizes = plan.sizes;
  const int splits = plan.tiling.splits;
  if (splits == 1) {
    attend_in_parts(s, plan, x, std::nullopt);
    return;
  }
  const Partials spilled =
      Partials::in_workspace(s, Rows::tiles(sizes) * splits, sizes.packed_rows(), sizes.width());
  s.kernel("attend", [&] { attend_in_parts(s, plan, x, spilled); });
  s.kernel("merge", [&] {
    s.grid({sizes.packed_rows(), Rows::tiles(sizes)}, sizes.width() / 4);
    s.release_next_kernel();
    s.wait_for_previous_kernel();
    finish(
        s, plan, x, Rows::of_tile(sizes, s.block_index(1)),
        spilled.merge(s.block_index(1) * splits, splits, s.block_index(0), s.thread_index() * 4));
  });
}

template void decode(Scope&, const Plan&, const Operands<bf16>&);
template void decode(Scope&, const Plan&, const Operands<f16>&);

}  // namespace cubist::attend
