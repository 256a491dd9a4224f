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
  // Small tiles give every SM some, with all their loads in flight at once.
  constexpr int rows = 16;
  const int columns = splits > 8 ? 8 : 16;
  s.grid({ceil_div(out.extent(-1), columns), ceil_div(out.extent(-2), rows), batch_count(out)},
         warp_size);
  s.wait_for_previous_kernel();
  s.release_next_kernel();

  ProductTile<C> product{.corner = {.batch = s.block_index(2),
                                    .row = s.block_index(1) * rows,
                                    .column = s.block_index(0) * columns}};
  for (int half = 0; half < epilogue.halves(); ++half) {
    const TilePosition corner = detail::moved(product.corner, 0, half * out.extent(-1));
    auto total = accumulator<Sum>(rows, columns);
    for (const auto split : s.range(splits).unroll(32)) {
      total += to_registers(parts.at(corner.batch * splits + split, corner.row, corner.column),
                            rows, columns);
    }
    product.halves.push_back(cast<C>(total));
  }
  finish_and_store(product, epilogue, out);
}

}  // namespace cubist
