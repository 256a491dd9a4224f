// What attention accepts.
module;
#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.attention;

import :plan;

namespace cubist {
namespace {

using attend::most_positions;
using attend::Views;
using detail::concat;

void check_inputs(const TensorView& q, const TensorView& k, const TensorView& v, bool is_paged) {
  const auto both = [&] { return concat("q is ", q.describe(), " and k is ", k.describe()); };
  if (q.rank() != 4 || k.rank() != 4) {
    throw InputError(
        concat("attention takes q [B, Hq, Sq, D] and k [B, Hkv, Sk, D], but ", both()));
  }
  if ((q.dtype() != DType::bf16 && q.dtype() != DType::f16) || k.dtype() != q.dtype()) {
    throw InputError(concat("attention's inputs are all bf16 or all f16, but ", both()));
  }
  if (v.dtype() != k.dtype() || v.extents() != k.extents()) {
    throw InputError(
        concat("k and v must be alike, but k is ", k.describe(), " and v is ", v.describe()));
  }
  if (q.extent(3) != k.extent(3)) {
    throw InputError(concat("the head dimensions differ: ", both()));
  }
  if (!is_paged && q.extent(0) != k.extent(0)) {
    throw InputError(concat("the batch sizes differ: ", both()));
  }
  if (k.extent(1) == 0 ? q.extent(1) != 0 : q.extent(1) % k.extent(1) != 0) {
    throw InputError(concat("the heads of q must be a multiple of those of k, but ", both()));
  }
  if (q.extent(3) > 1024 || q.extent(3) == 0) {
    throw InputError(concat("the head dimension is from 1 to 1024, but ", both()));
  }
  if (std::max({q.size() / q.extent(3), k.extent(0), k.extent(2)}) > most_positions) {
    throw InputError(
        concat("attention takes at most 2^30 queries in all, and 2^30 keys, but ", both()));
  }
}

void check_like(const char* name, const TensorView& given, DType dtype, const Extents& extents,
                const TensorView& q) {
  if (given.dtype() != dtype || given.extents() != extents) {
    throw InputError(concat(name, " must be ", TensorView{nullptr, dtype, extents}.describe(),
                            " for a q of ", q.describe(), ", but is ", given.describe()));
  }
}

void check_page_table(const TensorView& table, const TensorView& q, const TensorView& k) {
  if (table.dtype() != DType::i32 || table.rank() != 2 || table.extent(0) != q.extent(0)) {
    throw InputError(concat("the page table must be i32[", q.extent(0), ", pages] for a q of ",
                            q.describe(), ", but is ", table.describe()));
  }
  if (k.extent(2) == 0 || table.extent(1) > most_positions / (k.extent(2) + 32)) {
    throw InputError(concat("a page holds at least one key, and a sequence under 2^30, but k is ",
                            k.describe(), " and the page table is ", table.describe()));
  }
}

void check_outputs(Views& x) {
  const TensorView& q = x.q;
  if (!x.out.is_given()) {
    x.out.infer(q.dtype(), q.extents());
  }
  check_like("out", x.out, x.out.dtype() == DType::f32 ? DType::f32 : q.dtype(), q.extents(), q);
  if (x.log_sum_exp) {
    const Extents rows{q.extent(0), q.extent(1), q.extent(2)};
    if (!x.log_sum_exp->is_given()) {
      x.log_sum_exp->infer(DType::f32, rows);
    }
    check_like("log_sum_exp", *x.log_sum_exp, DType::f32, rows, q);
  }
}

void check_optional_inputs(const Views& x) {
  const TensorView& q = x.q;
  if (x.lengths) {
    check_like("lengths", *x.lengths, DType::i32, {q.extent(0)}, q);
  }
  if (x.page_table) {
    check_page_table(*x.page_table, q, x.k);
  }
  if ((x.lengths || x.page_table) && q.extent(3) > 256) {
    throw InputError(
        concat("lengths and pages need a head dimension of at most 256, but q is ", q.describe()));
  }
  if (const auto& data = x.score_data;
      data && data->dtype() != DType::f32 && data->dtype() != q.dtype()) {
    throw InputError(
        concat("score_data must be f32 or ", name_of(q.dtype()), ", but is ", data->describe()));
  }
}

}  // namespace

AttentionProblem library::Attention::check(Views& x, const Settings& settings) {
  check_inputs(x.q, x.k, x.v, x.page_table.has_value());
  check_outputs(x);
  check_optional_inputs(x);
  const f32 scale =
      settings.scale.value_or(static_cast<f32>(1 / std::sqrt(static_cast<f64>(x.q.extent(3)))));
  if (!std::isfinite(scale)) {
    throw InputError(concat("the scale must be finite, but is ", std::to_string(scale)));
  }
  x.scale = scale;

  AttentionProblem problem{op::forms_of(x)};
  problem.causal = settings.causal;
  problem.defers_scale = scale > 0 && scale * std::numbers::log2e_v<f32> <= 1;
  if (settings.score) {
    attend::set_score_function(problem, settings.score);
  }
  if (x.k.size() == 0) {
    // TMA cannot describe an empty tensor, and is never used for one that is not aligned.
    problem.k.alignment = problem.v.alignment = size_of(x.k.dtype());
  }
  return problem;
}

std::vector<op::FixedOption> library::Attention::options(const Problem& problem) {
  const char* const early =
      problem.score.function ? "one for a score function" : "a number outside (0, ln 2]";
  return {{.name = "causal", .value = problem.causal ? "true" : "false"},
          {.name = "scale",
           .value = problem.defers_scale ? "a number in (0, ln 2]" : early,
           .binds = problem.defers_scale}};
}

}  // namespace cubist
