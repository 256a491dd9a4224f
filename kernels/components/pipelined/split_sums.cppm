// The second kernel of split-K by workspace. Its order is fixed, so results repeat exactly.
module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

export module cubist.kernels.components:split_sums;

import cubist;
import :batches;
import :epilogue;
import :finish;

namespace cubist {

/// A kernel that adds up `parts` [batches * splits, M, N], and finishes and stores the totals.
template <Scalar Sum, Scalar C, Scalar T>
void add_splits(Scope& s, const In<Sum, 3>& parts, int splits, const Epilogue<C>& epilogue,
                const OutMatrices<T>& out) {
  // Small tiles give every SM some, with all their loads in flight at once. Few splits mean a large
  // output, whose blocks would start too slowly if each had only one warp.
  constexpr int rows = 16;
  const int columns = splits > 8 ? 8 : 16;
  const int warps = splits > 16 ? 1 : 4;
  // A trip of 32 and its remainder would not fit in registers.
  const auto at_once = static_cast<int>(ceil_div(splits, ceil_div(splits, 32)));
  const TileSchedule schedule{s,
                              {.rows = out.extent(-2),
                               .columns = out.extent(-1),
                               .tile_rows = rows,
                               .tile_columns = warps * columns,
                               .batches = batch_count(out),
                               .band = 1,
                               .persistent = false}};
  const auto add_tile = [&](const Value<i32>& warp) {
    detail::ProductTile<C> product{
        .corner = detail::moved(schedule.position(s.block_index()), 0, warp * columns)};
    s.wait_for_previous_kernel();
    s.release_next_kernel();
    for (int half = 0; half < epilogue.halves(); ++half) {
      const TilePosition corner = detail::moved(product.corner, 0, half * out.extent(-1));
      auto total = accumulator<Sum>(rows, columns);
      for (const auto split : s.range(splits).unroll(at_once)) {
        total += to_registers(parts.at(corner.batch * splits + split, corner.row, corner.column),
                              rows, columns);
      }
      product.halves.push_back(cast<C>(total));
    }
    detail::finish_and_store(product, epilogue, out);
  };
  roles(s, consumers(warps, add_tile).with_warps(1));
}

}  // namespace cubist
