// Kernels with their derivatives, for test_autograd.py.
#include <optional>

import cubist;

using namespace cubist;

namespace {

template <class Body>
void for_each_element(Scope& s, const Size& count, const Body& body) {
  s.grid(ceil_div(count, 64), 64);
  const auto i = s.global_index();
  s.if_(i < count, [&] { body(i); });
}

}  // namespace

void cube(Scope& s, In<f32> x, Out<f32> y, Value<f32> factor) {
  for_each_element(s, y.extent(0), [&](const auto& i) { y(i) = factor * x(i) * x(i) * x(i); });
}

void cube_backward(Scope& s, In<f32> x, In<f32> grad_y, Out<f32> grad_x, Value<f32> factor) {
  for_each_element(s, x.extent(0),
                   [&](const auto& i) { grad_x(i) = 3 * factor * x(i) * x(i) * grad_y(i); });
}

/// Only its defaults give what `cube_backward` is the derivative of.
void weighted_cube(Scope& s, In<f32> x, std::optional<In<f32>> weight, Out<f32> y,
                   Value<f32> factor, f32 gain = 1) {
  for_each_element(s, y.extent(0), [&](const auto& i) {
    const auto cubed = gain * factor * x(i) * x(i) * x(i);
    if (weight) {
      y(i) = cubed * (*weight)(i);
    } else {
      y(i) = cubed;
    }
  });
}

void square(Scope& s, InOut<f32> x) {
  for_each_element(s, x.extent(0), [&](const auto& i) { x(i) = x(i) * x(i); });
}

void square_backward(Scope& s, In<f32> x, InOut<f32> grad_x) {
  for_each_element(s, x.extent(0), [&](const auto& i) { grad_x(i) = 2 * x(i) * grad_x(i); });
}

/// `sum` stands for a statistic that only the backward uses.
void product(Scope& s, In<f32> a, In<f32> b, Out<f32> y, Out<f32> sum) {
  for_each_element(s, y.extent(0), [&](const auto& i) {
    y(i) = a(i) * b(i);
    sum(i) = a(i) + b(i);
  });
}

/// It leaves out the gradient of `b`.
void product_backward(Scope& s, In<f32> a, In<f32> sum, In<f32> grad_y, Out<f32> grad_a) {
  for_each_element(s, a.extent(0), [&](const auto& i) { grad_a(i) = (sum(i) - a(i)) * grad_y(i); });
}
