// What the GEMM model picks: for size classes, and on cards that it was not fitted to.
#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

import cubist.dispatch;
import cubist.kernels.gemm_model;
import cubist.kernels.matmul;

using namespace cubist;

namespace {

constexpr int h100_bandwidth = 3352;
constexpr int h200_bandwidth = 4814;

Target hopper(int bandwidth, int sms = 132) {
  Target target = sm_90a;
  target.memory_bandwidth = bandwidth;
  target.sm_count = sms;
  return target;
}

struct Linear {
  i64 n;
  i64 k;
  Activation activation = Activation::linear;

  [[nodiscard]] MatmulProblem problem(i64 m) const {
    const TensorView a{nullptr, DType::bf16, {m, k}};
    const TensorView b = TensorView{nullptr, DType::bf16, {n, k}}.transposed();
    return MatmulProblem::of(a, b, {nullptr, DType::bf16, matmul_extents(a, b, activation)},
                             {.activation = activation});
  }

  [[nodiscard]] MatmulProblem size_class(i64 m) const {
    return library::Matmul::dynamic(problem(m), op::Range::size_class);
  }
};

constexpr i64 most_tokens = 4096;

std::array<Linear, 4> llama_layer(Activation of_mlp) {
  return {{{6144, 4096}, {4096, 4096}, {28672, 4096, of_mlp}, {4096, 14336}}};
}

/// A class's bound reaches its code only where it is under a tile's rows.
i64 programs_of(const Target& target, const Linear& linear) {
  std::set<std::string> programs;
  std::set<std::string> configs;
  for (i64 m = 1; m <= most_tokens; m = linear.size_class(m).m() + 1) {
    const MatmulProblem problem = linear.size_class(m);
    const MatmulConfig config = matmul_candidates(target, problem).front();
    if (configs.insert(describe(config)).second || m <= 256 + 16) {
      programs.insert(describe(matmul_program(target, problem, config)));
    }
  }
  return std::ssize(programs);
}

/// An M of 1 has a program of its own anyway.
i64 shipped_entries_of(const std::string& card, const std::array<Linear, 4>& layer) {
  const DispatchTable table = DispatchTable::load("modules/dispatch/shipped.json");
  return std::ranges::count_if(table.entries(), [&](const TableEntry& entry) {
    const std::vector<i64>& shape = entry.key.shape;
    const auto is_it = [&](const Linear& one) { return one.n == shape[2] && one.k == shape[3]; };
    return entry.key.card.starts_with(card) && shape[1] > 1 && shape[1] <= most_tokens &&
           std::ranges::any_of(layer, is_it);
  });
}

f64 analytic_time(const Target& target, const GemmDescription& gemm, const PipelineConfig& config) {
  const std::vector<f32> terms = detail::estimate(target, gemm, config).terms;
  return std::accumulate(terms.begin(), terms.end(), 0.0);
}

}  // namespace

// With its norms and attention, which have tests of their own, the layer must stay within 150.
TEST_CASE("a Llama-3-8B layer's matmuls compile at most 136 programs for all token counts") {
  const Target target = hopper(GENERATE(h100_bandwidth, h200_bandwidth));
  CAPTURE(target.memory_bandwidth);
  const auto layer = llama_layer(Activation::linear);
  const bool is_h100 = target.memory_bandwidth == h100_bandwidth;
  i64 others = shipped_entries_of(is_h100 ? "NVIDIA H100" : "NVIDIA H200", layer);
  for (const Linear& linear : {layer[0], layer[1], layer[3]}) {
    others += programs_of(target, linear);
  }
  CHECK(others + programs_of(target, layer[2]) <= 136);
  CHECK(others + programs_of(target, llama_layer(Activation::swiglu)[2]) <= 136);
}

TEST_CASE("by the model, size classes keep 0.98 of the speed of exact picks") {
  const Target target = hopper(GENERATE(h100_bandwidth, h200_bandwidth));
  for (const Linear& linear : llama_layer(Activation::swiglu)) {
    f64 logarithms = 0;
    f64 count = 0;
    for (i64 m = 3; m <= most_tokens; m += 41) {
      const MatmulProblem exact = linear.problem(m);
      const auto time_of_pick = [&](const MatmulProblem& problem) {
        return detail::modelled_time(target, exact, matmul_candidates(target, problem).front());
      };
      logarithms += std::log(time_of_pick(exact) / time_of_pick(linear.size_class(m)));
      ++count;
    }
    CAPTURE(target.memory_bandwidth, linear.n, linear.k);
    CHECK(std::exp(logarithms / count) >= 0.98);
  }
}

TEST_CASE("every M has a size class, and all have under a thousand") {
  const i64 weight = GENERATE(1 << 20, 1 << 26);
  int classes = 0;
  for (i64 m = 1; m <= std::numeric_limits<i32>::max(); m = top_of_gemm_class(m, weight) + 1) {
    const i64 top = top_of_gemm_class(m, weight);
    REQUIRE(top >= m);
    REQUIRE(top_of_gemm_class(top, weight) == top);
    ++classes;
  }
  CHECK(classes < 1000);
}

TEST_CASE("on cards and shapes far from the fit, the network keeps near the analytic model") {
  const int sms = GENERATE(1, 4, 78, 114, 512);
  const Target target = hopper(GENERATE(900, 8000), sms);
  for (const auto [m, n, k] : {std::array<i64, 3>{1, 8, 8},
                               {4, 128256, 4096},
                               {300, 2000, 2000},
                               {64, 64, 1 << 22},
                               {1 << 22, 64, 64},
                               {1 << 16, 1 << 16, 1 << 16}}) {
    CAPTURE(sms, target.memory_bandwidth, m, n, k);
    const GemmDescription gemm{.m = m, .n = n, .k = k};
    const std::vector<PipelineConfig> configs = pipeline_candidates(target, gemm);
    REQUIRE(!configs.empty());
    const auto time = [&](const auto& config) { return analytic_time(target, gemm, config); };
    CAPTURE(describe(configs.front()));
    CHECK(time(configs.front()) <= 1.5 * time(std::ranges::min(configs, {}, time)));
  }
}
