// The functions that users hand to the kernels. A call uses whatever its function refers to at that
// time, and takes a kernel that was made from the same code.
module;
#include <cstddef>
#include <functional>
#include <span>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

export module cubist.kernels.memory:functions;

import cubist.untyped;

export namespace cubist {

/// A function of one element from each input, for `map`.
///
///     const Elementwise axpy{[](Value<f32> x, Value<f32> y) { return fma(x, 2, y); }};
///
/// Elements are converted to its parameters' types, and its result to the output's.
class Elementwise {
 public:
  using Apply = std::function<UntypedLine(std::span<const UntypedLine>)>;

  template <class Function>
    requires requires { &Function::operator(); }
  explicit Elementwise(Function function)
      : Elementwise(erased(std::function{std::move(function)})) {}

  /// For a function that sees each element in its own type.
  Elementwise(int inputs, Apply apply) : inputs_(inputs), apply_(std::move(apply)) {}

  [[nodiscard]] int inputs() const { return inputs_; }
  [[nodiscard]] UntypedLine apply(std::span<const UntypedLine> elements) const {
    return apply_(elements);
  }

 private:
  template <class Result, class... Parameters>
  static Elementwise erased(std::function<Result(Parameters...)> function) {
    const auto apply = [function](std::span<const UntypedLine> elements) {
      const auto call = [&]<std::size_t... I>(std::index_sequence<I...>) {
        return UntypedLine{Value<ElementOf<Result>>{
            function(elements[I].template value<ElementOf<std::remove_cvref_t<Parameters>>>()...)}};
      };
      return call(std::index_sequence_for<Parameters...>{});
    };
    return {sizeof...(Parameters), apply};
  }

  int inputs_;
  Apply apply_;
};

/// An associative operator and its identity. For `reduce` it must also be commutative.
///
///     const Operator product{1.0F, [](Value<f32> a, Value<f32> b) { return a * b; }};
///
/// Elements are converted to the identity's type, which has 4 or 8 bytes.
class Operator {
 public:
  template <Scalar T, class Combine>
  Operator(T identity, Combine combine) : dtype_(dtype_of<T>) {
    static_assert(sizeof(T) >= 4, "an operator works on a type of 4 or 8 bytes, such as f32");
    const auto untyped_identity = [identity] { return UntypedLine{Value<T>{identity}}; };
    const auto untyped_combine = [combine](const UntypedLine& a, const UntypedLine& b) {
      return UntypedLine{Value<T>{combine(a.value<T>(), b.value<T>())}};
    };
    identity_ = untyped_identity;
    combine_ = untyped_combine;
  }

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] UntypedLine identity() const { return identity_(); }
  [[nodiscard]] UntypedLine combine(const UntypedLine& a, const UntypedLine& b) const {
    return combine_(a, b);
  }

 private:
  DType dtype_;
  std::function<UntypedLine()> identity_;
  std::function<UntypedLine(const UntypedLine&, const UntypedLine&)> combine_;
};

/// A NaN is both the least and the greatest element. Of equal ones, the first is named.
enum class Reduction : u8 { sum, mean, min, max, argmin, argmax };

using AnyOperator = std::variant<Reduction, Operator>;

}  // namespace cubist
