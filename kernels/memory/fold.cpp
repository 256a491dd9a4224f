module;
#include <algorithm>
#include <concepts>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

module cubist.kernels.memory;

import :crew;
import :fold;
import :strip;
import :views;

namespace cubist::memory {
namespace {

Fold plain(const Operator& op) {
  const DType type = op.dtype();
  return {.value_type = type,
          .identity = [op] { return State::of(op.identity()); },
          .combine = [op, type](
                         const State& a,
                         const State& b) { return State::of(op.combine(a.as(type), b.as(type))); },
          .result = [type](const State& state) { return state.as(type); }};
}

/// Keeps the position of the value that precedes all others, or of the first that none precedes.
template <class Position>
Fold with_position(const Operator& extreme, const Precedes& precedes) {
  const DType type = extreme.dtype();
  const int value_words = size_of(type) / 4;
  const auto value = [=](const State& state) {
    return State{{state.words.begin(), state.words.begin() + value_words}}.as(type);
  };
  const auto position = [=](const State& state) {
    const State words{{state.words.begin() + value_words, state.words.end()}};
    return words.as(dtype_of<Position>).template value<Position>();
  };
  const auto identity = [extreme] {
    const Value<Position> nowhere = std::numeric_limits<Position>::max();
    return State::joined(std::vector{State::of(extreme.identity()), State::of(nowhere)});
  };
  const auto combine = [=](const State& a, const State& b) {
    const Value<bool> ties_first = (!precedes(value(a), value(b))) & (position(b) < position(a));
    return select(precedes(value(b), value(a)) | ties_first, b, a);
  };
  return {type, dtype_of<Position>, identity, combine, position, precedes, plain(extreme).combine};
}

/// The least and the greatest of `elements`, as the `T` that they accumulate in.
template <class T>
std::pair<T, T> limits_of(DType elements) {
  using Limits = std::numeric_limits<T>;
  if constexpr (Limits::has_infinity) {
    return {-Limits::infinity(), Limits::infinity()};
  } else {
    const int unused_bits = 64 - (elements == DType::boolean ? 1 : 8 * size_of(elements));
    if (is_signed_integer(elements)) {
      return {Limits::min() >> unused_bits, Limits::max() >> unused_bits};
    }
    return {0, static_cast<T>(~u64{0} >> unused_bits)};
  }
}

template <class T>
Fold sum_in() {
  return plain({T{0}, [](const Value<T>& a, const Value<T>& b) { return a + b; }});
}

/// If the sum can overflow, a second one of far smaller terms stands in for it when it does.
template <class T>
Fold mean_in(i64 length, bool can_overflow) {
  constexpr T shrink = 0x1p-64;
  const Fold sum = sum_in<T>();
  Fold fold = sum;
  fold.result = [=](const State& state) {
    const std::vector<Value<T>> sums = state.as(dtype_of<T>).template values<T>();
    const Value<T> mean = sums[0] / static_cast<T>(length);
    return can_overflow
               ? select(abs(mean) < infinity, mean, sums[1] / (static_cast<T>(length) * shrink))
               : mean;
  };
  if (can_overflow) {
    fold.identity = [sum] { return sum.identities(2); };
    fold.combine = side_by_side(sum.combine, 2);
    fold.enter = [=](const UntypedLine& element) {
      const Value<T> x = element.value<T>();
      return State::of(std::vector{x, x * shrink});
    };
  }
  return fold;
}

template <class T>
Fold extreme_in(Reduction reduction, DType elements, i64 length) {
  using V = Value<T>;
  const bool least = reduction == Reduction::min || reduction == Reduction::argmin;
  const auto [bottom, top] = limits_of<T>(elements);
  const Operator extreme{least ? top : bottom,
                         [least](const V& a, const V& b) { return least ? min(a, b) : max(a, b); }};
  if (reduction == Reduction::min || reduction == Reduction::max) {
    return plain(extreme);
  }
  const Precedes precedes = [least](const UntypedLine& first, const UntypedLine& second) {
    const V a = first.value<T>();
    const V b = second.value<T>();
    return (!(least ? a >= b : a <= b)) & (!is_nan(b));
  };
  return length < std::numeric_limits<i32>::max() ? with_position<i32>(extreme, precedes)
                                                  : with_position<i64>(extreme, precedes);
}

u64 top_of(DType integers) {
  return integers == DType::u64 ? ~u64{0} : static_cast<u64>(limits_of<i64>(integers).second);
}

/// Whether the integer type `out` holds `x`, which is an integer.
Value<bool> holds(DType out, const UntypedLine& x) {
  if (x.dtype() == DType::u64) {
    return x.value<u64>() <= top_of(out);
  }
  const Value<i64> value = x.value<i64>();
  return (value >= limits_of<i64>(out).first) &
         (out == DType::u64 ? Value<bool>{true} : value <= limits_of<i64>(out).second);
}

/// Whether `out` holds the sum of any `count` of those integers.
bool always_holds(DType out, DType elements, i64 count) {
  const auto terms = static_cast<u64>(std::max<i64>(count, 1));
  if (is_signed_integer(elements)) {  // the lowest is the furthest from zero
    return is_signed_integer(out) && terms <= (top_of(out) + 1) / (top_of(elements) + 1);
  }
  return terms <= top_of(out) / top_of(elements);
}

/// A sum of integers in 128 bits: the low half, and then the high.
Fold long_sum(DType elements, DType out) {
  using Halves = std::vector<Value<u64>>;
  const auto halves = [](const State& state) { return state.as(DType::u64).values<u64>(); };
  const auto sign_of = [](const Value<u64>& x) { return cast<u64>(cast<i64>(x) >> 63); };
  Fold fold{.value_type = is_signed_integer(elements) ? DType::i64 : DType::u64};
  fold.identity = [] { return State::of(Halves{0, 0}); };
  fold.enter = [=](const UntypedLine& element) {
    const Value<u64> low = element.value<u64>();
    return State::of(Halves{low, is_signed_integer(elements) ? sign_of(low) : Value<u64>{0}});
  };
  fold.combine = [=](const State& first, const State& second) {
    const Halves a = halves(first);
    const Halves b = halves(second);
    const Value<u64> low = a[0] + b[0];
    return State::of(Halves{low, a[1] + b[1] + cast<u64>(low < a[0])});
  };
  fold.result = [=](const State& state) -> UntypedLine {
    const Halves sum = halves(state);
    if (is_integer(out)) {
      return sum[0];
    }
    return select(sum[1] == sign_of(sum[0]), cast<f64>(cast<i64>(sum[0])),
                  fma(cast<f64>(cast<i64>(sum[1])), 0x1p64, cast<f64>(sum[0])));
  };
  if (is_integer(out)) {
    fold.fits = [=](const State& state) {
      const Halves sum = halves(state);
      return is_signed_integer(out) ? (sum[1] == sign_of(sum[0])) & holds(out, cast<i64>(sum[0]))
                                    : (sum[1] == 0) & holds(out, sum[0]);
    };
  }
  return fold;
}

Fold of_integers(Reduction reduction, DType elements, DType out, i64 length) {
  const bool adds = reduction == Reduction::sum;
  if (adds && !always_holds(DType::i64, elements, length)) {
    return long_sum(elements, out);
  }
  Fold fold = sum_in<i64>();
  if (!adds) {
    fold = elements == DType::u64 ? extreme_in<u64>(reduction, elements, length)
                                  : extreme_in<i64>(reduction, elements, length);
  }
  if (is_integer(out) && !fold.position_type && !always_holds(out, elements, adds ? length : 1)) {
    fold.fits = [out, type = fold.value_type](const State& state) {
      return holds(out, state.as(type));
    };
  }
  return fold;
}

/// Floats accumulate in f32, unless the elements or the results are f64.
Fold built_in(Reduction reduction, DType elements, DType out, i64 length) {
  const bool is_narrow = is_float(elements) && elements != DType::f64 && out != DType::f64;
  if (reduction == Reduction::mean) {
    return is_narrow ? mean_in<f32>(length, elements == DType::f32 || elements == DType::bf16)
                     : mean_in<f64>(length, elements == DType::f64);
  }
  if (!is_float(elements)) {
    return of_integers(reduction, elements, out, length);
  }
  if (reduction == Reduction::sum) {
    return is_narrow ? sum_in<f32>() : sum_in<f64>();
  }
  return is_narrow ? extreme_in<f32>(reduction, elements, length)
                   : extreme_in<f64>(reduction, elements, length);
}

void check_out_type(Reduction reduction, const TensorView& x, const TensorView& out) {
  if (is_float(out.dtype()) || reduction == Reduction::argmin || reduction == Reduction::argmax) {
    return;
  }
  if (is_float(x.dtype()) || reduction == Reduction::mean) {
    reject(reduction == Reduction::mean ? "a mean" : "a result", " of ", x.describe(),
           " need not be a whole number that ", name_of(out.dtype()),
           " holds; pass a float out, and convert that if you mean to round it");
  }
  if (out.dtype() == DType::boolean && (x.dtype() != out.dtype() || reduction == Reduction::sum)) {
    reject("an out of bool holds only the min or the max of bools, but x is ", x.describe(),
           "; pass an out of i64");
  }
}

/// A user's operator, whose result an integer `out` must hold exactly.
Fold guarded(const Operator& op, const TensorView& x, DType out) {
  const DType type = op.dtype();
  if (is_integer(type) && (is_float(x.dtype()) || !always_holds(type, x.dtype(), 1))) {
    reject("the operator works in ", name_of(type), ", which cannot hold every element of ",
           x.describe(), "; give it an identity of a type that can, or convert x first");
  }
  Fold fold = plain(op);
  if (is_integer(out) && is_float(type)) {
    fold.fits = [=](const State& state) {
      const Value<f64> value = state.as(type).value<f64>();
      return (value == floor(value)) & (value >= static_cast<f64>(limits_of<i64>(out).first)) &
             (value < static_cast<f64>(top_of(out)) + 1);
    };
  } else if (is_integer(out) && !always_holds(out, type, 1)) {
    fold.fits = [=](const State& state) { return holds(out, state.as(type)); };
  }
  return fold;
}

}  // namespace

Fold Fold::of(const char* call, const AnyOperator& op, const TensorView& x, const TensorView& out,
              i64 length) {
  check_numbers(call, "x", x);
  check_numbers(call, "out", out);
  check_output(out);
  if (const auto* own = std::get_if<Operator>(&op)) {
    Fold fold = guarded(*own, x, out.dtype());
    fold.settings = {-1, own->serial()};
    fold.sample = [op = *own](const ExpandOptions& request, const MemoryTiling& /*tiling*/) {
      return sample_of(
          request, {op.dtype(), op.dtype()}, op.dtype(),
          [&](std::span<const UntypedLine> two) { return op.combine(two[0], two[1]); });
    };
    return fold;
  }
  const Reduction reduction = std::get<Reduction>(op);
  check_out_type(reduction, x, out);
  Fold fold = built_in(reduction, x.dtype(), out.dtype(), length);
  if (reduction == Reduction::sum && fold.fits && size_of(out.dtype()) < 4) {
    reject("a sum of ", length, " elements of ", x.describe(), " may not fit in ",
           name_of(out.dtype()), "; pass an out of i64");
  }
  fold.settings = {static_cast<i64>(reduction)};
  if (fold.position_type && out.dtype() != DType::i64 && out.dtype() != fold.position_type) {
    reject("positions in ", x.describe(), " need an out of ",
           fold.position_type == DType::i32 ? "i32 or i64" : "i64", ", but out is ",
           out.describe());
  }
  return fold;
}

std::vector<State> Fold::lift(const Strip& strip, const Value<i64>& vector,
                              const UntypedLine& line) const {
  std::vector<State> states;
  for (int element = 0; element < line.size(); ++element) {
    const UntypedLine value = line.at(element).converted(value_type);
    std::vector parts{enter ? enter(value) : State::of(value)};
    if (position_type) {
      parts.push_back(
          State::of(UntypedLine{strip.position(vector, element)}.converted(*position_type)));
    }
    states.push_back(select(strip.holds(vector, element), State::joined(parts), identity()));
  }
  return states;
}

State Fold::total(const Strip& strip, const Value<i64>& vector, const UntypedLine& line) const {
  const std::vector<State> states = lift(strip, vector, line);
  if (!position_type) {
    return combine_all(states, combine);
  }
  // Finding the best value, and then its first place, takes half the comparisons.
  std::vector<State> values;
  values.reserve(states.size());
  for (const State& state : states) {
    values.push_back({{state.words.begin(), state.words.begin() + size_of(value_type) / 4}});
  }
  const State best = combine_all(values, combine_values);
  Value<i32> first = -1;
  for (int element = line.size() - 1; element >= 0; --element) {
    const Value<bool> loses = precedes(best.as(value_type), line.at(element));
    first = select(strip.holds(vector, element) & (!loses), element, first);
  }
  const UntypedLine position{strip.position(vector) + cast<i64>(first)};
  return select(first >= 0,
                State::joined(std::vector{best, State::of(position.converted(*position_type))}),
                identity());
}

UntypedLine Fold::results(std::span<const State> states,
                          FunctionRef<Value<bool>(int)> stored) const {
  std::vector<UntypedLine> elements;
  Value<bool> overflows = false;
  for (int i = 0; i < std::ssize(states); ++i) {
    elements.push_back(result(states[i]));
    overflows = fits ? overflows | (stored(i) & (!fits(states[i]))) : overflows;
  }
  if (fits) {
    Scope::current().assert_(
        !overflows,
        is_float(value_type)
            ? "a result is not a whole number in the range of out's type; pass a float out"
            : "an integer result passes the range of out's type; pass an out of i64 or f64");
  }
  return UntypedLine::joined(elements);
}

}  // namespace cubist::memory
