// The f64 result of a convolution, on views of host memory.
module;
#include <array>
#include <optional>

export module cubist.reference.conv;

export import cubist.reference;

export namespace cubist::reference {

/// Each pair is the height, then the width.
struct Convolution {
  std::array<int, 2> stride{1, 1};
  std::array<int, 2> padding{0, 0};
  std::array<int, 2> dilation{1, 1};
  Epilogue epilogue;
  std::optional<TensorView> residual;  ///< added after the activation

  /// The error allowed in a sum, as a part of its terms' magnitudes. With 0, it must be exact.
  f64 tolerance = 0x1p-18;
};

/// Checks `out` [N, P, Q, K] against `x` [N, H, W, C] and `weight` [K, R, S, C / groups]. If all of
/// it would take over `budget` multiply-adds, it checks an even spread of pixels, with the first
/// and the last.
Comparison check_conv2d(const TensorView& x, const TensorView& weight, const TensorView& out,
                        const Convolution& convolution = {}, i64 budget = i64{1} << 30);

}  // namespace cubist::reference
