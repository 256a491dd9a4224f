// Each method of the convolution.
module;
#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module mutation;

import cubist.kernels.conv;
import cubist.reference;

namespace mutation {
namespace {

struct Layer {
  Target target = sm_90a;
  Extents x;
  Extents weight;
  int stride = 1;
  bool has_dynamic_batch = false;
};

Subject conv_subject(const Layer& layer, const std::optional<Conv2dConfig>& config) {
  const auto padding = static_cast<int>(layer.weight[1] / 2);
  const Conv2dOptions options{.stride = {layer.stride, layer.stride},
                              .padding = {padding, padding},
                              .groups = static_cast<int>(layer.x[3] / layer.weight[3])};
  Subject subject{.sm_count = 2};
  subject.arguments = [=](Subject::Views views) {
    return conv2d_arguments(views[0], views[1], views[2], options);
  };
  subject.is_right = [=](Subject::Views views) {
    const NamedTensors on_host{{"x", views[0]}, {"weight", views[1]}, {"out", views[2]}};
    return conv2d_call(views[0], views[1], views[2], options).compare(on_host)[0].second.passed();
  };
  const auto add = [&](const Extents& extents) -> TensorView {
    return subject.tensors.emplace_back(
        reference::random_integers(DType::bf16, extents, subject.tensors.size()));
  };
  const TensorView x = add(layer.x);
  const TensorView weight = add(layer.weight);
  const TensorView out = add(conv2d_extents(x, weight, options));
  const Conv2dProblem problem = Conv2dProblem::of(x, weight, out, options);
  subject.program = conv2d_program(
      layer.target,
      layer.has_dynamic_batch ? library::Conv2d::dynamic(problem, op::Range::any) : problem,
      config);
  return subject;
}

}  // namespace

void enrol_convolutions(Enrol enrol) {
  const auto add = [&](const std::string& name, const Layer& layer,
                       const std::optional<Conv2dConfig>& config = {}) {
    enrol("conv-" + name, [&] { return conv_subject(layer, config); });
  };
  add("im2col", {.x = {1, 18, 20, 64}, .weight = {64, 3, 3, 64}},
      PipelineConfig{.tile_rows = 64, .tile_columns = 64, .stages = 2, .consumers = 1});
  add("gathered", {.target = sm_80, .x = {1, 8, 8, 64}, .weight = {32, 3, 3, 64}});
  add("halo", {.x = {1, 48, 120, 3}, .weight = {64, 7, 7, 3}, .stride = 2},
      HaloConfig{.blocks_per_sm = 1});
  add("depthwise", {.x = {1, 8, 8, 16}, .weight = {16, 3, 3, 1}});
  add("gathered-any-batch",
      {.target = sm_80, .x = {2, 6, 6, 12}, .weight = {16, 3, 3, 12}, .has_dynamic_batch = true});
}

}  // namespace mutation
