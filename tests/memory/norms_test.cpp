#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <vector>

import cubist.reference;
import memory.harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

enum class Kind : u8 { softmax, layer_norm, rms_norm };
constexpr std::array kinds{Kind::softmax, Kind::layer_norm, Kind::rms_norm};

void check(Kind kind, const Placed& x, const Placed& out, const MemoryTiling& tiling = {},
           std::optional<Target> target = {}) {
  CAPTURE(kind, x.describe(), out.describe());
  const Tensor host_x = x.host();
  if (kind == Kind::softmax) {
    run(softmax_job(x, out), tiling, target);
    expect(out, reference::softmax(host_x));
    return;
  }
  const Placed weight = Placed::normal(x.dtype(), {{x.extent(-1)}}, 2);
  const Placed bias = Placed::normal(DType::f32, {{x.extent(-1)}}, 3);
  const Tensor host_weight = weight.host();
  const Tensor host_bias = bias.host();
  if (kind == Kind::layer_norm) {
    run(layer_norm_job(x, out, {.weight = weight, .bias = bias}), tiling, target);
    expect(out, reference::layer_norm(host_x, {.weight = host_weight, .bias = host_bias}));
  } else {
    run(rms_norm_job(x, out, {.weight = weight}), tiling, target);
    expect(out, reference::rms_norm(host_x, {.weight = host_weight}));
  }
}

void check_all(DType dtype, const Placement& placement, const MemoryTiling& tiling = {},
               std::optional<Target> target = {}) {
  INFO(placement.describe());
  const Placed x = Placed::normal(dtype, placement);
  for (const Kind kind : kinds) {
    check(kind, x, Placed{dtype, placement}, tiling, target);
  }
}

/// Rows that have broken other kernels.
Numbers hard_rows(i64 length, f64 huge) {
  const Numbers noise = reference::values_of(reference::random_normal(DType::f32, {length}, 5));
  Numbers rows;
  const auto add = [&](f64 scale, f64 offset, i64 at = -1, f64 special = 0) {
    for (i64 i = 0; i < length; ++i) {
      rows.push_back(i == at ? special : noise[i] * scale + offset);
    }
  };
  add(huge, 0);
  add(1e-20, 0);
  add(1e-40, 0);
  add(1, 3e4);
  add(1, -3e4);
  add(0, 0);
  add(1, 0, 0, 1e4);
  add(1, 0, length / 2, NAN);
  add(1, 0, length - 1, INFINITY);
  add(1, 0, 0, -INFINITY);
  add(0, -INFINITY, length - 1, 2);
  add(0, -INFINITY);
  return rows;
}

}  // namespace

TEST_CASE("softmax and the norms match f64 on rows within a warp") {
  const i64 length = GENERATE(1, 2, 7, 64, 101, 197, 768);
  check_all(DType::bf16, {{37, length}});
}

TEST_CASE("softmax and the norms match f64 on rows of a block") {
  check_all(DType::bf16, {{3, 4096}});
  check_all(DType::f16, {{3, 5120}});
  check_all(DType::f32, {{3, 1500}});
  check_all(DType::bf16, {{1, 1001}});
}

TEST_CASE("softmax and the norms match f64 on rows that start anywhere") {
  check_all(DType::bf16, {{9, 1001}});
  check_all(DType::f32, {{5, 4099}});
  check_all(DType::f16, {{3, 50257}});
}

TEST_CASE("the ends of a row are right for every start and every length") {
  check_all(DType::bf16, {{8, GENERATE(range<i64>(32, 40))}, Extents{41, 1}});
}

TEST_CASE("softmax and the norms match f64 on long rows, with and without clusters") {
  const Target target = GENERATE(sm_90a, sm_80);
  check_all(DType::bf16, {{2, 131072}}, {}, target);
}

TEST_CASE("softmax and the norms match f64 on rows of a million") {
  check_all(DType::bf16, {{1, 1'000'000}});
}

TEST_CASE("a row may have more parts than a block has threads") {
  check_all(DType::f32, {{3, 5001}}, {.threads = 32, .vectors = 1, .cluster = 1});
}

