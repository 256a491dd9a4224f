// FlashAttention-3's forward pass, for many queries. A producer warp streams keys and values
// through two rings, and each consumer warpgroup owns 64 queries. The warpgroups ping-pong on the
// tensor cores, so that one's softmax overlaps the others' products.
module;
#include <functional>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.attention;

import :plan;
import :schedule;
import :softmax;

namespace cubist::attend {
namespace {

template <class T>
struct Pipeline {
  Ring<T> queries;
  Ring<T> keys;
  Ring<T> values;
};

/// One team's work on one tile. The keys go from last to first, so that masking comes early.
template <class T>
class TeamPass {
 public:
  TeamPass(const Plan& plan, const Pipeline<T>& pipeline, const QueryTile& tile)
      : plan_(plan),
        pipeline_(pipeline),
        tile_(tile),
        row_(tile.row + (current_team().index * team_rows)),
        scoring_(plan),
        softmax_(team_rows, scoring_.deferred_scale(), plan.tiling.slack),
        scores_(accumulator(team_rows, plan.tiling.keys)),
        probabilities_(RegisterTile<T>::filled(team_rows, plan.tiling.keys, 0), "probabilities"),
        output_(accumulator(team_rows, plan.shape.slice_width())) {}

  void run(Scope& s) {
    const auto query_slot = pipeline_.queries.acquire();
    const auto queries = query_slot.tile().rows(current_team().index * team_rows, team_rows);
    if (plan_.tiling.holds_queries) {
      const RegisterTile<T> held = to_registers(queries);
      query_slot.release();
      scan_keys(s, held);
    } else {
      scan_keys(s, queries);
      query_slot.release();
    }
    const auto values = pipeline_.values.acquire();
    const MmaToken summed = mma_async(output_, probabilities_, values.tile());
    const Tile total = softmax_.total();
    values.release(summed);
    store(s, total);
  }

 private:
  /// The last key that the first query sees, if causal.
  [[nodiscard]] Size diagonal() const { return plan_.lengths.keys - plan_.lengths.queries; }

  MmaToken start_scores(const auto& queries, const SharedTile<T>& keys) {
    if (plan_.tiling.takes_turns) {
      take_turn();
    }
    return mma_async(scores_, queries, keys.transposed(), {.accumulate = false});
  }

  void end_turn() const {
    if (plan_.tiling.takes_turns) {
      pass_turn();
    }
  }

  void scan_keys(Scope& s, const auto& queries) {
    const int step_keys = plan_.tiling.keys;
    const Value<i32> last = tile_.steps - 1;

    const auto keys = pipeline_.keys.acquire();
    const MmaToken scored = start_scores(queries, keys.tile());
    end_turn();
    keys.release(scored);
    first_softmax_step(s, last, plan_.tiling.keys / 8);

    // The diagonal crosses later steps too, unless tiles of queries and of keys line up.
    const bool lines_up = step_keys == team_rows * plan_.tiling.teams &&
                          (diagonal().is_multiple_of(step_keys) ||
                           plan_.problem.diagonal_multiple % step_keys == 0) &&
                          plan_.shape.group() % plan_.tiling.cluster == 0;
    Value<i32> clear = last;
    if (plan_.problem.causal && !lines_up) {
      clear = min(max(row_ + (diagonal() + 1), 0) / step_keys, last);
      for (const auto done : s.range(last - clear)) {
        advance(queries, last - 1 - done, true);
      }
    }
    for (const auto done : s.range(clear)) {
      advance(queries, clear - 1 - done, false);
    }
  }

  /// Of the sequence's last keys, which may be few. Where their number is static, the compiler
  /// drops the exponentials of the rest. Else it branches to a copy for at most `bound`, or for
  /// more.
  void first_softmax_step(Scope& s, const Value<i32>& last, int bound) {
    const Size& keys = plan_.lengths.keys;
    const int step_keys = plan_.tiling.keys;
    const bool is_ragged = !keys.is_multiple_of(step_keys) || keys.is(0);
    const auto within = [&](int columns) {
      softmax_step(last, plan_.problem.causal || is_ragged, columns);
      probabilities_ = cast<T>(scores_);
    };
    if (plan_.problem.causal || keys.known() || !is_ragged || bound % 8 != 0 ||
        bound > step_keys * 3 / 4) {
      within(step_keys);
      return;
    }
    s.if_((keys - 1) % step_keys < bound, [&] { within(bound); },
          [&] { first_softmax_step(s, last, bound + (step_keys / 4)); });
  }

