module;
#include <functional>
#include <limits>
#include <numbers>
#include <vector>

module cubist.kernels.attention;

import :plan;
import :softmax;

namespace cubist::attend {
namespace {

constexpr int folded_columns = 8;

/// Adds up the groups of eight columns, within each thread.
Tile fold_columns(const Tile& tile) {
  Tile folded = tile.columns(0, folded_columns);
  for (int column = folded_columns; column < tile.columns(); column += folded_columns) {
    folded = folded + tile.columns(column, folded_columns);
  }
  return folded;
}

}  // namespace

Scoring::Scoring(const Plan& plan)
    : score_(plan.score),
      scale_(plan.x.scale.as<f32>()),
      defers_scale_(plan.problem.defers_scale) {}

Tile Scoring::apply(const Tile& products,
                    FunctionRef<ScorePosition(const Value<i32>&, const Value<i32>&)> locate) const {
  if (defers_scale_) {
    return products;
  }
  Tile scores = products * scale_;
  if (score_) {
    scores =
        scores.map([&](const Value<f32>& score, const Value<i32>& row, const Value<i32>& column) {
          return score_(score, locate(row, column));
        });
  }
  return fma(clamp(scores, -most_converted, most_converted), std::numbers::log2e - 1, scores);
}

Value<f32> Scoring::deferred_scale() const {
  return defers_scale_ ? scale_ * std::numbers::log2e_v<f32> : Value<f32>{1};
}

// A finite first max gives hidden keys a probability of 0 with no special case.
OnlineSoftmax::OnlineSoftmax(int rows, const Value<f32>& scale, int rescale_threshold)
    : scale_(scale),
      rescale_threshold_(rescale_threshold),
      running_max_(Tile::filled(rows, 1, std::numeric_limits<f32>::lowest()), "running_max"),
      totals_(Tile::filled(rows, folded_columns, 0), "totals") {}

Tile OnlineSoftmax::update(const Tile& scores, Accumulator<f32>& probabilities) {
  const Tile top = row_max(scores);
  const Tile scaled = top * scale_;
  const Tile wanted = select(abs(scaled) < huge_max, scaled, top);
  const Tile old_max = running_max_.read();
  const Tile new_max = select(wanted - old_max > rescale_threshold_, wanted, old_max);
  const Tile factor = fast::exp2(old_max - new_max);
  const Tile fresh = fast::exp2(fma(scores, select(abs(new_max) < huge_max, scale_, 1), -new_max));
  running_max_ = new_max;
  totals_ = fma(totals_, factor, fold_columns(fresh));
  probabilities = fresh;
  return factor;
}

void OnlineSoftmax::rescale(Accumulator<f32>& output, const Tile& factor) const {
  const bool always = rescale_threshold_ == 0;
  Value<bool> changed = always;
  for (const Value<f32>& element : factor.elements(factor.layout())) {
    changed = changed | (element != 1);
  }
  Scope::current().if_(always ? Value<bool>{true} : warp_any(changed), [&] { output *= factor; });
}

}  // namespace cubist::attend
