// The ordinary calls over many row counts: right, and with few programs.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <vector>

import cubist.reference;
import memory.harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

TensorView layout(const Extents& extents, DType dtype = DType::bf16) {
  return {nullptr, dtype, extents};
}

/// 1, 2, `most`, and some seeded counts between them.
std::vector<i64> counts_to(i64 most, int more = 4) {
  std::mt19937_64 engine(most);
  std::vector<i64> counts{1, 2, most};
  for (int i = 0; i < more; ++i) {
    counts.push_back(2 + static_cast<i64>(engine() % (most - 1)));
  }
  return counts;
}

/// The programs that a new device loads for the jobs of 1 to 4,096 tokens.
i64 loads_for(const std::function<MemoryJob(i64 tokens)>& job) {
  const Device fresh = Device::simulator({.sm_count = 132});
  return op::warm(1, 4096, [&](i64 tokens) { job(tokens).run(fresh); }, {.threads = 1});
}

/// Calls `check` with each count, and requires at most `most_loads` programs for all.
void for_counts(const std::vector<i64>& counts, i64 most_loads,
                const std::function<void(i64)>& check) {
  const i64 before = op::cache_statistics().loads;
  for (const i64 count : counts) {
    CAPTURE(count);
    check(count);
  }
  CHECK(op::cache_statistics().loads - before <= most_loads);
}

const Elementwise add{[](Value<f32> a, Value<f32> b) { return a + b; }};

}  // namespace

TEST_CASE("every token count takes one of a few programs") {
  const auto hidden = [](i64 tokens) { return layout({tokens, 4096}); };
  const auto logits = [](i64 tokens) { return layout({tokens, 50257}); };
  CHECK(loads_for([&](i64 n) {
          return rms_norm_job(hidden(n), hidden(n), {.weight = layout({4096})});
        }) == 2);
  CHECK(loads_for([&](i64 n) { return gelu_job(hidden(n), hidden(n)); }) == 1);
  CHECK(loads_for([&](i64 n) { return convert_job(layout({n}), layout({n}, DType::f32)); }) == 3);
  CHECK(loads_for([&](i64 n) { return map_job(add, {hidden(n), layout({4096})}, hidden(n)); }) ==
        2);
  CHECK(loads_for([&](i64 n) { return softmax_job(logits(n), logits(n)); }) <= 5);
  CHECK(loads_for([&](i64 n) {
          return reduce_job(Reduction::argmax, layout({n, 128256}), layout({n}, DType::i32));
        }) == 5);
  CHECK(loads_for([&](i64 n) { return scan_job(Reduction::sum, hidden(n), hidden(n)); }) == 2);
  CHECK(loads_for(
            [&](i64 n) { return reduce_job(Reduction::mean, hidden(n), layout({4096}), 0); }) == 3);
  CHECK(loads_for([&](i64 n) {
          return scan_job(Reduction::sum, hidden(n), hidden(n), {.axis = 0});
        }) == 4);
  CHECK(loads_for([&](i64 n) { return random_job(Distribution::normal, {}, hidden(n)); }) == 1);
  CHECK(loads_for([&](i64 n) {
          return pool_job(Pooling::max, layout({n, 8, 8, 16}), layout({n, 4, 4, 16}));
        }) == 2);
  CHECK(loads_for([&](i64 n) { return convert_job(hidden(n).transposed(), layout({4096, n})); }) <=
        16);
}

TEST_CASE("a call compiles for its very row count only if it is asked to") {
  const Placed x = Placed::normal(DType::bf16, {{9, 72}});
  const Placed out{DType::bf16, {{9, 72}}};
  CHECK_FALSE(rms_norm_job(x, out).pick(device()).is_exact);
  rms_norm(device(), x, out);
  const i64 before = op::cache_statistics().loads;
  rms_norm(device(), x.slice(0, 0, 7), out.slice(0, 0, 7));
  CHECK(op::cache_statistics().loads == before);
  rms_norm(device(), x, out, {.exact = true});
  CHECK(op::cache_statistics().loads == before + 1);
  expect(out, reference::rms_norm(x.host()));
}

