// Corrects the analytic model by an ensemble of small perceptrons, which give a factor for each of
// its terms. Features are clamped to the range that they were fitted on, and factors are bounded.
module;
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <vector>

module cubist.kernels.gemm_model;

namespace cubist {
namespace {

template <std::size_t Inputs, std::size_t Outputs>
struct Layer {
  std::array<f32, Inputs * Outputs> weights;
  std::array<f32, Outputs> biases;

  std::array<f32, Outputs> operator()(const std::array<f32, Inputs>& inputs) const {
    std::array<f32, Outputs> sums = biases;
    for (std::size_t input = 0; input < Inputs; ++input) {
      for (std::size_t output = 0; output < Outputs; ++output) {
        sums[output] += inputs[input] * weights[(input * Outputs) + output];
      }
    }
    return sums;
  }
};

template <std::size_t Count>
std::array<f32, Count> relu(std::array<f32, Count> values) {
  std::ranges::for_each(values, [](f32& value) { value = std::max(value, 0.0F); });
  return values;
}

template <std::size_t Features, std::size_t First, std::size_t Second, std::size_t Terms>
struct Network {
  Layer<Features, First> first;
  Layer<First, Second> second;
  Layer<Second, Terms> last;

  std::array<f32, Terms> operator()(const std::array<f32, Features>& features) const {
    return last(relu(second(relu(first(features)))));
  }
};

#include "weights.inc"

/// A long, compute-bound kernel runs at the card's power limit, where traffic from L2 costs clock
/// speed. Rankings cannot show that, since their configs share one clock. So this is not fitted,
/// and is only large enough to break near ties.
f64 power_factor(const GemmDescription& gemm, const PipelineConfig& config, f64 time) {
  constexpr f64 clocks_to_throttle = 200'000;
  const f64 traffic = (64.0 / (config.tile_rows * config.cluster_rows)) +
                      (64.0 / (config.tile_columns * config.cluster_columns));
  const bool is_compute_bound = std::min(gemm.m, gemm.n) >= 512;
  return is_compute_bound ? 1 + (0.02 * traffic * std::min(time / clocks_to_throttle, 1.0)) : 1;
}

}  // namespace

f64 pipeline_time(const Target& target, const GemmDescription& gemm, const PipelineConfig& config) {
  // The counts differ only between a change to the analytic model and the fit that must follow it.
  const auto [terms, features] = detail::estimate(target, gemm, config);
  std::array inputs = least_features;
  for (std::size_t i = 0; i < std::min(inputs.size(), features.size()); ++i) {
    inputs[i] = std::clamp(features[i], least_features[i], most_features[i]);
  }
  f64 time = 0;
  for (const auto& network : ensemble) {
    const std::array outputs = network(inputs);
    for (std::size_t i = 0; i < std::min(outputs.size(), terms.size()); ++i) {
      time += terms[i] * std::exp(most_log_factor * std::tanh(outputs[i])) / ensemble.size();
    }
  }
  return time * power_factor(gemm, config, time);
}

}  // namespace cubist
