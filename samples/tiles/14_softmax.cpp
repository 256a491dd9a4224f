// Lesson 14: softmax. The kernel is in softmax.cppm.
#include <string>

import cubist;
import cubist.reference.memory;
import samples.lesson;
import samples.softmax;

using namespace cubist;

int main() {
  samples::Lesson lesson{"Lesson 14: softmax"};
  const Tensor x = reference::random_normal(DType::bf16, {lesson.size(5, 512), 200}, 1);
  const Tensor y = samples::softmax(lesson.device, lesson.device.upload(x));
  lesson.expect(reference::compare(lesson.on_host(y), reference::softmax(x)), "rows of 200");
  return lesson.status();
}
