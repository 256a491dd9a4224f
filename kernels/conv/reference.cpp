module;
#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <vector>

module cubist.reference.conv;

namespace cubist::reference {
namespace {

using Pixel = std::array<i64, 3>;

std::vector<f64> channels_at(const TensorView& tensor, const Pixel& pixel) {
  return values_of(tensor.select(0, pixel[0]).select(0, pixel[1]).select(0, pixel[2]));
}

/// [R, S, C], with zeros for the padding.
std::vector<f64> patch_of(const TensorView& x, const TensorView& weight,
                          const Convolution& convolution, const Pixel& pixel) {
  std::vector<f64> patch;
  for (i64 r = 0; r < weight.extent(1); ++r) {
    for (i64 s = 0; s < weight.extent(2); ++s) {
      const auto place = [&](int axis, i64 tap) {
        return pixel[axis + 1] * convolution.stride[axis] - convolution.padding[axis] +
               tap * convolution.dilation[axis];
      };
      const Pixel seen{pixel[0], place(0, r), place(1, s)};
      const bool inside =
          seen[1] >= 0 && seen[1] < x.extent(1) && seen[2] >= 0 && seen[2] < x.extent(2);
      const std::vector<f64> values = inside ? channels_at(x, seen) : std::vector<f64>(x.extent(3));
      patch.insert(patch.end(), values.begin(), values.end());
    }
  }
  return patch;
}

}  // namespace

Comparison check_conv2d(const TensorView& x, const TensorView& weight, const TensorView& out,
                        const Convolution& convolution, i64 budget) {
  const Epilogue& epilogue = convolution.epilogue;
  const std::vector<f64> weights = values_of(weight);
  const i64 filters = out.extent(3);
  const i64 channels = weight.extent(3);
  const i64 taps = weight.extent(1) * weight.extent(2);
  const i64 groups = channels == 0 ? 1 : x.extent(3) / channels;
  const i64 pixels = out.extent(0) * out.extent(1) * out.extent(2);
  const i64 count = std::min(pixels, std::max<i64>(budget / (weight.size() + 256 * taps), 2));

  Comparison comparison{out.dtype(), out.size()};
  for (i64 i = 0; i < count; ++i) {
    const i64 number = i * (pixels - 1) / std::max<i64>(count - 1, 1);
    const i64 line = number / out.extent(2);
    const Pixel pixel{line / out.extent(1), line % out.extent(1), number % out.extent(2)};
    const auto addend = [&](const std::optional<TensorView>& tensor) {
      return tensor ? channels_at(tensor->broadcast_to(out.extents()), pixel)
                    : std::vector<f64>(filters);
    };
    const std::vector<f64> patch = patch_of(x, weight, convolution, pixel);
    const std::vector<f64> c = addend(epilogue.beta == 0 ? std::nullopt : epilogue.c);
    const std::vector<f64> bias = addend(epilogue.bias);
    const std::vector<f64> residual = addend(convolution.residual);
    const std::vector<f64> found = channels_at(out, pixel);
    for (i64 k = 0; k < filters; ++k) {
      f64 sum = epilogue.beta * c[k] + bias[k];
      f64 magnitude = std::abs(epilogue.beta * c[k]) + std::abs(bias[k]) + std::abs(residual[k]);
      for (i64 tap = 0; tap < taps; ++tap) {
        const i64 first = (tap * groups + k / (filters / groups)) * channels;
        for (i64 channel = 0; channel < channels; ++channel) {
          const f64 term = epilogue.alpha * patch[first + channel] *
                           weights[(k * taps + tap) * channels + channel];
          sum += term;
          magnitude += std::abs(term);
        }
      }
      comparison.add(number, k, found[k], epilogue.activation(sum) + residual[k],
                     convolution.tolerance * magnitude);
    }
  }
  return comparison;
}

}  // namespace cubist::reference
