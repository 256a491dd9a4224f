module;
#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <regex>
#include <set>
#include <sstream>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

module cubist.builder;

import cubist.files;
import :sources;

namespace cubist::builder {
namespace {

namespace fs = std::filesystem;

constexpr i64 most_source_bytes = i64{64} << 20;

/// libstdc++'s regular expressions recurse for each character.
constexpr std::size_t longest_directive = 256;

struct Declarations {
  std::string name;
  std::size_t end_of_name = 0;
  std::vector<std::string> imports;
};

/// The language puts each of these directives at the start of a line.
Declarations declarations_in(const std::string& text) {
  static const std::regex directive(R"(^\s*(?:export\s+)?(module|import)\s*([\w.:]+)\s*;)");
  Declarations found;
  std::istringstream lines(text);
  std::size_t next = 0;
  for (std::string line; std::getline(lines, line);) {
    const std::size_t start = std::exchange(next, next + line.size() + 1);
    line.resize(std::min(line.size(), longest_directive));
    std::smatch match;
    if (!std::regex_search(line, match, directive)) {
      continue;
    }
    const std::string name = match[2];
    if (match[1] == "import") {
      const std::string module = found.name.substr(0, found.name.find(':'));
      found.imports.push_back(name.starts_with(':') ? module + name : name);
    } else if (found.name.empty()) {
      found.name = name;
      found.end_of_name = start + match.length();
    }
  }
  return found;
}

struct Interface {
  std::string path;
  std::vector<std::string> imports;
};

std::map<std::string, Interface> interfaces_in(const std::vector<std::string>& folders) {
  std::map<std::string, Interface> interfaces;
  for (const std::string& folder : folders) {
    std::error_code missing;  // as a compiler passes over a folder that is not there
    const std::set<fs::path> files{fs::directory_iterator(folder, missing), {}};
    for (const fs::path& file : files) {
      if (file.extension() == ".cppm" && fs::is_regular_file(file)) {
        const Declarations declared = declarations_in(read_source(file));
        interfaces.try_emplace(declared.name, file.lexically_normal(), declared.imports);
      }
    }
  }
  return interfaces;
}

}  // namespace

std::string read_source(const std::string& path) {
  const auto read = [&] {
    std::string text = detail::as_utf8(detail::read_file(path, most_source_bytes));
    if (text.find('\0') != std::string::npos) {
      throw InputError("it is not a text file");
    }
    return text;
  };
  return detail::naming_file("read", path, read);
}

std::string leading_standard_includes(const std::string& text) {
  static const std::regex line_of_start(
      R"(\s*(#\s*include\s*<(?:[a-z_]+|bits/stdc\+\+\.h)>)?\s*(//[^\\]*)?)");
  std::string includes;
  std::istringstream lines(text);
  std::smatch match;
  for (std::string line; std::getline(lines, line) && line.size() <= longest_directive &&
                         std::regex_match(line, match, line_of_start);) {
    includes += match[1].matched ? match.str(1) + '\n' : "";
  }
  return includes;
}

std::size_t end_of_module_declaration(const std::string& text) {
  return declarations_in(text).end_of_name;
}

std::vector<ModuleUnit> imported_units(const std::string& text,
                                       const std::vector<std::string>& folders,
                                       const std::function<bool(const std::string&)>& is_packaged) {
  std::optional<std::map<std::string, Interface>> interfaces;
  std::set<std::string> seen;
  std::vector<ModuleUnit> units;
  const std::function<void(const std::string&)> visit = [&](const std::string& name) {
    if (is_packaged(name) || !seen.insert(name).second) {
      return;
    }
    if (!interfaces) {
      interfaces = interfaces_in(folders);
    }
    if (const auto found = interfaces->find(name); found != interfaces->end()) {
      std::ranges::for_each(found->second.imports, visit);
      units.push_back({name, found->second.path});
    } else {
      units.push_back({name, ""});
    }
  };
  std::ranges::for_each(declarations_in(text).imports, visit);
  return units;
}

}  // namespace cubist::builder
