module;
#include <algorithm>
#include <array>
#include <functional>
#include <future>
#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.bench.conv;

import cubist.bench.harness;
import cubist.bench.toolbox;
import cubist.dispatch;
import cubist.kernels.conv;
import cubist.untyped;

namespace cubist::bench {
namespace {

constexpr std::size_t most_swept = 24;

struct Tensors {
  TensorView x;
  TensorView weight;
  TensorView out;
};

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

Tensor exact_result(const Rig& rig, const Tensors& tensors, const Conv2dOptions& options) {
  const auto spec = [](const TensorView& view) { return TypedSpec{view.dtype(), like(view)}; };
  Tensor exact = rig.device.allocate(DType::f64, tensors.out.extents());
  const Executable kernel =
      compile(rig.device, convolve_exactly, options.stride[0], options.padding[0], spec(tensors.x),
              spec(tensors.weight), exact);
  kernel.launch({.stream = rig.stream}, tensors.x, tensors.weight, exact);
  rig.device.synchronize(rig.stream);
  return exact;
}

/// The configs that the model likes best, each by its description.
std::vector<Candidate> best_configs(const Rig& rig, const std::function<Tensors(int)>& tensors_of,
                                    const Conv2dOptions& options, std::size_t most) {
  const Tensors first = tensors_of(0);
  const auto form = Conv2dProblem::of(first.x, first.weight, first.out, options);
  std::vector<Conv2dConfig> configs = conv2d_candidates(rig.device.target(), form);
  configs.resize(std::min(configs.size(), most));
  std::vector<std::future<Executable>> kernels;
  kernels.reserve(configs.size());
  for (const Conv2dConfig& config : configs) {
    kernels.push_back(std::async(std::launch::async, [&] {
      return rig.device.load(conv2d_program(rig.device.target(), form, config));
    }));
  }
  const auto arguments = [=](int set) {
    const auto [x, weight, out] = tensors_of(set);
    return conv2d_arguments(x, weight, out, options);
  };
  std::vector<Candidate> candidates;
  for (std::size_t i = 0; i < configs.size(); ++i) {
    const Executable kernel = kernels[i].get();
    const auto workspace = std::make_shared<Tensor>(
        rig.device.allocate(DType::u8, {kernel.workspace_bytes(arguments(0))}));
    candidates.push_back({describe_conv2d(configs[i]), Side::extra, [=, &rig](int set) {
                            kernel.launch({.stream = rig.stream, .workspace = *workspace},
                                          arguments(set));
                          }});
  }
  return candidates;
}

}  // namespace

Problem conv_problem(const Rig& rig, const Workload& workload) {
  const DType dtype = workload.dtype();
  const auto number = [&](const char* field) { return static_cast<int>(workload.number(field)); };
  const int size = number("filter");
  Conv2dOptions options{.stride = {number("stride"), number("stride")},
                        .padding = {size / 2, size / 2},
                        .groups = static_cast<int>(workload.number("groups", 1)),
                        .stream = rig.stream};
  const TensorView x{nullptr, dtype, {number("n"), number("hw"), number("hw"), number("c")}};
  const TensorView weight{nullptr, dtype, {number("k"), size, size, number("c") / options.groups}};
  const TensorView out{nullptr, dtype, conv2d_extents(x, weight, options)};
  const i64 terms = weight.size() / weight.extent(0);
  Problem problem{
      .flops = 2 * static_cast<f64>(out.size()) * static_cast<f64>(terms),
      .bytes = static_cast<f64>(x.size_bytes() + weight.size_bytes() + out.size_bytes()),
      .has_pytorch_peers = true};

  const int sets = sets_for(problem.bytes);
  const auto memory = std::make_shared<std::array<Tensor, 4>>(std::array{
      normal_sets(rig, dtype, sets, x.size(), 0), normal_sets(rig, dtype, sets, weight.size(), 1),
      allocate_sets(rig, dtype, sets, out.size()), Tensor{}});
  const auto tensors_of = [=](int set) {
    return Tensors{one_set((*memory)[0], set, x.extents()),
                   one_set((*memory)[1], set, weight.extents()),
                   one_set((*memory)[2], set, out.extents())};
  };
  const Tensors first = tensors_of(0);
  memory->back() = rig.device.allocate(
      DType::u8, {conv2d_workspace_bytes(rig.device, first.x, first.weight, first.out, options)});
  options.workspace = memory->back();
  const auto library = [=, &rig](int set) {
    const Tensors tensors = tensors_of(set);
    conv2d(rig.device, tensors.x, tensors.weight, tensors.out, options);
  };
  const TableKey key = conv2d_call(first.x, first.weight, first.out, options).key(rig.device);
  if (table_for(rig.device)->find(key) != nullptr) {
    problem.candidates = {{"cubist", Side::ours, best_configs(rig, tensors_of, options, 1)[0].run},
                          {"tuned", Side::extra, library}};
  } else {
    problem.candidates = {{"cubist", Side::ours, library}};
  }
  problem.judge = judge_against(rig, dtype, exact_result(rig, first, options));
  for (int set = 0; set < sets; ++set) {
    problem.outputs.push_back(tensors_of(set).out);
  }
  if (rig.sweeps) {
    std::ranges::move(best_configs(rig, tensors_of, options, most_swept),
                      std::back_inserter(problem.candidates));
  }
  return problem;
}

}  // namespace cubist::bench
