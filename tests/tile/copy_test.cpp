#include <algorithm>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <string>
#include <vector>

import cubist.tile_harness;

using namespace cubist;

namespace {

/// Tensor, shared memory, registers, shared memory, tensor; and tensor, registers, tensor.
template <class T>
void round_trip(Scope& s, In<T, 2> x, Out<T, 2> by_shared, Out<T, 2> by_registers) {
  s.grid({ceil_div(x.extent(0), 64), ceil_div(x.extent(1), 48)}, 128);
  const auto row = s.block_index(0) * 64;
  const auto column = s.block_index(1) * 48;
  const SharedTile first{s, "first", tile_of(x, 64, 48)};
  const SharedTile second{s, "second", tile_of(by_shared, 64, 48)};
  copy(first, x.at(row, column));
  copy(second, to_registers(first));
  copy(by_shared.at(row, column), second);
  copy(by_registers.at(row, column), to_registers(x.at(row, column), 64, 48));
}

bool uses(const Program& program, const char* instruction) {
  return compile_to_cubin(program, {.ptx = true}).ptx.find(instruction) != std::string::npos;
}

}  // namespace

TEMPLATE_TEST_CASE("tiles survive every copy, and the overhang is left alone", "", i8, f16, f32) {
  const Target target = GENERATE(sm_90a, sm_80);
  // Whole vectors, a ragged edge inside an aligned pitch, a pitch with no alignment; and by
  // columns.
  const auto [inner, pitch, transposed] = GENERATE(
      table<int, int, bool>({{80, 96, false}, {75, 96, false}, {75, 77, false}, {80, 96, true}}));
  CAPTURE(name_of(target), inner, pitch, transposed);
  const auto view = [&](const TensorView& whole) {
    const TensorView part = whole.slice(0, 0, 70).slice(1, 0, inner);
    return transposed ? part.transposed() : part;
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, dtype_of<TestType>, {72, pitch}, 1, 100);
  const Tensor by_shared = testing::zeros_on(device, dtype_of<TestType>, {72, pitch});
  const Tensor by_registers = testing::zeros_on(device, dtype_of<TestType>, {72, pitch});
  testing::run_on(device, target, round_trip<TestType>, view(x), view(by_shared),
                  view(by_registers));

  std::vector<f64> expected = testing::values_on(device, x);
  for (int i = 0; i < 72 * pitch; ++i) {
    expected[i] = i / pitch < 70 && i % pitch < inner ? expected[i] : 0;
  }
  CHECK((testing::values_on(device, by_shared) == expected));
  CHECK((testing::values_on(device, by_registers) == expected));
}

TEST_CASE("copy picks the instruction that the target and the alignment allow") {
  const TensorSpec aligned = shape(64, 48);
  const TensorSpec unaligned = shape(64, 47);
  const Program hopper = expand(sm_90a, round_trip<f16>, aligned, aligned, aligned);
  CHECK(uses(hopper, "cp.async.bulk.tensor.2d.shared"));
  CHECK(uses(hopper, "cp.async.bulk.tensor.2d.global"));
  CHECK(uses(hopper, "ldmatrix"));
  CHECK(uses(hopper, "stmatrix"));

  const Program ampere = expand(sm_80, round_trip<f16>, aligned, aligned, aligned);
  CHECK(uses(ampere, "cp.async.cg"));
  CHECK(uses(ampere, "st.global.v4"));
  CHECK_FALSE(uses(expand(sm_90a, round_trip<f16>, unaligned, unaligned, unaligned), "cp.async"));
}

