// The warm path of a dispatched call. Each thread remembers what its recent calls launched, under
// all that the choice depended on, and so takes no lock and repeats no reasoning.
module;
#include <array>
#include <cstddef>
#include <span>
#include <unordered_map>
#include <vector>

export module cubist.dispatch.calls;

import cubist.runtime;

export namespace cubist::detail {

/// Never the same number twice.
u64 new_call_owner();

using Words = std::span<const i64>;

struct SameWords {
  using is_transparent = void;
  bool operator()(Words a, Words b) const noexcept;
};

struct HashOfWords {
  using is_transparent = void;
  std::size_t operator()(Words words) const noexcept;
};

/// What one thread remembers of its calls, by their forms' words.
template <class T>
using ByForm = std::unordered_map<std::vector<i64>, T, HashOfWords, SameWords>;

/// The most that one thread remembers.
constexpr std::size_t most_forms = 4096;

/// All about a call but its addresses.
class CallForm {
 public:
  /// `generation` is that of the tables, read before anything is picked.
  CallForm(u64 owner, const Device& device, u64 generation);

  // NOLINTNEXTLINE(readability-redundant-inline-specifier): a module's members are not inline.
  inline void note(i64 setting) {
    if (word_count_ < words_.size()) {
      words_[word_count_] = setting;
    }
    ++word_count_;
  }

  /// Whether all that was noted fits, so that `words` tells this call from every other.
  [[nodiscard]] bool is_whole() const { return word_count_ <= words_.size(); }
  [[nodiscard]] Words words() const { return Words(words_).first(word_count_); }

  /// Its type, extents, strides and alignment up to 16 bytes.
  void note(const TensorView& view);

 private:
  // In place, since allocating would cost a warm call more than all the rest.
  std::array<i64, 192> words_;
  std::size_t word_count_ = 0;
};

}  // namespace cubist::detail
