module;
#include <vector>

export module samples.softmax;

import cubist;

using namespace cubist;

export namespace samples {

void softmax_kernel(Scope& s, In<bf16, 2> x, Out<bf16, 2> y) {
  s.grid(ceil_div(x.extent(0), 16), 32);
  const auto width = static_cast<int>(x.extent(1).known().value_or(0));
  const auto row = cast<f32>(to_registers(x.at(s.block_index() * 16, 0), 16, width));
  const auto weights = fast::exp(row - row_max(row));
  copy(y.at(s.block_index() * 16, 0), cast<bf16>(weights * reciprocal(row_sum(weights))));
}

Tensor softmax(const Device& device, const TensorView& x) {
  Tensor y = device.allocate(x.dtype(), x.extents());
  compile(device, softmax_kernel, x, y)(x, y);
  return y;
}

}  // namespace samples
