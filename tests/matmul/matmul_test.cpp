// Shapes, types and layouts.
#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <cstddef>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <variant>
#include <vector>

import cubist.reference;
import cubist.matmul_harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

TEST_CASE("matmul is exact when each block has three tiles and wraps its ring twice") {
  const auto [dtype, b_storage, defers] =
      GENERATE(table<DType, Storage, bool>({{DType::bf16, Storage::columns, true},
                                            {DType::bf16, Storage::rows, false},
                                            {DType::f16, Storage::rows, true}}));
  const Device device = small_device();
  const i64 rows = 128 * (device.is_simulator() ? 4 : device.target().sm_count);
  check_exact({.a = {rows, 9 * 64},
               .b = {9 * 64, 3 * 256},
               .dtype = dtype,
               .b_storage = b_storage,
               .config = PipelineConfig{.stages = 4, .cluster_rows = 2, .defers_stores = defers}});
}

TEST_CASE("matmul is exact in configs that no candidate has, with tails on all three axes") {
  const PipelineConfig config = GENERATE(
      PipelineConfig{.tile_columns = 128, .stages = 2, .cluster_rows = 2, .cluster_columns = 2},
      PipelineConfig{.tile_rows = 64, .stages = 1, .consumers = 1, .band = 2},
      PipelineConfig{.tile_columns = 128, .step_bytes = 256, .ping_pong = true, .cluster_rows = 2},
      PipelineConfig{.tile_rows = 64, .tile_columns = 64, .consumers = 1, .cluster_layers = 8},
      PipelineConfig{.tile_rows = 128, .tile_columns = 32, .consumers = 1, .blocks_per_sm = 2},
      PipelineConfig{.tile_columns = 40, .splits = 7});
  const bool turned = GENERATE(true, false);
  CAPTURE(turned);
  check_exact({.a = {300, 200},
               .b = {200, 520},
               .a_storage = turned ? Storage::columns : Storage::rows,
               .b_storage = turned ? Storage::rows : Storage::columns,
               .config = config});
}

TEST_CASE("matmul is exact on a seeded sweep of awkward shapes, types and layouts") {
  constexpr std::array types{DType::bf16, DType::f16,  DType::f32, DType::f32,
                             DType::e4m3, DType::e5m2, DType::i8};
  const int seed = GENERATE(range(0, 56));
  std::mt19937 random(seed);
  const auto extent = [&] { return random() % 4 == 0 ? 1 + random() % 9 : 1 + random() % 200; };
  const auto storage = [&] {
    return static_cast<Storage>(random() % 2 == 0 ? random() % 2 : random() % 5);
  };
  const i64 k = extent();
  Trial trial{.a = {extent(), k},
              .b = {k, extent()},
              .dtype = types[seed % types.size()],
              .result = seed % 3 == 0 ? std::optional{DType::f32} : std::nullopt,
              .a_storage = storage(),
              .b_storage = storage(),
              .out_storage = storage(),
              .tf32 = seed % types.size() == 3,
              .target = std::array{sm_90a, sm_80, sm_90a,
                                   seed < 28 ? sm_89 : sm_120}[seed / types.size() % 4]};
  CAPTURE(seed, trial.a[0], k, trial.b[1], name_of(trial.dtype), name_of(trial.target));
  // The best of each kernel, whichever of the two the library would take, and a few of the rest.
  std::array<bool, 2> tried{};
  int others = 2;
  check_candidates(trial, [&](const MatmulConfig& config) {
    const u32 odds = std::holds_alternative<PipelineConfig>(config) ? 60 : 6;
    return !std::exchange(tried[config.index()], true) || (random() % odds == 0 && others-- > 0);
  });
}

TEST_CASE("matmul takes operands that repeat along any axis") {
  const Device device = small_device();
  const Target target = GENERATE(sm_90a, sm_80);
  const auto [a_stored, b_stored] = GENERATE(table<Extents, Extents>(
      {{{1, 136}, {136, 72}}, {{70, 1}, {136, 72}}, {{70, 136}, {1, 72}}, {{70, 136}, {136, 1}}}));
  const Guarded a = guarded_integers(device, DType::bf16, a_stored, 1);
  const Guarded b = guarded_integers(device, DType::bf16, b_stored, 2);
  const TensorView lhs = a.on_device().broadcast_to({70, 136});
  const TensorView rhs = b.on_device().broadcast_to({136, 72});
  const Guarded out = Guarded::poisoned(device, DType::bf16, {70, 72});
  const auto problem = MatmulProblem::of(lhs, rhs, out.on_device());
  const std::vector<MatmulConfig> candidates = matmul_candidates(target, problem);
  const MatmulConfig packing = *std::ranges::find_if(candidates, [](const MatmulConfig& config) {
    const auto* buffered = std::get_if<BufferedConfig>(&config);
    return buffered == nullptr || !buffered->is_synchronous();
  });
  for (const auto& config : {std::optional{packing}, std::optional<MatmulConfig>{}}) {
    device.fill_bytes(out.on_device(), 0);
    device.load(matmul_program(target, problem, config))(lhs, rhs, out.on_device());
    check_holds(out, reference::values_of(reference::matmul(a.on_host().broadcast_to({70, 136}),
                                                            b.on_host().broadcast_to({136, 72}))));
  }
}

