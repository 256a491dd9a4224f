// The sample of a fused RMS norm and rotary embedding.
module;
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

module mutation;

import cubist.reference.memory;
import samples.rope_rms_norm;

namespace mutation {
namespace {

using namespace samples::rope;
using View = const TensorView&;

/// The norm of each head of a dense `x`, turned by its token's row of `turns`.
reference::Exact normed_and_turned(View x, View gain, View turns) {
  const reference::Exact normed = reference::rms_norm(x, {.weight = gain, .eps = eps});
  const std::vector<f64> factors = reference::values_of(turns);
  reference::Exact turned = normed;
  for (i64 i = 0; i < x.size(); ++i) {
    const i64 partner = i ^ half;
    const i64 pair = (i / x.stride(0) * head_size) + (i % half);
    const f64 cosine = factors[pair];
    const f64 sine = factors[pair + half] * (i < partner ? -1 : 1);
    turned.values[i] = (normed.values[i] * cosine) + (normed.values[partner] * sine);
    turned.slack[i] =
        (normed.slack[i] * std::abs(cosine)) + (normed.slack[partner] * std::abs(sine));
  }
  return turned;
}

/// A token's position is its number. Queries and keys have one gain.
Subject subject_for(const Target& target) {
  constexpr i64 tokens = 7;
  constexpr i64 q_heads = 10;
  constexpr i64 k_heads = 2;
  std::vector<i32> positions(tokens);
  std::iota(positions.begin(), positions.end(), 0);

  // The first tensor keeps what the last one starts as.
  Subject subject{.sm_count = 2, .is_in_place = true};
  const auto q_of = [](View all) { return all.slice(1, 0, q_heads); };
  const auto k_of = [](View all) { return all.slice(1, q_heads, k_heads); };
  subject.arguments = [=](Subject::Views views) {
    return std::vector<KernelArgument>{q_of(views[4]), k_of(views[4]), views[1],
                                       views[1],       views[2],       views[3]};
  };
  subject.is_right = [](Subject::Views views) {
    return compare(views[4], normed_and_turned(views[0], views[1], views[3])).passed();
  };
  std::vector<Tensor>& x = subject.tensors;
  x.push_back(reference::random_normal(DType::bf16, {tokens, q_heads + k_heads, head_size}, 0));
  x.push_back(reference::random_normal(DType::bf16, {head_size}, 1));
  x.push_back(Device::simulator().upload(positions));
  x.push_back(reference::random_normal(DType::f32, {tokens, head_size}, 2));
  x.push_back(Device::simulator().upload(x[0]));
  subject.program = expand(target, rope_rms_norm, q_of(x[4]), k_of(x[4]), x[1], x[1], x[2], x[3]);
  return subject;
}

}  // namespace

void enrol_rope_rms_norm(Enrol enrol) {
  enrol("sample-rope", [] { return subject_for(sm_90a); });
  enrol("sample-rope-sm80", [] { return subject_for(sm_80); });
}

}  // namespace mutation
