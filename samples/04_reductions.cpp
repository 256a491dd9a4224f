// Lesson 4: reductions.
//
// A sum climbs the hardware one level at a time: a thread's variable, a warp's shuffles, a block's
// shared memory, and last the grid, whose blocks can wait for each other only by ending a kernel.
#include <functional>
#include <numeric>
#include <string>
#include <vector>

import cubist.reference;
import cubist;
import samples.lesson;

using namespace cubist;

namespace {

constexpr int threads = 256;
constexpr int warps = threads / warp_size;

// A helper is any C++ function. Every thread of the block calls this one, and gets the total.
Value<f32> block_sum(Scope& s, const Value<f32>& own) {
  const auto of_warps = s.shared<f32>("of_warps", warps);
  const auto of_warp = warp_sum(own);
  s.if_(s.lane() == 0, [&] { of_warps(s.warp()) = of_warp; });
  s.sync_block();
  return warp_sum(of_warps.load_or({s.lane()}, 0));
}

// Adds up every `step`th line of four elements from `first`. A line is one 16-byte load.
Value<f32> thread_sum(Scope& s, const In<f32>& x, const Value<i32>& first, const Size& step) {
  // A `Value` never changes, so what a staged loop adds to must be a `Var`.
  Var<f32> total = 0;
  for (const auto line : s.range(first, ceil_div(x.extent(0), 4), step)) {
    total += sum(x.load_or<4>({line * 4}, Line<f32, 4>{0.0F}));
  }
  return total;
}

// One program of two kernels, and of the scratch memory between them. With `atomic_add` one kernel
// would do, but the order of the additions, and so the rounding, would change from run to run.
void add_up(Scope& s, In<f32> x, Out<f32> total) {
  const Size blocks = s.sm_count() * 4;
  const auto of_blocks = s.workspace<f32>("of_blocks", blocks);

  s.kernel("each_block", [&] {
    s.grid(blocks, threads);
    const auto part = block_sum(s, thread_sum(s, x, s.global_index(), s.global_size()));
    s.if_(s.thread_index() == 0, [&] { of_blocks(s.block_index()) = part; });
  });

  s.kernel("all_blocks", [&] {
    s.grid(1, threads);
    const auto whole = block_sum(s, thread_sum(s, of_blocks, s.thread_index(), threads));
    s.if_(s.thread_index() == 0, [&] { total(0) = whole; });
  });
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 4: reductions"};

  // Small whole numbers add up exactly in any order.
  const Tensor host = reference::random_integers(DType::f32, {lesson.size(50'001, 1 << 26)}, 1);
  const std::vector<f64> values = reference::values_of(host);
  const f64 exact = std::accumulate(values.begin(), values.end(), 0.0);

  const Tensor x = lesson.device.upload(host);
  const Tensor total = lesson.output(DType::f32, {1});
  const Executable program = compile(lesson.device, add_up, shape(dynamic), shape(1));
  program(x, total);
  lesson.expect(lesson.device.download<f32>(total).front() == exact,
                "the sum of " + std::to_string(x.size()) + " elements");
  lesson.time(static_cast<f64>(x.size_bytes()), "TB/s",
              [&](Stream stream) { program.launch({.stream = stream}, x, total); });
  return lesson.status();
}
