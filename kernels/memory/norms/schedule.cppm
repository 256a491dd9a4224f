// Where softmax and the norms keep a row, and how many threads and blocks share it.
module cubist.kernels.memory:norm_schedule;

import cubist.operation;
import :row_tiling;
import :rowwise;
import :tiling;

namespace cubist::memory {

/// What CUDA reserves of a block's shared memory, and the reductions' partial results.
constexpr int shared_overhead = 1536;

struct NormSchedule {
  RowTiling tiling;
  int cluster = 1;
  int part = 0;          ///< the columns that one block holds
  int batch = 0;         ///< of those, that it normalises at a time
  i64 shared_bytes = 0;  ///< that hold the part, unless registers do

  static NormSchedule of(const Target& target, const library::rowwise::Forms& forms, bool is_affine,
                         const MemoryTiling& given);

  /// Whether a row has more parts than a cluster has blocks.
  [[nodiscard]] bool splits_rows() const { return i64{part} * cluster < tiling.length; }
};

}  // namespace cubist::memory
