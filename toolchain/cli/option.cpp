module;
#include <algorithm>
#include <charconv>
#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

module cubist.cli;

import cubist.base;

namespace cubist::cli {
namespace {

template <class Number>
std::optional<Number> parse_number(const std::string& text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const bool whole = error == std::errc{} && end == text.data() + text.size();
  return whole ? std::optional(number) : std::nullopt;
}

[[noreturn]] void refuse(const std::string& text, const auto&... expected) {
  throw InputError(detail::concat("expected ", expected..., ", not '", text, "'"));
}

}  // namespace

i64 parse_integer(const std::string& text, i64 least, i64 most) {
  const std::optional<i64> number = parse_number<i64>(text);
  if (!number || *number < least || *number > most) {
    refuse(text, "a whole number from ", least, " to ", most);
  }
  return *number;
}

Option flag(std::string name, std::string help, bool& variable) {
  return {std::move(name), "", std::move(help),
          [&variable](const std::string&) { variable = true; }};
}

Option path(std::string name, std::string help, std::optional<std::string>& variable) {
  return {std::move(name), "FILE", std::move(help), [&variable](const std::string& text) {
            if (text.empty()) {
              refuse(text, "a file's path");
            }
            variable = text;
          }};
}

Option element_type(std::string name, std::string help, std::optional<DType>& variable) {
  return {std::move(name), "DTYPE", std::move(help), [&variable](const std::string& text) {
            variable = parse_dtype(text);
            if (!variable) {
              refuse(text, "a dtype, such as bf16, f16 or f32");
            }
          }};
}

Option architecture(std::string help, std::optional<Target>& variable) {
  return {"--arch", "ARCH", std::move(help),
          [&variable](const std::string& text) { variable = parse_target(text); }};
}

Option wait_timeout(int& milliseconds) {
  constexpr i64 hour = 3'600'000;
  return integer("--wait-timeout",
                 "On a GPU, a wait of this many milliseconds traps and names its source line", 1,
                 hour, milliseconds);
}

Option real(std::string name, std::string help, std::optional<f32>& variable) {
  return {std::move(name), "X", std::move(help), [&variable](const std::string& text) {
            variable = parse_number<f32>(text);
            if (!variable || !std::isfinite(*variable)) {
              refuse(text, "a finite number in the range of f32");
            }
          }};
}

Option choice(std::string name, std::string help, std::vector<std::string> choices,
              std::string& variable) {
  std::string value = detail::join(choices, "|");
  return {std::move(name), std::move(value), std::move(help),
          [choices = std::move(choices), &variable](const std::string& text) {
            if (std::ranges::find(choices, text) == choices.end()) {
              refuse(text, "one of ", detail::join(choices));
            }
            variable = text;
          }};
}

}  // namespace cubist::cli
