// Lesson 20: a router for experts. The kernel is in router.cppm, and this program checks it.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

import cubist;
import samples.lesson;
import samples.router;

using namespace cubist;

int main() {
  samples::Lesson lesson{"Lesson 20: a router for experts"};
  const int tokens = lesson.size(37, 10'001);
  for (const auto& [experts, k] : {std::pair{60, 6}, std::pair{256, 8}}) {
    // Few distinct logits make many ties.
    const Tensor logits = reference::random_integers(DType::bf16, {tokens, experts}, 1, 20);
    const auto [weights, chosen] = samples::router(lesson.device, lesson.device.upload(logits), k);

    std::vector<f64> exact_weights;
    std::vector<f64> exact_chosen;
    for (int token = 0; token < tokens; ++token) {
      const std::vector<f64> row = reference::values_of(logits.select(0, token));
      std::vector<int> order(experts);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, [&](int a, int b) { return row[a] > row[b]; });
      order.resize(k);
      f64 total = 0;
      for (const int expert : order) {
        total += std::exp(row[expert]);
      }
      for (const int expert : order) {
        exact_weights.push_back(std::exp(row[expert]) / total);
        exact_chosen.push_back(expert);
      }
    }
    lesson.expect(chosen, exact_chosen, {}, "experts");
    lesson.expect(weights, exact_weights, {.relative = 1e-5}, "weights");
  }
  return lesson.status();
}
