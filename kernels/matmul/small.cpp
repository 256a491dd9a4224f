// Batched GEMM of many small matrices: the library's use of `small_matmul`, with its candidates and
// their cost.
module;
#include <algorithm>
#include <deque>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.matmul;

import cubist.kernels.gemm_model;
import :signature;

namespace cubist {
namespace {

bool has_aligned_operands(const MatmulProblem& problem) {
  const auto is_aligned = [](const TensorForm& form) {
    return form.has_aligned_rows() || form.transposed().has_aligned_rows();
  };
  return is_aligned(problem.a) && is_aligned(problem.b);
}

/// The least multiple of `unit` that cuts `extent` into as few parts as `most` does.
int even_part(i64 extent, int most, int unit) {
  const i64 whole = std::max<i64>(extent, 1);
  return static_cast<int>(ceil_div(ceil_div(whole, ceil_div(whole, most)), unit) * unit);
}

f64 tile_count(const MatmulProblem& problem, const SmallConfig& config) {
  return static_cast<f64>(problem.batches()) *
         static_cast<f64>(ceil_div(problem.m(), config.rows)) *
         static_cast<f64>(ceil_div(problem.n(), config.columns * halves_of(problem)));
}

}  // namespace

void add_kernels(Scope& s, const MatmulProblem& problem, const SmallConfig& config,
                 const MatmulOperands<op::Staged>& x) {
  const auto make = [&]<MatmulPrecision MP>(MP /*precision*/) {
    small_matmul<MP>(s, config, x.a.as<typename MP::Input>(), x.b.as<typename MP::Input>(),
                     x.out.as<typename MP::Output>(),
                     staged_terms(problem, x).chain<EpilogueType<MP>>());
  };
  if (stage_type(s.target(), problem) == DType::f32) {
    make(Precision<f32>{});
  } else {
    with_precision(problem, make);
  }
}

std::vector<SmallConfig> small_candidates(const MatmulProblem& problem) {
  const i64 m = problem.m();
  const i64 n = problem.n() / halves_of(problem);
  const i64 k = problem.k();
  if (problem.any_m || problem.batches() < 16 || std::min(m, n) > 64 || std::max(m, n) > 128 ||
      k > 256) {
    return {};
  }
  // An element that is loaded alone, or has 32 bits, takes a whole register.
  const bool is_packed = has_aligned_operands(problem) && problem.a.dtype != DType::f32;
  const int unit = is_float(problem.a.dtype) ? 16 : 32;
  const int depth = even_part(k, is_packed ? 64 : unit, unit);
  const bool is_plain =
      has_aligned_epilogue(problem) && !has_epilogue_inputs(problem) && halves_of(problem) == 1;
  const int widest = is_packed && is_plain ? 64 : 32;
  std::vector<SmallConfig> all{{.rows = 16, .columns = even_part(n, widest, 8), .depth = depth}};
  if (m > 16) {
    all.push_back({.rows = 32, .columns = all.front().columns, .depth = depth});
  }
  if (m * n <= 64 && problem.batches() * m * n <= longest_axis / 2) {
    all.push_back({.rows = 1, .columns = 1, .depth = even_part(k, 16, 1)});
  }
  return all;
}

// The slowest of DRAM, L2 and the SMs' instructions, with constants from an H200.
f64 small_time(const Target& target, const MatmulProblem& problem, const SmallConfig& config) {
  constexpr f64 launch = 1500;
  constexpr f64 load_latency = 900;
  constexpr f64 l2_bytes_per_clock = 21;
  const f64 size = size_of(problem.a.dtype);
  const auto m = static_cast<f64>(problem.m());
  const auto n = static_cast<f64>(problem.n());
  const auto k = static_cast<f64>(problem.k());
  const auto steps = static_cast<f64>(ceil_div(problem.k(), config.depth));
  const f64 written =
      static_cast<f64>(problem.out.view().size_bytes()) * (1 + epilogue_matrices(problem));
  const f64 dram = static_cast<f64>(problem.batches()) * (m + n) * k * size + written;

  f64 on_each_sm = 0;
  if (config.is_scalar()) {
    const f64 lines_in_a_load = std::min(warp_size * (m + n) * k * size / (m * n * 128), 64.0);
    on_each_sm = tile_count(problem, config) / warp_size * (25 + k * (3 + lines_in_a_load));
  } else {
    const f64 rows = config.rows;
    const f64 columns = config.columns * halves_of(problem);
    const f64 depth = steps * config.depth;
    const f64 moving = (rows + columns) * depth * (has_aligned_operands(problem) ? 0.6 : 3) +
                       rows * columns * (has_aligned_epilogue(problem) ? 0.6 : 3);
    const f64 fmas = stage_type(target, problem) == DType::f32 ? rows * columns * depth / 64 : 0;
    const f64 read = (std::min(rows, m) + std::min(columns, n)) * k * size;
    on_each_sm = std::max(tile_count(problem, config) * (35 + moving / warp_size + fmas),
                          (tile_count(problem, config) * read + written) / l2_bytes_per_clock);
  }
  return launch + steps * load_latency +
         std::max(dram / detail::dram_bytes_per_clock(target), on_each_sm / target.sm_count);
}

f64 small_work(const MatmulProblem& problem, const SmallConfig& config) {
  constexpr f64 operation = 128;  // of a warp, as multiply-adds
  const auto k = static_cast<f64>(ceil_div(problem.k(), config.depth) * config.depth);
  const f64 products = k * halves_of(problem);
  return tile_count(problem, config) *
         (config.is_scalar() ? (100 + 20 * products) * operation / warp_size
                             : 300 * operation + config.rows * config.columns * (products + 256));
}

}  // namespace cubist
