module;
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module cubist.command:option;

import cubist.base;
import cubist.command.spellings;

namespace cubist::cli {

/// A command-line option, bound to the variable that it sets.
struct Option {
  std::string name;
  std::string value;  ///< what help shows after the name; empty for a flag
  std::string help;
  std::function<void(const std::string&)> set;  ///< throws an `InputError`
};

using Options = std::vector<Option>;

Option flag(std::string name, std::string help, bool& variable);
Option path(std::string name, std::string help, std::optional<std::string>& variable);
Option element_type(std::string name, std::string help, std::optional<DType>& variable);
Option architecture(std::string help, std::optional<Target>& variable);
Option device_choice(std::string help, std::optional<DeviceChoice>& variable);
Option wait_timeout(int& milliseconds);

Option choice(std::string name, std::string help, std::vector<std::string> choices,
              std::string& variable);

template <class Variable>
Option integer(std::string name, std::string help, i64 least, i64 most, Variable& variable) {
  return {std::move(name), "N", std::move(help), [=, &variable](const std::string& text) {
            variable = static_cast<Variable>(parse_integer(text, least, most));
          }};
}

}  // namespace cubist::cli
