module;
#include <built_gemms.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.bench.gemm;

import :peers;
import cubist.bench.cublas;
import cubist.bench.harness;
import cubist.bench.toolbox;
import cubist.dispatch;
import cubist.kernels.matmul;
import samples.gemm;

namespace cubist::bench {
namespace {

using detail::concat;

constexpr std::size_t most_swept = 32;

GemmRow row_of(const Workload& workload) {
  const std::string epilogue = workload.word("epilogue");
  const bool relu = epilogue == "relu_beta_c" || epilogue == "bias_relu";
  if (!epilogue.empty() && !relu && epilogue != "swiglu") {
    throw InputError(concat("matmul has no ", epilogue, " epilogue"));
  }
  const GemmShape shape{.input = workload.dtype(),
                        .output = matmul_result_type(workload.dtype()),
                        .batch = static_cast<int>(workload.number("batch", 1)),
                        .m = static_cast<int>(workload.number("m")),
                        .n = static_cast<int>(workload.number("n")),
                        .k = static_cast<int>(workload.number("k")),
                        .beta = epilogue == "relu_beta_c" ? 0.5F : 0.0F,
                        .bias = epilogue == "bias_relu",
                        .relu = relu};
  const std::string features = workload.word("features");
  return {shape, epilogue == "swiglu",
          features.empty() ? std::nullopt : std::optional{parse_target(features)}};
}

f64 bytes_of(const GemmRow& shape) {
  const f64 inputs = (static_cast<f64>(shape.m) + shape.n) * shape.k * size_of(shape.input);
  const f64 output = static_cast<f64>(shape.m) * shape.output_columns() * size_of(shape.output);
  return shape.batch * (inputs + (shape.beta == 0 ? output : 2 * output));
}

struct Operands {
  std::vector<Tensor> memory;
  std::vector<GemmTensors> sets;
};

Operands make_operands(const Rig& rig, const GemmRow& shape) {
  const int sets = sets_for(bytes_of(shape));
  Operands operands{.sets = std::vector<GemmTensors>(sets)};
  const auto add = [&](TensorView GemmTensors::* member, DType dtype, const Extents& extents) {
    const i64 count = TensorView(nullptr, dtype, extents).size();
    const u64 seed = operands.memory.size();
    operands.memory.push_back(member == &GemmTensors::out
                                  ? allocate_sets(rig, dtype, sets, count)
                                  : normal_sets(rig, dtype, sets, count, seed));
    for (int set = 0; set < sets; ++set) {
      operands.sets[set].*member = one_set(operands.memory.back(), set, extents);
    }
  };
  add(&GemmTensors::a, shape.input, {shape.batch, shape.m, shape.k});
  add(&GemmTensors::weight, shape.input, {shape.batch, shape.n, shape.k});
  add(&GemmTensors::out, shape.output, {shape.batch, shape.m, shape.output_columns()});
  if (shape.beta != 0) {
    add(&GemmTensors::c, shape.output, {shape.batch, shape.m, shape.n});
  }
  if (shape.bias) {
    add(&GemmTensors::bias, shape.output, {shape.n});
  }
  return operands;
}

/// As a user would pass it: without a batch axis of one.
TensorView squeezed(const TensorView& view) {
  return view.extent(0) == 1 ? view.select(0, 0) : view;
}

/// The arguments of the library's call.
struct MatmulCall {
  TensorView a;
  TensorView b;
  TensorView out;
  MatmulOptions options;

  MatmulCall(const Rig& rig, const GemmRow& row, const GemmTensors& tensors)
      : a(squeezed(tensors.a)),
        b(squeezed(tensors.weight).transposed()),
        out(squeezed(tensors.out)),
        options{.beta = row.beta,
                .c = row.beta == 0 ? std::nullopt : std::optional(squeezed(tensors.c)),
                .bias = row.bias ? std::optional(tensors.bias) : std::nullopt,
                .activation = row.relu ? Activation::relu : Activation::linear,
                .tf32 = true,
                .features = row.features,
                .stream = rig.stream} {
    if (row.swiglu) {
      options.activation = Activation::swiglu;
    }
  }

