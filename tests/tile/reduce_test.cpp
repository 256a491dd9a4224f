#include <algorithm>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <string>
#include <tuple>
#include <vector>

import cubist.tile_cases;

using namespace cubist;
using testing::Matrix;
using testing::TileCase;

namespace {

using Tile = RegisterTile<f32>;

/// x -> scale * x + shift, in wrapping integers. Composing two is associative, and not commutative.
template <class Number>
struct Affine {
  Number scale;
  Number shift;

  static constexpr auto fields = field_list(&Affine::scale, &Affine::shift);

  static Affine then(const Affine& first, const Affine& second) {
    return {first.scale * second.scale, first.shift * second.scale + second.shift};
  }
};

/// The last byte of the shift that the maps of a row's elements from `first` to `last` compose to.
f64 composed(const Matrix& x, int row, int first, int last, u32 start = 0) {
  u32 shift = start;
  for (int j = first; j != last; j += first < last ? 1 : -1) {
    shift = shift * (2 * static_cast<u32>(x(row, j) + 20) + 1) + static_cast<u32>(j % 7);
  }
  return shift & 255U;
}

std::vector<int> order_of(const Matrix& x, int row, bool descending) {
  std::vector<int> order(x.columns);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int j) { return descending ? -x(row, j) : x(row, j); });
  return order;
}

}  // namespace

TEST_CASE("reductions along each axis, and over the team, leave padding out") {
  TileCase c{GENERATE(range(0, testing::case_count(120)))};
  INFO(c.describe());
  const auto reduce = [](const Tile& x) {
    const auto widen = [](const auto& a, const auto& b) {
      return std::tuple{min(std::get<0>(a), std::get<0>(b)), std::get<1>(a) + std::get<1>(b)};
    };
    const auto [lowest, count] = column_reduce(std::tuple{x + 30, cast<i64>(x) * 0 + 1}, widen);
    return x * 0 + row_sum(x + 1) + 3 * row_max(x - 30) + lowest + cast<f32>(count) +
           team_reduce(x + 1, std::plus{}) + team_min(x + 30);
  };
  const f64 total = std::accumulate(c.x.values.begin(), c.x.values.end(), 1.0 * c.rows * c.columns);
  const f64 least = std::ranges::min(c.x.values);
  const Matrix turned = c.x.transposed();
  const auto expected = [&](int i, int j) {
    const auto row = c.x.values.begin() + i64{i} * c.columns;
    const auto column = turned.values.begin() + i64{j} * c.rows;
    return std::accumulate(row, row + c.columns, 1.0 * c.columns) +
           3 * (*std::max_element(row, row + c.columns) - 30) +
           *std::min_element(column, column + c.rows) + 30 + c.rows + total + least + 30;
  };
  CHECK((c.result_of(reduce, c.rows, c.columns).values ==
         Matrix::of(c.rows, c.columns, expected).values));
}

TEST_CASE("scans keep the order of their operands, in both directions and along both axes") {
  TileCase c{GENERATE(range(0, testing::case_count(160)))};
  const bool down = c.pick(2) == 0;
  const bool reverse = c.pick(2) == 0;
  const bool exclusive = c.pick(2) == 0;
  CAPTURE(c.describe(), down, reverse, exclusive);
  const auto scan = [&](const Tile& x) {
    using Maps = Affine<RegisterTile<u32>>;
    const Maps maps{cast<u32>(x + 20) * 2 + 1,
                    cast<u32>(down ? x.row_index() : x.column_index()) % 7};
    const Maps start{RegisterTile<u32>::filled(1, 1, 1), RegisterTile<u32>::filled(1, 1, 9)};
    const auto in_rows = [&] {
      return exclusive ? row_exclusive_scan(maps, start, Maps::then, {reverse})
                       : row_scan(maps, Maps::then, {reverse});
    };
    const auto in_columns = [&] {
      return exclusive ? column_exclusive_scan(maps, start, Maps::then, {reverse})
                       : column_scan(maps, Maps::then, {reverse});
    };
    return cast<f32>((down ? in_columns() : in_rows()).shift & 255) +
           256 * (down ? column_cumsum(x, {reverse}) : row_cumsum(x, {reverse}));
  };
  const Matrix x = down ? c.x.transposed() : c.x;
  const auto expected = [&](int i, int j) {
    const int step = reverse ? -1 : 1;
    const auto row = x.values.begin() + i64{i} * x.columns;
    return composed(x, i, reverse ? x.columns - 1 : 0, exclusive ? j : j + step,
                    exclusive ? 9 : 0) +
           256 * std::accumulate(reverse ? row + j : row, reverse ? row + x.columns : row + j + 1,
                                 0.0);
  };
  const Matrix wanted = Matrix::of(x.rows, x.columns, expected);
  CHECK((c.result_of(scan, c.rows, c.columns).values ==
         (down ? wanted.transposed() : wanted).values));
}

