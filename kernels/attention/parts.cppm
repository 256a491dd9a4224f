// What the prefill and decode kernels share.
module;
#include <functional>
#include <numbers>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.attention:parts;

import :problem;

namespace cubist::attend {

using Tile = RegisterTile<f32>;

/// From here on, rounding a scaled score moves its weight by a factor of 2 or more, and soon to
/// infinity. Such rows stay unscaled, which is exact and still picks the highest scores.
constexpr f32 huge_level = 0x1p24F;

/// Only so much of a score is turned from an exponent of e into one of 2. The rest stays as it is,
/// which keeps every finite score finite, and their order.
constexpr f32 most_converted = 0x1p100F;

/// A problem's extents.
struct Sizes {
  int batch;
  int heads;
  int key_heads;
  int queries;
  int keys;  ///< the most that a sequence can have
  int depth;

  static Sizes of(const AttentionProblem& problem);

  [[nodiscard]] int group() const { return heads / key_heads; }

  /// The depth, as the tiles pad it.
  [[nodiscard]] int width() const { return (depth + 31) / 32 * 32; }

  /// A prefill block makes at most 256 columns of the output; deeper heads take several.
  [[nodiscard]] int slices() const { return (width() + 255) / 256; }
  [[nodiscard]] int slice_width() const { return (width() / 32 + slices() - 1) / slices() * 32; }

  /// A decode block takes this many of the queries of all heads that share their keys.
  [[nodiscard]] int packed_rows() const;
};

/// All that is settled at expansion.
struct Plan {
  AttentionProblem problem;
  Sizes sizes;
  AttentionTiling tiling;
  ScoreFunction score;
};

/// Throws an `InputError` that names the rule.
void check_tiling(const Plan& plan);

bool loads_by_tma(const Target& target, const AttentionProblem& problem);

/// The kernels' arguments. Of each pair that differs in type, at most one is present.
template <class T>
struct Operands {
  In<T, 4> q;
  In<T, 4> k;
  In<T, 4> v;
  std::optional<Out<T, 4>> out;
  std::optional<Out<f32, 4>> wide_out;
  Value<f32> scale;
  std::optional<Out<f32, 3>> log_sum_exp;
  std::optional<In<i32>> lengths;
  std::optional<In<i32, 2>> page_table;
  std::optional<In<T, any_rank>> score_data;
  std::optional<In<f32, any_rank>> wide_score_data;

  static constexpr auto fields =
      field_list(&Operands::q, &Operands::k, &Operands::v, &Operands::out, &Operands::wide_out,
                 &Operands::scale, &Operands::log_sum_exp, &Operands::lengths,
                 &Operands::page_table, &Operands::score_data, &Operands::wide_score_data);

  [[nodiscard]] Value<f32> data(const Coordinates<any_rank>& at) const {
    if (!score_data && !wide_score_data) {
      refuse("the score function reads data, but the options have no score_data");
    }
    return score_data ? element(*score_data, at) : element(*wide_score_data, at);
  }

 private:
  template <class U>
  static Value<f32> element(const In<U, any_rank>& tensor, const Coordinates<any_rank>& at) {
    Coordinates<any_rank> within{at.here};
    for (const Index& index : at.indices) {
      const auto axis = static_cast<int>(within.indices.size());
      const bool is_broadcast = axis < tensor.rank() && tensor.extent(axis).is(1);
      within.indices.push_back(is_broadcast ? Index{0} : index);
    }
    return cast<f32>(tensor.load_or(within, 0));
  }
};

/// Turns products of queries and keys into exponents of 2.
class Scoring {
 public:
  Scoring(const Plan& plan, const Value<f32>& scale);

  /// Applies whatever cannot wait for `unit`. `locate` takes a row and a column of the tile.
  [[nodiscard]] Tile apply(
      const Tile& products,
      FunctionRef<ScorePosition(const Value<i32>&, const Value<i32>&)> locate) const;

  /// What is left to multiply by: above 0, and at most 1.
  [[nodiscard]] Value<f32> unit() const;

  /// From a row's level and its total weight, as `OnlineSoftmax` keeps them.
  template <class X>
  [[nodiscard]] X log_sum_exp(const X& level, const X& total) const {
    const X scaled = select(abs(level) < huge_level, level, level * unit());
    const X exponent = scaled + log2(total);
    const X converted = exponent * std::numbers::ln2_v<f32>;
    if (defers_scale_) {
      return converted;
    }
    constexpr f32 added = most_converted * (std::numbers::log2e_v<f32> - 1);
    return select(abs(exponent) <= most_converted + added, converted,
                  exponent - max(min(exponent, added), -added));
  }

 private:
  ScoreFunction score_;
  Value<f32> scale_;
  bool defers_scale_;
};

/// Softmax over keys that come a tile at a time. A weight is 2 to the power of its score less the
/// row's level, which rises with the scores.
class OnlineSoftmax {
 public:
  OnlineSoftmax(int rows, const Value<f32>& unit, int slack);

  /// Leaves the weights of `scores` in `weights`, and gives the factor for all earlier weights.
  Tile absorb(const Tile& scores, Accumulator<f32>& weights);

  void rescale(Accumulator<f32>& sum, const Tile& factor) const;

  [[nodiscard]] Tile level() const { return level_.read(); }
  [[nodiscard]] Tile total() const { return row_sum(totals_); }

 private:
  Value<f32> unit_;
  int slack_;
  Var<Tile> level_;
  Var<Tile> totals_;  ///< eight columns, so that threads need not meet until the end
};

/// One over a row's total weight, or 0 for a row that saw no key.
template <class X>
X normaliser(const X& total) {
  return select(total == 0, 0, fast::reciprocal(total));
}

/// The queries that a prefill block takes at once.
struct QueryTile {
  Value<i32> batch;
  Value<i32> head;
  Value<i32> row;
  Value<i32> column;  ///< of the output
  Value<i32> steps;   ///< over the keys; at least 1
};

/// The order in which a prefill's clusters take tiles of queries.
struct QueryOrder {
  int cluster_heads;  ///< a cluster takes several heads if they share keys, and else more rows
  int cluster_rows;
  int row_tiles;
  int streams;   ///< of row tiles: one for each batch, slice and cluster's heads
  int band = 1;  ///< the streams that go through their row tiles together

  QueryOrder(const Sizes& sizes, const AttentionTiling& tiling, bool causal);
};

/// The keys that the busiest block of a causal prefill goes through, with some for each tile's
/// start.
f64 busiest_causal_block(const Target& target, const Sizes& sizes, const AttentionTiling& tiling);

/// Deals tiles of queries to a persistent grid, so that the blocks get equal work and the tiles in
/// flight share their keys in L2. It sets the grid and the cluster size.
class QuerySchedule {
 public:
  QuerySchedule(Scope& s, const Plan& plan);

  void for_each(FunctionRef<void(const QueryTile&)> body) const;

 private:
  [[nodiscard]] QueryTile tile(const Value<i32>& item) const;

  const Plan* plan_;
  QueryOrder order_;
};

/// The `fixed_options` of its programs.
std::string fixed_options_of(const AttentionProblem& problem);

/// `attention_arguments`, for a program that is known to be for these options.
std::vector<KernelArgument> plain_arguments(const TensorView& q, const TensorView& k,
                                            const TensorView& v, const TensorView& out,
                                            const AttentionOptions& options);

template <class T>
void prefill(Scope& s, const Plan& plan, const Operands<T>& x);

template <class T>
void decode(Scope& s, const Plan& plan, const Operands<T>& x);

}  // namespace cubist::attend
