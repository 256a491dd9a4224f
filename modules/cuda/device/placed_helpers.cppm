// Under `#line` directives, each of the user's lines gets its own copy of the helpers that it
// calls. A shared helper would keep its instructions: Clang does not say where it was inlined, and
// ptxas credits a run of them to the first of their callers.
module;
#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>

module cubist.cuda:placed_helpers;

import :text;

namespace cubist::cuda {

class PlacedHelpers {
 public:
  explicit PlacedHelpers(const std::map<std::string, std::string>& definitions)
      : definitions_(&definitions) {}

  /// The copies, and then `kernels`, calling them.
  std::string place(std::string_view kernels) {
    std::string text;
    for (const std::string_view line : split(kernels, "\n")) {
      if (line.starts_with("#line ")) {
        directive_ = line;
        places_.try_emplace(directive_, places_.size());
      }
      text += concat(directive_.empty() ? std::string(line) : calling_copies(line), '\n');
    }
    return copies_ + text;
  }

 private:
  /// A definition that also holds types or other helpers cannot be repeated.
  [[nodiscard]] bool is_lone_helper(const std::string& name) const {
    const auto found = definitions_->find(name);
    return found != definitions_->end() && split(found->second, "HELPER ").size() == 2 &&
           found->second.find("struct ") == std::string::npos;
  }

  /// No other name can be the same, since functions and locals are in lower case.
  std::string copy_of(const std::string& helper) {
    std::string name = concat(helper, "_L", places_.at(directive_));
    if (copied_.insert(name).second) {
      std::string definition;
      for (const std::string_view line : split(definitions_->at(helper), "\n")) {
        definition += concat(directive_, '\n', calling_copies(line), '\n');
      }
      copies_ += '\n' + definition;
    }
    return name;
  }

  std::string calling_copies(std::string_view line) {
    const auto is_in_word = [](char c) { return is_alphanumeric(c) || c == '_'; };
    std::string text;
    bool in_literal = false;
    while (!line.empty()) {
      const std::size_t word_size = std::ranges::find_if_not(line, is_in_word) - line.begin();
      const std::size_t other_size = in_literal && line.starts_with('\\') ? 2 : 1;
      const std::string token(line.substr(0, word_size > 0 ? word_size : other_size));
      line.remove_prefix(token.size());
      in_literal = in_literal != (token == "\"");
      const bool is_called = !in_literal && (line.starts_with('(') || line.starts_with('<'));
      text += is_called && is_lone_helper(token) ? copy_of(token) : token;
    }
    return text;
  }

  const std::map<std::string, std::string>* definitions_;
  std::string directive_;
  std::map<std::string, std::size_t> places_;
  std::set<std::string> copied_;
  std::string copies_;
};

}  // namespace cubist::cuda
