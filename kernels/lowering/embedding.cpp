// Embedding lookup. A thread copies one vector of one row.
module;
#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.kernels.lowering;

import :parts;

namespace cubist::lowering {
namespace {

void look_up(Scope& s, UntypedIn table, UntypedIn indices, UntypedOut out, int width) {
  constexpr int threads = 256;
  const Size vectors = out.extent(1) / width;
  s.grid(ceil_div(out.extent(0) * vectors, threads), threads);
  s.release_next_kernel();
  s.wait_for_previous_kernel();

  const Value<i64> item = s.global_index<i64>();
  const Value<i64> row = item / vectors;
  const Value<i64> column = (item % vectors * width).assume_multiple_of(width);
  const auto index = indices.load_or({row}, Value<i64>{0}).value<i64>();
  s.assert_((index >= 0) & (index < table.extent(0)), "an embedding's index is outside its table");
  out.store_if({row, column},
               table.load_or({index, column}, UntypedLine::repeated(table.dtype(), width, 0)));
}

TypedSpec spec_of(const TensorView& view, const char* name) {
  return {view.dtype(), like(view).named(name)};
}

}  // namespace

TensorView lower_embedding(const Builder& builder, NodeId node) {
  const TensorView table = builder.context.operand(node, 0);
  const TensorView given = builder.context.operand(node, 1);
  const TensorView indices = builder.reshaped(given, {given.size()});
  const TensorView out = builder.context.allocate(node);
  const TensorView rows = out.reshaped({indices.size(), table.extent(1)});
  int width = 16 / size_of(table.dtype());
  while (table.extent(1) % width != 0) {
    width /= 2;
  }
  builder.context.dag().add(
      {.kind = "embedding",
       .program = expand(ExpandOptions{.target = builder.target, .name = "embedding"}, look_up,
                         spec_of(table, "table"), spec_of(indices, "indices"), spec_of(rows, "out"),
                         width),
       .arguments = {table, indices, rows},
       .output = out});
  return out;
}

}  // namespace cubist::lowering
