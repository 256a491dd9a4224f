// What the tile level has for kernels like these: row windows, and tiles across a cluster.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>
#include <optional>
#include <string>
#include <vector>

import cubist.reference;
import memory.harness;

using namespace cubist;
using namespace cubist::testing;
using Catch::Matchers::ContainsSubstring;

namespace {

struct Cut {
  int rows;
  int columns;
  int threads = 0;
  int first_column = 0;
  WindowOptions options;
  bool buffers = false;
};

/// `y = x * weight + column`, and the sum of each row of each window.
void weigh(Scope& s, Cut cut, In<f16, 3> x, In<f32> weight, Out<f16, 3> y, Out<f32, 2> sums) {
  s.grid({sums.extent(1), ceil_div(sums.extent(0), cut.rows)}, cut.threads);
  const auto row = s.block_index(1) * cut.rows;
  const auto column = s.block_index(0) * cut.columns + cut.first_column;
  const RowWindow window{x, row, column, cut.rows, cut.columns, cut.options};
  const auto values = cast<f32>(cut.buffers ? window.buffer(x, 5).read() : window.load(x, 5));
  window.store(y, cast<f16>(values * window.load(weight) + cast<f32>(window.column_index())));
  copy(sums.at(row, s.block_index(0)), row_sum(select(window.contains(), values, 0)));
}

void softmax_of_row(Scope& s, In<bf16, 2> x, Out<bf16, 2> y) {
  s.grid(x.extent(0));
  const RowWindow row{x, s.block_index(), 0, 1, x.extent(1)};
  const auto values = cast<f32>(row.load(x, -infinity));
  const auto weights = exp(values - row_max(values));
  row.store(y, cast<bf16>(weights / row_sum(weights)));
}

void add_over_cluster(Scope& s, int blocks, In<i32, 3> x, Out<i32, 3> sums, Out<i32, 3> all) {
  s.grid(blocks, 64);
  s.set_cluster_size(blocks);
  const auto rank = s.cluster_rank();
  Var total = to_registers(x.at(rank, 0, 0), 3, 5);
  copy(all.at(rank, 0, 0), cluster_gather(total));
  for ([[maybe_unused]] const auto trip : s.range(2)) {
    total = cluster_reduce(total, std::plus{});
  }
  copy(sums.at(rank, 0, 0), total);
}

}  // namespace

TEST_CASE("a window holds each element once, wherever rows start and whatever the spec says") {
  const Cut cut = GENERATE(Cut{1, 203}, Cut{5, 64, 96}, Cut{4, 37, 32, -9},
                           Cut{3, 100, 64, -3, {.in_order = true}}, Cut{2, 120, 64, 0, {}, true},
                           Cut{8, 50, 64, 0, {.column_major = true}});
  const auto [from, to] = GENERATE(table<Placement, Placement>(
      {{{{2, 4, 203}}, {{2, 4, 203}}},
       {{{2, 4, 203}, Extents{1000, 208, 1}}, {{2, 4, 203}, Extents{205, 411, 1}, 3}},
       {{{2, 4, 203}, Extents{816, 1, 4}}, {{2, 4, 203}}}}));
  const bool is_static = GENERATE(false, true);
  CAPTURE(cut.rows, cut.columns, from.describe(), is_static);
  const Placed x = Placed::integers(DType::f16, from);
  const Placed weight = Placed::integers(DType::f32, {{203}}, 2);
  const Placed y{DType::f16, to};
  const i64 across = ceil_div(203 - cut.first_column, cut.columns);
  const Placed sums{DType::f32, {{8, across}}};
  const auto spec = [&](const TensorView& view) {
    if (is_static) {
      return like(view);
    }
    return view.stride(-1) == 1
               ? shape(dynamic, dynamic, dynamic).strides({dynamic, dynamic, 1}).aligned(2)
               : any_tensor("x");
  };
  compile(device(), weigh, cut, spec(x), shape(dynamic), spec(y), like(sums))(x, weight, y, sums);

  Numbers expected = x.values();
  const Numbers weights = weight.values();
  Numbers totals(sums.size());
  for (i64 i = 0; i < x.size(); ++i) {
    totals[i / 203 * across + (i % 203 - cut.first_column) / cut.columns] += expected[i];
    expected[i] = expected[i] * weights[i % 203] + static_cast<f64>(i % 203);
  }
  expect(y, expected);
  expect(sums, totals);
}

