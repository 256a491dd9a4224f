// What a tile of a tensor stands for: its limits, maps, positions and rounding.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <string>
#include <vector>

import cubist.tile_harness;

using namespace cubist;

TEST_CASE("row limits and row maps nest") {
  const auto kernel = [](Scope& s, In<f32, 2> x, In<i64> limits, Out<f32, 2> out) {
    s.grid(1, 128);
    const auto rows = x.at(0, 0)
                          .rows_below(limits(0))
                          .rows_through([](const Value<i32>& row) { return row * 2; })
                          .rows_below(limits(1))
                          .rows_through([](const Value<i32>& row) { return row + 3; });
    copy(out.at(0, 0), to_registers(rows, 64, 8));
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f32, {64, 8}, 1, 100);
  const Tensor out = device.allocate(DType::f32, {64, 8});
  const auto limits = GENERATE(std::vector<i64>{5, 9}, std::vector<i64>{(i64{1} << 32) + 1, 5});
  testing::run_on(device, sm_90a, kernel, x, device.upload(limits), out);

  const std::vector<f64> values = testing::values_on(device, x);
  std::vector<f64> expected(64 * 8);
  for (int i = 0; i < 5 * 8; ++i) {
    expected[i] = values[(i / 8 + 3) * 2 * 8 + i % 8];
  }
  CHECK(testing::values_on(device, out) == expected);
}

TEST_CASE("a batch out of range reads as zero and is not written, on every path") {
  const auto kernel = [](Scope& s, In<i64> batches, In<f32, 3> x, Out<f32, 3> loaded,
                         Out<f32, 3> stored) {
    s.grid(batches.extent(0), 128);
    const Value<i64> batch = batches(s.block_index());
    const SharedTile tile{s, "tile", tile_of(x, 8, 8)};
    copy(tile, x.at(batch, 0, 0));
    copy(loaded.at(s.block_index(), 0, 0), tile);
    copy(tile, x.at(0, 0, 0));
    copy(stored.at(batch, 0, 0), tile);
  };
  const Target target = GENERATE(sm_90a, sm_80);
  // TMA's maps leave out an axis of one element, and one that is broadcast.
  const auto [count, is_broadcast] =
      GENERATE(table<int, bool>({{2, false}, {1, false}, {2, true}}));
  CAPTURE(name_of(target), count, is_broadcast);
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f32, {count, 8, 8}, 1, 100);
  const TensorView source{x.data(), DType::f32, x.extents(), {is_broadcast ? 0 : 64, 8, 1}};
  const Tensor batches = device.upload(std::vector<i64>{0, count, i64{1} << 32});
  const Tensor loaded = testing::integers_on(device, DType::f32, {3, 8, 8}, 2);
  const Tensor stored = testing::zeros_on(device, DType::f32, {3, 8, 8});
  testing::run_on(device, target, kernel, batches, source, loaded, stored.slice(0, 0, count));

  std::vector<f64> expected = testing::values_on(device, x.slice(0, 0, 1));
  expected.resize(3 * 64);
  CHECK(testing::values_on(device, loaded) == expected);
  CHECK(testing::values_on(device, stored) == expected);
}

TEST_CASE("a tile's position does not wrap at 32 bits") {
  const auto kernel = [](Scope& s, In<i64> positions, In<i32> x, Out<i32> out) {
    s.grid(1, 3);
    const auto thread = s.thread_index();
    out(thread) = x.tile({4}, {positions(thread)}).load_or({1}, -1);
  };
  const Device device = testing::test_device();
  const Tensor positions = device.upload(std::vector<i64>{1, i64{1} << 30, (i64{1} << 32) + 1});
  const Tensor out = device.allocate(DType::i32, {3});
  testing::run_on(device, sm_90a, kernel, positions,
                  device.upload(std::vector{10, 11, 12, 13, 14, 15, 16, 17}), out);
  CHECK(device.download<i32>(out) == std::vector{15, -1, -1});
}

TEST_CASE("TMA rounds f32 to the nearest tf32") {
  const auto kernel = [](Scope& s, TmaIn<f32> x, Out<tf32, 2> out) {
    s.grid(1, 128);
    const SharedTile tile{s, "tile", TileSpec<tf32>{8, 4}};
    copy(tile, x.at(0, 0).rounded_to_tf32());
    copy(out.at(0, 0), tile);
  };
  // The last place of a tf32 is worth 2^-10 here.
  const Device device = testing::test_device();
  const Tensor x = device.upload(std::vector{0x1.001p0F, 0x1.003p0F, -0x1.007p0F, 3.0F}, {1, 4});
  const Tensor out = device.allocate(DType::tf32, {1, 4});
  testing::run_on(device, sm_90a, kernel, x, out);
  const TensorView bits{out.data(), DType::f32, out.extents()};
  CHECK(device.download<f32>(bits) == std::vector{1.0F, 0x1.004p0F, -0x1.008p0F, 3.0F});
}

TEST_CASE("a prefetch is a hint for TMA, which may come before the previous kernel ends") {
  const auto kernel = [](Scope& s, In<f32, 2> x, Out<f32, 2> out) {
    s.grid(1, 128);
    const SharedTile tile{s, "tile", tile_of(x, 8, 8)};
    prefetch(tile, x.at(0, 0));
    s.wait_for_previous_kernel();
    copy(tile, x.at(0, 0));
    copy(out.at(0, 0), tile);
  };
  const Target target = GENERATE(sm_90a, sm_80);
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f32, {8, 8}, 1, 100);
  const Tensor out = device.allocate(DType::f32, {8, 8});
  const Program program = expand(target, kernel, x, out);
  testing::run(device, program, x, out);
  CHECK(testing::values_on(device, out) == testing::values_on(device, x));
  const std::string ptx = compile_to_cubin(program, {.ptx = true}).ptx;
  CHECK((ptx.find("cp.async.bulk.prefetch.tensor") != std::string::npos) == (target == sm_90a));
}
