// Adds up the sums of several parts of K. The order is fixed, so results are the same in every run,
// and no block waits for one outside its own cluster.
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

export namespace cubist {

/// Each block of the cluster gives its `sums`, and gets the total of its own share of the columns.
/// A block does this once.
template <Scalar T>
RegisterTile<T> add_across_cluster(Scope& s, const RegisterTile<T>& sums) {
  const Team team = current_team();
  const int blocks = s.cluster_size();
  const int columns = sums.columns() / blocks;
  // Each thread sends its elements to the thread of the same number, so any layout will do.
  const TileLayout layout = sums.columns(0, columns).layout();
  const int last = layout.registers() - 1;
  const int lines = last / 4 + 1;
  const auto inbox =
      s.shared<T>("cluster sums", blocks, team.count, lines, team.size() * 4).unchecked();
  const MBarrier delivered = s.mbarriers("cluster sums delivered", team.count, blocks)[team.index];

  for (int owner = 0; owner < blocks; ++owner) {
    const std::vector<Value<T>> share = sums.columns(owner * columns, columns).elements(layout);
    for (int line = 0; line < lines; ++line) {
      const auto element_at = [&](int i) { return share[std::min(4 * line + i, last)]; };
      inbox.on_peer(owner).store({s.cluster_rank(), team.index, line, team.thread * 4},
                                 Line<T, 4>::generate(element_at));
    }
  }
  sync_team();
  const auto announce = [&] { delivered.on_peer(team.thread).arrive(MemoryScope::cluster); };
  s.if_(team.thread < blocks, announce);
  delivered.wait(0, MemoryScope::cluster);

  std::vector<Value<T>> total;
  for (int line = 0; line < lines; ++line) {
    Line<T, 4> added = inbox.template load<4>({0, team.index, line, team.thread * 4});
    for (int sender = 1; sender < blocks; ++sender) {
      added = added + inbox.template load<4>({sender, team.index, line, team.thread * 4});
    }
    for (int i = 0; i < 4 && 4 * line + i <= last; ++i) {
      total.push_back(added[i]);
    }
  }
  return RegisterTile<T>::from_elements(layout, total);
}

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
