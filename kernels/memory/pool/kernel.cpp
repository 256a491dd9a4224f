// Direct pooling. A tile has a row of channels for each of its output pixels, and is combined with
// one such tile for each tap. The caches serve overlapping windows.
module;
#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.memory;

import :row_tiling;

namespace cubist::memory {
namespace {

constexpr int most_unrolled = 9;

void pool_pixels(Scope& s, const library::Pool::Settings& settings, const RowTiling& tiling,
                 const UntypedTensor& x, const UntypedTensor& out) {
  const int columns = tiling.columns(1);
  const i64 across = ceil_div(tiling.length, columns);
  begin_kernel(s, ceil_div(tiling.row_count(s, {out}), tiling.rows) * across, tiling.threads);
  const Value<i32> down = s.block_index() / across;
  const RowWindow pixels = tiling.at(out, down, s.block_index() % across, columns);

  const std::array<int, 2> window = settings.window;
  const std::array<int, 2> stride = settings.stride.value_or(window);
  const auto corner = [&](int axis, const auto& pixel) {
    return pixel * stride[axis] - settings.padding[axis];
  };
  const bool averages = settings.pooling == Pooling::average;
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
    pooled = settings.ignores_padding ? pooled * reciprocal(taps(0) * taps(1) * shrink)
                                      : pooled * (1 / (all_taps * shrink));
  }
  pixels.store(out, pooled.read());
}

RowTiling tiling_of(const library::Pool::Problem& problem, const MemoryTiling& given) {
  const FormList forms{problem.out, problem.x};
  const RowTiling vectors = RowTiling::along(forms, aligned_width(forms, full_width(forms)));
  const int threads = given_or(given.threads, 512);
  return vectors.with_threads(threads,
                              power_of_two(vectors.vectors(), 1, std::min(threads, warp_size)));
}

}  // namespace
}  // namespace cubist::memory

namespace cubist::library {

std::vector<MemoryTiling> Pool::candidates(const Target& /*target*/, const Problem& /*problem*/) {
  return {{}, {.threads = 256}, {.threads = 128}, {.threads = 64}};
}

void Pool::kernel(Scope& s, const Problem& problem, const Config& tiling,
                  const Operands<op::Staged>& x) {
  memory::check_tiling(s.target(), tiling);
  memory::require_same_extents(s, {x.x, x.out}, 1);
  memory::pool_pixels(s, problem.settings, memory::tiling_of(problem, tiling), x.x, x.out);
}

}  // namespace cubist::library
