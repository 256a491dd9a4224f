// The pipelined GEMM's schedulers. On small integers, every result must be exact.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_container_properties.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

import cubist.kernels.components;
import cubist.reference;
import cubist.testing;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::IsEmpty;

namespace {

using MP = Precision<bf16>;
using Source = TileSource<bf16>;

PipelineConfig named(const std::string& name) {
  return parse_pipeline_config(name).value();
}

/// `a` is [batches, M, K], and `b` is [batches, N, K].
Program for_any_shape(const std::string& name, std::optional<i64> most_rows = {}) {
  const auto product = [&](Scope& s, TmaIn<bf16, 3> a, TmaIn<bf16, 3> b, TmaOut<bf16, 3> out) {
    pipelined_matmul<MP>(s, named(name), Source::of(a, most_rows), Source::of(b), out);
  };
  const TensorSpec any = shape(dynamic, dynamic, dynamic.multiple_of(8));
  return expand(sm_90a, product, any, any, any);
}

void check_equal(const Device& device, const TensorView& found, const std::vector<f64>& exact) {
  const Tensor host = Device::simulator().allocate(found.dtype(), found.extents());
  device.download(found, host);
  const std::vector<f64> values = reference::values_of(host);
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    wrong += values.at(i) == decode(found.dtype(), encode(found.dtype(), exact[i])) ? 0 : 1;
  }
  CHECK(wrong == 0);
}

struct Operands {
  Device device;
  Tensor host_a;
  Tensor host_b;
  Tensor a = device.upload(host_a);
  Tensor b = device.upload(host_b);
  Tensor out = device.allocate(DType::bf16, {a.extent(0), a.extent(1), b.extent(1)});

  Operands(const Device& on, i64 batches, i64 m, i64 n, i64 k)
      : device(on),
        host_a(reference::random_integers(DType::bf16, {batches, m, k}, 1)),
        host_b(reference::random_integers(DType::bf16, {batches, n, k}, 2)) {}

  [[nodiscard]] std::vector<f64> exact() const {
    return reference::values_of(reference::matmul(host_a, host_b.transposed()));
  }

  void check(const Executable& kernel) const {
    CAPTURE(a.describe(), b.describe());
    kernel(a, b, out);
    check_equal(device, out, exact());
    CHECK_THAT(kernel.warnings(), IsEmpty());
  }
};

/// A grouped GEMM's: the rows of `a` up to `ends(g)` are multiplied by matrix `g` of `b`.
class Grouped : public TileScheduler<> {
 public:
  Grouped(Scope& s, const PipelineConfig& config, const In<i32>& ends, const Size& n, const Size& k)
      : config_(config),
        ends_(ends),
        across_(ceil_div(n, config.tile_columns)),
        steps_(ceil_div(k, 64)) {
    persistent_grid(s);
  }

  [[nodiscard]] SchedulerTraits traits() const override { return {.cuts_rows = true}; }

  [[nodiscard]] WorkItems items() const override {
    Scope& s = Scope::current();
    Var<i32> down = 0;
    for (const auto group : s.range(ends_.extent(0))) {
      down += tiles_down(group);
    }
    return {.first = s.block_index(), .end = down * across_, .stride = s.block_count()};
  }

  [[nodiscard]] WorkTile tile(const Value<i32>& item) const override {
    Var<i32> group = 0;
    Var<i32> down = item / across_;
    Scope::current().while_([&] { return down >= tiles_down(group); },
                            [&] {
                              down -= tiles_down(group);
                              group += 1;
                            });
    return {.corner = {.batch = 0,
                       .row = start_of(group) + down * config_.tile_rows,
                       .column = item % across_ * config_.tile_columns},
            .rhs_batch = group,
            .steps = steps_,
            .row_end = ends_(group)};
  }

 private:
  [[nodiscard]] Value<i32> start_of(const Value<i32>& group) const {
    return ends_.load_or(group - 1, 0);
  }
  [[nodiscard]] Value<i32> tiles_down(const Value<i32>& group) const {
    return (ends_(group) - start_of(group) + (config_.tile_rows - 1)) / config_.tile_rows;
  }

