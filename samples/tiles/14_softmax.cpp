// Lesson 14: softmax. The kernel is in softmax.cppm, and this program checks it.
#include <initializer_list>
#include <string>
#include <vector>

import cubist;
import cubist.reference.memory;
import samples.lesson;
import samples.softmax;

using namespace cubist;

int main() {
  samples::Lesson lesson{"Lesson 14: softmax"};
  for (const int width : {77, 1000, 5000}) {
    const Tensor x = reference::random_normal(DType::bf16, {lesson.size(7, 1001), width}, 1);
    const Tensor y = samples::softmax(lesson.device, lesson.device.upload(x));
    lesson.expect(reference::compare(lesson.on_host(y), reference::softmax(x)), y.describe());
  }
  return lesson.status();
}
