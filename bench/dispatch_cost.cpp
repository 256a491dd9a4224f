// cubist-dispatch-cost: what dispatch costs the host, and what picking without tuning costs a GPU.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <iterator>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <stop_token>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

import cubist.bench.picks;
import cubist.dispatch;
import cubist.kernels;

namespace {

using namespace cubist;
using namespace cubist::bench;
using Json = nlohmann::ordered_json;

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

void write_json(const std::string& path, const Json& json) {
  if (!path.empty() && !(std::ofstream{path} << json.dump(1) << '\n')) {
    throw InputError("cannot write " + path);
  }
}

/// For one call, of this thread's time, so that other processes count for little.
f64 cpu_microseconds(int calls, const std::function<i64()>& call) {
  const auto now = [] {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (1e6 * static_cast<f64>(time.tv_sec)) + (1e-3 * static_cast<f64>(time.tv_nsec));
  };
  const f64 start = now();
  for (int i = 0; i < calls; ++i) {
    call();
  }
  return (now() - start) / calls;
}

/// Asking for a workspace's size is a launch without the driver.
struct HostCall {
  std::function<i64()> ask;
  op::AnyCall checked;
};

/// The call of a size that reads rows of `x` and writes those of `y`.
using MakeCall = std::function<HostCall(const TensorView& x, const TensorView& y)>;

/// Medians: of a call that repeats; of two in turn that differ in their addresses, so that each
/// binds its arguments; of the same with the kernel in hand; and of calls of new sizes in classes
/// that are loaded.
Json time_on_host(const char* name, const Device& device, int samples, const MakeCall& make) {
  constexpr i64 rows = 4000;
  const Tensor x = device.allocate(DType::bf16, {rows, 4096});
  const Tensor y = device.allocate(DType::bf16, {rows, 4096});
  const HostCall one = make(x, y);
  const HostCall other = make(y, x);
  const Executable kernel = device.load(one.checked.pick(device).expand());
  const auto time = [&](const std::function<i64()>& first, const std::function<i64()>& second) {
    first();
    std::vector<f64> times(samples);
    std::ranges::generate(
        times, [&] { return cpu_microseconds(500, [&] { return first() + second(); }); });
    return median(times) / 2;
  };
  const auto in_hand = [&](const HostCall& call) {
    return [&, arguments = call.checked.arguments()] { return kernel.workspace_bytes(arguments); };
  };
  const f64 repeated = time(one.ask, one.ask);
  const f64 moved = time(one.ask, other.ask);
  const f64 bound = time(in_hand(one), in_hand(other));
  std::vector<f64> firsts;
  for (i64 size = rows - samples; size < rows; ++size) {
    firsts.push_back(cpu_microseconds(1, make(x.slice(0, 0, size), y.slice(0, 0, size)).ask));
  }
  std::printf("%-10s %9.2f %9.2f %9.2f %9.1f\n", name, repeated, moved, bound, median(firsts));
  return {{"call", name},
          {"repeated_us", repeated},
          {"moved_us", moved},
          {"in_hand_us", bound},
          {"first_in_class_us", median(firsts)}};
}

Json measure_host(int samples) {
  const EmptyCache cache;
  const Device device = Device::simulator({.sm_count = 132});
  const Tensor weight = device.allocate(DType::bf16, {4096, 4096});

  const MakeCall multiply = [&](const TensorView& a, const TensorView& out) {
    const TensorView b = weight.transposed();
    return HostCall{[=, &device] { return matmul_workspace_bytes(device, a, b, out); },
                    matmul_call(a, b, out)};
  };
  const MakeCall convolve = [&](const TensorView& x, const TensorView& y) {
    const TensorView in = x.reshaped({x.extent(0), 8, 8, 64});
    const TensorView filters = weight.slice(0, 0, 9).reshaped({64, 3, 3, 64});
    const TensorView out = y.reshaped(in.extents());
    const Conv2dOptions options{.padding = {1, 1}};
    return HostCall{
        [=, &device] { return conv2d_workspace_bytes(device, in, filters, out, options); },
        conv2d_call(in, filters, out, options)};
  };
  const MakeCall attend = [&](const TensorView& x, const TensorView& y) {
    const auto heads = [&](const TensorView& tokens) {
      return tokens.reshaped({1, x.extent(0), 32, 128}).permuted({0, 2, 1, 3});
    };
    const TensorView q = heads(x);
    const TensorView kv = heads(weight.slice(0, 0, x.extent(0)));
    const TensorView out = heads(y);
    const AttentionOptions options{.causal = true};
    return HostCall{
        [=, &device] { return attention_workspace_bytes(device, q, kv, kv, out, options); },
        attention_call(q, kv, kv, out, options)};
  };
  const MakeCall normalise = [&](const TensorView& x, const TensorView& y) {
    const op::ViewsOf<library::RmsNorm> operands{.x = x, .out = y, .weight = weight.select(0, 0)};
    return HostCall{
        [=, &device] { return op::workspace_bytes<library::RmsNorm>(device, operands); },
        op::call<library::RmsNorm>(operands)};
  };
  std::printf("%-10s %9s %9s %9s %9s  (us of CPU time)\n", "call", "repeated", "moved", "in hand",
              "first");
  return Json::array({time_on_host("matmul", device, samples, multiply),
                      time_on_host("conv2d", device, samples, convolve),
                      time_on_host("attention", device, samples, attend),
                      time_on_host("rms_norm", device, samples, normalise)});
}

struct Sampling {
  u64 seed = 7;
  int count = 60;
  std::string cache;
  bool only_compiles = false;
  unsigned threads = std::max(std::thread::hardware_concurrency(), 1U);
  std::string json;

