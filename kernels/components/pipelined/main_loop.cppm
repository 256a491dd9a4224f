// The loop over K: a ring of operand tiles, the producer's loads and the consumers' MMAs.
module;
#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

export module cubist.kernels.components:main_loop;

import cubist;
import :batches;
import :pipeline_config;
import :precision;
import :scheduler;
import :tile_source;

namespace cubist {

template <Scalar T>
class MainLoop {
 public:
  using Sum = AccumulatorOf<T>;

  /// The left operand has `rows`. With a `second_half`, the right half of each tile takes the
  /// columns that much further on.
  MainLoop(Scope& s, const PipelineConfig& config, TileSource<T> lhs, TileSource<T> rhs,
           const Size& rows, const std::optional<Size>& second_half)
      : config_(config),
        lhs_(std::move(lhs)),
        rhs_(std::move(rhs)),
        loaded_rows_(rows_to_load(s, rows)),
        second_half_(second_half),
        ring_(s, {.depth = config.stage_count(s.target()), .teams_take_turns = config.ping_pong},
              spec(config.tile_rows, 1, lhs_.major,
                   {.blocks = config.cluster_columns, .rank_step = config.cluster_rows}),
              spec(config.tile_columns, halves(), rhs_.major, {.blocks = config.cluster_rows})) {}

  [[nodiscard]] int step_depth() const { return config_.step_bytes / static_cast<int>(sizeof(T)); }
  [[nodiscard]] Size steps() const { return ceil_div(lhs_.depth, step_depth()); }

  void load(const WorkTile& work) const {
    for (const auto step : Scope::current().range(work.steps)) {
      const auto load_step = [&](SlotLoads& loads, const SharedTile<T>& lhs,
                                 const SharedTile<T>& rhs) {
        const auto load_part = [&](const TileSource<T>& source, const SharedTile<T>& tile,
                                   const TilePosition& corner) {
          source.load(loads, tile, corner);
        };
        for_each_part(work, step, lhs, rhs, load_part);
      };
      ring_.fill(load_step);
    }
  }

  /// Brings a tile's first operands into L2, for a product of these extents.
  void prefetch(const WorkTile& work, const Size& rows, const Size& columns) const {
    const bool is_one_row =
        rows.known().value_or(lhs_.most_rows.value_or(config_.tile_rows + 1)) <= config_.tile_rows;
    const bool is_one_column =
        columns.known().value_or(rhs_.most_rows.value_or(config_.tile_columns + 1)) <=
        config_.tile_columns;
    const int lhs_steps =
        steps_to_prefetch(config_.tile_rows, config_.cluster_columns, is_one_column);
    const int rhs_steps = steps_to_prefetch(config_.tile_columns, config_.cluster_rows, is_one_row);
    Scope& s = Scope::current();
    for (const auto step : s.range(min(work.steps, std::max(lhs_steps, rhs_steps)))) {
      const auto prefetch_part = [&](const TileSource<T>& source, const SharedTile<T>& tile,
                                     const TilePosition& corner) {
        const int count = &source == &lhs_ ? lhs_steps : rhs_steps;
        const auto start = [&] { source.prefetch(tile, corner); };
        if (source.prefetch && count > 0) {
          s.if_(step < count, start);
        }
      };
      for_each_part(work, step, ring_.template model<0>(), ring_.template model<1>(),
                    prefetch_part);
    }
  }

  /// Sets `sum` to the product for the team's rows. `meanwhile(step)` runs under each step's MMAs.
  void multiply(Accumulator<Sum>& sum, const WorkTile& work, const Value<i32>& first_row,
                FunctionRef<void(const Value<i32>&)> meanwhile) const {
    const int rows = config_.team_rows();
    // Discarding the old sum saves zeroing it, but keeps its registers taken through the epilogue.
    // With split-K a block has one tile, and zeroes its sum while it waits for the first loads.
    const bool discards = config_.splits * config_.cluster_layers == 1 &&
                          config_.sum_registers() <= 160 && !needs_promotion(dtype_of<T>);
    const auto zero = [&] { sum = RegisterTile<Sum>::filled(rows, config_.tile_columns, 0); };
    if (!discards) {
      zero();
    } else if (work.may_be_empty) {
      Scope::current().if_(work.steps <= 0, zero);
    }
    std::optional<Accumulator<Sum>> partial;
    if (needs_promotion(dtype_of<T>)) {
      partial.emplace(RegisterTile<Sum>::filled(rows, promoted_columns(), 0), "partial");
    }
    const auto multiply_step = [&](const Value<i32>& step, const SharedTile<T>& lhs,
                                   const SharedTile<T>& rhs) {
      if (partial) {
        add_promoted(sum, *partial, lhs.rows(first_row, rows), rhs);
      } else {
        mma_async(sum, lhs.rows(first_row, rows), rhs.transposed(),
                  {.accumulate = discards ? step > 0 : Value<bool>{true}});
      }
      meanwhile(step);
    };
    ring_.consume(work.steps, multiply_step);
  }

  // A slot can carry an epilogue's input in the memory of its left tile, unless that is multicast.

  static constexpr int room_bytes = 128;

