// Attention in f64, on views of host memory.
module;
#include <functional>
#include <optional>

export module cubist.reference.attention;

export import cubist.reference;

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

/// Holds each element of `out` to what f32 sums, weights rounded to the inputs' type and one final
/// rounding can give. Past `budget` multiply-adds, it checks an even spread of whole rows.
Comparison check_attention(const Attention& problem, const TensorView& out,
                           i64 budget = i64{1} << 30);

Comparison check_log_sum_exp(const Attention& problem, const TensorView& found);

}  // namespace cubist::reference
