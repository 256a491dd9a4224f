// The host's side of the fused epilogue: checks, options and words.
module;
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

module cubist.kernels.fused;

import cubist.dispatch;

namespace cubist::fused {
namespace {

using detail::concat;

bool broadcasts(const TensorView& view, const TensorView& sums) {
  bool fits = view.rank() <= sums.rank();
  for (int axis = -1; fits && axis >= -view.rank(); --axis) {
    fits = view.extent(axis) == 1 || view.extent(axis) == sums.extent(axis);
  }
  return fits;
}

void check_addend(const char* name, const std::optional<TensorView>& addend,
                  const TensorView& sums) {
  if (addend && (!broadcasts(*addend, sums) || addend->dtype() != sums.dtype())) {
    throw InputError(concat(name, " is ", addend->describe(), ", but must have the type of ",
                            sums.describe(), " and broadcast to its shape"));
  }
}

void check_factors(const char* call, const Terms& terms) {
  if (terms.beta.value_or(0) != 0 && !terms.c) {
    throw InputError(
        concat(call, " has a beta other than 0, but no c: beta scales c, and there is none"));
  }
  if (terms.c && !terms.beta) {
    throw InputError(concat(
        call, " has a c, but no beta to scale it by; set .beta = 1 to add it, or 0 to ignore it"));
  }
  for (const f64 value : {terms.alpha, terms.beta.value_or(0)}) {
    if (std::isfinite(value) && !std::isfinite(static_cast<f32>(value))) {
      throw InputError(concat(call, " takes an alpha and a beta within the range of f32"));
    }
  }
}

void check_bias(const std::optional<TensorView>& bias, const TensorView& sums) {
  const DType widest = is_float(sums.dtype()) ? DType::f32 : sums.dtype();
  if (bias && (bias->extents() != Extents{sums.extent(-1)} ||
               (bias->dtype() != sums.dtype() && bias->dtype() != widest))) {
    throw InputError(concat("bias is ", bias->describe(), ", but a product of ", sums.describe(),
                            " needs ", name_of(sums.dtype()), "[", sums.extent(-1), "]",
                            widest == sums.dtype() ? "" : ", or f32"));
  }
}

void check_integer_result(const Terms& terms) {
  const auto is_whole = [](f64 x) {
    return x == std::trunc(x) && std::abs(x) < 0x1p31 && x == static_cast<f32>(x);
  };
  if (!is_whole(terms.alpha) || !is_whole(terms.beta.value_or(0)) || !terms.scales.empty() ||
      terms.activation > Activation::relu || terms.epilogue) {
    throw InputError(
        "an i32 result takes for alpha and beta whole numbers that f32 holds, as it does all up to "
        "2^24, and no scales, no epilogue and no activation but ReLU; ask for a float result");
  }
}

void check_user_epilogue(const char* call, const Terms& terms, const TensorView& sums) {
  const std::size_t count = terms.epilogue ? terms.epilogue->inputs().size() : 0;
  if (terms.epilogue_inputs.size() != count) {
    throw InputError(concat("the epilogue of this ", call, " reads ", count, " tensors, but ",
                            terms.epilogue_inputs.size(), " epilogue_inputs are given"));
  }
  if (terms.epilogue && terms.activation == Activation::swiglu) {
    throw InputError(concat(call,
                            " applies no epilogue after SwiGLU; leave the activation linear, "
                            "and end the epilogue with a gate: Epilogue<>::gated(function)"));
  }
  constexpr std::array readable{DType::f32, DType::bf16, DType::f16, DType::e4m3,   DType::e5m2,
                                DType::i32, DType::i8,   DType::u8,  DType::boolean};
  for (const TensorView& input : terms.epilogue_inputs) {
    if (std::ranges::count(readable, input.dtype()) == 0 || !broadcasts(input, sums)) {
      throw InputError(
          concat("the epilogue reads ", input.describe(),
                 ", but its tensors must be f32, bf16, f16, e4m3, e5m2, i32, i8, u8 or "
                 "bool, and broadcast to [",
                 detail::join(sums.extents()), "]"));
    }
  }
}

std::string scaled(f64 factor, const std::string& term) {
  std::ostringstream text;
  text << factor << " * " << term;
  return factor == 1 ? term : text.str();
}

}  // namespace

int halves_of(Activation activation, const std::optional<Epilogue<>>& epilogue) {
  return activation == Activation::swiglu || (epilogue && epilogue->gate()) ? 2 : 1;
}

std::vector<TensorView> tensors_of(const std::optional<Epilogue<>>& epilogue) {
  std::vector<TensorView> views;
  for (std::size_t i = 0; epilogue && i < epilogue->inputs().size(); ++i) {
    const std::optional<TensorView>& view = epilogue->inputs()[i].view();
    if (!view) {
      throw InputError(
          "a library call's epilogue reads TensorViews, not the parameters of another kernel");
    }
    views.push_back(*view);
  }
  return views;
}

UserEpilogue check(const char* call, const Terms& terms, const TensorView& sums) {
  check_factors(call, terms);
  check_addend("c", terms.c, sums);
  check_bias(terms.bias, sums);
  check_user_epilogue(call, terms, sums);
  if (terms.residual && halves_of(terms.activation, terms.epilogue) > 1) {
    throw InputError(
        concat(call, " adds no residual after ", terms.epilogue ? "a gate" : "SwiGLU"));
  }
  check_addend("the residual", terms.residual, sums);
  if (sums.dtype() == DType::i32) {
    check_integer_result(terms);
  }
  if (!terms.epilogue) {
    return {};
  }
  const std::vector<EpilogueInput<f32>> unset(terms.epilogue_inputs.size(), TensorView{});
  return {terms.epilogue->reading(unset), code_of(*terms.epilogue)};
}

KernelArgument factor(f64 value, DType result) {
  return result == DType::i32 ? KernelArgument{static_cast<i32>(value)}
                              : KernelArgument{static_cast<f32>(value)};
}

std::string in_place_partner(const TensorView& out, bool has_c, bool has_residual,
                             const std::vector<TensorView>& epilogue_inputs) {
  if (has_c || has_residual) {
    return has_c ? "c" : "residual";
  }
  const auto same = std::ranges::find_if(epilogue_inputs, [&](const TensorView& input) {
    return input.data() == out.data() && input.dtype() == out.dtype() &&
           input.extents() == out.extents() && input.strides() == out.strides();
  });
  return same == epilogue_inputs.end() ? ""
                                       : concat("epilogue_inputs", same - epilogue_inputs.begin());
}

std::vector<op::FixedOption> options(Activation activation, const UserEpilogue& epilogue,
                                     bool tf32) {
  return {{"activation", name_of(activation)},
          {"epilogue", epilogue.function
                           ? concat("the function ", std::hash<std::string>{}(epilogue.code))
                           : "none"},
          {"tf32", tf32 ? "true" : "false", tf32}};
}

bool is_costly(Activation activation, const UserEpilogue& epilogue) {
  return activation == Activation::gelu || epilogue.function.has_value();
}

std::string formula(const Terms& terms, const std::string& product) {
  std::string text = scaled(terms.alpha, product);
  text += terms.c && terms.beta != 0 ? " + " + scaled(terms.beta.value_or(1), "c") : "";
  text += terms.bias ? " + bias" : "";
  if (terms.activation != Activation::linear) {
    text = concat(name_of(terms.activation), "(", text, ")");
  }
  return concat("out = ", terms.epilogue ? "epilogue(" + text + ")" : text,
                terms.residual ? " + residual" : "");
}

void for_tuning(f64& alpha, std::optional<f64>& beta, DType stage, DType result,
                TuningOptions& tuning) {
  if (static_cast<f32>(alpha) != 1) {
    alpha = is_float(result) ? 0.5 : 2;
  }
  if (static_cast<f32>(beta.value_or(0)) != 0) {
    beta = -3;
  }
  // Tensor cores round these operands or their sums, and truncate every long sum.
  if (!tuning.tolerance && is_storage_only(stage)) {
    tuning.tolerance = 0x1p-5;
  } else if (!tuning.tolerance && result == DType::f32) {
    tuning.tolerance = 0x1p-9;
  }
}

void for_command(std::optional<f64>& beta, std::optional<TensorView>& c,
                 std::optional<TensorView>& bias, std::optional<TensorView>& residual, DType input,
                 std::optional<DType> out_dtype) {
  if (beta.value_or(0) != 0 && !c) {
    throw InputError("--beta scales the tensor \"c\", and the file has none");
  }
  if (beta == 0) {
    c.reset();
  } else if (c && !beta) {
    beta = 1;
  }
  for (std::optional<TensorView>* addend : {&c, &bias, &residual}) {
    if (*addend && (*addend)->dtype() == input && out_dtype == DType::f32 && input != DType::f32) {
      *addend = TensorView{nullptr, DType::f32, (*addend)->extents()};
    }
  }
}

}  // namespace cubist::fused