TEST_CASE("rows are gathered and scattered through a map, below a limit from device memory") {
  const auto kernel = [](Scope& s, In<f16, 2> x, In<i32> order, In<i32> limit, Out<f16, 2> gathered,
                         Out<f16, 2> scattered) {
    s.grid(1, 128);
    const auto through_order = [=](const Value<i32>& row) { return order(row); };
    const SharedTile tile{s, "tile", TileSpec<f16>{64, 16}};
    copy(tile, x.at(0, 0).rows_below(limit(0)).rows_through(through_order));
    copy(gathered.at(0, 0), tile);
    copy(scattered.at(0, 0).rows_below(limit(0)).rows_through(through_order), to_registers(tile));
  };
  const Device device = testing::test_device();
  const std::vector<i32> order{5, 2, 7};
  const Tensor x = testing::integers_on(device, DType::f16, {8, 16}, 1, 100);
  const Tensor gathered = testing::integers_on(device, DType::f16, {8, 16}, 2);
  const Tensor scattered = testing::zeros_on(device, DType::f16, {8, 16});
  testing::run_on(device, GENERATE(sm_90a, sm_80), kernel, x, device.upload(order),
                  device.upload(std::vector{3}), gathered, scattered);

  const std::vector<f64> values = testing::values_on(device, x);
  std::vector<f64> packed(8 * 16);
  std::vector<f64> kept(8 * 16);
  for (int i = 0; i < 3 * 16; ++i) {
    const int source = order[i / 16] * 16 + i % 16;
    packed[i] = values[source];
    kept[source] = values[source];
  }
  CHECK(testing::values_on(device, gathered) == packed);
  CHECK(testing::values_on(device, scattered) == kept);
}

TEST_CASE("rows and columns are reduced, broadcast and masked") {
  const auto kernel = [](Scope& s, In<f32, 2> x, Out<f32> row_sums, Out<f32> column_maxima,
                         Out<f32, 2> centred) {
    s.grid(1, 128);
    const auto tile = to_registers(x.at(0, 0), 128, 16);
    copy(row_sums.broadcast(1, 1).at(0, 0), row_sum(tile));
    copy(column_maxima.broadcast(0, 1).at(0, 0), column_max(tile));
    const auto shifted =
        (tile - row_max(tile) + column_sum(tile)).map([](auto value) { return value * 2; });
    copy(centred.at(0, 0), select(tile.column_index() <= tile.row_index(), shifted, -1));
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f32, {128, 16}, 1, 1000);
  const Tensor row_sums = device.allocate(DType::f32, {128});
  const Tensor column_maxima = device.allocate(DType::f32, {16});
  const Tensor centred = device.allocate(DType::f32, {128, 16});
  testing::run_on(device, GENERATE(sm_90a, sm_80), kernel, x, row_sums, column_maxima, centred);

  const std::vector<f64> values = testing::values_on(device, x);
  std::vector<f64> sum_of_row(128);
  std::vector<f64> max_of_row(128, -1000);
  std::vector<f64> sum_of_column(16);
  std::vector<f64> max_of_column(16, -1000);
  for (int i = 0; i < 128 * 16; ++i) {
    sum_of_row[i / 16] += values[i];
    sum_of_column[i % 16] += values[i];
    max_of_row[i / 16] = std::max(max_of_row[i / 16], values[i]);
    max_of_column[i % 16] = std::max(max_of_column[i % 16], values[i]);
  }
  std::vector<f64> expected(128 * 16, -1);
  for (int i = 0; i < 128 * 16; ++i) {
    if (i % 16 <= i / 16) {
      expected[i] = 2 * (values[i] - max_of_row[i / 16] + sum_of_column[i % 16]);
    }
  }
  CHECK(testing::values_on(device, row_sums) == sum_of_row);
  CHECK(testing::values_on(device, column_maxima) == max_of_column);
  CHECK((testing::values_on(device, centred) == expected));
}

TEST_CASE("each team of a role has its own shared tile, which it can reuse as another") {
  const auto kernel = [](Scope& s, In<f32, 3> x, Out<f16, 3> out) {
    s.grid(1);
    const auto swap_halves = [&](const Value<i32>& team) {
      const SharedTile wide{s, "wide", tile_of(x, 64, 16)};
      copy(wide, x.at(team, 0, 0));
      const auto tile = cast<f16>(to_registers(wide));
      const auto swapped =
          tile.with_columns(0, tile.columns(8, 8)).with_columns(8, tile.columns(0, 8));
      const SharedTile narrow = wide.reused_as(TileSpec<f16>{64, 16});
      sync_team();
      write_fragments(narrow, swapped);
      copy(out.at(team, 0, 0), narrow);
    };
    roles(s, consumers(2, swap_halves));
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f32, {2, 64, 16}, 1, 100);
  const Tensor out = device.allocate(DType::f16, {2, 64, 16});
  testing::run_on(device, GENERATE(sm_90a, sm_80), kernel, x, out);

  const std::vector<f64> values = testing::values_on(device, x);
  std::vector<f64> expected(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    expected[i] = values[i ^ 8U];
  }
  CHECK((testing::values_on(device, out) == expected));
}
