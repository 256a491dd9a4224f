// A model of each config's time, in clocks of an SM. Its constants were fitted to sweeps on an H200
// (`cubist-bench --sweep`), and only the order that it gives matters.
module;
#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <optional>
#include <variant>

module cubist.kernels.matmul;

import cubist.kernels.internal;

namespace cubist {
namespace {

constexpr f64 dram_bytes_per_clock = 2300;
constexpr f64 l2_bytes_per_clock = 91;  ///< for each SM
constexpr f64 load_latency = 1400;
constexpr f64 tma_per_row = 1.6;
constexpr f64 tma_per_zero_row = 6.6;
constexpr f64 straddling_rows = 2.6;  ///< times the requests of rows that start on a line
constexpr f64 refetched_share = 0.52;
constexpr f64 idle_power_share = 0.12;
constexpr f64 traffic_power_share = 0.0073;

constexpr f64 store_start = 110;
constexpr f64 store_per_byte = 0.085;
constexpr f64 routed_input_per_element = 0.044;
constexpr f64 direct_input_per_element = 0.36;
constexpr f64 handover = 110;
constexpr f64 unhidden_in_ping_pong = 0.57;
constexpr f64 unhidden_when_deferred = 0.83;

constexpr f64 block_setup = 550;
constexpr f64 cluster_setup = 420;
constexpr f64 second_kernel = 1400;

f64 real(i64 count) {
  return static_cast<f64>(count);
}

constexpr f64 sharpness = 4.4;  ///< of a bottleneck

f64 operand_bytes(const MatmulProblem& problem, InputIdent ident) {
  return real(problem.batches()) * real(ident == InputIdent::lhs ? problem.m() : problem.n()) *
         real(problem.k()) * size_of(problem.a.dtype);
}

f64 output_bytes(const MatmulProblem& problem) {
  return real(problem.out.view().size_bytes()) * (problem.c ? 2 : 1);
}

f64 packing_time(const MatmulProblem& problem) {
  f64 time = 0;
  for (const InputIdent ident : {InputIdent::lhs, InputIdent::rhs}) {
    if (needs_packing(problem, ident)) {
      const bool along_k = stage_major(problem, ident) == Major::k;
      const i64 mn = ident == InputIdent::lhs ? problem.m() : problem.n();
      const i64 row = std::max<i64>(along_k ? problem.k() : mn, 1);
      const f64 padding = real(*packed_pitch(row, size_of(problem.a.dtype)).known()) / real(row);
      time += second_kernel + (1 + padding) * operand_bytes(problem, ident) / dram_bytes_per_clock;
    }
  }
  return time;
}

/// One operand, as a pipelined kernel loads it.
struct Side {
  f64 bytes = 0;         ///< in all
  f64 rows = 0;          ///< of a tile, that exist
  f64 zero_rows = 0;     ///< that TMA fills in
  f64 clusters = 0;      ///< along its axis
  int sharers = 1;       ///< blocks that split each load
  f64 misalignment = 1;  ///< what its rows cost L2, since they straddle its lines

  Side(const MatmulProblem& problem, const PipelineConfig& config, bool is_left) {
    const InputIdent ident = is_left != config.swapped ? InputIdent::lhs : InputIdent::rhs;
    const i64 extent = ident == InputIdent::lhs ? problem.m() : problem.n();
    const int tile = is_left ? config.tile_rows : config.tile_columns;
    bytes = operand_bytes(problem, ident);
    rows = real(std::min<i64>(extent, tile));
    sharers = is_left ? config.cluster_columns : config.cluster_rows;
    clusters = real(std::max<i64>(
        ceil_div(extent, tile * (is_left ? config.cluster_rows : config.cluster_columns)), 1));
    if (clusters == 1) {
      const bool loads_whole_tile = !is_left || sharers > 1 || extent > tile;
      zero_rows = real(
          ceil_div(extent, loads_whole_tile ? tile : 8) * (loads_whole_tile ? tile : 8) - extent);
    }
    const TensorForm form = by_depth(problem, ident);
    const int rank = form.extents.size();
    const i64 pitch =
        std::max(form.strides[rank - 2], form.strides[rank - 1]) * size_of(form.dtype);
    misalignment = pitch % 128 == 0 || needs_packing(problem, ident) ? 1 : straddling_rows;
  }

