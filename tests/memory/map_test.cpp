#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <numbers>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

import cubist.reference;
import memory.harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

const Elementwise multiply_add{[](Value<f32> a, Value<f32> b, Value<f32> c) { return a * b + c; }};

void check_multiply_add(const Placed& a, const Placed& b, const Placed& c, const Placed& out,
                        std::optional<Target> target = {}) {
  CAPTURE(a.describe(), b.describe(), c.describe());
  const auto spread = [&](const Placed& x) {
    return reference::values_of(x.host().broadcast_to(out.extents()));
  };
  Numbers expected = spread(a);
  const Numbers factors = spread(b);
  const Numbers addends = spread(c);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    expected[i] = expected[i] * factors[i] + addends[i];
  }
  run(map_job(multiply_add, {a, b, c}, out), {}, target);
  expect(out, expected);
}

}  // namespace

TEST_CASE("map broadcasts inputs of mixed types") {
  const auto [extents, first, second] =
      GENERATE(table<Extents, Extents, Extents>({{{5000}, {5000}, {1}},
                                                 {{7, 136}, {136}, {7, 1}},
                                                 {{7, 131}, {131}, Extents{}},
                                                 {{2, 3, 1, 5, 8}, {3, 1, 1, 8}, {2, 1, 1, 5, 1}},
                                                 {Extents{}, Extents{}, Extents{}},
                                                 {{5, 0, 7}, {7}, {1}}}));
  check_multiply_add(Placed::integers(DType::bf16, {extents}),
                     Placed::integers(DType::f16, {first}, 2),
                     Placed::integers(DType::i8, {second}, 3), Placed{DType::bf16, {extents}});
}

TEST_CASE("map mixes layouts, and works in place") {
  const Target target = GENERATE(sm_90a, sm_80);
  const Extents extents{3, 50, 72};
  const Placed turned = Placed::integers(DType::f16, {extents, Extents{72 * 56, 1, 56}});
  const Placed other_way = Placed::integers(DType::f32, {extents, Extents{1, 3, 150}, 1}, 2);
  const Placed out = Placed::integers(DType::f16, {extents}, 3);
  check_multiply_add(turned, other_way, out, out, target);

  const Placed unaligned = Placed::integers(DType::i8, {extents, Extents{72 * 51, 1, 51}});
  check_multiply_add(turned, unaligned, out, out, target);
}

TEST_CASE("each of a user's functions gets its own kernel") {
  const Placed x{DType::i32, {{3}}, {1, 2, 3}};
  const Placed out{DType::i64, {{3}}};
  for (const i64 factor : {i64{128}, i64{1} << 40}) {
    map(device(), Elementwise{[factor](Value<i64> v) { return v * factor; }}, {x}, out);
    CHECK(device().download<i64>(out) == std::vector<i64>{factor, 2 * factor, 3 * factor});
  }
  map(device(), Elementwise{[] { return Value<i32>{7}; }}, {}, out);
  expect(out, Numbers(3, 7));
}

TEST_CASE("several inputs may be the output") {
  const Placed x = Placed::integers(DType::f32, {{5, 40}});
  const Placed y = Placed::integers(DType::f32, {{40}}, 2);
  check_multiply_add(x, x, y, x);
  check_multiply_add(y, x, x, x);
  check_multiply_add(x, x, x, x);

  const Placed z{DType::f32, {{2}}, {2, 3}};
  const Placed other{DType::f32, {{2}}, {1, 1}};
  map(device(), multiply_add, {z, z, other}, z);
  map(device(), multiply_add, {z, other, z}, z);
  expect(z, Numbers{10, 20});
}

TEST_CASE("a function uses what it refers to at each call, whatever shapes it has seen") {
  f32 rate = 0;
  const Elementwise scaled{[&](Value<f32> v) { return v * rate; }};
  for (const auto& [each, length] : {std::pair{2.0F, 4}, {5.0F, 4}, {5.0F, 3}, {2.0F, 4}}) {
    rate = each;
    const Placed x{DType::f32, {{length}}, Numbers(length, 1)};
    map(device(), scaled, {x}, x);
    expect(x, Numbers(length, rate));
  }
}

TEST_CASE("GELU of minus infinity is zero in every type") {
  const DType dtype = GENERATE(DType::f16, DType::bf16, DType::f32);
  const Placed x{dtype, {{3}}, {-INFINITY, INFINITY, NAN}};
  gelu(device(), x, x);
  expect(x, Numbers{0, INFINITY, NAN});
}

TEST_CASE("every call refuses an output whose elements overlap") {
  const TensorView x{nullptr, DType::f32, {1, 4, 4, 4}};
  const TensorView out{nullptr, DType::f32, x.extents(), {64, 16, 2, 1}};
  const auto overlaps = ContainsSubstring("let its elements overlap");
  CHECK_THROWS_WITH(convert_job(x, out), overlaps);
  CHECK_THROWS_WITH(softmax_job(x, out), overlaps);
  CHECK_THROWS_WITH(reduce_job(Reduction::sum, x, out, 0), overlaps);
  CHECK_THROWS_WITH(scan_job(Reduction::sum, x, out), overlaps);
  CHECK_THROWS_WITH(random_job(Distribution::uniform, {}, out), overlaps);
  CHECK_THROWS_WITH(pool_job(Pooling::max, x, out, {.window = {1, 1}}), overlaps);
}

