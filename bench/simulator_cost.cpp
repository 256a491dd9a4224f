// What the simulator costs on the library's bf16 GEMM. Each row runs in a process of its own, so
// that its peak memory is its own.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <optional>
#include <string>
#include <vector>

import cubist.kernels.matmul;
import cubist.reference;

using namespace cubist;

namespace {

struct Row {
  const char* name;
  i64 m;
  i64 n;
  i64 k;
  SimulatorOptions options;
  int repeats = 1;
};

Tensor operand(const Row& row, i64 rows, u64 seed) {
  return row.options.synchronisation_only
             ? Device::simulator().allocate(DType::bf16, {rows, row.k})
             : reference::random_normal(DType::bf16, {rows, row.k}, seed);
}

/// Prints the median processor time, the peak memory and the verdict. False unless that is clean.
bool measure(const Row& row) {
  const Tensor a = operand(row, row.m, 1);
  const Tensor weights = operand(row, row.n, 2);
  const TensorView b = weights.transposed();
  const Tensor out = Device::simulator().allocate(DType::bf16, {row.m, row.n});
  const PipelineConfig config{.cluster_rows = 2};
  const Program program = matmul_program(sm_90a, MatmulProblem::of(a, b, out), config);
  const std::vector<KernelArgument> arguments = matmul_arguments(a, b, out);

  std::vector<f64> seconds(row.repeats);
  Verdict verdict;
  for (f64& time : seconds) {
    const std::clock_t start = std::clock();
    verdict = simulate(program, row.options, arguments);
    time = static_cast<f64>(std::clock() - start) / CLOCKS_PER_SEC;
  }
  std::ranges::sort(seconds);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::printf("%-32s %8.3f %8ld  %s\n", row.name, seconds[seconds.size() / 2],
              usage.ru_maxrss / 1024, describe(verdict).c_str());
  return verdict.outcome == Outcome::clean;
}

bool measure_apart(const Row& row) {
  std::fflush(stdout);
  const pid_t child = fork();
  if (child == 0) {
    try {
      std::exit(measure(row) ? 0 : 1);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s: %s\n", row.name, error.what());
      std::exit(1);
    }
  }
  int status = 1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace

int main() {
  const SimulatorOptions one_cluster{
      .sm_count = sm_90a.sm_count, .synchronisation_only = true, .clusters = {0}};
  const std::array rows{
      Row{"512^3, unchecked", 512, 512, 512, {.checks = false, .counts = false}, 5},
      Row{"512^3, all checks and counts", 512, 512, 512, {}, 5},
      Row{"512 x 512 x 5120, the same", 512, 512, 5120, {}, 3},
      Row{"5120 x 512 x 512, the same", 5120, 512, 512, {}, 3},
      Row{"512^3, with exact rounding", 512, 512, 512, {.exact_mma = true}},
      Row{"8192^3, one cluster's order", 8192, 8192, 8192, one_cluster}};
  std::printf("%-32s %8s %8s  %s\n", "GEMM", "seconds", "peak MiB", "verdict");
  return std::ranges::all_of(rows, measure_apart) ? 0 : 1;
}
