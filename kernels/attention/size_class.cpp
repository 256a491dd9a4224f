// Attention's size classes, and its key in the tuning tables. A class has one tiling. Its typical
// extents stay out of the code, so classes with the same tiling share one compile.
module;
#include <algorithm>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.attention;

import cubist.dispatch;
import :plan;

namespace cubist {
namespace {

using attend::Shape;

/// Prefill leaves out masking where lengths are multiples of its step, which divides this.
constexpr int widest_step = 128;

/// Tilings follow how well the tiles fill the SMs' last wave, which changes quickly with the batch
/// and the queries, and slowly with the keys.
constexpr int fine_classes = 8;

i64 round_up(i64 extent, i64 multiple) {
  return ceil_div(extent, multiple) * multiple;
}

struct Typical {
  i64 batch;
  i64 queries;
  i64 keys;
};

Typical tops_of_class(const AttentionProblem& problem) {
  const Shape shape = Shape::of(problem);
  const i64 batch = op::class_top(shape.batch, fine_classes);
  if (attend::wants_decode(problem)) {
    constexpr i64 too_few_to_split = 256;
    return {batch, op::class_top(shape.queries, 2),
            std::max(op::class_top(shape.keys), too_few_to_split)};
  }
  const i64 queries = round_up(op::class_top(shape.queries, 2 * fine_classes), attend::team_rows);
  const i64 earlier = shape.keys - shape.queries;
  if (problem.causal && earlier >= 0) {
    return {batch, queries,
            queries + (earlier == 0 ? 0 : round_up(op::class_top(earlier), widest_step))};
  }
  return {batch, queries, round_up(op::class_top(shape.keys), widest_step)};
}

/// An extent of 0 or 1 stays static.
void make_dynamic(TensorForm& form, int axis, i64 typical, int multiple = 1) {
  if (form.extents[axis] > 1) {
    form = form.with_dynamic(axis, std::clamp<i64>(typical, 2, attend::most_positions), multiple);
  }
}

/// For a tensor that moves an element at a time, and so needs no class for each alignment.
void make_dynamic(std::optional<TensorForm>& form, const std::vector<i64>& typical) {
  if (!form) {
    return;
  }
  form->alignment = size_of(form->dtype);
  i64 dense = 1;
  for (int axis = form->extents.size() - 1; axis >= 0; --axis) {
    if (form->extents[axis] > 1 && typical[axis] > 0) {
      form->extents[axis] = std::max<i64>(typical[axis], 2);
      form->dynamic_extents[axis] = 1;
    }
    if (form->extents[axis] == 1) {
      form->strides[axis] = 1;
    } else if (form->strides[axis] > 1) {
      form->strides[axis] = dense;
      form->dynamic_strides[axis] = 1;
    }
    dense *= form->extents[axis];
  }
}

}  // namespace

Shape Shape::of(const AttentionProblem& problem) {
  const i64 pages = problem.page_table ? problem.page_table->extents[1] : 1;
  return {.batch = static_cast<int>(problem.q.extents[0]),
          .heads = static_cast<int>(problem.q.extents[1]),
          .key_heads = static_cast<int>(problem.k.extents[1]),
          .queries = static_cast<int>(problem.q.extents[2]),
          .keys = static_cast<int>(problem.k.extents[2] * pages),
          .head_dim = static_cast<int>(problem.q.extents[3])};
}

bool attend::wants_decode(const AttentionProblem& problem) {
  const Shape shape = Shape::of(problem);
  return problem.lengths || problem.page_table || (shape.queries <= 16 && shape.width() <= 256);
}

AttentionProblem library::Attention::dynamic(Problem problem, op::Range range) {
  const Shape shape = Shape::of(problem);
  problem.any_size = range == op::Range::any;
  const Typical typical = problem.any_size || problem.out.view().size() == 0
                              ? Typical{shape.batch, shape.queries, shape.keys}
                              : tops_of_class(problem);
  const bool promises = !problem.any_size && !attend::wants_decode(problem);
  const bool has_whole_steps = promises && !problem.causal && shape.keys % widest_step == 0;
  const bool lines_up =
      promises && problem.causal && (shape.keys - shape.queries) % widest_step == 0;
  problem.diagonal_multiple = lines_up ? widest_step : 1;

  for (TensorForm* form : {&problem.q, &problem.out}) {
    make_dynamic(*form, 2, typical.queries);
    make_dynamic(*form, 0, typical.batch);
  }
  constexpr i64 any_count = 2;  // for an extent that no choice depends on
  for (TensorForm* form : {&problem.k, &problem.v}) {
    if (!problem.page_table) {
      make_dynamic(*form, 2, typical.keys, has_whole_steps ? widest_step : 1);
    }
    make_dynamic(*form, 0, problem.page_table ? any_count : typical.batch);
  }
  make_dynamic(problem.log_sum_exp, {typical.batch, 0, typical.queries});
  make_dynamic(problem.lengths, {typical.batch});
  if (problem.page_table) {
    make_dynamic(problem.page_table, {typical.batch, ceil_div(typical.keys, problem.k.extents[2])});
  }
  if (problem.score_data) {
    make_dynamic(problem.score_data, std::vector(problem.score_data->extents.size(), any_count));
  }
  return problem;
}

TableKey library::Attention::key(const Target& /*target*/, const Problem& problem) {
  const Shape shape = Shape::of(problem);
  std::string variant =
      detail::concat(name_of(problem.q.dtype), " to ", name_of(problem.out.dtype));
  const auto mention = [&](bool holds, const char* words) { variant += holds ? words : ""; };
  mention(attend::wants_decode(problem), ", decode");
  mention(problem.causal, ", causal");
  mention(problem.log_sum_exp.has_value(), ", log_sum_exp");
  mention(problem.lengths.has_value(), ", lengths");
  mention(problem.page_table.has_value(), ", paged");
  mention(problem.score.function.has_value(), ", score function");
  mention(!problem.defers_scale, ", early scale");
  return {.variant = variant,
          .size_class = SizeClass::attention(shape.heads, shape.keys, shape.head_dim),
          .shape = {shape.batch, shape.heads, shape.key_heads, shape.queries, shape.keys,
                    shape.head_dim},
          .layout = op::layout_of({problem.q, problem.k, problem.v, problem.out, problem.page_table,
                                   problem.score_data})};
}

}  // namespace cubist
