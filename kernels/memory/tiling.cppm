// How the rows of a tensor are cut into the tiles of a kernel's blocks.
module;
#include <vector>

module cubist.kernels.memory:tiling;

import cubist.untyped;
import :job;
import :views;

namespace cubist::memory {

/// Sets the launch, which may overlap the end of the stream's previous kernel.
void begin_kernel(Scope& s, i64 blocks, int threads, int cluster = 1);

/// Along a shorter axis, an index fits 32 bits even where it overhangs.
constexpr i64 narrow_extent = i64{1} << 30;

/// `number * step + start`, as an index along an axis of `extent`.
Index position(const Value<i32>& number, int step, i64 extent, int start = 0);

/// For tensors [..., length] that are worked on along their last axis.
struct RowTiling {
  WindowOptions window;
  bool is_aligned = true;  ///< whether every row starts at a multiple of the vector
  i64 row_count = 1;
  i64 length = 0;
  int threads = 0;  ///< in a block
  int rows = 0;     ///< of a tile

  /// Vectors of up to `most_vector` elements along the rows. The first view's layout counts most.
  static RowTiling along(const Views& views, int most_vector, bool in_order = false);

  /// The same, or down the columns if the first view's rows lie closer than its columns.
  static RowTiling along_or_down(const Views& views, bool in_order = false);

  /// Gives a row the threads that then have about `depth` vectors each, but at most `most`.
  [[nodiscard]] RowTiling spread(const Views& views, const MemoryTiling& tiling, int depth,
                                 int most) const;
  [[nodiscard]] RowTiling with_threads(int in_block, int across) const;

  [[nodiscard]] int vector_columns() const { return window.column_major ? 1 : window.vector; }

  /// The vectors that hold a row, and each thread's share of them.
  [[nodiscard]] i64 vectors() const;
  [[nodiscard]] i64 depth() const { return ceil_div(vectors(), window.threads_across); }

  /// The width of equal tiles in which no thread has more than `most_depth` vectors.
  [[nodiscard]] int columns(int most_depth) const;

  [[nodiscard]] i64 tiles_down() const { return ceil_div(row_count, rows); }
  [[nodiscard]] Index first_row(const Value<i32>& down) const {
    return position(down, rows, row_count);
  }

  /// The tile that is `down` tiles from the first row, and `across` from the first column.
  [[nodiscard]] RowWindow at(const UntypedTensor& x, const Value<i32>& down,
                             const Value<i32>& across, int width) const {
    return {x, first_row(down), position(across, width, length), rows, width, window};
  }
};

}  // namespace cubist::memory
