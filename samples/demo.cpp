// Expands the library's GEMM for one shape, runs it on the best device there is, and checks it.
#include <algorithm>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

import cubist.kernels.matmul;
import cubist.reference;

using namespace cubist;

namespace {

f64 median_microseconds(const Device& device, const std::function<void()>& work) {
  constexpr int runs = 51;
  std::vector<f64> times = device.time_each(nullptr, std::vector(runs, work));
  std::ranges::sort(times);
  return times[runs / 2];
}

bool run_demo() {
  const Device device = Device::best(sm_90a);
  std::printf("device: %s\n", device.name().c_str());
  if (device.is_simulator()) {
    std::printf("        (%s)\n", device.fallback_reason().c_str());
  }

  const int size = device.is_simulator() ? 512 : 4096;
  const Tensor host_a = reference::random_normal(DType::bf16, {size, size}, 1);
  const Tensor host_weight = reference::random_normal(DType::bf16, {size, size}, 2);
  const Tensor a = device.upload(host_a);
  const Tensor weight = device.upload(host_weight);
  const Tensor out = device.allocate(DType::bf16, {size, size});
  std::printf("matmul: %d x %d x %d in bf16, by TMA and wgmma\n", size, size, size);

  const auto multiply = [&] { matmul(device, a, weight.transposed(), out); };
  multiply();

  std::vector<bf16> result = device.download<bf16>(out);
  const reference::Comparison comparison = reference::check_matmul(
      host_a, host_weight.transposed(), TensorView{result.data(), DType::bf16, out.extents()});
  std::printf("result: %s\n", comparison.describe().c_str());

  if (device.is_simulator()) {
    std::printf("checks: no race and no deadlock\n");
  } else {
    const f64 microseconds = median_microseconds(device, multiply);
    std::printf("speed:  %.0f TFLOP/s (%.1f us)\n", 2e-6 * size * size * size / microseconds,
                microseconds);
  }
  return comparison.passed();
}

}  // namespace

int main() {
  try {
    return run_demo() ? 0 : 1;
  } catch (const Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
