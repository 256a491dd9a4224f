// Attention as an operation: its options, operands, problem and tilings.
module;
#include <boost/hana/define_struct.hpp>
#include <compare>
#include <functional>
#include <optional>
#include <string>
#include <vector>

export module cubist.kernels.attention:description;

import cubist.dispatch;
import cubist.operation;

export namespace cubist {

/// Where a score lies. At the edges of tiles, `query` and `key` may be past the last.
struct ScorePosition {
  Value<i32> batch;
  Value<i32> head;
  Value<i32> query;  ///< its row of `q`
  Value<i32> key;

  /// The query's place among its sequence's keys, where the last query stands at the last key.
  /// `position - key` is how far back the key lies.
  Value<i32> position;

  /// An element of the options' `score_data`, or 0 out of its range. An axis of extent 1 is
  /// broadcast.
  std::function<Value<f32>(const Coordinates<any_rank>&)> data;
};

/// Staged code that replaces each scaled score. `-infinity` hides the key.
using ScoreFunction = std::function<Value<f32>(const Value<f32>& score, const ScorePosition& at)>;

struct AttentionOptions {
  /// The last query sees every key, and each query before it sees one fewer.
  bool causal = false;

  /// Multiplies the scores. The default is 1 / sqrt(D).
  std::optional<f32> scale;

  /// f32 [B, Hq, Sq]. It gets the natural logarithm of each query's sum of exponentials.
  std::optional<TensorView> log_sum_exp;

  /// i32 [B]: how many keys each sequence has. What lies beyond them never reaches the output.
  std::optional<TensorView> lengths;

  /// i32 [B, most pages]: each sequence's pages. `k` and `v` are then [pages, Hkv, page size, D].
  /// An entry that names no page, such as -1, holds no keys.
  std::optional<TensorView> page_table;

  /// Of any shape, in f32 or the type of `q`, for a `ScoreFunction` to read. It is refused if none
  /// does.
  std::optional<TensorView> score_data;

  Stream stream = nullptr;

  /// Every call expands it once, so a capture that has changed gives the new result.
  ScoreFunction score;

  /// See `attention_workspace_bytes`. Without it, a call that needs one allocates it.
  TensorView workspace;

  /// Compiles for this very batch and these very lengths, rather than for their size class.
  bool exact = false;
};

struct AttentionProblem;

/// How the work is cut up.
struct AttentionTiling {
  bool decodes = false;  ///< flash-decoding, for few queries; else FlashAttention-3's prefill
  int keys = 128;        ///< of each step
  int stages = 2;
  int cluster = 1;  ///< blocks that multicast their keys; in decode, that split the keys

  // For prefill.
  int teams = 2;               ///< consumer warpgroups, of 64 queries each
  int query_stages = 1;        ///< tiles of queries in shared memory
  bool holds_queries = false;  ///< in registers
  bool takes_turns = true;     ///< ping-pong: the teams use the tensor cores one after another
  int slack = 8;               ///< rescale only when a row's max rises by more than this, in log2
  int band_megabytes = 4;      ///< of the keys and values that a causal kernel keeps in L2

  // For decode.
  int splits = 1;  ///< split-KV across clusters, whose results a second kernel merges
  int blocks_per_sm = 1;
  bool streams = false;  ///< whether keys and values are the first to leave L2

  /// The first candidate, which `attention` uses unless a table has a winner.
  static AttentionTiling choose(const Target& target, const AttentionProblem& problem);

  friend bool operator==(const AttentionTiling&, const AttentionTiling&) = default;

  static constexpr auto list = op::settings(
      op::setting("decodes", &AttentionTiling::decodes),
      op::setting("keys", &AttentionTiling::keys), op::setting("stages", &AttentionTiling::stages),
      op::setting("cluster", &AttentionTiling::cluster),
      op::setting("teams", &AttentionTiling::teams),
      op::setting("query_stages", &AttentionTiling::query_stages),
      op::setting("holds_queries", &AttentionTiling::holds_queries),
      op::setting("takes_turns", &AttentionTiling::takes_turns),
      op::setting("slack", &AttentionTiling::slack),
      op::setting("band_megabytes", &AttentionTiling::band_megabytes),
      op::setting("splits", &AttentionTiling::splits),
      op::setting("blocks_per_sm", &AttentionTiling::blocks_per_sm),
      op::setting("streams", &AttentionTiling::streams));
};

namespace library {

struct Attention {
  static constexpr auto name = "attention";
  static constexpr auto summary =
      "out = softmax(scale * q @ k^T) @ v, for q [B, Hq, Sq, D] and k, v [B, Hkv, Sk, D]";

