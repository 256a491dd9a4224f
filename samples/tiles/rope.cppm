// Rotary position embedding, in place. Elements i and i + half of each head are a point in a plane,
// which turns by the token's angle for i.
//
// q and k are [batch, tokens, heads, size], with any strides, such as those of slices of one QKV
// tensor. The tables are [tokens, half]; if 2 * half < size, the rest of each head stays as it is.
module;
#include <initializer_list>
#include <tuple>
#include <vector>

export module samples.rope;

import cubist;

using namespace cubist;

export namespace samples {

void rope_kernel(Scope& s, InOut<bf16, 4> q, InOut<bf16, 4> k, In<f32, 2> cosines,
                 In<f32, 2> sines) {
  const int half = cosines.extent(1).fixed();
  s.require((q.extent(1) <= cosines.extent(0)) & (2 * half <= q.extent(3)),
            "the tables need a row for each token, of at most half a head");
  s.grid({q.extent(1), q.extent(0)});
  const auto token = s.block_index(0);
  const auto batch = s.block_index(1);
  const auto cos = to_registers(cosines.at(token, 0), 1, half);
  const auto sin = to_registers(sines.at(token, 0), 1, half);

  // Leading indices pick a matrix, and the last two are the corner: a row of a tile is a head.
  const auto turned = [&](InOut<bf16, 4> x) {
    const auto a = cast<f32>(to_registers(x.at(batch, token, 0, 0), x.extent(2), half));
    const auto b = cast<f32>(to_registers(x.at(batch, token, 0, half), x.extent(2), half));
    return std::tuple{x, a * cos - b * sin, b * cos + a * sin};
  };

  // C++'s own loop runs on the host, and repeats its body in the kernel, as `tl.static_range` does.
  // All loads come before the first store, so that they are in flight together.
  for (const auto& [x, a, b] : {turned(q), turned(k)}) {
    copy(x.at(batch, token, 0, 0), cast<bf16>(a));
    copy(x.at(batch, token, 0, half), cast<bf16>(b));
  }
}

void rope(const Device& device, const TensorView& q, const TensorView& k, const TensorView& cosines,
          const TensorView& sines) {
  compile(device, rope_kernel, q, k, cosines, sines)(q, k, cosines, sines);
}

}  // namespace samples
