// Which thread moves which part of a buffer.
module;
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
  SharedTile<InStage> buffer;
};

/// `strategy.fill(job, mechanism)` starts a thread's share of the copies, with the block as its
/// team. Unless it `zeroes_overhang`, what lies out of range keeps the buffer's old contents.
template <class L, class Input, class InStage, class CM>
concept LoadingStrategy =
    TilingLayout<typename L::Layout> && CopyMechanism<CM> &&
    requires(const L& strategy, const BufferFill<Input, InStage>& job, CM& mechanism) {
      strategy.fill(job, mechanism);
      { L::zeroes_overhang } -> std::convertible_to<bool>;
    };

/// Through registers, so it converts, and takes any strides and any `VirtualTensor`.
template <TilingLayout Tiling>
struct SyncLoading {
  using Layout = Tiling;
  static constexpr bool zeroes_overhang = true;

  template <Scalar Input, Scalar InStage>
  static void fill(const BufferFill<Input, InStage>& job, DirectStores& /*mechanism*/) {
    constexpr int run = 16 / sizeof(InStage);
    const auto move = [&](const Pointer<InStage>& place, const Value<i32>& row,
                          const Value<i32>& column) {
      place.store(cast<InStage>(job.source.template load_or<run>(
          {job.outer + row, job.inner + column}, Line<Input, run>{Input{}})));
    };
    for_each_vector(job.buffer, move);
  }
};

/// Neighbouring threads take different rows, which also suits a source that is contiguous the
/// other way.
using SyncCyclicLoading = SyncLoading<ContiguousTiling>;

/// Walks the buffer row by row.
using SyncStridedLoading = SyncLoading<StridedTiling>;

}  // namespace cubist

namespace cubist {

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

template <Scalar Input, Scalar InStage, class CM>
void copy_whole(const BufferFill<Input, InStage>& job, CM& mechanism) {
  require_plain_copy(job);
  mechanism.copy(bit_cast<Input>(job.buffer),
                 job.source.at(job.outer, job.inner.assume_multiple_of(16 / sizeof(Input))));
}

}  // namespace cubist

export namespace cubist {

/// Each thread copies 16 bytes at a time, row by row.
struct AsyncCyclicLoading {
  using Layout = SwizzledTiling;
  static constexpr bool zeroes_overhang = true;

  template <Scalar Input, Scalar InStage>
  static void fill(const BufferFill<Input, InStage>& job, AsyncCopyGroups& mechanism) {
    copy_whole(job, mechanism);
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
    s.require(job.source.extent(1) * size_of(dtype_of<Input>) % 16 == 0,
              "bulk copies need rows of whole 16-byte runs, but these have {} elements",
              job.source.extent(1));
    const Value<i32> count = min(job.source.extent(1) - job.inner, job.buffer.columns());
    for (const auto slice : s.range(s.thread_index(), job.buffer.rows(), s.block_size())) {
      const Value<i32> row = job.outer + slice;
      const auto copy_row = [&] {
        mechanism.copy(job.buffer.pointer(slice, 0), job.source.unchecked().pointer(row, job.inner),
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
    const auto start = [&] { copy_whole(job, mechanism); };
    in_leader(start);
  }
};

}  // namespace cubist
