// Each config's time, in clocks of an SM. The GEMM model has the pipelined kernel's. The others'
// constants were fitted to sweeps on an H200 (`cubist-bench --sweep`).
module;
#include <algorithm>
#include <cmath>
#include <functional>
#include <initializer_list>
#include <optional>
#include <variant>

module cubist.kernels.matmul;

import cubist.kernels.gemm_model;
import :cost_model;

namespace cubist {
namespace {

constexpr f64 launch = 2000;
constexpr f64 load_latency = 1400;
constexpr f64 second_kernel = 1400;

f64 real(i64 count) {
  return static_cast<f64>(count);
}

f64 operand_bytes(const MatmulProblem& problem, InputIdent ident) {
  return real(problem.batches()) * real(ident == InputIdent::lhs ? problem.m() : problem.n()) *
         real(problem.k()) * size_of(problem.a.dtype);
}

f64 output_bytes(const MatmulProblem& problem) {
  return real(problem.out.view().size_bytes()) * (problem.c ? 2 : 1);
}

f64 packing_time(const Target& target, const MatmulProblem& problem) {
  f64 time = 0;
  for (const InputIdent ident : {InputIdent::lhs, InputIdent::rhs}) {
    if (needs_packing(problem, ident)) {
      const bool along_k = stage_major(problem, ident) == Major::k;
      const i64 mn = ident == InputIdent::lhs ? problem.m() : problem.n();
      const i64 row = std::max<i64>(along_k ? problem.k() : mn, 1);
      const f64 padding =
          real(*detail::packed_pitch(row, size_of(problem.a.dtype)).known()) / real(row);
      time += second_kernel +
              (1 + padding) * operand_bytes(problem, ident) / detail::dram_bytes_per_clock(target);
    }
  }
  return time;
}

GemmOperand operand_of(const MatmulProblem& problem, InputIdent ident) {
  const TensorForm form = by_depth(problem, ident);
  const int rank = form.extents.size();
  const i64 pitch = std::max(form.strides[rank - 2], form.strides[rank - 1]) * size_of(form.dtype);
  return {.major = stage_major(problem, ident),
          .straddles_lines = pitch % 128 != 0 && !needs_packing(problem, ident)};
}

f64 time_of(const Target& target, const MatmulProblem& problem, const PipelineConfig& config) {
  return pipeline_time(target, gemm_of(target, problem), config) + packing_time(target, problem);
}

f64 time_of(const Target& target, const MatmulProblem& problem, const SmallConfig& config) {
  return small_time(target, problem, config);
}

/// FMAs compete for issue with the copies and with the addresses of their operands. TMA takes the
/// first away; and padded rows the second, for an operand that is read element by element.
f64 fma_slowdown(const BufferedConfig& config) {
  const bool reads_elements = config.lhs_major == Major::mn || config.rhs_major == Major::mn;
  if (config.loading == Loading::async_slices) {
    return 1.2;
  }
  return (reads_elements ? 1.6 : 1) * (config.loading == Loading::tma ? 0.98 : 1);
}

f64 time_of(const Target& target, const MatmulProblem& problem, const BufferedConfig& config) {
  const int rows = stage_extent(config, InputIdent::lhs);
  const int columns = stage_extent(config, InputIdent::rhs) * halves_of(problem);
  const f64 blocks = real(ceil_div(problem.m(), rows)) * real(ceil_div(problem.n(), columns)) *
                     real(problem.batches());
  const f64 waves = std::ceil(blocks / target.sm_count);
  const f64 steps = real(ceil_div(problem.k(), config.tile.k));
  const bool is_exact = stage_type(target, problem) == DType::f32;
  const f64 multiplying = rows * columns * (is_exact ? fma_slowdown(config) / 3 : 0.05);
  const f64 loading = (rows + columns) * (config.is_synchronous() ? 12.0 : 2.0);
  // With one buffer in flight, a block that is alone on its SM waits for each load.
  const f64 looping = steps * std::max(waves * (multiplying + loading), load_latency);
  const f64 dram = operand_bytes(problem, InputIdent::lhs) +
                   operand_bytes(problem, InputIdent::rhs) + output_bytes(problem);
  return std::max(looping, 1.5 * dram / detail::dram_bytes_per_clock(target)) + waves * 1000 +
         2000 + launch + (config.is_synchronous() ? 0 : packing_time(target, problem));
}

}  // namespace

GemmDescription gemm_of(const Target& target, const MatmulProblem& problem) {
  const bool has_vectors = problem.bias || problem.row_scales || problem.column_scales;
  return {.m = problem.m(),
          .n = problem.n(),
          .k = problem.k(),
          .batches = problem.batches(),
          .stage = stage_type(target, problem),
          .output = problem.out.dtype,
          .a = operand_of(problem, InputIdent::lhs),
          .b = operand_of(problem, InputIdent::rhs),
          .matrix_inputs = epilogue_matrices(problem),
          .vector_inputs = has_vectors ? 1 : 0,
          .activation = halves_of(problem) > 1         ? Activation::swiglu
                        : has_costly_epilogue(problem) ? Activation::gelu
                                                       : problem.activation,
          .is_aligned = has_aligned_epilogue(problem),
          .is_size_class = problem.most_m > 0};
}

f64 detail::modelled_time(const Target& target, const MatmulProblem& problem,
                          const MatmulConfig& config) {
  return std::visit([&](const auto& either) { return time_of(target, problem, either); }, config);
}

}  // namespace cubist