  f64 largest = 16384;
  int shortlist = 32;
  i64 pool_size = i64{1} << 30;
};

/// bf16, with b stored as a linear layer's weight is.
struct Gemm {
  Tensors layouts;
  op::Call<MatmulConfig> call = matmul_call(layouts[0], layouts[1], layouts[2]);
  op::Pick untuned;
  std::vector<cubist::Candidate> candidates;  ///< those that the tuner would judge
};

/// Sizes are log-uniform up to `largest`, from 16 for M and from 1/64 of it for N and K, which are
/// multiples of 8.
std::vector<Gemm> unseen_gemms(const Device& device, const Sampling& options) {
  std::mt19937_64 engine(options.seed);
  std::vector<Gemm> gemms;
  while (std::ssize(gemms) < options.count) {
    const i64 m = log_uniform(engine, 16, options.largest, 1);
    const i64 n = log_uniform(engine, options.largest / 64, options.largest, 8);
    const i64 k = log_uniform(engine, options.largest / 64, options.largest, 8);
    Gemm gemm{.layouts = {{nullptr, DType::bf16, {m, k}},
                          TensorView(nullptr, DType::bf16, {n, k}).transposed(),
                          {nullptr, DType::bf16, {m, n}}}};
    gemm.untuned = gemm.call.pick(device);
    gemm.candidates = gemm.call.candidates(device.target());
    gemm.candidates.resize(std::min<std::size_t>(gemm.candidates.size(), options.shortlist));
    if (!gemm.untuned.is_tuned) {
      gemms.push_back(gemm);
    }
  }
  return gemms;
}

/// Loads in the background, in the order of the shapes, so that no core idles while the GPU times.
class Loader {
 public:
  Loader(const Device& device, const std::vector<Gemm>& gemms, unsigned threads) {
    for (const Gemm& gemm : gemms) {
      auto& kernels = kernels_.emplace_back();
      const auto add = [&](const std::function<Program()>& expand) {
        jobs_.emplace_back([device, expand] { return device.load(expand()); });
        kernels.push_back(jobs_.back().get_future());
      };
      for (const auto& candidate : gemm.candidates) {
        add(candidate.expand);
      }
      add(gemm.untuned.expand);
    }
    const auto work = [this](const std::stop_token& stop) {
      for (std::size_t job = next_++; job < jobs_.size() && !stop.stop_requested(); job = next_++) {
        jobs_[job]();
      }
    };
    std::generate_n(std::back_inserter(threads_), threads, [&] { return std::jthread{work}; });
  }

  /// Waits for a shape's candidates. The last kernel is its ordinary call's.
  std::vector<Executable> take(std::size_t gemm) {
    std::vector<Executable> kernels;
    std::ranges::transform(kernels_[gemm], std::back_inserter(kernels),
                           [](std::future<Executable>& kernel) { return kernel.get(); });
    return kernels;
  }

