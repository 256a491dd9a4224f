// From a caller's tensors to a problem that the kernels can take, or the reason why not.
module;
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.matmul;

import cubist.kernels.internal;

namespace cubist {
namespace {

using detail::concat;

Extents with_matrix(Extents extents, i64 rows, i64 columns) {
  extents[extents.size() - 2] = rows;
  extents[extents.size() - 1] = columns;
  return extents;
}

/// With the output's batch axes.
TensorView over_batches(const TensorView& operand, const TensorView& out) {
  return operand.broadcast_to(with_matrix(out.extents(), operand.extent(-2), operand.extent(-1)));
}

/// All the rows of all its matrices as one matrix, if they are evenly spaced.
std::optional<TensorView> stacked(const TensorView& view) {
  i64 rows = 1;
  i64 pitch = view.stride(-2);
  for (int axis = view.rank() - 2; axis >= 0; --axis) {
    pitch = rows == 1 ? view.stride(axis) : pitch;
    if (view.extent(axis) > 1 && view.stride(axis) != rows * pitch) {
      return std::nullopt;
    }
    rows *= view.extent(axis);
  }
  if (rows > longest_axis) {
    return std::nullopt;
  }
  return view.as_strided({rows, view.extent(-1)}, {pitch, view.stride(-1)});
}

/// The tensors that have batch axes, as the kernel takes them.
struct Batched {
  TensorView a;
  TensorView b;
  TensorView out;
  std::optional<TensorView> c;
  std::optional<TensorView> residual;

  Batched(const TensorView& lhs, const TensorView& rhs, const TensorView& result,
          const MatmulOptions& options)
      : a(over_batches(lhs, result)), b(over_batches(rhs, result)), out(result) {
    if (options.c && options.beta != 0) {
      c = options.c->broadcast_to(with_matrix(out.extents(), out.extent(-2), b.extent(-1)));
    }
    if (options.residual) {
      residual = options.residual->broadcast_to(out.extents());
    }
    if (out.rank() > 2 && out.size() > 0 &&
        (!options.row_scales || options.row_scales->size() == 1)) {
      stack_batches();
    }
  }

