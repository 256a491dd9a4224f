module;
#include <algorithm>
#include <optional>
#include <string>

export module cubist.kernels.components:pipeline_config;

import cubist;
import :precision;

export namespace cubist {

/// How `pipelined_matmul` cuts up its work.
struct PipelineConfig {
  int tile_rows = 128;
  int tile_columns = 256;
  int step_bytes = 128;  ///< of K, in each slot of the ring
  int stages = 0;        ///< 0 for as many as fit

  /// Warpgroups. They share each tile's rows or, in ping-pong, take whole tiles in turn, so that
  /// one's epilogue runs under the other's MMAs.
  int consumers = 2;
  bool ping_pong = false;

  /// The cluster's shape in tiles. Its blocks multicast the operand tiles that they share.
  int cluster_rows = 1;
  int cluster_columns = 1;

  /// Split-K in a cluster: so many blocks share a tile's K, and add up through DSMEM.
  int cluster_layers = 1;

  /// Split-K by workspace: so many parts of K, which a second kernel adds up.
  int splits = 1;

  /// Computes the transpose, so that a small M becomes the tile's columns.
  bool swapped = false;

  /// Holds the second half of a tile's output in registers, and stores it under the next one's
  /// MMAs.
  bool defers_stores = false;

  /// With 2, the next kernel's blocks can start beside these, and prefetch their first slots.
  int blocks_per_sm = 1;

  int band = 8;  ///< the rasterisation's group of rows; see `TileGrid`

  /// The last one or two waves of tiles are cut along K, so that all blocks have equal work.
  bool stream_k = false;

  /// With 2, a cluster of two rows stores in the layout of a Blackwell pair (see `EpilogueConfig`).
  int cta_group = 1;

  friend constexpr bool operator==(const PipelineConfig&, const PipelineConfig&) = default;

  static constexpr int most_stages = 16;
  static constexpr int staging_bytes = 16384;  ///< for each consumer

  [[nodiscard]] constexpr int teams_per_tile() const { return ping_pong ? 1 : consumers; }
  [[nodiscard]] constexpr int team_rows() const { return tile_rows / teams_per_tile(); }
  [[nodiscard]] constexpr int sum_registers() const { return team_rows() * tile_columns / 128; }
  [[nodiscard]] constexpr int slot_bytes() const { return (tile_rows + tile_columns) * step_bytes; }
  [[nodiscard]] constexpr int cluster_size() const {
    return cluster_rows * cluster_columns * cluster_layers;
  }

  /// Whether an epilogue's input can take the left tile of the slots after a tile's operands. That
  /// must not be multicast, and in ping-pong the slots are the other team's by then.
  [[nodiscard]] constexpr bool routes_inputs() const {
    return !ping_pong && !swapped && cluster_size() == cluster_rows;
  }

  [[nodiscard]] constexpr int stages_that_fit(const Target& target, int spare_bytes = 0) const {
    constexpr int reserved_for_each_block = 1024;
    constexpr int barriers = 512;
    const int share =
        (target.shared_bytes + reserved_for_each_block) / blocks_per_sm - reserved_for_each_block;
    const int staging = std::min(staging_bytes, team_rows() * tile_columns / cluster_layers * 4);
    const int exchange = cluster_layers > 1 ? tile_rows * tile_columns * 4 : 0;
    const int left = share - consumers * staging - exchange - barriers - spare_bytes;
    return std::clamp(left / slot_bytes(), 0, most_stages);
  }

  /// Split-K's second kernel starts early by PDL, and each of its blocks takes 1 KiB of shared
  /// memory. With no room beside this kernel's, they would all crowd onto the few idle SMs. The
  /// room must be within the SM's carve-out, which is the smallest that holds this kernel's block.
  /// Beside two consumers they would find no registers anyway.
  [[nodiscard]] constexpr int stage_count(const Target& target) const {
    constexpr int for_second_kernel = 4096;
    constexpr int carve_out_step = 32768;
    if (stages != 0) {
      return stages;
    }
    int count = stages_that_fit(target);
    const bool leaves_room = splits > 1 && consumers == 1;
    for (int cut = 0; leaves_room && count > 0 && stages_that_fit(target, cut) >= count;
         cut += carve_out_step) {
      count = std::min(count, stages_that_fit(target, cut + for_second_kernel));
    }
    return count;
  }

