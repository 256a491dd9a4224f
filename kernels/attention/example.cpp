// What the command, the tuner and the benchmark need: generated inputs, and words for a call.
module;
#include <algorithm>
#include <cstddef>
#include <numeric>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

module cubist.kernels.attention;

import cubist.dispatch;
import :plan;

namespace cubist::library {

using attend::Views;

Views Attention::example(const Sizes& sizes, const op::ExampleTypes& types,
                         const Settings& /*settings*/) {
  const TensorView q{
      nullptr, types.input, {sizes.batch, sizes.heads, sizes.queries, sizes.head_dim}};
  const TensorView k{
      nullptr,
      types.input,
      {sizes.batch, sizes.key_heads.value_or(sizes.heads), sizes.keys, sizes.head_dim}};
  return {.q = q, .k = k, .v = k};
}

/// Every sequence is full, and takes the next pages in turn.
void Attention::fill(const Views& on_host, const Settings& /*settings*/) {
  const auto write = [](const TensorView& to, const auto& value_at) {
    std::vector<i32> values(to.size());
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<i32>(value_at(static_cast<i64>(i)));
    }
    copy_on_host(to, TensorView{values.data(), DType::i32, to.extents()});
  };
  const auto& table = on_host.page_table;
  if (table) {
    write(*table, [&](i64 entry) { return entry % std::max<i64>(on_host.k.extent(0), 1); });
  }
  if (on_host.lengths) {
    write(*on_host.lengths,
          [&](i64 /*batch*/) { return on_host.k.extent(2) * (table ? table->extent(1) : 1); });
  }
}

/// Probabilities are rounded to the inputs' type, whatever the output's is.
void Attention::for_tuning(const Views& x, Settings& /*settings*/, TuningOptions& options) {
  options.tolerance = options.tolerance.value_or(x.q.dtype() == DType::bf16 ? 0x1p-5 : 0x1p-8);
}

std::string Attention::formula(const Views& x, const Settings& settings) {
  std::ostringstream scores;
  scores << "q @ k^T";
  if (settings.scale) {
    scores << " * " << *settings.scale;
  } else {
    scores << " / sqrt(" << x.q.extent(-1) << ")";
  }
  return detail::concat("out = ", settings.causal ? "causal_softmax(" : "softmax(",
                        settings.score ? "score(" + scores.str() + ")" : scores.str(), ") @ v");
}

f64 Attention::work(const Target& /*target*/, const Problem& problem) {
  const auto padded = [](i64 extent, i64 tile) {
    return static_cast<f64>(ceil_div(extent, tile) * tile);
  };
  const attend::Shape shape = attend::Shape::of(problem);
  constexpr f64 softmax = 256;  // costs as much as this many terms
  return padded(i64{shape.batch} * shape.heads * shape.queries, 16) * padded(shape.keys + 1, 64) *
         ((2 * shape.width()) + softmax);
}

}  // namespace cubist::library