 private:
  /// Batches that share `b` are one product with more rows, which reads `b` once.
  void stack_batches() {
    TensorView shared = b;
    while (shared.rank() > 2 && (shared.extent(0) == 1 || shared.stride(0) == 0)) {
      shared = shared.select(0, 0);
    }
    if (shared.rank() == 2 && stacked(a) && stacked(out) && (!c || stacked(*c)) &&
        (!residual || stacked(*residual))) {
      a = *stacked(a);
      b = shared;
      out = *stacked(out);
      c = c ? stacked(*c) : c;
      residual = residual ? stacked(*residual) : residual;
    }
  }
};

/// Empty for a type that it does not multiply.
std::vector<DType> result_types(DType input) {
  switch (input) {
    case DType::f16:
    case DType::bf16:
      return {input, DType::f32};
    case DType::f32:
      return {DType::f32};
    case DType::e4m3:
    case DType::e5m2:
      return {DType::bf16, DType::f16, DType::f32};
    case DType::i8:
      return {DType::i32, DType::bf16, DType::f16, DType::f32};
    default:
      return {};
  }
}

void check_types(const TensorView& a, const TensorView& b, const TensorView& out) {
  const std::vector<DType> results = result_types(a.dtype());
  if (a.dtype() != b.dtype() || results.empty()) {
    throw InputError(concat(
        "matmul takes two tensors of one type among f16, bf16, f32, e4m3, e5m2 and i8, but a is ",
        a.describe(), " and b is ", b.describe()));
  }
  if (std::ranges::find(results, out.dtype()) == results.end()) {
    std::string names;
    for (const DType result : results) {
      names += concat(names.empty() ? "" : " or ", name_of(result));
    }
    throw InputError(concat("matmul of ", name_of(a.dtype()), " writes ", names, ", not ",
                            name_of(out.dtype())));
  }
}

void check_addend(const char* name, const TensorView& addend, const TensorView& product) {
  bool broadcasts = addend.rank() <= product.rank();
  for (int axis = -1; broadcasts && axis >= -addend.rank(); --axis) {
    broadcasts = addend.extent(axis) == 1 || addend.extent(axis) == product.extent(axis);
  }
  if (!broadcasts || addend.dtype() != product.dtype()) {
    throw InputError(concat(name, " is ", addend.describe(), ", but must have the type of ",
                            product.describe(), " and broadcast to its shape"));
  }
}

void check_scales(const char* name, const std::optional<TensorView>& scales, i64 count) {
  if (scales && (scales->dtype() != DType::f32 ||
                 (scales->extents() != Extents{count} && scales->extents() != Extents{1}))) {
    throw InputError(
        concat(name, " is ", scales->describe(), ", but must be f32[", count, "] or f32[1]"));
  }
}

void check_integer_epilogue(const MatmulOptions& options) {
  const auto is_i32 = [](f32 x) { return x == std::trunc(x) && std::abs(x) < 0x1p31F; };
  if (!is_i32(options.alpha) || !is_i32(options.beta) || options.row_scales ||
      options.column_scales || options.activation > Activation::relu) {
    throw InputError(
        "an i32 result takes whole numbers for alpha and beta, no scales, and no activation but "
        "ReLU; ask for a float result");
  }
}

/// `product` has the shape of `a * b` and the type of the result.
void check_epilogue(const TensorView& product, const MatmulOptions& options) {
  check_beta("matmul", options.beta, options.c);
  if (options.c) {
    check_addend("c", *options.c, product);
  }
  if (options.residual && options.activation == Activation::swiglu) {
    throw InputError("matmul adds no residual after SwiGLU");
  }
  if (options.residual) {
    check_addend("the residual", *options.residual, product);
  }
  const DType widest = is_float(product.dtype()) ? DType::f32 : product.dtype();
  if (const auto& bias = options.bias;
      bias && (bias->extents() != Extents{product.extent(-1)} ||
               (bias->dtype() != product.dtype() && bias->dtype() != widest))) {
    throw InputError(concat("bias is ", options.bias->describe(), ", but a product of ",
                            product.describe(), " needs ", name_of(product.dtype()), "[",
                            product.extent(-1), "]", widest == product.dtype() ? "" : ", or f32"));
  }
  check_scales("row_scales", options.row_scales, product.extent(-2));
  check_scales("column_scales", options.column_scales, product.extent(-1));
  if (product.dtype() == DType::i32) {
    check_integer_epilogue(options);
  }
}

/// Of a problem or of options.
std::string option_lines(const auto& call, bool has_alpha, bool has_c) {
  return option_line("activation", name_of(call.activation)) +
         option_line("alpha", has_alpha ? "a factor other than 1" : "1") +
         presence_line("row_scales", call.row_scales.has_value()) +
         presence_line("column_scales", call.column_scales.has_value()) +
         option_line("c", has_c ? "a tensor" : "none or beta = 0") +
         presence_line("bias", call.bias.has_value()) +
         presence_line("residual", call.residual.has_value());
}

}  // namespace

std::string fixed_options_of(const MatmulProblem& problem) {
  // tf32 only permits rounding, so a program without it serves arguments with it.
  return option_lines(problem, problem.has_alpha, problem.c.has_value()) +
         (problem.tf32 ? option_line("tf32", "true") : "");
}

DType matmul_result_type(DType input) {
  const std::vector<DType> results = result_types(input);
  return results.empty() ? input : results.front();
}

Extents matmul_extents(const TensorView& a, const TensorView& b, Activation activation) {
  const auto mismatch = [&](const char* reason) {
    return InputError(
        concat("cannot multiply a, ", a.describe(), ", by b, ", b.describe(), ": ", reason));
  };
  if (a.rank() < 2 || b.rank() < 2) {
    throw mismatch("each needs at least two axes");
  }
  if (a.extent(-1) != b.extent(-2)) {
    throw mismatch("the columns of a must be as many as the rows of b");
  }
  const int halves = activation == Activation::swiglu ? 2 : 1;
  if (b.extent(-1) % halves != 0) {
    throw mismatch("SwiGLU needs an even number of columns in b");
  }
  Extents extents = (a.rank() > b.rank() ? a : b).extents();
  for (int axis = -3; axis >= -std::min(a.rank(), b.rank()); --axis) {
    if (a.extent(axis) != b.extent(axis) && a.extent(axis) != 1 && b.extent(axis) != 1) {
      throw mismatch("their batch axes do not broadcast");
    }
    extents[extents.size() + axis] = a.extent(axis) == 1 ? b.extent(axis) : a.extent(axis);
  }
  return with_matrix(extents, a.extent(-2), b.extent(-1) / halves);
}

i64 MatmulProblem::batches() const {
  return std::accumulate(out.extents.begin(), out.extents.end() - 2, i64{1}, std::multiplies{});
}

MatmulProblem MatmulProblem::of(const TensorView& a, const TensorView& b, const TensorView& out,
                                const MatmulOptions& options) {
  const Extents extents = matmul_extents(a, b, options.activation);
  check_types(a, b, out);
  if (out.extents() != extents) {
    throw InputError(concat("the product of ", a.describe(), " and ", b.describe(),
                            " does not have the shape of out, ", out.describe()));
  }
  if (std::max({a.extent(-2), a.extent(-1), b.extent(-1)}) > longest_axis) {
    throw InputError(concat("matmul takes M, N and K up to ", longest_axis, ", but a is ",
                            a.describe(), " and b is ", b.describe()));
  }
  check_epilogue({nullptr, out.dtype(), with_matrix(extents, a.extent(-2), b.extent(-1))}, options);
  if (const i64 most = detail::deepest_sum(a.dtype()); a.extent(-1) > most) {
    throw InputError(concat("sums of i8 products could pass the range of i32 beyond K = ", most,
                            ", but a is ", a.describe(),
                            "; multiply slices of K, and add them up in an f32 out with .beta = 1 "
                            "and .c = out"));
  }
  check_no_overlap("out", out);
  const Batched batched{a, b, out, options};
  const i64 matrix = std::max<i64>(batched.out.extent(-2) * batched.out.extent(-1), 1);
  const i64 tiles = ceil_div(batched.out.extent(-2), 16) * ceil_div(b.extent(-1), 8);
  if (batched.out.size() / matrix * tiles > longest_axis) {
    throw InputError(concat("matmul takes up to ", longest_axis,
                            " tiles of 16 x 8 in all, but out is ", out.describe(),
                            "; multiply the batches in parts"));
  }
  return {.a = TensorForm::of(batched.a),
          .b = TensorForm::of(batched.b),
          .out = TensorForm::of(batched.out),
          .c = form_of(batched.c),
          .bias = form_of(options.bias),
          .row_scales = form_of(options.row_scales),
          .column_scales = form_of(options.column_scales),
          .residual = form_of(batched.residual),
          .has_alpha = options.alpha != 1,
          .tf32 = options.tf32 && a.dtype() == DType::f32,
          .activation = options.activation};
}

std::vector<KernelArgument> matmul_arguments(const TensorView& a, const TensorView& b,
                                             const TensorView& out, const MatmulOptions& options) {
  const Batched batched{a, b, out, options};
  std::vector<KernelArgument> arguments{batched.a, batched.b, batched.out};
  const auto add = [&](const std::optional<TensorView>& tensor) {
    if (tensor) {
      arguments.emplace_back(*tensor);
    }
  };
  const auto add_factor = [&](f32 factor) {
    arguments.push_back(out.dtype() == DType::i32 ? KernelArgument{static_cast<i32>(factor)}
                                                  : KernelArgument{factor});
  };
  if (options.alpha != 1) {
    add_factor(options.alpha);
  }
  add(options.row_scales);
  add(options.column_scales);
  if (batched.c) {
    add_factor(options.beta);
  }
  add(batched.c);
  add(options.bias);
  add(batched.residual);
  return made_for(option_lines(options, options.alpha != 1, batched.c.has_value()) +
                      option_line("tf32", options.tf32 ? "true" : "false"),
                  std::move(arguments));
}

}  // namespace cubist
