module;
#include <algorithm>
#include <cmath>
#include <concepts>
#include <functional>
#include <memory>
#include <numbers>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

module cubist.bench.toolbox;

import cubist;

namespace cubist::bench {
namespace {

constexpr int threads = 256;

/// Calls `make` with a value of the C++ type that `dtype` names.
template <class Make>
Executable for_type(DType dtype, const Make& make) {
  switch (dtype) {
    case DType::bf16:
      return make(bf16{});
    case DType::f16:
      return make(f16{});
    case DType::f32:
      return make(f32{});
    case DType::e4m3:
      return make(e4m3{});
    default:
      throw InputError(detail::concat("the benchmark has no tensors of ", name_of(dtype)));
  }
}

/// SplitMix64's output function.
Value<u64> scramble(Value<u64> z) {
  z = (z ^ (z >> 30)) * u64{0xbf58476d1ce4e5b9};
  z = (z ^ (z >> 27)) * u64{0x94d049bb133111eb};
  return z ^ (z >> 31);
}

/// Box and Muller's transform, on 48 bits of a hash of the seed and the position.
template <class T>
void fill_normal(Scope& s, Value<u64> seed, Out<T, 2> x) {
  s.grid({ceil_div(x.extent(1), threads), x.extent(0)}, threads);
  const auto i = (cast<i64>(s.block_index(0)) * threads) + cast<i64>(s.thread_index());
  const auto bits = scramble(scramble(seed) + (cast<u64>(i) * u64{0x9e3779b97f4a7c15}));
  const auto radius = sqrt(-2.0F * log((cast<f32>(bits >> 40) + 1.0F) * 0x1p-24F));
  const auto angle = cast<f32>(bits & 0xffffff) * (0x1p-23F * std::numbers::pi_v<f32>);
  x.store_if({s.block_index(1), i}, cast<T>(radius * cos(angle)));
}

/// Each thread sums a patch of 8 x 4. The warps of a block share their columns.
template <class T>
void multiply_exactly(Scope& s, In<T, 3> a, In<T, 3> weight, Out<f64, 3> out) {
  constexpr int rows = 8;
  constexpr int columns = 4;
  constexpr int block_rows = rows * threads / warp_size;
  constexpr int block_columns = columns * warp_size;
  s.grid(
      {ceil_div(out.extent(2), block_columns), ceil_div(out.extent(1), block_rows), out.extent(0)},
      threads);
  const auto batch = s.block_index(2);
  const auto row = (s.block_index(1) * block_rows) + (s.warp() * rows);
  const auto column = (s.block_index(0) * block_columns) + s.lane();
  // Past an edge it reads the last row again, for sums that are not stored.
  const auto widened = [&](const In<T, 3>& x, const Value<i32>& index, const Value<i32>& k) {
    return cast<f64>(cast<f32>(x(batch, min(index, Value<i32>{x.extent(1) - 1}), k)));
  };

  std::vector<Var<Line<f64, columns>>> sums;
  sums.reserve(rows);
  for (int i = 0; i < rows; ++i) {
    sums.emplace_back(Line<f64, columns>{0.0});
  }
  for (const auto k : s.range(a.extent(2))) {
    const auto right = Line<f64, columns>::generate(
        [&](int j) { return widened(weight, column + (j * warp_size), k); });
    for (int i = 0; i < rows; ++i) {
      sums[i] += right * widened(a, row + i, k);
    }
  }
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; ++j) {
      out.store_if({batch, row + i, column + (j * warp_size)}, sums[i].read()[j]);
    }
  }
}

template <class X, class T>
void rectify(Scope& s, InOut<X, 3> x, In<T, 3> addend, f32 factor) {
  using Sum = std::conditional_t<std::same_as<X, f64>, f64, f32>;
  constexpr int width = 8;
  s.require(x.extent(2) % width == 0, "the separate pass needs N in eights, but N is {}",
            x.extent(2));
  s.grid({ceil_div(x.extent(2), width * threads), x.extent(1), x.extent(0)}, threads);
  const auto column = ((s.block_index(0) * threads) + s.thread_index()) * width;
  s.if_(column < x.extent(2), [&] {
    const Coordinates<3> at{s.block_index(2), s.block_index(1), column};
    const auto added = cast<Sum>(cast<f32>(addend.template load<width>(at))) * factor;
    x.store(at, cast<X>(max(cast<Sum>(x.template load<width>(at)) + added, 0.0F)));
  });
}

