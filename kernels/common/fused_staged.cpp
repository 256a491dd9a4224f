// The fused epilogue in a kernel, as a chain of the components' steps.
module;
#include <concepts>
#include <functional>
#include <optional>
#include <span>
#include <vector>

module cubist.kernels.fused;

namespace cubist::fused {
namespace {

/// `use(matrices)`, for a tensor whose type is one of these.
template <Scalar T, Scalar... Others, class Use>
auto with_type(const UntypedTensor& tensor, const Use& use) {
  if constexpr (sizeof...(Others) > 0) {
    if (tensor.dtype() != dtype_of<T>) {
      return with_type<Others...>(tensor, use);
    }
  }
  if (tensor.dtype() != dtype_of<T>) {
    refuse("an epilogue cannot read a tensor of ", name_of(tensor.dtype()));
  }
  return use(InMatrices<T>{(tensor.rank() == 1 ? tensor.broadcast(0, 1) : tensor).any()});
}

/// The same, among the types of a result that is computed in `C`.
template <Scalar C, class Use>
Epilogue<C> with_result_type(const UntypedTensor& tensor, const Use& use) {
  const auto step = [&](const auto& matrices) -> Epilogue<C> { return use(matrices); };
  if constexpr (Float<C>) {
    return with_type<f32, bf16, f16>(tensor, step);
  } else {
    return with_type<i32>(tensor, step);
  }
}

template <Scalar C>
Epilogue<C> added(const std::optional<UntypedTensor>& addend) {
  const auto add = [](const auto& matrices) { return epilogues::residual<C>(matrices); };
  return addend ? with_result_type<C>(*addend, add) : Epilogue<C>{};
}

/// `activation(alpha * x + beta * c + bias)`.
template <Scalar C>
Epilogue<C> activated(const StagedTerms& terms) {
  const auto then_the_rest = [&](const Epilogue<C>& scaled) {
    return scaled.then(added<C>(terms.bias)).then(epilogues::activation<C>(terms.activation));
  };
  if (!terms.c) {
    return then_the_rest(terms.alpha ? epilogues::scale(terms.alpha.as<C>()) : Epilogue<C>{});
  }
  return with_result_type<C>(*terms.c, [&](const auto& c) -> Epilogue<C> {
    const Value<C> beta = terms.beta.as<C>();
    if (!terms.alpha) {
      return then_the_rest(epilogues::add_scaled(beta, c));
    }
    if (!terms.bias && terms.activation == Activation::relu) {
      return Relu<C>{terms.alpha.as<C>(), beta, c};
    }
    return then_the_rest(LinearCombination<C>{terms.alpha.as<C>(), beta, c});
  });
}

Epilogue<> users_steps(const StagedTerms& terms) {
  check_before_use(terms.epilogue);
  const auto input = [](const auto& matrices) { return EpilogueInput<f32>{matrices}; };
  std::vector<EpilogueInput<f32>> inputs;
  inputs.reserve(terms.epilogue_inputs.size());
  for (const UntypedTensor& tensor : terms.epilogue_inputs) {
    inputs.push_back(with_type<f32, bf16, f16, e4m3, e5m2, i32, i8, u8, bool>(tensor, input));
  }
  return terms.epilogue.function->reading(inputs);
}

}  // namespace

std::vector<UntypedTensor> StagedTerms::tensors() const {
  std::vector<UntypedTensor> all = scales;
  const auto add = [&](const std::optional<UntypedTensor>& tensor) {
    if (tensor) {
      all.push_back(*tensor);
    }
  };
  add(c);
  add(bias);
  for (const UntypedTensor& input : epilogue_inputs) {
    add(input);
  }
  add(residual);
  return all;
}

void StagedTerms::chain_into(Epilogue<f32>& steps) const {
  const auto multiply = [](const auto& matrices) {
    return Epilogue<>{std::multiplies{}, matrices};
  };
  for (const UntypedTensor& scale : scales) {
    steps = steps.then(with_result_type<f32>(scale, multiply));
  }
  steps = steps.then(activated<f32>(*this));
  steps = epilogue.function ? steps.then(users_steps(*this)) : steps;
  steps = residual ? steps.then(added<f32>(residual)) : steps;
}

void StagedTerms::chain_into(Epilogue<i32>& steps) const {
  steps = steps.then(activated<i32>(*this)).then(added<i32>(residual));
}

}  // namespace cubist::fused
