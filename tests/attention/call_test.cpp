// The library call, and what it refuses.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

import cubist.reference;
import attention_tests.trial;
import cubist.testing;

using namespace attention_tests;
using Catch::Matchers::ContainsSubstring;

namespace {

TensorView layout(const Extents& extents, DType dtype = DType::bf16) {
  return {nullptr, dtype, extents};
}

}  // namespace

TEST_CASE("one kernel serves each scale, and a call may read what the last one wrote") {
  const Device device = testing::test_device();
  const Trial trial{{1, 2, 1, GENERATE(70, 1), 300}};
  const Tensor q = device.upload(trial.problem.q);
  const Tensor k = device.upload(trial.problem.k);
  const Tensor v = device.upload(trial.problem.v);
  const Tensor first = device.allocate(DType::bf16, q.extents());
  const Tensor second = device.allocate(DType::bf16, q.extents());
  attention(device, q, k, v, first);
  attention(device, first, k, v, second, {.scale = 0.5F});

  reference::Attention problem = trial.problem;
  device.download(first, trial.out);
  CHECK(reference::check_attention(problem, trial.out).passed());
  device.download(first, problem.q);
  device.download(second, trial.out);
  CHECK_FALSE(reference::check_attention(problem, trial.out).passed());
  problem.scale = 0.5;
  CHECK(reference::check_attention(problem, trial.out).passed());
}

TEST_CASE("no queries is no work") {
  const TensorView q = GENERATE(layout({2, 4, 0, 64}), layout({2, 0, 5, 64}));
  const Device device = testing::test_device();
  const Tensor k = device.allocate(DType::bf16, {2, 2, 9, 64});
  CHECK_NOTHROW(attention(device, q, k, k, q));
}

TEST_CASE("prefill needs no workspace, and decode's does not grow with the keys") {
  const auto workspace = [](i64 queries, i64 keys) {
    const TensorView q = layout({1, 1, queries, 64});
    const TensorView k = layout({1, 1, keys, 64});
    const auto form = AttentionProblem::of(q, k, k, q);
    const Device device = Device::simulator();
    const Tensor out = device.allocate(DType::bf16, q.extents());
    const Tensor row = device.allocate(DType::bf16, {64});
    const TensorView wide_q = row.broadcast_to(q.extents());
    const TensorView wide_k = row.broadcast_to(k.extents());
    return device
        .load(attention_program(sm_90a, AttentionProblem::of(wide_q, wide_k, wide_k, out), {},
                                AttentionTiling::choose(sm_90a, form)))
        .workspace_bytes(attention_arguments(wide_q, wide_k, wide_k, out));
  };
  CHECK(workspace(4096, 1 << 20) == 0);
  CHECK(workspace(1, 1 << 20) == workspace(1, 1 << 24));
}

TEST_CASE("a causal prefill avoids a band that gives the same blocks all the long tiles") {
  // On an H100, bands of 4 and of 8 MB take over 1.5 times as long.
  const TensorView x{nullptr, DType::f16, {1, 32, 2048, 128}};
  const auto problem = AttentionProblem::of(x, x, x, x, {.causal = true});
  CHECK(AttentionTiling::choose(sm_90a, problem).band_megabytes > 8);
}

TEST_CASE("mismatched shapes are refused with both shapes") {
  const TensorView q = layout({2, 4, 9, 64});
  const auto [k, cause] =
      GENERATE(table<TensorView, std::string>({{layout({2, 2, 7, 32}), "head dimensions"},
                                               {layout({3, 2, 7, 64}), "batch sizes"},
                                               {layout({2, 3, 7, 64}), "multiple"},
                                               {layout({2, 0, 7, 64}), "multiple"},
                                               {layout({2, 7, 64}), "[B, Hkv, Sk, D]"},
                                               {layout({2, 2, 7, 64}, DType::f16), "all bf16"}}));
  CHECK_THROWS_WITH(AttentionProblem::of(q, k, k, q), ContainsSubstring(cause) &&
                                                          ContainsSubstring(q.describe()) &&
                                                          ContainsSubstring(k.describe()));
}

