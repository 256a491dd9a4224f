module;
#include <algorithm>
#include <numeric>
#include <vector>

module cubist.kernels.memory;

import :tiling;
import :views;

namespace cubist::memory {

void begin_kernel(Scope& s, i64 blocks, int threads, int cluster) {
  s.grid(blocks * cluster, threads);
  s.set_cluster_size(cluster);
  s.release_next_kernel();
  s.wait_for_previous_kernel();
}

Index position(const Value<i32>& number, int step, i64 extent, int start) {
  if (extent < narrow_extent) {
    return number * step + start;
  }
  return cast<i64>(number) * step + start;
}

RowTiling RowTiling::along(const Views& views, int most_vector, bool in_order) {
  const TensorView& lead = views.front();
  const int aligned = aligned_width(views, most_vector);
  // The two ends of an unaligned row move element by element, which a short one cannot afford.
  const int fewest_vectors = !in_order && aligned == 1 ? 4 : 16;
  const bool are_contiguous = std::ranges::all_of(views, [](const TensorView& view) {
    return view.stride(-1) == 1 && view.dtype() != DType::boolean;
  });
  const int vector =
      are_contiguous && lead.extent(-1) >= fewest_vectors * most_vector ? most_vector : aligned;
  RowTiling tiling{.window = {.in_order = in_order, .vector = vector},
                   .is_aligned = aligned_width({lead}, vector) == vector,
                   .length = lead.extent(-1)};
  for (int axis = 0; axis < lead.rank() - 1; ++axis) {
    tiling.row_count *= lead.extent(axis);
  }
  return tiling;
}

RowTiling RowTiling::along_or_down(const Views& views, bool in_order) {
  const TensorView& lead = views.front();
  RowTiling tiling = along(views, full_width(views), in_order);
  const bool rows_are_closer = lead.stride(-2) != 0 && lead.stride(-2) < lead.stride(-1);
  if (lead.extent(-2) > 1 && (rows_are_closer || lead.extent(-1) == 1)) {
    const int aligned = aligned_width({lead.transposed()}, std::min(full_width(views), 8));
    tiling.window.column_major = true;
    tiling.window.vector = static_cast<int>(std::gcd(aligned, lead.extent(-2)));
    tiling.is_aligned = true;
  }
  return tiling;
}

RowTiling RowTiling::spread(const Views& views, const MemoryTiling& tiling, int depth,
                            int most) const {
  const i64 wanted = ceil_div(vectors(), depth);
  if (window.column_major) {
    const int in_block = given_or(tiling.threads, std::max(256, tiling.row_threads));
    const int down = power_of_two(views.front().extent(-2) / window.vector, 1, warp_size);
    return with_threads(in_block,
                        given_or(tiling.row_threads, power_of_two(wanted, 1, in_block / down)));
  }
  const int vector_bytes = window.vector * size_of(views.front().dtype());
  const int fills_sectors = power_of_two(vectors(), 1, std::clamp(64 / vector_bytes, 4, 16));
  const int across = given_or(tiling.row_threads,
                              power_of_two(wanted, fills_sectors, given_or(tiling.threads, most)));
  // Blocks that move less than 4 KB cannot start as fast as memory serves them.
  return with_threads(
      given_or(tiling.threads, std::max(across, vectors() > 2 * across ? 128 : 256)), across);
}

RowTiling RowTiling::with_threads(int in_block, int across) const {
  RowTiling tiling = *this;
  tiling.threads = in_block;
  tiling.window.threads_across = across;
  tiling.rows = in_block / across * (window.column_major ? window.vector : 1);
  return tiling;
}

i64 RowTiling::vectors() const {
  const int width = vector_columns();
  if (is_aligned) {
    return std::max<i64>(ceil_div(length, width), 1);
  }
  return window.in_order ? ceil_div(length + width - 1, width) : length / width;
}

int RowTiling::columns(int most_depth) const {
  if (depth() <= most_depth) {
    return static_cast<int>(std::max<i64>(length, 1));
  }
  // A tile of unaligned rows that keeps their order starts with up to a vector of padding.
  const int padding = !is_aligned && window.in_order ? window.vector : 0;
  const int step = window.threads_across * vector_columns();
  const i64 tiles = ceil_div(length, std::max(most_depth * step - padding, 1));
  return static_cast<int>(ceil_div(ceil_div(length, tiles) + padding, step) * step - padding);
}

}  // namespace cubist::memory
