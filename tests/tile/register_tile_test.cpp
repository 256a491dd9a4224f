#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <cmath>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

import cubist.tile_cases;

using namespace cubist;
using testing::Matrix;
using testing::TileCase;

namespace {

using Tile = RegisterTile<f32>;

/// A position that only the device knows.
Value<i32> hidden(int position) {
  return min(Scope::current().block_index() + position, position);
}

i64 count_of(const Verdict& verdict, auto field) {
  i64 total = 0;
  for (const auto& line : verdict.lines) {
    total += line.*field;
  }
  return total;
}

}  // namespace

TEST_CASE("a tile of any extents survives every conversion between layouts") {
  TileCase c{GENERATE(range(0, testing::case_count(120)))};
  INFO(c.describe());
  const auto convert = [&](const Tile& x) {
    const Tile first = x.with_layout(c.any_layout(c.rows, c.columns));
    const Tile second = cast<f32>(cast<bf16>(first).with_layout(c.any_layout(c.rows, c.columns)));
    const auto is_odd = (cast<i32>(first) & 1) == 1;
    return first + select(is_odd.with_layout(c.any_layout(c.rows, c.columns)), second, 0) +
           cast<f32>(x.row_index() * 2 - x.column_index());
  };
  const auto expected = [&](int i, int j) {
    return c.x(i, j) * (std::fmod(c.x(i, j), 2) != 0 ? 2 : 1) + 2 * i - j;
  };
  CHECK((c.result_of(convert, c.rows, c.columns).values ==
         Matrix::of(c.rows, c.columns, expected).values));
}

TEST_CASE("a large tile is converted in pieces that cut a fragment's bands") {
  const auto kernel = [](Scope& s, In<f32, 2> x, Out<f32, 2> y) {
    s.grid(1, 5 * warp_size);
    const Tile loaded = to_registers(x.at(0, 0), 64, 100);
    const Tile blocked = loaded.with_layout(TileLayout::blocked(64, 100, 5, 2));
    copy(y.at(0, 0), blocked.with_layout(TileLayout::fragment(64, 100, 5, 5)));
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f32, {64, 100}, 1, 1000);
  const Tensor y = device.allocate(DType::f32, {64, 100});
  testing::run_on(device, sm_90a, kernel, x, y);
  CHECK((testing::values_on(device, y) == testing::values_on(device, x)));
}

TEST_CASE("any block of a tile can be taken, and replaced") {
  TileCase c{GENERATE(range(0, testing::case_count(120)))};
  const int rows = 1 + c.pick(c.rows);
  const int columns = c.pick(3) == 0 ? 1 : 1 + c.pick(c.columns);
  const int top = c.pick(c.rows - rows + 1);
  const int left = c.pick(c.columns - columns + 1);
  const bool is_staged = c.pick(3) == 0;
  CAPTURE(c.describe(), rows, columns, top, left, is_staged);
  const auto at = [&](int position) { return is_staged ? hidden(position) : Value<i32>{position}; };
  const auto take = [&](const Tile& x) { return x.block(at(top), at(left), rows, columns); };
  const auto taken = [&](int i, int j) { return c.x(top + i, left + j); };
  CHECK((c.result_of(take, rows, columns).values == Matrix::of(rows, columns, taken).values));

  const auto put = [&](const Tile& x) {
    return x.with_block(at(top), at(left), x.block(0, 0, rows, columns) + 100);
  };
  const auto replaced = [&](int i, int j) {
    const bool is_new = i >= top && i < top + rows && j >= left && j < left + columns;
    return is_new ? c.x(i - top, j - left) + 100 : c.x(i, j);
  };
  CHECK((c.result_of(put, c.rows, c.columns).values ==
         Matrix::of(c.rows, c.columns, replaced).values));
}

TEST_CASE("tiles are transposed, reshaped and joined") {
  TileCase c{GENERATE(range(0, testing::case_count(80)))};
  const int size = c.rows * c.columns;
  int rows = 1 + c.pick(40);
  while (size % rows != 0) {
    --rows;
  }
  CAPTURE(c.describe(), rows);
  const auto turn = [&](const Tile& x) { return x.transposed().reshaped(rows, size / rows); };
  CHECK((c.result_of(turn, rows, size / rows).values == c.x.transposed().values));

  const auto join = [&](const Tile& x) {
    return concat_rows(concat_columns(x, -x), concat_columns(x * 2, x));
  };
  const auto joined = [&](int i, int j) {
    const f64 factor = i < c.rows ? (j < c.columns ? 1 : -1) : (j < c.columns ? 2 : 1);
    return factor * c.x(i % c.rows, j % c.columns);
  };
  if (size <= 1600) {
    CHECK((c.result_of(join, 2 * c.rows, 2 * c.columns).values ==
           Matrix::of(2 * c.rows, 2 * c.columns, joined).values));
  }
}

