// Lesson 17: dropout with a residual. The kernel is in dropout_residual.cppm, and this program
// checks it.
#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

import cubist;
import samples.dropout_residual;
import samples.lesson;

using namespace cubist;

int main() {
  samples::Lesson lesson{"Lesson 17: dropout with a residual"};
  const Device& device = lesson.device;
  const int size = lesson.size(20'001, 1'000'001);
  const f32 p = 0.25F;

  // On ones and zeros, the result shows what a seed drops.
  const Tensor ones = device.upload(std::vector(size, bf16{1}));
  const Tensor zeros = device.upload(std::vector(size, bf16{0}));
  const auto mask_of = [&](u64 seed) {
    const Tensor out = samples::dropout_residual(device, ones, zeros, p, seed);
    return reference::values_of(lesson.on_host(out));
  };
  const std::vector<f64> mask = mask_of(7);
  const f64 share = static_cast<f64>(std::ranges::count(mask, 0.0)) / size;
  lesson.expect(std::abs(share - p) < 4 * std::sqrt(p * (1 - p) / static_cast<f32>(size)),
                "a share of " + std::to_string(share) + " is dropped");
  lesson.expect(mask_of(8) != mask, "another seed drops other elements");

  const Tensor x = reference::random_normal(DType::bf16, {size}, 1);
  const Tensor residual = reference::random_normal(DType::bf16, {size}, 2);
  const std::vector<f64> values = reference::values_of(x);
  std::vector<f64> exact = reference::values_of(residual);
  for (int i = 0; i < size; ++i) {
    exact[i] += mask[i] == 0 ? 0 : values[i] / (1 - p);
  }
  lesson.expect(samples::dropout_residual(device, device.upload(x), device.upload(residual), p, 7),
                exact, {.absolute = 2e-6}, "the same seed drops the same of");
  return lesson.status();
}
