module;
#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <memory>
#include <numbers>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.bench.memory;

import cubist.bench.harness;
import cubist.bench.library;
import cubist.bench.toolbox;
import cubist.kernels.memory;

namespace cubist::bench {
namespace {

constexpr std::array operations{"argmax", "copy",    "gelu", "layer_norm",  "rms_norm",
                                "scan",   "softmax", "sum",  "sum_columns", "transpose"};
constexpr f64 eps = 1e-5;

struct Tensors {
  TensorView x;
  TensorView weight;
  TensorView bias;
  TensorView out;
};

MemoryJob job_for(const std::string& op, const Tensors& tensors) {
  const auto& [x, weight, bias, out] = tensors;
  if (op == "softmax") {
    return softmax_job(x, out);
  }
  if (op == "layer_norm") {
    return layer_norm_job(x, out, {.weight = weight, .bias = bias});
  }
  if (op == "rms_norm") {
    return rms_norm_job(x, out, {.weight = weight});
  }
  if (op == "sum" || op == "argmax") {
    return reduce_job(op == "sum" ? Reduction::sum : Reduction::argmax, x, out.select(1, 0));
  }
  if (op == "sum_columns") {
    return reduce_job(Reduction::sum, x, out.select(1, 0), 0);
  }
  if (op == "scan") {
    return scan_job(Reduction::sum, x, out);
  }
  return op == "gelu" ? gelu_job(x, out) : convert_job(op == "copy" ? x : x.transposed(), out);
}

Value<f64> element_of(const UntypedTensor& tensor, const Indices& at) {
  return tensor.load_or(at, Value<f32>{0}).value<f64>();
}

Extents results_of(const std::string& op, i64 rows, i64 columns) {
  if (op == "sum" || op == "argmax" || op == "sum_columns") {
    return {op == "sum_columns" ? columns : rows, 1};
  }
  return op == "transpose" ? Extents{columns, rows} : Extents{rows, columns};
}

/// A warp finds the place of its row's first greatest element.
void argmax_exactly(Scope& s, const UntypedTensor& x, const Out<f64, 2>& out) {
  const auto row = s.block_index();
  Var<f64> peak = -infinity;
  Var<i32> place = 0;
  for (const auto column : s.range(s.lane(), x.extent(1), warp_size)) {
    s.if_(element_of(x, {row, column}) > peak, [&] {
      peak = element_of(x, {row, column});
      place = column;
    });
  }
  const Value<f64> greatest = warp_max(peak);
  out(row, 0) = cast<f64>(warp_min(select(peak == greatest, place, Value<i32>{x.extent(1)})));
}

/// Each lane of a warp takes a stretch of the row.
void scan_exactly(Scope& s, const UntypedTensor& x, const Out<f64, 2>& out) {
  const auto row = s.block_index();
  const Value<i32> stretch = ceil_div(x.extent(1), warp_size);
  const auto columns = s.range(s.lane() * stretch, (s.lane() + 1) * stretch);
  Var<f64> own = 0;
  for (const auto column : columns) {
    own += element_of(x, {row, column});
  }
  Var<f64> sum = warp_exclusive_scan(own.read(), 0.0, std::plus{});
  for (const auto column : columns) {
    sum += element_of(x, {row, column});
    out.store_if({row, column}, sum.read());
  }
}

/// The plain formulas in f64, with a warp for each row. It shares nothing with the library.
void compute_exactly(Scope& s, std::string op, UntypedIn x, UntypedIn weight, UntypedIn bias,
                     Out<f64, 2> out) {
  using Term = FunctionRef<Value<f64>(const Value<f64>&)>;
  s.grid(x.extent(0), warp_size);
  if (op == "argmax" || op == "scan") {
    (op == "scan" ? scan_exactly : argmax_exactly)(s, x, out);
    return;
  }
  const auto row = s.block_index();
  const auto columns = s.range(s.lane(), x.extent(1), warp_size);
  const auto total = [&](Term term) {
    Var<f64> sum = 0;
    for (const auto column : columns) {
      sum += term(element_of(x, {row, column}));
    }
    return warp_sum(sum);
  };
  const Value<f64> length = x.extent(1);
  const auto itself = [](const Value<f64>& v) { return v; };
  if (op == "sum") {
    out(row, 0) = total(itself);
    return;
  }
  const Value<f64> mean = op == "layer_norm" ? total(itself) / length : 0;
  const Value<f64> spread =
      op.ends_with("norm") ? total([&](const auto& v) { return powi(v - mean, 2); }) : 0;
  const Value<f64> whole = op == "softmax" ? total([](const auto& v) { return exp(v); }) : 0;
  for (const auto column : columns) {
    const Value<f64> v = element_of(x, {row, column});
    if (op == "softmax") {
      out(row, column) = exp(v) / whole;
    } else if (op == "gelu") {
      out(row, column) = v * (1 + erf(v / std::numbers::sqrt2)) / 2;
    } else if (op.ends_with("norm")) {
      const auto scaled = (v - mean) / sqrt(spread / length + eps) * element_of(weight, {column});
      out(row, column) = op == "layer_norm" ? scaled + element_of(bias, {column}) : scaled;
    } else {
      (op == "copy" ? out : out.transposed())(row, column) = v;
    }
  }
}

Tensor exact_result(const Rig& rig, std::string op, Tensors tensors) {
  if (op == "sum_columns") {
    op = "sum";
    tensors.x = tensors.x.transposed();
  }
  const auto spec = [](const TensorView& view) { return TypedSpec{view.dtype(), like(view)}; };
  Tensor exact = rig.device.allocate(DType::f64, tensors.out.extents());
  const Executable kernel = compile(rig.device, compute_exactly, op, spec(tensors.x),
                                    spec(tensors.weight), spec(tensors.bias), exact);
  kernel.launch({.stream = rig.stream}, tensors.x, tensors.weight, tensors.bias, exact);
  rig.device.synchronize(rig.stream);
  return exact;
}

}  // namespace

bool is_memory_bound(const Workload& workload) {
  return std::ranges::count(operations, workload.op) != 0;
}

Problem memory_problem(const Rig& rig, const Workload& workload) {
  const std::string op = workload.op;
  const DType dtype = workload.dtype();
  const i64 rows = workload.number("rows");
  const i64 columns = workload.number("cols");
  const Extents results = results_of(op, rows, columns);
  const DType result_type = op == "argmax" ? DType::i32 : dtype;
  const i64 result_count = results[0] * results[1];
  Problem problem{.bytes = static_cast<f64>(rows * columns * size_of(dtype) +
                                            result_count * size_of(result_type)),
                  .has_pytorch_peers = true};

  const int sets = sets_for(problem.bytes);
  const auto memory = std::make_shared<const std::array<Tensor, 4>>(std::array{
      normal_sets(rig, dtype, sets, rows * columns, 0), normal_sets(rig, dtype, sets, columns, 1),
      normal_sets(rig, dtype, sets, columns, 2),
      allocate_sets(rig, result_type, sets, result_count)});
  const auto tensors_of = [=](int set) {
    const auto& [x, weight, bias, out] = *memory;
    return Tensors{one_set(x, set, {rows, columns}), one_set(weight, set, {columns}),
                   one_set(bias, set, {columns}), one_set(out, set, results)};
  };
  enter_library(rig, [op, tensors_of](int set) { return job_for(op, tensors_of(set)); }, problem);
  problem.judge = judge_against(rig, result_type, exact_result(rig, op, tensors_of(0)));
  for (int set = 0; set < sets; ++set) {
    problem.outputs.push_back(tensors_of(set).out);
  }
  return problem;
}

std::vector<Workload> with_ceiling_first(std::vector<Workload> workloads) {
  const auto first = std::ranges::find_if(workloads, [](const Workload& row) {
    const bool has_peers =
        row.op == "gemm" || row.op == "conv2d" || row.op == "attention" || is_memory_bound(row);
    return row.group == "memory" || (!has_peers && find_operation(row.op) != nullptr);
  });
  const auto ceiling = std::ranges::find(workloads, "ceiling", &Workload::group);
  if (first != workloads.end() && ceiling == workloads.end()) {
    workloads.insert(first, {.name = "copy",
                             .group = "ceiling",
                             .op = "copy",
                             .numbers = {{"rows", 32768}, {"cols", 8192}},
                             .words = {{"op", "copy"}, {"dtype", "bf16"}}});
  } else if (ceiling > first) {
    std::rotate(first, ceiling, ceiling + 1);
  }
  return workloads;
}

void hold_to_ceiling(std::vector<Result>& results) {
  std::optional<f64> ceiling;
  for (Result& result : results) {
    if (const Timing* peer = result.fastest(Side::peer); peer && result.group == "ceiling") {
      ceiling = result.bytes / peer->us;
    }
    if (result.group == "ceiling" || result.group == "memory" ||
        result.fastest(Side::peer) == nullptr) {
      result.ceiling = ceiling;
    }
  }
}

}  // namespace cubist::bench
