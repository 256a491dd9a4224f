// Stream-K, in its hybrid form: data-parallel waves, and then one to two waves of tiles whose steps
// of K are cut into an equal run for each cluster.
//
// A block that has only a part of a tile leaves its sums in the workspace, and counts itself in.
// The last to arrive adds up all the parts in a fixed order, and runs the epilogue. So results
// repeat exactly, and since no block ever waits for another, they need not all be resident.
module;
#include <algorithm>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.components;

namespace cubist {
namespace {

/// One block reads all of a tile's parts, so runs are not cut shorter than this allows.
constexpr int most_runs_in_a_tile = 8;
constexpr int fewest_steps_in_a_run = 4;

template <Scalar Sum>
class StreamK : public TileScheduler<Sum> {
 public:
  StreamK(Scope& s, const PipelineConfig& config, const TileSpace& space,
          const InOut<i32>& counters)
      : teams_(config.teams_per_tile()),
        schedule_(s, space.grid),
        real_steps_(space.steps),
        steps_(max(space.steps, 1)),
        clusters_(s.resident_clusters()),
        waves_(max(schedule_.item_count() / clusters_ - 1, 0)),
        total_((schedule_.item_count() - waves_ * clusters_) * steps_),
        run_(max(ceil_div(total_, clusters_), shortest_run(steps_))),
        counters_(counters.unchecked()),
        parts_(s.workspace<Sum>("stream-K parts", most_blocks(s), 2, teams_,
                                config.sum_registers() / 4, warpgroup_size * 4)
                   .unchecked()),
        seen_(s.aligned_shared<i32>("stream-K arrivals", 4, config.consumers, 2).unchecked()) {
    s.require(run_ * (clusters_ + 1) + steps_ <= std::numeric_limits<i32>::max(),
              "stream-K cannot count {} steps of K in 32 bits; use a config without it", total_);
    s.grid(select(waves_ > 0, clusters_, ceil_div(total_, run_)) * s.cluster_size());
  }

  [[nodiscard]] SchedulerTraits traits() const override {
    return {.reads_memory = false, .finishes_every_tile = false};
  }

  [[nodiscard]] WorkItems items() const override {
    const Run run = own_run();
    return {.first = 0, .end = waves_ + run.end_tile - quotient(run.begin, steps_)};
  }

  [[nodiscard]] WorkTile tile(const Value<i32>& item) const override {
    const Part part = part_of(item);
    const TilePosition corner = schedule_.position(part.tile);
    const bool may_be_empty = real_steps_.known().value_or(0) == 0;
    const Value<i32> steps = part.end - part.first;
    return {.corner = corner,
            .lhs_batch = corner.batch,
            .rhs_batch = corner.batch,
            .first_step = part.first,
            .steps = may_be_empty ? min(steps, Value<i32>{real_steps_}) : steps,
            .may_be_empty = may_be_empty,
            .rotation = rotation_of(part)};
  }

  void reduce(const Value<i32>& item, Accumulator<Sum>& sums,
              TileScheduler<Sum>::Finish finish) const override {
    Scope& s = Scope::current();
    const Part part = part_of(item);
    s.if_(part.end - part.first < steps_, [&] {
      const Sharers sharers{.first = quotient(part.origin, run_),
                            .last = quotient(part.origin + (steps_ - 1), run_)};
      // On to the next item. A flag instead would be live while the parts' loads fill the
      // registers.
      s.if_(!arrive(sharers, sums), [&] { s.continue_(); });
      add_parts(sharers, sums);
    });
    finish(sums.read());
  }

 private:
  /// A cluster's steps, numbered through all the tiles after the data-parallel waves.
  struct Run {
    Value<i32> begin;
    Value<i32> end;
    Value<i32> end_tile;
  };

  struct Part {
    Value<i32> tile;
    Value<i32> origin;  ///< the number of the tile's first step
    Value<i32> first;   ///< within the tile
    Value<i32> end;
    Value<i32> start_time;  ///< how many of the run's steps come before it
  };

