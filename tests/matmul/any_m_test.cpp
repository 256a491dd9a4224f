// Programs that leave M to their launches.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_container_properties.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

import cubist.matmul_harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

constexpr i64 n = 72;
constexpr i64 k = 136;

struct Operands {
  Guarded a;
  Guarded b;
  Guarded out;

  Operands(const Device& device, const Trial& trial, i64 m)
      : a(guarded_integers(device, trial.dtype, with_rows(trial.a, m), 1, trial.a_storage)),
        b(guarded_integers(device, trial.dtype, trial.b, 2, trial.b_storage)),
        out(Guarded::poisoned(device, matmul_result_type(trial.dtype),
                              matmul_extents(a.on_host(), b.on_host()), trial.out_storage)) {}

  static Extents with_rows(Extents extents, i64 m) {
    extents[extents.size() - 2] = m;
    return extents;
  }

  [[nodiscard]] MatmulProblem for_any_m(const MatmulOptions& options = {}) const {
    MatmulProblem problem =
        MatmulProblem::of(a.on_device(), b.on_device(), out.on_device(), options);
    problem.any_m = true;
    return problem;
  }
};

/// One program, made for the trial's own M, at several others.
void check_other_ms(const Trial& trial) {
  const Device device = small_device();
  const Operands typical{device, trial, trial.a[trial.a.size() - 2]};
  const Executable kernel =
      device.load(matmul_program(trial.target, typical.for_any_m(), trial.config));
  for (const i64 m : {0, 1, 37, 300}) {
    CAPTURE(m);
    const Operands x{device, trial, m};
    kernel(x.a.on_device(), x.b.on_device(), x.out.on_device());
    check_holds(x.out, exact_product(x.a, x.b));
  }
  CHECK_THAT(kernel.warnings(), Catch::Matchers::IsEmpty());
}

}  // namespace

TEST_CASE("one program is exact for any M, with each way to cut up the work") {
  const PipelineConfig narrow{.tile_rows = 64, .tile_columns = 32, .consumers = 1};
  const auto with = [&](auto PipelineConfig::* field, auto value) {
    PipelineConfig config = narrow;
    config.*field = value;
    return config;
  };
  for (const PipelineConfig& config :
       {with(&PipelineConfig::swapped, true), with(&PipelineConfig::splits, 2),
        with(&PipelineConfig::cluster_rows, 2), with(&PipelineConfig::cluster_layers, 2),
        with(&PipelineConfig::blocks_per_sm, 2),
        PipelineConfig{.tile_rows = 64, .tile_columns = 32, .ping_pong = true},
        PipelineConfig{.defers_stores = true}}) {
    INFO(describe(config));
    check_other_ms({.a = {16, k}, .b = {k, n}, .config = config});
  }
}

TEST_CASE("one program is exact for any M, in each layout") {
  const Target target = GENERATE(sm_90a, sm_80);
  const Storage storage = GENERATE(Storage::rows, Storage::columns, Storage::unaligned_rows,
                                   Storage::unaligned_columns);
  CAPTURE(target.compute_capability, storage);
  check_other_ms({.a = {2, 200, 40},
                  .b = {2, 40, 24},
                  .a_storage = storage,
                  .out_storage = storage,
                  .target = target});
}

TEST_CASE("one program is exact for any M, in each type") {
  check_other_ms(
      {.a = {64, 48}, .b = {48, 24}, .dtype = GENERATE(DType::f32, DType::e4m3, DType::i8)});
}

TEST_CASE("an epilogue's tensors follow a dynamic M") {
  const Device device = small_device();
  const Trial trial{.a = {128, k}, .b = {k, n}, .target = GENERATE(sm_90a, sm_80)};
  std::optional<Executable> kernel;
  for (const i64 m : {128, 1, 261}) {
    const Operands x{device, trial, m};
    const Guarded c = guarded_integers(device, DType::bf16, {m, n}, 3);
    const Guarded one_row = guarded_integers(device, DType::bf16, {1, n}, 4);
    const Guarded scales = guarded_integers(device, DType::f32, {1, m}, 5);
    const MatmulOptions options{.beta = 2,
                                .c = c.on_device(),
                                .row_scales = scales.on_device().select(0, 0),
                                .residual = one_row.on_device()};
    if (!kernel) {
      kernel = device.load(matmul_program(trial.target, x.for_any_m(options)));
    }
    kernel->launch({},
                   matmul_arguments(x.a.on_device(), x.b.on_device(), x.out.on_device(), options));

    std::vector<f64> exact = exact_product(x.a, x.b);
    const std::vector<f64> factors = scales.values();
    const std::vector<f64> addends = c.values();
    const std::vector<f64> row = one_row.values();
    for (std::size_t i = 0; i < exact.size(); ++i) {
      exact[i] = exact[i] * factors[i / n] + 2 * addends[i] + row[i % n];
    }
    check_holds(x.out, exact);
  }
}

TEST_CASE("a launch refuses an M that differs between tensors, or is too large") {
  const Device device = Device::simulator();
  const Target target = GENERATE(sm_90a, sm_80);
  const Tensor b = device.allocate(DType::bf16, {k, n});
  const auto rows = [](u64 address, i64 m, i64 columns) {
    return TensorView{reinterpret_cast<void*>(address << 50), DType::bf16, {m, columns}};
  };
  const auto for_any_m = [&](i64 m) {
    MatmulProblem problem = MatmulProblem::of(rows(1, m, k), b, rows(2, m, n));
    problem.any_m = true;
    return matmul_program(target, problem);
  };
  const Executable kernel = device.load(for_any_m(64));
  CHECK_THROWS_WITH(kernel.workspace_bytes(rows(1, 5, k), b, rows(2, 6, n)),
                    ContainsSubstring("a has 5 rows, but out has 6"));
  CHECK_THROWS_WITH(kernel.workspace_bytes(rows(1, i64{1} << 31, k), b, rows(2, i64{1} << 31, n)),
                    ContainsSubstring("M is 2147483648, but this matmul takes up to"));
  CHECK_THROWS_WITH(for_any_m(1), ContainsSubstring("a typical M of at least 2"));
}
