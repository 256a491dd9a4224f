// A verdict as text.
module;
#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

module cubist.sim.verdict;

import cubist.base;

namespace cubist {
namespace {

using detail::concat;

std::string describe_chain(const std::vector<SourceLine>& lines) {
  std::vector<std::string> parts;
  parts.reserve(lines.size());
  for (const SourceLine& line : lines) {
    parts.push_back(concat(line.file, ':', line.line));
  }
  return parts.empty() ? "an unknown line" : detail::join(parts, ", called from ");
}

std::string describe_coverage(const Coverage& coverage) {
  return concat("ran ", coverage.clusters_run, " of ", coverage.clusters, " clusters in ",
                coverage.steps, " steps", coverage.checks ? "" : ", without checks",
                coverage.payloads ? "" : ", without payloads or tensor-core arithmetic");
}

std::string column(std::string_view text) {
  constexpr std::size_t width = 14;
  return concat(std::string(text.size() < width ? width - text.size() : 1, ' '), text);
}

}  // namespace

std::string_view name_of(Hazard hazard) {
  constexpr std::array names{"deadlock",
                             "step limit",
                             "out of bounds",
                             "misaligned",
                             "failed assertion",
                             "invalid launch",
                             "invalid operand",
                             "divergence",
                             "data race",
                             "unfinished copy",
                             "source in use",
                             "register in use",
                             "missing wgmma fence",
                             "missing proxy fence",
                             "missing dependency wait",
                             "uninitialised barrier",
                             "miscounted barrier",
                             "lapped waiter",
                             "absent block",
                             "unwritten data"};
  static_assert(names.size() == static_cast<std::size_t>(Hazard::unwritten_data) + 1);
  return names.at(static_cast<std::size_t>(hazard));
}

std::string describe(const Site& site) {
  const bool is_end = site.operation == "exit" && site.lines.empty();
  return concat("block ", site.block, ", thread ", site.thread, ": ", site.operation, " at ",
                is_end ? "the kernel's end" : describe_chain(site.lines));
}

std::string describe(const Verdict& verdict) {
  if (verdict.report) {
    return verdict.report->message;
  }
  std::string text = concat(verdict.outcome == Outcome::clean ? "clean: " : "incomplete: ",
                            describe_coverage(verdict.coverage));
  for (const std::string& gap : verdict.coverage.gaps) {
    text += concat("\n  ", gap);
  }
  return text;
}

std::string describe(const std::vector<LineCounts>& lines) {
  std::string text;
  for (const char* heading :
       {"conflicts", "sectors", "sectors used", "global bytes", "shared bytes", "multiply-adds"}) {
    text += column(heading);
  }
  text += "  line\n";
  for (const LineCounts& line : lines) {
    for (const i64 count : {line.bank_conflicts, line.sectors_requested, line.sectors_used,
                            line.global_bytes, line.shared_bytes, line.multiply_adds}) {
      text += column(std::to_string(count));
    }
    text += concat("  ", describe_chain(line.lines), '\n');
  }
  return text;
}

}  // namespace cubist