  void send_input(FunctionRef<void(SlotLoads&, const SharedTile<u8>&)> describe) const {
    const auto describe_room = [&](SlotLoads& loads, const SharedTile<T>& lhs,
                                   const SharedTile<T>& rhs) {
      describe(loads, room_of(lhs));
      if (config_.cluster_rows > 1) {
        // A few zeros from past the end of K keep the cluster's blocks in the same lap of the ring.
        const int count = 8 * config_.cluster_rows;
        rhs_.load(loads, rhs_.major == Major::k ? rhs.rows(0, count) : rhs.columns(0, count),
                  {.batch = 0, .row = 0, .column = steps() * step_depth()});
      }
    };
    ring_.fill(describe_room);
  }

  void receive_input(FunctionRef<void(const SharedTile<u8>&)> read) const {
    const auto slot = ring_.acquire();
    read(room_of(slot.tile()));
    slot.release();
  }

 private:
  [[nodiscard]] int halves() const { return second_half_ ? 2 : 1; }

  /// What no other block reads, such as a skinny product's weights, keeps DRAM busy between two
  /// kernels. Deep prefetches of anything else would only queue ahead of the first loads.
  [[nodiscard]] int steps_to_prefetch(int rows, int sharers, bool is_read_once) const {
    constexpr int bytes_between_kernels = 32768;
    if (config_.blocks_per_sm > 1) {
      return config_.stage_count(Scope::current().target());
    }
    if (sharers > 1) {
      return 0;  // it would need a tensor map of its own
    }
    return is_read_once ? std::max(bytes_between_kernels / (rows * config_.step_bytes), 1) : 1;
  }

  /// TMA is slow to fill rows with zeros, and the sums of rows past the end are never stored.
  [[nodiscard]] int rows_to_load(Scope& s, const Size& rows) const {
    if (lhs_.major != Major::k || config_.cluster_columns > 1) {
      return config_.tile_rows;
    }
    const i64 most = rows.known().value_or(lhs_.most_rows.value_or(config_.tile_rows));
    const i64 loaded = std::clamp<i64>(ceil_div(most, 8) * 8, 8, config_.tile_rows);
    if (loaded < config_.tile_rows) {
      s.require(rows <= loaded, "the product has {} rows, but this kernel was made for up to {}",
                rows, Size{loaded});
    }
    return static_cast<int>(loaded);
  }

  [[nodiscard]] TileSpec<T> spec(int rows, int parts, Major major, Multicast sharers) const {
    const TileSpec<T> tile = TileSpec<T>{rows, step_depth()}.multicast(sharers);
    if (major == Major::k) {
      return tile;
    }
    // Each part must be whole slabs.
    const int slab_bytes = std::gcd(rows / parts * static_cast<int>(sizeof(T)), 128);
    return tile.column_major().swizzled(static_cast<SwizzleWidth>(slab_bytes));
  }

  static SharedTile<u8> room_of(const SharedTile<T>& lhs) {
    return lhs.reused_as(TileSpec<u8>{lhs.rows(), room_bytes});
  }

  static Value<i32> rotated(const WorkTile& work, const Value<i32>& step) {
    if (work.rotation.known() == 0) {
      return step;
    }
    const Value<i32> ahead = step + work.rotation;
    return select(ahead < work.steps, ahead, ahead - work.steps);
  }

  void for_each_part(
      const WorkTile& work, const Value<i32>& step, const SharedTile<T>& lhs,
      const SharedTile<T>& rhs,
      FunctionRef<void(const TileSource<T>&, const SharedTile<T>&, const TilePosition&)> visit)
      const {
    const TilePosition& corner = work.corner;
    const Value<i32> k = ((work.first_step + rotated(work, step)) * step_depth()).named("k");
    visit(lhs_, lhs.rows(0, loaded_rows_),
          {.batch = work.lhs_batch, .row = corner.row, .column = k});
    const int width = config_.tile_columns / halves();
    for (int half = 0; half < halves(); ++half) {
      const Value<i32> column = corner.column + half * second_half_.value_or(0);
      visit(rhs_, rhs.rows(half * width, width),
            {.batch = work.rhs_batch, .row = column, .column = k});
    }
  }

  /// The widest tiles go in two halves, to leave registers for both sums.
  [[nodiscard]] int promoted_columns() const {
    return config_.tile_columns > 208 ? config_.tile_columns / 2 : config_.tile_columns;
  }

  void add_promoted(Accumulator<Sum>& sum, Accumulator<Sum>& partial, const SharedTile<T>& lhs,
                    const SharedTile<T>& rhs) const {
    const int width = promoted_columns();
    for (int first = 0; first < config_.tile_columns; first += width) {
      mma(partial, lhs, rhs.rows(first, width).transposed(), {.accumulate = false});
      const RegisterTile<Sum> before = sum.read();
      sum = before.with_columns(first, before.columns(first, width) + partial);
    }
  }

  PipelineConfig config_;
  TileSource<T> lhs_;
  TileSource<T> rhs_;
  int loaded_rows_;
  std::optional<Size> second_half_;
  Ring<T, T> ring_;
};

}  // namespace cubist
