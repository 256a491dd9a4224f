module;
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

module cubist.testing.sim;

namespace cubist::testing {
namespace {

constexpr u64 seeds = 8;

Program expand_kernel(const Kernel& kernel) {
  return expand(
      sm_90a, [&](Scope& s, In<i32, 2> x, InOut<i32, 2> y) { kernel(s, x, y); },
      shape(side, side).named("x"), shape(side, side).named("y"));
}

Run run_program(const Program& program, const SimulatorOptions& options) {
  const Device device = Device::simulator();
  std::vector<i32> values(std::size_t{side} * side);
  const Tensor y = device.upload(values, {side, side});
  std::iota(values.begin(), values.end(), 0);
  const Tensor x = device.upload(values, {side, side});
  return {simulate(program, options, x, y), device.download<i32>(y)};
}

std::vector<std::string> operations_of(const Report& report) {
  std::vector<std::string> operations;
  for (const std::optional<Site>& site : {report.site, report.other}) {
    if (site) {
      operations.push_back(site->operation);
    }
  }
  return operations;
}

}  // namespace

Run run_once(const Kernel& kernel, const SimulatorOptions& options) {
  return run_program(expand_kernel(kernel), options);
}

Run run_clean(const Kernel& kernel, SimulatorOptions options) {
  const Program program = expand_kernel(kernel);
  Run first = run_program(program, options);
  for (options.seed = 0; options.seed < seeds; ++options.seed) {
    const Run run = run_program(program, options);
    INFO(describe(run.verdict));
    REQUIRE(run.verdict.outcome == Outcome::clean);
    REQUIRE((run.y == first.y));
  }
  return first;
}

Report run_faulty(const Kernel& kernel, const Expected& expected, SimulatorOptions options) {
  const Program program = expand_kernel(kernel);
  Report report;
  for (options.seed = 0; options.seed < seeds; ++options.seed) {
    const Verdict verdict = run_program(program, options).verdict;
    INFO(describe(verdict));
    REQUIRE(verdict.outcome == Outcome::hazard);
    report = *verdict.report;
    REQUIRE((report.hazard == expected.hazard || report.hazard == expected.reversed));
    REQUIRE(report.buffer == expected.buffer);
    REQUIRE(report.seed == options.seed);
    REQUIRE_FALSE(report.remedy.empty());
    if (!expected.operations.empty()) {
      REQUIRE(std::ranges::is_permutation(operations_of(report), expected.operations));
    }
  }
  return report;
}

Pair run_twins(const Twins& twins, const Expected& expected, const SimulatorOptions& options) {
  return {run_faulty([&](Scope& s, X x, Y y) { twins(s, x, y, false); }, expected, options),
          run_clean([&](Scope& s, X x, Y y) { twins(s, x, y, true); }, options)};
}

}  // namespace cubist::testing
