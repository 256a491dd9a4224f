// Lesson 1: a kernel is a C++ function.
//
// This file needs nothing but `import cubist;`, so it is also a start for a program of your own.
#include <cstdio>
#include <string>
#include <vector>

import cubist;

using namespace cubist;

namespace {

// The function runs once, on the host. What it does to staged values, such as `i` and `x(i)`, is
// recorded, and the record becomes the kernel that every thread runs.
void add(Scope& s, In<f32> x, In<f32> y, Out<f32> sum) {
  const Size count = sum.extent(0);

  // The launch belongs to the kernel: every call checks these sizes, and computes this grid.
  s.require((x.extent(0) == count) & (y.extent(0) == count), "x and y must have {} elements",
            count);
  s.grid(ceil_div(count, 256), 256);

  // `i < count` is not known until a thread runs, so C++'s `if` cannot test it, and `s.if_` does.
  // Take the test away, and the bounds check of `x(i)` stops the run and names this line.
  const auto i = s.global_index();
  s.if_(i < count, [&] { sum(i) = x(i) + y(i); });
}

}  // namespace

int main() {
  // A GPU if there is one, else the simulator, which also looks for races.
  const Device device = Device::best();
  std::printf("Lesson 1: vector add\ndevice: %s\n", device.name().c_str());

  constexpr int count = 1000;
  std::vector<f32> xs;
  std::vector<f32> ys;
  std::vector<f32> expected;
  for (int i = 0; i < count; ++i) {
    xs.push_back(static_cast<f32>(i));
    ys.push_back(static_cast<f32>(i * i));
    expected.push_back(xs.back() + ys.back());
  }
  const Tensor x = device.upload(xs);
  const Tensor y = device.upload(ys);
  const Tensor sum = device.allocate(DType::f32, {count});

  const Executable kernel = compile(device, add);
  kernel(x, y, sum);
  const bool is_right = device.download<f32>(sum) == expected;
  std::printf("%s the %d sums\n", is_right ? "ok:    " : "FAILED:", count);

  // Arguments that break a requirement are refused before anything runs.
  try {
    kernel(x.slice(0, 0, 10), y, sum);
    std::puts("FAILED: a short x was accepted");
    return 1;
  } catch (const InputError& error) {
    std::printf("ok:     a short x is refused: %s\n", error.what());
  }
  return is_right ? 0 : 1;
}
