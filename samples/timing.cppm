// How the samples time themselves on a GPU.
module;
#include <algorithm>
#include <functional>
#include <span>
#include <vector>

export module samples.timing;

import cubist;

export namespace samples {

/// Captures `calls` calls of `work` in a graph, and gives the median microseconds for one.
double microseconds_per_call(const cubist::Device& device, int calls,
                             const std::function<void(cubist::Stream, int call)>& work) {
  const cubist::OwnedStream stream = device.create_stream();
  const auto graph = device.capture(stream, [&] {
    for (int call = 0; call < calls; ++call) {
      work(stream, call);
    }
  });
  const std::vector<std::function<void()>> replays(31, [&] { graph(stream); });
  std::vector<double> times = device.time_each(stream, replays);
  std::ranges::sort(times);
  return times[times.size() / 2] / calls;
}

}  // namespace samples
