// What a problem's types, strides and alignment allow.
module;
#include <algorithm>
#include <optional>

module cubist.kernels.matmul;

import cubist.kernels.fused;

namespace cubist {
namespace {

constexpr int most_tma_batch_axes = 3;

/// As `tile_of` decides it.
bool is_column_major(const TensorForm& form) {
  const auto merit = [&](int axis) {
    if (form.extents[axis] == 1) {
      return 1;
    }
    return form.strides[axis] == 1 ? 2 : 0;
  };
  return merit(form.extents.size() - 2) > merit(form.extents.size() - 1);
}

bool has_whole_vectors(const TensorForm& form) {
  const int last = form.extents.size() - 1;
  const i64 unit = form.is_dynamic(last) ? form.dynamic_extents[last] : form.extents[last];
  return form.has_aligned_rows() && unit * size_of(form.dtype) % 16 == 0;
}

}  // namespace

DType stage_type(const Target& target, const MatmulProblem& problem) {
  if (needs_promotion(problem.a.dtype) && !target.has(Feature::fp8_mma)) {
    return DType::f16;
  }
  return problem.tf32 ? DType::tf32 : problem.a.dtype;
}

int halves_of(const MatmulProblem& problem) {
  return fused::halves_of(problem.activation, problem.epilogue.function);
}

TensorForm by_depth(const MatmulProblem& problem, InputIdent ident) {
  return ident == InputIdent::lhs ? problem.a : problem.b.transposed();
}

Major stage_major(const MatmulProblem& problem, InputIdent ident) {
  const DType type = problem.a.dtype;
  const bool takes_either = size_of(type) == 2 || (type == DType::f32 && !problem.tf32);
  // The second half of a gate must start at a multiple of 16 bytes too.
  const bool halves_are_aligned = ident == InputIdent::lhs || halves_of(problem) == 1 ||
                                  problem.n() / 2 * size_of(type) % 16 == 0;
  return takes_either && halves_are_aligned && is_column_major(by_depth(problem, ident)) ? Major::mn
                                                                                         : Major::k;
}

bool needs_packing(const MatmulProblem& problem, InputIdent ident) {
  const TensorForm form = by_depth(problem, ident);
  const int rank = form.extents.size();
  int batch_axes = 0;
  for (int axis = 0; axis < rank - 2; ++axis) {
    batch_axes += form.extents[axis] > 1 && form.strides[axis] != 0 ? 1 : 0;
  }
  const auto repeats = [&](int axis) { return form.extents[axis] > 1 && form.strides[axis] == 0; };
  const bool along_k = stage_major(problem, ident) == Major::k;
  const bool is_aligned =
      along_k != is_column_major(form) && (along_k ? form : form.transposed()).has_aligned_rows();
  return !is_aligned || batch_axes > most_tma_batch_axes || repeats(rank - 2) || repeats(rank - 1);
}

bool has_epilogue_inputs(const MatmulProblem& problem) {
  return problem.c || problem.residual || problem.bias || problem.row_scales ||
         problem.column_scales || !problem.epilogue_inputs.empty();
}

int epilogue_matrices(const MatmulProblem& problem) {
  return (problem.c ? 1 : 0) + (problem.residual ? 1 : 0) +
         static_cast<int>(problem.epilogue_inputs.size());
}

bool has_costly_epilogue(const MatmulProblem& problem) {
  return fused::is_costly(problem.activation, problem.epilogue);
}

bool has_aligned_epilogue(const MatmulProblem& problem) {
  const auto is_aligned = [](const std::optional<TensorForm>& form) {
    return !form || form->extents == Extents{1} || has_whole_vectors(*form);
  };
  const auto is_aligned_or_by_row = [&](const TensorForm& form) {
    return form.strides[form.strides.size() - 1] == 0 || is_aligned(form);
  };
  const TensorForm& out = problem.out;
  return has_whole_vectors(is_column_major(out) ? out.transposed() : out) &&
         is_aligned(problem.c) && is_aligned(problem.residual) && is_aligned(problem.bias) &&
         is_aligned(problem.column_scales) &&
         std::ranges::all_of(problem.epilogue_inputs, is_aligned_or_by_row);
}

}  // namespace cubist
