// Which thread moves which part of a buffer.
module;
#include <algorithm>
#include <concepts>
#include <vector>

export module cubist.kernels.components:loading_strategies;

import cubist;
import :batches;
import :copy_mechanisms;
import :stage;

export namespace cubist {

/// One buffer to fill. `source` has the buffer's axes, and the buffer may overhang it.
template <Scalar Input, Scalar InStage>
struct BufferFill {
  In<Input, 2> source;
  Value<i32> outer;  ///< where the buffer starts in the source
  Value<i32> inner;
  StageBuffer<InStage> buffer;
};

/// `L::fill(job, mechanism)` starts a thread's share of the copies. Unless it `zeroes_overhang`,
/// what lies out of range keeps the buffer's old contents.
template <class L, class Input, class InStage, class CM>
concept LoadingStrategy = TilingLayout<typename L::Layout> && CopyMechanism<CM> &&
                          requires(const BufferFill<Input, InStage>& job, CM& mechanism) {
                            L::fill(job, mechanism);
                            { L::zeroes_overhang } -> std::convertible_to<bool>;
                          };

/// Deals a buffer's runs of 16 bytes to the block's threads: `down` neighbours take rows one below
/// the other, and the next ones the next run. `visit(outer, inner, further)` is for the run that is
/// `further` rows below (outer, inner).
void for_each_run(int outer, int inner, int run, int down,
                  FunctionRef<void(const Value<i32>&, const Value<i32>&, int)> visit);

/// Through registers, so it converts, and takes any strides and any `VirtualTensor`.
template <TilingLayout Tiling, int Down>
struct SyncLoading {
  using Layout = Tiling;
  static constexpr bool zeroes_overhang = true;

  template <Scalar Input, Scalar InStage>
  static void fill(const BufferFill<Input, InStage>& job, DirectStores& /*mechanism*/) {
    constexpr int run = StageBuffer<InStage>::run;
    const auto move = [&](const Value<i32>& outer, const Value<i32>& inner, int further) {
      const auto line = job.source.template load_or<run>(
          {job.outer + outer + further, job.inner + inner}, Line<Input, run>{Input{}});
      job.buffer.at(outer, inner, further).store(cast<InStage>(line));
    };
    for_each_run(job.buffer.outer(), job.buffer.inner(), run, Down, move);
  }
};

/// Walks the buffer in the order of its memory. Neighbouring threads take different rows, which
/// also suits a source that is contiguous the other way.
using SyncCyclicLoading = SyncLoading<ContiguousTiling, 8>;

/// Walks the buffer row by row.
using SyncStridedLoading = SyncLoading<StridedTiling, 1>;

/// Refuses a source that asynchronous copies cannot move as it is.
template <Scalar Input, Scalar InStage>
void require_plain_copy(const BufferFill<Input, InStage>& job) {
  static_assert(
      std::same_as<Input, InStage> || (std::same_as<Input, f32> && std::same_as<InStage, tf32>),
      "an asynchronous copy does not convert: use a synchronous strategy");
  if (!has_aligned_rows(job.source)) {
    refuse(
        "an asynchronous strategy needs memory whose rows, along the stage's contiguous axis, are "
        "known to start at multiples of 16 bytes; use a synchronous one");
  }
}

/// Each thread copies 16 bytes at a time, row by row.
struct AsyncCyclicLoading {
  using Layout = SwizzledTiling;
  static constexpr bool zeroes_overhang = true;

  template <Scalar Input, Scalar InStage>
  static void fill(const BufferFill<Input, InStage>& job, AsyncCopyGroups& mechanism) {
    constexpr int run = StageBuffer<InStage>::run;
    require_plain_copy(job);
    const auto start = [&](const Value<i32>& outer, const Value<i32>& inner, int further) {
      const Value<i32> row = job.outer + outer + further;
      const Value<i32> column = job.inner + inner;
      const Size width = job.source.extent(1);
      const Value<i32> count =
          width.is_multiple_of(run) ? Value<i32>{run} : min(width - column, run);
      const Value<i32> valid = select(job.source.contains({row, column}), count, 0);
      mechanism.copy(job.buffer.at(outer, inner, further),
                     job.source.unchecked().pointer(row, column), cast<u32>(valid * sizeof(Input)));
    };
    for_each_run(job.buffer.outer(), job.buffer.inner(), run, 1, start);
  }
};

/// One copy for each row of the buffer, as long as the source allows.
struct AsyncSliceLoading {
  using Layout = StridedTiling;
  static constexpr bool zeroes_overhang = false;

  template <Scalar Input, Scalar InStage>
  static void fill(const BufferFill<Input, InStage>& job, BulkCopies& mechanism) {
    Scope& s = Scope::current();
    require_plain_copy(job);
    s.require(job.source.extent(1) % StageBuffer<InStage>::run == 0,
              "bulk copies need rows of whole 16-byte runs, but these have {} elements",
              job.source.extent(1));
    const Value<i32> count = min(job.source.extent(1) - job.inner, job.buffer.inner());
    for (const auto slice : s.range(s.thread_index(), job.buffer.outer(), s.block_size())) {
      const Value<i32> row = job.outer + slice;
      const auto copy_row = [&] {
        mechanism.copy(job.buffer.at(slice, 0), job.source.unchecked().pointer(row, job.inner),
                       cast<u32>(count * sizeof(Input)));
      };
      s.if_(job.source.contains({row, job.inner}), copy_row);
    }
  }
};

/// One thread copies a box for each slab.
struct TmaLoading {
  using Layout = SwizzledTiling;
  static constexpr bool zeroes_overhang = true;

  template <Scalar Input, Scalar InStage>
  static void fill(const BufferFill<Input, InStage>& job, TensorCopies& mechanism) {
    Scope& s = Scope::current();
    require_plain_copy(job);
    const TileFormat format{
        .type = dtype_of<InStage>, .rows = job.buffer.outer(), .columns = job.buffer.inner()};
    const TensorMap map{
        job.source, {format.rows, format.slab_width()}, {.swizzle = format.swizzle()}};
    const auto start_copy = [&] {
      for (int first = 0; first < format.columns; first += format.slab_width()) {
        mechanism.copy(job.buffer.at(0, first), map, job.outer, job.inner + first);
      }
    };
    s.if_(s.thread_index() == 0, start_copy);
  }
};

}  // namespace cubist
