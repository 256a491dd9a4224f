// A warp-specialised GEMM for Hopper: a producer feeds a ring by TMA, consumers multiply on wgmma,
// and a scheduler says which tiles.
module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

export module cubist.kernels.components:pipelined;

import cubist;
import :batches;
import :epilogue;
import :finish;
import :main_loop;
import :pipeline_config;
import :precision;
import :scheduler;
import :split_sums;
import :tile_source;
import :tile_writer;

namespace cubist {

template <Scalar Stage, Scalar C, Scalar Output>
class PipelinedKernel {
 public:
  using Sum = AccumulatorOf<Stage>;

  PipelinedKernel(Scope& s, const PipelineConfig& config, const TileScheduler<Sum>& scheduler,
                  const TileSource<Stage>& a, const TileSource<Stage>& b,
                  const OutMatrices<Output>& out, const Epilogue<C>& epilogue)
      : config_(config),
        scheduler_(scheduler),
        traits_(scheduler.traits()),
        epilogue_(epilogue),
        plan_(config, detail::transposed_if(config.swapped, out), epilogue.halves(),
              traits_.cuts_rows),
        loop_(s, config, config.swapped ? b : a, config.swapped ? a : b, plan_.out.extent(-2),
              epilogue.gate() ? std::optional{out.extent(-1)} : std::nullopt),
        chunks_(plan_.chunks()),
        routed_(input_for_the_ring()) {}

  void run(Scope& s) const {
    const auto load = [&] { produce(s); };
    const auto multiply = [&](const Value<i32>& team) { consume(s, team); };
    // The largest sums need every register that the producer can spare.
    const int registers = config_.sum_registers() > 192 && config_.consumers == 2 ? 24 : 40;
    roles(s, producer(load).with_warps(1).with_registers(registers),
          consumers(config_.consumers, multiply));
  }

 private:
  /// A whole matrix, such as C, follows a tile's operands through the ring, so that it has arrived
  /// when the MMAs end.
  [[nodiscard]] std::optional<std::size_t> input_for_the_ring() const {
    if (!config_.routes_inputs() || !traits_.finishes_every_tile || epilogue_.gate()) {
      return std::nullopt;
    }
    const auto& inputs = epilogue_.inputs();
    const auto is_routable = [&](const EpilogueInput<C>& input) {
      return input.fits_slot(chunks_.front().count, MainLoop<Stage>::room_bytes);
    };
    const auto found = std::ranges::find_if(inputs, is_routable);
    return found == inputs.end() ? std::nullopt
                                 : std::optional<std::size_t>{found - inputs.begin()};
  }

  void load_tile(const WorkTile& work) const {
    loop_.load(work);
    for (std::size_t i = 0; routed_ && i < chunks_.size(); ++i) {
      const auto load_input = [&](SlotLoads& loads, const SharedTile<u8>& room) {
        epilogue_.inputs()[*routed_].load(
            loads, room, detail::moved(work.corner, 0, chunks_[i].first), chunks_[i].count);
      };
      loop_.send_input(load_input);
    }
  }

  /// If it can be, the first tile is located and prefetched while the previous kernel still runs.
  void produce(Scope& s) const {
    std::optional<WorkTile> first;
    if (!traits_.reads_memory) {
      first.emplace(scheduler_.tile(scheduler_.items().first));
      loop_.prefetch(*first, plan_.out.extent(-2), plan_.out.extent(-1) * epilogue_.halves());
    }
    s.wait_for_previous_kernel();
    s.release_next_kernel();
    const WorkItems items = scheduler_.items();
    if (first) {
      const auto load_first = [&] { load_tile(*first); };
      s.if_(items.first < items.end, load_first);
    }
    const Size done = first ? items.stride : 0;
    for (const auto item : s.range(items.first + done, items.end, items.stride)) {
      load_tile(scheduler_.tile(item));
    }
  }

  /// In ping-pong, the teams take the block's items in turn.
  [[nodiscard]] Range<> items_for(Scope& s, const Value<i32>& team) const {
    const WorkItems items = scheduler_.items();
    if (!config_.ping_pong) {
      return s.range(items.first, items.end, items.stride);
    }
    const Value<i32> earlier_turns = team * items.stride;
    return s.range(items.first + earlier_turns, items.end, items.stride * config_.consumers);
  }

