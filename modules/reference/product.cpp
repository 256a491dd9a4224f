module;
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <mutex>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.reference.product;

import cubist.reference;

namespace cubist::reference {
namespace {

constexpr f64 f32_ulp = 0x1p-23;

/// Several partial sums let the compiler use vector instructions.
f64 dot(std::span<const f64> x, std::span<const f64> y) {
  std::array<f64, 8> sums{};
  std::size_t i = 0;
  for (; i + sums.size() <= x.size(); i += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) {
      sums[lane] += x[i + lane] * y[i + lane];
    }
  }
  for (; i < x.size(); ++i) {
    sums[0] += x[i] * y[i];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

bool is_fp8(DType dtype) {
  return dtype == DType::e4m3 || dtype == DType::e5m2;
}

/// The power of two at or below `|value|`; 0 for 0.
f64 leading_bit(f64 value) {
  return std::bit_cast<f64>(std::bit_cast<u64>(value) & u64{0x7FF} << 52);
}

/// One wgmma on fp8, as docs/explanation/evidence.md records it. The old sum and the exact products
/// are each cut to 13 bits below the largest exponent among them, and their sum to 13 bits below
/// its own. A subnormal factor has the exponent of `least_normal`.
f64 wgmma_step(f64 old, std::span<const f64> x, std::span<const f64> y, f64 least_normal) {
  constexpr f64 last_bit = 0x1p-13;
  const auto exponent = [&](f64 factor) {
    return factor == 0 ? 0 : std::max(leading_bit(factor), least_normal);
  };
  f64 top = leading_bit(old);
  for (std::size_t i = 0; i < x.size(); ++i) {
    top = std::max(top, exponent(x[i]) * exponent(y[i]));
  }
  if (top == 0) {
    return 0;
  }
  const f64 units = 1 / (top * last_bit);
  auto total = static_cast<i64>(old * units);
  for (std::size_t i = 0; i < x.size(); ++i) {
    total += static_cast<i64>(x[i] * y[i] * units);
  }
  const f64 sum = static_cast<f64>(total) / units;
  return sum == 0 ? 0 : sum - std::fmod(sum, leading_bit(sum) * last_bit);
}

/// How far wgmma takes the finite dot product `exact` of fp8 values, in a kernel that moves its sum
/// to f32 after every 128 or 256 terms. Every cut is toward zero, so terms of one sign drift.
f64 wgmma_drift(std::span<const f64> x, std::span<const f64> y, f64 exact, DType dtype) {
  constexpr std::size_t step = 32;
  const f64 least_normal = dtype == DType::e4m3 ? 0x1p-6 : 0x1p-14;
  f64 drift = 0;
  for (const std::size_t run : {128, 256}) {
    f64 promoted = 0;
    f64 partial = 0;
    for (std::size_t k = 0; k < x.size(); k += step) {
      if (k % run == 0) {
        promoted += std::exchange(partial, 0);
      }
      const std::size_t count = std::min(step, x.size() - k);
      partial = wgmma_step(partial, x.subspan(k, count), y.subspan(k, count), least_normal);
    }
    drift = std::max(drift, std::abs(promoted + partial - exact));
  }
  return drift;
}

/// An operand that is cut or rounded to tf32 changes by under 2^-10 of itself. What the terms lose
/// has a share that follows their sum, and a share that adds up like a random walk.
f64 tf32_slack(std::span<const f64> x, std::span<const f64> y, f64 exact) {
  f64 squares = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    squares += x[i] * y[i] * x[i] * y[i];
  }
  return 0x1p-9 * (std::abs(exact) + 3 * std::sqrt(squares));
}

Extents product_extents(const TensorView& a, const TensorView& b) {
  if (a.rank() < 2 || b.rank() < 2 || a.extent(-1) != b.extent(-2)) {
    throw InputError(detail::concat("cannot multiply ", a.describe(), " by ", b.describe()));
  }
  Extents extents;
  for (int axis = -std::max(a.rank(), b.rank()); axis < -2; ++axis) {
    const i64 left = -axis <= a.rank() ? a.extent(axis) : 1;
    const i64 right = -axis <= b.rank() ? b.extent(axis) : 1;
    extents.push_back(left == 1 ? right : left);
  }
  extents.push_back(a.extent(-2));
  extents.push_back(b.extent(-1));
  return extents;
}

TensorView over_batches(const TensorView& operand, Extents extents) {
  extents[extents.size() - 2] = operand.extent(-2);
  extents[extents.size() - 1] = operand.extent(-1);
  return operand.broadcast_to(extents);
}

}  // namespace

Product::Product(const TensorView& a, const TensorView& b)
    : extents_(product_extents(a, b)),
      a_(over_batches(a, extents_)),
      b_(over_batches(b, extents_)) {}

bool Product::keeps_columns() const {
  return (b_.extent(-2) + 4) * b_.extent(-1) <= i64{1} << 25;
}

f64 Product::terms() const {
  constexpr f64 drift = 16;
  constexpr f64 decoding = 8;
  return static_cast<f64>(a_.extent(-1)) *
         (1 + (is_fp8(multiplied_as_) ? drift : 0) + (multiplied_as_ == DType::tf32 ? 2 : 0) +
          (keeps_columns() ? 0 : decoding));
}

/// Rounding errors add up like a random walk, scaled by the sum of the terms' magnitudes, which the
/// norms bound. Tensor cores also truncate after each step of 8 or more terms, which drifts.
f64 Product::slack(const Column& left, const Column& right, f64 sum) const {
  if (is_integer(a_.dtype()) && is_integer(b_.dtype())) {
    return 0;
  }
  const auto terms = static_cast<f64>(left.values.size());
  const f64 norms = left.norm * right.norm;
  // For fp8 they keep 13 bits of each step's largest term.
  const f64 dropped = is_fp8(a_.dtype()) ? 0x1p-8 * norms / std::sqrt(terms + 1) : 0;
  const f64 summing = f32_ulp * ((std::sqrt(terms) + 8) * norms + terms / 8 * std::abs(sum));
  if (is_fp8(multiplied_as_) && std::isfinite(sum)) {
    return summing + dropped + wgmma_drift(left.values, right.values, sum, multiplied_as_);
  }
  return summing + dropped +
         (multiplied_as_ == DType::tf32 ? tf32_slack(left.values, right.values, sum) : 0);
}

std::vector<BoundedRow> Product::rows(std::span<const i64> indices) const {
  const auto decode = [](const TensorView& view, Column& column) {
    decode_row(view, column.values);
    column.norm = std::sqrt(dot(column.values, column.values));
  };
  const i64 n = b_.extent(-1);
  std::vector rows(indices.size(), BoundedRow{std::vector<f64>(n), std::vector<f64>(n)});
  std::vector<Column> left(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    decode(select_flat(a_, 1, indices[i]), left[i]);
  }
  const TensorView matrix = select_flat(b_, 2, indices.front() / a_.extent(-2));
  const std::scoped_lock lock{mutex_};
  const bool keeps = keeps_columns();
  const bool is_decoded = keeps && !columns_.empty() && columns_of_ == matrix.data();
  columns_.resize(keeps ? n : 1);
  columns_of_ = matrix.data();
  for (i64 j = 0; j < n; ++j) {
    Column& right = columns_[keeps ? j : 0];
    if (!is_decoded) {
      decode(matrix.select(1, j), right);
    }
    for (std::size_t i = 0; i < rows.size(); ++i) {
      rows[i].exact[j] = dot(left[i].values, right.values);
      rows[i].slack[j] = slack(left[i], right, rows[i].exact[j]);
    }
  }
  return rows;
}

BoundedRow Product::row(const Extents& at) const {
  return std::move(rows(std::array{row_number(extents_, at)}).front());
}

i64 row_number(const Extents& extents, const Extents& at) {
  i64 index = 0;
  for (int axis = 0; axis < at.size(); ++axis) {
    index = index * extents[axis] + at[axis];
  }
  return index;
}

std::vector<f64> broadcast_row(const TensorView& tensor, const Extents& extents, i64 index) {
  std::vector<f64> values;
  decode_row(select_flat(tensor.broadcast_to(extents), 1, index), values);
  return values;
}

f64 rounding_slack(f64 magnitude) {
  return 8 * f32_ulp * std::abs(magnitude);
}

void apply_epilogue(BoundedRow& row, const Extents& extents, i64 index, f64 alpha, f64 beta,
                    const std::optional<TensorView>& c, const std::optional<TensorView>& bias,
                    f64 (*activation)(f64)) {
  constexpr f64 steepest_activation = 1.13;
  const auto addend = [&](const std::optional<TensorView>& tensor) {
    return tensor ? broadcast_row(*tensor, extents, index) : std::vector<f64>(row.exact.size());
  };
  const std::vector<f64> c_row = addend(beta == 0 ? std::nullopt : c);
  const std::vector<f64> bias_row = addend(bias);
  for (std::size_t j = 0; j < row.exact.size(); ++j) {
    const f64 product = alpha * row.exact[j];
    const f64 scaled_c = beta * c_row[j];
    row.exact[j] = activation(product + scaled_c + bias_row[j]);
    row.slack[j] = steepest_activation * std::abs(alpha) * row.slack[j] +
                   rounding_slack(std::abs(product) + std::abs(scaled_c) + std::abs(bias_row[j]));
  }
}

}  // namespace cubist::reference
