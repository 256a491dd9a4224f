// The kernels that work element by element, in the order of the output's memory.
module;
#include <span>
#include <vector>

module cubist.kernels.memory:mapping;

import cubist.untyped;
import :job;
import :views;

namespace cubist::memory {

/// The output, and then the inputs, all with the same extents.
struct MapLayout {
  Views views;
  std::vector<bool> turned;  ///< for each input: whether it is read along the last axis but one
};

struct MapOperands {
  FunctionRef<UntypedTile(std::span<const UntypedTile>)> function;
  std::vector<UntypedIn> inputs;
  UntypedOut out;
};

void map_elements(Scope& s, const MapLayout& layout, const MapOperands& operands,
                  const MemoryTiling& tiling);

}  // namespace cubist::memory
