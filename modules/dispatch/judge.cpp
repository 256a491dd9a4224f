// Compiling, checking and timing, in that order. Each stage takes only those that are still ranked.
module;
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

module cubist.dispatch;

import cubist.ir;
import :checker;
import :scratch;

namespace cubist {
namespace {

using detail::concat;

/// Launches rotate over copies of the tensors, up to three times a large L2.
constexpr i64 rotated_bytes = i64{192} << 20;
constexpr i64 most_copies = 128;

/// A replay lasts at least this long, so that the gap before it does not count.
constexpr f64 least_replay_us = 500;
constexpr int timed_rounds = 15;

/// What would have become of a candidate on a GPU.
Standing standing_after(const Verdict& verdict) {
  const Hazard hazard = verdict.report->hazard;
  const bool never_ends = hazard == Hazard::deadlock || hazard == Hazard::step_limit;
  return never_ends ? Standing::hung : Standing::faulted;
}

struct Trial {
  Score score;
  std::optional<Executable> kernel;
  std::function<void(Stream)> replay;
  int launches = 0;  ///< in one replay
  std::vector<f64> times;

  [[nodiscard]] bool is_in() const { return score.standing == Standing::ranked; }
};

class Autotuner {
 public:
  Autotuner(Device device, const TuningOptions& options)
      : device_(std::move(device)), options_(options) {}

  void compile(std::span<const Candidate> candidates, std::size_t argument_count) {
    trials_.resize(candidates.size());
    const int total = static_cast<int>(candidates.size());
    std::atomic<int> next = 0;
    std::mutex mutex;
    int done = 0;
    report({"compiling", done, total});
    const auto work = [&] {
      for (int i = next++; i < total; i = next++) {
        load(candidates[i], argument_count, trials_[i]);
        const std::scoped_lock lock(mutex);
        report({"compiling", ++done, total});
      }
    };
    const int processors = static_cast<int>(std::thread::hardware_concurrency());
    const int threads = std::min(options_.threads > 0 ? options_.threads : processors, total);
    std::vector<std::future<void>> helpers;
    for (int i = 1; i < threads; ++i) {
      helpers.push_back(std::async(std::launch::async, work));
    }
    work();
    for (std::future<void>& helper : helpers) {
      helper.get();
    }
  }

  void run(std::span<const KernelArgument> arguments) {
    if (remaining().empty()) {
      return;
    }
    const Scratch scratch(device_, arguments, uses(arguments.size()), options_.random_inputs,
                          options_.stream);
    if (options_.fill) {
      options_.fill(scratch.on_host());
    }
    check(scratch);
    if (!device_.is_simulator() && !remaining().empty()) {
      time_all(scratch);
    }
  }

  [[nodiscard]] std::vector<Score> scores() const {
    std::vector<Score> scores(trials_.size());
    std::ranges::transform(trials_, scores.begin(), &Trial::score);
    rank_by(options_.criterion, scores);
    return scores;
  }

 private:
  void report(const TuningProgress& progress) const {
    if (options_.progress) {
      options_.progress(progress);
    }
  }

  void load(const Candidate& candidate, std::size_t argument_count, Trial& trial) const {
    trial.score.name = candidate.name;
    try {
      Program program = candidate.expand();
      trial.score.code = fingerprint(program, options_);
      const auto known = std::ranges::find(options_.known_failures, candidate.name, &Score::name);
      if (known != options_.known_failures.end()) {
        drop(trial.score, known->standing, known->reason);
      } else if (program.plan.arguments.size() != argument_count) {
        throw InputError(
            concat("it takes ", program.plan.arguments.size(), " arguments, not ", argument_count));
      } else {
        trial.kernel = device_.load(std::move(program));
      }
    } catch (const DeviceFault&) {
      throw;
    } catch (const Error& error) {
      drop(trial.score, Standing::refused, error.what());
    }
  }

  [[nodiscard]] std::vector<Trial*> remaining() {
    std::vector<Trial*> those;
    for (Trial& trial : trials_) {
      if (trial.is_in() && trial.kernel) {
        those.push_back(&trial);
      }
    }
    return those;
  }

  [[nodiscard]] std::vector<Use> uses(std::size_t argument_count) {
    std::vector<Use> all(argument_count);
    for (const Trial* trial : remaining()) {
      for (std::size_t i = 0; i < argument_count; ++i) {
        const ir::Argument& declared = trial->kernel->program().plan.arguments[i];
        all[i].name = declared.name;
        all[i].is_read |= declared.access != Access::out;
        all[i].is_written |= declared.access != Access::in;
      }
    }
    return all;
  }

  /// Says who runs first, so that a watcher knows whom to blame for a crash or a hang.
  void run_step(const char* stage, int done, int total, Trial& trial,
                const std::function<void()>& work) const {
    report({stage, done, total, trial.score.name});
    try {
      work();
    } catch (const HazardError& error) {
      drop(trial.score, standing_after(error.verdict()), error.what());
    } catch (const InputError& error) {
      drop(trial.score, Standing::refused, error.what());
    } catch (const DeviceError& error) {
      drop(trial.score, Standing::refused, error.what());
    } catch (const DeviceFault& error) {
      throw DeviceFault(concat("the candidate '", trial.score.name, "': ", error.what()));
    }
    report({stage, done + 1, total});
  }