  /// The clusters that have parts of a tile.
  struct Sharers {
    Value<i32> first;
    Value<i32> last;
  };

  static Size shortest_run(const Size& steps) {
    return min(steps, max(ceil_div(steps, most_runs_in_a_tile), fewest_steps_in_a_run));
  }

  static Value<i32> quotient(const Value<i32>& dividend, const Size& divisor) {
    return FastDivisor{divisor}.divide(dividend).quotient;
  }

  [[nodiscard]] Size most_blocks(const Scope& s) const {
    return min(s.sm_count() * s.blocks_per_sm(),
               schedule_.item_count() * (most_runs_in_a_tile * s.cluster_size()));
  }

  [[nodiscard]] Run own_run() const {
    const Value<i32> begin = min(Scope::current().cluster_index() * run_, Value<i32>{total_});
    const Value<i32> end = min(begin + run_, Value<i32>{total_});
    return {.begin = begin, .end = end, .end_tile = quotient(end + (steps_ - 1), steps_)};
  }

  /// A run's tiles go last first. The start of a tile is then ready long before the next cluster
  /// comes to its end, and all clusters move through K in a few fronts, whose loads meet in L2.
  [[nodiscard]] Part part_of(const Value<i32>& item) const {
    const Run run = own_run();
    const Value<bool> is_whole = item < waves_;
    const Value<i32> number = run.end_tile - 1 - max(item - waves_, 0);
    const Value<i32> origin = number * steps_;
    const Value<i32> end =
        select(is_whole, Value<i32>{steps_}, min(run.end - origin, Value<i32>{steps_}));
    return {.tile = select(is_whole, item * clusters_ + Scope::current().cluster_index(),
                           waves_ * clusters_ + number),
            .origin = origin,
            .first = select(is_whole, 0, max(run.begin - origin, 0)),
            .end = end,
            .start_time = select(is_whole, 0, run.end - origin - end)};
  }

  /// A tile's first and last parts are in step with those of other tiles. This brings in a whole
  /// tile that starts late, and a part from the middle of one.
  [[nodiscard]] Value<i32> rotation_of(const Part& part) const {
    const Value<i32> late = select(part.start_time < steps_, part.start_time, 0);
    const Value<i32> offset = FastDivisor{run_}.divide(part.first).remainder;
    return select(part.first == 0, late,
                  select((part.end < steps_) & (offset > 0), run_ - offset, 0));
  }

  [[nodiscard]] Value<i32> team_in_tile() const {
    return teams_ == 1 ? Value<i32>{0} : current_team().index;
  }

  [[nodiscard]] static Value<i32> block_in(const Value<i32>& cluster) {
    const Scope& s = Scope::current();
    return cluster * s.cluster_size() + s.cluster_rank();
  }

  /// A block leaves at most two parts: the start of a tile, and one other.
  [[nodiscard]] InOut<Sum, 2> part_from(const Value<i32>& cluster, const Sharers& sharers) const {
    return parts_.select(0, block_in(cluster))
        .select(0, cast<i32>(cluster == sharers.first))
        .select(0, team_in_tile());
  }

