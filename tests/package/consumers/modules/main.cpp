// Runs a GEMM on the best device there is. Its numbers are small, so the result is exact.
#include <cstdio>
#include <string>
#include <vector>

#include "shipped.h"

import cubist;
import samples.gemm;

using namespace cubist;

namespace {

constexpr int m = 136;
constexpr int n = 264;
constexpr int k = 72;

std::vector<bf16> small_numbers(int count, int period) {
  std::vector<bf16> values;
  for (int i = 0; i < count; ++i) {
    values.emplace_back(i % period % 3 - 1.0);
  }
  return values;
}

}  // namespace

int main() {
  const std::vector<bf16> host_a = small_numbers(m * k, 7);
  const std::vector<bf16> host_b = small_numbers(k * n, 11);
  const Device device = Device::best();
  const Tensor a = device.upload(host_a, {m, k});
  const Tensor b = device.upload(host_b, {k, n});
  const Tensor d = device.allocate(DType::bf16, {m, n});
  compile(device, samples::gemm, a, b, d)(a, b, d);

  const std::vector<bf16> result = device.download<bf16>(d);
  int wrong = 0;
  for (int i = 0; i < m * n; ++i) {
    f32 sum = 0;
    for (int step = 0; step < k; ++step) {
      sum += f32{host_a[i / n * k + step]} * f32{host_b[step * n + i % n]};
    }
    wrong += f32{result[i]} == sum ? 0 : 1;
  }
  std::printf("%d of %d elements are wrong\n%s", wrong, m * n, shipped_signature());
  return wrong == 0 ? 0 : 1;
}
