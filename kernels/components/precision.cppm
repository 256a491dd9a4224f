module;
#include <concepts>
#include <limits>
#include <type_traits>

export module cubist.kernels.components:precision;

import cubist;

export namespace cubist {

/// The types of a matmul's elements: in global memory, in shared memory, in the sums and in the
/// result.
template <class MP>
concept MatmulPrecision =
    Scalar<typename MP::Input> && Scalar<typename MP::Stage> && Scalar<typename MP::Output> &&
    std::same_as<typename MP::Accumulator, AccumulatorOf<typename MP::Stage>>;

/// A stage of f32 is multiplied exactly, and one of tf32 on tensor cores.
template <Scalar Operand, Scalar Result = Operand, Scalar InStage = Operand>
struct Precision {
  using Input = Operand;
  using Stage = InStage;
  using Accumulator = AccumulatorOf<InStage>;
  using Output = Result;
};

/// What the epilogue computes in: the accumulator's type, unless integers are to become floats.
template <MatmulPrecision MP>
using EpilogueType =
    std::conditional_t<Integer<typename MP::Output>, typename MP::Accumulator, f32>;

/// Tensor cores keep too few bits of a sum of fp8 products, so it is moved to f32 at every step.
constexpr bool needs_promotion(DType stage) {
  return stage == DType::e4m3 || stage == DType::e5m2;
}

namespace detail {

/// The most products of this type whose sum always fits its accumulator.
constexpr i64 deepest_sum(DType stage) {
  if (stage != DType::i8 && stage != DType::u8) {
    return std::numeric_limits<i64>::max();
  }
  return std::numeric_limits<i32>::max() / (stage == DType::i8 ? 128 * 128 : 255 * 255);
}

template <MatmulPrecision MP>
void require_sums_fit(Scope& s, const Size& depth) {
  if constexpr (Integer<typename MP::Stage>) {
    constexpr i64 most = deepest_sum(dtype_of<typename MP::Stage>);
    s.require(depth <= most,
              "K is {}, but sums of integer products could pass the range of i32 beyond {}; "
              "multiply slices of K",
              depth, Size{most});
  }
}

}  // namespace detail

/// In a constant expression, a config that breaks a rule does not compile, and the error quotes it.
template <MatmulPrecision MP, class Config>
consteval Config checked(const Config& config, const Target& target) {
  detail::refuse_broken_rule(config.validate(target, dtype_of<typename MP::Stage>));
  return config;
}

}  // namespace cubist
