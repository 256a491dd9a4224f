// What a decoder layer does to its QKV projection before attention: an RMS norm of each query and
// key head, then a rotary embedding. It works in place, on slices of the one tensor.
module;
#include <functional>
#include <vector>

export module samples.rope_rms_norm;

import cubist;

using namespace cubist;

namespace samples::rope {

export constexpr int head_size = 128;
export constexpr int half = head_size / 2;  // element i turns with element i + half
constexpr int width = 8;
constexpr int lanes_per_head = half / width;
constexpr int heads_per_warp = 8;
constexpr int tokens_per_block = 4;
export constexpr f32 eps = 1e-6F;

/// What one thread holds of a head.
struct Head {
  Value<i32> number;
  Line<f32, width> low;
  Line<f32, width> high;
};

Value<f32> mean_square(const Line<f32, width>& low, const Line<f32, width>& high) {
  return warp_sum(dot(low, low) + dot(high, high), lanes_per_head) * (1.0F / head_size);
}

/// In the rare warp whose squares overflow f32, they are summed again in a larger unit.
Value<f32> inverse_rms(Scope& s, const Line<f32, width>& low, const Line<f32, width>& high) {
  constexpr f32 shrink = 0x1p-70F;
  const auto squares = mean_square(low, high);
  Var<f32> scale = rsqrt(squares + eps);
  s.if_(warp_any(is_inf(squares)), [&] {
    const auto rescued = rsqrt(mean_square(low * shrink, high * shrink)) * shrink;
    scale = select(is_inf(squares), rescued, scale.read());
  });
  return scale.read();
}

/// `q` and `k` are [tokens, heads, 128]. A row of `turns` holds a position's cosines, then its
/// sines.
export void rope_rms_norm(Scope& s, InOut<bf16, 3> q, InOut<bf16, 3> k, In<bf16> q_gain,
                          In<bf16> k_gain, In<i32> positions, In<f32, 2> turns) {
  s.require(q.extent(0) == k.extent(0), "q has {} tokens, but k has {}", q.extent(0), k.extent(0));
  const Size q_groups = ceil_div(q.extent(1), heads_per_warp);
  const Size k_groups = ceil_div(k.extent(1), heads_per_warp);
  s.grid({q_groups + k_groups, ceil_div(q.extent(0), tokens_per_block)},
         tokens_per_block * warp_size);
  s.release_next_kernel();
  s.wait_for_previous_kernel();
  const auto token = s.block_index(1) * tokens_per_block + s.warp();
  const auto column = s.lane() % lanes_per_head * width;
  s.if_(token >= q.extent(0), [&] { s.return_(); });
  const auto position = positions(token);

  const auto process = [&](const InOut<bf16, 3>& x, const In<bf16>& gain, const Value<i32>& group) {
    // A C++ loop, so that all of a thread's loads are under way before it needs one.
    std::vector<Head> heads;
    for (int first = 0; first < heads_per_warp; first += warp_size / lanes_per_head) {
      const auto head = group * heads_per_warp + first + s.lane() / lanes_per_head;
      heads.push_back({head, cast<f32>(x.load_or<width>({token, head, column}, 0)),
                       cast<f32>(x.load_or<width>({token, head, column + half}, 0))});
    }
    const auto low_gain = cast<f32>(gain.load<width>(column));
    const auto high_gain = cast<f32>(gain.load<width>(column + half));
    const auto cosine = turns.load<width>({position, column});
    const auto sine = turns.load<width>({position, column + half});

    for (const auto& [head, low, high] : heads) {
      const auto scale = inverse_rms(s, low, high);
      const auto a = low * scale * low_gain;
      const auto b = high * scale * high_gain;
      x.store_if({token, head, column}, cast<bf16>(fma(a, cosine, -b * sine)));
      x.store_if({token, head, column + half}, cast<bf16>(fma(b, cosine, a * sine)));
    }
  };
  const auto group = s.block_index(0);
  s.if_(
      group < q_groups, [&] { process(q, q_gain, group); },
      [&] { process(k, k_gain, group - q_groups); });
}

}  // namespace samples::rope
