// Random convolutions of the kinds that vision models have.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <variant>
#include <vector>

module cubist.bench.picks;

import cubist.kernels.conv;

namespace cubist::bench {
namespace {

/// Each costs a compile of its own.
constexpr std::size_t first_configs = 10;
constexpr std::size_t other_configs = 6;

struct Convolution {
  i64 images;
  i64 side;
  i64 channels;
  i64 filters;
  int window;
  int stride;
};

Convolution random_convolution(std::mt19937_64& engine) {
  constexpr std::array<i64, 12> depths{64, 64, 96, 128, 128, 192, 256, 256, 320, 384, 512, 1024};
  const i64 channels = depths.at(engine() % depths.size());
  const i64 other = depths.at(engine() % depths.size());
  return {.images = log_uniform(engine, 1, 256, 1),
          .side = log_uniform(engine, 7, 12000 / static_cast<f64>(channels), 1),
          .channels = channels,
          .filters = engine() % 2 == 0 ? channels : other,
          .window = engine() % 4 == 0 ? 1 : 3,
          .stride = engine() % 4 == 0 ? 2 : 1};
}

bool is_close(const Convolution& conv, const Workload& row) {
  return row.op == "conv2d" && row.number("c") == conv.channels &&
         row.number("k") == conv.filters && row.number("hw") == conv.side;
}

Trial trial_of(const Target& target, const Convolution& conv, std::mt19937_64& engine) {
  const Conv2dOptions options{.stride = {conv.stride, conv.stride},
                              .padding = {conv.window / 2, conv.window / 2}};
  const TensorView x{nullptr, DType::f16, {conv.images, conv.side, conv.side, conv.channels}};
  const TensorView weight{
      nullptr, DType::f16, {conv.filters, conv.window, conv.window, conv.channels}};
  const TensorView out{nullptr, DType::f16, conv2d_extents(x, weight, options)};
  const auto problem = Conv2dProblem::of(x, weight, out, options);

  std::vector<PipelineConfig> configs;
  for (const Conv2dConfig& config : conv2d_candidates(target, problem)) {
    if (const auto* pipeline = std::get_if<PipelineConfig>(&config)) {
      configs.push_back(*pipeline);
    }
  }
  configs.resize(std::min(configs.size(), 4 * first_configs));
  if (configs.size() > first_configs + other_configs) {
    std::shuffle(configs.begin() + first_configs, configs.end(), engine);
    configs.resize(first_configs + other_configs);
  }
  return {
      .gemm = detail::conv2d_gemm(problem),
      .candidates = configs,
      .family = detail::concat(x.describe(), weight.describe(), out.describe()),
      .name_program = [](const PipelineConfig& config) { return describe(config); },
      .expand = [=](const auto& config) { return conv2d_program(target, problem, config); },
      .layouts = {x, weight, out},
      .arguments = [=](const Tensors& t) { return conv2d_arguments(t[0], t[1], t[2], options); }};
}

}  // namespace

std::vector<Trial> random_convolutions(const Target& target, std::mt19937_64& engine, int count,
                                       const std::vector<Workload>& avoided) {
  std::vector<Trial> trials;
  while (std::ssize(trials) < count) {
    const Convolution conv = random_convolution(engine);
    const i64 pixels = conv.images * conv.side * conv.side;
    if (pixels * std::max(conv.channels, conv.filters) <= (i64{1} << 26) &&
        std::ranges::none_of(avoided, [&](const Workload& row) { return is_close(conv, row); })) {
      trials.push_back(trial_of(target, conv, engine));
    }
  }
  return trials;
}

}  // namespace cubist::bench
