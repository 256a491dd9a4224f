module;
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
Fold built_in_for(Reduction reduction, DType elements, i64 length) {
  using V = Value<T>;
  if (reduction == Reduction::sum || reduction == Reduction::mean) {
    Fold fold = plain({T{0}, [](const V& a, const V& b) { return a + b; }});
    if (reduction == Reduction::mean) {
      fold.result = [length](const State& state) {
        return state.as(dtype_of<T>).template value<T>() / static_cast<T>(length);
      };
    }
    return fold;
  }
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

/// Floats accumulate in f32 or f64, and integers in 64 bits.
Fold built_in(Reduction reduction, DType elements, i64 length) {
  if (is_float(elements) && elements != DType::f64) {
    return built_in_for<f32>(reduction, elements, length);
  }
  if (elements == DType::f64 || reduction == Reduction::mean) {
    return built_in_for<f64>(reduction, elements, length);
  }
  return elements == DType::u64 ? built_in_for<u64>(reduction, elements, length)
                                : built_in_for<i64>(reduction, elements, length);
}

}  // namespace

Fold Fold::of(const char* call, const AnyOperator& op, const TensorView& x, const TensorView& out,
              i64 length) {
  check_numbers(call, "x", x);
  check_numbers(call, "out", out);
  if (const auto* own = std::get_if<Operator>(&op)) {
    Fold fold = plain(*own);
    fold.settings = {-1, own->serial()};
    return fold;
  }
  const Reduction reduction = std::get<Reduction>(op);
  Fold fold = built_in(reduction, x.dtype(), length);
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
    std::vector parts{State::of(line.at(element).converted(value_type))};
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

UntypedLine Fold::results(std::span<const State> states) const {
  std::vector<UntypedLine> elements;
  for (const State& state : states) {
    elements.push_back(result(state));
  }
  return UntypedLine::joined(elements);
}

}  // namespace cubist::memory
