// Lesson 11: attention, for a Triton user. The kernel and the lesson are in attention.cppm.
#include <string>
#include <vector>

import cubist;
import cubist.reference.attention;
import samples.attention;
import samples.lesson;

using namespace cubist;

namespace {

void check(samples::Lesson& lesson, int head_size, bool causal) {
  const Extents extents{1, lesson.size(2, 8), lesson.size(300, 3000), head_size};
  const Tensor q = reference::random_normal(DType::bf16, extents, 1);
  const Tensor k = reference::random_normal(DType::bf16, extents, 2);
  const Tensor v = reference::random_normal(DType::bf16, extents, 3);

  const Extents heads{extents[1], extents[2], head_size};
  const auto upload = [&](const Tensor& x) { return lesson.device.upload(x.reshaped(heads)); };
  const Tensor out = samples::attention(lesson.device, upload(q), upload(k), upload(v), causal);

  const Tensor result = lesson.on_host(out);
  lesson.expect(reference::check_attention({.q = q, .k = k, .v = v, .causal = causal},
                                           result.reshaped(extents)),
                (causal ? "causal, heads of " : "heads of ") + std::to_string(head_size));
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 11: attention", sm_90a};
  for (const int head_size : {64, 128}) {
    check(lesson, head_size, true);
    check(lesson, head_size, false);
  }
  return lesson.status();
}
