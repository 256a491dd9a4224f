#include <algorithm>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <limits>
#include <type_traits>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

constexpr f64 not_a_number = std::numeric_limits<f64>::quiet_NaN();

/// Each is exact in `type`.
std::vector<f64> edge_values(DType type) {
  const f64 tiny = type == DType::f16 ? 0x1p-24 : type == DType::f64 ? 0x1p-1074 : 0x1p-133;
  const f64 huge = type == DType::f16 ? 65504 : type == DType::f64 ? 0x1.8p1023 : 0x1.FEp127;
  const std::vector<f64> values{0,    -0.0, 1,    -1,   0.1,      2.5,       -3.5,         1.0 / 3,
                                1000, -7,   tiny, huge, infinity, -infinity, not_a_number, 300.7};
  return tabulate<f64>(16, [&](int i) { return rounded(type, values[i]); });
}

f64 smaller(f64 a, f64 b) {
  if (std::isnan(a) || std::isnan(b)) {
    return not_a_number;
  }
  return a < b || (a == b && std::signbit(a)) ? a : b;
}

template <class T>
T truncated(f64 value) {
  using Limits = std::numeric_limits<T>;
  if (value >= static_cast<f64>(Limits::max())) {
    return Limits::max();
  }
  return std::isnan(value) ? 0 : static_cast<T>(std::max(value, static_cast<f64>(Limits::min())));
}

}  // namespace

TEMPLATE_TEST_CASE("float arithmetic is correctly rounded on all pairs of edge values", "", f16,
                   bf16, f32, f64) {
  using T = TestType;
  const std::vector<f64> edges = edge_values(dtype_of<T>);
  const auto a = [&](int i) { return edges[i / 16]; };
  const auto b = [&](int i) { return edges[i % 16]; };
  // f64 is wide enough that rounding its result again is right for the narrower types.
  const auto fit = [](f64 value) { return rounded(dtype_of<T>, value); };

  Sheet::run({}, {.threads = 256}, [&](Scope&, Sheet& t) {
    const auto x = t.input(tabulate<T>(256, a));
    const auto y = t.input(tabulate<T>(16, b));
    t.expect(x + y, [&](int i) { return fit(a(i) + b(i)); });
    t.expect(x - y, [&](int i) { return fit(a(i) - b(i)); });
    t.expect(x * y, [&](int i) { return fit(a(i) * b(i)); });
    t.expect(x / y, [&](int i) { return fit(a(i) / b(i)); });
    t.expect(x % y, [&](int i) { return std::fmod(a(i), b(i)); });
    t.expect(x * y - 1, [&](int i) { return fit(fit(a(i) * b(i)) - 1); });
    t.expect(fma(x, y, -1), [&](int i) { return fit(std::fma(a(i), b(i), -1.0)); });
    t.expect(-x, [&](int i) { return -a(i); });
    t.expect(abs(x), [&](int i) { return std::abs(a(i)); });
    t.expect(min(x, y), [&](int i) { return smaller(a(i), b(i)); });
    t.expect(max(x, y), [&](int i) { return -smaller(-a(i), -b(i)); });
    t.expect(reciprocal(x), [&](int i) { return fit(1 / a(i)); });
    t.expect(sqrt(x), [&](int i) { return fit(std::sqrt(a(i))); });
    t.expect(floor(x), [&](int i) { return std::floor(a(i)); });
    t.expect(ceil(x), [&](int i) { return std::ceil(a(i)); });
    t.expect(trunc(x), [&](int i) { return std::trunc(a(i)); });
    t.expect(round(x), [&](int i) { return std::nearbyint(a(i)); });

    t.expect(x == y, [&](int i) { return a(i) == b(i); });
    t.expect(x != y, [&](int i) { return a(i) != b(i); });
    t.expect(x < y, [&](int i) { return a(i) < b(i); });
    t.expect(x >= y, [&](int i) { return a(i) >= b(i); });
    t.expect(is_nan(x), [&](int i) { return std::isnan(a(i)); });
    t.expect(is_inf(x), [&](int i) { return std::isinf(a(i)); });

    t.expect(cast<bool>(x), [&](int i) { return a(i) != 0; });
    t.expect(cast<i8>(x), [&](int i) { return truncated<i8>(a(i)); });
    t.expect(cast<u16>(x), [&](int i) { return truncated<u16>(a(i)); });
    t.expect(cast<i32>(x), [&](int i) { return truncated<i32>(a(i)); });
    t.expect(cast<u64>(x), [&](int i) { return truncated<u64>(a(i)); });
    t.expect(cast<f32>(x), [&](int i) { return rounded(DType::f32, a(i)); });
    t.expect(cast<f64>(x), a);
  });
}

