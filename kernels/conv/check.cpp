// Checks a call, picks its method, and lays its tensors out as that method's kernel takes them.
module;
#include <algorithm>
#include <array>
#include <compare>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.conv;

import cubist.kernels.fused;
import :internal;

namespace cubist::conv {
namespace {

using detail::concat;
using detail::join;
using Settings = Conv2d::Settings;

/// Waves of tiles make a product's best config change quickly with N.
constexpr int classes_per_doubling = 4;

/// The bytes of a tensor whose offsets fit in an i32, with room for its other axes.
constexpr i64 short_span = i64{1} << 30;

std::string both(const TensorView& x, const TensorView& weight) {
  return concat("x is ", x.describe(), " and weight is ", weight.describe());
}

ConvWindow::Axis axis_of(const TensorView& x, const TensorView& weight, const Settings& settings,
                         int axis) {
  const int stride = settings.stride[axis];
  const int padding = settings.padding[axis];
  const int dilation = settings.dilation[axis];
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
    throw InputError(concat("with padding ", join(settings.padding, " x "), " and dilation ",
                            join(settings.dilation, " x "),
                            ", the filter does not fit the image: ", both(x, weight)));
  }
  return {static_cast<int>(input), static_cast<int>(taps), stride, padding, dilation};
}

ConvWindow window_of(const TensorView& x, const TensorView& weight, const Settings& settings) {
  if (x.rank() != 4 || weight.rank() != 4) {
    throw InputError("conv2d takes [N, H, W, C] and [K, R, S, C / groups], but " + both(x, weight));
  }
  const int groups = settings.groups;
  if (groups < 1 || x.extent(3) % groups != 0 || x.extent(3) / groups != weight.extent(3) ||
      weight.extent(0) % groups != 0) {
    throw InputError(concat("with ", groups, groups == 1 ? " group" : " groups",
                            ", conv2d needs weight [K, R, S, C / groups] and K a multiple of the "
                            "groups, but ",
                            both(x, weight)));
  }
  return {axis_of(x, weight, settings, 0), axis_of(x, weight, settings, 1)};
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

void check_gate(const TensorView& x, const TensorView& weight, const Settings& settings) {
  if (settings.groups != 1 || weight.extent(3) == 0 || weight.extent(0) % 2 != 0) {
    throw InputError(
        concat(settings.epilogue ? "a gate" : "SwiGLU",
               " needs one group, some channels and an even number of filters, but groups is ",
               settings.groups, ", ", both(x, weight)));
  }
}

void check_scales(const char* name, const std::optional<TensorView>& scales, const TensorView& sums,
                  const Extents& extents) {
  const bool may_be_f32 = extents.size() == 1;
  if (scales &&
      (scales->extents() != extents ||
       (scales->dtype() != sums.dtype() && (!may_be_f32 || scales->dtype() != DType::f32)))) {
    throw InputError(concat(name, " must be ",
                            TensorView{nullptr, sums.dtype(), extents}.describe(),
                            may_be_f32 ? ", or f32," : "", " for a convolution of ",
                            sums.describe(), ", but is ", scales->describe()));
  }
}

ConvMethod method_for(const TensorView& weight, const ConvWindow& window, int groups) {
  const auto channels = static_cast<int>(weight.extent(3));
  const i64 filters = weight.extent(0) / groups;
  const bool has_thin_groups =
      (groups > 1 || filters == 1) && (channels <= 4 || (channels == 8 && filters == 8));
  if (channels == 0 || (has_thin_groups && i64{window.taps()} * channels <= most_direct_taps)) {
    return ConvMethod::direct;
  }
  if (groups == 1 && channels < 8 && size_of(weight.dtype()) == 2 && window.across.dilation == 1) {
    const auto shape = HaloShape::of(window, channels, 1);
    if (shape.depth <= 256 && shape.height <= most_halo_elements / shape.pitch) {
      return ConvMethod::halo;
    }
  }
  return ConvMethod::product;
}

/// Whether one stride leads from each pixel of [N, P, Q, K] to the next.
bool has_even_pixels(const TensorView& view) {
  std::optional<i64> next;
  for (int axis = 2; axis >= 0 && view.size() > 0; --axis) {
    if (view.extent(axis) > 1) {
      if (next && view.stride(axis) != *next) {
        return false;
      }
      next = view.stride(axis) * view.extent(axis);
    }
  }
  return true;
}

/// [N, P, Q, K] as [groups, pixels, filters].
TensorView as_matrices(const TensorView& view, int groups) {
  const i64 pixels = view.extent(0) * view.extent(1) * view.extent(2);
  return view.reshaped({pixels, groups, view.extent(3) / groups}).permuted({1, 0, 2});
}

/// [N, P, Q] as [N, P, Q, 1].
TensorView as_column(const TensorView& view) {
  return view.reshaped({view.extent(0), view.extent(1), view.extent(2), 1});
}

/// Calls `visit` with each view, or each form, that the epilogue reads.
template <class Operands, class Visit>
void for_each_epilogue_tensor(Operands& operands, const Visit& visit) {
  for (auto* tensor : {&operands.c, &operands.bias, &operands.scales, &operands.pixel_scales,
                       &operands.residual}) {
    if (*tensor) {
      visit(**tensor);
    }
  }
  std::ranges::for_each(operands.epilogue_inputs, visit);
}

/// Gives the output and the epilogue's tensors the axes that `Conv2dProblem` describes. A tensor
/// that repeats for some pixels keeps four axes even if N is 1, so that one program takes every N.
void lay_out(Views& given, const Extents& sums, ConvMethod method, int groups) {
  const bool is_product = method == ConvMethod::product;
  if (given.pixel_scales) {
    given.pixel_scales = as_column(*given.pixel_scales);
  }
  for_each_epilogue_tensor(given, [&](TensorView& view) {
    const bool is_row = view.rank() <= 1;
    const bool has_all_pixels = view.rank() == 4 && view.extent(0) == sums[0] &&
                                view.extent(1) == sums[1] && view.extent(2) == sums[2];
    view = view.broadcast_to(is_row ? Extents{1, 1, 1, sums[3]} : sums);
    if (is_product && (is_row || has_all_pixels) && has_even_pixels(view)) {
      view = as_matrices(view, groups);
    }
  });
  if (is_product && !has_even_pixels(given.out)) {
    throw InputError(concat(
        "conv2d needs the pixels of out evenly spaced, as in NHWC or a slice of its channels, but ",
        given.out.describe(), " has strides [", join(given.out.strides()), "]"));
  }
  if (is_product) {
    given.out = as_matrices(given.out, groups);
  }
}

}  // namespace

HaloShape HaloShape::of(const ConvWindow& window, int channels, int rows) {
  const i64 run = ceil_div(i64{window.across.taps} * channels, 8) * 8;
  const i64 width = i64{tile_columns - 1} * window.across.stride * channels + run;
  // Two MMAs at least: ptxas warns of a wait of its own after a lone one with odd filters.
  const i64 steps = std::max<i64>(ceil_div(run * window.down.taps, 16), 2);
  return {.run = run,
          .depth = steps * 16,
          .height = i64{rows - 1} * window.down.stride + window.down.reach() + 1,
          .pitch = ceil_div(width, 2) * 2};
}

Extents result_extents(const TensorView& x, const TensorView& weight, const Settings& settings) {
  const ConvWindow window = window_of(x, weight, settings);
  const int halves = fused::halves_of(settings.activation, settings.epilogue);
  if (halves > 1) {
    check_gate(x, weight, settings);
  }
  return {x.extent(0), window.down.outputs(), window.across.outputs(), weight.extent(0) / halves};
}

fused::Terms terms_of(const Views& given, const Settings& settings) {
  fused::Terms terms{.alpha = settings.alpha,
                     .beta = settings.beta,
                     .c = given.c,
                     .bias = given.bias,
                     .activation = settings.activation,
                     .epilogue = settings.epilogue,
                     .epilogue_inputs = given.epilogue_inputs,
                     .residual = given.residual};
  if (given.scales) {
    terms.scales.push_back(*given.scales);
  }
  if (given.pixel_scales) {
    terms.scales.push_back(as_column(*given.pixel_scales));
  }
  return terms;
}

std::vector<TensorForm> epilogue_forms(const Conv2dProblem& problem) {
  std::vector<TensorForm> forms;
  for_each_epilogue_tensor(problem, [&](const TensorForm& form) { forms.push_back(form); });
  return forms;
}

int halves_of(const Conv2dProblem& problem) {
  return fused::halves_of(problem.activation, problem.epilogue.function);
}

DType stage_type(const Conv2dProblem& problem) {
  return problem.tf32 ? DType::tf32 : problem.x.dtype;
}

int slice_of(const Conv2dProblem& problem) {
  return 128 / size_of(problem.x.dtype);
}

int padded_channels(const Conv2dProblem& problem) {
  const int run = 16 / size_of(problem.x.dtype);
  return static_cast<int>(ceil_div(problem.channels(), run) * run);
}

}  // namespace cubist::conv

