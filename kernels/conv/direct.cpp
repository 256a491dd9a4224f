// Direct convolution, for groups of a few channels, as in a depthwise filter, where tensor cores
// would mostly multiply zeros. A thread makes a vector of channels of a few neighbouring pixels,
// from weights in shared memory.
module;
#include <algorithm>
#include <bit>
#include <concepts>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.conv;

import cubist.kernels.fused;
import :internal;

namespace cubist::conv {
namespace {

constexpr int threads = 128;
constexpr int width = 8;
using Vector = Line<f32, width>;

/// What each of a vector's filters reads of one pixel: a vector for each of a group's channels.
template <Scalar T>
std::vector<Vector> read_pixel(const Conv2dProblem& problem, const In<T>& pixel,
                               const Value<i32>& first) {
  const int channels = problem.channels();
  const int filters = std::max(problem.filters(), 1);
  std::optional<Vector> whole;
  if (filters == channels && width % channels == 0) {
    whole.emplace(cast<f32>(pixel.template load_or<width>(first, 0)));
  }
  std::vector<Vector> inputs;
  inputs.reserve(channels);
  for (int channel = 0; channel < channels; ++channel) {
    inputs.push_back(Vector::generate([&](int i) {
      return whole ? (*whole)[i / channels * channels + channel]
                   : cast<f32>(pixel.load_or((first + i) / filters * channels + channel, 0));
    }));
  }
  return inputs;
}

/// The weights of `count` filters from `first`, as [R, S * channels, count].
template <Scalar T>
In<f32, 3> load_weights(Scope& s, const Conv2dProblem& problem, const In<T, 4>& weight,
                        const Value<i32>& first, int count) {
  const int channels = std::max(problem.channels(), 1);
  const int rows = problem.channels() == 0 ? 1 : problem.window.down.taps;
  const int run = problem.channels() == 0 ? 1 : problem.window.across.taps * channels;
  const auto weights = s.shared<f32>("weights", rows, run, count);
  for (const auto number : s.range(s.thread_index(), rows * run * count, threads).unroll(8)) {
    const Value<i32> tap = number / count;
    const Value<T> element = weight.load_or(
        {first + number % count, tap / run, tap % run / channels, tap % channels}, 0);
    weights(tap / run, tap % run, number % count) = cast<f32>(element);
  }
  s.sync_block();
  return weights;
}

/// Adds one row of the filters. Each input pixel is read once, for all the windows that hold it.
template <Scalar T>
void add_row(const Conv2dProblem& problem, const In<T, 2>& line, const In<f32, 2>& weights,
             const Value<i32>& column, const Value<i32>& filter, const Value<i32>& own,
             std::deque<Var<Vector>>& sums) {
  const ConvWindow::Axis& across = problem.window.across;
  std::map<i64, std::vector<Vector>> pixels;
  for (int tap = 0; tap < across.taps; ++tap) {
    for (int output = 0; output < std::ssize(sums); ++output) {
      const int offset = output * across.stride + tap * across.dilation;
      if (!pixels.contains(offset)) {
        pixels.emplace(
            offset, read_pixel<T>(problem, line.select(0, across.origin(column) + offset), filter));
      }
    }
  }
  for (int tap = 0; tap < across.taps; ++tap) {
    for (int channel = 0; channel < problem.channels(); ++channel) {
      const Vector factors = weights.load<width>({tap * problem.channels() + channel, own});
      for (int output = 0; output < std::ssize(sums); ++output) {
        sums[output] = fma(pixels.at(output * across.stride + tap * across.dilation)[channel],
                           factors, sums[output]);
      }
    }
  }
}

/// Finishes one output of each of the block's spans. They are the rows of a tile, of which this
/// thread has the vector at `at`.
template <Scalar T>
void finish(const TileLayout& layout, const Vector& sum, const fused::StagedTerms& terms,
            const OutMatrices<T>& out, const Coordinates<any_rank>& at) {
  const auto tile_of_all = [&](const Vector& own) {
    return generate_lines<width>(layout, [&](const auto&... /*position*/) { return own; });
  };
  const auto is_one_pixel = [](const auto& tensor) {
    return tensor.extent(0).is(1) && tensor.extent(1).is(1) && tensor.extent(2).is(1);
  };
  std::vector<RegisterTile<f32>> inputs;
  for (const UntypedTensor& tensor : terms.tensors()) {
    // An input like the output may be the output, which only its own thread may read.
    const bool is_shared = is_one_pixel(tensor) && !is_one_pixel(out);
    const Indices source = is_shared ? Indices{0, 0, 0, at.indices.back()} : at.indices;
    const std::vector<Value<f32>> values =
        tensor.load_or(source, UntypedLine::repeated(tensor.dtype(), width, 0))
            .template values<f32>();
    inputs.push_back(tile_of_all(Vector::generate([&](int i) { return values[i]; })));
  }
  const auto results = terms.chain().apply(tile_of_all(sum), inputs).elements(layout);
  out.store_if(at, cast<T>(Vector::generate([&](int i) { return results[i]; })));
}

template <Scalar T, Scalar Result>
void convolve(Scope& s, const Conv2dProblem& problem, const DirectConfig& config, const In<T, 4>& x,
              const In<T, 4>& weight, const OutMatrices<Result>& out,
              const fused::StagedTerms& terms) {
  const auto& [down, across] = problem.window;
  const i64 vectors = ceil_div(problem.weight.extents[0], width);
  const auto lanes =
      static_cast<int>(std::bit_ceil(static_cast<u64>(std::clamp<i64>(vectors, 1, 8))));
  const i64 spans = ceil_div(across.outputs(), config.pixels);
  s.grid(
      {ceil_div(vectors, lanes), ceil_div(x.extent(0) * down.outputs() * spans, threads / lanes)},
      threads);
  s.wait_for_previous_kernel();
  s.release_next_kernel();

  const Value<i32> first_filter = s.block_index(0) * (lanes * width);
  const In<f32, 3> weights =
      load_weights(s, problem, weight, first_filter, lanes * width).unchecked();
  const Value<i32> own = s.thread_index() % lanes * width;
  const Value<i32> span = s.block_index(1) * (threads / lanes) + s.thread_index() / lanes;
  const Value<i32> image = span / spans / down.outputs();
  const Value<i32> row = span / spans % down.outputs();
  const Value<i32> column = span % spans * config.pixels;

  std::deque<Var<Vector>> sums(config.pixels, Var<Vector>{0});
  if (problem.channels() > 0) {
    for (const auto tap : s.range(down.taps)) {
      const In<T, 2> line = x.select(0, image).select(0, down.origin(row) + tap * down.dilation);
      add_row(problem, line, weights.select(0, tap), column, first_filter + own, own, sums);
    }
  }
  const auto layout =
      TileLayout::blocked(threads / lanes, lanes * width, threads / warp_size, width, lanes);
  for (int output = 0; output < config.pixels; ++output) {
    finish(layout, sums[output].read(), terms, out,
           {image, row, column + output, first_filter + own});
  }
}

}  // namespace

void add_kernels(Scope& s, const Conv2dProblem& problem, const DirectConfig& config,
                 const Staged& staged, const fused::StagedTerms& terms) {
  const auto add = [&]<MatmulPrecision MP>(MP /*precision*/) {
    using Input = MP::Input;
    convolve(s, problem, config, staged.x.as<Input, 4>(), staged.weight.as<Input, 4>(),
             staged.out.as<typename MP::Output>(), terms);
  };
  problem.x.dtype == DType::f32 ? add(Precision<f32>{}) : with_narrow_precision(problem, add);
}

}  // namespace cubist::conv
