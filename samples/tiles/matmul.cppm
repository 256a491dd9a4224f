module;
#include <vector>

export module samples.matmul;

import cubist;

using namespace cubist;

export namespace samples {

struct MatmulTiles {
  int rows = 128;
  int width = 128;
  int down = 2;
  int across = 1;
  int band = 8;
};

void matmul_kernel(Scope& s, TmaIn<bf16> a, TmaIn<bf16> b, TmaOut<bf16> d, MatmulTiles c) {
  const bool turns = c.rows == 128;
  const TileSchedule schedule{
      s, {d.extent(0), d.extent(1), 128, c.width, 1, c.down, c.across, 1, c.band}};
  const int depth = (s.target().shared_bytes - 33792) / (128 * (128 + c.width));
  const Ring ring{s,
                  {.depth = depth, .teams_take_turns = turns},
                  tile_of(a, 128, 64).multicast({c.across, c.down}),
                  tile_of(b, 64, c.width).multicast({c.down})};
  const Size steps = ceil_div(a.extent(1), 64);
  s.wait_for_previous_kernel();
  s.release_next_kernel();
  const auto load = [&] {
    for (const auto tile : schedule.tiles()) {
      for (const auto step : s.range(steps)) {
        ring.load(a.at(tile.row, step * 64), b.at(step * 64, tile.column));
      }
    }
  };
  const auto multiply = [&](Value<i32> team) {
    const auto row = turns ? Value<i32>{0} : team * 64;
    for (const auto tile : turns ? schedule.tiles_in_turn() : schedule.tiles()) {
      auto sum = accumulator(c.rows, c.width);
      ring.consume(steps, [&](auto lhs, auto rhs) { mma_async(sum, lhs.rows(row, c.rows), rhs); });
      copy(d.at(tile.row + row, tile.column), cast<bf16>(sum));
    }
  };
  roles(s, producer(load).with_warps(1).with_registers(24), consumers(2, multiply));
}

Tensor matmul(const Device& device, const TensorView& a, const TensorView& b) {
  Tensor d = device.allocate(a.dtype(), {a.extents()[0], b.extents()[1]});
  compile(device, matmul_kernel, a, b, d, MatmulTiles{})(a, b, d);
  return d;
}

}  // namespace samples