TEST_CASE("f32 rounds to every narrow float, ties and overflow included") {
  // Odd multiples of a power of two, so that each format meets its ties, at scales that reach its
  // subnormals and its overflow.
  const std::vector<int> numerators{1, 3, 9, 11, 17, 19, 31, 257, 259, 2049, 2051, 4095, 12345};
  std::vector<f32> values{0.0F, -0.0F, infinity, -infinity, static_cast<f32>(not_a_number)};
  for (const int scale : {-140, -134, -25, -17, -10, -4, 0, 4, 11, 114}) {
    for (const int numerator : numerators) {
      values.push_back(std::ldexp(static_cast<f32>(numerator), scale));
      values.push_back(-values.back());
    }
  }
  const auto as = [&](DType type) {
    return [&values, type](int i) { return rounded(type, values[i % values.size()]); };
  };
  Sheet::run({}, {.threads = 288}, [&](Scope&, Sheet& t) {
    const auto x = t.input(values);
    t.expect(cast<f16>(x), as(DType::f16));
    t.expect(cast<bf16>(x), as(DType::bf16));
    t.expect(cast<tf32>(x), as(DType::tf32));
    t.expect(cast<e4m3>(x), as(DType::e4m3));
    t.expect(cast<e5m2>(x), as(DType::e5m2));
    t.expect(cast<f32>(cast<tf32>(x)), as(DType::tf32));
  });
}

TEST_CASE("every fp8 value widens exactly, and bit casts keep every bit") {
  const auto as = [](DType type) { return [type](int i) { return value_of(type, i); }; };
  const auto pattern = [](int i) { return 0x7F800001U + 0x01234567U * static_cast<u32>(i); };
  Sheet::run({}, {.threads = 256}, [&](Scope& s, Sheet& t) {
    const auto byte = cast<u8>(s.thread_index());
    t.expect(cast<f32>(bit_cast<e4m3>(byte)), as(DType::e4m3));
    t.expect(cast<f16>(bit_cast<e4m3>(byte)), as(DType::e4m3));
    t.expect(cast<f64>(bit_cast<e5m2>(byte)), as(DType::e5m2));
    t.expect(cast<bf16>(bit_cast<e5m2>(byte)), as(DType::e5m2));

    const auto word = t.input(tabulate<u32>(256, pattern));
    const auto number = bit_cast<f32>(word);
    t.expect(number, [&](int i) { return from_bits<f32>(pattern(i)); });
    t.expect(bit_cast<i32>(select(byte < 200, number, 1)),
             [&](int i) { return i < 200 ? pattern(i) : 0x3F800000; });
  });
}

