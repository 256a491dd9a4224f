// The table of harmless mutants: a Markdown table of subjects, mutants and reasons.
module;
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

module mutation;

namespace mutation {
namespace {

using detail::concat;

/// Those that are not blank, without the spaces and backquotes around them.
std::vector<std::string> cells_of(const std::string& row) {
  std::vector<std::string> cells;
  std::istringstream stream{row};
  for (std::string cell; std::getline(stream, cell, '|');) {
    if (const std::size_t first = cell.find_first_not_of(" `"); first != std::string::npos) {
      cells.push_back(cell.substr(first, cell.find_last_not_of(" `") + 1 - first));
    }
  }
  return cells;
}

bool any_matches(std::string_view patterns, std::string_view text) {
  constexpr std::string_view separator = "`, `";
  const std::size_t end = patterns.find(separator);
  return matches(patterns.substr(0, end), text) ||
         (end != std::string_view::npos &&
          any_matches(patterns.substr(end + separator.size()), text));
}

}  // namespace

bool matches(std::string_view pattern, std::string_view text) {
  const std::size_t star = pattern.find('*');
  if (star == std::string_view::npos) {
    return pattern == text;
  }
  if (!text.starts_with(pattern.substr(0, star))) {
    return false;
  }
  for (std::size_t rest = star; rest <= text.size(); ++rest) {
    if (matches(pattern.substr(star + 1), text.substr(rest))) {
      return true;
    }
  }
  return false;
}

std::string context(const Mutant& mutant) {
  return concat(mutant.before, " [", mutant.operation, ": ", mutant.change, "] ", mutant.after);
}

bool Reason::covers(const std::string& subject, const Mutant& mutant) const {
  return any_matches(subjects, subject) && any_matches(mutants, context(mutant));
}

std::vector<Reason> read_reasons(const std::string& path) {
  std::ifstream file{path};
  if (!file) {
    throw InputError(concat("cannot read ", path, "; run this from the repository's root"));
  }
  std::vector<Reason> reasons;
  int number = 0;
  for (std::string line; std::getline(file, line);) {
    ++number;
    if (!line.starts_with("| `")) {
      continue;
    }
    const std::vector<std::string> cells = cells_of(line);
    if (cells.size() != 3) {
      throw InputError(concat(path, ':', number, ": a row has kernels, mutants and a reason, not ",
                              cells.size(), " cells"));
    }
    reasons.push_back({.subjects = cells[0], .mutants = cells[1], .text = cells[2]});
  }
  return reasons;
}

}  // namespace mutation
