// out = residual + dropout(x), which drops an element with probability p and scales up the others.
//
// No mask is stored. An element's random number depends only on the seed and on its position, not
// on the tile's size or the device, so a backward pass can draw the same numbers again.
module;
#include <vector>

export module samples.dropout_residual;

import cubist;

using namespace cubist;

export namespace samples {

void dropout_residual_kernel(Scope& s, In<bf16> x, In<bf16> residual, Value<f32> p, Value<u64> seed,
                             Out<bf16> out) {
  s.require(x.extent(0) == residual.extent(0), "x and residual must be equally long");
  s.grid(ceil_div(x.extent(0), 4096));
  const auto first = s.block_index() * 4096;
  const auto load = [&](In<bf16> v) { return cast<f32>(to_registers(v.at(first), 1, 4096)); };

  // Random tiles are windows of one endless matrix. `select` is `tl.where`.
  const auto keep = random_uniform({.seed = seed, .column = first}, 1, 4096) >= p;
  copy(out.at(first), cast<bf16>(load(residual) + select(keep, load(x) * (1 / (1 - p)), 0)));
}

/// The tensors have one axis: pass `t.reshaped({t.size()})` for others.
Tensor dropout_residual(const Device& device, const TensorView& x, const TensorView& residual,
                        f32 p, u64 seed) {
  Tensor out = device.allocate(x.dtype(), x.extents());
  compile(device, dropout_residual_kernel, x, residual, out)(x, residual, p, seed, out);
  return out;
}

}  // namespace samples