  /// Clusters that want the same cold lines at once fetch some of them twice.
  [[nodiscard]] f64 dram_bytes(const Side& other) const {
    return bytes * (1 + refetched_share * (1 - 1 / std::sqrt(other.clusters))) *
           std::sqrt(misalignment);
  }

  [[nodiscard]] f64 l2_rows() const { return rows / sharers * misalignment; }
  [[nodiscard]] f64 tma_time() const { return tma_per_row * rows + tma_per_zero_row * zero_rows; }
};

class PipelineModel {
 public:
  PipelineModel(const Target& target, const MatmulProblem& problem, const PipelineConfig& config)
      : problem_(&problem),
        config_(config),
        left_(problem, config, true),
        right_(problem, config, false),
        stages_(config.stage_count(target)),
        // Larger clusters do not divide every GPC.
        fill_(real(block_count(problem, config)) / target.sm_count *
              (config.cluster_size() > 2 ? 1.1 : 1)),
        whole_waves_(std::max(std::ceil(fill_), 1.0)) {}

  [[nodiscard]] f64 time() const {
    const i64 all_steps = ceil_div(problem_->k() * size_of(problem_->a.dtype), config_.step_bytes);
    const f64 loop = real(ceil_div(all_steps, config_.splits * config_.cluster_layers)) * step();
    // The SMs that a last wave leaves idle give their power to the others.
    const f64 waves = std::max(std::lerp(whole_waves_, fill_, idle_power_share), 1.0);
    const f64 steady = waves * loop + (waves - 1) * between_tiles(loop);
    const f64 dram = left_.dram_bytes(right_) + right_.dram_bytes(left_) + output_bytes(*problem_);
    return bottleneck({steady, dram / dram_bytes_per_clock}, sharpness) + storing() +
           epilogue_work() + overheads();
  }

 private:
  [[nodiscard]] f64 area() const {
    return 1.0 * config_.tile_rows * config_.tile_columns / config_.cluster_layers;
  }

  [[nodiscard]] f64 multiplying() const {
    const f64 instructions = config_.tile_rows / 64.0 * config_.step_bytes / 32;
    // Narrow instructions wait for shared memory, which TMA is writing too.
    const f64 writing = 0.39 * config_.slot_bytes() / 128;
    const f64 products = std::max(instructions * config_.tile_columns / 2,
                                  instructions * (19 + config_.tile_columns / 4.0) + writing);
    if (!needs_promotion(problem_->a.dtype)) {
      return products;
    }
    // One consumer's promotion hides only under the other's MMAs.
    const f64 promoting = config_.tile_rows * (config_.tile_columns + 128) / 430.0;
    return products + promoting * (config_.teams_per_tile() == 2 ? 1 : 5);
  }

  [[nodiscard]] f64 step() const {
    const f64 from_l2 = (left_.l2_rows() + right_.l2_rows()) * config_.step_bytes * fill_ /
                        whole_waves_ / l2_bytes_per_clock;
    const f64 through_tma = (left_.tma_time() + right_.tma_time()) * config_.step_bytes / 128;
    const f64 loading =
        bottleneck({from_l2, through_tma, load_latency / std::max(stages_ - 1, 1)}, sharpness);
    // Traffic takes power, and so clock speed, even where it is not the limit.
    return std::max(multiplying(), loading) + traffic_power_share * from_l2 + 1;
  }

  [[nodiscard]] f64 storing() const {
    const int bytes = config_.splits > 1 ? 4 : size_of(problem_->out.dtype);
    const bool is_narrow =
        config_.tile_columns / config_.cluster_layers % 32 != 0 && !config_.swapped;
    return (store_start + store_per_byte * area() * bytes) * (is_narrow ? 1.19 : 1);
  }

  [[nodiscard]] f64 epilogue_work() const {
    if (problem_->c || problem_->residual) {
      return area() *
             (config_.routes_inputs() ? routed_input_per_element : direct_input_per_element);
    }
    const bool is_plain = !has_epilogue_inputs(*problem_) && has_aligned_epilogue(*problem_) &&
                          problem_->activation <= Activation::relu;
    return is_plain ? 0 : 0.17 * storing();
  }