TEST_CASE("teams reduce and scan their threads' values apart, again and again") {
  const int warps = GENERATE(1, 3, 4, 12);
  const Device device = testing::test_device();
  const int threads = warps * warp_size;
  const Tensor y = testing::zeros_on(device, DType::u32, {6, threads});
  const auto kernel = [&](Scope& s, Out<u32, 2> out) {
    s.grid(1);
    const auto work = [&](const Value<i32>& team) {
      using Map = Affine<Value<u32>>;
      const Value<i32> thread = current_team().thread;
      for (const auto step : s.range(3)) {
        const Value<u32> own = cast<u32>(thread + step + 3 * team);
        const Map before = team_exclusive_scan(Map{3U, own}, Map{1U, 0U}, Map::then);
        out(team * 3 + step, thread) = before.shift + team_sum(own);
      }
    };
    roles(s, consumers(2, work).with_warps(warps));
  };
  testing::run_on(device, sm_80, kernel, y);
  const auto expected = [&](int line, int thread) {
    u32 shift = 0;
    for (int t = 0; t < thread; ++t) {
      shift = shift * 3 + static_cast<u32>(t + line);
    }
    return shift + static_cast<u32>(threads * line + threads * (threads - 1) / 2);
  };
  CHECK((testing::values_on(device, y) == Matrix::of(6, threads, expected).values));
}

TEST_CASE("sort and top-k are stable, along both axes and for every width of key") {
  TileCase c{GENERATE(range(0, testing::case_count(60)))};
  const bool down = c.pick(2) == 0;
  const Matrix x = down ? c.x.transposed() : c.x;
  const bool descending = c.pick(2) == 0;
  const int count = descending ? 1 + c.pick(std::min(x.columns, 20)) : x.columns;
  const int type = c.pick(4);
  CAPTURE(c.describe(), down, descending, count, type);
  const auto rank = [&](const auto& tile) {
    const auto [values, indices] = descending
                                       ? (down ? column_top_k(tile, count) : row_top_k(tile, count))
                                       : (down ? column_sort(tile) : row_sort(tile));
    return cast<f32>(indices) * 64 + cast<f32>(values);
  };
  const auto typed = [&](const Tile& tile) {
    if (type < 2) {
      return type == 0 ? rank(tile) : rank(cast<bf16>(tile));
    }
    return type == 2 ? rank(cast<i8>(tile)) : rank(cast<f64>(tile));
  };
  std::vector<std::vector<int>> orders(x.rows);
  for (int i = 0; i < x.rows; ++i) {
    orders[i] = order_of(x, i, descending);
  }
  const Matrix found = Matrix::of(
      x.rows, count, [&](int i, int j) { return orders[i][j] * 64 + x(i, orders[i][j]); });
  const Matrix wanted = down ? found.transposed() : found;
  if (x.rows * x.columns <= 2400) {
    CHECK((c.result_of(typed, wanted.rows, wanted.columns).values == wanted.values));
  } else {
    const auto best = [&](const Tile& tile) {
      return cast<f32>(down ? column_argmax(tile) : row_argmax(tile));
    };
    const auto first = [&](int i, int /*j*/) { return order_of(x, i, true).front(); };
    CHECK((c.result_of(best, down ? 1 : x.rows, down ? x.rows : 1).values ==
           Matrix::of(x.rows, 1, first).values));
  }
}

TEMPLATE_TEST_CASE("a NaN is the largest and what argmin names, and the two zeros are equal", "",
                   f16, f32, f64) {
  constexpr f32 nan = std::numeric_limits<f32>::quiet_NaN();
  const Device device = testing::test_device();
  const Tensor x = device.upload(
      std::vector<f32>{-0.0F, 0, -infinity, infinity, -nan, nan, 0, -0.0F, 5, 1, 1, 5}, {2, 6});
  const Tensor y = testing::zeros_on(device, DType::i32, {2, 8});
  const auto kernel = [](Scope& s, In<f32, 2> from, Out<i32, 2> to) {
    s.grid(1);
    const auto tile = cast<TestType>(to_registers(from.at(0, 0), 2, 6));
    copy(to.at(0, 0), row_sort(tile).indices);
    copy(to.at(0, 6), row_argmax(tile));
    copy(to.at(0, 7), row_argmin(tile));
  };
  testing::run_on(device, sm_90a, kernel, x, y);
  CHECK((testing::values_on(device, y) ==
         std::vector<f64>{2, 0, 1, 3, 4, 5, 4, 4, 0, 1, 3, 4, 2, 5, 2, 0}));
}
