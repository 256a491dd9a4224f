module;
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <string>
#include <utility>
#include <vector>

module cubist.bench.harness;

namespace cubist::bench {
namespace {

using detail::concat;

/// Three times the largest L2 of the cards measured.
constexpr f64 rotated_bytes = 3.0 * (64 << 20);

/// A replay lasts at least this long, so that the gap between replays does not count.
constexpr f64 least_replay_us = 1000;

/// Every float type reads these bytes as NaN.
constexpr u8 poison = 0xff;

/// A peer that is this far off did not compute the row, and cannot be the standard for it.
constexpr f64 senseless_error = 0.02;

struct Entrant {
  Timing timing;
  std::function<void()> replay;  ///< null for a peer in PyTorch
};

/// From a bound on any card's speed, so that it is the same for every candidate.
int calls_per_replay(const Rig& rig, const Problem& problem) {
  constexpr f64 flops_per_us = 1e9;
  constexpr f64 bytes_per_us = 4e6;
  constexpr f64 launch_us = 2;
  const f64 least_us =
      std::max({problem.flops / flops_per_us, problem.bytes / bytes_per_us, launch_us});
  const auto sets = static_cast<f64>(problem.outputs.size());
  const f64 passes = rig.device.is_simulator() ? 1 : std::ceil(least_replay_us / (sets * least_us));
  return static_cast<int>(sets * passes);
}

Accuracy worse_of(const Accuracy& a, const Accuracy& b) {
  const auto worse = [](f64 x, f64 y) { return std::isnan(x) || x > y ? x : y; };
  return {worse(a.error, b.error), worse(a.worst, b.worst)};
}

/// What is checked is the output of the very graph that is then timed.
Entrant enter(const Rig& rig, const Problem& problem, const Candidate& candidate, int calls) {
  candidate.run(0);  // compiles and loads outside the graph
  std::function<void()> replay = [&problem, &candidate, calls] {
    for (int call = 0; call < calls; ++call) {
      candidate.run(call % static_cast<int>(problem.outputs.size()));
    }
  };
  if (!rig.device.is_simulator()) {
    replay = [&rig, graph = rig.device.capture(rig.stream, replay)] { graph(rig.stream); };
  }
  for (const TensorView& output : problem.outputs) {
    rig.device.fill_bytes(output, poison, rig.stream);
  }
  replay();
  const Accuracy accuracy =
      worse_of(problem.judge(problem.outputs.front()), problem.judge(problem.outputs.back()));
  return {{candidate.name, candidate.side, 0, accuracy}, std::move(replay)};
}

/// Back to back, unless some are in another process. Then every turn is two replays and a wait, and
/// only the second replay counts, since the first hides the host's delays.
std::vector<f64> time_turns(const Rig& rig, const std::vector<Entrant>& entrants,
                            const std::vector<std::size_t>& order) {
  if (std::ranges::all_of(entrants, [](const Entrant& entrant) { return bool{entrant.replay}; })) {
    std::vector<std::function<void()>> replays;
    replays.reserve(order.size());
    for (const std::size_t index : order) {
      replays.push_back(entrants[index].replay);
    }
    return rig.device.time_each(rig.stream, replays);
  }
  std::vector<f64> times;
  for (const std::size_t index : order) {
    const auto& [timing, replay] = entrants[index];
    times.push_back(replay ? rig.device.time_each(rig.stream, std::array{replay, replay}).back()
                           : rig.pytorch.time(timing.name));
  }
  return times;
}

/// Replays all in turn. The first rounds only bring the clocks to their loaded level.
void race(const Rig& rig, std::vector<Entrant>& entrants, int rounds, int calls) {
  const int warm_rounds = 1 + (rounds / 5);
  std::vector<std::size_t> order;
  for (int round = 0; round < warm_rounds + rounds; ++round) {
    for (std::size_t turn = 0; turn < entrants.size(); ++turn) {
      // Odd rounds go backwards after the first, so that none always follows the same other.
      order.push_back(round % 2 == 0 || turn == 0 ? turn : entrants.size() - turn);
    }
  }
  const std::vector<f64> times = time_turns(rig, entrants, order);
  std::vector<std::vector<f64>> samples(entrants.size());
  for (std::size_t i = warm_rounds * entrants.size(); i < times.size(); ++i) {
    samples[order[i]].push_back(times[i] / calls);
  }
  for (std::size_t i = 0; i < entrants.size(); ++i) {
    entrants[i].timing.us = median(samples[i]);
  }
}

std::vector<Entrant> fastest_of_each_name(const std::vector<Entrant>& entrants) {
  std::vector<Entrant> kept;
  for (const Entrant& entrant : entrants) {
    const auto rival = std::ranges::find(kept, entrant.timing.name,
                                         [](const Entrant& other) { return other.timing.name; });
    if (rival == kept.end()) {
      kept.push_back(entrant);
    } else if (entrant.timing.us < rival->timing.us) {
      *rival = entrant;
    }
  }
  return kept;
}

int rounds_within(const Rig& rig, const std::vector<Entrant>& entrants, int calls) {
  f64 round_us = 1;
  for (const Entrant& entrant : entrants) {
    round_us += entrant.timing.us * calls;
  }
  return static_cast<int>(std::clamp(rig.seconds * 1e6 / round_us, 15.0, 1000.0));
}

/// Stops at a refusal by the library's own call: then there is nothing to compare.
std::vector<Entrant> enter_all(const Rig& rig, const Problem& problem, int calls, Result& result) {
  std::vector<Entrant> entrants;
  for (const Candidate& candidate : problem.candidates) {
    try {
      Entrant entrant = enter(rig, problem, candidate, calls);
      if (candidate.side != Side::peer || entrant.timing.accuracy.error < senseless_error) {
        entrants.push_back(std::move(entrant));
      } else {
        result.notes.push_back(concat(candidate.name, " gave a wrong result"));
      }
    } catch (const InputError& error) {
      if (candidate.side == Side::ours) {
        result.skipped = error.what();
        return {};
      }
      result.notes.push_back(concat(candidate.name, ": ", error.what()));
    }
  }
  return entrants;
}

void enter_pytorch(const Rig& rig, const Workload& workload, int sets, int calls,
                   std::vector<Entrant>& entrants, Result& result) {
  for (const Timing& peer : rig.pytorch.prepare(workload, sets, calls, result.notes)) {
    if (peer.accuracy.error < senseless_error) {
      entrants.push_back({.timing = peer});
    } else {
      result.notes.push_back(concat(peer.name, " gave a wrong result"));
    }
  }
}

}  // namespace

f64 median(std::vector<f64> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

int sets_for(f64 bytes) {
  return static_cast<int>(std::clamp(std::ceil(rotated_bytes / bytes), 2.0, 1024.0));
}

const Timing* Result::fastest(Side side) const {
  const Timing* best = nullptr;
  for (const Timing& timing : timings) {
    if (timing.side == side && (best == nullptr || timing.us < best->us)) {
      best = &timing;
    }
  }
  return best;
}

f64 Result::ratio(const Timing& timing) const {
  const Timing* const peer = fastest(Side::peer);
  const f64 peer_us = peer != nullptr ? peer->us : std::numeric_limits<f64>::quiet_NaN();
  return (ceiling ? bytes / *ceiling : peer_us) / timing.us;
}

bool Result::is_accurate(const Timing& timing) const {
  if (fastest(Side::peer) == nullptr) {
    return !std::isnan(timing.accuracy.error);
  }
  const Accuracy& standard = fastest(Side::peer)->accuracy;
  return timing.accuracy.error <= 1.5 * standard.error &&
         timing.accuracy.worst <= 3 * standard.worst;
}

bool Result::is_accurate() const {
  return std::ranges::all_of(timings, [&](const Timing& timing) {
    return timing.side == Side::peer || is_accurate(timing);
  });
}

Result measure(const Rig& rig, const Workload& workload, const Problem& problem) {
  Result result{.name = workload.name,
                .group = workload.group,
                .flops = problem.flops,
                .bytes = problem.bytes};
  const int calls = calls_per_replay(rig, problem);
  std::vector<Entrant> entrants = enter_all(rig, problem, calls, result);
  if (problem.has_pytorch_peers && result.skipped.empty()) {
    enter_pytorch(rig, workload, static_cast<int>(problem.outputs.size()), calls, entrants, result);
  }
  const auto is_peer = [](const Entrant& entrant) { return entrant.timing.side == Side::peer; };
  if (problem.has_peers && result.skipped.empty() && std::ranges::none_of(entrants, is_peer)) {
    result.skipped = "no peer can do it";
  }
  if (!result.skipped.empty()) {
    return result;
  }
  race(rig, entrants, 5, calls);
  entrants = fastest_of_each_name(entrants);
  race(rig, entrants, rounds_within(rig, entrants, calls), calls);
  for (const Entrant& entrant : entrants) {
    result.timings.push_back(entrant.timing);
  }
  return result;
}

}  // namespace cubist::bench