  [[nodiscard]] f64 between_tiles(f64 loop) const {
    const f64 meeting = config_.cluster_size() > 1 ? 45 : 0;
    if (config_.ping_pong) {
      return meeting + std::max(handover + unhidden_in_ping_pong * storing(),
                                storing() + epilogue_work() - loop);
    }
    return meeting + storing() * (config_.defers_stores ? unhidden_when_deferred : 1) +
           epilogue_work();
  }

  [[nodiscard]] f64 overheads() const {
    // With room beside it, the next kernel sets itself up early.
    const bool leaves_room = fill_ <= 0.5 || config_.blocks_per_sm > 1;
    f64 time = (leaves_room ? 0 : block_setup) + (config_.cluster_size() > 1 ? cluster_setup : 0);
    if (config_.cluster_layers > 1) {
      time += 150 + 0.2 * config_.tile_rows * config_.tile_columns;
    }
    if (config_.splits > 1) {
      time += second_kernel + config_.splits * real(problem_->out.view().size()) * 4 / 1600;
    }
    return time + packing_time(*problem_);
  }

  const MatmulProblem* problem_;
  PipelineConfig config_;
  Side left_;
  Side right_;
  int stages_;
  f64 fill_;  ///< blocks for each SM
  f64 whole_waves_;
};

f64 time_of(const Target& target, const MatmulProblem& problem, const PipelineConfig& config) {
  return PipelineModel{target, problem, config}.time();
}

/// FMAs compete for issue with the copies and with the addresses of their operands. TMA takes the
/// first away; and padded rows the second, for an operand that is read element by element.
f64 fma_slowdown(const BufferedConfig& config) {
  const bool reads_elements = config.lhs_major == Major::mn || config.rhs_major == Major::mn;
  if (config.loading == Loading::async_slices) {
    return 1.2;
  }
  return (reads_elements ? 1.6 : 1) * (config.loading == Loading::tma ? 0.98 : 1);
}

f64 time_of(const Target& target, const MatmulProblem& problem, const BufferedConfig& config) {
  const int rows = stage_extent(config, InputIdent::lhs);
  const int columns = stage_extent(config, InputIdent::rhs) * halves_of(problem);
  const f64 blocks = real(ceil_div(problem.m(), rows)) * real(ceil_div(problem.n(), columns)) *
                     real(problem.batches());
  const f64 waves = std::ceil(blocks / target.sm_count);
  const f64 steps = real(ceil_div(problem.k(), config.tile.k));
  const bool is_exact = stage_type(target, problem) == DType::f32;
  const f64 multiplying = rows * columns * (is_exact ? fma_slowdown(config) / 3 : 0.05);
  const f64 loading = (rows + columns) * (config.is_synchronous() ? 12.0 : 2.0);
  // With one buffer in flight, a block that is alone on its SM waits for each load.
  const f64 looping = steps * std::max(waves * (multiplying + loading), load_latency);
  const f64 dram = operand_bytes(problem, InputIdent::lhs) +
                   operand_bytes(problem, InputIdent::rhs) + output_bytes(problem);
  return std::max(looping, 1.5 * dram / dram_bytes_per_clock) + waves * 1000 + 2000 +
         (config.is_synchronous() ? 0 : packing_time(problem));
}

}  // namespace

i64 block_count(const MatmulProblem& problem, const PipelineConfig& config) {
  const i64 rows = config.swapped ? problem.n() : problem.m();
  const i64 columns = config.swapped ? problem.m() : problem.n();
  return ceil_div(rows, config.tile_rows * config.cluster_rows) *
         ceil_div(columns, config.tile_columns * config.cluster_columns) * problem.batches() *
         config.cluster_size() * config.splits;
}

f64 detail::modelled_time(const Target& target, const MatmulProblem& problem,
                          const MatmulConfig& config) {
  return std::visit([&](const auto& either) { return time_of(target, problem, either); }, config);
}

}  // namespace cubist
