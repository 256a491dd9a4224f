module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

module cubist.kernels.memory;

import :operators;
import :views;

namespace cubist::memory {
namespace {

int unused_bits(DType integers) {
  return 64 - (integers == DType::boolean ? 1 : 8 * size_of(integers));
}

void check_positions(const TensorView& x, const TensorView& out, i64 length) {
  const bool is_narrow = has_narrow_positions(length);
  if (out.dtype() != DType::i64 && (out.dtype() != DType::i32 || !is_narrow)) {
    reject("positions in ", x.describe(), " need an out of ", is_narrow ? "i32 or i64" : "i64",
           ", but out is ", out.describe());
  }
}

/// For an `out` of integers or of bool.
void check_whole_results(Reduction reduction, const TensorView& x, const TensorView& out,
                         i64 length) {
  if (is_float(x.dtype()) || reduction == Reduction::mean) {
    reject(reduction == Reduction::mean ? "a mean" : "a result", " of ", x.describe(),
           " need not be a whole number that ", name_of(out.dtype()),
           " holds; pass a float out, and convert that if you mean to round it");
  }
  if (out.dtype() == DType::boolean && (x.dtype() != out.dtype() || reduction == Reduction::sum)) {
    reject("an out of bool holds only the min or the max of bools, but x is ", x.describe(),
           "; pass an out of i64");
  }
  if (reduction == Reduction::sum && size_of(out.dtype()) < 4 &&
      !always_holds(out.dtype(), x.dtype(), length)) {
    reject("a sum of ", length, " elements of ", x.describe(), " may not fit in ",
           name_of(out.dtype()), "; pass an out of i64");
  }
}

}  // namespace

std::string operator_name(Reduction reduction, const std::optional<Operator>& function) {
  constexpr std::array names{"sum", "mean", "min", "max", "argmin", "argmax"};
  return function ? "function" : names.at(static_cast<std::size_t>(reduction));
}

i64 bottom_of(DType integers) {
  return is_signed_integer(integers) ? std::numeric_limits<i64>::min() >> unused_bits(integers) : 0;
}

u64 top_of(DType integers) {
  return ~u64{0} >> (unused_bits(integers) + (is_signed_integer(integers) ? 1 : 0));
}

bool always_holds(DType out, DType elements, i64 count) {
  const auto terms = static_cast<u64>(std::max<i64>(count, 1));
  if (is_signed_integer(elements)) {  // the lowest is the furthest from zero
    return is_signed_integer(out) && terms <= (top_of(out) + 1) / (top_of(elements) + 1);
  }
  return terms <= top_of(out) / top_of(elements);
}

bool has_narrow_positions(i64 length) {
  return length < std::numeric_limits<i32>::max();
}

library::ReduceSettings settings_of(const AnyOperator& op, int axis) {
  if (const auto* function = std::get_if<Operator>(&op)) {
    return {.axis = axis, .function = *function};
  }
  return {std::get<Reduction>(op), axis};
}

DType result_type(const library::ReduceSettings& settings, DType elements) {
  if (settings.function) {
    return settings.function->dtype();
  }
  if (gives_positions(settings.reduction)) {
    return DType::i64;
  }
  if (is_float(elements)) {
    return size_of(elements) == 1 ? DType::bf16 : elements;
  }
  if (settings.reduction == Reduction::sum) {
    return elements == DType::u64 ? elements : DType::i64;
  }
  return settings.reduction == Reduction::mean ? DType::f64 : elements;
}

void check_operator(const char* call, const library::ReduceSettings& settings, const TensorView& x,
                    const TensorView& out) {
  check_numbers(call, "x", x);
  check_numbers(call, "out", out);
  if (settings.function) {
    const DType type = settings.function->dtype();
    if (is_integer(type) && (is_float(x.dtype()) || !always_holds(type, x.dtype(), 1))) {
      reject("the operator works in ", name_of(type), ", which cannot hold every element of ",
             x.describe(), "; give it an identity of a type that can, or convert x first");
    }
  } else if (gives_positions(settings.reduction)) {
    check_positions(x, out, x.extent(settings.axis));
  } else if (!is_float(out.dtype())) {
    check_whole_results(settings.reduction, x, out, x.extent(settings.axis));
  }
}

library::ReduceProblem problem_of(const library::UnaryOperands<op::Views>& x,
                                  const TensorView& given,
                                  const library::ReduceSettings& settings) {
  const bool is_vector = given.rank() == 1;
  const bool is_last = axis_of(given, settings.axis) == given.rank() - 1;
  const bool is_outermost =
      is_vector || (x.x.extent(0) > 1 && x.x.stride(0) != 0 && x.x.stride(0) < x.x.stride(-1));
  const bool has_fixed_length = is_last && !is_outermost;
  const bool has_fixed_rows = is_vector || (!is_last && is_row_length(x.x.extent(-2), given));
  if (!settings.function) {
    return {op::forms_of(x), settings.reduction, {}, has_fixed_length, has_fixed_rows};
  }
  const Operator& function = *settings.function;
  const DType type = function.dtype();
  const auto with_identity = [&](std::span<const UntypedLine> two) {
    return UntypedLine::joined(std::array{function.combine(two[0], two[1]), function.identity()});
  };
  return {op::forms_of(x),
          Reduction::sum,
          {function, code_of({type, type}, type, with_identity)},
          has_fixed_length,
          has_fixed_rows};
}

}  // namespace cubist::memory
