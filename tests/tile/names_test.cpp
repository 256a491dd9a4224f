// What reports and CUDA source call the things that their author did not name.
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <optional>
#include <string>
#include <vector>

import cubist.inspect;
import cubist.tile_harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

void begin(Scope& s) {
  s.grid(1, 1);
}

void scale(Scope& s, In<f32> x, Value<f32> gain, InOut<i32> count, Out<f32> y) {
  begin(s);
  Var<f32> total = 0;
  for (const auto i : s.range(count(0))) {
    total += x(i);
  }
  y(0) = total * gain;
}

template <class T, int Rank>
void clear(Scope& s, Out<T, Rank> y) {
  begin(s);
  y(0, 0) = 0;
}

struct Filler {
  void operator()(Scope& s, Out<f32> y) const {
    begin(s);
    y(0) = 1;
  }
};

Program with_a_lambda() {
  return expand(sm_90a, [](Scope& s, Out<f32> y) {
    begin(s);
    y(0) = 1;
  });
}

constexpr auto in_no_function = [](Scope& s) { s.grid(1, 1); };

}  // namespace

TEST_CASE("a kernel is named after its function, and not after a helper", "[names]") {
  CHECK(expand(sm_90a, scale).name == "scale");
  CHECK(expand(sm_90a, clear<f32, 2>).name == "clear");
  CHECK(expand(sm_90a, Filler{}).name == "Filler");
  CHECK(with_a_lambda().name == "with_a_lambda");
  CHECK(expand(sm_90a, in_no_function).name == "names_test");
  CHECK(expand(ExpandOptions{.name = "given"}, scale).name == "given");
}

TEST_CASE("CUDA source tells arguments by what is known of them", "[names]") {
  const std::string source = cuda_source(expand(sm_90a, scale));
  for (const char* name :
       {"scale_kernel(", "input0_f32", "scalar1_f32", "inout2_i32", "output3_f32"}) {
    CHECK_THAT(source, ContainsSubstring(name));
  }
}

TEST_CASE("a report tells an accumulator by its shape and its line", "[names]") {
  int line = 0;
  const auto kernel = [&](Scope& s, In<f16, 2> x, Out<f32, 2> y) {
    s.grid(1, 128);
    const SharedTile tile{s, "tile", tile_of(x, 64, 64)};
    copy(tile, x.at(0, 0));
    line = __LINE__ + 1;
    auto sum = accumulator(64, 32);
    mma_async(sum, tile, tile.columns(0, 32));
    copy(y.at(0, 0), sum);
  };
  const Device device = Device::simulator();
  const Tensor x = zeros_on(device, DType::f16, {64, 64});
  const Tensor y = zeros_on(device, DType::f32, {64, 32});
  const Verdict verdict = verdict_of(kernel, x, y);
  REQUIRE(verdict.report);
  CHECK(verdict.report->buffer == "accumulator_64x32_f32_line" + std::to_string(line));
}

TEST_CASE("a report tells a variable by its type and its line", "[names]") {
  int line = 0;
  const auto kernel = [&](Scope& s, In<f16, 2> x, Out<f32> y) {
    s.grid(1, 128);
    const SharedTile tile{s, "tile", tile_of(x, 64, 16)};
    copy(tile, x.at(0, 0));
    const auto descriptor = matrix_descriptor(tile.pointer(0, 0), {SwizzleWidth::b32, 16, 256});
    line = __LINE__ + 1;
    Var<Line<f32, 4>> sums = Line<f32, 4>{0.0F};
    wgmma<f16>(sums, descriptor, descriptor);
    y(s.thread_index()) = sums.read()[0];
  };
  const Device device = Device::simulator();
  const Verdict verdict = verdict_of(kernel, zeros_on(device, DType::f16, {64, 16}),
                                     zeros_on(device, DType::f32, {128}));
  REQUIRE(verdict.report);
  CHECK(verdict.report->buffer == "var_4xf32_line" + std::to_string(line));
}
