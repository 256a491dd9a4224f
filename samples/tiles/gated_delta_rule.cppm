// The gated delta rule of Gated DeltaNet, forward. Each head has a state S of 128 x 128, and each
// token decays it, corrects what it recalls for the token's key, and reads it with the query:
//
//   S = exp(g) S;   S += beta k (v - S^T k)^T;   out = S^T q / sqrt(128)
//
// For a chunk of 64 tokens that becomes products. With d the decay since the chunk began, and
// E = V - d K S the errors of the state that it began with,
//
//   out = d Q S / sqrt(128) + to_out E;   S = d[63] S + K^T (to_state E)
//
// The two mixing matrices, of 64 x 64, do not depend on S. So one kernel finds them for all chunks
// at once, and a second walks along the sequence. No other intermediate passes through memory.
module;
#include <numbers>
#include <utility>
#include <vector>

export module samples.gated_delta_rule;

import cubist;

using namespace cubist;

namespace samples {

constexpr int chunk = 64;
constexpr int head_size = 128;
constexpr int width = 64;  // the columns of S that one block takes
constexpr f32 scale = std::numbers::sqrt2_v<f32> / 16;

// (I + lower)^-1 for a strictly lower triangle, by blocks that double. Two diagonal blocks with the
// inverses X and Y, and L below the first, have -Y L X there. Every step is a true inverse, so
// keys that are alike do no harm, as they would to a series in powers of `lower`.
RegisterTile<f16> unit_inverse(Scope& s, const RegisterTile<f16>& lower) {
  const auto row = lower.row_index();
  const auto column = lower.column_index();
  // dot() is tl.dot, with operands in registers or in shared memory. The tensor cores read B from
  // shared memory, so one that several products use is worth copying there once.
  const SharedTile<f16> shared{s, "lower", {chunk, chunk}};
  copy(shared, lower);
  auto inverse = cast<f16>(row == column) - select(row / 2 == column / 2, lower, 0);
  for (int side = 2; side < chunk; side *= 2) {
    const auto below = select((row / side ^ 1) == column / side, dot(inverse, shared), 0);
    inverse = inverse - cast<f16>(dot(cast<f16>(below), inverse));
  }
  return inverse;
}

// q, k, v and out are [batch, heads, tokens, 128], as views; g and beta lack the last axis.
export void gated_delta_rule_kernel(Scope& s, TmaIn<bf16, 4> q, TmaIn<bf16, 4> k, TmaIn<bf16, 4> v,
                                    In<f32, 3> g, In<bf16, 3> beta, TmaOut<bf16, 4> out,
                                    Out<f32, 4> final_state) {
  s.require((k.extent(3) == head_size) & (v.extent(3) == head_size), "the head size is 128");
  const Size chunks = ceil_div(q.extent(2), chunk);
  const auto mixes =
      s.workspace<bf16>("mixes", q.extent(0), q.extent(1), chunks * chunk, 2 * chunk);
  const auto decays = s.workspace<f32>("decays", q.extent(0), q.extent(1), chunks, chunk);
  const auto tokens = tile_of(q, chunk, head_size);

  s.kernel("mix", [&] {
    s.grid({q.extent(1), chunks, q.extent(0)}, 128);
    s.set_blocks_per_sm(4);
    const auto head = s.block_index(0);
    const auto first = s.block_index(1) * chunk;
    const auto batch = s.block_index(2);
    // A ring of one slot starts both loads, which land while the gates are summed.
    const Ring ring{s, 1, tokens, tokens};
    ring.load(q.at(batch, head, first, 0), k.at(batch, head, first, 0));

    // Tokens past the end read as zeros, so they neither decay the state nor add to it.
    const auto gates = row_cumsum(to_registers(g.select(0, batch).at(head, first), 1, chunk));
    const auto rates = cast<f32>(to_registers(beta.select(0, batch).at(head, first), 1, chunk));
    copy(decays.at(batch, head, s.block_index(1), 0), fast::exp(gates));
    const auto to_end = (fast::exp(gates.column(chunk - 1) - gates) * rates).transposed();
    const auto column = arange(chunk);
    const auto row = column.transposed();
    const auto weights = select(column <= row, fast::exp(gates.transposed() - gates) * rates, 0);

    // Each token's update depends on those before it, so together they are beta (I + lower)^-1 E.
    ring.consume(1, [&](auto queries, auto keys) {
      // The scores wait where the queries were, which leaves the registers to the inverse.
      const auto scores = queries.columns(0, chunk);
      copy(scores, cast<bf16>(dot(queries, keys.transposed()) * weights));
      const auto lower =
          cast<f16>(select(column == row, 0, dot(keys, keys.transposed()) * weights));
      const auto inverse = cast<f32>(unit_inverse(s, lower));
      const auto to_out = dot(scores, cast<bf16>(inverse)) * scale;
      copy(queries, concat_columns(cast<bf16>(inverse * to_end), cast<bf16>(to_out)));
      copy(mixes.at(batch, head, first, 0), queries);
    });
  });

  // The columns of S are independent, so each block takes 64. It holds them transposed: every tile
  // that it computes is then the left operand of the next product, and stays in registers.
  s.kernel("walk", [&] {
    s.grid({head_size / width, q.extent(1), q.extent(0)});
    const auto first_value = s.block_index(0) * width;
    const auto head = s.block_index(1);
    const auto batch = s.block_index(2);
    const Ring ring{s,
                    3,
                    tokens,
                    tokens,
                    tile_of(v, chunk, width),
                    tile_of(mixes, chunk, 2 * chunk),
                    tile_of(decays, 1, chunk)};

    const auto load = [&] {
      for (const auto step : s.range(chunks)) {
        ring.load(q.at(batch, head, step * chunk, 0), k.at(batch, head, step * chunk, 0),
                  v.at(batch, head, step * chunk, first_value),
                  mixes.at(batch, head, step * chunk, 0), decays.at(batch, head, step, 0));
      }
    };

    const auto walk = [&] {
      auto state = accumulator(width, head_size);
      ring.consume(chunks, [&](Value<i32> step, auto queries, auto keys, auto values, auto mix,
                               auto decay_tile) {
        // Where Triton schedules for you, mma_async() and mma_wait() say what runs under what.
        auto recalled = accumulator(width, chunk);
        auto read = accumulator(width, chunk);
        auto update = accumulator(width, chunk);
        const auto before = cast<bf16>(state);
        const auto recalling =
            mma_async(recalled, before, keys.transposed(), {.accumulate = false});
        const auto reading = mma_async(read, before, queries.transposed(), {.accumulate = false});
        const auto decay = to_registers(decay_tile);
        const auto own = to_registers(values.transposed());
        const auto last_decay = decay_tile.pointer(0, chunk - 1).load();

        mma_wait(recalling);
        const auto errors = cast<bf16>(fma(recalled, -decay, cast<f32>(own)));
        const auto updating =
            mma_async(update, errors, mix.columns(0, chunk).transposed(), {.accumulate = false});
        mma_wait(reading);
        read *= decay * scale;
        const auto mixing = mma_async(read, errors, mix.columns(chunk, chunk).transposed());
        state *= last_decay;  // before the first wait, this would make the assembler add one
        mma_wait(updating);
        mma_async(state, cast<bf16>(update), keys);
        mma_wait(mixing);
        copy(out.at(batch, head, step * chunk, first_value), cast<bf16>(read).transposed());
      });
      copy(final_state.at(batch, head, 0, first_value), state.read().transposed());
    };
    roles(s, producer(load), consumers(1, walk));
  });
}

// The output, and the final state [batch, heads, 128, 128]. q, k and v are [batch, tokens, heads,
// 128], and the keys have length 1.
export std::pair<Tensor, Tensor> gated_delta_rule(const Device& device, const TensorView& q,
                                                  const TensorView& k, const TensorView& v,
                                                  const TensorView& g, const TensorView& beta) {
  Tensor out = device.allocate(DType::bf16, v.extents());
  Tensor state = device.allocate(DType::f32, {q.extent(0), q.extent(2), head_size, head_size});
  const auto run = [&](const auto&... tensors) {
    compile(device, gated_delta_rule_kernel, tensors...)(tensors...);
  };
  const Extents by_head{0, 2, 1, 3};
  run(q.permuted(by_head), k.permuted(by_head), v.permuted(by_head), g.transposed(),
      beta.transposed(), out.permuted(by_head), state);
  return {std::move(out), std::move(state)};
}

}  // namespace samples
