// A call's options, the problem that they make, and the programs that serve it.
module;
#include <compare>
#include <functional>
#include <optional>
#include <vector>

export module cubist.kernels.attention:problem;

export import cubist.kernels.common;

export namespace cubist {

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
};

/// What one compiled attention serves. The views may have no memory behind them.
struct AttentionProblem {
  TensorForm q;
  TensorForm k;
  TensorForm v;
  TensorForm out;
  std::optional<TensorForm> log_sum_exp;
  std::optional<TensorForm> lengths;
  std::optional<TensorForm> page_table;
  std::optional<TensorForm> score_data;
  bool causal = false;

  /// Whether the scale can join the exponential's own multiplication: it is in (0, ln 2].
  bool defers_scale = true;

  static AttentionProblem of(const TensorView& q, const TensorView& k, const TensorView& v,
                             const TensorView& out, const AttentionOptions& options = {});
  friend std::strong_ordering operator<=>(const AttentionProblem&,
                                          const AttentionProblem&) = default;
};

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

/// How the work is cut up.
struct AttentionTiling {
  bool decodes = false;  ///< whether it is the kernel for few queries, which splits the keys
  int keys = 128;        ///< of each step
  int stages = 2;
  int cluster = 1;  ///< blocks that share their keys' loads; in decode, that split the keys

  // For prefill.
  int teams = 2;               ///< warpgroups, of 64 queries each
  int query_stages = 1;        ///< tiles of queries in shared memory
  bool holds_queries = false;  ///< in registers
  bool takes_turns = true;     ///< whether the teams use the tensor cores one after another
  int slack = 8;               ///< doublings by which a weight may pass 1 before rescaling
  int band_megabytes = 4;      ///< of the keys and values that a causal kernel keeps in L2

  // For decode.
  int splits = 1;  ///< clusters that split the keys, for a second kernel to merge
  int blocks_per_sm = 1;
  bool streams = false;  ///< whether keys and values are the first to leave L2

  /// The one that `attention` uses.
  static AttentionTiling choose(const Target& target, const AttentionProblem& problem);
};

/// The program that `attention` runs, or the same with a function of your own on the scores.
Program attention_program(const Target& target, const AttentionProblem& problem,
                          const ScoreFunction& score = {},
                          const std::optional<AttentionTiling>& tiling = {});

/// What that program is launched with. One that was made for other options refuses them.
std::vector<KernelArgument> attention_arguments(const TensorView& q, const TensorView& k,
                                                const TensorView& v, const TensorView& out,
                                                const AttentionOptions& options = {});

}  // namespace cubist
