// Runs subjects and their mutants on every core, and judges the simulator by what it reported.
module;
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

module mutation;

namespace mutation {
namespace {

using detail::concat;

constexpr int fewest_mutants = 200;
constexpr int least_percent_reported = 95;

/// Survivors run on this many more schedules, on all of which their output must be right.
constexpr int survivor_seeds = 3;

struct Run {
  const Subject* subject = nullptr;
  std::optional<Mutant> mutant;
  u64 seed = 0;

  std::optional<Hazard> hazard;
  std::string trouble;  ///< why it was neither reported nor right; for no mutant, why not right

  [[nodiscard]] std::string title() const {
    return mutant ? concat(subject->name, ", ", mutant->name)
                  : concat(subject->name, ", unmutated, seed ", seed);
  }
};

std::string trouble_with(const Trial& trial) {
  if (trial.verdict.outcome != Outcome::clean) {
    return describe(trial.verdict);
  }
  return trial.is_right ? "" : "the verdict is clean, but the output is wrong";
}

void perform(Run& run) {
  const Subject& subject = *run.subject;
  if (!run.mutant) {
    run.trouble = trouble_with(try_on_simulator(subject, subject.program, run.seed));
    return;
  }
  const Program program = run.mutant->apply(subject.program);
  const Trial first = try_on_simulator(subject, program, run.seed);
  if (first.verdict.report) {
    run.hazard = first.verdict.report->hazard;
    return;
  }
  run.trouble = trouble_with(first);
  for (int extra = 1; extra <= survivor_seeds && run.trouble.empty(); ++extra) {
    const std::string trouble = trouble_with(try_on_simulator(subject, program, run.seed + extra));
    run.trouble = trouble.empty() ? "" : concat("only with seed ", run.seed + extra, ": ", trouble);
  }
}

void perform_all(std::span<Run> runs) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < runs.size(); i = next++) {
      try {
        perform(runs[i]);
      } catch (const std::exception& error) {
        runs[i].trouble = error.what();
      }
    }
  };
  std::vector<std::jthread> workers;
  for (unsigned core = 1; core < std::thread::hardware_concurrency(); ++core) {
    workers.emplace_back(work);
  }
  work();
}

std::vector<Run> plan_runs(std::span<const Subject> subjects, const SurveyOptions& options) {
  std::vector<Run> runs;
  for (const Subject& subject : subjects) {
    for (Mutant& mutant : mutants_of(subject.program)) {
      runs.push_back({.subject = &subject, .mutant = std::move(mutant), .seed = options.seed});
    }
  }
  if (options.sample && std::cmp_less(*options.sample, runs.size())) {
    std::mt19937_64 random{options.seed};
    for (int i = 0; i < *options.sample; ++i) {
      std::swap(runs[i], runs[i + random() % (runs.size() - i)]);
    }
    runs.resize(*options.sample);
  }
  for (const Subject& subject : subjects) {
    for (int seed = 0; seed < options.seeds; ++seed) {
      runs.push_back({.subject = &subject, .seed = options.seed + seed});
    }
  }
  return runs;
}

struct Score {
  int mutants = 0;
  int reported = 0;
  std::set<std::string> hazards;

  void add(const std::optional<Hazard>& hazard) {
    ++mutants;
    if (hazard) {
      ++reported;
      hazards.emplace(name_of(*hazard));
    }
  }
};

class Judge {
 public:
  explicit Judge(std::span<const Reason> reasons) : reasons_(reasons), uses_(reasons.size()) {}

  void add(const Run& run) {
    if (!run.trouble.empty()) {
      failures_.push_back(concat(run.title(), ": ", run.trouble));
    }
    if (!run.mutant) {
      ++controls_;
      clean_controls_ += run.trouble.empty() ? 1 : 0;
      return;
    }
    total_.add(run.hazard);
    by_subject_[run.subject->name].add(run.hazard);
    by_operation_[run.mutant->operation].add(run.hazard);
    if (!run.hazard && run.trouble.empty()) {
      explain(run);
    }
  }

  /// What only the whole set of mutants can show.
  void check_totals() {
    if (total_.mutants < fewest_mutants ||
        100 * total_.reported < least_percent_reported * total_.mutants) {
      failures_.push_back(concat(total_.reported, " of ", total_.mutants,
                                 " mutants were reported, but the bar is ", least_percent_reported,
                                 "% of at least ", fewest_mutants));
    }
    for (std::size_t i = 0; i < reasons_.size(); ++i) {
      if (uses_[i] == 0) {
        failures_.push_back(concat("no survivor needs the reason for ", reasons_[i].subjects, ", ",
                                   reasons_[i].mutants, "; remove it"));
      }
    }
  }

  [[nodiscard]] Survey result() const {
    std::string text = "| Kernel | Mutants | Reported |\n|---|---|---|\n";
    for (const auto& [name, score] : by_subject_) {
      text += concat("| ", name, " | ", score.mutants, " | ", score.reported, " |\n");
    }
    text += "\n| Operation | Mutants | Reported | As |\n|---|---|---|---|\n";
    for (const auto& [name, score] : by_operation_) {
      text += concat("| `", name, "` | ", score.mutants, " | ", score.reported, " | ",
                     detail::join(score.hazards), " |\n");
    }
    text += "\n| Kernels | Harmless mutants | Survivors |\n|---|---|---|\n";
    for (std::size_t i = 0; i < reasons_.size(); ++i) {
      text += concat("| `", reasons_[i].subjects, "` | `", reasons_[i].mutants, "` | ", uses_[i],
                     " |\n");
    }
    text += concat('\n', total_.reported, " of ", total_.mutants, " mutants were reported. ",
                   clean_controls_, " of ", controls_, " unmutated runs were clean and right.\n");
    return {.summary = text, .failures = failures_};
  }

 private:
  void explain(const Run& run) {
    const auto reason = std::ranges::find_if(
        reasons_, [&](const Reason& each) { return each.covers(run.subject->name, *run.mutant); });
    if (reason == reasons_.end()) {
      failures_.push_back(concat(run.title(), ": it survived, and no reason covers ",
                                 context(*run.mutant), " at ", run.mutant->source));
    } else {
      ++uses_[reason - reasons_.begin()];
    }
  }

  std::span<const Reason> reasons_;
  std::vector<int> uses_;
  std::vector<std::string> failures_;
  Score total_;
  std::map<std::string, Score> by_subject_;
  std::map<std::string, Score> by_operation_;
  int controls_ = 0;
  int clean_controls_ = 0;
};

}  // namespace

Survey survey(std::span<const Subject> subjects, std::span<const Reason> reasons,
              const SurveyOptions& options) {
  std::vector<Run> runs = plan_runs(subjects, options);
  perform_all(runs);
  Judge judge{reasons};
  for (const Run& run : runs) {
    judge.add(run);
  }
  if (!options.sample && options.has_all_kernels) {
    judge.check_totals();
  }
  return judge.result();
}

}  // namespace mutation