TEST_CASE("a window moves a row that starts anywhere in 16-byte vectors") {
  if (!device().is_simulator()) {
    SKIP("it needs the toolchain, not a GPU");
  }
  const Tensor x = reference::random_normal(DType::bf16, {8, 4099}, 1);
  const Tensor y = reference::random_normal(DType::bf16, {8, 4099}, 2);
  const Program program = expand(sm_90a, softmax_of_row, x, y);
  Device::simulator().load(program)(x, y);
  CHECK(reference::compare(y, reference::softmax(x)).passed());
  const std::string sass = disassemble(compile_to_cubin(program).cubin);
  const auto count = [&](const std::string& word) {
    int found = 0;
    for (auto at = sass.find(word); at != std::string::npos; at = sass.find(word, at + 1)) {
      ++found;
    }
    return found;
  };
  // The one other access each way is for a row's two ends.
  CHECK(count("LDG.") == count("LDG.E.128") + 1);
  CHECK(count("STG.") == count("STG.E.128") + 1);
}

TEST_CASE("a window refuses tensors that it cannot serve") {
  const auto misuse =
      [](FunctionRef<void(const RowWindow&, const In<f32, 2>&, const Out<f32>&)> use) {
        const auto kernel = [&](Scope& s, In<f32, 2> x, Out<f32> y) {
          s.grid(1, 32);
          use(RowWindow{x, 0, 0, 2, 9}, x, y);
        };
        static_cast<void>(expand(sm_90a, kernel, shape(2, 9).named("x"), shape(9).named("y")));
      };
  CHECK_THROWS_WITH(misuse([](auto& w, auto& x, auto&) { return void(w.load(x.transposed())); }),
                    ContainsSubstring("have 2 elements"));
  CHECK_THROWS_WITH(misuse([](auto& w, auto& x, auto& y) { w.store(y, w.load(x)); }),
                    ContainsSubstring("only a load is broadcast"));
  CHECK_THROWS_WITH(misuse([](auto& w, auto&, auto& y) { return void(w.load(y)); }),
                    ContainsSubstring("y is an Out tensor"));
  CHECK_THROWS_WITH(misuse([](auto& w, auto& x, auto&) { w.store(x, w.load(x)); }),
                    ContainsSubstring("x is read-only"));
}

TEST_CASE("the blocks of a cluster gather and reduce their tiles, in a loop too") {
  const int blocks = GENERATE(1, 2, 8);
  const Placed x = Placed::integers(DType::i32, {{blocks, 3, 5}});
  const Placed sums{DType::i32, {{blocks, 3, 5}}};
  const Placed all{DType::i32, {{blocks, 15, blocks}}};
  compile(device(), add_over_cluster, blocks, like(x), like(sums), like(all))(x, sums, all);

  const Numbers values = x.values();
  Numbers expected_sums;
  Numbers expected_all;
  for (int i = 0; i < blocks * 15; ++i) {
    f64 sum = 0;
    for (int block = 0; block < blocks; ++block) {
      sum += expected_all.emplace_back(values[block * 15 + i % 15]);
    }
    expected_sums.push_back(sum * blocks);
  }
  expect(sums, expected_sums);
  expect(all, expected_all);
}

TEST_CASE("argmax and top-k of a window name the tensor's columns, whatever its alignment") {
  const int width = GENERATE(37, 40, 301);
  const int count = GENERATE(1, 3, 20);
  CAPTURE(width, count);
  const Device device = test_device();
  std::vector<f32> values(3 * static_cast<std::size_t>(width), -infinity);
  std::vector<i32> expected;
  for (int row = 0; row < 3; ++row) {
    // Two peaks at the row's ends; the rest tie with the padding.
    values[row * width + width - 1 - row] = 9;
    values[row * width + row] = 8;
    std::vector<i32> order{width - 1 - row, row};
    for (int column = 0; std::ssize(order) < count; ++column) {
      if (column != row) {
        order.push_back(column);
      }
    }
    expected.insert(expected.end(), order.begin(), order.begin() + count);
  }
  const Tensor x = device.upload(values, {3, width});
  const Tensor found = device.allocate(DType::i32, {3, count});
  const auto kernel = [&](Scope& s, In<f32, 2> from, Out<i32, 2> to) {
    s.grid(3);
    const RowWindow row{from, s.block_index(), 0, 1, width};
    const Var kept = row.load(from, -infinity) * 2;
    copy(to.at(s.block_index(), 0), count == 1 ? row_argmax(kept) : row_top_k(kept, count).indices);
  };
  compile(device, kernel, x, found)(x, found);
  CHECK((device.download<i32>(found) == expected));
}

