// An analytic model of a pipelined GEMM's time: a roofline for the main loop, with wave
// quantisation, and then the epilogues and the fixed costs. The fitted network corrects it, so a
// change here needs a new fit.
module;
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <numeric>
#include <vector>

module cubist.kernels.gemm_model;

namespace cubist {
namespace {

// Times are in clocks of an SM.
constexpr f64 l2_bytes_per_clock = 91;  ///< for each SM
constexpr f64 load_latency = 1400;
constexpr f64 tma_per_row = 1.6;
constexpr f64 tma_per_zero_row = 6.6;
constexpr f64 unhidden_at_edge = 0.4;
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

constexpr f64 launch = 2000;
constexpr f64 block_setup = 550;
constexpr f64 cluster_setup = 420;
constexpr f64 second_kernel = 1400;

f64 real(i64 count) {
  return static_cast<f64>(count);
}

/// Of the SMs, since larger clusters do not divide every GPC.
f64 usable_share(int cluster_size) {
  if (cluster_size <= 2) {
    return 1;
  }
  return cluster_size <= 4 ? 0.91 : 0.85;
}

/// The largest power of two up to a line of L2 that divides a pitch.
f64 line_alignment(i64 bytes) {
  return real(std::gcd(bytes, i64{128}));
}

/// Parts that add up to the largest of the times, and a little more where others come near it.
template <std::size_t Count>
std::array<f64, Count> shares_of_bottleneck(std::array<f64, Count> times) {
  std::ranges::for_each(times, [](f64& time) { time = time * time * time * time; });
  const f64 sum = std::max(std::reduce(times.begin(), times.end()), 1.0);
  const f64 scale = std::sqrt(std::sqrt(sum)) / sum;
  std::ranges::for_each(times, [&](f64& time) { time *= scale; });
  return times;
}

/// One operand of the MMAs.
struct Side {
  GemmOperand operand;
  f64 bytes = 0;         ///< in all
  f64 rows = 0;          ///< of a tile, that exist
  f64 zero_rows = 0;     ///< that TMA fills in
  f64 edge_rows = 0;     ///< that it fills in for each block of the last of several clusters
  f64 clusters = 0;      ///< along its axis
  f64 used = 0;          ///< the share of the rows that they load that exist
  int sharers = 1;       ///< blocks that split each load
  f64 alignment = 128;   ///< of its rows, in bytes, if they are dense
  f64 misalignment = 1;  ///< what its rows cost L2

  Side(const GemmDescription& gemm, const PipelineConfig& config, bool is_left) {
    const bool is_a = is_left != config.swapped;
    const i64 extent = std::max<i64>(is_a ? gemm.m : gemm.n, 1);
    const int tile = is_left ? config.tile_rows : config.tile_columns;
    const int span = tile * (is_left ? config.cluster_rows : config.cluster_columns);
    operand = is_a ? gemm.a : gemm.b;
    bytes = operand.bytes > 0
                ? operand.bytes
                : real(gemm.batches) * real(extent) * real(gemm.k) * size_of(gemm.stage);
    rows = real(std::min<i64>(extent, tile));
    sharers = is_left ? config.cluster_columns : config.cluster_rows;
    clusters = real(ceil_div(extent, span));
    // A left tile that is not multicast loads no more rows than there are, in groups of 8.
    const bool is_trimmed = is_left && sharers == 1 && operand.major == Major::k && extent < tile;
    used = is_trimmed ? 1 : real(extent) / (clusters * span);
    zero_rows = is_trimmed ? real(-extent & 7) : tile * (1 - used);
    edge_rows = clusters > 1 ? std::min<f64>(clusters * span - real(extent), tile) / sharers : 0;
    if (operand.straddles_lines) {
      alignment = std::min(
          line_alignment((operand.major == Major::k ? gemm.k : extent) * size_of(gemm.stage)),
          64.0);
      misalignment = straddling_rows;
    }
  }

  /// Clusters that want the same cold lines at once fetch some of them twice.
  [[nodiscard]] f64 dram_bytes(const Side& other) const {
    return bytes * (1 + refetched_share * (1 - 1 / std::sqrt(other.clusters))) *
           std::sqrt(misalignment);
  }

