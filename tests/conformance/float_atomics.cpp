// Atomic min and max on floats, and atomic adds of whole lines.
#include <array>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

namespace {

constexpr f64 no_number = std::numeric_limits<f64>::quiet_NaN();

f64 extreme(AtomicOp op, f64 a, f64 b) {
  if (std::isnan(a) || std::isnan(b)) {
    return no_number;
  }
  const bool a_is_lower = a == b ? std::signbit(a) : a < b;
  return a_is_lower == (op == AtomicOp::min) ? a : b;
}

template <class T, int N>
void add_lines(Scope& s, InOut<T> sums) {
  s.grid(2, 32);
  const auto element = [&](int i) { return cast<T>(s.lane() % 2 + i); };
  atomic_add(sums.pointer(0), Line<T, N>::generate(element));
  atomic_add(sums.pointer(1), 1);
}

/// Returns the PTX for sm_90a.
template <class T, int N>
std::string check_lines() {
  const Tensor sums = zeros(dtype_of<T>, {N});
  const Executable kernel = build({}, add_lines<T, N>, sums);
  kernel(sums);
  const std::vector<T> actual = device().download<T>(sums);
  for (int i = 0; i < N; ++i) {
    CAPTURE(name_of(dtype_of<T>), N, i);
    CHECK(value_of(dtype_of<T>, to_bits(actual[i])) == 32 + 64 * i + (i == 1 ? 64 : 0));
  }
  return compile_to_cubin(expand(sm_90a, add_lines<T, N>, sums), {.ptx = true}).ptx;
}

}  // namespace

TEMPLATE_TEST_CASE("an atomic min or max of floats keeps NaN, and puts -0 below +0", "", f16, bf16,
                   f32, f64) {
  using T = TestType;
  const f64 subnormal = value_of(dtype_of<T>, 1);
  const std::array<f64, 8> edges{no_number, -no_number, -infinity, -2.0, -0.0, 0.0, subnormal, 3.0};
  constexpr int count = 8;
  const auto old = [&](int i) { return edges[i / count]; };
  const auto operand = [&](int i) { return edges[i % count]; };
  Sheet::run({}, {.threads = count * count}, [&](Scope& s, Sheet& t) {
    const auto input = [&](const auto& edge) {
      const auto encoded = [&](int i) { return from_bits<T>(encode(dtype_of<T>, edge(i))); };
      return t.input(tabulate<T>(count * count, encoded));
    };
    const auto global = s.workspace<T>("global", count * count);
    const auto shared = s.shared<T>("shared", count * count);
    const auto own = s.thread_index();
    for (const Pointer<T>& cell : {global.pointer(own), shared.pointer(own)}) {
      for (const AtomicOp op : {AtomicOp::min, AtomicOp::max}) {
        cell.store(input(old));
        t.expect(atomic(op, cell, input(operand)), old);
        t.expect(cell.load(), [&](int i) { return extreme(op, old(i), operand(i)); });
      }
    }
  });
}

TEST_CASE("many blocks find the largest and the smallest float") {
  const auto kernel = [](Scope& s, In<f32> x, InOut<f32> ends) {
    s.grid(8, 128);
    atomic(AtomicOp::min, ends.pointer(0), x(s.global_index()));
    atomic(AtomicOp::max, ends.pointer(1), x(s.global_index()), {.order = MemoryOrder::release});
  };
  const Tensor ends = zeros(DType::f32, {2});
  const auto shuffled = [](int i) { return i * 389 % 1024 - 700; };
  build({}, kernel)(device().upload(tabulate<f32>(1024, shuffled)), ends);
  CHECK(device().download<f32>(ends) == std::vector{-700.0F, 323.0F});
}

TEST_CASE("a line is added in the widest instructions that there are") {
  CHECK(occurrences(check_lines<f32, 8>(), "red.relaxed.gpu.global.add.v4.f32") == 2);
  CHECK(occurrences(check_lines<f32, 6>(), "red.relaxed.gpu.global.add.v2.f32") == 3);
  CHECK(occurrences(check_lines<f16, 8>(), "red.relaxed.gpu.global.add.noftz.v4.f16x2") == 1);
  CHECK(occurrences(check_lines<bf16, 4>(), "red.relaxed.gpu.global.add.noftz.v2.bf16x2") == 1);
  CHECK(occurrences(check_lines<f16, 2>(), "red.relaxed.gpu.global.add.noftz.f16x2") == 1);
  CHECK(occurrences(check_lines<f16, 3>(), "red.relaxed.gpu.global.add.noftz.f16 ") == 4);
  CHECK(occurrences(check_lines<f64, 2>(), "red.relaxed.gpu.global.add.f64") == 3);
}
