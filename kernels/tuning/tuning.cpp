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

TableEntry tune_conv2d(const Device& device, const TensorView& x, const TensorView& weight,
                       const TensorView& out, const Conv2dOptions& options,
                       const TuningOptions& tuning) {
  return conv2d_call(x, weight, out, options).tune(device, tuning, {.stream = options.stream});
}

TableEntry tune_attention(const Device& device, const TensorView& q, const TensorView& k,
                          const TensorView& v, const TensorView& out,
                          const AttentionOptions& options, const TuningOptions& tuning) {
  return attention_call(q, k, v, out, options).tune(device, tuning, {.stream = options.stream});
}

}  // namespace cubist
