// A linear layer for a few tokens, with 4-bit weights and a scale for each 128 of them. It computes
// the transpose, so that the weights can be unpacked straight into an MMA's register operand.
module;
#include <array>
#include <functional>
#include <optional>
#include <vector>

export module samples.int4_gemm;

import cubist;

using namespace cubist;

namespace samples::quantised {

export constexpr int group = 128;
constexpr int step_depth = 2 * group;
constexpr int step_words = step_depth / 8;
constexpr int tile_rows = 64;
constexpr int tile_tokens = 16;

constexpr int quarter = group / 4;

/// Packs one row of weights from -8 to 7. A group takes 32 halves of words, and its quarters take
/// one nibble of each.
export void pack_row(const std::vector<f64>& weights, u32* words) {
  for (int k = 0; k < std::ssize(weights); ++k) {
    const int nibble = (k % 2 * 4) + (k % group / quarter);
    words[((k / group * quarter) + (k % quarter)) / 2] |= static_cast<u32>(weights[k] + 8)
                                                          << (nibble * 4);
  }
}

/// One of a step's two groups, at 1/64 of its value.
RegisterTile<bf16> unpack(const SharedTile<u32>& packed, int half) {
  // The halves of words move as if they were bf16, whose pairs stay packed.
  const auto both = packed.reused_as(TileSpec<bf16>{tile_rows, 2 * quarter});
  const auto nibbles =
      to_registers(both.columns(half * quarter, quarter))
          .with_layout(TileLayout::fragment(tile_rows, quarter, current_team().warps));
  const auto weights = [&](int nibble) {
    // A bf16 whose high byte is zero is its low byte times 2^-133, so one fma converts a pair.
    const bool is_low = nibble % 2 == 0;
    return map_lines<2>(nibbles, [&](const Line<bf16, 2>& pair) {
      const auto bits = (bit_cast<u32>(pair) >> (nibble / 2 * 8)) & (is_low ? 0xf000f : 0xf000f0);
      return fma(bit_cast<Line<bf16, 2>>(bits), is_low ? 0x1p127F : 0x1p123F, -0.125F);
    });
  };
  return concat_columns(concat_columns(weights(0), weights(1)),
                        concat_columns(weights(2), weights(3)));
}

/// `x` is [M, K], `packed` [N, K / 8], `scales` [N, K / 128] and `out` [M, N].
export void int4_gemm(Scope& s, TmaIn<bf16> x, TmaIn<u32> packed, In<bf16, 2> scales,
                      Out<bf16, 2> out) {
  s.require(x.extent(1) % step_depth == 0, "K must be a multiple of 256, not {}", x.extent(1));
  s.require((packed.extent(0) == out.extent(1)) & (packed.extent(1) * 8 == x.extent(1)) &
                (scales.extent(0) == out.extent(1)) & (scales.extent(1) * group == x.extent(1)) &
                (x.extent(0) == out.extent(0)),
            "x [{}, {}], packed [{}, {}], scales [{}, {}] and out [{}, {}] must be [M, K], [N, K / "
            "8], [N, K / 128] and [M, N]",
            x.extent(0), x.extent(1), packed.extent(0), packed.extent(1), scales.extent(0),
            scales.extent(1), out.extent(0), out.extent(1));
  const bool is_hopper = s.target().has(Feature::wgmma);
  s.grid({ceil_div(x.extent(0), tile_tokens), ceil_div(out.extent(1), tile_rows)});
  s.set_blocks_per_sm(is_hopper ? 4 : 2);  // some unpack while others multiply
  const Ring ring{s, 3, tile_of(packed, tile_rows, step_words),
                  tile_of(x, tile_tokens, step_depth)};
  const Size steps = x.extent(1) / step_depth;
  const auto token = s.block_index(0) * tile_tokens;
  const auto row = s.block_index(1) * tile_rows;
  s.wait_for_previous_kernel();
  s.release_next_kernel();

  const auto load = [&] {
    for (const auto step : s.range(steps)) {
      ring.load(packed.at(row, step * step_words), x.at(token, step * step_depth));
    }
  };

  const auto multiply = [&] {
    auto sum = accumulator(tile_rows, tile_tokens);
    const auto scales_of = [&](const Value<i32>& index) {
      return to_registers(scales.at(row, index), tile_rows, 1);
    };
    std::array early{Var{scales_of(0)}, Var{scales_of(1)}};  // asked for a step ahead
    ring.consume(steps, [&](const Value<i32>& step, auto weights, auto tokens) {
      for (const int half : {0, 1}) {
        const auto scale = cast<f32>(early[half]);
        early[half] = scales_of(((step + 1) * 2) + half);
        auto product = accumulator(tile_rows, tile_tokens);
        mma(product, unpack(weights, half), tokens.columns(half * group, group).transposed(),
            {.accumulate = false});
        sum = fma(product, scale, sum);
      }
    });
    copy(out.transposed().at(row, token), cast<bf16>(sum * 64));
  };

  // Without TMA, the producer's threads do the copying.
  roles(s, producer(load).with_warps(is_hopper ? 1 : 4).with_registers(24), consumers(1, multiply));
}

}  // namespace samples::quantised
