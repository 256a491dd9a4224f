// Views of the operands that several parts of the description need.
module;
#include <optional>
#include <vector>

module cubist.kernels.matmul:terms;

import cubist.kernels.fused;
import :problem;

namespace cubist {

/// The epilogue's share of a call. Row scales become a column.
inline fused::Terms terms_of(const MatmulOperands<op::Views>& x,
                             const library::Matmul::Settings& settings) {
  std::vector<TensorView> scales;
  if (x.row_scales) {
    scales.push_back(
        x.row_scales->as_strided({x.row_scales->extent(0), 1}, {x.row_scales->stride(0), 0}));
  }
  if (x.column_scales) {
    scales.push_back(*x.column_scales);
  }
  return {.alpha = settings.alpha,
          .scales = scales,
          .beta = settings.beta,
          .c = x.c,
          .bias = x.bias,
          .activation = settings.activation,
          .epilogue = settings.epilogue,
          .epilogue_inputs = x.epilogue_inputs,
          .residual = x.residual};
}

/// Visits each view or form that is [..., M, columns].
template <class As, class Visit>
void for_each_with_rows(MatmulOperands<As>& x, const Visit& visit) {
  visit(x.a);
  visit(x.out);
  if (x.c) {
    visit(*x.c);
  }
  if (x.residual) {
    visit(*x.residual);
  }
  for (auto& input : x.epilogue_inputs) {
    visit(input);
  }
}

}  // namespace cubist
