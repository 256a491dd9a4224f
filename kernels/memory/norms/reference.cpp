module;
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

module cubist.reference.memory;

namespace cubist::reference {
namespace {

using Row = std::span<const f64>;

constexpr f64 ulp = std::numeric_limits<f32>::epsilon();
constexpr f64 least = std::numeric_limits<f32>::denorm_min();
constexpr f64 least_normal = std::numeric_limits<f32>::min();

Exact by_rows(const TensorView& x, const auto& add_row) {
  const std::vector<f64> values = values_of(x);
  i64 rows = 1;
  for (int axis = 0; axis < x.rank() - 1; ++axis) {
    rows *= x.extent(axis);
  }
  Exact exact;
  for (i64 row = 0; row < rows; ++row) {
    add_row(Row{values}.subspan(row * x.extent(-1), x.extent(-1)), exact);
  }
  return exact;
}

f64 total(Row row, const auto& term) {
  return std::accumulate(row.begin(), row.end(), 0.0,
                         [&](f64 sum, f64 x) { return sum + term(x); });
}

Exact normalise(const TensorView& x, const Affine& affine, bool centres) {
  const i64 length = x.extent(-1);
  const auto weight = affine.weight ? values_of(*affine.weight) : std::vector(length, 1.0);
  const auto bias = affine.bias ? values_of(*affine.bias) : std::vector(length, 0.0);
  return by_rows(x, [&](Row row, Exact& exact) {
    const auto count = static_cast<f64>(length);
    const f64 mean = centres ? total(row, [](f64 v) { return v; }) / count : 0;
    const f64 variance = total(row, [&](f64 v) { return (v - mean) * (v - mean); }) / count;
    const f64 scale = variance + affine.eps == 0 ? 0 : 1 / std::sqrt(variance + affine.eps);
    // A mean in f32 is off by its last digits, which may be a fair part of the row's spread.
    const f64 of_mean = centres ? ulp * (4 + 2 * std::abs(mean) * scale) : 0;
    for (i64 i = 0; i < length; ++i) {
      const f64 normal = (row[i] - mean) * scale;
      const f64 stray = 8 * ulp * std::abs(normal) + of_mean * (1 + std::abs(normal)) + least;
      exact.values.push_back(normal * weight[i] + bias[i]);
      exact.slack.push_back(stray * std::abs(weight[i]) + ulp * std::abs(bias[i]));
    }
  });
}

}  // namespace

Exact softmax(const TensorView& x) {
  return by_rows(x, [](Row row, Exact& exact) {
    const f64 peak = row.empty() ? 0 : std::ranges::max(row);
    const f64 whole = total(row, [&](f64 v) { return std::exp(v - peak); });
    for (const f64 v : row) {
      const f64 share = std::exp(v - peak) / whole;
      exact.values.push_back(share);
      exact.slack.push_back(share * ulp * (16 + 2 * (peak - v)) + least_normal);
    }
  });
}

Exact layer_norm(const TensorView& x, const Affine& affine) {
  return normalise(x, affine, true);
}

Exact rms_norm(const TensorView& x, const Affine& affine) {
  return normalise(x, affine, false);
}

Comparison compare(const TensorView& out, const Exact& exact) {
  const std::vector<f64> found = values_of(out);
  if (found.size() != exact.values.size()) {
    throw InputError(
        detail::concat(out.describe(), " does not hold ", exact.values.size(), " results"));
  }
  const i64 length = out.rank() == 0 ? 1 : out.extent(-1);
  Comparison comparison{out.dtype(), out.size()};
  for (i64 i = 0; i < out.size(); ++i) {
    comparison.add(i / length, i % length, found[i], exact.values[i], exact.slack[i]);
  }
  return comparison;
}

}  // namespace cubist::reference
