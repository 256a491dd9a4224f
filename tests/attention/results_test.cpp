// Both kernels against f64.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

import cubist.reference;
import attention_tests.trial;

using namespace attention_tests;

namespace {

const f64 not_a_number = std::nan("");
constexpr f64 infinite = std::numeric_limits<f64>::infinity();

/// Small problems fill it, and so get the tilings of large ones.
constexpr Target small_hopper = [] {
  Target target = sm_90a;
  target.sm_count = 2;
  return target;
}();

Findings check(const Trial& trial, const Target& target = sm_90a) {
  INFO(name_of(target) << ", q " << trial.problem.q.describe() << ", k "
                       << trial.problem.k.describe() << (trial.problem.causal ? ", causal" : ""));
  const Findings findings = trial.run(target);
  INFO("out " << findings.out.describe());
  INFO("log-sum-exp " << findings.log_sum_exp.describe());
  CHECK(findings.out.passed());
  CHECK(findings.log_sum_exp.passed());
  CHECK(findings.out.relative_error() < (trial.problem.q.dtype() == DType::bf16 ? 4e-3 : 5e-4));
  CHECK(findings.is_clean);
  return findings;
}

/// One count of queries for each kernel.
i64 either_kernel() {
  return GENERATE(70, 3);
}

bool all_zero(const TensorView& view) {
  return std::ranges::all_of(reference::values_of(view), [](f64 x) { return x == 0; });
}

}  // namespace

TEST_CASE("prefill matches f64") {
  const Shape shape = GENERATE(Shape{1, 2, 2, 256, 256, 128}, Shape{2, 4, 2, 200, 333, 64},
                               Shape{1, 1, 1, 130, 150, 256, DType::f16},
                               Shape{1, 3, 1, 300, 100, 72, DType::f16}, Shape{1, 2, 1, 17, 1, 8});
  Trial trial{shape};
  trial.problem.causal = GENERATE(false, true);
  check(trial, small_hopper);
}

TEST_CASE("deep heads are cut into slices") {
  check(Trial{{1, 2, 1, 20, 70, GENERATE(160, 328, 1024)}});
}

TEST_CASE("decode matches f64") {
  const Shape shape = GENERATE(Shape{2, 8, 2, 1, 700, 128}, Shape{1, 2, 1, 1, 5000, 64, DType::f16},
                               Shape{1, 6, 2, 7, 90, 256}, Shape{1, 40, 1, 1, 3, 40},
                               Shape{3, 1, 1, 5, 2, 8, DType::f16});
  Trial trial{shape};
  trial.problem.causal = shape.queries > 1;
  check(trial);
}

TEST_CASE("both kernels run without Hopper's features") {
  Trial trial{{1, 4, 2, either_kernel(), 600, 64}};
  trial.problem.causal = true;
  check(trial, sm_80);
  check(Trial{{1, 1, 1, trial.problem.q.extent(2), 70, 256, DType::f16}}, sm_89);
}

TEST_CASE("every tiling of prefill gives the same result") {
  const AttentionTiling tiling =
      GENERATE(AttentionTiling{.keys = 80, .cluster = 2, .holds_queries = true, .slack = 0},
               AttentionTiling{.keys = 64, .stages = 3, .teams = 4, .band_megabytes = 0},
               AttentionTiling{.cluster = 2, .teams = 3, .takes_turns = false});
  Trial trial{{1, 6, GENERATE(3, 6), 300, 300, 32}};
  trial.problem.causal = true;
  trial.retile = [&](AttentionTiling& chosen) { chosen = tiling; };
  check(trial);
}

TEST_CASE("every split of the keys gives the same result") {
  const auto [cluster, splits] = GENERATE(table<int, int>({{1, 1}, {8, 1}, {1, 19}, {2, 3}}));
  Trial trial{{2, 3, 1, 2, 1000, 32}};
  trial.problem.lengths = trial.integers({1000, 70}, {2});
  trial.retile = [&](AttentionTiling& chosen) {
    chosen.cluster = cluster;
    chosen.splits = splits;
    chosen.streams = splits == 1;
  };
  check(trial);
}

TEST_CASE("tensors may have any strides") {
  const i64 queries = either_kernel();
  Trial trial{{2, 2, 2, queries, queries + 60, 40}};
  SECTION("slices of one packed tensor, and an f32 output with its heads inside") {
    const TensorView packed = trial.normal(DType::bf16, {2, queries + 60, 3, 2, 40});
    const auto part = [&](int which) { return packed.select(2, which).permuted({0, 2, 1, 3}); };
    trial.problem.q = part(0).slice(2, 0, queries);
    trial.problem.k = part(1);
    trial.problem.v = part(2);
    trial.out = trial.normal(DType::f32, {2, queries, 2, 40}).permuted({0, 2, 1, 3});
    check(trial);
  }
  SECTION("unaligned, transposed and broadcast") {
    trial.problem.q = trial.normal(DType::bf16, {2, 2, queries, 43}).slice(3, 1, 40);
    trial.problem.k = trial.normal(DType::bf16, {2, 2, 40, queries + 60}).transposed();
    trial.problem.v = trial.problem.v.slice(0, 0, 1).broadcast_to(trial.problem.k.extents());
    trial.out = trial.normal(DType::bf16, {2, 2, queries, 43}).slice(3, 2, 40);
    check(trial);
  }
}

