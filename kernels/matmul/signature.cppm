// The operands as each kernel takes them, and the precision that a problem's types name.
module;
#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.matmul:signature;

import cubist.kernels.fused;
import :problem;

namespace cubist {

/// The epilogue's share of the operands.
fused::StagedTerms staged_terms(const MatmulProblem& problem, const MatmulOperands<op::Staged>& x);

/// An operand, given as rows by K, in a form that asynchronous copies can load.
template <Scalar T>
InMatrices<T> loadable(Scope& s, const MatmulProblem& problem, InputIdent ident,
                       const InMatrices<T>& operand) {
  if (!needs_packing(problem, ident)) {
    return operand;
  }
  const bool turned = stage_major(problem, ident) == Major::mn;
  const char* name = ident == InputIdent::lhs ? "a" : "b";
  return detail::transposed_if(turned, packed(s, name, detail::transposed_if(turned, operand)));
}

template <Scalar Input, Scalar InStage, Scalar Result, Scalar... Others, class Make>
void with_result_among(DType result, const Make& make) {
  if constexpr (sizeof...(Others) > 0) {
    if (result != dtype_of<Result>) {
      return with_result_among<Input, InStage, Others...>(result, make);
    }
  }
  return make(Precision<Input, Result, InStage>{});
}

/// `make(MP{})`, for a problem whose tensor cores take its operands' type, or tf32.
template <class Make>
void with_precision(const MatmulProblem& problem, const Make& make) {
  const DType result = problem.out.dtype;
  switch (problem.a.dtype) {
    case DType::f16:
      return with_result_among<f16, f16, f16, f32>(result, make);
    case DType::bf16:
      return with_result_among<bf16, bf16, bf16, f32>(result, make);
    case DType::e4m3:
      return with_result_among<e4m3, e4m3, bf16, f16, f32>(result, make);
    case DType::e5m2:
      return with_result_among<e5m2, e5m2, bf16, f16, f32>(result, make);
    case DType::i8:
      return with_result_among<i8, i8, i32, bf16, f16, f32>(result, make);
    default:
      return make(Precision<f32, f32, tf32>{});
  }
}

}  // namespace cubist
