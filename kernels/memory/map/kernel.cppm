// The kernels that work element by element, in the order of the output's memory.
module;
#include <span>
#include <vector>

module cubist.kernels.memory:map_kernel;

import cubist.operation;
import :tiling;

namespace cubist::memory {

/// Of a map's output, and then of its inputs, all with the same extents.
using MapForms = std::vector<TensorForm>;

struct MapOperands {
  FunctionRef<UntypedLine(std::span<const UntypedLine>)> function;
  std::vector<UntypedTensor> inputs;
  UntypedTensor out;
};

/// Whether an input's elements lie closer along the last axis but one than along the last.
bool is_transposed(const TensorForm& input);

std::vector<MemoryTiling> map_tilings(const Target& target, const MapForms& forms);

void map_elements(Scope& s, const MapForms& forms, const MapOperands& operands,
                  const MemoryTiling& tiling);

/// The library's GELU, for a result of that type.
Value<f32> gelu_for(DType result, const Value<f32>& x);

}  // namespace cubist::memory
