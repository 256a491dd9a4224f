#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <optional>
#include <vector>

import cubist.conformance;

using namespace cubist;
using namespace cubist::conformance;

using Catch::Matchers::ContainsSubstring;

namespace {

void double_all(Scope& s, In<i32> x, Out<i32> y) {
  s.require(x.extent(0) == y.extent(0), "x has {} elements and y has {}", x.extent(0), y.extent(0));
  s.grid(ceil_div(x.extent(0), 32), 32);
  y.store_if({s.global_index()}, x.load_or({s.global_index()}, 0) * 2);
}

/// Sums in two steps, and counts the first step's blocks.
void sum_in_two_kernels(Scope& s, In<i32> x, Out<i32> out) {
  const Size blocks = ceil_div(x.extent(0), 32);
  const auto partial = s.workspace<i32>("partial", blocks);
  const auto finished = s.zeroed_workspace<i32>("finished", 1);
  s.kernel("partial sums", [&] {
    s.grid(blocks, 32);
    const auto total = warp_sum(x.load_or({s.global_index()}, 0));
    s.if_(s.lane() == 0, [&] {
      partial(s.block_index()) = total;
      atomic_add(finished.pointer(0), 1);
    });
  });
  s.kernel("merge", [&] {
    s.grid(1, 1);
    Var total = 0;
    for (const auto block : s.range(blocks)) {
      total += partial(block);
    }
    out(0) = total;
    out(1) = finished(0);
  });
}

}  // namespace

TEST_CASE("scalars of every kind arrive at launch, and host values at expansion") {
  const auto kernel = [](Scope& s, Value<bool> flag, Value<i8> small, Value<u64> large,
                         Value<bf16> half, Value<f64> wide, Size size, int host, Out<f64> out) {
    s.grid(1, 1);
    out(0) = cast<f64>(flag);
    out(1) = cast<f64>(small);
    out(2) = cast<f64>(large >> 60);
    out(3) = cast<f64>(half);
    out(4) = wide;
    out(5) = max(ceil_div(size, 7), 2) * host + select(size > 100, 1, size % 4);
  };
  const Executable echo = build({}, kernel, 1000);
  const Tensor out = blank(DType::f64, {6});
  echo(true, -100, ~u64{0}, 1.5, 0.1, 50, out);
  CHECK(device().download<f64>(out) == std::vector<f64>{1, -100, 15, 1.5, 0.1, 8002});
  echo(false, 127, 0, -2, -1e300, 0, out);
  CHECK(device().download<f64>(out) == std::vector<f64>{0, 127, 0, -2, -1e300, 2000});
}

TEST_CASE("an optional parameter that is absent takes no argument and costs no code") {
  const auto kernel = [](Scope& s, std::optional<In<i32>> bias, std::optional<Value<i32>> gain,
                         InOut<i32> y) {
    s.grid(1, 4);
    if (gain) {
      y(s.lane()) *= *gain;
    }
    y(s.lane()) += bias ? (*bias)(s.lane()) : Value{100};
  };
  const Tensor y = counting({4});
  build({}, kernel)(counting({4}), 10, y);
  check_elements(y, [](int i) { return 11 * (i + 1); });

  const Executable bare = build({}, kernel, std::nullopt, std::nullopt);
  bare(y);
  check_elements(y, [](int i) { return 11 * (i + 1) + 100; });
  CHECK(occurrences(ptx_of(bare), "ld.global") == 1);
}

TEST_CASE("a launch is checked against every promise of the specs") {
  const Executable doubler = build({}, double_all, shape(dynamic.multiple_of(8)).named("x"),
                                   any_tensor("y").in_place_with("x"));
  const Tensor x = counting({64});
  const Tensor y = blank(DType::i32, {16});
  CHECK_THROWS_WITH(doubler(x.slice(0, 0, 12), y.slice(0, 0, 12)),
                    ContainsSubstring("extent 0 of x is 12") && ContainsSubstring("multiple of 8"));
  CHECK_THROWS_WITH(doubler(x.slice(0, 1, 16), y), ContainsSubstring("multiple of 16 bytes"));
  CHECK_THROWS_WITH(doubler(x.reshaped({16, 4}).select(1, 0), y),
                    ContainsSubstring("stride 0 of x is 4"));
  CHECK_THROWS_WITH(doubler(x, y), ContainsSubstring("x has 64 elements and y has 16"));

  // Arguments may be the very same view, as declared, or disjoint; they may not overlap.
  CHECK_THROWS_AS(doubler(x.slice(0, 0, 16), x.slice(0, 8, 16)), InputError);
  doubler(x.slice(0, 0, 32), x.slice(0, 32, 32));
  doubler(x, x);
  check_elements(x, [](int i) { return i < 32 ? 2 * (i + 1) : 4 * (i - 31); });
}

TEST_CASE("static extents fold the bounds checks away") {
  const auto kernel = [](Scope& s, In<i32> x, Out<i32> y) {
    s.grid(2, 32);
    y(s.global_index()) = x(63 - s.global_index());
  };
  const Executable fixed = build({}, kernel, shape(64), shape(64));
  const Tensor y = blank(DType::i32, {64});
  fixed(counting({64}), y);
  check_elements(y, [](int i) { return 64 - i; });
  CHECK(occurrences(ptx_of(fixed), "trap") == 0);
  CHECK(occurrences(ptx_of(build({}, kernel)), "trap") > 0);
}

TEST_CASE("kernels run in order and share a workspace, which is zeroed at each launch") {
  const Executable sum_all = build({}, sum_in_two_kernels);
  const Tensor out = blank(DType::i32, {2});
  for (const int count : {1000, 33, 0}) {
    sum_all(counting({count}), out);
    CHECK(device().download<i32>(out) == std::vector{count * (count + 1) / 2, (count + 31) / 32});
  }

  const Tensor x = counting({100});
  const Tensor workspace = blank(DType::u8, {sum_all.workspace_bytes(x, out)});
  sum_all.launch({.workspace = workspace}, x, out);
  CHECK(device().download<i32>(out) == std::vector{5050, 4});
}

TEST_CASE("a dependent kernel sees all that the kernel before it wrote") {
  static constexpr int count = 2048;
  const auto kernel = [](Scope& s, InOut<i32> x) {
    const auto reversed = s.workspace<i32>("reversed", count);
    const auto step = [&](const Out<i32>& to, const In<i32>& from) {
      s.grid(count / 128, 128);
      s.release_next_kernel();
      s.wait_for_previous_kernel();
      to(s.global_index()) = from(count - 1 - s.global_index()) + 1;
    };
    s.kernel("there", [&] { step(reversed, x); });
    s.kernel("back", [&] { step(x, reversed); });
  };
  const Executable twice = build({}, kernel);
  const Tensor x = counting({count});
  const Tensor workspace = blank(DType::u8, {twice.workspace_bytes(x)});
  for (int launch = 0; launch < 5; ++launch) {
    twice.launch({.workspace = workspace}, x);
  }
  check_elements(x, [](int i) { return i + 11; });
  if (device().target().has(Feature::dependent_launch)) {
    CHECK(occurrences(ptx_of(twice), "griddepcontrol.wait") == 2);
  }
}
