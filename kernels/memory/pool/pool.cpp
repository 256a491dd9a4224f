module;
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.kernels.memory;

import cubist.reference;
import :size_classes;
import :views;

namespace cubist::library {
namespace {

using memory::reject;

const char* word_for(Pooling pooling) {
  return pooling == Pooling::max ? "max" : "average";
}

/// Of the element of `out` at these indices.
op::Exact pooled(const TensorView& x, const Pool::Settings& settings, const Extents& at) {
  TensorView window = x.select(3, at[3]).select(0, at[0]);
  for (int axis = 0; axis < 2; ++axis) {
    const i64 corner =
        at[axis + 1] * settings.stride.value_or(settings.window)[axis] - settings.padding[axis];
    const i64 first = std::max<i64>(corner, 0);
    window = window.slice(axis, first,
                          std::min(corner + settings.window[axis], window.extent(axis)) - first);
  }
  f64 largest = -infinity;
  f64 sum = 0;
  f64 magnitude = 0;
  for (const f64 value : reference::values_of(window)) {
    largest = std::isnan(value) || value > largest ? value : largest;
    sum += value;
    magnitude += std::abs(value);
  }
  const auto taps = static_cast<f64>(
      settings.ignores_padding ? window.size() : i64{settings.window[0]} * settings.window[1]);
  return settings.pooling == Pooling::max ? op::Exact{largest}
                                          : op::Exact{sum / taps, magnitude / taps * 0x1p-21};
}

Pool::Settings settings_of(Pooling pooling, const PoolOptions& options) {
  return {pooling, options.window, options.stride, options.padding, !options.counts_padding};
}

}  // namespace

Pool::Problem Pool::check(Operands<op::Views>& x, const Settings& settings) {
  memory::check_float(name, "x", x.x);
  const Extents extents = pool_extents(x.x, {settings.window, settings.stride, settings.padding});
  if (x.out.is_given() && extents != x.out.extents()) {
    reject("pooling ", x.x.describe(), " gives [", cubist::detail::join(extents), "], but out is ",
           x.out.describe());
  }
  x.out.infer(x.x.dtype(), extents);
  memory::check_float(name, "out", x.out);
  Problem problem{op::forms_of(x), settings};
  problem.settings.stride = settings.stride.value_or(settings.window);
  return problem;
}

Pool::Problem Pool::dynamic(Problem problem, op::Range range) {
  memory::make_rows_dynamic({&problem.out, &problem.x}, 1, range);
  return problem;
}

op::Reference Pool::reference(const Operands<op::Views>& x, const Settings& settings) {
  const auto row = [=](std::string_view /*output*/, const Extents& pixel) {
    return memory::exact_row(x.out, pixel,
                             [&](const Extents& at) { return pooled(x.x, settings, at); });
  };
  constexpr f64 per_window = 1024;  // gathering one takes as long as this many multiply-adds
  return {.terms = per_window + static_cast<f64>(settings.window[0]) * settings.window[1],
          .row = row};
}

Pool::Operands<op::Views> Pool::example(const Sizes& sizes, const op::ExampleTypes& types,
                                        const Settings& /*settings*/) {
  return {.x = {nullptr, types.input, {sizes.images, sizes.height, sizes.width, sizes.channels}}};
}

std::vector<op::FixedOption> Pool::options(const Problem& problem) {
  using cubist::detail::join;
  const Settings& settings = problem.settings;
  return {{"pooling", word_for(settings.pooling)},
          {"window", join(settings.window, "x")},
          {"stride", join(settings.stride.value_or(settings.window), "x")},
          {"padding", join(settings.padding, "x")},
          {"counts_padding", settings.ignores_padding ? "false" : "true"}};
}

std::string Pool::formula(const Operands<op::Views>& /*x*/, const Settings& settings) {
  return cubist::detail::concat("out = ", word_for(settings.pooling), "_pool(x)");
}

}  // namespace cubist::library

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

void pool(const Device& device, Pooling pooling, const TensorView& x, const TensorView& out,
          const PoolOptions& options, Stream stream) {
  op::run<library::Pool>(device, {x, out}, library::settings_of(pooling, options),
                         {.stream = stream, .exact = options.exact});
}

MemoryJob pool_job(Pooling pooling, const TensorView& x, const TensorView& out,
                   const PoolOptions& options) {
  return op::call<library::Pool>({x, out}, library::settings_of(pooling, options));
}

}  // namespace cubist
