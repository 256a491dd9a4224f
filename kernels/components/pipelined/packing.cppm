// A pass that gives TMA an operand that it could not load as it lies.
module;
#include <algorithm>
#include <bit>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

export module cubist.kernels.components:packing;

import cubist;
import :batches;

export namespace cubist {

namespace detail {

/// In elements.
inline Size packed_pitch(const Size& columns, int element_bytes) {
  const int unit = (columns.known().value_or(128) * element_bytes > 96 ? 128 : 32) / element_bytes;
  return ceil_div(max(columns, 1), unit) * unit;
}

}  // namespace detail

/// Adds to the program a kernel that copies `source` to the workspace, with contiguous rows that
/// start on lines of L2, or on sectors if they are short. Matrices that are all the same one are
/// copied once.
template <Scalar T>
InMatrices<T> packed(Scope& s, const std::string& name, const InMatrices<T>& source,
                     Here here = {}) {
  const CallSite site{here};
  constexpr int run = 16 / sizeof(T);
  constexpr int threads = 256;
  constexpr int rows_per_thread = 4;
  bool is_one_matrix = true;
  for (int axis = 0; axis < source.rank() - 2; ++axis) {
    is_one_matrix = is_one_matrix && (source.stride(axis).is(0) || source.extent(axis).is(1));
  }
  const Size batches = is_one_matrix ? min(batch_count(source), 1) : batch_count(source);
  const Size rows = source.extent(-2);
  const Size columns = source.extent(-1);
  const Size pitch = detail::packed_pitch(columns, sizeof(T));
  const InOut<T, 3> copies = s.workspace<T>(name, batches, rows, pitch);

  // A warp reads along whichever axis is contiguous, and always writes whole 32-byte sectors.
  const i64 runs = ceil_div(columns.known().value_or(run * warp_size), run);
  const auto lanes = static_cast<int>(std::bit_ceil<u64>(std::clamp<i64>(runs, 2, warp_size)));
  const int across = is_column_major(source) ? 2 : lanes;
  const int down = threads / across;
  const auto pack = [&] {
    s.grid({ceil_div(columns, across * run), ceil_div(rows, down * rows_per_thread), batches},
           threads);
    s.wait_for_previous_kernel();
    s.release_next_kernel();
    const Value<i32> batch = s.block_index(2);
    const In<T, 2> matrix = matrix_of(source, batch);
    const Value<i32> column = (s.block_index(0) * across + s.thread_index() % across) * run;
    const Value<i32> top = s.block_index(1) * (down * rows_per_thread) + s.thread_index() / across;
    for (int i = 0; i < rows_per_thread; ++i) {
      const Value<i32> row = top + i * down;
      copies.store_if({batch, row, column},
                      matrix.template load_or<run>({row, column}, Line<T, run>{T{}}));
    }
  };
  s.kernel("pack_" + name, pack);
  return copies.slice(2, 0, columns);
}

}  // namespace cubist
