// Runs the kernel of rope_rms_norm_kernel.cppm, checks it against f64, and times it on a GPU.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

import cubist;
import cubist.reference;
import samples.rope_rms_norm;
import samples.timing;

using namespace cubist;
using namespace samples::rope;

namespace {

constexpr i64 context = 4096;

i32 position_of(i64 token) {
  return static_cast<i32>((token + 4000) % context);
}

f64 angle_of(i64 position, i64 pair) {
  return static_cast<f64>(position) * std::pow(1e6, -static_cast<f64>(pair) / half);
}

Tensor upload_turns(const Device& device) {
  std::vector<f32> turns;
  for (i64 i = 0; i < context * head_size; ++i) {
    const f64 angle = angle_of(i / head_size, i % half);
    turns.push_back(static_cast<f32>(i % head_size < half ? std::cos(angle) : std::sin(angle)));
  }
  return device.upload(turns, {context, head_size});
}

void check_head(const std::vector<f64>& x, const std::vector<f64>& gain,
                const std::vector<f64>& found, i64 token, i64 head,
                reference::Comparison& comparison) {
  f64 squares = 0;
  for (const f64 value : x) {
    squares += value * value;
  }
  const f64 scale = 1 / std::sqrt(squares * (1.0F / head_size) + eps);
  for (int i = 0; i < head_size; ++i) {
    const int partner = (i + half) % head_size;
    const f64 angle = angle_of(position_of(token), i % half);
    const f64 own = x[i] * scale * gain[i];
    const f64 other = x[partner] * scale * gain[partner] * (i < half ? -1 : 1);
    comparison.add(token, head * head_size + i, found[i],
                   own * std::cos(angle) + other * std::sin(angle),
                   (std::abs(own) + std::abs(other)) * 1e-6);
  }
}

/// Of every `step`th token. The value heads, which come last, must be as they were.
reference::Comparison check(const TensorView& before, const TensorView& after,
                            const TensorView& gains, i64 q_heads, i64 kv_heads, i64 step) {
  reference::Comparison comparison{DType::bf16, after.size()};
  for (i64 token = 0; token < after.extent(0); token += step) {
    for (i64 head = 0; head < after.extent(1); ++head) {
      const auto x = reference::values_of(before.select(0, token).select(0, head));
      const auto found = reference::values_of(after.select(0, token).select(0, head));
      if (head < q_heads + kv_heads) {
        check_head(x, reference::values_of(gains.select(0, head < q_heads ? 0 : 1)), found, token,
                   head, comparison);
        continue;
      }
      for (int i = 0; i < head_size; ++i) {
        comparison.add(token, head * head_size + i, found[i], x[i], 0);
      }
    }
  }
  return comparison;
}

}  // namespace

int main() {
  const Device device = Device::best();
  const bool is_small = device.is_simulator();
  const i64 tokens = is_small ? 103 : 16384;
  const i64 q_heads = is_small ? 14 : 32;
  const i64 kv_heads = is_small ? 2 : 8;
  const Tensor before =
      reference::random_normal(DType::bf16, {tokens, q_heads + 2 * kv_heads, head_size}, 1);
  // One head's squares overflow f32.
  bf16 huge{-3e38F};
  const TensorView first_head = before.select(0, 0).select(0, 0);
  copy_on_host(first_head.slice(0, 0, 2), TensorView{&huge, DType::bf16, {1}}.broadcast_to({2}));
  const Tensor host_gains = reference::random_normal(DType::bf16, {2, head_size}, 2);
  std::vector<i32> host_positions(tokens);
  for (i64 token = 0; token < tokens; ++token) {
    host_positions[token] = position_of(token);
  }

  const Tensor qkv = device.upload(before);
  const Tensor gains = device.upload(host_gains);
  const Tensor positions = device.upload(host_positions);
  const Tensor turns = upload_turns(device);
  const auto q_of = [&](const Tensor& all) { return all.slice(1, 0, q_heads); };
  const auto k_of = [&](const Tensor& all) { return all.slice(1, q_heads, kv_heads); };
  const auto any_tokens = [&](i64 heads) {
    return shape(dynamic, heads, head_size).strides({qkv.stride(0), head_size, 1});
  };
  const Executable kernel =
      compile(device, rope_rms_norm, any_tokens(q_heads), any_tokens(kv_heads), shape(head_size),
              shape(head_size), shape(dynamic), turns);
  const auto launch = [&](const Tensor& all, Stream stream) {
    kernel.launch({.stream = stream}, q_of(all), k_of(all), gains.select(0, 0), gains.select(0, 1),
                  positions, turns);
  };
  launch(qkv, nullptr);

  const Tensor after = Device::simulator().allocate(DType::bf16, qkv.extents());
  device.download(qkv, after);
  const auto comparison = check(before, after, host_gains, q_heads, kv_heads, is_small ? 1 : 43);
  std::printf("%s: %s\n", device.name().c_str(), comparison.describe().c_str());
  if (!is_small) {
    // Two layers take turns, so that neither finds its tensor in L2.
    const Tensor other = device.upload(before);
    const f64 us = samples::microseconds_per_call(
        device, 16, [&](Stream stream, int call) { launch(call % 2 == 0 ? qkv : other, stream); });
    const auto bytes = static_cast<f64>(2 * (q_of(qkv).size_bytes() + k_of(qkv).size_bytes()));
    std::printf("%.1f us, %.2f TB/s of queries and keys, read and written\n", us,
                1e-6 * bytes / us);
  }
  return comparison.passed() ? 0 : 1;
}
