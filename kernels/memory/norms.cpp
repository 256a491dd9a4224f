module;
#include <cstddef>
#include <functional>
#include <limits>
#include <span>
#include <vector>

module cubist.kernels.memory;

import :crew;
import :norms;

namespace cubist::memory {
namespace {

constexpr f32 lowest = std::numeric_limits<f32>::lowest();

Floats floats_of(const State& state) {
  return state.as(DType::f32).values<f32>();
}

Floats each(const Floats& values, FunctionRef<Value<f32>(const Value<f32>&, int)> function) {
  Floats results;
  for (int i = 0; i < std::ssize(values); ++i) {
    results.push_back(function(values[i], i));
  }
  return results;
}

Value<f32> by_pairs(std::span<const Value<f32>> values,
                    FunctionRef<Value<f32>(const Value<f32>&, const Value<f32>&)> combine) {
  if (values.size() == 1) {
    return values.front();
  }
  const Value<f32> first = by_pairs(values.first(values.size() / 2), combine);
  return combine(first, by_pairs(values.subspan(values.size() / 2), combine));
}

Value<f32> total(const Floats& values) {
  return by_pairs(values, std::plus{});
}

Value<f32> total_of_squares(const Floats& values) {
  constexpr std::size_t chain = 8;
  Floats sums;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (i % chain == 0) {
      sums.push_back(values[i] * values[i]);
    } else {
      sums.back() = fma(values[i], values[i], sums.back());
    }
  }
  return total(sums);
}

// ---- Softmax: the peak, and the sum of exp(x - peak) ----

/// Finite for a share that is all -infinity, which then counts for nothing.
Value<f32> peak_of(const Share& share) {
  return max(by_pairs(share.values, [](const auto& a, const auto& b) { return max(a, b); }),
             lowest);
}

Value<f32> exp_for(const Share& share, const Value<f32>& x) {
  return share.precise ? exp(x) : fast::exp(x);
}

/// The summary and the result both ask for these, and the simplifier computes them once.
Floats exponentials(const Share& share) {
  const Value<f32> peak = peak_of(share);
  return each(share.values, [&](const Value<f32>& x, int) { return exp_for(share, x - peak); });
}

State summarise_softmax(const Share& share) {
  return State::of(Floats{peak_of(share), total(exponentials(share))});
}

State merge_softmax(const State& first, const State& second) {
  const Floats a = floats_of(first);
  const Floats b = floats_of(second);
  const Value<f32> shrink = fast::exp(-abs(a[0] - b[0]));
  const Value<bool> a_leads = a[0] > b[0];
  return State::of(Floats{max(a[0], b[0]),
                          fma(select(a_leads, b[1], a[1]), shrink, select(a_leads, a[1], b[1]))});
}

Floats finish_softmax(const Share& share, const State& row, f32 /*length*/,
                      const Value<f32>& /*eps*/) {
  const Floats whole = floats_of(row);
  const Value<f32> inverse = share.precise ? reciprocal(whole[1]) : fast::reciprocal(whole[1]);
  if (!share.summarised) {
    return each(share.values,
                [&](const Value<f32>& x, int) { return exp_for(share, x - whole[0]) * inverse; });
  }
  const Value<f32> scale = exp_for(share, peak_of(share) - whole[0]) * inverse;
  return each(exponentials(share), [&](const Value<f32>& x, int) { return x * scale; });
}

// ---- Layer norm: the count, the mean, and the sum of squared deviations ----

/// Works from one of its own elements, so that a row far from zero loses no digits.
State summarise_layer(const Share& share) {
  const Floats& x = share.values;
  const Value<f32>& pivot = x.front();  // padding only follows the elements
  const Value<f32> count =
      total(each(x, [&](const auto&, int i) { return cast<f32>(share.inside[i]); }));
  const Floats offsets = each(
      x, [&](const Value<f32>& value, int i) { return select(share.inside[i], value - pivot, 0); });
  const Value<f32> mean = fma(total(offsets), fast::reciprocal(max(count, 1)), pivot);
  const Floats deviations = each(
      x, [&](const Value<f32>& value, int i) { return select(share.inside[i], value - mean, 0); });
  return State::of(Floats{count, mean, total_of_squares(deviations)});
}

/// Chan's formula.
State merge_layer(const State& first, const State& second) {
  const Floats a = floats_of(first);
  const Floats b = floats_of(second);
  const Value<f32> count = a[0] + b[0];
  const Value<f32> weight = select(a[0] == 0, 1.0F, b[0] * fast::reciprocal(count));
  const Value<f32> gap = b[1] - a[1];
  const Value<f32> step = gap * weight;
  return State::of(Floats{count, a[1] + step, fma(step * a[0], gap, a[2] + b[2])});
}

Floats finish_layer(const Share& share, const State& row, f32 length, const Value<f32>& eps) {
  const Floats whole = floats_of(row);
  const Value<f32> scale = rsqrt(fma(whole[2], 1 / length, eps));
  return each(share.values, [&](const Value<f32>& x, int) { return (x - whole[1]) * scale; });
}

// ---- RMS norm: the sum of squares ----

State summarise_rms(const Share& share) {
  return State::of(total_of_squares(share.values));
}

State merge_rms(const State& a, const State& b) {
  return State::of(floats_of(a)[0] + floats_of(b)[0]);
}

Floats finish_rms(const Share& share, const State& row, f32 length, const Value<f32>& eps) {
  const Value<f32> scale = rsqrt(fma(floats_of(row)[0], 1 / length, eps));
  return each(share.values, [&](const Value<f32>& x, int) { return x * scale; });
}

}  // namespace

const Norm& softmax_norm() {
  static const Norm norm{"softmax",         -infinity,     {lowest, 0},
                         summarise_softmax, merge_softmax, finish_softmax};
  return norm;
}

const Norm& layer_norm() {
  static const Norm norm{"layer_norm", 0, {0, 0, 0}, summarise_layer, merge_layer, finish_layer};
  return norm;
}

const Norm& rms_norm() {
  static const Norm norm{"rms_norm", 0, {0}, summarise_rms, merge_rms, finish_rms};
  return norm;
}

}  // namespace cubist::memory
