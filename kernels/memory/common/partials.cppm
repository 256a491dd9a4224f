// Partial results of rows, and the status array through which blocks exchange them.
module;
#include <span>
#include <vector>

module cubist.kernels.memory:partials;

import cubist.untyped;

namespace cubist::memory {

/// Tiles of one shape, whose elements have 4 or 8 bytes.
struct Partial {
  std::vector<UntypedTile> parts;
  static constexpr auto fields = field_list(&Partial::parts);

  template <Scalar T = f32>
  [[nodiscard]] RegisterTile<T> get(int part) const {
    return parts[part].as<T>();
  }

  [[nodiscard]] std::vector<RegisterTile<u32>> words() const;

  /// Of the same types as this one.
  [[nodiscard]] Partial from_words(std::span<const RegisterTile<u32>> words) const;
};

/// In order, by pairs, which keeps a sum's error low.
template <class X, class Combine>
X by_pairs(std::span<const X> all, const Combine& combine) {
  if (all.size() == 1) {
    return all.front();
  }
  const X first = by_pairs(all.first(all.size() / 2), combine);
  return combine(first, by_pairs(all.subspan(all.size() / 2), combine));
}

/// The status array of a look-back: slots that are each published once, with a flag beside each
/// word. Blocks start in order, so a wait for an earlier block ends.
class StatusArray {
 public:
  /// `identity` gives the types. If `orders`, what a thread did before it published comes before
  /// what follows a wait for that.
  StatusArray(Scope& s, const Size& slots, const Partial& identity, bool orders = false);

  /// A column of partials, to the slots from `first`.
  void publish(const Value<i64>& first, const Partial& partials) const;

  /// Gives the identity for a negative slot.
  [[nodiscard]] Partial wait(const RegisterTile<i64>& slots) const;

 private:
  [[nodiscard]] Ordering ordering(int word, MemoryOrder order) const {
    return {.order = orders_ && word == 0 ? order : MemoryOrder::relaxed};
  }

  Partial identity_;
  int words_;
  InOut<u64, 2> cells_;
  bool orders_;
};

}  // namespace cubist::memory
