// The packing pass, which copies an operand of an implicit GEMM into the layout that its loads
// need.
module;
#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.conv:packing;

import :description;
import :internal;

namespace cubist::conv {

/// `source`, with each group's channels in whole, aligned runs of 16 bytes of `To`. Unless it lies
/// that way, this adds a kernel that copies it to the workspace.
template <Scalar To, Scalar From>
In<To, 4> aligned_channels(Scope& s, const std::string& name, const In<From, 4>& source,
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
    const Size image_pixels = source.extent(1) * source.extent(2);
    s.grid(ceil_div(source.extent(0) * image_pixels * runs, threads), threads);
    s.wait_for_previous_kernel();
    s.release_next_kernel();
    // Neighbouring threads follow whichever of channels and pixels is contiguous. The image changes
    // slowest, so that nothing is divided by a dynamic N.
    const Value<i64> item = s.global_index<i64>();
    const bool by_channel = source.stride(3).is(1);
    const Value<i64> pixel = (by_channel ? item / runs : item) % image_pixels;
    const Value<i32> first = cast<i32>((by_channel ? item : item / image_pixels) % runs) * run;
    const auto at = [&](const Value<i32>& channel) {
      return Coordinates<4>{item / (image_pixels * runs), pixel / source.extent(2),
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
