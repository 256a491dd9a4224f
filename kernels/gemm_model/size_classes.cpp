// Size classes of M, and the configs that they share. Classes are fine, so that none wastes much of
// a tile. To keep compiles few, all the classes of a wide range pick from one small palette: a
// greedy set cover, in which each class has a config that is nearly its best.
module;
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <deque>
#include <functional>
#include <limits>
#include <mutex>
#include <numeric>
#include <vector>

module cubist.kernels.gemm_model;

namespace cubist {
namespace {

/// What a class of a large weight may lose against its own best config, by the model.
constexpr f64 tolerance = 0.045;

/// The classes up to this M have two palettes, and those beyond it one for every two doublings.
constexpr i64 most_served_m = 4096;

/// Smaller weights trade more kernels for less loss.
constexpr i64 large_weight = i64{1} << 24;

/// How many times a class's loss counts. Powers of two are called the most; and past the token
/// counts of a server, a few configs serve all classes well.
f64 weight_of(const GemmDescription& top) {
  if (top.m > most_served_m || (top.m >= 128 && std::has_single_bit(static_cast<u64>(top.m)))) {
    return top.m < 2048 ? 3 : 6;
  }
  return std::clamp(std::sqrt(large_weight / static_cast<f64>(top.n * top.k)), 1.0, 2.0);
}

using Palette = std::vector<PipelineConfig>;

/// A config, and what it loses in each class of a range.
struct Column {
  PipelineConfig config;
  std::vector<f64> losses;
};

/// The tops of the classes that share a palette with this one.
std::vector<i64> classes_around(const GemmDescription& gemm) {
  i64 bottom = 0;
  i64 top = 128;
  while (top < gemm.m) {
    bottom = top;
    top = std::max<i64>(4 * top, most_served_m);
  }
  std::vector<i64> tops{top_of_gemm_class(bottom + 1, gemm.n * gemm.k)};
  while (tops.back() < top) {
    tops.push_back(top_of_gemm_class(tops.back() + 1, gemm.n * gemm.k));
  }
  return tops;
}

GemmDescription with_m(GemmDescription gemm, i64 m) {
  gemm.m = m;
  return gemm;
}

/// The best few configs of each class; or, where neighbours have many tiles alike, of every third.
std::vector<Column> contenders(const Target& target, const GemmDescription& gemm,
                               const ConfigFilter& allows, const std::vector<i64>& tops) {
  constexpr std::size_t from_each = 4;
  std::vector<Column> columns;
  for (std::size_t i = 0; i < tops.size(); ++i) {
    if (tops[i] > 1024 && (tops.size() - 1 - i) % 3 != 0) {
      continue;
    }
    const std::vector<TimedConfig> timed = timed_candidates(target, with_m(gemm, tops[i]), allows);
    for (std::size_t place = 0; place < std::min(timed.size(), from_each); ++place) {
      if (std::ranges::find(columns, timed[place].config, &Column::config) == columns.end()) {
        columns.push_back({timed[place].config});
      }
    }
  }
  for (const i64 m : tops) {
    const GemmDescription top = with_m(gemm, m);
    f64 best = std::numeric_limits<f64>::max();
    for (Column& column : columns) {
      const bool fits = fits_grid(target, top, column.config);
      column.losses.push_back(fits ? pipeline_time(target, top, column.config)
                                   : std::numeric_limits<f64>::max());
      best = std::min(best, column.losses.back());
    }
    for (Column& column : columns) {
      column.losses.back() = weight_of(top) * ((column.losses.back() / best) - 1);
    }
  }
  return columns;
}

class Cover {
 public:
  explicit Cover(const std::vector<Column>& columns) : columns_(&columns) {
    while (!is_whole(chosen_)) {
      chosen_.push_back(best_beside(chosen_));
    }
    // An early choice may have been overtaken by the later ones.
    for (std::size_t i = 0; i < chosen_.size();) {
      Choice others = chosen_;
      others.erase(others.begin() + static_cast<std::ptrdiff_t>(i));
      if (is_whole(others)) {
        chosen_ = others;
        continue;
      }
      others.push_back(best_beside(others));
      if (is_whole(others)) {
        chosen_[i] = others.back();
      }
      ++i;
    }
  }

