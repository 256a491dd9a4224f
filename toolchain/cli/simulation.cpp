module;
#include <cmath>
#include <functional>
#include <iostream>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <vector>

module cubist.command;

import cubist.command.spellings;
import cubist.runtime;
import :option;
import :simulation;

namespace cubist::cli {
namespace {

constexpr int max_work_exponent = 37;
constexpr int max_sm_count = 256;

Option cluster_list(std::vector<int>& clusters) {
  return {"--clusters", "N,N...", "Simulate only these clusters",
          [&clusters](const std::string& text) {
            for (const i64 cluster : parse_integers(text, 0, std::numeric_limits<int>::max())) {
              clusters.push_back(static_cast<int>(cluster));
            }
          }};
}

}  // namespace

Options Simulation::options() {
  Options options{
      architecture("The GPU to simulate (default: sm_90a)", target_),
      integer("--sm-count", "Simulated SMs (default: 4)", 1, max_sm_count, settings_.sm_count),
      flag("--sync-only", "Simulate synchronisation, and skip the arithmetic",
           settings_.synchronisation_only),
      cluster_list(settings_.clusters),
      flag("--counts", "Print bank conflicts, sectors, bytes and MMA work by source line", counts_),
      flag("--exact-mma", "Simulate the tensor cores' rounding bit for bit", settings_.exact_mma),
      integer("--step-limit", "Report an endless loop after this many steps", 1,
              std::numeric_limits<i64>::max(), step_limit_),
      flag("--no-checks", "Simulate without looking for races", no_checks_)};
  for (Option& option : options) {
    option.set = [this, given = option](const std::string& text) {
      requested_by_ = given.name;
      given.set(text);
    };
  }
  return options;
}

bool Simulation::is_partial() const {
  return settings_.synchronisation_only || !settings_.clusters.empty();
}

Device Simulation::device() const {
  return Device::simulator(settings_, target_.value_or(sm_90a));
}

SimulatorOptions Simulation::settings(u64 seed, f64 multiply_adds) const {
  if (settings_.exact_mma && settings_.synchronisation_only) {
    throw InputError("--exact-mma needs the arithmetic that --sync-only leaves out");
  }
  const f64 max_work = std::exp2(max_work_exponent);
  if (settings_.clusters.empty() && multiply_adds > max_work) {
    throw InputError(detail::concat(
        "the simulator's limit is 2^", max_work_exponent, " multiply-adds, and this takes over 2^",
        std::ilogb(multiply_adds - 1), ": use a GPU, or check its synchronisation with ",
        "--sync-only --sm-count 132 --clusters 0"));
  }
  SimulatorOptions settings = settings_;
  settings.seed = seed;
  settings.checks = !no_checks_;
  settings.counts = counts_;
  settings.step_limit = step_limit_;
  return settings;
}

void Simulation::check_clusters(const Verdict& verdict) const {
  const std::set<int> chosen(settings_.clusters.begin(), settings_.clusters.end());
  const Coverage& coverage = verdict.coverage;
  if (chosen.empty() || verdict.outcome == Outcome::hazard) {
    return;
  }
  if (coverage.steps == 0 || *chosen.rbegin() >= coverage.clusters ||
      (verdict.outcome == Outcome::clean && coverage.clusters_run < std::ssize(chosen))) {
    throw InputError(detail::concat("--clusters: no kernel of this program has a cluster ",
                                    *chosen.rbegin(), "; they are numbered from 0, and there are ",
                                    coverage.clusters, " in all"));
  }
}

void Simulation::print(const Verdict& verdict) const {
  std::cout << verdict.printed << "verdict: " << describe(verdict) << '\n';
  if (verdict.outcome == Outcome::incomplete && settings_.synchronisation_only) {
    std::cout << "remedy:  if the kernel branches on its data, leave out --sync-only\n";
  }
  if (counts_) {
    std::cout << describe(verdict.lines) << '\n';
  }
}

}  // namespace cubist::cli
