module;
#include <array>
#include <cmath>
#include <cstdio>
#include <map>
#include <string>
#include <vector>

module cubist.bench.harness;

namespace cubist::bench {
namespace {

using detail::concat;

std::string printed(const char* format, auto... values) {
  std::array<char, 128> text{};
  std::snprintf(text.data(), text.size(), format, values...);
  return text.data();
}

std::string padded(std::string text, std::size_t width) {
  text.resize(text.size() < width ? width : text.size() + 1, ' ');
  return text;
}

constexpr std::size_t name_width = 22;
constexpr std::size_t peer_width = 14;

std::string verdict_on(const Result& result, const Timing& timing) {
  if (result.is_accurate(timing)) {
    return "";
  }
  if (result.fastest(Side::peer) == nullptr) {
    return "  WRONG: it misses its reference";
  }
  const Accuracy& peer = result.fastest(Side::peer)->accuracy;
  return printed("  WRONG: error %.2e and worst %.2e, against the peer's %.2e and %.2e",
                 timing.accuracy.error, timing.accuracy.worst, peer.error, peer.worst);
}

std::string bandwidth_of(const Result& result, const Timing& timing) {
  if (!result.ceiling) {
    return "";
  }
  const Timing* const peer = result.fastest(Side::peer);
  return printed("  %.2f TB/s", result.bytes / timing.us / 1e6) +
         (peer != nullptr ? printed(", %.2f times the peer", peer->us / timing.us) : "");
}

std::string timing_row(const std::string& label, const Result& result, const Timing& timing) {
  const Timing peer = result.fastest(Side::peer) != nullptr
                          ? *result.fastest(Side::peer)
                          : Timing{.name = "a copy", .us = result.ratio(timing) * timing.us};
  return concat(padded(label, name_width),
                printed("%9.1f %8.1f  ", timing.us, result.flops / timing.us / 1e6),
                padded(peer.name, peer_width),
                printed("%9.1f %6.3f %9.2e", peer.us, result.ratio(timing), timing.accuracy.error),
                bandwidth_of(result, timing), verdict_on(result, timing), "\n");
}

}  // namespace

std::string table_heading() {
  return concat(padded("row", name_width), printed("%9s %8s  ", "us", "TFLOP/s"),
                padded("fastest peer", peer_width),
                printed("%9s %6s %9s\n", "us", "ratio", "error"));
}

std::string table_row(const Result& result) {
  std::string text;
  if (!result.skipped.empty()) {
    text = concat(padded(result.name, name_width), "not measured: ", result.skipped, "\n");
  }
  for (const Timing& timing : result.timings) {
    if (timing.side != Side::peer) {
      text +=
          timing_row(timing.side == Side::ours ? result.name : "  " + timing.name, result, timing);
    }
  }
  for (const std::string& note : result.notes) {
    text += concat("  left out: ", note, "\n");
  }
  return text;
}

std::string table_summary(const std::vector<Result>& results) {
  struct Group {
    int rows = 0;
    int measured = 0;
    f64 log_ratios = 0;
  };
  std::map<std::string, Group> groups;
  for (const Result& result : results) {
    Group& group = groups[result.group];
    ++group.rows;
    if (result.skipped.empty() && result.is_accurate(*result.fastest(Side::ours))) {
      ++group.measured;
      group.log_ratios += std::log(result.ratio(*result.fastest(Side::ours)));
    }
  }
  std::string text;
  for (const auto& [name, group] : groups) {
    if (group.measured != 0) {
      text += concat(padded(name, name_width),
                     printed("geometric mean %.3f", std::exp(group.log_ratios / group.measured)),
                     " over ", group.measured, " of ", group.rows, " rows\n");
    }
  }
  return text;
}

}  // namespace cubist::bench
