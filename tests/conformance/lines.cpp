#include <algorithm>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <string>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

/// Copies lines of 16 bytes, reversing each.
template <class T>
void reverse_lines(Scope& s, In<T> x, Out<T> y) {
  constexpr int count = 16 / sizeof(T);
  s.grid(1, 32);
  const auto first = s.thread_index() * count;
  const Line<T, count> line = x.template load<count>({first});
  y.store({first}, Line<T, count>::generate([&](int i) { return line[count - 1 - i]; }));
}

template <class T>
void scale_and_add(Scope& s, In<T> x, InOut<T> y) {
  s.grid(1, 32);
  const auto first = s.thread_index() * 8;
  y.store({first}, fma(x.template load<8>({first}), 2, y.template load<8>({first})));
}

/// 128-bit accesses, whichever words the device compiler splits them into.
int wide_accesses(const std::string& ptx, const std::string& instruction) {
  return occurrences(ptx, instruction + ".v4.") + occurrences(ptx, instruction + ".v2.f64") +
         occurrences(ptx, instruction + ".v2.b64") + occurrences(ptx, instruction + ".v2.u64");
}

}  // namespace

TEMPLATE_TEST_CASE("a line of 16 bytes moves as one vector", "", e4m3, bf16, i32, f64) {
  using T = TestType;
  constexpr int count = 16 / sizeof(T);
  const Executable reverse = build({}, reverse_lines<T>, shape(dynamic), shape(dynamic));
  const std::vector<T> values =
      tabulate<T>(32 * count, [](int i) { return from_bits<T>(0x0102030405060709U * (i + 1U)); });
  const Tensor y = blank(dtype_of<T>, {32 * count});
  reverse(device().upload(values), y);

  const std::vector<T> actual = device().download<T>(y);
  CHECK(tabulate<u64>(32 * count, [&](int i) { return to_bits(actual[i]); }) ==
        tabulate<u64>(32 * count, [&](int i) { return to_bits(values[i ^ (count - 1)]); }));
  const std::string ptx = ptx_of(reverse);
  CHECK(occurrences(ptx, "ld.global") == 1);
  CHECK(wide_accesses(ptx, "ld.global.nc") == 1);
  CHECK(occurrences(ptx, "st.global") == 1);
  CHECK(wide_accesses(ptx, "st.global") == 1);
}

TEST_CASE("a line of a tensor with no promised layout moves element by element") {
  const Tensor x = counting({128, 3});
  const Tensor y = blank(DType::i32, {129});
  build({}, reverse_lines<i32>)(x.select(1, 1), y.slice(0, 1, 128));
  check_elements(y.slice(0, 1, 128), [](int i) { return 3 * (i ^ 3) + 2; });
}

TEMPLATE_TEST_CASE("16-bit lines compute two elements with each instruction", "", f16, bf16) {
  using T = TestType;
  const Executable axpy = build({}, scale_and_add<T>, shape(256), shape(256));
  const Tensor y = device().upload(tabulate<T>(256, [](int i) { return i % 50; }));
  axpy(device().upload(tabulate<T>(256, [](int i) { return i % 7; })), y);

  const std::vector<T> actual = device().download<T>(y);
  CHECK(tabulate<f64>(256, [&](int i) { return value_of(dtype_of<T>, actual[i].bits); }) ==
        tabulate<f64>(256, [](int i) { return i % 7 * 2 + i % 50; }));
  const std::string ptx = ptx_of(axpy);
  CHECK(occurrences(ptx, "fma.rn." + std::string(name_of(dtype_of<T>)) + "x2") == 4);
  CHECK(occurrences(ptx, "cvt.rn") == 0);
}

