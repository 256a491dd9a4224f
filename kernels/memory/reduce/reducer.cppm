// The operators of reductions and scans, as kernels apply them.
module;
#include <functional>
#include <optional>
#include <span>
#include <vector>

module cubist.kernels.memory:reducer;

import cubist.untyped;
import :partials;
import :reduce;

namespace cubist::memory {

/// A partial result is a value, and perhaps its position or a second sum.
struct Reducer {
  DType value_type;
  std::function<std::vector<UntypedLine>()> identity_parts;
  std::function<Partial(const Partial& earlier, const Partial& later)> combine;
  std::function<UntypedTile(const Partial&)> result;

  /// The partial result of each element, if it is more than the element itself.
  std::function<Partial(const UntypedTile& values, const RowWindow&)> enter;

  /// Combines many, if it can in fewer steps than by pairs.
  std::function<Partial(std::span<const Partial>)> combine_many;

  /// Whether the output's type holds a result, unless it holds them all.
  std::function<RegisterTile<bool>(const Partial&)> fits;

  bool commutes = true;        ///< a user's operator need not, in a scan
  std::optional<f64> padding;  ///< an element that changes no reduction, if its type has one

  /// For rows of that length, which is below 2^30 if it is dynamic.
  static Reducer of(const library::ReduceProblem& problem, const Size& length);

  [[nodiscard]] Partial identity(int rows = 1, int columns = 1) const;

  /// The partial result of each element. Those of padding count for nothing in a reduction, and if
  /// the load is `masked` they are the identity.
  [[nodiscard]] Partial load(const RowWindow& window, const UntypedTensor& x, bool masked) const;

  /// A result that the output's type cannot hold is a fault.
  void store(const RowWindow& window, const UntypedTensor& out, const Partial& totals) const;
};

/// Whether a call leaves the length of its axis to the launch.
bool has_varying_length(const library::ReduceProblem& problem);

/// The typical value of such a length, where the kernel is made for one `tile`. Beside rows that
/// vary, it may be as short as a few experts in a large tensor, so each doubling has a class.
i64 typical_short_length(const library::ReduceProblem& problem, int tile);

}  // namespace cubist::memory