TEST_CASE("batches that share b become rows of one product") {
  const Device device = small_device();
  const Tensor a = reference::random_integers(DType::f16, {3, 5, 2, 64}, 1);
  const Tensor b = reference::random_integers(DType::f16, {64, 24}, 2);
  const Tensor c = reference::random_integers(DType::f32, {3, 5, 2, 24}, 3);
  const Tensor lhs = device.upload(a);
  const Tensor rhs = device.upload(b);
  const Tensor out = device.upload(c);
  CHECK(MatmulProblem::of(lhs, rhs, out, {.beta = 2, .c = out}).m() == 30);
  CHECK(MatmulProblem::of(lhs.slice(1, 0, 4), rhs, out.slice(1, 0, 4)).m() == 2);

  matmul(device, lhs, rhs, out, {.beta = 2, .c = out});
  const std::vector<f32> found = device.download<f32>(out);
  CHECK(std::vector<f64>(found.begin(), found.end()) ==
        reference::values_of(reference::matmul(a, b, {.beta = 2, .c = c})));
}

TEST_CASE("matmul takes single rows, single columns and a K of one") {
  const Storage storage = GENERATE(Storage::rows, Storage::columns);
  for (const auto& [m, n, k] :
       {std::array{1, 40, 24}, {40, 1, 24}, {40, 24, 1}, {1, 1, 1}, {64, 64, 24}, {64, 64, 64}}) {
    CAPTURE(storage, m, n, k);
    std::array<bool, 2> tried{};
    check_candidates(
        {.a = {m, k}, .b = {k, n}, .a_storage = storage, .b_storage = storage},
        [&](const MatmulConfig& config) { return !std::exchange(tried[config.index()], true); });
  }
}

TEST_CASE("matmul broadcasts batches, and takes empty tensors") {
  const MatmulConfig config =
      GENERATE(MatmulConfig{PipelineConfig{.tile_columns = 64}},
               MatmulConfig{PipelineConfig{.tile_columns = 64, .splits = 2, .swapped = true}},
               MatmulConfig{BufferedConfig{{.tile = {32, 32, 64}}, Loading::sync_strided}});
  const auto check = [&](const Extents& a, const Extents& b, Storage b_storage = Storage::columns) {
    check_exact({.a = a, .b = b, .b_storage = b_storage, .config = config});
  };
  check({3, 70, 100}, {3, 100, 72});
  check({2, 1, 70, 40}, {3, 40, 72});
  check({2, 3, 70, 40}, {40, 72}, Storage::unaligned_columns);
  check({70, 40}, {2, 2, 2, 2, 40, 8}, Storage::rows);
  check({5, 0, 7}, {5, 7, 9});
  check({20, 0}, {0, 24});
}

TEST_CASE("f32 is exact unless tf32 is asked for, which rounds to nearest") {
  const Device device = test_device();
  const f32 nearer_the_next = 1 + 0x1.8p-11F;
  const Tensor a = device.upload(std::vector(64 * 64, nearer_the_next), {64, 64});
  const Tensor ones = device.upload(std::vector(64 * 64, 1.0F), {64, 64});
  const Tensor out = device.allocate(DType::f32, {64, 64});
  const Target target = GENERATE(sm_90a, sm_80);

  matmul(device, a, ones.transposed(), out, {.features = target});
  CHECK(device.download<f32>(out).back() == 64 * nearer_the_next);
  matmul(device, a, ones.transposed(), out, {.tf32 = true, .features = target});
  CHECK(device.download<f32>(out).back() == 64 * (1 + 0x1p-10F));
}

TEST_CASE("long fp8 sums keep terms that the tensor cores alone would drop") {
  const Device device = test_device({.exact_mma = true});
  constexpr int depth = 1024;
  std::vector row(depth, e4m3{0.25});
  row.front() = e4m3{256};
  const Tensor x = device.upload(row, {1, depth});
  const Tensor out = device.allocate(DType::f32, {1, 1});
  const MatmulProblem problem = MatmulProblem::of(x, x.transposed(), out);
  device.load(matmul_program(sm_90a, problem, PipelineConfig{}))
      .launch({}, matmul_arguments(x, x.transposed(), out));
  // Only the first step's small terms stand beside the large one.
  CHECK(device.download<f32>(out).front() >= 65536 + (depth - 128) * 0.0625F);
}

