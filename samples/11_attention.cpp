// Lesson 11: attention.
//
// out = softmax(q * k^T / sqrt(D)) * v, where a query sees no later key. The matrix of scores is
// never stored. A block keeps its queries, and streams the keys and values past them. Each row
// keeps its highest score so far, and when that rises, what it has summed is scaled down to match.
#include <cmath>
#include <functional>
#include <numbers>
#include <string>

import cubist;
import cubist.reference.attention;
import samples.lesson;

using namespace cubist;

namespace {

constexpr int head_size = 128;
constexpr int team_rows = 64;
constexpr int side = 2 * team_rows;  // a block's queries, and the keys of one step

// Each tensor is [heads, tokens, head_size].
void attention(Scope& s, TmaIn<bf16, 3> q, TmaIn<bf16, 3> k, TmaIn<bf16, 3> v,
               TmaOut<bf16, 3> out) {
  s.grid({ceil_div(q.extent(1), side), q.extent(0)});
  const auto head = s.block_index(1);
  const auto steps = s.block_index(0) + 1;  // later keys are all masked, and so never loaded
  const Ring ring{s, 2, tile_of(k, side, head_size), tile_of(v, side, head_size)};

  const auto load = [&] {
    for (const auto step : s.range(steps)) {
      ring.load(k.at(head, step * side, 0), v.at(head, step * side, 0));
    }
  };

  const auto attend = [&](Value<i32> team) {
    const auto first_query = s.block_index(0) * side + team * team_rows;
    const SharedTile queries{s, "queries", tile_of(q, team_rows, head_size)};
    copy(queries, q.at(head, first_query, 0));

    // A tile of one column has a number for each row, and is broadcast along it.
    Var highest = RegisterTile<f32>::filled(team_rows, 1, -infinity);
    Var total = RegisterTile<f32>::filled(team_rows, 1, 0);
    auto sum = accumulator(team_rows, head_size);

    ring.consume(steps, [&](const Value<i32>& step, auto keys, auto values) {
      auto products = accumulator(team_rows, side);
      mma(products, queries, keys.transposed());

      // The hardware's exponential is a power of two, so log2(e) joins the scale.
      const auto scaled = products * (std::numbers::log2e_v<f32> / std::sqrt(f32{head_size}));
      const auto is_seen = scaled.column_index() + step * side <= scaled.row_index() + first_query;
      const auto scores = select(is_seen, scaled, -infinity);

      const auto raised = max(highest, row_max(scores));
      const auto decay = fast::exp2(highest - raised);
      const auto weights = fast::exp2(scores - raised);
      highest = raised;
      total = total * decay + row_sum(weights);
      sum = sum * decay;

      // One product's result is the next one's operand, without leaving the registers.
      mma(sum, cast<bf16>(weights), values);
    });
    copy(out.at(head, first_query, 0), cast<bf16>(sum * fast::reciprocal(total)));
  };

  // The library's kernel also runs one team's softmax under the other's products.
  roles(s, producer(load), consumers(2, attend));
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 11: attention", sm_90a};
  const int heads = lesson.size(2, 32);
  const int tokens = lesson.size(300, 4096);
  const Extents extents{heads, tokens, head_size};
  const Tensor host_q = reference::random_normal(DType::bf16, extents, 1);
  const Tensor host_k = reference::random_normal(DType::bf16, extents, 2);
  const Tensor host_v = reference::random_normal(DType::bf16, extents, 3);

  const Tensor q = lesson.device.upload(host_q);
  const Tensor k = lesson.device.upload(host_k);
  const Tensor v = lesson.device.upload(host_v);
  const Tensor out = lesson.output(DType::bf16, extents);
  const Executable kernel = compile(lesson.device, attention, q, k, v, out);
  kernel(q, k, v, out);

  const Tensor result = lesson.on_host(out);
  const Extents one_batch{1, heads, tokens, head_size};
  const reference::Attention problem{.q = host_q.reshaped(one_batch),
                                     .k = host_k.reshaped(one_batch),
                                     .v = host_v.reshaped(one_batch),
                                     .causal = true};
  lesson.expect(reference::check_attention(problem, result.reshaped(one_batch)),
                "causal attention");

  // Two products, over the half of the scores that is seen.
  lesson.time(2.0 * heads * tokens * tokens * head_size, "TFLOP/s",
              [&](Stream stream) { kernel.launch({.stream = stream}, q, k, v, out); });
  return lesson.status();
}
