// The device GELU that epilogues, the memory kernels and graphs share. `cubist.kernels` does not
// export it.
module;
#include <limits>
#include <numbers>

export module cubist.kernels.gelu;

import cubist;

export namespace cubist::detail {

/// x * (1 + erf(x / sqrt 2)) / 2, of a value or a tile of `T`. It is 0 at minus infinity.
template <Float T, class Staged>
Staged erf_gelu(const Staged& given) {
  // Minus infinity would meet a factor of 0, and give NaN.
  const Staged x = max(given, std::numeric_limits<T>::lowest());
  return x * fma(erf(x * (1 / std::numbers::sqrt2)), 0.5, 0.5);
}

}  // namespace cubist::detail
