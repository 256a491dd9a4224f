// Softmax and the norms, in one pass over memory. A row that fits a block's registers, or the
// shared memory of a block or a cluster, is read once. A longer one is a split reduction: some
// blocks publish the statistics of its parts, and later ones read each part again from L2.
module;
#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.memory;

import :norms;
import :partials;
import :tiling;
import :views;

namespace cubist::memory {
namespace {

constexpr i64 max_length = i64{1} << 24;  // so that f32 counts a row's elements exactly

struct Plan {
  RowTiling tiling;
  int cluster = 1;
  int part = 0;          ///< the columns that one block holds
  int batch = 0;         ///< of those, that it normalises at a time
  i64 shared_bytes = 0;  ///< that hold the part, unless registers do
};

constexpr int shared_overhead = 1536;  // what CUDA reserves, and the reductions' partial results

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

Plan make_plan(const Target& target, const TensorView& x, const TensorView& out, bool is_affine,
               const MemoryTiling& given) {
  const RowTiling vectors = RowTiling::along({out, x}, full_width({out, x}));
  const int vector = vectors.window.vector;
  const int vector_bytes = vector * size_of(x.dtype());
  const int depth = given_or(given.vectors, vector_bytes >= 8 ? 4 : 16);
  const auto share_of = [&](int blocks) {
    return static_cast<int>(blocks == 1 ? vectors.length
                                        : ceil_div(vectors.length, blocks * vector) * vector);
  };

  const RowTiling in_registers = vectors.spread({x}, given, depth, 256);
  int cluster = in_registers.window.threads_across >= warp_size ? given_or(given.cluster, 1) : 1;
  if (in_registers.depth() <= i64{depth} * cluster) {
    return {in_registers, cluster, share_of(cluster), batch_in_registers(in_registers, is_affine)};
  }

  const i64 row_bytes = vectors.vectors() * vector_bytes;
  cluster = given_or(given.cluster, sharing_blocks(target, vectors.row_count, row_bytes));
  int threads = given_or(given.threads, row_bytes / cluster > 32768 ? 512 : 256);
  const int batch = given_or(given.vectors, depth / 2) * threads * vector;
  const i64 batches = ceil_div(share_of(cluster), batch);
  const i64 bytes = ceil_div(share_of(cluster), threads * vector) * threads * vector_bytes;
  if (vector_bytes >= 4 && bytes <= shared_room(target, 2) &&
      batches <= given_or(given.batches, given.vectors != 0 ? 1 : batches)) {
    return {vectors.with_threads(threads, threads), cluster, share_of(cluster), batch, bytes};
  }

  // Parts are short, so that L2 still has one when it is read again.
  threads = given_or(given.threads, 256);
  const RowTiling in_parts = vectors.with_threads(threads, threads);
  return {in_parts, 1, in_parts.columns(depth), batch_in_registers(in_parts, is_affine)};
}

struct Operands {
  UntypedTensor x;
  std::optional<UntypedIn> weight;
  std::optional<UntypedIn> bias;
  UntypedTensor out;
};

/// The part that is `across` parts from the start of its rows.
RowPart load_part(const Norm& norm, const Plan& plan, const Operands& operands,
                  const Value<i32>& down, const Value<i32>& across) {
  const RowTiling& tiling = plan.tiling;
  const Value<i32> start = across * plan.part;
  RowPart part{.count = cast<f32>(clamp(static_cast<int>(tiling.length) - start, 0, plan.part))};
  for (int first = 0; first < plan.part; first += plan.batch) {
    const RowWindow window{operands.out,
                           tiling.first_row(down),
                           start + first,
                           tiling.rows,
                           std::min(plan.batch, plan.part - first),
                           tiling.window};
    if (plan.shared_bytes == 0) {
      const Floats values = window.load(operands.x, norm.padding()).as<f32>();
      part.batches.push_back({window, [values] { return values; }});
    } else {
      const BufferedTile<UntypedTile> buffer = window.buffer(operands.x, norm.padding());
      part.batches.push_back({window, [buffer] { return buffer.read().as<f32>(); }});
    }
  }
  return part;
}

void store_part(const Norm& norm, const Operands& operands, const RowPart& part,
                const Partial& statistics) {
  for (const auto& [window, read] : part.batches) {
    const auto load = [&](const UntypedIn& common) { return window.load(common).as<f32>(); };
    Floats y = norm.normalised(read(), statistics);
    if (operands.weight && operands.bias) {
      const Floats weight = load(*operands.weight);
      y = fma(y, weight, load(*operands.bias));
    } else if (operands.weight) {
      y *= load(*operands.weight);
    } else if (operands.bias) {
      y += load(*operands.bias);
    }
    window.store(operands.out, y);
  }
}

/// Left alone, the compiler takes registers for several batches, at the price of blocks on an SM.
void cap_registers(Scope& s, const Norm& norm, const Plan& plan, const Operands& operands) {
  const RowTiling& tiling = plan.tiling;
  const int common_bytes = (operands.weight ? size_of(operands.weight->dtype()) : 0) +
                           (operands.bias ? size_of(operands.bias->dtype()) : 0);
  // Single elements, and a weight's vectors that must be shifted, would spill.
  if (tiling.window.vector < 4 ||
      (!tiling.is_aligned && common_bytes > 0 && plan.shared_bytes == 0)) {
    return;
  }
  const i64 elements =
      ceil_div(plan.shared_bytes != 0 ? plan.batch : plan.part, tiling.window.threads_across);
  const int others = std::max(norm.spare_registers(), 24 + common_bytes / 3 * 8);
  const i64 registers = ceil_div(elements + others + (tiling.is_aligned ? 0 : 16), 8) * 8;
  const i64 blocks = std::min({Target::registers_per_sm / (registers * tiling.threads),
                               s.target().shared_bytes / (plan.shared_bytes + shared_overhead),
                               i64{s.target().threads_per_sm / std::max(tiling.threads, 128)}});
  s.set_blocks_per_sm(static_cast<int>(std::max<i64>(blocks, 1)));
}

void whole_rows(Scope& s, const Norm& norm, const Plan& plan, const Operands& operands) {
  begin_kernel(s, plan.tiling.tiles_down(), plan.tiling.threads, plan.cluster);
  cap_registers(s, norm, plan, operands);
  const RowPart part = load_part(norm, plan, operands, s.cluster_index(), s.cluster_rank());
  const Partial own = norm.statistics(part);
  store_part(norm, operands, part, plan.cluster == 1 ? own : norm.merged(cluster_gather(own)));
}

/// Even blocks publish the statistics of a part each. Odd ones, some way behind, normalise a part
/// whose row has all been handed out.
void split_rows(Scope& s, const Norm& norm, const Plan& plan, const Operands& operands,
                bool in_place) {
  const int threads = plan.tiling.threads;
  const auto parts = static_cast<int>(ceil_div(plan.tiling.length, plan.part));
  const i64 all_parts = plan.tiling.row_count * parts;
  const i64 running = i64{s.target().sm_count} * s.target().threads_per_sm / threads / 2;
  const i64 lag = std::min(parts + running, all_parts);
  begin_kernel(s, 2 * (all_parts + lag), threads);
  cap_registers(s, norm, plan, operands);
  const StatusArray status{s, all_parts, norm.of_nothing(), in_place};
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
        norm.statistics(load_part(norm, plan, operands, turn / parts, turn % parts));
    order_lanes();
    status.publish(cast<i64>(turn), own);
  });
  s.if_((!is_even) & (turn >= lag), [&] {
    const Value<i32> number = max(cast<i32>(turn - lag), 0);
    const RowPart part = load_part(norm, plan, operands, number / parts, number % parts);
    const RegisterTile<i32> other = arange(ceil_div(parts, threads) * threads);
    const RegisterTile<i64> slots =
        cast<i64>(select(other < parts, number / parts * parts + other, -1));
    const auto layout = TileLayout::blocked(1, other.columns(), threads / warp_size, 1, threads);
    const Partial statistics = norm.merged(status.wait(slots.with_layout(layout)));
    order_lanes();
    store_part(norm, operands, part, statistics);
  });
}

