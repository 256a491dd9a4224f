// Prefix scans over any axis.
module;
#include <compare>
#include <optional>
#include <string>
#include <vector>

export module cubist.kernels.memory:scan;

import cubist.operation;
import :functions;
import :reduce;
import :tiling;

export namespace cubist::library {

struct Scan {
  static constexpr auto name = "scan";
  static constexpr auto summary = "out = the running sum, min, max, argmin or argmax along x";

  template <class As>
  using Operands = UnaryOperands<As>;

  /// A `function` takes the place of `reduction`.
  struct Settings {
    Reduction reduction = Reduction::sum;
    int axis = -1;
    bool exclusive = false;
    std::optional<Operator> function;

    static constexpr auto list = op::settings(
        op::setting("reduction", &Settings::reduction, "What to compute; there is no mean")
            .among("sum mean min max argmin argmax"),
        op::setting("axis", &Settings::axis, "The axis of x to scan").within(-8, 7),
        op::setting("exclusive", &Settings::exclusive, "Leave each element out of its own result"),
        op::opaque(&Settings::function));
  };

  struct Problem : ReduceProblem {
    bool exclusive = false;

    friend std::strong_ordering operator<=>(const Problem&, const Problem&) = default;
    friend bool operator==(const Problem&, const Problem&) = default;
  };
  using Sizes = MatrixSizes;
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

}  // namespace cubist::library

export namespace cubist {

struct ScanOptions {
  int axis = -1;
  bool exclusive = false;  ///< whether each element is left out of its own result
  bool exact = false;      ///< compiles for this very row count; a job takes it in `run`
};

/// Each element of `out`, which may be `x`, is the reduction of `x` up to there. There is no mean.
void scan(const Device& device, const AnyOperator& op, const TensorView& x, const TensorView& out,
          const ScanOptions& options = {}, Stream stream = nullptr);
MemoryJob scan_job(const AnyOperator& op, const TensorView& x, const TensorView& out,
                   const ScanOptions& options = {});

}  // namespace cubist
