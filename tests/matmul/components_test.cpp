// The buffered matmul's parts, and parts of a user's own in their places.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

import cubist.matmul_harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

using Half = Precision<f16, f32>;

struct HalfInSingleOut {
  using Input = f16;
  using Stage = f16;
  using Accumulator = f32;
  using Output = f32;
};

struct FixedStage {
  [[nodiscard]] static MatmulShape tile_shape() { return {.m = 16, .n = 32, .k = 16}; }
  [[nodiscard]] static MatmulShape tile_count() { return {.m = 4, .n = 1, .k = 2}; }
  [[nodiscard]] static Major major(InputIdent ident) {
    return ident == InputIdent::lhs ? Major::k : Major::mn;
  }
};

struct NarrowSlabs {
  template <Scalar T>
  static constexpr TileSpec<T> of(const TileSpec<T>& spec) {
    return spec.swizzled(SwizzleWidth::b32);
  }
};

/// cp.async that completes on an mbarrier.
class BarrierCopies {
 public:
  explicit BarrierCopies(Scope& s) : landed_(s.mbarrier("landed", s.block_size())) {}

  void commit() { landed_.arrive_after_copies(); }
  void release() {}
  void wait() {
    landed_.wait(parity_);
    parity_ ^= 1;
  }

 private:
  MBarrier landed_;
  Var<u32> parity_{0U};
};

/// Each thread takes whole rows, in pairs of elements, and leaves out what is out of range.
struct RowPerThread {
  using Layout = NarrowSlabs;
  static constexpr bool zeroes_overhang = false;

  static void fill(const BufferFill<f16, f16>& job, BarrierCopies& /*mechanism*/) {
    Scope& s = Scope::current();
    for (const auto row : s.range(s.thread_index(), job.buffer.rows(), s.block_size())) {
      for (const auto column : s.range(0, job.buffer.columns(), 2)) {
        const Value<i32> outer = job.outer + row;
        const Value<i32> inner = job.inner + column;
        s.if_(job.source.contains({outer, inner}), [&] {
          copy_async(job.buffer.pointer(row, column), job.source.pointer(outer, inner), 4);
        });
      }
    }
  }
};

/// A persistent grid.
struct ManyTilesPerBlock {
  TileSchedule schedule;

  ManyTilesPerBlock(Scope& s, const TileGrid& grid) : schedule(s, grid) {}

  void for_each_tile(FunctionRef<void(const TilePosition&)> body) const {
    for (const auto tile : schedule.tiles()) {
      body(tile);
      Scope::current().sync_block();
    }
  }
};

static_assert(MatmulPrecision<HalfInSingleOut> && !MatmulPrecision<FixedStage>);
static_assert(StageConfig<FixedStage> && TilingLayout<NarrowSlabs> && CopyMechanism<BarrierCopies>);
static_assert(LoadingStrategy<RowPerThread, f16, f16, BarrierCopies>);
static_assert(!LoadingStrategy<TmaLoading, f16, f16, AsyncCopyGroups>);

template <class Kernel>
void check_product(const Kernel& kernel, i64 k, Storage b_storage, const Target& target) {
  const Device device = small_device();
  const Guarded a = guarded_integers(device, DType::f16, {136, k}, 1);
  const Guarded b = guarded_integers(device, DType::f16, {k, 88}, 2, b_storage);
  const Guarded out = Guarded::poisoned(device, DType::f32, {136, 88});
  device.load(expand(target, kernel, a.on_device(), b.on_device(), out.on_device()))(
      a.on_device(), b.on_device(), out.on_device());
  check_holds(out, exact_product(a, b));
}

template <class CM, class L>
void check_strategy(const Target& target) {
  // None, one k-tile, one and a bit, an odd number, and a tail in the first and the second buffer.
  const i64 k = GENERATE(0, 32, 40, 96, 136, 168);
  const Major major = GENERATE(Major::k, Major::mn);
  CAPTURE(k, major);
  const Stage stage{.tile = {32, 32, 32}, .warp_rows = 2, .warp_columns = 2, .rhs_major = major};
  const auto kernel = [&](Scope& s, In<f16, 2> a, In<f16, 2> b, Out<f32, 2> out) {
    buffered_matmul<Half, DoubleBuffered<Half, Stage, CM, L>>(s, stage, {a, b, out});
  };
  check_product(kernel, k, major == Major::k ? Storage::columns : Storage::rows, target);
}

}  // namespace

