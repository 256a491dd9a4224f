module;
#include <cmath>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.bench.attention;

import cubist.bench.harness;
import cubist.bench.toolbox;
import cubist.kernels.attention;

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

struct Set {
  TensorView q;
  TensorView k;
  TensorView v;
  TensorView out;
};

struct Operands {
  std::vector<Tensor> memory;
  std::vector<Set> sets;
};

Operands make_operands(const Rig& rig, const TensorView& q, const TensorView& k, int sets) {
  Operands operands{.sets = std::vector<Set>(sets)};
  const auto add = [&](TensorView Set::* member, const TensorView& model) {
    const u64 seed = operands.memory.size();
    operands.memory.push_back(member == &Set::out
                                  ? allocate_sets(rig, model.dtype(), sets, model.size())
                                  : normal_sets(rig, model.dtype(), sets, model.size(), seed));
    for (int set = 0; set < sets; ++set) {
      operands.sets[set].*member = one_set(operands.memory.back(), set, model.extents());
    }
  };
  add(&Set::q, q);
  add(&Set::k, k);
  add(&Set::v, k);
  add(&Set::out, q);
  return operands;
}

Tensor exact_result(const Rig& rig, const Set& x, bool causal) {
  Tensor out = rig.device.allocate(DType::f64, x.q.extents());
  const Executable kernel =
      x.q.dtype() == DType::bf16
          ? compile(rig.device, attend_exactly<bf16>, x.q, x.k, x.v, out, causal)
          : compile(rig.device, attend_exactly<f16>, x.q, x.k, x.v, out, causal);
  kernel.launch({.stream = rig.stream}, x.q, x.k, x.v, out);
  rig.device.synchronize(rig.stream);
  return out;
}

using NamedTilings = std::vector<std::pair<std::string, AttentionTiling>>;

/// Other ways to split a decode's keys, or to deal a causal prefill's tiles.
NamedTilings tilings_to_sweep(const Target& target, const AttentionProblem& problem) {
  NamedTilings tilings;
  AttentionTiling tiling = AttentionTiling::choose(target, problem);
  if (!tiling.decodes) {
    if (problem.causal) {
      for (const int megabytes : {4, 8, 16, 32}) {
        tiling.band_megabytes = megabytes;
        tilings.emplace_back(detail::concat("band of ", megabytes, " MB"), tiling);
      }
    }
    return tilings;
  }
  for (const int cluster : {1, 2, 4}) {
    for (const int splits : {1, 2, 3, 4, 6}) {
      if (cluster == 1 || splits == 1) {
        tiling.cluster = cluster;
        tiling.splits = splits;
        tilings.emplace_back(detail::concat("cluster ", cluster, " splits ", splits), tiling);
      }
    }
  }
  return tilings;
}

}  // namespace

Problem attention_problem(const Rig& rig, const Workload& workload) {
  const auto layout = [&](const char* heads, const char* length) {
    return TensorView{nullptr,
                      workload.dtype(),
                      {workload.number("batch"), workload.number(heads), workload.number(length),
                       workload.number("d")}};
  };
  const TensorView q = layout("hq", "sq");
  const TensorView k = layout("hkv", "sk");
  const AttentionOptions options{.causal = workload.number("causal", 0) != 0, .stream = rig.stream};
  const auto form = AttentionProblem::of(q, k, k, q, options);
  const NamedTilings tilings =
      rig.sweeps ? tilings_to_sweep(rig.device.target(), form) : NamedTilings{};
  std::vector<std::shared_future<Executable>> kernels;
  kernels.reserve(tilings.size());
  for (const auto& named : tilings) {
    kernels.emplace_back(std::async(std::launch::async, [&rig, form, tiling = named.second] {
      return rig.device.load(attention_program(rig.device.target(), form, {}, tiling));
    }));
  }

  const f64 bytes = 2 * static_cast<f64>(q.size_bytes() + k.size_bytes());
  const auto operands = std::make_shared<const Operands>(make_operands(rig, q, k, sets_for(bytes)));
  Problem problem{
      .flops =
          (options.causal ? 2 : 4) * static_cast<f64>(q.size()) * static_cast<f64>(k.extent(2)),
      .bytes = bytes,
      .judge = judge_against(rig, q.dtype(), exact_result(rig, operands->sets[0], options.causal)),
      .has_pytorch_peers = true};
  for (const Set& set : operands->sets) {
    problem.outputs.push_back(set.out);
  }
  problem.candidates.push_back({"cubist", Side::ours, [&rig, operands, options](int set) {
                                  const Set& x = operands->sets[set];
                                  attention(rig.device, x.q, x.k, x.v, x.out, options);
                                }});
  for (auto kernel = kernels.begin(); const auto& named : tilings) {
    problem.candidates.push_back(
        {named.first, Side::extra, [operands, options, loaded = *kernel++](int set) {
           const Set& x = operands->sets[set];
           loaded.get().launch({.stream = options.stream},
                               attention_arguments(x.q, x.k, x.v, x.out, options));
         }});
  }
  return problem;
}

}  // namespace cubist::bench
