// out = softmax(q * k^T / sqrt(D)) * v, on tensors of [heads, tokens, D], for D of 64 or 128.
//
// The arithmetic is that of Triton's tutorial. A team keeps 64 queries, and the keys and values
// stream past it. Each row keeps its highest score so far, and when that rises, what the row has
// summed is scaled down to match. The speed comes from the order of the work, which Triton leaves
// to its compiler: the tensor cores multiply for one team while the other takes its exponentials.
// Read matmul.cppm first, for rings and roles.
module;
#include <cmath>
#include <numbers>
#include <vector>

export module samples.attention;

import cubist;

using namespace cubist;

export namespace samples {

using Heads = TmaIn<bf16, 3>;

// `causal` is a host value, like a tl.constexpr.
void attention_kernel(Scope& s, Heads q, Heads k, Heads v, TmaOut<bf16, 3> out, bool causal) {
  const Size length = q.extent(1);
  s.require((k.extent(1) == length) & (v.extent(1) == length), "q, k and v differ in length");
  const int depth = q.extent(2).fixed();
  const f32 unit = std::numbers::log2e_v<f32> / std::sqrt(static_cast<f32>(depth));  // for exp2

  // Causal tiles differ in length, so each block takes a long one and a short one in turn.
  TileGrid grid{.rows = length, .columns = 1, .tile_rows = 128, .tile_columns = 1};
  grid.batches = q.extent(0);
  grid.triangular = causal;
  const TileSchedule schedule{s, grid};
  const auto steps = [&](auto tile) {
    return ceil_div(min(causal ? tile.row + 128 : length, length), 128);
  };
  const Ring queries{s, 1, tile_of(q, 128, depth)};
  const Ring keys{s, 256 / depth, tile_of(k, 128, depth)};
  const Ring values{s, 256 / depth, tile_of(v, 128, depth)};

  const auto load = [&] {
    for (const auto tile : schedule.tiles()) {
      queries.load(q.at(tile.batch, tile.row, 0));
      for (const auto step : s.range(steps(tile))) {
        keys.load(k.at(tile.batch, step * 128, 0));
        values.load(v.at(tile.batch, step * 128, 0));
      }
    }
  };

  const auto attend = [&](Value<i32> team) {
    for (const auto tile : schedule.tiles()) {
      const auto row = tile.row + team * 64;
      const auto query_slot = queries.acquire();
      const auto own = to_registers(query_slot.tile().rows(team * 64, 64));
      query_slot.release();

      // A tile of one column has a number for each row, and is broadcast along it.
      auto scores = accumulator(64, 128);
      auto sum = accumulator(64, depth);
      auto total = accumulator(64, 1);
      Var highest = total - infinity;
      Var weights = cast<bf16>(scores);

      // Turns the keys from `key` on into weights. `add_values` starts the step before's product.
      const auto weigh = [&](Value<i32> key, const auto& add_values) {
        const auto slot = keys.acquire();
        take_turn();
        const auto scored = mma_async(scores, own, slot.tile().transposed(), {.accumulate = false});
        add_values();
        pass_turn();
        slot.release(scored);  // waits for that product alone

        // Only the steps on the diagonal, or at the end, pay for a mask.
        const auto seen = (causal ? row + 1 : length) - key;
        const auto limits = arange(64).transposed() * (causal ? 1 : 0) + seen;
        s.if_(seen < 128, [&] { scores = select(arange(128) < limits, scores, -infinity); });

        const auto raised = max(highest, row_max(scores) * unit);
        const auto decay = fast::exp2(highest - raised);
        const auto fresh = fast::exp2(fma(scores, unit, -raised));
        highest = raised;
        total = total * decay + row_sum(fresh);
        mma_wait();
        weights = cast<bf16>(fresh);
        sum *= decay;
      };
      weigh(0, [] {});
      values.consume(steps(tile) - 1, [&](auto step, auto earlier) {
        weigh((step + 1) * 128, [&] { mma_async(sum, weights, earlier); });
      });
      values.consume(1, [&](auto last) { mma(sum, weights, last); });
      // Nothing here touches these rows again, so the next tile's turns need not wait for them.
      copy(out.at(tile.batch, row, 0), cast<bf16>(sum * reciprocal(total)), {.is_final = true});
    }
  };
  roles(s, producer(load).with_warps(1).with_registers(24), consumers(2, attend));
}

Tensor attention(const Device& device, TensorView q, TensorView k, TensorView v, bool causal) {
  Tensor out = device.allocate(q.dtype(), q.extents());
  compile(device, attention_kernel, q, k, v, out, causal)(q, k, v, out);
  return out;
}

}  // namespace samples
