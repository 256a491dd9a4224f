// The experts of a mixture: each group of rows of `a` times its own matrix of weights, in fp8 with
// a scale for each 1 x 128 block of `a` and each 128 x 128 block of the weights. Only the device
// knows the groups' sizes.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

import cubist;
import cubist.reference;
import samples.timing;

using namespace cubist;

namespace {

constexpr int block = 128;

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
void grouped_gemm(Scope& s, TmaIn<e4m3> a, In<f32, 2> a_scales, TmaIn<e4m3, 3> weights,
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
          row + 64 <= tile.end, [&] { copy(to, cast<bf16>(sum)); },
          [&] { copy(to.rows_below(tile.end), cast<bf16>(sum)); });
    });
  };

  // Without TMA, the producer's threads do the copying.
  roles(s, producer(load).with_warps(is_hopper ? 1 : 4).with_registers(32),
        consumers(teams, multiply));
}

struct Inputs {
  std::vector<i32> sizes;
  Tensor a;
  Tensor a_scales;
  Tensor weights;
  Tensor weight_scales;
};

/// Checks the first and last rows of each group, and every `stride`th between.
reference::Comparison check(const Inputs& x, const TensorView& out, int stride) {
  reference::Comparison comparison{DType::bf16, out.size()};
  const i64 depth = x.a.extent(1);
  for (i64 group = 0, start = 0; group < std::ssize(x.sizes); start += x.sizes[group++]) {
    const std::vector<f64> weights = reference::values_of(x.weights.select(0, group));
    const std::vector<f64> weight_scales = reference::values_of(x.weight_scales.select(0, group));
    for (i64 row = start; row < start + x.sizes[group]; ++row) {
      if ((row - start) % stride != 0 && row + 1 != start + x.sizes[group]) {
        continue;
      }
      const std::vector<f64> a = reference::values_of(x.a.select(0, row));
      const std::vector<f64> scales = reference::values_of(x.a_scales.select(0, row));
      const std::vector<f64> found = reference::values_of(out.select(0, row));
      for (i64 column = 0; column < out.extent(1); ++column) {
        f64 exact = 0;
        f64 magnitude = 0;
        for (i64 k = 0; k < depth; ++k) {
          const f64 term = a[k] * weights[(column * depth) + k] * scales[k / block] *
                           weight_scales[(column / block * std::ssize(scales)) + (k / block)];
          exact += term;
          magnitude += std::abs(term);
        }
        // The tensor cores keep 13 bits of each block's sum.
        comparison.add(row, column, found[column], exact, magnitude * 0x1p-12);
      }
    }
  }
  return comparison;
}

bool run(const Device& device) {
  const bool is_small = device.is_simulator();
  const std::vector<i32> sizes = is_small ? std::vector{0, 200, 0, 1, 77, 0}
                                          : std::vector{3000, 0, 4096, 1, 2500, 777, 0, 6010};
  const i64 groups = std::ssize(sizes);
  const i64 m = std::reduce(sizes.begin(), sizes.end());
  const i64 n = is_small ? 640 : 4096;
  const i64 k = is_small ? 384 : 7168;
  const Inputs host{
      .sizes = sizes,
      .a = reference::random_normal(DType::e4m3, {m, k}, 1),
      .a_scales = reference::random_normal(DType::f32, {m, k / block}, 2),
      .weights = reference::random_normal(DType::e4m3, {groups, n, k}, 3),
      .weight_scales = reference::random_normal(DType::f32, {groups, n / block, k / block}, 4)};

  const Tensor a = device.upload(host.a);
  const Tensor a_scales = device.upload(host.a_scales);
  const Tensor weights = device.upload(host.weights);
  const Tensor weight_scales = device.upload(host.weight_scales);
  const Tensor group_sizes = device.upload(sizes);
  const Tensor out = device.allocate(DType::bf16, {m, n});
  device.fill_bytes(out, 0xff);
  const Executable kernel =
      compile(device, grouped_gemm, a, a_scales, weights, weight_scales, group_sizes, out);
  kernel(a, a_scales, weights, weight_scales, group_sizes, out);

  const Tensor result = Device::simulator().allocate(out.dtype(), out.extents());
  device.download(out, result);
  const reference::Comparison comparison = check(host, result, is_small ? 1 : 1999);
  std::printf("%s, %s: %s\n", device.name().c_str(), name_of(device.target()).c_str(),
              comparison.describe().c_str());
  if (!is_small) {
    const f64 us = samples::microseconds_per_call(device, 4, [&](Stream stream, int /*call*/) {
      kernel.launch({.stream = stream}, a, a_scales, weights, weight_scales, group_sizes, out);
    });
    std::printf("%.1f us, %.0f TFLOP/s\n", us, 2e-6 * static_cast<f64>(m * n * k) / us);
  }
  return comparison.passed();
}

}  // namespace

int main() {
  const Device device = Device::best();
  const bool is_right = run(device);
  return is_right && (!device.is_simulator() || run(Device::simulator({}, sm_80))) ? 0 : 1;
}
