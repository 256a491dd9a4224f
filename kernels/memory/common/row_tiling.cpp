module;
#include <algorithm>
#include <bit>
#include <numeric>
#include <set>
#include <string>
#include <vector>

module cubist.kernels.memory;

import :row_tiling;
import :views;

namespace cubist::memory {
namespace {

void check_field(const char* field, int value, int least, int most, bool power_of_two = true) {
  const bool fits = value >= least && value <= most &&
                    (!power_of_two || std::has_single_bit(static_cast<u32>(value)));
  if (value != 0 && !fits) {
    reject("a tiling's ", field, " must be ", power_of_two ? "a power of two " : "", "from ", least,
           " to ", most, ", not ", value);
  }
}

}  // namespace

int full_width(const FormList& forms) {
  int width = 16;
  for (const TensorForm& form : forms) {
    width = std::min(width, 16 / size_of(form.dtype));
  }
  return width;
}

int aligned_width(const FormList& forms, int width) {
  for (const TensorForm& form : forms) {
    while (width > 1 && (width >= 2 * form.view().extent(-1) ||
                         !form.has_aligned_rows(width * size_of(form.dtype)))) {
      width /= 2;
    }
  }
  return width;
}

int power_of_two(i64 wanted, int least, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<u64>(std::clamp<i64>(wanted, least, most))));
}

void check_tiling(const Target& target, const MemoryTiling& tiling) {
  check_field("threads", tiling.threads, warp_size, Target::max_block_size);
  check_field("row_threads", tiling.row_threads, 1,
              tiling.threads != 0 ? tiling.threads : Target::max_block_size);
  check_field("vectors", tiling.vectors, 1, 32, false);
  check_field("batches", tiling.batches, 1, 32, false);
  check_field("cluster", tiling.cluster, 1,
              target.has(Feature::clusters) ? Target::max_cluster_size : 1);
}

std::vector<MemoryTiling> distinct_tilings(
    FunctionRef<std::vector<i64>(const MemoryTiling&)> choices_of,
    const std::vector<int>& clusters) {
  std::vector<MemoryTiling> tilings(1);
  std::set<std::vector<i64>> seen{choices_of({})};
  for (const int vectors : {0, 4, 2, 8}) {
    for (const int cluster : clusters) {
      for (const int threads : {256, 128, 512}) {
        const MemoryTiling tiling{.threads = threads, .vectors = vectors, .cluster = cluster};
        if (seen.insert(choices_of(tiling)).second) {
          tilings.push_back(tiling);
        }
      }
    }
  }
  return tilings;
}

void begin_kernel(Scope& s, const Size& blocks, int threads, int cluster) {
  s.grid(blocks * cluster, threads);
  s.set_cluster_size(cluster);
  s.release_next_kernel();
  s.wait_for_previous_kernel();
}

void require_same_extents(Scope& s, const std::vector<UntypedTensor>& tensors, int axes) {
  for (int axis = 0; axis < axes; ++axis) {
    const Size extent = tensors.front().extent(axis);
    for (auto other = tensors.begin() + 1; other != tensors.end(); ++other) {
      s.require(other->extent(axis) == extent,
                "the tensors must have the same extent {}, but one has {} and another {}", axis,
                extent, other->extent(axis));
    }
  }
}

void require_indexable(Scope& s, const Size& count, i64 typical) {
  if (typical < narrow_extent) {
    s.require(count < narrow_extent,
              "this program has 32-bit indices, for fewer than 2^30 rows or elements, but is given "
              "{}; make it from a call that has that many",
              count);
  }
}

Index position(const Value<i32>& number, int step, i64 extent) {
  if (extent < narrow_extent) {
    return number * step;
  }
  return cast<i64>(number) * step;
}

FastDivisor::Result divided(const Value<i32>& number, const Size& count) {
  if (const auto known = count.known()) {
    return {.quotient = number / *known, .remainder = number % *known};
  }
  return FastDivisor{max(count, 1)}.divide(number);
}

RowTiling RowTiling::along(const FormList& forms, int most_vector, bool in_order) {
  const TensorView lead = forms.front().view();
  const int aligned = aligned_width(forms, most_vector);
  // The two ends of an unaligned row move element by element, which a short one cannot afford.
  const int fewest_vectors = !in_order && aligned == 1 ? 4 : 16;
  const bool are_contiguous = std::ranges::all_of(forms, [](const TensorForm& form) {
    return form.view().stride(-1) == 1 && form.dtype != DType::boolean;
  });
  const int vector =
      are_contiguous && lead.extent(-1) >= fewest_vectors * most_vector ? most_vector : aligned;
  RowTiling tiling{.window = {.in_order = in_order, .vector = vector},
                   .is_aligned = aligned_width({forms.front()}, vector) == vector,
                   .length = lead.extent(-1)};
  for (int axis = 0; axis < lead.rank() - 1; ++axis) {
    tiling.typical_rows *= lead.extent(axis);
  }
  return tiling;
}

RowTiling RowTiling::along_or_down(const FormList& forms, bool in_order) {
  const TensorView lead = forms.front().view();
  RowTiling tiling = along(forms, full_width(forms), in_order);
  const bool rows_are_closer = lead.stride(-2) != 0 && lead.stride(-2) < lead.stride(-1);
  if (lead.extent(-2) > 1 && (rows_are_closer || lead.extent(-1) == 1)) {
    const int aligned = aligned_width({forms.front().transposed()}, std::min(full_width(forms), 8));
    tiling.window.column_major = true;
    const int promised = forms.front().dynamic_extents[lead.rank() - 2];
    tiling.window.vector = std::gcd(aligned, given_or(promised, lead.extent(-2) % aligned));
    tiling.is_aligned = true;
  }
  return tiling;
}

RowTiling RowTiling::spread(const TensorForm& lead, const MemoryTiling& tiling, int depth,
                            int most) const {
  const i64 wanted = ceil_div(vectors(), depth);
  if (window.column_major) {
    const int in_block = given_or(tiling.threads, std::max(256, tiling.row_threads));
    const int down = power_of_two(lead.view().extent(-2) / window.vector, 1, warp_size);
    return with_threads(in_block,
                        given_or(tiling.row_threads, power_of_two(wanted, 1, in_block / down)));
  }
  const int vector_bytes = window.vector * size_of(lead.dtype);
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

void RowTiling::end_past_last_row(const Value<i32>& row,
                                  const std::vector<UntypedTensor>& matrices) const {
  Scope& s = Scope::current();
  for (const UntypedTensor& x : matrices) {
    if (x.rank() == 2 && !x.extent(0).known() && typical_rows < narrow_extent) {
      s.if_((row < 0) | (row >= x.extent(0)), [&] { s.return_(); });
    }
  }
}

Size RowTiling::row_count(Scope& s, const std::vector<UntypedTensor>& tensors) const {
  const UntypedTensor& lead = tensors.front();
  require_same_extents(s, tensors, lead.rank() - 1);
  Size count = 1;
  for (int axis = 0; axis < lead.rank() - 1; ++axis) {
    count = count * lead.extent(axis);
  }
  require_indexable(s, count, typical_rows);
  return count;
}

}  // namespace cubist::memory
