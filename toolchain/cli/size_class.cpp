module;
#include <array>
#include <cstddef>
#include <iostream>
#include <limits>
#include <string>
#include <vector>

module cubist.command;

import cubist.command.spellings;
import cubist.dispatch;
import cubist.dispatch.key;
import :commands;

namespace cubist::cli {

ExitStatus print_size_class(const std::vector<std::string>& words) {
  const std::string kind = words.empty() ? "" : words.front();
  const bool has_three = kind == "matmul" || kind == "attention";
  if ((!has_three && kind != "elements") || words.size() != (has_three ? 4 : 2)) {
    throw InputError(
        detail::concat("size-class takes ", size_class_forms,
                       words.empty() ? "" : ", not '" + detail::join(words, " ") + "'"));
  }
  std::array<u64, 3> sizes{};
  for (std::size_t i = 1; i < words.size(); ++i) {
    sizes.at(i - 1) = parse_integer(words[i], 0, std::numeric_limits<i64>::max());
  }
  SizeClass size_class = SizeClass::from_elem_count(sizes[0]);
  if (has_three) {
    const auto rule = kind == "matmul" ? SizeClass::matmul : SizeClass::attention;
    size_class = rule(sizes[0], sizes[1], sizes[2]);
  }
  std::cout << size_class.key() << '\n';
  return ExitStatus::done;
}

}  // namespace cubist::cli
