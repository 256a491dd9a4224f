module;
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <numbers>
#include <numeric>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.reference;

import cubist.runtime;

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

/// One wgmma on fp8, as docs/evidence.md records it. The old sum and the exact products are each
/// cut to 13 bits below the largest exponent among them, and their sum to 13 bits below its own. A
/// subnormal factor has the exponent of `least_normal`.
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

/// One row of the result. Rows are numbered through all batches.
struct Row {
  i64 index = 0;
  std::vector<f64> exact;
  std::vector<f64> slack;  ///< how far f32 arithmetic may stray from each element
};

class Product {
 public:
  Product(const TensorView& a, const TensorView& b, const Epilogue& epilogue)
      : extents_(product_extents(a, b)),
        m_(a.extent(-2)),
        n_(b.extent(-1)),
        k_(a.extent(-1)),
        a_(a.broadcast_to(with_matrix(m_, k_))),
        b_(b.broadcast_to(with_matrix(k_, n_))),
        epilogue_(epilogue) {
    if (epilogue.beta != 0 && !epilogue.c) {
      throw InputError("beta is not 0, and there is no c");
    }
  }

  [[nodiscard]] const Extents& extents() const { return extents_; }

  /// Adds each element's `wgmma_drift` to its slack, which takes many times as long as the product.
  void allow_for_drift() { allows_for_drift_ = true; }

  /// `indices` ascend. Rows of one batch go in blocks that fit the cache and share a pass over b.
  void compute(std::span<const i64> indices, const std::function<void(const Row&)>& visit) const {
    const i64 most = std::clamp<i64>((1 << 18) / (k_ + 1), 1, 64);
    while (!indices.empty()) {
      const auto batch_end = std::ranges::lower_bound(indices, (indices.front() / m_ + 1) * m_);
      const i64 count = std::min(most, batch_end - indices.begin());
      for (Row& row : multiply(indices.first(count))) {
        finish(row);
        visit(row);
      }
      indices = indices.subspan(count);
    }
  }

 private:
  [[nodiscard]] Extents with_matrix(i64 rows, i64 columns) const {
    Extents extents = extents_;
    extents[extents.size() - 2] = rows;
    extents[extents.size() - 1] = columns;
    return extents;
  }

  /// Rounding errors add up like a random walk, scaled by the sum of the terms' magnitudes, which
  /// the norms bound. Tensor cores also truncate after each step of 8 or more terms, which drifts.
  [[nodiscard]] f64 accumulation_slack(f64 sum, f64 norms) const {
    const auto terms = static_cast<f64>(k_);
    // For fp8 they keep 13 bits of each step's largest term.
    const f64 dropped = is_fp8(a_.dtype()) ? 0x1p-8 * norms / std::sqrt(terms + 1) : 0;
    return f32_ulp * ((std::sqrt(terms) + 8) * norms + terms / 8 * std::abs(sum)) + dropped;
  }

  [[nodiscard]] std::vector<Row> multiply(std::span<const i64> indices) const {
    std::vector<Row> rows(indices.size());
    std::vector<std::vector<f64>> left(rows.size());
    std::vector<f64> left_norms(rows.size());
    for (std::size_t i = 0; i < rows.size(); ++i) {
      rows[i] = {.index = indices[i], .exact = std::vector<f64>(n_), .slack = std::vector<f64>(n_)};
      decode_row(select_flat(a_, 1, indices[i]), left[i]);
      left_norms[i] = std::sqrt(dot(left[i], left[i]));
    }
    const TensorView matrix = select_flat(b_, 2, indices.front() / m_);
    std::vector<f64> right;
    for (i64 column = 0; column < n_; ++column) {
      decode_row(matrix.select(1, column), right);
      const f64 right_norm = std::sqrt(dot(right, right));
      for (std::size_t i = 0; i < rows.size(); ++i) {
        const f64 sum = dot(left[i], right);
        rows[i].exact[column] = sum;
        rows[i].slack[column] = accumulation_slack(sum, left_norms[i] * right_norm);
        if (allows_for_drift_ && std::isfinite(sum)) {
          rows[i].slack[column] += wgmma_drift(left[i], right, sum, a_.dtype());
        }
      }
    }
    return rows;
  }

