// Lesson 23's operation as a C function, for rows of 256 and any count of them.
#include <optional>
#include <typeinfo>
#include <vector>

import samples.quantise;

void cubist_exports(cubist::Exports& exports) {
  using namespace cubist;
  const TensorView x(nullptr, DType::bf16, {512, 256});
  const TensorView codes(nullptr, DType::e4m3, {512, 256});
  const TensorView scales(nullptr, DType::f32, {512});
  exports.add("quantise",
              op::call<samples::Quantise>({x, codes, scales}).dynamic().program(exports.target()));
}
