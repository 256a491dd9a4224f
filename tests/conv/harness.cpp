module;
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_container_properties.hpp>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module conv.harness;

import cubist.reference;

namespace cubist::testing {

void check_result(const Placed& x, const Placed& weight, const Placed& out,
                  const Conv2dOptions& options, bool is_exact, const std::function<void()>& run) {
  std::vector<Tensor> held;
  const auto on_host = [&](const std::optional<TensorView>& view) -> std::optional<TensorView> {
    if (!view) {
      return std::nullopt;
    }
    held.push_back(Device::simulator().allocate(view->dtype(), view->extents()));
    device().download(*view, held.back());
    return held.back().view();
  };
  library::Conv2d::Operands<op::Views> operands{.x = held.emplace_back(x.host()).view(),
                                                .weight = held.emplace_back(weight.host()).view(),
                                                .out = TensorView{out},
                                                .scales = on_host(options.scales),
                                                .pixel_scales = on_host(options.pixel_scales),
                                                .c = on_host(options.c),
                                                .bias = on_host(options.bias),
                                                .residual = on_host(options.residual)};
  const Epilogue<> epilogue = options.epilogue.value_or(Epilogue<>{});
  for (const EpilogueInput<f32>& input : epilogue.inputs()) {
    operands.epilogue_inputs.push_back(*on_host(input.view()));
  }
  const op::Reference expected =
      library::Conv2d::reference(operands, {.stride = options.stride,
                                            .padding = options.padding,
                                            .dilation = options.dilation,
                                            .groups = options.groups,
                                            .alpha = options.alpha,
                                            .beta = options.beta,
                                            .activation = options.activation,
                                            .tf32 = options.tf32,
                                            .epilogue = options.epilogue});
  run();

  const std::vector<f64> found = out.values();
  const i64 channels = out.extent(3);
  reference::Comparison comparison{out.dtype(), out.size()};
  for (i64 pixel = 0; pixel * channels < out.size(); ++pixel) {
    const i64 line = pixel / out.extent(2);
    const std::vector<op::Exact> row =
        expected.row("out", {line / out.extent(1), line % out.extent(1), pixel % out.extent(2)});
    for (i64 k = 0; k < channels; ++k) {
      comparison.add(pixel, k, found[(pixel * channels) + k], row.at(k).value,
                     is_exact ? 0 : row[k].slack);
    }
  }
  INFO(comparison.describe());
  CHECK(comparison.passed());
  CHECK(comparison.checked() == out.size());
}

void check(const Placed& x, const Placed& weight, const Placed& out, const Conv2dOptions& options,
           const Setting& setting) {
  const Device chosen =
      device().is_simulator() ? Device::simulator({.counts = false}, setting.target) : device();
  Target target = setting.target;
  target.sm_count = chosen.target().sm_count;
  const auto problem = Conv2dProblem::of(x, weight, out, options);
  const Conv2dConfig config = setting.config.value_or(conv2d_candidates(target, problem).front());
  CAPTURE(x.describe(), weight.describe(), name_of(target), describe_conv2d(config));
  check_result(x, weight, out, options, setting.is_exact, [&] {
    const Executable kernel = chosen.load(conv2d_program(chosen.target(), problem, config));
    const std::vector<KernelArgument> arguments = conv2d_arguments(x, weight, out, options);
    kernel.launch({}, std::span{arguments});
    CHECK_THAT(kernel.warnings(), Catch::Matchers::IsEmpty());
  });
}

}  // namespace cubist::testing
