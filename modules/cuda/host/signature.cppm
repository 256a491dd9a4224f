// What a library's functions take, as JSON inside the library. toolchain/python reads it.
module;
#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module cubist.cuda:signature;

import cubist.ir;
import :text;

namespace cubist::cuda {

/// It rises only with a change that an older reader would misread. New keys may come without.
constexpr int signature_version = 1;

// Every name here is a C identifier or one of Cubist's own words, so JSON needs no escapes.

std::string argument_signature(const ir::Argument& argument, const std::string& name) {
  constexpr std::array accesses{"in", "out", "in_out"};
  std::string text = concat(R"({"name": ")", name, R"(", "type": ")", name_of(argument.type), '"');
  if (argument.is_tensor) {
    text += concat(R"(, "rank": )", argument.rank, R"(, "access": ")",
                   accesses.at(ir::index(argument.access)), '"');
  }
  if (argument.in_place_with) {
    text += concat(R"(, "in_place_with": )", *argument.in_place_with);
  }
  return text + '}';
}

std::string function_signature(const std::string& name,
                               const std::vector<std::string>& architectures,
                               const std::vector<ir::Argument>& arguments,
                               const std::vector<std::string>& argument_names) {
  std::vector<std::string> entries;
  entries.reserve(arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    entries.push_back("\n    " + argument_signature(arguments[i], argument_names[i]));
  }
  return concat("\n  ", R"({"name": ")", name, R"(", "architectures": [")",
                join(architectures, R"(", ")"), R"("], "arguments": [)", join(entries, ","), "]}");
}

/// A C string literal. Its first key is how a reader finds it among the bytes of a library.
std::string signature_literal(const std::string& library,
                              const std::vector<std::string>& functions) {
  const std::string json =
      concat(R"({"cubist_signature": )", signature_version, R"(, "library": ")", library,
             R"(", "functions": [)", join(functions, ","), "]}");
  std::string literal;
  for (const std::string_view line : split(json, "\n")) {
    literal += concat("\n      ", string_literal(concat(line, '\n')));
  }
  return literal;
}

}  // namespace cubist::cuda