  void consume(Scope& s, const Value<i32>& team) const {
    const Value<i32> first_row = config_.ping_pong ? Value<i32>{0} : team * config_.team_rows();
    TileWriter<Output> writer{s, plan_, config_.defers_stores && config_.cluster_layers == 1,
                              traits_};
    auto sum = accumulator<Sum>(config_.team_rows(), config_.tile_columns);
    s.wait_for_previous_kernel();
    for (const auto item : items_for(s, team)) {
      const WorkTile work = scheduler_.tile(item);
      // By the third step, the stores that filled the staging buffers have left them.
      const auto after_step = [&](const Value<i32>& step) {
        writer.catch_up(step == min(work.steps - 1, 2));
      };
      loop_.multiply(sum, work, first_row, after_step);
      if (work.may_be_empty) {
        writer.catch_up(work.steps <= 0);
      }
      const auto finish_totals = [&](const RegisterTile<Sum>& totals) {
        finish(writer, work, first_row, cast<C>(totals));
      };
      scheduler_.reduce(item, sum, finish_totals);
    }
    writer.finish();
  }

  void finish(TileWriter<Output>& writer, const WorkTile& work, const Value<i32>& first_row,
              const RegisterTile<C>& sums) const {
    const TilePosition& tile = work.corner;
    detail::ProductTile<C> product{
        .corner = detail::moved(tile, first_row, tile.layer * plan_.columns),
        .output_columns = plan_.out.extent(-1),
        .transposed = config_.swapped,
        .output_rows = plan_.out.extent(-2)};
    for (int half = 0; half < epilogue_.halves(); ++half) {
      product.halves.push_back(sums.columns(half * plan_.columns, plan_.columns));
    }
    const auto read_routed = [&](const Chunk& chunk) {
      std::optional<RegisterTile<C>> values;
      const auto read_chunk = [&](const SharedTile<u8>& room) {
        values.emplace(epilogue_.inputs()[*routed_].read(room, first_row, plan_.rows, chunk.count));
      };
      loop_.receive_input(read_chunk);
      return *values;
    };
    const auto write_chunk = [&](int chunk, const RegisterTile<C>& result) {
      writer.put(product.corner, work.row_end, chunk, cast<Output>(result));
    };
    detail::finish_tile<C>(
        product, epilogue_, chunks_, write_chunk,
        routed_ ? std::optional{detail::RoutedInput<C>{*routed_, read_routed}} : std::nullopt);
  }

