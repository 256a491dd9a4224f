// The untyped tensors that the memory-bound kernels are written with.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <optional>
#include <string>
#include <vector>

import memory.harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

void twice(Scope& s, UntypedIn x, UntypedOut y) {
  s.grid(ceil_div(x.extent(0), 256), 256);
  const Indices at{s.global_index()};
  y.store_if(at, x.load_or(at, Value<f32>{0}).value<f32>() * 2);
}

void add_transpose(Scope& s, UntypedIn x, UntypedOut y) {
  s.grid(1);
  const auto tile = to_registers(x.at({0, 0}), 3, 3, 7).as<f32>();
  copy(y.at({0, 0}), tile + tile.transposed());
}

void misuse(FunctionRef<void(const UntypedIn&)> mistake) {
  const auto kernel = [&](Scope& s, UntypedIn x) {
    s.grid(1, 32);
    mistake(x);
  };
  static_cast<void>(expand(sm_90a, kernel, TypedSpec{DType::f16, shape(8).named("x")}));
}

}  // namespace

TEST_CASE("one untyped kernel serves any types, and checks them at launch") {
  const auto [from, to] =
      GENERATE(table<DType, DType>({{DType::i8, DType::f64}, {DType::bf16, DType::i32}}));
  const Executable kernel =
      compile(device(), twice, TypedSpec{from, shape(dynamic)}, TypedSpec{to, shape(dynamic)});
  const Placed x{from, {{3}}, {1, -2, 100}};
  const Placed y{to, {{3}}};
  kernel(x, y);
  expect(y, Numbers{2, -4, 200});
  CHECK_THROWS_WITH(kernel(y, x), ContainsSubstring("must be a rank-1 tensor of"));
}

TEST_CASE("untyped tensors go to and from register tiles") {
  const auto [from, to] =
      GENERATE(table<DType, DType>({{DType::i8, DType::f64}, {DType::bf16, DType::i32}}));
  const Placed x{from, {{2, 3}}, {1, 2, 3, 4, 5, 6}};
  const Placed y{to, {{3, 3}}};
  compile(device(), add_transpose, TypedSpec{from, like(x)}, TypedSpec{to, like(y)})(x, y);
  expect(y, Numbers{2, 6, 10, 6, 10, 13, 10, 13, 14});
}

TEST_CASE("what C++ cannot check of an untyped tensor is refused at expansion") {
  const UntypedLine halves = UntypedLine::repeated(DType::f16, 3, 1);
  CHECK_THROWS_WITH(misuse([&](const UntypedIn& x) { x.store_if({0}, halves); }),
                    ContainsSubstring("x is read-only"));
  CHECK_THROWS_WITH(misuse([&](const auto&) { return void(halves.at(3)); }),
                    ContainsSubstring("has no element 3"));
  CHECK_THROWS_WITH(misuse([&](const auto&) { return void(halves.reinterpreted(DType::u32)); }),
                    ContainsSubstring("3 f16 cannot be read as u32"));
  const std::vector mixed{halves, UntypedLine::repeated(DType::i8, 1, 1)};
  CHECK_THROWS_WITH(misuse([&](const auto&) { UntypedLine::joined(mixed); }),
                    ContainsSubstring("both f16 and i8"));
}
