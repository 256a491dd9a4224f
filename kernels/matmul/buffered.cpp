// The library's use of `buffered_matmul`.
module;
#include <algorithm>
#include <concepts>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.matmul;

import :signature;

namespace cubist {
namespace {

/// The global level that `loading` names. It does not depend on the result's type.
template <MatmulPrecision MP>
class ChosenLoading {
  using Job = BlockJob<typename MP::Input>;
  using Sums = WarpSums<typename MP::Accumulator>;
  using Run = std::function<Sums(const Job&)>;

  static constexpr bool is_exact = std::same_as<typename MP::Stage, f32>;
  static constexpr bool converts = sizeof(typename MP::Input) != sizeof(typename MP::Stage);

 public:
  ChosenLoading(Scope& s, const BufferedConfig& config) : run_(choose(s, config)) {}

  [[nodiscard]] Sums run(const Job& job) const { return run_(job); }

 private:
  template <class CM, class L>
  static Run make(Scope& s, const Stage& stage) {
    auto global = std::make_shared<DoubleBuffered<MP, Stage, CM, L>>(s, stage);
    return [global](const Job& job) { return global->run(job); };
  }

  static Run choose(Scope& s, const BufferedConfig& config) {
    if (config.loading == Loading::sync_cyclic) {
      return make<DirectStores, SyncCyclicLoading>(s, config);
    }
    if (config.loading == Loading::sync_strided) {
      return make<DirectStores, SyncStridedLoading>(s, config);
    }
    if constexpr (!converts) {
      if (config.loading == Loading::async_cyclic) {
        return make<AsyncCopyGroups, AsyncCyclicLoading>(s, config);
      }
    }
    if constexpr (is_exact) {
      return config.loading == Loading::tma ? make<TensorCopies, TmaLoading>(s, config)
                                            : make<BulkCopies, AsyncSliceLoading>(s, config);
    }
    refuse("matmul has no kernel that loads ", name_of(dtype_of<typename MP::Input>), " as ",
           describe(config));
  }

  Run run_;
};

/// Takes from the epilogue a scale that is one for the whole operand.
std::optional<In<f32>> take_quantization(std::optional<In<f32>>& scales) {
  return scales && scales->extent(0).is(1) ? std::exchange(scales, std::nullopt) : std::nullopt;
}

}  // namespace

Program program_for(const Target& target, const MatmulProblem& problem,
                    const BufferedConfig& config) {
  const auto make = [&]<MatmulPrecision MP>(MP /*precision*/) {
    using Input = InMatrices<typename MP::Input>;
    const auto kernel = [&](Scope& s, Input a, Input b, OutMatrices<typename MP::Output> out,
                            ArgumentsOf<MP> arguments) {
      require_m(s, problem, a.extent(-2), out.extent(-2));
      const bool packs = !config.is_synchronous();
      const Input lhs = packs ? loadable(s, problem, InputIdent::lhs, a) : a;
      const Input rhs =
          packs ? loadable(s, problem, InputIdent::rhs, b.transposed()).transposed() : b;
      const auto a_scale = take_quantization(arguments.row_scales);
      const auto b_scale = take_quantization(arguments.column_scales);
      buffered_matmul<MP, ChosenLoading<Unrounded<MP>>>(
          s, config, {lhs, rhs, out, arguments.epilogue(), a_scale, b_scale});
    };
    return expand_matmul(target, problem, kernel);
  };
  const DType stage = stage_type(target, problem);
  if (stage == DType::f32) {
    return make(Precision<f32>{});
  }
  if (size_of(stage) != size_of(problem.a.dtype)) {
    return problem.a.dtype == DType::e4m3
               ? with_result_among<e4m3, f16, bf16, f16, f32>(problem.out.dtype, make)
               : with_result_among<e5m2, f16, bf16, f16, f32>(problem.out.dtype, make);
  }
  return with_precision(problem, make);
}

}  // namespace cubist
