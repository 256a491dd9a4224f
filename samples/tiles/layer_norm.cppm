// Layer norm: y = (x - mean) * rstd * weight + bias, where rstd = 1 / sqrt(variance + eps). Each
// row's mean and rstd are kept for the backward pass.
module;
#include <tuple>
#include <vector>

export module samples.layer_norm;

import cubist;

using namespace cubist;

export namespace samples {

// A `Value` parameter is a scalar that is passed at each launch.
void layer_norm_kernel(Scope& s, In<bf16, 2> x, In<bf16> weight, In<bf16> bias, Value<f32> eps,
                       Out<bf16, 2> y, Out<f32> means, Out<f32> rstds) {
  const int width = x.extent(1).fixed();
  s.require((weight.extent(0) == width) & (bias.extent(0) == width),
            "weight and bias must be as long as a row of x");
  const int rows = width <= 1024 ? 4 : 1;

  // The second number is the block's threads, as `num_warps` sets them. With few, an SM holds more
  // rows at once.
  s.grid(ceil_div(x.extent(0), rows), width <= 8192 ? 128 : 256);
  const auto first = s.block_index() * rows;
  const auto tile = cast<f32>(to_registers(x.at(first, 0), rows, width));

  // The tile is exactly as wide as the row, so no padding needs masking out of the variance.
  const auto mean = row_sum(tile) / width;
  const auto centred = tile - mean;
  const auto rstd = rsqrt(row_sum(centred * centred) / width + eps);

  // A tensor of one axis is a row. Each thread loads just the part that meets its part of the tile.
  const auto row_of = [&](In<bf16> v) { return cast<f32>(to_registers(v.at(0), 1, width)); };
  copy(y.at(first, 0), cast<bf16>(fma(centred * rstd, row_of(weight), row_of(bias))));
  copy(means.at(first), mean.transposed());
  copy(rstds.at(first), rstd.transposed());
}

/// Gives y, the means and the rstds.
auto layer_norm(const Device& device, const TensorView& x, const TensorView& weight,
                const TensorView& bias, f32 eps) {
  const TensorView y = device.allocate(x.dtype(), x.extents());
  const TensorView means = device.allocate(DType::f32, {x.extent(0)});
  const TensorView rstds = device.allocate(DType::f32, {x.extent(0)});
  const auto kernel = compile(device, layer_norm_kernel, x, weight, bias, y, means, rstds);
  kernel(x, weight, bias, eps, y, means, rstds);
  return std::tuple{y, means, rstds};
}

}  // namespace samples