TEST_CASE("the other tensors and options are checked too") {
  const TensorView q = layout({2, 4, 9, 64});
  const TensorView k = layout({2, 2, 7, 64});
  CHECK_THROWS_WITH(AttentionProblem::of(q, k, layout({2, 2, 8, 64}), q),
                    ContainsSubstring("bf16[2, 2, 7, 64] and v is bf16[2, 2, 8, 64]"));
  CHECK_THROWS_WITH(AttentionProblem::of(q, k, k, k),
                    ContainsSubstring("out must be bf16[2, 4, 9, 64]"));
  const auto refusal = [&](const AttentionOptions& options) {
    AttentionProblem::of(q, k, k, q, options);
  };
  CHECK_THROWS_WITH(refusal({.scale = std::nanf("")}), ContainsSubstring("finite"));
  CHECK_THROWS_WITH(refusal({.log_sum_exp = layout({2, 4, 9})}), ContainsSubstring("f32[2, 4, 9]"));
  CHECK_THROWS_WITH(refusal({.lengths = layout({3}, DType::i32)}), ContainsSubstring("i32[2]"));
  CHECK_THROWS_WITH(refusal({.page_table = layout({2}, DType::i32)}),
                    ContainsSubstring("i32[2, pages]"));
  CHECK_THROWS_WITH(refusal({.score_data = layout({2}, DType::f16)}),
                    ContainsSubstring("f32 or bf16"));

  const auto problem = AttentionProblem::of(q, k, k, q);
  CHECK_THROWS_WITH(attention_program(sm_90a, problem, {}, AttentionTiling{.keys = 24}),
                    ContainsSubstring("multiple of 16 keys"));
  const auto biased = [](const Value<f32>& score, const ScorePosition& at) {
    return score + at.data({at.key});
  };
  CHECK_THROWS_WITH(attention_program(sm_90a, problem, biased), ContainsSubstring("no score_data"));

  const TensorView folded{nullptr, DType::bf16, q.extents(), {2304, 576, 32, 1}};
  CHECK_THROWS_WITH(AttentionProblem::of(q, k, k, folded), ContainsSubstring("overlap"));
  CHECK_THROWS_WITH(refusal({.log_sum_exp = TensorView{nullptr, DType::f32, {2, 4, 9}, {9, 9, 1}}}),
                    ContainsSubstring("of log_sum_exp, f32[2, 4, 9], let its elements overlap"));
}

TEST_CASE("score data that nothing reads is refused") {
  const TensorView q = layout({1, 1, 2, 32});
  const AttentionOptions options{.score_data = layout({2}, DType::f32)};
  const auto unread = ContainsSubstring("no score function reads it");
  CHECK_THROWS_WITH(attention(Device::simulator(), q, q, q, q, options), unread);
  const auto doubled = [](const Value<f32>& score, const ScorePosition&) { return score * 2; };
  CHECK_THROWS_WITH(attention_program(sm_90a, AttentionProblem::of(q, q, q, q, options), doubled),
                    unread);
}

TEST_CASE("offsets past 2^31 elements reach the last head", "[gpu]") {
  const Device device = testing::gpu_or_skip();
  const Trial trial{{1, 3, 3, GENERATE(70, 1), 200}};
  const i64 pitch = (i64{1} << 30) + 64;
  const Tensor memory = device.allocate(DType::bf16, {(2 * pitch) + (i64{1} << 20)});
  i64 used = 0;
  const auto spread = [&](const TensorView& host) {
    const TensorView view{
        memory.slice(0, used, 1).data(), DType::bf16, host.extents(), {0, pitch, 64, 1}};
    used += host.extent(2) * 64;
    const Tensor dense = device.upload(host);
    const auto move = [](Scope& s, In<bf16, 4> from, Out<bf16, 4> to) {
      s.grid({from.extent(2), from.extent(1)}, 64);
      const Coordinates<4> at{0, s.block_index(1), s.block_index(0), s.thread_index()};
      to.store(at, from.load<1>(at));
    };
    compile(device, move)(dense, view);
    device.synchronize();
    return view;
  };
  const TensorView q = spread(trial.problem.q);
  const TensorView k = spread(trial.problem.k);
  const TensorView v = spread(trial.problem.v);
  const Tensor out = device.allocate(DType::bf16, q.extents());
  attention(device, q, k, v, out);
  device.download(out, trial.out);
  CHECK(reference::check_attention(trial.problem, trial.out).passed());
}

TEST_CASE("a program refuses a mask or a scale that it was not made for") {
  const Device device = testing::test_device();
  const Tensor q = device.upload(std::vector(2, f16{1}), {1, 1, 2, 1});
  const Tensor v = device.upload(std::vector{f16{10}, f16{20}}, {1, 1, 2, 1});
  const Tensor out = device.allocate(DType::f32, q.extents());
  const auto launch = [&](f32 made_for, const AttentionOptions& options) {
    const auto problem = AttentionProblem::of(q, q, v, out, {.scale = made_for});
    device.load(attention_program(device.target(), problem))
        .launch({}, attention_arguments(q, q, v, out, options));
    return device.download<f32>(out).front();
  };
  CHECK_THROWS_WITH(launch(0.5, {.causal = true, .scale = 0.5}),
                    ContainsSubstring("causal = true"));
  for (const f32 scale : {0.0F, -1.0F}) {
    CHECK_THROWS_WITH(launch(0.5, {.scale = scale}), ContainsSubstring("scale = a number outside"));
  }
  CHECK(std::abs(launch(0.5, {.scale = 0.25}) - 15) < 0.01);
  CHECK(std::abs(launch(-1, {.scale = 0.25}) - 15) < 0.01);
}