/// Each thread writes its sums of squared errors and squared results, and its largest error.
template <class T>
void compare(Scope& s, In<T> found, In<f64> exact, Out<f64, 2> partials) {
  s.grid(partials.extent(0) / threads, threads);
  Var<f64> errors{0.0};
  Var<f64> results{0.0};
  Var<f64> worst{0.0};
  for (const auto i : s.range<i64>(s.global_index<i64>(), exact.extent(0), partials.extent(0))) {
    const auto error = cast<f64>(cast<f32>(found(i))) - exact(i);
    errors += error * error;
    results += exact(i) * exact(i);
    worst = Var<f64>{max(worst, abs(error))};
  }
  partials(s.global_index(), 0) = errors;
  partials(s.global_index(), 1) = results;
  partials(s.global_index(), 2) = worst;
}

Accuracy sum_up(const std::vector<f64>& partials) {
  f64 errors = 0;
  f64 results = 0;
  f64 worst = 0;
  for (std::size_t i = 0; i < partials.size(); i += 3) {
    errors += partials[i];
    results += partials[i + 1];
    worst = std::max(worst, partials[i + 2]);
  }
  return {errors == 0 ? 0 : std::sqrt(errors / results), std::isnan(errors) ? errors : worst};
}

}  // namespace

Tensor allocate_sets(const Rig& rig, DType dtype, int sets, i64 count) {
  constexpr i64 alignment = 1024;
  return rig.device.allocate(dtype, {sets, ceil_div(count, alignment) * alignment});
}

TensorView one_set(const TensorView& sets, int set, const Extents& extents) {
  const i64 count = TensorView(nullptr, sets.dtype(), extents).size();
  return sets.select(0, set).slice(0, 0, count).reshaped(extents);
}

Tensor normal_sets(const Rig& rig, DType dtype, int sets, i64 count, u64 seed) {
  const Executable fill =
      for_type(dtype, [&]<class T>(T) { return compile(rig.device, fill_normal<T>); });
  Tensor x = allocate_sets(rig, dtype, sets, count);
  fill.launch({.stream = rig.stream}, seed, x);
  rig.device.synchronize(rig.stream);
  return x;
}

Tensor exact_product(const Rig& rig, const TensorView& a, const TensorView& weight) {
  Tensor out = rig.device.allocate(DType::f64, {a.extent(0), a.extent(1), weight.extent(1)});
  const Executable multiply = for_type(a.dtype(), [&]<class T>(T) {
    return compile(rig.device, multiply_exactly<T>, any_tensor(), any_tensor(),
                   shape(dynamic, dynamic, dynamic));
  });
  multiply.launch({.stream = rig.stream}, a, weight, out);
  rig.device.synchronize(rig.stream);
  return out;
}

std::function<void(const TensorView&, const TensorView&)> add_and_rectify(const Rig& rig,
                                                                          const TensorView& x,
                                                                          const TensorView& addend,
                                                                          f32 factor) {
  const Executable pass = for_type(addend.dtype(), [&]<class T>(T) {
    return x.dtype() == DType::f64 ? compile(rig.device, rectify<f64, T>, x, addend, factor)
                                   : compile(rig.device, rectify<T, T>, x, addend, factor);
  });
  return [&rig, pass](const TensorView& target, const TensorView& added) {
    pass.launch({.stream = rig.stream}, target, added);
  };
}

std::function<Accuracy(const TensorView&)> judge_against(const Rig& rig, DType dtype,
                                                         Tensor exact) {
  const Executable kernel =
      dtype == DType::i32
          ? compile(rig.device, compare<i32>)
          : for_type(dtype, [&]<class T>(T) { return compile(rig.device, compare<T>); });
  const i64 workers = i64{4} * threads * rig.device.target().sm_count;
  const auto partials = std::make_shared<Tensor>(rig.device.allocate(DType::f64, {workers, 3}));
  const auto standard = std::make_shared<Tensor>(std::move(exact));
  return [&rig, kernel, partials, standard](const TensorView& output) {
    const Extents flat{standard->size()};
    kernel.launch({.stream = rig.stream}, output.reshaped(flat), standard->reshaped(flat),
                  *partials);
    return sum_up(rig.device.download<f64>(*partials, rig.stream));
  };
}

}  // namespace cubist::bench
