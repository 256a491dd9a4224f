// The arithmetic of softmax and the norms. Each needs one exchange between a row's threads.
module;
#include <vector>

module cubist.kernels.memory:norms;

import cubist.untyped;
import :crew;

namespace cubist::memory {

using Floats = std::vector<Value<f32>>;

/// What one thread holds of a row.
struct Share {
  Floats values;
  std::vector<Value<bool>> inside;  ///< the others are padding
  bool precise = false;             ///< whether the result keeps all of f32's digits
  bool summarised = true;           ///< whether its summary was made from these very registers
};

struct Norm {
  const char* name;
  f64 padding;
  std::vector<f32> of_nothing;  ///< the summary of no elements
  State (*summarise)(const Share& share);
  State (*merge)(const State& a, const State& b);
  Floats (*finish)(const Share& share, const State& row, f32 length, const Value<f32>& eps);
};

const Norm& softmax_norm();
const Norm& layer_norm();
const Norm& rms_norm();

}  // namespace cubist::memory