TEST_CASE("softmax and the norms hold up on hard values") {
  const auto [dtype, length, tiling] = GENERATE(table<DType, i64, MemoryTiling>(
      {{DType::f32, 100, {}},
       {DType::bf16, 2048, {}},
       {DType::bf16, 1001, {.threads = 32, .vectors = 1, .cluster = 2, .batches = 4}},
       {DType::f32, 1001, {.threads = 32, .vectors = 2, .cluster = 1}}}));
  for (const Kind kind : kinds) {
    const Numbers rows = hard_rows(length, 5e37);
    const Placement placement{{std::ssize(rows) / length, length}};
    check(kind, Placed{dtype, placement, rows}, Placed{dtype, placement}, tiling);
  }
}

TEST_CASE("the norms hold from the least number of a type to the greatest, with no eps too") {
  const auto [dtype, least, greatest] =
      GENERATE(table<DType, f64, f64>({{DType::f32, 0x1p-149, std::numeric_limits<f32>::max()},
                                       {DType::bf16, 0x1p-133, 0x1.fep127},
                                       {DType::f16, 0x1p-24, 65504}}));
  const auto [length, tiling] = GENERATE(
      table<i64, MemoryTiling>({{101, {}},
                                {2048, {}},
                                {1001, {.threads = 32, .vectors = 1, .cluster = 2, .batches = 4}},
                                {1001, {.threads = 32, .vectors = 2, .cluster = 1}}}));
  const f32 eps = GENERATE(0.0F, 1e-5F, 1e30F);
  CAPTURE(dtype, length, eps);
  Numbers rows;
  const auto add = [&](const auto& element) {
    for (i64 i = 0; i < length; ++i) {
      rows.push_back(element(i));
    }
  };
  add([&](i64 i) { return i % 3 == 0 ? greatest : -greatest; });
  add([&](i64 i) { return i == length - 1 ? -greatest : least; });
  add([&](i64 i) { return least * static_cast<f64>(i % 5); });
  add([&](i64 i) { return std::sqrt(greatest) * static_cast<f64>(i % 7); });
  add([&](i64 i) { return i < length / 2 ? 0 : std::sqrt(least) * static_cast<f64>(i % 3); });
  add([](i64) { return 0.0; });
  const Placement placement{{std::ssize(rows) / length, length}};
  const Placed x{dtype, placement, rows};
  const Placed out{dtype, placement};
  run(rms_norm_job(x, out, {.eps = eps}), tiling);
  expect(out, reference::rms_norm(x.host(), {.eps = eps}));
  run(layer_norm_job(x, out, {.eps = eps}), tiling);
  expect(out, reference::layer_norm(x.host(), {.eps = eps}));
}

TEST_CASE("a layer norm keeps a spread that lies in its mean's last digit") {
  const i64 length = GENERATE(6, 1000, 6000);
  const f64 scale = GENERATE(1.0, 0x1p100);
  Numbers values(length);
  reference::Exact exact{Numbers(length), Numbers(length, 0x1p-20)};
  for (i64 i = 0; i < length; ++i) {
    const bool is_high = i % 2 == 0;
    values[i] = scale * (0x1p24 + (is_high ? 2 : 0));
    exact.values[i] = is_high ? 1 : -1;
  }
  const Placed x{DType::f32, {{length}}, values};
  layer_norm(device(), x, x, {.eps = 0});
  expect(x, exact);
}

TEST_CASE("the layer norm of a constant row is exactly zero") {
  const i64 length = GENERATE(3, 65, 129, 777, 1025, 3000);
  const Placed x{DType::f32, {{4, length}}, Numbers(4 * length, GENERATE(1234567.1, 3e38))};
  const Placed out{DType::f32, {{4, length}}};
  layer_norm(device(), x, out);
  expect(out, Numbers(4 * length, 0));
}

TEST_CASE("a constant row stays exact when its parts are merged") {
  const DType dtype = GENERATE(DType::f32, DType::f16, DType::bf16);
  const MemoryTiling tiling =
      GENERATE(MemoryTiling{.cluster = 8}, MemoryTiling{.threads = 64, .vectors = 3, .cluster = 1});
  constexpr i64 length = 20'011;
  const Placed x{dtype, {{length}}, Numbers(length, dtype == DType::f16 ? 2047 : 3e38)};
  run(layer_norm_job(x, x, {.eps = 0}), tiling);
  expect(x, Numbers(length, 0));
}

