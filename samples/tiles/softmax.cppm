// Softmax of each row.
//
// If you know Triton: a block is a program, and a `RegisterTile` is a `tl.tensor` of two axes.
// There are no pointers, offsets or masks. `x.at(row, column)` is a corner, a load adds the
// extents, and what overhangs the tensor reads as zero and is not written. Extents need not be
// powers of two.
module;
#include <vector>

export module samples.softmax;

import cubist;

using namespace cubist;

export namespace samples {

// This function runs once, on the host, and records the kernel. So any `int` in it is what Triton
// calls a `tl.constexpr`. The grid is set here too, and the first tile picks the number of warps.
void softmax_kernel(Scope& s, In<bf16, 2> x, Out<bf16, 2> y) {
  const int width = x.extent(1).fixed();
  const int rows = width <= 1024 ? 4 : 1;  // a narrow row is work for one warp
  s.grid(ceil_div(x.extent(0), rows));
  const auto tile = cast<f32>(to_registers(x.at(s.block_index() * rows, 0), rows, width));

  // A row's reduction keeps its axis, with extent 1, and so is broadcast along the row.
  const auto weights = fast::exp(tile - row_max(tile));
  copy(y.at(s.block_index() * rows, 0), cast<bf16>(weights * reciprocal(row_sum(weights))));
}

// `compile` specialises the kernel for tensors of these extents and strides, and caches the cubin
// on disk. In a loop, keep the `Executable` that it gives, and only call that.
Tensor softmax(const Device& device, const TensorView& x) {
  Tensor y = device.allocate(x.dtype(), x.extents());
  compile(device, softmax_kernel, x, y)(x, y);
  return y;
}

}  // namespace samples
