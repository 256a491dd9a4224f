// What the command and the tuner need: generated inputs, the formula, and the simulator's work.
module;
#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.conv;

import cubist.dispatch;
import cubist.kernels.fused;
import :internal;

namespace cubist::library {

conv::Views Conv2d::example(const Sizes& sizes, const op::ExampleTypes& types,
                            const Settings& settings) {
  const auto layout = [&](const Extents& extents) {
    return TensorView{nullptr, types.input, extents};
  };
  return {.x = layout({sizes.n, sizes.hw[0], sizes.hw[1], sizes.c}),
          .weight = layout({sizes.k, sizes.filter[0], sizes.filter[1], sizes.c / settings.groups}),
          .bias = sizes.bias ? std::optional{layout({sizes.k})} : std::nullopt};
}

void Conv2d::for_command(conv::Views& given, Settings& settings, std::optional<DType> out_dtype) {
  if (settings.tf32 && given.x.dtype() != DType::f32) {
    throw InputError("--tf32 is for f32 inputs, but x is " + given.x.describe());
  }
  fused::for_command(settings.beta, given.c, given.bias, given.residual, given.x.dtype(),
                     out_dtype);
}

void Conv2d::for_tuning(const conv::Views& given, Settings& settings, TuningOptions& tuning) {
  const bool rounds = settings.tf32 && given.x.dtype() == DType::f32;
  fused::for_tuning(settings.alpha, settings.beta, rounds ? DType::tf32 : given.x.dtype(),
                    given.out.dtype(), tuning);
}

std::string Conv2d::formula(const conv::Views& given, const Settings& settings) {
  return fused::formula(
      conv::terms_of(given, settings),
      detail::concat(given.scales ? "scales * " : "", given.pixel_scales ? "pixel_scales * " : "",
                     "conv2d(x, weight)"));
}

f64 Conv2d::work(const Target& /*target*/, const Problem& problem) {
  constexpr f64 epilogue = 256;  // costs as much as this many terms
  const f64 terms = 1.0 * problem.window.taps() * std::max(problem.channels(), 64);
  return static_cast<f64>(problem.pixels() * problem.weight.extents[0]) * (terms + epilogue);
}

}  // namespace cubist::library
