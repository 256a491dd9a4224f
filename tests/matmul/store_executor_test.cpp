#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

import cubist.reference;
import cubist.matmul_harness;

using namespace cubist;
using namespace cubist::testing;

namespace {

using Box = StoreBox<int>;
using Path = TMAStoreExecutor::Path;

constexpr TMAStoreExecutor executor_of(int cta_group, int mma_m, int mma_n, int stage_n,
                                       int swizzle_bytes, bool transposed = false) {
  return {.config = {.mma_m = mma_m,
                     .mma_n = mma_n,
                     .stage_n = stage_n,
                     .cta_group = cta_group,
                     .transpose_c = transposed},
          .swizzle = static_cast<SwizzleWidth>(swizzle_bytes)};
}

/// Of all warps, in order.
std::vector<Box> boxes(const TMAStoreExecutor& executor, int tile_m, int tile_n, int stage) {
  std::vector<Box> all;
  for (int warp = 0; warp < 4; ++warp) {
    const TMAStoreCoords<int> at{executor.config, tile_m, tile_n, 0, stage, warp};
    for (int number = 0; executor.issues(warp) && number < executor.box_count(); ++number) {
      all.push_back(executor.box(at, number));
    }
  }
  return all;
}

void check_example(const TMAStoreExecutor& executor, Path path, int inner, int outer,
                   const std::vector<Box>& found, const std::vector<Box>& expected) {
  CHECK(executor.validate() == nullptr);
  CHECK(executor.path() == path);
  CHECK(executor.box_inner() == inner);
  CHECK(executor.box_outer() == outer);
  CHECK(found == expected);
}

/// Each path in each swizzle, for every pair of `cta_group` and `mma_m`.
std::vector<TMAStoreExecutor> all_executors() {
  std::vector<TMAStoreExecutor> all;
  for (const int swizzle : {16, 32, 64, 128}) {
    for (const int cta_group : {1, 2}) {
      for (const int rows : {64, 128}) {
        all.push_back(executor_of(cta_group, rows * cta_group, 128, swizzle / 2, swizzle));
        all.push_back(executor_of(cta_group, rows * cta_group, 96, 16, swizzle, true));
      }
    }
  }
  return all;
}

/// Copies `x` to `out`, which is its transpose if the executor says so.
void store_tiles(Scope& s, const TMAStoreExecutor& executor, InMatrices<bf16> x,
                 OutMatrices<bf16> out) {
  const EpilogueConfig& config = executor.config;
  const TileSchedule schedule{s,
                              {.rows = x.extent(-2),
                               .columns = x.extent(-1),
                               .tile_rows = config.bm(),
                               .tile_columns = config.mma_n,
                               .batches = batch_count(x),
                               .cluster_rows = config.cta_group}};
  s.set_block_size(warpgroup_size);
  const TileStore<bf16> store{s, executor, out};
  const std::vector<Chunk> chunks = TileStore<bf16>::chunks_for(executor);
  for (const auto tile : schedule.tiles()) {
    for (int i = 0; i < std::ssize(chunks); ++i) {
      const auto source = matrix_of(x, tile.batch).at(tile.row, tile.column + chunks[i].first);
      store.put(tile, i, to_registers(source, config.bm(), chunks[i].count));
    }
  }
  store.drain();
}

constexpr TMAStoreExecutor split = executor_of(2, 128, 128, 32, 128, true);
static_assert(split.config.bm() == 64 && split.config.bn() == 64 && split.config.num_stages() == 2);
static_assert(split.config.is_lower_frag_required() && EpilogueConfig::fragment_size == 4);
static_assert(split.swizzle_width() == 64 && split.num_c_smem_tiles() == 1);
static_assert(split.c_smem_shape0() == 32 && split.stage_contiguous_size() == 128);
static_assert(split.cg1_tma_bm() == 32 && split.cg2_tma_bm() == 64 && split.tma_bm() == 64);
static_assert(!executor_of(1, 64, 16, 16, 32).config.is_lower_frag_required());
static_assert(executor_of(2, 256, 256, 32, 64).tma_bm() == 128);
static_assert(executor_of(1, 64, 16, 8, 16).swizzle_width() == 8);
static_assert(executor_of(1, 128, 100, 32, 64).validate() != nullptr);
static_assert(executor_of(1, 128, 128, 32, 128).validate() != nullptr);
static_assert(executor_of(2, 128, 96, 32, 64).validate() != nullptr);

}  // namespace