TEST_CASE("a query that sees no key gives zeros") {
  const i64 queries = either_kernel();
  const Trial no_keys{{1, 2, 1, queries, 0}};
  check(no_keys);
  CHECK(all_zero(no_keys.out));

  Trial early{{1, 1, 1, queries == 3 ? 3 : 300, 2}};
  early.problem.causal = true;
  check(early);
  CHECK(all_zero(early.out.slice(2, 0, early.out.extent(2) - 2)));
}

TEST_CASE("nothing beyond a sequence's length reaches the output") {
  Trial trial{{5, 4, 2, GENERATE(1, 20), 300, 64}};
  const std::vector<i32> lengths{0, 1, 77, 300, 128};
  trial.problem.lengths = trial.integers(lengths, {5});
  trial.problem.causal = true;
  for (int batch = 0; batch < 5; ++batch) {
    for (const TensorView& x : {trial.problem.k, trial.problem.v}) {
      fill(x.select(0, batch).slice(1, lengths[batch], 300 - lengths[batch]), not_a_number);
    }
  }
  const Findings findings = check(trial, GENERATE(sm_90a, sm_80));
  CHECK(std::ranges::none_of(findings.values, [](f64 x) { return std::isnan(x); }));
  CHECK(all_zero(trial.out.select(0, 0)));
}

TEST_CASE("lengths are clamped to the keys that there are") {
  Trial trial{{2, 1, 1, 1, 50}};
  trial.problem.lengths = trial.integers({-5, std::numeric_limits<i32>::max()}, {2});
  check(trial);
}

TEST_CASE("keys come from pages of any size, in any order") {
  const auto [page_size, target] = GENERATE(table<int, Target>(
      {{16, sm_90a}, {17, sm_90a}, {48, sm_90a}, {256, sm_90a}, {3, sm_90a}, {24, sm_80}}));
  CAPTURE(page_size);
  const std::vector<i32> lengths{290, 0, 37};
  const int most = (290 / page_size) + 2;
  Trial trial{{3, 4, 2, 2, 0, 64}};
  trial.problem.k = trial.normal(DType::bf16, {3 * most, page_size, 2, 64}).permuted({0, 2, 1, 3});
  trial.problem.v = trial.normal(DType::bf16, {3 * most, 2, page_size, 64});
  std::vector<i32> pages(std::size_t{3} * most);
  for (int entry = 0; entry < 3 * most; ++entry) {
    const int page = (3 * (most - 1 - (entry % most))) + (entry / most);
    const int used = std::clamp(lengths[entry / most] - (entry % most * page_size), 0, page_size);
    pages[entry] = used > 0 ? page : std::numeric_limits<i32>::max();
    for (const TensorView& x : {trial.problem.k, trial.problem.v}) {
      fill(x.select(0, page).slice(1, used, page_size - used), not_a_number);
    }
  }
  trial.problem.page_table = trial.integers(pages, {3, most});
  trial.problem.lengths = trial.integers(lengths, {3});
  trial.problem.causal = true;
  check(trial, target);
}

TEST_CASE("a missing page holds no keys") {
  const auto [page_size, target] = GENERATE(table<int, Target>({{16, sm_90a}, {24, sm_80}}));
  Trial trial{{3, 2, 1, 3, 0, 32}};
  trial.problem.k = trial.normal(DType::bf16, {4, 1, page_size, 32});
  trial.problem.v = trial.normal(DType::bf16, {4, 1, page_size, 32});
  trial.problem.page_table = trial.integers({2, -1, 4, 0, 1, 3, -1, -1, -1, 9, -1, -7}, {3, 4});
  trial.problem.causal = GENERATE(false, true);
  if (GENERATE(false, true)) {
    trial.problem.lengths = trial.integers(std::vector<i32>(3, (4 * page_size) - 5), {3});
  }
  check(trial, target);
  CHECK(all_zero(trial.out.select(0, 2)));

  fill(trial.problem.v, 8);
  const std::vector<f64> values = trial.run(target).values;
  CHECK(std::count(values.begin(), values.end(), 8) == trial.out.size() / 3 * 2);
}

TEST_CASE("a window by position ends at each query's own key") {
  const i64 queries = either_kernel();
  const bool is_ragged = queries == 3 && GENERATE(false, true);
  const std::vector<i32> lengths{200, is_ragged ? 90 : 200};
  Trial trial{{2, 2, 1, queries, 200}};
  trial.problem.causal = true;
  if (is_ragged) {
    trial.problem.lengths = trial.integers(lengths, {2});
  }
  trial.score = [](const Value<f32>& score, const ScorePosition& at) {
    return select(at.position - at.key < 16, score, -infinity);
  };
  trial.problem.score = [&](f64 score, i64 batch, i64 /*head*/, i64 query, i64 key) {
    return lengths[batch] - queries + query - key < 16 ? score : -infinite;
  };
  check(trial);
}

