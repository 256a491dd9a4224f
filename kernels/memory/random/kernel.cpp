// Counter-based random numbers, from Philox4x32-10. Normal ones take the Box-Muller transform.
module;
#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.memory;

import :row_tiling;

namespace cubist::memory {
namespace {

using library::FillRandom;

constexpr int usual_threads = 256;
constexpr int usual_vectors = 4;

Size elements_of(const UntypedTensor& x) {
  Size count = 1;
  for (int axis = 0; axis < x.rank(); ++axis) {
    count = count * x.extent(axis);
  }
  return count;
}

RegisterTile<f32> draw(Distribution distribution, const RandomCorner& corner, int count,
                       DType dtype) {
  if (distribution == Distribution::normal) {
    return dtype == DType::f32 ? random_normal(corner, 1, count)
                               : fast::random_normal(corner, 1, count);
  }
  const int digits = FillRandom::digits_of(dtype);
  return cast<f32>(random_bits(corner, 1, count) >> (32 - digits)) * std::ldexp(1.0F, -digits);
}

void fill(Scope& s, const FillRandom::Problem& problem, const MemoryTiling& tiling,
          const FillRandom::Operands<op::Staged>& x) {
  const UntypedTensor& out = x.out;
  const int width = full_width({problem.out});
  const int threads = given_or(tiling.threads, usual_threads);
  const int count = given_or(tiling.vectors, usual_vectors) * threads * width;
  begin_kernel(s, ceil_div(elements_of(out), count), threads);
  // The class of a tensor with several axes does not bound its elements.
  const i64 typical =
      out.rank() > 1 && !problem.out.is_exact() ? narrow_extent : problem.out.view().size();
  require_indexable(s, elements_of(out), typical);
  const Index first = position(s.block_index(), count, typical);
  const RandomCorner corner{
      .seed = x.seed.as<u64>(),
      .row = x.sequence.as<u64>(),
      .column = first,
      .offset = x.offset ? Value<u64>{x.offset->as<u64, 1>()(0)} : Value<u64>{0}};
  const RegisterTile<f32> numbers =
      draw(problem.distribution, corner, count, out.dtype())
          .with_layout(TileLayout::blocked(1, count, threads / warp_size, width, threads));
  if (out.rank() == 1) {
    copy(out.at({first}), numbers);
    return;
  }
  RegisterTile<i64> rest = cast<i64>(arange(count)) + cast<i64>(s.block_index()) * count;
  std::vector<IndexTile> at;
  for (int axis = out.rank() - 1; axis >= 0; --axis) {
    at.emplace_back(axis == 0 ? rest : rest % out.extent(axis));
    rest /= out.extent(axis);
  }
  scatter(out, numbers, {at.rbegin(), at.rend()});
}

}  // namespace
}  // namespace cubist::memory

namespace cubist::library {

std::vector<MemoryTiling> FillRandom::candidates(const Target& /*target*/, const Problem& problem) {
  using namespace memory;
  const i64 vectors = ceil_div(problem.out.view().size(), full_width({problem.out}));
  return distinct_tilings([&](const MemoryTiling& tiling) {
    const i64 threads = given_or(tiling.threads, usual_threads);
    return std::vector{threads, std::min<i64>(given_or(tiling.vectors, usual_vectors),
                                              ceil_div(vectors, threads))};
  });
}

void FillRandom::kernel(Scope& s, const Problem& problem, const Config& tiling,
                        const Operands<op::Staged>& x) {
  memory::check_tiling(s.target(), tiling);
  const auto draw = [&] { memory::fill(s, problem, tiling, x); };
  if (!x.offset) {
    draw();
    return;
  }
  s.kernel("draw", draw);
  // A kernel of its own, since every block of the draw must have read the offset first.
  s.kernel("advance", [&] {
    memory::begin_kernel(s, 1, 1);
    x.offset->as<u64, 1>()(0) += ceil_div(memory::elements_of(x.out), words_per_counter);
  });
}

}  // namespace cubist::library
