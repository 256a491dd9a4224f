module;
#include <concepts>
#include <string>
#include <vector>

export module cubist.ir:program;

import cubist.base;
import :kernel;
import :location;
import :plan;

export namespace cubist::ir {

/// What expansion yields: kernels that run in order, and the plan that launches them.
/// Every name in it is the user's text, and need be neither an identifier nor unique.
struct Program {
  std::string name;
  Target target;
  std::vector<Kernel> kernels;
  Plan plan;
  Locations locations;

  /// The options of a library call that are compiled in, a line for each, such as "causal = true".
  /// Arguments that carry options must carry these first, and may then have more.
  std::string fixed_options;
};

// Declares the implicit members here, since GCC 15 cannot merge those that importers declare.
static_assert(std::semiregular<Program>);

}  // namespace cubist::ir