void check_common(const char* call, const char* name, const std::optional<TensorView>& common,
                  const TensorView& x) {
  if (!common) {
    return;
  }
  check_float(call, name, *common);
  if (common->extents() != Extents{x.extent(-1)}) {
    reject(call, " needs a ", name, " as long as a row of x, but x is ", x.describe(), " and ",
           name, " is ", common->describe());
  }
}

void check_call(const char* call, const TensorView& x, const TensorView& out,
                const NormOptions& options) {
  check_float(call, "x", x);
  check_float(call, "out", out);
  check_same_extents(call, x, out);
  check_output(out);
  if (x.extent(-1) > max_length) {
    reject(call, " takes rows of up to ", max_length, " elements, but x is ", x.describe());
  }
  check_common(call, "weight", options.weight, x);
  check_common(call, "bias", options.bias, x);
  if (!(options.eps >= 0) || std::isinf(options.eps)) {
    reject(call, " needs an eps that is finite and not negative");
  }
}

MemoryJob norm_job(const char* call, MakeNorm make_norm, const TensorView& x, const TensorView& out,
                   const NormOptions& options) {
  check_call(call, x, out, options);
  if (x.size() == 0) {
    return {};
  }
  const Views rows = as_rows({x, out}, x.rank() - 1);
  const bool in_place = is_in_place(x, out);
  std::vector<KernelArgument> arguments{rows[0], rows[1], options.eps};
  for (const std::optional<TensorView>& common : {options.weight, options.bias}) {
    if (common) {
      arguments.emplace_back(*common);
    }
  }
  const auto program = [make_norm, rows, options, in_place](const ExpandOptions& request,
                                                            const MemoryTiling& tiling) {
    const Plan plan =
        make_plan(request.target, rows[0], rows[1], options.weight || options.bias, tiling);
    const auto kernel = [&](Scope& s, UntypedIn from, UntypedOut to, Value<f32> eps,
                            std::optional<UntypedIn> weight, std::optional<UntypedIn> bias) {
      const auto norm = make_norm({.elements = from.dtype(),
                                   .results = to.dtype(),
                                   .length = static_cast<f32>(plan.tiling.length),
                                   .eps = eps});
      const Operands operands{from, weight, bias, to};
      if (i64{plan.part} * plan.cluster >= plan.tiling.length) {
        whole_rows(s, *norm, plan, operands);
      } else {
        split_rows(s, *norm, plan, operands, in_place);
      }
    };
    const auto optional_spec = [](const std::optional<TensorView>& view, const char* name) {
      return view ? std::optional{spec_of(*view, name)} : std::nullopt;
    };
    return expand(request, kernel, spec_of(rows[0], "x"),
                  spec_of(rows[1], "out", in_place ? "x" : ""), scalar("eps"),
                  optional_spec(options.weight, "weight"), optional_spec(options.bias, "bias"));
  };
  return {call, {in_place, options.weight.has_value()}, arguments, program};
}

}  // namespace
}  // namespace cubist::memory

namespace cubist {

MemoryJob softmax_job(const TensorView& x, const TensorView& out) {
  return memory::norm_job("softmax", memory::make_softmax, x, out, {});
}

MemoryJob layer_norm_job(const TensorView& x, const TensorView& out, const NormOptions& options) {
  return memory::norm_job("layer_norm", memory::make_layer_norm, x, out, options);
}

MemoryJob rms_norm_job(const TensorView& x, const TensorView& out, const NormOptions& options) {
  return memory::norm_job("rms_norm", memory::make_rms_norm, x, out, options);
}

}  // namespace cubist
