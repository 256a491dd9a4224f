// A thread makes one vector of channels of one output pixel. The caches serve overlapping windows.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.memory;

import :crew;
import :strip;
import :views;

namespace cubist::memory {
namespace {

constexpr int most_unrolled = 9;

void pool_pixels(Scope& s, Pooling pooling, const PoolOptions& options, int width, int threads,
                 const UntypedTensor& x, const UntypedTensor& out) {
  const std::vector<i64> extents = extents_of(out);
  const i64 lines = extents[0] * extents[1] * extents[2] * ceil_div(extents[3], width);
  begin_kernel(s, ceil_div(lines, threads), threads);
  const Value<i64> line = s.global_index<i64>();
  const Indices pixel = unravel(line, extents, {width});
  const Value<i64> place = line / ceil_div(extents[3], width);
  const std::array position{cast<i32>(place / extents[2] % extents[1]),
                            cast<i32>(place % extents[2])};

  const std::array<int, 2> window = options.window;
  const std::array<int, 2> stride = options.stride.value_or(window);
  const auto corner = [&](int axis) {
    return position[axis] * stride[axis] - options.padding[axis];
  };
  const bool averages = pooling == Pooling::average;
  const UntypedLine padding = UntypedLine::repeated(DType::f32, width, averages ? 0 : -infinity);
  // Terms that shrink by a power of two keep their digits, and their sum cannot overflow.
  const f32 shrink = 1 / static_cast<f32>(std::bit_ceil(static_cast<u64>(window[0]) * window[1]));
  Var<State> pooled{State::of(padding)};
  for (const auto i : s.range(window[0]).unrolled(i64{window[0]} * window[1] <= most_unrolled)) {
    for (const auto j : s.range(window[1]).unroll(4).unrolled(window[1] <= most_unrolled)) {
      const UntypedLine tap =
          x.load_or({pixel[0], corner(0) + i, corner(1) + j, pixel[3]}, padding);
      std::vector<Value<f32>> values = pooled.read().as(DType::f32).values<f32>();
      for (int channel = 0; channel < width; ++channel) {
        const Value<f32> more = tap.value<f32>(channel);
        values[channel] =
            averages ? fma(more, shrink, values[channel]) : max(values[channel], more);
      }
      pooled = State::of(values);
    }
  }

  std::vector<Value<f32>> results = pooled.read().as(DType::f32).values<f32>();
  if (averages) {
    const auto taps = [&](int axis) {
      const Value<i32> inside =
          min(corner(axis) + window[axis], x.extent(axis + 1)) - max(corner(axis), 0);
      return cast<f32>(options.counts_padding ? window[axis] : inside);
    };
    const Value<f32> share = reciprocal(taps(0) * taps(1) * shrink);
    std::ranges::for_each(results, [&](Value<f32>& result) { result *= share; });
  }
  out.store_if(pixel, results);
}

}  // namespace
}  // namespace cubist::memory

namespace cubist {

Extents pool_extents(const TensorView& x, const PoolOptions& options) {
  using memory::reject;
  if (x.rank() != 4) {
    reject("pool takes [N, H, W, C], but x is ", x.describe());
  }
  Extents extents = x.extents();
  for (int axis = 0; axis < 2; ++axis) {
    const int window = options.window[axis];
    const int stride = options.stride.value_or(options.window)[axis];
    const int padding = options.padding[axis];
    if (window < 1 || stride < 1 || padding < 0 || padding > window / 2) {
      reject(
          "pool needs a positive window and stride, and padding of up to half the window, but has "
          "a "
          "window of ",
          window, ", a stride of ", stride, " and padding of ", padding);
    }
    const i64 padded = x.extent(axis + 1) + i64{2} * padding;
    if (padded < window || x.extent(axis + 1) == 0) {
      reject("a window of ", detail::join(options.window, " x "), " does not fit ", x.describe());
    }
    if (padded > std::numeric_limits<i32>::max()) {
      reject("pool takes padded heights and widths below 2^31, but x is ", x.describe());
    }
    extents[axis + 1] = (padded - window) / stride + 1;
  }
  return extents;
}

MemoryJob pool_job(Pooling pooling, const TensorView& x, const TensorView& out,
                   const PoolOptions& options) {
  using namespace memory;
  check_float("pool", "x", x);
  check_float("pool", "out", out);
  check_output(out);
  if (const Extents extents = pool_extents(x, options); extents != out.extents()) {
    reject("pooling ", x.describe(), " gives [", detail::join(extents), "], but out is ",
           out.describe());
  }
  if (out.size() == 0) {
    return {};
  }
  const auto program = [=](const ExpandOptions& request, const MemoryTiling& tiling) {
    const auto kernel = [&](Scope& s, UntypedIn from, UntypedOut to) {
      pool_pixels(s, pooling, options, aligned_width({x}, full_width({x})),
                  given_or(tiling.threads, 512), from, to);
    };
    return expand(request, kernel, spec_of(x, "x"), spec_of(out, "out"));
  };
  std::vector<i64> settings{static_cast<i64>(pooling), options.counts_padding};
  for (const auto& pair :
       {options.window, options.stride.value_or(options.window), options.padding}) {
    settings.insert(settings.end(), pair.begin(), pair.end());
  }
  return {"pool", settings, {x, out}, program};
}

}  // namespace cubist
