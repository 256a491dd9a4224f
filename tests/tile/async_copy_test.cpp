#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

import cubist.tile_harness;

using namespace cubist;
using Catch::Matchers::ContainsSubstring;

namespace {

constexpr TileSpec<f16> square{64, 64};

}  // namespace

TEST_CASE("copy_async fills a tile of any format, with zeros for the overhang") {
  const TileSpec<f16> spec = GENERATE(square, square.swizzled(SwizzleWidth::b32), square.padded(),
                                      TileSpec<f16>{64, 72}, TileSpec<f16>{67, 72}.padded());
  const bool by_tma = GENERATE(false, true) && !spec.format.padded;
  CAPTURE(describe(spec.format.layout()), by_tma);
  const auto kernel = [&](Scope& s, In<f16, 2> x, Out<f16, 2> y) {
    s.grid(1, 128);
    const SharedTile tile{s, "tile", spec};
    if (by_tma) {
      const MBarrier landed = s.mbarrier("landed", 1);
      in_leader([&] {
        copy_async(tile, x.at(0, 0), landed);
        landed.arrive();
      });
      landed.wait(0);
    } else {
      copy_async(tile, x.at(0, 0));
      copy_async_commit();
      copy_async_wait();
    }
    copy(y.at(0, 0), tile);
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f16, {64, 64}, 1, 100);
  const Tensor y = testing::integers_on(device, DType::f16, {64, 64}, 2, 100);
  const TensorView ragged = x.slice(0, 0, 50).slice(1, 0, 59);
  device.load(expand(sm_90a, kernel, ragged, y))(ragged, y);

  std::vector<f64> expected = testing::values_on(device, x);
  for (int i = 0; i < 64 * 64; ++i) {
    expected[i] = i / 64 < 50 && i % 64 < 59 ? expected[i] : 0;
  }
  CHECK((testing::values_on(device, y) == expected));
}

TEST_CASE("a role's teams fill one tile together, without bank conflicts") {
  const TileSpec<i32> plain{32, 32};
  const TileSpec<i32> spec =
      GENERATE_COPY(plain, plain.column_major(), plain.padded(), plain.swizzled(SwizzleWidth::none),
                    plain.swizzled(SwizzleWidth::b64));
  const auto kernel = [&](Scope& s, Out<i32, 2> y) {
    s.grid(1);
    const auto work = [&](const Value<i32>& team) {
      std::optional<SharedTile<i32>> tile;
      as_block([&] {
        for_each_vector(tile.emplace(s, "tile", spec), [&](auto place, auto row, auto column) {
          const int step = spec.format.column_major ? 32 : 1;
          place.store(Line<i32, 4>::generate([&](int i) { return row * 32 + column + i * step; }));
        });
        sync_team();
      });
      for (const auto row : s.range(team, 32, 4)) {
        y(row, s.lane()) = tile->pointer(row, s.lane()).load();
      }
    };
    roles(s, consumers(4, work).with_warps(1));
  };
  const Tensor y = testing::zeros_on(Device::simulator(), DType::i32, {32, 32});
  const Verdict verdict = testing::verdict_of(kernel, y);
  CHECK(verdict.outcome == Outcome::clean);
  REQUIRE(!verdict.lines.empty());
  CHECK(verdict.lines.front().bank_conflicts == 0);
  std::vector<f64> expected(32 * 32);
  std::iota(expected.begin(), expected.end(), 0);
  CHECK((reference::values_of(y) == expected));
}

TEST_CASE("what an asynchronous copy or the whole block cannot do is refused") {
  const auto refusal = [](const auto& body, const char* words) {
    const auto kernel = [&](Scope& s, In<f16, 2> x) {
      s.grid(1, 256);
      body(s, x);
    };
    CHECK_THROWS_WITH(expand(sm_90a, kernel, shape(64, 64)), ContainsSubstring(words));
  };
  refusal([](Scope& s, auto x) { copy_async(SharedTile{s, "t", square}, x.at(0, 3)); },
          "cp.async needs");
  refusal([](Scope& s,
             auto x) { copy_async(SharedTile{s, "t", square}, x.at(0, 0).columns_below(13)); },
          "the limit on the columns");
  refusal(
      [](Scope& s, auto x) { copy_async(SharedTile{s, "t", square}.columns(3, 8), x.at(0, 0)); },
      "multiples of 16 bytes");
  refusal(
      [](Scope& s, auto x) {
        copy_async(SharedTile{s, "t", square.padded()}, x.at(0, 0), s.mbarrier("landed", 1));
      },
      "TMA cannot load");
  refusal([](Scope& s,
             auto /*x*/) { roles(s, producer([] { as_block([] {}); }), consumers(1, [] {})); },
          "all of the block's 256 threads");
}

TEST_CASE("a corner that differs within the team is reported for copy_async and for a ring") {
  const bool by_ring = GENERATE(false, true);
  const bool differs = GENERATE(false, true);
  const auto kernel = [&](Scope& s, In<f16, 2> x, Out<f16, 2> y) {
    s.grid(1);
    const auto corner = [&] { return x.at(differs ? s.warp() : s.block_index(), 0); };
    if (by_ring) {
      const Ring ring{s, 2, square};
      const auto store = [&](const SharedTile<f16>& tile) { copy(y.at(0, 0), to_registers(tile)); };
      roles(s, producer([&] { ring.load(corner()); }),
            consumers(1, [&] { ring.consume(1, store); }));
    } else {
      const SharedTile tile{s, "tile", square};
      copy_async(tile, corner());
      copy_async_commit();
      copy_async_wait();
      copy(y.at(0, 0), tile);
    }
  };
  const Device device = Device::simulator();
  const Verdict verdict =
      testing::verdict_of(kernel, testing::zeros_on(device, DType::f16, {128, 64}),
                          testing::zeros_on(device, DType::f16, {64, 64}));
  INFO(describe(verdict));
  REQUIRE(verdict.report.has_value() == differs);
  if (differs) {
    CHECK(verdict.report->hazard == Hazard::divergence);
  }
}
