// A kernel for `cubist.load`, and a program for `cubist run` that prints its PTX.
#include <cstdio>

import cubist;

using namespace cubist;

void scale(Scope& s, In<f32> x, Out<f32> y) {
  s.grid(ceil_div(y.extent(0), 256), 256);
  const auto i = s.global_index();
  s.if_(i < y.extent(0), [&] { y(i) = x(i) * 2.0f; });
}

int main() {
  std::puts(compile_to_cubin(expand(sm_90a, scale), {.ptx = true}).ptx.c_str());
}