 private:
  std::vector<std::packaged_task<Executable()>> jobs_;
  std::vector<std::vector<std::future<Executable>>> kernels_;
  std::atomic<std::size_t> next_ = 0;
  std::vector<std::jthread> threads_;
};

/// Finds the winner by the median of 15 replays, as the tuner does. It then races the ordinary call
/// afresh, so that its luck among many noisy times does not count as speed.
Json race_the_pick(const Rig& rig, Timer& timer, const Gemm& gemm,
                   const std::vector<Executable>& kernels) {
  const auto launching = [&](const Executable& kernel) {
    return [&](const Tensors& x) {
      kernel.launch(timer.options(), matmul_arguments(x[0], x[1], x[2]));
    };
  };
  const auto ordinary = [&](const Tensors& x) {
    matmul(rig.device, x[0], x[1], x[2],
           {.stream = rig.stream, .workspace = timer.options().workspace});
  };
  ordinary(timer.next_tensors(gemm.layouts));  // loads its kernel outside the graph

  const bool rehearses = rig.device.is_simulator();
  const auto bytes = static_cast<f64>(gemm.layouts[0].size_bytes() + gemm.layouts[1].size_bytes());
  const f64 rough_us = median(timer.race({timer.capture(gemm.layouts, 4, ordinary)}, 3)[0]) / 4;
  const int few = rehearses ? 1 : std::clamp(static_cast<int>(500 / rough_us), 1, 128);
  std::vector<Replay> replays;
  std::transform(kernels.begin(), kernels.end() - 1, std::back_inserter(replays),
                 [&](const Executable& kernel) {
                   return timer.capture(gemm.layouts, few, launching(kernel));
                 });
  const auto scores = timer.race(replays, rehearses ? 1 : 15);
  const auto winner = std::ranges::min_element(scores, {}, median) - scores.begin();

  const int calls = rehearses ? 1 : std::max(sets_for(bytes), static_cast<int>(1000 / rough_us));
  const auto times = timer.race({timer.capture(gemm.layouts, calls, ordinary),
                                 timer.capture(gemm.layouts, calls, launching(kernels[winner]))},
                                rehearses ? 1 : 51);
  return {{"m", gemm.layouts[0].extent(0)},         {"n", gemm.layouts[1].extent(1)},
          {"k", gemm.layouts[0].extent(1)},         {"pick", gemm.untuned.config},
          {"winner", gemm.candidates[winner].name}, {"pick_us", median(times[0]) / calls},
          {"winner_us", median(times[1]) / calls},  {"ratio", median(times[1]) / median(times[0])}};
}

void measure_picks(const std::function<Device()>& open, const Sampling& options) {
  std::optional<EmptyCache> empty;
  if (options.cache.empty()) {
    empty.emplace();
  } else {
    setenv("CUBIST_CACHE_DIR", options.cache.c_str(), 1);
  }
  const Rig rig{.device = open()};
  const std::vector<Gemm> gemms = unseen_gemms(rig.device, options);
  Loader loader{rig.device, gemms, options.threads};
  // Unloading waits for the GPU, so all stay to the end.
  std::vector<std::vector<Executable>> kernels;
  kernels.reserve(gemms.size());
  if (options.only_compiles) {
    while (kernels.size() < gemms.size()) {
      kernels.push_back(loader.take(kernels.size()));
    }
    return;
  }

  Timer timer{rig, options.pool_size};
  std::printf("%s\n%6s %6s %6s %10s %10s %6s  pick -> winner\n", rig.device.name().c_str(), "M",
              "N", "K", "pick us", "winner us", "ratio");
  Json results{{"card", rig.device.name()}, {"seed", options.seed}};
  f64 logarithms = 0;
  f64 worst = INFINITY;
  for (const Gemm& gemm : gemms) {
    kernels.push_back(loader.take(kernels.size()));
    const Json row = race_the_pick(rig, timer, gemm, kernels.back());
    const f64 ratio = row["ratio"];
    std::printf("%6ld %6ld %6ld %10.2f %10.2f %6.3f  %s -> %s\n", i64{row["m"]}, i64{row["n"]},
                i64{row["k"]}, f64{row["pick_us"]}, f64{row["winner_us"]}, ratio,
                gemm.untuned.config.c_str(), row["winner"].get<std::string>().c_str());
    std::fflush(stdout);
    logarithms += std::log(ratio);
    worst = std::min(worst, ratio);
    results["mean"] = std::exp(logarithms / static_cast<f64>(kernels.size()));
    results["worst"] = worst;
    results["shapes"].push_back(row);
    write_json(options.json, results);
  }
  std::printf("geometric mean of %zu: %.3f; worst: %.3f\n", gemms.size(), f64{results["mean"]},
              worst);
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app("What dispatch costs the host, and what picking without tuning costs a GPU.");
  app.require_subcommand(1);
  Sampling options;

  CLI::App* host = app.add_subcommand("host", "The host's time for a dispatch; it needs no GPU");
  host->add_option("--json", options.json, "Where to write the results");
  host->callback([&] { write_json(options.json, measure_host(301)); });

  CLI::App* picks = app.add_subcommand("picks", "Untuned against tuned calls of random GEMMs");
  picks->add_option("--seed", options.seed, "Of the shapes")->capture_default_str();
  picks->add_option("--count", options.count, "Of the shapes")
      ->check(CLI::Range(1, 10000))
      ->capture_default_str();
  picks->add_option("--json", options.json, "Where to write the results, after each shape");
  picks->add_option("--cache", options.cache, "A folder for cubins, in place of a temporary one");
  picks->add_flag("--compile-only", options.only_compiles, "Fill that cache, and time nothing")
      ->needs("--cache");
  picks->add_option("--threads", options.threads, "That compile")->check(CLI::Range(1, 1024));
  picks->callback([&] { measure_picks([] { return Device::cuda(); }, options); });

  app.add_subcommand("rehearse", "A little of both on the simulator, whose figures mean nothing")
      ->callback([&] {
        measure_host(1);

        measure_picks([] { return Device::simulator(); },
                      {.count = 2, .largest = 128, .shortlist = 2, .pool_size = 1 << 16});
      });
  try {
    app.parse(argc, argv);
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cubist-dispatch-cost: %s\n", error.what());
    return 2;
  }
}
