// Checks a call, picks its method, and lays its tensors out as that method's kernel takes them.
module;
#include <algorithm>
#include <array>
#include <compare>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.conv;

import cubist.kernels.internal;

namespace cubist {
namespace {

using detail::concat;
using detail::join;

/// Leaves room in an i32 for the tiles that overhang.
constexpr i64 longest_axis = (i64{1} << 31) - (1 << 16);

std::string both(const TensorView& x, const TensorView& weight) {
  return concat("x is ", x.describe(), " and weight is ", weight.describe());
}

Sweep sweep_of(const TensorView& x, const TensorView& weight, const Conv2dOptions& options,
               int axis) {
  const int stride = options.stride[axis];
  const int padding = options.padding[axis];
  const int dilation = options.dilation[axis];
  if (stride < 1 || dilation < 1 || padding < 0) {
    throw InputError(
        concat("conv2d needs a positive stride and dilation, and no negative padding, "
               "but they are ",
               stride, ", ", dilation, " and ", padding));
  }
  const i64 input = x.extent(axis + 1);
  const i64 taps = weight.extent(axis + 1);
  const i64 padded = input + i64{2} * padding;
  if (std::max(padded + i64{256} * stride, taps) > longest_axis) {
    throw InputError(concat("conv2d needs the padded image, and 256 strides more, to stay below ",
                            longest_axis, ", but ", both(x, weight)));
  }
  if (input == 0 || taps == 0 || (taps - 1) * dilation >= padded) {
    throw InputError(concat("with padding ", join(options.padding, " x "), " and dilation ",
                            join(options.dilation, " x "),
                            ", the filter does not fit the image: ", both(x, weight)));
  }
  return {static_cast<int>(input), static_cast<int>(taps), stride, padding, dilation};
}

ConvWindow window_of(const TensorView& x, const TensorView& weight, const Conv2dOptions& options) {
  if (x.rank() != 4 || weight.rank() != 4) {
    throw InputError("conv2d takes [N, H, W, C] and [K, R, S, C / groups], but " + both(x, weight));
  }
  const int groups = options.groups;
  if (groups < 1 || x.extent(3) % groups != 0 || x.extent(3) / groups != weight.extent(3) ||
      weight.extent(0) % groups != 0) {
    throw InputError(concat("with ", groups, groups == 1 ? " group" : " groups",
                            ", conv2d needs weight [K, R, S, C / groups] and K a multiple of the "
                            "groups, but ",
                            both(x, weight)));
  }
  return {sweep_of(x, weight, options, 0), sweep_of(x, weight, options, 1)};
}

void check_types(const TensorView& x, const TensorView& weight, const TensorView& out) {
  const DType type = x.dtype();
  if (weight.dtype() != type || (type != DType::f16 && type != DType::bf16 && type != DType::f32)) {
    throw InputError("conv2d takes f16, bf16 or f32, the same in both, but " + both(x, weight));
  }
  if (out.dtype() != type && out.dtype() != DType::f32) {
    throw InputError(concat("the result of conv2d is f32 or of the inputs' type, but x is ",
                            x.describe(), " and out is ", out.describe()));
  }
}

void check_sizes(const TensorView& x, const TensorView& weight, const TensorView& out) {
  const auto real = [](i64 count) { return static_cast<f64>(count); };
  const f64 pixels = real(out.extent(0)) * real(out.extent(1)) * real(out.extent(2));
  const f64 depth = real(weight.extent(1)) * real(weight.extent(2)) * real(weight.extent(3) + 64);
  if (std::max({pixels, depth, real(weight.extent(0)), 8 * real(x.extent(3))}) > longest_axis) {
    throw InputError(
        concat("conv2d takes fewer than 2^31 output pixels, filters and elements of a "
               "filter, but ",
               both(x, weight)));
  }
}

void check_addend(const char* name, const std::optional<TensorView>& addend, const TensorView& out,
                  const Extents& extents) {
  if (addend && (addend->dtype() != out.dtype() || addend->extents() != extents)) {
    throw InputError(concat(name, " must be ", TensorView{nullptr, out.dtype(), extents}.describe(),
                            " for an out of ", out.describe(), ", but is ", addend->describe()));
  }
}

void check_for_each_filter(const char* name, const std::optional<TensorView>& numbers,
                           const TensorView& out, i64 filters) {
  if (numbers && (numbers->dtype() != DType::f32 || numbers->extents() != Extents{filters})) {
    check_addend(name, numbers, out, {filters});
  }
}

void check_gate(const TensorView& x, const TensorView& weight, const Conv2dOptions& options) {
  if (options.groups != 1 || weight.extent(3) == 0 || weight.extent(0) % 2 != 0) {
    throw InputError(concat(
        "SwiGLU needs one group, some channels and an even number of filters, but groups is ",
        options.groups, ", ", both(x, weight)));
  }
  if (options.residual) {
    throw InputError("conv2d adds no residual after SwiGLU");
  }
}

/// The extents of `out` before a gate halves its channels.
Extents ungated(const TensorView& out, Activation activation) {
  Extents extents = out.extents();
  extents[3] *= conv::halves_of(activation);
  return extents;
}

void check_epilogue(const TensorView& out, const Conv2dOptions& options) {
  const Extents sums = ungated(out, options.activation);
  check_beta("conv2d", options.beta, options.c);
  check_addend("c", options.c, out, sums);
  check_for_each_filter("bias", options.bias, out, sums[3]);
  check_for_each_filter("scales", options.scales, out, sums[3]);
  check_addend("pixel_scales", options.pixel_scales, out, {sums[0], sums[1], sums[2]});
  check_addend("residual", options.residual, out, out.extents());
}

ConvMethod method_for(const TensorView& weight, const ConvWindow& window, int groups) {
  const auto channels = static_cast<int>(weight.extent(3));
  const i64 filters = weight.extent(0) / groups;
  const bool has_thin_groups =
      (groups > 1 || filters == 1) && (channels <= 4 || (channels == 8 && filters == 8));
  if (channels == 0 ||
      (has_thin_groups && i64{window.taps()} * channels <= conv::most_direct_taps)) {
    return ConvMethod::direct;
  }
  if (groups == 1 && channels < 8 && size_of(weight.dtype()) == 2 && window.across.dilation == 1) {
    const auto shape = conv::HaloShape::of(window, channels, 1);
    if (shape.depth <= 256 && shape.height <= conv::most_halo_elements / shape.pitch) {
      return ConvMethod::halo;
    }
  }
  return ConvMethod::product;
}

/// [N, P, Q, K] as [groups, pixels, filters], for a product.
TensorView as_taken(const char* name, const TensorView& view, ConvMethod method, int groups) {
  if (method != ConvMethod::product) {
    return view;
  }
  const i64 pixels = view.extent(0) * view.extent(1) * view.extent(2);
  const Extents grouped{pixels, groups, view.extent(3) / groups};
  try {
    return view.reshaped(grouped).permuted({1, 0, 2});
  } catch (const InputError&) {
    throw InputError(concat("conv2d needs the pixels of ", name,
                            " evenly spaced, as in NHWC or a "
                            "slice of its channels, but ",
                            view.describe(), " has strides [", join(view.strides()), "]"));
  }
}

struct Outputs {
  TensorView out;
  std::optional<TensorView> c;
  std::optional<TensorView> bias;
  std::optional<TensorView> scales;
  std::optional<TensorView> pixel_scales;
  std::optional<TensorView> residual;

