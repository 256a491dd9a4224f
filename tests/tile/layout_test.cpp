#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <string>
#include <vector>

import cubist.tile_harness;

using namespace cubist;

namespace {

constexpr Layout blocked = tiled(Layout::row_major(2, 4), Layout::column_major(3, 2));

static_assert(Layout::row_major(4, 8)(2, 3) == 19);
static_assert(Layout::column_major(4, 8)(2, 3) == 14);
static_assert(blocked(3, 5) == 8 + 3 * 8 + 4 + 1);
static_assert(blocked.is_compact() && blocked.span() == 48);
static_assert(!Layout{.rows = {{4, 9}}, .columns = {{8, 1}}}.is_compact());
static_assert(compose(blocked, Layout::row_major(6, 8)) == blocked);
static_assert(fragment_layout(128, 32).is_compact());

// Bits 4 to 6 of a byte's address take the XOR of bits 7 to 9.
static_assert(Swizzle::of(SwizzleWidth::b128)(5 * 128 + 2 * 16) == 5 * 128 + 7 * 16);
static_assert(Swizzle::of(SwizzleWidth::none)(5 * 128) == 5 * 128);

constexpr auto stage = checked(TileSpec<bf16>{256, 128}, sm_90a, 3);
static_assert(stage.format.swizzle() == SwizzleWidth::b128);
static_assert(stage.format.layout()(1, 64) == 256 * 64 + 64 + 8);

}  // namespace

TEST_CASE("a composition is one layout after the other") {
  const Layout outer = tiled(Layout::row_major(8, 4), Layout::row_major(4, 4));
  for (const Layout& inner : {Layout::column_major(16, 32), fragment_layout(32, 16, 2),
                              Layout{.rows = {{4, 64}}, .columns = {{2, 2}, {3, 0}}}}) {
    const Layout both = compose(outer, inner);
    for (int row = 0; row < inner.rows.extent(); ++row) {
      for (int column = 0; column < inner.columns.extent(); ++column) {
        const int position = inner(row, column);
        REQUIRE(both(row, column) == outer(position / 16, position % 16));
      }
    }
  }
  CHECK_THROWS_WITH(compose(outer, Layout::row_major(5, 3)),
                    Catch::Matchers::ContainsSubstring("do not compose"));
}

TEST_CASE("layouts print their modes") {
  CHECK(describe(blocked) == "(6:4) x (4:1, 2:24)");
  CHECK(describe(stage.format.layout()) == "swizzle(3, 3, 3) of (256:64) x (64:1, 2:16384)");
}

TEST_CASE("each thread holds the elements that fragment_layout says, in its order") {
  const auto kernel = [](Scope& s, Out<i32, 2> held, Out<i32, 2> staged) {
    s.grid(1, 128);
    const auto tile = RegisterTile<i32>::generate(
        128, 16, [](auto row, auto column) { return row * 16 + column; });
    int position = 0;
    for (const Value<i32>& element : tile.elements()) {
      held(s.thread_index(), position) = element;
      staged(s.thread_index(), position) =
          fragment_layout(128, 16)(s.thread_index(), Value{position});
      ++position;
    }
  };
  const Device device = testing::test_device();
  const Tensor held = device.allocate(DType::i32, {128, 16});
  const Tensor staged = device.allocate(DType::i32, {128, 16});
  testing::run_on(device, sm_80, kernel, held, staged);

  std::vector<i32> expected;
  for (int thread = 0; thread < 128; ++thread) {
    for (int i = 0; i < 16; ++i) {
      const int row = i / 8 * 64 + thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8;
      expected.push_back(row * 16 + i / 4 % 2 * 8 + thread % 4 * 2 + i % 2);
    }
  }
  CHECK(device.download<i32>(held) == expected);
  CHECK(device.download<i32>(staged) == expected);
}
