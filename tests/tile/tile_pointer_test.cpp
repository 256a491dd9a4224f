// What the thread level moves through a pointer into a shared tile keeps the tile's order.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>
#include <string>
#include <vector>

import cubist.tile_harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

TensorMapOptions swizzled() {
  return {.swizzle = SwizzleWidth::b128};
}

/// `tile` holds `x`, which is 64 x 64, in two slabs of 32 columns.
struct Parts {
  Scope& s;
  In<f32, 2> x;
  InOut<f32, 2> y;
  SharedTile<f32> tile;
};

Program by_leader(const std::function<void(const Parts&)>& body) {
  const auto kernel = [&](Scope& s, In<f32, 2> x, InOut<f32, 2> y) {
    s.grid(1, 128);
    const SharedTile tile{s, "tile", tile_of(x, 64, 64)};
    copy(tile, x.at(0, 0));
    in_leader([&] {
      body({s, x, y, tile});
      bulk_commit();
      bulk_wait();
    });
  };
  return expand(sm_90a, kernel, shape(64, 64), shape(64, 64));
}

void check_refusal(const std::string& words, const std::function<void(const Parts&)>& body) {
  CHECK_THROWS_WITH(by_leader(body),
                    ContainsSubstring("tile_pointer_test.cpp") && ContainsSubstring(words));
}

/// Of a tile by itself, which is `MatrixStrides{SwizzleWidth::b128, 8192, 1024}` to a wgmma.
Program product_with(const MatrixStrides& strides, Major major, int row = 0) {
  const auto kernel = [&](Scope& s, Out<f32> y) {
    s.grid(1, 128);
    const SharedTile tile{s, "tile", TileSpec<f16>{64, 128}};
    const MatrixDescriptor operand = matrix_descriptor(tile.pointer(row, 0), strides).advanced(0);
    Var sums = Line<f32, 64>{0};
    wgmma<f16>(sums, operand, operand, {.b_major = major});
    y(s.thread_index()) = sums.read()[0];
  };
  return expand(sm_90a, kernel, shape(128));
}

}  // namespace

TEST_CASE("boxes that agree with a shared tile move it", "[tile pointers]") {
  const Device device = test_device();
  if (!device.is_simulator() && !device.target().has(Feature::tma)) {
    SKIP("this GPU has no TMA");
  }
  const int height = GENERATE(64, 8);
  const Tensor x = integers_on(device, DType::f32, {64, 64}, 1, 1000);
  const Tensor y = zeros_on(device, DType::f32, {64, 64});
  const auto add_boxes = [&](const Parts& p) {
    const TensorMap map{p.y, {height, 32}, swizzled()};
    for (const auto row : p.s.range(0, 64, height)) {
      for (const auto column : p.s.range(0, 64, 32)) {
        map.reduce(AtomicOp::add, {row, column}, p.tile.pointer(row, column));
      }
    }
  };
  run(device, by_leader(add_boxes), x, y);
  CHECK(values_on(device, y) == values_on(device, x));
}

TEST_CASE("one box may hold several whole slabs", "[tile pointers]") {
  const auto kernel = [](Scope& s, In<f32, 2> x, Out<f32, 3> slabs) {
    s.grid(1, 128);
    const SharedTile tile{s, "tile", tile_of(x, 64, 64)};
    copy(tile, x.at(0, 0));
    in_leader([&] {
      TensorMap{slabs, {2, 64, 32}, swizzled()}.store({0, 0, 0}, tile.pointer(0, 0));
      bulk_commit();
      bulk_wait();
    });
  };
  const Device device = Device::simulator();
  const Tensor x = integers_on(device, DType::f32, {64, 64}, 1, 1000);
  const Tensor slabs = zeros_on(device, DType::f32, {2, 64, 32});
  run_on(device, sm_90a, kernel, x, slabs);
  CHECK(values_on(device, slabs.select(0, 1)) == values_on(device, x.slice(1, 32, 32)));
}

TEST_CASE("a tensor map that disagrees with a shared tile is refused", "[tile pointers]") {
  const std::string remedy = "give the map that swizzle and a box 32 elements wide";
  check_refusal(remedy, [](const Parts& p) {
    TensorMap{p.y, {64, 64}}.reduce(AtomicOp::add, {0, 0}, p.tile.pointer(0, 0));
  });
  check_refusal(remedy, [](const Parts& p) {
    TensorMap{p.y, {64, 32}}.store({0, 0}, p.tile.pointer(0, 0) + 64 * 32);
  });
  check_refusal(remedy, [](const Parts& p) {
    TensorMap{p.x, {64, 16}, {.swizzle = SwizzleWidth::b64}}.load(p.tile.pointer(0, 0), {0, 0},
                                                                  p.s.mbarrier("landed", 1));
  });
  check_refusal("does not fit", [](const Parts& p) {
    TensorMap{p.y, {128, 32}, swizzled()}.store({0, 0}, p.tile.pointer(0, 0));
  });
  check_refusal("does not fit", [](const Parts& p) {
    TensorMap{p.y, {32, 32}, swizzled()}.store({0, 0}, p.tile.rows(0, 40).pointer(16, 0));
  });
  check_refusal("within a group of 8 rows", [](const Parts& p) {
    TensorMap{p.y, {8, 32}, swizzled()}.store({0, 0}, p.tile.rows(4, 16).pointer(0, 0));
  });
  check_refusal("within a slab", [](const Parts& p) {
    TensorMap{p.y, {8, 32}, swizzled()}.store({0, 0}, p.tile.columns(16, 48).pointer(0, 0));
  });
  check_refusal("within a group of 8 rows", [](const Parts& p) {
    TensorMap{p.y, {8, 32}, swizzled()}.store({0, 0}, p.tile.pointer(4, 0));
  });
}

