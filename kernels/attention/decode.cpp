// Flash-decoding: attention for few queries, which is bound by reading the keys and values. The
// queries of all heads that share keys are packed into the rows of one tile. The keys are split
// (split-KV) among the warps of a block, the blocks of a cluster, and clusters; the partial results
// are merged in that order.
module;
#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.attention;

import :merge;
import :plan;
import :softmax;

namespace cubist::attend {
namespace {

constexpr int warps = 4;
constexpr int prefetched_steps = 1;

/// Which rows a block takes. A row is a query of one of the heads that share `key_head`.
struct Rows {
  Value<i32> batch;
  Value<i32> key_head;
  Value<i32> first;
  Shape shape;
  Size queries;

  static Size tiles_per_head(const Plan& plan) {
    return max(ceil_div(plan.lengths.queries * plan.shape.group(), plan.shape.packed_rows()), 1);
  }

  static Size tiles(const Plan& plan) {
    return plan.lengths.batch * plan.shape.key_heads * tiles_per_head(plan) *
           min(plan.lengths.queries, 1);
  }

  static Rows of_tile(const Plan& plan, const Value<i32>& tile) {
    const auto [head, within] = divide(tile, tiles_per_head(plan));
    return {.batch = head / plan.shape.key_heads,
            .key_head = head % plan.shape.key_heads,
            .first = within * plan.shape.packed_rows(),
            .shape = plan.shape,
            .queries = plan.lengths.queries};
  }

  /// Past the last head, for a row that is only padding.
  [[nodiscard]] Value<i32> head(const Value<i32>& row) const {
    const Value<i32> member = divide(first + row, queries).quotient;
    return select((row < shape.packed_rows()) & (member < shape.group()),
                  (key_head * shape.group()) + member, shape.heads);
  }

