// Implicit GEMM on cp.async, for every target. Each thread computes the address of its 16 bytes of
// a patch, so a step of K may span several taps.
module;
#include <algorithm>
#include <concepts>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.conv;

import cubist.kernels.fused;
import :internal;
import :packing;

namespace cubist::conv {
namespace {

/// A loading strategy for a matrix, of pixels or filters by K, whose vectors lie in `tensor`.
template <Scalar T>
struct Gathering {
  using Layout = SwizzledTiling;
  static constexpr bool zeroes_overhang = true;

  In<T, 4> tensor;

  /// The indices of the matrix's element; out of range for a zero.
  std::function<Coordinates<4>(const Value<i32>& row, const Value<i32>& k)> locate;

  [[nodiscard]] In<T, 2> matrix(const Size& rows, const Size& depth) const {
    const auto read = [*this](const Value<i32>& row, const Value<i32>& k) {
      return tensor.load_or(locate(row, k), 0);
    };
    return VirtualTensor<T, 2>{"gathered", {rows, depth}, read};
  }

  void fill(const BufferFill<T, T>& job, AsyncCopyGroups& /*mechanism*/) const {
    const auto start = [&](const Pointer<T>& place, const Value<i32>& row, const Value<i32>& k) {
      const Coordinates<4> at = locate(job.outer + row, max(job.inner, 0) + k);
      const std::vector<Index>& i = at.indices;
      copy_async(place, tensor.unchecked().pointer(i[0], i[1], i[2], i[3]), 16,
                 select(tensor.contains(at), 16U, 0U));
    };
    // The fill past the last step is never read, and with few steps its arithmetic would count.
    Scope::current().if_(job.inner < job.source.extent(1),
                         [&] { for_each_vector(job.buffer, start); });
  }
};

template <Scalar T, Scalar Result>
void multiply(Scope& s, const Conv2dProblem& problem, const Stage& stage, const In<T, 4>& x,
              const In<T, 4>& weight, const OutMatrices<Result>& out, const Epilogue<>& epilogue,
              const TilePosition& tile) {
  const ConvWindow& window = problem.window;
  const int channels = padded_channels(problem);
  const auto in_image = [&](const Value<i32>& pixel, const Value<i32>& k) {
    const ConvWindow::Origin origin = window.origin(pixel);
    const Value<i32> tap = k / channels;
    const Value<i32> row = origin.row + tap / window.across.taps * window.down.dilation;
    return Coordinates<4>{origin.image, select(tap < window.taps(), row, -1),
                          origin.column + tap % window.across.taps * window.across.dilation,
                          tile.batch * channels + k % channels};
  };
  const auto in_weight = [&](const Value<i32>& filter, const Value<i32>& k) {
    const Value<i32> tap = k / channels;
    return Coordinates<4>{tile.batch * problem.filters() + filter, tap / window.across.taps,
                          tap % window.across.taps, k % channels};
  };
  const Gathering<T> patches{x, in_image};
  const Gathering<T> filters{weight, in_weight};
  const i64 depth = i64{window.taps()} * channels;
  DoubleBuffered<Precision<T, f32>, Stage, AsyncCopyGroups, Gathering<T>> global{s, stage, patches,
                                                                                 filters};
  multiply_tile<Precision<T, Result>>(
      global,
      {patches.matrix(out.extent(1), depth), filters.matrix(problem.filters(), depth).transposed(),
       out, epilogue},
      tile);
}

template <MatmulPrecision MP>
void convolve(Scope& s, const Conv2dProblem& problem, const Stage& stage, const Staged& staged,
              const Epilogue<>& epilogue) {
  using Input = MP::Input;
  using T = MP::Stage;
  const In<T, 4> images = aligned_channels<T>(s, "x", staged.x.as<Input, 4>(), problem);
  const In<T, 4> filters = aligned_channels<T>(s, "weight", staged.weight.as<Input, 4>(), problem);
  const OutMatrices<typename MP::Output> out = staged.out.as<typename MP::Output>();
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
        multiply(s, problem, stage, images, filters, out, epilogue, tile);
      });
    };
    roles(s, consumers(stage.warp_rows * stage.warp_columns, work).with_warps(1));
  });
}

}  // namespace

void add_kernels(Scope& s, const Conv2dProblem& problem, const Stage& config, const Staged& staged,
                 const fused::StagedTerms& terms) {
  const auto add = [&]<MatmulPrecision MP>(MP /*precision*/) {
    convolve<MP>(s, problem, config, staged, terms.chain());
  };
  if (problem.x.dtype == DType::f32) {
    problem.tf32 ? add(Precision<f32, f32, tf32>{}) : add(Precision<f32>{});
  } else {
    with_narrow_precision(problem, add);
  }
}

}  // namespace cubist::conv
