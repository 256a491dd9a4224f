// The matmul for every target, and its top level.
module;
#include <concepts>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

export module cubist.kernels.components:buffered;

import cubist;
import :batches;
import :buffer_loader;
import :epilogue;
import :epilogues;
import :finish;
import :global_matmul;
import :precision;
import :stage;

export namespace cubist {

/// The batch level. Making one sets the grid, and `for_each_tile` gives a block its tiles. One that
/// gives it several must put a barrier between them, after a proxy fence if copies are in bulk.
template <class Level>
concept BatchMatmul = std::constructible_from<Level, Scope&, TileGrid> &&
                      requires(const Level& level, FunctionRef<void(const TilePosition&)> body) {
                        level.for_each_tile(body);
                      };

/// In an order that shares operands in L2.
class BlockPerTile {
 public:
  BlockPerTile(Scope& s, const TileGrid& grid) : schedule_(s, not_persistent(grid)) {}

  void for_each_tile(FunctionRef<void(const TilePosition&)> body) const {
    body(schedule_.position(Scope::current().block_index()));
  }

 private:
  static TileGrid not_persistent(TileGrid grid) {
    grid.persistent = false;
    return grid;
  }

  TileSchedule schedule_;
};

template <MatmulPrecision MP>
struct BufferedOperands {
  InMatrices<typename MP::Input> a;  ///< [..., M, K], with the batch axes of `out` or one matrix
  InMatrices<typename MP::Input> b;  ///< [..., K, N]
  OutMatrices<typename MP::Output> out;
  Epilogue<EpilogueType<MP>> epilogue;

  /// Of one element each, for an operand that is quantized.
  std::optional<In<f32>> a_scale;
  std::optional<In<f32>> b_scale;
};

/// One of a block's tiles, from the operands to the output. Each warp is a team.
template <MatmulPrecision MP, class Global>
void multiply_tile(Global& global, const BufferedOperands<MP>& operands, const TilePosition& tile) {
  using C = EpilogueType<MP>;
  const auto quantization = [](const std::optional<In<f32>>& scale) {
    return scale ? std::optional{Quantization{(*scale)(0)}} : std::nullopt;
  };
  BlockJob<typename MP::Input> job{.lhs = matrix_of(operands.a, tile.batch),
                                   .rhs = matrix_of(operands.b, tile.batch),
                                   .row = tile.row,
                                   .lhs_quantization = quantization(operands.a_scale),
                                   .rhs_quantization = quantization(operands.b_scale)};
  for (int half = 0; half < operands.epilogue.halves(); ++half) {
    job.columns.push_back(tile.column + half * operands.out.extent(-1));
  }
  const WarpSums<typename MP::Accumulator> warp = global.run(job);

  detail::ProductTile<C> product{.corner =
                                     detail::moved(tile, warp.corner.row, warp.corner.column)};
  for (const auto& sums : warp.sums) {
    product.halves.push_back(cast<C>(sums));
  }
  const Epilogue<C> dequantize =
      warp.scale ? epilogues::scale(cast<C>(*warp.scale)) : Epilogue<C>{};
  detail::finish_and_store(product, dequantize.then(operands.epilogue), operands.out);
}

/// Adds to the program a kernel for `out = epilogue(a * b)`. Call it outside any `s.kernel()`.
template <MatmulPrecision MP, class Global, BatchMatmul Batch = BlockPerTile, StageConfig S>
  requires GlobalMatmul<Global, MP, S>
void buffered_matmul(Scope& s, const S& config, const BufferedOperands<MP>& operands,
                     Here here = {}) {
  const CallSite site{here};
  const int halves = operands.epilogue.halves();
  if (const char* rule = validate_stage(config, s.target(), dtype_of<typename MP::Stage>, halves)) {
    refuse("this matmul's config breaks a rule: ", rule);
  }
  if (Integer<typename MP::Output> && (operands.a_scale || operands.b_scale)) {
    refuse("the product of quantized operands needs a float output");
  }
  require_product(s, operands.a, operands.b, operands.out, halves);
  detail::require_sums_fit<MP>(s, operands.a.extent(-1));
  operands.epilogue.require_fits(s, operands.out);
  const auto body = [&] {
    const Batch batch{s, TileGrid{.rows = operands.out.extent(-2),
                                  .columns = operands.out.extent(-1),
                                  .tile_rows = stage_extent(config, InputIdent::lhs),
                                  .tile_columns = stage_extent(config, InputIdent::rhs),
                                  .batches = batch_count(operands.out)}};
    s.wait_for_previous_kernel();
    const auto work = [&] {
      Global global{s, config};
      const auto multiply = [&](const TilePosition& tile) {
        multiply_tile(global, operands, tile);
      };
      batch.for_each_tile(multiply);
    };
    roles(s, consumers(config.tile_count().m * config.tile_count().n, work).with_warps(1));
  };
  s.kernel("matmul", body);
}

}  // namespace cubist
