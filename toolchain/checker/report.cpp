// Results as text and as JSON.
module;
#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>
#include <vector>

module cubist.checker;

import cubist.files;

namespace cubist::checker {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* json_mark = "cubist_check";

std::string counted(i64 count, const std::string& thing) {
  return concat(count, ' ', thing, count == 1 ? "" : "s");
}

std::string indented(const std::string& text) {
  std::string lines = "  ";
  for (const char letter : text.substr(0, text.find_last_not_of('\n') + 1)) {
    lines += letter == '\n' ? "\n  " : std::string{letter};
  }
  return lines + '\n';
}

std::string describe_resources(const KernelResources& kernel) {
  const Occupancy& occupancy = kernel.occupancy;
  return concat("kernel ", kernel.name, ": ", counted(kernel.block.threads, "thread"), ", ",
                counted(kernel.block.registers, "register"), ", ",
                kernel.spill_store_bytes == 0 ? "no spills"
                                              : concat(kernel.spill_store_bytes, " bytes spilled"),
                ", ", kernel.block.shared_bytes, " bytes shared; an SM holds ",
                counted(occupancy.blocks, "block"), " (", occupancy.warps, " of ",
                occupancy.most_warps, " warps)");
}

std::string message_of(const Failure& failure) {
  return failure.tail ? failure.tail->message : cubist::describe(failure.verdict);
}

std::string describe_failure(const Result& result) {
  const Failure& failure = *result.failure;
  std::string text = indented(failure.verdict.printed + message_of(failure));
  text += indented("arguments: " + join(failure.arguments, "; "));
  text += indented(concat("replay:    add --only ", result.name, " --seed ", failure.seed));
  for (const std::string& hint : failure.hints) {
    text += indented("hint:      " + hint);
  }
  return text;
}

Json json_of(const Site& site) {
  Json lines = Json::array();
  for (const SourceLine& line : site.lines) {
    lines.push_back({{"file", line.file}, {"line", line.line}});
  }
  return {{"block", site.block}, {"thread", site.thread}, {"lines", lines}};
}

Json json_of(const Failure& failure) {
  Json json{{"seed", failure.seed},
            {"arguments", failure.arguments},
            {"message", message_of(failure)},
            {"hints", failure.hints}};
  if (const auto& report = failure.verdict.report) {
    json["hazard"] = std::string(name_of(report->hazard));
    json["site"] = report->site ? json_of(*report->site) : Json{};
    json["other"] = report->other ? json_of(*report->other) : Json{};
  }
  return json;
}

Json json_of(const KernelResources& kernel) {
  return {{"name", kernel.name},
          {"threads", kernel.block.threads},
          {"registers", kernel.block.registers},
          {"spill_bytes", kernel.spill_store_bytes},
          {"shared_bytes", kernel.block.shared_bytes},
          {"blocks_per_sm", kernel.occupancy.blocks},
          {"warps_per_sm", kernel.occupancy.warps}};
}

Json json_of(const Result& result, const Options& options) {
  Json json{{"name", result.name},
            {"arch", std::string(name_of(result.target))},
            {"shape", result.shape},
            {"status", status_of(result, options)},
            {"runs", result.runs}};
  if (result.failure) {
    json["failure"] = json_of(*result.failure);
  }
  if (result.error) {
    json["error"] = *result.error;
  }
  if (result.inspection) {
    json["warnings"] = result.inspection->warnings;
    for (const KernelResources& kernel : result.inspection->kernels) {
      json["kernels"].push_back(json_of(kernel));
    }
  }
  return json;
}

}  // namespace

std::string status_of(const Result& result, const Options& options) {
  if (result.failure && result.failure->tail) {
    return "tail";
  }
  if (result.failure) {
    return result.failure->verdict.report ? "hazard" : "incomplete";
  }
  if (result.error) {
    return "error";
  }
  return options.warnings_fail && !result.inspection->warnings.empty() ? "warnings" : "clean";
}

std::string describe(const Result& result, const Options& options) {
  const std::string title =
      concat(result.name, " for ", name_of(result.target),
             result.shape.empty() ? "" : " and the shape ", result.shape, ": ");
  if (result.failure) {
    return concat(title, "FAILED\n", describe_failure(result));
  }
  if (result.error) {
    return concat(title, "ERROR\n", indented(*result.error));
  }
  const SimulatorOptions& simulator = options.simulator;
  std::string text =
      concat(title, status_of(result, options) == "clean" ? "" : "FAILED for its warnings, but ",
             "clean in ", counted(result.runs, "run"), " on ", counted(options.seeds, "seed"),
             simulator.clusters.empty() ? "" : ", of the chosen clusters only",
             simulator.synchronisation_only ? ", without the arithmetic" : "", '\n');
  if (!result.largest.empty()) {
    text += indented("largest: " + join(result.largest, "; "));
  }
  if (result.inspection) {
    for (const KernelResources& kernel : result.inspection->kernels) {
      text += indented(describe_resources(kernel));
    }
    for (const std::string& warning : result.inspection->warnings) {
      text += indented("warning: " + warning);
    }
  }
  return text;
}

void check_json_destination(const std::string& path) {
  detail::naming_file("write", path, [&] {
    std::error_code ignored;
    if (!std::filesystem::exists(detail::destination_of(path), ignored)) {
      return;
    }
    const std::string start = detail::InputFile(path).text(0, 32);
    if (!start.empty() && start.find(concat('"', json_mark, '"')) == std::string::npos) {
      throw InputError("it exists and is not a report of this command, so it is kept");
    }
  });
}

void write_json(const std::string& file, const std::vector<Result>& results,
                const std::vector<Omission>& omissions, const Options& options) {
  Json json{{json_mark, 1}, {"file", file}, {"results", Json::array()}, {"skipped", Json::array()}};
  for (const Result& result : results) {
    json["results"].push_back(json_of(result, options));
  }
  for (const Omission& omission : omissions) {
    json["skipped"].push_back({{"name", omission.name}, {"reason", omission.reason}});
  }
  const std::string text = json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
  detail::naming_file("write", *options.json, [&] { detail::replace_file(*options.json, text); });
}

}  // namespace cubist::checker
