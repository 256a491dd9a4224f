// Reductions over any axis.
module;
#include <compare>
#include <optional>
#include <string>
#include <vector>

export module cubist.kernels.memory:reduce;

import cubist.operation;
import :functions;
import :tiling;

export namespace cubist::library {

/// The `Settings` of a reduction. A `function` takes the place of `reduction`.
struct ReduceSettings {
  Reduction reduction = Reduction::sum;
  int axis = -1;
  std::optional<Operator> function;

  static constexpr auto list = op::settings(
      op::setting("reduction", &ReduceSettings::reduction, "What to compute")
          .among("sum mean min max argmin argmax"),
      op::setting("axis", &ReduceSettings::axis, "The axis of x to reduce").within(-8, 7),
      op::opaque(&ReduceSettings::function));
};

/// The problem of a reduction or a scan. The axis is the last of `x`.
struct ReduceProblem : UnaryOperands<op::Forms> {
  Reduction reduction = Reduction::sum;
  op::UserFunction<Operator> user;

  /// Only the axis that was given as the last is taken to stay the same from call to call. It may
  /// be the last of `x`, unless it is outermost in memory, or the last but one, or merged with
  /// others. A vector has one fixed row.
  bool has_fixed_length = false;
  bool has_fixed_rows = false;

  friend std::strong_ordering operator<=>(const ReduceProblem&, const ReduceProblem&) = default;
  friend bool operator==(const ReduceProblem&, const ReduceProblem&) = default;
};

struct Reduce {
  static constexpr auto name = "reduce";
  static constexpr auto summary = "out = the sum, mean, min, max, argmin or argmax of an axis of x";

  template <class As>
  using Operands = UnaryOperands<As>;
  using Settings = ReduceSettings;
  using Sizes = MatrixSizes;
  using Problem = ReduceProblem;
  using Config = MemoryTiling;

  static Problem check(Operands<op::Views>& x, const Settings& settings);
  static Problem dynamic(Problem problem, op::Range range);
  static std::vector<Config> candidates(const Target& target, const Problem& problem);
  static void kernel(Scope& s, const Problem& problem, const Config& tiling,
                     const Operands<op::Staged>& x);
  static op::Reference reference(const Operands<op::Views>& x, const Settings& settings);
  static Operands<op::Views> example(const Sizes& sizes, const op::ExampleTypes& types,
                                     const Settings& settings);
  static std::vector<op::FixedOption> options(const Problem& problem);
  static std::string formula(const Operands<op::Views>& x, const Settings& settings);
};

/// `Reduce` with its default settings, under the name "sum".
const op::Operation& sum_operation();

}  // namespace cubist::library

export namespace cubist {

/// `out` has the extents of `x` without `axis`, or with 1 there.
void reduce(const Device& device, const AnyOperator& op, const TensorView& x, const TensorView& out,
            int axis = -1, Stream stream = nullptr);
MemoryJob reduce_job(const AnyOperator& op, const TensorView& x, const TensorView& out,
                     int axis = -1);

}  // namespace cubist
