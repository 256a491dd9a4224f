// Double-buffered GEMM on mma.sync or FMAs: the library's use of `buffered_matmul`.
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

/// A precision with the sums as its result.
template <MatmulPrecision MP>
using Unrounded = Precision<typename MP::Input, typename MP::Accumulator, typename MP::Stage>;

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
std::optional<In<f32>> take_quantization(std::optional<op::Input<op::Staged>>& scales) {
  if (!scales || !scales->extent(0).is(1)) {
    return std::nullopt;
  }
  In<f32> scale = scales->as<f32, 1>();
  scales.reset();
  return scale;
}

}  // namespace

void add_kernels(Scope& s, const MatmulProblem& problem, const BufferedConfig& config,
                 const MatmulOperands<op::Staged>& x) {
  if (config.loading == Loading::async_slices && config.lhs_major == Major::mn &&
      problem.most_m > 0 && !x.a.extent(-2).is_multiple_of(4)) {
    throw InputError("matmul cannot use this config: bulk copies along M need a multiple of 4");
  }
  const auto make = [&]<MatmulPrecision MP>(MP /*precision*/) {
    using Input = InMatrices<typename MP::Input>;
    const Input a = x.a.as<typename MP::Input>();
    const Input b = x.b.as<typename MP::Input>();
    const bool packs = !config.is_synchronous();
    const Input lhs = packs ? loadable(s, problem, InputIdent::lhs, a) : a;
    const Input rhs =
        packs ? loadable(s, problem, InputIdent::rhs, b.transposed()).transposed() : b;
    MatmulOperands<op::Staged> rest = x;
    const auto a_scale = take_quantization(rest.row_scales);
    const auto b_scale = take_quantization(rest.column_scales);
    buffered_matmul<MP, ChosenLoading<Unrounded<MP>>>(
        s, config,
        {lhs, rhs, x.out.as<typename MP::Output>(),
         staged_terms(problem, rest).chain<EpilogueType<MP>>(), a_scale, b_scale});
  };
  const DType stage = stage_type(s.target(), problem);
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