TEST_CASE("stream-K is exact for integer sums, promoted ones and tf32, into unaligned rows") {
  const DType dtype = GENERATE(DType::i8, DType::e4m3, DType::f32);
  check_exact({.a = {70, 1400},
               .b = {1400, 75},
               .dtype = dtype,
               .out_storage = Storage::unaligned_rows,
               .tf32 = dtype == DType::f32,
               .config = PipelineConfig{.tile_columns = 32, .stream_k = true}});
}

TEST_CASE("a split K gives the same bits under any schedule, in a workspace of the caller's") {
  const Tensor a = reference::random_normal(DType::bf16, {40, 2048}, 1);
  const Tensor b = reference::random_normal(DType::bf16, {2048, 64}, 2);
  const PipelineConfig config = GENERATE(PipelineConfig{.tile_columns = 64, .splits = 5},
                                         PipelineConfig{.tile_columns = 64, .cluster_layers = 4});
  const auto result = [&](u64 seed) {
    const Device device = test_device({.seed = seed});
    const Tensor left = device.upload(a);
    const Tensor right = device.upload(b);
    const Tensor out = device.allocate(DType::f32, {40, 64});
    const auto arguments = matmul_arguments(left, right, out);
    const Executable kernel =
        device.load(matmul_program(sm_90a, MatmulProblem::of(left, right, out), config));
    CHECK((kernel.workspace_bytes(arguments) > 0) == (config.splits > 1));
    const Tensor workspace = device.allocate(DType::u8, {kernel.workspace_bytes(arguments)});
    kernel.launch({.workspace = workspace}, arguments);
    return device.download<f32>(out);
  };
  const bool same = result(1) == result(2);
  CHECK(same);
}

TEST_CASE("matmul refuses what it cannot do, with the reason") {
  const Device device = Device::simulator();
  const Tensor square = device.allocate(DType::bf16, {16, 16});
  const Tensor odd = device.allocate(DType::bf16, {16, 13});
  const Tensor doubles = device.allocate(DType::f64, {16, 16});
  const Tensor bytes = device.allocate(DType::i8, {16, 16});
  const Tensor words = device.allocate(DType::i32, {16, 16});
  const Tensor out = device.allocate(DType::bf16, {16, 16});

  CHECK_THROWS_WITH(matmul(device, odd, square, out),
                    ContainsSubstring("bf16[16, 13]") && ContainsSubstring("bf16[16, 16]"));
  CHECK_THROWS_WITH(matmul(device, doubles, doubles, out), ContainsSubstring("a is f64[16, 16]"));
  CHECK_THROWS_WITH(matmul(device, square, square, words),
                    ContainsSubstring("writes bf16 or f32, not i32"));
  CHECK_THROWS_WITH(matmul(device, square, square, odd), ContainsSubstring("shape of out"));
  CHECK_THROWS_WITH(matmul(device, square, square, out, {.beta = 1}), ContainsSubstring("no c"));
  CHECK_THROWS_WITH(matmul(device, square, square, out, {.beta = 1, .c = odd}),
                    ContainsSubstring("c is bf16[16, 13]"));
  CHECK_THROWS_WITH(matmul(device, square, square, out, {.bias = square}),
                    ContainsSubstring("needs bf16[16]"));
  CHECK_THROWS_WITH(matmul(device, square, square, out, {.row_scales = square.select(0, 0)}),
                    ContainsSubstring("must be f32[16] or f32[1]"));
  CHECK_THROWS_WITH(matmul(device, square, odd, out, {.activation = Activation::swiglu}),
                    ContainsSubstring("even number of columns"));
  CHECK_THROWS_WITH(matmul(device, bytes, bytes, words, {.alpha = 0.5F}),
                    ContainsSubstring("whole numbers"));
  CHECK_THROWS_AS(matmul(device, square, out, out), InputError);
  CHECK_THROWS_WITH(matmul(device, square, square, {out.data(), DType::bf16, {16, 16}, {8, 1}}),
                    ContainsSubstring("overlap"));
  CHECK_THROWS_WITH(MatmulProblem::of({nullptr, DType::f16, {50000, 1, 1, 8}},
                                      {nullptr, DType::f16, {50000, 8, 1}},
                                      {nullptr, DType::f16, {50000, 50000, 1, 1}}),
                    ContainsSubstring("in parts"));
  CHECK_THROWS_WITH(matmul_program(sm_90a, MatmulProblem::of(square, square, out),
                                   PipelineConfig{.tile_rows = 32}),
                    ContainsSubstring("64 or 128 of a tile's rows"));
  CHECK_THROWS_WITH(matmul_program(sm_80, MatmulProblem::of(square, square, out), PipelineConfig{}),
                    ContainsSubstring("needs wgmma"));
}
