module;
#include <array>
#include <optional>
#include <typeinfo>
#include <vector>

module cubist.kernels;

namespace cubist::library {

std::vector<const op::Operation*> operations() {
  return {
      &op::operation<Matmul>(),  &op::operation<Softmax>(),    &op::operation<LayerNorm>(),
      &op::operation<RmsNorm>(), &op::operation<AddRmsNorm>(), &sum_operation(),
      &op::operation<Reduce>(),  &op::operation<Scan>(),       &op::operation<Gelu>(),
      &op::operation<Convert>(), &op::operation<Pool>(),       &op::operation<Attention>(),
      &op::operation<Conv2d>(),
  };
}

}  // namespace cubist::library
