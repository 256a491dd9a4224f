// Runs small kernels over several seeds. Each has a 64 x 64 input `x`, whose elements count up from
// 0, and a 64 x 64 `y` that starts as zeros.
module;
#include <functional>
#include <optional>
#include <source_location>
#include <string>
#include <vector>

export module cubist.testing.sim;

export import cubist;

export namespace cubist::testing {

constexpr int side = 64;

using X = const In<i32, 2>&;
using Y = const InOut<i32, 2>&;
using Kernel = std::function<void(Scope&, X, Y)>;

/// A faulty kernel, or its mended twin.
using Twins = std::function<void(Scope&, X, Y, bool mended)>;

struct Run {
  Verdict verdict;
  std::vector<i32> y;

  [[nodiscard]] i32 at(int row, int column) const { return y[row * side + column]; }
};

Run run_once(const Kernel& kernel, const SimulatorOptions& options = {});

/// Requires a clean verdict, and the same result, from every seed.
Run run_clean(const Kernel& kernel, SimulatorOptions options = {});

struct Expected {
  Hazard hazard = Hazard::deadlock;
  std::string buffer;
  std::vector<std::string> operations;  ///< of the sites, in any order; unchecked if empty
  std::optional<Hazard> reversed;       ///< the hazard if the two come in the other order
};

/// Requires the expected report from every seed, and gives the last.
Report run_faulty(const Kernel& kernel, const Expected& expected, SimulatorOptions options = {});

struct Pair {
  Report report;
  Run mended;
};

Pair run_twins(const Twins& twins, const Expected& expected, const SimulatorOptions& options = {});

inline int next_line(std::source_location here = std::source_location::current()) {
  return static_cast<int>(here.line()) + 1;
}

}  // namespace cubist::testing
