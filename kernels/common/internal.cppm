// Helpers of the library's own implementation units. `cubist.kernels` does not export them.
module;
#include <cmath>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

export module cubist.kernels.internal;

import cubist.kernels.common;

export namespace cubist {

inline std::optional<TensorForm> form_of(const std::optional<TensorView>& view) {
  return view ? std::optional{TensorForm::of(*view)} : std::nullopt;
}

/// Refuses an output unless each axis steps over all that the shorter-strided ones reach.
inline void check_no_overlap(const char* name, const TensorView& view) {
  for (int axis = 0; axis < view.rank() && view.size() > 0; ++axis) {
    i64 reach = 0;
    for (int other = 0; other < view.rank(); ++other) {
      const bool is_inside = other != axis && view.stride(other) <= view.stride(axis);
      reach += is_inside ? (view.extent(other) - 1) * view.stride(other) : 0;
    }
    if (view.extent(axis) > 1 && view.stride(axis) <= reach) {
      throw InputError(detail::concat("the strides [", detail::join(view.strides()), "] of ", name,
                                      ", ", view.describe(),
                                      ", let its elements overlap; pass a dense tensor, or a slice "
                                      "or a permutation of one"));
    }
  }
}

/// Refuses either of the two without the other.
inline void check_beta(const char* call, Beta beta, const std::optional<TensorView>& c) {
  if (beta != 0 && !c) {
    throw InputError(detail::concat(
        call, " has a beta other than 0, but no c: beta scales c, and there is none"));
  }
  if (c && !beta.is_given()) {
    throw InputError(detail::concat(
        call, " has a c, but no beta to scale it by; set .beta = 1 to add it, or 0 to ignore it"));
  }
}

/// A line of a program's `fixed_options`.
std::string option_line(const char* name, const auto& value) {
  return detail::concat(name, " = ", value, "\n");
}

/// The same, for a tensor that a call may go without.
inline std::string presence_line(const char* name, bool is_given) {
  return option_line(name, is_given ? "a tensor" : "none");
}

/// `arguments`, which only a program for these options will take.
inline std::vector<KernelArgument> made_for(std::string options,
                                            std::vector<KernelArgument> arguments) {
  arguments.front().options = std::make_shared<const std::string>(std::move(options));
  return arguments;
}

/// The largest, and a little more where others come near it; the less, the sharper.
inline f64 bottleneck(std::initializer_list<f64> times, f64 sharpness) {
  f64 sum = 0;
  for (const f64 time : times) {
    sum += std::pow(time, sharpness);
  }
  return std::pow(sum, 1 / sharpness);
}

}  // namespace cubist