  Outputs(const TensorView& result, const Conv2dOptions& options, ConvMethod method)
      : out(as_taken("out", result, method, options.groups)) {
    if (options.beta != 0) {
      c = as_taken("c", *options.c, method, options.groups);
    }
    const Extents sums = ungated(result, options.activation);
    const auto for_each_filter = [&](const char* name, const TensorView& numbers) {
      return as_taken(name, numbers.broadcast_to({1, 1, 1, sums[3]}), method, options.groups);
    };
    if (options.bias) {
      bias = for_each_filter("bias", *options.bias);
    }
    if (options.scales) {
      scales = for_each_filter("scales", *options.scales);
    }
    if (options.pixel_scales) {
      const TensorView column = options.pixel_scales->reshaped({sums[0], sums[1], sums[2], 1});
      pixel_scales = as_taken("pixel_scales", column.broadcast_to(sums), method, options.groups);
    }
    if (options.residual) {
      residual = as_taken("residual", *options.residual, method, options.groups);
    }
  }
};

std::string option_lines(const Conv2dProblem& problem) {
  const auto both = [&](const char* name, int Sweep::* member) {
    return option_line(name,
                       concat(problem.window.down.*member, " x ", problem.window.across.*member));
  };
  return both("stride", &Sweep::stride) + both("padding", &Sweep::padding) +
         both("dilation", &Sweep::dilation) + option_line("groups", problem.groups) +
         option_line("activation", name_of(problem.activation)) +
         option_line("alpha", problem.has_alpha ? "a factor other than 1" : "1") +
         presence_line("scales", problem.scales.has_value()) +
         presence_line("pixel_scales", problem.pixel_scales.has_value()) +
         option_line("c", problem.c ? "a tensor" : "none or beta = 0") +
         presence_line("bias", problem.bias.has_value()) +
         presence_line("residual", problem.residual.has_value());
}

}  // namespace

std::string conv::fixed_options_of(const Conv2dProblem& problem) {
  // tf32 only permits rounding, so a program without it serves arguments with it.
  return option_lines(problem) + (problem.tf32 ? option_line("tf32", "true") : "");
}

conv::HaloShape conv::HaloShape::of(const ConvWindow& window, int channels, int rows) {
  const i64 run = ceil_div(i64{window.across.taps} * channels, 8) * 8;
  const i64 width = i64{tile_columns - 1} * window.across.stride * channels + run;
  // Two MMAs at least: ptxas warns of a wait of its own after a lone one with odd filters.
  const i64 steps = std::max<i64>(ceil_div(run * window.down.taps, 16), 2);
  return {.run = run,
          .depth = steps * 16,
          .height = i64{rows - 1} * window.down.stride + window.down.reach() + 1,
          .pitch = ceil_div(width, 2) * 2};
}

Extents conv2d_extents(const TensorView& x, const TensorView& weight,
                       const Conv2dOptions& options) {
  const ConvWindow window = window_of(x, weight, options);
  if (options.activation == Activation::swiglu) {
    check_gate(x, weight, options);
  }
  return {x.extent(0), window.down.outputs(), window.across.outputs(),
          weight.extent(0) / conv::halves_of(options.activation)};
}

Conv2dProblem Conv2dProblem::of(const TensorView& x, const TensorView& weight,
                                const TensorView& out, const Conv2dOptions& options) {
  const Extents extents = conv2d_extents(x, weight, options);
  check_types(x, weight, out);
  if (out.extents() != extents) {
    throw InputError(concat("convolving ", x.describe(), " with ", weight.describe(), " gives [",
                            join(extents), "], but out is ", out.describe()));
  }
  check_sizes(x, weight, out);
  check_epilogue(out, options);
  check_no_overlap("out", out);
  const ConvWindow window = window_of(x, weight, options);
  const ConvMethod method = options.activation == Activation::swiglu
                                ? ConvMethod::product
                                : method_for(weight, window, options.groups);
  const Outputs outputs{out, options, method};
  return {.method = method,
          .window = window,
          .groups = options.groups,
          .x = TensorForm::of(x),
          .weight = TensorForm::of(weight),
          .out = TensorForm::of(outputs.out),
          .c = form_of(outputs.c),
          .bias = form_of(outputs.bias),
          .scales = form_of(outputs.scales),
          .pixel_scales = form_of(outputs.pixel_scales),
          .residual = form_of(outputs.residual),
          .has_alpha = options.alpha != 1,
          .tf32 = options.tf32 && x.dtype() == DType::f32,
          .activation = options.activation};
}

std::vector<KernelArgument> conv2d_arguments(const TensorView& x, const TensorView& weight,
                                             const TensorView& out, const Conv2dOptions& options) {
  const Conv2dProblem problem = Conv2dProblem::of(x, weight, out, options);
  const Outputs outputs{out, options, problem.method};
  std::vector<KernelArgument> arguments{x, weight, outputs.out};
  if (options.alpha != 1) {
    arguments.emplace_back(options.alpha);
  }
  if (outputs.c) {
    arguments.emplace_back(f32{options.beta});
  }
  for (const std::optional<TensorView>& tensor :
       {outputs.scales, outputs.pixel_scales, outputs.c, outputs.bias, outputs.residual}) {
    if (tensor) {
      arguments.emplace_back(*tensor);
    }
  }
  return made_for(option_lines(problem) + option_line("tf32", options.tf32 ? "true" : "false"),
                  std::move(arguments));
}

}  // namespace cubist