  [[nodiscard]] f64 l2_rows() const { return rows / sharers * misalignment; }
  [[nodiscard]] f64 tma_time() const {
    return tma_per_row * rows + (clusters == 1 ? tma_per_zero_row * zero_rows : 0);
  }
};

class PipelineModel {
 public:
  static constexpr std::size_t term_count = 8;

  PipelineModel(const Target& target, const GemmDescription& gemm, const PipelineConfig& config)
      : gemm_(gemm),
        config_(config),
        left_(gemm, config, true),
        right_(gemm, config, false),
        stages_(config.stage_count(target)),
        steps_(real(ceil_div(step_count(gemm, config), config.splits * config.cluster_layers))),
        dram_rate_(detail::dram_bytes_per_clock(target)),
        fill_(std::max(real(work_items(gemm, config)), 1.0) /
              (target.sm_count * usable_share(config.cluster_size()))),
        whole_waves_(config.stream_k ? fill_ : std::ceil(fill_)),
        // The SMs that a last wave leaves idle give their power to the others.
        waves_(whole_waves_ <= 1 ? whole_waves_
                                 : std::lerp(whole_waves_, fill_, idle_power_share)) {}

  /// The main loop's MMAs, its loads, and DRAM; epilogues between tiles, and the last one; the
  /// reduction of split-K or stream-K; the launch; and the delay of the tiles at an edge.
  [[nodiscard]] std::array<f64, term_count> terms() const {
    const f64 step = std::max(multiplying(), loading()) + traffic_power_share * from_l2();
    const f64 loops = waves_ * steps_ * step;
    const f64 between = (config_.stream_k ? waves_ : waves_ - 1) * between_tiles(steps_ * step);
    const auto [steady, dram] = shares_of_bottleneck(std::array{loops + between, dram_time()});
    const auto [mmas, loads] = shares_of_bottleneck(std::array{multiplying(), loading()});
    const f64 looping = steady * loops / std::max(loops + between, 1.0);
    return {looping * mmas / (mmas + loads),
            looping * loads / (mmas + loads),
            dram,
            steady - looping,
            storing() + epilogue_work(),
            reducing(),
            launching(),
            edge_delay() * steady / std::max(steady + dram, 1.0)};
  }

  /// All are ratios, or facts of one SM, so that they carry over to a card of another size.
  [[nodiscard]] std::vector<f32> features() const {
    const auto log = [](f64 x) { return std::log2(std::max(x, 1e-3)); };
    const auto flag = [](bool is_so) { return is_so ? 1.0 : 0.0; };
    const std::array<f64, term_count> parts = terms();
    const f64 total = std::reduce(parts.begin(), parts.end());
    const f64 all_steps = waves_ * steps_;
    const int stored_columns = config_.tile_columns / config_.cluster_layers;
    const std::array values{log(total),
                            all_steps * multiplying() / total,
                            all_steps * from_l2() / total,
                            all_steps * through_tma() / total,
                            all_steps * waiting() / total,
                            dram_time() / total,
                            (left_.bytes + right_.bytes) / dram_rate_ / total,
                            output_bytes() / dram_rate_ / total,
                            parts[3] / total,
                            parts[4] / total,
                            parts[5] / total,
                            parts[7] / total,
                            std::min(edge_step(left_), 2.0),
                            std::min(edge_step(right_), 2.0),
                            log(steps_),
                            1 / std::max(steps_, 1.0),
                            log(fill_),
                            fill_ / whole_waves_,
                            1 / std::max(whole_waves_, 1.0),
                            flag(fill_ <= 1),
                            flag(fill_ <= 0.5 && !config_.stream_k),
                            flag(std::fmod(whole_waves_, 2) == 1) / whole_waves_,
                            log(left_.clusters),
                            log(right_.clusters),
                            flag(left_.clusters == 1),
                            flag(right_.clusters == 1),
                            left_.used,
                            right_.used,
                            log(1 + std::min(left_.bytes, right_.bytes) / (8 << 20)),
                            log(1 + std::max(left_.bytes, right_.bytes) / (8 << 20)),
                            log(config_.tile_rows),
                            log(config_.tile_columns),
                            config_.sum_registers() / 128.0,
                            flag(config_.team_rows() == 128),
                            flag(stored_columns % 16 == 0),
                            flag(stored_columns % 32 == 0),
                            flag(stored_columns % 64 == 0),
                            log(stages_),
                            log(stages_ * config_.slot_bytes()),
                            flag(config_.step_bytes > 128),
                            flag(config_.consumers == 1),
                            flag(config_.consumers == 3),
                            flag(config_.ping_pong),
                            flag(config_.swapped),
                            flag(config_.cluster_rows > 1),
                            flag(config_.cluster_columns > 1),
                            flag(config_.cluster_layers > 1),
                            log(config_.cluster_layers),
                            flag(config_.splits > 1),
                            log(config_.splits),
                            flag(config_.blocks_per_sm > 1),
                            flag(config_.stream_k),
                            flag(config_.defers_stores),
                            config_.stream_k ? fill_ / std::ceil(fill_) : 1,
                            flag(left_.operand.major == Major::mn),
                            flag(right_.operand.major == Major::mn),
                            flag(left_.operand.straddles_lines),
                            flag(right_.operand.straddles_lines),
                            flag(left_.operand.is_im2col),
                            flag(right_.operand.is_im2col),
                            flag(needs_promotion(gemm_.stage)),
                            log(size_of(gemm_.output)),
                            log(line_alignment(gemm_.n * size_of(gemm_.output))),
                            log(left_.alignment),
                            log(right_.alignment),
                            log(multiplying()),
                            log(multiplying() / loading()),
                            flag(gemm_.batches > 1),
                            flag(gemm_.matrix_inputs > 0),
                            flag(gemm_.vector_inputs > 0),
                            flag(gemm_.activation > Activation::relu),
                            flag(gemm_.activation == Activation::swiglu),
                            flag(gemm_.is_aligned)};
    return {values.begin(), values.end()};
  }