TEST_CASE("a mask of the lowest finite number, shared by all heads, leaves equal weights") {
  const i64 queries = either_kernel();
  constexpr f64 lowest = std::numeric_limits<f32>::lowest();
  Trial trial{{2, 2, 1, queries, 200}};
  const TensorView mask = trial.normal(DType::f32, {1, 1, queries, 200});
  fill(mask, 0);
  fill(mask.select(2, 0), lowest);
  fill(mask.select(2, 1).slice(2, 0, 150), lowest);
  fill(mask.select(2, 2), -lowest);
  trial.score_data = mask;
  trial.score = [](const Value<f32>& score, const ScorePosition& at) {
    return score + at.data({at.batch, at.head, at.query, at.key});
  };
  const std::vector<f64> added = reference::values_of(mask);
  trial.problem.score = [&](f64 score, i64 /*batch*/, i64 /*head*/, i64 query, i64 key) {
    return score + added[(query * 200) + key];
  };
  check(trial);
}

TEST_CASE("a score function adds a bias, a window and a soft cap") {
  const i64 queries = either_kernel();
  Trial trial{{2, 2, 1, queries, 200}};
  trial.score_data = trial.normal(GENERATE(DType::f32, DType::bf16), {2, 2, queries, 200});
  const std::vector<f64> bias = reference::values_of(*trial.score_data);
  trial.score = [](const Value<f32>& score, const ScorePosition& at) {
    const auto capped = tanh(score * 0.5F) * 2 + at.data({at.batch, at.head, at.query, at.key});
    return select((at.key < at.query + 40) & (at.query != 1), capped, -infinity);
  };
  trial.problem.score = [&](f64 score, i64 batch, i64 head, i64 query, i64 key) {
    const f64 added = bias[((((batch * 2) + head) * queries + query) * 200) + key];
    return key < query + 40 && query != 1 ? (std::tanh(score / 2) * 2) + added : -infinite;
  };
  check(trial);
  CHECK(all_zero(trial.out.select(2, 1)));
}

TEST_CASE("the scale may be large, zero or negative") {
  Trial trial{{1, 1, 1, either_kernel(), 300, 32, DType::f16}};
  trial.problem.scale = GENERATE(0.625, 4.0, 0.0, -0.25);
  trial.problem.causal = true;
  check(trial);
}

TEST_CASE("huge scores pick the highest key") {
  const auto [dtype, size] =
      GENERATE(table<DType, f64>({{DType::bf16, 1e3}, {DType::bf16, 3e18}, {DType::f16, 6e4}}));
  const f64 sign = GENERATE(1, -1);
  CAPTURE(size, sign);
  const Trial trial{{1, 1, 1, either_kernel(), 400, 32, dtype}};
  fill(trial.problem.q, sign * size);
  fill(trial.problem.k, size * 0.75);
  fill(trial.problem.k.select(2, 150), size * (0.75 + (sign * 0.25)));
  const TensorView picked = trial.problem.v.slice(2, 150, 1).broadcast_to(trial.out.extents());
  const Findings findings = trial.run();
  CHECK(findings.log_sum_exp.passed());
  const std::vector<f64> expected = reference::values_of(picked);
  const f64 step = dtype == DType::bf16 ? 0x1p-7 : 0x1p-10;
  CHECK(std::ranges::equal(findings.values, expected, [&](f64 found, f64 value) {
    return std::abs(found - value) <= step * std::abs(value);
  }));
}

TEST_CASE("scores far from zero, tiny inputs and huge values keep their precision") {
  const Trial trial{{1, 3, 3, either_kernel(), 300, 32}};
  fill(trial.problem.q.select(1, 0).select(2, 0), 40);
  fill(trial.problem.k.select(1, 0).select(2, 0), -100);
  fill(trial.problem.q.select(1, 1), 1e-30);
  fill(trial.problem.v.select(1, 1).select(2, 3), 1e-30);
  fill(trial.problem.v.select(1, 2).select(2, 3), 1e30);
  check(trial);
}

TEST_CASE("NaN and infinities reach the rows that see them, and no others") {
  const Trial trial{{1, 4, 4, either_kernel(), 200, 32}};
  fill(trial.problem.q.select(1, 0).select(1, 1), not_a_number);
  fill(trial.problem.k.select(1, 1).select(1, 199).select(1, 0), not_a_number);
  fill(trial.problem.k.select(1, 2).select(1, 7).select(1, 0), infinite);
  fill(trial.problem.v.select(1, 3).select(1, 7).select(1, 0), -infinite);
  const Findings findings = check(trial);
  CHECK(std::isfinite(findings.values.front()));
  CHECK(std::isnan(findings.values[32]));
}
