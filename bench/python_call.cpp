// The kernel that python_call.py loads.
import cubist;

using namespace cubist;

void add(Scope& s, In<f32> x, In<f32> y, Out<f32> sum) {
  s.grid(ceil_div(sum.extent(0), 256), 256);
  const auto i = s.global_index();
  s.if_(i < sum.extent(0), [&] { sum(i) = x(i) + y(i); });
}
