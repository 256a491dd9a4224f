// Lesson 19: rotary position embedding. The kernel is in rope.cppm, and this program checks it.
#include <cmath>
#include <string>
#include <vector>

import cubist;
import samples.lesson;
import samples.rope;

using namespace cubist;

int main() {
  samples::Lesson lesson{"Lesson 19: rotary position embedding"};
  const Device& device = lesson.device;
  const int tokens = lesson.size(3, 1001);
  const int q_heads = 14;
  const int k_heads = 2;
  const int heads = q_heads + 2 * k_heads;
  const int size = 80;
  for (const int half : {size / 2, 10}) {
    std::vector<f32> cosines;
    std::vector<f32> sines;
    for (int token = 0; token < tokens; ++token) {
      for (int i = 0; i < half; ++i) {
        const f64 angle = token * std::pow(1e4, -static_cast<f64>(i) / half);
        cosines.push_back(static_cast<f32>(std::cos(angle)));
        sines.push_back(static_cast<f32>(std::sin(angle)));
      }
    }

    // Queries, keys and values lie side by side, and the values must stay as they are.
    const Tensor host = reference::random_normal(DType::bf16, {2, tokens, heads, size}, 1);
    const Tensor qkv = device.upload(host);
    samples::rope(device, qkv.slice(2, 0, q_heads), qkv.slice(2, q_heads, k_heads),
                  device.upload(cosines, {tokens, half}), device.upload(sines, {tokens, half}));

    const std::vector<f64> x = reference::values_of(host);
    std::vector<f64> exact = x;
    for (int i = 0; i < host.size(); ++i) {
      if (i % size < half && i / size % heads < q_heads + k_heads) {
        const int angle = i / (size * heads) % tokens * half + i % size;
        exact[i] = x[i] * cosines[angle] - x[i + half] * sines[angle];
        exact[i + half] = x[i + half] * cosines[angle] + x[i] * sines[angle];
      }
    }
    lesson.expect(qkv, exact, {.absolute = 2e-6}, std::to_string(half) + " pairs turn in");
  }
  return lesson.status();
}
