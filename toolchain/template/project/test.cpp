// Runs the kernel on the simulator, and checks its verdict and its results.
#include <cstdio>
#include <vector>

import cubist;
import kernels;

using namespace cubist;

// What `cubist check test.cpp` checks, and what cubist_add_kernels would make a C library of.
void cubist_exports(Exports& exports) {
  exports.add("row_sums", row_sums, any_tensor("x"), any_tensor("sums"));
}

int main() {
  // Small whole numbers add up exactly in any order.
  constexpr int rows = 3;
  constexpr int columns = 1000;
  std::vector<f32> elements;
  std::vector<f32> expected(rows);
  for (int i = 0; i < rows * columns; ++i) {
    elements.push_back(static_cast<f32>(i % 7));
    expected[i / columns] += elements.back();
  }

  const Device device = Device::simulator();
  const Tensor x = device.upload(elements, {rows, columns});
  const Tensor sums = device.allocate(DType::f32, {rows});

  // On a GPU: compile(Device::cuda(), row_sums)(x, sums), with that device's tensors.
  const Verdict verdict = simulate(expand(sm_90a, row_sums), {}, x, sums);
  std::puts(describe(verdict).c_str());
  if (verdict.outcome != Outcome::clean) {
    return 1;
  }

  const bool is_right = device.download<f32>(sums) == expected;
  std::puts(is_right ? "the sums are right" : "the sums are WRONG");
  return is_right ? 0 : 1;
}
