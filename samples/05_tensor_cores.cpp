// Lesson 5: the GEMM ladder, from a loop to tensor cores.
//
// Lessons 5 to 8 compute d = a * b, for a of M x K and b of K x N. Each rung takes away what the
// one before it spends its time on.
#include <string>

import cubist;
import samples.lesson;

using namespace cubist;

namespace {

// Rung 1: a thread for each element of d. Every multiply-add costs two loads from global memory.
void naive(Scope& s, In<bf16, 2> a, In<bf16, 2> b, Out<bf16, 2> d) {
  s.grid({ceil_div(d.extent(1), 16), ceil_div(d.extent(0), 16)}, 256);
  const auto row = s.block_index(1) * 16 + s.thread_index() / 16;
  const auto column = s.block_index(0) * 16 + s.thread_index() % 16;

  s.if_(d.contains({row, column}), [&] {
    Var<f32> sum = 0;
    for (const auto k : s.range(a.extent(1))) {
      sum = fma(cast<f32>(a(row, k)), cast<f32>(b(k, column)), sum);
    }
    d(row, column) = cast<bf16>(sum);
  });
}

// Rung 2: a block for each tile of d. An element that comes to shared memory is used 128 times, and
// tensor cores multiply. This is the tile level, where the whole block makes each call together.
void tiled_with_tensor_cores(Scope& s, In<bf16, 2> a, In<bf16, 2> b, Out<bf16, 2> d) {
  constexpr int side = 128;
  constexpr int depth = 64;
  s.grid({ceil_div(d.extent(1), side), ceil_div(d.extent(0), side)}, 256);
  const auto row = s.block_index(1) * side;
  const auto column = s.block_index(0) * side;

  // Shared tiles come swizzled, as in lesson 3. The accumulator is spread over the registers.
  const SharedTile lhs{s, "lhs", tile_of(a, side, depth)};
  const SharedTile rhs{s, "rhs", tile_of(b, depth, side)};
  auto sum = accumulator(side, side);

  // What overhangs a tensor reads as zero and is not written, so ragged edges need no code. Each
  // call ends before the next starts: the tensor cores idle during the copies.
  for (const auto step : s.range(ceil_div(a.extent(1), depth))) {
    copy(lhs, a.at(row, step * depth));
    copy(rhs, b.at(step * depth, column));
    mma(sum, lhs, rhs);  // wgmma on Hopper, and mma.sync elsewhere
  }
  copy(d.at(row, column), cast<bf16>(sum));
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 5: from a loop to tensor cores"};
  const samples::Ladder ladder{lesson};
  ladder.climb("rung 1, the naive loop", naive);
  ladder.climb("rung 2, tensor cores", tiled_with_tensor_cores);
  return lesson.status();
}
