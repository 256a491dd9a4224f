// Reductions and scans. Small whole numbers make their results exact, and full of ties.
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

import cubist.reference;
import memory.harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

constexpr std::array all_reductions{Reduction::sum, Reduction::mean,   Reduction::min,
                                    Reduction::max, Reduction::argmin, Reduction::argmax};

bool gives_positions(Reduction reduction) {
  return reduction == Reduction::argmin || reduction == Reduction::argmax;
}

/// The reduction of the elements so far.
class Running {
 public:
  explicit Running(Reduction reduction) : reduction_(reduction) {}

  f64 add(f64 x) {
    const bool least = reduction_ == Reduction::min || reduction_ == Reduction::argmin;
    const bool better = std::isnan(x) || (least ? x < best_ : x > best_);
    if (count_ == 0 || (better && !std::isnan(best_))) {
      best_ = x;
      where_ = count_;
    }
    sum_ += x;
    ++count_;
    if (reduction_ == Reduction::sum || reduction_ == Reduction::mean) {
      return reduction_ == Reduction::sum ? sum_ : sum_ / count_;
    }
    return gives_positions(reduction_) ? where_ : best_;
  }

 private:
  Reduction reduction_;
  f64 count_ = 0;
  f64 sum_ = 0;
  f64 best_ = 0;
  f64 where_ = 0;
};

struct Expected {
  Numbers scanned;
  Numbers reduced;
};

Expected on_host(Reduction reduction, const Placed& x, int axis) {
  const Numbers values = x.values();
  const i64 length = x.extent(axis);
  const i64 inner = TensorView{nullptr, x.dtype(), x.extents()}.stride(axis);
  Expected expected{.scanned = values};
  for (i64 strip = 0; strip < x.size() / length; ++strip) {
    Running running{reduction};
    f64 last = 0;
    for (i64 i = 0; i < length; ++i) {
      const i64 at = (strip / inner * length + i) * inner + strip % inner;
      last = expected.scanned[at] = running.add(values[at]);
    }
    expected.reduced.push_back(last);
  }
  return expected;
}

DType result_type(Reduction reduction) {
  return gives_positions(reduction) ? DType::i64 : DType::f32;
}

void check_reduce(Reduction reduction, const Placed& x, int axis, const MemoryTiling& tiling = {},
                  std::optional<Target> target = {}) {
  CAPTURE(reduction, x.describe(), axis);
  Extents kept = x.extents();
  kept[axis] = 1;
  const Placed out{result_type(reduction), {kept}};
  run(reduce_job(reduction, x, out, axis), tiling, target);
  expect(out, on_host(reduction, x, axis).reduced);
}

void check_scan(Reduction reduction, const Placed& x, int axis, const MemoryTiling& tiling = {},
                std::optional<Target> target = {}) {
  CAPTURE(reduction, x.describe(), axis);
  const Placed out{result_type(reduction), {x.extents()}};
  run(scan_job(reduction, x, out, {.axis = axis}), tiling, target);
  expect(out, on_host(reduction, x, axis).scanned);
}

const std::vector<Placement> layouts{{{1}},
                                     {{37, 5}},
                                     {{3, 1001}},
                                     {{40, 136}},
                                     {{3, 70, 24}},
                                     {{4, 6, 33}, Extents{40, 160, 1}, 3},
                                     {{20, 300}, Extents{2, 41}}};

}  // namespace

TEST_CASE("every reduction is exact along and across rows") {
  const Placed x = Placed::integers(DType::bf16, {{45, 264}});
  for (const Reduction reduction : all_reductions) {
    check_reduce(reduction, x, 0);
    check_reduce(reduction, x, 1);
  }
}

