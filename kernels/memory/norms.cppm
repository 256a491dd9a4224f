// The arithmetic of softmax and the norms. Each needs one exchange between a row's threads.
module;
#include <functional>
#include <optional>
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
  Value<f32> eps = 0;

  /// The norms multiply elements by this first, so that no square overflows or vanishes.
  std::optional<Value<f32>> unit;
};

struct Norm {
  const char* name;
  f64 padding;
  std::vector<f32> of_nothing;  ///< the summary of no elements
  std::function<State(const Share& share)> summarise;
  Combine merge;
  std::function<Floats(const Share& share, const State& row, f32 length)> finish;

  /// For each word of a summary, the power of the share's unit that it is in. Empty if the norm
  /// needs no unit for its type.
  std::vector<int> degrees;
};

Norm softmax_norm();
Norm layer_norm(DType elements);
Norm rms_norm(DType elements);

/// The greatest magnitude in a share.
Value<f32> magnitude_of(const Share& share);

/// A power of two that brings the greater of `magnitude` and the root of `eps` near 1.
Value<f32> unit_for(const Value<f32>& magnitude, const Value<f32>& eps);

/// For threads that cannot agree on a unit beforehand: each summary carries its own.
Norm with_own_units(const Norm& norm);

}  // namespace cubist::memory
