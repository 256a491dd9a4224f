// The fused epilogue in f64, with a bound on what f32 arithmetic adds to the sums' error.
module;
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <optional>
#include <vector>

module cubist.kernels.fused;

import cubist.reference;
import cubist.reference.product;

namespace cubist::fused {
namespace {

using reference::BoundedRow;
using reference::rounding_slack;

i64 width_of(const BoundedRow& row) {
  return std::ssize(row.exact);
}

BoundedRow after_swiglu(const BoundedRow& z) {
  const i64 width = width_of(z) / 2;
  BoundedRow out{std::vector<f64>(width), std::vector<f64>(width)};
  for (i64 j = 0; j < width; ++j) {
    const f64 gate = reference::silu(z.exact[j]);
    const f64 up = z.exact[j + width];
    out.exact[j] = gate * up;
    out.slack[j] = z.slack[j] * (std::abs(up) + z.slack[j + width]) +
                   z.slack[j + width] * std::abs(gate) + rounding_slack(gate * up);
  }
  return out;
}

/// The function's slope is unknown, so it is also evaluated at each corner of its arguments' slack.
BoundedRow after_users(const Epilogue<>& epilogue, const BoundedRow& z,
                       const std::vector<std::vector<f64>>& inputs) {
  const int halves = epilogue.halves();
  const i64 width = width_of(z) / halves;
  const int points = 1 + (1 << halves);
  std::vector<f32> parts;
  for (int half = 0; half < halves; ++half) {
    const auto add_part = [&](const std::vector<f64>& values, bool is_sums) {
      for (int point = 0; point < points; ++point) {
        const f64 side = ((point - 1) >> half & 1) != 0 ? 1 : -1;
        for (i64 j = half * width; j < (half + 1) * width; ++j) {
          const bool moves = is_sums && point > 0 && std::isfinite(z.slack[j]);
          parts.push_back(static_cast<f32>(values[j] + (moves ? side * z.slack[j] : 0)));
        }
      }
    };
    add_part(z.exact, true);
    for (const std::vector<f64>& input : inputs) {
      add_part(input, false);
    }
  }
  const i64 count = halves * (std::ssize(inputs) + 1);
  const std::vector<f32> values =
      evaluate(epilogue, {parts.data(), DType::f32, {count, 1, points * width}});

  BoundedRow out{{values.begin(), values.begin() + width}, std::vector<f64>(width)};
  for (i64 j = 0; j < width; ++j) {
    for (int point = 1; point < points; ++point) {
      out.slack[j] = std::max(out.slack[j], std::abs(values[point * width + j] - out.exact[j]));
    }
    out.slack[j] += rounding_slack(out.exact[j]);
  }
  return out;
}

}  // namespace

std::vector<op::Exact> finish(const Terms& on_host, const TensorView& sums, const Extents& row,
                              const std::vector<op::Exact>& sum_row) {
  const i64 index = reference::row_number(sums.extents(), row);
  const auto values = [&](const TensorView& tensor) {
    return reference::broadcast_row(tensor, sums.extents(), index);
  };
  BoundedRow z;
  for (const op::Exact& sum : sum_row) {
    z.exact.push_back(sum.value);
    z.slack.push_back(sum.slack);
  }
  for (const TensorView& scales : on_host.scales) {
    const std::vector<f64> factors = values(scales);
    for (i64 j = 0; j < width_of(z); ++j) {
      z.exact[j] *= factors[j];
      z.slack[j] *= std::abs(factors[j]);
    }
  }
  constexpr std::array activations{reference::linear, reference::relu, reference::gelu,
                                   reference::silu, reference::linear};
  reference::apply_epilogue(z, sums.extents(), index, static_cast<f32>(on_host.alpha),
                            static_cast<f32>(on_host.beta.value_or(0)), on_host.c, on_host.bias,
                            activations.at(static_cast<int>(on_host.activation)));
  if (on_host.activation == Activation::swiglu) {
    z = after_swiglu(z);
  }
  if (on_host.epilogue && width_of(z) > 0) {
    std::vector<std::vector<f64>> inputs(on_host.epilogue_inputs.size());
    std::ranges::transform(on_host.epilogue_inputs, inputs.begin(), values);
    z = after_users(*on_host.epilogue, z, inputs);
  }

  const std::vector<f64> residual =
      on_host.residual ? values(*on_host.residual) : std::vector<f64>(width_of(z));
  std::vector<op::Exact> out(width_of(z));
  for (i64 j = 0; j < width_of(z); ++j) {
    out[j] = {z.exact[j] + residual[j],
              is_integer(sums.dtype()) ? 0 : z.slack[j] + rounding_slack(residual[j])};
  }
  return out;
}

f64 finishing_terms(const Terms& terms) {
  return terms.epilogue ? 1 << 14 : 64;
}

}  // namespace cubist::fused
