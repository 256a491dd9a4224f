#include <array>
#include <catch2/catch_test_macros.hpp>
#include <string>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

/// Copies the elements of `view`, in row-major order, to `out`.
void flatten(Scope& s, const In<i32, any_rank>& view, const Out<i32>& out) {
  for (const auto i : s.range(s.thread_index(), out.extent(0), s.block_size())) {
    In<i32, any_rank> rest = view;
    Value position = i;
    while (rest.rank() > 0) {
      const Size extent = rest.extent(-1);
      rest = rest.select(-1, position % extent);
      position /= extent;
    }
    out(i) = rest();
  }
}

void flatten_argument(Scope& s, In<i32, any_rank> x, Out<i32> out) {
  s.grid(1, 32);
  flatten(s, x, out);
}

/// The element of `counting({4, 5, 6})`.
int at(int a, int b, int c) {
  return a * 30 + b * 6 + c + 1;
}

/// Whether the simulator stops `kernel` at a bounds check. On a GPU, that would be a trap.
template <class Kernel>
bool is_out_of_bounds(const Kernel& kernel, int index) {
  std::vector<i32> memory(64);
  const TensorView x = TensorView(memory.data(), DType::i32, {8, 8}).slice(0, 2, 4).slice(1, 2, 4);
  const Verdict verdict = simulate(expand(sm_90a, kernel), {}, x, index);
  return verdict.report.has_value() && verdict.report->hazard == Hazard::out_of_bounds;
}

}  // namespace

TEST_CASE("local, constant and shared arrays hold what is put in them") {
  Sheet::run({}, {.blocks = 2, .threads = 64}, [](Scope& s, Sheet& t) {
    const auto x = s.thread_index();
    const auto local = s.local<i16>("local", 3, 4);
    for (const auto k : s.range(12)) {
      local(k / 4, k % 4) = cast<i16>(k * x);
    }
    t.expect(local.transposed()(x % 4, x % 3),
             [](int i) { return (i % 64 % 3 * 4 + i % 4) * (i % 64); });
    t.expect(local.load<4>({1, 0}), [](int i, int n) { return (4 + n) * (i % 64); });

    const auto primes = s.constant("primes", std::array<u8, 5>{2, 3, 5, 7, 11});
    const auto halves = s.constant("halves", std::vector{f16{0.5}, f16{-1.5}});
    t.expect(primes(x % 5), [](int i) { return std::array{2, 3, 5, 7, 11}[i % 64 % 5]; });
    t.expect(primes.load_or({x}, 0) != 0, [](int i) { return i % 64 < 5; });
    t.expect(halves(x % 2), [](int i) { return i % 2 == 0 ? 0.5 : -1.5; });

    const auto square = s.shared<f64>("square", 8, 8);
    const auto flags = s.aligned_shared<bool>("flags", 1024, 64);
    square(x / 8, x % 8) = cast<f64>(s.global_index());
    flags(x) = x % 3 == 0;
    s.sync_block();
    t.expect(square(x % 8, x / 8), [](int i) { return i / 64 * 64 + i % 8 * 8 + i % 64 / 8; });
    t.expect(square.load<2>({7, 2}), [](int i, int n) { return i / 64 * 64 + 58 + n; });
    t.expect(square.load<2>({7, 3}), [](int i, int n) { return i / 64 * 64 + 59 + n; });
    t.expect(flags(63 - x), [](int i) { return (63 - i % 64) % 3 == 0; });
    t.expect(flags.pointer(0).bits() % 1024, 0);
  });
}

TEST_CASE("one kernel serves tensors of every rank and any strides") {
  const Tensor x = counting({4, 5, 6});
  const auto check = [](const TensorView& view, const TensorSpec& spec) {
    const Tensor out = blank(DType::i32, {view.size()});
    build({}, flatten_argument, spec)(view, out);
    CHECK(device().download<i32>(out) == device().download<i32>(view));
  };
  const TensorView scalar_view = x.select(0, 1).select(0, 2).select(0, 3);
  check(scalar_view, like(scalar_view));
  check(x.permuted({2, 0, 1}).slice(1, 1, 2),
        shape(dynamic, dynamic, dynamic).strides({dynamic, dynamic, dynamic}).aligned(4));
  check(x.transposed(), shape(4, dynamic, 5).column_major());
  const TensorView eight_axes =
      x.reshaped({2, 2, 5, 1, 2, 3}).broadcast_to({2, 1, 2, 2, 5, 3, 2, 3});
  check(eight_axes, like(eight_axes));
}

TEST_CASE("views permute, slice, select and broadcast, in any order") {
  const auto kernel = [](Scope& s, In<i32, 3> x, Value<i32> one, Out<i32, 2> out) {
    s.grid(1, 32);
    const auto row = [&](int number) { return out.select(0, number); };
    flatten(s, x.permuted({2, 0, 1}).slice(1, 1, 2).slice(2, 3, 2), row(0));
    flatten(s, x.slice(1, one, 1).transposed(), row(1));
    flatten(s, x.select(0, one * 3).select(0, 2).broadcast(1, 4), row(2));
    flatten(s, x.slice(2, 2, 4).slice(2, one, 3).slice(1, 1, 2).with_rank<3>(), row(3));
  };
  const Tensor x = counting({4, 5, 6});
  for (const TensorSpec& spec : {any_tensor(), like(x)}) {
    const Tensor out = blank(DType::i32, {4, 24});
    build({}, kernel, spec)(x, 1, out);
    check_elements(out.select(0, 0), [](int i) { return at(i / 2 % 2 + 1, i % 2 + 3, i / 4); });
    check_elements(out.select(0, 1), [](int i) { return at(i / 6, 1, i % 6); });
    check_elements(out.select(0, 2), [](int i) { return at(3, 2, i / 4); });
    check_elements(out.select(0, 3), [](int i) { return at(i / 6, i / 3 % 2 + 1, i % 3 + 3); });
  }
}

