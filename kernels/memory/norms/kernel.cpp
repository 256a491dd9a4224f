// Softmax and the norms, in one pass over memory. A row that fits a block's registers, or the
// shared memory of a block or a cluster, is read once; a cluster's blocks merge their statistics
// through DSMEM. A longer row is a split reduction: some blocks publish the statistics of its
// parts, and later ones read each part again from L2.
module;
#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.memory;

import :norm_schedule;
import :partials;
import :row_tiling;
import :statistics;

namespace cubist::memory {
namespace {

using library::rowwise::Tensors;

std::vector<UntypedTensor> matrices_of(const Tensors& tensors) {
  std::vector<UntypedTensor> all = tensors.outputs;
  for (const UntypedTensor& input : tensors.inputs) {
    all.push_back(input);
  }
  return all;
}

Floats combined(const Normaliser& norm, const Tensors& tensors, const RowWindow& window,
                const std::vector<Floats>& inputs) {
  if (!tensors.combine) {
    return inputs.front();
  }
  return select(window.has_column(), tensors.combine(inputs), static_cast<f32>(norm.padding()));
}

RowPart::Batch load_in_registers(const Normaliser& norm, const Tensors& tensors,
                                 const RowWindow& window) {
  std::vector<Floats> inputs;
  inputs.reserve(tensors.inputs.size());
  for (const UntypedTensor& input : tensors.inputs) {
    inputs.push_back(window.load(input, norm.padding()).as<f32>());
  }
  return {window, [values = combined(norm, tensors, window, inputs)] { return values; }};
}

RowPart::Batch load_in_shared(const Normaliser& norm, const Tensors& tensors,
                              const RowWindow& window) {
  std::vector<BufferedTile<UntypedTile>> buffers;
  buffers.reserve(tensors.inputs.size());
  for (const UntypedTensor& input : tensors.inputs) {
    buffers.push_back(window.buffer(input, norm.padding()));
  }
  const auto read = [&norm, &tensors, window, buffers] {
    std::vector<Floats> inputs;
    inputs.reserve(buffers.size());
    for (const BufferedTile<UntypedTile>& buffer : buffers) {
      inputs.push_back(buffer.read().as<f32>());
    }
    return combined(norm, tensors, window, inputs);
  };
  return {window, read};
}

/// The part that is `across` parts from the start of its rows.
RowPart load_part(const Normaliser& norm, const NormSchedule& schedule, const Tensors& tensors,
                  const Value<i32>& down, const Value<i32>& across) {
  const RowTiling& tiling = schedule.tiling;
  if (tiling.rows == 1) {
    tiling.end_past_last_row(down, matrices_of(tensors));
  }
  const Value<i32> start = across * schedule.part;
  RowPart part{.count =
                   cast<f32>(clamp(static_cast<int>(tiling.length) - start, 0, schedule.part))};
  for (int first = 0; first < schedule.part; first += schedule.batch) {
    const RowWindow window{tensors.outputs.front(),
                           tiling.first_row(down),
                           start + first,
                           tiling.rows,
                           std::min(schedule.batch, schedule.part - first),
                           tiling.window};
    part.batches.push_back(
        (schedule.shared_bytes == 0 ? load_in_registers : load_in_shared)(norm, tensors, window));
  }
  return part;
}

void store_part(const Normaliser& norm, const Tensors& tensors, const RowPart& part,
                const Partial& statistics) {
  const auto& [weight, bias, eps] = tensors.affine;
  for (const auto& [window, read] : part.batches) {
    const auto load = [&](const UntypedTensor& row) { return window.load(row).as<f32>(); };
    const Floats x = read();
    Floats y = norm.normalised(x, statistics);
    if (weight && bias) {
      const Floats factors = load(*weight);
      y = fma(y, factors, load(*bias));
    } else if (weight) {
      y *= load(*weight);
    } else if (bias) {
      y += load(*bias);
    }
    window.store(tensors.outputs.front(), y);
    if (tensors.outputs.size() == 2) {
      window.store(tensors.outputs.back(), x);
    }
  }
}

/// Left alone, the compiler takes registers for several batches, at the price of blocks on an SM.
void cap_registers(Scope& s, const Normaliser& norm, const NormSchedule& schedule,
                   const Tensors& tensors) {
  const RowTiling& tiling = schedule.tiling;
  const auto& [weight, bias, eps] = tensors.affine;
  const int affine_bytes =
      (weight ? size_of(weight->dtype()) : 0) + (bias ? size_of(bias->dtype()) : 0);
  // Single elements would spill, and so would a weight's vectors that must be shifted. Those get a
  // looser cap where it keeps a dynamic row count's 64-bit offsets from costing a block, and where
  // no registers go to row masks, other inputs or the correction of f16's mean.
  const bool shifts = !tiling.is_aligned && affine_bytes > 0 && schedule.shared_bytes == 0;
  const bool takes_looser_cap = !tensors.outputs.front().extent(0).known() &&
                                tiling.window.threads_across >= warp_size && !tensors.combine &&
                                tensors.inputs.front().dtype() != DType::f16;
  if (tiling.window.vector < 4 || (shifts && !takes_looser_cap)) {
    return;
  }
  const i64 elements = ceil_div(schedule.shared_bytes != 0 ? schedule.batch : schedule.part,
                                tiling.window.threads_across);
  const i64 others = std::max(norm.spare_registers(), 24 + affine_bytes / 3 * 8) +
                     8 * (std::ssize(tensors.inputs) - 1);
  const i64 registers =
      ceil_div(elements + others + (tiling.is_aligned ? 0 : (shifts ? 32 : 16)), 8) * 8;
  const i64 blocks = std::min({Target::registers_per_sm / (registers * tiling.threads),
                               s.target().shared_bytes / (schedule.shared_bytes + shared_overhead),
                               i64{s.target().threads_per_sm / std::max(tiling.threads, 128)}});
  s.set_blocks_per_sm(static_cast<int>(std::max<i64>(blocks, 1)));
}

void whole_rows(Scope& s, const Normaliser& norm, const NormSchedule& schedule,
                const Tensors& tensors, const Size& rows) {
  begin_kernel(s, ceil_div(rows, schedule.tiling.rows), schedule.tiling.threads, schedule.cluster);
  cap_registers(s, norm, schedule, tensors);
  if (schedule.cluster == 1 && schedule.tiling.window.threads_across == warp_size) {
    // A warp has a row to itself, and meets no other.
    schedule.tiling.end_past_last_row(s.cluster_index() * schedule.tiling.rows + s.warp(),
                                      matrices_of(tensors));
  }
  const RowPart part = load_part(norm, schedule, tensors, s.cluster_index(), s.cluster_rank());
  const Partial own = norm.statistics(part);
  store_part(norm, tensors, part, schedule.cluster == 1 ? own : norm.merged(cluster_gather(own)));
}

/// A split reduction in one launch. Each even block publishes the statistics of a part. Each odd
/// one normalises a part `lag` parts earlier, so that the blocks which it waits for have all
/// started.
void split_rows(Scope& s, const Normaliser& norm, const NormSchedule& schedule,
                const Tensors& tensors, const Size& rows, bool in_place) {
  const int threads = schedule.tiling.threads;
  const auto parts = static_cast<int>(ceil_div(schedule.tiling.length, schedule.part));
  const Size all_parts = rows * parts;
  const i64 running = i64{s.target().sm_count} * s.target().threads_per_sm / threads / 2;
  const Size lag = min(parts + running, all_parts);
  begin_kernel(s, 2 * (all_parts + lag), threads);
  cap_registers(s, norm, schedule, tensors);
  const StatusArray status{s, all_parts, norm.identity(), in_place};
  const Value<i32> turn = s.block_index() / 2;
  const Value<bool> is_even = s.block_index() % 2 == 0;

  // In place, a part is written after all of it was read. Among warps, the reductions see to that.
  const auto order_lanes = [&] {
    if (in_place && threads == warp_size) {
      s.sync_warp();
    }
  };
  s.if_(is_even & (turn < all_parts), [&] {
    const Partial own =
        norm.statistics(load_part(norm, schedule, tensors, turn / parts, turn % parts));
    order_lanes();
    status.publish(cast<i64>(turn), own);
  });
  s.if_((!is_even) & (turn >= lag), [&] {
    const Value<i32> number = max(turn - lag, 0);
    const RowPart part = load_part(norm, schedule, tensors, number / parts, number % parts);
    const RegisterTile<i32> other = arange(ceil_div(parts, threads) * threads);
    const RegisterTile<i64> slots =
        cast<i64>(select(other < parts, number / parts * parts + other, -1));
    const auto layout = TileLayout::blocked(1, other.columns(), threads / warp_size, 1, threads);
    const Partial statistics = norm.merged(status.wait(slots.with_layout(layout)));
    order_lanes();
    store_part(norm, tensors, part, statistics);
  });
}

}  // namespace
}  // namespace cubist::memory

