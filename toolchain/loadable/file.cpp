module;
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <exception>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "guard.hpp"

module cubist.loadable;

import cubist;
import cubist.untyped;

namespace cubist::loadable {
namespace {

using detail::concat;
using Kind = Parameter::Kind;

std::string describe_argument(const Argument& argument) {
  const auto describe_one = []<class T>(const T& value) -> std::string {
    if constexpr (std::same_as<T, std::monostate>) {
      return "None";
    } else if constexpr (std::same_as<T, TensorView>) {
      return "the tensor " + value.describe();
    } else if constexpr (std::same_as<T, std::string>) {
      return concat('\'', value, '\'');
    } else if constexpr (std::same_as<T, bool>) {
      return value ? "True" : "False";
    } else if constexpr (std::same_as<T, f64>) {
      std::array<char, 32> text{};
      return "the float " +
             std::string{text.data(), std::to_chars(text.begin(), text.end(), value).ptr};
    } else {
      return concat(value);
    }
  };
  return std::visit(describe_one, argument);
}

/// Holds every integer and every float exactly.
using Exact = long double;

std::optional<Exact> number_in(const Argument& argument) {
  const auto widen = []<class T>(const T& value) -> std::optional<Exact> {
    if constexpr (std::convertible_to<T, Exact>) {
      return static_cast<Exact>(value);
    } else {
      return std::nullopt;
    }
  };
  return std::visit(widen, argument);
}

/// An unsigned integer keeps its bits.
std::optional<Argument> as_integer(const Argument& argument, DType type) {
  const std::optional<Exact> number = number_in(argument);
  const int bits = type == DType::boolean ? 1 : 8 * size_of(type);
  const Exact limit = std::ldexp(Exact{1}, is_signed_integer(type) ? bits - 1 : bits);
  if (!number || std::holds_alternative<f64>(argument) || *number >= limit ||
      *number < (is_signed_integer(type) ? -limit : 0)) {
    return std::nullopt;
  }
  return *number < 0 ? static_cast<i64>(*number) : static_cast<i64>(static_cast<u64>(*number));
}

std::optional<Argument> as_real(const Argument& argument, DType type) {
  const std::optional<Exact> number = number_in(argument);
  if (!number || (type == DType::f32 && std::isfinite(*number) &&
                  std::abs(*number) > std::numeric_limits<f32>::max())) {
    return std::nullopt;
  }
  return static_cast<f64>(*number);
}

std::optional<Argument> as_enumerator(const Argument& argument, const Parameter& parameter) {
  const auto* name = std::get_if<std::string>(&argument);
  const auto* number = std::get_if<i64>(&argument);
  if (const auto type = name != nullptr ? parse_dtype(*name) : std::nullopt;
      type && parameter.kind == Kind::dtype) {
    return static_cast<i64>(*type);
  }
  for (const Enumerator& each : parameter.enumerators) {
    if ((name != nullptr && *name == each.name) || (number != nullptr && *number == each.value)) {
      return each.value;
    }
  }
  return std::nullopt;
}

std::optional<Argument> converted(const Argument& argument, const Parameter& parameter) {
  const auto only_if = [&](bool fits) { return fits ? std::optional{argument} : std::nullopt; };
  if (std::holds_alternative<std::monostate>(argument)) {
    return only_if(parameter.is_optional);
  }
  const DType type = parameter.type.value_or(DType::u8);
  switch (parameter.kind) {
    case Kind::tensor: {
      const auto* view = std::get_if<TensorView>(&argument);
      return only_if(view != nullptr && (!parameter.type || view->dtype() == type) &&
                     (parameter.rank == any_rank || view->rank() == parameter.rank));
    }
    case Kind::scalar:
      return only_if(number_in(argument).has_value());  // the launch checks its range
    case Kind::number:
      return is_float(type) ? as_real(argument, type) : as_integer(argument, type);
    case Kind::enumeration:
    case Kind::dtype:
      return as_enumerator(argument, parameter);
    case Kind::text:
      return only_if(std::holds_alternative<std::string>(argument));
  }
  return std::nullopt;
}

std::string describe_present(const Parameter& parameter) {
  const std::string type{parameter.type ? name_of(*parameter.type) : ""};
  switch (parameter.kind) {
    case Kind::tensor:
      return concat("a ", parameter.rank == any_rank ? "" : concat("rank-", parameter.rank, ' '),
                    "tensor", type.empty() ? "" : " of ", type);
    case Kind::scalar:
      return "a scalar " + type;
    case Kind::number:
      return "a constant " + type;
    case Kind::enumeration: {
      std::vector<std::string> names;
      names.reserve(parameter.enumerators.size());
      for (const Enumerator& each : parameter.enumerators) {
        names.push_back(concat('\'', each.name, '\''));
      }
      return "one of " + detail::join(names);
    }
    case Kind::dtype:
      return "an element type";
    case Kind::text:
      return "a string";
  }
  return {};
}

}  // namespace

std::string Parameter::describe() const {
  return describe_present(*this) + (is_optional ? ", or None" : "");
}

Argument Parameter::accept(const Argument& argument) const {
  std::optional<Argument> accepted = converted(argument, *this);
  if (!accepted) {
    throw InputError(concat("argument '", name, "' must be ", describe(), ", but is ",
                            describe_argument(argument)));
  }
  return *accepted;
}

Program Function::expand(const ExpandOptions& options, std::span<const Given> given) const {
  if (!refusal.empty()) {
    throw InputError(concat(place, ": ", name, " cannot be called as a kernel: ", refusal));
  }
  if (given.size() != parameters.size()) {
    throw InputError(concat(name, " has ", parameters.size(), " parameters, not ", given.size()));
  }
  std::vector<Given> accepted;
  std::vector<detail::Spec> specs;
  for (std::size_t i = 0; i < given.size(); ++i) {
    const Parameter& parameter = parameters[i];
    if (const auto* typed = std::get_if<TypedSpec>(&given[i])) {
      specs.emplace_back(typed->spec.named(parameter.name));
      accepted.emplace_back(*typed);
      continue;
    }
    const Argument value = parameter.accept(std::get<Argument>(given[i]));
    if (parameter.kind == Kind::scalar && !std::holds_alternative<std::monostate>(value)) {
      specs.emplace_back(scalar(parameter.name));
    }
    accepted.emplace_back(value);
  }

  ExpandOptions named = options;
  named.name = options.name.empty() ? name : options.name;
  const auto call = [&](detail::Signature& signature) {
    Reader reader{signature, parameters, accepted};
    call_guarded([&] { body(reader); }, concat(", in the kernel ", name, " (", place, ')'));
  };
  try {
    return detail::run_expansion(named, specs, call, here);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw ExpansionError(concat(place, ": ", name, " threw an exception: ", error.what()));
  } catch (...) {
    throw ExpansionError(concat(place, ": ", name, " threw something that is no std::exception"));
  }
}

}  // namespace cubist::loadable
