// Counter-based random numbers: element `i` comes from word `i % 4` of Philox's counter `i / 4`.
module;
#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.memory;

import :tiling;
import :views;

namespace cubist::memory {
namespace {

constexpr int words_per_counter = 4;

struct StagedKey {
  Value<u64> seed;
  Value<u64> sequence;
  std::optional<InOut<u64>> offset;

  static constexpr auto fields =
      field_list(&StagedKey::seed, &StagedKey::sequence, &StagedKey::offset);
};

/// A uniform number has as many bits as its type holds, so that nothing rounds up to 1.
RegisterTile<f32> draw(Distribution distribution, const RandomCorner& corner, int count,
                       DType dtype) {
  if (distribution == Distribution::normal) {
    return dtype == DType::f32 ? random_normal(corner, 1, count)
                               : fast::random_normal(corner, 1, count);
  }
  const int digits = dtype == DType::f32 ? 24 : (dtype == DType::f16 ? 11 : 8);
  return cast<f32>(random_bits(corner, 1, count) >> (32 - digits)) * std::ldexp(1.0F, -digits);
}

void fill(Scope& s, Distribution distribution, const StagedKey& key, const UntypedTensor& out,
          const TensorView& layout, const MemoryTiling& tiling) {
  const int width = full_width({layout});
  const int threads = given_or(tiling.threads, 256);
  const int count = given_or(tiling.vectors, 4) * threads * width;
  begin_kernel(s, ceil_div(layout.size(), count), threads);
  const Index first = position(s.block_index(), count, layout.size());
  const RandomCorner corner{.seed = key.seed,
                            .row = key.sequence,
                            .column = first,
                            .offset = key.offset ? Value<u64>{(*key.offset)(0)} : Value<u64>{0}};
  const RegisterTile<f32> numbers =
      draw(distribution, corner, count, out.dtype())
          .with_layout(TileLayout::blocked(1, count, threads / warp_size, width, threads));
  if (layout.rank() == 1) {
    copy(out.at({first}), numbers);
    return;
  }
  RegisterTile<i64> rest = cast<i64>(arange(count)) + cast<i64>(s.block_index()) * count;
  std::vector<IndexTile> at;
  for (int axis = layout.rank() - 1; axis >= 0; --axis) {
    at.emplace_back(axis == 0 ? rest : rest % out.extent(axis));
    rest /= out.extent(axis);
  }
  scatter(out, numbers, {at.rbegin(), at.rend()});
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
      const auto fill_out = [&] { fill(s, distribution, staged, to, layout, tiling); };
      if (!staged.offset) {
        fill_out();
        return;
      }
      s.kernel("draw", fill_out);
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
