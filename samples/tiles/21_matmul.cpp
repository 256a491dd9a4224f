// Lesson 21: a matmul, for a Triton user. The kernel and the lesson are in matmul.cppm.
#include <string>
#include <vector>

import cubist;
import samples.lesson;
import samples.matmul;

using namespace cubist;

int main() {
  samples::Lesson lesson{"Lesson 21: matmul", sm_90a};
  const int k = lesson.size(328, 2040);
  const Tensor a = reference::random_normal(DType::bf16, {lesson.size(264, 3000), k}, 1);
  const Tensor weight = reference::random_normal(DType::bf16, {lesson.size(264, 5000), k}, 2);

  const Tensor lhs = lesson.device.upload(a);
  const Tensor rhs = lesson.device.upload(weight);
  const Tensor d = samples::matmul(lesson.device, lhs, rhs.transposed());
  lesson.expect(reference::check_matmul(a, weight.transposed(), lesson.on_host(d)), "matmul");
  return lesson.status();
}
