// Stores that reduce, their staging, copies of shared tiles of any extents, and what is remarked.
#include <algorithm>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <optional>
#include <string>
#include <vector>

import cubist.tile_harness;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

namespace {

std::string remarks_of(const Program& program) {
  std::string all;
  for (const auto& remark : program.kernels.front().remarks) {
    all += remark.text + "\n";
  }
  return all;
}

template <class T>
RegisterTile<T> fragments_at(const TensorTile<T>& from, int rows, int columns) {
  return to_registers(from, rows, columns)
      .with_layout(TileLayout::fragment(rows, columns, current_team().warps));
}

/// Each block combines its matrix of `x` into `y`.
template <class T>
void combine(Scope& s, In<T, 3> x, InOut<T, 2> y, AtomicOp op, bool from_shared) {
  s.grid(x.extent(0), 128);
  if (from_shared) {
    const SharedTile tile{s, "tile", TileSpec<T>{64, 48}};
    copy(tile, x.at(s.block_index(), 0, 0));
    copy(y.at(0, 0), tile, op);
  } else {
    copy(y.at(0, 0), fragments_at(x.at(s.block_index(), 0, 0), 64, 48), op);
  }
}

/// Stores `x` to `y` beside a buffer of `ballast` bytes, which is made after the store.
void store_beside(Scope& s, In<f16, 2> x, Out<f16, 2> y, int ballast, int blocks_per_sm) {
  s.set_blocks_per_sm(blocks_per_sm);
  s.grid(1, 128);
  copy(y.at(0, 0), fragments_at(x.at(0, 0), 64, 128));
  const auto other = s.shared<u8>("ballast", ballast);
  other(s.thread_index()) = 1;
}

int staging_bytes(const Program& program) {
  int bytes = 0;
  for (const auto& buffer : program.kernels.front().shared_buffers) {
    bytes += buffer.name == "staging" ? buffer.bytes : 0;
  }
  return bytes;
}

}  // namespace

TEMPLATE_TEST_CASE("a store that reduces combines each element once", "[store]", f32, bf16, i32) {
  const AtomicOp op = dtype_of<TestType> == DType::i32
                          ? GENERATE(AtomicOp::add, AtomicOp::min, AtomicOp::max)
                          : AtomicOp::add;
  const bool from_shared = GENERATE(false, true);
  const int columns = GENERATE(40, 39);
  CAPTURE(op, from_shared, columns);
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, dtype_of<TestType>, {3, 50, columns}, 1, 20);
  const Tensor y = testing::integers_on(device, dtype_of<TestType>, {50, columns}, 2, 20);
  std::vector<f64> expected = testing::values_on(device, y);
  const Program program = expand(sm_90a, combine<TestType>, x, y, op, from_shared);
  CHECK_THAT(remarks_of(program), ContainsSubstring(columns == 40 ? "TMA reduce" : "atomics"));
  testing::run(device, program, x, y);

  const std::vector<f64> values = testing::values_on(device, x);
  for (std::size_t i = 0; i < values.size(); ++i) {
    f64& element = expected[i % expected.size()];
    const f64 extreme =
        op == AtomicOp::min ? std::min(element, values[i]) : std::max(element, values[i]);
    element = op == AtomicOp::add ? element + values[i] : extreme;
  }
  CHECK((testing::values_on(device, y) == expected));
}

TEST_CASE("a tensor that threads add to is not also added to by TMA", "[store]") {
  const auto kernel = [](Scope& s, In<f32, 2> x, InOut<f32, 2> y, Out<f32, 2> z) {
    s.grid(2, 128);
    const SharedTile tile{s, "tile", TileSpec<f32>{64, 32}};
    copy(tile, x.at(0, 0));
    copy(y.at(0, 0), tile, AtomicOp::add);
    for (const auto half : s.range(2)) {
      const auto values = fragments_at(x.at(0, 0), 64, 32);
      copy(y.at(0, 0), values, AtomicOp::add);
      copy(z.at(s.block_index() * 64, half * 32), values);
    }
    s.if_(s.thread_index() == 0, [&] { atomic_add(y.pointer(0, 0), 1); });
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f32, {64, 32}, 1);
  const Tensor y = testing::zeros_on(device, DType::f32, {64, 32});
  const Tensor z = testing::zeros_on(device, DType::f32, {128, 64});
  const Program program = expand(sm_90a, kernel, x, y, z);
  CHECK_THAT(remarks_of(program), ContainsSubstring("threads apply atomics to the same tensor") &&
                                      ContainsSubstring("TMA, through 4 KB") &&
                                      !ContainsSubstring("TMA reduce"));
  testing::run(device, program, x, y, z);

  std::vector<f64> expected = testing::values_on(device, x);
  CHECK(testing::values_on(device, z.view().slice(0, 64, 64).slice(1, 32, 32)) == expected);
  std::ranges::transform(expected, expected.begin(), [](f64 value) { return 6 * value; });
  expected.front() += 2;
  CHECK(testing::values_on(device, y) == expected);
}

