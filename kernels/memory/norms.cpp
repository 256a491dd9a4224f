module;
#include <cstddef>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <vector>

module cubist.kernels.memory;

import :crew;
import :norms;

namespace cubist::memory {
namespace {

constexpr f32 lowest = std::numeric_limits<f32>::lowest();
constexpr f32 least_normal = std::numeric_limits<f32>::min();
constexpr i32 bits_of_one = 0x3f800000;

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

Floats finish_softmax(const Share& share, const State& row, f32 /*length*/) {
  const Floats whole = floats_of(row);
  const Value<f32> inverse = share.precise ? reciprocal(whole[1]) : fast::reciprocal(whole[1]);
  if (!share.summarised) {
    return each(share.values,
                [&](const Value<f32>& x, int) { return exp_for(share, x - whole[0]) * inverse; });
  }
  const Value<f32> scale = exp_for(share, peak_of(share) - whole[0]) * inverse;
  return each(exponentials(share), [&](const Value<f32>& x, int) { return x * scale; });
}

// ---- What both norms share ----

/// `x` in the share's unit, less `origin`.
Value<f32> measured(const Share& share, const Value<f32>& x, const Value<f32>& origin) {
  return share.unit ? fma(x, *share.unit, -origin) : x - origin;
}

Value<f32> in_units(const Share& share, const Value<f32>& x) {
  return share.unit ? x * *share.unit : x;
}

/// Finite even for no spread and no eps, so that such a row becomes zeros.
Value<f32> inverse_spread(const Share& share, const Value<f32>& squares, f32 length) {
  const Value<f32> eps = max(in_units(share, in_units(share, share.eps)), least_normal);
  return rsqrt(fma(squares, 1 / length, eps));
}

// ---- Layer norm: the count, the mean, and the sum of squared deviations. For f32 elements, whose
// spread may be as small as the mean's last digit, also what the mean's rounding left out. ----

/// Works from one of its own elements, so that a row far from zero loses no digits.
State summarise_layer(const Share& share, bool keeps_rest) {
  const Floats& x = share.values;
  const auto from = [&](const Value<f32>& origin) {
    return each(x, [&](const Value<f32>& value, int i) {
      return select(share.inside[i], measured(share, value, origin), 0);
    });
  };
  const Value<f32> pivot = in_units(share, x.front());  // padding only follows the elements
  const Value<f32> count =
      total(each(x, [&](const auto&, int i) { return cast<f32>(share.inside[i]); }));
  const Value<f32> offsets = total(from(pivot));
  const Value<f32> each_share = fast::reciprocal(max(count, 1));
  const Value<f32> mean = fma(offsets, each_share, pivot);
  const Value<f32> squares = total_of_squares(from(mean));
  if (!keeps_rest) {
    return State::of(Floats{count, mean, squares});
  }
  const Value<f32> rest = fma(offsets, each_share, pivot - mean);
  return State::of(Floats{count, mean, fma(-rest * count, rest, squares), rest});
}

/// Chan's formula.
State merge_layer(const State& first, const State& second) {
  const Floats a = floats_of(first);
  const Floats b = floats_of(second);
  const bool keeps_rest = a.size() > 3;
  const Value<f32> count = a[0] + b[0];
  const Value<f32> weight = select(a[0] == 0, 1.0F, b[0] * fast::reciprocal(count));
  const Value<f32> gap = keeps_rest ? (b[1] - a[1]) + (b[3] - a[3]) : b[1] - a[1];
  const Value<f32> step = gap * weight;
  const Value<f32> squares = fma(step * a[0], gap, a[2] + b[2]);
  if (!keeps_rest) {
    return State::of(Floats{count, a[1] + step, squares});
  }
  const Value<f32> move = step + a[3];
  const Value<f32> mean = a[1] + move;
  return select(a[0] == 0, second, State::of(Floats{count, mean, squares, (a[1] - mean) + move}));
}

Floats finish_layer(const Share& share, const State& row, f32 length) {
  const Floats whole = floats_of(row);
  const Value<f32> scale = inverse_spread(share, whole[2], length);
  return each(share.values, [&](const Value<f32>& x, int) {
    const Value<f32> deviation = measured(share, x, whole[1]);
    return whole.size() > 3 ? fma(deviation, scale, -whole[3] * scale) : deviation * scale;
  });
}

// ---- RMS norm: the sum of squares ----

State summarise_rms(const Share& share) {
  return State::of(total_of_squares(
      each(share.values, [&](const Value<f32>& x, int) { return in_units(share, x); })));
}

State merge_rms(const State& a, const State& b) {
  return State::of(floats_of(a)[0] + floats_of(b)[0]);
}

Floats finish_rms(const Share& share, const State& row, f32 length) {
  const Value<f32> scale = inverse_spread(share, floats_of(row)[0], length);
  return each(share.values, [&](const Value<f32>& x, int) { return in_units(share, x) * scale; });
}

// ---- Summaries that end with their own unit ----

/// Without its unit, in one that is no larger.
State restated(const State& summary, const std::vector<int>& degrees, const Value<f32>& unit) {
  Floats words = floats_of(summary);
  const Value<f32> ratio =
      bit_cast<f32>(max(bit_cast<i32>(unit) - bit_cast<i32>(words.back()) + bits_of_one, 0));
  words.pop_back();
  return State::of(each(words, [&](const Value<f32>& word, int i) {
    if (degrees[i] == 0) {
      return word;
    }
    return degrees[i] == 1 ? word * ratio : word * ratio * ratio;
  }));
}

State with_unit(const State& summary, const Value<f32>& unit) {
  return State::joined(std::vector{summary, State::of(unit)});
}

Share measured_in(const Share& share, const Value<f32>& unit) {
  Share scaled = share;
  scaled.unit.emplace(unit);
  return scaled;
}

}  // namespace

Norm softmax_norm() {
  return {"softmax", -infinity, {lowest, 0}, summarise_softmax, merge_softmax, finish_softmax};
}

// f32 holds the squares of any f16, which therefore need no unit.

Norm layer_norm(DType elements) {
  const bool keeps_rest = elements == DType::f32;
  const std::vector degrees = keeps_rest ? std::vector{0, 1, 2, 1} : std::vector{0, 1, 2};
  return {"layer_norm",
          0,
          std::vector<f32>(degrees.size()),
          [keeps_rest](const Share& share) { return summarise_layer(share, keeps_rest); },
          merge_layer,
          finish_layer,
          elements == DType::f16 ? std::vector<int>{} : degrees};
}

Norm rms_norm(DType elements) {
  return {"rms_norm",
          0,
          {0},
          summarise_rms,
          merge_rms,
          finish_rms,
          elements == DType::f16 ? std::vector<int>{} : std::vector{2}};
}

Value<f32> magnitude_of(const Share& share) {
  return by_pairs(each(share.values, [](const Value<f32>& x, int) { return abs(x); }),
                  [](const auto& a, const auto& b) { return max(a, b); });
}

Value<f32> unit_for(const Value<f32>& magnitude, const Value<f32>& eps) {
  constexpr i32 exponent = 0x7f800000;
  constexpr i32 one_step = 0x00800000;
  const Value<i32> root_of_eps =
      select(eps > 0, (bit_cast<i32>(eps) >> 1) + bits_of_one / 2, one_step);
  const Value<i32> level = min(max(bit_cast<i32>(magnitude) & exponent, root_of_eps & exponent),
                               exponent - 2 * one_step);
  return bit_cast<f32>(2 * bits_of_one - level);
}

Norm with_own_units(const Norm& norm) {
  if (norm.degrees.empty()) {
    return norm;
  }
  Norm own = norm;
  own.degrees.clear();
  own.of_nothing.push_back(1 / least_normal);
  own.summarise = [norm](const Share& share) {
    const Value<f32> unit = unit_for(magnitude_of(share), share.eps);
    return with_unit(norm.summarise(measured_in(share, unit)), unit);
  };
  own.merge = [norm](const State& a, const State& b) {
    const Value<f32> unit = min(floats_of(a).back(), floats_of(b).back());
    return with_unit(norm.merge(restated(a, norm.degrees, unit), restated(b, norm.degrees, unit)),
                     unit);
  };
  own.finish = [norm](const Share& share, const State& row, f32 length) {
    const State summary{{row.words.begin(), row.words.end() - 1}};
    return norm.finish(measured_in(share, floats_of(row).back()), summary, length);
  };
  return own;
}

}  // namespace cubist::memory