  PipelineConfig config_;
  In<i32> ends_;
  Size across_;
  Size steps_;
};

void grouped_relu(Scope& s, TmaIn<bf16, 3> a, TmaIn<bf16, 3> b, In<i32> ends, TmaOut<bf16, 3> out,
                  const PipelineConfig& config) {
  const Grouped scheduler{s, config, ends, out.extent(-1), a.extent(-1)};
  pipelined_tiles<MP>(s, config, scheduler, Source::of(a), Source::of(b), out, epilogues::relu());
}

}  // namespace

TEST_CASE("a scheduler of one's own makes a grouped GEMM of the main loop and an epilogue") {
  const Device device = testing::test_device();
  const std::vector<i32> ends{5, 5, 150, 200};
  const Tensor a = reference::random_integers(DType::bf16, {1, 200, 136}, 1);
  const Tensor b = reference::random_integers(DType::bf16, {4, 72, 136}, 2);
  std::vector<f64> exact;
  for (i32 start = 0, group = 0; const i32 end : ends) {
    const std::vector<f64> rows = reference::values_of(
        reference::matmul(a.slice(1, start, end - start), b.slice(0, group++, 1).transposed(),
                          {.activation = reference::relu}));
    exact.insert(exact.end(), rows.begin(), rows.end());
    start = end;
  }

  const Tensor x = device.upload(a);
  const Tensor weights = device.upload(b);
  const Tensor offsets = device.upload(ends);
  const Tensor out = device.allocate(DType::bf16, {1, 200, 72});
  const auto program = [&](const std::string& name) {
    return expand(sm_90a, grouped_relu, x, weights, offsets, out, named(name));
  };
  device.load(program(GENERATE("128x32", "64x32 ping-pong")))(x, weights, offsets, out);
  check_equal(device, out, exact);
  CHECK_THROWS_WITH(program("128x32 stream-k"), ContainsSubstring("each choose a scheduler"));
  CHECK_THROWS_WITH(program("128x32 cluster 2x1"), ContainsSubstring("s.set_cluster_size()"));
}

TEST_CASE("each scheduler is exact when all extents are dynamic") {
  const std::string name = GENERATE(
      "64x32 solo band 2", "64x32 solo splits 3", "64x32 solo layers 2", "64x256 solo deferred",
      "128x32 stream-k", "64x32 ping-pong stream-k", "64x32 solo cluster 2x1 stream-k",
      "64x16 swapped solo per-sm 2 stream-k", "64x256 solo deferred stream-k");
  INFO(name);
  const Device device = testing::test_device({.sm_count = 6});
  const Executable kernel = device.load(for_any_shape(name));
  Operands{device, 1, 1, 8, 1600}.check(kernel);    // many runs in one tile
  Operands{device, 1, 130, 40, 712}.check(kernel);  // under a wave
  Operands{device, 3, 300, 72, 136}.check(kernel);  // whole waves first
  Operands{device, 2, 300, 40, 0}.check(kernel);
  Operands{device, 1, 0, 40, 64}.check(kernel);
}

TEST_CASE("a bound on the rows loads only so many, and refuses more") {
  const Device device = testing::test_device();
  const Executable kernel = device.load(for_any_shape("64x32 solo", 13));
  Operands{device, 2, 1, 40, 136}.check(kernel);
  Operands{device, 2, 16, 40, 136}.check(kernel);
  const Operands tall{device, 1, 17, 40, 136};
  CHECK_THROWS_WITH(kernel(tall.a, tall.b, tall.out),
                    ContainsSubstring("17 rows") && ContainsSubstring("up to 16"));
}

TEST_CASE("stream-K gives the same bits whichever block arrives last") {
  const Tensor a = reference::random_normal(DType::bf16, {1, 64, 1600}, 1);
  const Tensor b = reference::random_normal(DType::bf16, {1, GENERATE(8, 32), 1600}, 2);
  const auto unrounded = [](Scope& s, TmaIn<bf16, 3> x, TmaIn<bf16, 3> y, TmaOut<f32, 3> out) {
    pipelined_matmul<Precision<bf16, f32>>(s, named("64x8 solo stream-k"), Source::of(x),
                                           Source::of(y), out);
  };
  std::optional<std::vector<std::byte>> first;
  for (u64 seed = 0; seed < 8; ++seed) {
    const Device device = testing::test_device({.sm_count = 6, .seed = seed});
    const Tensor x = device.upload(a);
    const Tensor y = device.upload(b);
    const Tensor out = device.allocate(DType::f32, {1, 64, b.extent(1)});
    device.load(expand(sm_90a, unrounded, x, y, out))(x, y, out);
    const std::vector<std::byte> bytes = device.download_bytes(out);
    first = first.value_or(bytes);
    CHECK((bytes == *first));
  }
}

