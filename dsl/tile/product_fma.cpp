// A product of f32 that is not rounded to tf32: each thread adds to its own sums, in the order of
// K.
module;
#include <optional>
#include <string>
#include <vector>

module cubist.tile;

import cubist.ir;
import :product;

namespace cubist::detail {
namespace {

constexpr int quad = 4;

/// The first four elements along K of each of a thread's rows of an MN x K operand. Those are
/// `run` neighbours from `own + offset`, for each of `offsets`.
std::vector<Bundle> load_quads(const AnySharedTile& tile, const Value<i32>& own,
                               const std::vector<int>& offsets, int run) {
  const auto load = [&](int row, int column, int count) {
    return tile.element(own, 0, row, column).load_bundle(DType::f32, count, count * sizeof(f32));
  };
  std::vector<Bundle> quads;
  for (const int offset : offsets) {
    std::vector<Bundle> runs;
    for (int i = 0; tile.storage.column_major && i < quad; ++i) {
      runs.push_back(load(offset, i, run));
    }
    for (int row = 0; row < run; ++row) {
      quads.push_back(runs.empty()
                          ? load(offset + row, 0, quad)
                          : Bundle::generate(quad, [&](int i) { return runs[i].at(row); }));
    }
  }
  return quads;
}

}  // namespace

void multiply_by_fma(const Product& product, const AnyVariable& sum,
                     const Value<bool>& accumulate) {
  Scope& s = Scope::current();
  const WarpGrid& grid = product.grid;
  std::vector<int> rows;
  rows.reserve(2 * grid.bands);
  for (int i = 0; i < 2 * grid.bands; ++i) {
    rows.push_back(grid.row_of(i / 2) + i % 2 * 8);
  }
  std::vector<int> pairs;
  for (int column = 0; column < grid.columns; column += 8) {
    pairs.push_back(column);
  }
  const Value<i32> own_row = grid.warp_down() * 16 + s.lane() / 4;
  const Value<i32> own_column = s.lane() % 4 * 2;

  if (accumulate.known() != true) {
    sum.write(choose(accumulate.bundle(), sum.read(), Value<f32>{0}.bundle()));
  }
  // A longer step would hold more operands, and cost an SM its second block.
  for (const Value<i32> step : s.range(product.steps * product.step() / quad)) {
    const AnySharedTile a = product.a->part_of_columns(step * quad, quad);
    const AnySharedTile b = product.b->part_of_columns(step * quad, quad);
    Bundle sums = sum.read();
    const std::vector<Bundle> left = load_quads(a, own_row, rows, 1);
    const std::vector<Bundle> right = load_quads(b, own_column, pairs, 2);
    for (int i = 0; i < quad; ++i) {
      sums = Bundle::generate(sums.size(), [&](int place) {
        const int band = place / (grid.columns / 2);
        const int pair = place % (grid.columns / 2) / 4;
        return fma(Value<f32>{left[2 * band + place / 2 % 2].at(i)},
                   Value<f32>{right[2 * pair + place % 2].at(i)}, Value<f32>{sums.at(place)})
            .any();
      });
    }
    sum.write(sums);
  }
}

}  // namespace cubist::detail
