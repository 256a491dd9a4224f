// Shared tiles of any extents, and any part of one.
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <string>
#include <vector>

import cubist.inspect;
import cubist.tile_harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

TEST_CASE("a shared tile of any extents is copied every way", "[shared]") {
  using Shape = std::array<int, 2>;
  const auto [rows, columns] = GENERATE(Shape{1, 1}, Shape{1, 64}, Shape{64, 1}, Shape{5, 7},
                                        Shape{20, 64}, Shape{1, 520}, Shape{1, 768}, Shape{300, 8});
  CAPTURE(rows, columns);
  const auto kernel = [=](Scope& s, In<f16, 2> x, Out<f16, 2> y) {
    s.grid(1, 128);
    const Ring ring{s, 2, tile_of(x, rows, columns)};
    const SharedTile other{s, "other", TileSpec<f16>{rows, columns}};
    for (int slot = 0; slot < 2; ++slot) {
      ring.load(x.at(0, 0));
    }
    ring.consume(2, [&](auto tile) { copy(other, to_registers(tile)); });
    copy(y.at(0, 0), other);
  };
  const Device device = test_device();
  const Tensor x = integers_on(device, DType::f16, {rows + 1, columns + 8}, 1, 1000);
  const Tensor y = zeros_on(device, DType::f16, {rows + 1, columns + 8});
  run_on(device, sm_90a, kernel, x, y);
  std::vector<f64> expected = values_on(device, x);
  for (int i = 0; i < y.size(); ++i) {
    expected[i] *= i / (columns + 8) < rows && i % (columns + 8) < columns ? 1 : 0;
  }
  CHECK((values_on(device, y) == expected));
}

TEST_CASE("any part of a shared tile is read and written, at a staged position too", "[shared]") {
  using Part = std::array<int, 4>;
  const auto [row, column, rows, columns] =
      GENERATE(Part{0, 0, 1, 128}, Part{11, 0, 1, 128}, Part{0, 67, 72, 1}, Part{3, 56, 64, 16},
               Part{8, 61, 64, 16});
  const bool staged = GENERATE(false, true);
  CAPTURE(row, column, rows, columns, staged);
  const auto kernel = [=](Scope& s, In<f16, 2> x, Out<f16, 3> y) {
    s.grid(1, 128);
    const Value<i32> zero = staged ? s.block_index() : Value<i32>{0};
    const SharedTile tile{s, "tile", tile_of(x, 72, 128)};
    const auto part = tile.rows(zero + row, rows).columns(zero + column, columns);
    copy(tile, x.at(0, 0));
    copy(y.at(0, 0, 0), part);
    copy(y.at(1, 0, 0), to_registers(part));
    copy(part, x.at(0, 0));
    copy(part, -to_registers(part));
    copy(y.at(2, 0, 0), tile);
  };
  const Device device = test_device();
  const Tensor x = integers_on(device, DType::f16, {72, 128}, 1, 1000);
  const Tensor y = zeros_on(device, DType::f16, {3, 72, 128});
  run_on(device, sm_90a, kernel, x, y);

  const std::vector<f64> given = values_on(device, x);
  std::vector<f64> expected(2 * 72 * 128);
  expected.insert(expected.end(), given.begin(), given.end());
  for (int i = 0; i < rows * columns; ++i) {
    const int place = i / columns * 128 + i % columns;
    expected[place] = expected[72 * 128 + place] = given[row * 128 + column + place];
    expected[(2 * 72 + row) * 128 + column + place] = -given[place];
  }
  CHECK((values_on(device, y) == expected));
}

TEST_CASE("a ring brings a tensor of one axis as a row or a column, by TMA", "[shared]") {
  const auto kernel = [](Scope& s, In<f32> x, Out<f32, 3> y) {
    s.grid(1);
    const Ring ring{s, 2, tile_of(x, 1, 64), tile_of(x, 64, 1)};
    const auto load = [&] {
      for (const auto step : s.range(3)) {
        ring.load(x.at(step * 64), x.at(step * 64));
      }
    };
    const auto multiply = [&] {
      ring.consume(3, [&](auto step, auto row, auto column) {
        copy(y.at(step, 0, 0), to_registers(column) * (to_registers(row) + 1));
      });
    };
    roles(s, producer(load), consumers(1, multiply));
  };
  const Device device = test_device();
  const Tensor x = integers_on(device, DType::f32, {150}, 1, 100);
  const Tensor y = zeros_on(device, DType::f32, {3, 64, 64});
  run_on(device, GENERATE(sm_90a, sm_80), kernel, x, y);

  std::vector<f64> given = values_on(device, x);
  given.resize(3 * 64);
  std::vector<f64> expected(3 * 64 * 64);
  for (int i = 0; i < 3 * 64 * 64; ++i) {
    expected[i] = given[i / 64] * (given[i / 4096 * 64 + i % 64] + 1);
  }
  CHECK((values_on(device, y) == expected));
  const auto report = [&](const Target& target) {
    return describe(inspect(expand(target, kernel, shape(150).named("x"), y)));
  };
  CHECK_THAT(report(sm_90a), ContainsSubstring("load from x into ring: TMA (2 times)"));
  CHECK_THAT(report(sm_80), ContainsSubstring("into ring: 16-byte cp.async; not by TMA"));
}

TEST_CASE("a part that starts at any row is multiplied", "[shared]") {
  const auto kernel = [](Scope& s, In<f16, 2> x, Out<f32, 3> y) {
    s.grid(2, 128);
    const SharedTile tile{s, "tile", tile_of(x, 72, 64)};
    copy(tile, x.at(0, 0));
    copy(y.at(s.block_index(), 0, 0), dot(tile.rows(s.block_index() * 3, 64), tile.rows(5, 64)));
  };
  const Device device = test_device();
  const Tensor x = integers_on(device, DType::f16, {72, 64}, 1);
  const Tensor y = zeros_on(device, DType::f32, {2, 64, 64});
  run_on(device, sm_90a, kernel, x, y);
  const auto rows_from = [&](int first) { return values_on(device, x.slice(0, first, 64)); };
  for (const int block : {0, 1}) {
    CHECK((values_on(device, y.slice(0, block, 1)) ==
           product_of(rows_from(3 * block), rows_from(5), 64)));
  }
}
