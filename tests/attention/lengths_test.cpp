// Any batch and any lengths: size classes in the ordinary call, and programs for every size.
#include <algorithm>
#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

import cubist.reference;
import attention_tests.trial;
import cubist.cuda;
import cubist.testing;

using namespace attention_tests;
using Catch::Matchers::ContainsSubstring;

namespace {

void check(const Trial& trial, const Device& device, const Launch& launch = attention) {
  INFO("q " << trial.problem.q.describe() << ", k " << trial.problem.k.describe()
            << (trial.problem.causal ? ", causal" : ""));
  const Findings findings = trial.run(device, launch);
  INFO("out " << findings.out.describe());
  INFO("log-sum-exp " << findings.log_sum_exp.describe());
  CHECK(findings.out.passed());
  CHECK(findings.log_sum_exp.passed());
}

/// A simulator of few SMs, so that small problems take several waves.
Device small_device(Target target = sm_90a) {
  target.sm_count = 3;
  const Device device = testing::test_device();
  return device.is_simulator() ? Device::simulator({.counts = false}, target) : device;
}

enum class Storage : u8 { dense, heads_inside, packed, cache };

Trial trial_in(Storage storage, const Shape& shape) {
  Trial trial{shape};
  const auto [batch, heads, key_heads, queries, keys, head_dim, dtype] = shape;
  const auto heads_inside = [&](i64 length, i64 count) {
    return trial.normal(dtype, {batch, length, count, head_dim}).permuted({0, 2, 1, 3});
  };
  if (storage == Storage::heads_inside) {
    trial.problem.q = heads_inside(queries, heads);
    trial.problem.k = heads_inside(keys, key_heads);
    trial.problem.v = heads_inside(keys, key_heads);
    trial.out = heads_inside(queries, heads);
  } else if (storage == Storage::packed) {
    const TensorView all = heads_inside(std::max(queries, keys), heads + (2 * key_heads));
    trial.problem.q = all.slice(1, 0, heads).slice(2, 0, queries);
    trial.problem.k = all.slice(1, heads, key_heads).slice(2, 0, keys);
    trial.problem.v = all.slice(1, heads + key_heads, key_heads).slice(2, 0, keys);
  } else if (storage == Storage::cache) {
    const TensorView cache = trial.normal(dtype, {2, batch, key_heads, keys + 9, head_dim});
    fill(cache.slice(3, keys, 9), std::nan(""));
    trial.problem.k = cache.select(0, 0).slice(2, 0, keys);
    trial.problem.v = cache.select(0, 1).slice(2, 0, keys);
  }
  return trial;
}

struct Counts {
  std::size_t programs;
  std::size_t compiles;  ///< programs with the same CUDA differ only in how they are launched
};

/// What the ordinary call would load for `problem_of(n)`, from 1 to `last`.
Counts count_programs(i64 last, const std::function<AttentionProblem(i64)>& problem_of) {
  std::set<AttentionProblem> classes;
  for (i64 n = 1; n <= last; ++n) {
    classes.insert(library::Attention::dynamic(problem_of(n), op::Range::size_class));
  }
  std::set<std::string> programs;
  std::set<std::string> sources;
  for (const AttentionProblem& problem : classes) {
    const Program program = attention_program(sm_90a, problem);
    programs.insert(describe(program));
    sources.insert(cuda::emit_cuda(program).text);
  }
  return {programs.size(), sources.size()};
}

TensorView llama(i64 batch, i64 heads, i64 length) {
  return {nullptr, DType::bf16, {batch, heads, length, 128}};
}

}  // namespace

TEST_CASE("the ordinary call is right at random lengths, and at the edges of classes") {
  const Storage storage =
      GENERATE(Storage::dense, Storage::heads_inside, Storage::packed, Storage::cache);
  const Device device = small_device(storage == Storage::packed ? sm_80 : sm_90a);
  std::mt19937 random(static_cast<u32>(storage));
  const std::vector<i64> edges{1, 2, 3, 4, 5, 8, 9, 16, 17, 63, 64, 65, 127, 128, 129, 256, 257};
  const auto below = [&](std::size_t count) { return static_cast<i64>(random() % count); };
  const auto length = [&] { return below(2) == 0 ? edges[below(edges.size())] : 1 + below(300); };
  for (int round = 0; round < (device.is_simulator() ? 12 : 24); ++round) {
    const i64 queries = round % 3 == 0 ? 1 + below(16) : length();
    const i64 keys =
        round % 4 == 1 ? queries + (128 * below(2)) : length() * (queries > 16 ? 1 : 4);
    Trial trial = trial_in(storage, {1 + below(3), 2, 1, queries, keys, 32});
    trial.problem.causal = round % 2 == 1;
    check(trial, device);
  }
}

