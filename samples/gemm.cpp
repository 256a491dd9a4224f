// Runs the short GEMM of gemm_kernel.cppm on the best device there is, and checks it.
#include <cstdio>
#include <string>

import cubist;
import cubist.reference;
import samples.gemm;

using namespace cubist;

int main() {
  const Device device = Device::best();
  const Tensor host_a = reference::random_normal(DType::bf16, {520, 328}, 1);
  const Tensor host_weight = reference::random_normal(DType::bf16, {776, 328}, 2);
  const Tensor a = device.upload(host_a);
  const Tensor weight = device.upload(host_weight);
  const Tensor d = device.allocate(DType::bf16, {520, 776});

  // Tensors as specs: the kernel is specialised for exactly their shapes and strides.
  const Executable gemm = compile(device, samples::gemm, a, weight.transposed(), d);
  gemm(a, weight.transposed(), d);

  const Tensor result = Device::simulator().allocate(d.dtype(), d.extents());
  device.download(d, result);
  const auto check = reference::check_matmul(host_a, host_weight.transposed(), result, {});
  std::printf("%s: %s\n", device.name().c_str(), check.describe().c_str());
  return check.passed() ? 0 : 1;
}
