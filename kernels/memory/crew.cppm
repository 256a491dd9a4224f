// How threads and blocks put their partial results together.
module;
#include <functional>
#include <span>
#include <vector>

module cubist.kernels.memory:crew;

import cubist.untyped;

namespace cubist::memory {

/// A partial result, as the words that shuffles and memory carry.
struct State {
  std::vector<Value<u32>> words;
  static constexpr auto fields = field_list(&State::words);

  /// The bits of elements of 4 or 8 bytes.
  static State of(const UntypedLine& line);
  [[nodiscard]] UntypedLine as(DType dtype) const;

  static State joined(std::span<const State> parts);
  [[nodiscard]] std::vector<State> split(int parts) const;
  [[nodiscard]] int size() const { return static_cast<int>(words.size()); }
};

/// The earlier state comes first.
using Combine = std::function<State(const State&, const State&)>;

/// For states that are each `parts` states joined.
Combine side_by_side(const Combine& combine, int parts);

/// In order, by pairs, which keeps a sum's error low.
State combine_all(std::span<const State> states, const Combine& combine);

/// A block holds crews, each of which works on one strip of a tensor. All are powers of two.
struct CrewShape {
  int threads = 256;   ///< in a block
  int members = 32;    ///< the threads of a block that are in one crew
  int interleave = 1;  ///< crews that take neighbouring lanes in turn, at most 32
  int cluster = 1;     ///< the blocks that a crew spans

  [[nodiscard]] int crews() const { return threads / members; }
  [[nodiscard]] int size() const { return members * cluster; }
};

/// This thread's crew. A whole block calls `reduce` and `scan`, outside loops.
class Crew {
 public:
  Crew(Scope& s, const CrewShape& shape);

  /// The crew's place in its block, and this thread's in the crew.
  [[nodiscard]] const Value<i32>& index() const { return index_; }
  [[nodiscard]] const Value<i32>& member() const { return member_; }

  /// Gives every member the total. Across a cluster, it can be called once.
  [[nodiscard]] State reduce(const State& own, const Combine& combine) const;

  struct Scanned {
    State before;  ///< of the members before this one
    State total;
  };

  /// Within a block. `combine` need not be commutative.
  [[nodiscard]] Scanned scan(const State& own, const State& identity, const Combine& combine) const;

 private:
  [[nodiscard]] State butterfly(State total, int members, const Combine& combine) const;

  Scope* s_;
  CrewShape shape_;
  int lanes_;  ///< the members in one warp
  int warps_;  ///< of a block, that hold members
  Value<i32> index_;
  Value<i32> local_;  ///< the member's number within its block
  Value<i32> member_;
};

/// Slots in global memory, each written once, through which a block hears from those before it.
/// Blocks start in order, so a wait for an earlier block's post ends.
class Mailbox {
 public:
  /// If `orders`, what a thread did before a post comes before what follows a wait for it.
  Mailbox(Scope& s, i64 slots, int words, bool orders = false);

  void post(const Value<i64>& slot, const State& state) const;
  [[nodiscard]] State wait(const Value<i64>& slot) const;

 private:
  Scope* s_;
  InOut<u64, 2> cells_;  ///< a word, and above it a flag, so that one access carries both
  int words_;
  bool orders_;
};

}  // namespace cubist::memory
