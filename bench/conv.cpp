module;
#include <functional>
#include <map>
#include <string>
#include <vector>

module cubist.bench.conv;

import cubist.bench.harness;
import cubist.bench.library;
import cubist.bench.toolbox;

namespace cubist::bench {
namespace {

/// The plain formula in f64, with a thread for each element. It shares nothing with the library.
void convolve_exactly(Scope& s, int stride, int padding, UntypedIn x, UntypedIn weight,
                      Out<f64, 4> out) {
  constexpr int threads = 64;
  const Size pixels = out.extent(1) * out.extent(2);
  s.grid({ceil_div(pixels, threads), out.extent(3), out.extent(0)}, threads);
  const auto pixel = s.block_index(0) * threads + s.thread_index();
  const auto row = pixel / out.extent(2);
  const auto column = pixel % out.extent(2);
  const auto filter = s.block_index(1);
  const auto image = s.block_index(2);
  const Size channels = weight.extent(3);
  const auto first = filter / (out.extent(3) / (x.extent(3) / channels)) * channels;
  const auto element_of = [](const UntypedTensor& tensor, const Indices& at) {
    return tensor.load_or(at, Value<f32>{0}).value<f64>();
  };
  Var<f64> sum = 0;
  for (const auto down : s.range(weight.extent(1))) {
    for (const auto across : s.range(weight.extent(2))) {
      for (const auto channel : s.range(channels)) {
        sum += element_of(x, {image, row * stride - padding + down,
                              column * stride - padding + across, first + channel}) *
               element_of(weight, {filter, down, across, channel});
      }
    }
  }
  out.store_if({image, row, column, filter}, sum.read());
}

Tensor exact_result(const Rig& rig, const NamedTensors& tensors, int stride, int padding) {
  const auto spec = [](const TensorView& view) { return TypedSpec{view.dtype(), like(view)}; };
  const TensorView& x = tensors.at("x");
  const TensorView& weight = tensors.at("weight");
  Tensor exact = rig.device.allocate(DType::f64, tensors.at("out").extents());
  const Executable kernel =
      compile(rig.device, convolve_exactly, stride, padding, spec(x), spec(weight), exact);
  kernel.launch({.stream = rig.stream}, x, weight, exact);
  rig.device.synchronize(rig.stream);
  return exact;
}

}  // namespace

Problem conv_problem(const Rig& rig, const Workload& workload) {
  op::SettingValues sizes;
  for (const char* name : {"n", "hw", "c", "k", "filter"}) {
    sizes[name] = workload.number(name);
  }
  const auto stride = static_cast<int>(workload.number("stride"));
  const auto padding = static_cast<int>(workload.number("filter") / 2);
  const Operands operands{rig,
                          "conv2d",
                          workload.dtype(),
                          sizes,
                          {{"stride", i64{stride}},
                           {"padding", i64{padding}},
                           {"groups", workload.number("groups", 1)}}};
  const i64 terms = operands[0].at("weight").size() / workload.number("k");
  Problem problem = operands.problem(rig);
  problem.flops = 2 * static_cast<f64>(operands[0].at("out").size()) * static_cast<f64>(terms);
  problem.judge =
      judge_against(rig, workload.dtype(), exact_result(rig, operands[0], stride, padding));
  problem.has_pytorch_peers = true;
  return problem;
}

}  // namespace cubist::bench
