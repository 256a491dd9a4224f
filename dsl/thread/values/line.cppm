module;
#include <concepts>
#include <span>
#include <utility>
#include <vector>

export module cubist.thread:line;

import cubist.base;
import :bundle;
import :call_site;
import :handle;
import :staged;
import :value;

export namespace cubist {

/// `N` immutable numbers in each thread, which move through memory as a vector. Arithmetic works
/// element by element, and on two f16 or bf16 at a time.
template <Scalar T, int N>
class Line : public detail::Immutable<Line<T, N>, T> {
  static_assert(N > 0, "a line has at least one element");
  using Base = detail::Immutable<Line, T>;

 public:
  template <Scalar U>
  using With = Line<U, N>;

  static constexpr int size = N;

  /// From one number, repeated, or from the present contents of a variable.
  template <class X>
    requires HostNumber<X> || detail::FitsShape<X, Line>
  Line(const X& source, Here here = {})
      : Base(detail::bundle_of<T>(source, here).broadcast_to(N)) {}

  template <std::convertible_to<Value<T>>... Elements>
    requires(N > 1 && sizeof...(Elements) == N)
  Line(const Elements&... elements) : Base(detail::Bundle::line({Value<T>{elements}.any()...})) {}

  explicit Line(detail::Bundle bundle) : Base(std::move(bundle)) {}
  Line(const Line&) = default;
  ~Line() = default;

  /// Element `i` is `make(i)`.
  static Line generate(FunctionRef<Value<T>(int)> make) {
    const auto element_at = [&](int i) { return make(i).any(); };
    return Line{detail::Bundle::generate(N, element_at)};
  }

  Line& operator=(const detail::Operand<Line>& other) & {
    return this->rebind(other.bundle.broadcast_like(this->bundle()), other.here);
  }

  template <detail::FieldOf<Line> X>
  Line& operator=(X&& other) & {
    return this->rebind(other.bundle(), {});
  }

  void operator=(const Line&) && = delete;

  /// A staged index selects among the elements; one out of range gives the first.
  Value<T> operator[](const Index& index) const {
    const CallSite site{index.here};
    const std::vector<detail::AnyValue>& values = this->bundle().values;
    check_index(index);
    if (const auto known = index.host.known(); known && !index.staged) {
      return Value<T>{values[*known]};
    }
    const Value<i32> position{index.as(DType::i32)};
    Value<T> chosen{values.front()};
    for (int i = 1; i < N; ++i) {
      chosen = Value<T>{
          detail::choose((position == i).bundle(), detail::Bundle::of(values[i]), chosen.bundle())};
    }
    return chosen;
  }

  /// A copy with one element replaced; a staged index out of range replaces none.
  [[nodiscard]] Line with(const Index& index, const Value<T>& element) const {
    const CallSite site{index.here};
    check_index(index);
    const Value<i32> position{index.as(DType::i32)};
    const auto element_at = [&](int i) {
      return Value<T>{
          detail::choose((position == i).bundle(), element.bundle(), (*this)[i].bundle())};
    };
    return generate(element_at);
  }

  /// Combines the elements in order.
  template <class Combine>
  [[nodiscard]] Value<T> reduce(const Combine& combine) const {
    Value<T> total = (*this)[0];
    for (int i = 1; i < N; ++i) {
      total = combine(total, (*this)[i]);
    }
    return total;
  }

 private:
  static void check_index(const Index& index) {
    if (const auto known = index.host.known(); known && (*known < 0 || *known >= N)) {
      refuse("a line of ", N, " elements has no element ", *known);
    }
  }
};

/// The sum of a line's elements.
template <Scalar T, int N>
Value<T> sum(const Line<T, N>& line, Here here = {}) {
  const CallSite site{here};
  const auto add = [](const Value<T>& a, const Value<T>& b) { return a + b; };
  return line.reduce(add);
}

template <Scalar T, int N>
detail::Promoted<Value<T>> sum(const detail::Promoted<Line<T, N>>& line, Here here = {}) {
  const CallSite site{here};
  detail::Promoted<Value<T>> total = line[0];
  for (int i = 1; i < N; ++i) {
    total += line[i];
  }
  return total;
}

/// The sum of the products of two lines' elements.
template <Scalar T, int N>
Value<T> dot(const Line<T, N>& a, const Line<T, N>& b, Here here = {}) {
  const CallSite site{here};
  return sum(a * b);
}

}  // namespace cubist
