// Times many configs on many problems, as the benchmark would, but within a deadline.
module;
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

module cubist.bench.picks;

namespace cubist::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t most_timed = 48;
constexpr std::size_t always_timed = 16;
constexpr std::size_t finalists = 12;
constexpr std::size_t seeded_finalists = 5;  ///< the model's first, whatever their coarse times

/// What the finalists' graphs must touch together, so that nothing stays in L2.
constexpr f64 rotated_bytes = 160 << 20;
constexpr f64 least_replay_us = 400;
constexpr f64 most_round_us = 20'000;

f64 seconds_since(Clock::time_point start) {
  return std::chrono::duration<f64>(Clock::now() - start).count();
}

/// The model's first choices, and then the others in an order that is partly chance, since the
/// model can learn of its errors only from configs that it dislikes.
std::vector<PipelineConfig> in_order_of_interest(const Target& target, const Trial& trial,
                                                 std::mt19937_64& engine) {
  std::normal_distribution<f64> noise{0, 0.08};
  std::multimap<f64, PipelineConfig> sorted;
  for (const PipelineConfig& config : trial.candidates) {
    const f64 time = std::log(pipeline_time(target, trial.gemm, config)) + noise(engine);
    sorted.emplace(sorted.size() < always_timed ? 0 : time, config);
  }
  std::vector<PipelineConfig> configs;
  for (const auto& [time, config] : sorted) {
    configs.push_back(config);
  }
  return configs;
}

/// Compiles in the background, in the order of demand.
class Kernels {
 public:
  Kernels(const Device& device, const std::vector<Trial>& trials,
          const std::vector<std::vector<PipelineConfig>>& wanted) {
    std::map<std::string, f64> sizes;
    for (const Trial& trial : trials) {
      ++sizes[trial.family];
    }
    for (std::size_t i = 0; i < trials.size(); ++i) {
      for (std::size_t place = 0; place < std::min(wanted[i].size(), most_timed); ++place) {
        Job& job = jobs_[{trials[i].family, trials[i].name_program(wanted[i][place])}];
        job.expand = [&trial = trials[i], config = wanted[i][place]] {
          return trial.expand(config);
        };
        // Few trials share a count of splits, so those configs would otherwise never have a turn.
        const f64 weight = wanted[i][place].splits > 1 ? 4 : 1;
        job.demand += weight / (static_cast<f64>(place + 2) * std::sqrt(sizes[trials[i].family]));
      }
    }
    for (auto& entry : jobs_) {
      queue_.push_back(&entry);
    }
    std::ranges::sort(queue_, std::greater{}, [](auto* entry) { return entry->second.demand; });
    for (unsigned i = 1; i < std::max(std::thread::hardware_concurrency(), 2U); ++i) {
      threads_.emplace_back([this, device](const std::stop_token& stop) { work(device, stop); });
    }
  }

  [[nodiscard]] std::optional<Executable> find(const Trial& trial, const PipelineConfig& config) {
    const auto found = jobs_.find({trial.family, trial.name_program(config)});
    const std::scoped_lock lock{mutex_};
    return found == jobs_.end() ? std::nullopt : found->second.kernel;
  }

  [[nodiscard]] std::string progress() const {
    return detail::concat(std::min(next_.load(), queue_.size()), " of ", queue_.size(),
                          " programs");
  }

 private:
  struct Job {
    std::function<Program()> expand;
    f64 demand = 0;
    std::optional<Executable> kernel;
  };
  using Jobs = std::map<std::pair<std::string, std::string>, Job>;

  void work(const Device& device, const std::stop_token& stop) {
    for (std::size_t i = next_++; i < queue_.size() && !stop.stop_requested(); i = next_++) {
      auto& [name, job] = *queue_[i];
      try {
        const Executable kernel = device.load(job.expand());
        const std::scoped_lock lock{mutex_};
        job.kernel = kernel;
      } catch (const std::exception& error) {
        std::fprintf(stderr, "%s %s: %.200s\n", name.first.c_str(), name.second.c_str(),
                     error.what());
      }
    }
  }

  Jobs jobs_;
  std::vector<Jobs::value_type*> queue_;
  std::atomic<std::size_t> next_ = 0;
  std::mutex mutex_;
  std::vector<std::jthread> threads_;
};

class Ranker {
 public:
  explicit Ranker(const Rig& rig) : rig_(&rig), timer_(rig), cublas_(rig.device, rig.stream) {}

