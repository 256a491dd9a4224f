// Text for C and CUDA source. Whatever a user wrote passes through here, and so stays text.
module;
#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.cuda:text;

import cubist.ir;

namespace cubist::cuda {

using detail::concat;
using detail::join;

constexpr std::size_t line_width = 100;

constexpr bool is_digit(char c) {
  return c >= '0' && c <= '9';
}

constexpr bool is_alphanumeric(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

constexpr bool is_printable(char c) {
  return c >= ' ' && c <= '~';
}

std::string hex(u64 value) {
  std::array<char, 16> digits{};
  char* end = std::to_chars(digits.data(), digits.data() + digits.size(), value, 16).ptr;
  return "0x" + std::string(digits.data(), end);
}

/// A string literal with exactly these bytes.
std::string string_literal(std::string_view text) {
  std::string literal = "\"";
  for (const char c : text) {
    const bool may_start_trigraph = c == '?' && literal.back() == '?';
    if (c == '"' || c == '\\' || may_start_trigraph) {
      literal += {'\\', c};
    } else if (c == '\n') {
      literal += "\\n";
    } else if (is_printable(c)) {
      literal += c;
    } else {
      const int byte = static_cast<unsigned char>(c);
      literal += concat('\\', byte / 64, byte / 8 % 8, byte % 8);
    }
  }
  return literal + '"';
}

/// Text that can neither end nor extend a comment of either kind.
std::string comment_text(std::string_view text) {
  std::string safe;
  char previous = ' ';
  for (const char c : text) {
    const bool delimits =
        (c == '/' && (previous == '*' || previous == '?')) || (c == '*' && previous == '/');
    safe += is_printable(c) && c != '\\' && !delimits ? c : '_';
    previous = c;
  }
  return safe;
}

/// The pieces of `text` between its separators: one more than there are separators.
std::vector<std::string_view> split(std::string_view text, std::string_view separator) {
  std::vector<std::string_view> pieces;
  for (auto at = text.find(separator); at != std::string_view::npos; at = text.find(separator)) {
    pieces.push_back(text.substr(0, at));
    text.remove_prefix(at + separator.size());
  }
  pieces.push_back(text);
  return pieces;
}

/// A piece of a printf format that prints `text`.
std::string format_text(std::string_view text) {
  const std::string without_nulls = join(split(text, std::string_view("\0", 1)), "\\0");
  return join(split(without_nulls, "%"), "%%");
}

struct Substitution {
  std::string name;
  std::string text;
};

using Substitutions = std::vector<Substitution>;

/// Replaces each `$name` of `pattern`. What it puts in is not looked at again.
std::string substitute(std::string_view pattern, const Substitutions& substitutions) {
  std::string text;
  for (auto at = pattern.find('$'); at != std::string_view::npos; at = pattern.find('$')) {
    text += pattern.substr(0, at);
    pattern.remove_prefix(at + 1);
    const std::string_view name(pattern.begin(),
                                std::ranges::find_if_not(pattern, is_alphanumeric));
    const auto found = std::ranges::find(substitutions, name, &Substitution::name);
    if (found == substitutions.end()) {
      throw InternalError(concat("nothing stands for $", name, " in the emitter's pattern"));
    }
    text += found->text;
    pattern.remove_prefix(name.size());
  }
  return text += pattern;
}

/// An indented line of code, broken after commas outside string literals where it is too long.
std::string wrapped(std::string_view code, std::size_t indent, std::size_t hanging = 4) {
  std::string text(indent, ' ');
  std::size_t line_start = 0;
  std::size_t last_gap = 0;
  bool in_literal = false;
  bool escaped = false;
  for (const char c : code) {
    if (c == ' ' && !in_literal && text.ends_with(',')) {
      last_gap = text.size();
    }
    in_literal = in_literal != (c == '"' && !escaped);
    escaped = c == '\\' && !escaped;
    text += c;
    if (text.size() - line_start > line_width && last_gap > line_start) {
      text.replace(last_gap, 1, '\n' + std::string(indent + hanging, ' '));
      line_start = last_gap + 1;
    }
  }
  return text;
}

/// Whether C, C++, their usual lower-case macros or our own type names have taken `word`.
bool is_reserved(std::string_view word) {
  static const std::vector<std::string_view> listed = split(
      "alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char8_t "
      "char16_t char32_t class co_await co_return co_yield compl complex concept const const_cast "
      "consteval constexpr constinit continue decltype default delete do double dynamic_cast else "
      "enum errno explicit export extern false float for friend goto i386 if import inline int "
      "linux long main module mutable namespace new noexcept noreturn not not_eq nullptr offsetof "
      "operator or or_eq printf private protected public register reinterpret_cast requires "
      "restrict return short signed sizeof static static_assert static_cast stderr stdin stdout "
      "struct switch template this thread_local throw true try typedef typeid typename typeof "
      "typeof_unqual union unix unsigned using virtual void volatile wchar_t while xor xor_eq "
      "size_t int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t bit_cast",
      " ");
  static const std::set<std::string_view> words(listed.begin(), listed.end());
  return words.contains(word) || parse_dtype(word).has_value();
}

/// The words of `hint` in lower case, which keeps clear of macros, joined by underscores.
std::string identifier_from(std::string_view hint) {
  constexpr std::size_t longest = 48;
  std::string name;
  for (const char c : hint.substr(0, longest)) {
    if (is_alphanumeric(c)) {
      name += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    } else if (!name.empty() && name.back() != '_') {
      name += '_';
    }
  }
  if (name.ends_with('_')) {
    name.pop_back();
  }
  return !name.empty() && is_digit(name.front()) ? "n" + name : name;
}

/// Hands out identifiers, each once.
class Names {
 public:
  explicit Names(std::set<std::string> taken = {}) : taken_(std::move(taken)) {}

  /// A name like `hint`; if that has no letters or digits, `fallback` and a number.
  std::string claim(std::string_view hint, std::string_view fallback = "v") {
    const std::string stem = identifier_from(hint);
    int& tries = tries_[stem.empty() ? concat(fallback, '#') : stem];
    while (true) {
      const int number = tries++;
      std::string name = stem;
      if (stem.empty()) {
        name = concat(fallback, number);
      } else if (number > 0) {
        name += concat('_', number + 1);
      }
      if (!is_reserved(name) && taken_.insert(name).second) {
        return name;
      }
    }
  }

  [[nodiscard]] const std::set<std::string>& taken() const { return taken_; }

 private:
  std::set<std::string> taken_;
  std::map<std::string, int> tries_;
};

}  // namespace cubist::cuda
