// Runs the kernel of grouped_fp8_kernel.cppm, checks it against f64, and times it on a GPU.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

import cubist;
import cubist.reference;
import samples.grouped_fp8;
import samples.timing;

using namespace cubist;
using namespace samples::grouped;

namespace {

struct Inputs {
  std::vector<i32> sizes;
  Tensor a;
  Tensor a_scales;
  Tensor weights;
  Tensor weight_scales;
};

/// Checks the first and last rows of each group, and every `stride`th between.
reference::Comparison check(const Inputs& x, const TensorView& out, int stride) {
  reference::Comparison comparison{DType::bf16, out.size()};
  const i64 depth = x.a.extent(1);
  for (i64 group = 0, start = 0; group < std::ssize(x.sizes); start += x.sizes[group++]) {
    const std::vector<f64> weights = reference::values_of(x.weights.select(0, group));
    const std::vector<f64> weight_scales = reference::values_of(x.weight_scales.select(0, group));
    for (i64 row = start; row < start + x.sizes[group]; ++row) {
      if ((row - start) % stride != 0 && row + 1 != start + x.sizes[group]) {
        continue;
      }
      const std::vector<f64> a = reference::values_of(x.a.select(0, row));
      const std::vector<f64> scales = reference::values_of(x.a_scales.select(0, row));
      const std::vector<f64> found = reference::values_of(out.select(0, row));
      for (i64 column = 0; column < out.extent(1); ++column) {
        f64 exact = 0;
        f64 magnitude = 0;
        for (i64 k = 0; k < depth; ++k) {
          const f64 term = a[k] * weights[(column * depth) + k] * scales[k / block] *
                           weight_scales[(column / block * std::ssize(scales)) + (k / block)];
          exact += term;
          magnitude += std::abs(term);
        }
        // The tensor cores keep 13 bits of each block's sum.
        comparison.add(row, column, found[column], exact, magnitude * 0x1p-12);
      }
    }
  }
  return comparison;
}

bool run(const Device& device) {
  const bool is_small = device.is_simulator();
  const std::vector<i32> sizes = is_small ? std::vector{0, 200, 0, 1, 77, 0}
                                          : std::vector{3000, 0, 4096, 1, 2500, 777, 0, 6010};
  const i64 groups = std::ssize(sizes);
  const i64 m = std::reduce(sizes.begin(), sizes.end());
  const i64 n = is_small ? 640 : 4096;
  const i64 k = is_small ? 384 : 7168;
  const Inputs host{
      .sizes = sizes,
      .a = reference::random_normal(DType::e4m3, {m, k}, 1),
      .a_scales = reference::random_normal(DType::f32, {m, k / block}, 2),
      .weights = reference::random_normal(DType::e4m3, {groups, n, k}, 3),
      .weight_scales = reference::random_normal(DType::f32, {groups, n / block, k / block}, 4)};

  const Tensor a = device.upload(host.a);
  const Tensor a_scales = device.upload(host.a_scales);
  const Tensor weights = device.upload(host.weights);
  const Tensor weight_scales = device.upload(host.weight_scales);
  const Tensor group_sizes = device.upload(sizes);
  const Tensor out = device.allocate(DType::bf16, {m, n});
  device.fill_bytes(out, 0xff);
  const Executable kernel =
      compile(device, grouped_gemm, a, a_scales, weights, weight_scales, group_sizes, out);
  kernel(a, a_scales, weights, weight_scales, group_sizes, out);

  const Tensor result = Device::simulator().allocate(out.dtype(), out.extents());
  device.download(out, result);
  const reference::Comparison comparison = check(host, result, is_small ? 1 : 1999);
  std::printf("%s, %s: %s\n", device.name().c_str(), name_of(device.target()).c_str(),
              comparison.describe().c_str());
  if (!is_small) {
    const f64 us = samples::microseconds_per_call(device, 4, [&](Stream stream, int /*call*/) {
      kernel.launch({.stream = stream}, a, a_scales, weights, weight_scales, group_sizes, out);
    });
    std::printf("%.1f us, %.0f TFLOP/s\n", us, 2e-6 * static_cast<f64>(m * n * k) / us);
  }
  return comparison.passed();
}

}  // namespace

int main() {
  const Device device = Device::best();
  const bool is_right = run(device);
  return is_right && (!device.is_simulator() || run(Device::simulator({}, sm_80))) ? 0 : 1;
}
