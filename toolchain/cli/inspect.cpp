module;
#include <cmath>
#include <functional>
#include <iostream>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

module cubist.command;

import cubist.inspect;
import cubist.runtime;
import :commands;
import :inputs;
import :option;
import :outputs;
import :selection;
import :source;

namespace cubist::cli {
namespace {

void write(const std::string& path, Report report, const std::string& text) {
  write_report(path, report, text);
  std::cout << "wrote: " << path << '\n';
}

/// The library's folders are those of the machine that built it, and would only widen the table.
std::vector<LineCounts> without_folders(std::vector<LineCounts> rows) {
  for (LineCounts& row : rows) {
    for (SourceLine& line : row.lines) {
      line.file.erase(0, line.file.rfind('/') + 1);
    }
  }
  return rows;
}

class Inspect final : public Command {
 public:
  [[nodiscard]] std::string name() const override { return "inspect"; }
  [[nodiscard]] std::string summary() const override {
    return "Show a kernel's registers, shared memory, occupancy, copies and bank conflicts";
  }

  Options options() override {
    return selection_.options_after(
        {architecture("The GPU to specialise for (default: sm_90a)", target_),
         path("--svg", "Draw its shared memory, swizzles and fragments", svg_),
         path("--trace", "Write the simulated cluster's events, for Perfetto", trace_),
         integer("--cluster", "The cluster, or block, to simulate (default: 0)", 0,
                 std::numeric_limits<int>::max(), cluster_),
         integer("--seed", "Of the simulator's schedule (default: 0)", 0,
                 std::numeric_limits<i64>::max(), seed_),
         flag("--no-counts", "Only compile, and do not simulate", no_counts_)});
  }

  [[nodiscard]] ExitStatus execute(const Source& source) const override {
    check_options();
    const Inputs inputs(source);
    const op::Pick pick = selection_.pick(inputs.call(), target_.value_or(sm_90a));
    const Program program = pick.expand();
    std::optional<Verdict> verdict;
    if (!no_counts_) {
      verdict = simulate_one_cluster(inputs, program);
    }

    std::cout << "problem: " << inputs.call().formula() << '\n'
              << "config:  " << selection_.describe(pick) << '\n'
              << describe(inspect(program));
    if (verdict) {
      std::cout << "\ncounts of cluster " << cluster_.value_or(0) << " of each kernel:\n"
                << describe(without_folders(verdict->lines)) << "verdict: " << describe(*verdict)
                << '\n';
    }
    if (svg_) {
      Drawing drawing;
      drawing.add_program(program);
      write(*svg_, Report::svg, drawing.svg());
    }
    if (trace_) {
      write(*trace_, Report::trace, to_trace_json(verdict->events));
    }
    return verdict && verdict->outcome == Outcome::hazard ? ExitStatus::wrong : ExitStatus::done;
  }

 private:
  void check_options() const {
    if (no_counts_ && (trace_ || cluster_ || seed_)) {
      const std::string option = cluster_ ? "--cluster" : "--seed";
      throw InputError((trace_ ? "--trace" : option) +
                       " needs the simulation that --no-counts leaves out");
    }
    if (svg_ && trace_ && is_same_file(*svg_, *trace_)) {
      throw InputError("--svg and --trace must name different files");
    }
    if (svg_) {
      check_report_path(*svg_, Report::svg);
    }
    if (trace_) {
      check_report_path(*trace_, Report::trace);
    }
  }

  /// At the problem's real size, on the card's own count of SMs. The arithmetic is skipped, unless
  /// the kernel turns out to branch on it.
  [[nodiscard]] Verdict simulate_one_cluster(const Inputs& inputs, const Program& program) const {
    constexpr int max_work_exponent = 36;
    const int sm_count = program.target.sm_count;
    const f64 work = inputs.call().work(program.target) / sm_count;
    if (work > std::exp2(max_work_exponent)) {
      throw InputError(detail::concat("the limit for counting is 2^", max_work_exponent,
                                      " multiply-adds on each SM; pass --no-counts"));
    }
    const int cluster = cluster_.value_or(0);
    const u64 seed = seed_.value_or(0);
    SimulatorOptions settings{.sm_count = sm_count,
                              .seed = seed,
                              .trace = trace_.has_value(),
                              .synchronisation_only = true,
                              .clusters = {cluster}};
    const Storage storage = inputs.load(seed);
    const std::vector<KernelArgument> arguments = inputs.arguments(storage);
    Verdict verdict = simulate(program, settings, std::span(arguments));
    if (cluster > 0 && verdict.coverage.steps == 0) {
      throw InputError(
          detail::concat("--cluster: no kernel of this program has a cluster ", cluster));
    }
    if (verdict.outcome == Outcome::incomplete) {
      settings.synchronisation_only = false;
      return simulate(program, settings, std::span(arguments));
    }
    return verdict;
  }

  std::optional<Target> target_;
  std::optional<std::string> svg_;
  std::optional<std::string> trace_;
  std::optional<int> cluster_;
  std::optional<u64> seed_;
  bool no_counts_ = false;
  Selection selection_;
};

}  // namespace

std::unique_ptr<Command> inspect_command() {
  return std::make_unique<Inspect>();
}

}  // namespace cubist::cli
