#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_floating_point.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

import cubist.reference;
import cubist.safetensors;

using namespace cubist;
using namespace cubist::reference;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::WithinAbs;

namespace {

constexpr f64 not_a_number = std::numeric_limits<f64>::quiet_NaN();
constexpr f64 infinity = std::numeric_limits<f64>::infinity();

/// `a @ b` as a device computes it: summed in f32, and rounded once.
std::vector<bf16> product_in_f32(const TensorView& a, const TensorView& b) {
  const std::vector<f64> left = values_of(a);
  const std::vector<f64> right = values_of(b);
  const i64 n = b.extent(1);
  const i64 k = b.extent(0);
  std::vector<bf16> out;
  for (i64 i = 0; i < a.extent(0) * n; ++i) {
    f32 sum = 0;
    for (i64 j = 0; j < k; ++j) {
      sum += static_cast<f32>(left[i / n * k + j] * right[j * n + i % n]);
    }
    out.emplace_back(sum);
  }
  return out;
}

}  // namespace

TEST_CASE("the reference matmul agrees with NumPy, in either layout") {
  const SafetensorsFile file("tests/toolchain/fixtures/matmul.safetensors");
  const Tensor a = file.read("a");
  const Tensor b = file.read("b");
  const Tensor c = file.read("c");
  const Tensor bias = file.read("bias");
  const Tensor expected = file.read("expected");
  const Tensor b_by_rows = Device::simulator().upload(b.transposed());
  const Epilogue epilogue{.alpha = 2, .beta = -1, .c = c, .bias = bias, .activation = relu};
  CHECK(values_of(matmul(a, b, epilogue)) == values_of(expected));
  CHECK(values_of(matmul(a, b_by_rows.transposed(), epilogue)) == values_of(expected));
  CHECK(check_matmul(a, b, expected, epilogue).passed());
  CHECK_FALSE(check_matmul(a, b, expected).passed());
}

TEST_CASE("the reference matmul broadcasts batches, and takes empty tensors") {
  const Tensor a = random_integers(DType::f16, {2, 1, 70, 3}, 1);
  const Tensor b = random_integers(DType::f16, {3, 3, 5}, 2);
  const Tensor out = matmul(a, b);
  CHECK(out.describe() == "f64[2, 3, 70, 5]");
  CHECK(values_of(out.select(0, 1).select(0, 2)) ==
        values_of(matmul(a.select(0, 1).select(0, 0), b.select(0, 2))));
  CHECK(matmul(a.slice(2, 0, 0), b).describe() == "f64[2, 3, 0, 5]");
  CHECK(values_of(matmul(a.slice(3, 0, 0), b.slice(1, 0, 0))) == std::vector<f64>(out.size()));
  CHECK_THROWS_AS(matmul(b, a), InputError);
  CHECK_THROWS_AS(matmul(a.select(1, 0), b), InputError);
  CHECK_THROWS_AS(matmul(a, b, {.beta = 1}), InputError);
}

TEST_CASE("activations have their known values, and keep a NaN") {
  CHECK_THAT(gelu(1), WithinAbs(0.841344746, 1e-9));
  CHECK_THAT(silu(-1), WithinAbs(-0.268941421, 1e-9));
  CHECK(std::isnan(GENERATE(relu, gelu, silu)(not_a_number)));
}

TEST_CASE("the check passes f32 accumulation, and fails a lost term or one wrong bit") {
  const i64 k = GENERATE(8, 4096);
  const Tensor a = random_normal(DType::bf16, {16, k}, 1);
  const Tensor b = random_normal(DType::bf16, {k, 8}, 2);
  const auto check = [&](std::vector<bf16> out) {
    return check_matmul(a, b, TensorView(out.data(), DType::bf16, {16, 8}));
  };
  std::vector<bf16> out = product_in_f32(a, b);
  CHECK(check(out).passed());
  CHECK(check(out).relative_error() > 0x1p-11);
  CHECK(check(out).relative_error() < 0x1p-8);
  CHECK(check(product_in_f32(a.slice(1, 1, k - 1), b.slice(0, 1, k - 1))).wrong() > 64);
  out[19].bits ^= 2U;
  CHECK_THAT(check(out).describe(), ContainsSubstring("1 wrong; row 2, column 3 is"));
}

TEST_CASE("a sample of rows has the first and the last, and says that it is a sample") {
  const Tensor a = random_integers(DType::f32, {1000, 4}, 1);
  const Tensor b = random_integers(DType::f32, {4, 2}, 2);
  const Tensor out = matmul(a, b);
  CHECK_THAT(check_matmul(a, b, out, {}, 0).describe(), ContainsSubstring("sample of 16 of 2000"));
  static_cast<f64*>(out.data())[GENERATE(0, 1999)] = not_a_number;
  CHECK(check_matmul(a, b, out, {}, 0).wrong() == 1);
}

TEST_CASE("an element that is not finite is right only where it should be") {
  const auto right = [](f64 found, f64 exact, f64 slack) {
    Comparison comparison(DType::f16, 1);
    comparison.add(0, 0, found, exact, slack);
    return comparison.passed();
  };
  CHECK(right(not_a_number, not_a_number, not_a_number));
  CHECK(right(infinity, 1e5, 1));
  CHECK(right(-infinity, -infinity, infinity));
  CHECK_FALSE(right(0, not_a_number, 1));
  CHECK_FALSE(right(infinity, 6e4, 1));
  CHECK_FALSE(right(1, 0, infinity));
}

TEST_CASE("random tensors are standard normal, and follow their seed") {
  const auto draw = [](u64 seed) { return values_of(random_normal(DType::f16, {200'000}, seed)); };
  const std::vector<f64> x = draw(1);
  CHECK_THAT(std::accumulate(x.begin(), x.end(), 0.0) / 2e5, WithinAbs(0, 0.02));
  CHECK_THAT(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / 2e5, WithinAbs(1, 0.02));
  CHECK((x == draw(1)));
  CHECK((x != draw(2)));
}
