// What a lowering gains by adapting its tiles to the SMs, on the workload conv_7_batch1. On a GPU,
// each graph holds enough such layers for their weights to overflow L2.
#include <algorithm>
#include <cstdio>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <variant>
#include <vector>

import cubist.kernels.conv;
import cubist.kernels.lowering;
import cubist.reference;

using namespace cubist;

namespace {

constexpr int rounds = 31;
constexpr i64 channels = 512;
constexpr i64 side = 7;

Graph independent_layers(int layer_count) {
  Graph graph;
  const NodeId input = graph.input("x", DType::f16, {1, side, side, channels});
  const NodeId x = graph.apply(ops::Transpose{{0, 3, 1, 2}}, {input});
  for (int layer = 0; layer < layer_count; ++layer) {
    const std::string name = std::to_string(layer);
    graph.output(name,
                 layers::conv2d(graph, name, x,
                                {.filters = channels, .size = 3, .padding = 1, .bias = false}));
  }
  return graph;
}

/// Of a run of each executor. They take turns, so that a drifting clock favours none.
std::vector<f64> median_times(const Device& device, std::vector<Executor>& executors,
                              const TensorView& x) {
  const OwnedStream stream = device.create_stream();
  std::vector<std::function<void()>> runs(rounds * executors.size());
  for (std::size_t i = 0; i < runs.size(); ++i) {
    runs[i] = [&, i] { executors[i % executors.size()].run({{"x", x}}, stream); };
  }
  const std::vector<f64> times = device.time_each(stream, runs);
  std::vector<f64> medians(executors.size());
  for (std::size_t i = 0; i < executors.size(); ++i) {
    std::vector<f64> own(rounds);
    for (int round = 0; round < rounds; ++round) {
      own[round] = times[round * executors.size() + i];
    }
    std::ranges::sort(own);
    medians[i] = own[rounds / 2];
  }
  return medians;
}

bool compare(const Device& device) {
  const int layer_count = device.is_simulator() ? 1 : 24;
  const Graph graph = independent_layers(layer_count);
  const Tensor host_x = reference::random_normal(DType::f16, {1, side, side, channels}, 1);
  const Tensor filters = reference::random_normal(DType::f16, {channels, 3, 3, channels}, 2);
  const Tensor x = device.upload(host_x);
  NamedTensors parameters;
  for (int layer = 0; layer < layer_count; ++layer) {
    parameters.emplace(std::to_string(layer) + ".weight", filters.permuted({0, 3, 1, 2}));
  }

  const LibraryLowering fixed{device.target()};
  const std::vector<std::pair<const char*, LibraryLowering>> lowerings{
      {"fixed tiles", fixed},
      {"with_sm_count", fixed.with_sm_count(device.target().sm_count)},
      {"conv2d's own", LibraryLowering{device}}};
  std::vector<Executor> executors;
  for (const auto& [name, lowering] : lowerings) {
    Executor& executor = executors.emplace_back(device, lowering.lower(graph), parameters);
    executor.run({{"x", x}});
    const Tensor out = Device::simulator().allocate(DType::f16, host_x.extents());
    device.download(executor.output("0").permuted({0, 2, 3, 1}), out);
    const auto call = conv2d_call(host_x, filters, out, {.padding = {1, 1}});
    const auto check = call.compare({{"x", host_x}, {"weight", filters}, {"out", out}})[0].second;
    if (!check.passed()) {
      std::printf("%s: %s\n", name, check.describe().c_str());
      return false;
    }
  }

  std::printf("conv_7_batch1 on %s\n", device.name().c_str());
  const std::vector<f64> times =
      device.is_simulator() ? std::vector<f64>{} : median_times(device, executors, x);
  for (std::size_t i = 0; i < executors.size(); ++i) {
    std::printf("%-14s %-32s", lowerings[i].first, executors[i].dag()[1].config.c_str());
    if (times.empty()) {
      std::printf(" correct; only a GPU gives a time\n");
    } else {
      std::printf(" %6.2f us\n", times[i] / layer_count);
    }
  }
  return true;
}

}  // namespace

int main() {
  try {
    const Device best = Device::best(sm_90a);
    const Device device =
        best.is_simulator() ? Device::simulator({.sm_count = sm_90a.sm_count}) : best;
    return compare(device) ? 0 : 1;
  } catch (const Error& error) {
    std::fprintf(stderr, "cubist-adaptive-conv: %s\n", error.what());
    return 2;
  }
}
