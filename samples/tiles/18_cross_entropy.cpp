// Lesson 18: cross-entropy. The kernel is in cross_entropy.cppm, and this program checks it.
#include <cmath>
#include <iterator>
#include <string>
#include <vector>

import cubist;
import samples.cross_entropy;
import samples.lesson;

using namespace cubist;

int main() {
  samples::Lesson lesson{"Lesson 18: cross-entropy"};
  const i64 ignore_index = -100;
  for (const int vocabulary : {1001, 40'008}) {
    const std::vector<i64> targets{0, ignore_index, vocabulary - 1, vocabulary / 2};
    const Tensor host = reference::random_normal(DType::bf16, {4, vocabulary}, 1);
    const Tensor logits = lesson.device.upload(host);
    const Tensor losses =
        samples::cross_entropy(lesson.device, logits, lesson.device.upload(targets), ignore_index);

    std::vector<f64> exact_losses;
    std::vector<f64> gradient;
    for (const i64 target : targets) {
      const std::vector<f64> row = reference::values_of(host.select(0, std::ssize(exact_losses)));
      f64 total = 0;
      for (const f64 logit : row) {
        total += std::exp(logit);
      }
      const bool counts = target != ignore_index;
      exact_losses.push_back(counts ? std::log(total) - row[target] : 0);
      for (int i = 0; i < vocabulary; ++i) {
        gradient.push_back(counts ? std::exp(row[i]) / total - (i == target ? 1 : 0) : 0);
      }
    }
    lesson.expect(losses, exact_losses, {.relative = 1e-6}, "losses");
    lesson.expect(logits, gradient, {.relative = 1e-5}, "gradient");
  }
  return lesson.status();
}
