// cubist-bench: Cubist's kernels beside the vendor's, on the rows of a workloads file.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

import cubist.bench.conv;
import cubist.bench.attention;
import cubist.bench.cublas;
import cubist.bench.gemm;
import cubist.bench.harness;
import cubist.bench.library;
import cubist.bench.memory;

namespace {

using namespace cubist;
using namespace cubist::bench;

struct Options {
  std::string workloads;
  std::string json;
  std::vector<std::string> only;
  f64 seconds = 0.4;
  bool sweeps = false;
  bool exact = false;
  bool tuned = false;
  std::string python = "python3";
};

void print(const std::string& text) {
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

/// An operation with peers has a function from a row to a `Problem`. Any other needs no code here.
Problem pose(const Rig& rig, const Cublas& cublas, const Workload& workload) {
  if (workload.op == "gemm") {
    workload.allow_only({"m", "n", "k", "batch", "epilogue", "features", "layout"});
    return gemm_problem(rig, cublas, workload);
  }
  if (workload.op == "conv2d") {
    workload.allow_only({"n", "c", "hw", "k", "filter", "stride", "groups"});
    return conv_problem(rig, workload);
  }
  if (workload.op == "attention") {
    workload.allow_only({"batch", "hq", "hkv", "sq", "sk", "d", "causal"});
    return attention_problem(rig, workload);
  }
  if (is_memory_bound(workload)) {
    workload.allow_only({"rows", "cols"});
    return memory_problem(rig, workload);
  }
  return described_problem(rig, workload);
}

Result run_row(const Rig& rig, const Cublas& cublas, const Workload& workload) {
  try {
    return measure(rig, workload, pose(rig, cublas, workload));
  } catch (const InputError& error) {
    return {.name = workload.name, .group = workload.group, .skipped = error.what()};
  } catch (const OutOfMemory& error) {
    return {.name = workload.name, .group = workload.group, .skipped = error.what()};
  }
}

int run(const Options& options) {
  const std::vector<Workload> workloads =
      with_ceiling_first(read_workloads(options.workloads, options.only));
  const Rig rig{.device = Device::cuda(),
                .seconds = options.seconds,
                .sweeps = options.sweeps,
                .exact = options.exact,
                .tuned = options.tuned,
                .pytorch = PyTorch{options.python}};
  op::use_tuned_shapes(options.tuned);
  const Cublas cublas(rig.device, rig.stream);
  print(detail::concat(rig.device.name(), ", ", rig.device.target().sm_count,
                       " SMs, driver for CUDA ", rig.device.driver_version(), ", cuBLAS ",
                       cublas.version(), "\n", table_heading()));

  std::vector<Result> results;
  for (const Workload& workload : workloads) {
    results.push_back(run_row(rig, cublas, workload));
    hold_to_ceiling(results);
    print(table_row(results.back()));
    if (!options.json.empty()) {
      write_results(options.json, results);  // after each row, so that a fault loses only its own
    }
  }
  print("\n" + table_summary(results));
  return std::ranges::all_of(results, [](const Result& row) { return row.is_accurate(); }) ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app("Times Cubist's kernels beside the vendor's, and checks both against f64.");
  Options options;
  app.add_option("--workloads", options.workloads, "The rows, as in bench/workloads.json")
      ->required();
  app.add_option("--json", options.json, "Where to write the results");
  app.add_option("--only", options.only, "Names of rows or groups")->delimiter(',');
  app.add_option("--seconds", options.seconds, "Of timed replays for each row")
      ->check(CLI::Range(0.0, 60.0))
      ->capture_default_str();
  app.add_flag("--sweep", options.sweeps, "Also time each config that the library could pick");
  app.add_flag("--exact", options.exact, "Also time the kernel for exactly each row's extents");
  app.add_flag("--tuned", options.tuned,
               "Let the library take a table's entry for a row's very shape");
  app.add_option("--python", options.python,
                 "An interpreter with PyTorch, for the peers of peers.py")
      ->capture_default_str();
  try {
    app.parse(argc, argv);
    return run(options);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const DeviceFault& error) {
    std::fprintf(stderr, "cubist-bench: %s\n", error.what());
    return 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cubist-bench: %s\n", error.what());
    return 2;
  }
}