namespace cubist::library {

void rowwise::kernel(Scope& s, Kind kind, const Forms& forms, const MemoryTiling& tiling,
                     const Tensors& tensors) {
  using namespace memory;
  if (tensors.inputs.empty() || (tensors.inputs.size() > 1 && !tensors.combine) ||
      tensors.outputs.empty() || tensors.outputs.size() > 2) {
    refuse("a norm takes one input, or several and a .combine, and has one or two outputs");
  }
  check_tiling(s.target(), tiling);
  const auto& [weight, bias, eps] = tensors.affine;
  const NormSchedule schedule = NormSchedule::of(s.target(), forms, weight || bias, tiling);
  const auto norm = Normaliser::of(
      kind, {.elements = tensors.combine ? DType::f32 : tensors.inputs.front().dtype(),
             .results = tensors.outputs.front().dtype(),
             .length = static_cast<f32>(schedule.tiling.length),
             .eps = eps});
  const Size rows = schedule.tiling.row_count(s, matrices_of(tensors));
  if (schedule.splits_rows()) {
    const auto is_in_place = [](const TensorForm& out) { return !out.in_place_with.empty(); };
    split_rows(s, *norm, schedule, tensors, rows, std::ranges::any_of(forms.outputs, is_in_place));
  } else {
    whole_rows(s, *norm, schedule, tensors, rows);
  }
}

}  // namespace cubist::library
