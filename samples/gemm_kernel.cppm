// A GEMM at cuBLAS speed, from tiles, a ring and roles alone: d = a * b in bf16.
module;
#include <vector>

export module samples.gemm;

import cubist;

export namespace samples {

using namespace cubist;

/// `a` is M x K and `b` is K x N, each row- or column-major.
void gemm(Scope& s, TmaIn<bf16> a, TmaIn<bf16> b, TmaOut<bf16> d) {
  s.require(
      (a.extent(0) == d.extent(0)) & (a.extent(1) == b.extent(0)) & (b.extent(1) == d.extent(1)),
      "the shapes of a, b and d must be M x K, K x N and M x N");

  // Two blocks, one above the other, make a cluster. They want the same tile of b, so each fetches
  // half of it for both.
  const int pair = s.target().has(Feature::clusters) ? 2 : 1;
  const TileSchedule schedule{s,
                              {.rows = d.extent(0),
                               .columns = d.extent(1),
                               .tile_rows = 128,
                               .tile_columns = 256,
                               .cluster_rows = pair}};
  const Ring ring{s, s.target().shared_bytes >= sm_90a.shared_bytes ? 4 : 2, tile_of(a, 128, 64),
                  tile_of(b, 64, 256).multicast()};
  const Size steps = ceil_div(a.extent(1), 64);
  s.wait_for_previous_kernel();

  const auto load = [&] {
    for (const auto tile : schedule.tiles()) {
      for (const auto step : s.range(steps)) {
        ring.load(a.at(tile.row, step * 64), b.at(step * 64, tile.column));
      }
    }
  };

  // Each of two warpgroups takes 64 of the tile's rows.
  const auto multiply = [&](Value<i32> half) {
    for (const auto tile : schedule.tiles()) {
      auto sum = accumulator(64, 256);
      ring.consume(steps,
                   [&](auto lhs, auto rhs) { mma_async(sum, lhs.rows(half * 64, 64), rhs); });
      copy(d.at(tile.row + half * 64, tile.column), cast<bf16>(sum));
    }
  };

  roles(s, producer(load), consumers(2, multiply));
}

}  // namespace samples
