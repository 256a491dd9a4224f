// The usual epilogues.
module;
#include <concepts>
#include <functional>
#include <span>
#include <vector>

export module cubist.kernels.components:epilogues;

import cubist;
import :epilogue;

export namespace cubist {

/// GELU is the exact one, by erf. SwiGLU is `silu(gate) * up`, where the gate is the first half of
/// the columns. A NaN stays a NaN in all of them, and GELU and SiLU give 0 at minus infinity.
enum class Activation : u8 { linear, relu, gelu, silu, swiglu };

const char* name_of(Activation activation);

namespace detail {

/// `x * factor + addend`. A result that i32 cannot hold is a fault.
RegisterTile<i32> multiply_add_exactly(const RegisterTile<i32>& x, const Value<i32>& factor,
                                       const RegisterTile<i32>& addend);

}  // namespace detail

namespace epilogues {

template <Scalar C>
Epilogue<C> scale(const Value<C>& alpha) {
  const auto scaled = [alpha](const RegisterTile<C>& x) {
    if constexpr (std::same_as<C, i32>) {
      return detail::multiply_add_exactly(x, alpha, RegisterTile<C>::filled(x.rows(), 1, 0));
    } else {
      return x * alpha;
    }
  };
  return Epilogue<C>{scaled};
}

/// Adds `beta * c`. `c` may be the output, and is not read if `beta` is 0.
template <Scalar C, Scalar T, int Rank>
Epilogue<C> add_scaled(const Value<C>& beta, const In<T, Rank>& c) {
  const auto add = [beta](const RegisterTile<C>& x, const RegisterTile<C>& addend) {
    if constexpr (std::same_as<C, i32>) {
      return detail::multiply_add_exactly(addend, beta, x);
    } else if constexpr (Integer<C>) {
      return x + addend * beta;
    } else {
      return fma(addend, beta, x);
    }
  };
  const auto is_needed = [beta] { return beta != 0; };
  return Epilogue<C>{add, EpilogueInput<C>{c, is_needed}};
}

template <Scalar C = f32, Scalar T, int Rank>
Epilogue<C> residual(const In<T, Rank>& addend) {
  if constexpr (std::same_as<C, i32>) {
    return add_scaled(Value<i32>{1}, addend);
  } else {
    return Epilogue<C>{std::plus{}, addend};
  }
}

/// One number for each column.
template <Scalar C = f32, Scalar T>
Epilogue<C> bias(const In<T>& addends) {
  return residual<C>(addends.broadcast(0, 1));
}

/// One number for each row, or one for all.
template <Scalar T>
Epilogue<> row_scales(const In<T>& scales) {
  return Epilogue<>{std::multiplies{}, scales.broadcast(1, 1)};
}

template <Scalar T>
Epilogue<> column_scales(const In<T>& scales) {
  return Epilogue<>{std::multiplies{}, scales.broadcast(0, 1)};
}

template <Scalar C = f32>
Epilogue<C> relu() {
  const auto rectify = [](const RegisterTile<C>& x) { return max(x, 0); };
  return Epilogue<C>{rectify};
}

Epilogue<> gelu();
Epilogue<> silu();
Epilogue<> swiglu();

/// The one that the enum names. Integers have only `linear` and `relu`.
template <Scalar C = f32>
Epilogue<C> activation(Activation kind) {
  if (kind == Activation::linear || kind == Activation::relu) {
    return kind == Activation::relu ? relu<C>() : Epilogue<C>{};
  }
  if constexpr (Integer<C>) {
    refuse("an integer result takes no activation but ReLU; ask for a float result");
  } else if (kind == Activation::swiglu) {
    return swiglu();
  } else {
    return kind == Activation::gelu ? gelu() : silu();
  }
}

}  // namespace epilogues

/// `alpha * product + beta * c`.
template <Scalar C>
struct LinearCombination : Epilogue<C> {
  template <Scalar T, int Rank>
  LinearCombination(const Value<C>& alpha, const Value<C>& beta, const In<T, Rank>& c)
      : Epilogue<C>(epilogues::scale(alpha).then(epilogues::add_scaled(beta, c))) {}
};

/// `max(0, alpha * product + beta * c)`.
template <Scalar C>
struct Relu : Epilogue<C> {
  template <Scalar T, int Rank>
  Relu(const Value<C>& alpha, const Value<C>& beta, const In<T, Rank>& c)
      : Epilogue<C>(LinearCombination<C>{alpha, beta, c}.then(epilogues::relu<C>())) {}
};

}  // namespace cubist
