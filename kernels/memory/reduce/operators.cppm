// What reductions and scans know of their operators on the host: types, checks and f64 results.
module;
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.memory:operators;

import cubist.operation;
import :functions;
import :reduce;
import :tiling;

namespace cubist::memory {

inline bool gives_positions(Reduction reduction) {
  return reduction == Reduction::argmin || reduction == Reduction::argmax;
}

std::string operator_name(Reduction reduction, const std::optional<Operator>& function);

/// The lowest value of a type of integers or of bool, and the highest.
i64 bottom_of(DType integers);
u64 top_of(DType integers);

/// Whether `out` holds the sum of any `count` of those integers.
bool always_holds(DType out, DType elements, i64 count);

/// Whether positions along an axis of that length fit 32 bits.
bool has_narrow_positions(i64 length);

library::ReduceSettings settings_of(const AnyOperator& op, int axis);

/// That of an output which is left to the check.
DType result_type(const library::ReduceSettings& settings, DType elements);

/// Refuses types in which a result could be wrong without a fault.
void check_operator(const char* call, const library::ReduceSettings& settings, const TensorView& x,
                    const TensorView& out);

/// `x` has the axis last, and `given` is its input as the caller gave it.
library::ReduceProblem problem_of(const library::UnaryOperands<op::Views>& x,
                                  const TensorView& given, const library::ReduceSettings& settings);

/// Gives the reductions of no element, of the first, of the first two, and so on to all.
using ExactScan = std::function<std::vector<op::Exact>(const std::vector<f64>& elements)>;
ExactScan exact_scan(const library::ReduceSettings& settings, DType elements, DType out);

}  // namespace cubist::memory