TEST_CASE("softmax and the norms are right at any row count") {
  // In registers, with several rows to a block or not; in shared memory; and split.
  const auto [length, most, programs] = GENERATE(
      table<i64, i64, i64>({{101, 300, 2}, {1024, 40, 2}, {9000, 70, 4}, {500'000, 3, 2}}));
  const Placed weight = Placed::normal(DType::bf16, {{length}}, 2);
  for_counts(counts_to(most, length > 9000 ? 0 : 3), 2 * programs, [&](i64 rows) {
    const Placed x = Placed::normal(DType::bf16, {{rows, length}}, rows);
    const Placed out{DType::bf16, {{rows, length}}};
    run_and_compare(softmax_job(x, out));
    run_and_compare(layer_norm_job(x, x, {.weight = weight}));
  });
}

TEST_CASE("reductions and scans are right at any row count") {
  const auto [length, most] = GENERATE(table<i64, i64>({{37, 500}, {20'001, 6}}));
  for_counts(counts_to(most, 3), 4, [&](i64 rows) {
    const Placed x = Placed::normal(DType::f32, {{rows, length}}, rows);
    run_and_compare(reduce_job(Reduction::argmax, x, Placed{DType::i32, {{rows}}}));
    run_and_compare(scan_job(Reduction::sum, x, x));
  });
}

TEST_CASE("reductions and scans along the leading axis are right at any length") {
  const auto [features, most] = GENERATE(table<i64, i64>({{0, 70'000}, {40, 3000}, {264, 700}}));
  std::vector<i64> counts = counts_to(most, 1);
  counts.insert(counts.end(), {most / 50, most / 8});
  for_counts(counts, features == 0 ? 17 : 10, [&](i64 count) {
    const Extents extents = features == 0 ? Extents{count} : Extents{count, features};
    const Placed x = Placed::normal(DType::f32, {extents}, count);
    const Extents others = features == 0 ? Extents{} : Extents{features};
    run_and_compare(reduce_job(Reduction::mean, x, Placed{DType::f32, {others}}, 0));
    run_and_compare(reduce_job(Reduction::argmin, x, Placed{DType::i32, {others}}, 0));
    run_and_compare(scan_job(Reduction::sum, x, x, {.axis = 0}));
  });
}

TEST_CASE("a shipped reduction or scan of a vector takes any length") {
  const auto shipped = [](const MemoryJob& job) {
    return device().load(job.dynamic().program(device().target()));
  };
  const TensorView typical = layout({10}, DType::i32);
  const Executable largest = shipped(reduce_job(Reduction::max, typical, layout({}, DType::i32)));
  const Executable sums = shipped(scan_job(Reduction::sum, typical, typical));
  for (const i64 length : {1, 9001}) {
    const Placed x = Placed::integers(DType::i32, {{length}});
    const Placed total{DType::i32, {Extents{}}};
    const Placed totals{DType::i32, {{length}}};
    const MemoryJob reduction = reduce_job(Reduction::max, x, total);
    run_and_compare(reduction, [&] { largest.launch({}, reduction.arguments()); });
    const MemoryJob running = scan_job(Reduction::sum, x, totals);
    run_and_compare(running, [&] { sums.launch({}, running.arguments()); });
  }
  CHECK_THROWS_WITH(largest(layout({1, 0}, DType::i32), Placed{DType::i32, {{1}}}),
                    ContainsSubstring("the axis is empty"));
}

TEST_CASE("one program cuts long rows into the splits that each launch needs") {
  const Device small = Device::simulator({.sm_count = 4});
  constexpr i64 length = 170'003;
  const Tensor x = reference::random_integers(DType::f32, {9, length}, 1);
  const Tensor out = small.allocate(DType::f32, {9});
  const auto job = [&](i64 rows) {
    return reduce_job(Reduction::sum, x.slice(0, 0, rows), out.slice(0, 0, rows));
  };
  const Executable kernel = small.load(job(2).dynamic().program(small.target()));
  for (const i64 rows : {0, 1, 3, 9}) {
    CAPTURE(rows);
    small.fill_bytes(out, 0xff);
    kernel.launch({}, job(rows).arguments());
    expect_right(job(rows), {{"x", x.slice(0, 0, rows)}, {"out", out.slice(0, 0, rows)}});
  }
}

TEST_CASE("maps, random numbers and pooling are right at any count") {
  for_counts(counts_to(5000), 9, [](i64 count) {
    const Placed x = Placed::normal(DType::bf16, {{count}}, count);
    const Placed out{DType::f32, {{count}}};
    run_and_compare(gelu_job(x, out));
    run_and_compare(map_job(add, {x, Placed::normal(DType::f32, {{1}})}, out));
    run_and_compare(random_job(Distribution::normal, {.seed = 5}, out));
  });
  for_counts(counts_to(40), 4, [](i64 count) {
    const Placed x = Placed::normal(DType::f16, {{count, 5, 4, 12}}, count);
    run_and_compare(pool_job(Pooling::average, x, Placed{DType::f16, {{count, 3, 3, 12}}},
                             {.padding = {1, 1}, .counts_padding = false}));
    run_and_compare(
        random_job(Distribution::uniform, {}, Placed{DType::f16, {{count, 30}, Extents{33, 1}}}));
  });
}

TEST_CASE("a transpose is right for any two sides") {
  std::mt19937_64 engine(1);
  for (int turn = 0; turn < 14; ++turn) {
    const auto side = [&] { return static_cast<i64>(1 + engine() % 20) * (engine() % 2 ? 8 : 7); };
    const i64 batch = 1 + turn % 3;
    const i64 rows = side();
    const i64 columns = side();
    const Placed x = Placed::normal(DType::bf16, {{batch, rows, columns}});
    run_and_compare(convert_job(x.transposed(), Placed{DType::bf16, {{batch, columns, rows}}}));
  }
}

TEST_CASE("leading axes that do not merge are all left to the launch") {
  std::mt19937_64 engine(2);
  for_counts(counts_to(9, 5), 3 * 3, [&](i64 tokens) {
    // The heads of a cache [batch, 10, 2, 40], and of a dense output with the tokens first.
    const auto batch = static_cast<i64>(2 + engine() % 3);
    const Extents extents{batch, tokens, 40};
    const Placed x = Placed::normal(DType::f16, {extents, Extents{800, 80, 1}}, tokens);
    const Placed out{DType::f16, {extents, Extents{40, batch * 40, 1}}};
    run_and_compare(rms_norm_job(x, out));
    run_and_compare(convert_job(x, out));
    run_and_compare(reduce_job(Reduction::max, x, Placed{DType::f32, {{batch, tokens}}}));
  });
}

TEST_CASE("a shipped program takes any row count, and refuses what it cannot index") {
  // Made from one row, as from any other count.
  const auto [length, typical] = GENERATE(table<i64, i64>({{264, 1}, {264, 100}, {10'000, 2}}));
  const MemoryJob job = rms_norm_job(layout({typical, length}), layout({typical, length}));
  const Executable kernel = device().load(job.dynamic().program(device().target()));
  for (const i64 rows : {0, 1, 13}) {
    const Placed x = Placed::normal(DType::bf16, {{rows, length}});
    const Placed out{DType::bf16, {{rows, length}}};
    kernel(x, out, 1e-5F);
    expect(out, reference::rms_norm(x.host()));
  }
  const Placed x = Placed::normal(DType::bf16, {{3, length}});
  const Placed out{DType::bf16, {{2, length}}};
  CHECK_THROWS_WITH(kernel(x, out, 1e-5F), ContainsSubstring("the same extent 0"));

  const auto endless = [&](i64 place) {
    return TensorView{static_cast<std::byte*>(x.data()) + (place << 50), DType::bf16,
                      Extents{i64{1} << 30, length}};
  };
  CHECK_THROWS_WITH(kernel(endless(0), endless(1), 1e-5F), ContainsSubstring("32-bit indices"));
}

TEST_CASE("2^30 rows or elements have a size class with 64-bit indices") {
  const auto has_limit = [](const MemoryJob& job) {
    return describe(job.pick(device()).expand()).find("32-bit indices") != std::string::npos;
  };
  for (const i64 count : {(i64{1} << 30) - 1, i64{1} << 30, i64{5} << 30}) {
    CAPTURE(count);
    const bool is_narrow = count < i64{1} << 30;
    CHECK(has_limit(gelu_job(layout({count}), layout({count}))) == is_narrow);
    CHECK(has_limit(softmax_job(layout({count, 4}), layout({count, 4}))) == is_narrow);
    CHECK(has_limit(random_job(Distribution::uniform, {}, layout({count}))) == is_narrow);
  }
}

TEST_CASE("no size class refuses a launch past 2^31 elements, rows or bytes") {
  const i64 n = GENERATE((i64{1} << 30) - 1, i64{1} << 30, i64{3'300'000'001}, i64{1} << 33);
  CAPTURE(n);
  // Asking for the workspace checks a launch's sizes and touches no memory, so any addresses do.
  const Tensor origin = Device::simulator().allocate(DType::u8, {16});
  i64 count = 0;
  const auto placed = [&](const Extents& extents, DType dtype = DType::bf16) {
    return TensorView{static_cast<std::byte*>(origin.data()) + (++count << 42), dtype, extents};
  };
  const TensorView vector = placed({n});
  const TensorView tall = placed({n, 2});
  const TensorView wide = placed({2, n});
  const TensorView sliced = placed({2, n + 1, 2}).slice(1, 0, n);
  const TensorView square = placed({n >> 16, 65'537});
  std::vector<MemoryJob> jobs{
      gelu_job(vector, vector),
      map_job(add, {tall, placed({2})}, tall),
      map_job(add, {wide, vector}, wide),
      convert_job(tall.transposed(), wide),
      convert_job(wide.transposed(), tall),
      convert_job(placed({n, 40}).transposed(), placed({40, n})),
      convert_job(placed({40, n}).transposed(), placed({n, 40})),
      convert_job(square.transposed(), placed(square.transposed().extents())),
      random_job(Distribution::uniform, {}, vector),
      random_job(Distribution::uniform, {}, sliced),
      reduce_job(Reduction::argmax, vector, placed({}, DType::i64)),
      scan_job(Reduction::sum, vector, vector),
      pool_job(Pooling::max, placed({n, 2, 2, 1}), placed({n, 1, 1, 1}))};
  for (const TensorView& x : {tall, sliced, square}) {
    jobs.push_back(rms_norm_job(x, x));
  }
  for (const TensorView& x : {tall, wide, square}) {
    for (const int axis : {0, 1}) {
      jobs.push_back(reduce_job(Reduction::mean, x, placed({x.extent(1 - axis)}), axis));
      jobs.push_back(scan_job(Reduction::max, x, x, {.axis = axis}));
    }
  }
  const Device cpu = Device::simulator();
  for (const MemoryJob& job : jobs) {
    INFO(job.formula() << " for " << job.operands().front().view.describe());
    CHECK_NOTHROW(job.workspace_bytes(cpu));
  }
}
