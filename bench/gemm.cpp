module;
#include <built_gemms.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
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
import cubist.bench.library;
import cubist.bench.toolbox;
import cubist.kernels.matmul;
import samples.gemm;

namespace cubist::bench {
namespace {

using detail::concat;

GemmRow row_of(const Workload& workload) {
  const std::string epilogue = workload.word("epilogue");
  const bool relu = epilogue == "relu_beta_c" || epilogue == "bias_relu";
  if (!epilogue.empty() && !relu && epilogue != "swiglu") {
    throw InputError(concat("matmul has no ", epilogue, " epilogue"));
  }
  const std::string layout = workload.word("layout").empty() ? "nt" : workload.word("layout");
  if (layout.size() != 2 || layout.find_first_not_of("nt") != std::string::npos) {
    throw InputError(concat("a layout is nt, nn, tn or tt, not ", layout));
  }
  const GemmShape shape{.input = workload.dtype(),
                        .output = matmul_result_type(workload.dtype()),
                        .batch = static_cast<int>(workload.number("batch", 1)),
                        .m = static_cast<int>(workload.number("m")),
                        .n = static_cast<int>(workload.number("n")),
                        .k = static_cast<int>(workload.number("k")),
                        .beta = epilogue == "relu_beta_c" ? 0.5F : 0.0F,
                        .bias = epilogue == "bias_relu",
                        .relu = relu,
                        .a_is_m_major = layout[0] == 't',
                        .b_is_n_major = layout[1] == 'n'};
  const std::string features = workload.word("features");
  return {shape, epilogue == "swiglu",
          features.empty() ? std::nullopt : std::optional{parse_target(features)}};
}

Operands operands_of(const Rig& rig, const GemmRow& row) {
  op::SettingValues sizes{{"m", i64{row.m}},
                          {"n", i64{row.n}},
                          {"k", i64{row.k}},
                          {"a_major", row.a_is_m_major ? "m" : "k"},
                          {"b_major", row.b_is_n_major ? "n" : "k"},
                          {"bias", row.bias}};
  if (row.batch > 1) {
    sizes["batch"] = i64{row.batch};
  }
  const char* const activation = row.relu ? "relu" : "linear";
  return {rig,
          "matmul",
          row.input,
          sizes,
          {{"beta", f64{row.beta}},
           {"epilogue", row.swiglu ? "swiglu" : activation},
           {"tf32", row.input == DType::f32}}};
}

/// As the peers take them: with a batch axis, and b as N by K.
GemmTensors for_peers(const NamedTensors& tensors) {
  const auto find = [&](const char* name) {
    return tensors.contains(name) ? tensors.at(name) : TensorView{};
  };
  const auto batched = [&](const char* name) {
    const TensorView view = find(name);
    return view.rank() == 2 ? view.broadcast_to({1, view.extent(0), view.extent(1)}) : view;
  };
  return {.a = batched("a"),
          .weight = batched("b").transposed(),
          .c = batched("c"),
          .bias = find("bias"),
          .out = batched("out")};
}

/// As a user would pass it: without a batch axis of one.
TensorView squeezed(const TensorView& view) {
  return view.extent(0) == 1 ? view.select(0, 0) : view;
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
  const auto workspace = std::make_shared<Tensor>(rig.device.allocate(DType::u8, {bytes}));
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
  const Operands operands = operands_of(rig, shape);
  const GemmTensors first = for_peers(operands[0]);
  Problem problem = operands.problem(rig, shape.features);
  problem.flops = 2.0 * shape.batch * shape.m * shape.n * shape.k;
  problem.judge = judge_against(rig, shape.output, exact_result(rig, shape, first));
  const auto enter = [&](const std::string& name, Side side, const Call& call) {
    problem.candidates.push_back(
        {name, side, [operands, call](int set) { call(for_peers(operands[set])); }});
  };
  if (const auto built = shape.is_plain_bf16() ? built_call(rig, first) : std::nullopt) {
    enter("built", Side::extra, *built);
  }
  if (shape.is_plain_bf16() && workload.name == "square_4096") {
    enter("sample", Side::extra, sample_call(rig, first));
  }
  for (const auto& [name, call] : peer_calls(rig, cublas, shape, first)) {
    enter(name, Side::peer, call);
  }
  return problem;
}

}  // namespace cubist::bench