  /// Scores this step's keys, while it adds the values of the step before.
  void advance(const auto& queries, const Value<i32>& step, bool masks) {
    const auto keys = pipeline_.keys.acquire();
    const MmaToken scored = start_scores(queries, keys.tile());
    const auto values = pipeline_.values.acquire();
    const MmaToken summed = mma_async(output_, probabilities_, values.tile());
    end_turn();
    keys.release(scored);
    const Tile factor = softmax_step(step, masks, plan_.tiling.keys);
    values.release(summed);
    probabilities_ = cast<T>(scores_);
    softmax_.rescale(output_, factor);
  }

  /// The keys from `columns` on are known to be hidden.
  Tile softmax_step(const Value<i32>& step, bool masks, int columns) {
    const Value<i32> first_key = step * plan_.tiling.keys;
    Tile scores = scoring_.apply(scores_, [&](const Value<i32>& row, const Value<i32>& column) {
      return ScorePosition{
          .batch = tile_.batch,
          .head = tile_.head,
          .query = row_ + row,
          .key = first_key + column,
          .position = row_ + row + diagonal(),
          .data = [this](const Coordinates<any_rank>& at) { return plan_.data(at); }};
    });
    if (masks) {
      const auto seen = plan_.problem.causal
                            ? scores.row_index() + (row_ + (diagonal() + 1))
                            : RegisterTile<i32>::filled(team_rows, 1, plan_.lengths.keys);
      scores = mask_columns(scores, seen - first_key, -infinity);
    }
    if (columns < scores.columns()) {
      scores = scores.with_columns(columns,
                                   Tile::filled(team_rows, scores.columns() - columns, -infinity));
    }
    return softmax_.update(scores, scores_);
  }

  void store(Scope& s, const Tile& total) const {
    const Tile result = output_ * normaliser(total);
    const Staged& x = plan_.x;
    if (x.out.dtype() == dtype_of<T>) {
      copy(x.out.as<T, 4>().at(tile_.batch, tile_.head, row_, tile_.column), cast<T>(result),
           {.is_final = true});
    } else {
      copy(x.out.as<f32, 4>().at(tile_.batch, tile_.head, row_, tile_.column), result,
           {.is_final = true});
    }
    if (x.log_sum_exp) {
      s.if_(tile_.column == 0, [&] {
        copy(x.log_sum_exp->as<f32, 3>().broadcast(3, 1).at(tile_.batch, tile_.head, row_, 0),
             scoring_.log_sum_exp(softmax_.running_max(), total));
      });
    }
  }

  const Plan& plan_;
  const Pipeline<T>& pipeline_;
  QueryTile tile_;
  Value<i32> row_;
  Scoring scoring_;
  OnlineSoftmax softmax_;
  Accumulator<f32> scores_;
  Var<RegisterTile<T>> probabilities_;  ///< narrowed at once, or the compiler keeps them in f32 too
  Accumulator<f32> output_;
};

}  // namespace

template <class T>
void prefill(Scope& s, const Plan& plan) {
  const In<T, 4> q = plan.x.q.as<T, 4>();
  const In<T, 4> k = plan.x.k.as<T, 4>();
  const In<T, 4> v = plan.x.v.as<T, 4>();
  const Shape& shape = plan.shape;
  const AttentionTiling& tiling = plan.tiling;
  const QuerySchedule schedule{s, plan};
  const Pipeline<T> pipeline{
      .queries = {s, RingOptions{.depth = tiling.query_stages, .name = "queries"},
                  TileSpec<T>{team_rows * tiling.teams, shape.width()}},
      .keys = {s, RingOptions{.depth = tiling.stages, .name = "keys"},
               TileSpec<T>{tiling.keys, shape.width()}.multicast()},
      .values = {s, RingOptions{.depth = tiling.stages, .name = "values"},
                 TileSpec<T>{tiling.keys, shape.slice_width()}.multicast()}};
  s.wait_for_previous_kernel();
  s.release_next_kernel();

  const auto load = [&] {
    schedule.for_each([&](const QueryTile& tile) {
      const Value<i32> key_head = tile.head / shape.group();
      pipeline.queries.load(q.at(tile.batch, tile.head, tile.row, 0));
      for (const auto done : s.range(tile.steps)) {
        const Value<i32> key = (tile.steps - 1 - done) * tiling.keys;
        pipeline.keys.load(k.at(tile.batch, key_head, key, 0));
        pipeline.values.load(v.at(tile.batch, key_head, key, tile.column));
      }
    });
  };
  const auto compute = [&] {
    schedule.for_each([&](const QueryTile& tile) { TeamPass<T>{plan, pipeline, tile}.run(s); });
  };
  const bool by_tma = loads_by_tma(s.target(), plan.problem);
  roles(s, producer(load).with_warps(by_tma ? 1 : 4).with_registers(by_tma ? 24 : 56),
        consumers(tiling.teams, compute));
}

template void prefill<bf16>(Scope&, const Plan&);
template void prefill<f16>(Scope&, const Plan&);

}  // namespace cubist::attend
