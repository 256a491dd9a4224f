// Every config that `matmul` can pick, on shapes with tails.
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <variant>

import cubist.matmul_harness;

using namespace cubist;
using namespace cubist::testing;

namespace {

/// Too few for most shapes' tiles, so that blocks take several.
Target with_sms(int count, Target target = sm_90a) {
  target.sm_count = count;
  return target;
}

/// All that shapes a kernel's code, but the width of its tiles.
std::string kind_of(MatmulConfig config) {
  if (auto* pipeline = std::get_if<PipelineConfig>(&config)) {
    pipeline->tile_columns = 0;
    pipeline->splits = pipeline->splits > 1 ? 2 : 1;
  }
  return describe(config);
}

/// Each kind once and each width once; or all there are.
void sweep(const Trial& trial, bool all) {
  std::set<std::string> kinds;
  std::set<int> widths;
  int count = 0;
  check_candidates(trial, [&](const MatmulConfig& config) {
    const auto* pipeline = std::get_if<PipelineConfig>(&config);
    const bool is_new_width = pipeline != nullptr && widths.insert(pipeline->tile_columns).second;
    const bool is_wanted = kinds.insert(kind_of(config)).second || is_new_width || all;
    count += is_wanted ? 1 : 0;
    return is_wanted;
  });
  CHECK(count > 1);
}

Trial awkward(int number) {
  const std::array<Trial, 8> trials{{
      {.a = {263, 136}, .b = {136, 296}, .target = with_sms(2)},
      {.a = {21, 584}, .b = {584, 136}, .dtype = DType::f16},
      {.a = {130, 150}, .b = {150, 260}, .dtype = DType::e4m3, .target = with_sms(2)},
      {.a = {70, 75}, .b = {75, 90}, .dtype = DType::f32, .b_storage = Storage::rows},
      {.a = {68, 76}, .b = {76, 92}, .dtype = DType::f32, .a_storage = Storage::columns},
      {.a = {150, 200}, .b = {200, 270}, .b_storage = Storage::rows, .target = sm_80},
      {.a = {150, 300}, .b = {300, 272}, .dtype = DType::i8, .target = sm_89},
      {.a = {5, 200}, .b = {200, 500}, .a_storage = Storage::scattered, .target = with_sms(4)},
  }};
  return trials.at(number);
}

}  // namespace

TEST_CASE("each kind of candidate, and each width of tile, is exact") {
  const int number = GENERATE(0, 1, 2, 3, 4, 5, 6, 7);
  CAPTURE(number);
  sweep(awkward(number), false);
}

TEST_CASE("each loading strategy is the first choice for some problem") {
  const auto first_choice = [](const Target& target, const TensorView& a, const TensorView& b) {
    const TensorView out{nullptr, matmul_result_type(a.dtype()), matmul_extents(a, b)};
    return std::get<BufferedConfig>(matmul_candidates(target, MatmulProblem::of(a, b, out)).front())
        .loading;
  };
  const TensorView large{nullptr, DType::f32, {2048, 2048}};
  const TensorView odd{nullptr, DType::f16, {33, 33}};
  const TensorView bytes{nullptr, DType::i8, {32, 32}};
  CHECK(first_choice(sm_80, large, large) == Loading::async_cyclic);
  CHECK(first_choice(sm_90a, large, large.transposed()) == Loading::tma);
  CHECK(first_choice(sm_90a, large, large) == Loading::async_slices);
  CHECK(first_choice(sm_80, odd, odd) == Loading::sync_strided);
  CHECK(first_choice(sm_80, bytes, bytes) == Loading::sync_cyclic);
}

TEST_CASE("every candidate is exact", "[.exhaustive]") {
  const int number = GENERATE(0, 1, 2, 3, 4, 5, 6, 7);
  CAPTURE(number);
  sweep(awkward(number), true);
}

TEST_CASE("many small matrices get the small kernel, each of whose candidates is exact") {
  const Trial trial = GENERATE(
      Trial{.a = {300, 1, 2}, .b = {300, 2, 1}},
      Trial{.a = {17, 20, 24}, .b = {17, 24, 40}, .dtype = DType::e5m2, .target = sm_80},
      Trial{.a = {4, 5, 3, 7}, .b = {7, 5}, .dtype = DType::i8, .a_storage = Storage::scattered},
      Trial{.a = {16, 5, 9},
            .b = {16, 9, 6},
            .dtype = DType::f32,
            .out_storage = Storage::unaligned_columns});
  int count = 0;
  check_candidates(trial, [&](const MatmulConfig& config) {
    count += std::holds_alternative<SmallConfig>(config) ? 1 : 0;
    return std::holds_alternative<SmallConfig>(config);
  });
  CHECK(count == 2);

  const auto first = [&](i64 m, i64 n, i64 k) {
    const auto batch = [](i64 rows, i64 columns) {
      return TensorView{nullptr, DType::bf16, {65537, rows, columns}};
    };
    return describe(
        matmul_candidates(trial.target, MatmulProblem::of(batch(m, k), batch(k, n), batch(m, n)))
            .front());
  };
  CHECK(first(1, 1, 2) == "1x1x2 small");
  CHECK(first(16, 16, 16) == "16x16x16 small");
}