TEMPLATE_TEST_CASE("the math functions are within a few units in the last place", "", f32, f64) {
  using T = TestType;
  const Tolerance few{.relative = 6 * std::numeric_limits<T>::epsilon()};
  const auto a = [](int i) { return f64{static_cast<T>((i + 0.37) / 33)}; };
  const auto b = [](int i) { return f64{static_cast<T>(i * 0.61 - 9.3)}; };
  Sheet::run({}, {}, [&](Scope&, Sheet& t) {
    const auto x = t.input(tabulate<T>(32, a));  // between 0 and 1
    const auto y = t.input(tabulate<T>(32, b));  // of either sign
    t.expect(rsqrt(x), [&](int i) { return 1 / std::sqrt(a(i)); }, few);
    t.expect(exp(y), [&](int i) { return std::exp(b(i)); }, few);
    t.expect(exp2(y), [&](int i) { return std::exp2(b(i)); }, few);
    t.expect(expm1(x), [&](int i) { return std::expm1(a(i)); }, few);
    t.expect(log(y), [&](int i) { return std::log(b(i)); }, few);
    t.expect(log2(x), [&](int i) { return std::log2(a(i)); }, few);
    t.expect(log1p(x), [&](int i) { return std::log1p(a(i)); }, few);
    t.expect(sin(y), [&](int i) { return std::sin(b(i)); }, few);
    t.expect(cos(y), [&](int i) { return std::cos(b(i)); }, few);
    t.expect(tan(y), [&](int i) { return std::tan(b(i)); }, few);
    t.expect(asin(x), [&](int i) { return std::asin(a(i)); }, few);
    t.expect(acos(x), [&](int i) { return std::acos(a(i)); }, few);
    t.expect(atan(y), [&](int i) { return std::atan(b(i)); }, few);
    t.expect(sinh(y), [&](int i) { return std::sinh(b(i)); }, few);
    t.expect(cosh(y), [&](int i) { return std::cosh(b(i)); }, few);
    t.expect(tanh(y), [&](int i) { return std::tanh(b(i)); }, few);
    t.expect(asinh(y), [&](int i) { return std::asinh(b(i)); }, few);
    t.expect(acosh(y), [&](int i) { return std::acosh(b(i)); }, few);
    t.expect(atanh(x), [&](int i) { return std::atanh(a(i)); }, few);
    t.expect(erf(x), [&](int i) { return std::erf(a(i)); }, few);
    t.expect(pow(x, y), [&](int i) { return std::pow(a(i), b(i)); }, few);
    t.expect(atan2(y, -x), [&](int i) { return std::atan2(b(i), -a(i)); }, few);
    t.expect(hypot(x, 2), [&](int i) { return std::hypot(a(i), 2); }, few);
    t.expect(powi(y, 5), [&](int i) { return std::pow(b(i), 5); }, few);
    t.expect(powi(y, -2), [&](int i) { return std::pow(b(i), -2); }, few);
    t.expect(powi(y, 0), 1);
  });
}

TEST_CASE("fast functions meet their stated accuracy, and 16-bit math computes in f32") {
  const auto a = [](int i) { return (i + 1) / 16.0; };
  const Tolerance bits22{.relative = 0x1p-21, .absolute = 0x1p-20};
  Sheet::run({}, {}, [&](Scope&, Sheet& t) {
    const auto x = t.input(tabulate<f32>(32, a));
    t.expect(fast::exp2(x), [&](int i) { return std::exp2(a(i)); }, bits22);
    t.expect(fast::exp(x), [&](int i) { return std::exp(a(i)); }, bits22);
    t.expect(fast::log2(x), [&](int i) { return std::log2(a(i)); }, bits22);
    t.expect(fast::reciprocal(x), [&](int i) { return 1 / a(i); }, bits22);
    t.expect(fast::rsqrt(x), [&](int i) { return 1 / std::sqrt(a(i)); }, bits22);
    t.expect(fast::sin(x), [&](int i) { return std::sin(a(i)); }, bits22);
    t.expect(fast::cos(x), [&](int i) { return std::cos(a(i)); }, bits22);
    t.expect(fast::tanh(x), [&](int i) { return std::tanh(a(i)); }, {.relative = 0x1p-11});
    t.expect(exp(cast<f16>(x)), [&](int i) { return std::exp(a(i)); }, {.relative = 0x1p-11});
    t.expect(pow(cast<bf16>(x), 1.5), [&](int i) { return std::pow(a(i), 1.5); },
             {.relative = 0x1p-8});
  });
}
