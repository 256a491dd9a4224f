// Lesson 8: the GEMM ladder, with the TMA store executor.
//
// Tensor cores idle while their warps store a tile. So `copy` only writes it to shared memory, a
// stage of columns at a time, into two buffers in turn, and an executor has TMA drain them: the
// last under the next tile's products. `copy` does that warp by warp. Here we give a whole
// warpgroup an executor of our own, which sends each buffer in one large box, as the library's
// `matmul` does.
#include <iterator>
#include <string>
#include <vector>

import cubist;
import cubist.kernels.components;
import samples.lesson;

using namespace cubist;

namespace {

// The executor is a constexpr value that says which boxes make up a warpgroup's 64 x 256 sums.
constexpr TMAStoreExecutor executor{.config = {.mma_m = 64, .mma_n = 256, .stage_n = 64},
                                    .element_bytes = sizeof(bf16),
                                    .swizzle = SwizzleWidth::b128};
static_assert(executor.validate() == nullptr && executor.config.num_stages() == 4);

// So its geometry can be checked with no kernel. Stage 3 of tile (2, 1) goes to (128, 448).
constexpr StoreBox<int> example = executor.box<int>({executor.config, 2, 1, 0, 3, 0}, 0);
static_assert(example.outer == 2 * 64 && example.inner == 256 + 3 * 64);

// Rung 6: rung 5, but for the end of `multiply`.
void with_store_executor(Scope& s, TmaIn<bf16> a, TmaIn<bf16> b, TmaOut<bf16> d) {
  const TileSchedule schedule{s,
                              {.rows = d.extent(0),
                               .columns = d.extent(1),
                               .tile_rows = 128,
                               .tile_columns = 256,
                               .cluster_rows = 2}};
  const Ring ring{s, 4, tile_of(a, 128, 64), tile_of(b, 64, 256).multicast()};
  const Size steps = ceil_div(a.extent(1), 64);
  s.wait_for_previous_kernel();

  const auto load = [&] {
    for (const auto tile : schedule.tiles()) {
      for (const auto step : s.range(steps)) {
        ring.load(a.at(tile.row, step * 64), b.at(step * 64, tile.column));
      }
    }
  };

  const auto multiply = [&](Value<i32> half) {
    // It owns the staging buffers, and the fences and waits that guard them.
    const TileStore<bf16> store{s, executor, d};
    const std::vector<Chunk> chunks = TileStore<bf16>::chunks_for(executor);

    for (const auto tile : schedule.tiles()) {
      auto sum = accumulator(64, 256);
      ring.consume(steps,
                   [&](auto lhs, auto rhs) { mma_async(sum, lhs.rows(half * 64, 64), rhs); });

      const TilePosition corner{.batch = 0, .row = tile.row + half * 64, .column = tile.column};
      for (int i = 0; i < std::ssize(chunks); ++i) {
        store.put(corner, i, cast<bf16>(sum.read().columns(chunks[i].first, chunks[i].count)));
      }
    }
    store.drain();  // shared memory must outlast the stores that read it
  };

  roles(s, producer(load), consumers(2, multiply));
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 8: the TMA store executor", sm_90a};
  samples::Ladder{lesson}.climb("rung 6, the store executor", with_store_executor);
  return lesson.status();
}
