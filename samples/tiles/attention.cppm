module;
#include <cmath>
#include <numbers>

export module samples.attention;

import cubist;

using namespace cubist;

export namespace samples {

struct AttentionTiles {
  int teams = 0;
  int keys = 128;
  int pair = 0;
  int form = 1;
  bool holds = true;
  bool lazy = false;
};

using Heads = TmaIn<bf16, 3>;

void attention_kernel(Scope& s, Heads q, Heads k, Heads v, TmaOut<bf16, 3> out, bool causal,
                      AttentionTiles c) {
  const int depth = q.extent(2).fixed(),
            teams = c.teams      ? c.teams
                    : depth > 64 ? 2
                                 : 3,
            rows = teams * 64;
  const int N = c.keys;
  const Size length = k.extent(1);
  const TileSchedule schedule{s,
                              {.rows = length,
                               .columns = 1,
                               .tile_rows = rows,
                               .tile_columns = 1,
                               .batches = q.extent(0),
                               .cluster_rows = causal || c.pair == 1 ? 1 : 2,
                               .triangular = causal}};
  const Ring queries{s, c.holds || depth > 64 ? 1 : 2, tile_of(q, rows, depth)};
  const Ring keys{s, (teams == 4 ? 16384 : 32768) / N / depth, tile_of(k, N, depth).multicast()};
  const Ring values{s, (teams == 4 ? 16384 : 32768) / N / depth, tile_of(v, N, depth).multicast()};
  const auto steps = [&](auto tile) {
    return ceil_div(causal ? min(tile.row + rows, length) : Value<i32>{length}, N);
  };
  s.wait_for_previous_kernel();
  s.release_next_kernel();

  const auto load = [&] {
    for (const auto tile : schedule.tiles()) {
      queries.load(q.at(tile.batch, tile.row, 0));
      for (const auto step : s.range(steps(tile))) {
        keys.load(k.at(tile.batch, step * N, 0));
        values.load(v.at(tile.batch, step * N, 0));
      }
    }
  };

  const auto attend = [&](Value<i32> team) {
    for (const auto tile : schedule.tiles()) {
      const auto row = tile.row + team * 64;
      const auto first = queries.acquire();
      const auto own = first.tile().rows(team * 64, 64);
      const auto held = to_registers(own);
      if (c.holds) {
        first.release();
      }
      auto scores = accumulator(64, N), sum = accumulator(64, depth), total = accumulator(64, 1);
      Var highest = total - infinity;
      Var weights = RegisterTile<bf16>::filled(64, N, 0);
      const auto score = [&](Value<i32> key, const auto& before, const auto& meanwhile) {
        const auto slot = keys.acquire();
        if (c.form < 2 || c.form == 4) {
          take_turn();
        }
        before();
        const auto scored =
            c.holds ? mma_async(scores, held, slot.tile().transposed(), {.accumulate = false})
                    : mma_async(scores, own, slot.tile().transposed(), {.accumulate = false});
        meanwhile();
        if (c.form != 2) {
          pass_turn();
        }
        slot.release(scored);
        const auto seen = (causal ? row + 1 : Value<i32>{length}) - key;
        s.if_(seen < N, [&] {
          const RegisterTile<f32> all = scores;
          scores =
              select(all.column_index() < all.row_index() * int{causal} + seen, all, -infinity);
        });
        const f32 unit = std::numbers::log2e_v<f32> / std::sqrt(static_cast<f32>(depth));
        const auto top = row_max(scores) * unit;
        const auto raised = c.lazy ? select(top > highest + 8, top, highest) : max(highest, top);
        const auto decay = fast::exp2(highest - raised);
        scores = fast::exp2(fma(scores, unit, -raised));
        highest = raised;
        total = total * decay + row_sum(scores);
        if (c.form == 0) {
          mma_wait();
          weights = cast<bf16>(scores);
        }
        s.if_(c.lazy ? warp_any((decay.elements()[0] != 1) | (decay.elements()[1] != 1))
                     : Value<bool>{true},
              [&] { sum *= decay; });
      };
      if (c.form < 2) {
        score(0, [] {}, [] {});
        values.consume(steps(tile) - 1, [&](auto step, auto earlier) {
          score(
              step * N + N,
              [&] {
                if (c.form == 1) {
                  mma_async(sum, cast<bf16>(scores), earlier);
                }
              },
              [&] {
                if (c.form == 0) {
                  mma_async(sum, weights, earlier);
                }
              });
        });
        if (c.holds == false) {
          first.release();
        }
        values.consume(1, [&](auto last) {
          mma(sum, c.form == 0 ? weights.read() : cast<bf16>(scores), last);
        });
      } else {
        if (c.form == 3) {
          take_turn();
        }
        for (const auto step : s.range(steps(tile))) {
          score(step * N, [] {}, [] {});
          const auto slot = values.acquire();
          if (c.form == 3) {
            take_turn();
          }
          slot.release(mma_async(sum, cast<bf16>(scores), slot.tile()));
        }
        if (c.form == 3) {
          pass_turn();
        }
        if (c.holds == false) {
          first.release();
        }
      }
      copy(out.at(tile.batch, row, 0), cast<bf16>(sum * fast::reciprocal(total)));
    }
  };
  roles(s, producer(load).with_warps(1).with_registers(24), consumers(teams, attend));
}

Tensor attention(const Device& device, const TensorView& q, const TensorView& k,
                 const TensorView& v, bool causal) {
  Tensor out = device.allocate(q.dtype(), q.extents());
  compile(device, attention_kernel, q, k, v, out, causal, AttentionTiles{})(q, k, v, out);
  return out;
}

}  // namespace samples
