// The calls that work element by element.
module;
#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <numbers>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.memory;

import :mapping;
import :views;

namespace cubist::memory {
namespace {

/// The axis, other than the last, along which a view's elements are closest.
std::optional<int> closer_axis(const TensorView& view) {
  std::optional<int> closest;
  for (int axis = 0; axis < view.rank() - 1; ++axis) {
    if (view.stride(axis) != 0 && view.stride(axis) < view.stride(closest.value_or(-1))) {
      closest = axis;
    }
  }
  return closest;
}

MapLayout lay_out(const Views& broadcast) {
  MapLayout layout{.views = sorted_and_merged(broadcast)};
  std::optional<int> other;
  for (std::size_t i = 1; i < broadcast.size(); ++i) {
    const std::optional<int> own = closer_axis(layout.views[i]);
    other = other ? other : own;
    layout.turned.push_back(own && own == other);
  }
  if (other) {
    for (TensorView& view : layout.views) {
      view = with_axis_of(without_axis(view, *other), view, *other).transposed();
    }
  }
  return layout;
}

std::string input_name(std::size_t number) {
  return detail::concat("x", number);
}

/// For views with the same extents.
bool is_same_view(const TensorView& a, const TensorView& b) {
  const Views both = merged({a, b});
  return a.data() == b.data() && a.dtype() == b.dtype() && both[0].strides() == both[1].strides();
}

MemoryJob named_map_job(const char* name, const Elementwise& function, const Views& inputs,
                        const TensorView& out) {
  if (std::ssize(inputs) != function.inputs()) {
    reject("the function takes ", function.inputs(), " inputs, but ", inputs.size(), " are given");
  }
  check_numbers(name, "out", out);
  check_output(out);

  // The output can be in place with only one argument, which then serves all inputs that equal it.
  Views broadcast{out};
  std::vector<i64> argument_of;
  i64 same = -1;
  for (const TensorView& input : inputs) {
    check_numbers(name, "an input", input);
    const TensorView view = input.broadcast_to(out.extents());
    if (same >= 0 && is_same_view(view, broadcast[same + 1])) {
      argument_of.push_back(same);
      continue;
    }
    argument_of.push_back(std::ssize(broadcast) - 1);
    same = same < 0 && is_in_place(view, out) ? argument_of.back() : same;
    broadcast.push_back(view);
  }
  if (out.size() == 0) {
    return {};
  }
  const MapLayout layout = lay_out(broadcast);
  const std::string partner = same < 0 ? "" : input_name(same);

  const auto program = [=](const ExpandOptions& request, const MemoryTiling& tiling) {
    const auto kernel = [&](Scope& s, std::vector<UntypedIn> from, UntypedOut to) {
      const auto apply = [&](std::span<const UntypedTile> tiles) {
        std::vector<UntypedTile> all;
        all.reserve(argument_of.size());
        for (const i64 argument : argument_of) {
          all.push_back(tiles[argument]);
        }
        return UntypedTile::zip(
            all, [&](std::span<const UntypedLine> elements) { return function.apply(elements); });
      };
      map_elements(s, layout, {apply, from, to}, tiling);
    };
    std::vector<TypedSpec> specs;
    for (std::size_t i = 1; i < layout.views.size(); ++i) {
      specs.push_back(spec_of(layout.views[i], input_name(i - 1)));
    }
    return expand(request, kernel, specs, spec_of(layout.views.front(), "out", partner));
  };
  std::vector<KernelArgument> arguments(layout.views.begin() + 1, layout.views.end());
  arguments.emplace_back(layout.views.front());
  std::vector<i64> settings = argument_of;
  settings.insert(settings.end(), {function.serial(), same});
  return {name, settings, arguments, program};
}

Value<f32> exact_gelu(const Value<f32>& x) {
  return max(x, std::numeric_limits<f32>::lowest()) * 0.5F *
         (1 + erf(x * (std::numbers::sqrt2_v<f32> / 2)));
}

/// Half the instructions of erf, and closer than a 16-bit result can show. The polynomial is a fit
/// to log2 of the normal distribution's tail, which underflows past its end.
Value<f32> short_gelu(const Value<f32>& x) {
  constexpr std::array fit{-2.16616898e-06F, 5.67412845e-05F,  -8.43156200e-04F, 8.00376978e-03F,
                           -5.26340802e-02F, -4.60010888e-01F, -1.15064860e+00F, -1.0F};
  const Value<f32> distance = min(abs(x), 13.5F);
  Value<f32> log_tail = 3.54298484e-08F;
  for (const f32 coefficient : fit) {
    log_tail = fma(log_tail, distance, coefficient);
  }
  return fma(-distance, fast::exp2(log_tail), max(x, 0));
}

}  // namespace
}  // namespace cubist::memory

namespace cubist {

MemoryJob map_job(const Elementwise& function, const std::vector<TensorView>& inputs,
                  const TensorView& out) {
  std::vector<DType> types(inputs.size());
  std::ranges::transform(inputs, types.begin(), &TensorView::dtype);
  const auto sample = [function, types, result = out.dtype()](const ExpandOptions& request,
                                                              const MemoryTiling& /*tiling*/) {
    return memory::sample_of(request, types, result, [&](std::span<const UntypedLine> elements) {
      return function.apply(elements);
    });
  };
  return memory::named_map_job("map", function, inputs, out).following(sample);
}

MemoryJob convert_job(const TensorView& x, const TensorView& out) {
  static const Elementwise itself{
      1, [](std::span<const UntypedLine> elements) { return elements[0]; }};
  return memory::named_map_job("convert", itself, {x}, out);
}

MemoryJob gelu_job(const TensorView& x, const TensorView& out) {
  static const Elementwise to_32_bits{[](const Value<f32>& v) { return memory::exact_gelu(v); }};
  static const Elementwise to_16_bits{[](const Value<f32>& v) { return memory::short_gelu(v); }};
  memory::check_float("gelu", "x", x);
  memory::check_float("gelu", "out", out);
  return memory::named_map_job("gelu", out.dtype() == DType::f32 ? to_32_bits : to_16_bits, {x},
                               out);
}

}  // namespace cubist
