// Helpers of the library's own implementation units. `cubist.kernels` does not export them.
module;
#include <cmath>
#include <initializer_list>
#include <optional>
#include <vector>

export module cubist.kernels.internal;

import cubist.kernels.common;

export namespace cubist {

inline std::optional<TensorForm> form_of(const std::optional<TensorView>& view) {
  return view ? std::optional{TensorForm::of(*view)} : std::nullopt;
}

/// The largest, and a little more where others come near it; the less, the sharper.
inline f64 bottleneck(std::initializer_list<f64> times, f64 sharpness) {
  f64 sum = 0;
  for (const f64 time : times) {
    sum += std::pow(time, sharpness);
  }
  return std::pow(sum, 1 / sharpness);
}

}  // namespace cubist
