// What a program that leaves M to its launches assumes, and checks.
module;
#include <algorithm>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.matmul;

import :signature;

namespace cubist {

TensorSpec spec_along_m(const MatmulProblem& problem, const TensorForm& form, int m_axis,
                        const char* name) {
  TensorSpec spec = form.spec(name);
  if (!problem.any_m) {
    return spec;
  }
  if (problem.m() < 2) {
    throw InputError(detail::concat("a matmul for any M needs a typical M of at least 2, not ",
                                    problem.m(), ", to tell its rows from what is broadcast"));
  }
  const int rank = form.extents.size();
  const int rows = rank + m_axis;
  if (form.extents[rows] == 1) {
    return spec;
  }
  spec.extents->at(rows) = dynamic;

  // The kernel's way to load was chosen for the strides' alignment, so they must keep it.
  const i64 step = form.strides[rows];
  const i64 vector = 16 / size_of(form.dtype);
  const i64 kept = step == 1 ? vector : std::gcd(step, vector);
  for (int axis = 0; step > 0 && axis < rank; ++axis) {
    if (form.extents[axis] > 1 && form.strides[axis] > step) {
      spec.given_strides->at(axis) = dynamic.multiple_of(std::gcd(form.strides[axis], kept));
    }
  }
  return spec;
}

void require_m(Scope& s, const MatmulProblem& problem, const Size& a_rows, const Size& out_rows) {
  if (!problem.any_m) {
    return;
  }
  const i64 tiles_in_a_row = std::max<i64>(problem.batches() * ceil_div(problem.n(), 8), 1);
  const i64 most = std::min(longest_axis, longest_axis / tiles_in_a_row * 16);
  s.require(a_rows == out_rows, "a has {} rows, but out has {}", a_rows, out_rows);
  s.require(a_rows <= most, "M is {}, but this matmul takes up to {}", a_rows, Size{most});
}

}  // namespace cubist
