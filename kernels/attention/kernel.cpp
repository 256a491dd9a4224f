// What must hold before either kernel runs: the tiling's rules, and agreement of dynamic extents.
module;
#include <functional>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.attention;

import :plan;

namespace cubist {
namespace {

using attend::Lengths;
using detail::concat;

void check_tiling(const AttentionProblem& problem, const AttentionTiling& tiling) {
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
  require(tiling.decodes || !(problem.lengths || problem.page_table),
          "only decode takes lengths and pages");
  require(!tiling.decodes || attend::Shape::of(problem).width() <= 256,
          "decode takes heads of at most 256");
}

/// A launch of a program with dynamic extents has not been through the operation's check.
void require_agreement(Scope& s, const attend::Staged& x) {
  const auto require_equal = [&](const UntypedTensor& a, const UntypedTensor& b, int axis) {
    s.require(a.extent(axis) == b.extent(axis),
              concat("extent ", axis, " of ", a.any().name, " is {}, but that of ", b.any().name,
                     " is {}"),
              a.extent(axis), b.extent(axis));
  };
  for (const int axis : {0, 2}) {
    require_equal(x.v, x.k, axis);
    require_equal(x.out, x.q, axis);
    if (x.log_sum_exp) {
      require_equal(*x.log_sum_exp, x.q, axis);
    }
  }
  require_equal(x.page_table ? *x.page_table : x.k, x.q, 0);
  if (x.lengths) {
    require_equal(*x.lengths, x.q, 0);
  }
}

void require_limits(Scope& s, const AttentionProblem& problem, const attend::Staged& x,
                    const Lengths& lengths) {
  const Size rows = lengths.batch * x.q.extent(1) * lengths.queries;
  const Size places = x.page_table ? x.page_table->extent(1) * (x.k.extent(2) + 32) : lengths.keys;
  s.require(max(rows, max(places, x.k.extent(0))) <= attend::most_positions,
            "attention takes at most 2^30 queries in all, and 2^30 keys");
  if (problem.k.view().size() > 0) {
    s.require((min(x.k.extent(0), x.k.extent(2)) >= 1) | (rows == 0),
              "k is empty, which needs a program that was expanded for an empty k");
  }
  s.require((lengths.keys - lengths.queries) % problem.diagonal_multiple == 0,
            "Sk - Sq is {}, but the kernel was expanded for a multiple of {}",
            lengths.keys - lengths.queries, problem.diagonal_multiple);
  for (int axis = 0; x.score_data && !problem.any_size && axis < x.score_data->rank(); ++axis) {
    if (const Size extent = x.score_data->extent(axis); !extent.known()) {
      s.require(extent != 1, "the kernel was not expanded to broadcast axis {} of score_data",
                axis);
    }
  }
}

}  // namespace

FastDivisor::Result attend::divide(const Value<i32>& dividend, const Size& divisor) {
  const Size positive = max(divisor, 1);
  if (positive.known()) {
    return {dividend / positive, dividend % positive};
  }
  return FastDivisor{positive}.divide(dividend);
}

Value<f32> attend::Plan::data(const Coordinates<any_rank>& at) const {
  if (!x.score_data) {
    refuse("the score function reads data, but the options have no score_data");
  }
  return read_score_data(*x.score_data, at, problem.any_size);
}

void library::Attention::kernel(Scope& s, const Problem& problem, const Config& tiling,
                                const attend::Staged& x) {
  check_tiling(problem, tiling);
  const Lengths lengths{.batch = x.q.extent(0),
                        .queries = x.q.extent(2),
                        .keys = x.k.extent(2) * (x.page_table ? x.page_table->extent(1) : 1)};
  require_agreement(s, x);
  require_limits(s, problem, x, lengths);

  bool reads_data = false;
  const auto watched = [&](const Value<f32>& score, const ScorePosition& at) {
    ScorePosition watching = at;
    watching.data = [&](const Coordinates<any_rank>& where) {
      reads_data = true;
      return at.data(where);
    };
    return (*problem.score.function)(score, watching);
  };
  const attend::Plan plan{.problem = problem,
                          .tiling = tiling,
                          .x = x,
                          .shape = attend::Shape::of(problem),
                          .lengths = lengths,
                          .score = problem.score.function ? watched : ScoreFunction{}};
  if (problem.q.dtype == DType::bf16) {
    (tiling.decodes ? attend::decode<bf16> : attend::prefill<bf16>)(s, plan);
  } else {
    (tiling.decodes ? attend::decode<f16> : attend::prefill<f16>)(s, plan);
  }
  if (problem.score_data && !reads_data) {
    throw InputError(
        "the options have score_data, but no score function reads it; give them a .score that "
        "calls at.data, such as score + at.data({at.query, at.key}) for an additive mask");
  }
}

}  // namespace cubist
