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

struct Entrant {
  Score score;
  std::optional<Executable> kernel;
  std::function<void(Stream)> replay;
  int launches = 0;  ///< in one replay
  std::vector<f64> times;

  [[nodiscard]] bool is_in() const { return score.standing == Standing::ranked; }
};

class Contest {
 public:
  Contest(Device device, const TuningOptions& options)
      : device_(std::move(device)), options_(options) {}

  void compile(std::span<const Candidate> candidates, std::size_t argument_count) {
    entrants_.resize(candidates.size());
    const int total = static_cast<int>(candidates.size());
    std::atomic<int> next = 0;
    std::mutex mutex;
    int done = 0;
    report({"compiling", done, total});
    const auto work = [&] {
      for (int i = next++; i < total; i = next++) {
        load(candidates[i], argument_count, entrants_[i]);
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
      race(scratch);
    }
  }

  [[nodiscard]] std::vector<Score> scores() const {
    std::vector<Score> scores(entrants_.size());
    std::ranges::transform(entrants_, scores.begin(), &Entrant::score);
    rank_by(options_.criterion, scores);
    return scores;
  }

 private:
  void report(const TuningProgress& progress) const {
    if (options_.progress) {
      options_.progress(progress);
    }
  }

  void load(const Candidate& candidate, std::size_t argument_count, Entrant& entrant) const {
    entrant.score.name = candidate.name;
    try {
      Program program = candidate.expand();
      entrant.score.code = fingerprint(program, options_);
      const auto known = std::ranges::find(options_.known_failures, candidate.name, &Score::name);
      if (known != options_.known_failures.end()) {
        drop(entrant.score, known->standing, known->reason);
      } else if (program.plan.arguments.size() != argument_count) {
        throw InputError(
            concat("it takes ", program.plan.arguments.size(), " arguments, not ", argument_count));
      } else {
        entrant.kernel = device_.load(std::move(program));
      }
    } catch (const DeviceFault&) {
      throw;
    } catch (const Error& error) {
      drop(entrant.score, Standing::refused, error.what());
    }
  }

  [[nodiscard]] std::vector<Entrant*> remaining() {
    std::vector<Entrant*> those;
    for (Entrant& entrant : entrants_) {
      if (entrant.is_in() && entrant.kernel) {
        those.push_back(&entrant);
      }
    }
    return those;
  }

  [[nodiscard]] std::vector<Use> uses(std::size_t argument_count) {
    std::vector<Use> all(argument_count);
    for (const Entrant* entrant : remaining()) {
      for (std::size_t i = 0; i < argument_count; ++i) {
        const ir::Argument& declared = entrant->kernel->program().plan.arguments[i];
        all[i].name = declared.name;
        all[i].is_read |= declared.access != Access::out;
        all[i].is_written |= declared.access != Access::in;
      }
    }
    return all;
  }

  /// Says who runs first, so that a watcher knows whom to blame for a crash or a hang.
  void turn(const char* stage, int done, int total, Entrant& entrant,
            const std::function<void()>& work) const {
    report({stage, done, total, entrant.score.name});
    try {
      work();
    } catch (const HazardError& error) {
      drop(entrant.score, standing_after(error.verdict()), error.what());
    } catch (const InputError& error) {
      drop(entrant.score, Standing::refused, error.what());
    } catch (const DeviceError& error) {
      drop(entrant.score, Standing::refused, error.what());
    } catch (const DeviceFault& error) {
      throw DeviceFault(concat("the candidate '", entrant.score.name, "': ", error.what()));
    }
    report({stage, done + 1, total});
  }

  void check(const Scratch& scratch) {
    Checker checker(device_, stream_, scratch, options_);
    const std::vector<Entrant*> runners = remaining();
    for (int done = 0; Entrant* entrant : runners) {
      turn("checking", done++, static_cast<int>(runners.size()), *entrant,
           [&] { checker.check(*entrant->kernel, entrant->score); });
    }
    checker.vote();
  }

  /// A graph of launches, since the host could not queue short ones as fast as they run.
  void record(Entrant& entrant, const std::vector<Copy>& copies, const Tensor& workspace,
              int passes) const {
    entrant.launches = passes * static_cast<int>(copies.size());
    entrant.replay = device_.capture(stream_, [&] {
      for (int launch = 0; launch < entrant.launches; ++launch) {
        entrant.kernel->launch({.stream = stream_, .workspace = workspace},
                               copies[launch % copies.size()].arguments);
      }
    });
  }

  /// Of the second of two replays, since the first hides the host's delay.
  [[nodiscard]] f64 replay_time(const Entrant& entrant) const {
    const std::function<void()> replay = [&] { entrant.replay(stream_); };
    return device_.time_each(stream_, std::array{replay, replay}).back();
  }

  /// They take turns, forwards and then backwards, so that all see the same throttling.
  void race(const Scratch& scratch) {
    std::vector<Copy> copies;
    copies.push_back(scratch.upload());
    std::vector<Entrant*> runners = remaining();
    i64 workspace_bytes = 0;
    for (const Entrant* entrant : runners) {
      workspace_bytes =
          std::max(workspace_bytes, entrant->kernel->workspace_bytes(copies[0].arguments));
    }
    const Tensor workspace = device_.allocate(DType::u8, {workspace_bytes});
    while (std::ssize(copies) < most_copies &&
           std::ssize(copies) * scratch.bytes() < rotated_bytes) {
      copies.push_back(scratch.upload());
    }

    const int total = (1 + timed_rounds) * static_cast<int>(runners.size());
    int done = 0;
    for (Entrant* entrant : runners) {
      turn("timing", done++, total, *entrant, [&] {
        record(*entrant, copies, workspace, 1);
        const f64 pass_us = std::max(replay_time(*entrant), static_cast<f64>(copies.size()));
        if (pass_us < least_replay_us) {
          record(*entrant, copies, workspace, static_cast<int>(least_replay_us / pass_us) + 1);
        }
      });
    }
    for (int round = 0; round < timed_rounds; ++round) {
      std::ranges::reverse(runners);
      for (Entrant* entrant : runners) {
        turn("timing", done++, total, *entrant, [&] {
          if (entrant->is_in()) {
            entrant->times.push_back(replay_time(*entrant) / entrant->launches);
          }
        });
      }
    }
    for (Entrant* entrant : remaining()) {
      std::ranges::sort(entrant->times);
      entrant->score.us = entrant->times[timed_rounds / 2];
    }
  }

  Device device_;
  const TuningOptions& options_;
  OwnedStream stream_ = device_.create_stream();
  std::vector<Entrant> entrants_;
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

std::span<const Candidate> entrants(const Device& device, std::span<const Candidate> candidates,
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
  const std::span<const Candidate> chosen = entrants(device, candidates, options);
  Contest contest(device, options);
  contest.compile(chosen, arguments.size());
  contest.run(arguments);
  return contest.scores();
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
