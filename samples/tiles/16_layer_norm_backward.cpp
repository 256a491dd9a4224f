// Lesson 16: layer norm's gradients. The kernel is in layer_norm_backward.cppm, and this program
// checks it.
#include <cmath>
#include <string>
#include <tuple>
#include <vector>

import cubist;
import samples.layer_norm_backward;
import samples.lesson;

using namespace cubist;

namespace {

struct Exact {
  std::vector<f32> means;
  std::vector<f32> rstds;
  std::vector<f64> dx;
  std::vector<f64> dweight;
  std::vector<f64> dbias;
};

Exact exact_gradients(const Tensor& all_dy, const Tensor& all_x, const std::vector<f64>& weight) {
  const auto width = static_cast<int>(weight.size());
  Exact exact{.dweight = std::vector(width, 0.0), .dbias = std::vector(width, 0.0)};
  for (i64 row = 0; row < all_x.extent(0); ++row) {
    const std::vector<f64> x = reference::values_of(all_x.select(0, row));
    const std::vector<f64> dy = reference::values_of(all_dy.select(0, row));
    const auto mean_of = [&](const auto& term) {
      f64 sum = 0;
      for (int i = 0; i < width; ++i) {
        sum += term(i);
      }
      return sum / width;
    };
    const f64 mean = mean_of([&](int i) { return x[i]; });
    const f64 rstd = 1 / std::sqrt(mean_of([&](int i) { return std::pow(x[i] - mean, 2); }) + 1e-5);
    const auto n = [&](int i) { return (x[i] - mean) * rstd; };
    const auto g = [&](int i) { return dy[i] * weight[i]; };
    const f64 slope = mean_of([&](int i) { return g(i) * n(i); });
    const f64 shift = mean_of(g);
    for (int i = 0; i < width; ++i) {
      exact.dx.push_back((g(i) - n(i) * slope - shift) * rstd);
      exact.dweight[i] += dy[i] * n(i);
      exact.dbias[i] += dy[i];
    }
    exact.means.push_back(static_cast<f32>(mean));
    exact.rstds.push_back(static_cast<f32>(rstd));
  }
  return exact;
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 16: layer norm's gradients"};
  const Device& device = lesson.device;
  for (const int width : {77, 2056}) {
    const int rows = lesson.size(width < 1024 ? 151 : 27, 3001);
    const Tensor dy = reference::random_normal(DType::bf16, {rows, width}, 1);
    const Tensor x = reference::random_normal(DType::bf16, {rows, width}, 2);
    const Tensor weight = reference::random_normal(DType::bf16, {width}, 3);
    const Exact exact = exact_gradients(dy, x, reference::values_of(weight));
    const auto [dx, dweight, dbias] = samples::layer_norm_backward(
        device, device.upload(dy), device.upload(x), device.upload(weight),
        device.upload(exact.means), device.upload(exact.rstds));
    lesson.expect(dx, exact.dx, {.absolute = 1e-5}, "dx");
    lesson.expect(dweight, exact.dweight, {.absolute = 1e-7 * rows}, "dweight");
    lesson.expect(dbias, exact.dbias, {.absolute = 1e-7 * rows}, "dbias");
  }
  return lesson.status();
}
