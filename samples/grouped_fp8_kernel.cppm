// The experts of a mixture: each group of rows of `a` times its own matrix of weights, in fp8 with
// a scale for each 1 x 128 block of `a` and each 128 x 128 block of the weights. Only the device
// knows the groups' sizes.
module;
#include <functional>
#include <optional>
#include <vector>

export module samples.grouped_fp8;

import cubist;

using namespace cubist;

namespace samples::grouped {

export constexpr int block = 128;

struct GroupTile {
  Value<i32> group;
  Value<i32> row;
  Value<i32> column;
  Value<i32> end;  ///< of the group's rows
};

/// Deals the tiles of all groups, in one sequence, to the clusters. A cluster's blocks lie side by
/// side.
void for_each_tile(Scope& s, const In<i32>& sizes, const Size& rows, const Size& columns,
                   int tile_rows, FunctionRef<void(const GroupTile&)> body) {
  const Size clusters = s.block_count() / s.cluster_size();
  const Size across = ceil_div(columns, block * s.cluster_size());
  Var<i32> start = 0;
  Var<i32> next = s.cluster_index();
  for (const auto group : s.range(sizes.extent(0))) {
    const auto size = clamp(sizes(group), 0, rows - start);
    const auto down = ceil_div(size, tile_rows);
    s.while_([&] { return next < down * across; },
             [&] {
               const auto [row, column] = banded_order(next, down, across, 8);
               body({.group = group,
                     .row = start + (row * tile_rows),
                     .column = ((column * s.cluster_size()) + s.cluster_rank()) * block,
                     .end = start + size});
               next += clusters;
             });
    next -= down * across;
    start += size;
  }
}

/// `lhs` times the transpose of `rhs`. Without fp8 tensor cores, both are widened first.
Accumulator<f32> block_product(Scope& s, const SharedTile<e4m3>& lhs, const SharedTile<e4m3>& rhs) {
  auto product = accumulator(64, block);
  if (s.target().has(Feature::fp8_mma)) {
    mma(product, lhs, rhs.transposed(), {.accumulate = false});
  } else {
    const SharedTile wide{s, "widened", TileSpec<f16>{block, block}};
    copy(wide, cast<f16>(to_registers(rhs)));
    mma(product, cast<f16>(to_registers(lhs)), wide.transposed(), {.accumulate = false});
  }
  return product;
}

/// `a` is [M, K] and `weights` [groups, N, K]. Rows after the last group are left alone.
export void grouped_gemm(Scope& s, TmaIn<e4m3> a, In<f32, 2> a_scales, TmaIn<e4m3, 3> weights,
                         In<f32, 3> weight_scales, In<i32> sizes, TmaOut<bf16> out) {
  const Size steps = ceil_div(a.extent(1), block);
  s.require((weights.extent(0) == sizes.extent(0)) & (weights.extent(1) == out.extent(1)) &
                (weights.extent(2) == a.extent(1)) & (a.extent(0) == out.extent(0)),
            "a [{}, {}], weights [{}, {}, {}], sizes [{}] and out [{}, {}] must be [M, K], [G, N, "
            "K], [G] and [M, N]",
            a.extent(0), a.extent(1), weights.extent(0), weights.extent(1), weights.extent(2),
            sizes.extent(0), out.extent(0), out.extent(1));
  s.require((a_scales.extent(0) == a.extent(0)) & (a_scales.extent(1) == steps) &
                (weight_scales.extent(0) == sizes.extent(0)) &
                (weight_scales.extent(1) == ceil_div(out.extent(1), block)) &
                (weight_scales.extent(2) == steps),
            "the scales must be [{}, {}] and [{}, {}, {}], but are [{}, {}] and [{}, {}, {}]",
            a.extent(0), steps, sizes.extent(0), ceil_div(out.extent(1), block), steps,
            a_scales.extent(0), a_scales.extent(1), weight_scales.extent(0),
            weight_scales.extent(1), weight_scales.extent(2));
  const bool is_hopper = s.target().has(Feature::wgmma);
  const int teams = is_hopper ? 3 : 1;  // while one scales its product, the others multiply
  const int tile_rows = 64 * teams;
  s.set_cluster_size(is_hopper ? 2 : 1);
  persistent_grid(s);
  const Ring ring{s, is_hopper ? 4 : 2, tile_of(a, tile_rows, block).multicast(),
                  tile_of(weights, block, block)};
  s.wait_for_previous_kernel();
  s.release_next_kernel();

  const auto load = [&] {
    for_each_tile(s, sizes, out.extent(0), out.extent(1), tile_rows, [&](const GroupTile& tile) {
      for (const auto step : s.range(steps)) {
        ring.load(a.at(tile.row, step * block), weights.at(tile.group, tile.column, step * block));
      }
    });
  };

  const auto multiply = [&](const Value<i32>& team) {
    for_each_tile(s, sizes, out.extent(0), out.extent(1), tile_rows, [&](const GroupTile& tile) {
      const auto row = tile.row + (team * 64);
      auto sum = accumulator(64, block);
      ring.consume(steps, [&](const Value<i32>& step, auto lhs, auto rhs) {
        const auto scales = to_registers(a_scales.at(row, step), 64, 1) *
                            weight_scales.load_or({tile.group, tile.column / block, step}, 0);
        // Tensor cores keep few bits of an fp8 sum, so each block's product is added in f32.
        sum = fma(block_product(s, lhs.rows(team * 64, 64), rhs), scales, sum);
      });
      // TMA knows nothing of a group's end, so the tile that holds it is stored by threads.
      const auto to = out.at(row, tile.column);
      s.if_(
          row + 64 <= tile.end, [&] { copy(to, cast<bf16>(sum), {.is_final = true}); },
          [&] { copy(to.rows_below(tile.end), cast<bf16>(sum)); });
    });
  };

  // Without TMA, the producer's threads do the copying.
  roles(s, producer(load).with_warps(is_hopper ? 1 : 4).with_registers(32),
        consumers(teams, multiply));
}

}  // namespace samples::grouped
