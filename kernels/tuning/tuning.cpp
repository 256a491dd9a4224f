// The library's calls before the judge, each with a sample of its result in f64.
module;
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <functional>
#include <numbers>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.tuning;

namespace cubist {
namespace {

using Arguments = std::span<const KernelArgument>;

constexpr int default_shortlist = 32;

/// Both calls pass their operands first, then the output.
constexpr int out_argument = 2;

/// The kernel's arguments after those three, in order.
class Rest {
 public:
  explicit Rest(Arguments arguments) : arguments_(arguments.subspan(out_argument + 1)) {}

  std::optional<TensorView> tensor(bool is_present) {
    return is_present ? std::optional(next().tensor) : std::nullopt;
  }

  f64 factor(bool is_present, f64 otherwise) {
    if (!is_present) {
      return otherwise;
    }
    const KernelArgument& given = next();
    return decode(given.scalar_type, given.scalar_bits);
  }

 private:
  const KernelArgument& next() { return arguments_[taken_++]; }

  Arguments arguments_;
  std::size_t taken_ = 0;
};

/// `index` lines up with the last axes, and an axis of one element repeats.
f64 value_at(const TensorView& view, const Extents& index) {
  i64 offset = 0;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const i64 place = index[index.size() - view.rank() + axis];
    offset += view.extents()[axis] == 1 ? 0 : place * view.strides()[axis];
  }
  const int size = size_of(view.dtype());
  u64 bits = 0;
  std::memcpy(&bits, static_cast<const std::byte*>(view.data()) + (offset * size), size);
  return decode(view.dtype(), bits);
}

f64 value_or(const std::optional<TensorView>& view, const Extents& index, f64 otherwise) {
  return view ? value_at(*view, index) : otherwise;
}

/// `sum` gives what goes into the activation. A gate's second half follows `out`'s columns.
f64 activated(Activation activation, const TensorView& out, Extents index,
              const std::function<f64(const Extents&)>& sum) {
  const f64 x = sum(index);
  switch (activation) {
    case Activation::linear:
      return x;
    case Activation::relu:
      return std::max(x, 0.0);
    case Activation::gelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::swiglu:
      index[index.size() - 1] += out.extent(-1);
      return x / (1 + std::exp(-x)) * sum(index);
  }
  throw InternalError("an unknown activation");
}

/// All of a small output; of a large one, the first, the last and some between.
std::vector<ExactValue> sampled(const TensorView& out, i64 terms,
                                const std::function<f64(const Extents&)>& exact) {
  constexpr i64 most_terms = i64{1} << 23;
  const i64 size = out.size();
  const i64 count = std::min(size, std::clamp<i64>(most_terms / (terms + 1), 64, 4096));
  std::mt19937_64 engine(size);
  std::vector<ExactValue> values;
  for (i64 i = 0; i < count; ++i) {
    const i64 in_order = i == count - 1 ? size - 1 : i;
    const bool is_drawn = count < size && i != 0 && i != count - 1;
    const i64 element = is_drawn ? static_cast<i64>(engine() % size) : in_order;
    Extents index = out.extents();
    i64 rest = element;
    for (int axis = out.rank() - 1; axis >= 0; --axis) {
      index[axis] = rest % out.extent(axis);
      rest /= out.extent(axis);
    }
    values.push_back({out_argument, element, exact(index)});
  }
  return values;
}

/// `index` is into the output as the kernel takes it: see `Conv2dProblem::out`.
f64 convolved(const Conv2dProblem& problem, const TensorView& x, const TensorView& weight,
              const Extents& index) {
  const auto& [down, across] = problem.window;
  const bool is_product = problem.method == ConvMethod::product;
  const i64 pixel = is_product
                        ? index[1]
                        : (((index[0] * down.outputs()) + index[1]) * across.outputs()) + index[2];
  const i64 filter = is_product ? (index[0] * problem.filters()) + index[2] : index[3];
  const i64 line = pixel / across.outputs();
  const i64 first_channel = filter / problem.filters() * problem.channels();
  const auto place = [](const Sweep& sweep, i64 output, i64 tap) {
    const i64 at =
        (output % sweep.outputs() * sweep.stride) + (tap * sweep.dilation) - sweep.padding;
    return at < sweep.input ? at : -1;
  };
  f64 sum = 0;
  for (int tap = 0; tap < problem.window.taps(); ++tap) {
    const i64 row = place(down, line, tap / across.taps);
    const i64 column = place(across, pixel, tap % across.taps);
    for (int channel = 0; row >= 0 && column >= 0 && channel < problem.channels(); ++channel) {
      sum += value_at(x, {line / down.outputs(), row, column, first_channel + channel}) *
             value_at(weight, {filter, tap / across.taps, tap % across.taps, channel});
    }
  }
  return sum;
}

std::vector<ExactValue> exact_conv2d(const Conv2dProblem& problem, Arguments on_host) {
  const TensorView& out = on_host[out_argument].tensor;
  Rest rest(on_host);
  const f64 alpha = rest.factor(problem.has_alpha, 1);
  const f64 beta = rest.factor(problem.c.has_value(), 0);
  const auto scales = rest.tensor(problem.scales.has_value());
  const auto pixel_scales = rest.tensor(problem.pixel_scales.has_value());
  const auto c = rest.tensor(problem.c.has_value());
  const auto bias = rest.tensor(problem.bias.has_value());
  const auto residual = rest.tensor(problem.residual.has_value());

  const auto sum = [&](const Extents& index) {
    const f64 scale = value_or(scales, index, 1) * value_or(pixel_scales, index, 1);
    return (alpha * scale * convolved(problem, on_host[0].tensor, on_host[1].tensor, index)) +
           (beta * value_or(c, index, 0)) + value_or(bias, index, 0);
  };
  return sampled(out, i64{problem.window.taps()} * problem.channels(), [&](const Extents& index) {
    return activated(problem.activation, out, index, sum) + value_or(residual, index, 0);
  });
}

/// The caller's own factors could hide a term, or overflow on random values.
template <class Options>
Options with_telling_factors(Options options, DType result) {
  if (options.alpha != 1) {
    options.alpha = is_float(result) ? 0.5F : 2.0F;
  }
  options.beta = options.beta == 0 ? 0.0F : -3.0F;
  return options;
}

/// `stage` is the type that tensor cores are given.
TuningOptions for_library(TuningOptions tuning, Stream stream, DType stage, const TensorView& out) {
  if (out.size() == 0) {
    throw InputError(detail::concat("there is nothing to tune, since out is ", out.describe()));
  }
  tuning.stream = stream == nullptr ? tuning.stream : stream;
  tuning.random_inputs = true;
  tuning.shortlist = tuning.shortlist.value_or(default_shortlist);
  // Tensor cores round these operands or their sums, and truncate every long sum.
  if (!tuning.tolerance && is_storage_only(stage)) {
    tuning.tolerance = 0x1p-5;
  } else if (!tuning.tolerance && out.dtype() == DType::f32) {
    tuning.tolerance = 0x1p-9;
  }
  return tuning;
}

}  // namespace