TEST_CASE("tiles at the edges overhang, and masked accesses skip what does") {
  const auto kernel = [](Scope& s, In<i32, 2> x, Out<i32, 2> y, Out<i32> inside) {
    s.grid({ceil_div(x.extent(0), 4), ceil_div(x.extent(1), 8)}, 32);
    const auto from = x.tile({4, 8}, {s.block_index(0), s.block_index(1)});
    const auto to = y.tile({8, 4}, {s.block_index(1), s.block_index(0)});
    const auto row = s.lane() / 8;
    const auto column = s.lane() % 8;
    to.store_if({column, row}, from.load_or({row, column}, 0) + from.load_or({row, column - 1}, 0));
    inside(s.global_index()) = cast<i32>(from.contains({row, column}));
  };
  const Tensor y = zeros(DType::i32, {12, 7});
  const Tensor inside = blank(DType::i32, {128});
  build({}, kernel)(counting({6, 11}), y.slice(0, 0, 11).slice(1, 0, 6), inside);
  check_elements(y, [](int i) {
    const int column = i / 7;
    const int value = i % 7 * 11 + column + 1;
    return column == 11 || i % 7 == 6 ? 0 : column % 8 == 0 ? value : 2 * value - 1;
  });
  check_elements(inside, [](int i) {
    return i / 32 % 2 * 4 + i % 32 / 8 < 6 && i / 64 * 8 + i % 8 < 11 ? 1 : 0;
  });
}

TEST_CASE("a VirtualTensor stands wherever a tensor does") {
  const auto kernel = [](Scope& s, In<i32> x, Out<i32> hankel, InOut<i32> y) {
    s.grid(1, 32);
    const VirtualTensor<i32, 2> sums{
        "sums", {3, 4}, [=](auto i, auto j) { return x(i + j) * 10 + i; }};
    const VirtualTensor<i32, 1, Access::out> reversed{
        "reversed", {12}, [=](auto i, auto value) { hankel(11 - i) = value; }};
    flatten(s, sums.transposed(), reversed);

    const VirtualTensor<i32, 1, Access::in_out> offset{"offset",
                                                       {y.extent(0)},
                                                       [=](auto i) { return y(i) - 100; },
                                                       [=](auto i, auto v) { y(i) = v + 100; }};
    offset(s.lane()) *= sums.load_or({s.lane(), 0}, 2);
  };
  const Tensor hankel = blank(DType::i32, {12});
  const Tensor y = counting({32});
  build({}, kernel)(counting({6}), hankel, y);
  check_elements(hankel,
                 [](int i) { return ((11 - i) % 3 + (11 - i) / 3 + 1) * 10 + (11 - i) % 3; });
  check_elements(y, [](int i) { return (i - 99) * (i < 3 ? 11 * i + 10 : 2) + 100; });
}

TEST_CASE("a matrix of 4-bit integers reads two to a byte") {
  const auto kernel = [](Scope& s, In<u8, 2> bytes, Out<i32, 2> out) {
    s.grid(1, 8);
    const auto i = s.thread_index();
    out(0, i) = cast<i32>(nibbles_of<u8>(bytes)(i / 4, i % 4));
    out(1, i) = cast<i32>(nibbles_of<i8>(bytes)(i / 4, i % 4));
  };
  const Tensor out = blank(DType::i32, {2, 8});
  build({}, kernel)(device().upload(std::vector<u8>{0x21, 0x87, 0xF0, 0x9A}, {2, 2}), out);
  CHECK(device().download<i32>(out) ==
        std::vector{1, 2, 7, 8, 0, 15, 10, 9, 1, 2, 7, -8, 0, -1, -6, -7});
}

TEST_CASE("pointers step over elements and move lines, with or without a cache hint") {
  const auto kernel = [](Scope& s, In<i32> x, Out<i32> y) {
    s.grid(1, 8);
    const auto from = x.with_cache_hint(CacheHint::evict_first).pointer(0) + s.lane() * 4;
    const auto to = y.with_cache_hint(CacheHint::evict_last).unchecked().pointer(s.lane() * 4);
    to.store(from.load<4>() + (from + 3).load());
  };
  const Tensor y = blank(DType::i32, {32});
  build({}, kernel)(counting({32}), y);
  check_elements(y, [](int i) { return i + 1 + (i | 3) + 1; });
}

TEST_CASE("an index is checked against its own axis, even where memory lies beyond it") {
  const auto by_column = [](Scope& s, InOut<i32, 2> x, Value<i32> i) {
    s.grid(1, 1);
    x(0, i) = 1;
  };
  CHECK_FALSE(is_out_of_bounds(by_column, 3));
  CHECK(is_out_of_bounds(by_column, 4));
  CHECK(is_out_of_bounds(by_column, -1));

  const auto by_window = [](Scope& s, InOut<i32, 2> x, Value<i32> i) {
    s.grid(1, 1);
    x.slice(1, i, 2)(0, 1) = 1;
  };
  CHECK_FALSE(is_out_of_bounds(by_window, 2));
  CHECK(is_out_of_bounds(by_window, 3));

  const auto by_line = [](Scope& s, InOut<i32, 2> /*x*/, Value<i32> i) {
    s.grid(1, 1);
    s.aligned_shared<i32>("rows", 4, 2, 8).store({0, i}, Line<i32, 4>{1});
  };
  CHECK_FALSE(is_out_of_bounds(by_line, 4));
  CHECK(is_out_of_bounds(by_line, 5));
}