TEST_CASE("a stream-K block waits for no other, so it ends even if it runs alone") {
  const Operands x{Device::simulator(), 1, 64, 32, 1600};
  const Program program = for_any_shape("64x32 solo stream-k");
  for (const int block : {1, 3}) {
    const Verdict verdict = simulate(program, {.clusters = {0, block}}, x.a, x.b, x.out);
    INFO(describe(verdict));
    CHECK_FALSE(verdict.report.has_value());
  }
}

TEST_CASE("stream-K runs an epilogue once on each element, in place or gated") {
  const Device device = testing::test_device({.sm_count = 6});
  const Operands x{device, 1, 200, 64, 520};
  const std::vector<f64> sums = x.exact();
  const auto fused = [](Scope& s, TmaIn<bf16, 3> a, TmaIn<bf16, 3> b, InOut<bf16, 3> out,
                        bool gates) {
    const Epilogue<> add{[](auto sum, auto old) { return sum + old; }, In<bf16, 3>{out}};
    const auto difference = Epilogue<>::gated([](auto left, auto right) { return left - right; });
    pipelined_matmul<MP>(s, named("128x32 stream-k"), Source::of(a), Source::of(b), out,
                         gates ? difference : add);
  };
  const bool gates = GENERATE(false, true);
  const Tensor c = reference::random_integers(DType::bf16, {1, 200, gates ? 32 : 64}, 3);
  std::vector<f64> exact = reference::values_of(c);
  for (std::size_t i = 0; i < exact.size(); ++i) {
    const std::size_t left = i / 32 * 64 + i % 32;
    exact[i] = gates ? sums[left] - sums[left + 32] : exact[i] + sums[i];
  }
  const Tensor out = device.upload(c);
  device.load(expand(sm_90a, fused, x.a, x.b, out, gates))(x.a, x.b, out);
  check_equal(device, out, exact);
}

TEST_CASE("a pair's store layout is exact, by each of the executor's paths") {
  const std::string name = GENERATE("64x32 ping-pong cluster 2x1 cta-group 2",
                                    "64x32 swapped solo cluster 2x1 cta-group 2",
                                    "128x32 swapped solo cluster 2x1 cta-group 2");
  INFO(name);
  const Device device = testing::test_device();
  Operands{device, 1, 200, 264, 72}.check(device.load(for_any_shape(name)));
}

TEST_CASE("the largest sums are exact, and do not spill") {
  const std::string name =
      GENERATE("128x208 ping-pong cluster 2x1", "256x208", "128x192 swapped ping-pong stream-k");
  INFO(name);
  const Device device = testing::test_device({.sm_count = 2});
  const Program program = for_any_shape(name);
  Operands{device, 1, 260, 216, 72}.check(device.load(program));
  if (device.is_simulator()) {
    testing::check_sass(testing::disassemble(compile_to_cubin(program).cubin), {"HGMMA"});
  }
}

TEST_CASE("split-K with one consumer leaves its second kernel room in the SM's carve-out") {
  const std::string tile = GENERATE("64x16", "64x56", "64x64", "64x112", "128x48", "128x128");
  const std::string step = GENERATE("", " step 2");
  const std::string name = tile + " swapped solo splits 4" + step;
  INFO(name);
  constexpr int reserved = 1024;
  const int block = for_any_shape(name).kernels.front().shared_bytes() + reserved;
  const std::vector carve_outs{100 << 10, 132 << 10, 164 << 10, 196 << 10, 228 << 10};
  CHECK(*std::ranges::lower_bound(carve_outs, block) - block >= 4 * reserved);
}