TEST_CASE("convert rounds once to each type") {
  const auto [from, to] = GENERATE(table<DType, DType>({{DType::f32, DType::bf16},
                                                        {DType::f32, DType::f16},
                                                        {DType::bf16, DType::e4m3},
                                                        {DType::e5m2, DType::f32},
                                                        {DType::f64, DType::i32},
                                                        {DType::f32, DType::boolean},
                                                        {DType::i8, DType::f64}}));
  Numbers values = reference::values_of(reference::random_normal(DType::f32, {1003}, 1));
  std::ranges::copy(Numbers{NAN, INFINITY, -INFINITY, 1e38, -1e-40, 65520, 1.00390625},
                    values.begin());
  const Placed x{from, {{1003}}, values};
  const Placed out{to, {{1003}}};
  convert(device(), x, out);
  expect(out, Placed{to, {{1003}}, x.values()}.values());
}

TEST_CASE("convert keeps all 64 bits of an integer") {
  const std::vector<i64> values{(i64{1} << 62) + 1, -3};
  const Tensor x = device().upload(values);
  const Tensor out = device().allocate(DType::i64, {2});
  convert(device(), x, out);
  CHECK(device().download<i64>(out) == values);
}

TEST_CASE("transpose takes any extents") {
  const auto [from, to, extents] =
      GENERATE(table<DType, DType, Extents>({{DType::bf16, DType::bf16, {256, 136}},
                                             {DType::bf16, DType::bf16, {131, 77}},
                                             {DType::bf16, DType::bf16, {120, 72}},
                                             {DType::f32, DType::e4m3, {63, 65}},
                                             {DType::f32, DType::f16, {3, 40, 68}},
                                             {DType::e4m3, DType::e4m3, {144, 48}},
                                             {DType::f64, DType::f64, {33, 34}},
                                             {DType::f16, DType::f16, {2, 3, 3000}},
                                             {DType::f16, DType::f16, {2, 3000, 3}},
                                             {DType::f32, DType::f32, {1, 9}},
                                             {DType::f32, DType::f32, {0, 9}}}));
  const Placed x = Placed::normal(from, {extents});
  CAPTURE(x.describe());
  const Placed out{to, {x.transposed().extents()}};
  transpose(device(), x, out);
  expect(out, reference::values_of(x.host().transposed()));
}

TEST_CASE("a transpose moves whole sectors") {
  const Tensor x = reference::random_normal(DType::bf16, {256, 256}, 1);
  const Tensor out = reference::random_normal(DType::bf16, {256, 256}, 2);
  const MemoryJob job = convert_job(x.transposed(), out);
  const Verdict verdict = simulate(job.program(sm_90a), {}, job.arguments());
  i64 sectors = 0;
  for (const auto& line : verdict.lines) {
    sectors += static_cast<i64>(line.sectors_requested);
  }
  CHECK(sectors * 32 == 2 * x.size_bytes());
}

TEST_CASE("a transpose writes no sector in two parts, but where a row ends") {
  const i64 length = GENERATE(501, 504);
  constexpr i64 rows = 64;
  const Tensor x = reference::random_normal(DType::bf16, {length, rows}, 1);
  const Tensor out = reference::random_normal(DType::bf16, {rows, length}, 2);
  const MemoryJob job = convert_job(x.transposed(), out);
  const Verdict verdict = simulate(job.program(sm_90a), {}, job.arguments());
  // The stores are the kernel's last line.
  const auto stores = std::ranges::max_element(verdict.lines, {}, [](const auto& line) {
    return line.sectors_requested > 0 ? line.lines.front().line : 0;
  });
  CHECK(stores->sectors_requested >= out.size_bytes() / 32);
  CHECK(stores->sectors_requested <= out.size_bytes() / 32 + rows);
}

TEST_CASE("map and transpose reach past 2^32 bytes") {
  const Placed x = Placed::integers(DType::bf16, far_rows(200));
  const Placed turned{DType::bf16, {{200, 3}}};
  transpose(device(), x, turned);
  expect(turned, reference::values_of(x.host().transposed()));
  check_multiply_add(x, x, x, Placed{DType::bf16, far_rows(200)});
}

TEST_CASE("GELU matches f64 on every finite 16-bit number") {
  const auto [from, to] = GENERATE(table<DType, DType>(
      {{DType::bf16, DType::bf16}, {DType::f16, DType::f16}, {DType::bf16, DType::f32}}));
  Numbers values{NAN, INFINITY};
  for (u64 bits = 0; bits < 1 << 16; ++bits) {
    if (std::isfinite(decode(from, bits))) {
      values.push_back(decode(from, bits));
    }
  }
  reference::Exact exact;
  for (const f64 x : values) {
    exact.values.push_back(x * std::erfc(-x / std::numbers::sqrt2) / 2);
    // 1 + erf cancels in the tail. The short form does not, and stays within a part in 2,000.
    const f64 relative = std::abs(exact.values.back()) * (x < -4.5 ? 5e-4 : 5e-5);
    exact.slack.push_back(to == DType::f32 ? std::abs(x) * 0x1p-22 + 0x1p-149 : relative + 1e-36);
  }
  const Placed x{from, {{values.size()}}, values};
  const Placed out{to, {{values.size()}}};
  gelu(device(), x, out);
  expect(out, exact);
}

TEST_CASE("map says why it refuses") {
  const TensorView x{nullptr, DType::f32, {4, 8}};
  CHECK_THROWS_WITH(map_job(multiply_add, {x, x}, x), ContainsSubstring("takes 3 inputs, but 2"));
  CHECK_THROWS_WITH(convert_job(x.transposed(), x), ContainsSubstring("f32[8, 4] to [4, 8]"));
  CHECK_THROWS_WITH(convert_job({nullptr, DType::f16x2, {4, 8}}, x), ContainsSubstring("no f16x2"));
  const Placed square = Placed::normal(DType::f32, {{8, 8}});
  CHECK_THROWS_WITH(transpose(device(), square, square), ContainsSubstring("overlaps"));
}