TEST_CASE("staging is taken only where it fits", "[store]") {
  const int half = (sm_90a.shared_bytes - 1024) / 2;
  const auto [ballast, blocks, fits] =
      GENERATE_COPY(table<int, int, bool>({{sm_90a.shared_bytes - 16384, 1, true},
                                           {sm_90a.shared_bytes - 16383, 1, false},
                                           {half - 16384, 2, true},
                                           {half - 16383, 2, false}}));
  CAPTURE(ballast, blocks);
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f16, {64, 128}, 1, 100);
  const Tensor y = testing::zeros_on(device, DType::f16, {64, 128});
  const Program program = expand(sm_90a, store_beside, x, y, ballast, blocks);
  CHECK(staging_bytes(program) == (fits ? 16384 : 0));
  CHECK(program.plan.launches.front().tensor_maps.size() == (fits ? 1 : 0));
  CHECK_THAT(remarks_of(program),
             ContainsSubstring(fits ? "TMA, through 4 KB" : "16384 bytes of staging do not fit"));
  testing::run(device, program, x, y);
  CHECK(testing::values_on(device, y) == testing::values_on(device, x));
}

TEST_CASE("staging can be declined, or lent by a tile that is used again at once", "[store]") {
  // The rows that each team lends, of a tile of 128 x 64, and what becomes of its store.
  const auto [rows, remark] = GENERATE(table<int, std::string>({{0, "its staging is declined"},
                                                                {64, "the tile that is lent"},
                                                                {16, "the tile that is lent"},
                                                                {8, "the staging tile lacks"}}));
  CAPTURE(rows);
  const auto kernel = [&](Scope& s, In<f16, 2> x, Out<f16, 2> y) {
    s.grid(1);
    const SharedTile both{s, "both", TileSpec<f16>{128, 128}};
    roles(s, consumers(2, [&](const Value<i32>& team) {
            const SharedTile own = both.rows(team * 64, 64);
            for (const auto half : s.range(2)) {
              copy(own, x.at(team * 64, half * 128));
              copy(y.at(team * 64, half * 128),
                   to_registers(own).with_layout(TileLayout::fragment(64, 128, 4)),
                   {.staging = rows == 0 ? Staging{no_staging} : own.rows(0, rows)});
            }
          }));
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f16, {128, 256}, 1, 100);
  const Tensor y = testing::zeros_on(device, DType::f16, {128, 256});
  const Program program = expand(sm_90a, kernel, x, y);
  CHECK(staging_bytes(program) == 0);
  CHECK_THAT(remarks_of(program), ContainsSubstring(remark));
  testing::run(device, program, x, y);
  CHECK((testing::values_on(device, y) == testing::values_on(device, x)));
}

