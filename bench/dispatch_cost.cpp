// cubist-dispatch-cost: what dispatch costs the host, and what picking without tuning costs a GPU.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <filesystem>
#include <functional>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <system_error>
#include <variant>
#include <vector>

import cubist.kernels.tuning;

namespace {

using namespace cubist;

constexpr u64 shapes_seed = 7;

constexpr const char* usage =
    "usage: cubist-dispatch-cost host|picks|rehearse\n"
    "  host      the host's time for a warm dispatch; it needs no GPU\n"
    "  picks     untuned picks against tuned winners, for 30 random GEMMs on a GPU\n"
    "  rehearse  a little of both on the simulator, whose figures mean nothing\n";

/// Keeps this run from earlier tuning, and its own tuning from later runs.
class EmptyCache {
 public:
  EmptyCache() {
    if (mkdtemp(path_.data()) == nullptr) {
      throw InputError("cannot make the folder " + path_);
    }
    setenv("CUBIST_CACHE_DIR", path_.c_str(), 1);
  }
  EmptyCache(const EmptyCache&) = delete;
  EmptyCache& operator=(const EmptyCache&) = delete;
  ~EmptyCache() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "cubist-dispatch-XXXXXX";
};

/// Of this thread, so that other processes count for little.
f64 cpu_microseconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return (1e6 * static_cast<f64>(now.tv_sec)) + (1e-3 * static_cast<f64>(now.tv_nsec));
}

/// Asking for a workspace's size is a launch without the driver: it finds the kernel, and checks
/// the arguments. `bound` does the same for a kernel that is already in hand.
void time_on_host(const char* name, int batches, const std::function<i64()>& dispatched,
                  const std::function<i64()>& bound) {
  constexpr int calls = 1000;
  std::array<std::vector<f64>, 2> times;
  dispatched();
  for (int batch = 0; batch < 2 * batches; ++batch) {
    const std::function<i64()>& call = batch % 2 == 0 ? dispatched : bound;
    const f64 start = cpu_microseconds();
    for (int i = 0; i < calls; ++i) {
      call();
    }
    times[batch % 2].push_back((cpu_microseconds() - start) / calls);
  }
  std::ranges::for_each(times, std::ranges::sort);
  const f64 whole = times[0][batches / 2];
  const f64 checking = times[1][batches / 2];
  std::printf("%-12s %10.2f %8.2f %8.2f\n", name, whole, checking, whole - checking);
}

void measure_host(int batches) {
  const EmptyCache cache;
  const Device device = Device::simulator({.sm_count = 132});
  std::printf("%-12s %10s %8s %8s  (us of CPU time)\n", "call", "dispatched", "in hand", "over");

  const Tensor a = device.allocate(DType::bf16, {4096, 4096});
  const Tensor weight = device.allocate(DType::bf16, {4096, 4096});
  const Tensor out = device.allocate(DType::bf16, {4096, 4096});
  const TensorView b = weight.transposed();
  const Program program = matmul_program(device.target(), MatmulProblem::of(a, b, out));
  const Executable gemm = device.load(program);
  const std::vector<KernelArgument> of_gemm = matmul_arguments(a, b, out);
  const auto bound_gemm = [&] { return gemm.workspace_bytes(of_gemm); };
  time_on_host(
      "matmul", batches, [&] { return matmul_workspace_bytes(device, a, b, out); }, bound_gemm);

  const TunedKernel own(device, "gemm", {Candidate{"only", [&] { return Program(program); }}});
  time_on_host("TunedKernel", batches, [&] { return own.workspace_bytes(of_gemm); }, bound_gemm);

  const Tensor x = device.allocate(DType::f16, {32, 56, 56, 64});
  const Tensor filters = device.allocate(DType::f16, {64, 3, 3, 64});
  const Tensor y = device.allocate(DType::f16, conv2d_extents(x, filters));
  const Executable conv =
      device.load(conv2d_program(device.target(), Conv2dProblem::of(x, filters, y)));
  const std::vector<KernelArgument> of_conv = conv2d_arguments(x, filters, y);
  time_on_host(
      "conv2d", batches, [&] { return conv2d_workspace_bytes(device, x, filters, y); },
      [&] { return conv.workspace_bytes(of_conv); });
}

/// bf16, with b stored as a linear layer's weight is.
struct Gemm {
  TensorView a;
  TensorView b;
  TensorView out;
};