TEST_CASE("the executor's boxes are those of the worked examples") {
  auto e = executor_of(1, 128, 128, 32, 64);
  check_example(e, Path::plain, 32, 128, boxes(e, 2, 3, 1), {{0, 416, 256}});

  e = executor_of(2, 256, 256, 32, 64);
  check_example(e, Path::plain, 32, 128, boxes(e, 5, 1, 7), {{0, 480, 640}});
  CHECK(TMAStoreCoords<int>{e.config, 5, 1, 4, 7, 0}.coord_b == 4);

  e = executor_of(2, 128, 128, 32, 64);
  check_example(e, Path::plain, 32, 64, boxes(e, 3, 1, 1), {{0, 160, 192}, {2048, 224, 192}});

  e = executor_of(1, 128, 64, 32, 128, true);
  check_example(e, Path::transposed, 64, 32, boxes(e, 1, 2, 1), {{0, 128, 160}, {2048, 192, 160}});

  e = executor_of(1, 64, 16, 16, 32, true);
  check_example(e, Path::transposed, 16, 16, boxes(e, 2, 0, 0),
                {{0, 128, 0}, {256, 144, 0}, {512, 160, 0}, {768, 176, 0}});

  e = executor_of(2, 128, 128, 32, 128, true);
  check_example(e, Path::transposed_split, 64, 32, boxes(e, 3, 1, 1),
                {{0, 192, 160}, {2048, 192, 224}});

  e = executor_of(2, 128, 64, 32, 64, true);
  check_example(e, Path::transposed_split, 32, 32, boxes(e, 1, 0, 0),
                {{0, 64, 0}, {1024, 96, 0}, {2048, 64, 32}, {3072, 96, 32}});
}

TEST_CASE("each stage reads its staging tile once, and all stages cover the block's tile once") {
  for (const TMAStoreExecutor& executor : all_executors()) {
    const EpilogueConfig& config = executor.config;
    CAPTURE(config.cta_group, config.mma_m, config.transpose_c, executor.swizzle);
    REQUIRE(executor.validate() == nullptr);
    std::vector<int> written(config.bm() * config.mma_n);
    for (int stage = 0; stage < config.num_stages(); ++stage) {
      std::vector<int> read(executor.c_smem_shape0() * executor.stage_contiguous_size());
      for (const Box& box : boxes(executor, 0, 0, stage)) {
        for (int i = 0; i < executor.box_inner() * executor.box_outer(); ++i) {
          const int inner = box.inner + i % executor.box_inner();
          const int outer = box.outer + i / executor.box_inner();
          ++read.at(box.source_offset + i);
          ++written.at(config.transpose_c ? inner * config.mma_n + outer
                                          : outer * config.mma_n + inner);
        }
      }
      CHECK(std::ranges::count(read, 1) == std::ssize(read));
    }
    CHECK(std::ranges::count(written, 1) == std::ssize(written));
  }
}

TEST_CASE("every path stores its tiles in every swizzle, batched or not, and clips them") {
  const TMAStoreExecutor executor = GENERATE(from_range(all_executors()));
  const Extents extents = GENERATE(Extents{264, 200}, Extents{2, 136, 136});
  const EpilogueConfig& config = executor.config;
  CAPTURE(config.cta_group, config.mma_m, config.transpose_c, executor.swizzle, extents.size());
  const Device device = small_device();
  const Guarded x{device, reference::random_normal(DType::bf16, extents, 1)};
  const Guarded out = Guarded::poisoned(device, DType::bf16, extents,
                                        config.transpose_c ? Storage::columns : Storage::rows);
  const TensorView stored = config.transpose_c ? out.on_device().transposed() : out.on_device();
  device.load(expand(sm_90a, store_tiles, executor, x.on_device(), stored))(x.on_device(), stored);
  check_holds(out, x.values());
}
