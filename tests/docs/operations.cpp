// The examples of the page on operations that no test or lesson holds.
#include <functional>
#include <optional>
#include <vector>

import cubist.dispatch;
import cubist.kernels;
import cubist.operation;

using namespace cubist;

namespace examples {

void warming(const Device& device, const TensorView& x, const TensorView& gain, const TensorView& y,
             const TensorView& weight, const TensorView& out) {
  op::warm(1, 4096,
           [&](i64 tokens) {
             rms_norm(device, x.slice(0, 0, tokens), y.slice(0, 0, tokens), {.weight = gain});
             matmul(device, y.slice(0, 0, tokens), weight.transposed(), out.slice(0, 0, tokens));
           },
           {.progress = print_progress});
}

}  // namespace examples
