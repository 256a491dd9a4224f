#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <functional>
#include <numbers>
#include <optional>
#include <vector>

import cubist.reference;
import memory.harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

void draw_words(Scope& s, Value<u64> seed, Value<u64> sequence, Value<u64> first, Out<u32> words) {
  s.grid(words.extent(0) / 4, 1);
  words.store(s.block_index() * 4, philox(seed, sequence, first + cast<u64>(s.block_index())));
}

std::vector<u32> words_of(const RandomKey& key, u64 first, i64 counters) {
  static const Executable kernel = compile(device(), draw_words);
  const Tensor words = device().allocate(DType::u32, {4 * counters});
  kernel(key.seed, key.sequence, first, words);
  return device().download<u32>(words);
}

Numbers draw(Distribution distribution, const RandomKey& key, DType dtype,
             const Placement& placement) {
  const Placed out{dtype, placement};
  fill_random(device(), distribution, key, out);
  return out.values();
}

/// Kolmogorov and Smirnov's statistic, which passes 1.95 once in a thousand fair samples.
f64 misfit(Numbers sample, f64 (*cumulative)(f64)) {
  std::ranges::sort(sample);
  const auto count = static_cast<f64>(sample.size());
  f64 worst = 0;
  for (std::size_t i = 0; i < sample.size(); ++i) {
    worst = std::max(worst, std::abs(cumulative(sample[i]) - (static_cast<f64>(i) + 0.5) / count));
  }
  return worst * std::sqrt(count);
}

}  // namespace

TEST_CASE("Philox gives its published known answers") {
  CHECK(words_of({}, 0, 1) == std::vector<u32>{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(words_of({0x299f31d0a4093822, 0x0370734413198a2e}, 0x85a308d3243f6a88, 1) ==
        std::vector<u32>{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
}

TEST_CASE("a random element depends only on its key and its place") {
  const auto [dtype, digits] =
      GENERATE(table<DType, int>({{DType::f32, 24}, {DType::f16, 11}, {DType::bf16, 8}}));
  const Placement placement = GENERATE(Placement{{1203}}, Placement{{3, 400}, Extents{408, 1}},
                                       Placement{{3, 401}, Extents{1, 3}}, Placement{{0, 3}});
  const RandomKey key{.seed = (u64{1} << 63) + 5, .sequence = 9};
  const Numbers found = draw(Distribution::uniform, key, dtype, placement);
  Numbers expected;
  for (const u32 word : words_of(key, 0, 301)) {
    expected.push_back(std::ldexp(word >> (32 - digits), -digits));
  }
  expected.resize(found.size());
  CHECK(found == expected);
}

TEST_CASE("normal numbers are Box and Muller's transform of the words, past 2^32 bytes too") {
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  const std::vector<u32> words = words_of({.seed = 3}, 0, 300);
  reference::Exact exact{.slack = Numbers(words.size(), dtype == DType::f32 ? 1e-5 : 1e-4)};
  for (std::size_t i = 0; i < words.size(); i += 2) {
    const f64 radius = std::sqrt(-2 * std::log((words[i] + 0.5) * 0x1p-32));
    const f64 angle = words[i + 1] * 0x1p-31 * std::numbers::pi;
    exact.values.insert(exact.values.end(), {radius * std::cos(angle), radius * std::sin(angle)});
  }
  const Placed out{dtype, dtype == DType::bf16 ? far_rows(400) : Placement{{1200}}};
  run(random_job(Distribution::normal, {.seed = 3}, out), {}, sm_80);
  expect(out, exact);
}

TEST_CASE("random numbers fit their distributions") {
  const Placement sample{{100'000}};
  CHECK(misfit(draw(Distribution::uniform, {.seed = 1}, DType::f32, sample),
               [](f64 x) { return x; }) < 1.95);
  CHECK(misfit(draw(Distribution::normal, {.seed = 1}, DType::f32, sample),
               [](f64 x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }) < 1.95);
}

TEST_CASE("an offset on the device moves past the counters that a draw used") {
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  const Numbers all = draw(Distribution::uniform, {.seed = 7}, dtype, {{20'008}});
  const Placed offset{GENERATE(DType::u64, DType::i64), {Extents{}}, {0}};
  for (const i64 first : {0, 10'004}) {
    CHECK(draw(Distribution::uniform, {.seed = 7, .offset = offset}, dtype, {{10'001}}) ==
          Numbers(all.begin() + first, all.begin() + first + 10'001));
  }
  CHECK(offset.values() == Numbers{5002});

  const TensorView floats{nullptr, DType::f32, {1}};
  CHECK_THROWS_WITH(random_job(Distribution::normal, {.offset = floats}, floats),
                    ContainsSubstring("one u64 or i64, not f32[1]"));
}

TEST_CASE("an offset has all of its 64 bits") {
  constexpr u64 start = (u64{3} << 62) + 5;
  const Tensor offset = device().upload(std::vector{start});
  Numbers expected;
  for (const u32 word : words_of({.seed = 7}, start, 3)) {
    expected.push_back(std::ldexp(word >> 8, -24));
  }
  CHECK(draw(Distribution::uniform, {.seed = 7, .offset = offset}, DType::f32, {{12}}) == expected);
}

TEST_CASE("each replay of a graph draws new numbers, or the capture is refused", "[gpu]") {
  const Device gpu = gpu_or_skip();
  const OwnedStream stream = gpu.create_stream();
  const Tensor all = gpu.allocate(DType::f32, {3, 4096});
  fill_random(gpu, Distribution::normal, {.seed = 7}, all, stream);

  const Tensor out = gpu.allocate(DType::f32, {4096});
  const Tensor offset = gpu.upload(std::vector<u64>{0});
  const auto draw_next = [&] {
    fill_random(gpu, Distribution::normal, {.seed = 7, .offset = offset}, out, stream);
  };
  draw_next();
  const std::function<void(Stream)> replay = gpu.capture(stream, draw_next);
  for (const int turn : {1, 2}) {
    replay(stream);
    CHECK(gpu.download<f32>(out, stream) == gpu.download<f32>(all.select(0, turn), stream));
  }
  const auto draw_again = [&] { fill_random(gpu, Distribution::normal, {.seed = 7}, out, stream); };
  CHECK_THROWS_WITH(gpu.capture(stream, draw_again), ContainsSubstring("the same random numbers"));
}
