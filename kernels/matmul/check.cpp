// From a caller's tensors to a problem that the kernels can take, or the reason why not.
module;
#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.kernels.matmul;

import :terms;

namespace cubist {
namespace {

using detail::concat;
using Views = MatmulOperands<op::Views>;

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

/// Batches that share `b` are one product with more rows, which reads `b` once.
void stack_batches(Views& x) {
  TensorView shared = x.b;
  while (shared.rank() > 2 && (shared.extent(0) == 1 || shared.stride(0) == 0)) {
    shared = shared.select(0, 0);
  }
  bool can_stack = shared.rank() == 2;
  for_each_with_rows(x, [&](const TensorView& view) { can_stack = can_stack && stacked(view); });
  if (can_stack) {
    x.b = shared;
    for_each_with_rows(x, [](TensorView& view) { view = *stacked(view); });
  }
}

/// Gives every matrix the batch axes of `sums`, or none.
void line_up_batches(Views& x, const TensorView& sums) {
  x.a = over_batches(x.a, sums);
  x.b = over_batches(x.b, sums);
  for (std::optional<TensorView>* addend : {&x.c, &x.residual}) {
    if (*addend) {
      *addend = (*addend)->broadcast_to(sums.extents());
    }
  }
  for (TensorView& input : x.epilogue_inputs) {
    input = input.broadcast_to(sums.extents());
  }
  if (sums.rank() > 2 && sums.size() > 0 && (!x.row_scales || x.row_scales->size() == 1)) {
    stack_batches(x);
  }
}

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

void check_scales(const char* name, const std::optional<TensorView>& scales, i64 count) {
  if (scales && (scales->dtype() != DType::f32 ||
                 (scales->extents() != Extents{count} && scales->extents() != Extents{1}))) {
    throw InputError(
        concat(name, " is ", scales->describe(), ", but must be f32[", count, "] or f32[1]"));
  }
}

void check_lengths(const TensorView& a, const TensorView& b) {
  if (std::max({a.extent(-2), a.extent(-1), b.extent(-1)}) > longest_axis) {
    throw InputError(concat("matmul takes M, N and K up to ", longest_axis, ", but a is ",
                            a.describe(), " and b is ", b.describe()));
  }
  if (const i64 most = detail::deepest_sum(a.dtype()); a.extent(-1) > most) {
    throw InputError(concat("sums of i8 products could pass the range of i32 beyond K = ", most,
                            ", but a is ", a.describe(),
                            "; multiply slices of K, and add them up in an f32 out with .beta = 1 "
                            "and .c = out"));
  }
}

}  // namespace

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
    throw mismatch("each needs at least two axes, so give a vector a second one of extent 1");
  }
  if (a.extent(-1) != b.extent(-2)) {
    throw mismatch("the columns of a must be as many as the rows of b");
  }
  const int halves = activation == Activation::swiglu ? 2 : 1;
  if (b.extent(-1) % halves != 0) {
    throw mismatch("a gate, as in SwiGLU, needs an even number of columns in b");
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

MatmulProblem library::Matmul::check(Views& x, const Settings& settings) {
  const bool is_gated = fused::halves_of(settings.activation, settings.epilogue) > 1;
  const Extents extents =
      matmul_extents(x.a, x.b, is_gated ? Activation::swiglu : Activation::linear);
  if (x.out.is_given() && x.out.extents() != extents) {
    throw InputError(concat("the product of ", x.a.describe(), " and ", x.b.describe(),
                            is_gated ? ", halved by its gate," : "",
                            " does not have the shape of out, ", x.out.describe()));
  }
  x.out.infer(matmul_result_type(x.a.dtype()), extents);
  check_types(x.a, x.b, x.out);
  check_lengths(x.a, x.b);
  const TensorView sums{nullptr, x.out.dtype(),
                        with_matrix(extents, x.a.extent(-2), x.b.extent(-1))};
  check_scales("row_scales", x.row_scales, sums.extent(-2));
  check_scales("column_scales", x.column_scales, sums.extent(-1));
  fused::UserEpilogue epilogue = fused::check(name, terms_of(x, settings), sums);

  const auto factor = [&](f64 value, f32 neutral) {
    return static_cast<f32>(value) == neutral ? std::nullopt
                                              : std::optional{fused::factor(value, sums.dtype())};
  };
  x.alpha = factor(settings.alpha, 1);
  x.beta = factor(settings.beta.value_or(0), 0);
  if (!x.beta) {
    x.c.reset();
  }
  line_up_batches(x, sums);

  MatmulProblem problem{op::forms_of(x)};
  problem.out.in_place_with =
      fused::in_place_partner(x.out, x.c.has_value(), x.residual.has_value(), x.epilogue_inputs);
  problem.has_alpha = x.alpha.has_value();
  problem.tf32 = settings.tf32 && x.a.dtype() == DType::f32;
  problem.activation = settings.activation;
  problem.epilogue = std::move(epilogue);
  if (problem.batches() * ceil_div(problem.m(), 16) * ceil_div(problem.n(), 8) > longest_axis) {
    throw InputError(concat("matmul takes up to ", longest_axis,
                            " tiles of 16 x 8 in all, but the product is ", sums.describe(),
                            "; multiply the batches in parts"));
  }
  return problem;
}

std::vector<op::FixedOption> library::Matmul::options(const MatmulProblem& problem) {
  return fused::options(problem.activation, problem.epilogue, problem.tf32);
}

}  // namespace cubist