TEST_CASE("the synchronous cyclic strategy is exact for any K") {
  check_strategy<DirectStores, SyncCyclicLoading>(sm_80);
}

TEST_CASE("the synchronous strided strategy is exact for any K") {
  check_strategy<DirectStores, SyncStridedLoading>(sm_80);
}

TEST_CASE("the cp.async strategy is exact for any K") {
  check_strategy<AsyncCopyGroups, AsyncCyclicLoading>(sm_80);
}

TEST_CASE("the bulk-copy strategy is exact for any K") {
  check_strategy<BulkCopies, AsyncSliceLoading>(sm_90a);
}

TEST_CASE("the TMA strategy is exact for any K") {
  check_strategy<TensorCopies, TmaLoading>(sm_90a);
}

TEST_CASE(
    "a user's own precision, stage, layout, mechanism, strategy and batch level make a matmul") {
  using MP = HalfInSingleOut;
  const auto kernel = [](Scope& s, In<f16, 2> a, In<f16, 2> b, Out<f32, 2> out) {
    using Global = DoubleBuffered<MP, FixedStage, BarrierCopies, RowPerThread>;
    buffered_matmul<MP, Global, ManyTilesPerBlock>(s, FixedStage{}, {a, b, out});
  };
  check_product(kernel, GENERATE(32, 42), Storage::rows, sm_80);
}

TEST_CASE("a loader stages a virtual tensor, advances along K and clears one buffer alone") {
  constexpr Stage stage{.tile = {16, 16, 8}, .warp_rows = 3, .warp_columns = 1};
  const auto kernel = [&](Scope& s, Out<f32, 3> staged) {
    s.grid(1, warp_size);
    const VirtualTensor<f32, 2> numbered{
        "numbered", {50, 100}, [](auto row, auto k) { return cast<f32>(row * 100 + k); }};
    AsyncBufferLoader<Precision<f32>, Stage, DirectStores, SyncStridedLoading> loader{
        numbered, 5, 4, Quantization{0.5F}, InputIdent::lhs, stage};
    DirectStores mechanism{s};
    loader.advance_view(16);
    loader.fill_stage(mechanism, BufferId::a);
    loader.fill_stage(mechanism, BufferId::b);
    s.sync_block();
    loader.clear_stage(BufferId::a);
    s.sync_block();
    for (const BufferId id : {BufferId::a, BufferId::b}) {
      const BufferReader<f32> reader = loader.reader(id);
      for (const auto i : s.range(s.lane(), 48 * 8, warp_size)) {
        staged(static_cast<int>(id), i / 8, i % 8) =
            reader.pointer(i / 8, i % 8).load() * *reader.scale;
      }
    }
  };
  const Device device = test_device();
  const Tensor staged = device.allocate(DType::f32, {2, 48, 8});
  device.load(expand(sm_80, kernel))(staged);

  std::vector<f32> expected(2 * 48 * 8);
  for (int i = 0; i < 45 * 8; ++i) {
    const int row = 5 + i / 8;
    expected[48 * 8 + i] = 0.5F * static_cast<f32>(row * 100 + 28 + i % 8);
  }
  CHECK(device.download<f32>(staged) == expected);
}

TEST_CASE("an asynchronous strategy refuses rows that it cannot prove aligned") {
  const auto kernel = [](Scope& s, In<f16, 2> a, In<f16, 2> b, Out<f32, 2> out) {
    using Global = DoubleBuffered<Half, Stage, AsyncCopyGroups, AsyncCyclicLoading>;
    buffered_matmul<Half, Global>(s, Stage{}, {a, b, out});
  };
  CHECK_THROWS_WITH(expand(sm_80, kernel), ContainsSubstring("use a synchronous one"));
}
