// CUDA expressions. Every integer is held in an unsigned type, so that C++ wraps as the IR does,
// and every float narrower than f32 as its bits.
module;
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.cuda:code;

import cubist.ir;
import :text;

namespace cubist::cuda {

/// C++'s, tightest first.
enum class Precedence : u8 {
  primary,
  unary,
  product,
  sum,
  shift,
  comparison,
  bit_and,
  bit_xor,
  bit_or,
  logical_and,
  logical_or,
  conditional,
};

struct Code {
  std::string text;
  DType type = DType::u32;
  Precedence precedence = Precedence::primary;
  /// Set for a literal. A small one is written as a plain `int`: see `typed`.
  std::optional<u64> constant;
  /// It calls a helper, which compilers will not run speculatively.
  bool calls = false;
  /// If the text only casts a signed expression to unsigned, that expression.
  std::string signed_text;
  Precedence signed_precedence = Precedence::primary;
};

constexpr int bits_of(DType type) {
  return 8 * size_of(type);
}

constexpr u64 all_ones(DType type) {
  return ~u64{0} >> (64 - bits_of(type));
}

constexpr u64 largest(DType integer) {
  return is_signed_integer(integer) ? all_ones(integer) >> 1 : all_ones(integer);
}

/// Whether C++ has arithmetic on this floating-point type.
constexpr bool is_native_float(DType type) {
  return type == DType::f32 || type == DType::f64;
}

constexpr DType unsigned_of(DType type) {
  switch (size_of(type)) {
    case 1:
      return DType::u8;
    case 2:
      return DType::u16;
    case 4:
      return DType::u32;
    default:
      return DType::u64;
  }
}

/// The C++ type that holds a value.
std::string storage_of(DType type) {
  if (type == DType::boolean) {
    return "bool";
  }
  return std::string(name_of(is_integer(type) ? unsigned_of(type) : type));
}

Code identifier(std::string name, DType type) {
  return {.text = std::move(name), .type = type};
}

/// The shortest decimal that every compiler reads as `value`, if there is one.
template <class Float>
std::optional<std::string> decimal(Float value) {
  if (value != 0 && !std::isnormal(value)) {
    return std::nullopt;
  }
  std::array<char, 32> digits{};
  char* end = std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr;
  f64 through_double = 0;
  std::from_chars(digits.data(), end, through_double);
  if (static_cast<Float>(through_double) != value) {
    return std::nullopt;
  }
  const std::string text(digits.data(), end);
  const bool looks_whole = text.find_first_of(".e") == std::string::npos;
  return concat(text, looks_whole ? ".0" : "", sizeof(Float) == 4 ? "f" : "");
}

std::optional<std::string> decimal(DType type, u64 bits) {
  return type == DType::f32 ? decimal(from_bits<f32>(bits)) : decimal(from_bits<f64>(bits));
}

std::string_view suffix_of(DType type) {
  return size_of(type) == 8 ? "ull" : "u";
}

std::string integer_text(DType type, u64 bits) {
  constexpr u64 largest_decimal = 1'000'000;
  if (bits <= largest_decimal) {
    return concat(bits);
  }
  const u64 negated = (0 - bits) & all_ones(type);
  if (is_signed_integer(type) && negated <= largest_decimal) {
    return concat('-', negated, suffix_of(type));
  }
  return concat(hex(bits), suffix_of(type));
}

Code literal(DType type, u64 bits) {
  std::string text;
  if (type == DType::boolean) {
    text = bits != 0 ? "true" : "false";
  } else if (is_integer(type)) {
    text = integer_text(type, bits);
  } else if (is_native_float(type)) {
    text = decimal(type, bits)
               .value_or(concat("bit_cast<", name_of(type), ">(", hex(bits), suffix_of(type), ')'));
  } else {
    text = concat(name_of(type), '(', hex(bits), ')');
  }
  const Precedence precedence = text.starts_with('-') ? Precedence::unary : Precedence::primary;
  return {.text = std::move(text), .type = type, .precedence = precedence, .constant = bits};
}

Code call(std::string_view function, DType result, const std::vector<Code>& arguments) {
  std::vector<std::string_view> texts;
  texts.reserve(arguments.size());
  for (const Code& argument : arguments) {
    texts.emplace_back(argument.text);
  }
  return {.text = concat(function, '(', join(texts), ')'), .type = result, .calls = true};
}

Code cast(std::string_view type_name, DType result, const Code& value) {
  return {.text = concat(type_name, '(', value.text, ')'), .type = result, .calls = value.calls};
}

Code cast(DType result, const Code& value) {
  return cast(storage_of(result), result, value);
}

/// The value, for a place where nothing else would give a small literal its type.
Code typed(Code value) {
  if (value.constant && is_integer(value.type) && is_digit(value.text.back()) &&
      size_of(value.type) >= 4) {
    value.text += suffix_of(value.type);
  }
  value.constant.reset();
  return value;
}

/// The same bits as another type of the same size.
Code reinterpret(DType result, const Code& value) {
  if (is_native_float(result) || is_native_float(value.type)) {
    return cast(concat("bit_cast<", storage_of(result), '>'), result, typed(value));
  }
  Code same = typed(value);
  same.type = result;
  return same;
}

/// An integer in a C++ type of its own signedness.
Code with_sign(const Code& value) {
  if (!is_signed_integer(value.type)) {
    return value;
  }
  if (!value.signed_text.empty()) {
    return {.text = value.signed_text,
            .type = value.type,
            .precedence = value.signed_precedence,
            .calls = value.calls};
  }
  if (value.constant) {
    const i64 number = ir::to_integer(value.type, *value.constant);
    constexpr auto largest_int = static_cast<i64>(largest(DType::i32));
    if (number >= -largest_int && number <= largest_int) {
      return {.text = concat(number),
              .type = value.type,
              .precedence = number < 0 ? Precedence::unary : Precedence::primary};
    }
  }
  return cast(name_of(value.type), value.type, value);
}

/// The inverse of `with_sign`.
Code without_sign(const Code& value) {
  Code held = cast(value.type, value);
  held.signed_text = value.text;
  held.signed_precedence = value.precedence;
  return held;
}

std::string parenthesised(const Code& value, bool needed) {
  return needed ? concat('(', value.text, ')') : value.text;
}

Code unary(std::string_view symbol, const Code& value) {
  return {.text = concat(symbol, parenthesised(value, value.precedence != Precedence::primary)),
          .type = value.type,
          .precedence = Precedence::unary,
          .calls = value.calls};
}

/// Parentheses that C++ does not need, but that a reader does: `(a + b) << c`, `(a & b) | c`.
bool is_confusing(Precedence outer, Precedence inner) {
  const bool on_bits =
      outer == Precedence::shift || (outer >= Precedence::bit_and && outer <= Precedence::bit_or);
  return (on_bits && inner > Precedence::unary && inner != outer) ||
         (outer == Precedence::comparison && inner >= Precedence::shift) ||
         (outer == Precedence::logical_or && inner == Precedence::logical_and);
}

/// The result has the left operand's type, or is a comparison's boolean.
Code binary(const Code& left, std::string_view symbol, Precedence precedence, const Code& right) {
  const bool wrap_left = left.precedence > precedence || is_confusing(precedence, left.precedence);
  const bool wrap_right =
      right.precedence >= precedence || is_confusing(precedence, right.precedence);
  return {.text = concat(parenthesised(right.constant ? typed(left) : left, wrap_left), ' ', symbol,
                         ' ', parenthesised(right, wrap_right)),
          .type = precedence == Precedence::comparison ? DType::boolean : left.type,
          .precedence = precedence,
          .calls = left.calls || right.calls};
}

Code conditional(const Code& condition, const Code& if_true, const Code& if_false) {
  const auto part = [](const Code& value) {
    return parenthesised(value, value.precedence == Precedence::conditional);
  };
  return {.text = concat(part(condition), " ? ", part(if_false.constant ? typed(if_true) : if_true),
                         " : ", part(if_false)),
          .type = if_true.type,
          .precedence = Precedence::conditional,
          .calls = condition.calls || if_true.calls || if_false.calls};
}

}  // namespace cubist::cuda