TEST_CASE("shared tiles of any extents, and their parts, reach a tensor and come back", "[store]") {
  struct Case {
    int rows, columns;
    int first_row, part_rows;
    bool by_tma;
  };
  const Case c =
      GENERATE(Case{1, 64, 0, 1, true}, Case{1, 512, 0, 1, true}, Case{1, 300, 0, 1, false},
               Case{1, 7, 0, 1, false}, Case{64, 1, 0, 64, false}, Case{5, 64, 0, 5, true},
               Case{13, 6, 0, 13, false}, Case{16, 64, 8, 1, true}, Case{16, 64, 3, 1, false},
               Case{70, 12, 8, 62, true});
  const Target target = GENERATE(sm_90a, sm_80);
  CAPTURE(c.rows, c.columns, c.first_row, name_of(target));
  const auto kernel = [&](Scope& s, In<f32, 2> x, Out<f32, 2> y) {
    s.grid(1, 96);
    const SharedTile whole{s, "tile", TileSpec<f32>{c.rows, c.columns}};
    const SharedTile part = whole.rows(c.first_row, c.part_rows);
    copy(part, x.at(2, 4));
    copy(y.at(2, 4), part);
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f32, {60, 400}, 1, 100);
  const Tensor y = testing::zeros_on(device, DType::f32, {60, 400});
  const Program program = expand(target, kernel, x, y);
  CHECK((remarks_of(program).find("not by TMA") == std::string::npos) ==
        (c.by_tma && target == sm_90a));
  device.load(program)(x, y);

  std::vector<f64> expected = testing::values_on(device, x);
  for (int i = 0; i < 60 * 400; ++i) {
    const int row = i / 400 - 2;
    const int column = i % 400 - 4;
    expected[i] *= row >= 0 && row < c.part_rows && column >= 0 && column < c.columns ? 1 : 0;
  }
  CHECK((testing::values_on(device, y) == expected));
}

TEST_CASE("a vector comes by TMA as a row, as a column, and broadcast to rows", "[store]") {
  const auto kernel = [](Scope& s, In<f32> x, Out<f32> as_column, Out<f32, 2> as_rows) {
    s.grid(1, 128);
    const SharedTile row{s, "row", TileSpec<f32>{1, 64}};
    copy(row, x.at(0));
    copy(as_column.broadcast(1, 1).at(0, 0), row.transposed());
    const SharedTile rows{s, "rows", TileSpec<f32>{8, 64}};
    copy(rows, x.broadcast(0, 8).at(0, 0));
    copy(as_rows.at(0, 0), rows);
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f32, {60}, 1, 100);
  const Tensor as_column = testing::zeros_on(device, DType::f32, {60});
  const Tensor as_rows = testing::zeros_on(device, DType::f32, {8, 60});
  const Program program = expand(sm_90a, kernel, x, as_column, as_rows);
  CHECK_THAT(remarks_of(program), !ContainsSubstring("not by TMA"));
  testing::run(device, program, x, as_column, as_rows);
  CHECK(testing::values_on(device, as_column) == testing::values_on(device, x));
  CHECK(testing::values_on(device, as_rows.view().slice(0, 7, 1)) == testing::values_on(device, x));
}

TEST_CASE("a copy's remark names its mechanism, and what rules out a faster one", "[store]") {
  const auto remark = [](const Target& target, const TensorSpec& spec, auto corner_of) {
    const auto kernel = [&](Scope& s, In<f16, 2> x) {
      s.grid(1, 128);
      copy(SharedTile{s, "tile", TileSpec<f16>{64, 64}}, corner_of(s, x));
    };
    return remarks_of(expand(target, kernel, spec.named("x")));
  };
  const auto origin = [](Scope& /*s*/, const In<f16, 2>& x) { return x.at(0, 0); };
  const auto staged = [](Scope& s, const In<f16, 2>& x) { return x.at(0, s.block_index()); };
  const auto limited = [](Scope& /*s*/, const In<f16, 2>& x) { return x.at(0, 0).rows_below(9); };
  const TensorSpec aligned = shape(64, 64);
  CHECK(remark(sm_90a, aligned, origin) == "copy from x to shared memory: TMA\n");
  CHECK_THAT(remark(sm_80, aligned, origin),
             ContainsSubstring("16-byte cp.async; not by TMA, as sm_80 has no TMA"));
  CHECK_THAT(remark(sm_90a, aligned, limited),
             ContainsSubstring("16-byte cp.async") && ContainsSubstring("has a limit"));
  CHECK_THAT(remark(sm_90a, aligned, staged),
             ContainsSubstring("2-byte loads") && ContainsSubstring("assume_multiple_of(8)"));
  CHECK_THAT(remark(sm_90a, shape(64, 62), origin), ContainsSubstring("a pitch of 124 bytes"));
  CHECK_THAT(remark(sm_90a, TensorSpec{}, origin), ContainsSubstring("a stride of 1"));
}
