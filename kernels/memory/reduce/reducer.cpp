module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

module cubist.kernels.memory;

import :operators;
import :partials;
import :reducer;
import :row_tiling;

namespace cubist::memory {
namespace {

Reducer plain(const Operator& op) {
  const auto combine = [op](const Partial& a, const Partial& b) {
    return Partial{{UntypedTile::zip(
        std::array{a.parts[0], b.parts[0]},
        [&](std::span<const UntypedLine> two) { return op.combine(two[0], two[1]); })}};
  };
  return {.value_type = op.dtype(),
          .identity_parts = [op] { return std::vector{op.identity()}; },
          .combine = combine,
          .result = [](const Partial& total) { return total.parts[0]; }};
}

/// Keeps the position of the least or the greatest value, and of equal ones the first. Positions
/// are unsigned, so that those of padding come last.
template <class T, class Position>
Reducer with_position(const Operator& extreme, bool least) {
  using Values = RegisterTile<T>;
  using Positions = RegisterTile<Position>;
  constexpr Position nowhere = std::numeric_limits<Position>::max();
  const auto precedes = [least](const Values& a, const Values& b) {
    return (!(least ? a >= b : a <= b)) & (!is_nan(b));
  };
  Reducer reducer = plain(extreme);
  reducer.identity_parts = [=] {
    return std::vector<UntypedLine>{extreme.identity(), Value{nowhere}};
  };
  reducer.result = [](const Partial& total) { return total.parts[1]; };
  reducer.enter = [](const UntypedTile& values, const RowWindow& window) {
    return Partial{{values, cast<Position>(window.column_index<std::make_signed_t<Position>>())}};
  };
  // Finding the best value, and then its first place, takes half the comparisons.
  const auto best_of = [=, better = reducer.combine](std::span<const Partial> all) {
    const Values best = by_pairs(all, better).template get<T>(0);
    std::vector<Positions> places;
    for (const Partial& each : all) {
      places.push_back(select(precedes(best, each.get<T>(0)), nowhere, each.get<Position>(1)));
    }
    const auto first = [](const Positions& a, const Positions& b) { return min(a, b); };
    return Partial{{best, by_pairs<Positions>(places, first)}};
  };
  reducer.combine_many = [=](std::span<const Partial> all) {
    constexpr std::size_t group = 16;  // whose values are all in registers at once
    std::vector<Partial> bests;
    for (std::size_t first = 0; first < all.size(); first += group) {
      bests.push_back(best_of(all.subspan(first, std::min(group, all.size() - first))));
    }
    return best_of(bests);
  };
  reducer.combine = [=](const Partial& a, const Partial& b) {
    const auto ties_first =
        (!precedes(a.get<T>(0), b.get<T>(0))) & (b.get<Position>(1) < a.get<Position>(1));
    return Partial{select(precedes(b.get<T>(0), a.get<T>(0)) | ties_first, b, a)};
  };
  return reducer;
}

/// The least and the greatest of `elements`, as the `T` that they accumulate in.
template <class T>
std::pair<T, T> limits_of(DType elements) {
  using Limits = std::numeric_limits<T>;
  if constexpr (Limits::has_infinity) {
    return {-Limits::infinity(), Limits::infinity()};
  } else {
    return {static_cast<T>(bottom_of(elements)), static_cast<T>(top_of(elements))};
  }
}

template <class T>
Reducer sum_in() {
  Reducer reducer = plain({T{0}, [](const Value<T>& a, const Value<T>& b) { return a + b; }});
  reducer.padding = 0;
  return reducer;
}

/// If the sum can overflow, a second one of far smaller terms stands in for it when it does.
template <class T>
Reducer mean_in(const Size& length, bool can_overflow) {
  constexpr T shrink = 0x1p-64;
  Reducer reducer = sum_in<T>();
  reducer.result = [=](const Partial& sums) -> UntypedTile {
    const Value<T> count = length;
    const RegisterTile<T> mean = sums.get<T>(0) / count;
    return can_overflow ? select(abs(mean) < infinity, mean, sums.get<T>(1) / (count * shrink))
                        : mean;
  };
  if (can_overflow) {
    reducer.identity_parts = [] { return std::vector<UntypedLine>(2, Value<T>{0}); };
    reducer.combine = [](const Partial& a, const Partial& b) {
      return Partial{{a.get<T>(0) + b.get<T>(0), a.get<T>(1) + b.get<T>(1)}};
    };
    reducer.enter = [=](const UntypedTile& values, const RowWindow& /*window*/) {
      return Partial{{values, values.as<T>() * shrink}};
    };
  }
  return reducer;
}

template <class T>
Reducer extreme_in(Reduction reduction, DType elements, i64 length) {
  using V = Value<T>;
  const bool least = reduction == Reduction::min || reduction == Reduction::argmin;
  const auto [bottom, top] = limits_of<T>(elements);
  const Operator extreme{least ? top : bottom,
                         [least](const V& a, const V& b) { return least ? min(a, b) : max(a, b); }};
  Reducer reducer = plain(extreme);
  if (gives_positions(reduction)) {
    reducer = has_narrow_positions(length) ? with_position<T, u32>(extreme, least)
                                           : with_position<T, u64>(extreme, least);
  }
  if (is_float(elements) && !is_storage_only(elements)) {
    reducer.padding = static_cast<f64>(least ? top : bottom);
  }
  return reducer;
}

/// Whether the integer type `out` holds `x`, which is an integer.
RegisterTile<bool> holds(DType out, const UntypedTile& x) {
  if (x.dtype() == DType::u64) {
    return x.as<u64>() <= top_of(out);
  }
  const RegisterTile<i64> value = x.as<i64>();
  const auto [bottom, top] = limits_of<i64>(out);
  return out == DType::u64 ? value >= 0 : (value >= bottom) & (value <= top);
}

/// A sum of integers in 128 bits: the low half, and then the high.
Reducer long_sum(DType elements, DType out) {
  using Half = RegisterTile<u64>;
  const auto sign_of = [](const Half& x) { return cast<u64>(cast<i64>(x) >> 63); };
  Reducer reducer{.value_type = is_signed_integer(elements) ? DType::i64 : DType::u64,
                  .padding = 0};
  reducer.identity_parts = [] { return std::vector<UntypedLine>(2, Value<u64>{0}); };
  reducer.enter = [=](const UntypedTile& values, const RowWindow& /*window*/) {
    const Half low = values.as<u64>();
    return Partial{{low, is_signed_integer(elements) ? sign_of(low)
                                                     : Half::filled(low.rows(), low.columns(), 0)}};
  };
  reducer.combine = [](const Partial& a, const Partial& b) {
    const Half low = a.get<u64>(0) + b.get<u64>(0);
    return Partial{{low, a.get<u64>(1) + b.get<u64>(1) + cast<u64>(low < a.get<u64>(0))}};
  };
  reducer.result = [=](const Partial& sum) -> UntypedTile {
    const Half low = sum.get<u64>(0);
    if (is_integer(out)) {
      return low;
    }
    return select(sum.get<u64>(1) == sign_of(low), cast<f64>(cast<i64>(low)),
                  fma(cast<f64>(sum.get<i64>(1)), 0x1p64, cast<f64>(low)));
  };
  if (is_integer(out)) {
    reducer.fits = [=](const Partial& sum) {
      const Half low = sum.get<u64>(0);
      const Half high = sum.get<u64>(1);
      return is_signed_integer(out) ? (high == sign_of(low)) & holds(out, cast<i64>(low))
                                    : (high == 0) & holds(out, low);
    };
  }
  return reducer;
}

Reducer of_integers(Reduction reduction, DType elements, DType out, i64 length) {
  const bool adds = reduction == Reduction::sum;
  if (adds && !always_holds(DType::i64, elements, length)) {
    return long_sum(elements, out);
  }
  Reducer reducer = sum_in<i64>();
  if (!adds) {
    reducer = elements == DType::u64 ? extreme_in<u64>(reduction, elements, length)
                                     : extreme_in<i64>(reduction, elements, length);
  }
  if (is_integer(out) && !gives_positions(reduction) &&
      !always_holds(out, elements, adds ? length : 1)) {
    reducer.fits = [out](const Partial& total) { return holds(out, total.parts[0]); };
  }
  return reducer;
}

/// Floats accumulate in f32, unless the elements or the results are f64.
Reducer built_in(Reduction reduction, DType elements, DType out, const Size& count) {
  const i64 length = count.known().value_or(narrow_extent);
  const bool is_narrow = is_float(elements) && elements != DType::f64 && out != DType::f64;
  if (reduction == Reduction::mean) {
    return is_narrow ? mean_in<f32>(count, elements == DType::f32 || elements == DType::bf16)
                     : mean_in<f64>(count, elements == DType::f64);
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

/// A user's operator, whose result an integer `out` must hold exactly.
Reducer guarded(const Operator& op, DType out) {
  const DType type = op.dtype();
  Reducer reducer = plain(op);
  reducer.commutes = false;
  if (is_integer(out) && is_float(type)) {
    reducer.fits = [=](const Partial& total) {
      const RegisterTile<f64> value = total.get<f64>(0);
      return (value == floor(value)) & (value >= static_cast<f64>(bottom_of(out))) &
             (value < static_cast<f64>(top_of(out)) + 1);
    };
  } else if (is_integer(out) && !always_holds(out, type, 1)) {
    reducer.fits = [=](const Partial& total) { return holds(out, total.parts[0]); };
  }
  return reducer;
}

}  // namespace

bool has_varying_length(const library::ReduceProblem& problem) {
  const i64 length = problem.x.view().extent(-1);
  return !problem.has_fixed_length && length > 1 && length < narrow_extent;
}

i64 typical_short_length(const library::ReduceProblem& problem, int tile) {
  const bool has_varying_rows = !problem.has_fixed_rows || problem.x.extents.size() > 2;
  return has_varying_rows ? power_of_two(problem.x.view().extent(-1), 2, tile) : tile;
}

Reducer Reducer::of(const library::ReduceProblem& problem, const Size& length) {
  require_indexable(Scope::current(), length, problem.x.view().extent(-1));
  return problem.user.function
             ? guarded(*problem.user.function, problem.out.dtype)
             : built_in(problem.reduction, problem.x.dtype, problem.out.dtype, length);
}

Partial Reducer::identity(int rows, int columns) const {
  Partial partial;
  for (const UntypedLine& part : identity_parts()) {
    partial.parts.push_back(UntypedTile::filled(rows, columns, part));
  }
  return partial;
}

Partial Reducer::load(const RowWindow& window, const UntypedTensor& x, bool masked) const {
  const UntypedTile values = window.load(x, padding.value_or(0)).converted(value_type);
  const Partial each = enter ? enter(values, window) : Partial{{values}};
  return masked || !padding ? select(window.has_column(), each, identity()) : each;
}

void Reducer::store(const RowWindow& window, const UntypedTensor& out,
                    const Partial& totals) const {
  if (fits) {
    (window.contains() & (!fits(totals))).for_each([&](const Value<bool>& overflows) {
      Scope::current().assert_(
          !overflows,
          is_float(value_type)
              ? "a result is not a whole number in the range of out's type; pass a float out"
              : "an integer result passes the range of out's type; pass an out of i64 or f64");
    });
  }
  window.store(out, result(totals));
}

}  // namespace cubist::memory
