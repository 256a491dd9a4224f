// Online softmax, in base 2, with lazy rescaling. Prefill and decode share it.
module;
#include <functional>
#include <numbers>
#include <optional>
#include <vector>

module cubist.kernels.attention:softmax;

import cubist.operation;
import :description;
import :plan;

namespace cubist::attend {

using Tile = RegisterTile<f32>;

/// From here on, rounding a scaled score moves its probability by a factor of 2 or more, and soon
/// to infinity. Such rows stay unscaled, which is exact and still picks the highest scores.
constexpr f32 huge_max = 0x1p24F;

/// Only so much of a score is turned from an exponent of e into one of 2. The rest stays as it is,
/// which keeps every finite score finite, and their order.
constexpr f32 most_converted = 0x1p100F;

/// Turns products of queries and keys into exponents of 2.
class Scoring {
 public:
  explicit Scoring(const Plan& plan);

  /// Applies whatever cannot wait for `deferred_scale`. `locate` takes a row and a column.
  [[nodiscard]] Tile apply(
      const Tile& products,
      FunctionRef<ScorePosition(const Value<i32>&, const Value<i32>&)> locate) const;

  /// What is left to multiply by: above 0, and at most 1.
  [[nodiscard]] Value<f32> deferred_scale() const;

  /// From a row's running max and sum, as `OnlineSoftmax` keeps them.
  template <class X>
  [[nodiscard]] X log_sum_exp(const X& running_max, const X& total) const {
    const X scaled =
        select(abs(running_max) < huge_max, running_max, running_max * deferred_scale());
    const X exponent = scaled + log2(total);
    const X converted = exponent * std::numbers::ln2_v<f32>;
    if (defers_scale_) {
      return converted;
    }
    constexpr f32 added = most_converted * (std::numbers::log2e_v<f32> - 1);
    return select(abs(exponent) <= most_converted + added, converted,
                  exponent - max(min(exponent, added), -added));
  }

 private:
  ScoreFunction score_;
  Value<f32> scale_;
  bool defers_scale_;
};

/// Softmax over keys that come a tile at a time. An unnormalised probability is 2 to the power of
/// its score less the row's running max, which lags the true one by up to `rescale_threshold`.
class OnlineSoftmax {
 public:
  OnlineSoftmax(int rows, const Value<f32>& scale, int rescale_threshold);

  /// Writes the probabilities of `scores`, and gives the factor for all earlier ones.
  Tile update(const Tile& scores, Accumulator<f32>& probabilities);

  void rescale(Accumulator<f32>& output, const Tile& factor) const;

  [[nodiscard]] Tile running_max() const { return running_max_.read(); }
  [[nodiscard]] Tile total() const { return row_sum(totals_); }

 private:
  Value<f32> scale_;
  int rescale_threshold_;
  Var<Tile> running_max_;
  Var<Tile> totals_;  ///< eight columns, so that no shuffle is needed until the end
};

/// One over a row's sum of probabilities, or 0 for a row that saw no key.
template <class X>
X normaliser(const X& total) {
  return select(total == 0, 0, fast::reciprocal(total));
}

}  // namespace cubist::attend
