module;
#include <optional>

module cubist.kernels.tuning;

import cubist.dispatch;

namespace cubist {

TableEntry tune_matmul(const Device& device, const TensorView& a, const TensorView& b,
                       const TensorView& out, const MatmulOptions& options,
                       const TuningOptions& tuning) {
  return matmul_call(a, b, out, options)
      .tune(device, tuning, {.stream = options.stream, .features = options.features});
}

}  // namespace cubist