/// Sizes are log-uniform up to `largest`, from 16 for M and from 1/64 of it for N and K, which are
/// multiples of 8.
Gemm random_gemm(std::mt19937_64& engine, f64 largest) {
  const auto size = [&](f64 least, i64 multiple) {
    const f64 fraction = static_cast<f64>(engine() >> 11) * 0x1p-53;
    return ceil_div(std::llround(least * std::pow(largest / least, fraction)), multiple) * multiple;
  };
  const i64 m = size(16, 1);
  const i64 n = size(largest / 64, 8);
  const i64 k = size(largest / 64, 8);
  return {.a = {nullptr, DType::bf16, {m, k}},
          .b = TensorView(nullptr, DType::bf16, {n, k}).transposed(),
          .out = {nullptr, DType::bf16, {m, n}}};
}

/// The scores of one race, and then again those of the cost model's first choice and of the
/// untuned pick; none if a table has seen the shape.
TableEntry race_the_pick(const Device& device, const Gemm& gemm, TuningOptions options) {
  const MatmulProblem problem = MatmulProblem::of(gemm.a, gemm.b, gemm.out);
  const TableKey key = matmul_call(gemm.a, gemm.b, gemm.out).key(device);
  if (table_for(device)->find(key) != nullptr) {
    return {.key = key};
  }
  const std::string pick = describe(matmul_pick(device, problem));
  const std::vector<MatmulConfig> configs = matmul_candidates(device.target(), problem);
  int place = 0;
  while (describe(configs.at(place)) != pick) {
    ++place;
  }
  options.shortlist = std::max(options.shortlist.value_or(1), place + 1);
  TableEntry entry = tune_matmul(device, gemm.a, gemm.b, gemm.out, {}, options);
  for (const std::string& name : {describe(configs.front()), pick}) {
    entry.scores.push_back(*std::ranges::find(entry.scores, name, &Score::name));
  }
  return entry;
}

/// Each shape has an empty cache and a process of its own, so a fault or a hang costs one
/// candidate. Gives how many candidates failed.
int measure_picks(const std::function<Device()>& open, u64 seed, int count, f64 largest,
                  int shortlist) {
  std::mt19937_64 engine(seed);
  f64 logarithms = 0;
  f64 model_logarithms = 0;
  int failures = 0;
  for (int done = 0; done < count;) {
    const Gemm gemm = random_gemm(engine, largest);
    const EmptyCache cache;
    const TableEntry entry = tune_isolated(
        [&](const TuningOptions& options) { return race_the_pick(open(), gemm, options); },
        {.shortlist = shortlist});
    if (entry.scores.empty()) {
      continue;
    }
    if (done++ == 0) {
      std::printf("%s\n%6s %6s %6s %10s %10s %6s %6s  pick -> winner\n", entry.key.card.c_str(),
                  "M", "N", "K", "pick us", "winner us", "ratio", "model");
    }
    const Score& pick = entry.scores.back();
    if (pick.standing != Standing::ranked) {
      throw Error(detail::concat("the pick for ", gemm.a.describe(), " by ", gemm.b.describe(),
                                 ", which is listed last, failed:\n", describe(entry)));
    }
    const Score& winner = *entry.winner();
    const Score& of_model = entry.scores[entry.scores.size() - 2];
    logarithms += std::log(winner.us / pick.us);
    model_logarithms += std::log(winner.us / of_model.us);
    std::printf("%6ld %6ld %6ld %10.2f %10.2f %6.3f %6.3f  %s -> %s\n", gemm.a.extent(0),
                gemm.b.extent(1), gemm.a.extent(1), pick.us, winner.us, winner.us / pick.us,
                winner.us / of_model.us, pick.name.c_str(), winner.name.c_str());
    for (const Score& score : entry.scores) {
      if (score.standing != Standing::ranked) {
        std::printf("       %s", describe(TableEntry{.scores = {score}}).c_str());
        failures += score.standing == Standing::refused ? 0 : 1;
      }
    }
    std::fflush(stdout);
  }
  std::printf("geometric mean of %d: %.3f; by the cost model alone: %.3f\n", count,
              std::exp(logarithms / count), std::exp(model_logarithms / count));
  return failures;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string mode = argc == 2 ? argv[1] : "";
  try {
    int failures = 0;
    if (mode == "host") {
      measure_host(301);
    } else if (mode == "picks") {
      failures = measure_picks([] { return Device::cuda(); }, shapes_seed, 30, 16384, 32);
    } else if (mode == "rehearse") {
      measure_host(1);
      failures = measure_picks([] { return Device::simulator(); }, shapes_seed, 2, 128, 2);
    } else {
      std::fputs(usage, stderr);
      return 2;
    }
    return failures == 0 ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cubist-dispatch-cost: %s\n", error.what());
    return 2;
  }
}
