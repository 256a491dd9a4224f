module;
#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <sstream>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.command;

import cubist.command.spellings;
import :option;
import :source;

namespace cubist::cli {
namespace {

using detail::concat;
using Kind = op::SettingInfo::Kind;

/// One number for each place of the list, or one for all.
std::vector<i64> parse_list(const op::SettingInfo& info, const std::string& text) {
  std::vector<i64> numbers = parse_integers(text, info.least, info.most);
  if (numbers.size() != 1 && std::ssize(numbers) != info.count) {
    throw InputError(concat("expected one number or ", info.count, ", not '", text, "'"));
  }
  numbers.resize(info.count, i64{numbers.front()});
  return numbers;
}

op::SettingValue parse_value(const op::SettingInfo& info, const std::string& text) {
  switch (info.kind) {
    case Kind::flag:
      return true;
    case Kind::integer:
      return parse_integer(text, info.least, info.most);
    case Kind::real:
      return f64{parse_real(text)};
    case Kind::choice:
      return parse_choice(text, info.choices);
    case Kind::integers:
      return parse_list(info, text);
  }
  throw InternalError("a setting has an unknown kind");
}

std::string placeholder_of(const op::SettingInfo& info) {
  if (info.kind == Kind::choice) {
    return detail::join(info.choices, "|");
  }
  if (info.kind == Kind::integers) {
    return info.count == 2 ? "N[,N]" : "N[,N...]";
  }
  return info.kind == Kind::real ? "X" : "N";
}

std::string text_of(const op::SettingValue& value) {
  std::ostringstream text;
  const auto print = [&](const auto& held) {
    if constexpr (requires { text << held; }) {
      text << held;
    } else {
      for (const char* comma = ""; const i64 number : held) {
        text << std::exchange(comma, ",") << number;
      }
    }
  };
  std::visit(print, value);
  return text.str();
}

std::string help_of(const op::SettingInfo& info) {
  if (info.is_required) {
    return info.help + " (required)";
  }
  const bool is_said = info.help.find("default") != std::string::npos;
  return !info.fallback || is_said ? info.help
                                   : concat(info.help, " (default: ", text_of(*info.fallback), ")");
}

}  // namespace

Source::Source(const op::Operation& operation, std::set<std::string> taken)
    : operation_(&operation) {
  taken.insert({"--dtype", "--out-dtype"});
  for (const auto* infos : {&operation.settings, &operation.sizes}) {
    for (const op::SettingInfo& info : *infos) {
      std::string option = "--" + info.name;
      std::ranges::replace(option, '_', '-');
      const auto negated = [&] { return info.kind == Kind::flag ? "--no" + option.substr(1) : ""; };
      while (taken.contains(negated()) || !taken.insert(option).second) {
        option.insert(2, "op-");
      }
      options_[&info] = option;
    }
  }
}

const std::string& Source::option_of(const op::SettingInfo& info) const {
  return options_.at(&info);
}

void Source::add_options(Options& options, const op::SettingInfo& info, op::SettingValues& values) {
  const std::string& option = option_of(info);
  const auto set = [this, &info, &values, option](const std::string& text) {
    values[info.name] = parse_value(info, text);
    if (info.kind == Kind::real && !is_exact_in_f32(text) &&
        parse_real(text) == std::trunc(parse_real(text))) {
      rounded = concat(option, ' ', text);
    }
  };
  if (info.kind != Kind::flag) {
    options.push_back({option, placeholder_of(info), help_of(info), set});
    return;
  }
  const bool has_default = info.fallback && !info.is_required;
  if (!has_default || !std::get<bool>(*info.fallback)) {
    options.push_back({option, "", info.help, set});
  }
  if (!has_default || std::get<bool>(*info.fallback)) {
    options.push_back({"--no" + option.substr(1), "", "Turns off: " + info.help,
                       [&info, &values](const std::string&) { values[info.name] = false; }});
  }
}

Options Source::options() {
  Options options{element_type("--out-dtype", "The first output's type (default: from the inputs')",
                               out_dtype)};
  for (const op::SettingInfo& info : operation_->settings) {
    add_options(options, info, settings);
  }
  return options;
}

Options Source::generation_options() {
  Options options;
  if (operation_->example != nullptr) {
    for (const op::SettingInfo& info : operation_->sizes) {
      add_options(options, info, sizes);
    }
    options.push_back(element_type("--dtype", "The inputs' type (default: bf16)", dtype));
  }
  return options;
}

std::vector<std::string> Source::optional_outputs() const {
  std::vector<std::string> names;
  for (const op::OperandInfo& operand : operation_->operands) {
    if (operand.access == Access::out && operand.is_optional) {
      names.push_back(operand.name);
    }
  }
  return names;
}

std::string Source::describe_operands() const {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  for (const auto& [name, access, is_optional, is_list] : operation_->operands) {
    const std::string listed = is_list ? concat(name, "0, ", name, "1...") : name;
    const std::string text = is_optional ? concat('[', listed, ']') : listed;
    if (access != Access::out) {
      inputs.push_back(text);
    }
    if (access != Access::in) {
      outputs.push_back(text);
    }
  }
  return concat("Inputs: ", detail::join(inputs), "\nOutputs: ", detail::join(outputs));
}

/// Such as "all of --m, --n and --k"; empty if none that is required is missing.
std::string Source::needed(std::span<const op::SettingInfo> infos,
                           const op::SettingValues& values) const {
  std::vector<std::string> required;
  bool is_complete = true;
  for (const op::SettingInfo& info : infos) {
    if (info.is_required) {
      required.push_back(option_of(info));
      is_complete = is_complete && values.contains(info.name);
    }
  }
  if (is_complete || required.size() == 1) {
    return is_complete ? "" : required.front();
  }
  const std::string last = required.back();
  required.pop_back();
  return concat(required.size() == 1 ? "both" : "all", " of ", detail::join(required), " and ",
                last);
}

void Source::check_complete() const {
  if (const std::string options = needed(operation_->settings, settings); !options.empty()) {
    throw InputError(concat(name(), " needs ", options));
  }
  if (!files.empty()) {
    return;
  }
  if (operation_->example == nullptr) {
    throw InputError(concat(name(), " needs --inputs FILE, since its description has no example"));
  }
  if (const std::string options = needed(operation_->sizes, sizes); !options.empty()) {
    throw InputError(concat(name(), " needs --inputs FILE, or ", options));
  }
}

}  // namespace cubist::cli
