module;
#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.attention;

import :merge;
import :parts;

namespace cubist::attend {

Partials Partials::in_shared(Scope& s, int parts, int rows, int columns) {
  return {s.shared<f32>("partial sums", parts, rows, columns),
          s.shared<f32>("partial weights", parts, rows, 2)};
}

Partials Partials::in_workspace(Scope& s, const Size& parts, int rows, int columns) {
  return {s.workspace<f32>("partial_sums", parts, rows, columns),
          s.workspace<f32>("partial_weights", parts, rows, 2)};
}

void Partials::write(const Value<i32>& part, const Partial& partial) const {
  sums.store({part, partial.row, partial.column}, partial.sum);
  Scope::current().if_(partial.column == 0, [&] {
    weights.store({part, partial.row, 0}, Line<f32, 2>{partial.level, partial.total});
  });
}

void Partials::write_tile(const Value<i32>& part, const Tile& sum, const Tile& level,
                          const Tile& total) const {
  copy(sums.at(part, 0, 0), sum);
  copy(weights.at(part, 0, 0), level);
  copy(weights.at(part, 0, 1), total);
}

Partial Partials::merge(const Value<i32>& first_part, int parts, const Value<i32>& row,
                        const Value<i32>& column) const {
  Var<Line<f32, 4>> sum{0};
  Var<f32> level = std::numeric_limits<f32>::lowest();
  Var<f32> total = 0;
  // Unrolled and unchecked, so that the loads of many parts are in flight at once.
  for (const auto part : Scope::current().range(parts).unroll(std::min(parts, 16))) {
    const auto weight = weights.unchecked().load<2>({first_part + part, row, 0});
    const auto added = sums.unchecked().load<4>({first_part + part, row, column});
    const Value<f32> higher = max(level, weight[0]);
    const Value<f32> old_factor = fast::exp2(level - higher);
    const Value<f32> new_factor = fast::exp2(weight[0] - higher);
    sum = fma(sum, old_factor, added * new_factor);
    total = fma(total, old_factor, weight[1] * new_factor);
    level = higher;
  }
  return {.row = row, .column = column, .sum = sum, .level = level, .total = total};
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
    Partial merged = of_warps_.merge(0, warps_, row, column);
    if (!of_blocks_) {
      take(merged);
      return;
    }
    const Value<i32> owner = column / share;
    merged.column = column % share;
    Partials{of_blocks_->sums.on_peer(owner), of_blocks_->weights.on_peer(owner)}.write(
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
    Partial merged = of_blocks_->merge(0, blocks, row, column);
    merged.column = (s.cluster_rank() * share) + column;
    take(merged);
  });
}

}  // namespace cubist::attend
