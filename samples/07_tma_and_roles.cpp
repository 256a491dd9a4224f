// Lesson 7: the GEMM ladder, with TMA and warp roles.
//
// In rung 3 every warp computed addresses, and all met at a barrier in each step. On Hopper one
// thread can have TMA fetch a whole tile, and wgmma reads it where it lands. So one warp does
// nothing but load, the rest nothing but multiply, and a ring of buffers lets the first run ahead.
#include <cstdio>
#include <string>

import cubist;
import cubist.inspect;
import samples.gemm;
import samples.lesson;

using namespace cubist;

namespace {

// Rung 4. `TmaIn` refuses a tensor that TMA cannot move, where `In` would take a slower way.
void with_roles(Scope& s, TmaIn<bf16> a, TmaIn<bf16> b, Out<bf16, 2> d) {
  s.grid({ceil_div(d.extent(0), 128), ceil_div(d.extent(1), 256)});
  const auto row = s.block_index(0) * 128;
  const auto column = s.block_index(1) * 256;
  const Size steps = ceil_div(a.extent(1), 64);

  // Four slots, each with a `full` and an `empty` mbarrier. The ring counts their arrivals, bytes
  // and phases from the way that it is used below.
  const Ring ring{s, 4, tile_of(a, 128, 64), tile_of(b, 64, 256)};

  const auto load = [&] {
    for (const auto step : s.range(steps)) {
      ring.load(a.at(row, step * 64), b.at(step * 64, column));  // waits only for an empty slot
    }
  };

  // A product stays in flight while the next slot is awaited, and then its own slot is released.
  const auto multiply = [&](Value<i32> half) {
    auto sum = accumulator(64, 256);
    ring.consume(steps, [&](auto lhs, auto rhs) { mma_async(sum, lhs.rows(half * 64, 64), rhs); });

    // As in rung 3, the limit on rows makes the threads store.
    copy(d.at(row + half * 64, column).rows_below(d.extent(0)), cast<bf16>(sum));
  };

  // The producer gives most of its registers to the consumers, whose sums take 128 each.
  roles(s, producer(load), consumers(2, multiply));
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 7: TMA and warp roles", sm_90a};
  const samples::Ladder ladder{lesson};
  ladder.climb("rung 4, TMA and roles", with_roles);

  // Rung 5 is gemm_kernel.cppm, which makes three changes. A block stays for tile after tile, so
  // its producer runs on while a tile is stored. Two blocks share each load of b. And TMA stores.
  ladder.climb("rung 5, persistent clusters", samples::gemm);

  // What rung 4 takes of an SM. This needs the compiler, but no GPU.
  const TensorSpec square = shape(4096, 4096);
  const Program program = expand({{.target = sm_90a, .name = "with_roles"}}, with_roles, square,
                                 square.column_major(), square);
  const Inspection inspection = inspect(program);
  std::printf("\n%s", describe(inspection).c_str());
  lesson.expect(inspection.warnings.empty(), "no spills, and the wgmma instructions overlap");
  return lesson.status();
}
