// Safe softmax; and the norms by two passes over rows that are scaled by a power of two, so that no
// square overflows or vanishes.
module;
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <vector>

module cubist.kernels.memory;

import :partials;
import :statistics;

namespace cubist::memory {
namespace {

constexpr f32 lowest = std::numeric_limits<f32>::lowest();
constexpr f32 least_normal = std::numeric_limits<f32>::min();
constexpr i32 bits_of_one = 0x3f800000;

Floats constant(f32 number) {
  return Floats::filled(1, 1, number);
}

/// `term` of all of a thread's elements, combined.
Floats own_total(const RowPart& part, RowPart::Term term,
                 Floats (*combine)(const Floats&, const Floats&)) {
  std::vector<Floats> totals;
  totals.reserve(part.batches.size());
  for (const auto& [window, read] : part.batches) {
    totals.push_back(by_pairs<Floats>(window.slices(term(read(), window)), combine));
  }
  return by_pairs<Floats>(totals, combine);
}

/// Its statistics are the row's max, and the sum of exp(x - max). Parts merge as in online softmax.
class Softmax final : public Normaliser {
 public:
  explicit Softmax(const Options& options) : is_precise_(options.results == DType::f32) {}

  [[nodiscard]] f64 padding() const override { return -infinity; }
  [[nodiscard]] Partial identity() const override { return {{constant(lowest), constant(0)}}; }

  /// The max is finite even for a part that is all -infinity, which then counts for nothing.
  [[nodiscard]] Partial statistics(const RowPart& part) const override {
    const Floats largest = max(part.max_of([](const Floats& x, const auto&) { return x; }), lowest);
    return {
        {largest, part.sum_of([&](const Floats& x, const auto&) { return power(x - largest); })}};
  }

  [[nodiscard]] Partial merged(const Partial& parts) const override {
    const Floats largest = row_max(parts.get(0));
    return {{largest, row_sum(parts.get(1) * power(parts.get(0) - largest))}};
  }

  [[nodiscard]] Floats normalised(const Floats& x, const Partial& row) const override {
    const Floats sum = row.get(1);
    return power(x - row.get(0)) * (is_precise_ ? reciprocal(sum) : fast::reciprocal(sum));
  }

 private:
  [[nodiscard]] Floats power(const Floats& x) const { return is_precise_ ? exp(x) : fast::exp(x); }

  bool is_precise_;
};

/// The first two statistics of both norms: a scale, and a sum of squares after that scaling.
class ScaledNorm : public Normaliser {
 public:
  explicit ScaledNorm(const Options& options) : options_(options) {}

  [[nodiscard]] f64 padding() const override { return 0; }

 protected:
  enum Statistic : u8 { scale_at, squares_at, count_at, mean_at, rest_at };

  [[nodiscard]] const Options& options() const { return options_; }

  /// Brings the greater of the part's magnitude and the root of eps near 1. f32 holds the squares
  /// of any f16 as they are.
  [[nodiscard]] Floats scale_for(const RowPart& part) const {
    constexpr i32 exponent = 0x7f800000;
    constexpr i32 one_step = 0x00800000;
    if (options_.elements == DType::f16) {
      return Floats::filled(part.batches.front().window.has_column().rows(), 1, 1);
    }
    const Floats magnitude = part.max_of([](const Floats& x, const auto&) { return abs(x); });
    const Value<i32> root_of_eps =
        select(options_.eps > 0, (bit_cast<i32>(options_.eps) >> 1) + bits_of_one / 2, one_step);
    const RegisterTile<i32> bits = min(
        max(bit_cast<i32>(magnitude) & exponent, root_of_eps & exponent), exponent - 2 * one_step);
    return bit_cast<f32>(2 * bits_of_one - bits);
  }

  /// What takes a part's numbers from its `own` scale to the row's, which is no larger.
  static Floats ratio_of(const Floats& scale, const Floats& own) {
    return bit_cast<f32>(max(bit_cast<i32>(scale) - bit_cast<i32>(own) + bits_of_one, 0));
  }

  /// Finite even for no spread and no eps, so that such a row becomes zeros.
  [[nodiscard]] Floats inverse_deviation(const Partial& row) const {
    const Floats eps = max(options_.eps * row.get(scale_at) * row.get(scale_at), least_normal);
    return rsqrt(fma(row.get(squares_at), 1 / options_.length, eps));
  }

 private:
  Options options_;
};

class RmsNorm final : public ScaledNorm {
 public:
  using ScaledNorm::ScaledNorm;

  [[nodiscard]] Partial identity() const override {
    return {{constant(1 / least_normal), constant(0)}};
  }

  [[nodiscard]] Partial statistics(const RowPart& part) const override {
    const Floats scale = scale_for(part);
    return {{scale,
             part.sum_of([&](const Floats& x, const auto&) { return (x * scale) * (x * scale); })}};
  }