  PipelineConfig config_;
  const TileScheduler<Sum>& scheduler_;
  SchedulerTraits traits_;
  Epilogue<C> epilogue_;
  OutputPlan<Output> plan_;
  MainLoop<Stage> loop_;
  std::vector<Chunk> chunks_;
  std::optional<std::size_t> routed_;
};

template <MatmulPrecision MP>
void require_valid(Scope& s, const PipelineConfig& config, const TileSource<typename MP::Stage>& a,
                   const TileSource<typename MP::Stage>& b,
                   const OutMatrices<typename MP::Output>& out,
                   const Epilogue<EpilogueType<MP>>& epilogue) {
  if (const char* rule =
          config.validate(s.target(), dtype_of<typename MP::Stage>, epilogue.halves())) {
    refuse("this matmul's config breaks a rule: ", rule);
  }
  s.require(a.depth == b.depth, "the operands' K differ: {} and {}", a.depth, b.depth);
  detail::require_sums_fit<MP>(s, a.depth);
  epilogue.require_fits(s, out);
}

/// Adds the kernel, with the config's own scheduler. `out` has `config.splits` matrices for each of
/// the operands' batches.
template <Scalar Stage, Scalar C, Scalar Output>
void add_pipelined_kernel(Scope& s, const PipelineConfig& config, const TileSource<Stage>& a,
                          const TileSource<Stage>& b, const OutMatrices<Output>& out,
                          const Epilogue<C>& epilogue) {
  using Sum = AccumulatorOf<Stage>;
  const TileSpace space{
      .grid = {.rows = out.extent(config.swapped ? -1 : -2),
               .columns = out.extent(config.swapped ? -2 : -1),
               .tile_rows = config.tile_rows,
               .tile_columns = config.tile_columns / epilogue.halves(),
               .batches = batch_count(out),
               .cluster_rows = config.cluster_rows,
               .cluster_columns = config.cluster_columns,
               .cluster_layers = config.cluster_layers,
               .band = config.band,
               .persistent = config.cluster_layers == 1,
               .sets_grid = !config.stream_k},
      .steps = ceil_div(a.depth, config.step_bytes / static_cast<int>(sizeof(Stage)))};
  const auto counters =
      config.stream_k ? std::optional{stream_k_counters(s, config)} : std::nullopt;
  const auto kernel = [&] {
    s.set_blocks_per_sm(config.blocks_per_sm);
    const std::unique_ptr<TileScheduler<Sum>> scheduler =
        counters ? make_stream_k<Sum>(s, config, space, *counters)
                 : make_scheduler<Sum>(s, config, space);
    PipelinedKernel<Stage, C, Output>{s, config, *scheduler, a, b, out, epilogue}.run(s);
  };
  s.kernel("matmul", kernel);
}

/// The body of a kernel that computes `pipelined_matmul`'s tiles as your own `scheduler` deals
/// them.
export template <MatmulPrecision MP>
void pipelined_tiles(Scope& s, const PipelineConfig& config,
                     const TileScheduler<typename MP::Accumulator>& scheduler,
                     const TileSource<typename MP::Stage>& a,
                     const TileSource<typename MP::Stage>& b,
                     const OutMatrices<typename MP::Output>& out,
                     const Epilogue<EpilogueType<MP>>& epilogue = {}, Here here = {}) {
  const CallSite site{here};
  require_valid<MP>(s, config, a, b, out, epilogue);
  if (config.splits > 1 || config.cluster_layers > 1 || config.stream_k) {
    refuse(
        "splits, cluster_layers and stream_k each choose a scheduler; with your own, leave them "
        "out");
  }
  if (s.cluster_size() != config.cluster_size()) {
    refuse("the config has clusters of ", config.cluster_size(), " blocks, but the kernel has ",
           s.cluster_size(), "; call s.set_cluster_size() in the scheduler's constructor");
  }
  s.set_blocks_per_sm(config.blocks_per_sm);
  PipelinedKernel{s, config, scheduler, a, b, out, epilogue}.run(s);
}

/// Adds to the program the kernels for `out = epilogue(a * transpose(b))`, where `a` is M x K and
/// `b` is N x K. Call it outside any `s.kernel()`.
export template <MatmulPrecision MP>
void pipelined_matmul(Scope& s, const PipelineConfig& config,
                      const TileSource<typename MP::Stage>& a,
                      const TileSource<typename MP::Stage>& b,
                      const OutMatrices<typename MP::Output>& out,
                      const Epilogue<EpilogueType<MP>>& epilogue = {}, Here here = {}) {
  using Sum = MP::Accumulator;
  const CallSite site{here};
  require_valid<MP>(s, config, a, b, out, epilogue);
  if (config.splits == 1) {
    add_pipelined_kernel(s, config, a, b, out, epilogue);
    return;
  }
  // Rows of whole 32-byte sectors, which TMA can store.
  const Size columns = ceil_div(out.extent(-1) * epilogue.halves(), 8) * 8;
  const InOut<Sum, 3> parts =
      s.workspace<Sum>("partial sums", batch_count(out) * config.splits, out.extent(-2), columns);
  add_pipelined_kernel<typename MP::Stage, Sum, Sum>(s, config, a, b, parts, {});
  const auto add_parts = [&] { add_splits<Sum>(s, parts, config.splits, epilogue, out); };
  s.kernel("add_splits", add_parts);
}

/// The same for tensors: `a` [..., M, K] and `b` [..., K, N], with the batch axes of `out` or with
/// one matrix. TMA must be able to load them, along K unless their elements have 16 bits.
export template <MatmulPrecision MP>
void pipelined_matmul(Scope& s, const PipelineConfig& config,
                      const InMatrices<typename MP::Input>& a,
                      const InMatrices<typename MP::Input>& b,
                      const OutMatrices<typename MP::Output>& out,
                      const Epilogue<EpilogueType<MP>>& epilogue = {}, Here here = {}) {
  using Source = TileSource<typename MP::Stage>;
  const CallSite site{here};
  require_product(s, a, b, out, epilogue.halves());
  pipelined_matmul<MP>(s, config, Source::of(a), Source::of(b.transposed()), out, epilogue);
}

}  // namespace cubist