  [[nodiscard]] Palette palette() const {
    Palette configs(chosen_.size());
    std::ranges::transform(chosen_, configs.begin(), &Column::config);
    return configs;
  }

 private:
  using Choice = std::vector<const Column*>;

  [[nodiscard]] std::vector<f64> losses_of(const Choice& choice) const {
    std::vector<f64> losses(columns_->front().losses.size(), 1);
    for (const Column* column : choice) {
      std::ranges::transform(losses, column->losses, losses.begin(), std::ranges::min);
    }
    return losses;
  }

  [[nodiscard]] bool is_whole(const Choice& choice) const {
    return std::ranges::max(losses_of(choice)) <= tolerance;
  }

  /// A class that stays uncovered counts for several that are covered only just.
  [[nodiscard]] const Column* best_beside(const Choice& choice) const {
    const std::vector<f64> losses = losses_of(choice);
    const auto penalty = [](f64 before, f64 own) {
      const f64 loss = std::min(before, own);
      return loss <= tolerance ? loss : 6 * tolerance;
    };
    const auto total = [&](const Column& column) {
      return std::inner_product(losses.begin(), losses.end(), column.losses.begin(), 0.0,
                                std::plus{}, penalty);
    };
    return &*std::ranges::min_element(*columns_, {}, total);
  }

  const std::vector<Column>* columns_;
  Choice chosen_;
};

Palette make_palette(const Target& target, const GemmDescription& gemm,
                     const ConfigFilter& allows) {
  const std::vector<Column> columns = contenders(target, gemm, allows, classes_around(gemm));
  return columns.empty() ? Palette{} : Cover{columns}.palette();
}

/// A palette takes as long to make as a hundred picks, so the last ones are kept.
Palette kept_palette(const Target& target, const GemmDescription& gemm) {
  struct Kept {
    Target target;
    GemmDescription range;
    Palette palette;
  };
  constexpr std::size_t most_kept = 256;
  static std::mutex mutex;
  static std::deque<Kept>& all = *new std::deque<Kept>;  // outlives users' static objects

  const GemmDescription range = with_m(gemm, classes_around(gemm).back());
  {
    const std::scoped_lock lock{mutex};
    const auto is_it = [&](const Kept& kept) {
      return kept.target == target && kept.range == range;
    };
    if (const auto found = std::ranges::find_if(all, is_it); found != all.end()) {
      return found->palette;
    }
  }
  const Palette palette = make_palette(target, range, {});
  const std::scoped_lock lock{mutex};
  all.push_front({target, range, palette});
  all.resize(std::min(all.size(), most_kept));
  return palette;
}

}  // namespace

i64 top_of_gemm_class(i64 m, i64 weight_elements) {
  // TMA is slow to fill in the rows between M and the top. Only a large weight's loads hide that.
  const i64 most_in_eights = weight_elements < large_weight ? 128 : 32;
  const auto below = static_cast<i64>(std::bit_floor(static_cast<u64>(std::max<i64>(m - 1, 1))));
  const i64 step = m <= most_in_eights ? 8 : std::max<i64>(below / 32, m <= 512 ? 16 : 32);
  return ceil_div(m, step) * step;
}

std::vector<TimedConfig> class_candidates(const Target& target, const GemmDescription& gemm,
                                          const ConfigFilter& allows) {
  std::vector<TimedConfig> shared;
  for (const PipelineConfig& config :
       allows ? make_palette(target, gemm, allows) : kept_palette(target, gemm)) {
    if (fits_grid(target, gemm, config)) {
      shared.push_back({pipeline_time(target, gemm, config), config});
    }
  }
  std::ranges::stable_sort(shared, {}, &TimedConfig::time);

  // The sample of classes may have missed this one's best config.
  const std::vector<TimedConfig> own = timed_candidates(target, gemm, allows);
  const bool is_covered = !shared.empty() && !own.empty() &&
                          shared.front().time <= (1 + 2 * tolerance) * own.front().time;
  return is_covered ? shared : own;
}

}  // namespace cubist
