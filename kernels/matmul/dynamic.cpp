// The problem that leaves M, and in a size class also the first batch axis, to each launch.
module;
#include <algorithm>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.matmul;

import :terms;

namespace cubist {
namespace {

/// Where M is the contiguous axis of the output, whole vectors along it allow faster stores.
int kept_multiple(const MatmulProblem& problem) {
  const TensorForm& out = problem.out;
  const int vector = 16 / size_of(out.dtype);
  return out.strides[out.strides.size() - 2] == 1 && problem.m() % vector == 0 ? vector : 1;
}

void make_m_dynamic(MatmulProblem& problem, i64 typical, int multiple) {
  for_each_with_rows(problem, [&](TensorForm& form) {
    form = form.with_dynamic(form.extents.size() - 2, typical, multiple);
  });
  if (problem.row_scales) {
    problem.row_scales = problem.row_scales->with_dynamic(0, typical, multiple);
  }
}

/// No kernel reads the stride of an axis of one element, as in the last row of a longer sequence.
void forget_unused_strides(TensorForm& form) {
  for (int axis = form.extents.size() - 2; axis >= 0; --axis) {
    if (form.extents[axis] == 1) {
      form.strides[axis] = form.extents[axis + 1] * form.strides[axis + 1];
    }
  }
}

}  // namespace

MatmulProblem library::Matmul::dynamic(MatmulProblem problem, op::Range range) {
  if (range == op::Range::any) {
    if (problem.m() < 2) {
      throw InputError(detail::concat("a matmul for any M needs a typical M of at least 2, not ",
                                      problem.m(), ", to tell its rows from what is broadcast"));
    }
    make_m_dynamic(problem, problem.m(), 1);
    problem.any_m = true;
    problem.most_m = 0;
    return problem;
  }
  if (problem.out.extents.size() > 2 && problem.out.extents[0] > 1) {
    const i64 typical = top_of_batch_class(problem.out.extents[0]);
    const auto vary = [&](TensorForm& form) { form = form.with_dynamic(0, typical); };
    for_each_with_rows(problem, vary);
    vary(problem.b);
  }
  if (problem.m() > 1 && !problem.any_m) {
    const int multiple = kept_multiple(problem);
    problem.most_m = std::min(top_of_m_class(problem), longest_axis) / multiple * multiple;
    make_m_dynamic(problem, problem.most_m, multiple);
  }
  for_each_with_rows(problem, forget_unused_strides);
  return problem;
}

}  // namespace cubist
