// The parameters that both kernels have, and the precision that a problem's types name.
module;
#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.matmul:signature;

import :problem;

namespace cubist {

template <Scalar C, Scalar T>
struct EpilogueArguments {
  std::optional<Value<C>> alpha;
  std::optional<In<f32>> row_scales;
  std::optional<In<f32>> column_scales;
  std::optional<Value<C>> beta;
  std::optional<InMatrices<T>> c;
  std::optional<In<T>> bias;
  std::optional<In<f32>> wide_bias;  ///< in its place, if it is wider than the result
  std::optional<InMatrices<T>> residual;
  Activation activation;

  static constexpr auto fields = field_list(
      &EpilogueArguments::alpha, &EpilogueArguments::row_scales, &EpilogueArguments::column_scales,
      &EpilogueArguments::beta, &EpilogueArguments::c, &EpilogueArguments::bias,
      &EpilogueArguments::wide_bias, &EpilogueArguments::residual, &EpilogueArguments::activation);

  [[nodiscard]] Epilogue<C> epilogue() const {
    Epilogue<C> all;
    if constexpr (Float<C>) {
      all = row_scales ? epilogues::row_scales(*row_scales) : all;
      all = column_scales ? all.then(epilogues::column_scales(*column_scales)) : all;
    }
    if (alpha && c && !bias && !wide_bias && !residual && activation == Activation::relu) {
      return all.then(Relu<C>{*alpha, *beta, *c});
    }
    if (alpha && c) {
      all = all.then(LinearCombination<C>{*alpha, *beta, *c});
    } else if (alpha) {
      all = all.then(epilogues::scale(*alpha));
    } else if (c) {
      all = all.then(epilogues::add_scaled(*beta, *c));
    }
    all = bias ? all.then(epilogues::bias<C>(*bias)) : all;
    if constexpr (Float<C>) {
      all = wide_bias ? all.then(epilogues::bias<C>(*wide_bias)) : all;
    }
    all = all.then(epilogues::activation<C>(activation));
    return residual ? all.then(epilogues::residual<C>(*residual)) : all;
  }
};

template <MatmulPrecision MP>
using ArgumentsOf = EpilogueArguments<EpilogueType<MP>, typename MP::Output>;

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

/// For a tensor whose axis `m_axis`, counted from the end, follows M unless it is broadcast.
TensorSpec spec_along_m(const MatmulProblem& problem, const TensorForm& form, int m_axis,
                        const char* name);

/// With `any_m`, checks at each launch what `MatmulProblem::of` checks of a static M.
void require_m(Scope& s, const MatmulProblem& problem, const Size& a_rows, const Size& out_rows);

/// `kernel` takes a, b, out and an `EpilogueArguments`.
template <class Kernel>
Program expand_matmul(const Target& target, const MatmulProblem& problem, const Kernel& kernel) {
  const auto spec = [](const std::optional<TensorForm>& form, const char* name) {
    return form ? std::optional{form->spec(name)} : std::nullopt;
  };
  const auto by_rows = [&](const std::optional<TensorForm>& form, int axis, const char* name) {
    return form ? std::optional{spec_along_m(problem, *form, axis, name)} : std::nullopt;
  };
  const auto factor = [](bool present, const char* name) {
    return present ? std::optional{scalar(name)} : std::nullopt;
  };
  const auto bias = [&](bool is_wide) {
    const bool is_it = problem.bias && (problem.bias->dtype != problem.out.dtype) == is_wide;
    return spec(is_it ? problem.bias : std::nullopt, "bias");
  };
  TensorSpec out = spec_along_m(problem, problem.out, -2, "out");
  if (problem.c || problem.residual) {
    out = out.in_place_with(problem.c ? "c" : "residual");
  }
  return expand(ExpandOptions{.target = target, .name = "matmul"}, kernel,
                spec_along_m(problem, problem.a, -2, "a"), problem.b.spec("b"), out,
                factor(problem.has_alpha, "alpha"), by_rows(problem.row_scales, -1, "row_scales"),
                spec(problem.column_scales, "column_scales"), factor(problem.c.has_value(), "beta"),
                by_rows(problem.c, -2, "c"), bias(false), bias(true),
                by_rows(problem.residual, -2, "residual"), problem.activation);
}

template <Scalar Input, Scalar InStage, Scalar Result, Scalar... Others, class Make>
Program with_result_among(DType result, const Make& make) {
  if constexpr (sizeof...(Others) > 0) {
    if (result != dtype_of<Result>) {
      return with_result_among<Input, InStage, Others...>(result, make);
    }
  }
  return make(Precision<Input, Result, InStage>{});
}

/// `make(MP{})`, for a problem whose tensor cores take its operands' type, or tf32.
template <class Make>
Program with_precision(const MatmulProblem& problem, const Make& make) {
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
