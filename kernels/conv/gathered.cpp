// The implicit GEMM for every target. Each thread works out where its 16 bytes of a patch lie, and
// brings them by cp.async, so a step of K may span several taps.
module;
#include <algorithm>
#include <concepts>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

module cubist.kernels.conv;

import :signature;

namespace cubist::conv {
namespace {

/// One operand's buffers, which are filled in turn.
template <Scalar T>
class Buffers {
 public:
  /// The indices of the run at a row of the tile and a place along K; out of range for zeros.
  using Locate = FunctionRef<Coordinates<4>(const Value<i32>&, const Value<i32>&)>;

  Buffers(Scope& s, const char* name, int count, int rows, int depth)
      : layout_(SwizzledTiling::of(dtype_of<T>, rows, depth)),
        memory_(s.aligned_shared<T>(name, 1024, count, rows * depth).unchecked()) {}

  [[nodiscard]] BufferReader<T> reader(const Value<i32>& step) const {
    return {.buffer = {.start = memory_.pointer(step % memory_.extent(0), 0), .layout = layout_},
            .depth = layout_.layout.columns.extent()};
  }

  void fill(const Value<i32>& step, const In<T, 4>& source, Locate locate) const {
    const StageBuffer<T> buffer = reader(step).buffer;
    const auto start = [&](const Value<i32>& outer, const Value<i32>& inner, int further) {
      const Coordinates<4> at = locate(outer + further, step * buffer.inner() + inner);
      const std::vector<Index>& i = at.indices;
      copy_async(buffer.at(outer, inner, further),
                 source.unchecked().pointer(i[0], i[1], i[2], i[3]), 16,
                 select(source.contains(at), 16U, 0U));
    };
    for_each_run(buffer.outer(), buffer.inner(), StageBuffer<T>::run, 1, start);
  }

 private:
  SwizzledLayout layout_;
  InOut<T, 2> memory_;
};

template <Scalar T>
ProductTile<f32> multiply(Scope& s, const Conv2dProblem& problem, const Stage& stage,
                          const In<T, 4>& x, const In<T, 4>& weight, const TilePosition& tile) {
  using Level = WarpPerTile<std::conditional_t<std::same_as<T, f32>, FmaTile, TensorCoreTile>>;
  const ConvWindow& window = problem.window;
  const int channels = padded_channels(problem);
  const int rows = stage_extent(stage, InputIdent::lhs);
  const int columns = stage_extent(stage, InputIdent::rhs);
  const int halves = halves_of(problem.activation);
  const int output_columns = problem.filters() / halves;
  const int step_bytes = (rows + halves * columns) * stage.tile.k * static_cast<int>(sizeof(T));
  const int depth = 6 * step_bytes < s.target().shared_bytes ? 3 : 2;  // for two blocks on an SM
  const Buffers<T> patches{s, "patches", depth, rows, stage.tile.k};
  std::deque<Buffers<T>> filters;
  for (int half = 0; half < halves; ++half) {
    filters.emplace_back(s, "filters", depth, columns, stage.tile.k);
  }
  const i64 steps = ceil_div(i64{window.taps()} * channels, stage.tile.k);

  const auto fill = [&](const Value<i32>& step) {
    s.if_(step < steps, [&] {
      patches.fill(step, x, [&](const Value<i32>& row, const Value<i32>& k) {
        const ConvWindow::Origin origin = window.origin(tile.row + row);
        const Value<i32> tap = k / channels;
        return Coordinates<4>{
            origin.image,
            select(tap < window.taps(),
                   origin.row + tap / window.across.taps * window.down.dilation, -1),
            origin.column + tap % window.across.taps * window.across.dilation,
            tile.batch * channels + k % channels};
      });
      for (int half = 0; half < halves; ++half) {
        const Value<i32> first =
            tile.batch * problem.filters() + tile.column + half * output_columns;
        filters[half].fill(step, weight, [&](const Value<i32>& row, const Value<i32>& k) {
          const Value<i32> tap = k / channels;
          return Coordinates<4>{first + row, tap / window.across.taps, tap % window.across.taps,
                                k % channels};
        });
      }
    });
    copy_async_commit();
  };

  std::deque<Accumulator<f32>> sums;
  for (int half = 0; half < halves; ++half) {
    sums.push_back(accumulator<f32>(stage.tile.m, stage.tile.n));
  }
  for (int step = 0; step < depth - 1; ++step) {
    fill(step);
  }
  for (const auto step : s.range(steps)) {
    copy_async_wait(depth - 2);
    s.sync_block();
    fill(step + (depth - 1));
    for (int half = 0; half < halves; ++half) {
      Level::multiply(stage, sums[half], patches.reader(step), filters[half].reader(step));
    }
  }
  const GridPosition own = Level::corner(stage);
  ProductTile<f32> product{.corner = detail::moved(tile, own.row, own.column),
                           .output_columns = output_columns};
  for (const Accumulator<f32>& sum : sums) {
    product.halves.push_back(sum.read());
  }
  return product;
}

template <MatmulPrecision MP>
Program program_in(const Target& target, const Conv2dProblem& problem, const Stage& stage) {
  using Input = In<typename MP::Input, 4>;
  using T = MP::Stage;
  const auto kernel = [&](Scope& s, Input x, Input weight, OutMatrices<typename MP::Output> out,
                          const Finishing<typename MP::Output>& finishing) {
    const In<T, 4> images = in_runs<T>(s, "x", x, problem);
    const In<T, 4> filters = in_runs<T>(s, "weight", weight, problem);
    s.kernel("conv2d", [&] {
      const BlockPerTile blocks{s,
                                {.rows = out.extent(1),
                                 .columns = out.extent(2),
                                 .tile_rows = stage_extent(stage, InputIdent::lhs),
                                 .tile_columns = stage_extent(stage, InputIdent::rhs),
                                 .batches = out.extent(0)}};
      s.wait_for_previous_kernel();
      const auto work = [&] {
        blocks.for_each_tile([&](const TilePosition& tile) {
          finish_and_store(multiply(s, problem, stage, images, filters, tile), finishing.epilogue(),
                           out);
        });
      };
      roles(s, consumers(stage.warp_rows * stage.warp_columns, work).with_warps(1));
    });
  };
  return expand_conv2d(target, problem, kernel);
}

}  // namespace

Program program_for(const Target& target, const Conv2dProblem& problem, const Stage& config) {
  const auto make = [&]<MatmulPrecision MP>(MP /*precision*/) {
    return program_in<MP>(target, problem, config);
  };
  if (problem.x.dtype == DType::f32) {
    return problem.tf32 ? make(Precision<f32, f32, tf32>{}) : make(Precision<f32>{});
  }
  return with_narrow_precision(problem, make);
}

}  // namespace cubist::conv
