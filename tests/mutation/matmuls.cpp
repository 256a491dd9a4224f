// The sample GEMM, and each kind of kernel that the library's matmul chooses among.
module;
#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module mutation;

import cubist.kernels.matmul;
import cubist.reference;
import samples.gemm;

namespace mutation {
namespace {

struct Sizes {
  i64 m = 0;
  i64 n = 0;
  i64 k = 0;
  int sm_count = 0;
};

struct Gemm {
  Target target = sm_90a;
  DType type = DType::bf16;
  std::optional<DType> result;
  Major major = Major::k;  ///< of both operands
  bool tf32 = false;
  bool has_epilogue = false;
  int shortfall = 0;  ///< further elements missing from N and K, which spoils their alignment
  bool any_m = false;
  std::optional<Sizes> sizes;
};

/// Two clusters, whose blocks lap their rings twice and whose teams each get three tiles.
Sizes sizes_for(const Gemm& gemm, const PipelineConfig& config) {
  const int tiles = config.ping_pong ? 7 : 3;
  const int slots = 2 * config.stage_count(gemm.target) + 1;
  const bool is_persistent = config.cluster_layers == 1;
  const i64 steps = std::max<i64>(ceil_div(slots, is_persistent ? tiles : 1), 3);
  const i64 rows = 2 * config.cluster_rows * config.tile_rows;
  const i64 columns = tiles * config.cluster_columns * config.tile_columns;
  return {
      .m = config.swapped ? columns : rows,
      .n = config.swapped ? rows : columns,
      .k = steps * config.splits * config.cluster_layers * config.step_bytes / size_of(gemm.type),
      .sm_count = 2 * config.cluster_size() / config.blocks_per_sm};
}

/// Two blocks, which fill each of their buffers three or four times.
Sizes sizes_for(const Gemm& /*gemm*/, const BufferedConfig& config) {
  return {.m = 2 * stage_extent(config, InputIdent::lhs),
          .n = stage_extent(config, InputIdent::rhs),
          .k = 7 * config.tile.k,
          .sm_count = 2};
}

/// Two blocks, whose warps each take three steps.
Sizes sizes_for(const Gemm& /*gemm*/, const SmallConfig& config) {
  return {.m = 4 * config.rows, .n = 2 * config.columns, .k = 4 * config.depth, .sm_count = 2};
}

/// The operands as a matmul takes them, from the tensors as they are stored.
struct Operands {
  TensorView a;
  TensorView b;
  TensorView out;
  MatmulOptions options;

  Operands(const Gemm& gemm, Subject::Views stored)
      : a(gemm.major == Major::k ? stored[0] : stored[0].transposed()),
        b(gemm.major == Major::k ? stored[1].transposed() : stored[1]),
        out(stored.back()) {
    if (gemm.has_epilogue) {
      options = {.alpha = 2,
                 .beta = -1,
                 .c = stored[2],
                 .bias = stored[3],
                 .activation = Activation::relu};
    }
    options.tf32 = gemm.tf32;
  }

