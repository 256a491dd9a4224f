// Direct pooling. A tile has a row of channels for each of its output pixels, and is combined with
// one such tile for each tap. The caches serve overlapping windows.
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

import :tiling;
import :views;

namespace cubist::memory {
namespace {

constexpr int most_unrolled = 9;

void pool_pixels(Scope& s, Pooling pooling, const PoolOptions& options, const RowTiling& tiling,
                 const UntypedTensor& x, const UntypedTensor& out) {
  const int columns = tiling.columns(1);
  const i64 across = ceil_div(tiling.length, columns);
  begin_kernel(s, tiling.tiles_down() * across, tiling.threads);
  const Value<i32> down = s.block_index() / across;
  const RowWindow pixels = tiling.at(out, down, s.block_index() % across, columns);

  const std::array<int, 2> window = options.window;
  const std::array<int, 2> stride = options.stride.value_or(window);
  const auto corner = [&](int axis, const auto& pixel) {
    return pixel * stride[axis] - options.padding[axis];
  };
  const bool averages = pooling == Pooling::average;
  const f64 padding = averages ? 0 : -infinity;
  // Terms that shrink by a power of two keep their digits, and their sum cannot overflow.
  const f32 shrink = 1 / static_cast<f32>(std::bit_ceil(static_cast<u64>(window[0]) * window[1]));
  Var pooled = RegisterTile<f32>::filled(tiling.rows, pixels.has_column().columns(), padding);
  for (const auto i : s.range(window[0]).unrolled(i64{window[0]} * window[1] <= most_unrolled)) {
    for (const auto j : s.range(window[1]).unroll(4).unrolled(window[1] <= most_unrolled)) {
      const RowWindow taps = pixels.rows_through([&](const RowWindow::Row& at) {
        return RowWindow::Row{at[0], cast<i64>(corner(0, cast<i32>(at[1])) + i),
                              cast<i64>(corner(1, cast<i32>(at[2])) + j)};
      });
      const RegisterTile<f32> tap = taps.load(x, padding).as<f32>();
      pooled = averages ? fma(tap, shrink, pooled) : max(pooled, tap);
    }
  }

  if (averages) {
    const RegisterTile<i64> pixel =
        cast<i64>(pooled.read().row_index()) + cast<i64>(down) * tiling.rows;
    const auto taps = [&](int axis) {
      const auto place = axis == 0 ? pixel / out.extent(2) % out.extent(1) : pixel % out.extent(2);
      const RegisterTile<i32> first = corner(axis, cast<i32>(place));
      return cast<f32>(min(first + window[axis], x.extent(axis + 1)) - max(first, 0));
    };
    const f32 all_taps = static_cast<f32>(window[0]) * static_cast<f32>(window[1]);
    pooled = options.counts_padding ? pooled * (1 / (all_taps * shrink))
                                    : pooled * reciprocal(taps(0) * taps(1) * shrink);
  }
  pixels.store(out, pooled.read());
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
          "a window of ",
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
      const RowTiling vectors =
          RowTiling::along({out, x}, aligned_width({out, x}, full_width({x, out})));
      const int threads = given_or(tiling.threads, 512);
      const int across = power_of_two(vectors.vectors(), 1, std::min(threads, warp_size));
      pool_pixels(s, pooling, options, vectors.with_threads(threads, across), from, to);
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