TEST_CASE("a box at a staged position that leaves its slab is reported", "[tile pointers]") {
  const Program program = by_leader([](const Parts& p) {
    const TensorMap map{p.y, {32, 32}, swizzled()};
    map.store({0, 0}, p.tile.pointer(cast<i32>(p.y(63, 63).read()) + 40, 0));
  });
  const Device device = Device::simulator();
  const Verdict verdict = simulate(program, {}, zeros_on(device, DType::f32, {64, 64}),
                                   zeros_on(device, DType::f32, {64, 64}));
  REQUIRE(verdict.report);
  CHECK_THAT(verdict.report->message, ContainsSubstring("32 rows of 128 bytes"));
}

TEST_CASE("a run of bytes stops where a shared tile's order does", "[tile pointers]") {
  const std::string words = "only 16 bytes are in order";
  check_refusal(words,
                [](const Parts& p) { bulk_store(p.y.pointer(0, 0), p.tile.pointer(0, 0), 256); });
  check_refusal(words, [](const Parts& p) {
    bulk_load(p.tile.pointer(1, 0), p.x.pointer(0, 0), 32, p.s.mbarrier("landed", 1));
  });
  check_refusal(words, [](const Parts& p) { p.y.store({0, 0}, p.tile.pointer(1, 0).load<8>()); });
  check_refusal(words, [](const Parts& p) { p.tile.pointer(1, 0).store(Line<f32, 8>{0}); });

  // The first of every 8 rows is in order, and so is what is asked for as bytes.
  const Device device = Device::simulator();
  const Tensor x = integers_on(device, DType::f32, {64, 64}, 1, 1000);
  const Tensor y = zeros_on(device, DType::f32, {64, 64});
  const auto two_runs = [](const Parts& p) {
    bulk_store(p.y.pointer(0, 0), p.tile.pointer(8, 32), 128);
    bulk_store(p.y.pointer(1, 0), p.tile.pointer(0, 0).untiled(), 256);
  };
  run(device, by_leader(two_runs), x, y);
  const auto part = [&](const Tensor& of, int row, int column, int count) {
    return values_on(device, of.select(0, row).slice(0, column, count));
  };
  CHECK(part(y, 0, 0, 32) == part(x, 8, 32, 32));
  CHECK(part(y, 1, 32, 4) == part(x, 1, 4, 4));
}

TEST_CASE("a vector and a padded row are in order", "[tile pointers]") {
  const Device device = Device::simulator();
  const Tensor x = integers_on(device, DType::f32, {64, 64}, 1, 1000);
  const Tensor y = zeros_on(device, DType::f32, {2, 64});
  const auto kernel = [](Scope& s, In<f32, 2> from, Out<f32, 2> to) {
    s.grid(1, 128);
    const SharedTile vector{s, "vector", TileSpec<f32>{1, 64}};
    const SharedTile padded{s, "padded", TileSpec<f32>{8, 64}.padded()};
    copy(vector, from.at(2, 0));
    copy(padded, from.at(0, 0));
    proxy_fence();
    s.sync_block();
    in_leader([&] {
      TensorMap{to, {1, 64}}.store({0, 0}, vector.pointer(0, 0));
      bulk_store(to.pointer(1, 0), padded.pointer(3, 0), 256);
      bulk_commit();
      bulk_wait();
    });
  };
  run_on(device, sm_90a, kernel, x, y);
  CHECK(values_on(device, y) == values_on(device, x.slice(0, 2, 2)));
}

TEST_CASE("a descriptor that disagrees with a shared tile is refused", "[tile pointers]") {
  using enum SwizzleWidth;
  CHECK_NOTHROW(product_with({b128, 16, 1024}, Major::k));
  CHECK_NOTHROW(product_with({b128, 8192, 1024}, Major::mn));
  CHECK_THROWS_WITH(product_with({b64, 16, 512}, Major::k),
                    ContainsSubstring("its descriptor says SwizzleWidth::b64"));
  CHECK_THROWS_WITH(product_with({b128, 16, 2048}, Major::k),
                    ContainsSubstring("groups of 8 rows, which is 1024"));
  CHECK_THROWS_WITH(product_with({b128, 16, 1024}, Major::mn),
                    ContainsSubstring("slabs, which is 8192"));
  CHECK_THROWS_WITH(product_with({b128, 16, 1024}, Major::k, 1),
                    ContainsSubstring("within a group of 8 rows"));
}
