// What the steps of a generated program are written with. Each thread holds one word, and each step
// mixes into it what the thread learns from others.
module;
#include <algorithm>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module concurrent:author;

import cubist.thread;
import :specimen;

namespace concurrent {

/// SplitMix64, so that a seed means the same with any C++ library.
class Random {
 public:
  explicit Random(u64 seed) : state_(seed) {}

  u64 next();
  int below(int bound) { return static_cast<int>(next() % bound); }
  bool chance(int percent) { return below(100) < percent; }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }

 private:
  u64 state_;
};

u32 mix(u32 word, u32 other);
Value<u32> mix(const Value<u32>& word, const Value<u32>& other);

/// The sum of the products of two words' bytes.
u32 dot_of_bytes(u32 a, u32 b);

/// What overwrites data that should no longer be needed.
constexpr u32 rubbish = 0x7A5C7A5C;

/// Where a step is in its own loop.
struct Trip {
  Value<i32> index = 0;
  int count = 1;
};

class Author {
 public:
  Author(Scope& scope, Specimen& specimen, Random& source, const In<u32>& x, const Size& groups,
         const Value<i32>& nothing);

  void note(std::string_view feature);

  /// Offers to weaken the synchronisation here. Gives the way that was chosen, or "" for none.
  std::string_view weakening(std::initializer_list<std::string_view> ways);
  bool weakens(std::string_view way) { return !weakening({way}).empty(); }

  /// Makes weakenings likelier within `body`, in a program that takes any.
  void tempted(FunctionRef<void()> body);

  /// Adds what the step does to the words, for the host.
  void on_host(std::function<void(Words&)> step);

  /// A span is a run of neighbouring threads: a warp, half a block, a block or the group.
  int any_span();

  [[nodiscard]] bool has_shared(int words) const { return words <= shared_words_left_; }
  Pointer<u32> shared(int words);

  /// Zeroed, with a row for each group.
  template <Scalar T = u32>
  InOut<T, 2> global_rows(int words) {
    global_bytes_ += 4 * words;
    note("global memory");
    return s.zeroed_workspace<T>("global_cells", groups_, words);
  }

  Pointer<u32> global(int words) { return global_rows(words).pointer(group_index, 0); }

  /// Two barriers, each for half of the block.
  [[nodiscard]] const NamedBarriers& half_barriers() const { return half_barriers_; }

  /// Whether the block has two more named barriers to give out.
  bool take_barrier_pair() { return barrier_pairs_left_-- > 0; }

  /// A number that the device compilers cannot know.
  [[nodiscard]] Value<i32> unknown(int number) const { return zero_ + number; }

  void absorb(const Value<u32>& value) { word = mix(word, value); }

  /// Makes the word depend on a value, without changing it.
  void keep(const Value<u32>& value) { word = word ^ (value & cast<u32>(zero_)); }

  /// Absorbs the values `times` times. More than once is in a loop of unknown length, which lets
  /// ptxas put off their loads.
  void consume(const std::vector<Value<u32>>& values, int times);

  /// Sometimes holds some warps back, so that others run ahead.
  void dawdle();

  /// Runs `body` once in each thread, sometimes on several paths that split the warp.
  void diverge(FunctionRef<void()> body);

  /// Repeats `attempt` until it gives true. It traps rather than spin for ever.
  void retry(FunctionRef<Value<bool>()> attempt);

  /// Runs `body` `count` times, in a staged loop if more than once.
  void repeat(int count, FunctionRef<void(const Trip&)> body);

  [[nodiscard]] i64 global_bytes() const { return global_bytes_; }

  Scope& s;
  Random& random;
  const Group group;
  const In<u32> input;
  const Value<i32> thread;
  const Value<i32> lane;
  const Value<i32> block;  ///< within the group
  const Value<i32> group_index;
  const Value<i32> member;  ///< this thread's place in the group
  Var<u32> word;

 private:
  Specimen& specimen_;
  Size groups_;
  Value<i32> zero_;
  int weakening_percent_;
  bool is_tempted_ = false;
  int shared_words_left_ = 48 * 1024;
  int barrier_pairs_left_ = 6;
  i64 global_bytes_ = 0;
  NamedBarriers half_barriers_ = s.named_barriers(2, std::max(group.threads / 64, 1) * 32);
};

/// Orders all that the threads of each span did before it ahead of all that they do after, by some
/// means that reaches at least that far, unless it is weakened. Every thread calls it.
void meet(Author& a, int span, const Trip& trip = {});

/// A meeting that has only to keep reads ahead of later writes. Less will often do for that, and
/// how much less is easy to misjudge, so it is weakened more often.
void meet_after_reads(Author& a, int span, const Trip& trip = {});

/// A scope that holds the threads of a span, unless it is weakened.
MemoryScope scope_for(Author& a, int span);

/// A proxy fence for shared memory, unless it is weakened.
void fence_proxies(Author& a);

// The steps.
void exchange_cells(Author& a);
void load_asynchronously(Author& a);
void store_asynchronously(Author& a);
void combine_atomically(Author& a);
void use_warp(Author& a);
void branch_apart(Author& a);
void multiply(Author& a);

}  // namespace concurrent