 private:
  [[nodiscard]] f64 area() const {
    return 1.0 * config_.tile_rows * config_.tile_columns / config_.cluster_layers;
  }

  [[nodiscard]] f64 products() const { return real(gemm_.batches) * real(gemm_.m) * real(gemm_.n); }

  [[nodiscard]] f64 output_bytes() const {
    const f64 results = gemm_.activation == Activation::swiglu ? 0.5 : 1;
    return products() * size_of(gemm_.output) * (results + gemm_.matrix_inputs);
  }

  [[nodiscard]] f64 dram_time() const {
    return (left_.dram_bytes(right_) + right_.dram_bytes(left_) + output_bytes()) / dram_rate_;
  }

  [[nodiscard]] f64 multiplying() const {
    const f64 instructions = config_.tile_rows / 64.0 * config_.step_bytes / 32;
    // Narrow instructions wait for shared memory, which TMA is writing too.
    const f64 writing = 0.39 * config_.slot_bytes() / 128;
    const f64 mmas = std::max(instructions * config_.tile_columns / 2,
                              instructions * (19 + config_.tile_columns / 4.0) + writing);
    if (!needs_promotion(gemm_.stage)) {
      return mmas;
    }
    // One consumer's promotion hides only under the other's MMAs.
    const f64 promoting = config_.tile_rows * (config_.tile_columns + 128) / 430.0;
    return mmas + promoting * (config_.teams_per_tile() == 2 ? 1 : 5);
  }

  [[nodiscard]] f64 from_l2() const {
    return (left_.l2_rows() + right_.l2_rows()) * config_.step_bytes * fill_ / whole_waves_ /
           l2_bytes_per_clock;
  }

  [[nodiscard]] f64 through_tma() const {
    return (left_.tma_time() + right_.tma_time()) * config_.step_bytes / 128;
  }

  /// TMA's time for the zeros in one step of a tile at this side's edge, in steps of other tiles.
  [[nodiscard]] f64 edge_step(const Side& side) const {
    return tma_per_zero_row * side.edge_rows * config_.step_bytes / 128 /
           std::max(multiplying(), loading());
  }

  /// A tile that is mostly zeros takes longer than a full one, and the last wave waits for it.
  [[nodiscard]] f64 edge_delay() const {
    const f64 excess = std::max({edge_step(left_), edge_step(right_), 1.0}) - 1;
    return unhidden_at_edge * excess * steps_ * std::max(multiplying(), loading());
  }