  /// A coarse pass over all, and then the best again for what is left of `seconds`.
  Ranking rank(const Trial& trial, const std::vector<PipelineConfig>& configs, Kernels& kernels,
               f64 seconds) {
    const Clock::time_point start = Clock::now();
    const f64 us =
        pipeline_time(rig_->device.target(), trial.gemm, trial.candidates.front()) / 1700;
    const int calls = calls_per_replay(trial, us);
    const std::size_t most = std::clamp(static_cast<std::size_t>(most_round_us / (us * calls)),
                                        always_timed, most_timed);

    Ranking ranking{.gemm = trial.gemm};
    std::vector<Replay> replays;
    for (const PipelineConfig& config : configs) {
      const auto kernel = replays.size() < most ? kernels.find(trial, config) : std::nullopt;
      if (const auto replay = kernel ? capture(trial, *kernel, calls) : std::nullopt) {
        replays.push_back(*replay);
        ranking.times.emplace_back(config, 0);
      }
    }
    if (replays.size() < 2) {
      return {};
    }

    const auto coarse = timer_.race(replays, 3);
    std::multimap<f64, std::size_t> sorted;
    for (std::size_t i = 0; i < replays.size(); ++i) {
      ranking.times[i].second = std::min(coarse[i][1], coarse[i][2]) / calls;
      sorted.emplace(i < seeded_finalists ? 0 : ranking.times[i].second, i);
    }
    std::vector<std::size_t> best;
    std::vector<Replay> again;
    for (auto next = sorted.begin(); next != sorted.end() && best.size() < finalists; ++next) {
      best.push_back(next->second);
      again.push_back(replays[next->second]);
    }
    if (trial.for_cublas) {
      again.push_back(capture_cublas(trial, calls));
    }

    const f64 round_us = ranking.times.front().second * calls * static_cast<f64>(again.size());
    const f64 rounds = std::clamp((seconds - seconds_since(start)) * 1e6 / round_us, 7.0, 40.0);
    const auto fine = timer_.race(again, static_cast<int>(rounds));
    // The clock has moved since the coarse pass.
    std::vector<f64> drifts(best.size());
    for (std::size_t i = 0; i < best.size(); ++i) {
      drifts[i] = median(fine[i]) / calls / ranking.times[best[i]].second;
    }
    for (auto& [config, time] : ranking.times) {
      time *= median(drifts);
    }
    for (std::size_t i = 0; i < best.size(); ++i) {
      ranking.times[best[i]].second = median(fine[i]) / calls;
    }
    ranking.cublas = trial.for_cublas ? median(fine.back()) / calls : 0;
    return ranking;
  }

 private:
  static int calls_per_replay(const Trial& trial, f64 us) {
    f64 bytes = 0;
    for (const TensorView& tensor : trial.layouts) {
      bytes += static_cast<f64>(tensor.size_bytes());
    }
    const f64 calls =
        std::max(std::min(least_replay_us / us, 64.0), rotated_bytes / finalists / bytes);
    return static_cast<int>(std::min(std::ceil(calls), 128.0));
  }

  /// Nothing, if the kernel refuses the trial.
  std::optional<Replay> capture(const Trial& trial, const Executable& kernel, int calls) {
    const auto launch = [&](const Tensors& tensors) {
      kernel.launch(timer_.options(), trial.arguments(tensors));
    };
    try {
      return timer_.capture(trial.layouts, calls, launch);
    } catch (const InputError& error) {
      std::fprintf(stderr, "%s: %.200s\n", trial.family.c_str(), error.what());
      return std::nullopt;
    }
  }

  Replay capture_cublas(const Trial& trial, int calls) {
    const auto multiply = [&](const Tensors& tensors) {
      cublas_.multiply(*trial.for_cublas,
                       {.a = tensors[0], .weight = tensors[1], .out = tensors.back()});
    };
    multiply(timer_.next_tensors(trial.layouts));  // loads its kernel outside the graph
    return timer_.capture(trial.layouts, calls, multiply);
  }

  const Rig* rig_;
  Timer timer_;
  Cublas cublas_;
};

}  // namespace

void rank(const Rig& rig, const std::vector<Trial>& trials, f64 seconds,
          const std::function<void(const Ranking&)>& report) {
  const Clock::time_point start = Clock::now();
  std::mt19937_64 engine{trials.size()};
  std::vector<std::vector<PipelineConfig>> wanted;
  wanted.reserve(trials.size());
  for (const Trial& trial : trials) {
    wanted.push_back(in_order_of_interest(rig.device.target(), trial, engine));
  }
  Kernels kernels{rig.device, trials, wanted};
  Ranker ranker{rig};

  constexpr f64 head_start = 0.2;
  std::this_thread::sleep_until(start + std::chrono::duration<f64>(head_start * seconds));
  std::size_t done = 0;
  for (; done < trials.size() && seconds_since(start) < seconds; ++done) {
    const f64 share = (seconds - seconds_since(start)) / static_cast<f64>(trials.size() - done);
    if (const Ranking ranking = ranker.rank(trials[done], wanted[done], kernels, share);
        !ranking.times.empty()) {
      report(ranking);
    }
  }
  std::printf("%zu of %zu trials, with %s\n", done, trials.size(), kernels.progress().c_str());
}

}  // namespace cubist::bench
