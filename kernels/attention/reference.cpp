module;
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <optional>
#include <vector>

module cubist.reference.attention;

namespace cubist::reference {
namespace {

constexpr f64 infinite = std::numeric_limits<f64>::infinity();
constexpr f64 f32_step = 0x1p-23;

/// One head's keys and values, in order and cut to the sequence's length.
struct Sequence {
  i64 length = 0;
  std::vector<f64> keys;
  std::vector<f64> values;
  std::vector<bool> is_present;  ///< false for the places of a missing page
};

Sequence gather(const Attention& problem, i64 batch, i64 key_head) {
  const std::vector<f64> pages = problem.page_table
                                     ? values_of(problem.page_table->select(0, batch))
                                     : std::vector{static_cast<f64>(batch)};
  const i64 page_size = problem.k.extent(2);
  const auto is_page = [&](f64 page) {
    return page >= 0 && static_cast<i64>(page) < problem.k.extent(0);
  };
  Sequence sequence{.length = page_size * std::ssize(pages)};
  while (!problem.lengths && sequence.length > 0 &&
         !is_page(pages[(sequence.length / page_size) - 1])) {
    sequence.length -= page_size;
  }
  if (problem.lengths) {
    const auto given = static_cast<i64>(values_of(*problem.lengths)[batch]);
    sequence.length = std::clamp<i64>(given, 0, sequence.length);
  }
  for (i64 first = 0; first < sequence.length; first += page_size) {
    const bool is_present = is_page(pages[first / page_size]);
    sequence.is_present.resize(first + page_size, is_present);
    const auto append = [&](std::vector<f64>& to, const TensorView& from) {
      const auto page = static_cast<i64>(pages[first / page_size]);
      const std::vector<f64> rows = is_present ? values_of(from.select(0, page).select(0, key_head))
                                               : std::vector<f64>(page_size * from.extent(3));
      to.insert(to.end(), rows.begin(), rows.end());
    };
    append(sequence.keys, problem.k);
    append(sequence.values, problem.v);
  }
  return sequence;
}

struct Row {
  i64 number = 0;
  i64 batch = 0;
  i64 head = 0;
  i64 query = 0;
  std::vector<f64> weights;  ///< they add up to 1, unless no key is seen
  f64 log_sum_exp = -infinite;
  f64 score_error = 0;  ///< the most by which f32 can miss a score
};

void weigh(const Attention& problem, const Sequence& sequence, Row& row) {
  const i64 depth = problem.q.extent(3);
  const f64 scale = problem.scale.value_or(1 / std::sqrt(static_cast<f64>(depth)));
  const std::vector<f64> query =
      values_of(problem.q.select(0, row.batch).select(0, row.head).select(0, row.query));
  const i64 later = problem.causal ? problem.q.extent(2) - 1 - row.query : 0;
  f64 top = std::numeric_limits<f64>::lowest();
  for (i64 key = 0; key < sequence.length - later; ++key) {
    f64 score = 0;
    f64 magnitude = 0;
    for (i64 i = 0; i < depth; ++i) {
      const f64 term = scale * query[i] * sequence.keys[(key * depth) + i];
      score += term;
      magnitude += std::abs(term);
    }
    if (problem.score) {
      score = problem.score(score, row.batch, row.head, row.query, key);
    }
    score = sequence.is_present[key] ? score : -infinite;
    if (std::isfinite(score)) {
      const auto roundings = static_cast<f64>(ceil_div(depth, 16) + 4);
      row.score_error =
          std::max(row.score_error, (magnitude + std::abs(score)) * roundings * f32_step);
    }
    row.weights.push_back(score);
    top = std::max(top, score);
  }
  f64 total = 0;
  for (f64& weight : row.weights) {
    weight = std::exp(weight - top);
    total += weight;
  }
  for (f64& weight : row.weights) {
    weight = total == 0 ? 0 : weight / total;
  }
  row.log_sum_exp = top + std::log(total);
}

/// Visits `count` rows, evenly spread from the first to the last.
void for_rows(const Attention& problem, i64 count,
              const std::function<void(const Row&, const Sequence&)>& visit) {
  const i64 heads = problem.q.extent(1);
  const i64 queries = problem.q.extent(2);
  const i64 rows = problem.q.extent(0) * heads * queries;
  Sequence sequence;
  i64 gathered = -1;
  for (i64 i = 0; i < count; ++i) {
    const i64 number = i * (rows - 1) / std::max<i64>(count - 1, 1);
    Row row{.number = number,
            .batch = number / queries / heads,
            .head = number / queries % heads,
            .query = number % queries};
    const i64 group = heads / problem.k.extent(1);
    if (gathered != number / queries / group) {
      gathered = number / queries / group;
      sequence = gather(problem, row.batch, row.head / group);
    }
    weigh(problem, sequence, row);
    visit(row, sequence);
  }
}

f64 summing_error(const Row& row) {
  return static_cast<f64>(ceil_div(std::ssize(row.weights), 16) + 32) * f32_step;
}

}  // namespace

Comparison check_attention(const Attention& problem, const TensorView& out, i64 budget) {
  const i64 depth = problem.q.extent(3);
  const i64 keys = problem.k.extent(2) * (problem.page_table ? problem.page_table->extent(1) : 1);
  const i64 rows =
      std::min(out.size() / depth, std::max<i64>(budget / (2 * depth * (keys + 1)), 8));
  const bool is_half = problem.q.dtype() == DType::f16;
  const f64 rounding = is_half ? 0x1p-11 : 0x1p-8;
  const f64 underflow = is_half ? 0x1p-24 : 0x1p-125;

  Comparison comparison(out.dtype(), out.size());
  for_rows(problem, rows, [&](const Row& row, const Sequence& sequence) {
    const std::vector<f64> found =
        values_of(out.select(0, row.batch).select(0, row.head).select(0, row.query));
    const f64 relative =
        rounding + summing_error(row) + std::expm1(2 * std::min(row.score_error, 1.0));
    std::vector<f64> exact(depth);
    std::vector<f64> slack(depth);
    for (i64 key = 0; key < std::ssize(row.weights); ++key) {
      for (i64 i = 0; i < depth; ++i) {
        const f64 value = sequence.values[(key * depth) + i];
        exact[i] += row.weights[key] * value;
        slack[i] += ((row.weights[key] * relative) + underflow) * std::abs(value);
      }
    }
    for (i64 i = 0; i < depth; ++i) {
      comparison.add(row.number, i, found[i], exact[i], slack[i]);
    }
  });
  return comparison;
}

Comparison check_log_sum_exp(const Attention& problem, const TensorView& found) {
  const std::vector<f64> values = values_of(found);
  Comparison comparison(found.dtype(), found.size());
  for_rows(problem, found.size(), [&](const Row& row, const Sequence& /*sequence*/) {
    comparison.add(row.number, 0, values[row.number], row.log_sum_exp,
                   row.score_error + summing_error(row));
  });
  return comparison;
}

}  // namespace cubist::reference