TEST_CASE("what counts on a column's position refuses a window's tile, whatever its alignment") {
  using Tile = RegisterTile<f32>;
  using Use = std::function<void(const RowWindow&, const Tile&, const InOut<f32, 2>&)>;
  const std::vector<Use> uses{
      [](const auto&, const Tile& t, const auto& x) { copy(x.at(0, 0), t + 1); },
      [](const auto&, const Tile& t, const auto&) { static_cast<void>(row_cumsum(t)); },
      [](const auto&, const Tile& t, const auto&) { static_cast<void>(column_sum(t)); },
      [](const auto&, const Tile& t, const auto&) { static_cast<void>(row_sort(t)); },
      [](const auto&, const Tile& t, const auto&) { static_cast<void>(t.column(3)); },
      [](const auto&, const Tile& t, const auto&) { static_cast<void>(t.transposed()); },
      [](const auto&, const Tile& t, const auto&) { select(t.column_index() < 3, t, 0); },
      [](const auto&, const Tile& t, const auto&) { mask_columns(t, t.row_index(), 0.0F); },
      [](const auto&, const Tile& t, const auto& x) {
        copy(x.at(0, 0), map_lines<1>(t, [](const Line<f32, 1>& line) { return line; }));
      },
      [](const auto&, const Tile& t, const auto& x) {
        copy(x.at(0, 0), t.with_layout(t.layout()));
      },
      [](const RowWindow& window, const Tile& t, const auto& x) {
        window.store(x, to_registers(x.at(0, 0), 2, t.columns()));
      }};
  const int width = GENERATE(37, 64);
  for (const Use& use : uses) {
    const auto kernel = [&](Scope& s, InOut<f32, 2> x) {
      s.grid(1);
      const RowWindow window{x, 0, 0, 2, width};
      use(window, window.load(x), x);
    };
    CHECK_THROWS_WITH(expand(sm_90a, kernel, shape(2, width)), ContainsSubstring("RowWindow"));
  }
}

TEST_CASE("a map with a side effect keeps a window's order of columns") {
  constexpr int width = 37;
  const auto kernel = [&](Scope& s, bool ignores_order, InOut<f32, 2> x, InOut<i32> calls) {
    s.grid(1, 128);
    const RowWindow window{x, 0, 0, 1, width};
    const auto row = window.load(x);
    // In this layout several threads hold each element, and only one of them calls the function.
    const TileLayout replicated = TileLayout::fragment(1, row.columns(), 4);
    const auto doubled = row.with_layout(replicated).map([&](const Value<f32>& value) {
      s.if_(value != 0, [&] { atomic_add(calls.pointer(0), 1); });
      return value * 2;
    });
    if (ignores_order) {
      copy(x.at(0, 0), doubled);
    } else {
      window.store(x, doubled);
    }
  };
  std::vector<f32> values;
  std::vector<f32> expected;
  for (int i = 1; i <= width; ++i) {
    values.push_back(static_cast<f32>(i));
    expected.push_back(static_cast<f32>(2 * i));
  }
  const Tensor x = device().upload(values, {1, width});
  const Tensor calls = device().upload(std::vector{0});
  compile(device(), kernel, false, x, calls)(x, calls);
  CHECK((device().download<f32>(x) == expected));
  CHECK(device().download<i32>(calls).front() == width);
  CHECK_THROWS_WITH(expand(sm_90a, kernel, true, x, calls), ContainsSubstring("RowWindow"));
}