TEST_CASE("the last step of prefill may hold any number of keys") {
  const Device device = small_device();
  for (const i64 tail : {1, 16, 17, 48, 49, 80, 81, 127}) {
    check(Trial{{1, 1, 1, 20, 128 + tail, 32}}, device);
  }
}

TEST_CASE("lengths, pages and score data vary within a class") {
  const Device device = small_device();
  const i64 queries = GENERATE(1, 3);
  std::mt19937 random(1);
  for (const auto [batch, width] : {std::pair{2, 2}, {3, 15}, {17, 3}, {18, 33}}) {
    const i64 keys = i64{16} * width;
    Trial trial{{batch, 2, 1, queries, 0, 32}};
    trial.problem.k = trial.normal(DType::bf16, {width + batch, 1, 16, 32});
    trial.problem.v = trial.normal(DType::bf16, {width + batch, 1, 16, 32});
    std::vector<i32> pages(std::size_t{1} * batch * width);
    std::ranges::generate(pages, [&] { return static_cast<i32>(random() % (width + batch + 1)); });
    std::vector<i32> lengths(batch);
    std::ranges::generate(lengths, [&] { return static_cast<i32>(random() % (keys + 9)); });
    trial.problem.page_table = trial.integers(pages, {batch, width});
    if (queries == 1) {
      trial.problem.lengths = trial.integers(lengths, {batch});
    }
    trial.problem.causal = true;
    check(trial, device);
  }
  for (const i64 keys : {130, 131, 200}) {
    const i64 rows = queries == 1 ? 1 : keys - 60;
    Trial trial{{2, 2, 1, rows, keys, 32}};
    trial.score_data = trial.normal(DType::f32, {1, rows, keys});
    trial.score = [](const Value<f32>& score, const ScorePosition& at) {
      return score + at.data({at.head, at.query, at.key});
    };
    trial.problem.score = [&, bias = reference::values_of(*trial.score_data)](
                              f64 score, i64 /*batch*/, i64 /*head*/, i64 query, i64 key) {
      return score + bias[(query * keys) + key];
    };
    check(trial, device);
  }
}

TEST_CASE("a server's lengths take few programs") {
  const AttentionOptions causal{.causal = true};
  SECTION("every prompt of Llama-3-8B, sliced from one QKV tensor") {
    CHECK(count_programs(4096, [&](i64 n) {
            const TensorView all =
                TensorView{nullptr, DType::bf16, {1, n, 48, 128}}.permuted({0, 2, 1, 3});
            const TensorView keys = all.slice(1, 0, 8);
            return AttentionProblem::of(all.slice(1, 0, 32), keys, keys, llama(1, 32, n), causal);
          }).programs <= 12);
  }
  SECTION("a cache that grows a key at a time") {
    CHECK(count_programs(8192, [&](i64 n) {
            const TensorView keys = llama(1, 8, 8192).slice(2, 0, n);
            return AttentionProblem::of(llama(1, 32, 1), keys, keys, llama(1, 32, 1));
          }).compiles <= 6);
  }
  SECTION("a prompt in chunks") {
    CHECK(count_programs(64, [&](i64 n) {
            const TensorView keys = llama(1, 8, 512 * n);
            return AttentionProblem::of(llama(1, 32, 512), keys, keys, llama(1, 32, 512), causal);
          }).compiles <= 6);
  }
  SECTION("a batch that varies") {
    CHECK(count_programs(64, [&](i64 n) {
            const TensorView keys = llama(n, 8, 4096);
            const TensorView lengths{nullptr, DType::i32, {n}};
            return AttentionProblem::of(llama(n, 32, 1), keys, keys, llama(n, 32, 1),
                                        {.lengths = lengths});
          }).compiles <= 6);
  }
}

