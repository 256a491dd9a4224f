// The library's attention for one new token. A shape is the batch size and the keys in the cache.
// With so few heads it splits the keys among blocks, and a second kernel merges their parts.
#include <optional>
#include <vector>

import cubist.kernels.attention;

void cubist_exports(cubist::Exports& exports, const std::vector<cubist::Dimension>& shape) {
  using namespace cubist;
  const i64 batch = shape.at(0).value.value();
  const i64 keys = shape.at(1).value.value();
  const TensorView q(nullptr, DType::bf16, {batch, 8, 1, 64});
  const TensorView cache(nullptr, DType::bf16, {batch, 2, keys, 64});
  const TensorView lengths(nullptr, DType::i32, {batch});

  const auto problem = AttentionProblem::of(q, cache, cache, q, {.lengths = lengths});
  exports.add("decode", attention_program(exports.target(), problem));
}