  [[nodiscard]] std::vector<f64> addend(const std::optional<TensorView>& tensor, i64 row) const {
    std::vector<f64> values(n_);
    if (tensor) {
      decode_row(select_flat(tensor->broadcast_to(extents_), 1, row), values);
    }
    return values;
  }

  void finish(Row& row) const {
    constexpr f64 steepest_activation = 1.13;
    const std::vector<f64> c = addend(epilogue_.beta == 0 ? std::nullopt : epilogue_.c, row.index);
    const std::vector<f64> bias = addend(epilogue_.bias, row.index);
    for (i64 column = 0; column < n_; ++column) {
      const f64 product = epilogue_.alpha * row.exact[column];
      const f64 scaled_c = epilogue_.beta * c[column];
      const f64 magnitude = std::abs(product) + std::abs(scaled_c) + std::abs(bias[column]);
      row.exact[column] = epilogue_.activation(product + scaled_c + bias[column]);
      row.slack[column] = steepest_activation * std::abs(epilogue_.alpha) * row.slack[column] +
                          8 * f32_ulp * magnitude;
    }
  }

  Extents extents_;
  i64 m_;
  i64 n_;
  i64 k_;
  TensorView a_;
  TensorView b_;
  Epilogue epilogue_;
  bool allows_for_drift_ = false;
};

i64 row_count(const TensorView& result) {
  return result.size() == 0 ? 0 : result.size() / result.extent(-1);
}

/// One row from each of `count` equal stretches: a fixed step would always hit one place in a tile.
std::vector<i64> spread_rows(i64 rows, i64 count) {
  std::vector<i64> indices(count);
  std::minstd_rand engine(static_cast<u32>(rows));
  i64 start = 0;
  for (i64 i = 0; i < count; ++i) {
    const i64 length = (rows - start) / (count - i);
    indices[i] = start + static_cast<i64>(engine() % length);
    start += length;
  }
  if (count != 0) {
    indices.front() = 0;
    indices.back() = rows - 1;
  }
  return indices;
}

}  // namespace

f64 linear(f64 x) {
  return x;
}

f64 relu(f64 x) {
  return x < 0 ? 0 : x;
}

f64 gelu(f64 x) {
  return std::max(x, std::numeric_limits<f64>::lowest()) / 2 * std::erfc(-x / std::numbers::sqrt2);
}

f64 silu(f64 x) {
  return std::max(x, std::numeric_limits<f64>::lowest()) / (1 + std::exp(-x));
}

Tensor matmul(const TensorView& a, const TensorView& b, const Epilogue& epilogue) {
  const Product product(a, b, epilogue);
  Tensor out = Device::simulator().allocate(DType::f64, product.extents());
  product.compute(spread_rows(row_count(out), row_count(out)), [&](const Row& row) {
    std::ranges::copy(row.exact, static_cast<f64*>(out.data()) + row.index * out.extent(-1));
  });
  return out;
}

Comparison check_matmul(const TensorView& a, const TensorView& b, const TensorView& out,
                        const Epilogue& epilogue, i64 budget) {
  Product product(a, b, epilogue);
  if (out.extents() != product.extents()) {
    throw InputError(detail::concat(out.describe(), " is not the product of ", a.describe(),
                                    " and ", b.describe()));
  }
  // Finishing and comparing an element costs about as much as this many multiply-adds.
  constexpr i64 least_terms = 64;
  const i64 row_cost = std::max<i64>(out.extent(-1), 1) * std::max(a.extent(-1), least_terms);
  const i64 count = std::min(row_count(out), std::max<i64>(budget / row_cost, 8));

  const auto compare = [&] {
    Comparison comparison(out.dtype(), out.size());
    std::vector<f64> found;
    product.compute(spread_rows(row_count(out), count), [&](const Row& row) {
      decode_row(select_flat(out, 1, row.index), found);
      for (i64 column = 0; column < std::ssize(found); ++column) {
        comparison.add(row.index, column, found[column], row.exact[column], row.slack[column]);
      }
    });
    return comparison;
  };
  Comparison comparison = compare();
  if (comparison.passed() || !is_fp8(a.dtype()) || !is_fp8(b.dtype())) {
    return comparison;
  }
  product.allow_for_drift();
  return compare();
}

}  // namespace cubist::reference
