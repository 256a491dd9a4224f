// What the `cubist` command and the benchmark need: generated inputs, defaults, words and work.
module;
#include <optional>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.matmul;

import cubist.kernels.fused;
import :terms;

namespace cubist {

namespace {

using Views = MatmulOperands<op::Views>;

}  // namespace

Views library::Matmul::example(const Sizes& sizes, const op::ExampleTypes& types,
                               const Settings& settings) {
  const auto matrices = [&](DType dtype, i64 rows, i64 columns) {
    return TensorView{nullptr, dtype,
                      sizes.batch ? Extents{*sizes.batch, rows, columns} : Extents{rows, columns}};
  };
  const auto by_k = [&](i64 rows, Major major) {
    return major == Major::k ? matrices(types.input, rows, sizes.k)
                             : matrices(types.input, sizes.k, rows).transposed();
  };
  const auto vector = [](bool is_wanted, DType dtype, i64 count) {
    return is_wanted ? std::optional{TensorView{nullptr, dtype, {count}}} : std::nullopt;
  };
  const DType result = types.out.value_or(matmul_result_type(types.input));
  const std::optional addend = matrices(result, sizes.m, sizes.n);
  return {.a = by_k(sizes.m, sizes.a_major),
          .b = by_k(sizes.n, sizes.b_major).transposed(),
          .row_scales = vector(sizes.scales, DType::f32, sizes.m),
          .column_scales = vector(sizes.scales, DType::f32, sizes.n),
          .c = settings.beta.value_or(0) != 0 ? addend : std::nullopt,
          .bias = vector(sizes.bias, result, sizes.n),
          .residual = sizes.residual ? addend : std::nullopt};
}

void library::Matmul::for_command(Views& x, Settings& settings, std::optional<DType> out_dtype) {
  fused::for_command(settings.beta, x.c, x.bias, x.residual, x.a.dtype(), out_dtype);
}

std::string library::Matmul::formula(const Views& x, const Settings& settings) {
  return fused::formula(terms_of(x, settings),
                        detail::concat(x.row_scales ? "row_scales * " : "",
                                       x.column_scales ? "column_scales * " : "", "a @ b"));
}

f64 library::Matmul::work(const Target& target, const MatmulProblem& problem) {
  const MatmulConfig first = matmul_candidates(target, problem).front();
  if (const auto* small = std::get_if<SmallConfig>(&first)) {
    return small_work(problem, *small);
  }
  const auto padded = [](i64 extent, i64 tile) {
    return static_cast<f64>(ceil_div(extent, tile) * tile);
  };
  constexpr f64 epilogue = 256;  // costs as much as this many terms
  return static_cast<f64>(problem.batches()) * padded(problem.m(), 128) * padded(problem.n(), 128) *
         (padded(problem.k(), 64) + epilogue);
}

}  // namespace cubist