TEST_CASE("a variable of a tile takes values of any layout, in loops and from branches") {
  TileCase c{GENERATE(range(0, testing::case_count(40)))};
  INFO(c.describe());
  const auto repeat = [&](const Tile& x) {
    Scope& s = Scope::current();
    Var total = Tile::filled(c.rows, c.columns, 1);
    const Tile before = total;
    for (const auto step : s.range(hidden(3))) {
      const auto turned = [&] {
        return x.with_layout(at_expansion(c).any_layout(c.rows, c.columns));
      };
      total += s.if_(step == 1, turned, [&] { return x * 2; }) + row_max(x * 0 + before);
    }
    return total + before;
  };
  const auto expected = [&](int i, int j) { return 5 * c.x(i, j) + 5; };
  CHECK((c.result_of(repeat, c.rows, c.columns).values ==
         Matrix::of(c.rows, c.columns, expected).values));
}

TEST_CASE("map, for_each and a reducing store touch each element once") {
  TileCase c{GENERATE(range(0, testing::case_count(40)))};
  INFO(c.describe());
  const Device device = testing::test_device();
  const Tensor counts = testing::zeros_on(device, DType::i32, {3, c.rows + 1, c.columns + 1});
  const Tensor heard = testing::zeros_on(device, DType::i32, {c.rows, c.columns});
  const auto kernel = [&](Scope& s, InOut<i32, 3> count, Out<i32, 2> old) {
    s.grid(1, c.warps * warp_size);
    const auto ones = RegisterTile<i32>::filled(c.rows, c.columns, 1)
                          .with_layout(c.any_layout(c.rows, c.columns));
    const auto add_to = [&](int plane) {
      return [&, plane](const Value<i32>& one, const Value<i32>& row, const Value<i32>& column) {
        return atomic_add(count.pointer(plane, row, column), one) + 7;
      };
    };
    copy(old.at(0, 0), ones * row_max(ones).map(add_to(0)));
    column_max(ones).for_each(add_to(1));
    copy(count.at(2, 0, 0), ones, AtomicOp::add);
  };
  device.load(expand(sm_90a, kernel, counts, heard))(counts, heard);
  const auto expected = [&](int line, int j) {
    const int i = line % (c.rows + 1);
    const int plane = line / (c.rows + 1);
    return i < (plane == 1 ? 1 : c.rows) && j < (plane == 0 ? 1 : c.columns) ? 1 : 0;
  };
  CHECK((testing::values_on(device, counts) ==
         Matrix::of(3 * (c.rows + 1), c.columns + 1, expected).values));
  CHECK((testing::values_on(device, heard) == std::vector<f64>(c.x.values.size(), 7)));
}

TEST_CASE("the overhang reads as the fill value, past the tensor and past limits") {
  const auto [pitch, width, limit] =
      GENERATE(table<int, int, int>({{48, 48, 29}, {48, 45, 64}, {47, 47, 40}}));
  const bool by_columns = GENERATE(false, true);
  CAPTURE(pitch, width, limit, by_columns);
  const Device device = testing::test_device();
  const Tensor stored = testing::integers_on(device, DType::bf16, {48, pitch}, 1, 50);
  const TensorView part = stored.slice(1, 0, width);
  const TensorView x = by_columns ? part.transposed() : part;
  const Tensor y = testing::zeros_on(device, DType::bf16, {3, 56, 56});
  const auto kernel = [&](Scope& s, In<bf16, 2> from, Out<bf16, 3> to) {
    s.grid(1);
    const auto window = from.at(0, 0).columns_below(hidden(limit));
    copy(to.at(0, 0, 0), to_registers(window, 56, 56, {.other = -99}));
    copy(to.at(1, 0, 0), to_registers(window.rows_below(hidden(5)), 56, 56, {.other = -99}));
    copy(to.at(2, 0, 0).columns_below(hidden(limit)), RegisterTile<bf16>::filled(56, 56, 3));
  };
  testing::run_on(device, sm_90a, kernel, x, y);
  const Matrix source{static_cast<int>(x.extents()[0]), static_cast<int>(x.extents()[1]),
                      testing::values_on(device, x)};
  const auto expected = [&](int line, int j) -> f64 {
    const int i = line % 56;
    if (line >= 2 * 56) {
      return j < limit ? 3 : 0;
    }
    return i < (line < 56 ? source.rows : 5) && j < std::min(limit, source.columns) ? source(i, j)
                                                                                    : -99;
  };
  CHECK((testing::values_on(device, y) == Matrix::of(3 * 56, 56, expected).values));
}