  template <class As>
  struct Operands {
    BOOST_HANA_DEFINE_STRUCT(Operands, (op::Input<As>, q), (op::Input<As>, k), (op::Input<As>, v),
                             (op::Output<As>, out), (op::Number<As>, scale),
                             (std::optional<op::Output<As>>, log_sum_exp),
                             (std::optional<op::Input<As>>, lengths),
                             (std::optional<op::Input<As>>, page_table),
                             (std::optional<op::Input<As>>, score_data));
  };

  struct Settings {
    bool causal = false;
    std::optional<f32> scale;
    ScoreFunction score;

    static constexpr auto list = op::settings(
        op::setting("causal", &Settings::causal,
                    "The last query sees every key, and each before it one fewer"),
        op::setting("scale", &Settings::scale, "Scales the scores (default: 1 / sqrt(D))"),
        op::opaque(&Settings::score));
  };

  struct Sizes {
    i32 batch = 1;
    i32 heads = 1;
    std::optional<i32> key_heads;
    i32 queries = 0;
    i32 keys = 0;
    i32 head_dim = 0;

    static constexpr auto list = op::settings(
        op::setting("batch", &Sizes::batch, "Sequences"),
        op::setting("hq", &Sizes::heads, "Heads of q"),
        op::setting("hkv", &Sizes::key_heads, "Heads of k and v (default: those of q)"),
        op::setting("sq", &Sizes::queries, "Queries of each sequence").required(),
        op::setting("sk", &Sizes::keys, "Keys of each sequence").required(),
        op::setting("d", &Sizes::head_dim, "The head dimension").required());
  };

  using Problem = AttentionProblem;
  using Config = AttentionTiling;

  static Problem check(Operands<op::Views>& x, const Settings& settings);
  static std::vector<op::FixedOption> options(const Problem& problem);
  static Problem dynamic(Problem problem, op::Range range);
  static TableKey key(const Target& target, const Problem& problem);

  static std::vector<Config> candidates(const Target& target, const Problem& problem);
  static f64 cost(const Target& target, const Problem& problem, const Config& tiling);
  static void kernel(Scope& s, const Problem& problem, const Config& tiling,
                     const Operands<op::Staged>& x);

  static op::Reference reference(const Operands<op::Views>& on_host, const Settings& settings);
  static Operands<op::Views> example(const Sizes& sizes, const op::ExampleTypes& types,
                                     const Settings& settings);
  static void fill(const Operands<op::Views>& on_host, const Settings& settings);
  static void for_tuning(const Operands<op::Views>& x, Settings& settings, TuningOptions& options);
  static std::string formula(const Operands<op::Views>& x, const Settings& settings);
  static f64 work(const Target& target, const Problem& problem);
};

}  // namespace library

/// What one compiled attention serves: the forms of its operands, and the rest that its code fixes.
struct AttentionProblem : library::Attention::Operands<op::Forms> {
  bool causal = false;

  /// Whether the scale can join the exponential's own multiplication: it is in (0, ln 2], and
  /// there is no score function.
  bool defers_scale = true;

  op::UserFunction<ScoreFunction> score;

  /// Of a size class: Sk - Sq is a multiple of this, so the causal diagonal crosses fewer tiles.
  int diagonal_multiple = 1;

  /// Whether the dynamic extents take any value, and not only those of a size class.
  bool any_size = false;

  /// The views may have no memory behind them.
  static AttentionProblem of(const TensorView& q, const TensorView& k, const TensorView& v,
                             const TensorView& out, const AttentionOptions& options = {});

  friend bool operator==(const AttentionProblem&, const AttentionProblem&) = default;
  friend std::strong_ordering operator<=>(const AttentionProblem&,
                                          const AttentionProblem&) = default;
};

}  // namespace cubist
