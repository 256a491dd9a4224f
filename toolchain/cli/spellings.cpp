module;
#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <initializer_list>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

module cubist.command.spellings;

import cubist.base;

namespace cubist::cli {
namespace {

using detail::concat;

/// A name, and other words for it between spaces.
struct Synonyms {
  std::string_view name;
  std::string_view others;
};

constexpr std::array type_names{
    Synonyms{"f16", "float16 fp16 half"},
    Synonyms{"bf16", "bfloat16"},
    Synonyms{"f32", "float32 fp32 float single"},
    Synonyms{"f64", "float64 fp64 double"},
    Synonyms{"tf32", "tfloat32 tensorfloat32"},
    Synonyms{"e4m3", "e4m3fn float8e4m3fn float8e4m3 fp8e4m3fn fp8e4m3 f8e4m3fn f8e4m3"},
    Synonyms{"e5m2", "float8e5m2 fp8e5m2 f8e5m2"},
    Synonyms{"i8", "int8 s8"},
    Synonyms{"i16", "int16 s16 short"},
    Synonyms{"i32", "int32 s32 int"},
    Synonyms{"i64", "int64 s64 long"},
    Synonyms{"u8", "uint8"},
    Synonyms{"u16", "uint16"},
    Synonyms{"u32", "uint32"},
    Synonyms{"u64", "uint64"},
    Synonyms{"bool", "boolean"},
};

/// Also those that are no target, so that the refusal can say what they are.
constexpr std::array capabilities{
    Synonyms{"70", "volta v100"},
    Synonyms{"75", "turing t4"},
    Synonyms{"80", "a100 a800 a30"},
    Synonyms{"86", "a10 a10g a40 a4000 a5000 a6000 3060 3070 3080 3090"},
    Synonyms{"89", "ada lovelace adalovelace l4 l20 l40 l40s 4060 4070 4080 4090"},
    Synonyms{"90", "hopper h100 h200 h800 h20 gh200"},
    Synonyms{"100", "b100 b200 gb200"},
    Synonyms{"120", "5060 5070 5080 5090"},
};

constexpr std::array choice_names{
    Synonyms{"linear", "none identity"},   Synonyms{"silu", "swish"},
    Synonyms{"gelu", "geluerf"},           Synonyms{"cuda", "cu gpu"},
    Synonyms{"sim", "simulator cpu host"},
};

[[noreturn]] void refuse(const std::string& text, const auto&... expected) {
  throw InputError(concat("expected ", expected..., ", not '", text, "'"));
}

[[noreturn]] void refuse_ambiguous(const std::string& text, std::string_view meanings) {
  throw InputError(concat("'", text, "' may mean ", meanings, "; say which"));
}

/// In lower case, without separators.
std::string folded(std::string_view text) {
  std::string word;
  for (const char letter : text) {
    if (std::string_view("_-. ").find(letter) == std::string_view::npos) {
      word += static_cast<char>(std::tolower(static_cast<u8>(letter)));
    }
  }
  return word;
}

std::string without_prefixes(std::string word, std::initializer_list<std::string_view> prefixes) {
  for (const std::string_view prefix : prefixes) {
    word.erase(0, word.starts_with(prefix) ? prefix.size() : 0);
  }
  return word;
}

std::string name_among(std::span<const Synonyms> table, const std::string& word) {
  for (const auto& [name, others] : table) {
    if (concat(" ", others, " ").find(concat(" ", word, " ")) != std::string::npos) {
      return std::string(name);
    }
  }
  return word;
}

std::string_view trimmed(std::string_view text, std::string_view edges = " \t\r\n") {
  text.remove_prefix(std::min(text.find_first_not_of(edges), text.size()));
  return text.substr(0, text.find_last_not_of(edges) + 1);
}

template <class Number>
std::optional<Number> number_in(std::string_view text, auto... base) {
  text.remove_prefix(text.starts_with('+') && !text.starts_with("+-") ? 1 : 0);
  Number number{};
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), number, base...);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional(number)
                                                                  : std::nullopt;
}

/// Whether `mark` stands before each group of three digits, as in "1,048,576".
bool is_grouped(std::string_view text, char mark) {
  if (text.size() < 5 || text.size() % 4 == 0 || text.starts_with('0')) {
    return false;
  }
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool is_digit = std::isdigit(static_cast<u8>(text[i])) != 0;
    if ((text.size() - i) % 4 == 0 ? text[i] != mark : !is_digit) {
      return false;
    }
  }
  return true;
}

std::optional<i64> whole_number_in(std::string text) {
  std::erase(text, is_grouped(text, ',') ? ',' : '_');
  if (const std::optional<i64> plain = number_in<i64>(text)) {
    return plain;
  }
  if (text.starts_with("0x") || text.starts_with("0X")) {
    return number_in<i64>(text.substr(2), 16);
  }
  if (text.starts_with("2^") || text.starts_with("2**")) {
    const int exponent = number_in<int>(text.substr(text[1] == '^' ? 2 : 3)).value_or(-1);
    return exponent >= 0 && exponent < 63 ? std::optional(i64{1} << exponent) : std::nullopt;
  }
  // A small m could be minutes or milliseconds.
  int doublings = 0;
  for (const auto& [suffix, power] :
       {std::pair{"k", 10}, {"K", 10}, {"Ki", 10}, {"M", 20}, {"Mi", 20}, {"G", 30}, {"Gi", 30}}) {
    if (doublings == 0 && text.ends_with(suffix)) {
      text.resize(text.size() - std::string_view(suffix).size());
      doublings = power;
    }
  }
  const std::optional<f64> real = number_in<f64>(text);
  const f64 value = std::ldexp(real.value_or(0), doublings);
  return real && std::abs(value) < 0x1p53 && value == std::floor(value)
             ? std::optional(static_cast<i64>(value))
             : std::nullopt;
}

}  // namespace

