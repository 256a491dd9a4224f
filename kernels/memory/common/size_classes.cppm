// Which extents an ordinary call leaves to each launch, and in which size classes.
module;
#include <vector>

module cubist.kernels.memory:size_classes;

import cubist.operation;
import :row_tiling;

namespace cubist::memory {

/// Row counts up to `fewest` share a class, and so do those from `most` on. Between them each
/// doubling has four. By default there is one class, for a kernel that is the same for all counts.
struct RowClasses {
  i64 fewest = 4096;
  i64 most = 4096;
};

/// More blocks than a GPU has SMs.
constexpr i64 many_blocks = 256;

/// Leaves the first `axes` extents of the forms to each launch. The first form is [..., length],
/// and its rows decide the class; 2^30 or more have one of their own, with 64-bit indices.
void make_rows_dynamic(const std::vector<TensorForm*>& forms, int axes, op::Range range,
                       RowClasses classes = {});

/// The same for all the rows of a reduction or a scan that has this `tiling`. Where vectors run
/// down the columns, their axis stays static if it `is_fixed`, and else stays whole vectors.
void make_tiled_rows_dynamic(const std::vector<TensorForm*>& forms, const RowTiling& tiling,
                             bool is_fixed, op::Range range, RowClasses classes = {});

/// A length that every schedule cuts into many full tiles.
constexpr i64 many_tiles = i64{1} << 24;

/// The same for their last extent, whose `typical` value the caller takes from its class. Whole
/// contiguous vectors have a class of their own.
void make_length_dynamic(const std::vector<TensorForm*>& forms, op::Range range,
                         i64 typical = many_tiles);

/// The same for every extent of forms that lie different ways in their last two axes.
void make_transpose_dynamic(const std::vector<TensorForm*>& forms, op::Range range);

}  // namespace cubist::memory
