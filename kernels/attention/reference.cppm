// Attention in f64, on views of host memory.
module;
#include <functional>
#include <optional>
#include <span>

export module cubist.reference.attention;

export import cubist.reference;
import cubist.operation.core;

export namespace cubist::reference {

struct Attention {
  TensorView q;  ///< [B, Hq, Sq, D]
  TensorView k;  ///< [B, Hkv, Sk, D], or [pages, Hkv, page size, D]
  TensorView v;
  bool causal = false;
  std::optional<f64> scale;
  std::optional<TensorView> lengths;
  std::optional<TensorView> page_table;
  std::function<f64(f64 score, i64 batch, i64 head, i64 query, i64 key)> score;
};

/// One query of one head. `position` is its place among its sequence's keys.
struct AttentionRow {
  i64 batch = 0;
  i64 head = 0;
  i64 query = 0;
  i64 position = 0;
};

/// Replaces the scaled scores of a row's first keys.
using RowScores = std::function<void(std::span<f64> scores, const AttentionRow& row)>;

/// The outputs "out" and "log_sum_exp", with the error that each element is allowed.
op::Reference exact_attention(const Attention& problem, const RowScores& scores = {});

/// Holds each element of `out` to what f32 sums, probabilities rounded to the inputs' type and one
/// final rounding can give. Past `budget` multiply-adds, it checks an even spread of whole rows.
Comparison check_attention(const Attention& problem, const TensorView& out,
                           i64 budget = i64{1} << 30);

Comparison check_log_sum_exp(const Attention& problem, const TensorView& found);

}  // namespace cubist::reference
