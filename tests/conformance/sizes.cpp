#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <limits>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

using Catch::Matchers::ContainsSubstring;

namespace {

constexpr i64 huge = 3'300'000'000;

u8 byte_at(const Tensor& bytes, i64 position) {
  return device().download<u8>(bytes.slice(0, position, 1)).front();
}

void batched_product(Scope& s, In<i32, 3> a, In<i32, 3> b, Out<i32, 3> out) {
  s.grid({out.extent(2), out.extent(1), out.extent(0)}, 1);
  const auto column = s.block_index(0);
  const auto row = s.block_index(1);
  const auto batch = s.block_index(2);
  Var total = 0;
  for (const auto k : s.range(a.extent(2))) {
    total += a(batch, row, k) * b(batch, k, column);
  }
  out(batch, row, column) = total + 7;
}

}  // namespace

TEST_CASE("rows that lie 2^30 + 16 bytes apart are all reached") {
  constexpr i64 stride = (i64{1} << 30) + 16;
  const auto kernel = [](Scope& s, Out<u8, 2> x) {
    s.grid(3, 16);
    x(s.block_index(), s.thread_index()) = cast<u8>(s.global_index() + 1);
  };
  const Tensor memory = device().allocate(DType::u8, {2 * stride + 16});
  const TensorView rows(memory.data(), DType::u8, {3, 16}, {stride, 1});
  for (const TensorSpec& spec : {any_tensor(), like(rows)}) {
    device().fill_bytes(rows, 0);
    build({}, kernel, spec)(rows);
    CHECK(device().download<u8>(rows) == tabulate<u8>(48, [](int i) { return i + 1; }));
  }
}

TEST_CASE("a bound on a dynamic extent narrows offsets only where they then fit") {
  constexpr i64 stride = (i64{1} << 29) + 16;
  const auto kernel = [](Scope& s, int most, Out<u8, 2> x) {
    s.require(x.extent(0) <= most, "too many rows");
    s.grid(x.extent(0), 16);
    x(s.block_index(), s.thread_index()) = cast<u8>(s.global_index() + 1);
  };
  const Tensor memory = device().allocate(DType::u8, {4 * stride + 16});
  for (const int most : {3, 5}) {
    const TensorView rows(memory.data(), DType::u8, {most, 16}, {stride, 1});
    device().fill_bytes(rows, 0);
    build({}, kernel, most, shape(dynamic, 16).strides({stride, 1}))(rows);
    CHECK(device().download<u8>(rows) == tabulate<u8>(16 * most, [](int i) { return i + 1; }));
  }
}

TEST_CASE("the last element of a tensor of 3.3e9 is written") {
  const Tensor bytes = device().allocate(DType::u8, {huge});
  device().fill_bytes(bytes.slice(0, huge - 100, 100), 0);

  const auto by_one_axis = [](Scope& s, Out<u8> x, Value<u8> mark) {
    s.grid(1, 32);
    for (const auto i : s.range<i64>(x.extent(0) - 40 + cast<i64>(s.lane()), x.extent(0), 32)) {
      x(i) = mark;
    }
  };
  build({}, by_one_axis)(bytes, 1);
  CHECK(byte_at(bytes, huge - 41) == 0);
  CHECK(byte_at(bytes, huge - 1) == 1);
  build({}, by_one_axis, shape(huge))(bytes, 2);
  CHECK(byte_at(bytes, huge - 1) == 2);

  const auto by_two_axes = [](Scope& s, Out<u8, 2> x) {
    s.grid(1, 1);
    x(x.extent(0) - 1 - s.lane(), x.extent(1) - 1 - s.lane()) = 3;
  };
  build({}, by_two_axes, shape(dynamic, dynamic))(bytes.reshaped({33'000, 100'000}));
  CHECK(byte_at(bytes, huge - 1) == 3);

  const auto counts_in_i32 = [](Scope& s, Out<u8> x) {
    s.grid(1, 1);
    for (const auto i : s.range(x.extent(0))) {
      x(i) = 4;
    }
  };
  CHECK_THROWS_WITH(build({}, counts_in_i32)(bytes),
                    ContainsSubstring("3300000000") && ContainsSubstring("i64"));
}

TEST_CASE("a second or third axis of the grid takes more than 65,535 blocks") {
  const auto kernel = [](Scope& s, Out<i32, 3> x) {
    s.grid({x.extent(2), x.extent(1), x.extent(0)}, 1);
    x(s.block_index(2), s.block_index(1), s.block_index(0)) = s.global_index();
  };
  const Executable number = build({}, kernel);
  for (const Extents& extents : {Extents{1, 66'000, 2}, Extents{66'000, 1, 1}}) {
    const Tensor x = blank(DType::i32, extents);
    number(x);
    check_elements(x, [](int i) { return i; });
  }
}

TEST_CASE("empty tensors give an empty result, and an empty sum gives the epilogue alone") {
  const auto check = [](int m, int k, bool is_static) {
    const Tensor a = counting({5, m, k});
    const Tensor b = counting({5, k, 9});
    const Tensor memory = zeros(DType::i32, {5, 2, 9});
    const TensorView out = memory.slice(1, 0, m);
    (is_static ? build({}, batched_product, a, b, out) : build({}, batched_product))(a, b, out);
    check_elements(memory, [&](int) { return m == 0 ? 0 : 7; });
  };
  for (const bool is_static : {false, true}) {
    check(0, 7, is_static);
    check(2, 0, is_static);
  }
}

TEST_CASE("TMA refuses a pitch that is no multiple of 16 bytes, and names it") {
  const auto kernel = [](Scope& s, TmaIn<f32> x, Out<f32> y) {
    s.grid(1, 1);
    y(0) = x(127, 1732);
  };
  const auto names_the_pitch =
      ContainsSubstring("of 16 bytes, but axis 0 of input0_f32 has a pitch of 6932 bytes");
  CHECK_THROWS_WITH(expand(sm_90a, kernel, shape(128, 1733)), names_the_pitch);

  const Executable last = build({}, kernel);
  const Tensor y = blank(DType::f32, {1});
  CHECK_THROWS_WITH(last(zeros(DType::f32, {128, 1733}), y), names_the_pitch);
  last(zeros(DType::f32, {128, 1736}).slice(1, 0, 1733), y);
  CHECK(device().download<f32>(y) == std::vector{0.0F});
}

TEST_CASE("a TMA store is refused where it would write past a ragged edge") {
  const auto kernel = [](Scope& s, TmaOut<i32> y) {
    s.grid(1, 1);
    y(0, 0) = 1;
  };
  const Tensor y = zeros(DType::i32, {4, 8});
  CHECK_THROWS_WITH(build({}, kernel)(y.slice(1, 0, 5)),
                    ContainsSubstring("write past the rows") && ContainsSubstring("20 bytes"));
  check_elements(y, [](int) { return 0; });
}

TEST_CASE("ceil_div of sizes is right at the top of an i64") {
  constexpr i64 top = std::numeric_limits<i64>::max();
  const auto kernel = [](Scope& s, Size a, Size b, Out<i64> y) {
    s.grid(1, 1);
    y(0) = ceil_div(a, b);
    y(1) = ceil_div(a - 255, 256);
    y(2) = ceil_div(Size{top}, 256);
  };
  const Tensor y = blank(DType::i64, {3});
  build({}, kernel)(top, 256, y);
  constexpr i64 share = i64{1} << 55;
  CHECK(device().download<i64>(y) == std::vector{share, share - 1, share});
}