TEST_CASE("a program for any size serves lengths far from its own") {
  const Device device = small_device();
  const auto [queries, causal] = GENERATE(table<i64, bool>({{128, true}, {128, false}, {4, true}}));
  std::optional<Executable> kernel;
  const Launch launch = [&](const Device&, const TensorView& q, const TensorView& k,
                            const TensorView& v, const TensorView& out,
                            const AttentionOptions& options) {
    const auto call = attention_call(q, k, v, out, options);
    if (!kernel) {
      kernel = device.load(call.dynamic().program(device.target()));
    }
    kernel->launch({}, call.arguments());
  };
  for (const Shape& shape : {Shape{2, 2, 1, queries, 1024, 32}, Shape{1, 2, 1, 1, 1, 32},
                             Shape{3, 2, 1, 150, 77, 32}, Shape{5, 2, 1, 7, 300, 32}}) {
    Trial trial{shape};
    trial.problem.causal = causal;
    trial.score_data = trial.normal(DType::f32, {shape.batch == 5 ? 1 : shape.batch});
    trial.score = [](const Value<f32>& score, const ScorePosition& at) {
      return score + at.data({at.batch});
    };
    trial.problem.score = [bias = reference::values_of(*trial.score_data)](
                              f64 score, i64 batch, i64 /*head*/, i64 /*query*/, i64 /*key*/) {
      return score + bias[batch % bias.size()];
    };
    check(trial, device, launch);
  }
}

TEST_CASE("a program for any size refuses operands that disagree, and takes no queries") {
  const Device device = testing::test_device();
  const Tensor x = device.allocate(DType::bf16, {2, 1, 40, 32});
  const Tensor y = device.allocate(DType::bf16, x.extents());
  const i64 queries = GENERATE(40, 4);
  const auto first = [](const TensorView& view, i64 rows) { return view.slice(2, 0, rows); };
  const Executable kernel = device.load(attention_call(first(x, queries), x, x, first(y, queries))
                                            .dynamic()
                                            .program(device.target()));
  CHECK_THROWS_WITH(kernel(x, x, x, first(y, 7), 0.5F),
                    ContainsSubstring("extent 2 of out is 7, but that of q is 40"));
  CHECK_THROWS_WITH(kernel(x, x, first(x, 7), y, 0.5F), ContainsSubstring("extent 2 of v is 7"));
  CHECK_THROWS_WITH(kernel(x, first(x, 0), first(x, 0), y, 0.5F), ContainsSubstring("k is empty"));
  CHECK_NOTHROW(kernel(first(x, 0), x, x, first(y, 0), 0.5F));
}

TEST_CASE("size classes take tensors past 2^31 elements, up to attention's own limits") {
  constexpr i64 most = i64{1} << 30;
  const auto [batch, queries, keys] = GENERATE_COPY(table<i64, i64, i64>({{1, most / 2, most},
                                                                          {3, 1, most - 1},
                                                                          {most / 2, 1, 6},
                                                                          {most / 64, 31, 77},
                                                                          {5, 3, most}}));
  const Target target = GENERATE(sm_90a, sm_80);
  CAPTURE(batch, queries, keys, name_of(target));
  const Device device = Device::simulator({}, target);
  // Asking for the workspace makes every check of a launch, and touches no memory.
  std::uintptr_t address = 0;
  const auto placed = [&](const TensorView& layout) {
    address += std::uintptr_t{1} << 42;
    return layout.at_address(std::bit_cast<void*>(address));
  };
  const TensorView q = placed(llama(batch, 2, queries));
  const TensorView out = placed(q);
  const TensorView pages = placed(llama(most / 8, 1, 32));
  AttentionOptions options{.causal = batch < 4,
                           .log_sum_exp = placed({nullptr, DType::f32, {batch, 2, queries}})};
  options.page_table = placed({nullptr, DType::i32, {batch, ceil_div(keys, 128)}});
  CHECK_NOTHROW(attention_workspace_bytes(device, q, pages, pages, out, options));
  options.page_table.reset();
  const TensorView k = placed(llama(batch, 1, keys));
  CHECK_NOTHROW(attention_workspace_bytes(device, q, k, k, out, options));
}
