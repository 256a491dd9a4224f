// Random convolutions, and an implicit GEMM for them whose extents are all dynamic, so that each
// config compiles once. It pads only after an image's last row and column, which loads as much as
// padding on both sides does, and leaves the filter's size out of the tensor map.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdlib>
#include <deque>
#include <functional>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.bench.picks;

import cubist.kernels.conv;

namespace cubist::bench {
namespace {

/// The channels in one step of K.
constexpr int slice = 64;

/// Convolutions that differ only in their extents.
struct Family {
  const char* name;
  f64 share;  ///< of the trials
  int stride = 1;
  bool has_residual = false;
};

constexpr std::array<Family, 3> families{
    {{.name = "convolution", .share = 76},
     {.name = "strided convolution", .share = 10, .stride = 2},
     {.name = "convolution and residual", .share = 14, .has_residual = true}}};

/// Square images and filters.
struct Layer {
  i64 images;
  i64 side;
  i64 channels;
  i64 filters;
  int size;
};

Layer random_layer(std::mt19937_64& engine) {
  constexpr std::array<i64, 12> sides{7, 8, 10, 14, 16, 20, 28, 32, 40, 56, 64, 112};
  constexpr std::array<i64, 18> widths{32,  64,  64,  64,  96,  128, 128, 128,  160,
                                       192, 256, 256, 320, 384, 512, 512, 1024, 2048};
  const auto one_of = [&](const auto& values) { return values.at(engine() % values.size()); };
  const i64 channels = one_of(widths);
  return {.images = engine() % 5 == 0 ? 1 : log_uniform(engine, 2, 192, 1),
          .side = one_of(sides),
          .channels = channels,
          .filters = engine() % 2 == 0 ? channels : one_of(widths),
          .size = one_of(std::array{1, 1, 1, 3, 3, 3, 3, 3, 3, 5})};
}

bool is_close(const Layer& layer, const Workload& row) {
  return row.op == "conv2d" && row.number("hw") == layer.side &&
         row.number("c") == layer.channels && row.number("k") == layer.filters &&
         row.number("filter") == layer.size &&
         10 * std::abs(row.number("n") - layer.images) <= row.number("n");
}

void convolve(Scope& s, Family family, PipelineConfig config, In<f16, 4> x, In<f16, 4> weight,
              In<f16, 2> residual, Out<f16, 2> out) {
  const FastDivisor side{max(ceil_div(x.extent(1), family.stride), 1)};
  const FastDivisor size{max(weight.extent(1), 1)};
  const Size slices = max(ceil_div(x.extent(3), slice), 1);
  const FastDivisor steps_per_tap{slices};
  const auto patches = [=](SlotLoads& loads, const SharedTile<f16>& to, const TilePosition& at) {
    const Im2colMap map{x,
                        {.lower_corner = {0, 0},
                         .upper_corner = {0, 0},
                         .strides = {family.stride, family.stride},
                         .pixels = to.rows(),
                         .channels = to.columns()},
                        SwizzleWidth::b128};
    const auto line = side.divide(at.row);
    const auto image = side.divide(line.quotient);
    const auto step = steps_per_tap.divide(at.column / slice);
    const auto tap = size.divide(step.quotient);
    loads.load(map.box_bytes(), [=](const MBarrier& landed) {
      map.load(to.pointer(0, 0),
               {image.quotient, image.remainder * family.stride, line.remainder * family.stride,
                step.remainder * slice},
               {tap.quotient, tap.remainder}, landed);
    });
  };
  const auto filters_at = [=](const TilePosition& at) {
    const auto step = steps_per_tap.divide(at.column / slice);
    const auto tap = size.divide(step.quotient);
    return weight.permuted({1, 2, 0, 3})
        .at(tap.quotient, tap.remainder, at.row, step.remainder * slice);
  };
  const Size depth = weight.extent(1) * weight.extent(1) * slices * slice;
  const TileSource<f16> filters{
      .depth = depth,
      .load = [=](SlotLoads& loads, const auto& to,
                  const auto& at) { loads.load(to, filters_at(at)); },
      .prefetch = [=](const auto& like, const auto& at) { prefetch(like, filters_at(at)); }};
  pipelined_matmul<Precision<f16>>(
      s, config, {.depth = depth, .load = patches}, filters, out,
      family.has_residual ? epilogues::residual(residual) : Epilogue<>{});
}

Trial trial_of(const Target& target, const Family& family, const Layer& layer) {
  const auto layout = [](const Extents& extents) {
    return TensorView{nullptr, DType::f16, extents};
  };
  const TensorView x = layout({layer.images, layer.side, layer.side, layer.channels});
  const TensorView weight = layout({layer.filters, layer.size, layer.size, layer.channels});
  Conv2dOptions options{.stride = {family.stride, family.stride},
                        .padding = {layer.size / 2, layer.size / 2}};
  const TensorView out = layout(conv2d_extents(x, weight, options));
  options.residual = family.has_residual ? std::optional{out} : std::nullopt;
  const auto problem = Conv2dProblem::of(x, weight, out, options);

  const auto program = [target, &family](const PipelineConfig& config) {
    const Dimension row = dynamic.multiple_of(8);
    const TensorSpec images = shape(dynamic, dynamic, dynamic, row);
    return expand(target, convolve, family, config, images, images, shape(dynamic, row),
                  shape(dynamic, row));
  };
  Trial trial{
      .gemm = detail::conv2d_gemm(problem),
      .family = family.name,
      .name_program = [](const PipelineConfig& config) { return describe(config); },
      .expand = program,
      .layouts = {x, weight, layout({family.has_residual ? problem.pixels() : 1, layer.filters}),
                  layout({problem.pixels(), layer.filters})},
      .arguments =
          [](const Tensors& tensors) {
            return std::vector<KernelArgument>(tensors.begin(), tensors.end());
          }};
  for (const Conv2dConfig& config : conv2d_candidates(target, problem)) {
    if (const auto* pipeline = std::get_if<PipelineConfig>(&config)) {
      trial.candidates.push_back(*pipeline);
    }
  }
  return trial;
}

}  // namespace

std::vector<Trial> random_convolutions(const Target& target, std::mt19937_64& engine, int count,
                                       const std::vector<Workload>& avoided) {
  constexpr i64 most_multiply_adds = i64{1} << 36;  // a larger one takes too long to time
  std::array<f64, families.size()> shares{};
  std::ranges::transform(families, shares.begin(), &Family::share);
  std::discrete_distribution<std::size_t> any_family(shares.begin(), shares.end());
  std::vector<Trial> trials;
  while (std::ssize(trials) < count) {
    const Layer layer = random_layer(engine);
    const i64 pixels = layer.images * layer.side * layer.side;
    if (pixels * layer.filters * layer.size * layer.size * layer.channels <= most_multiply_adds &&
        pixels * std::max(layer.channels, layer.filters) <= (i64{1} << 27) &&
        std::ranges::none_of(avoided, [&](const Workload& row) { return is_close(layer, row); })) {
      trials.push_back(trial_of(target, families.at(any_family(engine)), layer));
    }
  }
  return trials;
}

}  // namespace cubist::bench