  [[nodiscard]] bool is_right() const {
    const reference::Epilogue epilogue{
        .alpha = options.alpha,
        .beta = options.beta,
        .c = options.c,
        .bias = options.bias,
        .activation = options.activation == Activation::relu ? reference::relu : reference::linear};
    return reference::check_matmul(a, b, out, epilogue).passed();
  }
};

/// All of a subject but its program. The last tiles overhang.
Subject problem_for(const Gemm& gemm, const Sizes& whole) {
  const i64 m = whole.m - 8;
  const i64 n = whole.n - 8 - gemm.shortfall;
  const i64 k = whole.k - 16 - gemm.shortfall;
  const DType result = gemm.result.value_or(matmul_result_type(gemm.type));

  Subject subject{.sm_count = whole.sm_count, .is_right = [=](Subject::Views views) {
                    return Operands{gemm, views}.is_right();
                  }};
  const auto add = [&](DType type, const Extents& extents) {
    subject.tensors.push_back(reference::random_integers(type, extents, subject.tensors.size()));
  };
  add(gemm.type, gemm.major == Major::k ? Extents{m, k} : Extents{k, m});
  add(gemm.type, gemm.major == Major::k ? Extents{n, k} : Extents{k, n});
  if (gemm.has_epilogue) {
    add(result, {m, n});
    add(result, {n});
  }
  add(result, {m, n});
  return subject;
}

/// A program for any M is expanded for fewer rows than it then gets.
MatmulProblem expanded_for(Operands given, bool any_m) {
  const i64 m = any_m ? 16 : given.out.extent(0);
  if (given.options.c) {
    given.options.c = given.options.c->slice(0, 0, m);
  }
  MatmulProblem problem =
      MatmulProblem::of(given.a.slice(0, 0, m), given.b, given.out.slice(0, 0, m), given.options);
  problem.any_m = any_m;
  return problem;
}

Subject library_matmul(const Gemm& gemm, const MatmulConfig& config) {
  const auto usual = [&](const auto& either) { return sizes_for(gemm, either); };
  Subject subject = problem_for(gemm, gemm.sizes.value_or(std::visit(usual, config)));
  subject.program = matmul_program(
      gemm.target, expanded_for({gemm, views_of(subject.tensors)}, gemm.any_m), config);
  subject.arguments = [=](Subject::Views views) {
    const Operands operands{gemm, views};
    return matmul_arguments(operands.a, operands.b, operands.out, operands.options);
  };
  return subject;
}

Subject sample_gemm(const Target& target) {
  const Gemm gemm;
  const PipelineConfig like{.stages = 4, .cluster_rows = target.has(Feature::clusters) ? 2 : 1};
  Subject subject = problem_for(gemm, sizes_for(gemm, like));
  const Operands given{gemm, views_of(subject.tensors)};
  subject.program = expand(target, samples::gemm, given.a, given.b, given.out);
  subject.arguments = [=](Subject::Views views) {
    const Operands operands{gemm, views};
    return std::vector<KernelArgument>{operands.a, operands.b, operands.out};
  };
  return subject;
}

void enrol_pipelined(Enrol enrol) {
  const auto add = [&](const std::string& name, const PipelineConfig& config,
                       const Gemm& gemm = {}) {
    enrol("matmul-" + name, [&] { return library_matmul(gemm, config); });
  };
  const PipelineConfig solo{.tile_rows = 64, .tile_columns = 64, .stages = 2, .consumers = 1};
  add("deferred-pair", {.stages = 3, .cluster_rows = 2, .defers_stores = true});
  add("mn-major", {.tile_columns = 192, .stages = 3}, {.major = Major::mn});
  add("tall-pair", {.tile_rows = 256, .tile_columns = 64, .stages = 2, .cluster_columns = 2},
      {.result = DType::f32});
  add("epilogue", {.tile_columns = 128, .stages = 3, .cluster_rows = 2},
      {.type = DType::f16, .has_epilogue = true});
  add("ping-pong", {.tile_rows = 64, .tile_columns = 64, .stages = 2, .ping_pong = true});
  add("ping-pong-pair", {.tile_columns = 32, .stages = 4, .ping_pong = true, .cluster_rows = 2});
  add("layers", {.tile_columns = 64, .stages = 2, .cluster_layers = 2});
  add("splits", {.tile_columns = 64, .stages = 2, .splits = 2});
  // A data-parallel wave, and then four tiles for three blocks.
  add("stream-k", {.tile_columns = 64, .stages = 2, .stream_k = true},
      {.has_epilogue = true, .sizes = Sizes{.m = 128, .n = 448, .k = 320, .sm_count = 3}});
  add("swapped",
      {.tile_rows = 64, .tile_columns = 16, .consumers = 1, .swapped = true, .blocks_per_sm = 2});
  add("packed", solo, {.shortfall = 1});
  add("fp8", solo, {.type = DType::e4m3});
  add("tf32", solo, {.type = DType::f32, .tf32 = true});
  add("i8", solo, {.type = DType::i8});
  add("any-m-pair", {.tile_columns = 64, .stages = 3, .cluster_rows = 2},
      {.has_epilogue = true, .any_m = true});
  add("any-m-splits", {.tile_columns = 64, .stages = 2, .splits = 2}, {.any_m = true});
  add("any-m-packed", solo, {.shortfall = 1, .any_m = true});
}

void enrol_buffered(Enrol enrol) {
  const auto add = [&](const std::string& name, Loading loading, const Gemm& gemm) {
    const Stage stage{.tile = {.m = 16, .n = 16, .k = 32}, .warp_rows = 2, .warp_columns = 2};
    enrol("matmul-" + name, [&] { return library_matmul(gemm, BufferedConfig{stage, loading}); });
  };
  add("async-cyclic", Loading::async_cyclic, {.target = sm_80, .has_epilogue = true});
  add("sync-cyclic", Loading::sync_cyclic, {.target = sm_80, .type = DType::e4m3});
  add("sync-strided", Loading::sync_strided, {.target = sm_89, .shortfall = 1});
  add("f32-tma", Loading::tma, {.type = DType::f32});
  add("f32-slices", Loading::async_slices, {.type = DType::f32});
  add("any-m-sm80", Loading::async_cyclic, {.target = sm_80, .any_m = true});
}

}  // namespace

Tensor dequantised(const TensorView& matrix, const TensorView& scales, i64 rows, i64 columns) {
  std::vector<f64> values = reference::values_of(matrix);
  const std::vector<f64> factors = reference::values_of(scales);
  const i64 width = matrix.extent(1);
  const i64 blocks_across = scales.extent(1);
  for (i64 i = 0; i < std::ssize(values); ++i) {
    values[i] *= factors[(i / width / rows * blocks_across) + (i % width / columns)];
  }
  return Device::simulator().upload(values, matrix.extents());
}

void enrol_matmuls(Enrol enrol) {
  enrol("sample-pair", [] { return sample_gemm(sm_90a); });
  enrol("sample-sm80", [] { return sample_gemm(sm_80); });
  enrol_pipelined(enrol);
  enrol_buffered(enrol);
  enrol("matmul-small", [] { return library_matmul({}, SmallConfig{}); });
}

}  // namespace mutation
