// The router of a mixture of experts: each token goes to the k experts with the highest logits, and
// their softmax weighs what they give back.
module;
#include <tuple>
#include <vector>

export module samples.router;

import cubist;

using namespace cubist;

export namespace samples {

void router_kernel(Scope& s, In<bf16, 2> logits, Out<f32, 2> weights, Out<i32, 2> chosen) {
  const int experts = logits.extent(1).fixed();
  s.grid(ceil_div(logits.extent(0), 16), 64);
  const auto first = s.block_index() * 16;
  const auto tile = to_registers(logits.at(first, 0), 16, experts);

  // Both results are 16 x k, with the highest first. Of equal logits, the lower expert comes first.
  const auto [top, indices] = row_top_k(tile, weights.extent(1).fixed());
  const auto shares = fast::exp(cast<f32>(top) - cast<f32>(top.column(0)));
  copy(weights.at(first, 0), shares * reciprocal(row_sum(shares)));
  copy(chosen.at(first, 0), indices);
}

/// Gives the weights and the experts, each [tokens, k].
auto router(const Device& device, const TensorView& logits, int k) {
  const TensorView weights = device.allocate(DType::f32, {logits.extent(0), k});
  const TensorView chosen = device.allocate(DType::i32, {logits.extent(0), k});
  compile(device, router_kernel, logits, weights, chosen)(logits, weights, chosen);
  return std::tuple{weights, chosen};
}

}  // namespace samples
