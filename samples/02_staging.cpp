// Lesson 2: staging and specialisation.
//
// One function gives many kernels. Whatever is known while it runs, be it an extent or a plain C++
// value, is settled there and then, and leaves no test or arithmetic in the kernel.
#include <cstdio>
#include <string>
#include <vector>

import cubist;
import cubist.inspect;
import samples.lesson;

using namespace cubist;

namespace {

// The function does not say which extents are static. Its caller does.
void scale_rows(Scope& s, In<f32, 2> x, In<f32> gain, Out<f32, 2> y) {
  s.grid(x.extent(0), 256);
  const auto row = s.block_index();
  for (const auto column : s.range(s.thread_index(), x.extent(1), s.block_size())) {
    y(row, column) = x(row, column) * gain(row);
  }
}

// `exponent` is a C++ int, so the loop is C++'s: it runs now, and only its products are recorded.
void power(Scope& s, In<f32, 2> x, int exponent, Out<f32, 2> y) {
  s.grid(x.extent(0), 256);
  const auto row = s.block_index();
  for (const auto column : s.range(s.thread_index(), x.extent(1), s.block_size())) {
    const auto base = x(row, column);
    Value<f32> product = base;
    for (int i = 1; i < exponent; ++i) {
      product = product * base;
    }
    y(row, column) = product;
  }
}

/// Prints a program's kernel as CUDA, without the helpers above it.
std::string show(const char* heading, const Executable& kernel) {
  const std::string source = cuda_source(kernel.program());
  std::string function = source.substr(source.rfind("extern \"C\""));
  std::printf("\n---- %s ----\n%s\n", heading, function.c_str());
  return function;
}

}  // namespace

int main() {
  samples::Lesson lesson{"Lesson 2: staging and specialisation"};
  const Device& device = lesson.device;
  const Tensor x = device.upload(std::vector<f32>{1, 2, 3, 4, 5, 6}, {2, 3});
  const Tensor gain = device.upload(std::vector<f32>{10, -1});
  const std::vector<f32> scaled{10, 20, 30, -4, -5, -6};

  // These specs give only names, so the kernel serves any shape and strides. It takes them as
  // parameters, and checks indices against them.
  const Executable general =
      compile(device, scale_rows, any_tensor("x"), any_tensor("gain"), any_tensor("y"));
  const Tensor y = lesson.output(DType::f32, {2, 3});
  general(x, gain, y);
  lesson.expect(device.download<f32>(y) == scaled, "the general kernel");
  lesson.expect(show("any shape", general).find("check(") != std::string::npos,
                "it checks its indices");

  // These specs are promises. With them, offsets fold to constants and no index can be out of
  // range. `dynamic` in place of a number would leave that one extent open.
  const Executable special = compile(device, scale_rows, shape(2, 3).named("x"),
                                     shape(2).named("gain"), shape(2, 3).named("y"));
  const Tensor z = lesson.output(DType::f32, {2, 3});
  special(x, gain, z);
  lesson.expect(device.download<f32>(z) == scaled, "the special kernel");
  lesson.expect(show("2 x 3", special).find("check(") == std::string::npos,
                "its checks have folded away");

  // Each launch is held to the promises.
  try {
    special(x.slice(0, 0, 1), gain, z);
    lesson.expect(false, "another shape is refused");
  } catch (const InputError& error) {
    lesson.expect(true, std::string("another shape is refused: ") + error.what());
  }

  // A tensor as a spec means "exactly like this one". The 3 is used up here, and is no argument.
  const Executable cube = compile(device, power, x, 3, y);
  cube(x, y);
  show("x cubed", cube);
  lesson.expect(device.download<f32>(y) == std::vector<f32>{1, 8, 27, 64, 125, 216}, "the cubes");
  return lesson.status();
}