  [[nodiscard]] f64 waiting() const {
    return load_latency / std::max(stages_ - 1, 1) /
           std::clamp<f64>(whole_waves_, 1, config_.blocks_per_sm);
  }

  [[nodiscard]] f64 loading() const {
    const auto [l2, tma, latency] =
        shares_of_bottleneck(std::array{from_l2(), through_tma(), waiting()});
    return l2 + tma + latency;
  }

  [[nodiscard]] f64 storing() const {
    const int bytes = config_.splits > 1 ? 4 : size_of(gemm_.output);
    const bool is_narrow =
        config_.tile_columns / config_.cluster_layers % 32 != 0 && !config_.swapped;
    return (store_start + store_per_byte * area() * bytes) * (is_narrow ? 1.19 : 1);
  }

  [[nodiscard]] f64 epilogue_work() const {
    if (gemm_.matrix_inputs > 0) {
      return area() *
             (config_.routes_inputs() ? routed_input_per_element : direct_input_per_element);
    }
    const bool is_plain =
        gemm_.vector_inputs == 0 && gemm_.is_aligned && gemm_.activation <= Activation::relu;
    return is_plain ? 0 : 0.17 * storing();
  }

  [[nodiscard]] f64 between_tiles(f64 loop) const {
    const f64 meeting = config_.cluster_size() > 1 ? 45 : 0;
    if (config_.ping_pong || config_.blocks_per_sm > 1) {
      return meeting + std::max(handover + unhidden_in_ping_pong * storing(),
                                storing() + epilogue_work() - loop);
    }
    return meeting + storing() * (config_.defers_stores ? unhidden_when_deferred : 1) +
           epilogue_work();
  }

  [[nodiscard]] f64 reducing() const {
    if (config_.cluster_layers > 1) {
      return 150 + 0.2 * config_.tile_rows * config_.tile_columns;
    }
    if (config_.stream_k) {
      return 1000 + 0.06 * area() * std::max(1 / fill_, 1.0);
    }
    return config_.splits > 1 ? second_kernel + config_.splits * products() * 4 / 1600 : 0;
  }

  [[nodiscard]] f64 launching() const {
    // With room beside it, the next kernel sets itself up early.
    const bool leaves_room =
        (fill_ <= 0.5 && !config_.stream_k) || (config_.blocks_per_sm > 1 && fill_ <= 1);
    return launch + (leaves_room ? 0 : block_setup) +
           (config_.cluster_size() > 1 ? cluster_setup : 0);
  }

  GemmDescription gemm_;
  PipelineConfig config_;
  Side left_;
  Side right_;
  int stages_;
  f64 steps_;  ///< of one work item
  f64 dram_rate_;
  f64 fill_;  ///< work items for each SM
  f64 whole_waves_;
  f64 waves_;
};

}  // namespace

i64 work_items(const GemmDescription& gemm, const PipelineConfig& config) {
  const i64 rows = config.swapped ? gemm.n : gemm.m;
  const i64 columns = config.swapped ? gemm.m : gemm.n;
  return ceil_div(rows, config.tile_rows * config.cluster_rows) *
         ceil_div(columns, config.tile_columns * config.cluster_columns) * gemm.batches *
         config.cluster_size() * config.splits;
}

i64 step_count(const GemmDescription& gemm, const PipelineConfig& config) {
  return ceil_div(gemm.k * size_of(gemm.stage), config.step_bytes);
}

f64 detail::dram_bytes_per_clock(const Target& target) {
  constexpr f64 attainable_share = 0.85;
  constexpr f64 gigahertz = 1.75;
  const int peak = target.memory_bandwidth > 0 ? target.memory_bandwidth : sm_90a.memory_bandwidth;
  return attainable_share * peak / gigahertz;
}

detail::Estimate detail::estimate(const Target& target, const GemmDescription& gemm,
                                  const PipelineConfig& config) {
  const PipelineModel model{target, gemm, config};
  const auto terms = model.terms();
  return {.terms = {terms.begin(), terms.end()}, .features = model.features()};
}

}  // namespace cubist
