module;
#include <concepts>
#include <string>
#include <string_view>

export module cubist.base:text;

export namespace cubist::detail {

template <class Part>
void append(std::string& text, const Part& part) {
  if constexpr (std::integral<Part> && !std::same_as<Part, char>) {
    text += std::to_string(part);
  } else {
    text += part;
  }
}

/// Joins strings and integers. <format> would add over a second to every file that used it.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

template <class Range>
std::string join(const Range& parts, std::string_view separator = ", ") {
  std::string text;
  std::string_view gap;
  for (const auto& part : parts) {
    text += gap;
    append(text, part);
    gap = separator;
  }
  return text;
}

}  // namespace cubist::detail
