// Hopper's matmul: persistent blocks, a producer that feeds a ring by TMA, and consumers on wgmma.
module;
#include <algorithm>
#include <cstddef>
#include <functional>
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
import :split_sums;
import :tile_source;
import :tile_writer;

namespace cubist {

/// One kernel. The output has `config.splits` matrices for each of the operands' batches.
template <Scalar Stage, Scalar C, Scalar Output>
class PipelinedKernel {
 public:
  PipelinedKernel(Scope& s, const PipelineConfig& config, const TileSource<Stage>& a,
                  const TileSource<Stage>& b, const OutMatrices<Output>& out,
                  const Epilogue<C>& epilogue)
      : config_(config),
        epilogue_(epilogue),
        plan_(config, detail::transposed_if(config.swapped, out), epilogue.halves()),
        schedule_(make_schedule(s)),
        loop_(s, config, config.swapped ? b : a, config.swapped ? a : b, plan_.out.extent(-2),
              epilogue.gate() ? std::optional{out.extent(-1)} : std::nullopt),
        chunks_(plan_.chunks()),
        routed_(input_for_the_ring()) {}

  void run(Scope& s) const {
    const auto load = [&] { produce(s); };
    const auto multiply = [&](const Value<i32>& team) { consume(s, team); };
    roles(s, producer(load).with_warps(1), consumers(config_.consumers, multiply));
  }

 private:
  using Sum = AccumulatorOf<Stage>;

  [[nodiscard]] TileSchedule make_schedule(Scope& s) const {
    s.set_blocks_per_sm(config_.blocks_per_sm);
    return {s,
            {.rows = plan_.out.extent(-2),
             .columns = plan_.out.extent(-1),
             .tile_rows = config_.tile_rows,
             .tile_columns = config_.tile_columns / epilogue_.halves(),
             .batches = batch_count(plan_.out),
             .cluster_rows = config_.cluster_rows,
             .cluster_columns = config_.cluster_columns,
             .cluster_layers = config_.cluster_layers,
             .band = config_.band,
             .persistent = config_.cluster_layers == 1}};
  }

  /// A whole matrix, such as C, follows a tile's operands through the ring, so that it has arrived
  /// when the MMAs end.
  [[nodiscard]] std::optional<std::size_t> input_for_the_ring() const {
    if (!config_.routes_inputs() || epilogue_.gate()) {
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

  [[nodiscard]] int parts_of_k() const { return config_.splits * config_.cluster_layers; }

  [[nodiscard]] TileJob job_for(const TilePosition& tile) const {
    if (parts_of_k() == 1) {
      return {.corner = tile, .first_step = 0, .steps = loop_.steps()};
    }
    const Size share = ceil_div(loop_.steps(), parts_of_k());
    const Value<i32> first = (tile.batch % config_.splits + tile.layer) * share;
    return {
        .corner = {.batch = tile.batch / config_.splits, .row = tile.row, .column = tile.column},
        .first_step = first,
        .steps = clamp(loop_.steps() - first, 0, share)};
  }

  void produce(Scope& s) const {
    if (config_.blocks_per_sm > 1) {
      loop_.prefetch(job_for(schedule_.position(s.cluster_index())));
    }
    s.wait_for_previous_kernel();
    s.release_next_kernel();
    for (const auto tile : schedule_.tiles()) {
      loop_.load(job_for(tile));
      for (std::size_t i = 0; routed_ && i < chunks_.size(); ++i) {
        const auto load_input = [&](SlotLoads& loads, const SharedTile<u8>& room) {
          epilogue_.inputs()[*routed_].load(loads, room, detail::moved(tile, 0, chunks_[i].first),
                                            chunks_[i].count);
        };
        loop_.send_other(load_input);
      }
    }
  }

  void consume(Scope& s, const Value<i32>& team) const {
    const Value<i32> first_row = config_.ping_pong ? Value<i32>{0} : team * config_.team_rows();
    const i64 steps = parts_of_k() == 1 ? loop_.steps().known().value_or(0) : 0;
    TileWriter<Output> writer{s, plan_, config_.defers_stores && steps > 0};
    auto sum = accumulator<Sum>(config_.team_rows(), config_.tile_columns);
    const auto work_on = [&](const TilePosition& tile) {
      const auto after_step = [&](const Value<i32>& step) {
        writer.catch_up(step == std::min<i64>(2, steps - 1));
      };
      // By the third step, the stores that filled the staging buffers have left them.
      loop_.multiply(sum, job_for(tile), first_row, after_step);
      finish(s, writer, tile, first_row, sum.read());
    };

    s.wait_for_previous_kernel();
    if (config_.ping_pong) {
      for (const auto tile : schedule_.tiles_in_turn()) {
        work_on(tile);
      }
    } else {
      for (const auto tile : schedule_.tiles()) {
        work_on(tile);
      }
    }
    writer.finish();
  }

  void finish(Scope& s, TileWriter<Output>& writer, const TilePosition& tile,
              const Value<i32>& first_row, const RegisterTile<Sum>& own_sums) const {
    const RegisterTile<C> sums =
        cast<C>(config_.cluster_layers > 1 ? add_across_cluster(s, own_sums) : own_sums);
    ProductTile<C> product{.corner = detail::moved(tile, first_row, tile.layer * plan_.columns),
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
      loop_.receive_other(read_chunk);
      return *values;
    };
    const auto write_chunk = [&](int chunk, const RegisterTile<C>& result) {
      writer.put(product.corner, chunk, cast<Output>(result));
    };
    finish_tile<C>(product, epilogue_, chunks_, write_chunk,
                   routed_ ? std::optional{RoutedInput<C>{*routed_, read_routed}} : std::nullopt);
  }

  PipelineConfig config_;
  Epilogue<C> epilogue_;
  OutputPlan<Output> plan_;
  TileSchedule schedule_;
  MainLoop<Stage> loop_;
  std::vector<Chunk> chunks_;
  std::optional<std::size_t> routed_;
};

/// Adds to the program the kernels for `out = epilogue(a * transpose(b))`, where `a` is M x K and
/// `b` is N x K. Call it outside any `s.kernel()`.
export template <MatmulPrecision MP>
void pipelined_matmul(Scope& s, const PipelineConfig& config,
                      const TileSource<typename MP::Stage>& a,
                      const TileSource<typename MP::Stage>& b,
                      const OutMatrices<typename MP::Output>& out,
                      const Epilogue<EpilogueType<MP>>& epilogue = {}, Here here = {}) {
  using Stage = MP::Stage;
  using Sum = MP::Accumulator;
  const CallSite site{here};
  if (const char* rule = config.validate(s.target(), dtype_of<Stage>, epilogue.halves())) {
    refuse("this matmul's config breaks a rule: ", rule);
  }
  s.require(a.depth == b.depth, "the operands' K differ: {} and {}", a.depth, b.depth);
  detail::require_sums_fit<MP>(s, a.depth);
  epilogue.require_fits(s, out);
  if (config.splits == 1) {
    const auto whole = [&] { PipelinedKernel{s, config, a, b, out, epilogue}.run(s); };
    s.kernel("matmul", whole);
    return;
  }
  // Rows of whole 32-byte sectors, which TMA can store.
  const Size columns = ceil_div(out.extent(-1) * epilogue.halves(), 8) * 8;
  const InOut<Sum, 3> parts =
      s.workspace<Sum>("partial sums", batch_count(out) * config.splits, out.extent(-2), columns);
  const auto in_parts = [&] {
    PipelinedKernel<Stage, Sum, Sum>{s, config, a, b, parts, {}}.run(s);
  };
  s.kernel("matmul", in_parts);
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
