// cubist-layer-cost: what it costs to serve a Llama-3-8B layer at every token count. See
// docs/how-to/operations.md.
#include <malloc.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <exception>
#include <fstream>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <utility>
#include <vector>

import cubist.dispatch;
import cubist.bench.toolbox;
import cubist.files;
import cubist.kernels;
import cubist.operation;

namespace {

using namespace cubist;
using Json = nlohmann::ordered_json;
using Clock = std::chrono::steady_clock;

constexpr i64 most_tokens = 4096;
constexpr i64 width = 4096;
constexpr i64 hidden = 14336;
constexpr i64 heads = 32;
constexpr i64 key_heads = 8;
constexpr i64 head_size = 128;
constexpr i64 qkv_width = (heads + 2 * key_heads) * head_size;

/// One call of the layer, on so many tokens.
struct Step {
  std::string name;
  std::function<void(i64 tokens, bool exact)> run;
};

/// Each step has inputs of its own, standard normal, so that all draw the power of real data. A
/// layer that `fuses` has SwiGLU and the residuals in its matmuls.
std::vector<Step> make_layer(const bench::Rig& rig, bool fuses) {
  const Device& device = rig.device;
  Stream stream = rig.stream;
  u64 seed = 0;
  const auto next = [&](i64 rows, i64 columns) {
    return device.is_simulator()
               ? TensorView{nullptr, DType::bf16, {rows, columns}}
               : bench::one_set(bench::normal_sets(rig, DType::bf16, 1, rows * columns, seed++), 0,
                                {rows, columns});
  };
  const TensorView workspace =
      device.allocate(DType::u8, {device.is_simulator() ? 0 : i64{1} << 28});
  const auto norm = [&](const char* name) {
    const TensorView x = next(most_tokens, width);
    const TensorView weight = next(1, width).select(0, 0);
    const TensorView out = next(most_tokens, width);
    return Step{name, [=](i64 tokens, bool exact) {
                  rms_norm(device, x.slice(0, 0, tokens), out.slice(0, 0, tokens),
                           {.weight = weight, .exact = exact}, stream);
                }};
  };
  const auto linear = [&](const char* name, i64 n, i64 k, Activation activation, bool adds) {
    const TensorView x = next(most_tokens, k);
    const TensorView weight = next(n, k).transposed();
    const TensorView out = next(most_tokens, activation == Activation::swiglu ? n / 2 : n);
    const TensorView residual = adds ? next(most_tokens, n) : out;
    return Step{
        name, [=](i64 tokens, bool exact) {
          matmul(device, x.slice(0, 0, tokens), weight, out.slice(0, 0, tokens),
                 {.activation = activation,
                  .residual = adds ? std::optional{residual.slice(0, 0, tokens)} : std::nullopt,
                  .stream = stream,
                  .workspace = workspace,
                  .exact = exact});
        }};
  };
  const TensorView qkv = next(most_tokens, qkv_width);
  const TensorView attended = next(most_tokens, width);
  const auto attend = [=](i64 tokens, bool exact) {
    const auto by_heads = [&](const TensorView& x, i64 first, i64 count) {
      return x.slice(0, 0, tokens)
          .reshaped({1, tokens, x.extent(1) / head_size, head_size})
          .slice(2, first, count)
          .permuted({0, 2, 1, 3});
    };
    attention(device, by_heads(qkv, 0, heads), by_heads(qkv, heads, key_heads),
              by_heads(qkv, heads + key_heads, key_heads), by_heads(attended, 0, heads),
              {.causal = true, .stream = stream, .workspace = workspace, .exact = exact});
  };
  return {
      norm("norm"),
      linear("qkv", qkv_width, width, Activation::linear, fuses),
      {"attention", attend},
      linear("out", width, width, Activation::linear, false),
      norm("norm"),
      linear("gate_up", 2 * hidden, width, fuses ? Activation::swiglu : Activation::linear, false),
      linear("down", width, hidden, Activation::linear, fuses)};
}

f64 quantile(std::vector<f64> values, f64 share) {
  std::ranges::sort(values);
  return values[static_cast<std::size_t>(share * static_cast<f64>(values.size() - 1))];
}

f64 seconds_since(Clock::time_point start) {
  return std::chrono::duration<f64>(Clock::now() - start).count();
}

/// In MiB: the heap in use; the process's own resident memory; and that with the pages of files,
/// such as NVRTC's code.
std::array<f64, 3> memory_in_use() {
  const auto heap = mallinfo();
  std::array<f64, 3> pages{};
  std::ifstream{"/proc/self/statm"} >> pages[0] >> pages[1] >> pages[2];
  const f64 page = static_cast<f64>(sysconf(_SC_PAGESIZE)) / 0x1p20;
  return {(static_cast<f64>(heap.uordblks) + heap.hblkhd) / 0x1p20, (pages[1] - pages[2]) * page,
          pages[1] * page};
}

/// The host's time for each call of each token count, none of which it has seen before.
Json first_calls(const bench::Rig& rig, const std::vector<Step>& layer) {
  std::vector<f64> us;
  for (i64 tokens = 1; tokens <= most_tokens; ++tokens) {
    for (const Step& step : layer) {
      const Clock::time_point start = Clock::now();
      step.run(tokens, false);
      us.push_back(seconds_since(start) * 1e6);
    }
    if (tokens % 16 == 0) {
      rig.device.synchronize(rig.stream);  // a full queue would hold the host up
    }
  }
  return {{"median", quantile(us, 0.5)}, {"percentile_99", quantile(us, 0.99)}};
}

/// The exact kernels' time over the size classes', in alternating replays of a graph. A card's
/// clock swings under load, so the totals are compared, over a time that spans many swings.
f64 speed_ratio(const bench::Rig& rig, const std::vector<Step>& steps, i64 tokens, f64 seconds) {
  constexpr std::size_t least_calls = 4;
  std::vector<std::function<void()>> round;
  for (const bool exact : {false, true, true, false}) {
    const auto graph = rig.device.capture(rig.stream, [&] {
      for (std::size_t calls = 0; calls < least_calls; calls += steps.size()) {
        std::ranges::for_each(steps, [&](const Step& step) { step.run(tokens, exact); });
      }
    });
    round.emplace_back([&rig, graph] { graph(rig.stream); });
  }
  const std::vector<f64> first = rig.device.time_each(rig.stream, round);
  const f64 rounds = std::clamp(seconds * 1e6 / (4 * first.back()), 4.0, 200.0);
  std::vector<std::function<void()>> replays;
  for (int i = 0; i <= rounds; ++i) {
    replays.insert(replays.end(), round.begin(), round.end());
  }
  const std::vector<f64> times = rig.device.time_each(rig.stream, replays);
  std::array<f64, 2> totals{};
  for (std::size_t i = round.size(); i < times.size(); ++i) {
    totals.at(i % 4 == 1 || i % 4 == 2 ? 1 : 0) += times[i];
  }
  return totals[1] / totals[0];
}

/// One token count from each of so many equal parts of the range.
Json speeds(const bench::Rig& rig, const std::vector<Step>& layer, int samples, u64 seed) {
  std::mt19937_64 engine(seed);
  std::vector<i64> counts(samples);
  for (int i = 0; i < samples; ++i) {
    counts[i] = 1 + (i * most_tokens + static_cast<i64>(engine() % most_tokens)) / samples;
  }
  op::warm(0, samples - 1, [&](i64 i) {
    std::ranges::for_each(layer, [&](const Step& step) { step.run(counts[i], true); });
  });
  Json rows = Json::array();
  std::map<std::string, f64> logs;
  for (const i64 tokens : counts) {
    Json row{{"tokens", tokens}, {"layer", speed_ratio(rig, layer, tokens, 0.3)}};
    for (const Step& step : layer) {
      row[step.name] = speed_ratio(rig, {step}, tokens, 0.02);
    }
    for (const auto& [name, ratio] : row.items()) {
      logs[name] += std::log(ratio.get<f64>());
    }
    rows.push_back(row);
  }
  logs.erase("tokens");
  Json means;
  for (const auto& [name, sum] : logs) {
    means[name] = std::exp(sum / samples);
  }
  return {{"geometric_means", means}, {"rows", rows}};
}

Json measure(const Device& device, bool fuses, int samples, u64 seed) {
  const bench::Rig rig{.device = device};
  const std::vector<Step> layer = make_layer(rig, fuses);
  const std::array before = memory_in_use();
  const Clock::time_point start = Clock::now();
  const auto each_step = [&](i64 tokens) {
    std::ranges::for_each(layer, [&](const Step& step) { step.run(tokens, false); });
  };
  op::warm(1, most_tokens, each_step, {.progress = print_progress});
  Json result{{"card", device.name()}, {"warm_seconds", seconds_since(start)}};
  if (!device.is_simulator()) {
    result["first_call_us"] = first_calls(rig, layer);
  }
  const std::array after = memory_in_use();
  result["compiles"] = op::cache_statistics().loads;
  result["heap_mib"] = after[0] - before[0];
  result["private_mib"] = after[1] - before[1];
  result["resident_mib"] = after[2] - before[2];
  if (!device.is_simulator()) {
    result["speed"] = speeds(rig, layer, samples, seed);
  }
  return result;
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app("Compiles, memory and speed of a Llama-3-8B layer over 1 to 4,096 tokens.");
  std::string path;
  bool simulates = false;
  bool fuses = false;
  int samples = 32;
  u64 seed = 0;
  app.add_option("--json", path, "Where to write the results");
  app.add_flag("--simulate", simulates, "Only count the programs for 132 SMs, which needs no GPU");
  app.add_flag("--fused", fuses, "Put SwiGLU and the residuals into the matmuls");
  app.add_option("--samples", samples, "Token counts to time")
      ->check(CLI::Range(1, 40))
      ->capture_default_str();
  app.add_option("--seed", seed, "That draws them");
  try {
    app.parse(argc, argv);
    Json result = measure(simulates ? Device::simulator({.sm_count = 132}) : Device::cuda(), fuses,
                          samples, seed);
    if (!path.empty()) {
      detail::replace_file(path, result.dump(1) + '\n');
    }
    if (!simulates) {
      result["speed"].erase("rows");
    }
    std::puts(result.dump(1).c_str());
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cubist-layer-cost: %s\n", error.what());
    return 2;
  }
}
