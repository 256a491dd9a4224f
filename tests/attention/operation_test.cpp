// What the description gives: candidates, tuning, the reference, workspaces and score functions.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

import cubist.dispatch;
import cubist.reference;
import attention_tests.trial;
import cubist.testing;

using namespace attention_tests;

namespace {

TensorView layout(const Extents& extents, DType dtype = DType::bf16) {
  return {nullptr, dtype, extents};
}

}  // namespace

TEST_CASE("every candidate expands") {
  const auto [target, queries, head_dim] = GENERATE(table<Target, i64, i64>({{sm_90a, 1, 128},
                                                                             {sm_90a, 40, 256},
                                                                             {sm_90a, 600, 72},
                                                                             {sm_89, 4, 256},
                                                                             {sm_89, 600, 128}}));
  const TensorView q = layout({2, 6, queries, head_dim});
  const TensorView k = layout({2, 2, 900, head_dim});
  const auto candidates = attention_call(q, k, k, q, {.causal = true}).candidates(target);
  CHECK(candidates.size() >= 6);
  for (const Candidate& candidate : candidates) {
    CAPTURE(name_of(target), queries, head_dim, candidate.name);
    CHECK_NOTHROW(candidate.expand());
  }
}

TEST_CASE("tuning finds every candidate right, and the call then runs the winner") {
  const Device device = testing::test_device();
  const bool is_paged = GENERATE(false, true);
  const TensorView q = layout({1, 2, is_paged ? 1 : 130, 32});
  const TensorView k = is_paged ? layout({20, 1, 16, 32}) : layout({1, 1, 150, 32});
  AttentionOptions options{.causal = true, .log_sum_exp = layout({1, 2, q.extent(2)}, DType::f32)};
  if (is_paged) {
    options.lengths = layout({1}, DType::i32);
    options.page_table = layout({1, 19}, DType::i32);
  }
  const auto call = attention_call(q, k, k, layout(q.extents(), DType::f32), options);
  const TableEntry entry = call.tune(device, {.shortlist = 14, .again = true});
  CHECK(entry.key.size_class == SizeClass::attention(2, is_paged ? 304 : 150, 32));
  for (const Score& score : entry.scores) {
    CAPTURE(score.name, score.reason);
    CHECK(score.standing == Standing::ranked);
  }
  const op::Pick pick = call.pick(device);
  CHECK((pick.is_tuned && pick.is_exact));
  CHECK(pick.config == entry.winner()->name);
}

TEST_CASE("a score function's changed capture gives the new result, and the reference follows") {
  const Device device = testing::test_device();
  Trial trial{{1, 2, 1, GENERATE(70, 3), 100, 32}};
  trial.score_data = trial.normal(DType::f32, {4, 100});
  const std::vector<f64> bias = reference::values_of(*trial.score_data);
  int row = 2;
  f32 gain = 1;
  trial.score = [&](const Value<f32>& score, const ScorePosition& at) {
    return (score * gain) + at.data({row, at.position - at.key});
  };
  trial.problem.score = [&](f64 score, i64 /*batch*/, i64 /*head*/, i64 query, i64 key) {
    const i64 back = query + 100 - trial.out.extent(2) - key;
    return (score * gain) + (back < 0 ? 0 : bias[(row * i64{100}) + back]);
  };
  const auto [q, k, v] = std::tuple{trial.problem.q, trial.problem.k, trial.problem.v};
  const auto call =
      attention_call(q, k, v, trial.out, {.score_data = trial.score_data, .score = trial.score});
  const auto agrees = [&] {
    const NamedTensors all{
        {"q", q}, {"k", k}, {"v", v}, {"out", trial.out}, {"score_data", *trial.score_data}};
    return call.compare(all, 0x1p17).front().second.passed();
  };
  CHECK(trial.run(device, attention).out.passed());
  CHECK(agrees());
  row = 3;
  CHECK_FALSE(agrees());
  CHECK(trial.run(device, attention).out.passed());
  gain = 0.5;
  CHECK(trial.run(device, attention).out.passed());
}

TEST_CASE("a decode that splits its keys takes the caller's workspace") {
  const Device device = testing::test_device();
  const Trial trial{{1, 1, 1, 1, 3000, 32}};
  const bool exact = GENERATE(false, true);
  const auto launch = [&](const Device&, const TensorView& q, const TensorView& k,
                          const TensorView& v, const TensorView& out, AttentionOptions options) {
    options.exact = exact;
    const i64 bytes = attention_workspace_bytes(device, q, k, v, out, options);
    REQUIRE(bytes > 0);
    const Tensor memory = device.allocate(DType::u8, {bytes});
    options.workspace = memory.slice(0, 0, bytes / 2);
    CHECK_THROWS_AS(attention(device, q, k, v, out, options), InputError);
    options.workspace = memory;
    attention(device, q, k, v, out, options);
    device.synchronize();
  };
  CHECK(trial.run(device, launch).out.passed());
}