TEMPLATE_TEST_CASE("lines compute element by element, and scalars broadcast", "", f16, bf16, i32) {
  using T = TestType;
  const auto a = [](int i, int n) { return (i * 5 + n * 3) % 13 - 6; };
  const auto b = [](int i) { return i % 4 + 1; };
  Sheet::run({}, {}, [&](Scope& s, Sheet& t) {
    const auto x = Line<T, 4>::generate(
        [&](int n) { return t.input(tabulate<T>(32, [&](int i) { return a(i, n); })); });
    const auto y = t.input(tabulate<T>(32, b));
    t.expect(y * x + 1, [&](int i, int n) { return b(i) * a(i, n) + 1; });
    t.expect(abs(x) - Line<T, 4>{1, 2, y, 4},
             [&](int i, int n) { return std::abs(a(i, n)) - (n == 2 ? b(i) : n + 1); });
    t.expect(clamp(x, -y, 3), [&](int i, int n) { return std::clamp(a(i, n), -b(i), 3); });
    t.expect(select(x < y, x, 9), [&](int i, int n) { return a(i, n) < b(i) ? a(i, n) : 9; });
    t.expect(cast<i8>(x), a);
    t.expect(Line<T, 3>{y} + y, [&](int i, int) { return 2 * b(i); });

    t.expect(x[s.lane() % 4], [&](int i) { return a(i, i % 4); });
    t.expect(x.with(s.lane() % 5, 7).with(0, y), [&](int i, int n) {
      return n == 0 ? b(i) : n == i % 5 ? 7 : a(i, n);
    });
    const auto total = [&](int i) { return a(i, 0) + a(i, 1) + a(i, 2) + a(i, 3); };
    t.expect(sum(x), total);
    t.expect(dot(x, Line<T, 4>{y}), [&](int i) { return total(i) * b(i); });

    Var running = x;
    for (const auto step : s.range(3)) {
      running += cast<T>(step) + y;
    }
    t.expect(running.read(), [&](int i, int n) { return a(i, n) + 3 + 3 * b(i); });
  });
}

TEST_CASE("lines have lengths and directions, and bit casts regroup their bytes") {
  const auto word = [](int i) { return 0x9E3779B97F4A7C15U * (i + 1U); };
  Sheet::run({}, {}, [&](Scope& s, Sheet& t) {
    const Line<f32, 2> side = Line<f32, 2>{3, 4} * cast<f32>(s.lane() + 1);
    t.expect(magnitude(side), [](int i) { return 5 * (i + 1); });
    t.expect(normalize(side), [](int, int n) { return n == 0 ? 0.6F : 0.8F; });

    const auto x = t.input(tabulate<u64>(32, word));
    const auto bytes = bit_cast<Line<u8, 8>>(x);
    t.expect(bytes, [&](int i, int n) { return word(i) >> (8 * n); });
    t.expect(bit_cast<Line<i16, 4>>(bytes), [&](int i, int n) { return word(i) >> (16 * n); });
    t.expect(bit_cast<u64>(bit_cast<Line<bf16, 4>>(x)), word);

    const auto pair = bit_cast<f16x2>(cast<f16>(side));
    t.expect(bit_cast<Line<f16, 2>>(pair + pair),
             [](int i, int n) { return (6 + 2 * n) * (i + 1); });
  });
}

TEST_CASE("masked lines stop at a ragged edge, and leave what lies beyond it") {
  const auto kernel = [](Scope& s, In<i16> x, Out<i16> y, Out<i32> sums) {
    s.grid(1, 4);
    const auto i = s.thread_index();
    const auto line = x.load_or<8>({i * 8}, -1);
    y.store_if({i * 8}, line * 2);
    sums(i) = sum(cast<i32>(line));
  };
  const Executable masked = build({}, kernel, shape(dynamic), shape(dynamic));
  const Tensor x = device().upload(tabulate<i16>(32, [](int) { return 3; }));
  for (const int length : {0, 5, 16, 19}) {
    const Tensor y = zeros(DType::i16, {32});
    const Tensor sums = blank(DType::i32, {4});
    masked(x.slice(0, 0, length), y.slice(0, 0, length), sums);
    CHECK(device().download<i16>(y) ==
          tabulate<i16>(32, [&](int i) { return i < length ? 6 : 0; }));
    check_elements(sums, [&](int i) { return 4 * std::clamp(length - 8 * i, 0, 8) - 8; });
  }
}

TEST_CASE("a masked line that starts off its boundary does not read past the tensor") {
  const auto kernel = [](Scope& s, In<i32> x, Out<i32> sums) {
    s.grid(1, 8);
    sums(s.thread_index()) = sum(x.load_or<4>({s.thread_index()}, 0));
  };
  const Tensor ones = device().upload(std::vector<i32>(16, 1));
  const Tensor sums = blank(DType::i32, {8});
  build({}, kernel, shape(8).aligned(4))(ones.slice(0, 0, 8), sums);
  check_elements(sums, [](int i) { return std::min(4, 8 - i); });
}
