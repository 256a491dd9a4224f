// Cross-entropy and its gradient at once. A row's loss is log(sum(exp(logits))) - logits[target].
// The gradient, softmax(logits) - one_hot(target), overwrites the logits, which are often the
// largest tensor of a training step. A row whose target is `ignore_index` gets zeros for both.
//
// A vocabulary is too wide for a block's registers, so a loop takes the row in pieces. It keeps the
// highest logit so far, and when that rises, the sum so far is scaled down to match.
module;
#include <vector>

export module samples.cross_entropy;

import cubist;

using namespace cubist;

export namespace samples {

void cross_entropy_kernel(Scope& s, InOut<bf16, 2> logits, In<i64> targets, Value<i64> ignore_index,
                          Out<f32> losses) {
  const int piece = 16384;
  s.grid(logits.extent(0), piece / 32);
  const auto row = s.block_index();
  const auto pieces = ceil_div(logits.extent(1), piece);
  const auto at = [&](Value<i32> i) { return logits.at(row, i * piece); };
  const auto load = [&](Value<i32> i) {
    return cast<f32>(to_registers(at(i), 1, piece, {.other = -infinity}));
  };

  // Control flow on the device is spelt `s.if_` and `s.range`.
  s.if_(targets(row) == ignore_index, [&] {
    for (const auto i : s.range(pieces)) {
      copy(at(i), RegisterTile<bf16>::filled(1, piece, 0));
    }
    s.if_(s.thread_index() == 0, [&] { losses(row) = 0; });
    s.return_();
  });

  // Thread-level code mixes freely with tiles. This access traps if the target is out of range.
  const auto target = cast<i32>(targets(row));
  const auto hit = cast<f32>(logits(row, targets(row)));
  Var<f32> highest = -1e38;  // finite, in case a whole piece is masked with -infinity
  Var<f32> total = 0;
  for (const auto i : s.range(pieces)) {
    const auto tile = load(i);
    const auto raised = max(highest, team_max(tile));
    total = total * fast::exp(highest - raised) + team_sum(fast::exp(tile - raised));
    highest = raised;
  }
  s.if_(s.thread_index() == 0, [&] { losses(row) = log(total) + (highest - hit); });

  // Backwards, since the pieces that were read last are the likeliest to be in L2 still.
  for (const auto j : s.range(pieces)) {
    const auto i = pieces - 1 - j;
    const auto shares = fast::exp(load(i) - highest) * reciprocal(total);
    copy(at(i), cast<bf16>(select(arange(piece) == target - i * piece, shares - 1, shares)));
  }
}

/// Gives each row's loss, and leaves the gradient of their sum in `logits`.
Tensor cross_entropy(const Device& device, const TensorView& logits, const TensorView& targets,
                     i64 ignore_index) {
  Tensor losses = device.allocate(DType::f32, targets.extents());
  const auto kernel = compile(device, cross_entropy_kernel, logits, targets, losses);
  kernel(logits, targets, ignore_index, losses);
  return losses;
}

}  // namespace samples