  /// Whether all the other parts are there. If not, this team's is left for the last to arrive.
  [[nodiscard]] Value<bool> arrive(const Sharers& sharers, const Accumulator<Sum>& sums) const {
    Scope& s = Scope::current();
    const Team team = current_team();
    const Value<i32> others = sharers.last - sharers.first;
    const Pointer<i32> counter =
        counters_.pointer(block_in(sharers.first) * teams_ + team_in_tile());
    const auto in_all_threads = [&](int cell, FunctionRef<Value<i32>()> count) {
      s.if_(team.thread == 0, [&] { seen_(team.index, cell) = count(); });
      sync_team();
      // The shuffle lets the compiler know that the branches on it are uniform.
      return shuffle(Value<i32>{seen_(team.index, cell)}, 0);
    };

    // The end of a tile in two parts most likely finds the other, and then need not be stored.
    Var<i32> arrived{0, "arrived"};
    s.if_((others == 1) & (s.cluster_index() == sharers.last), [&] {
      arrived =
          in_all_threads(0, [&] { return atomic_load(counter, {.order = MemoryOrder::acquire}); });
    });
    s.if_(arrived < others, [&] {
      const InOut<Sum, 2> own = part_from(s.cluster_index(), sharers);
      const std::vector<Value<Sum>> elements = sums.read().elements();
      for (int line = 0; line < own.extent(0).fixed(); ++line) {
        own.store({line, team.thread * 4},
                  Line<Sum, 4>::generate([&](int i) { return elements[4 * line + i]; }));
      }
      sync_team();
      arrived = in_all_threads(
          1, [&] { return atomic_add(counter, 1, {.order = MemoryOrder::acq_rel}); });
    });
    return arrived == others;
  }

  /// From the last part to the first. The first addition commutes, so a team that has one of its
  /// two terms starts from its own registers; any other starts from minus zero, which adds nothing.
  void add_parts(const Sharers& sharers, Accumulator<Sum>& sums) const {
    Scope& s = Scope::current();
    const int rows = sums.read().rows();
    const int columns = sums.read().columns();
    const Value<bool> keeps_own = s.cluster_index() >= sharers.last - 1;
    s.if_(!keeps_own, [&] { sums = RegisterTile<Sum>::filled(rows, columns, -Sum{0}); });
    for (const auto back : s.range(sharers.last - sharers.first + 1)) {
      const Value<i32> cluster = sharers.last - back;
      s.if_(!keeps_own | (cluster != s.cluster_index()), [&] {
        const InOut<Sum, 2> part = part_from(cluster, sharers);
        std::vector<Value<Sum>> elements;
        for (int line = 0; line < part.extent(0).fixed(); ++line) {
          const Line<Sum, 4> loaded = part.template load<4>({line, current_team().thread * 4});
          elements.insert(elements.end(), {loaded[0], loaded[1], loaded[2], loaded[3]});
        }
        sums += RegisterTile<Sum>::from_elements(rows, columns, elements);
      });
    }
  }

  int teams_;
  TileSchedule schedule_;
  Size real_steps_;
  Size steps_;  ///< at least 1, so that tiles are dealt even if K is 0
  Size clusters_;
  Size waves_;  ///< data-parallel ones
  Size total_;  ///< steps after those
  Size run_;
  InOut<i32> counters_;  ///< for each team of each block that has the start of a tile
  InOut<Sum, 5> parts_;
  InOut<i32, 2> seen_;
};

}  // namespace

// A zeroed workspace would take a memset, which PDL does not overlap with the kernels around it.
InOut<i32> stream_k_counters(Scope& s, const PipelineConfig& config) {
  const Size count = s.sm_count() * (config.blocks_per_sm * config.teams_per_tile());
  const InOut<i32> counters = s.workspace<i32>("stream-K counters", count);
  s.kernel("clear_counters", [&] {
    s.grid(1, warp_size);
    s.release_next_kernel();
    s.wait_for_previous_kernel();
    for (const auto i : s.range(s.thread_index(), count, warp_size)) {
      counters(i) = 0;
    }
  });
  return counters;
}

template <Scalar Sum>
std::unique_ptr<TileScheduler<Sum>> make_stream_k(Scope& s, const PipelineConfig& config,
                                                  const TileSpace& space,
                                                  const InOut<i32>& counters) {
  return std::make_unique<StreamK<Sum>>(s, config, space, counters);
}

template std::unique_ptr<TileScheduler<f32>> make_stream_k(Scope&, const PipelineConfig&,
                                                           const TileSpace&, const InOut<i32>&);
template std::unique_ptr<TileScheduler<i32>> make_stream_k(Scope&, const PipelineConfig&,
                                                           const TileSpace&, const InOut<i32>&);

}  // namespace cubist