namespace cubist::library {

Conv2d::Problem Conv2d::check(conv::Views& given, const Settings& settings) {
  const TensorView& x = given.x;
  const TensorView& weight = given.weight;
  const Extents extents = conv::result_extents(x, weight, settings);
  if (given.out.is_given() && given.out.extents() != extents) {
    throw InputError(detail::concat("convolving ", x.describe(), " with ", weight.describe(),
                                    " gives [", detail::join(extents), "], but out is ",
                                    given.out.describe()));
  }
  given.out.infer(x.dtype(), extents);
  const DType result = given.out.dtype();
  conv::check_types(x, weight, given.out);
  conv::check_sizes(x, weight, given.out);

  const TensorView sums{nullptr, result, {extents[0], extents[1], extents[2], weight.extent(0)}};
  conv::check_scales("scales", given.scales, sums, {weight.extent(0)});
  conv::check_scales("pixel_scales", given.pixel_scales, sums,
                     {extents[0], extents[1], extents[2]});
  const fused::UserEpilogue epilogue = fused::check(name, conv::terms_of(given, settings), sums);

  if (static_cast<f32>(settings.alpha) != 1) {
    given.alpha = fused::factor(settings.alpha, result);
  }
  if (static_cast<f32>(settings.beta.value_or(0)) != 0) {
    given.beta = fused::factor(*settings.beta, result);
  } else {
    given.c.reset();
  }

  const ConvWindow window = conv::window_of(x, weight, settings);
  const ConvMethod method = extents[3] != weight.extent(0)
                                ? ConvMethod::product
                                : conv::method_for(weight, window, settings.groups);
  conv::lay_out(given, sums.extents(), method, settings.groups);
  Problem problem{op::forms_of(given),
                  method,
                  window,
                  settings.groups,
                  settings.tf32 && x.dtype() == DType::f32,
                  settings.activation,
                  epilogue,
                  conv::longest_axis / window.outputs()};
  problem.out.in_place_with = fused::in_place_partner(
      given.out, given.c.has_value(), given.residual.has_value(), given.epilogue_inputs);
  return problem;
}

Conv2d::Problem Conv2d::dynamic(Problem problem, op::Range range) {
  const i64 batch = problem.x.extents[0];
  if (batch < 2 && range == op::Range::any) {
    throw InputError(detail::concat("a convolution for any N needs a typical N of at least 2, not ",
                                    batch, ", to tell its images from what is broadcast"));
  }
  if (batch < 2) {
    return problem;
  }
  const i64 image = problem.window.outputs();
  const i64 top = std::min(op::class_top(batch, conv::classes_per_doubling), problem.most_images);
  const i64 typical = range == op::Range::any ? batch : top;
  i64 most_in_32_bits = problem.most_images;
  const auto leave_open = [&](TensorForm& form) {
    const int axis = form.extents.size() == 4 ? 0 : 1;
    const i64 unit = axis == 0 ? 1 : image;
    form = form.with_dynamic(axis, typical * unit, static_cast<int>(unit));
    if (form.is_dynamic(axis) && form.strides[axis] > 0) {
      const i64 most = conv::short_span / size_of(form.dtype) / form.strides[axis] / unit;
      most_in_32_bits = std::min(most_in_32_bits, most);
    }
  };
  leave_open(problem.x);
  leave_open(problem.out);
  conv::for_each_epilogue_tensor(problem, leave_open);

  // All the classes that fit have one bound, so that those with one config share their kernel.
  if (range == op::Range::size_class && top <= most_in_32_bits) {
    problem.most_images = most_in_32_bits;
  }
  return problem;
}

}  // namespace cubist::library
