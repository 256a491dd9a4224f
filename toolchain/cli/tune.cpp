module;
#include <cmath>
#include <filesystem>
#include <functional>
#include <iostream>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

module cubist.command;

import cubist.command.spellings;
import cubist.dispatch;
import :commands;
import :inputs;
import :option;
import :outputs;
import :source;

namespace cubist::cli {
namespace {

using detail::concat;

/// Each candidate must end well within the time limit, or it would be recorded as hung.
constexpr int max_simulated_exponent = 30;

/// The merge would say so too, but only after all the work.
void check_table(const std::filesystem::path& path) {
  check_writable(path);
  detail::check_mergeable(path);
}

Device simulator_for(f64 multiply_adds) {
  if (multiply_adds > std::exp2(max_simulated_exponent)) {
    throw InputError(concat("tuning on the simulator takes up to 2^", max_simulated_exponent,
                            " multiply-adds, and this takes over 2^", std::ilogb(multiply_adds - 1),
                            ": use a GPU"));
  }
  SimulatorOptions settings{.counts = false};
  return Device::simulator(settings);
}

class Tune final : public Command {
 public:
  [[nodiscard]] std::string name() const override { return "tune"; }
  [[nodiscard]] std::string summary() const override {
    return "Find the best kernel for a problem, and remember it";
  }

  Options options() override {
    constexpr i64 day = 86400;
    return {choice("--criterion", "What is best (default: fastest)",
                   {"fastest", "most-accurate", "balanced"}, criterion_),
            integer("--shortlist", "Judge this many candidates (default: 32)", 1,
                    std::numeric_limits<int>::max(), shortlist_),
            flag("--again", "Judge even if the table has this problem", again_),
            integer("--timeout", "Seconds after which a candidate has hung (default: 60)", 1, day,
                    timeout_seconds_),
            path("--table", "Also add the result to this table, to ship it", table_),
            device_choice("Default: cuda. The simulator's times say nothing of a GPU's", device_)};
  }

  [[nodiscard]] ExitStatus execute(const Source& source) const override {
    const Inputs inputs(source);
    inputs.check_size();
    if (table_) {
      check_table(*table_);
    }
    const op::AnyCall& call = inputs.call();
    const DeviceChoice device = device_.value_or(DeviceChoice{});
    // Only the child opens the device, since CUDA does not survive a fork.
    const auto work = [&](const TuningOptions& options) {
      return call.tune(
          device.is_simulator ? simulator_for(call.work(sm_90a)) : Device::cuda(device.ordinal),
          options);
    };
    const TableEntry entry = tune_isolated(work,
                                           {.criterion = criterion(),
                                            .shortlist = shortlist_,
                                            .again = again_,
                                            .progress = print_progress},
                                           timeout_seconds_);

    std::cout << "device:  " << entry.key.card << '\n'
              << "problem: " << call.formula() << '\n'
              << describe(entry);
    if (entry.winner() == nullptr) {
      throw Error("no candidate gave the right result");
    }
    std::cout << "winner:  " << entry.winner()->name << '\n';
    if (table_) {
      DispatchTable addition;
      addition.add(entry);
      addition.merge_into(*table_);
      std::cout << "wrote:   " << *table_ << '\n';
    }
    return ExitStatus::done;
  }

 private:
  [[nodiscard]] Criterion criterion() const {
    if (criterion_ == "fastest") {
      return Criterion::fastest;
    }
    return criterion_ == "balanced" ? Criterion::balanced : Criterion::most_accurate;
  }

  std::string criterion_ = "fastest";
  std::optional<int> shortlist_;
  bool again_ = false;
  int timeout_seconds_ = 60;
  std::optional<std::string> table_;
  std::optional<DeviceChoice> device_;
};

}  // namespace

std::unique_ptr<Command> tune_command() {
  return std::make_unique<Tune>();
}

}  // namespace cubist::cli