  void check(const Scratch& scratch) {
    Checker checker(device_, stream_, scratch, options_);
    const std::vector<Trial*> running = remaining();
    for (int done = 0; Trial* trial : running) {
      run_step("checking", done++, static_cast<int>(running.size()), *trial,
               [&] { checker.check(*trial->kernel, trial->score); });
    }
    checker.vote();
  }

  /// A graph of launches, since the host could not queue short ones as fast as they run.
  void record(Trial& trial, const std::vector<Copy>& copies, const Tensor& workspace,
              int passes) const {
    trial.launches = passes * static_cast<int>(copies.size());
    trial.replay = device_.capture(stream_, [&] {
      for (int launch = 0; launch < trial.launches; ++launch) {
        trial.kernel->launch({.stream = stream_, .workspace = workspace},
                             copies[launch % copies.size()].arguments);
      }
    });
  }

  /// Of the second of two replays, since the first hides the host's delay.
  [[nodiscard]] f64 replay_time(const Trial& trial) const {
    const std::function<void()> replay = [&] { trial.replay(stream_); };
    return device_.time_each(stream_, std::array{replay, replay}).back();
  }

  /// They take turns, forwards and then backwards, so that all see the same throttling.
  void time_all(const Scratch& scratch) {
    std::vector<Copy> copies;
    copies.push_back(scratch.upload());
    std::vector<Trial*> running = remaining();
    i64 workspace_bytes = 0;
    for (const Trial* trial : running) {
      workspace_bytes =
          std::max(workspace_bytes, trial->kernel->workspace_bytes(copies[0].arguments));
    }
    const Tensor workspace = device_.allocate(DType::u8, {workspace_bytes});
    while (std::ssize(copies) < most_copies &&
           std::ssize(copies) * scratch.bytes() < rotated_bytes) {
      copies.push_back(scratch.upload());
    }

    const int total = (1 + timed_rounds) * static_cast<int>(running.size());
    int done = 0;
    for (Trial* trial : running) {
      run_step("timing", done++, total, *trial, [&] {
        record(*trial, copies, workspace, 1);
        const f64 pass_us = std::max(replay_time(*trial), static_cast<f64>(copies.size()));
        if (pass_us < least_replay_us) {
          record(*trial, copies, workspace, static_cast<int>(least_replay_us / pass_us) + 1);
        }
      });
    }
    for (int round = 0; round < timed_rounds; ++round) {
      std::ranges::reverse(running);
      for (Trial* trial : running) {
        run_step("timing", done++, total, *trial, [&] {
          if (trial->is_in()) {
            trial->times.push_back(replay_time(*trial) / trial->launches);
          }
        });
      }
    }
    for (Trial* trial : remaining()) {
      std::ranges::sort(trial->times);
      trial->score.us = trial->times[timed_rounds / 2];
    }
  }

  Device device_;
  const TuningOptions& options_;
  OwnedStream stream_ = device_.create_stream();
  std::vector<Trial> trials_;
};

}  // namespace

std::string fingerprint(const Program& program, const TuningOptions& options) {
  return fingerprint(concat(ir::print(program), options.reference ? " by reference " : " by vote ",
                            to_bits(options.tolerance.value_or(-1))));
}

void check_names(std::span<const Candidate> candidates) {
  if (candidates.empty()) {
    throw InputError("there are no candidates to choose among");
  }
  std::set<std::string> names;
  for (const Candidate& candidate : candidates) {
    if (candidate.name.empty() || !candidate.expand) {
      throw InputError("each candidate needs a name, and a function that expands it");
    }
    if (!names.insert(candidate.name).second) {
      throw InputError(concat("two candidates are called '", candidate.name, "'"));
    }
  }
}

std::span<const Candidate> shortlisted(const Device& device, std::span<const Candidate> candidates,
                                       const TuningOptions& options) {
  check_names(candidates);
  if (options.shortlist.value_or(1) < 1) {
    throw InputError(concat("a shortlist has at least one candidate, not ", *options.shortlist));
  }
  if (!(options.tolerance.value_or(0) >= 0)) {
    throw InputError("a tolerance is a number, and not negative");
  }
  if (device.is_capturing(options.stream)) {
    throw InputError("cannot tune while the stream is being captured; tune before the capture");
  }
  const std::size_t count = options.shortlist.value_or(std::ssize(candidates));
  return candidates.first(std::min(count, candidates.size()));
}

std::vector<Score> judge(const Device& device, std::span<const Candidate> candidates,
                         std::span<const KernelArgument> arguments, const TuningOptions& options) {
  const std::span<const Candidate> chosen = shortlisted(device, candidates, options);
  Autotuner autotuner(device, options);
  autotuner.compile(chosen, arguments.size());
  autotuner.run(arguments);
  return autotuner.scores();
}

void print_progress(const TuningProgress& progress) {
  const bool is_last = progress.done == progress.total;
  if (isatty(STDERR_FILENO) != 0) {
    std::fprintf(stderr, "\r%s: %d of %d%s", progress.stage.c_str(), progress.done, progress.total,
                 is_last ? "\n" : "");
  } else if (is_last) {
    std::fprintf(stderr, "%s: %d of %d\n", progress.stage.c_str(), progress.done, progress.total);
  }
}

}  // namespace cubist
