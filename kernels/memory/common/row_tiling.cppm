// How the rows of a tensor are cut into the tiles of a kernel's blocks. A tiling comes from the
// forms, whose dynamic extents are typical ones; the counts that a launch needs are `Size`s.
module;
#include <vector>

module cubist.kernels.memory:row_tiling;

import cubist.operation;
import :tiling;

namespace cubist::memory {

using FormList = std::vector<TensorForm>;

/// Along a shorter axis, an index fits 32 bits even where it overhangs.
constexpr i64 narrow_extent = i64{1} << 30;

constexpr int sector_bytes = 32;

/// The elements in 16 bytes of the widest type.
int full_width(const FormList& forms);

/// Halves `width` until all rows of all forms start at multiples of that many elements.
int aligned_width(const FormList& forms, int width);

/// The least power of two that is `wanted` or more, kept between two others.
int power_of_two(i64 wanted, int least, int most);

/// A field of a tiling, unless it is left to the library.
inline int given_or(int given, i64 chosen) {
  return given != 0 ? given : static_cast<int>(chosen);
}

/// Throws an `InputError` for a field that is out of its range.
void check_tiling(const Target& target, const MemoryTiling& tiling);

/// The library's own choice, and then some counts of threads and vectors with each of `clusters`.
/// `choices_of` gives the numbers that a tiling comes to, and only the first with the same is kept.
std::vector<MemoryTiling> distinct_tilings(
    FunctionRef<std::vector<i64>(const MemoryTiling&)> choices_of,
    const std::vector<int>& clusters = {0});

/// Sets the launch, which may overlap the end of the stream's previous kernel (PDL).
void begin_kernel(Scope& s, const Size& blocks, int threads, int cluster = 1);

/// Refuses a launch at which the tensors differ in their first `axes` extents.
void require_same_extents(Scope& s, const std::vector<UntypedTensor>& tensors, int axes);

/// Refuses a launch with a `count` that is too large for the indices that `typical` has led to.
void require_indexable(Scope& s, const Size& count, i64 typical);

/// `number * step`, as an index along an axis whose typical length is `extent`.
Index position(const Value<i32>& number, int step, i64 extent);

/// A block's number as a quotient and a remainder. A `count` of 0 has no blocks.
FastDivisor::Result divided(const Value<i32>& number, const Size& count);

/// For tensors [..., length] that are worked on along their last axis.
struct RowTiling {
  WindowOptions window;
  bool is_aligned = true;  ///< whether every row starts at a multiple of the vector
  i64 typical_rows = 1;    ///< of the tensor
  i64 length = 0;
  int threads = 0;  ///< in a block
  int rows = 0;     ///< of a tile

  /// Vectors of up to `most_vector` elements along the rows. The first form counts most.
  static RowTiling along(const FormList& forms, int most_vector, bool in_order = false);

  /// The same, or down the columns if the first form's rows lie closer than its columns.
  static RowTiling along_or_down(const FormList& forms, bool in_order = false);

  /// Gives a row the threads that then have about `depth` vectors each, but at most `most`.
  [[nodiscard]] RowTiling spread(const TensorForm& lead, const MemoryTiling& tiling, int depth,
                                 int most) const;
  [[nodiscard]] RowTiling with_threads(int in_block, int across) const;

  [[nodiscard]] int vector_columns() const { return window.column_major ? 1 : window.vector; }

  /// The vectors that hold a row, and each thread's share of them.
  [[nodiscard]] i64 vectors() const;
  [[nodiscard]] i64 depth() const { return ceil_div(vectors(), window.threads_across); }

  /// The width of equal tiles in which no thread has more than `most_depth` vectors.
  [[nodiscard]] int columns(int most_depth) const;

  /// The rows of a launch's tensors, which it requires to agree on all axes but the first's last.
  [[nodiscard]] Size row_count(Scope& s, const std::vector<UntypedTensor>& tensors) const;

  /// Ends a thread whose one row is past a dynamic row count. The compiler then drops the mask of
  /// each access, as it does for a static count.
  void end_past_last_row(const Value<i32>& row, const std::vector<UntypedTensor>& matrices) const;

  [[nodiscard]] Index first_row(const Value<i32>& down) const {
    return position(down, rows, typical_rows);
  }

  /// The tile that is `down` tiles from the first row, and `across` from the first column.
  [[nodiscard]] RowWindow at(const UntypedTensor& x, const Value<i32>& down,
                             const Value<i32>& across, int width) const {
    return {x, first_row(down), position(across, width, length), rows, width, window};
  }
};

}  // namespace cubist::memory
