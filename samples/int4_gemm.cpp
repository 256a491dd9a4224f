// A linear layer for a few tokens, with 4-bit weights and a scale for each 128 of them. It computes
// the transpose, so that the weights can be unpacked straight into an MMA's register operand.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <functional>
#include <optional>
#include <string>
#include <vector>

import cubist;
import cubist.reference;
import samples.timing;

using namespace cubist;

namespace {

constexpr int group = 128;
constexpr int step_depth = 2 * group;
constexpr int step_words = step_depth / 8;
constexpr int tile_rows = 64;
constexpr int tile_tokens = 16;

/// Packs one row of weights from -8 to 7. Each of a quad's lanes gets 16 bytes for each group, with
/// its own columns in the order of a register tile, and the halves of a pair 16 bits apart.
void pack_row(const std::vector<f64>& weights, u32* words) {
  for (int k = 0; k < std::ssize(weights); ++k) {
    const int lane = k % 8 / 2;
    const int pair = k % group / 8;
    const int word = (k / step_depth * step_words) + (lane * 8) + (k / group % 2 * 4) + (pair / 4);
    words[word] |= static_cast<u32>(weights[k] + 8) << ((pair % 4 * 4) + (k % 2 * 16));
  }
}

/// One of a step's two groups, at 1/64 of its value.
RegisterTile<bf16> unpack(Scope& s, const SharedTile<u32>& packed, int half) {
  const auto row = (current_team().warp * 16) + (s.lane() / 4);
  const auto column = (s.lane() % 4 * 8) + (half * 4);
  const auto upper = packed.pointer(row, column).load<4>();
  const auto lower = packed.pointer(row + 8, column).load<4>();
  std::vector<Value<bf16>> elements;
  for (int pair = 0; pair < group / 8; ++pair) {
    for (const Line<u32, 4>& words : {upper, lower}) {
      // A bf16 whose high byte is zero is its low byte times 2^-133, so one fma converts a pair.
      const bool is_low = pair % 2 == 0;
      const auto bits =
          (words[pair / 4] >> (pair % 4 / 2 * 8)) & (is_low ? 0x000f000f : 0x00f000f0);
      const auto two = fma(bit_cast<Line<bf16, 2>>(bits), is_low ? 0x1p127F : 0x1p123F, -0.125F);
      elements.push_back(two[0]);
      elements.push_back(two[1]);
    }
  }
  return RegisterTile<bf16>::from_elements(tile_rows, group, elements);
}

/// `x` is [M, K], `packed` [N, K / 8], `scales` [N, K / 128] and `out` [M, N].
void int4_gemm(Scope& s, TmaIn<bf16> x, TmaIn<u32> packed, In<bf16, 2> scales, Out<bf16, 2> out) {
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
        mma(product, unpack(s, weights, half), tokens.columns(half * group, group).transposed(),
            {.accumulate = false});
        sum = fma(product, scale, sum);
      }
    });
    copy(out.transposed().at(row, token), cast<bf16>(sum * 64));
  };

  // Without TMA, the producer's threads do the copying.
  roles(s, producer(load).with_warps(is_hopper ? 1 : 4).with_registers(24), consumers(1, multiply));
}

/// Checks every `stride`th column of `out`.
reference::Comparison check(const TensorView& x, const TensorView& weights,
                            const TensorView& scales, const TensorView& out, int stride) {
  reference::Comparison comparison{DType::bf16, out.size()};
  const std::vector<f64> inputs = reference::values_of(x);
  const i64 depth = x.extent(1);
  for (i64 column = 0; column < out.extent(1); column += stride) {
    const std::vector<f64> row = reference::values_of(weights.select(0, column));
    const std::vector<f64> row_scales = reference::values_of(scales.select(0, column));
    const std::vector<f64> found = reference::values_of(out.select(1, column));
    for (i64 token = 0; token < out.extent(0); ++token) {
      f64 exact = 0;
      f64 magnitude = 0;
      for (i64 k = 0; k < depth; ++k) {
        const f64 term = inputs[(token * depth) + k] * row[k] * row_scales[k / group];
        exact += term;
        magnitude += std::abs(term);
      }
      comparison.add(token, column, found[token], exact, magnitude * 0x1p-20);
    }
  }
  return comparison;
}

bool run(const Device& device) {
  const bool is_small = device.is_simulator();
  const i64 m = is_small ? 21 : 16;
  const i64 n = is_small ? 200 : 28672;
  const i64 k = is_small ? 1024 : 8192;
  const Tensor host_x = reference::random_normal(DType::bf16, {m, k}, 1);
  const Tensor host_scales = reference::random_normal(DType::bf16, {n, k / group}, 2);
  const Tensor weights = reference::random_integers(DType::i8, {n, k}, 3, 8);
  auto* const first = static_cast<i8*>(weights.data());
  std::replace(first, first + weights.size(), i8{8}, i8{0});
  std::vector<u32> words(n * k / 8);
  for (i64 row = 0; row < n; ++row) {
    pack_row(reference::values_of(weights.select(0, row)), &words[row * k / 8]);
  }

  const Tensor x = device.upload(host_x);
  const Tensor scales = device.upload(host_scales);
  const Tensor packed = device.upload(words, {n, k / 8});
  const Tensor out = device.allocate(DType::bf16, {m, n});
  device.fill_bytes(out, 0xff);
  const Executable kernel = compile(device, int4_gemm, x, packed, scales, out);
  kernel(x, packed, scales, out);

  const Tensor result = Device::simulator().allocate(out.dtype(), out.extents());
  device.download(out, result);
  const auto comparison = check(host_x, weights, host_scales, result, is_small ? 1 : 37);
  std::printf("%s, %s: %s\n", device.name().c_str(), name_of(device.target()).c_str(),
              comparison.describe().c_str());
  if (!is_small) {
    // Two layers take turns, so that neither finds its weights in L2.
    const Tensor other = device.upload(words, {n, k / 8});
    const f64 us = samples::microseconds_per_call(device, 32, [&](Stream stream, int call) {
      kernel.launch({.stream = stream}, x, call % 2 == 0 ? packed : other, scales, out);
    });
    const auto bytes = static_cast<f64>(packed.size_bytes() + scales.size_bytes());
    std::printf("%.1f us, %.2f TB/s of weights and scales\n", us, 1e-6 * bytes / us);
  }
  return comparison.passed();
}

}  // namespace

int main() {
  const Device device = Device::best();
  const bool is_right = run(device);
  return is_right && (!device.is_simulator() || run(Device::simulator({}, sm_80))) ? 0 : 1;
}