TEST_CASE("a row's softmax reads and writes it once, 16 bytes at a time") {
  const int width = GENERATE(1000, 8192);
  const auto softmax = [](Scope& s, In<f32, 2> x, Out<f32, 2> y) {
    s.grid(x.extent(0));
    const auto row = to_registers(x.at(s.block_index(), 0), 1, x.extent(1), {.other = -infinity});
    const auto weights = exp(row - row_max(row));
    copy(y.at(s.block_index(), 0), weights / row_sum(weights));
  };
  const Tensor x = reference::random_normal(DType::f32, {1, width}, 1);
  const Tensor y = Device::simulator().allocate(DType::f32, {1, width});
  const Program program = expand(sm_90a, softmax, x, y);
  const Verdict verdict = simulate(program, {}, x, y);
  REQUIRE(verdict.outcome == Outcome::clean);
  CHECK(count_of(verdict, &LineCounts::global_bytes) == 8 * width);
  CHECK(count_of(verdict, &LineCounts::bank_conflicts) == 0);
  const std::vector<f64> weights = reference::values_of(y);
  CHECK(std::abs(std::accumulate(weights.begin(), weights.end(), 0.0) - 1) < 1e-6);
  const std::string ptx = compile_to_cubin(program, {.ptx = true}).ptx;
  for (const std::string access : {"ld.global", "st.global"}) {
    REQUIRE(ptx.find(access) != std::string::npos);
    for (std::size_t at = ptx.find(access); at != std::string::npos;
         at = ptx.find(access, at + 1)) {
      CHECK(ptx.substr(at, ptx.find(' ', at) - at).find(".v4.") != std::string::npos);
    }
  }
}

TEST_CASE("a load sees memory as it was where it is written, however late its first use") {
  TileCase c{GENERATE(range(0, testing::case_count(30)))};
  INFO(c.describe());
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::f32, {c.rows, c.columns}, 5);
  const Tensor y = testing::zeros_on(device, DType::f32, {c.rows, c.columns});
  const Matrix before{c.rows, c.columns, testing::values_on(device, x)};
  const auto kernel = [&](Scope& s, InOut<f32, 2> place, Out<f32, 2> old) {
    s.grid(1, c.warps * warp_size);
    const Tile first = to_registers(place.at(0, 0), c.rows, c.columns);
    for ([[maybe_unused]] const auto step : s.range(hidden(2))) {
      const Tile next = to_registers(place.at(0, 0), c.rows, c.columns) + 1;
      copy(place.at(0, 0), next.with_layout(at_expansion(c).any_layout(c.rows, c.columns)));
      sync_team();
    }
    copy(old.at(0, 0), first);
  };
  device.load(expand(sm_80, kernel, x, y))(x, y);
  CHECK((testing::values_on(device, y) == before.values));
  CHECK((testing::values_on(device, x) ==
         Matrix::of(c.rows, c.columns, [&](int i, int j) { return before(i, j) + 2; }).values));
}

TEST_CASE("a tile keeps its bits, and one of 1 x 1 is a value") {
  TileCase c{7};
  const auto flip = [&](const Tile& x) {
    const Value<f32> corner = x.block(c.rows - 1, c.columns - 1, 1, 1);
    return bit_cast<f32>(bit_cast<u32>(x) ^ 0x80000000U) + corner;
  };
  const auto expected = [&](int i, int j) { return c.x.values.back() - c.x(i, j); };
  CHECK((c.result_of(flip, c.rows, c.columns).values ==
         Matrix::of(c.rows, c.columns, expected).values));
}

