// What attention accepts.
module;
#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.attention;

import :parts;
import cubist.kernels.internal;

namespace cubist {
namespace {

using detail::concat;

/// Positions are i32, with room for the padding of tiles and pages.
constexpr i64 most_positions = i64{1} << 30;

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

void check_scale(const AttentionOptions& options) {
  if (options.scale && !std::isfinite(*options.scale)) {
    throw InputError(concat("the scale must be finite, but is ", std::to_string(*options.scale)));
  }
}

void check_options(const AttentionOptions& options, const TensorView& q, const TensorView& k) {
  check_scale(options);
  if (options.log_sum_exp) {
    check_like("log_sum_exp", *options.log_sum_exp, DType::f32,
               {q.extent(0), q.extent(1), q.extent(2)}, q);
    check_no_overlap("log_sum_exp", *options.log_sum_exp);
  }
  if (options.lengths) {
    check_like("lengths", *options.lengths, DType::i32, {q.extent(0)}, q);
  }
  if (options.page_table) {
    check_page_table(*options.page_table, q, k);
  }
  if ((options.lengths || options.page_table) && q.extent(3) > 256) {
    throw InputError(
        concat("lengths and pages need a head dimension of at most 256, but q is ", q.describe()));
  }
  if (const auto& data = options.score_data;
      data && data->dtype() != DType::f32 && data->dtype() != q.dtype()) {
    throw InputError(
        concat("score_data must be f32 or ", name_of(q.dtype()), ", but is ", data->describe()));
  }
}

f32 scale_of(const TensorView& q, const AttentionOptions& options) {
  return options.scale.value_or(static_cast<f32>(1 / std::sqrt(static_cast<f64>(q.extent(-1)))));
}

bool can_defer(f32 scale) {
  return scale > 0 && scale * std::numbers::log2e_v<f32> <= 1;
}

std::string scale_line(bool defers) {
  return option_line("scale", defers ? "a number in (0, ln 2]" : "a number outside (0, ln 2]");
}

/// Of a problem or of options.
std::string option_lines(const auto& call) {
  return option_line("causal", call.causal ? "true" : "false") +
         presence_line("log_sum_exp", call.log_sum_exp.has_value()) +
         presence_line("lengths", call.lengths.has_value()) +
         presence_line("page_table", call.page_table.has_value()) +
         presence_line("score_data", call.score_data.has_value());
}

/// TMA cannot describe an empty tensor, and is never used for one that is not aligned.
TensorForm form_of_keys(const TensorView& view) {
  TensorForm form = TensorForm::of(view);
  form.alignment = view.size() == 0 ? size_of(view.dtype()) : form.alignment;
  return form;
}

}  // namespace

AttentionProblem AttentionProblem::of(const TensorView& q, const TensorView& k, const TensorView& v,
                                      const TensorView& out, const AttentionOptions& options) {
  check_inputs(q, k, v, options.page_table.has_value());
  check_like("out", out, out.dtype() == DType::f32 ? DType::f32 : q.dtype(), q.extents(), q);
  check_no_overlap("out", out);
  check_options(options, q, k);
  return {.q = TensorForm::of(q),
          .k = form_of_keys(k),
          .v = form_of_keys(v),
          .out = TensorForm::of(out),
          .log_sum_exp = form_of(options.log_sum_exp),
          .lengths = form_of(options.lengths),
          .page_table = form_of(options.page_table),
          .score_data = form_of(options.score_data),
          .causal = options.causal,
          .defers_scale = can_defer(scale_of(q, options))};
}

std::string attend::fixed_options_of(const AttentionProblem& problem) {
  // A program that does not defer the scale serves any.
  return option_lines(problem) + (problem.defers_scale ? scale_line(true) : "");
}

std::vector<KernelArgument> attention_arguments(const TensorView& q, const TensorView& k,
                                                const TensorView& v, const TensorView& out,
                                                const AttentionOptions& options) {
  check_scale(options);
  return made_for(option_lines(options) + scale_line(can_defer(scale_of(q, options))),
                  attend::plain_arguments(q, k, v, out, options));
}

std::vector<KernelArgument> attend::plain_arguments(const TensorView& q, const TensorView& k,
                                                    const TensorView& v, const TensorView& out,
                                                    const AttentionOptions& options) {
  std::vector<KernelArgument> arguments{q, k, v, out, scale_of(q, options)};
  for (const auto& view :
       {options.log_sum_exp, options.lengths, options.page_table, options.score_data}) {
    if (view) {
      arguments.emplace_back(*view);
    }
  }
  return arguments;
}

attend::Sizes attend::Sizes::of(const AttentionProblem& problem) {
  const i64 pages = problem.page_table ? problem.page_table->extents[1] : 1;
  return {.batch = static_cast<int>(problem.q.extents[0]),
          .heads = static_cast<int>(problem.q.extents[1]),
          .key_heads = static_cast<int>(problem.k.extents[1]),
          .queries = static_cast<int>(problem.q.extents[2]),
          .keys = static_cast<int>(problem.k.extents[2] * pages),
          .depth = static_cast<int>(problem.q.extents[3])};
}

}  // namespace cubist
