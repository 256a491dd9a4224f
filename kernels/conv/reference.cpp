// A convolution in f64, by its definition, one output pixel at a time.
module;
#include <array>
#include <cmath>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

module cubist.kernels.conv;

import cubist.kernels.fused;
import cubist.reference;
import :internal;

namespace cubist::conv {
namespace {

/// The error allowed in a sum, as a part of its terms' magnitudes.
f64 tolerance_of(const TensorView& x, const Conv2d::Settings& settings) {
  // tf32 rounds both factors of a term to 11 bits.
  return 0x1p-18 + (settings.tf32 && x.dtype() == DType::f32 ? 0x1p-10 : 0);
}

/// [R, S, C] under the output pixel (image, row, column), with zeros for the padding.
std::vector<f64> patch_of(const TensorView& x, const Extents& filter,
                          const Conv2d::Settings& settings, const Extents& pixel) {
  const auto place = [&](int axis, i64 tap) {
    return pixel[axis + 1] * settings.stride[axis] - settings.padding[axis] +
           tap * settings.dilation[axis];
  };
  std::vector<f64> patch;
  for (i64 tap = 0; tap < filter[1] * filter[2]; ++tap) {
    const i64 row = place(0, tap / filter[2]);
    const i64 column = place(1, tap % filter[2]);
    const bool is_inside = row >= 0 && row < x.extent(1) && column >= 0 && column < x.extent(2);
    const std::vector<f64> values =
        is_inside ? reference::values_of(x.select(0, pixel[0]).select(0, row).select(0, column))
                  : std::vector<f64>(x.extent(3));
    patch.insert(patch.end(), values.begin(), values.end());
  }
  return patch;
}

/// One for each filter of `weights`, which has the extents `filter`.
std::vector<op::Exact> sums_of(const std::vector<f64>& patch, const std::vector<f64>& weights,
                               const Extents& filter, i64 groups, f64 tolerance) {
  const i64 taps = filter[1] * filter[2];
  const i64 channels = filter[3];
  std::vector<op::Exact> sums(filter[0]);
  for (i64 k = 0; k < filter[0]; ++k) {
    for (i64 tap = 0; tap < taps; ++tap) {
      const i64 first = (tap * groups + k / (filter[0] / groups)) * channels;
      for (i64 channel = 0; channel < channels; ++channel) {
        const f64 term = patch[first + channel] * weights[(k * taps + tap) * channels + channel];
        sums[k].value += term;
        sums[k].slack += tolerance * std::abs(term);
      }
    }
  }
  return sums;
}

}  // namespace
}  // namespace cubist::conv

namespace cubist::library {

op::Reference Conv2d::reference(const conv::Views& on_host, const Settings& settings) {
  const Extents filter = on_host.weight.extents();
  Extents extents = on_host.out.extents();
  extents[3] = filter[0];
  const TensorView sums{nullptr, on_host.out.dtype(), extents};
  const fused::Terms terms = conv::terms_of(on_host, settings);
  const auto row = [=, x = on_host.x, weights = cubist::reference::values_of(on_host.weight)](
                       std::string_view /*output*/, const Extents& pixel) {
    return fused::finish(terms, sums, pixel,
                         conv::sums_of(conv::patch_of(x, filter, settings, pixel), weights, filter,
                                       settings.groups, conv::tolerance_of(x, settings)));
  };
  return {
      .terms = static_cast<f64>(filter[1] * filter[2] * filter[3]) + fused::finishing_terms(terms),
      .row = row};
}

}  // namespace cubist::library