TEST_CASE("a value, or a tile of 1 x 1, is stored once and assigned to a variable") {
  const Device device = testing::test_device();
  const Tensor y = testing::zeros_on(device, DType::f32, {5});
  const auto kernel = [](Scope& s, InOut<f32> out) {
    s.grid(1);
    const Tile row = cast<f32>(arange(300));
    Var<f32> total = 0;
    total = max(total, row_max(row));
    total += row_sum(row);
    copy(out.at(0), total);
    copy(out.at(1), team_min(row) + 2, AtomicOp::add);
    const Tile lowest = row_min(row + 3);
    in_leader([&] { out(2) = lowest; });
    copy(out.at(3), round(1000 * fast::sigmoid(lowest)));
    copy(out.at(4), round(1000 * fast::log(lowest)));
  };
  testing::run_on(device, sm_90a, kernel, y);
  CHECK((testing::values_on(device, y) == std::vector<f64>{299 + 44850, 2, 3, 953, 1099}));
}

TEST_CASE("a position that differs within the team is reported") {
  const int place = GENERATE(0, 1, 2, 3);
  const auto kernel = [&](Scope& s, In<f32, 2> x, Out<f32, 2> y) {
    s.grid(1, 128);
    const auto at = [&](int own) { return own == place ? s.warp() : Value<i32>{0}; };
    const Tile tile = to_registers(x.slice(0, at(0), 8).at(at(1), 0), 4, 128);
    copy(y.at(at(2), 0), tile.row(at(3)));
  };
  const Device device = Device::simulator();
  const Verdict verdict =
      testing::verdict_of(kernel, testing::zeros_on(device, DType::f32, {16, 128}),
                          testing::zeros_on(device, DType::f32, {4, 128}));
  INFO(describe(verdict));
  REQUIRE(verdict.report);
  // The warps that take different rows race for the part before their team is checked.
  CHECK(verdict.report->hazard == (place == 3 ? Hazard::data_race : Hazard::divergence));
}

TEST_CASE("a row of any length is split into groups, and joined again, without shared memory") {
  const int width = GENERATE(7168, 5760);
  const auto kernel = [&](Scope& s, In<bf16, 2> x, Out<bf16, 2> y) {
    s.grid(1);
    const auto groups = to_registers(x.at(0, 0), 1, width).reshaped(width / 128, 128);
    copy(y.at(0, 0), (groups - row_max(groups)).reshaped(1, width));
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::bf16, {1, width}, 1, 100);
  const Tensor y = testing::zeros_on(device, DType::bf16, {1, width});
  const Program program = expand(sm_90a, kernel, x, y);
  CHECK(compile_to_cubin(program, {.ptx = true}).ptx.find(".shared") == std::string::npos);
  device.load(program)(x, y);
  const std::vector<f64> input = testing::values_on(device, x);
  const auto expected = [&](int /*i*/, int j) {
    const auto group = input.begin() + i64{j} / 128 * 128;
    return input[j] - *std::max_element(group, group + 128);
  };
  CHECK((testing::values_on(device, y) == Matrix::of(1, width, expected).values));
}

TEST_CASE("neighbouring columns are split and joined again within each thread") {
  const auto kernel = [](Scope& s, In<bf16, 2> x, Out<bf16, 2> y) {
    s.grid(1);
    const auto pairs = to_registers(x.at(0, 0), 28, 128).reshaped(28 * 64, 2);
    copy(y.at(0, 0), concat_columns(pairs.column(1), pairs.column(0)).reshaped(28, 128));
  };
  const Device device = testing::test_device();
  const Tensor x = testing::integers_on(device, DType::bf16, {28, 128}, 1, 100);
  const Tensor y = testing::zeros_on(device, DType::bf16, {28, 128});
  const Program program = expand(sm_90a, kernel, x, y);
  const std::string ptx = compile_to_cubin(program, {.ptx = true}).ptx;
  CHECK(ptx.find(".shared") == std::string::npos);
  CHECK(ptx.find("st.global.v4") != std::string::npos);
  device.load(program)(x, y);
  const Matrix input{28, 128, testing::values_on(device, x)};
  CHECK((testing::values_on(device, y) ==
         Matrix::of(28, 128, [&](int i, int j) { return input(i, j ^ 1); }).values));
}

TEST_CASE("a long chain of arithmetic on a tile does not exhaust the stack") {
  const auto kernel = [](Scope& s, Out<i32> y) {
    s.grid(1, 32);
    RegisterTile<i32> tile = arange(32);
    for (int i = 0; i < 50'000; ++i) {
      tile = tile + 1;
    }
    copy(y.at(0), tile);
  };
  const Tensor y = Device::simulator().allocate(DType::i32, {32});
  compile(Device::simulator(), kernel)(y);
  CHECK(reference::values_of(y).back() == 50'031);
}
