// Element `i` comes from word `i % 4` of Philox's counter `i / 4`.
module;
#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.memory;

import :strip;
import :views;

namespace cubist::memory {
namespace {

using Floats = std::vector<Value<f32>>;
constexpr int words_per_counter = 4;

/// As many bits as the type holds, so that nothing rounds up to 1.
void draw_uniform(const Line<u32, 4>& words, DType dtype, Floats& numbers) {
  const int digits = dtype == DType::f32 ? 24 : (dtype == DType::f16 ? 11 : 8);
  for (int word = 0; word < words_per_counter; ++word) {
    numbers.push_back(cast<f32>(words[word] >> (32 - digits)) * std::ldexp(1.0F, -digits));
  }
}

/// Box and Muller's transform, on each pair of words.
void draw_normal(const Line<u32, 4>& words, DType dtype, Floats& numbers) {
  for (int word = 0; word < words_per_counter; word += 2) {
    const Value<f32> uniform = fma(cast<f32>(words[word]), 0x1p-32F, 0x1p-33F);
    const Value<f32> log_uniform = dtype == DType::f32 ? log2(uniform) : fast::log2(uniform);
    const Value<f32> square = max(log_uniform * (-2 * std::numbers::ln2_v<f32>), 0x1p-64F);
    const Value<f32> radius = square * fast::rsqrt(square);
    const Value<f32> angle =
        cast<f32>(bit_cast<i32>(words[word + 1])) * (std::numbers::pi * 0x1p-31);
    numbers.push_back(radius * fast::cos(angle));
    numbers.push_back(radius * fast::sin(angle));
  }
}

struct StagedKey {
  Value<u64> seed;
  Value<u64> sequence;
  std::optional<InOut<u64>> offset;

  static constexpr auto fields =
      field_list(&StagedKey::seed, &StagedKey::sequence, &StagedKey::offset);
};

void fill(Scope& s, Distribution distribution, const StagedKey& key, const UntypedTensor& out,
          const TensorView& layout, const MemoryTiling& tiling) {
  const int width = full_width({layout});
  const int threads = given_or(tiling.threads, 256);
  const int depth = given_or(tiling.vectors, 4);
  begin_kernel(s, ceil_div(layout.size(), i64{width} * threads * depth), threads);

  const Value<u64> start = key.offset ? Value<u64>{(*key.offset)(0)} : Value<u64>{0};
  const int stored = layout.rank() == 1 || layout.extent(-1) % width == 0 ? width : 1;
  for (int step = 0; step < depth; ++step) {
    const Value<i64> line =
        (cast<i64>(s.block_index()) * depth + step) * threads + cast<i64>(s.thread_index());
    const int counters = width / words_per_counter;
    Floats numbers;
    for (int counter = 0; counter < counters; ++counter) {
      const Line<u32, 4> words =
          philox(key.seed, key.sequence, start + cast<u64>(line * counters + counter));
      (distribution == Distribution::uniform ? draw_uniform : draw_normal)(words, out.dtype(),
                                                                           numbers);
    }
    for (int first = 0; first < width; first += stored) {
      out.store_if(unravel(line * (width / stored) + first, extents_of(out), {stored}),
                   Floats(numbers.begin() + first, numbers.begin() + first + stored));
    }
  }
}

/// A kernel of its own, since every block of the draw must have read the offset first.
void advance(Scope& s, const InOut<u64>& offset, i64 elements) {
  begin_kernel(s, 1, 1);
  offset(0) += ceil_div(elements, words_per_counter);
}

TensorView as_one_word(const TensorView& offset) {
  if (offset.size() != 1 || (offset.dtype() != DType::u64 && offset.dtype() != DType::i64)) {
    reject("a random key's offset is one u64 or i64, not ", offset.describe());
  }
  return {offset.data(), DType::u64, {1}};
}

}  // namespace
}  // namespace cubist::memory

namespace cubist {

MemoryJob random_job(Distribution distribution, const RandomKey& key, const TensorView& out) {
  using namespace memory;
  check_float("fill_random", "out", out);
  check_output(out);
  const auto offset = key.offset ? std::optional{as_one_word(*key.offset)} : std::nullopt;
  if (out.size() == 0) {
    return {};
  }
  const TensorView layout = merged({out}).front();
  const auto program = [distribution, layout, offset](const ExpandOptions& request,
                                                      const MemoryTiling& tiling) {
    const auto kernel = [&](Scope& s, const StagedKey& staged, UntypedOut to) {
      const auto draw = [&] { fill(s, distribution, staged, to, layout, tiling); };
      if (!staged.offset) {
        draw();
        return;
      }
      s.kernel("draw", draw);
      s.kernel("advance", [&] { advance(s, *staged.offset, layout.size()); });
    };
    return expand(request, kernel, scalar("seed"), scalar("sequence"),
                  offset ? std::optional{TensorForm::of(*offset).spec("offset")} : std::nullopt,
                  spec_of(layout, "out"));
  };
  const std::vector settings{static_cast<i64>(distribution)};
  if (offset) {
    return {"fill_random", settings, {key.seed, key.sequence, *offset, layout}, program};
  }
  return MemoryJob{"fill_random", settings, {key.seed, key.sequence, layout}, program}
      .never_captured(
          "every replay of this CUDA graph would draw the same random numbers; give the RandomKey "
          "an .offset, which is one zeroed u64 on the device");
}

}  // namespace cubist
