module;
#include <algorithm>
#include <vector>

module cubist.kernels.memory;

import :norm_schedule;
import :row_tiling;
import :size_classes;

namespace cubist::memory {
namespace {

using library::rowwise::Forms;

constexpr int usual_threads = 256;

RowTiling vectors_of(const Forms& forms) {
  FormList all = forms.outputs;
  all.insert(all.end(), forms.inputs.begin(), forms.inputs.end());
  return RowTiling::along(all, full_width(all));
}

/// The vectors of a row that a thread keeps in registers.
int usual_depth(const Forms& forms, const RowTiling& vectors) {
  return vectors.window.vector * size_of(forms.inputs.front().dtype) >= 8 ? 4 : 16;
}

bool fits_registers(const Forms& forms) {
  const RowTiling vectors = vectors_of(forms);
  return vectors.vectors() <= i64{usual_threads} * usual_depth(forms, vectors);
}

/// Short batches leave few registers to a weight and a bias, but each has its own unaligned ends.
int batch_in_registers(const RowTiling& tiling, bool is_affine) {
  const int across = tiling.window.threads_across;
  if (!is_affine || (!tiling.is_aligned && across < 8)) {
    return static_cast<int>(tiling.length);
  }
  return (tiling.is_aligned ? 1 : 2) * across * tiling.window.vector;
}

/// The shared memory for a row, in each of so many blocks on an SM.
int shared_room(const Target& target, int blocks) {
  return target.shared_bytes / blocks - shared_overhead;
}

/// The blocks that keep a row in shared memory: one if two such fit on an SM, and else a cluster of
/// blocks that fit three. A few rows are spread further, to occupy more SMs.
int sharing_blocks(const Target& target, i64 rows, i64 row_bytes) {
  constexpr int least_share = 8192;
  const i64 to_fit =
      row_bytes <= shared_room(target, 2) ? 1 : ceil_div(row_bytes, shared_room(target, 3));
  const i64 to_occupy = std::min(target.sm_count / rows, row_bytes / least_share);
  return power_of_two(std::max(to_fit, to_occupy), 1,
                      target.has(Feature::clusters) ? Target::max_cluster_size : 1);
}

}  // namespace

NormSchedule NormSchedule::of(const Target& target, const Forms& forms, bool is_affine,
                              const MemoryTiling& given) {
  const RowTiling vectors = vectors_of(forms);
  const int vector = vectors.window.vector;
  int vector_bytes = 0;
  for (const TensorForm& input : forms.inputs) {
    vector_bytes += vector * size_of(input.dtype);
  }
  const int depth = given_or(given.vectors, usual_depth(forms, vectors));
  const auto share_of = [&](int blocks) {
    return static_cast<int>(blocks == 1 ? vectors.length
                                        : ceil_div(vectors.length, blocks * vector) * vector);
  };

  const RowTiling in_registers = vectors.spread(forms.inputs.front(), given, depth, usual_threads);
  int cluster = in_registers.window.threads_across >= warp_size ? given_or(given.cluster, 1) : 1;
  if (in_registers.depth() <= i64{depth} * cluster) {
    return {in_registers, cluster, share_of(cluster), batch_in_registers(in_registers, is_affine)};
  }

  const i64 row_bytes = vectors.vectors() * vector_bytes;
  cluster = given_or(given.cluster, sharing_blocks(target, vectors.typical_rows, row_bytes));
  int threads = given_or(given.threads, row_bytes / cluster > 32768 ? 512 : 256);
  const int batch = given_or(given.vectors, depth / 2) * threads * vector;
  const i64 batches = ceil_div(share_of(cluster), batch);
  const i64 bytes = ceil_div(share_of(cluster), threads * vector) * threads * vector_bytes;
  if (vector_bytes >= 4 && bytes <= shared_room(target, 2) &&
      batches <= given_or(given.batches, given.vectors != 0 ? 1 : batches)) {
    return {vectors.with_threads(threads, threads), cluster, share_of(cluster), batch, bytes};
  }

  // Parts are short, so that L2 still has one when it is read again.
  threads = given_or(given.threads, usual_threads);
  const RowTiling in_parts = vectors.with_threads(threads, threads);
  return {in_parts, 1, in_parts.columns(depth), batch_in_registers(in_parts, is_affine)};
}

}  // namespace cubist::memory

namespace cubist::library {

/// Only a row that is kept in shared memory is spread further when there are few.
void rowwise::make_dynamic(const Forms& forms, const std::vector<TensorForm*>& all,
                           op::Range range) {
  constexpr memory::RowClasses of_long_rows{.fewest = 16, .most = memory::many_blocks};
  memory::make_rows_dynamic(all, all.front()->extents.size() - 1, range,
                            memory::fits_registers(forms) ? memory::RowClasses{} : of_long_rows);
}

std::vector<MemoryTiling> rowwise::candidates(const Target& target, const Forms& forms) {
  const auto choices = [&](const MemoryTiling& tiling) {
    const auto schedule = memory::NormSchedule::of(target, forms, false, tiling);
    return std::vector<i64>{schedule.tiling.threads, schedule.tiling.rows, schedule.cluster,
                            schedule.part, schedule.batch};
  };
  const bool may_share_rows = target.has(Feature::clusters) && !memory::fits_registers(forms);
  return memory::distinct_tilings(choices,
                                  may_share_rows ? std::vector{0, 1, 2, 4, 8} : std::vector{0});
}

}  // namespace cubist::library
