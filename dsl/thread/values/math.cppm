// Floating-point functions of values, lines and register tiles. f16 and bf16 compute in f32.
module;
#include <numbers>
#include <vector>

export module cubist.thread:math;

import cubist.ir;
import :bundle;
import :call_site;
import :functions;
import :line;
import :staged;
import :value;

export namespace cubist {

namespace detail {

template <Staged X>
SnapshotOf<X> math(ir::MathFunction function, const X& x, Here here) {
  static_assert(Float<ElementOf<X>>, "this function takes f16, bf16, f32 or f64: use cast<f32>()");
  const CallSite site{here};
  return SnapshotOf<X>{apply(function, x.read().bundle())};
}

template <class X, class Y>
Common<X, Y> math(ir::MathFunction function, const X& x, const Y& y, Here here) {
  using T = Common<X, Y>::Element;
  static_assert(Float<T>, "this function takes f16, bf16, f32 or f64: use cast<f32>()");
  const CallSite site{here};
  const Bundle second = bundle_of<T>(y, {});
  return Common<X, Y>{apply(function, bundle_of<T>(x, {}), &second)};
}

}  // namespace detail

template <Staged X>
auto sqrt(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::sqrt, x, here);
}

template <Staged X>
auto rsqrt(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::rsqrt, x, here);
}

template <Staged X>
auto exp(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::exp, x, here);
}

template <Staged X>
auto exp2(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::exp2, x, here);
}

template <Staged X>
auto expm1(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::expm1, x, here);
}

template <Staged X>
auto log(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::log, x, here);
}

template <Staged X>
auto log2(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::log2, x, here);
}

template <Staged X>
auto log1p(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::log1p, x, here);
}

template <Staged X>
auto sin(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::sin, x, here);
}

template <Staged X>
auto cos(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::cos, x, here);
}

template <Staged X>
auto tan(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::tan, x, here);
}

template <Staged X>
auto asin(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::asin, x, here);
}

template <Staged X>
auto acos(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::acos, x, here);
}

template <Staged X>
auto atan(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::atan, x, here);
}

template <Staged X>
auto sinh(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::sinh, x, here);
}

template <Staged X>
auto cosh(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::cosh, x, here);
}

template <Staged X>
auto tanh(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::tanh, x, here);
}

template <Staged X>
auto asinh(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::asinh, x, here);
}

template <Staged X>
auto acosh(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::acosh, x, here);
}

template <Staged X>
auto atanh(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::atanh, x, here);
}

template <Staged X>
auto erf(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::erf, x, here);
}

template <Staged X>
auto floor(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::floor, x, here);
}

template <Staged X>
auto ceil(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::ceil, x, here);
}

template <Staged X>
auto trunc(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::trunc, x, here);
}

/// Ties go to the even integer.
template <Staged X>
auto round(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::round, x, here);
}

template <class X, class Y>
  requires detail::Operands<X, Y>
auto pow(const X& x, const Y& y, Here here = {}) {
  return detail::math(ir::MathFunction::pow, x, y, here);
}

template <class Y, class X>
  requires detail::Operands<Y, X>
auto atan2(const Y& y, const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::atan2, y, x, here);
}

template <class X, class Y>
  requires detail::Operands<X, Y>
auto hypot(const X& x, const Y& y, Here here = {}) {
  return detail::math(ir::MathFunction::hypot, x, y, here);
}

/// To an integer power, by repeated squaring.
template <Staged X>
SnapshotOf<X> powi(const X& x, int exponent, Here here = {}) {
  const CallSite site{here};
  SnapshotOf<X> square = x.read();
  SnapshotOf<X> power = square;
  power = 1;
  for (int rest = exponent; rest != 0; rest /= 2) {
    if (rest % 2 != 0) {
      power = power * square;
    }
    square = square * square;
  }
  return exponent < 0 ? 1 / power : power;
}

template <Staged X>
auto reciprocal(const X& x, Here here = {}) {
  const CallSite site{here};
  return 1.0 / x;
}

template <Staged X>
auto is_nan(const X& x, Here here = {}) {
  const CallSite site{here};
  const SnapshotOf<X> snapshot = x.read();
  const SnapshotOf<X>& itself = snapshot;
  return snapshot != itself;
}

template <Staged X>
auto is_inf(const X& x, Here here = {}) {
  const CallSite site{here};
  return abs(x) == infinity;
}

template <Float T, int N>
Value<T> magnitude(const Line<T, N>& line, Here here = {}) {
  return sqrt(dot(line, line, here), here);
}

template <Float T, int N>
Line<T, N> normalize(const Line<T, N>& line, Here here = {}) {
  const CallSite site{here};
  return line / magnitude(line);
}

/// One hardware approximation each, good to about 22 bits (tanh: 11). Not for f64.
namespace fast {

template <Staged X>
auto exp2(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::fast_exp2, x, here);
}

template <Staged X>
auto log2(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::fast_log2, x, here);
}

template <Staged X>
auto reciprocal(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::fast_reciprocal, x, here);
}

template <Staged X>
auto rsqrt(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::fast_rsqrt, x, here);
}

template <Staged X>
auto sin(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::fast_sin, x, here);
}

template <Staged X>
auto cos(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::fast_cos, x, here);
}

template <Staged X>
auto tanh(const X& x, Here here = {}) {
  return detail::math(ir::MathFunction::fast_tanh, x, here);
}

template <Staged X>
auto exp(const X& x, Here here = {}) {
  const CallSite site{here};
  return fast::exp2(x * std::numbers::log2e);
}

template <Staged X>
auto log(const X& x, Here here = {}) {
  const CallSite site{here};
  return fast::log2(x) * std::numbers::ln2;
}

/// 1 / (1 + exp(-x)).
template <Staged X>
auto sigmoid(const X& x, Here here = {}) {
  const CallSite site{here};
  return fast::reciprocal(1 + fast::exp(-x));
}

}  // namespace fast
}  // namespace cubist
