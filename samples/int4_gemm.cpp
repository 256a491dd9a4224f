// Runs the kernel of int4_gemm_kernel.cppm, checks it against f64, and times it on a GPU.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <optional>
#include <string>
#include <vector>

import cubist;
import cubist.reference;
import samples.int4_gemm;
import samples.timing;

using namespace cubist;
using namespace samples::quantised;

namespace {

/// Checks every `stride`th column of `out`.
reference::Comparison check(const TensorView& x, const TensorView& weights,
                            const TensorView& scales, const TensorView& out, int stride) {
  reference::Comparison comparison{DType::bf16, out.size()};
  const std::vector<f64> inputs = reference::values_of(x);
  const i64 depth = x.extent(1);
  for (i64 column = 0; column < out.extent(1); column += stride) {
    const std::vector<f64> row = reference::values_of(weights.select(0, column));
    const std::vector<f64> row_scales = reference::values_of(scales.select(0, column));
    const std::vector<f64> found = reference::values_of(out.select(1, column));
    for (i64 token = 0; token < out.extent(0); ++token) {
      f64 exact = 0;
      f64 magnitude = 0;
      for (i64 k = 0; k < depth; ++k) {
        const f64 term = inputs[(token * depth) + k] * row[k] * row_scales[k / group];
        exact += term;
        magnitude += std::abs(term);
      }
      comparison.add(token, column, found[token], exact, magnitude * 0x1p-20);
    }
  }
  return comparison;
}

bool run(const Device& device) {
  const bool is_small = device.is_simulator();
  const i64 m = is_small ? 21 : 16;
  const i64 n = is_small ? 200 : 28672;
  const i64 k = is_small ? 1024 : 8192;
  const Tensor host_x = reference::random_normal(DType::bf16, {m, k}, 1);
  const Tensor host_scales = reference::random_normal(DType::bf16, {n, k / group}, 2);
  const Tensor weights = reference::random_integers(DType::i8, {n, k}, 3, 8);
  auto* const first = static_cast<i8*>(weights.data());
  std::replace(first, first + weights.size(), i8{8}, i8{0});
  std::vector<u32> words(n * k / 8);
  for (i64 row = 0; row < n; ++row) {
    pack_row(reference::values_of(weights.select(0, row)), &words[row * k / 8]);
  }

  const Tensor x = device.upload(host_x);
  const Tensor scales = device.upload(host_scales);
  const Tensor packed = device.upload(words, {n, k / 8});
  const Tensor out = device.allocate(DType::bf16, {m, n});
  device.fill_bytes(out, 0xff);
  const Executable kernel = compile(device, int4_gemm, x, packed, scales, out);
  kernel(x, packed, scales, out);

  const Tensor result = Device::simulator().allocate(out.dtype(), out.extents());
  device.download(out, result);
  const auto comparison = check(host_x, weights, host_scales, result, is_small ? 1 : 37);
  std::printf("%s, %s: %s\n", device.name().c_str(), name_of(device.target()).c_str(),
              comparison.describe().c_str());
  if (!is_small) {
    // Two layers take turns, so that neither finds its weights in L2.
    const Tensor other = device.upload(words, {n, k / 8});
    const f64 us = samples::microseconds_per_call(device, 32, [&](Stream stream, int call) {
      kernel.launch({.stream = stream}, x, call % 2 == 0 ? packed : other, scales, out);
    });
    const auto bytes = static_cast<f64>(packed.size_bytes() + scales.size_bytes());
    std::printf("%.1f us, %.2f TB/s of weights and scales\n", us, 1e-6 * bytes / us);
  }
  return comparison.passed();
}

}  // namespace

int main() {
  const Device device = Device::best();
  const bool is_right = run(device);
  return is_right && (!device.is_simulator() || run(Device::simulator({}, sm_80))) ? 0 : 1;
}