  [[nodiscard]] std::vector<KernelArgument> arguments() const {
    return matmul_arguments(a, b, out, options);
  }
};

/// Like cuBLAS, we are given our workspace.
std::shared_ptr<Tensor> workspace_of(const Rig& rig, i64 bytes) {
  return std::make_shared<Tensor>(rig.device.allocate(DType::u8, {bytes}));
}

Call library_call(const Rig& rig, const GemmRow& row, const GemmTensors& model) {
  const MatmulCall first{rig, row, model};
  const auto workspace = workspace_of(
      rig, matmul_workspace_bytes(rig.device, first.a, first.b, first.out, first.options));
  return [&rig, row, workspace](const GemmTensors& tensors) {
    MatmulCall call{rig, row, tensors};
    call.options.workspace = *workspace;
    matmul(rig.device, call.a, call.b, call.out, call.options);
  };
}

bool is_tuned(const Rig& rig, const GemmRow& row, const GemmTensors& model) {
  const MatmulCall call{rig, row, model};
  return matmul_call(call.a, call.b, call.out, call.options)
      .pick(rig.device, {.features = row.features})
      .is_tuned;
}

/// The configs that the model likes best, each by its description.
NamedCalls config_calls(const Rig& rig, const GemmRow& row, const GemmTensors& model,
                        std::size_t most) {
  const MatmulCall first{rig, row, model};
  const MatmulProblem problem = MatmulProblem::of(first.a, first.b, first.out, first.options);
  Target target = row.features.value_or(rig.device.target());
  target.sm_count = rig.device.target().sm_count;
  std::vector<MatmulConfig> configs = matmul_candidates(target, problem);
  configs.resize(std::min(configs.size(), most));

  std::vector<std::future<Executable>> compiling;
  compiling.reserve(configs.size());
  for (const MatmulConfig& config : configs) {
    compiling.push_back(std::async(std::launch::async, [&] {
      return rig.device.load(matmul_program(target, problem, config));
    }));
  }
  NamedCalls calls;
  for (std::future<Executable>& compiled : compiling) {
    const Executable kernel = compiled.get();
    const auto workspace = workspace_of(rig, kernel.workspace_bytes(first.arguments()));
    calls.emplace_back(describe(configs[calls.size()]),
                       [&rig, row, kernel, workspace](const GemmTensors& tensors) {
                         kernel.launch({.stream = rig.stream, .workspace = *workspace},
                                       MatmulCall{rig, row, tensors}.arguments());
                       });
  }
  return calls;
}

Call sample_call(const Rig& rig, const GemmTensors& model) {
  const Executable kernel = compile(rig.device, samples::gemm, squeezed(model.a),
                                    squeezed(model.weight).transposed(), squeezed(model.out));
  return [&rig, kernel](const GemmTensors& tensors) {
    kernel.launch({.stream = rig.stream}, squeezed(tensors.a),
                  squeezed(tensors.weight).transposed(), squeezed(tensors.out));
  };
}

cubist_tensor c_tensor(const TensorView& view) {
  cubist_tensor tensor{.data = view.data(), .rank = view.rank()};
  std::ranges::copy(view.extents(), tensor.extents);
  std::ranges::copy(view.strides(), tensor.strides);
  return tensor;
}

/// Nothing, unless the shape is one of those in built_gemms.cpp.
std::optional<Call> built_call(const Rig& rig, const GemmTensors& model) {
  const auto arguments = [](const GemmTensors& tensors) {
    return std::array{c_tensor(squeezed(tensors.a)),
                      c_tensor(squeezed(tensors.weight).transposed()),
                      c_tensor(squeezed(tensors.out))};
  };
  const auto given = arguments(model);
  std::size_t bytes = 0;
  if (built_gemm_workspace(given[0], given[1], given[2], &bytes) == CUBIST_BAD_ARGUMENT) {
    return std::nullopt;
  }
  const auto workspace = workspace_of(rig, static_cast<i64>(bytes));
  return [&rig, arguments, workspace, bytes](const GemmTensors& tensors) {
    const auto [a, b, out] = arguments(tensors);
    if (built_gemm(a, b, out, workspace->data(), bytes, rig.stream) != CUBIST_OK) {
      throw InputError(built_gemms_last_error());
    }
  };
}

}  // namespace

Problem gemm_problem(const Rig& rig, const Cublas& cublas, const Workload& workload) {
  const GemmRow shape = row_of(workload);
  const auto operands = std::make_shared<const Operands>(make_operands(rig, shape));
  const GemmTensors& first = operands->sets.front();
  const Call library = library_call(rig, shape, first);
  library(first);  // a row that it refuses needs no peers and no f64 result

  Problem problem{.flops = 2.0 * shape.batch * shape.m * shape.n * shape.k,
                  .bytes = bytes_of(shape),
                  .judge = judge_against(rig, shape.output, exact_result(rig, shape, first))};
  for (const GemmTensors& set : operands->sets) {
    problem.outputs.push_back(set.out);
  }
  const auto enter = [&](const std::string& name, Side side, const Call& call) {
    problem.candidates.push_back(
        {name, side, [operands, call](int set) { call(operands->sets[set]); }});
  };

  if (is_tuned(rig, shape, first)) {
    enter("cubist", Side::ours, config_calls(rig, shape, first, 1).front().second);
    enter("tuned", Side::extra, library);
  } else {
    enter("cubist", Side::ours, library);
  }
  if (const auto built = shape.is_plain_bf16() ? built_call(rig, first) : std::nullopt) {
    enter("built", Side::extra, *built);
  }
  if (shape.is_plain_bf16() && workload.name == "square_4096") {
    enter("sample", Side::extra, sample_call(rig, first));
  }
  if (rig.sweeps) {
    for (const auto& [name, call] : config_calls(rig, shape, first, most_swept)) {
      enter(name, Side::extra, call);
    }
  }
  for (const auto& [name, call] : peer_calls(rig, cublas, shape, first)) {
    enter(name, Side::peer, call);
  }
  return problem;
}

}  // namespace cubist::bench
