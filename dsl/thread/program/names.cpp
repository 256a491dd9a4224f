// Names for what the author of a kernel did not name.
//
// Those of kernels and arguments are part of the cubin cache's key, so they hold no line or folder.
// GCC and Clang spell functions differently, but what is taken from the spelling is the same.
module;
#include <algorithm>
#include <cstddef>
#include <optional>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

bool is_word_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
}

int nesting_of(char c) {
  if (c == '(' || c == '<' || c == '{') {
    return 1;
  }
  return c == ')' || c == '>' || c == '}' ? -1 : 0;
}

/// How many parameters follow `Scope&`, in the innermost function that takes one first.
std::optional<int> parameters_after_scope(std::string_view function) {
  // Template arguments come last, and may spell other functions.
  function = function.substr(
      0, function.rfind(']') + 1 == function.size() ? function.find(" [") : function.size());
  for (const std::string_view start : {"(Scope &", "(cubist::Scope &", "(cubist::Scope@"}) {
    if (const std::size_t at = function.rfind(start); at != std::string_view::npos) {
      int commas = 0;
      for (std::size_t i = at + 1, depth = 1; i < function.size() && depth > 0; ++i) {
        depth += nesting_of(function[i]);
        commas += depth == 1 && function[i] == ',' ? 1 : 0;
      }
      return commas;
    }
  }
  return std::nullopt;
}

/// The outermost function's own name, or for a call operator its class's. Empty for a lambda that
/// is in no function.
std::string outermost_name(std::string_view function) {
  std::string word;
  std::string qualifier;
  int depth = 0;
  bool in_module_name = false;  // which GCC puts after a name and an '@'
  for (const char c : function) {
    in_module_name = c == '@' || (in_module_name && (is_word_character(c) || c == '.'));
    if (in_module_name) {
      continue;
    }
    if (depth == 0 && c == '(' && !word.empty()) {
      return word == "operator" ? qualifier : word;
    }
    if (depth == 0 && is_word_character(c)) {
      word += c;
    } else if (depth == 0 && c != '<') {
      qualifier = c == ':' ? (word.empty() ? qualifier : word) : "";
      word.clear();
    }
    depth += nesting_of(c);
  }
  return {};
}

std::string stem_of(std::string_view file) {
  file.remove_prefix(file.find_last_of('/') + 1);
  std::string stem{file.substr(0, file.find('.'))};
  std::ranges::replace_if(stem, [](char c) { return !is_word_character(c); }, '_');
  return stem.empty() || (stem[0] >= '0' && stem[0] <= '9') ? "file_" + stem : stem;
}

}  // namespace

std::string default_kernel_name(const Expansion& expansion, int parameters, Here expanded_at) {
  // C++ cannot name the function behind a pointer, but every staged call tells which function made
  // it. Helpers make such calls too, so the first with the kernel's count of parameters is taken.
  const std::vector<const char*>& functions = expansion.functions;
  auto found = std::ranges::find(functions, std::optional{parameters}, parameters_after_scope);
  if (found == functions.end()) {
    found = std::ranges::find_if(functions, [](const char* function) {
      return parameters_after_scope(function).has_value();
    });
  }
  if (found == functions.end()) {
    return stem_of(expanded_at.where.file_name());
  }
  const std::string name = outermost_name(*found);
  const auto location = static_cast<ir::LocationId>(found - functions.begin() + 1);
  const bool says_nothing = name.empty() || name == "main" || name == "kernel";
  return says_nothing ? stem_of(expansion.program.locations[location].file) : name;
}

std::string default_argument_name(const ir::Argument& argument, int position) {
  std::string_view use = "scalar";
  if (argument.is_tensor && argument.access == Access::in) {
    use = "input";
  } else if (argument.is_tensor) {
    use = argument.access == Access::out ? "output" : "inout";
  }
  return concat(use, position, '_', name_of(argument.type));
}

std::string describe_variable(const Bundle& shape, std::string_view name) {
  if (!name.empty()) {
    return {};
  }
  const std::string_view type = name_of(shape.type());
  return shape.size() == 1 ? concat("var_", type) : concat("var_", shape.size(), 'x', type);
}

}  // namespace cubist::detail