  [[nodiscard]] Value<i32> query(const Value<i32>& row) const {
    return divide(first + row, queries).remainder;
  }
};

/// How many clusters split a sequence. With dynamic keys, the launch drops those that would get
/// none, and tilings that differ only in `splits` share their code.
Size splits_of(const Plan& plan) {
  if (plan.lengths.keys.known() || plan.tiling.splits == 1) {
    return plan.tiling.splits;
  }
  const Size steps = max(ceil_div(plan.lengths.keys, plan.tiling.keys * plan.tiling.cluster), 1);
  return ceil_div(steps, max(ceil_div(steps, plan.tiling.splits), 1));
}

/// A block's share of a sequence's keys. It counts in places: each page is padded to a whole number
/// of warps' shares of a step, so that no such share straddles two pages.
class KeyRange {
 public:
  KeyRange(const Plan& plan, const Value<i32>& length, const Value<i32>& split)
      : length_(length),
        step_(plan.tiling.keys),
        is_paged_(plan.problem.page_table.has_value()),
        page_keys_(is_paged_ ? static_cast<int>(plan.problem.k.extents[2]) : 0),
        page_places_(static_cast<int>(ceil_div(page_keys_, step_ / warps)) * (step_ / warps)),
        first_step_(0),
        steps_(0) {
    const Size splits = splits_of(plan) * plan.tiling.cluster;
    const auto take = [&](const Value<i32>& all, const Value<i32>& each) {
      first_step_ = split * each;
      steps_ = clamp(all - first_step_, 0, each);
    };
    if (!is_paged_ && !plan.problem.lengths) {
      const Size all = ceil_div(plan.lengths.keys, step_);
      take(all, ceil_div(all, max(splits, 1)));
      return;
    }
    const Value<i32> places =
        is_paged_ ? (length / page_keys_ * page_places_) + (length % page_keys_) : length;
    const Value<i32> all = ceil_div(places, step_);
    take(all, splits.known() ? ceil_div(all, splits) : divide(all + (splits - 1), splits).quotient);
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
    return is_paged_ ? min(length_ - key(place), page_keys_ - row(place)) : length_ - place;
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
Value<i32> page_at(const Staged& x, const Rows& rows, const KeyRange& range,
                   const Value<i32>& place) {
  const auto entry = select(range.key(place) < range.length(), range.page(place), -1);
  return x.page_table->as<i32, 2>().load_or({rows.batch, entry}, -1);
}

Value<bool> is_page(const Plan& plan, const Value<i32>& number) {
  return (number >= 0) & (number < plan.x.k.extent(0));
}

/// Without `lengths`, a paged sequence ends with its last page. Only the queries' places among the
/// keys depend on that, since a missing page is hidden wherever it is.
Value<i32> length_of(Scope& s, const Plan& plan, const Value<i32>& batch) {
  const Staged& x = plan.x;
  if (x.lengths) {
    return clamp(x.lengths->as<i32, 1>()(batch), 0, Value<i32>{plan.lengths.keys});
  }
  const bool places_queries = plan.score || (plan.problem.causal && !plan.lengths.queries.is(1));
  if (!x.page_table || !places_queries) {
    return plan.lengths.keys;
  }
  const In<i32, 2> table = x.page_table->as<i32, 2>();
  Var<i32> pages = 0;
  for (const auto entry : s.range(s.lane(), table.extent(1), warp_size)) {
    pages = select(is_page(plan, table(batch, entry)), entry + 1, pages.read());
  }
  return warp_max(pages.read()) * plan.problem.k.extents[2];
}

template <class T>
void load_keys(Scope& s, const Staged& x, const Rows& rows, const KeyRange& range,
               const Ring<T, T>& ring, bool streams) {
  const CacheHint hint = streams ? CacheHint::evict_first : CacheHint::normal;
  const In<T, 4> k = x.k.as<T, 4>().with_cache_hint(hint);
  const In<T, 4> v = x.v.as<T, 4>().with_cache_hint(hint);
  for (const auto step : s.range(range.steps())) {
    ring.fill([&](SlotLoads& slot, const SharedTile<T>& keys, const SharedTile<T>& values) {
      for (int first = 0; first < keys.rows(); first += range.run()) {
        const Value<i32> place = range.place(step) + first;
        // A missing page loads zeros.
        const Value<i32> page = x.page_table ? page_at(x, rows, range, place) : rows.batch;
        slot.load(keys.rows(first, range.run()), k.at(page, rows.key_head, range.row(place), 0));
        slot.load(values.rows(first, range.run()), v.at(page, rows.key_head, range.row(place), 0));
      }
    });
  }
}

/// Brings the first step into L2 while the previous kernel ends. That also keeps the arithmetic on
/// dynamic extents off the path to the first load.
template <class T>
void prefetch_keys(Scope& s, const Staged& x, const Rows& rows, const KeyRange& range,
                   const Ring<T, T>& ring) {
  for (const auto step : s.range(min(range.steps(), prefetched_steps))) {
    for (const In<T, 4>& from : {x.k.as<T, 4>(), x.v.as<T, 4>()}) {
      prefetch(ring.template model<0>(), from.at(rows.batch, rows.key_head, range.place(step), 0));
    }
  }
}

/// A probability of 0 would not stop a NaN that lies past the sequence's end.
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
void attend_to_keys(Scope& s, const Plan& plan, const Rows& rows, const KeyRange& range,
                    const Ring<T, T>& ring, const Partials& results) {
  const Staged& x = plan.x;
  const int share = plan.tiling.keys / warps;
  const Value<i32> warp = current_team().index;
  const auto queries = RegisterTile<T>::generate(
      16, plan.shape.width(), [&](const Value<i32>& row, const Value<i32>& column) {
        return x.q.as<T, 4>().load_or({rows.batch, rows.head(row), rows.query(row), column}, 0);
      });
  const Scoring scoring{plan};
  OnlineSoftmax softmax{16, scoring.deferred_scale(), plan.tiling.slack};
  auto sum = accumulator(16, plan.shape.width());

  ring.consume(range.steps(), [&](const Value<i32>& step, const SharedTile<T>& keys,
                                  const SharedTile<T>& values) {
    const Value<i32> place = range.place(step) + (warp * share);
    const Value<i32> first_key = range.key(place);
    const Value<bool> has_page =
        x.page_table ? is_page(plan, page_at(x, rows, range, place)) : Value<bool>{true};
    auto products = accumulator(16, share);
    mma(products, queries, keys.rows(warp * share, share).transposed());
    const Tile scores = scoring.apply(products, [&](const Value<i32>& row,
                                                    const Value<i32>& column) {
      return ScorePosition{.batch = rows.batch,
                           .head = rows.head(row),
                           .query = rows.query(row),
                           .key = first_key + column,
                           .position = rows.query(row) + range.length() - plan.lengths.queries,
                           .data = [&](const Coordinates<any_rank>& at) { return plan.data(at); }};
    });
    const auto seen = scores.row_index().map([&](const Value<i32>& row) {
      const Value<i32> later =
          plan.problem.causal ? plan.lengths.queries - 1 - rows.query(row) : Value<i32>{0};
      return select(has_page, min(range.keys_from(place), range.length() - later - first_key), 0);
    });
    Accumulator<f32>& probabilities = products;
    softmax.rescale(sum, softmax.update(mask_columns(scores, seen, -infinity), probabilities));
    if (x.lengths) {
      clear_rows_from(s, values.rows(warp * share, share), range.keys_from(place));
    }
    mma(sum, cast<T>(probabilities), values.rows(warp * share, share));
  });
  results.write_tile(warp, sum, softmax.running_max(), softmax.total());
}

template <class T>
void finish(Scope& s, const Plan& plan, const Rows& rows, const Partial& merged) {
  const Staged& x = plan.x;
  const Value<i32> head = rows.head(merged.row);
  const Value<i32> query = rows.query(merged.row);
  const Line<f32, 4> result = merged.sum * normaliser(merged.total);
  if (x.out.dtype() == dtype_of<T>) {
    x.out.as<T, 4>().store_if({rows.batch, head, query, merged.column}, cast<T>(result));
  } else {
    x.out.as<f32, 4>().store_if({rows.batch, head, query, merged.column}, result);
  }
  if (x.log_sum_exp) {
    s.if_(merged.column == 0, [&] {
      x.log_sum_exp->as<f32, 3>().store_if(
          {rows.batch, head, query}, Scoring{plan}.log_sum_exp(merged.running_max, merged.total));
    });
  }
}

/// With `in_workspace`, each cluster leaves its result there.
template <class T>
void attend_in_splits(Scope& s, const Plan& plan, const std::optional<Partials>& in_workspace) {
  const Shape& shape = plan.shape;
  const AttentionTiling& tiling = plan.tiling;
  const Size splits = splits_of(plan);
  s.set_cluster_size(tiling.cluster);
  s.set_blocks_per_sm(tiling.blocks_per_sm);
  s.grid({tiling.cluster, Rows::tiles(plan) * splits});
  const auto [cluster, tile_index] = splits.is(1) ? FastDivisor::Result{0, s.block_index(1)}
                                                  : divide(s.block_index(1), Rows::tiles(plan));
  const Rows rows = Rows::of_tile(plan, tile_index);
  const Value<i32> split = (cluster * tiling.cluster) + s.block_index(0);
  const TileSpec<T> tile{tiling.keys, shape.width()};
  const Ring<T, T> ring{s, tiling.stages, tile, tile};
  const BlockMerge merge{s, warps, shape.packed_rows(), shape.width()};

  // Unless a tensor says where the keys are, the roles start before the previous kernel ends (PDL).
  const bool starts_early = !plan.problem.lengths && !plan.problem.page_table;
  const auto wait_if = [&](bool now) {
    if (now) {
      s.wait_for_previous_kernel();
      s.release_next_kernel();
    }
  };
  wait_if(!starts_early);
  const KeyRange range{plan, length_of(s, plan, rows.batch), split};

  const auto compute = [&] {
    wait_if(starts_early);
    attend_to_keys(s, plan, rows, range, ring, merge.of_warps());
    merge.run([&](const Partial& merged) {
      if (in_workspace) {
        in_workspace->write((tile_index * splits) + cluster, merged);
      } else {
        finish<T>(s, plan, rows, merged);
      }
    });
  };
  const auto load = [&] {
    if (starts_early) {
      prefetch_keys(s, plan.x, rows, range, ring);
    }
    wait_if(starts_early);
    load_keys(s, plan.x, rows, range, ring, tiling.streams);
  };
  roles(s, producer(load).with_warps(loads_by_tma(s.target(), plan.problem) ? 1 : 4),
        consumers(warps, compute).with_warps(1));
}

}  // namespace

template <class T>
void decode(Scope& s, const Plan& plan) {
  const Shape& shape = plan.shape;
  const Size splits = splits_of(plan);
  if (splits.is(1)) {
    attend_in_splits<T>(s, plan, std::nullopt);
    return;
  }
  const Partials in_workspace =
      Partials::in_workspace(s, Rows::tiles(plan) * splits, shape.packed_rows(), shape.width());
  s.kernel("attend", [&] { attend_in_splits<T>(s, plan, in_workspace); });
  s.kernel("merge", [&] {
    s.grid({shape.packed_rows(), Rows::tiles(plan)}, shape.width() / 4);
    s.release_next_kernel();
    s.wait_for_previous_kernel();
    const auto at_once =
        static_cast<int>(std::bit_ceil(static_cast<u32>(std::clamp(plan.tiling.splits, 4, 16))));
    finish<T>(s, plan, Rows::of_tile(plan, s.block_index(1)),
              in_workspace.merge(s.block_index(1) * splits, splits, at_once, s.block_index(0),
                                 s.thread_index() * 4));
  });
}

template void decode<bf16>(Scope&, const Plan&);
template void decode<f16>(Scope&, const Plan&);

}  // namespace cubist::attend
