module;
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

module cubist.reference.attention;

import cubist.operation.core;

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

/// One query's softmax.
struct Softmax {
  std::vector<f64> probabilities;  ///< they add up to 1, unless no key is seen
  f64 log_sum_exp = -infinite;
  f64 score_error = 0;  ///< the most by which f32 can miss a score

  [[nodiscard]] f64 summing_error() const {
    return static_cast<f64>(ceil_div(std::ssize(probabilities), 16) + 32) * f32_step;
  }
};

Softmax softmax_of(const Attention& problem, const RowScores& rescore, const Sequence& sequence,
                   const AttentionRow& row) {
  const i64 head_dim = problem.q.extent(3);
  const f64 scale = problem.scale.value_or(1 / std::sqrt(static_cast<f64>(head_dim)));
  const std::vector<f64> query =
      values_of(problem.q.select(0, row.batch).select(0, row.head).select(0, row.query));
  const i64 seen = problem.causal ? std::max<i64>(row.position + 1, 0) : sequence.length;
  std::vector<f64> scores(seen);
  std::vector<f64> magnitudes(seen);
  for (i64 key = 0; key < seen; ++key) {
    for (i64 i = 0; i < head_dim; ++i) {
      const f64 term = scale * query[i] * sequence.keys[(key * head_dim) + i];
      scores[key] += term;
      magnitudes[key] += std::abs(term);
    }
    if (problem.score) {
      scores[key] = problem.score(scores[key], row.batch, row.head, row.query, key);
    }
  }
  if (rescore && seen > 0) {
    rescore(scores, row);
  }

  Softmax softmax;
  f64 top = std::numeric_limits<f64>::lowest();
  for (i64 key = 0; key < seen; ++key) {
    scores[key] = sequence.is_present[key] ? scores[key] : -infinite;
    if (std::isfinite(scores[key])) {
      const auto roundings = static_cast<f64>(ceil_div(head_dim, 16) + 4);
      softmax.score_error = std::max(
          softmax.score_error, (magnitudes[key] + std::abs(scores[key])) * roundings * f32_step);
    }
    top = std::max(top, scores[key]);
  }
  f64 total = 0;
  for (const f64 score : scores) {
    total += softmax.probabilities.emplace_back(std::exp(score - top));
  }
  for (f64& probability : softmax.probabilities) {
    probability = total == 0 ? 0 : probability / total;
  }
  softmax.log_sum_exp = top + std::log(total);
  return softmax;
}

std::vector<op::Exact> weighted_values(const Attention& problem, const Sequence& sequence,
                                       const Softmax& softmax) {
  const i64 head_dim = problem.q.extent(3);
  const bool is_half = problem.q.dtype() == DType::f16;
  const f64 underflow = is_half ? 0x1p-24 : 0x1p-125;
  const f64 relative = (is_half ? 0x1p-11 : 0x1p-8) + softmax.summing_error() +
                       std::expm1(2 * std::min(softmax.score_error, 1.0));
  std::vector<op::Exact> exact(head_dim);
  for (i64 key = 0; const f64 probability : softmax.probabilities) {
    for (i64 i = 0; i < head_dim; ++i) {
      const f64 value = sequence.values[(key * head_dim) + i];
      exact[i].value += probability * value;
      exact[i].slack += ((probability * relative) + underflow) * std::abs(value);
    }
    ++key;
  }
  return exact;
}

/// Gives rows of either output. It keeps the last head's keys, since rows come in order.
class ExactRows {
 public:
  ExactRows(Attention problem, RowScores rescore)
      : problem_(std::move(problem)), rescore_(std::move(rescore)) {}

  std::vector<op::Exact> operator()(std::string_view output, const Extents& at) {
    const std::pair head{at[0], at[1] / (problem_.q.extent(1) / problem_.k.extent(1))};
    if (gathered_ != head) {
      sequence_ = gather(problem_, head.first, head.second);
      gathered_ = head;
    }
    const i64 queries = problem_.q.extent(2);
    const auto softmax_at = [&](i64 query) {
      return softmax_of(problem_, rescore_, sequence_,
                        {at[0], at[1], query, query + sequence_.length - queries});
    };
    if (output == "out") {
      return weighted_values(problem_, sequence_, softmax_at(at[2]));
    }
    std::vector<op::Exact> logs;
    for (i64 query = 0; query < queries; ++query) {
      const Softmax softmax = softmax_at(query);
      logs.push_back({softmax.log_sum_exp, softmax.score_error + softmax.summing_error()});
    }
    return logs;
  }

 private:
  Attention problem_;
  RowScores rescore_;
  std::optional<std::pair<i64, i64>> gathered_;
  Sequence sequence_;
};

/// Compares `count` rows, evenly spread from the first to the last.
Comparison compare_rows(const op::Reference& reference, std::string_view output,
                        const TensorView& found, i64 count) {
  Comparison comparison(found.dtype(), found.size());
  const i64 rows = found.size() / std::max<i64>(found.extent(-1), 1);
  count = std::min(count, rows);
  for (i64 i = 0; i < count; ++i) {
    const i64 number = i * (rows - 1) / std::max<i64>(count - 1, 1);
    Extents at;
    TensorView row = found;
    for (i64 inner = rows; row.rank() > 1;) {
      inner /= row.extent(0);
      at.push_back(number / inner % row.extent(0));
      row = row.select(0, at[at.size() - 1]);
    }
    const std::vector<f64> values = values_of(row);
    for (i64 column = 0; const op::Exact& exact : reference.row(output, at)) {
      comparison.add(number, column, values[column], exact.value, exact.slack);
      ++column;
    }
  }
  return comparison;
}

i64 most_keys(const Attention& problem) {
  return problem.k.extent(2) * (problem.page_table ? problem.page_table->extent(1) : 1);
}

}  // namespace

op::Reference exact_attention(const Attention& problem, const RowScores& scores) {
  return {.terms = 2 * static_cast<f64>(most_keys(problem) + 1), .row = ExactRows{problem, scores}};
}

Comparison check_attention(const Attention& problem, const TensorView& out, i64 budget) {
  const i64 rows = budget / (2 * problem.q.extent(3) * (most_keys(problem) + 1));
  return compare_rows(exact_attention(problem), "out", out, std::max<i64>(rows, 8));
}

Comparison check_log_sum_exp(const Attention& problem, const TensorView& found) {
  return compare_rows(exact_attention(problem), "log_sum_exp", found, found.size());
}

}  // namespace cubist::reference