TEST_CASE("the ends of a row count once, for every start and every length") {
  for (i64 length = 32; length < 40; ++length) {
    const Placed x = Placed::integers(DType::bf16, {{8, length}, Extents{41, 1}});
    check_reduce(Reduction::sum, x, 1);
    check_reduce(Reduction::argmin, x, 1);
  }
  check_reduce(Reduction::sum, Placed::integers(DType::f16, {{2, 150'001}}), 1);
}

TEST_CASE("sums take any axis of any layout") {
  for (const Placement& layout : layouts) {
    for (int axis = 0; axis < layout.extents.size(); ++axis) {
      check_reduce(Reduction::sum, Placed::integers(DType::f16, layout), axis);
    }
  }
}

TEST_CASE("argmax takes any axis of any layout") {
  for (const Placement& layout : layouts) {
    for (int axis = 0; axis < layout.extents.size(); ++axis) {
      check_reduce(Reduction::argmax, Placed::normal(DType::bf16, layout), axis);
    }
  }
}

TEST_CASE("reductions and scans are right in any tiling") {
  const MemoryTiling tiling = GENERATE(MemoryTiling{.threads = 32, .row_threads = 1, .vectors = 1},
                                       MemoryTiling{.threads = 64, .row_threads = 64, .vectors = 3},
                                       MemoryTiling{.row_threads = 2, .vectors = 5});
  for (const Placement& layout : {Placement{{3, 301}}, Placement{{2, 70, 24}}}) {
    const Placed x = Placed::integers(DType::f16, layout);
    for (const Reduction reduction : {Reduction::sum, Reduction::argmax}) {
      check_reduce(reduction, x, 1, tiling);
      check_scan(reduction, x, 1, tiling);
    }
  }
}

TEST_CASE("a few long rows are reduced in parts") {
  const Target target = GENERATE(sm_90a, sm_80);
  for (const Reduction reduction : {Reduction::mean, Reduction::argmin}) {
    check_reduce(reduction, Placed::integers(DType::f32, {{2, 100'003}}), 1, {}, target);
    check_reduce(reduction, Placed::integers(DType::bf16, {{9000, 24}}), 0, {}, target);
  }
}

TEST_CASE("reductions keep infinities, and name the first NaN") {
  Numbers values(6 * 700, 1);
  values[5] = values[650] = NAN;
  values[700 + 699] = INFINITY;
  values[1400 + 3] = INFINITY;
  values[1400 + 400] = -INFINITY;
  std::fill_n(values.begin() + 2100, 700, -INFINITY);
  std::fill_n(values.begin() + 2800, 700, INFINITY);
  std::fill_n(values.begin() + 3500, 700, 0x1p-140);
  const Placed x{DType::f32, {{6, 700}}, values};
  for (const Reduction reduction : all_reductions) {
    check_reduce(reduction, x, 1);
  }
  check_scan(Reduction::argmax, x, 1);
  check_scan(Reduction::min, x, 1);
}

TEST_CASE("a long sum loses no more than f32 must") {
  Numbers values = reference::values_of(reference::random_normal(DType::f32, {300'000}, 1));
  for (f64& value : values) {
    value += 1000;
  }
  const Placed x{DType::f32, {{300'000}}, values};
  const Placed out{DType::f32, {Extents{}}};
  run_and_compare(reduce_job(Reduction::sum, x, out));
}

TEST_CASE("integers and f64 are reduced in 64 bits") {
  const auto [dtype, value] = GENERATE(table<DType, f64>({{DType::i32, 2e9},
                                                          {DType::i8, -100},
                                                          {DType::boolean, 1},
                                                          {DType::u64, 0x1p40},
                                                          {DType::f64, 1 + 0x1p-40}}));
  const Placed x{dtype, {{2, 601}}, Numbers(2 * 601, value)};
  const Placed out{DType::f64, {{2}}};
  reduce(device(), Reduction::sum, x, out);
  expect(out, Numbers(2, 601 * value));
  reduce(device(), Reduction::max, x, out);
  expect(out, Numbers(2, value));
}

TEST_CASE("a sum of integers is exact, even where a part of it passes 64 bits") {
  constexpr i64 big = (i64{1} << 62) + 1;
  std::vector<i64> values(600, big);
  std::fill(values.begin() + 300, values.end(), 1 - big);
  const Tensor x = device().upload(values);
  const Tensor out = device().allocate(DType::i64, Extents{});
  reduce(device(), Reduction::sum, x, out);
  CHECK(device().download<i64>(out).front() == 300);

  const Placed real{DType::f64, {Extents{}}};
  reduce(device(), Reduction::sum, x.slice(0, 300, 256), real);
  expect(real, Numbers{-0x1p70});

  const Tensor words = device().upload(std::vector{u64{1} << 63, u64{5}, (u64{1} << 63) - 6});
  scan(device(), Reduction::sum, words, words);
  CHECK(device().download<u64>(words) == std::vector{u64{1} << 63, (u64{1} << 63) + 5, ~u64{0}});
}

TEST_CASE("an integer result that does not fit its output never wraps") {
  const Device simulator = Device::simulator();  // a fault would end a GPU's context
  const auto too_large = ContainsSubstring("passes the range of out's type");
  const Tensor x = simulator.upload(std::vector<i32>{2'000'000'000, 2'000'000'000});
  const auto one = [&](DType dtype) { return simulator.allocate(dtype, {1}); };
  const Tensor narrow = one(DType::i32);
  const Tensor byte = one(DType::i8);
  const Tensor wide = one(DType::i64);
  const Tensor sums = simulator.allocate(DType::i32, {2});
  CHECK_THROWS_WITH(reduce(simulator, Reduction::sum, x, narrow), too_large);
  CHECK_THROWS_WITH(reduce(simulator, Reduction::max, x, byte), too_large);
  CHECK_THROWS_WITH(scan(simulator, Reduction::sum, x, sums), too_large);
  const Tensor halves = simulator.upload(std::vector<i64>(2, i64{1} << 62));
  CHECK_THROWS_WITH(reduce(simulator, Reduction::sum, halves, wide), too_large);
  CHECK_THROWS_WITH(reduce_job(Reduction::sum, {nullptr, DType::i8, {300}}, byte),
                    ContainsSubstring("may not fit in i8; pass an out of i64"));

  reduce(simulator, Reduction::sum, x, wide);
  CHECK(simulator.download<i64>(wide).front() == 4'000'000'000);
  const Tensor three = simulator.upload(std::vector<i32>{1, 2'000'000'000, 2'000'000'000});
  scan(simulator, Reduction::sum, three, three, {.exclusive = true});
  CHECK(simulator.download<i32>(three) == std::vector{0, 1, 2'000'000'001});
}

TEST_CASE("an integer out is refused for results that need not be whole") {
  const auto view = [](DType dtype, i64 length) { return TensorView{nullptr, dtype, {length}}; };
  const auto not_whole = ContainsSubstring("need not be a whole number");
  CHECK_THROWS_WITH(reduce_job(Reduction::sum, view(DType::f32, 2), view(DType::i32, 1)),
                    not_whole);
  CHECK_THROWS_WITH(reduce_job(Reduction::max, view(DType::f16, 2), view(DType::u8, 1)), not_whole);
  CHECK_THROWS_WITH(reduce_job(Reduction::mean, view(DType::i64, 2), view(DType::i64, 1)),
                    not_whole);
  CHECK_THROWS_WITH(scan_job(Reduction::min, view(DType::f32, 2), view(DType::i64, 2)), not_whole);
  CHECK_THROWS_WITH(reduce_job(Reduction::sum, view(DType::boolean, 2), view(DType::boolean, 1)),
                    ContainsSubstring("an out of bool"));
}

TEST_CASE("an operator's elements and result never wrap or round to an integer") {
  const Device simulator = Device::simulator();  // a fault would end a GPU's context
  const auto largest = [](auto a, auto b) { return max(a, b); };
  const Tensor out = simulator.allocate(DType::i32, {1});
  const Tensor wide = simulator.upload(std::vector<i64>{7, 2, 5'000'000'000});
  CHECK_THROWS_WITH(reduce(simulator, Operator{i64{0}, largest}, wide, out),
                    ContainsSubstring("passes the range of out's type"));
  CHECK_THROWS_WITH(reduce(simulator, Operator{0, largest}, wide, out),
                    ContainsSubstring("works in i32, which cannot hold every element of i64[3]"));
  for (const f32 value : {0.5F, 0x1p31F, NAN}) {
    const Tensor x = simulator.upload(std::vector{value, 0.0F});
    CHECK_THROWS_WITH(reduce(simulator, Operator{0.0F, largest}, x, out),
                      ContainsSubstring("not a whole number in the range"));
  }
  reduce(simulator, Operator{i64{0}, largest}, wide.slice(0, 0, 2), out);
  CHECK(simulator.download<i32>(out).front() == 7);
}

TEST_CASE("a mean is finite although its sum is not") {
  const auto [dtype, value] = GENERATE(
      table<DType, f64>({{DType::f32, 0x1p127}, {DType::bf16, -0x1p127}, {DType::f64, 0x1p1023}}));
  const Placed x{dtype, {{16, 16}}, Numbers(256, value)};
  const Placed out{dtype, {{16}}};
  reduce(device(), Reduction::mean, x, out, GENERATE(0, 1));
  expect(out, Numbers(16, value));
}

TEST_CASE("an operator uses what it refers to at each call") {
  const Placed x{DType::i32, {{3}}, {3, 5, 9}};
  const Placed total{DType::i32, {Extents{}}};
  const Placed totals{DType::i32, {{3}}};
  i32 cap = 0;
  const Operator capped_sum{0, [&](Value<i32> a, Value<i32> b) { return min(a + b, cap); }};
  for (const i32 each : {10, 12, 10}) {
    cap = each;
    reduce(device(), capped_sum, x, total);
    expect(total, Numbers(1, cap));
    scan(device(), capped_sum, x, totals);
    expect(totals, Numbers{3, 8, static_cast<f64>(cap)});
  }
}

TEST_CASE("each of a user's operators gets its own kernel") {
  const Placed x{DType::i32, {{2, 3}}, {1, 2, 4, 3, 5, 9}};
  const Placed out{DType::i32, {{2}}};
  const auto capped_sum = [](i32 cap) {
    return Operator{0, [cap](Value<i32> a, Value<i32> b) { return min(a + b, cap); }};
  };
  reduce(device(), capped_sum(10), x, out);
  expect(out, Numbers{7, 10});
  reduce(device(), capped_sum(5), x, out);
  expect(out, Numbers{5, 5});
  reduce(device(), Operator{1.0, [](Value<f64> a, Value<f64> b) { return a * b; }}, x, out);
  expect(out, Numbers{8, 135});
}

TEST_CASE("the reduction of nothing is the identity") {
  const Placed x{DType::f32, {{3, 0}}};
  const Placed out{DType::f32, {{3}}};
  reduce(device(), Reduction::sum, x, out);
  expect(out, Numbers(3, 0));
  reduce(device(), Reduction::mean, x, out);
  expect(out, Numbers(3, NAN));
  CHECK_THROWS_WITH(reduce_job(Reduction::max, x, out), ContainsSubstring("f32[3, 0] is empty"));
  run(reduce_job(Reduction::max, x, Placed{DType::f32, {{0}}}, 0));
  run(scan_job(Reduction::sum, x, x));
}

TEST_CASE("reductions and scans reach past 2^32 bytes") {
  const Placed x = Placed::integers(DType::bf16, far_rows(520));
  for (const int axis : {0, 1}) {
    check_reduce(Reduction::sum, x, axis);
    const Placed out{DType::bf16, far_rows(520)};
    run(scan_job(Reduction::max, x, out, {.axis = axis}));
    expect(out, on_host(Reduction::max, x, axis).scanned);
  }
}

TEST_CASE("scans take any axis of any layout") {
  for (const Placement& layout : layouts) {
    for (int axis = 0; axis < layout.extents.size(); ++axis) {
      check_scan(Reduction::sum, Placed::integers(DType::f32, layout), axis);
    }
  }
}

TEST_CASE("a long scan looks back over several groups of parts") {
  const Target target = GENERATE(sm_90a, sm_80);
  check_scan(Reduction::sum, Placed::integers(DType::f32, {{2, 40'001}}), 1, {}, target);
  check_scan(Reduction::sum, Placed::integers(DType::f32, {{2, 10'001}}), 1,
             {.threads = 32, .vectors = 1}, target);
  check_scan(Reduction::sum, Placed::integers(DType::f32, {{3, 1000}}), 1,
             {.threads = 32, .row_threads = 4, .vectors = 1}, target);
  check_scan(Reduction::argmax, Placed::normal(DType::bf16, {{1200, 256}}), 0, {}, target);
}

TEST_CASE("a scan keeps the order of an operator that is not commutative") {
  const auto [extents, axis] = GENERATE(table<Extents, int>({{{9000}, 0}, {{2500, 4}, 0}}));
  const bool exclusive = GENERATE(false, true);
  const Operator last_nonzero{0, [](Value<i32> a, Value<i32> b) { return select(b != 0, b, a); }};
  const i64 inner = extents.size() == 1 ? 1 : extents[1];
  Numbers values(extents[0] * inner);
  Numbers expected(values.size());
  Numbers held(inner);
  for (i64 i = 0; i < std::ssize(values); ++i) {
    values[i] = i * i % 1009 < 12 || i % 613 < 3 ? static_cast<f64>(i) : 0;
    const f64 before = held[i % inner];
    held[i % inner] = values[i] != 0 ? values[i] : before;
    expected[i] = exclusive ? before : held[i % inner];
  }
  const Placed x{DType::i32, {extents}, values};
  run(scan_job(last_nonzero, x, x, {.axis = axis, .exclusive = exclusive}),
      {.threads = 64, .vectors = 2});
  expect(x, expected);
}

TEST_CASE("an exclusive scan starts from the identity of its elements' type") {
  const auto [dtype, reduction, expected] =
      GENERATE(table<DType, Reduction, Numbers>({{DType::i32, Reduction::sum, {0, 5, 8}},
                                                 {DType::i32, Reduction::min, {2147483647, 5, 3}},
                                                 {DType::i8, Reduction::max, {-128, 5, 5}},
                                                 {DType::u8, Reduction::min, {255, 5, 3}}}));
  const Placed x{dtype, {{3}}, {5, 3, 7}};
  run(scan_job(reduction, x, x, {.exclusive = true}), {});
  expect(x, expected);
}

TEST_CASE("argmin and argmax find the first of elements that all equal their identity") {
  const auto [reduction, value] =
      GENERATE(table<Reduction, f64>({{Reduction::argmin, 127}, {Reduction::argmax, -128}}));
  const Placed x{DType::i8, {{2, 301}}, Numbers(2 * 301, value)};
  const Placed out{DType::i32, {{2}}};
  run(reduce_job(reduction, x, out), {});
  expect(out, {0, 0});
}

TEST_CASE("reductions and scans say why they refuse") {
  const TensorView x{nullptr, DType::f32, {4, 8}};
  const TensorView out{nullptr, DType::f32, {8}};
  const TensorView positions{nullptr, DType::i32, {4, 8}};
  CHECK_THROWS_WITH(reduce_job(Reduction::sum, x, out),
                    ContainsSubstring("f32[4, 8] gives [4], but out is f32[8]"));
  CHECK_THROWS_WITH(reduce_job(Reduction::sum, x, out, 2), ContainsSubstring("has no axis 2"));
  CHECK_THROWS_WITH(reduce_job(Reduction::argmax, x, out, 0), ContainsSubstring("i32 or i64"));
  CHECK_THROWS_WITH(scan_job(Reduction::sum, x, out),
                    ContainsSubstring("out is f32[8], but the result has the shape [4, 8]"));
  CHECK_THROWS_WITH(scan_job(Reduction::mean, x, x), ContainsSubstring("no mean"));
  CHECK_THROWS_WITH(scan_job(Reduction::argmin, x, positions, {.exclusive = true}),
                    ContainsSubstring("exclusive"));
}

TEST_CASE("an axis of 3.3e9 elements is scanned and reduced to its end", "[gpu]") {
  const Device gpu = gpu_or_skip();
  constexpr i64 length = 3'300'000'000;
  const Tensor x = gpu.allocate(DType::u8, {length});
  const Tensor out = gpu.allocate(DType::i64, Extents{});
  gpu.fill_bytes(x, 1);
  reduce(gpu, Reduction::sum, x, out);
  CHECK(gpu.download<i64>(out).front() == length);

  const TensorView end = x.slice(0, length - 3, 3);
  gpu.fill_bytes(end.slice(0, 1, 1), 9);
  reduce(gpu, Reduction::argmax, x, out);
  CHECK(gpu.download<i64>(out).front() == length - 2);
  scan(gpu, Reduction::max, x, x);
  CHECK(gpu.download<u8>(end) == std::vector<u8>{1, 9, 9});
  map(gpu, Elementwise{[](Value<i32> v) { return v + 1; }}, {x}, x);
  CHECK(gpu.download<u8>(end) == std::vector<u8>{2, 10, 10});
}
