// cubist-rank: the measurements that the GEMM model is fitted to. See docs/how-to/tuning.md.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <exception>
#include <fstream>
#include <functional>
#include <iterator>
#include <random>
#include <string>
#include <vector>

import cubist.bench.picks;

namespace {

using namespace cubist;
using namespace cubist::bench;

struct Options {
  std::string output;
  std::string workloads = "bench/workloads.json";
  u64 seed = 1;
  int gemms = 1000;
  int convolutions = 250;
  f64 seconds = 180;
  std::string family;
  std::string without;
};

void measure(const Options& options) {
  std::ofstream file{options.output};
  if (!file) {
    throw InputError("cannot write " + options.output);
  }
  const Rig rig{.device = Device::cuda()};
  std::mt19937_64 engine{options.seed};
  const Target& target = rig.device.target();
  const std::vector<Workload> rows = read_workloads(options.workloads, {});
  std::vector<Trial> trials = random_gemms(target, engine, options.gemms, rows, options.family);
  std::ranges::move(random_convolutions(target, engine, options.convolutions, rows),
                    std::back_inserter(trials));
  std::ranges::shuffle(trials, engine);
  for (Trial& trial : trials) {
    std::erase_if(trial.candidates, [&](const PipelineConfig& config) {
      return !options.without.empty() &&
             describe(config).find(options.without) != std::string::npos;
    });
  }
  std::erase_if(trials, [](const Trial& trial) { return trial.candidates.empty(); });

  RankingWriter writer{file, rig.device};
  rank(rig, trials, options.seconds, [&](const Ranking& ranking) {
    writer.add(ranking);
    alarm(15);  // ends the process if a kernel hangs
  });
}

void estimate(const std::string& path) {
  const Rankings rankings = read_rankings(path);
  for (const Ranking& ranking : rankings.all) {
    std::puts(estimates_of(rankings.target, ranking).c_str());
  }
}

/// The geometric mean of the best time over that of the model's choice among those timed.
f64 score(const std::string& path) {
  const Rankings rankings = read_rankings(path);
  f64 logarithms = 0;
  for (const Ranking& ranking : rankings.all) {
    const auto modelled = [&](const auto& timed) {
      return pipeline_time(rankings.target, ranking.gemm, timed.first);
    };
    const auto measured = [](const auto& timed) { return timed.second; };
    logarithms += std::log(std::ranges::min(ranking.times, {}, measured).second /
                           std::ranges::min(ranking.times, {}, modelled).second);
  }
  return std::exp(logarithms / static_cast<f64>(rankings.all.size()));
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app("Times the configs of random GEMMs, for bench/picks/fit.py.");
  app.require_subcommand(1);
  Options options;
  CLI::App* measuring = app.add_subcommand("measure", "Writes rankings as it goes; needs a GPU");
  measuring->add_option("file", options.output, "Where to write them")->required();
  measuring->add_option("--seed", options.seed)->capture_default_str();
  measuring->add_option("--gemms", options.gemms, "How many")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
  measuring->add_option("--convolutions", options.convolutions, "How many")->capture_default_str();
  measuring->add_option("--seconds", options.seconds, "The deadline")->capture_default_str();
  measuring->add_option("--workloads", options.workloads, "Rows to keep away from")
      ->capture_default_str();
  measuring->add_option("--family", options.family, "Only GEMMs of this kind, such as fp8 or odd");
  measuring->add_option("--without", options.without, "Leaves out configs with this in their name");
  measuring->callback([&] { measure(options); });

  std::string input;
  CLI::App* estimating = app.add_subcommand("estimate", "Prints the model's view of rankings");
  estimating->add_option("file", input)->required();
  estimating->callback([&] { estimate(input); });

  f64 least = 0;
  int status = 0;
  CLI::App* scoring = app.add_subcommand("score", "Prints how well the model picks in rankings");
  scoring->add_option("file", input)->required();
  scoring->add_option("--least", least, "A lower score makes the exit status 1");
  scoring->callback([&] {
    const f64 found = score(input);
    std::printf("%.4f\n", found);
    status = found >= least ? 0 : 1;
  });
  try {
    app.parse(argc, argv);
    return status;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cubist-rank: %s\n", error.what());
    return 2;
  }
}
