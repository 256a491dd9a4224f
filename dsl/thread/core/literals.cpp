// Host numbers take the type of the float beside them, unless their magnitude would be lost.
module;
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <string>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist::detail {
namespace {

DType element_of(DType type) {
  if (!is_pair(type)) {
    return type;
  }
  return type == DType::f16x2 ? DType::f16 : DType::bf16;
}

std::string shortest(f64 number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

}  // namespace

AnyValue AnyValue::real(DType type, f64 number) {
  const DType element = element_of(type);
  const f64 held = decode(element, encode(element, number));
  // An fp8 saturates where other floats become infinite.
  const f64 largest = decode(element, encode(element, std::numeric_limits<f64>::infinity()));
  const bool overflows = std::isinf(held) || std::abs(number) > largest;
  if (std::isfinite(number) && (overflows || (held == 0 && number != 0))) {
    refuse(shortest(number), " does not fit in ", name_of(element), ", where it would become ",
           shortest(held), "; cast the other operand to a wider type, or write ",
           overflows ? "infinity" : "0", " if that is meant");
  }
  return constant(type, encode(type, number));
}

}  // namespace cubist::detail