TEST_CASE("softmax and the norms take any strides and mixed types") {
  const auto [from, to] = GENERATE(
      table<Placement, Placement>({{{{3, 5, 128}, Extents{136, 3 * 136, 1}}, {{3, 5, 128}}},
                                   {{{6, 300}, Extents{1, 6}}, {{6, 300}, Extents{601, 2}}},
                                   {{{4, 512}, std::nullopt, 1}, {{4, 512}}},
                                   {{{4, 515}, Extents{520, 1}}, {{4, 515}, Extents{517, 1}}}}));
  const Placed x = Placed::normal(DType::f16, from);
  for (const Kind kind : kinds) {
    check(kind, x, Placed{kind == Kind::rms_norm ? DType::f16 : DType::f32, to});
  }
}

TEST_CASE("softmax and the norms work in place") {
  const MemoryTiling tiling =
      GENERATE(MemoryTiling{}, MemoryTiling{.threads = 64},
               MemoryTiling{.threads = 32, .vectors = 2, .cluster = 1},
               MemoryTiling{.threads = 128, .row_threads = 64, .cluster = 2},
               MemoryTiling{.threads = 64, .vectors = 1, .cluster = 1});
  for (const Kind kind : kinds) {
    const Placed x = Placed::normal(DType::bf16, {{5, 2051}});
    check(kind, x, x, tiling);
  }
}

TEST_CASE("softmax and the norms reach past 2^32 bytes") {
  check_all(DType::bf16, far_rows(520));
}

TEST_CASE("the norms tell a weight from a bias, and take eps at launch") {
  const Placed x = Placed::normal(DType::f32, {{2, 40}});
  const Placed common = Placed::normal(DType::f32, {{40}}, 2);
  const Placed out{DType::f32, {{2, 40}}};
  const Tensor host = common.host();
  layer_norm(device(), x, out, {.weight = common});
  expect(out, reference::layer_norm(x.host(), {.weight = host}));
  layer_norm(device(), x, out, {.bias = common});
  expect(out, reference::layer_norm(x.host(), {.bias = host}));
  layer_norm(device(), x, out, {.bias = common, .eps = 0.5});
  expect(out, reference::layer_norm(x.host(), {.bias = host, .eps = 0.5}));
}

TEST_CASE("softmax and the norms of an empty tensor write nothing") {
  check_all(DType::bf16, {{5, 0, 7}});
  check_all(DType::bf16, {{5, 0}});
}

TEST_CASE("softmax and the norms say why they refuse") {
  const TensorView x{nullptr, DType::bf16, {4, 8}};
  CHECK_THROWS_WITH(softmax_job(x, x.transposed()),
                    ContainsSubstring("out is bf16[8, 4], but the result has the shape [4, 8]"));
  CHECK_THROWS_WITH(rms_norm_job(x, x, {.weight = TensorView{nullptr, DType::bf16, {4}}}),
                    ContainsSubstring("x is bf16[4, 8] and weight is bf16[4]"));
  CHECK_THROWS_WITH(softmax_job({nullptr, DType::i32, {4, 8}}, x), ContainsSubstring("i32[4, 8]"));
  CHECK_THROWS_WITH(layer_norm_job(x, x, {.eps = -1}), ContainsSubstring("eps"));
  const TensorView scalar{nullptr, DType::f32, Extents{}};
  CHECK_THROWS_WITH(softmax_job(scalar, scalar), ContainsSubstring("has no axis"));
  const TensorView endless{nullptr, DType::f32, {i64{1} << 25}};
  CHECK_THROWS_WITH(softmax_job(endless, endless), ContainsSubstring("rows of up to 16777216"));
  CHECK_THROWS_WITH(softmax_job(x, x).program(sm_90a, {.threads = 96}),
                    ContainsSubstring("threads must be a power of two"));
  CHECK_THROWS_WITH(softmax_job(x, x).program(sm_80, {.cluster = 2}), ContainsSubstring("cluster"));

  const Placed both = Placed::normal(DType::f32, {{3, 8}});
  CHECK_THROWS_WITH(softmax(device(), both.slice(0, 0, 2), both.slice(0, 1, 2)),
                    ContainsSubstring("overlaps"));
}