  /// The rule that it breaks, or null. `halves` is 2 for an epilogue with a gate.
  [[nodiscard]] constexpr const char* validate(const Target& target, DType stage,
                                               int halves = 1) const {
    if (!target.has(Feature::wgmma) || stage == DType::f32) {
      return "the pipelined matmul needs wgmma, and elements that tensor cores take";
    }
    if (const char* rule = validate_tile(stage)) {
      return rule;
    }
    if (const char* rule = validate_grid()) {
      return rule;
    }
    if (halves == 2 && splits == 1 &&
        (swapped || cluster_layers > 1 || tile_columns % (16 * cluster_rows) != 0)) {
      return "a gate needs both halves in one block: unswapped, and each half in groups of 8";
    }
    if (stage_count(target) < 1 || stage_count(target) > stages_that_fit(target)) {
      return "the ring's stages do not fit in shared memory";
    }
    return nullptr;
  }

 private:
  [[nodiscard]] constexpr const char* validate_tile(DType stage) const {
    if (consumers < 1 || consumers > 3 || (ping_pong && consumers != 2)) {
      return "there are one to three consumers, and ping-pong takes two";
    }
    if ((team_rows() != 64 && team_rows() != 128) || tile_rows % teams_per_tile() != 0) {
      return "each consumer takes 64 or 128 of a tile's rows";
    }
    if (tile_columns < 8 || tile_columns > 256 || tile_columns % 8 != 0) {
      return "a tile has 8 to 256 columns, in steps of 8";
    }
    if (step_bytes != 128 && step_bytes != 256) {
      return "a step takes 128 or 256 bytes of K";
    }
    if (sum_registers() > (consumers == 3 ? 96 : 208)) {
      return "the tile's sums do not fit in a consumer's registers";
    }
    if (needs_promotion(stage) && consumers == 3) {
      return "fp8 needs registers for partial sums, which three consumers lack";
    }
    if (needs_promotion(stage) &&
        (team_rows() != 64 || (tile_columns > 208 && tile_columns % 16 != 0))) {
      return "fp8 needs registers for partial sums: 64 rows a consumer, and wide tiles in 16s";
    }
    return nullptr;
  }

  [[nodiscard]] constexpr const char* validate_grid() const {
    if (std::min({cluster_rows, cluster_columns, cluster_layers, splits, band}) < 1 ||
        cluster_size() > Target::max_cluster_size) {
      return "clusters, splits and bands are at least 1, and a cluster has at most 8 blocks";
    }
    if (tile_columns % (8 * cluster_rows * cluster_layers) != 0 ||
        tile_rows % (8 * cluster_columns) != 0) {
      return "the blocks of a cluster share out a tile's rows and columns in groups of 8";
    }
    if (cluster_layers > 1 && (cluster_layers != cluster_size() || ping_pong || splits > 1)) {
      return "a cluster that shares K goes with no multicast, no ping-pong and no splits";
    }
    if (stream_k && (cluster_layers > 1 || splits > 1)) {
      return "stream-K goes with neither kind of split-K";
    }
    if (cta_group != 1 && (cta_group != 2 || cluster_rows != 2 || teams_per_tile() != 1)) {
      return "cta_group is 1; or 2, for a cluster of two rows with one consumer to a tile";
    }
    if (blocks_per_sm < 1 || blocks_per_sm > 2 ||
        (blocks_per_sm == 2 && (consumers != 1 || sum_registers() > 128 || tile_columns > 192))) {
      return "an SM takes one block; or two, each with one consumer and at most 64 x 192 or 128 x "
             "128";
    }
    return nullptr;
  }
};

/// Its name in dispatch tables and on the command line, such as "128x192 ping-pong cluster 2x1".
std::string describe(const PipelineConfig& config);

/// The config of such a name, whose words may come in any order. It may still break a rule.
std::optional<PipelineConfig> parse_pipeline_config(const std::string& name);

}  // namespace cubist