i64 parse_integer(const std::string& text, i64 least, i64 most) {
  const std::string digits(trimmed(text));
  if (is_grouped(digits, '.')) {
    throw InputError(concat("the point in '", text, "' may mark thousands or a fraction; write a ",
                            "whole number without it"));
  }
  const std::optional<i64> number = whole_number_in(digits);
  if (!number || *number < least || *number > most) {
    refuse(text, "a whole number from ", least, " to ", most);
  }
  return *number;
}

std::vector<i64> parse_integers(const std::string& text, i64 least, i64 most) {
  std::vector<i64> numbers;
  std::string_view rest = trimmed(text, " ()[]");
  while (true) {
    const std::size_t end = rest.find_first_of(",xX");
    const std::string item(trimmed(rest.substr(0, end)));
    if (!numbers.empty() && item.size() == 3 && item.starts_with('0')) {
      throw InputError(concat("a comma separates numbers here, so '", text,
                              "' is not one; write thousands without it"));
    }
    numbers.push_back(parse_integer(item, least, most));
    if (end == std::string_view::npos) {
      return numbers;
    }
    rest.remove_prefix(end + 1);
  }
}

f32 parse_real(const std::string& text) {
  std::string_view digits = trimmed(text);
  if (digits.find(',') != std::string_view::npos) {
    refuse(text, "a number with a decimal point and no comma");
  }
  digits.remove_suffix(digits.ends_with('f') ? 1 : 0);  // as in C
  const std::optional<f32> number = number_in<f32>(digits);
  if (!number || !std::isfinite(*number)) {
    refuse(text, "a finite number in the range of f32");
  }
  return *number;
}

bool is_exact_in_f32(const std::string& text) {
  std::string_view digits = trimmed(text);
  digits.remove_suffix(digits.ends_with('f') ? 1 : 0);
  return number_in<f64>(digits) == f64{parse_real(text)};
}

DType parse_element_type(const std::string& text) {
  const std::string word =
      without_prefixes(folded(text), {"torch", "numpy", "np", "jnp", "tl", "nv"});
  if (word == "fp8" || word == "float8" || word == "f8") {
    refuse_ambiguous(text, "e4m3 or e5m2");
  }
  if (word.ends_with("fnuz")) {
    throw InputError(concat("'", text, "' has another exponent bias than NVIDIA's e4m3 and e5m2"));
  }
  const std::optional<DType> dtype = parse_dtype(name_among(type_names, word));
  if (!dtype) {
    refuse(text, "a dtype, such as bf16, f16 or f32");
  }
  return *dtype;
}

Target parse_architecture(const std::string& text) {
  const std::string word =
      without_prefixes(folded(text), {"nvidia", "geforce", "rtx", "compute", "sm"});
  if (word == "ampere") {
    refuse_ambiguous(text, "sm_80 (A100) or sm_86 (A10, RTX 30)");
  }
  if (word == "blackwell") {
    refuse_ambiguous(text, "sm_100 (B200), which is no target, or sm_120 (RTX 50)");
  }
  std::string number = name_among(capabilities, word);
  if (number.ends_with('a') && number_in<int>(number.substr(0, number.size() - 1))) {
    number.pop_back();
  }
  if (!number_in<int>(number)) {
    return parse_target(text);  // whose refusal lists the targets
  }
  try {
    return parse_target(concat("sm_", number, "a"));
  } catch (const InputError&) {
    return parse_target("sm_" + number);
  }
}

std::string parse_choice(const std::string& text, const std::vector<std::string>& choices) {
  const auto meaning = [](const std::string& word) {
    return name_among(choice_names, folded(word));
  };
  auto found = std::ranges::find(choices, folded(text), folded);
  if (found == choices.end()) {
    found = std::ranges::find(choices, meaning(text), meaning);
  }
  if (found == choices.end()) {
    refuse(text, "one of ", detail::join(choices));
  }
  return *found;
}

DeviceChoice parse_device(const std::string& text) {
  const std::size_t colon = text.find(':');
  if (parse_choice(text.substr(0, colon), {"sim", "cuda"}) == "sim") {
    return colon == std::string::npos ? DeviceChoice{.is_simulator = true}
                                      : throw InputError("only a GPU has a number, as in cuda:1");
  }
  const std::string ordinal = colon == std::string::npos ? "0" : text.substr(colon + 1);
  return {.ordinal = static_cast<int>(parse_integer(ordinal, 0, std::numeric_limits<int>::max()))};
}

}  // namespace cubist::cli
