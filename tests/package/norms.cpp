// The library's RMS norm, for any count of rows of 512.
#include <optional>
#include <vector>

import cubist.kernels.memory;

void cubist_exports(cubist::Exports& exports) {
  using namespace cubist;
  const TensorView x(nullptr, DType::bf16, {2048, 512});
  const TensorView weight(nullptr, DType::bf16, {512});
  const auto call = op::call<library::RmsNorm>({.x = x, .out = x, .weight = weight});
  exports.add("norm_rows", call.dynamic().program(exports.target()));
}
