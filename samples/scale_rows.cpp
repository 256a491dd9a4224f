// A kernel with one block for each row, compiled once for matrices of any shape.
#include <cstdio>
#include <string>
#include <vector>

import cubist;

using namespace cubist;

namespace {

void scale_rows(Scope& s, In<f32, 2> x, In<f32> gain, Out<f32, 2> y) {
  s.grid(x.extent(0), 256);
  const auto row = s.block_index();
  for (const auto column : s.range(s.thread_index(), x.extent(1), s.block_size())) {
    y(row, column) = x(row, column) * gain(row);
  }
}

}  // namespace

int main() {
  const Device device = Device::best();
  const Tensor x = device.upload(std::vector<f32>{1, 2, 3, 4, 5, 6}, {2, 3});
  const Tensor gain = device.upload(std::vector<f32>{10, -1});
  const Tensor y = device.allocate(DType::f32, {2, 3});

  const Executable kernel = compile(device, scale_rows);
  kernel(x, gain, y);

  const bool right = device.download<f32>(y) == std::vector<f32>{10, 20, 30, -4, -5, -6};
  std::printf("%s: %s\n", device.name().c_str(), right ? "right" : "wrong");
  return right ? 0 : 1;
}