TableEntry tune_matmul(const Device& device, const TensorView& a, const TensorView& b,
                       const TensorView& out, const MatmulOptions& options,
                       const TuningOptions& tuning) {
  return matmul_call(a, b, out, options)
      .tune(device, tuning, {.stream = options.stream, .features = options.features});
}

TableEntry tune_conv2d(const Device& device, const TensorView& x, const TensorView& weight,
                       const TensorView& out, const Conv2dOptions& options,
                       const TuningOptions& tuning) {
  const Conv2dProblem problem = Conv2dProblem::of(x, weight, out, options);
  TuningOptions judging =
      for_library(tuning, options.stream, problem.tf32 ? DType::tf32 : x.dtype(), out);
  judging.reference = [&](Arguments on_host) { return exact_conv2d(problem, on_host); };

  std::vector<Candidate> candidates;
  for (const Conv2dConfig& config : conv2d_candidates(device.target(), problem)) {
    // A name stands for the first config that has it, here as in `conv2d_pick`.
    if (std::ranges::count(candidates, describe_conv2d(config), &Candidate::name) == 0) {
      candidates.push_back({describe_conv2d(config), [&, config] {
                              return conv2d_program(device.target(), problem, config);
                            }});
    }
  }
  return tune(device, detail::conv2d_key(device, problem), candidates,
              conv2d_arguments(x, weight, out, with_telling_factors(options, out.dtype())),
              judging);
}

}  // namespace cubist
