// A product by single warps, which fetch shared operands with ldmatrix.
module;
#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.tile;

import cubist.ir;
import :product;
import :transfer;

namespace cubist::detail {
namespace {

/// One step of K, from `column`, of `rows` (16 or 8) rows of an MN x K operand. An instruction's
/// words must be neighbours, so the 8 x 8 matrices go down first for A and along K first for B.
std::vector<AnyValue> load_words(const AnySharedTile& tile, const Value<i32>& staged_row, int row,
                                 int column, int rows, bool along_k_first) {
  const Address address = matrix_row(tile, staged_row, row, column, rows,
                                     step_bytes / tile.element_bytes(), along_k_first);
  std::vector<AnyValue> words = load_matrix(address, rows / 4, tile.storage.column_major);
  if (tile.storage.type != DType::f32) {
    return words;
  }
  // The instruction would truncate.
  const Bundle rounded = convert(Bundle::line(reinterpret(words, DType::f32)), DType::tf32);
  return reinterpret(rounded.values, DType::u32);
}

}  // namespace

void multiply_by_mma_sync(const Product& product, const AnyVariable& sum,
                          const Value<bool>& accumulate) {
  const WarpGrid& grid = product.grid;
  const Value<i32> warp_row = grid.warp_down() * 16;
  const Bundle zero = Bundle::of(AnyValue::constant(sum.shape().type(), 0));
  Bundle sums = choose(accumulate.bundle(), sum.read(), zero);
  for (int k = 0; k < product.steps; ++k) {
    std::vector<std::vector<AnyValue>> a;
    for (int band = 0; band < grid.bands; ++band) {
      if (product.a) {
        a.push_back(
            load_words(*product.a, warp_row, grid.row_of(band), k * product.step(), 16, false));
      } else {
        const auto first = product.a_words.begin() + product.first_word(band, k);
        a.emplace_back(first, first + 4);
      }
    }
    for (int column = 0; column < grid.columns; column += 16) {
      const int parts = grid.columns - column >= 16 ? 2 : 1;
      const auto b = load_words(*product.b, 0, column, k * product.step(), 8 * parts, true);
      for (int i = 0; i < grid.bands * parts; ++i) {
        const int part = i % parts;
        const auto place =
            std::span{sums.values}.subspan(grid.first_sum(i / parts, column + 8 * part), 4);
        std::ranges::copy(
            mma_sync(product.types, a[i / parts], std::span{b}.subspan(2 * part, 2), place),
            place.begin());
      }
    }
  }
  sum.write(sums);
}

}  // namespace cubist::detail
