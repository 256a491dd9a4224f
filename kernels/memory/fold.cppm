module;
#include <functional>
#include <optional>
#include <span>
#include <variant>
#include <vector>

module cubist.kernels.memory:fold;

import cubist.untyped;
import :crew;
import :functions;
import :job;
import :strip;

namespace cubist::memory {

using Precedes = std::function<Value<bool>(const UntypedLine&, const UntypedLine&)>;

/// An operator, as reductions and scans apply it. A state is a value, and perhaps its position.
struct Fold {
  DType value_type;
  std::optional<DType> position_type;
  std::function<State()> identity;
  Combine combine;
  std::function<UntypedLine(const State&)> result;
  Precedes precedes;          ///< only with positions
  Combine combine_values;     ///< the same, on values without them
  std::vector<i64> settings;  ///< with the tensors' forms, they decide the kernel

  /// The state of an element, if it is more than the element itself.
  std::function<State(const UntypedLine&)> enter;

  /// Whether the output's type holds a state's result, unless it holds them all.
  std::function<Value<bool>(const State&)> fits;

  /// For `MemoryJob::following`, with a user's operator.
  MemoryJob::Expand sample;

  /// For strips of `length` elements, from `x` to `out`, whose types it checks.
  static Fold of(const char* call, const AnyOperator& op, const TensorView& x,
                 const TensorView& out, i64 length);

  /// A state for each element of a vector; the identity for those out of range.
  [[nodiscard]] std::vector<State> lift(const Strip& strip, const Value<i64>& vector,
                                        const UntypedLine& line) const;

  /// Those states combined, for a vector that lies along a row.
  [[nodiscard]] State total(const Strip& strip, const Value<i64>& vector,
                            const UntypedLine& line) const;

  /// Where they are `stored`, a result that the output's type cannot hold is a fault.
  [[nodiscard]] UntypedLine results(std::span<const State> states,
                                    FunctionRef<Value<bool>(int)> stored) const;

  /// The identity of `rows` states side by side.
  [[nodiscard]] State identities(int rows) const {
    return State::joined(std::vector(rows, identity()));
  }
};

}  // namespace cubist::memory
