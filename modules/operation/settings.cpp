module;
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <limits>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <variant>
#include <vector>

module cubist.operation.core;

namespace cubist::op::detail {
namespace {

using Kind = SettingInfo::Kind;

std::string spelt(const SettingValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) {
    return *flag ? "true" : "false";
  }
  if (const auto* real = std::get_if<f64>(&value)) {
    std::array<char, 32> digits{};
    return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), *real).ptr};
  }
  if (const auto* list = std::get_if<std::vector<i64>>(&value)) {
    return join(*list, ",");
  }
  const auto* word = std::get_if<std::string>(&value);
  return word != nullptr ? *word : std::to_string(std::get<i64>(value));
}

std::string expectation(const SettingInfo& info) {
  const std::string range = concat(" from ", info.least, " to ", info.most);
  switch (info.kind) {
    case Kind::flag:
      return "true or false";
    case Kind::integer:
      return "a whole number" + range;
    case Kind::real:
      return "a number that f32 holds";
    case Kind::choice:
      return "one of " + join(info.choices);
    default:
      return concat(info.count, " whole numbers", range);
  }
}

/// In the setting's own kind; empty if it does not fit.
std::optional<SettingValue> fitted(const SettingInfo& info, const SettingValue& value) {
  const auto* const whole = std::get_if<i64>(&value);
  const auto is_within = [&](i64 number) { return number >= info.least && number <= info.most; };
  const auto if_so = [](bool fits, SettingValue result) {
    return fits ? std::optional{std::move(result)} : std::nullopt;
  };
  switch (info.kind) {
    case Kind::flag:
      return if_so(std::holds_alternative<bool>(value), value);
    case Kind::integer:
      return if_so(whole != nullptr && is_within(*whole), value);
    case Kind::real: {
      const auto* const real = std::get_if<f64>(&value);
      return whole != nullptr
                 ? SettingValue{static_cast<f64>(*whole)}
                 : if_so(real != nullptr && !(std::isfinite(*real) &&
                                              std::abs(*real) > std::numeric_limits<f32>::max()),
                         value);
    }
    case Kind::choice: {
      const auto* const word = std::get_if<std::string>(&value);
      const auto found =
          word != nullptr ? std::ranges::find(info.choices, *word) : info.choices.end();
      return if_so(found != info.choices.end(), i64{found - info.choices.begin()});
    }
    default: {
      const auto* const given = std::get_if<std::vector<i64>>(&value);
      std::vector<i64> list = given != nullptr ? *given : std::vector<i64>{};
      if (whole != nullptr || list.size() == 1) {
        list.assign(info.count, whole != nullptr ? *whole : i64{list.front()});
      }
      return if_so(std::ssize(list) == info.count && std::ranges::all_of(list, is_within), list);
    }
  }
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  for (const auto part : std::views::split(text, separator)) {
    if (!part.empty()) {
      parts.emplace_back(part.begin(), part.end());
    }
  }
  return parts;
}

template <class Number>
std::optional<Number> parse_number(const std::string& word) {
  Number number{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  return error == std::errc{} && end == word.data() + word.size() ? std::optional{number}
                                                                  : std::nullopt;
}

/// A word that is none of the setting's kind stays a word, which then does not fit.
SettingValue parse_value(const SettingInfo& info, const std::string& word) {
  if (info.kind == Kind::choice) {
    return word;
  }
  if (const std::optional<f64> real = parse_number<f64>(word); real && info.kind == Kind::real) {
    return *real;
  }
  std::vector<i64> numbers;
  for (const std::string& part : split(word, ',')) {
    const std::optional<i64> number = parse_number<i64>(part);
    if (!number) {
      return word;
    }
    numbers.push_back(*number);
  }
  return numbers.size() == 1 ? SettingValue{numbers.front()} : SettingValue{numbers};
}

}  // namespace

std::vector<std::string> words_of(const std::string& text) {
  return split(text, ' ');
}

ListedValues listed(const std::string& owner, std::span<const SettingInfo> infos,
                    const SettingValues& values) {
  ListedValues all(infos.size());
  for (const auto& [name, value] : values) {
    const auto info = std::ranges::find(infos, name, &SettingInfo::name);
    if (info == infos.end()) {
      throw InputError(
          concat(owner, " has no setting '", name, "'; it has ",
                 infos.empty() ? "none" : join(std::views::transform(infos, &SettingInfo::name))));
    }
    std::optional<SettingValue>& own = all[info - infos.begin()];
    own = fitted(*info, value);
    if (!own) {
      throw InputError(
          concat(owner, "'s ", name, " is ", expectation(*info), ", not ", spelt(value)));
    }
  }
  for (const SettingInfo& info : infos) {
    if (info.is_required && !values.contains(info.name)) {
      throw InputError(concat(owner, " needs its ", info.name, ": ", expectation(info)));
    }
  }
  return all;
}

SettingValues named(std::span<const SettingInfo> infos, const ListedValues& values) {
  SettingValues all;
  for (std::size_t i = 0; i < infos.size(); ++i) {
    const std::optional<SettingValue>& value = values[i];
    if (!value) {
      continue;
    }
    const SettingInfo& info = infos[i];
    if (info.kind == Kind::choice &&
        std::cmp_greater_equal(std::get<i64>(*value), info.choices.size())) {
      throw InputError(concat("the setting '", info.name, "' has no word for its value ",
                              spelt(*value), "; list them all with .among(\"...\")"));
    }
    all[info.name] = info.kind == Kind::choice ? info.choices[std::get<i64>(*value)] : *value;
  }
  return all;
}

std::vector<SettingInfo> with_defaults(std::vector<SettingInfo> infos, const ListedValues& values) {
  const SettingValues defaults = named(infos, values);
  for (SettingInfo& info : infos) {
    if (std::ranges::count(infos, info.name, &SettingInfo::name) > 1) {
      throw InputError(concat("two settings of one list are called '", info.name, "'"));
    }
    if (const auto found = defaults.find(info.name); found != defaults.end() && !info.is_required) {
      info.fallback = found->second;
    }
  }
  return infos;
}

std::string config_name(std::span<const SettingInfo> infos, const ListedValues& values) {
  const SettingValues all = named(infos, values);
  std::vector<std::string> words;
  for (const SettingInfo& info : infos) {
    const auto found = all.find(info.name);
    // A number that is left at a default of 0 usually means "the library's choice".
    const SettingValue unset = info.fallback == SettingValue{i64{0}} ? SettingValue{i64{0}} : false;
    if (found != all.end() && found->second != unset) {
      words.push_back(info.kind == Kind::flag ? info.name
                                              : concat(info.name, " ", spelt(found->second)));
    }
  }
  return words.empty() ? "default" : join(words, " ");
}

std::optional<ListedValues> parse_config(std::span<const SettingInfo> infos,
                                         const std::string& name) {
  ListedValues values(infos.size());
  for (std::size_t i = 0; i < infos.size(); ++i) {
    if (infos[i].kind == Kind::flag) {
      values[i] = false;
    }
  }
  const std::vector<std::string> words = words_of(name == "default" ? "" : name);
  for (auto word = words.begin(); word != words.end(); ++word) {
    const auto info = std::ranges::find(infos, *word, &SettingInfo::name);
    if (info == infos.end() || (info->kind != Kind::flag && ++word == words.end())) {
      return std::nullopt;
    }
    std::optional<SettingValue>& value = values[info - infos.begin()];
    value =
        info->kind == Kind::flag ? SettingValue{true} : fitted(*info, parse_value(*info, *word));
    if (!value) {
      return std::nullopt;
    }
  }
  return values;
}

}  // namespace cubist::op::detail
