// What attention's host code and kernels know of a problem.
module;
#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.attention:plan;

import cubist.operation;
import :description;

namespace cubist::attend {

using Views = library::Attention::Operands<op::Views>;
using Staged = library::Attention::Operands<op::Staged>;

/// Positions are i32, with room for the padding of tiles and pages.
constexpr i64 most_positions = i64{1} << 30;

/// The queries of one consumer warpgroup in prefill.
constexpr int team_rows = 64;

/// A problem's extents. In a size class, the batch, the queries and the keys are typical ones.
struct Shape {
  int batch;
  int heads;
  int key_heads;
  int queries;
  int keys;  ///< the most that a sequence can have
  int head_dim;

  static Shape of(const AttentionProblem& problem);

  /// The heads of q that share one head of k and v.
  [[nodiscard]] int group() const { return heads / key_heads; }

  /// The head dimension, as the tiles pad it.
  [[nodiscard]] int width() const { return (head_dim + 31) / 32 * 32; }

  /// A prefill block makes at most 256 columns of the output; wider heads take several blocks.
  [[nodiscard]] int slices() const { return (width() + 255) / 256; }
  [[nodiscard]] int slice_width() const { return (width() / 32 + slices() - 1) / slices() * 32; }

  /// A decode block takes this many of the queries of a group's heads.
  [[nodiscard]] int packed_rows() const {
    return static_cast<int>(std::min<i64>(i64{group()} * queries, width() > 128 ? 8 : 16));
  }
};

/// The extents that may be left to each launch.
struct Lengths {
  Size batch;
  Size queries;
  Size keys;  ///< the most that a sequence can have
};

/// All that a kernel is expanded from.
struct Plan {
  const AttentionProblem& problem;
  const AttentionTiling& tiling;
  const Staged& x;
  Shape shape;
  Lengths lengths;
  ScoreFunction score;

  /// `ScorePosition::data`.
  [[nodiscard]] Value<f32> data(const Coordinates<any_rank>& at) const;
};

/// Of a dividend that is not negative. The host prepares a dynamic divisor, since a GPU takes some
/// twenty instructions to divide. One of 0 counts as 1.
FastDivisor::Result divide(const Value<i32>& dividend, const Size& divisor);

/// Whether the problem's first candidate is the decode kernel.
bool wants_decode(const AttentionProblem& problem);

bool loads_by_tma(const Target& target, const AttentionProblem& problem);

/// Gives the problem this function, with the code that it records now.
void set_score_function(AttentionProblem& problem, const ScoreFunction& score);

/// An element of `score_data`. With `any_size`, a dynamic extent may turn out to be 1.
Value<f32> read_score_data(const UntypedTensor& data, const Coordinates<any_rank>& at,
                           bool any_size);

template <class T>
void prefill(Scope& s, const Plan& plan);

template <class T>
void decode(Scope& s, const Plan& plan);

}  // namespace cubist::attend