  [[nodiscard]] Partial merged(const Partial& parts) const override {
    const Floats scale = row_min(parts.get(scale_at));
    const Floats ratio = ratio_of(scale, parts.get(scale_at));
    return {{scale, row_sum(parts.get(squares_at) * ratio * ratio)}};
  }

  [[nodiscard]] Floats normalised(const Floats& x, const Partial& row) const override {
    return x * row.get(scale_at) * inverse_deviation(row);
  }
};

/// The corrected two-pass algorithm: squared deviations from a first estimate of the mean, which
/// the sum of those deviations then corrects. The mean's rounding is kept as a rest, since the
/// spread of f32 elements may lie in its last digit.
class LayerNorm final : public ScaledNorm {
 public:
  using ScaledNorm::ScaledNorm;

  [[nodiscard]] int spare_registers() const override { return 32; }

  [[nodiscard]] Partial identity() const override {
    return {{constant(1 / least_normal), constant(0), constant(0), constant(0), constant(0)}};
  }

  [[nodiscard]] Partial statistics(const RowPart& part) const override {
    const Floats scale = scale_for(part);
    const Floats count = Floats::filled(scale.rows(), 1, part.count);
    const Floats estimate =
        quotient(part.sum_of([&](const Floats& x, const auto&) { return x * scale; }), count);
    const auto deviations = [&](const Floats& x, const RowWindow& window) {
      return select(window.has_column(), fma(x, scale, -estimate), 0);
    };
    const Floats squares = part.sum_of([&](const Floats& x, const RowWindow& window) {
      const Floats deviation = deviations(x, window);
      return deviation * deviation;
    });
    // A sum of bf16 that lie close together is exact, so their estimate needs no correction.
    if (options().elements == DType::bf16) {
      return {{scale, squares, count, estimate, Floats::filled(scale.rows(), 1, 0)}};
    }
    return corrected(scale, count, estimate, part.sum_of(deviations), squares);
  }

  /// The same, with each part's mean for an element. Measured from the greatest of them, equal
  /// means give exactly their own.
  [[nodiscard]] Partial merged(const Partial& parts) const override {
    const Floats scale = row_min(parts.get(scale_at));
    const Floats ratio = ratio_of(scale, parts.get(scale_at));
    const Floats counts = parts.get(count_at);
    const Floats means = parts.get(mean_at) * ratio;
    const Floats count = Floats::filled(scale.rows(), 1, options().length);
    const Floats top = row_max(select(counts > 0, means, lowest));
    const Floats estimate = top + quotient(row_sum(counts * (means - top)), count);
    const Floats deviations = fma(parts.get(rest_at), ratio, means - estimate);
    const Floats drifts = counts * deviations;
    const Floats squares = row_sum(fma(drifts, deviations, parts.get(squares_at) * ratio * ratio));
    return corrected(scale, count, estimate, row_sum(drifts), squares);
  }

  [[nodiscard]] Floats normalised(const Floats& x, const Partial& row) const override {
    const Floats factor = inverse_deviation(row);
    return fma(fma(x, row.get(scale_at), -row.get(mean_at)), factor, -row.get(rest_at) * factor);
  }

 private:
  /// Exact wherever f32 holds it, by one step of Newton's method; and 0 for a count of 0.
  static Floats quotient(const Floats& sum, const Floats& count) {
    const Floats inverse = fast::reciprocal(max(count, 1));
    const Floats first = sum * inverse;
    return fma(fma(-first, count, sum), inverse, first);
  }

  /// `drift` is the sum of the deviations from `estimate`, and `squares` that of their squares.
  static Partial corrected(const Floats& scale, const Floats& count, const Floats& estimate,
                           const Floats& drift, const Floats& squares) {
    const Floats move = quotient(drift, count);
    const Floats mean = estimate + move;
    const Floats spread = fma(-move, fma(-move, count, drift), fma(-move, drift, squares));
    return {{scale, max(spread, 0), count, mean, (estimate - mean) + move}};
  }
};

}  // namespace

Floats RowPart::sum_of(Term term) const {
  return row_sum(own_total(*this, term, [](const Floats& a, const Floats& b) { return a + b; }));
}

Floats RowPart::max_of(Term term) const {
  return row_max(
      own_total(*this, term, [](const Floats& a, const Floats& b) { return max(a, b); }));
}

std::unique_ptr<Normaliser> Normaliser::of(library::rowwise::Kind kind, const Options& options) {
  if (kind == library::rowwise::Kind::softmax) {
    return std::make_unique<Softmax>(options);
  }
  if (kind == library::rowwise::Kind::layer_norm) {
    return std::make_unique<LayerNorm>(options);
  }
  return std::make_unique<RmsNorm>(options);
}

}  // namespace cubist::memory
