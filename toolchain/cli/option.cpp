module;
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.command;

import cubist.base;
import cubist.command.spellings;
import :option;

namespace cubist::cli {

Option flag(std::string name, std::string help, bool& variable) {
  return {std::move(name), "", std::move(help),
          [&variable](const std::string&) { variable = true; }};
}

Option path(std::string name, std::string help, std::optional<std::string>& variable) {
  return {std::move(name), "FILE", std::move(help), [&variable](const std::string& text) {
            if (text.empty()) {
              throw InputError("expected a file's path, not ''");
            }
            variable = text;
          }};
}

Option element_type(std::string name, std::string help, std::optional<DType>& variable) {
  return {std::move(name), "DTYPE", std::move(help),
          [&variable](const std::string& text) { variable = parse_element_type(text); }};
}

Option architecture(std::string help, std::optional<Target>& variable) {
  return {"--arch", "ARCH", std::move(help),
          [&variable](const std::string& text) { variable = parse_architecture(text); }};
}

Option device_choice(std::string help, std::optional<DeviceChoice>& variable) {
  return {"--device", "sim|cuda[:N]", std::move(help),
          [&variable](const std::string& text) { variable = parse_device(text); }};
}

Option wait_timeout(int& milliseconds) {
  constexpr i64 hour = 3'600'000;
  return integer("--wait-timeout",
                 "On a GPU, a wait of this many milliseconds traps and names its source line", 1,
                 hour, milliseconds);
}

Option choice(std::string name, std::string help, std::vector<std::string> choices,
              std::string& variable) {
  std::string value = detail::join(choices, "|");
  return {std::move(name), std::move(value), std::move(help),
          [choices = std::move(choices), &variable](const std::string& text) {
            variable = parse_choice(text, choices);
          }};
}

}  // namespace cubist::cli
