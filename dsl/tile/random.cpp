module;
#include <functional>
#include <numbers>
#include <numeric>
#include <optional>
#include <vector>

module cubist.tile;

import :column_order;
import :digits;
import :node;

namespace cubist {
namespace {

using detail::Bundle;

constexpr int words_per_counter = 4;
using Words = Line<u32, words_per_counter>;

/// The Box-Muller transform, on each pair of words.
template <bool Precise>
Line<f32, words_per_counter> normal_from(const Words& words) {
  return Line<f32, words_per_counter>::generate([&](int i) {
    const Value<f32> uniform = fma(cast<f32>(words[i / 2 * 2]), 0x1p-32F, 0x1p-33F);
    const Value<f32> logarithm = Precise ? log2(uniform) : fast::log2(uniform);
    const Value<f32> square = max(logarithm * (-2 * std::numbers::ln2_v<f32>), 0x1p-64F);
    const Value<f32> radius = square * fast::rsqrt(square);
    const Value<f32> angle =
        cast<f32>(bit_cast<i32>(words[i / 2 * 2 + 1])) * (std::numbers::pi * 0x1p-31);
    return radius * (i % 2 == 0 ? fast::cos(angle) : fast::sin(angle));
  });
}

/// One counter serves each run of up to four aligned columns that a thread holds.
template <Scalar T>
RegisterTile<T> random_tile(const RandomCorner& corner, int rows, int columns,
                            Line<T, words_per_counter> (*transform)(const Words&)) {
  const auto draw = [corner, transform](const TileLayout& layout) {
    int length = std::gcd(detail::vector_length(layout), words_per_counter);
    while (!corner.column.is_multiple_of(length)) {
      length /= 2;
    }
    const detail::Placement placement{layout};
    Bundle values = Value<T>{0}.bundle().broadcast_to(layout.registers());
    for (const detail::Run& run : detail::runs_of(layout, length)) {
      const detail::StagedPosition at = placement.position(run.registers.front());
      const Value<u64> row = Value<u64>{corner.row.as(DType::u64)} + cast<u64>(at.row);
      const Value<u64> column = Value<u64>{corner.column.as(DType::u64)} + cast<u64>(at.column);
      const auto numbers =
          transform(philox(corner.seed, row, corner.offset + column / words_per_counter));
      const Value<i32> first =
          length == words_per_counter ? Value<i32>{0} : cast<i32>(column % words_per_counter);
      for (int i = 0; i < length; ++i) {
        values.values[run.registers[i]] = numbers[first + i].any();
      }
    }
    return values;
  };
  const auto wish = [] {
    return detail::Preference{.strength = detail::Preference::Strength::hint,
                              .vector = words_per_counter};
  };
  return RegisterTile<T>{detail::with_order(
      detail::lazy_tile({rows, columns, dtype_of<T>}, {.make = draw, .prefer = wish}),
      {detail::ColumnOrder::Kind::plain})};
}

}  // namespace

Line<u32, 4> philox(const Value<u64>& seed, const Value<u64>& sequence, const Value<u64>& counter) {
  const auto low = [](const Value<u64>& x) { return cast<u32>(x); };
  const auto high = [](const Value<u64>& x) { return cast<u32>(x >> 32); };
  Line<u32, 4> words{low(counter), high(counter), low(sequence), high(sequence)};
  for (u32 round = 0; round < 10; ++round) {
    const Value<u64> first = cast<u64>(words[0]) * 0xD2511F53U;
    const Value<u64> second = cast<u64>(words[2]) * 0xCD9E8D57U;
    words = Line<u32, 4>{high(second) ^ words[1] ^ (low(seed) + round * 0x9E3779B9U), low(second),
                         high(first) ^ words[3] ^ (high(seed) + round * 0xBB67AE85U), low(first)};
  }
  return words;
}

RegisterTile<u32> random_bits(const RandomCorner& corner, TileExtent rows, TileExtent columns,
                              Here here) {
  const CallSite site{here};
  return random_tile<u32>(corner, rows, columns, [](const Words& words) { return words; });
}

RegisterTile<f32> random_uniform(const RandomCorner& corner, TileExtent rows, TileExtent columns,
                                 Here here) {
  const CallSite site{here};
  return cast<f32>(random_bits(corner, rows, columns) >> 8) * 0x1p-24F;
}

RegisterTile<f32> random_normal(const RandomCorner& corner, TileExtent rows, TileExtent columns,
                                Here here) {
  const CallSite site{here};
  return random_tile<f32>(corner, rows, columns, normal_from<true>);
}

RegisterTile<f32> fast::random_normal(const RandomCorner& corner, TileExtent rows,
                                      TileExtent columns, Here here) {
  const CallSite site{here};
  return random_tile<f32>(corner, rows, columns, normal_from<false>);
}

}  // namespace cubist
