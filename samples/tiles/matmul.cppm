// d = a * b in bf16.
//
// In Triton, `num_stages` asks the compiler to pipeline a loop of loads and products. Here that
// loop is written twice: one role of warps loads, another multiplies, and a ring of slots in shared
// memory lies between them. The ring makes its own barriers, and counts their bytes and phases.
module;
#include <vector>

export module samples.matmul;

import cubist;

using namespace cubist;

export namespace samples {

// `TmaIn` takes the place of a tensor descriptor. Either operand may be row- or column-major, and
// what overhangs a tensor is read as zero and is not written, so there are no masks.
void matmul_kernel(Scope& s, TmaIn<bf16> a, TmaIn<bf16> b, TmaOut<bf16> d) {
  s.require(a.extent(1) == b.extent(0), "a must have as many columns as b has rows");

  // A persistent grid, whose tiles of 128 x 128 go in a grouped order that keeps operands in L2.
  const TileSchedule schedule{s, {d.extent(0), d.extent(1), 128, 128}};
  const Ring ring{
      s, {.depth = 6, .teams_take_turns = true}, tile_of(a, 128, 64), tile_of(b, 64, 128)};
  const Size steps = ceil_div(a.extent(1), 64);

  const auto load = [&] {
    for (const auto tile : schedule.tiles()) {
      for (const auto step : s.range(steps)) {
        ring.load(a.at(tile.row, step * 64), b.at(step * 64, tile.column));
      }
    }
  };

  // Two warpgroups take the tiles in turn, so one stores while the other multiplies: ping-pong.
  const auto multiply = [&] {
    for (const auto tile : schedule.tiles_in_turn()) {
      auto sum = accumulator(128, 128);
      ring.consume(steps, [&](auto lhs, auto rhs) { mma_async(sum, lhs, rhs); });
      copy(d.at(tile.row, tile.column), cast<bf16>(sum));
    }
  };
  roles(s, producer(load), consumers(2, multiply));
}

Tensor matmul(const Device& device, const TensorView& a, const TensorView& b) {
  Tensor d = device.allocate(a.dtype(), {a.extents()[0], b.extents()[1]});
  compile(device, matmul_kernel, a, b, d)(a, b, d);
  return d;
}

}  // namespace samples
