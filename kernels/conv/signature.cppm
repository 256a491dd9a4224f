// The parameters that all the kernels have, and the pass that aligns a product's operands.
module;
#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.conv:signature;

import :problem;

namespace cubist::conv {

template <Scalar T>
struct Finishing {
  std::optional<Value<f32>> alpha;
  std::optional<Value<f32>> beta;
  std::optional<InMatrices<T>> scales;
  std::optional<InMatrices<f32>> wide_scales;  ///< in their place, if wider than the result
  std::optional<InMatrices<T>> pixel_scales;
  std::optional<InMatrices<T>> c;
  std::optional<InMatrices<T>> bias;
  std::optional<InMatrices<f32>> wide_bias;
  std::optional<InMatrices<T>> residual;
  Activation activation;

  static constexpr auto fields =
      field_list(&Finishing::alpha, &Finishing::beta, &Finishing::scales, &Finishing::wide_scales,
                 &Finishing::pixel_scales, &Finishing::c, &Finishing::bias, &Finishing::wide_bias,
                 &Finishing::residual, &Finishing::activation);

  /// Its inputs are those of `for_each_tensor`.
  [[nodiscard]] Epilogue<> epilogue() const {
    Epilogue<> all = alpha ? epilogues::scale(*alpha) : Epilogue<>{};
    all = scales ? all.then(Epilogue<>{std::multiplies{}, *scales}) : all;
    all = wide_scales ? all.then(Epilogue<>{std::multiplies{}, *wide_scales}) : all;
    all = pixel_scales ? all.then(Epilogue<>{std::multiplies{}, *pixel_scales}) : all;
    all = c ? all.then(epilogues::add_scaled(*beta, *c)) : all;
    all = bias ? all.then(epilogues::residual(*bias)) : all;
    all = wide_bias ? all.then(epilogues::residual(*wide_bias)) : all;
    all = all.then(epilogues::activation(activation));
    return residual ? all.then(epilogues::residual(*residual)) : all;
  }

  void for_each_tensor(const auto& visit) const {
    const auto those_present = [&](const auto&... tensors) {
      ((tensors ? visit(*tensors) : void()), ...);
    };
    those_present(scales, wide_scales, pixel_scales, c, bias, wide_bias, residual);
  }
};

/// `kernel` takes x, weight, out and a `Finishing`.
template <class Kernel>
Program expand_conv2d(const Target& target, const Conv2dProblem& problem, const Kernel& kernel) {
  const auto spec = [](const std::optional<TensorForm>& form, const char* name) {
    return form ? std::optional{form->spec(name)} : std::nullopt;
  };
  const auto factor = [](bool present, const char* name) {
    return present ? std::optional{scalar(name)} : std::nullopt;
  };
  const auto by_width = [&](const std::optional<TensorForm>& form, bool is_wide, const char* name) {
    return spec(form && (form->dtype != problem.out.dtype) == is_wide ? form : std::nullopt, name);
  };
  TensorSpec out = problem.out.spec("out");
  if (problem.c || problem.residual) {
    out = out.in_place_with(problem.c ? "c" : "residual");
  }
  return expand(ExpandOptions{.target = target, .name = "conv2d"}, kernel, problem.x.spec("x"),
                problem.weight.spec("weight"), out, factor(problem.has_alpha, "alpha"),
                factor(problem.c.has_value(), "beta"), by_width(problem.scales, false, "scales"),
                by_width(problem.scales, true, "scales"),
                spec(problem.pixel_scales, "pixel_scales"), spec(problem.c, "c"),
                by_width(problem.bias, false, "bias"), by_width(problem.bias, true, "bias"),
                spec(problem.residual, "residual"), problem.activation);
}

/// `make(MP{})`, for a problem of f16 or bf16.
template <class Make>
Program with_narrow_precision(const Conv2dProblem& problem, const Make& make) {
  const bool widens = problem.out.dtype == DType::f32;
  if (problem.x.dtype == DType::f16) {
    return widens ? make(Precision<f16, f32>{}) : make(Precision<f16>{});
  }
  return widens ? make(Precision<bf16, f32>{}) : make(Precision<bf16>{});
}

/// `source`, with each group's channels in whole, aligned runs of 16 bytes of `To`. Unless it lies
/// that way, this adds a kernel that copies it to the workspace.
template <Scalar To, Scalar From>
In<To, 4> in_runs(Scope& s, const std::string& name, const In<From, 4>& source,
                  const Conv2dProblem& problem) {
  constexpr int run = 16 / sizeof(To);
  constexpr int threads = 256;
  const int channels = problem.channels();
  const int padded = padded_channels(problem);
  if constexpr (std::same_as<To, From>) {
    const bool repeats = source.stride(0).is(0) || source.stride(1).is(0) || source.stride(2).is(0);
    if (padded == channels && has_aligned_rows(source) && !repeats) {
      return source;
    }
  }
  const Size runs = source.extent(3) / channels * (padded / run);
  const InOut<To, 4> copy =
      s.workspace<To>(name, source.extent(0), source.extent(1), source.extent(2), runs * run);
  const auto pack = [&] {
    const Size pixels = source.extent(0) * source.extent(1) * source.extent(2);
    s.grid(ceil_div(pixels * runs, threads), threads);
    s.wait_for_previous_kernel();
    s.release_next_kernel();
    // Neighbouring threads follow whichever of channels and pixels is contiguous.
    const Value<i64> item = s.global_index<i64>();
    const bool by_channel = source.stride(3).is(1);
    const Value<i64> pixel = by_channel ? item / runs : item % max(pixels, 1);
    const Value<i32> first = cast<i32>(by_channel ? item % runs : item / max(pixels, 1)) * run;
    const Value<i64> line = pixel / source.extent(2);
    const auto at = [&](const Value<i32>& channel) {
      return Coordinates<4>{line / source.extent(1), line % source.extent(1),
                            pixel % source.extent(2), channel};
    };
    const auto elements = Line<From, run>::generate([&](int i) {
      const Value<i32> channel = first % padded + i;
      return source.load_or(at(select(channel < channels, first / padded * channels + channel, -1)),
                            0);
    });
    copy.store_if(at(first), cast<To>(elements));
  };
  s.kernel("pack_" + name, pack);
  return copy;
}

}  // namespace cubist::conv
