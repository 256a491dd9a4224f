module;
#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <vector>

module cubist.bench.attention;

import cubist.bench.harness;
import cubist.bench.library;
import cubist.bench.toolbox;

namespace cubist::bench {
namespace {

/// A warp for each query, whose lanes share out the columns. Scores of normal inputs are far too
/// small to overflow f64.
template <class T>
void attend_exactly(Scope& s, In<T, 4> q, In<T, 4> k, In<T, 4> v, Out<f64, 4> out, bool causal) {
  s.grid({q.extent(2), q.extent(1), q.extent(0)}, warp_size);
  const auto query = s.block_index(0);
  const auto head = s.block_index(1);
  const auto batch = s.block_index(2);
  const auto key_head = head / (q.extent(1) / k.extent(1));
  const i64 depth = q.extent(3).known().value_or(0);
  const auto element = [&](const In<T, 4>& x, const Value<i32>& of_head, const Value<i32>& row,
                           int first) {
    return cast<f64>(cast<f32>(x.load_or({batch, of_head, row, s.lane() + first}, 0)));
  };

  std::vector<Value<f64>> wanted;
  std::vector<Var<f64>> sums;
  sums.reserve(ceil_div(depth, warp_size));
  for (int first = 0; first < depth; first += warp_size) {
    wanted.push_back(element(q, head, query, first) / std::sqrt(static_cast<f64>(depth)));
    sums.emplace_back(0.0);
  }
  Var<f64> total{0.0};
  const Value<i32> later = causal ? q.extent(2) - 1 - query : 0;
  for (const auto key : s.range(k.extent(2) - later)) {
    Value<f64> score = 0.0;
    for (int first = 0; first < depth; first += warp_size) {
      score = fma(wanted[first / warp_size], element(k, key_head, key, first), score);
    }
    const Value<f64> weight = exp(warp_sum(score));
    total += weight;
    for (int first = 0; first < depth; first += warp_size) {
      sums[first / warp_size] += weight * element(v, key_head, key, first);
    }
  }
  for (int first = 0; first < depth; first += warp_size) {
    out.store_if({batch, head, query, s.lane() + first},
                 select(total == 0, 0, sums[first / warp_size] / total));
  }
}

Tensor exact_result(const Rig& rig, const NamedTensors& x, bool causal) {
  const TensorView& q = x.at("q");
  Tensor out = rig.device.allocate(DType::f64, q.extents());
  const Executable kernel =
      q.dtype() == DType::bf16
          ? compile(rig.device, attend_exactly<bf16>, q, x.at("k"), x.at("v"), out, causal)
          : compile(rig.device, attend_exactly<f16>, q, x.at("k"), x.at("v"), out, causal);
  kernel.launch({.stream = rig.stream}, q, x.at("k"), x.at("v"), out);
  rig.device.synchronize(rig.stream);
  return out;
}

}  // namespace

Problem attention_problem(const Rig& rig, const Workload& workload) {
  op::SettingValues sizes;
  for (const char* name : {"batch", "hq", "hkv", "sq", "sk", "d"}) {
    sizes[name] = workload.number(name);
  }
  const bool causal = workload.number("causal", 0) != 0;
  const Operands operands{rig, "attention", workload.dtype(), sizes, {{"causal", causal}}};
  Problem problem = operands.problem(rig);
  problem.flops = (causal ? 2 : 4) * static_cast<f64>(operands[0].at("q").size()) *
                  static_cast<f64>(workload.number("sk"));
  problem.judge = judge_against(rig, workload.dtype(), exact_result(rig, operands[0], causal));
  problem.has_pytorch_peers = true;
  return problem;
}

}  // namespace cubist::bench
