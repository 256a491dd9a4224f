// Random GEMMs, and kernels for them whose extents are all dynamic, so that each compiles once.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <vector>

module cubist.bench.picks;

namespace cubist::bench {
namespace {

enum class Fused : u8 { nothing, bias_relu, residual, swiglu };

/// GEMMs that differ only in their extents.
struct Family {
  const char* name;
  f64 share;  ///< of the trials
  DType stage = DType::bf16;
  Major a = Major::k;
  Major b = Major::k;
  bool is_batched = false;
  Fused fused = Fused::nothing;
  bool has_odd_n = false;  ///< so that the output's rows are not aligned

  [[nodiscard]] DType input() const { return stage == DType::tf32 ? DType::f32 : stage; }
  [[nodiscard]] DType output() const { return stage == DType::tf32 ? DType::f32 : DType::bf16; }
};

constexpr std::array<Family, 10> families{{
    {.name = "plain", .share = 64},
    {.name = "nn", .share = 5, .b = Major::mn},
    {.name = "tn", .share = 4, .a = Major::mn, .b = Major::mn},
    {.name = "batched", .share = 4, .is_batched = true},
    {.name = "fp8", .share = 5, .stage = DType::e4m3},
    {.name = "tf32", .share = 3, .stage = DType::tf32},
    {.name = "bias", .share = 5, .fused = Fused::bias_relu},
    {.name = "residual", .share = 5, .fused = Fused::residual},
    {.name = "swiglu", .share = 5, .fused = Fused::swiglu},
    {.name = "odd", .share = 5, .has_odd_n = true},
}};

/// Of common models' hidden states, projections and MLPs.
constexpr std::array<i64, 24> model_widths{512,  768,  1024,  1280,  1536,  2048,  2304,  2560,
                                           3072, 3584, 4096,  4608,  5120,  6144,  7168,  8192,
                                           8960, 9728, 11008, 12288, 13824, 14336, 22016, 28672};

/// A larger GEMM takes too long to time.
constexpr f64 most_multiply_adds = 0x1p40;

GemmDescription random_gemm(std::mt19937_64& engine, const Family& family) {
  const auto one_in = [&](u64 count) { return engine() % count == 0; };
  GemmDescription gemm{.stage = family.stage,
                       .output = family.output(),
                       .a = {.major = family.a},
                       .b = {.major = family.b},
                       .matrix_inputs = family.fused == Fused::residual ? 1 : 0,
                       .vector_inputs = family.fused == Fused::bias_relu ? 1 : 0,
                       .is_aligned = !family.has_odd_n};
  if (family.fused == Fused::bias_relu || family.fused == Fused::swiglu) {
    gemm.activation = family.fused == Fused::swiglu ? Activation::swiglu : Activation::relu;
  }

  const bool is_plain = &family == families.data();
  const i64 vector = family.stage == DType::e4m3 || family.fused == Fused::swiglu ? 16 : 8;
  const i64 multiple = one_in(is_plain ? 4 : 1) && !one_in(4) ? 128 : vector;
  const f64 least_m = family.a == Major::mn ? 128 : std::array{1, 16, 64, 512}.at(engine() % 4);
  gemm.m = log_uniform(engine, least_m, 16384, family.a == Major::mn ? multiple : 1);
  gemm.m = gemm.m > 128 && one_in(3) ? ceil_div(gemm.m, 128) * 128 : gemm.m;
  gemm.n = log_uniform(engine, 256, 16384, multiple);
  gemm.k = log_uniform(engine, 256, 16384, multiple);
  if (family.is_batched) {
    gemm.batches = log_uniform(engine, 2, 256, 1);
    gemm.m = log_uniform(engine, 16, 2048, 16);
    gemm.n = log_uniform(engine, 64, 2048, 64);
    gemm.k = log_uniform(engine, 64, 2048, 64);
  } else if (engine() % 5 < 2) {
    gemm.n = model_widths.at(engine() % model_widths.size());
    gemm.k = model_widths.at(engine() % (model_widths.size() - 2));
  } else if (one_in(4)) {  // deep, with few tiles
    gemm.m = log_uniform(engine, 32, 1024, 32);
    gemm.n = log_uniform(engine, 64, 1024, 64);
    gemm.k = log_uniform(engine, 4096, 131072, multiple);
  } else if (one_in(12)) {  // tall
    gemm.m = log_uniform(engine, 8192, 131072, 128);
    gemm.n = log_uniform(engine, 32, 512, 32);
  }

  gemm.n += family.has_odd_n ? 1 : 0;

  const auto straddles = [&](i64 pitch) { return pitch * size_of(family.stage) % 128 != 0; };
  gemm.a.straddles_lines = straddles(family.a == Major::k ? gemm.k : gemm.m);
  gemm.b.straddles_lines = straddles(family.b == Major::k ? gemm.k : gemm.n);
  return gemm;
}

bool is_close(const GemmDescription& gemm, const Workload& row) {
  return row.op == "gemm" && row.number("n") == gemm.n && row.number("k") == gemm.k &&
         10 * std::abs(row.number("m") - gemm.m) <= row.number("m");
}

/// [batches, rows, columns], or without the first axis.
TensorView matrices(const Family& family, DType dtype, i64 batches, i64 rows, i64 columns) {
  return {nullptr, dtype,
          family.is_batched ? Extents{batches, rows, columns} : Extents{rows, columns}};
}

/// The library's kernels load only the rows that a small M has. These do so for a few bounds on it.
std::optional<i64> most_rows(i64 m, const PipelineConfig& config) {
  const auto bound = static_cast<i64>(std::bit_ceil<u64>(std::max<i64>(m, 8)));
  const bool is_trimmed =
      !config.swapped && config.cluster_columns == 1 && bound < config.tile_rows;
  return is_trimmed ? std::optional{bound} : std::nullopt;
}

template <MatmulPrecision MP>
Program expand_as(const Target& target, const Family& family, i64 m, const PipelineConfig& config) {
  using Input = InMatrices<typename MP::Input>;
  using Output = MP::Output;
  const auto kernel = [&](Scope& s, Input a, Input b, InMatrices<Output> addend,
                          OutMatrices<Output> out) {
    using Source = TileSource<typename MP::Stage>;
    const Source lhs = Source::of(family.a == Major::k ? a : a.transposed(), most_rows(m, config));
    const Source rhs = Source::of(family.b == Major::k ? b : b.transposed());
    Epilogue<> epilogue;
    if (family.fused == Fused::swiglu) {
      epilogue = epilogues::swiglu();
    } else if (family.fused == Fused::residual) {
      epilogue = epilogues::residual(addend);
    } else if (family.fused == Fused::bias_relu) {
      const In<Output> bias = addend.select(0, 0).template with_rank<1>();
      epilogue = epilogues::bias(bias).then(epilogues::relu());
    }
    pipelined_matmul<MP>(s, config, lhs, rhs, out, epilogue);
  };
  const auto spec = [&](DType dtype) {
    const Dimension row = dynamic.multiple_of(16 / size_of(dtype));
    return family.is_batched ? shape(dynamic, dynamic, row) : shape(dynamic, row);
  };
  const TensorSpec result = family.has_odd_n ? shape(dynamic, dynamic) : spec(family.output());
  return expand(target, kernel, spec(family.input()), spec(family.input()), result, result);
}

Program program_of(const Target& target, const Family& family, i64 m,
                   const PipelineConfig& config) {
  if (family.stage == DType::tf32) {
    return expand_as<Precision<f32, f32, tf32>>(target, family, m, config);
  }
  return family.stage == DType::e4m3 ? expand_as<Precision<e4m3, bf16>>(target, family, m, config)
                                     : expand_as<Precision<bf16>>(target, family, m, config);
}

Trial trial_of(const Target& target, const Family& family, const GemmDescription& gemm) {
  const auto operand = [&](Major major, i64 rows) {
    return major == Major::k ? matrices(family, family.input(), gemm.batches, rows, gemm.k)
                             : matrices(family, family.input(), gemm.batches, gemm.k, rows);
  };
  const auto result = [&](i64 rows) {
    const i64 columns = family.fused == Fused::swiglu ? gemm.n / 2 : gemm.n;
    return matrices(family, family.output(), gemm.batches, rows, columns);
  };
  Trial trial{
      .gemm = gemm,
      .candidates = pipeline_candidates(target, gemm),
      .family = family.name,
      .name_program =
          [m = gemm.m](const PipelineConfig& config) {
            return detail::concat(describe(config), " rows ", most_rows(m, config).value_or(0));
          },
      .expand = [target, &family,
                 m = gemm.m](const auto& config) { return program_of(target, family, m, config); },
      .layouts = {operand(family.a, gemm.m), operand(family.b, gemm.n),
                  result(family.fused == Fused::residual ? gemm.m : 1), result(gemm.m)},
      .arguments =
          [](const auto& tensors) {
            return std::vector<KernelArgument>(tensors.begin(), tensors.end());
          }};
  if (family.b == Major::k && family.fused == Fused::nothing && family.stage == DType::bf16 &&
      !family.has_odd_n) {
    trial.for_cublas = GemmShape{.batch = static_cast<int>(gemm.batches),
                                 .m = static_cast<int>(gemm.m),
                                 .n = static_cast<int>(gemm.n),
                                 .k = static_cast<int>(gemm.k)};
  }
  return trial;
}

}  // namespace

i64 log_uniform(std::mt19937_64& engine, f64 least, f64 most, i64 multiple) {
  const f64 fraction = static_cast<f64>(engine() >> 11) * 0x1p-53;
  return ceil_div(std::llround(least * std::pow(most / least, fraction)), multiple) * multiple;
}

std::vector<Trial> random_gemms(const Target& target, std::mt19937_64& engine, int count,
                                const std::vector<Workload>& avoided, const std::string& only) {
  if (!only.empty() && std::ranges::find(families, only, &Family::name) == families.end()) {
    throw InputError("there is no family of GEMMs called " + only);
  }
  std::array<f64, families.size()> shares{};
  std::ranges::transform(families, shares.begin(), [&](const Family& family) {
    return only.empty() || only == family.name ? family.share : 0;
  });
  std::discrete_distribution<std::size_t> any_family(shares.begin(), shares.end());
  std::vector<Trial> trials;
  while (std::ssize(trials) < count) {
    const Family& family = families.at(any_family(engine));
    const GemmDescription gemm = random_gemm(engine, family);
    const i64 largest =
        gemm.batches * std::max({gemm.m * gemm.k, gemm.n * gemm.k, gemm.m * gemm.n});
    if (static_cast<f64>(gemm.batches * gemm.m * gemm.n * gemm.k) <= most_multiply_adds &&
        largest <= (i64{1} << 28) &&
        std::ranges::none_of(avoided, [&](const Workload& row) { return is_close(gemm, row); })) {
      trials.push_back(trial_of(target, family, gemm));
    }
  }
  return trials;
}

}  // namespace cubist::bench
