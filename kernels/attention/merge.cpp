module;
#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.attention;

import :merge;
import :softmax;

namespace cubist::attend {

Partials Partials::in_shared(Scope& s, int splits, int rows, int columns) {
  return {s.shared<f32>("partial sums", splits, rows, columns),
          s.shared<f32>("partial statistics", splits, rows, 2)};
}

Partials Partials::in_workspace(Scope& s, const Size& splits, int rows, int columns) {
  return {s.workspace<f32>("partial_sums", splits, rows, columns),
          s.workspace<f32>("partial_statistics", splits, rows, 2)};
}

// Unchecked, since a trap within a role makes ptxas forget the role's register budget.
void Partials::write(const Value<i32>& split, const Partial& partial) const {
  sums.unchecked().store({split, partial.row, partial.column}, partial.sum);
  Scope::current().if_(partial.column == 0, [&] {
    statistics.unchecked().store({split, partial.row, 0},
                                 Line<f32, 2>{partial.running_max, partial.total});
  });
}

void Partials::write_tile(const Value<i32>& split, const Tile& sum, const Tile& running_max,
                          const Tile& total) const {
  copy(sums.at(split, 0, 0), sum);
  copy(statistics.at(split, 0, 0), running_max);
  copy(statistics.at(split, 0, 1), total);
}

Partial Partials::merge(const Value<i32>& first, const Size& count, int at_once,
                        const Value<i32>& row, const Value<i32>& column) const {
  constexpr f32 lowest = std::numeric_limits<f32>::lowest();
  Scope& s = Scope::current();
  Var<Line<f32, 4>> sum{0};
  Var<f32> running_max = lowest;
  Var<f32> total = 0;
  const auto add = [&](const Line<f32, 2>& other, const Line<f32, 4>& added) {
    const Value<f32> higher = max(running_max, other[0]);
    const Value<f32> old_factor = fast::exp2(running_max - higher);
    const Value<f32> new_factor = fast::exp2(other[0] - higher);
    sum = fma(sum, old_factor, added * new_factor);
    total = fma(total, old_factor, other[1] * new_factor);
    running_max = higher;
  };
  // The loads are unchecked, so that no branch comes between them.
  if (count.known()) {
    for (const auto split : s.range(count).unroll(std::min(count.fixed(), at_once))) {
      const auto other = statistics.unchecked().load<2>({first + split, row, 0});
      add(other, sums.unchecked().load<4>({first + split, row, column}));
    }
  } else {
    for (const auto start : s.range(0, count, at_once)) {
      for (int i = 0; i < at_once; ++i) {
        const Value<i32> split = first + min(start + i, count - 1);
        const auto other = statistics.unchecked().load<2>({split, row, 0});
        const auto added = sums.unchecked().load<4>({split, row, column});
        const Value<bool> exists = start + i < count;
        add(select(exists, other, Line<f32, 2>{lowest, 0}), select(exists, added, Line<f32, 4>{0}));
      }
    }
  }
  return {.row = row, .column = column, .sum = sum, .running_max = running_max, .total = total};
}

BlockMerge::BlockMerge(Scope& s, int warps, int rows, int columns)
    : warps_(warps),
      rows_(rows),
      columns_(columns),
      of_warps_(Partials::in_shared(s, warps, rows, columns)) {
  if (const int blocks = s.cluster_size(); blocks > 1) {
    of_blocks_.emplace(Partials::in_shared(s, blocks, rows, columns / blocks));
    arrived_.emplace(s.mbarrier("partials arrived", blocks * warps));
  }
}

void BlockMerge::for_each_piece(
    int columns, FunctionRef<void(const Value<i32>&, const Value<i32>&)> visit) const {
  Scope& s = Scope::current();
  const Value<i32> thread = (current_team().index * warp_size) + s.lane();
  const int per_row = columns / 4;
  for (const auto piece : s.range(thread, rows_ * per_row, warps_ * warp_size)) {
    visit(piece / per_row, piece % per_row * 4);
  }
}

void BlockMerge::run(FunctionRef<void(const Partial&)> take) const {
  Scope& s = Scope::current();
  s.named_barrier(warps_ * warp_size).sync();
  const int blocks = s.cluster_size();
  const int share = columns_ / blocks;
  for_each_piece(columns_, [&](const Value<i32>& row, const Value<i32>& column) {
    Partial merged = of_warps_.merge(0, warps_, warps_, row, column);
    if (!of_blocks_) {
      take(merged);
      return;
    }
    const Value<i32> owner = column / share;
    merged.column = column % share;
    Partials{of_blocks_->sums.on_peer(owner), of_blocks_->statistics.on_peer(owner)}.write(
        s.cluster_rank(), merged);
  });
  if (!of_blocks_ || !arrived_) {
    return;
  }
  // Every block waits for all that is sent to it, so none is written to after it has ended.
  s.sync_warp();
  s.if_(s.lane() < blocks, [&] { arrived_->on_peer(s.lane()).arrive(MemoryScope::cluster); });
  arrived_->wait(0, MemoryScope::cluster);
  for_each_piece(share, [&](const Value<i32>& row, const Value<i32>& column) {
    Partial merged = of_blocks_->merge(0, blocks, blocks, row, column);
    merged.column = (s.cluster_rank() * share) + column;
    take(merged);
  });
}

}  // namespace cubist::attend
