// Lesson 15: layer norm. The kernel is in layer_norm.cppm, and this program checks it.
#include <cmath>
#include <string>
#include <tuple>
#include <vector>

import cubist;
import cubist.reference.memory;
import samples.layer_norm;
import samples.lesson;

using namespace cubist;

int main() {
  samples::Lesson lesson{"Lesson 15: layer norm"};
  const Device& device = lesson.device;
  const int rows = lesson.size(7, 1001);
  for (const int width : {77, 768, 5000}) {
    const Tensor x = reference::random_normal(DType::bf16, {rows, width}, 1);
    const Tensor weight = reference::random_normal(DType::bf16, {width}, 2);
    const Tensor bias = reference::random_normal(DType::bf16, {width}, 3);
    const auto [y, means, rstds] = samples::layer_norm(
        device, device.upload(x), device.upload(weight), device.upload(bias), 1e-5F);

    const reference::Exact exact = reference::layer_norm(x, {.weight = weight, .bias = bias});
    lesson.expect(reference::compare(lesson.on_host(y), exact), "y " + y.describe());

    std::vector<f64> exact_means;
    std::vector<f64> exact_rstds;
    for (int row = 0; row < rows; ++row) {
      f64 mean = 0;
      f64 square = 0;
      for (const f64 value : reference::values_of(x.select(0, row))) {
        mean += value / width;
        square += value * value / width;
      }
      exact_means.push_back(mean);
      exact_rstds.push_back(1 / std::sqrt(square - mean * mean + 1e-5));
    }
    lesson.expect(means, exact_means, {.absolute = 1e-6}, "means");
    lesson.expect(rstds, exact_rstds, {.relative = 1e-6}, "rstds");
  }
  return lesson.status();
}
