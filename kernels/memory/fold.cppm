// The operators of reductions and scans.
module;
#include <functional>
#include <optional>
#include <span>
#include <variant>
#include <vector>

module cubist.kernels.memory:fold;

import cubist.untyped;
import :functions;
import :job;
import :partials;

namespace cubist::memory {

/// A partial result is a value, and perhaps its position or a second sum.
struct Fold {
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

  bool commutes = true;  ///< a user's operator need not, in a scan
  std::optional<DType> position_type;
  std::optional<f64> padding;  ///< an element that changes no reduction, if its type has one
  std::vector<i64> settings;   ///< with the tensors' forms, they decide the kernel

  /// For `MemoryJob::following`, with a user's operator.
  MemoryJob::Expand sample;

  /// For rows of `length` elements, from `x` to `out`, whose types it checks.
  static Fold of(const char* call, const AnyOperator& op, const TensorView& x,
                 const TensorView& out, i64 length);

  [[nodiscard]] Partial identity(int rows = 1, int columns = 1) const;

  /// The partial result of each element. Those of padding count for nothing in a reduction, and if
  /// the load is `masked` they are the identity.
  [[nodiscard]] Partial load(const RowWindow& window, const UntypedTensor& x, bool masked) const;

  /// A result that the output's type cannot hold is a fault.
  void store(const RowWindow& window, const UntypedTensor& out, const Partial& totals) const;
};

}  // namespace cubist::memory
