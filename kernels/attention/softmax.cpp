// From products to weights.
module;
#include <functional>
#include <limits>
#include <numbers>
#include <vector>

module cubist.kernels.attention;

import :parts;

namespace cubist::attend {
namespace {

/// Adds up the groups of `width` columns.
Tile fold_columns(const Tile& tile, int width) {
  Tile folded = tile.columns(0, width);
  for (int column = width; column < tile.columns(); column += width) {
    folded = folded + tile.columns(column, width);
  }
  return folded;
}

}  // namespace

Scoring::Scoring(const Plan& plan, const Value<f32>& scale)
    : score_(plan.score), scale_(scale), defers_scale_(plan.problem.defers_scale) {}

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

Value<f32> Scoring::unit() const {
  return defers_scale_ ? scale_ * std::numbers::log2e_v<f32> : Value<f32>{1};
}

// A finite first level gives hidden keys a weight of 0 with no special case.
OnlineSoftmax::OnlineSoftmax(int rows, const Value<f32>& unit, int slack)
    : unit_(unit),
      slack_(slack),
      level_(Tile::filled(rows, 1, std::numeric_limits<f32>::lowest()), "level"),
      totals_(Tile::filled(rows, 8, 0), "totals") {}

Tile OnlineSoftmax::absorb(const Tile& scores, Accumulator<f32>& weights) {
  const Tile top = row_max(scores);
  const Tile scaled = top * unit_;
  const Tile wanted = select(abs(scaled) < huge_level, scaled, top);
  const Tile old = level_.read();
  const Tile level = select(wanted - old > slack_, wanted, old);
  const Tile factor = fast::exp2(old - level);
  const Tile fresh = fast::exp2(fma(scores, select(abs(level) < huge_level, unit_, 1), -level));
  level_ = level;
  totals_ = fma(totals_, factor, fold_columns(fresh, totals_.read().columns()));
  weights = fresh;
  return factor;
}

void OnlineSoftmax::rescale(Accumulator<f32>& sum, const Tile& factor) const {
  Value<bool> changed = slack_ == 0;
  for (const Value<f32>& element : factor.elements(factor.layout())) {
    changed = changed | (element != 1);
  }
  Scope::current().if_(slack_ == 0 ? Value<bool>{true} : warp_any(changed), [&] { sum *= factor; });
}

}  // namespace cubist::attend
