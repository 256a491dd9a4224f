// ptxas's notes on lost speed, which it prints as mere information, in plain words.
module;
#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

module cubist.cuda;

import :text;

namespace cubist::cuda {
namespace {

/// A C75xx message is recognised by its words, which outlast its number.
struct Explanation {
  std::string_view words;
  std::string_view meaning;
};

constexpr std::array explanations{
    Explanation{"Extern calls",
                "its wgmma instructions run one at a time, because it calls a function. Take out "
                "any print, and any math function or division that is too large to inline"},
    Explanation{"function boundary",
                "its wgmma instructions run one at a time, because it calls a function. Take out "
                "any print, and any math function or division that is too large to inline"},
    Explanation{"insufficient register",
                "its wgmma instructions run one at a time, for lack of registers. Use a smaller "
                "tile, or give the warpgroup a larger register budget"},
    Explanation{"reading accumulator",
                "its wgmma instructions run one at a time, because an accumulator is read while a "
                "group that writes it may be in flight. Wait for that group first"},
    Explanation{"defining",
                "its wgmma instructions run one at a time, because their registers are written "
                "between the fence and the wait. Write them before the fence"},
    Explanation{"divergent path",
                "its wgmma instructions run one at a time, because a fence or a wait is missing "
                "where threads may diverge. Fence before each group, and wait before each use"},
    Explanation{"is injected",
                "the assembler had to add a wgmma fence or wait. Fence after touching an "
                "accumulator, and wait before reading one"},
    Explanation{"setmaxnreg",
                "its register budgets are ignored. They need a kernel that calls no function and "
                "that fits in each budget"},
};

/// What stands between `before` and the next `after`, or the end; empty if there is no `before`.
std::string_view between(std::string_view text, std::string_view before, std::string_view after) {
  const auto start = text.find(before);
  if (start == std::string_view::npos) {
    return {};
  }
  text.remove_prefix(start + before.size());
  return text.substr(0, text.find(after));
}

std::string explain_note(std::string_view line) {
  const auto mentioned = [&](const Explanation& explanation) {
    return line.find(explanation.words) != std::string_view::npos;
  };
  const auto* const found = std::ranges::find_if(explanations, mentioned);
  const std::string_view subject = between(line, "function '", "'");
  return concat(subject.empty() ? "a kernel" : subject, " loses speed: ",
                found != explanations.end() ? found->meaning : between(line, ") ", "\r"),
                " (ptxas C75", between(line, "(C75", ")"), ").");
}

}  // namespace

int spilled_bytes(std::string_view compiler_log, std::string_view entry_point) {
  const std::string_view properties = between(
      compiler_log, concat("Function properties for ", entry_point, '\n'), " bytes spill stores");
  const std::string_view number = between(properties, "stack frame, ", " ");
  int bytes = 0;
  std::from_chars(number.data(), number.data() + number.size(), bytes);
  return bytes;
}

std::vector<std::string> explain_warnings(std::string_view compiler_log) {
  return explain_warnings(compiler_log, {}, {});
}

std::vector<std::string> explain_warnings(std::string_view compiler_log, const ir::Program& program,
                                          const Recompile& recompile) {
  const std::vector<std::string> entry_points = entry_points_of(program);
  const auto remedy_for = [&](std::string_view function) -> std::string {
    const auto kernel =
        static_cast<std::size_t>(std::ranges::find(entry_points, function) - entry_points.begin());
    if (kernel < entry_points.size() && !program.kernels[kernel].roles.empty()) {
      return blame_roles(program, kernel, recompile);
    }
    return "Keep fewer values live, or allow more registers with a smaller block or fewer blocks "
           "per SM.";
  };
  std::vector<std::string> warnings;
  const auto add = [&](const std::string& warning) {
    if (std::ranges::find(warnings, warning) == warnings.end()) {
      warnings.push_back(warning);
    }
  };
  std::string_view function;
  for (const std::string_view line : split(compiler_log, "\n")) {
    if (const auto name = between(line, "Function properties for ", "\r"); !name.empty()) {
      function = name;
    }
    if (line.find("(C75") != std::string_view::npos) {
      add(explain_note(line));
    }
    const std::string_view spilled = between(line, "stack frame, ", " bytes spill stores");
    if (!spilled.empty() && spilled != "0") {
      add(concat(function, " loses speed: it runs out of registers, and spills ", spilled,
                 " bytes of each thread to memory. ", remedy_for(function)));
    }
  }
  return warnings;
}

}  // namespace cubist::cuda
