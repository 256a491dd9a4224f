// Matmul's pipelined kernel, with GELU's tanh form as its epilogue.
module;
#include <algorithm>
#include <deque>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.lowering;

import :parts;

namespace cubist::lowering {
namespace {

template <Scalar T>
Program expand_for(const Target& target, const MatmulProblem& problem,
                   const PipelineConfig& config) {
  const auto kernel = [&](Scope& s, InMatrices<T> a, InMatrices<T> b, OutMatrices<T> out,
                          std::optional<In<T>> bias) {
    const Epilogue<> before = bias ? epilogues::bias(*bias) : Epilogue<>{};
    const Epilogue<> activation{[](const RegisterTile<f32>& given) {
      const RegisterTile<f32> x = max(given, std::numeric_limits<f32>::lowest());
      return x * fast::reciprocal(1 + fast::exp(-tanh_gelu_logit(x)));
    }};
    pipelined_matmul<Precision<T>>(s, config, a, b, out, before.then(activation));
  };
  return expand(ExpandOptions{.target = target, .name = "matmul_gelu_tanh"}, kernel,
                problem.a.spec("a"), problem.b.spec("b"), problem.out.spec("out"),
                problem.bias ? std::optional{problem.bias->spec("bias")} : std::nullopt);
}

/// Whether TMA loads it as it lies: one matrix, in aligned rows along K.
bool is_loadable(const TensorForm& rows_by_depth) {
  return rows_by_depth.extents.size() == 2 && rows_by_depth.has_aligned_rows() &&
         rows_by_depth.strides[1] == 1 && rows_by_depth.strides[0] >= rows_by_depth.extents[1];
}

}  // namespace

std::optional<Program> tanh_gelu_matmul(const Target& target, const MatmulProblem& problem,
                                        const MatmulConfig& config) {
  const auto* pipeline = std::get_if<PipelineConfig>(&config);
  if (pipeline == nullptr || problem.column_scales || !is_loadable(problem.a) ||
      !is_loadable(problem.b.transposed())) {
    return std::nullopt;
  }
  return problem.a.dtype == DType::f16 ? expand_for<f16>(target, problem, *pipeline)
                                       : expand_for<bf16>(target, problem, *pipeline);
}

}  // namespace cubist::lowering
